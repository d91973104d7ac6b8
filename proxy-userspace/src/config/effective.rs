//! The settings in force, as a KubeProxyConfiguration.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::settings::{API_VERSION, KIND};
use super::{ApiConfig, Config, DetectLocal, Mode, SourceConfig};
use crate::logging::LogFormat;

impl Config {
    /// What `/configz` shows. Given to `--config`, it yields the same settings.
    pub fn effective(&self) -> Value {
        let seconds = |duration: Duration| format!("{}s", duration.as_secs_f64());
        // In a file the empty string means the default, so port 0 stands for "off".
        let listener =
            |address: Option<SocketAddr>| address.map_or("0.0.0.0:0".into(), |a| a.to_string());
        let texts = |cidrs: &[IpNet]| cidrs.iter().map(IpNet::to_string).collect::<Vec<_>>();
        let api = match &self.source {
            SourceConfig::Api(api) => api.clone(),
            SourceConfig::Manifests(_) => ApiConfig::default(),
        };
        let (detect_local_mode, bridge, prefix) = match &self.detect_local {
            DetectLocal::ClusterCidr => ("ClusterCIDR", "", ""),
            DetectLocal::NodeCidr => ("NodeCIDR", "", ""),
            DetectLocal::BridgeInterface(name) => ("BridgeInterface", name.as_str(), ""),
            DetectLocal::InterfaceNamePrefix(prefix) => {
                ("InterfaceNamePrefix", "", prefix.as_str())
            }
        };
        let mut node_port_addresses = texts(&self.node_port_addresses.cidrs);
        node_port_addresses.extend(self.node_port_addresses.primary.then(|| "primary".into()));
        let sync_period = seconds(self.sync_period);
        let masquerade_bit = self.masquerade_mark.trailing_zeros();
        json!({
            "apiVersion": API_VERSION,
            "kind": KIND,
            "bindAddress": self.bind_address,
            "bindAddressHardFail": self.bind_hard_fail,
            "clientConnection": {
                "burst": api.rate_limit.burst,
                "kubeconfig": api.kubeconfig.unwrap_or_default().to_string_lossy(),
                "qps": api.rate_limit.qps,
            },
            "clusterCIDR": texts(&self.cluster_cidrs).join(","),
            "conntrack": {
                "maxPerCore": self.conntrack.max_per_core,
                "min": self.conntrack.min,
                "tcpBeLiberal": self.conntrack.tcp_be_liberal,
                "tcpCloseWaitTimeout": seconds(self.conntrack.tcp_close_wait),
                "tcpEstablishedTimeout": seconds(self.conntrack.tcp_established),
                "udpStreamTimeout": seconds(self.conntrack.udp_stream),
                "udpTimeout": seconds(self.conntrack.udp),
            },
            "detectLocal": {"bridgeInterface": bridge, "interfaceNamePrefix": prefix},
            "detectLocalMode": detect_local_mode,
            "healthzBindAddress": listener(self.healthz_address),
            "hostnameOverride": self.node_name,
            "iptables": {
                "localhostNodePorts": self.node_port_addresses.loopback,
                "masqueradeAll": self.masquerade_all,
                "masqueradeBit": masquerade_bit,
                "syncPeriod": sync_period,
            },
            "ipvs": {"scheduler": self.scheduler.to_string(), "syncPeriod": sync_period},
            "logging": {
                "format": if self.logging.format == LogFormat::Json { "json" } else { "text" },
                "verbosity": self.logging.verbosity,
            },
            "metricsBindAddress": listener(self.metrics_address),
            "mode": match self.mode {
                Mode::Iptables => "iptables",
                Mode::Nftables => "nftables",
                Mode::Ipvs => "ipvs",
            },
            "nftables": {
                "masqueradeAll": self.masquerade_all,
                "masqueradeBit": masquerade_bit,
                "syncPeriod": sync_period,
            },
            "nodePortAddresses": node_port_addresses,
            "oomScoreAdj": self.oom_score_adj,
        })
    }

    /// With our own flags too. It leaves out the API servers, whose URLs may hold a password.
    pub fn for_report(&self) -> Value {
        json!({
            "kube-proxy": self.effective(),
            "backend-ejection": self.backend_ejection,
            "cgroup-root": self.cgroup_root.as_deref().map(Path::to_string_lossy),
            "connect-retries": self.connect_retries,
            "external-ip-allowlist": (self.external_ip_allowlist.as_ref()).map(|all| format!("{all:?}")),
            "fast-path": self.fast_path,
            "max-backends": self.max_backends,
            "max-flows": self.max_flows,
            "max-frontends": self.max_frontends,
            "mesh-ports": self.mesh_ports,
            "node-ejection": self.node_ejection,
            "service-metrics": self.service_metrics,
            "snat-ports": self.snat_ports,
            "socket-lb": format!("{:?}", self.socket_lb).to_lowercase(),
            "tc-lb": self.tc_lb,
            "xdp": self.xdp,
        })
    }

    pub fn write_effective(&self, path: &Path) -> Result<()> {
        let yaml = serde_saphyr::to_string(&self.effective())?;
        std::fs::write(path, yaml).with_context(|| format!("can't write {}", path.display()))
    }
}
