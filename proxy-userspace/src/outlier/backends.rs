//! Ejecting the backends that keep failing: from their failures, through a verdict, to the map
//! `ejections`. An entry there also has the programs note when that backend accepts a connection.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use proxy_common::net::UDP;
use proxy_common::outlier::{Ejection, Failure, MOST_OUTLIERS, Scope};
use proxy_common::service::{MemberKey, NodeId, ServicePortId};
use proxy_common::time::Moment;

use super::failures::Failures;
use super::verdict::{Endpoint, Suspects};
use crate::datapath::writer::{Departure, Writer};
use crate::datapath::{self, Map, Maps, Signals};
use crate::metrics::Metrics;
use crate::model::Printable;

pub struct Backends {
    failures: Failures,
    ports: BTreeMap<ServicePortId, Suspects>,
    ejections: Ejections,
    metrics: Arc<Metrics>,
}

/// The map, and the signal that says whether it is empty.
struct Ejections {
    map: Map<MemberKey, Ejection>,
    keys: HashSet<MemberKey>,
    signals: Signals,
}

impl Ejections {
    fn put(&mut self, key: MemberKey, ejection: &Ejection) -> io::Result<()> {
        self.map.put(&key, ejection)?;
        self.keys.insert(key);
        self.signals.set_outliers(self.keys.len())
    }

    fn remove(&mut self, key: MemberKey) -> io::Result<()> {
        self.map.remove(&key)?;
        self.keys.remove(&key);
        self.signals.set_outliers(self.keys.len())
    }
}

pub fn take_all_back(maps: &Maps) -> io::Result<()> {
    maps.signals().set_outliers(0)?;
    (maps.ejections.entries()?.iter()).try_for_each(|(key, _)| maps.ejections.remove(key))
}

impl Backends {
    /// Backends that the last agent ejected stay ejected.
    pub fn start(maps: &Maps, metrics: Arc<Metrics>) -> Result<Self> {
        let (mut ports, mut keys) = (BTreeMap::<_, Suspects>::new(), HashSet::new());
        for (key, ejection) in maps.ejections.entries()? {
            let suspects = ports.entry(key.service_port).or_default();
            if key.is_backend() {
                suspects.adopt(key.endpoint(), ejection, datapath::now());
            }
            keys.insert(key);
        }
        maps.signals().set_outliers(keys.len())?;
        Ok(Self {
            failures: Failures::open(maps)?,
            ports,
            ejections: Ejections {
                map: maps.ejections.clone(),
                keys,
                signals: maps.signals(),
            },
            metrics,
        })
    }

    /// Returns whether it has ejected a UDP backend.
    pub fn poll(&mut self, departures: &[Departure], writer: &Writer) -> io::Result<bool> {
        let now = datapath::now();
        for failure in with_udp_ports(self.failures.take(now)?, writer) {
            self.note_failure(&failure, now)?;
        }
        if self.ports.is_empty() {
            return Ok(false);
        }
        // Another pod may get the address.
        let key = |gone: &Departure| MemberKey::new(gone.service_port, gone.backend.endpoint());
        let departed = HashSet::<_>::from_iter(departures.iter().map(key));
        self.forget(now, |key| departed.contains(&key))?;
        if !self.ports.values().any(Suspects::has_streak) {
            return Ok(false);
        }
        for (key, Ejection { accepted, .. }) in self.ejections.map.entries()? {
            if let Some(suspects) = self
                .ports
                .get_mut(&key.service_port)
                .filter(|_| accepted.millis != 0)
            {
                suspects.note_acceptance(key.is_backend().then(|| key.endpoint()), accepted);
            }
        }
        let mut moves_udp = false;
        for (id, suspects) in &mut self.ports {
            for (backend, ejection) in suspects.eject_due(|| writer.backends_of(*id).len(), now) {
                let key = MemberKey::new(*id, backend);
                self.ejections.put(key, &ejection)?;
                self.metrics.backend_ejected(ejection.scope_at(now));
                log_ejection(key, &ejection, writer, now);
                moves_udp |=
                    (writer.tables.members.get(&key)).is_some_and(|member| member.protocol == UDP);
            }
        }
        Ok(moves_udp)
    }

    /// Takes back the backends of nodes that answer again, since they failed with their node.
    pub fn pardon_nodes(&mut self, nodes: &HashSet<NodeId>, writer: &Writer) -> io::Result<()> {
        let mut pardoned = HashSet::new();
        for id in self.ports.keys() {
            let backends = writer
                .backends_of(*id)
                .into_iter()
                .filter(|backend| nodes.contains(&backend.node));
            pardoned.extend(backends.map(|backend| MemberKey::new(*id, backend.endpoint())));
        }
        self.forget(datapath::now(), |key| pardoned.contains(&key))
    }

    fn note_failure(&mut self, failure: &Failure, now: Moment) -> io::Result<()> {
        let (key, id) = (failure.backend, failure.backend.service_port);
        if !self.ejections.keys.contains(&key) && self.ejections.keys.len() + 2 > MOST_OUTLIERS {
            return Ok(());
        }
        let suspects = self.ports.entry(id).or_default();
        if !suspects.has(key.endpoint()) {
            suspects.adopt(key.endpoint(), Ejection::default(), now);
        }
        suspects.note_failure(failure, now);
        for watched in [key, Ejection::any_backend(id)] {
            if !self.ejections.keys.contains(&watched) {
                self.ejections.put(watched, &Ejection::default())?;
            }
        }
        Ok(())
    }

    fn forget(&mut self, now: Moment, is_pardoned: impl Fn(MemberKey) -> bool) -> io::Result<()> {
        let mut forgotten = Vec::new();
        self.ports.retain(|id, suspects| {
            let key = |backend| MemberKey::new(*id, backend);
            let backends = suspects.forget(now, |backend| is_pardoned(key(backend)));
            forgotten.extend(backends.into_iter().map(key));
            forgotten.extend(suspects.is_empty().then(|| Ejection::any_backend(*id)));
            !suspects.is_empty()
        });
        forgotten
            .into_iter()
            .try_for_each(|key| self.ejections.remove(key))
    }
}

/// A UDP failure names no Service, so it counts in each port that has its backend.
fn with_udp_ports(mut failures: Vec<Failure>, writer: &Writer) -> Vec<Failure> {
    let mut unplaced = HashMap::<Endpoint, Vec<Failure>>::new();
    for failure in failures.extract_if(.., |failure| {
        failure.backend.service_port == ServicePortId::NONE
    }) {
        unplaced
            .entry(failure.backend.endpoint())
            .or_default()
            .push(failure);
    }
    if !unplaced.is_empty() {
        for (key, _) in writer
            .tables
            .members
            .iter()
            .filter(|(_, member)| member.protocol == UDP)
        {
            let own = unplaced.get(&key.endpoint()).into_iter().flatten();
            failures.extend(own.map(|failure| Failure {
                backend: *key,
                ..*failure
            }));
        }
    }
    failures
}

fn log_ejection(key: MemberKey, ejection: &Ejection, writer: &Writer, now: Moment) {
    let whom = match ejection.scope_at(now) {
        Scope::Client => IpAddr::from(ejection.client).to_string(),
        Scope::Node => "this node".into(),
        _ => "every client".into(),
    };
    tracing::warn!(
        service = %Printable(writer.name_of(key.service_port)),
        backend = %SocketAddr::new(key.address.into(), key.port),
        "ejected for {} s: the backend keeps failing {whom}",
        ejection.until.since(now) / 1000,
    );
}
