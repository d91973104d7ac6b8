//! The machine: whether it will do, what the programs must know of it, and the
//! parameters that kube-proxy sets on it.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use proxy_common::flow::Timeouts;
use proxy_common::net::Subnet;
use proxy_common::node::{MESH_PORTS, Settings};

use crate::config::{Config, Conntrack, DetectLocal, SocketLb};
use crate::datapath::{self, nftables, sys};
use crate::model::{Family, NodeFacts};

const CONNTRACK: &str = "/proc/sys/net/netfilter";

pub fn check_fitness() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "ebpf-proxy needs root, to load and attach BPF programs"
    );
    Ok(())
}

/// Until `facts` are known, pod ranges that come from the Node stay as in `earlier`.
pub fn settings(
    config: &Config,
    facts: Option<&NodeFacts>,
    earlier: Option<&Settings>,
) -> Result<Settings> {
    let first_in = |ranges: &[ipnet::IpNet]| {
        let first = |family| {
            ranges
                .iter()
                .find(|range| Family::of(range.addr()) == family)
        };
        Family::ALL.map(|family| {
            first(family).map_or(Subnet::default(), |range| {
                Subnet::new(range.addr(), range.prefix_len())
            })
        })
    };
    let [pods_v4, pods_v6] = match (&config.detect_local, facts) {
        (DetectLocal::ClusterCidr, _) => first_in(&config.cluster_cidrs),
        (DetectLocal::NodeCidr, Some(facts)) => first_in(&facts.pod_cidrs),
        (DetectLocal::NodeCidr, None) => earlier
            .map(|earlier| [earlier.pods_v4, earlier.pods_v6])
            .unwrap_or_default(),
        _ => Default::default(),
    };
    let mut mesh_ports = [0; MESH_PORTS];
    mesh_ports
        .iter_mut()
        .zip(&config.mesh_ports)
        .for_each(|(slot, port)| *slot = *port);
    Ok(Settings {
        pods_v4,
        pods_v6,
        host_netns_cookie: sys::netns_cookie()
            .context("can't identify the network namespace")
            .map_err(datapath::features::explain)?,
        mesh_ports,
        timeouts: timeouts(&config.conntrack),
        // The programs of layout 1 read this until they are replaced.
        _unused: earlier.map_or([0; 4], |earlier| earlier._unused),
        detect_by_device: matches!(
            config.detect_local,
            DetectLocal::BridgeInterface(_) | DetectLocal::InterfaceNamePrefix(_)
        )
        .into(),
        masquerade_all: config.masquerade_all.into(),
        socket_host_only: (config.socket_lb == SocketLb::Host).into(),
        socket_spares_mounts: (!datapath::mounts_keep_their_address()).into(),
        node_ports_everywhere: config.node_port_addresses.serves_everywhere().into(),
        tc_off: (!config.tc_lb).into(),
        keeps_counters: config.service_metrics.into(),
        _pad: [0; 5],
    })
}

pub fn nftables_options(config: &Config) -> nftables::Options {
    let localhost = Ipv4Addr::LOCALHOST.into();
    nftables::Options {
        masquerade_mark: config.masquerade_mark,
        snat_ports: config.snat_ports.clone(),
        localhost_node_ports: (config.node_port_addresses).serves(localhost, &Default::default()),
        pod_ranges: config.cluster_cidrs.clone(),
    }
}

fn timeouts(conntrack: &Conntrack) -> Timeouts {
    let seconds = |set: Duration, usual| {
        if set.is_zero() {
            usual
        } else {
            set.as_secs().clamp(1, Timeouts::LONGEST.into()) as u32
        }
    };
    let usual = Timeouts::KUBE_PROXY;
    Timeouts {
        established: seconds(conntrack.tcp_established, usual.established),
        half_closed: seconds(conntrack.tcp_close_wait, usual.half_closed),
        udp: seconds(conntrack.udp, usual.udp),
        udp_stream: seconds(conntrack.udp_stream, usual.udp_stream),
    }
}

/// Nothing here is needed to serve, so a failure is only reported.
pub fn tune(config: &Config) {
    // Each device has two links.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    if config.oom_score_adj != 0 {
        set(Path::new("/proc/self/oom_score_adj"), config.oom_score_adj);
    }
}

/// The least that conntrack's limit should be, unless it is to be left alone.
pub fn conntrack_max(conntrack: &Conntrack) -> Option<u64> {
    let cores = aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u64);
    let max = (u64::from(conntrack.max_per_core) * cores).max(conntrack.min.into());
    (conntrack.max_per_core != 0).then_some(max)
}

/// Call it once our table is written, which loads conntrack if nothing else has.
pub fn tune_conntrack(conntrack: &Conntrack) {
    let parameter = |name| Path::new(CONNTRACK).join(format!("nf_conntrack_{name}"));
    let Ok(present_max) = fs::read_to_string(parameter("max")) else {
        return tracing::info!("conntrack is not loaded, so its limit and timeouts are not set");
    };
    if let Some(max) = conntrack_max(conntrack)
        && present_max
            .trim()
            .parse::<u64>()
            .is_ok_and(|present| present < max)
    {
        set(&parameter("max"), max);
    }
    let values = [
        (
            "tcp_timeout_established",
            conntrack.tcp_established.as_secs(),
        ),
        ("tcp_timeout_close_wait", conntrack.tcp_close_wait.as_secs()),
        ("udp_timeout", conntrack.udp.as_secs()),
        ("udp_timeout_stream", conntrack.udp_stream.as_secs()),
        ("tcp_be_liberal", conntrack.tcp_be_liberal.into()),
    ];
    values
        .into_iter()
        .filter(|(_, value)| *value != 0)
        .for_each(|(name, value)| set(&parameter(name), value));
}

fn set(parameter: &Path, value: impl std::fmt::Display) {
    let value = value.to_string();
    // Without privilege it can't be written, which is no matter if the node has set it.
    if !fs::read_to_string(parameter).is_ok_and(|present| present.trim() == value)
        && let Err(error) = fs::write(parameter, &value)
    {
        tracing::warn!("can't set {} to {value}: {error}", parameter.display());
    }
}
