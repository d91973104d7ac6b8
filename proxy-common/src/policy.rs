//! Which backends a client gets, whether its address is kept, and by which path.

use crate::node::Settings;
use crate::service::{Frontend, FrontendKind, Scheduler, Set};

coded! {
    /// What local-traffic detection says of a client.
    pub enum Source {
        /// No detection is configured for the family.
        Unknown = 0 as "unknown",
        Pod = 1 as "pod",
        NotPod = 2 as "not a pod",
    }
}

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
        // Clients inside the cluster get what the load balancer would give them.
        (Set::Cluster, false)
    } else if client.is_host {
        (Set::Cluster, true)
    } else {
        (Set::Local, false)
    };
    Route { set, masquerade }
}

coded! {
    /// Why a frontend's connections can't be decided at `connect()`, whoever makes them.
    pub enum Obstacle {
        NotClusterIp = 0 as "only a ClusterIP takes the socket shortcut",
        MasqueradeAll = 1 as "all traffic is masqueraded",
        Affinity = 2 as "session affinity needs the client's address",
        Scheduler = 3 as "the scheduler needs to see the connection",
        Mount = 4 as "before Linux 6.6, NFS and SMB can't take the socket shortcut",
    }
}

/// The socket hook doesn't know the client's address, can't change it, and never
/// sees the connection end.
#[inline(always)]
pub fn shortcut_obstacle(frontend: &Frontend, port: u16, settings: &Settings) -> Option<Obstacle> {
    const PORTMAPPER: u16 = 111;
    const SMB: u16 = 445;
    const NFS: u16 = 2049;
    Some(if frontend.kind() != FrontendKind::ClusterIp {
        Obstacle::NotClusterIp
    } else if settings.masquerade_all != 0 {
        Obstacle::MasqueradeAll
    } else if frontend.affinity_seconds != 0 {
        Obstacle::Affinity
    } else if !matches!(
        frontend.scheduler(),
        Scheduler::Random | Scheduler::RoundRobin
    ) {
        Obstacle::Scheduler
    } else if settings.shortcut_spares_mounts != 0 && matches!(port, PORTMAPPER | SMB | NFS) {
        Obstacle::Mount
    } else {
        return None;
    })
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
