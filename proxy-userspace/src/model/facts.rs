//! Everything outside a Service and its slices that its plan depends on.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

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
            default_scheduler: Scheduler::default(),
            external_ip_allowlist: None,
            api_servers: Vec::new(),
            ejected: HashSet::new(),
        }
    }
}

/// How a new connection picks among a set of backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Scheduler {
    #[default]
    Random,
    RoundRobin,
    LeastConnection,
    Maglev,
}

impl Scheduler {
    /// Takes our names and IPVS's.
    pub fn from_name(name: &str) -> Option<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "random" => Some(Self::Random),
            "round-robin" | "rr" => Some(Self::RoundRobin),
            "least-connection" | "lc" => Some(Self::LeastConnection),
            "maglev" | "mh" | "sh" => Some(Self::Maglev),
            _ => None,
        }
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Random => "random",
            Self::RoundRobin => "round-robin",
            Self::LeastConnection => "least-connection",
            Self::Maglev => "maglev",
        })
    }
}
