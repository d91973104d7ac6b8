//! Everything outside a Service and its slices that its plan depends on.

use std::collections::HashSet;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use proxy_common::service::Scheduler;

use super::{Name, NodeName, PerFamily};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeFacts {
    pub name: NodeName,
    pub zone: Option<Name>,
    pub primary_ips: PerFamily<Option<IpAddr>>,
    /// A specific `--bind-address`, which takes the place of the Node's primary IP in its family.
    pub bind_address: Option<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub default_scheduler: Scheduler,
    pub default_retries: u8,
    pub ejects_backends: bool,
    /// `None` allows every externalIP.
    pub external_ip_allowlist: Option<Vec<IpNet>>,
    pub api_servers: Vec<SocketAddr>,
    /// Nodes found dead, although the API may still list their endpoints as ready.
    pub ejected: HashSet<NodeName>,
}

impl NodeFacts {
    pub fn new(name: &str) -> Self {
        Self {
            name: Name::new(name),
            zone: None,
            primary_ips: PerFamily::default(),
            bind_address: None,
            pod_cidrs: Vec::new(),
            default_scheduler: Scheduler::Random,
            default_retries: 0,
            ejects_backends: false,
            external_ip_allowlist: None,
            api_servers: Vec::new(),
            ejected: HashSet::new(),
        }
    }
}
