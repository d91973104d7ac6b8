//! Long transfers over narrow, stormy and tunnelled paths.

use std::fs;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{
    along, every_way, from_outside, is_tcp, is_udp, ours, outsider, overlay, routed,
};
use lab::fixtures::{new_subnet, set_on_loopback};
use lab::suite::Scenario;
use lab::{Cluster, Host, Ips, Kind, Policy, Service, program, scenario};

use crate::packets::{all_are_refused, echoes};
use crate::stream::{Cargo, Server};
use crate::tunnel::{Tunnel, Weather};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_gibibyte_each_way_across_vxlan_and_a_narrower_hop)
            .when(|config| overlay(config) && ours(config))
            .alone(),
        scenario!(a_narrow_hop_before_the_backend).alone(),
        scenario!(a_narrow_hop_before_the_client).alone(),
        scenario!(a_narrow_route_from_the_node_that_translates)
            .when(routed)
            .alone(),
        scenario!(delayed_shuffled_lost_and_repeated_segments).when(routed),
        scenario!(checksums_hold_with_offload_on_and_off)
            .when(overlay)
            .alone(),
    ]
}

fn download_site(c: &Cluster, node: usize) -> Result<(Server, Service<'_>)> {
    let server = Server::listen(c.node(node).pod("server")?, 8080)?;
    let endpoint = server.endpoint()?;
    let service = c.service("files", |s| {
        s.kind(Kind::LoadBalancer).endpoints([endpoint])
    })?;
    Ok((server, service))
}

/// Has `router` refuse to forward more than 1280 bytes to `destination`. Both ends keep their MTU
/// and nothing clamps the MSS, so only an ICMP error can tell the sender.
fn narrow(router: &Host, destination: Ips, way: impl Fn(usize) -> String) -> Result<()> {
    for (family, ip) in destination.both().into_iter().enumerate() {
        router.ip(&format!("route replace {ip} {} mtu lock 1280", way(family)))?;
    }
    Ok(())
}

fn narrow_before_pod(c: &Cluster, node: usize, pod: &Host) -> Result<()> {
    let node = c.node(node);
    let device = if routed(c.config()) {
        node.veth_of(pod)
    } else {
        "cni0".into()
    };
    narrow(node, pod.ips(), |_| format!("dev {device}"))
}

/// A client, and its router on the nodes' network, which has a narrow link to it.
fn client_behind_a_narrow_hop(c: &Cluster, service: &Service) -> Result<(Host, Host)> {
    let router = outsider(c, service)?;
    let client = c.node(0).guest_behind(&router, "client")?;
    narrow(&router, client.ips(), |_| "dev guest".into())?;
    Ok((client, router))
}

/// What one transfer has learnt would spare the next its own discovery.
fn forget_path_mtus(hosts: &[&Host]) -> Result<()> {
    for host in hosts {
        for family in ["-4", "-6"] {
            host.run(program("ip")?.args([family, "route", "flush", "cache"]))?;
        }
    }
    Ok(())
}

fn a_gibibyte_each_way_across_vxlan_and_a_narrower_hop(c: &Cluster) -> Result<()> {
    let (server, files) = download_site(c, 1)?;
    narrow_before_pod(c, 1, &server.host)?;
    let (client, _router) = client_behind_a_narrow_hop(c, &files)?;

    let cargo = Cargo::of(1 << 30);
    for target in files.node_port(c.node(0), 80).tcp() {
        let ends = server.connect(&client, target)?;
        ends.both_ways(&cargo).context(target)?;
    }
    Ok(())
}

fn a_narrow_hop_before_the_backend(c: &Cluster) -> Result<()> {
    let (server, files) = download_site(c, 1)?;
    narrow_before_pod(c, 1, &server.host)?;
    uploads_find_the_mtu(c, &server, &files)
}

/// Here the ICMP error is the translating node's own, and quotes what it has translated.
fn a_narrow_route_from_the_node_that_translates(c: &Cluster) -> Result<()> {
    let (server, files) = download_site(c, 1)?;
    narrow(c.node(0), server.host.ips(), |family| {
        format!("via {}", c.node(1).ips().both()[family])
    })?;
    uploads_find_the_mtu(c, &server, &files)
}

fn uploads_find_the_mtu(c: &Cluster, server: &Server, files: &Service) -> Result<()> {
    let cargo = Cargo::of(10_000_000);
    let mut ways = every_way(c, files)?;
    // Whatever the proxy, Linux takes seconds to act on a new MTU towards one of its own addresses,
    // unless that is on loopback. So the node connects to its NodePort there.
    let [fresh, _] = new_subnet();
    set_on_loopback(c, "add", fresh)?;
    for (client, target) in &mut ways {
        if client.ips().contains(target.address.ip()) {
            target.address.set_ip(fresh.of(target.family()));
        }
    }
    along(ways.iter().filter(is_tcp), |client, target| {
        forget_path_mtus(&[client, c.node(0)])?;
        server.connect(client, target)?.both_ways(&cargo)
    })
}

fn a_narrow_hop_before_the_client(c: &Cluster) -> Result<()> {
    let cargo = Cargo::of(10_000_000);
    for (node, policy) in [(1, Policy::Cluster), (0, Policy::Local)] {
        let (server, mut files) = download_site(c, node)?;
        files.change(|s| s.external_policy(policy))?;
        let (client, _router) = client_behind_a_narrow_hop(c, &files)?;
        let pod = c.node(0).pod("client")?;
        narrow_before_pod(c, 0, &pod)?;

        let outside = from_outside(c, &files)
            .into_iter()
            .map(|target| (client.clone(), target));
        let from_pod = files
            .cluster_ip(80)
            .into_iter()
            .map(|target| (pod.clone(), target));
        let ways: Vec<_> = outside.chain(from_pod).collect();
        along(ways.iter().filter(is_tcp), |client, target| {
            forget_path_mtus(&[&server.host, c.node(0)])?;
            server.connect(client, target)?.download(&cargo)
        })?;
    }
    Ok(())
}

fn delayed_shuffled_lost_and_repeated_segments(c: &Cluster) -> Result<()> {
    let (server, files) = download_site(c, 1)?;
    let Tunnel { near, far, .. } = &Tunnel::dig(c, Weather::Stormy)?;

    let cargo = Cargo::of(2_000_000);
    for target in (files.node_port(near, 80) + files.balancer(80)).tcp() {
        server
            .connect(far, target)?
            .both_ways(&cargo)
            .context(target)?;
    }
    Ok(())
}

/// With offload on, a veth neither fills in nor checks a checksum. With it off, both happen.
fn checksums_hold_with_offload_on_and_off(c: &Cluster) -> Result<()> {
    let (server, files) = download_site(c, 1)?;
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let empty = c.service("empty", |s| s.kind(Kind::LoadBalancer))?;
    let (downloads, questions, refusals) = (
        every_way(c, &files)?,
        every_way(c, &web)?,
        every_way(c, &empty)?,
    );
    let mut hosts = vec![&server.host, &a, c.node(0), c.node(1)];
    hosts.extend(
        [&downloads, &questions, &refusals]
            .into_iter()
            .flatten()
            .map(|(client, _)| client),
    );
    hosts.sort_by_key(|host| host.ips());
    hosts.dedup_by_key(|host| host.ips());

    let cargo = Cargo::of(2_000_000);
    for offload in ["off", "on"] {
        hosts
            .iter()
            .try_for_each(|host| set_offload(host, offload))?;
        let before = checksum_errors(&hosts)?;
        along(downloads.iter().filter(is_tcp), |client, target| {
            server.connect(client, target)?.both_ways(&cargo)
        })
        .and_then(|()| {
            along(questions.iter().filter(is_udp), |client, target| {
                [0, 1440, 4000]
                    .into_iter()
                    .try_for_each(|size| echoes(c, client, client.connect(target)?, size))
            })
        })
        .with_context(|| format!("with offload {offload}"))?;
        let after = checksum_errors(&hosts)?;
        ensure!(
            before == after,
            "with offload {offload}, errors went from {before:?} to {after:?}"
        );
        all_are_refused(&refusals, Host::socket)
            .with_context(|| format!("with offload {offload}"))?;
    }
    Ok(())
}

fn set_offload(host: &Host, state: &str) -> Result<()> {
    for device in ["eth0", "vxlan0", "cni0"] {
        if device == "eth0" || host.node_name() == Some(host.name()) {
            let receive: &[_] = if device == "cni0" {
                &[]
            } else {
                &["rx", state]
            };
            let mut ethtool = program("ethtool")?;
            ethtool.args(["--offload", device, "tx", state, "tso", state, "gso", state]);
            host.run(ethtool.args(receive))?;
        }
    }
    Ok(())
}

/// Each host's count of packets with a wrong checksum, and of SYNs that it had to repeat.
fn checksum_errors(hosts: &[&Host]) -> Result<Vec<u64>> {
    let count = |host: &&Host| {
        let read =
            |file| host.enter(|| Ok(fs::read_to_string(format!("/proc/thread-self/net/{file}"))?));
        let (tables, list) = (read("snmp")? + &read("netstat")?, read("snmp6")?);
        let lines: Vec<_> = tables.lines().collect();
        let in_tables = lines
            .chunks(2)
            .flat_map(|pair| pair[0].split(' ').zip(pair[1].split(' ')));
        let counters = in_tables.chain(list.lines().filter_map(|line| line.split_once(' ')));
        let wanted =
            counters.filter(|(name, _)| name.ends_with("InCsumErrors") || *name == "TCPSynRetrans");
        wanted
            .map(|(_, value)| Ok(value.trim().parse::<u64>()?))
            .sum()
    };
    hosts.iter().map(count).collect()
}
