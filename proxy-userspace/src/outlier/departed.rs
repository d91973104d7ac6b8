//! Resetting the connections to a backend that has left its Service, if its node is dead.
//!
//! Either can happen first, and idle connections raise no suspicion. So a backend that leaves is
//! followed for as long as this node has connections to it, and its node is probed meanwhile.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use proxy_common::service::{MemberKey, NodeId, ServicePortId};

use super::nodes::Nodes;
use crate::datapath::writer::{Departure, node_id};
use crate::datapath::{Maps, stranded};
use crate::metrics::Metrics;
use crate::model::{Endpoint, Model, ServiceKey};
use crate::pace::{self, Pace};

const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Looking for connections reads conntrack's whole table.
const SEARCHES: Pace = Pace {
    factor: 200,
    shortest: Duration::from_millis(500),
    longest: Duration::from_secs(30),
};
/// Between searches while no backend has newly left.
const LONG_REST: Duration = Duration::from_secs(30);
/// Up to this many are probed before a search has shown that they have connections.
const MOST_PROBED_UNSURE: usize = 32;

pub struct Departed {
    backends: BTreeMap<MemberKey, Followed>,
    /// It also yields its cost.
    search: Option<JoinHandle<(io::Result<Searched>, Duration)>>,
    next_review: Instant,
    last_search: Instant,
    next_search: Instant,
    metrics: Arc<Metrics>,
}

struct Followed {
    service: Option<ServiceKey>,
    node: NodeId,
    /// When a search last found connections to it.
    found: Option<Instant>,
    probed: Option<Instant>,
}

/// Each backend that was looked for, and whether this node has connections to it.
type Searched = Vec<(MemberKey, bool)>;

/// Its connections are never touched, even if it has left the sets.
fn is_alive_or_terminating(endpoint: &Endpoint) -> bool {
    endpoint.ready || endpoint.serving || endpoint.terminating
}

impl Departed {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            backends: BTreeMap::new(),
            search: None,
            next_review: Instant::now(),
            last_search: Instant::now(),
            next_search: Instant::now(),
            metrics,
        }
    }

    pub fn poll(
        &mut self,
        departures: Vec<Departure>,
        nodes: &mut Nodes,
        model: &Model,
        maps: &Maps,
    ) {
        let now = Instant::now();
        let mut is_due = now >= self.next_review && !self.backends.is_empty();
        for Departure {
            service,
            service_port,
            backend,
        } in departures
        {
            if nodes.is_acquainted_with(backend.node) {
                let followed = Followed {
                    service,
                    node: backend.node,
                    found: None,
                    probed: None,
                };
                self.backends
                    .insert(MemberKey::new(service_port, backend.endpoint()), followed);
                is_due = true;
            }
        }
        if !is_due {
            return;
        }
        self.next_review = now + REVIEW_INTERVAL;
        self.conclude_search(now);

        let (mut stranded, are_few) = (Vec::new(), self.backends.len() <= MOST_PROBED_UNSURE);
        for key in self.gone(model) {
            let Some(followed) = self.backends.get_mut(&key) else {
                continue;
            };
            let probes_again =
                |probed| (are_few || followed.found.is_some()) && now >= probed + PROBE_INTERVAL;
            if nodes.is_ejected(followed.node) {
                stranded.push((key, followed.node));
            } else if followed.probed.is_none_or(probes_again) {
                followed.probed = Some(now);
                nodes.check(followed.node, model);
            }
        }
        let is_unsure =
            |followed: &Followed| followed.found.is_none_or(|found| now >= found + LONG_REST);
        if !stranded.is_empty() {
            self.start_resets(&stranded, model, maps);
        } else if self.search.is_none()
            && now >= self.next_search
            && self.backends.values().any(is_unsure)
        {
            let (keys, maps) = (Vec::from_iter(self.backends.keys().copied()), maps.clone());
            self.last_search = now;
            self.search = spawn(move || pace::with_cost(|| search(&maps, keys)));
        }
        nodes.keep(
            self.backends
                .values()
                .map(|followed| followed.node)
                .collect(),
        );
    }

    /// Those that their Service no longer lists, or lists as failing its readiness probe.
    fn gone(&self, model: &Model) -> Vec<MemberKey> {
        let mut listed = HashMap::<&ServiceKey, HashSet<IpAddr>>::new();
        let gone = self.backends.iter().filter(|(key, followed)| {
            followed.service.as_ref().is_none_or(|service| {
                let endpoints = || {
                    model
                        .endpoints_of(service)
                        .filter(|found| is_alive_or_terminating(found))
                };
                let ips = listed
                    .entry(service)
                    .or_insert_with(|| endpoints().map(|found| found.ip).collect());
                !ips.contains(&key.address.into())
            })
        });
        gone.map(|(key, _)| *key).collect()
    }

    fn conclude_search(&mut self, now: Instant) {
        let Some(Ok((searched, cost))) = self
            .search
            .take_if(|search| search.is_finished())
            .map(JoinHandle::join)
        else {
            return;
        };
        self.next_search = self.last_search + SEARCHES.rest(cost);
        let searched = searched
            .inspect_err(|error| tracing::warn!("can't look for open connections: {error}"));
        for (key, has_connections) in searched.unwrap_or_default() {
            match self.backends.get_mut(&key) {
                Some(followed) if has_connections => followed.found = Some(now),
                _ => drop(self.backends.remove(&key)),
            }
        }
    }

    fn start_resets(&mut self, stranded: &[(MemberKey, NodeId)], model: &Model, maps: &Maps) {
        let nodes = HashMap::<IpAddr, _>::from_iter(
            stranded
                .iter()
                .map(|(key, node)| (key.address.into(), *node)),
        );
        let (mut listed, mut spared) = (HashSet::new(), HashSet::new());
        for endpoint in model
            .endpoints()
            .filter(|found| nodes.contains_key(&found.ip))
        {
            // A pod on another node may have the address by now.
            let has_moved = (endpoint.node.as_ref())
                .is_none_or(|name| node_id(name.as_str()) != nodes[&endpoint.ip]);
            listed.extend(is_alive_or_terminating(endpoint).then_some(endpoint.ip));
            spared.extend((endpoint.terminating || has_moved).then_some(endpoint.ip));
        }
        let mut doomed = HashSet::new();
        for (key, _) in stranded {
            self.backends.remove(key);
            if !spared.contains(&key.address.into()) {
                doomed.insert(*key);
                // Connections of no known Service may be those of one that still lists it.
                let unknown = MemberKey::new(ServicePortId::NONE, key.endpoint());
                doomed.extend((!listed.contains(&key.address.into())).then_some(unknown));
            }
        }
        let (maps, metrics) = (maps.clone(), self.metrics.clone());
        spawn(move || {
            if let Err(error) = reset(&maps, &doomed, &metrics) {
                tracing::warn!("can't reset every connection to a dead node's backends: {error}");
            }
        });
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<JoinHandle<T>> {
    let started = thread::Builder::new().name("departed".into()).spawn(work);
    started
        .inspect_err(|error| tracing::warn!("can't start a thread: {error}"))
        .ok()
}

fn search(maps: &Maps, keys: Vec<MemberKey>) -> io::Result<Searched> {
    let connections = stranded::find(maps, &keys.iter().map(MemberKey::endpoint).collect())?;
    let in_use = HashSet::<_>::from_iter(connections.iter().map(|found| found.backend.endpoint()));
    Ok(keys
        .into_iter()
        .map(|key| (key, in_use.contains(&key.endpoint())))
        .collect())
}

fn reset(maps: &Maps, doomed: &HashSet<MemberKey>, metrics: &Metrics) -> io::Result<()> {
    let mut connections = stranded::find(maps, &doomed.iter().map(MemberKey::endpoint).collect())?;
    connections.retain(|connection| doomed.contains(&connection.backend));
    if connections.is_empty() {
        return Ok(());
    }
    let count = connections.len();
    tracing::info!(
        count,
        "resetting the connections to backends that have gone with their node"
    );
    metrics.connection_resets.inc_by(count as u64);
    stranded::reset(&connections)
}
