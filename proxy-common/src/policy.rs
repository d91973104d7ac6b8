//! Which backends a client gets, and whether its address is kept.

use crate::service::{Frontend, FrontendKind, Set};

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
