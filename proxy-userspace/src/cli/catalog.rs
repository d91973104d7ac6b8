//! The Services in the maps, put back together by port.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};

use proxy_common::net::{ICMP, ICMPV6, Ip, SCTP, TCP, UDP};
use proxy_common::node::Signal;
use proxy_common::service::{
    BackendKey, Feature, Frontend, FrontendKey, FrontendKind, MemberKey, NodeId, ServicePortId, Set,
};

use super::selector::{Label, Selector};
use crate::datapath::Maps;

pub struct Port {
    pub id: ServicePortId,
    pub label: Label,
    pub protocol: u8,
    /// The ClusterIP comes first. A NodePort has its family's unspecified address.
    pub frontends: Vec<(SocketAddr, Frontend)>,
}

/// The ports that have a frontend which `selector` matches, with only those frontends, by name.
pub fn ports(maps: &Maps, selector: Option<&Selector>) -> io::Result<Vec<Port>> {
    let labels = labels(maps)?;
    let node_port_ip = match selector {
        Some(Selector::Address(ip, _)) if serves_node_ports(maps, *ip)? => Some(*ip),
        _ => None,
    };
    let mut ports = HashMap::new();
    maps.services.scan(|key: FrontendKey, frontend| {
        let (id, address) = (frontend.service_port, address((key.address, key.port)));
        let original = node_port_ip
            .filter(|ip| {
                frontend.kind() == FrontendKind::NodePort && ip.is_ipv4() == address.is_ipv4()
            })
            .map_or(address, |ip| SocketAddr::new(ip, key.port));
        if selector.is_none_or(|selector| selector.matches(labels.get(&id), &[original])) {
            let port = ports.entry(id).or_insert_with(|| Port {
                id,
                label: labels
                    .get(&id)
                    .cloned()
                    .unwrap_or_else(|| "(unnamed)".into()),
                protocol: key.protocol,
                frontends: Vec::new(),
            });
            port.frontends.push((address, frontend));
        }
    })?;
    let mut ports: Vec<_> = ports.into_values().collect();
    for port in &mut ports {
        port.frontends
            .sort_by_key(|(address, frontend)| (frontend.kind, *address));
    }
    ports.sort_by_cached_key(|port| (port.label.clone(), port.protocol, port.frontends[0].0));
    Ok(ports)
}

fn serves_node_ports(maps: &Maps, ip: IpAddr) -> io::Result<bool> {
    let ip = Ip::from(ip);
    let ip = if ip.is_v4_loopback() {
        Ip::v4_localhost()
    } else {
        ip
    };
    Ok(maps
        .node_addrs
        .get(&ip)?
        .is_some_and(|entry| entry.serves_node_ports != 0))
}

pub fn labels(maps: &Maps) -> io::Result<HashMap<ServicePortId, Label>> {
    let mut labels = HashMap::new();
    maps.names
        .scan(|id, name| drop(labels.insert(id, name.into())))?;
    Ok(labels)
}

/// Each branch of one of a frontend's sets, with its number of slots. The Service's own is first.
fn branches(maps: &Maps, frontend: &Frontend, set: Set) -> io::Result<Vec<(u8, u32)>> {
    let split = maps
        .splits
        .get(&BackendKey::new(frontend.service_port, set, 0))?;
    Ok(match split.filter(|_| frontend.has(Feature::Split)) {
        Some(split) => (0..)
            .zip(split.branches.map(|branch| branch.slots))
            .collect(),
        None => vec![(0, frontend.slots(set))],
    })
}

/// The distinct backends in one of a frontend's sets, with those that its split adds.
pub fn backends(
    maps: &Maps,
    frontend: &Frontend,
    set: Set,
) -> io::Result<BTreeMap<SocketAddr, NodeId>> {
    let mut backends = BTreeMap::new();
    for (branch, slots) in branches(maps, frontend, set)? {
        for slot in 0..slots {
            let key = BackendKey::new(frontend.service_port, set, slot).in_branch(branch);
            let backend = maps.backends.get(&key)?;
            backends.extend(backend.map(|backend| (address(backend.endpoint()), backend.node)));
        }
    }
    Ok(backends)
}

pub fn member(service_port: ServicePortId, backend: SocketAddr) -> MemberKey {
    MemberKey::new(service_port, (backend.ip().into(), backend.port()))
}

/// Whether the programs are keeping away from the ejected nodes.
pub fn failover_holds(maps: &Maps) -> io::Result<bool> {
    maps.signals().is_leased(Signal::FailoverLease)
}

/// The set that takes the connections meant for `set`.
pub fn set_in_force(maps: &Maps, frontend: &Frontend, set: Set) -> io::Result<Set> {
    let holds = failover_holds(maps)?;
    Ok(frontend.set_in_force(set, || holds))
}

pub fn address((ip, port): (Ip, u16)) -> SocketAddr {
    SocketAddr::new(ip.into(), port)
}

/// The maps know only whether a backend is on this node.
pub fn whereabouts(node: NodeId) -> &'static str {
    match node {
        NodeId::LOCAL => "local",
        NodeId::UNKNOWN => "unknown",
        _ => "remote",
    }
}

pub fn policy_name(frontend: &Frontend) -> &'static str {
    if frontend.local_policy == 0 {
        "Cluster"
    } else {
        "Local"
    }
}

pub fn protocol_name(protocol: u8) -> &'static str {
    match protocol {
        TCP => "TCP",
        UDP => "UDP",
        SCTP => "SCTP",
        ICMP | ICMPV6 => "ICMP",
        _ => "other",
    }
}
