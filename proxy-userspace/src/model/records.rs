//! The parts of Kubernetes' objects that a service proxy reads, and nothing else.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::{Family, Name, NodeName, PerFamily};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

/// An internal or external traffic policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Policy {
    #[default]
    Cluster,
    Local,
}

/// A Service that is ours to proxy: not headless, not an ExternalName, not another proxy's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub cluster_ips: PerFamily<Option<IpAddr>>,
    pub ports: Box<[ServicePort]>,
    pub external_ips: Box<[IpAddr]>,
    /// Load balancer addresses whose `ipMode` is `VIP`.
    pub load_balancer_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub affinity_seconds: Option<u32>,
    pub health_check_port: Option<u16>,
    /// The `ebpf-proxy/scheduler` annotation.
    pub scheduler: Option<Name>,
    /// The `ebpf-proxy/datapath` annotation.
    pub datapath: Option<Name>,
    /// `None` for the many Services that have none of these annotations.
    pub steering: Option<Box<Steering>>,
    /// It has a ClusterIP all the same. kube-proxy 1.34 ignores such a Service.
    pub is_labelled_headless: bool,
    /// Entries that were left out because they can't be parsed.
    pub invalid: Box<[InvalidValue]>,
}

impl Service {
    pub fn split_targets(&self) -> &[SplitTarget] {
        self.steering
            .as_ref()
            .map_or(&[], |steering| &steering.split)
    }
}

/// The annotations `connect-retries`, `slow-start`, `split` and `forwarding`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steering {
    pub connect_retries: Option<u8>,
    pub slow_start: Option<Duration>,
    pub split: Vec<SplitTarget>,
    pub direct_return: bool,
    /// Those that can't be parsed, and so count as absent.
    pub bad: Vec<BadAnnotation>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitTarget {
    /// A Service in the same namespace.
    pub service: Name,
    pub percent: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadAnnotation {
    pub key: &'static str,
    pub value: Name,
    pub problem: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Name,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidValue {
    pub field: &'static str,
    pub value: Box<str>,
}

/// An EndpointSlice of IP addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub name: Name,
    pub family: Family,
    pub ports: Box<[SlicePort]>,
    /// Sorted by address, so that a mere reordering is no change and slices merge quickly.
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    pub name: Name,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub node: Option<NodeName>,
    /// For the commands. Few endpoints share one, so it isn't interned.
    pub pod: Option<Box<str>>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub hints: Option<Box<Hints>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    pub zones: Box<[Name]>,
    pub nodes: Box<[NodeName]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    pub zone: Option<Name>,
    pub primary_ips: PerFamily<Option<IpAddr>>,
    pub pod_cidrs: Vec<IpNet>,
    /// It is being deleted, or the cluster autoscaler is about to delete it.
    pub leaving: bool,
}
