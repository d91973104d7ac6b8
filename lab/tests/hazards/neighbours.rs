//! Other software on the node: meshes, DNS caches, policy enforcers, firewalls and BPF programs.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{Rules, from_cluster, from_outside, in_both_families};
use lab::fixtures::{kernel_is_at_least, ours_routed, outsider, relaunch};
use lab::suite::Scenario;
use lab::sys::{self, Instruction};
use lab::{Cluster, Config, Connection, Family, Host, Kind, Outcome, Policy, Targets};
use lab::{PATIENCE, SILENCE, program, scenario, tcp, udp};
use socket2::SockRef;

use crate::stream::Server;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(istio_and_linkerd_sidecars_see_the_service_address),
        scenario!(a_sidecar_on_a_port_of_its_own)
            .when(ours_routed)
            .alone(),
        scenario!(a_node_local_dns_cache_keeps_its_address),
        scenario!(a_netfilter_policy_sees_pod_addresses).when(filters_every_pod),
        scenario!(a_tc_policy_sees_the_client_pod),
        scenario!(a_host_firewall_still_blocks_and_admits).alone(),
        scenario!(marks_survive_translation),
        scenario!(other_bpf_programs_keep_running)
            .when(|config| ours_routed(config) && kernel_is_at_least(6, 6))
            .alone(),
    ]
}

fn filters_every_pod(config: &Config) -> bool {
    config.cni != lab::Cni::BridgeNoNetfilter
}

fn istio_and_linkerd_sidecars_see_the_service_address(c: &Cluster) -> Result<()> {
    sidecar_sees_the_service_address(c, 15001)?;
    sidecar_sees_the_service_address(c, 4140)
}

fn a_sidecar_on_a_port_of_its_own(c: &Cluster) -> Result<()> {
    relaunch(c, &["--mesh-ports=7001"])?;
    sidecar_sees_the_service_address(c, 7001)
}

fn sidecar_sees_the_service_address(c: &Cluster, port: u16) -> Result<()> {
    const SIDECARS_OWN: u32 = 1337;
    let (a, pod) = (c.node(1).backend("a")?, c.node(0).pod("meshed")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let sidecar = Server::listen(pod.clone(), port)?;
    let redirect = format!(
        "chain out {{
            type nat hook output priority -100
            meta l4proto tcp meta mark != {SIDECARS_OWN} redirect to :{port}
        }}"
    );
    let _mesh = Rules::add(&pod, "mesh", &redirect)?;

    for target in from_cluster(c, &web).tcp() {
        let ends = sidecar.connect(&pod, target)?;
        let original = match target.family() {
            Family::V4 => SockRef::from(&ends.server).original_dst_v4()?,
            Family::V6 => SockRef::from(&ends.server).original_dst_v6()?,
        };
        let original = original.as_socket();
        ensure!(
            original == Some(target.address),
            "for {target}, it saw {original:?}"
        );

        let onward = pod.socket(target)?;
        onward.set_mark(SIDECARS_OWN)?;
        Connection::open(onward, target, PATIENCE)?.reaches(&a)?;
    }
    Ok(())
}

/// A bridge with no ports stands in for the cache's dummy device, which not every kernel has.
fn a_node_local_dns_cache_keeps_its_address(c: &Cluster) -> Result<()> {
    let (node, coredns) = (c.node(2), c.node(1).backend("coredns")?);
    let dns = c.service("dns", |s| s.ports([udp(53), tcp(53)]).backends([&coredns]))?;
    let (ips, clients) = (dns.cluster_ips, [&node.pod("client")?, node]);

    node.ip(&format!(
        "link add nodelocaldns up type bridge
         address add {}/32 dev nodelocaldns
         address add {}/128 dev nodelocaldns nodad",
        ips.v4, ips.v6
    ))?;
    let matches = in_both_families([ips], |ip, [dns]| {
        format!("{ip} daddr {dns} notrack; {ip} saddr {dns} notrack")
    });
    let chains = ["prerouting", "output"].map(|hook| {
        format!("chain {hook} {{ type filter hook {hook} priority raw\n{matches} }}\n")
    });
    let exemption = Rules::add(node, "nodelocaldns", &chains.concat())?;
    let cache = lab::eventually(|| node.at(ips).serve("cache", 53))?;
    c.settle()?;
    for client in clients {
        client.reaches(dns.cluster_ip(53), [&cache])?;
    }

    drop((cache, exemption));
    node.ip("link delete nodelocaldns")?;
    c.settle()?;
    clients
        .iter()
        .try_for_each(|client| client.reaches(dns.cluster_ip(53), [&coredns]).map(drop))
}

/// The client may only call one pod, on its target port, and that pod admits only the client.
fn a_netfilter_policy_sees_pod_addresses(c: &Cluster) -> Result<()> {
    let (client, stranger) = (c.node(0).pod("client")?, c.node(0).pod("stranger")?);
    for node in [c.node(0), c.node(1)] {
        let (allowed, denied) = (node.backend("allowed")?, node.backend("denied")?);
        let [open, closed] = [&allowed, &denied].map(|backend| {
            c.service("web", |s| {
                s.kind(Kind::LoadBalancer)
                    .external_policy(Policy::Local)
                    .backends([backend])
            })
        });
        let (open, closed) = (open?, closed?);
        let rules = in_both_families([client.ips(), allowed.ips()], |ip, [client, allowed]| {
            format!(
                "{ip} saddr {client} {ip} daddr {allowed} th dport 8080 accept
                 {ip} saddr {client} drop
                 {ip} daddr {allowed} drop"
            )
        });
        let chain = format!(
            "chain policy_ {{
                type filter hook forward priority filter
                meta l4proto != {{ tcp, udp }} accept
                ct state established accept
                {rules}
            }}"
        );
        let _policies = [
            Rules::add(c.node(0), "pods", &chain)?,
            Rules::add(c.node(1), "pods", &chain)?,
        ];

        client
            .reaches(from_cluster(c, &open), [&allowed])?
            .seen_as(&client)?;
        client.is_dropped(from_cluster(c, &closed))?;
        stranger.is_dropped(from_cluster(c, &open))?;
        stranger.reaches(from_cluster(c, &closed), [&denied])?;
    }
    Ok(())
}

fn tc(host: &Host, commands: &str) -> Result<()> {
    for line in commands.lines() {
        host.run(program("tc")?.args(line.split_whitespace()))?;
    }
    Ok(())
}

/// Filters on the backend's veth send what is not the client's to a device that is down.
fn a_tc_policy_sees_the_client_pod(c: &Cluster) -> Result<()> {
    let (client, stranger) = (c.node(0).pod("client")?, c.node(0).pod("stranger")?);
    let (node, a) = (c.node(1), c.node(1).backend("a")?);
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .external_policy(Policy::Local)
            .backends([&a])
    })?;

    let device = node.veth_of(&a);
    node.ip("link add discard type bridge")?;
    tc(node, &format!("qdisc replace dev {device} clsact"))?;
    for (order, protocol, ip, source) in [(10, "ip", "ip", 0), (20, "ipv6", "ip6", 1)] {
        let filter = format!(
            "filter add dev {device} egress protocol {protocol} pref {order} u32 match {ip} dport 8080 0xffff"
        );
        let source = &client.ips().cidrs()[source];
        tc(
            node,
            &format!(
                "{filter} match {ip} src {source} flowid 1:1
             {filter} action mirred egress redirect dev discard"
            ),
        )?;
    }

    client
        .reaches(from_cluster(c, &web), [&a])?
        .seen_as(&client)?;
    stranger.is_dropped(from_cluster(c, &web))
}

/// By default it drops, in and through the node. It admits the cluster's own traffic, and one
/// outsider to the pods.
fn a_host_firewall_still_blocks_and_admits(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a, &b]))?;
    let (friend, foe, pod) = (
        outsider(c, &web)?,
        outsider(c, &web)?,
        c.node(0).pod("client")?,
    );
    let admitted = in_both_families([friend.ips(), pod.ips()], |ip, [friend, pod]| {
        format!("{ip} saddr {{ {friend}, {pod} }} accept")
    });
    let chains = format!(
        "chain input {{
            type filter hook input priority filter; policy drop
            ct state established,related accept
            meta l4proto ipv6-icmp accept
            udp dport 8472 accept
        }}
        chain forward {{
            type filter hook forward priority filter; policy drop
            ct state established,related accept
            meta l4proto ipv6-icmp accept
            {admitted}
        }}"
    );
    let _firewall = Rules::add(c.node(0), "host", &chains)?;

    friend.reaches(from_outside(c, &web), [&a, &b])?;
    foe.is_dropped(from_outside(c, &web))?;
    pod.reaches(from_cluster(c, &web), [&a, &b])?;
    c.node(0).reaches(from_cluster(c, &web), [&a, &b]).map(drop)
}

/// The CNI marks a packet where it arrives or starts, and relies on that mark where it leaves.
fn marks_survive_translation(c: &Cluster) -> Result<()> {
    const MARK: &str = "0x1230000";
    let (node, a) = (c.node(0), c.node(0).backend("a")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let (table, device) = ("netdev marks", node.veth_of(&a));
    let original = in_both_families([web.cluster_ips, a.ips()], |ip, [service, a]| {
        format!("{ip} daddr {{ {service}, {a} }} meta mark set mark | {MARK}")
    });
    let chains = ["prerouting", "output"].map(|hook| {
        format!("chain {hook} {{ type filter hook {hook} priority mangle\n{original} }}\n")
    });
    let _marking = Rules::add(node, "marks", &chains.concat())?;
    node.nft(&format!(
        "table {table} {{ chain out {{
            type filter hook egress device {device} priority filter
            meta l4proto {{ tcp, udp }} meta mark & 0xffff0000 != {MARK} drop
        }}; }}"
    ))?;

    let clients = [&c.node(1).pod("remote")?, &node.pod("client")?, node];
    // Between two ports of a bridge with no br_netfilter, nothing would set the mark.
    let clients = &clients[if filters_every_pod(c.config()) { 0 } else { 2 }..];
    clients
        .iter()
        .try_for_each(|client| client.reaches(web.cluster_ip(80), [&a]).map(drop))
}

/// `skb->mark |= bit`, and on to the next program.
fn marker(bit: i32) -> [Instruction; 5] {
    [
        (0x61, 2, 1, 8, 0),
        (0x44, 2, 0, 0, bit),
        (0x63, 1, 2, 8, 0),
        (0xb7, 0, 0, 0, -1),
        (0x95, 0, 0, 0, 0),
    ]
}

/// Fails a `connect()` to `port`.
fn forbidder(port: u16) -> [Instruction; 5] {
    [
        (0x61, 2, 1, 24, 0),
        (0xb7, 0, 0, 0, 1),
        (0x55, 2, 0, 1, port.to_be().into()),
        (0xb7, 0, 0, 0, 0),
        (0x95, 0, 0, 0, 0),
    ]
}

/// One set of programs is there before the proxy's, and one comes after.
fn other_bpf_programs_keep_running(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let (client, cgroup) = (node.pod("client")?, File::open(node.cgroup_root())?);
    let veth = node.veth_of(&client);
    let index = node
        .ip(&format!("link show {veth}"))?
        .split(':')
        .next()
        .context("no index")?
        .parse()?;
    let install = |number: u16| {
        node.enter(|| {
            Ok([
                sys::attach(
                    sys::TCX_INGRESS,
                    sys::Target::Device(index),
                    &marker(number.into()),
                )?,
                sys::attach(
                    sys::CONNECT4,
                    sys::Target::Cgroup(cgroup.as_fd()),
                    &forbidder(number),
                )?,
            ])
        })
    };
    let clean_up = || {
        node.stop_proxy()?;
        node.run(node.cli()?.arg("cleanup")).map(drop)
    };
    let still_run = |targets: Targets| {
        client.reaches(targets, [&a])?;
        for target in (Targets::new(a.ips().both(), 1) + Targets::new(a.ips().both(), 2)).v4() {
            let outcome = client.probe(target, SILENCE)?;
            ensure!(
                outcome == Outcome::Failed(std::io::ErrorKind::PermissionDenied),
                "{target}: {outcome}"
            );
        }
        Ok(())
    };

    clean_up()?;
    let _earlier = install(1)?;
    relaunch(c, &[])?;
    let _later = install(2)?;
    let chain = format!(
        "chain unmarked {{ type filter hook forward priority filter; iifname {veth} meta mark & 3 != 3 drop; }}"
    );
    let _proof = Rules::add(node, "markers", &chain)?;
    still_run(a.direct() + from_cluster(c, &web)).context("once it was installed")?;

    relaunch(c, &[])?;
    still_run(a.direct() + from_cluster(c, &web)).context("after a restart")?;

    clean_up()?;
    still_run(a.direct()).context("after a cleanup")
}
