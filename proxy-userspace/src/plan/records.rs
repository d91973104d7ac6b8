//! What planning yields.

use std::net::IpAddr;
use std::time::Duration;

use proxy_common::service::Scheduler;

use super::backends::{Backend, EndpointExplanation};
use super::frontends::Frontend;
use super::notice::Notice;
use crate::model::{Family, Name, PerFamily, Protocol};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePlan {
    /// Kept apart from the ports, so that undefined ports can be refused.
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<PortPlan>,
    pub health_check: Option<HealthCheck>,
    pub notices: Vec<Notice>,
}

/// One Service port in one family. Its frontends share backends and session affinity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub name: Name,
    pub protocol: Protocol,
    pub family: Family,
    /// The ClusterIP comes first. No address appears twice.
    pub frontends: Vec<Frontend>,
    /// Every endpoint that is serving or in a set, once, sorted by address.
    pub backends: Vec<Backend>,
    /// Whether any node has a usable endpoint. An empty set drops if so, and rejects if not.
    pub has_endpoints: bool,
    pub affinity_seconds: Option<u32>,
    pub scheduler: Scheduler,
    /// The socket and tc paths must leave this port to conntrack.
    pub conntrack_only: bool,
    pub care: Care,
    /// The Services that get a share of its new connections.
    pub split: Vec<Target>,
}

impl PortPlan {
    pub fn has_direct_return(&self) -> bool {
        (self.frontends.iter()).any(|frontend| frontend.is_direct_return)
    }
}

/// What is done about backends that fail, or are new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Care {
    /// How many other backends a failed TCP handshake is tried on.
    pub retries: u8,
    pub ejects: bool,
    pub slow_start: Option<Duration>,
}

/// A `healthCheckNodePort`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    /// Distinct ready addresses on this node, for the families that the Service has.
    pub local_ready: PerFamily<Option<u32>>,
}

/// Why each endpoint of one [`PortPlan`] is in or out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortExplanation {
    pub name: Name,
    pub protocol: Protocol,
    pub family: Family,
    pub endpoints: Vec<EndpointExplanation>,
}

/// One port of a split's target, as the port of the same name uses it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub percent: u8,
    pub backends: Vec<Backend>,
}
