//! What several of this suite's topics share.

use std::net::IpAddr;
use std::panic::Location;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{along, ours, run_lines};
use lab::{Backend, Cluster, Config, Connection, Family, Host, Ips, Kind, Proxy, Service};
use lab::{Target, Targets};

/// The annotation that sends all of a Service's traffic through conntrack.
pub const DATAPATH: &str = "ebpf-proxy/datapath";

/// Ours is in iptables mode unless it is told otherwise.
pub fn iptables_mode(config: &Config) -> bool {
    config.launch.proxy != Proxy::Nftables
}

/// The proxy is in nftables mode, or is ours and can be restarted in it.
pub fn has_nftables_mode(config: &Config) -> bool {
    ours(config) || !iptables_mode(config)
}

pub fn enter_nftables_mode(c: &Cluster) -> Result<()> {
    if ours(c.config()) {
        lab::fixtures::relaunch(c, &["--proxy-mode=nftables"])?;
    }
    Ok(())
}

/// A LoadBalancer with a backend on the first node and one on the second.
pub fn spread_service(c: &Cluster) -> Result<(Service<'_>, [Backend; 2])> {
    let backends = [c.node(0).backend("near")?, c.node(1).backend("far")?];
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends(&backends))?;
    Ok((web, backends))
}

/// The commands that `line` writes for each family, given `""` or `"6"` and the addresses.
pub fn iptables_lines<const N: usize>(
    hosts: [Ips; N],
    line: impl Fn(&str, [IpAddr; N]) -> String,
) -> String {
    let families = ["", "6"].into_iter().zip(Family::BOTH);
    let lines = families.map(|(six, family)| line(six, hosts.map(|ips| ips.of(family))) + "\n");
    lines.collect()
}

/// The same for `ip`, given `"ip -4"` or `"ip -6"`.
pub fn ip_lines<const N: usize>(
    hosts: [Ips; N],
    line: impl Fn(&str, [IpAddr; N]) -> String,
) -> String {
    iptables_lines(hosts, |six, ips| {
        line(if six.is_empty() { "ip -4" } else { "ip -6" }, ips)
    })
}

/// Along each way, all of `backends` answer and no other does.
#[track_caller]
pub fn all_reach(ways: &[(Host, Target)], backends: &[Backend]) -> Result<()> {
    along(ways, |client, target| {
        client.reaches(target, backends).map(drop)
    })
    .context(Location::caller())
}

/// One lasting flow to each target, answered once by `backend`.
#[track_caller]
pub fn open(client: &Host, targets: Targets, backend: &Backend) -> Result<Vec<Connection>> {
    let flows = targets.into_iter().map(|target| client.connect(target));
    let mut flows = flows.collect::<Result<Vec<_>>>()?;
    still_reach(&mut flows, backend)?;
    Ok(flows)
}

#[track_caller]
pub fn still_reach(flows: &mut [Connection], backend: &Backend) -> Result<()> {
    ensure!(!flows.is_empty(), "there is no flow to check");
    for flow in flows {
        flow.reaches(backend)?;
    }
    Ok(())
}

/// The arguments of `conntrack` that select a flow as its client sent it.
pub fn selector(flow: &Connection) -> Result<String> {
    let Target { protocol, address } = flow.target();
    let client = flow.socket().local_addr()?.as_socket().context("unbound")?;
    Ok(format!(
        "-p {} -s {} --sport {} -d {} --dport {}",
        protocol.name().to_lowercase(),
        client.ip(),
        client.port(),
        address.ip(),
        address.port()
    ))
}

/// Whether the node's conntrack has an entry from the flow's client to its original destination.
/// A flow on the socket path or the tc path reaches conntrack with its backend's address.
pub fn is_in_conntrack(node: &Host, flow: &Connection) -> Result<bool> {
    let listing = run_lines(node, &format!("conntrack -L {}", selector(flow)?))?;
    Ok(!listing.trim().is_empty())
}

#[track_caller]
pub fn expect_in_conntrack(node: &Host, flows: &[Connection], expected: bool) -> Result<()> {
    for flow in flows {
        ensure!(
            is_in_conntrack(node, flow)? == expected,
            "{}: conntrack has {} entry for {}",
            Location::caller(),
            if expected { "no" } else { "an" },
            selector(flow)?
        );
    }
    Ok(())
}
