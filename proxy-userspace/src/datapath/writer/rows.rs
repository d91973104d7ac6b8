//! A plan, as the map entries that it comes to. Pure.

use std::net::SocketAddr;

use ipnet::IpNet;
use proxy_common::hashing;
use proxy_common::net::{Ip, SCTP, TCP, UDP};
use proxy_common::service::{
    Backend, Frontend, FrontendKey, FrontendKind, Member, MemberKey, NodeId, PortName, RangeKey,
    Scheduler, ServicePortId, Set,
};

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
    /// Indexed by [`Set`].
    pub sets: [Slots; 3],
    /// The rest are sorted by key.
    pub members: Vec<(MemberKey, Member)>,
    pub loads: Vec<MemberKey>,
    pub ranges: Vec<RangeKey>,
}

#[derive(Clone, Debug, Default)]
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
        let sets = sets(id, port, failover);
        let is_udp = port.protocol == Protocol::Udp;
        let members = if is_udp || port.affinity_seconds.is_some() {
            members(id, failover.unwrap_or(port), &sets)
        } else {
            Vec::new()
        };
        let loads = match port.scheduler {
            Scheduler::RoundRobin => vec![MemberKey::turns(id)],
            Scheduler::LeastConnection => port
                .backends
                .iter()
                .map(|backend| MemberKey::new(id, endpoint(backend.address)))
                .collect(),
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
            is_hashed: port.scheduler.is_hashed(),
            sets: sets.map(|backends| Slots { backends }),
            members,
            loads,
            ranges,
        }
    }

    pub fn frontends(&self) -> impl Iterator<Item = (FrontendKey, Frontend)> + Clone {
        let [cluster_backends, local_backends, failover_backends] =
            self.sets.each_ref().map(|set| set.backends.len() as u32);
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
        let backends = |set: Set| &self.sets[set as usize].backends;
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
    let local = port
        .backends
        .iter()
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
        conntrack_only: port.conntrack_only.into(),
        ..Frontend::default()
    };
    (key, value)
}

/// Only the sets that some frontend can use are filled.
fn sets(id: ServicePortId, port: &PortPlan, failover: Option<&PortPlan>) -> [Vec<Backend>; 3] {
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
    let collect = |port: &PortPlan, is_in: &dyn Fn(&plan::Backend) -> bool| -> Vec<_> {
        port.backends
            .iter()
            .filter(|backend| is_in(backend))
            .map(row)
            .collect()
    };
    let uses_local = port
        .frontends
        .iter()
        .any(|frontend| frontend.policy == Policy::Local);
    let uses_cluster = port.frontends.iter().any(|frontend| {
        frontend.policy == Policy::Cluster || frontend.kind != FrontendKind::ClusterIp
    });
    let in_cluster = |backend: &plan::Backend| uses_cluster && backend.in_cluster_set;
    let cluster = collect(port, &in_cluster);
    let failover = failover
        .map(|failover| collect(failover, &in_cluster))
        .filter(|failover| *failover != cluster);
    [
        cluster,
        collect(port, &|backend| uses_local && backend.in_local_set),
        failover.unwrap_or_default(),
    ]
}

fn members(
    id: ServicePortId,
    port: &PortPlan,
    sets: &[Vec<Backend>; 3],
) -> Vec<(MemberKey, Member)> {
    let blank = Member {
        protocol: protocol_number(port.protocol),
        ..Member::default()
    };
    let serving = port
        .backends
        .iter()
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
    let in_sets = Set::ALL.iter().zip(sets).flat_map(|(set, backends)| {
        backends.iter().map(move |backend| {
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
