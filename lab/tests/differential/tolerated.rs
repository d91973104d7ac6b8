//! The differences that are allowed. Each is named by its heading in `docs/differences.md`.

use std::net::IpAddr;

use lab::{Host, Ips, Node, Protocol, Proxy, SocketLb, Spec, Target};

use crate::sample::{Sight, Sights};

pub struct Circumstances<'a> {
    pub client: &'a Host,
    pub target: Target,
    pub service: &'a Spec,
    /// The node that first sees the client's packets.
    pub node: &'a Node,
    /// That node's other addresses, if it routes its own packets to pods that way.
    pub second_uplink: Option<Ips>,
}

/// Why the two sides may differ, if they differ only in source addresses, for a listed reason.
pub fn excuse(at: &Circumstances, ours: &Sights, theirs: &Sights) -> Option<&'static str> {
    if ours.len() != theirs.len() {
        return None;
    }
    let excuses = ours
        .iter()
        .zip(theirs)
        .filter(|(ours, theirs)| ours != theirs);
    let excuses = excuses.map(|pair| match pair {
        (
            Sight::Answered { backend, source },
            Sight::Answered {
                backend: same,
                source: their_source,
            },
        ) if backend == same => at.excuse_source(backend, *source, *their_source),
        _ => None,
    });
    excuses.collect::<Option<Vec<_>>>()?.pop()
}

impl Circumstances<'_> {
    fn excuse_source(&self, backend: &str, ours: IpAddr, theirs: IpAddr) -> Option<&'static str> {
        let is_node = self.client.ips() == self.node.ips();
        let has_shortcut = match self.node.launch().proxy {
            Proxy::Ours(SocketLb::All) => true,
            Proxy::Ours(SocketLb::Host) => is_node,
            _ => false,
        };
        let suits_shortcut = self.target.protocol == Protocol::Tcp
            && self.service.cluster_ips.contains(self.target.address.ip());
        if !has_shortcut || !suits_shortcut {
            None
        } else if is_node {
            let is_bridge = self
                .node
                .pod_cidrs()
                .iter()
                .any(|cidr| is_first_of(cidr, ours));
            (is_bridge && self.node.ips().contains(theirs))
                .then_some("A node that calls its own pod")
        } else {
            let calls_itself = backend == self.client.name() && self.client.ips().contains(ours);
            calls_itself.then_some("A pod that calls itself")
        }
    }
}

fn is_first_of(cidr: &str, ip: IpAddr) -> bool {
    let network = match ip {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() ^ 1).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() ^ 1).into()),
    };
    cidr.starts_with(&format!("{network}/"))
}
