//! `--observe`: comparing kube-proxy's connections with what this proxy would have done.
//!
//! A connection is the same if any plan within the grace period, before it or after, could have
//! given it its backend and source address. So one that looks different waits that long.

mod connection;
mod findings;
mod history;
#[cfg(test)]
mod tests;
mod verdict;

use std::cell::LazyCell;
use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use proxy_common::node::Settings;
use proxy_common::service::FrontendKey;

use self::connection::Connection;
pub use self::connection::{Detector, Locator};
pub use self::findings::Observation;
use self::findings::{Findings, Skip};
use self::history::History;
use self::verdict::{Reason, Verdict};
use crate::datapath::conntrack::Translation;
use crate::metrics::ObservedMetrics;
use crate::model::Model;

/// The most distinct connections that may wait for a verdict.
const MOST_PENDING: usize = 65_536;

pub struct Comparison {
    grace: Duration,
    history: History,
    /// kube-proxy may still be acting on a state from before this, which the history lacks.
    history_began: Instant,
    /// How many alike connections wait.
    pending: HashMap<Connection, u64>,
    /// The same, with when the first was seen. Oldest first.
    queue: VecDeque<(Instant, Connection)>,
    findings: Findings,
}

impl Comparison {
    pub fn new(grace: Duration, metrics: ObservedMetrics, now: Instant) -> Self {
        Self {
            grace,
            history: History::default(),
            history_began: now,
            pending: HashMap::new(),
            queue: VecDeque::new(),
            findings: Findings::new(metrics),
        }
    }

    /// Call it after each event, since kube-proxy may act on any state that the cluster passes through.
    pub fn follow(&mut self, model: &mut Model, now: Instant) {
        for key in model.take_dirty().0.into_keys() {
            self.history.update(key, model, now);
        }
    }

    /// The history can't be relied on up to `now`, so no difference is drawn from it.
    pub fn unsettle(&mut self, now: Instant) {
        self.history_began = now;
    }

    pub fn note_lost_events(&mut self) {
        self.findings.skipped(1, Skip::Overload);
    }

    /// A quick test that passes over most of the node's other connections.
    pub fn may_concern(&self, flow: &Translation, model: &Model, now: Instant) -> bool {
        let key = FrontendKey::new(flow.original.protocol, flow.original.to());
        let is_claimed = |key| {
            self.history
                .claimants(key, self.before(now))
                .next()
                .is_some()
        };
        is_claimed(key)
            || is_claimed(verdict::node_port_key(key))
            || (flow.changes_destination() && is_cluster_ip(key.address.into(), model))
    }

    pub fn add(
        &mut self,
        connection: Connection,
        settings: &Settings,
        model: &Model,
        now: Instant,
    ) {
        match verdict::compare_with_plans(&connection, &self.history, settings, self.before(now)) {
            Some((Verdict::Same, _)) => return self.findings.same(1, false),
            Some((Verdict::MasqueradedByOthers, _)) => return self.findings.same(1, true),
            None if !is_for_unknown_service(&connection, model) => return,
            _ => {}
        }
        let is_full = self.pending.len() >= MOST_PENDING;
        match self.pending.entry(connection) {
            Entry::Occupied(mut alike) => *alike.get_mut() += 1,
            Entry::Vacant(_) if is_full => self.findings.skipped(1, Skip::Overload),
            Entry::Vacant(place) => {
                place.insert(1);
                self.queue.push_back((now, connection));
            }
        }
    }

    /// Gives their verdicts to the connections that have waited long enough.
    pub fn conclude(&mut self, settings: &Settings, model: &Model, now: Instant) {
        let due = self.before(now);
        let (history, earliest) = (&self.history, self.before(due));
        // The operator's rules may serve ports of these that the Service doesn't have.
        let annotated = LazyCell::new(|| {
            let claims = history
                .claims(earliest)
                .filter(|claim| claim.is_annotated());
            BTreeSet::from_iter(claims.map(|claim| claim.key.address))
        });
        while let Some((seen, connection)) = self.queue.pop_front_if(|(seen, _)| *seen <= due) {
            let count = self.pending.remove(&connection).unwrap_or_default();
            let start = self.before(seen);
            let (verdict, claimant) =
                match verdict::compare_with_plans(&connection, &self.history, settings, start) {
                    Some((verdict, claimant)) => (verdict, Some(claimant)),
                    None if !is_for_unknown_service(&connection, model) => continue,
                    None if annotated.contains(&connection.destination.address) => {
                        (Verdict::Annotated, None)
                    }
                    None => (Verdict::Different(Reason::UnknownService), None),
                };
            match verdict {
                Verdict::Same => self.findings.same(count, false),
                Verdict::MasqueradedByOthers => self.findings.same(count, true),
                Verdict::Annotated => self.findings.skipped(count, Skip::Annotated),
                Verdict::Different(_) if start < self.history_began => {
                    self.findings.skipped(count, Skip::Settling);
                }
                Verdict::Different(reason) => {
                    (self.findings).different(count, reason, &connection, claimant, model);
                }
            }
        }
        self.history.forget_before(earliest);
    }

    pub fn summary(&self) -> Observation {
        Observation {
            pending: self.pending.values().sum(),
            ..self.findings.summary()
        }
    }

    /// The start of the grace period that ends at `time`.
    fn before(&self, time: Instant) -> Instant {
        time.checked_sub(self.grace).unwrap_or(self.history_began)
    }
}

fn is_cluster_ip(ip: IpAddr, model: &Model) -> bool {
    model.service_cidrs().any(|range| range.contains(&ip))
        && model.foreign_ips().all(|foreign| foreign != ip)
}

fn is_for_unknown_service(connection: &Connection, model: &Model) -> bool {
    connection.backend.is_some() && is_cluster_ip(connection.destination.address.into(), model)
}
