//! Each Service's plan, with what it has lately been.
//!
//! kube-proxy hears of a change a little sooner or later than we do, and may pair a new Service
//! with its old slices. So frontends and backends each keep their own past.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::net::SocketAddr;
use std::time::Instant;

use ipnet::IpNet;
use proxy_common::service::{Feature, Frontend, FrontendKey, FrontendKind, ServicePortId, Set};

use crate::datapath::writer::{frontend_row, service_port_id};
use crate::model::{Family, Model, Name, Policy, Service, ServiceKey};
use crate::plan::{self, PortPlan};

/// When something was in a plan.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    since: Instant,
    until: Option<Instant>,
}

impl Span {
    /// At some time from `start` on.
    pub fn reaches(self, start: Instant) -> bool {
        self.until.is_none_or(|until| until >= start)
    }

    /// All the time from `start` on.
    pub fn covers(self, start: Instant) -> bool {
        self.since <= start && self.until.is_none()
    }
}

/// A Service's claim to an address and port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Claim {
    pub key: FrontendKey,
    pub port_name: Name,
    pub frontend: Frontend,
    pub source_ranges: Option<Vec<IpNet>>,
    /// The Service asks for it, but the plan leaves it out.
    pub is_refused: bool,
}

impl Claim {
    /// Whether the operator's rules come first on its address.
    pub fn is_annotated(&self) -> bool {
        self.frontend.has(Feature::ConntrackOnly) && self.frontend.kind() == FrontendKind::ClusterIp
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Slot {
    port: ServicePortId,
    set: Set,
    backend: SocketAddr,
}

#[derive(Default)]
struct Record {
    claims: HashMap<Claim, Span>,
    slots: HashMap<Slot, Span>,
}

#[derive(Clone, Copy)]
pub struct Claimant<'a> {
    pub service: &'a ServiceKey,
    pub claim: &'a Claim,
    pub span: Span,
    record: &'a Record,
}

impl Claimant<'_> {
    pub fn has_had(&self, set: Set, backend: SocketAddr, start: Instant) -> bool {
        let port = self.claim.frontend.service_port;
        let span = self.record.slots.get(&Slot { port, set, backend });
        span.is_some_and(|span| span.reaches(start))
    }

    pub fn has_steady_backend(&self, set: Set, start: Instant) -> bool {
        let port = self.claim.frontend.service_port;
        (self.record.slots.iter())
            .any(|(slot, span)| (slot.port, slot.set) == (port, set) && span.covers(start))
    }
}

#[derive(Default)]
pub struct History {
    records: HashMap<ServiceKey, Record>,
    claimed_by: HashMap<FrontendKey, Vec<ServiceKey>>,
    /// Oldest first.
    changes: VecDeque<(Instant, ServiceKey)>,
}

impl History {
    pub fn update(&mut self, key: ServiceKey, model: &Model, now: Instant) {
        let (mut claims, mut slots) = (HashSet::new(), HashSet::new());
        if let Some((service, slices)) = model.get(&key) {
            for port in plan::plan(service, slices, model.facts()).ports {
                let id = service_port_id(&key, port.name.as_str(), port.protocol, port.family);
                claims.extend(claims_of(service, id, &port));
                slots.extend(slots_of(id, &port));
            }
        }
        for claim in &claims {
            let services = self.claimed_by.entry(claim.key).or_default();
            if !services.contains(&key) {
                services.push(key.clone());
            }
        }
        let record = self.records.entry(key.clone()).or_default();
        advance(&mut record.claims, claims, now);
        advance(&mut record.slots, slots, now);
        self.changes.push_back((now, key));
    }

    /// Those who have claimed `key` at some time from `start` on.
    pub fn claimants(
        &self,
        key: FrontendKey,
        start: Instant,
    ) -> impl Iterator<Item = Claimant<'_>> {
        let services = self.claimed_by.get(&key).into_iter().flatten();
        services.flat_map(move |service| {
            let record = &self.records[service];
            (record.claims.iter())
                .filter(move |(claim, span)| claim.key == key && span.reaches(start))
                .map(move |(claim, &span)| Claimant {
                    service,
                    claim,
                    span,
                    record,
                })
        })
    }

    /// Every claim from `start` on.
    pub fn claims(&self, start: Instant) -> impl Iterator<Item = &Claim> {
        let claims = self.records.values().flat_map(|record| &record.claims);
        claims.filter_map(move |(claim, span)| span.reaches(start).then_some(claim))
    }

    pub fn forget_before(&mut self, start: Instant) {
        let mut changed = HashSet::new();
        while let Some((_, key)) = self.changes.pop_front_if(|(time, _)| *time < start) {
            changed.insert(key);
        }
        for key in changed {
            let Some(record) = self.records.get_mut(&key) else {
                continue;
            };
            record.slots.retain(|_, span| span.reaches(start));
            let ended = record.claims.extract_if(|_, span| !span.reaches(start));
            for (ended, _) in ended.collect::<Vec<_>>() {
                if record.claims.keys().all(|claim| claim.key != ended.key)
                    && let Some(services) = self.claimed_by.get_mut(&ended.key)
                {
                    services.retain(|service| *service != key);
                    if services.is_empty() {
                        self.claimed_by.remove(&ended.key);
                    }
                }
            }
            if record.claims.is_empty() && record.slots.is_empty() {
                self.records.remove(&key);
            }
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.claimed_by.is_empty() && self.changes.is_empty()
    }
}

fn advance<T: Eq + Hash>(past: &mut HashMap<T, Span>, mut present: HashSet<T>, now: Instant) {
    for (item, span) in past.iter_mut().filter(|(_, span)| span.until.is_none()) {
        if !present.remove(item) {
            span.until = Some(now);
        }
    }
    let (since, until) = (now, None);
    past.extend(
        present
            .into_iter()
            .map(|item| (item, Span { since, until })),
    );
}

fn claims_of(service: &Service, id: ServicePortId, port: &PortPlan) -> Vec<Claim> {
    let claim = |planned: &plan::Frontend, is_refused| {
        let (key, mut frontend) = frontend_row(id, port, planned);
        // These follow the endpoints, which have a past of their own.
        (frontend.hairpin_port, frontend.has_endpoints) = (0, 0);
        Claim {
            key,
            port_name: port.name.clone(),
            frontend,
            source_ranges: planned.source_ranges.clone(),
            is_refused,
        }
    };
    let number = port.frontends[0].address.port();
    let refused = (service
        .external_ips
        .iter()
        .chain(&service.load_balancer_ips))
    .filter(|ip| Family::of(**ip) == port.family)
    .map(|ip| SocketAddr::new(*ip, number))
    .filter(|address| port.frontends.iter().all(|kept| kept.address != *address))
    .map(|address| plan::Frontend {
        kind: FrontendKind::ExternalIp,
        address,
        policy: Policy::Cluster,
        source_ranges: None,
        is_direct_return: false,
    });
    let served = port.frontends.iter().map(|planned| claim(planned, false));
    served
        .chain(refused.map(|left_out| claim(&left_out, true)))
        .collect()
}

fn slots_of(id: ServicePortId, port: &PortPlan) -> impl Iterator<Item = Slot> {
    port.backends.iter().flat_map(move |backend| {
        let sets = [
            backend.in_cluster_set.then_some(Set::Cluster),
            backend.in_local_set.then_some(Set::Local),
        ];
        sets.into_iter().flatten().map(move |set| Slot {
            port: id,
            set,
            backend: backend.address,
        })
    })
}
