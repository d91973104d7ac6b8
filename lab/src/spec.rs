//! A Service and its endpoints as a scenario describes them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::{Backend, Endpoint, Family, Host, Ips, Protocol, Targets};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    ClusterIp,
    Headless,
    ExternalName,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Cluster,
    Local,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
}

/// A port named like `tcp-80`.
pub fn tcp(number: u16) -> Port {
    Port::new(Protocol::Tcp, number)
}

/// A port named like `udp-53`.
pub fn udp(number: u16) -> Port {
    Port::new(Protocol::Udp, number)
}

/// A port named like `sctp-3868`.
pub fn sctp(number: u16) -> Port {
    Port::new(Protocol::Sctp, number)
}

impl Port {
    pub fn new(protocol: Protocol, number: u16) -> Self {
        Self {
            name: format!("{}-{number}", protocol.name().to_lowercase()),
            protocol,
            number,
        }
    }

    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }
}

/// Starts as a dual-stack ClusterIP Service with port 80 over TCP and UDP, and no endpoints.
/// The lab picks its addresses and node ports, and plays the EndpointSlice controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub namespace: String,
    pub name: String,
    pub kind: Kind,
    pub families: Vec<Family>,
    pub cluster_ips: Ips,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    /// ClientIP affinity, with its timeout in seconds.
    pub affinity: Option<u32>,
    pub external_ips: Vec<IpAddr>,
    /// The addresses that it has as a LoadBalancer.
    pub balancer_ips: Vec<IpAddr>,
    /// `ipMode: Proxy` in place of `VIP`.
    pub balancer_proxies: bool,
    pub source_ranges: Vec<String>,
    pub allocate_node_ports: bool,
    /// The node port of each port number. Missing ones are picked when the Service is written.
    pub node_ports: BTreeMap<u16, u16>,
    /// Picked when the Service is written as a LoadBalancer with the external policy Local.
    pub health_check_port: Option<u16>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub slice_labels: BTreeMap<String, String>,
}

/// Setters, for chaining.
impl Spec {
    /// Sets the exact name, with no number added to keep it apart from other scenarios'.
    pub fn named(&mut self, name: &str) -> &mut Self {
        self.name = name.into();
        self
    }

    pub fn kind(&mut self, kind: Kind) -> &mut Self {
        self.kind = kind;
        self
    }

    pub fn families(&mut self, families: &[Family]) -> &mut Self {
        self.families = families.into();
        self
    }

    pub fn ports(&mut self, ports: impl IntoIterator<Item = Port>) -> &mut Self {
        self.ports = ports.into_iter().collect();
        self
    }

    /// Replaces the endpoints with these backends, all ready.
    pub fn backends<'a>(&mut self, backends: impl IntoIterator<Item = &'a Backend>) -> &mut Self {
        self.endpoints(backends.into_iter().map(Backend::endpoint))
    }

    pub fn endpoints(&mut self, endpoints: impl IntoIterator<Item = Endpoint>) -> &mut Self {
        self.endpoints = endpoints.into_iter().collect();
        self
    }

    pub fn internal_policy(&mut self, policy: Policy) -> &mut Self {
        self.internal_policy = policy;
        self
    }

    pub fn external_policy(&mut self, policy: Policy) -> &mut Self {
        self.external_policy = policy;
        self
    }

    pub fn affinity(&mut self, seconds: Option<u32>) -> &mut Self {
        self.affinity = seconds;
        self
    }

    pub fn external_ips(&mut self, ips: impl IntoIterator<Item = IpAddr>) -> &mut Self {
        self.external_ips = ips.into_iter().collect();
        self
    }

    pub fn source_ranges(
        &mut self,
        cidrs: impl IntoIterator<Item = impl Into<String>>,
    ) -> &mut Self {
        self.source_ranges = cidrs.into_iter().map(Into::into).collect();
        self
    }

    pub fn annotation(&mut self, key: &str, value: &str) -> &mut Self {
        self.annotations.insert(key.into(), value.into());
        self
    }

    /// Changes fields that have no setter.
    pub fn with<T>(&mut self, edit: impl FnOnce(&mut Self) -> T) -> &mut Self {
        edit(self);
        self
    }
}

/// Client targets. Each covers the Service's families, and TCP and UDP as far as the port
/// number has them.
impl Spec {
    pub fn cluster_ip(&self, port: u16) -> Targets {
        self.targets(self.cluster_ips.both(), port, port)
    }

    /// The node port of `port` on `node`. Empty if it has none.
    pub fn node_port(&self, node: &Host, port: u16) -> Targets {
        match self.node_ports.get(&port) {
            Some(node_port) => self.targets(node.ips().both(), port, *node_port),
            None => Targets::default(),
        }
    }

    pub fn external_ip(&self, port: u16) -> Targets {
        self.targets(self.external_ips.iter().copied(), port, port)
    }

    pub fn balancer(&self, port: u16) -> Targets {
        self.targets(self.balancer_ips.iter().copied(), port, port)
    }

    fn targets(&self, ips: impl IntoIterator<Item = IpAddr>, port: u16, exposed: u16) -> Targets {
        Targets::new(ips, exposed).filter(|target| {
            let is_declared = |own: &Port| own.number == port && own.protocol == target.protocol;
            self.families.contains(&target.family()) && self.ports.iter().any(is_declared)
        })
    }

    pub(crate) fn has_node_ports(&self) -> bool {
        self.kind == Kind::NodePort || self.kind == Kind::LoadBalancer && self.allocate_node_ports
    }

    pub(crate) fn has_health_check(&self) -> bool {
        self.kind == Kind::LoadBalancer && self.external_policy == Policy::Local
    }
}
