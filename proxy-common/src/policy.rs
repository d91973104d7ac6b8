//! Which backends a client gets, whether its address is kept, and by which path.

use crate::net::{SCTP, TCP};
use crate::node::{Settings, Source};
use crate::service::{Feature, Frontend, FrontendKey, FrontendKind, Scheduler, Set};

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub source: Source,
    /// The socket is in the node's own network namespace.
    pub is_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub set: Set,
    /// A client that reaches itself is masqueraded whatever this says.
    pub masquerade: bool,
}

/// kube-proxy's traffic policy and masquerade rules.
#[inline(always)]
pub fn route(frontend: &Frontend, client: Client, masquerade_all: bool) -> Route {
    let local_policy = frontend.local_policy != 0;
    let (set, masquerade) = if frontend.kind() == FrontendKind::ClusterIp {
        let set = if local_policy {
            Set::Local
        } else {
            Set::Cluster
        };
        (set, masquerade_all || client.source == Source::NotPod)
    } else if !local_policy {
        (Set::Cluster, true)
    } else if client.source == Source::Pod {
        // Clients in the cluster get what the load balancer would give them.
        (Set::Cluster, false)
    } else if client.is_host {
        (Set::Cluster, true)
    } else {
        (Set::Local, false)
    };
    Route { set, masquerade }
}

coded! {
    /// The three ways in which a decision is carried out, in the order that a connection meets them.
    pub enum Path {
        Socket = 0 as "socket",
        Tc = 1 as "tc",
        Conntrack = 2 as "conntrack",
    }
}

coded! {
    /// Why a path leaves all of a frontend's connections to the next path, whatever the client.
    pub enum Obstacle {
        NotClusterIp = 0 as "only a ClusterIP takes this path",
        MasqueradeAll = 1 as "all traffic is masqueraded",
        Affinity = 2 as "session affinity needs the client's address",
        Scheduler = 3 as "the scheduler needs to see the connection",
        Mount = 4 as "before Linux 6.6, NFS and SMB can't take the socket path",
        Annotation = 5 as "the Service is annotated to take the conntrack path",
        Sctp = 6 as "only conntrack translates SCTP",
        HelperPort = 7 as "a conntrack helper may need to see this port's Service address",
        Udp = 8 as "a connected UDP socket would stay on a dead backend",
    }
}

/// Whether one of the kernel's conntrack helpers is meant for this port. A helper
/// rewrites addresses in the payload, and expects related connections.
#[inline(always)]
const fn has_helper(key: &FrontendKey) -> bool {
    if key.protocol == TCP {
        // FTP, H.323, PPTP, SIP, SANE and IRC.
        matches!(key.port, 21 | 1720 | 1723 | 5060 | 6566 | 6667)
    } else {
        // TFTP, H.323, SIP and Amanda.
        matches!(key.port, 69 | 1719 | 5060 | 10080)
    }
}

/// The tc path changes only the destination, and does so before netfilter sees the packet.
#[inline(always)]
pub fn tc_obstacle(
    key: &FrontendKey,
    frontend: &Frontend,
    settings: &Settings,
) -> Option<Obstacle> {
    Some(if frontend.kind() != FrontendKind::ClusterIp {
        Obstacle::NotClusterIp
    } else if frontend.has(Feature::ConntrackOnly) {
        Obstacle::Annotation
    } else if settings.masquerade_all != 0 {
        Obstacle::MasqueradeAll
    } else if key.protocol == SCTP {
        Obstacle::Sctp
    } else if has_helper(key) {
        Obstacle::HelperPort
    } else {
        return None;
    })
}

/// The socket path has the same limits. It also doesn't know the client's address, and
/// never sees the connection end.
#[inline(always)]
pub fn socket_obstacle(
    key: &FrontendKey,
    frontend: &Frontend,
    settings: &Settings,
) -> Option<Obstacle> {
    const PORTMAPPER: u16 = 111;
    const SMB: u16 = 445;
    const NFS: u16 = 2049;
    Some(
        if let Some(obstacle) = tc_obstacle(key, frontend, settings) {
            obstacle
        } else if key.protocol != TCP {
            Obstacle::Udp
        } else if frontend.affinity_seconds != 0 {
            Obstacle::Affinity
        } else if !matches!(
            frontend.scheduler(),
            Scheduler::Random | Scheduler::RoundRobin
        ) {
            Obstacle::Scheduler
        } else if settings.socket_spares_mounts != 0 && matches!(key.port, PORTMAPPER | SMB | NFS) {
            Obstacle::Mount
        } else {
            return None;
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_client_gets_the_set_and_source_that_kube_proxy_gives_it() {
        use FrontendKind::{ClusterIp, LoadBalancer, NodePort};
        use Set::{Cluster, Local};
        use Source::{NotPod, Pod, Unknown};
        // Kind, Local policy, source, host, masquerade-all; then the outcome.
        let cases = [
            (ClusterIp, false, Pod, false, false, Cluster, false),
            (ClusterIp, false, Pod, false, true, Cluster, true),
            (ClusterIp, false, NotPod, true, false, Cluster, true),
            (ClusterIp, false, Unknown, true, false, Cluster, false),
            (ClusterIp, true, NotPod, false, false, Local, true),
            (NodePort, false, Pod, false, false, Cluster, true),
            (NodePort, true, Pod, false, true, Cluster, false),
            (NodePort, true, Unknown, true, false, Cluster, true),
            (LoadBalancer, true, NotPod, false, true, Local, false),
            (LoadBalancer, true, Unknown, false, false, Local, false),
        ];
        for case @ (kind, local, source, is_host, all, set, masquerade) in cases {
            let frontend = Frontend {
                kind: kind as u8,
                local_policy: local.into(),
                ..Frontend::default()
            };
            assert_eq!(
                route(&frontend, Client { source, is_host }, all),
                Route { set, masquerade },
                "{case:?}"
            );
        }
    }
}
