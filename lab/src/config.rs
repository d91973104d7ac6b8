//! What kind of cluster to build.

use crate::{Cni, Launch, Proxy, SocketLb};

/// Where the proxies learn of Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A real etcd and kube-apiserver.
    Kubernetes,
    /// A folder given to `--manifests`. It needs no Kubernetes program.
    Manifests,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub cni: Cni,
    /// Started on every node. For a different one on each, give [`Proxy::None`] here and call
    /// [`Node::start_proxy`].
    pub launch: Launch,
    pub source: Source,
    /// The zone of each node, and so the number of nodes.
    pub zones: Vec<String>,
    /// Its scenarios are reported as skipped, except in a full run.
    pub is_extra: bool,
}

impl Config {
    /// Three nodes, each in its own zone, with a control plane.
    pub fn new(cni: Cni, launch: impl Into<Launch>) -> Self {
        Self {
            cni,
            launch: launch.into(),
            source: Source::Kubernetes,
            zones: ["zone-a", "zone-b", "zone-c"].map(String::from).into(),
            is_extra: false,
        }
    }

    /// See [`Self::is_extra`].
    pub fn extra(self) -> Self {
        Self {
            is_extra: true,
            ..self
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Cni::Routed, Proxy::Ours(SocketLb::All))
    }
}
