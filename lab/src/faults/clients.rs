//! The kinds of client that a Service has, on each side of a testbed.

use anyhow::Result;

use super::testbed::Testbed;
use crate::{Host, Spec, Targets};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    Pod,
    SandboxedPod,
    Node,
    Outside,
}

impl Client {
    pub const ALL: [Self; 4] = [Self::Pod, Self::SandboxedPod, Self::Node, Self::Outside];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pod => "a pod",
            Self::SandboxedPod => "a sandboxed pod",
            Self::Node => "the node",
            Self::Outside => "an outside client",
        }
    }

    /// One for each side.
    pub fn hosts(self, testbed: &Testbed) -> Result<Vec<Host>> {
        testbed.each(|side, node| match self {
            Self::Pod => Ok(side.client.clone()),
            Self::SandboxedPod => node.unhooked_pod("sandbox"),
            Self::Node => Ok(Host::clone(node)),
            Self::Outside => testbed.cluster.outsider("outsider"),
        })
    }

    /// The TCP targets at which it reaches a NodePort Service through `node`.
    pub fn targets(self, web: &Spec, node: &Host) -> Targets {
        match self {
            Self::Outside => web.node_port(node, 80).tcp(),
            _ => web.cluster_ip(80).tcp(),
        }
    }
}
