//! Ejecting a dead node.
//!
//! An unanswered handshake only raises a suspicion, since a NetworkPolicy or a
//! full accept queue looks the same. Probes of the node confirm it. Only a node
//! that has answered a probe before can be ejected, since a firewall may drop all probes.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_common::node::{NodeContact, Signal};
use proxy_common::service::NodeId;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::handshakes::Handshakes;
use super::probe::{self, Contact};
use crate::datapath::writer::node_id;
use crate::datapath::{self, Map, Maps, Signals};
use crate::metrics::Metrics;
use crate::model::{Model, NodeName};
use crate::source::NodeDirectory;

/// The wait before probing again a node that has never answered.
const MUTE_REST: Duration = Duration::from_secs(30);
/// The wait before probing again a suspect that proved to be up. It limits the
/// probes that a blocked client can cause.
const CLEARED_REST: Duration = Duration::from_millis(200);
const RETURN_INTERVAL: Duration = Duration::from_millis(500);
/// How often the list of nodes is read from the model again.
const CENSUS_INTERVAL: Duration = Duration::from_secs(10);
/// How many nodes are probed although they aren't in use. With zone hints, all nodes in
/// use can die together, and another must answer to show that our own link is up.
const SPARE_PEERS: usize = 3;
const MOST_PEERS: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Standing {
    /// Its addresses are being looked up and tried.
    Unmet,
    Mute {
        until: Instant,
    },
    Trusted {
        contact: Contact,
        rests_until: Instant,
    },
    Suspected {
        contact: Contact,
        overdue_slots: usize,
    },
    Ejected,
}

/// The end of a probing task.
pub enum Finding {
    Met(Option<Contact>),
    Verdict { is_dead: bool },
}

pub struct Nodes {
    handshakes: Handshakes,
    ejected: Map<NodeId, u8>,
    contacts: Map<NodeId, NodeContact>,
    signals: Signals,
    directory: NodeDirectory,
    metrics: Arc<Metrics>,
    /// Every other node that has an endpoint, or is in `kept`.
    names: HashMap<NodeId, NodeName>,
    /// Nodes that have no endpoint, but may still have our connections.
    kept: HashSet<NodeId>,
    /// `None` until the model is whole.
    next_census: Option<Instant>,
    /// Nodes whose ejection ran out while no agent ran.
    lapsed: Vec<NodeId>,
    standings: HashMap<NodeId, Standing>,
    tasks: JoinSet<(NodeId, Finding)>,
    running: HashMap<NodeId, tokio::task::AbortHandle>,
}

impl Nodes {
    /// Nodes that the last agent ejected stay ejected, and those that answered it stay trusted.
    pub fn start(maps: &Maps, directory: NodeDirectory, metrics: Arc<Metrics>) -> Result<Self> {
        let mut nodes = Self {
            handshakes: Handshakes::open(maps)?,
            ejected: maps.ejected.clone(),
            contacts: maps.contacts.clone(),
            signals: maps.signals(),
            directory,
            metrics,
            names: HashMap::new(),
            kept: HashSet::new(),
            next_census: None,
            lapsed: Vec::new(),
            standings: HashMap::new(),
            tasks: JoinSet::new(),
            running: HashMap::new(),
        };
        for (node, contact) in maps.contacts.entries()? {
            let (contact, rests_until) = (contact.into(), Instant::now());
            nodes.standings.insert(
                node,
                Standing::Trusted {
                    contact,
                    rests_until,
                },
            );
        }
        let holds = nodes.signals.is_leased(Signal::FailoverLease)?;
        for (node, _) in maps.ejected.entries()? {
            if holds {
                nodes.await_return(node)?;
                nodes.signals.lease(Signal::FailoverLease)?;
            } else {
                nodes.lapsed.push(node);
            }
        }
        Ok(nodes)
    }

    /// The first time, it gives the model the nodes that are ejected already.
    pub fn learn_names(&mut self, model: &mut Model) -> Result<()> {
        if self.next_census.is_some() {
            return Ok(());
        }
        self.names = census(model);
        self.next_census = Some(Instant::now());
        for node in self.ejected_nodes() {
            self.await_return(node)?;
        }
        self.publish(model)
    }

    /// Whether it has been sent a connection, and so may have answered a probe.
    pub fn is_acquainted_with(&self, node: NodeId) -> bool {
        !matches!(
            self.standings.get(&node),
            None | Some(Standing::Mute { .. })
        )
    }

    pub fn is_ejected(&self, node: NodeId) -> bool {
        matches!(self.standings.get(&node), Some(Standing::Ejected))
    }

    /// Has these nodes followed although they may have no endpoint left.
    pub fn keep(&mut self, nodes: HashSet<NodeId>) {
        self.kept = nodes;
    }

    /// Probes a node although no handshake has raised a suspicion.
    pub fn check(&mut self, node: NodeId, model: &Model) {
        self.suspect(node, 0, model);
    }

    pub fn poll(&mut self, model: &mut Model) -> Result<()> {
        if !self.ejected_nodes().is_empty() {
            self.signals.lease(Signal::FailoverLease)?;
        }
        let Some(next_census) = self.next_census else {
            return Ok(());
        };
        for node in std::mem::take(&mut self.lapsed) {
            self.check(node, model);
        }
        let (now, standings) = (Instant::now(), &self.standings);
        let patience = |node| match standings.get(&node) {
            Some(Standing::Trusted { contact, .. } | Standing::Suspected { contact, .. }) => {
                contact.patience().as_millis() as u32
            }
            // This node can't become a suspect, so free its slot for other backends.
            Some(Standing::Mute { .. } | Standing::Ejected) => 0,
            None if !self.names.contains_key(&node) => 0,
            Some(Standing::Unmet) | None => u32::MAX,
        };
        let reading = self.handshakes.read(datapath::now(), patience, |node| {
            matches!(standings.get(&node), Some(Standing::Suspected { .. }))
        });

        let is_known = reading
            .in_use
            .iter()
            .all(|node| self.names.contains_key(node));
        let is_due =
            now >= next_census && !(reading.in_use.is_empty() && model.facts().ejected.is_empty());
        if !is_known || is_due {
            self.take_census(model)?;
        }
        for node in reading.in_use {
            self.meet(node);
        }
        for node in reading.overdue {
            self.suspect(node, 1, model);
        }
        Ok(())
    }

    /// Resolves when a probing task ends. Pass the result to [`Self::conclude`].
    pub async fn finding(&mut self) -> (NodeId, Finding) {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(finding)) => return finding,
                Some(Err(_aborted)) => {}
                None => std::future::pending().await,
            }
        }
    }

    pub fn conclude(
        &mut self,
        (node, finding): (NodeId, Finding),
        model: &mut Model,
    ) -> Result<()> {
        let Some(standing) = self.standings.get(&node).copied() else {
            return Ok(());
        };
        let name = self.name_of(node);
        self.running.remove(&node);
        let now = Instant::now();
        match (standing, finding) {
            (_, Finding::Met(contact)) => {
                self.metrics.node_checked(if contact.is_some() {
                    "reachable"
                } else {
                    "unreachable"
                });
                let met = contact.map_or(
                    Standing::Mute {
                        until: now + MUTE_REST,
                    },
                    |contact| Standing::Trusted {
                        contact,
                        rests_until: now,
                    },
                );
                self.standings.insert(node, met);
                // A full map only leaves the next agent to meet the node itself.
                let _ = contact.map(|contact| self.contacts.put(&node, &contact.into()));
                if matches!(standing, Standing::Ejected) {
                    tracing::info!(node = %name, "the node answers again, and is taken back");
                    return self.publish(model);
                }
            }
            // Backends share slots, so one answered slot may be another node's. If as many
            // were answered as went unanswered, the node is up and only the probe is blocked.
            (
                Standing::Suspected {
                    contact,
                    overdue_slots,
                },
                Finding::Verdict { is_dead },
            ) if is_dead && self.handshakes.answered(node) < overdue_slots.max(1) => {
                tracing::warn!(node = %name, "ejected: the node has stopped answering at {}, while others answer", contact.address);
                self.metrics.ejections.inc();
                self.await_return(node)?;
                // Nodes die together, and a quiet client would find them one by one.
                for other in self.standings.keys().copied().collect::<Vec<_>>() {
                    self.check(other, model);
                }
                return self.publish(model);
            }
            (
                Standing::Suspected {
                    contact,
                    overdue_slots,
                },
                Finding::Verdict { .. },
            ) => {
                self.metrics.node_checked(if overdue_slots == 0 {
                    "reachable"
                } else {
                    "false_alarm"
                });
                self.standings.insert(
                    node,
                    Standing::Trusted {
                        contact,
                        rests_until: now + CLEARED_REST,
                    },
                );
            }
            (_, Finding::Verdict { .. }) => {}
        }
        Ok(())
    }

    fn take_census(&mut self, model: &mut Model) -> Result<()> {
        let kept = Vec::from_iter(self.kept.iter().map(|node| (*node, self.name_of(*node))));
        self.names = kept.into_iter().chain(census(model)).collect();
        self.next_census = Some(Instant::now() + CENSUS_INTERVAL);
        for (node, _) in self
            .standings
            .extract_if(|node, _| !self.names.contains_key(node))
        {
            self.contacts.remove(&node)?;
        }
        self.running
            .extract_if(|node, _| !self.names.contains_key(node))
            .for_each(|(_, task)| task.abort());
        // The map's order differs on each node, which spreads the choice.
        let wanted = (2 * SPARE_PEERS)
            .saturating_sub(self.standings.len())
            .min(SPARE_PEERS);
        let spare: Vec<_> = self
            .names
            .keys()
            .copied()
            .filter(|node| !self.standings.contains_key(node))
            .take(wanted)
            .collect();
        spare.into_iter().for_each(|node| self.meet(node));
        self.publish(model)
    }

    /// The maps have only a node's id, so one with no endpoint left may have no name.
    fn name_of(&self, node: NodeId) -> NodeName {
        let unnamed = || NodeName::new(&format!("id {}", node.id));
        self.names.get(&node).cloned().unwrap_or_else(unnamed)
    }

    fn ejected_nodes(&self) -> Vec<NodeId> {
        (self.standings.keys().copied())
            .filter(|node| self.is_ejected(*node))
            .collect()
    }

    fn spawn(
        &mut self,
        node: NodeId,
        standing: Standing,
        task: impl Future<Output = Finding> + Send + 'static,
    ) {
        self.standings.insert(node, standing);
        let task = self.tasks.spawn(async move { (node, task.await) });
        (self.running.insert(node, task)).inspect(|earlier| earlier.abort());
    }

    fn meet(&mut self, node: NodeId) {
        let is_due = match self.standings.get(&node) {
            None => true,
            Some(Standing::Mute { until }) => Instant::now() >= *until,
            Some(_) => false,
        };
        if let Some(name) = self.names.get(&node).cloned().filter(|_| is_due) {
            let directory = self.directory.clone();
            self.spawn(node, Standing::Unmet, async move {
                Finding::Met(look_up_and_probe(&directory, &name).await)
            });
        }
    }

    fn suspect(&mut self, node: NodeId, slots: usize, model: &Model) {
        match self.standings.get_mut(&node) {
            Some(Standing::Suspected { overdue_slots, .. }) => *overdue_slots += slots,
            Some(&mut Standing::Trusted {
                contact,
                rests_until,
            }) => {
                let peers = self.peers(node, model);
                self.spawn(
                    node,
                    Standing::Suspected {
                        contact,
                        overdue_slots: slots,
                    },
                    async move {
                        tokio::time::sleep_until(rests_until.into()).await;
                        Finding::Verdict {
                            is_dead: probe::is_dead(contact, peers).await,
                        }
                    },
                );
            }
            _ => {}
        }
    }

    fn peers(&self, suspect: NodeId, model: &Model) -> Vec<SocketAddr> {
        let others = self.standings.iter().filter(|(node, _)| **node != suspect);
        let mut nodes: Vec<_> = others
            .filter_map(|(_, standing)| match standing {
                Standing::Trusted { contact, .. } | Standing::Suspected { contact, .. } => {
                    Some(contact.address)
                }
                _ => None,
            })
            .collect();
        fastrand::shuffle(&mut nodes);
        model
            .facts()
            .api_servers
            .iter()
            .copied()
            .chain(nodes.into_iter().take(MOST_PEERS))
            .collect()
    }

    fn await_return(&mut self, node: NodeId) -> Result<()> {
        let contact = self.contacts.get(&node)?.map(Contact::from);
        let (directory, name) = (self.directory.clone(), self.names.get(&node).cloned());
        // It may come back at its old address, which needs no API server, or at a new one.
        let at_old_address = async move {
            let Some(contact) = contact else {
                return std::future::pending().await;
            };
            // Two answers in a row, so that a flapping node isn't taken back at once.
            let mut answers = 0;
            while answers < 2 {
                sleep(RETURN_INTERVAL).await;
                answers = if probe::answers(contact).await {
                    answers + 1
                } else {
                    0
                };
            }
            contact
        };
        let looked_up = async move {
            let Some(name) = name else {
                return std::future::pending().await;
            };
            loop {
                sleep(if contact.is_some() {
                    CENSUS_INTERVAL
                } else {
                    RETURN_INTERVAL
                })
                .await;
                if let Some(found) = look_up_and_probe(&directory, &name).await {
                    return found;
                }
            }
        };
        self.spawn(node, Standing::Ejected, async move {
            Finding::Met(Some(tokio::select! { contact = at_old_address => contact, contact = looked_up => contact }))
        });
        Ok(())
    }

    /// Tells the kernel and the model which nodes are ejected.
    fn publish(&mut self, model: &mut Model) -> Result<()> {
        let ejected = self.ejected_nodes();
        self.metrics.ejected_nodes.set(ejected.len() as i64);
        model.set_ejected(ejected.iter().map(|node| self.name_of(*node)).collect());
        for (node, _) in self.ejected.entries()? {
            if !self.is_ejected(node) {
                self.ejected.remove(&node)?;
            }
        }
        for node in ejected {
            self.ejected.put(&node, &1)?;
            self.signals.lease(Signal::FailoverLease)?;
        }
        Ok(())
    }
}

async fn look_up_and_probe(directory: &NodeDirectory, name: &NodeName) -> Option<Contact> {
    probe::first_contact(&directory.addresses(name.as_str()).await.ok()?).await
}

fn census(model: &Model) -> HashMap<NodeId, NodeName> {
    model
        .endpoint_nodes()
        .filter(|name| **name != model.facts().name)
        .map(|name| (node_id(name.as_str()), name.clone()))
        .collect()
}
