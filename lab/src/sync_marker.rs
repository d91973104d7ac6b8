//! Tells when the proxies have caught up, the same way for every kind of proxy.
//!
//! A watch delivers changes in order. So a proxy that serves a fresh edit of the marker Service
//! and its slices has seen every earlier change. It may still be writing the ones that it took in
//! the same batch, so a second edit has to be served too. Our agent removes stale UDP entries on
//! another thread, in the order of the changes, so a flow to the marker's old port has to end too.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Result, ensure};

use crate::proxy::has_missed_its_zone;
use crate::publisher::{Published, Publisher};
use crate::{BACKEND_PORT, Backend, Connection, Host, Node, Outcome, Policy, Spec};
use crate::{eventually, in_parallel, lock, udp};

/// The port that never changes, on which new pods see that they are served.
const STEADY_PORT: u16 = 1;
/// Above the ports of conntrack's helpers, which only the conntrack path serves.
const FIRST_ROUND_PORT: u16 = 11_000;
const MOST_VOID_ROUNDS: u64 = 5;

/// Callers that wait at the same time share their edits.
#[derive(Default)]
pub(crate) struct SyncMarker {
    begun: AtomicU64,
    progress: Mutex<Progress>,
    round_ended: Condvar,
    stage: Mutex<Option<Stage>>,
}

#[derive(Default)]
struct Progress {
    served: u64,
    in_a_round: bool,
}

#[derive(PartialEq)]
enum Round {
    Served,
    /// A proxy had to be started again.
    Void,
}

/// Each node has a client and a backend of its own, so it is checked without the others.
struct Stage {
    spec: Spec,
    /// The port that the last round added.
    port: Option<u16>,
    published: Published,
    pods: Vec<(Host, Backend)>,
}

impl SyncMarker {
    pub(crate) fn settle(&self, nodes: &[Node], publisher: &Publisher) -> Result<()> {
        let wanted = self.begun.load(Ordering::SeqCst) + 2;
        loop {
            let mut progress = self
                .round_ended
                .wait_while(lock(&self.progress), |now| {
                    now.in_a_round && now.served < wanted
                })
                .unwrap_or_else(PoisonError::into_inner);
            if progress.served >= wanted {
                return Ok(());
            }
            progress.in_a_round = true;
            drop(progress);

            let round = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
            let outcome = self.play(nodes, publisher, round);

            let mut progress = lock(&self.progress);
            progress.in_a_round = false;
            self.round_ended.notify_all();
            if outcome? == Round::Served {
                progress.served = round;
            }
            ensure!(
                round < wanted + MOST_VOID_ROUNDS,
                "kube-proxy never learns its zone"
            );
        }
    }

    fn play(&self, nodes: &[Node], publisher: &Publisher, round: u64) -> Result<Round> {
        let mut stage = lock(&self.stage);
        let stage = match &mut *stage {
            Some(stage) => stage,
            empty => empty.insert(Stage::build(nodes, publisher)?),
        };
        // Slices name their ports, so a new port needs the edits of both kinds of object.
        let port = FIRST_ROUND_PORT + (round % 9999) as u16;
        let old_flows = stage.open_conntrack_flows(nodes);
        stage.port = Some(port);
        stage.spec.ports([udp(STEADY_PORT), udp(port)]);
        stage.published.update(publisher, &mut stage.spec)?;

        let targets = stage.spec.cluster_ip(port);
        for (node, (client, _)) in nodes.iter().zip(&stage.pods) {
            node.wait_until_served(client, &targets)?;
        }
        for (node, mut flow) in old_flows {
            eventually(|| {
                let is_answered = matches!(flow.ask_expecting_silence()?, Outcome::Answered(_));
                ensure!(
                    !is_answered || node.proxy().is_none(),
                    "{} keeps a flow to a port that has gone",
                    node.name()
                );
                Ok(())
            })?;
        }
        let steady = || stage.spec.cluster_ip(STEADY_PORT);
        nodes[0].site.marker_targets.get_or_init(steady);

        let mut outcome = Round::Served;
        for node in nodes.iter().filter(|node| needs_restart(node)) {
            node.restart_proxy()?;
            outcome = Round::Void;
        }
        Ok(outcome)
    }
}

impl Stage {
    fn build(nodes: &[Node], publisher: &Publisher) -> Result<Self> {
        let pods = in_parallel(nodes, |node| {
            let backend = node.pod("marker")?.serve("marker", BACKEND_PORT)?;
            Ok((node.pod("marker-client")?, backend))
        })?;
        let mut spec = publisher.spec("marker");
        spec.named("marker")
            .internal_policy(Policy::Local)
            .backends(pods.iter().map(|(_, backend)| backend));
        Ok(Self {
            spec,
            port: None,
            published: Published::default(),
            pods,
        })
    }

    /// A flow to the changing port from each node whose agent is serving it.
    fn open_conntrack_flows<'a>(&self, nodes: &'a [Node]) -> Vec<(&'a Node, Connection)> {
        let mut flows = Vec::new();
        let Some(port) = self.port else {
            return flows;
        };
        for node in nodes {
            if node.launch().proxy.is_ours()
                && node.proxy().is_some()
                && let Ok(mut flow) = node.connect(self.spec.cluster_ip(port).udp()[0])
                && let Ok(Outcome::Answered(_)) = flow.ask_expecting_silence()
            {
                flows.push((node, flow));
            }
        }
        flows
    }
}

fn needs_restart(node: &Node) -> bool {
    !node.launch().proxy.is_ours()
        && (node.proxy().as_ref()).is_some_and(|proxy| has_missed_its_zone(&proxy.log()))
}
