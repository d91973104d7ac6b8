//! kube-proxy's flags and configuration file, and our own flags, resolved to one [`Config`].

mod effective;
mod flags;
mod node_ports;
mod resolve;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod unheeded;
pub(crate) mod values;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use ipnet::IpNet;
use proxy_common::service::Scheduler;

pub use flags::{Flags, SocketLb, TcLb};
pub use node_ports::NodePortAddresses;
pub use unheeded::unheeded;

use crate::document;
use crate::logging::Logging;
use crate::model::NodeFacts;

pub const MAX_MESH_PORTS: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub action: Action,
    pub node_name: String,
    pub source: SourceConfig,
    /// kube-proxy's `bindAddress`: a specific one overrides the Node's primary IP.
    pub bind_address: IpAddr,
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub bind_hard_fail: bool,
    /// A second health port, on loopback, for the kubelet.
    pub probe_port: Option<u16>,
    /// The kube-proxy mode whose defaults were taken.
    pub mode: Mode,
    /// kube-proxy's nftables mode drops unallocated ServiceCIDR addresses and leaves iptables'
    /// FORWARD chain alone. Its other modes do the opposite.
    pub is_nftables_mode: bool,
    pub cluster_cidrs: Vec<IpNet>,
    pub detect_local: DetectLocal,
    pub node_port_addresses: NodePortAddresses,
    pub masquerade_all: bool,
    /// The one bit of a packet's mark that asks for masquerade.
    pub masquerade_mark: u32,
    pub sync_period: Duration,
    pub conntrack: Conntrack,
    pub oom_score_adj: i32,
    pub logging: Logging,

    pub cgroup_root: Option<PathBuf>,
    pub pin_dir: PathBuf,
    pub socket_lb: SocketLb,
    pub tc_lb: bool,
    pub mesh_ports: Vec<u16>,
    /// Bounds the source ports of masqueraded connections. `None` leaves the choice to netfilter.
    pub snat_ports: Option<RangeInclusive<u16>>,
    pub external_ip_allowlist: Option<Vec<IpNet>>,
    pub scheduler: Scheduler,
    pub node_ejection: bool,
    pub backend_ejection: bool,
    pub service_metrics: bool,
    pub fast_path: bool,
    pub xdp: Vec<String>,
    pub connect_retries: u8,
    pub max_frontends: Option<u32>,
    pub max_backends: Option<u32>,
    pub max_flows: Option<u32>,
    pub datapath_log: bool,

    /// One line for each setting that was accepted and has no effect.
    pub notes: Vec<String>,
    /// The `--config` file and the text that was read from it.
    file: Option<(PathBuf, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run,
    RunUntilKubeProxy,
    Observe(Observe),
    Cleanup,
    InitOnly,
    WriteConfig(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Observe {
    /// How far kube-proxy and the observer may be apart in hearing of a change.
    pub grace: Duration,
    pub metrics_port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SourceConfig {
    Api(ApiConfig),
    Manifests(PathBuf),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiConfig {
    /// `None` is the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// If there are any, they take the place of the kubeconfig's server.
    pub servers: Vec<Uri>,
    pub rate_limit: RateLimit,
}

/// For the requests to the API server that aren't watches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimit {
    /// Requests a second. A negative number means no limit.
    pub qps: f64,
    pub burst: u32,
}

impl Default for RateLimit {
    /// kube-proxy's.
    fn default() -> Self {
        Self {
            qps: 5.0,
            burst: 10,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Nftables,
    Ipvs,
}

/// How traffic from pods is told from other traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DetectLocal {
    /// By [`Config::cluster_cidrs`]. A family without one has no detector.
    ClusterCidr,
    /// By our Node's first pod CIDR in the family.
    NodeCidr,
    BridgeInterface(String),
    InterfaceNamePrefix(String),
}

/// kube-proxy's connection tracking settings. Zero means "leave as it is".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established: Duration,
    pub tcp_close_wait: Duration,
    pub tcp_be_liberal: bool,
    pub udp: Duration,
    pub udp_stream: Duration,
}

impl Config {
    /// Starts logging, and reports the settings that have no effect.
    pub fn init_logging(&self) {
        self.logging.init();
        for note in &self.notes {
            tracing::warn!("{note}");
        }
    }

    /// What is known of the node before its Node object is read.
    pub fn node_facts(&self) -> NodeFacts {
        NodeFacts {
            bind_address: Some(self.bind_address).filter(|ip| !ip.is_unspecified()),
            default_retries: self.connect_retries,
            ejects_backends: self.backend_ejection,
            default_scheduler: self.scheduler,
            external_ip_allowlist: self.external_ip_allowlist.clone(),
            ..NodeFacts::new(&self.node_name)
        }
    }

    /// Resolves when the `--config` file has new content, and never if there is no such file.
    /// kube-proxy exits then, to be restarted with the new settings.
    pub fn file_changed(&self) -> impl Future<Output = ()> + use<> {
        let file = self.file.clone();
        async move {
            let Some((path, original)) = file else {
                return std::future::pending().await;
            };
            while document::read_text(&path)
                .ok()
                .is_none_or(|text| text == original)
            {
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}
