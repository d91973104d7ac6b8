//! The differences that are allowed. Each is named by its heading in `docs/differences.md`.

use std::io::ErrorKind;
use std::net::IpAddr;

use lab::{Host, Node, Outcome, PATIENCE, Protocol, Proxy, SocketLb, Spec, Target};

use crate::sample::{Sight, Sights};

/// Chance or a slow answer can look the same, so this one must be confirmed as a difference is.
pub const RETRIED: &str = "A backend that fails";

pub struct Circumstances<'a> {
    pub client: &'a Host,
    pub target: Target,
    pub service: &'a Spec,
    /// The node that first sees the client's packets.
    pub node: &'a Node,
}

/// Why the two sides may differ, if it is only for a listed reason.
pub fn excuse(at: &Circumstances, ours: &Sights, theirs: &Sights) -> Option<&'static str> {
    let send_fails = Sight::Failed(ErrorKind::PermissionDenied);
    if at.is_udp_to_own_node_port()
        && *theirs == [Sight::Refused].into()
        && *ours == [Sight::Refused, send_fails].into()
    {
        return Some("Refusals");
    }
    // kube-proxy shows each backend's failure, where a retry finds one that answers.
    let is_answered = matches!(ours.first(), Some(Sight::Answered { .. }));
    let is_hidden = |sight: &&Sight| {
        is_answered
            && at.target.protocol == Protocol::Tcp
            && matches!(sight, Sight::Refused | Sight::Dropped)
            && !ours.contains(sight)
    };
    let (hidden, theirs): (Vec<_>, Vec<_>) = theirs.iter().partition(is_hidden);
    if ours.len() != theirs.len() {
        return None;
    }
    let excuses = ours
        .iter()
        .zip(theirs)
        .filter(|(ours, theirs)| ours != theirs);
    let excuses = excuses.map(|pair| match pair {
        (Sight::Answered { backend, source }, Sight::Answered { backend: same, .. })
            if backend == same =>
        {
            at.excuse_source(backend, *source)
        }
        _ => None,
    });
    let for_source = excuses.collect::<Option<Vec<_>>>()?.pop();
    (!hidden.is_empty()).then_some(RETRIED).or(for_source)
}

impl Circumstances<'_> {
    fn is_udp_to_own_node_port(&self) -> bool {
        let mut node_ports = self.service.node_ports.values();
        self.client.ips() == self.node.ips()
            && self.target.protocol == Protocol::Udp
            && node_ports.any(|port| *port == self.target.address.port())
    }

    fn excuse_source(&self, backend: &str, ours: IpAddr) -> Option<&'static str> {
        let is_node = self.client.ips() == self.node.ips();
        let has_socket_path = match self.node.launch().proxy {
            Proxy::Ours(SocketLb::All) => true,
            Proxy::Ours(SocketLb::Host) => is_node,
            _ => false,
        };
        let suits_socket_path = self.target.protocol == Protocol::Tcp
            && self.service.cluster_ips.contains(self.target.address.ip());
        if !has_socket_path || !suits_socket_path {
            None
        } else if is_node {
            self.is_seen_directly_as(backend, ours)
                .then_some("The node's own TCP")
        } else {
            let calls_itself = backend == self.client.name() && self.client.ips().contains(ours);
            calls_itself.then_some("A pod that calls itself")
        }
    }

    /// Whether `backend` sees `source` when the client connects straight to it.
    fn is_seen_directly_as(&self, backend: &str, source: IpAddr) -> bool {
        self.service.endpoints.iter().any(|endpoint| {
            let direct = Target {
                address: (endpoint.ips.of(self.target.family()), endpoint.port).into(),
                ..self.target
            };
            matches!(
                self.client.probe(direct, PATIENCE),
                Ok(Outcome::Answered(answer))
                    if answer.backend == backend && answer.source.ip() == source
            )
        })
    }
}
