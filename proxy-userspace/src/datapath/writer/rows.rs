//! A plan, as the map entries that it comes to. Pure.

use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use proxy_common::hashing;
use proxy_common::net::{Ip, SCTP, TCP, UDP};
use proxy_common::service::{
    Backend, BackendKey, Feature, Frontend, FrontendKey, FrontendKind, Member, MemberKey, NodeId,
    PortName, RangeKey, Scheduler, ServicePortId, Set,
};
use proxy_common::split::Split;

use crate::model::{Family, ServiceKey};
use crate::plan::{self, Policy, PortPlan, Protocol};

/// The programs score a hashed set of this size about as quickly as they would use their cache.
const LARGEST_UNCACHED_SET: usize = 8;

/// The entries of one Service port.
#[derive(Clone, Debug)]
pub struct PortRows {
    pub id: ServicePortId,
    pub name: PortName,
    pub is_hashed: bool,
    /// Their slot counts and digest are filled in by [`Self::frontends`].
    frontends: Vec<(FrontendKey, Frontend)>,
    /// The Service's own, and then one for each target of its split.
    pub branches: Vec<Branch>,
    pub slow_start: Option<Duration>,
    /// The rest are sorted by key.
    pub members: Vec<(MemberKey, Member)>,
    pub loads: Vec<MemberKey>,
    pub ranges: Vec<RangeKey>,
}

#[derive(Clone, Debug)]
pub struct Branch {
    percent: u8,
    /// Indexed by [`Set`].
    pub sets: [Slots; 3],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// Sorted by address.
    pub backends: Vec<Backend>,
}

/// A digest, so that no tenant can pick a name that collides with another's.
pub fn service_port_id(
    service: &ServiceKey,
    port: &str,
    protocol: Protocol,
    family: Family,
) -> ServicePortId {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    for part in [service.namespace.as_str(), service.name.as_str(), port] {
        digest.update(&(part.len() as u64).to_be_bytes());
        digest.update(part.as_bytes());
    }
    digest.update(&[protocol_number(protocol), u8::from(family == Family::V6)]);
    let first = digest
        .finish()
        .as_ref()
        .first_chunk()
        .copied()
        .map_or(0, u64::from_be_bytes);
    ServicePortId {
        id: first.max(ServicePortId::NONE.id + 1),
    }
}

/// FNV-1a, which is quick and the same in every build.
pub fn node_id(name: &str) -> NodeId {
    let hash = name.bytes().fold(0x811c_9dc5, |hash: u32, byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    NodeId {
        id: hash.max(NodeId::UNKNOWN.id + 1),
    }
}

fn protocol_number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
        Protocol::Sctp => SCTP,
    }
}

fn endpoint(address: SocketAddr) -> (Ip, u16) {
    (address.ip().into(), address.port())
}

pub fn range_key(owner: ServicePortId, range: IpNet) -> RangeKey {
    let mapped_bits = if range.addr().is_ipv4() { 96 } else { 0 };
    RangeKey::new(
        owner,
        range.network().into(),
        mapped_bits + u32::from(range.prefix_len()),
    )
}

impl PortRows {
    /// `failover` is the same port's plan with the ejected nodes left out.
    pub fn new(service: &ServiceKey, port: &PortPlan, failover: Option<&PortPlan>) -> Self {
        let id = service_port_id(service, port.name.as_str(), port.protocol, port.family);
        let branches = branches(id, port, failover);
        let is_udp = port.protocol == Protocol::Udp;
        let members = if is_udp || port.affinity_seconds.is_some() {
            members(id, failover.unwrap_or(port), &branches)
        } else {
            Vec::new()
        };
        let loads = match port.scheduler {
            Scheduler::RoundRobin => (0..branches.len() as u8)
                .map(|branch| MemberKey::turns(id, branch))
                .collect(),
            Scheduler::LeastConnection => {
                let key = |backend: &plan::Backend| MemberKey::new(id, endpoint(backend.address));
                let mut keys = Vec::from_iter(all_backends(port).map(key));
                keys.sort();
                keys.dedup();
                keys
            }
            Scheduler::Random | Scheduler::Maglev | Scheduler::MaglevPort => Vec::new(),
        };
        let ranges = port
            .frontends
            .iter()
            .flat_map(|frontend| frontend.source_ranges.iter().flatten());
        let mut ranges: Vec<_> = ranges.map(|range| range_key(id, *range)).collect();
        ranges.sort_unstable();
        ranges.dedup();
        let separator = if port.name.as_str().is_empty() {
            ""
        } else {
            ":"
        };
        Self {
            id,
            name: PortName::new(&format!(
                "{}/{}{separator}{}",
                service.namespace.as_str(),
                service.name.as_str(),
                port.name.as_str()
            )),
            frontends: port
                .frontends
                .iter()
                .map(|frontend| frontend_row(id, port, frontend))
                .collect(),
            is_hashed: port.scheduler.is_hashed() || port.has_direct_return(),
            branches,
            slow_start: port.care.slow_start,
            members,
            loads,
            ranges,
        }
    }

    pub fn frontends(&self) -> impl Iterator<Item = (FrontendKey, Frontend)> + Clone {
        let [cluster_backends, local_backends, failover_backends] = self.branches[0]
            .sets
            .each_ref()
            .map(|set| set.backends.len() as u32);
        let hash_digest = self.hash_digest();
        self.frontends.iter().map(move |(key, frontend)| {
            (
                *key,
                Frontend {
                    cluster_backends,
                    local_backends,
                    failover_backends,
                    hash_digest,
                    ..*frontend
                },
            )
        })
    }

    /// A frontend holds one digest, so it is of the large set that gets the most connections.
    fn hash_digest(&self) -> u32 {
        let backends = |set: Set| &self.branches[0].sets[set as usize].backends;
        let cached = [Set::Failover, Set::Cluster, Set::Local]
            .into_iter()
            .find(|set| self.is_hashed && backends(*set).len() > LARGEST_UNCACHED_SET);
        cached.map_or(0, |set| {
            let terms = backends(set)
                .iter()
                .map(|backend| hashing::digest_term(backend.endpoint()));
            hashing::set_digest(set, terms.fold(0, u32::wrapping_add))
        })
    }

    /// Every set of every branch, by the key of its first slot.
    pub fn sets(&self) -> impl Iterator<Item = (BackendKey, &Slots)> {
        (0..).zip(&self.branches).flat_map(move |(number, branch)| {
            let key = move |set: &Set| BackendKey::new(self.id, *set, 0).in_branch(number);
            Set::ALL.iter().map(key).zip(&branch.sets)
        })
    }

    /// The entries of `splits`.
    pub fn splits(&self) -> impl Iterator<Item = (BackendKey, Split)> + Clone {
        let sets = Set::ALL.iter().filter(|_| self.branches.len() > 1);
        sets.map(|set| {
            let slots = |branch: &Branch| branch.sets[*set as usize].backends.len() as u32;
            let targets = self.branches[1..]
                .iter()
                .map(|branch| (branch.percent, slots(branch)));
            (
                BackendKey::new(self.id, *set, 0),
                Split::new(slots(&self.branches[0]), targets),
            )
        })
    }

    /// Whether any set has a backend at `endpoint`.
    pub fn has_backend(&self, endpoint: (Ip, u16)) -> bool {
        (self.sets()).any(|(_, slots)| {
            slots
                .backends
                .binary_search_by_key(&endpoint, Backend::endpoint)
                .is_ok()
        })
    }

    pub fn retain_frontends(&mut self, is_kept: impl Fn(&FrontendKey) -> bool) {
        self.frontends.retain(|(key, _)| is_kept(key));
    }
}

pub fn frontend_row(
    id: ServicePortId,
    port: &PortPlan,
    frontend: &plan::Frontend,
) -> (FrontendKey, Frontend) {
    let key = FrontendKey::new(protocol_number(port.protocol), endpoint(frontend.address));
    let features = [
        (Feature::ConntrackOnly, port.conntrack_only),
        (Feature::Ejection, port.care.ejects),
        (Feature::SlowStart, port.care.slow_start.is_some()),
        (Feature::Split, !port.split.is_empty()),
    ];
    let features = features
        .into_iter()
        .filter_map(|(feature, is_on)| is_on.then_some(feature));
    let retries = if port.protocol == Protocol::Tcp {
        port.care.retries
    } else {
        0
    };
    let local = all_backends(port)
        .find(|backend| backend.local && (backend.in_cluster_set || backend.in_local_set));
    let value = Frontend {
        tag: key.tag(),
        affinity_seconds: port
            .affinity_seconds
            .unwrap_or(0)
            .min(proxy_common::service::LONGEST_AFFINITY_SECONDS),
        service_port: id,
        hairpin_port: local.map_or(0, |backend| backend.address.port()),
        kind: frontend.kind as u8,
        local_policy: (frontend.policy == Policy::Local).into(),
        has_endpoints: port.has_endpoints.into(),
        restricted: frontend.source_ranges.is_some().into(),
        scheduler: port.scheduler as u8,
        options: Frontend::options(features, retries),
        ..Frontend::default()
    };
    if !frontend.is_direct_return {
        return (key, value);
    }
    // Every node must pick the same backend, so nothing that one node remembers may count.
    let by_address = port.scheduler == Scheduler::Maglev || port.affinity_seconds.is_some();
    let scheduler = if by_address {
        Scheduler::Maglev
    } else {
        Scheduler::MaglevPort
    };
    let value = Frontend {
        scheduler: scheduler as u8,
        affinity_seconds: 0,
        options: Frontend::options([Feature::DirectReturn], 0),
        ..value
    };
    (key, value)
}

/// Each branch's percentage and backends. The Service's own has what the others leave.
fn planned_branches(port: &PortPlan) -> impl Iterator<Item = (u8, &[plan::Backend])> {
    let targets = port
        .split
        .iter()
        .map(|target| (target.percent, &target.backends[..]));
    std::iter::once((0, &port.backends[..])).chain(targets)
}

fn all_backends(port: &PortPlan) -> impl Iterator<Item = &plan::Backend> {
    planned_branches(port).flat_map(|(_, backends)| backends)
}

/// Only the sets that some frontend can use are filled.
fn branches(id: ServicePortId, port: &PortPlan, failover: Option<&PortPlan>) -> Vec<Branch> {
    let row = |backend: &plan::Backend| Backend {
        tag: Backend::tag_of(id),
        port: backend.address.port(),
        node: if backend.local {
            NodeId::LOCAL
        } else {
            backend
                .node
                .as_ref()
                .map_or(NodeId::UNKNOWN, |node| node_id(node.as_str()))
        },
        address: backend.address.ip().into(),
    };
    let collect = |backends: &[plan::Backend], is_in: &dyn Fn(&plan::Backend) -> bool| Slots {
        backends: backends
            .iter()
            .filter(|backend| is_in(backend))
            .map(row)
            .collect(),
    };
    let uses_local = port
        .frontends
        .iter()
        .any(|frontend| frontend.policy == Policy::Local);
    let uses_cluster = port.frontends.iter().any(|frontend| {
        frontend.policy == Policy::Cluster || frontend.kind != FrontendKind::ClusterIp
    });
    let in_cluster = |backend: &plan::Backend| uses_cluster && backend.in_cluster_set;
    let in_local = |backend: &plan::Backend| uses_local && backend.in_local_set;
    let branch = |(percent, backends)| Branch {
        percent,
        sets: [
            collect(backends, &in_cluster),
            collect(backends, &in_local),
            Slots::default(),
        ],
    };
    let mut branches = Vec::from_iter(planned_branches(port).map(branch));
    let spared = failover.into_iter().flat_map(planned_branches);
    let spared = Vec::from_iter(spared.map(|(_, backends)| collect(backends, &in_cluster)));
    if (branches.iter().zip(&spared))
        .any(|(branch, spared)| branch.sets[Set::Cluster as usize] != *spared)
    {
        for (branch, spared) in branches.iter_mut().zip(spared) {
            branch.sets[Set::Failover as usize] = spared;
        }
    }
    branches
}

fn members(id: ServicePortId, port: &PortPlan, branches: &[Branch]) -> Vec<(MemberKey, Member)> {
    let blank = Member {
        protocol: protocol_number(port.protocol),
        ..Member::default()
    };
    let serving = all_backends(port)
        .filter(|backend| backend.serving)
        .map(|backend| {
            (
                endpoint(backend.address),
                Member {
                    serving: 1,
                    ..blank
                },
            )
        });
    let sets = branches
        .iter()
        .flat_map(|branch| Set::ALL.iter().zip(&branch.sets));
    let in_sets = sets.flat_map(|(set, slots)| {
        slots.backends.iter().map(move |backend| {
            (
                backend.endpoint(),
                Member {
                    sets: set.bit(),
                    ..blank
                },
            )
        })
    });
    let mut members: Vec<_> = serving
        .chain(in_sets)
        .map(|(endpoint, member)| (MemberKey::new(id, endpoint), member))
        .collect();
    members.sort_by_key(|(key, _)| *key);
    members.dedup_by(|(key, member), (kept_key, kept)| {
        if key == kept_key {
            kept.sets |= member.sets;
            kept.serving |= member.serving;
        }
        key == kept_key
    });
    members
}

impl Slots {
    /// The writes that bring `present`, a set's slots in order, to hold these
    /// backends. One that is already in a slot that remains stays there, so a
    /// change of one backend is one write.
    pub fn writes(&self, present: impl Iterator<Item = (u32, Backend)>) -> Vec<(u32, Backend)> {
        let count = self.backends.len();
        let (mut is_filled, mut is_placed) = (vec![false; count], vec![false; count]);
        // Most slots are in the order of their addresses, which saves the search.
        let mut likely = 0;
        for (slot, held) in present
            .map(|(slot, held)| (slot as usize, held))
            .take_while(|(slot, _)| *slot < count)
        {
            let position = if self.backends.get(likely) == Some(&held) {
                Some(likely)
            } else {
                self.backends
                    .binary_search_by_key(&held.endpoint(), Backend::endpoint)
                    .ok()
            };
            if let Some(position) = position
                .filter(|position| self.backends[*position] == held && !is_placed[*position])
            {
                (is_filled[slot], is_placed[position], likely) = (true, true, position + 1);
            }
        }
        let unset = |flags: Vec<bool>| {
            flags
                .into_iter()
                .enumerate()
                .filter(|(_, is_set)| !is_set)
                .map(|(index, _)| index)
        };
        unset(is_filled)
            .zip(unset(is_placed))
            .map(|(slot, position)| (slot as u32, self.backends[position]))
            .collect()
    }
}
