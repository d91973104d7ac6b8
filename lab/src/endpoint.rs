//! An endpoint as a scenario describes it.

use crate::{Host, Ips};

/// One pod in a Service's slices. A condition that is `None` is left out of the object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub ips: Ips,
    /// The target port.
    pub port: u16,
    pub node: Option<String>,
    pub pod: String,
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
    pub for_zones: Vec<String>,
    pub for_nodes: Vec<String>,
    /// The name of the only Service port that it serves. By default it serves them all.
    pub only_port: Option<String>,
    /// Endpoints with the same `slice`, `port` and `only_port` share a slice in each family.
    pub slice: String,
}

impl Endpoint {
    /// A ready endpoint for whatever listens on `port` of `host`.
    pub fn at(host: &Host, port: u16) -> Self {
        Self {
            ips: host.ips(),
            port,
            node: host.node_name().map(Into::into),
            pod: host.name().into(),
            ready: Some(true),
            serving: Some(true),
            terminating: Some(false),
            for_zones: Vec::new(),
            for_nodes: Vec::new(),
            only_port: None,
            slice: "main".into(),
        }
    }

    pub fn conditions(mut self, ready: bool, serving: bool, terminating: bool) -> Self {
        (self.ready, self.serving) = (Some(ready), Some(serving));
        self.terminating = Some(terminating);
        self
    }

    /// Failing its readiness probe.
    pub fn unready(self) -> Self {
        self.conditions(false, false, false)
    }

    /// Terminating, and still passing its readiness probe.
    pub fn draining(self) -> Self {
        self.conditions(false, true, true)
    }

    pub fn for_zone(mut self, zone: &str) -> Self {
        self.for_zones.push(zone.into());
        self
    }

    pub fn for_node(mut self, node: &str) -> Self {
        self.for_nodes.push(node.into());
        self
    }

    pub fn only(mut self, port_name: &str) -> Self {
        self.only_port = Some(port_name.into());
        self
    }

    pub fn in_slice(mut self, slice: &str) -> Self {
        self.slice = slice.into();
        self
    }
}
