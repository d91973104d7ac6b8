//! What the scenarios need beyond the lab.

pub mod stream;
pub mod sys;
pub mod tunnel;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result};
use lab::{Cluster, Cni, Config, Connection, Host, Ips, PATIENCE, Protocol, Spec, Target, Targets};
use socket2::{Domain, Socket, Type};

pub fn routed(config: &Config) -> bool {
    config.cni == Cni::Routed
}

pub fn overlay(config: &Config) -> bool {
    config.cni == Cni::Vxlan
}

/// For a scenario about this proxy's own flags or tables, which the pod network doesn't affect.
pub fn ours_routed(config: &Config) -> bool {
    routed(config) && ours(config)
}

pub fn ours(config: &Config) -> bool {
    config.launch.proxy.is_ours()
}

/// A LoadBalancer's port 80, at the addresses that the first node serves to the outside.
pub fn from_outside(c: &Cluster, service: &Spec) -> Targets {
    service.node_port(c.node(0), 80) + service.balancer(80)
}

pub fn from_inside(c: &Cluster, service: &Spec) -> Targets {
    service.cluster_ip(80) + from_outside(c, service)
}

/// A machine whose packets for the Service's load balancer arrive at the first node.
pub fn outsider(c: &Cluster, service: &Spec) -> Result<Host> {
    let outsider = c.outsider("outsider")?;
    outsider.route(service.balancer_ips.clone(), c.node(0))?;
    Ok(outsider)
}

/// A pod of the first node, that node and an outsider, each with every target that it can dial.
pub fn every_way(c: &Cluster, service: &Spec) -> Result<Vec<(Host, Target)>> {
    let clients = [
        (c.node(0).pod("client")?, from_inside(c, service)),
        (Host::clone(c.node(0)), from_inside(c, service)),
        (outsider(c, service)?, from_outside(c, service)),
    ];
    let ways = clients.into_iter().flat_map(|(client, targets)| {
        let targets = targets.into_iter();
        targets.map(move |target| (client.clone(), target))
    });
    Ok(ways.collect())
}

/// Runs `check` on each way in turn, and names the one that fails.
pub fn along<'a>(
    ways: impl IntoIterator<Item = &'a (Host, Target)>,
    mut check: impl FnMut(&Host, Target) -> Result<()>,
) -> Result<()> {
    let mut count = 0;
    for (client, target) in ways {
        check(client, *target).with_context(|| format!("{client} to {target}"))?;
        count += 1;
    }
    anyhow::ensure!(count > 0, "there is no target to dial");
    Ok(())
}

pub fn is_tcp((_, target): &&(Host, Target)) -> bool {
    target.protocol == Protocol::Tcp
}

pub fn is_udp((_, target): &&(Host, Target)) -> bool {
    target.protocol == Protocol::Udp
}

/// Connects from `port` of the client's address, which other sockets may use too.
pub fn connect_from(client: &Host, port: u16, target: Target) -> Result<Connection> {
    let kind = match target.protocol {
        Protocol::Udp => Type::DGRAM,
        _ => Type::STREAM,
    };
    let socket = client.enter(|| {
        Ok(Socket::new(
            Domain::for_address(target.address),
            kind,
            None,
        )?)
    })?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(client.ips().of(target.family()), port).into())?;
    Connection::open(socket, target, PATIENCE)
        .with_context(|| format!("connecting from port {port} of {client} to {target}"))
}

/// Two addresses in a /24 and a /64 that nothing else uses.
pub fn new_subnet() -> [Ips; 2] {
    static SUBNETS: AtomicU8 = AtomicU8::new(1);
    let subnet = SUBNETS.fetch_add(1, Ordering::Relaxed);
    [1, 2].map(|host| Ips {
        v4: Ipv4Addr::new(172, 20, subnet, host),
        v6: Ipv6Addr::new(0xfd00, 0x20, subnet.into(), 0, 0, 0, 0, host.into()),
    })
}

/// Brings `device` up with addresses from [`new_subnet`], and returns the host as known by them.
pub fn assign(host: &Host, device: &str, ips: Ips) -> Result<Host> {
    let Ips { v4, v6 } = ips;
    host.ip(&format!(
        "link set {device} up
         address add {v4}/24 dev {device}
         address add {v6}/64 dev {device} nodad"
    ))?;
    Ok(host.at(ips))
}

/// Adds or deletes addresses of the first node.
pub fn set_on_loopback(c: &Cluster, verb: &str, ips: Ips) -> Result<()> {
    let commands = ips
        .cidrs()
        .map(|cidr| format!("address {verb} {cidr} dev lo\n"));
    c.node(0).ip(&commands.concat())?;
    c.settle()
}

/// The lines that `rule` writes for each family, given nftables' word for it and the addresses.
pub fn in_both_families<const N: usize>(
    hosts: [Ips; N],
    rule: impl Fn(&str, [std::net::IpAddr; N]) -> String,
) -> String {
    let families = ["ip", "ip6"].into_iter().zip(lab::Family::BOTH);
    let lines = families.map(|(ip, family)| rule(ip, hosts.map(|ips| ips.of(family))) + "\n");
    lines.collect()
}

/// An nftables table that lasts until it is dropped.
pub struct Rules {
    host: Host,
    name: String,
}

impl Rules {
    pub fn add(host: &Host, name: &str, chains: &str) -> Result<Self> {
        host.nft(&format!("table inet {name} {{\n{chains}\n}}"))?;
        let (host, name) = (host.clone(), name.into());
        Ok(Self { host, name })
    }

    /// The packets that its one counter has seen.
    pub fn counted(&self) -> Result<u64> {
        let listing = self.host.nft(&format!("list table inet {}", self.name))?;
        let mut words = listing
            .split_whitespace()
            .skip_while(|word| *word != "packets");
        Ok(words.nth(1).context("it has no counter")?.parse()?)
    }
}

impl Drop for Rules {
    fn drop(&mut self) {
        let _ = self.host.nft(&format!("delete table inet {}", self.name));
    }
}

/// Restarts the first node's proxy with `flags`.
pub fn relaunch(c: &Cluster, flags: &[&str]) -> Result<()> {
    c.node(0).kill_proxy();
    c.node(0)
        .start_proxy(c.config().launch.proxy.with_flags(flags))?;
    // Its predecessor's tables would serve until then, and make it seem to have started.
    c.settle()
}

/// How many packets the first node has dropped for `reason`.
pub fn drops(c: &Cluster, reason: &str) -> Result<u64> {
    let (_, page) = c
        .node(0)
        .http_get((Ipv4Addr::LOCALHOST, 10249).into(), "/metrics")?;
    let series = format!("ebpf_proxy_drops_total{{reason=\"{reason}\"}} ");
    let value = page.lines().find_map(|line| line.strip_prefix(&series));
    Ok(value
        .with_context(|| format!("there is no {series}"))?
        .parse()?)
}
