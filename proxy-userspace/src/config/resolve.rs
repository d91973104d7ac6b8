//! From settings as given to a checked [`Config`], with kube-proxy's defaults.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Uri;
use proxy_common::service::Scheduler;

use super::settings::Settings;
use super::values::{self, boolean, count, duration, text};
use super::{
    Action, ApiConfig, Config, Conntrack, DetectLocal, Flags, MAX_MESH_PORTS, Mode,
    NodePortAddresses, Observe, RateLimit, SourceConfig, TcLb,
};
use crate::logging::{LogFormat, Logging};

impl Config {
    pub fn resolve(flags: &Flags) -> Result<Self> {
        Self::resolve_with(flags, action(flags) != Action::Cleanup)
    }

    /// For the commands that don't use the node's name, which must not fail on an unusable hostname.
    pub fn resolve_nameless(flags: &Flags) -> Result<Self> {
        Self::resolve_with(flags, false)
    }

    fn resolve_with(flags: &Flags, needs_name: bool) -> Result<Self> {
        let mut settings = Settings::gather(flags)?;
        let mut notes = std::mem::take(&mut settings.notes);
        let file = flags.config.clone().zip(settings.file_text.take());
        let settings = &settings;

        let mode = mode(settings)?;
        // The flags have no nftables section: they set iptables' fields for both modes.
        let (masquerade_field, sync_field) = match mode {
            Mode::Nftables if file.is_some() => ("nftables.masqueradeAll", "nftables.syncPeriod"),
            Mode::Ipvs => ("iptables.masqueradeAll", "ipvs.syncPeriod"),
            _ => ("iptables.masqueradeAll", "iptables.syncPeriod"),
        };
        let sync_period = settings
            .get(sync_field, duration)?
            .filter(|period| !period.is_zero());
        let bind_address = settings
            .get("bindAddress", values::ip)?
            .unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let (anywhere, loopback): (IpAddr, IpAddr) = match bind_address {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };

        Ok(Self {
            action: action(flags),
            node_name: if needs_name {
                node_name(settings)?
            } else {
                String::new()
            },
            source: source(flags, settings)?,
            bind_address,
            healthz_address: listener(
                settings,
                "healthzBindAddress",
                "healthzPort",
                (anywhere, 10256).into(),
            )?,
            metrics_address: listener(
                settings,
                "metricsBindAddress",
                "metricsPort",
                (loopback, 10249).into(),
            )?,
            bind_hard_fail: settings
                .get("bindAddressHardFail", boolean)?
                .unwrap_or(false),
            mode,
            is_nftables_mode: mode == Mode::Nftables,
            cluster_cidrs: settings
                .get("clusterCIDR", values::cidr_per_family)?
                .unwrap_or_default(),
            detect_local: detect_local(settings)?,
            node_port_addresses: node_port_addresses(settings, mode)?,
            masquerade_all: settings.get(masquerade_field, boolean)?.unwrap_or(false),
            masquerade_mark: masquerade_mark(settings, mode)?,
            sync_period: sync_period.unwrap_or(Duration::from_secs(30)),
            conntrack: conntrack(settings)?,
            oom_score_adj: oom_score_adj(settings)?,
            logging: logging(settings)?,
            probe_port: flags.probe_port,
            cgroup_root: flags.cgroup_root.clone(),
            pin_dir: flags.pin_dir.clone(),
            socket_lb: flags.socket_lb,
            tc_lb: flags.tc_lb == TcLb::On,
            mesh_ports: mesh_ports(&flags.mesh_ports)?,
            snat_ports: flags.snat_port_range.clone(),
            external_ip_allowlist: flags.external_ip_allowlist.clone(),
            scheduler: scheduler(flags, settings, mode, &mut notes)?,
            node_ejection: flags.node_ejection,
            backend_ejection: flags.backend_ejection,
            service_metrics: flags.service_metrics,
            fast_path: flags.fast_path,
            xdp: (flags.xdp.iter().flat_map(|names| values::items(names)))
                .map(Into::into)
                .collect(),
            connect_retries: flags.connect_retries,
            max_frontends: flags.max_frontends,
            max_backends: flags.max_backends,
            max_flows: flags.max_flows,
            datapath_log: flags.datapath_log,
            notes,
            file,
        })
    }
}

fn action(flags: &Flags) -> Action {
    match &flags.write_config_to {
        Some(path) => Action::WriteConfig(path.clone()),
        None if flags.cleanup => Action::Cleanup,
        None if flags.init_only => Action::InitOnly,
        None if flags.until_kube_proxy => Action::RunUntilKubeProxy,
        None if flags.observe => Action::Observe(Observe {
            grace: flags.observe_grace,
            metrics_port: flags.observe_metrics_port,
        }),
        None => Action::Run,
    }
}

fn mode(settings: &Settings) -> Result<Mode> {
    let mode = settings.get("mode", |word| match word {
        "" | "iptables" | "ebpf" => Ok(Mode::Iptables),
        "nftables" => Ok(Mode::Nftables),
        "ipvs" => Ok(Mode::Ipvs),
        _ => Err("expected iptables, nftables or ipvs"),
    })?;
    Ok(mode.unwrap_or(Mode::Iptables))
}

fn node_name(settings: &Settings) -> Result<String> {
    let name = match settings.get("hostnameOverride", text)? {
        Some(name) => name,
        None => nix::unistd::gethostname()
            .context("can't read the host name")?
            .to_string_lossy()
            .into(),
    };
    let name = name.trim().to_lowercase();
    // Catches an unexpanded `$(NODE_NAME)`, with which no endpoint would ever be local.
    let valid = !name.is_empty()
        && name
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
    ensure!(
        valid,
        "{name:?} is not a node name: set --hostname-override"
    );
    Ok(name)
}

fn source(flags: &Flags, settings: &Settings) -> Result<SourceConfig> {
    if let Some(path) = &flags.manifests {
        return Ok(SourceConfig::Manifests(path.clone()));
    }
    let kubeconfig = settings
        .get("clientConnection.kubeconfig", text)?
        .filter(|path| !path.is_empty());
    let servers = flags
        .master
        .iter()
        .flat_map(|urls| values::items(urls))
        .map(server_url);
    Ok(SourceConfig::Api(ApiConfig {
        kubeconfig: kubeconfig.map(Into::into),
        servers: servers.collect::<Result<_>>()?,
        rate_limit: rate_limit(settings)?,
    }))
}

/// Zero stands for the default, as in the file that kubeadm writes.
fn rate_limit(settings: &Settings) -> Result<RateLimit> {
    let rate = |text: &str| {
        (text.parse::<f64>().ok())
            .filter(|qps| qps.is_finite() && (*qps <= 0.0 || *qps >= 0.01))
            .ok_or("expected 0.01 or more, or a negative number for no limit")
    };
    let qps = settings.get("clientConnection.qps", rate)?;
    let burst = settings.get("clientConnection.burst", count)?;
    let default = RateLimit::default();
    Ok(RateLimit {
        qps: qps.filter(|qps| *qps != 0.0).unwrap_or(default.qps),
        burst: burst.filter(|burst| *burst != 0).unwrap_or(default.burst),
    })
}

fn server_url(text: &str) -> Result<Uri> {
    let url = if text.contains("://") {
        text.parse()
    } else {
        format!("https://{text}").parse()
    };
    let usable = |url: &Uri| {
        let host = url.host().unwrap_or_default();
        let port_is_valid =
            url.port().is_some() || url.authority().is_some_and(|authority| authority == host);
        matches!(url.scheme_str(), Some("http" | "https")) && !host.is_empty() && port_is_valid
    };
    url.ok().filter(usable).with_context(|| {
        format!("--master has {text:?}: expected a URL, such as https://10.0.0.1:6443")
    })
}

fn listener(
    settings: &Settings,
    field: &str,
    port_field: &str,
    default: SocketAddr,
) -> Result<Option<SocketAddr>> {
    let port = settings
        .get(port_field, values::port)?
        .unwrap_or(default.port());
    let given = settings.get(field, |text| values::listen_address(text, port))?;
    Ok(given
        .unwrap_or(Some(SocketAddr::new(default.ip(), port)))
        .filter(|address| address.port() != 0))
}

fn detect_local(settings: &Settings) -> Result<DetectLocal> {
    let device = |field| anyhow::Ok(settings.get(field, text)?.filter(|name| !name.is_empty()));
    let bridge = device("detectLocal.bridgeInterface")?;
    let prefix = device("detectLocal.interfaceNamePrefix")?;
    let detector = settings.get("detectLocalMode", |word| match word {
        "" | "ClusterCIDR" => Ok(DetectLocal::ClusterCidr),
        "NodeCIDR" => Ok(DetectLocal::NodeCidr),
        "BridgeInterface" => (bridge.clone().map(DetectLocal::BridgeInterface))
            .ok_or("it needs --pod-bridge-interface or detectLocal.bridgeInterface"),
        "InterfaceNamePrefix" => (prefix.clone().map(DetectLocal::InterfaceNamePrefix))
            .ok_or("it needs --pod-interface-name-prefix or detectLocal.interfaceNamePrefix"),
        _ => Err("expected ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"),
    })?;
    Ok(detector.unwrap_or(DetectLocal::ClusterCidr))
}

fn node_port_addresses(settings: &Settings, mode: Mode) -> Result<NodePortAddresses> {
    let mut addresses = settings
        .get("nodePortAddresses", NodePortAddresses::parse)?
        .unwrap_or_default();
    let localhost = settings.get("iptables.localhostNodePorts", boolean)?;
    match mode {
        Mode::Iptables => addresses.loopback = localhost.unwrap_or(true),
        Mode::Nftables => addresses.primary |= addresses.cidrs.is_empty(),
        Mode::Ipvs => {}
    }
    Ok(addresses)
}

fn masquerade_mark(settings: &Settings, mode: Mode) -> Result<u32> {
    let field = match mode {
        Mode::Nftables => "nftables.masqueradeBit",
        Mode::Iptables | Mode::Ipvs => "iptables.masqueradeBit",
    };
    let mark = |text: &str| {
        let bit = text.parse().ok();
        bit.and_then(|bit| 1u32.checked_shl(bit))
            .ok_or("expected 0 to 31")
    };
    Ok(settings.get(field, mark)?.unwrap_or(1 << 14))
}

fn conntrack(settings: &Settings) -> Result<Conntrack> {
    let timeout = |field, hours| {
        anyhow::Ok(
            settings
                .get(field, duration)?
                .unwrap_or(Duration::from_hours(hours)),
        )
    };
    Ok(Conntrack {
        max_per_core: settings
            .get("conntrack.maxPerCore", count)?
            .unwrap_or(32768),
        min: settings.get("conntrack.min", count)?.unwrap_or(131072),
        tcp_established: timeout("conntrack.tcpEstablishedTimeout", 24)?,
        tcp_close_wait: timeout("conntrack.tcpCloseWaitTimeout", 1)?,
        tcp_be_liberal: settings
            .get("conntrack.tcpBeLiberal", boolean)?
            .unwrap_or(false),
        udp: timeout("conntrack.udpTimeout", 0)?,
        udp_stream: timeout("conntrack.udpStreamTimeout", 0)?,
    })
}

fn oom_score_adj(settings: &Settings) -> Result<i32> {
    let score = |text: &str| {
        text.parse()
            .ok()
            .filter(|score| (-1000..=1000).contains(score))
            .ok_or("expected -1000 to 1000")
    };
    Ok(settings.get("oomScoreAdj", score)?.unwrap_or(-999))
}

fn logging(settings: &Settings) -> Result<Logging> {
    let format = settings.get("logging.format", |word| match word {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("expected text or json"),
    })?;
    let verbosity = settings.get("logging.verbosity", count)?;
    Ok(Logging {
        format: format.unwrap_or_default(),
        verbosity: verbosity.unwrap_or(0),
    })
}

fn mesh_ports(text: &str) -> Result<Vec<u16>> {
    let ports: Option<Vec<_>> = values::items(text)
        .map(|port| port.parse().ok().filter(|&port| port != 0))
        .collect();
    ports
        .filter(|ports| ports.len() <= MAX_MESH_PORTS)
        .with_context(|| {
            format!("--mesh-ports is {text:?}: expected at most {MAX_MESH_PORTS} port numbers")
        })
}

fn scheduler(
    flags: &Flags,
    settings: &Settings,
    mode: Mode,
    notes: &mut Vec<String>,
) -> Result<Scheduler> {
    let default = if mode == Mode::Ipvs {
        Scheduler::RoundRobin
    } else {
        Scheduler::Random
    };
    let name = flags
        .scheduler
        .clone()
        .or(settings.get("ipvs.scheduler", text)?);
    let Some(name) = name.filter(|name| !name.is_empty()) else {
        return Ok(default);
    };
    Ok(Scheduler::from_name(&name).unwrap_or_else(|| {
        notes.push(
            crate::plan::Notice::UnknownScheduler {
                name: name.as_str().into(),
                fallback: default,
            }
            .to_string(),
        );
        default
    }))
}
