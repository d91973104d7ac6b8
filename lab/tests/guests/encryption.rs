//! Pod networks that are encrypted between the nodes.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use lab::addresses::GATEWAY;
use lab::{Family, Ips, Kind, Node, program};

use crate::capture::{self, Packet};
use crate::testbed::{Testbed, run, tunnel_addresses};

const ESP: u8 = 50;
const TCP: u8 = 6;
const UDP: u8 = 17;
const HEALTH_PORT: u16 = 10256;
const WIREGUARD_PORT: u16 = 51820;
const BALANCER: Ips = Ips {
    v4: Ipv4Addr::new(203, 0, 113, 1),
    v6: Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1),
};

/// Policies in place of a tunnel device, as flannel's IPsec backend and strongSwan have them.
/// Only a packet that passes the kernel's own output path is encrypted.
pub fn required_esp_leaves_nothing_in_the_clear(t: &Testbed) -> Result<()> {
    let is_esp = |packet: &Packet| packet.protocol == ESP;
    let plain = capture::during(t.cluster.fabric(), || {
        t.pod.reaches(t.far.direct().udp(), [&t.far]).map(drop)
    })?;
    ensure!(
        !in_the_clear(t, &plain, is_esp).is_empty(),
        "the capture misses clear packets"
    );

    with_esp(t, || {
        is_served_encrypted(t, is_esp, || t.every_client_is_served())
    })
}

/// Flows that are long enough for the fast path, and a Service that asks for direct server return.
pub fn the_accelerators_leave_nothing_in_the_clear(t: &Testbed) -> Result<()> {
    let relaunch = |flags| {
        t.cluster.nodes().iter().try_for_each(|node| {
            node.kill_proxy();
            t.start_proxy(node, t.proxy.with_flags(flags))
        })
    };
    (t.cluster.nodes().iter()).try_for_each(|node| t.cluster.apply(&node.object()))?;
    with_esp(t, || {
        relaunch(&["--fast-path"])?;
        let web = t.cluster.service("direct", |s| {
            s.balancer_ips = BALANCER.both().into();
            (s.kind(Kind::LoadBalancer).backends([&t.far]))
                .annotation("ebpf-proxy/forwarding", "dsr")
        })?;
        t.outsider.route(web.balancer_ips.clone(), t.a())?;
        let ways = [
            (&t.pod, web.cluster_ip(80)),
            (&t.sandbox, web.cluster_ip(80)),
            (&t.outsider, web.balancer(80)),
        ];
        is_served_encrypted(
            t,
            |packet| packet.protocol == ESP,
            || {
                for (client, targets) in ways {
                    for target in targets {
                        let mut connection = client.connect(target)?;
                        (0..200).try_for_each(|_| connection.reaches(&t.far))?;
                    }
                }
                Ok(())
            },
        )
    })?;
    relaunch(&[])
}

fn with_esp(t: &Testbed, story: impl FnOnce() -> Result<()>) -> Result<()> {
    for (node, peer) in t.pairs() {
        for family in Family::BOTH {
            node.ip(&esp_commands(node, peer, family, &["out"]))?;
            node.ip(&esp_commands(peer, node, family, &["in", "fwd"]))?;
        }
    }
    story()?;
    for node in t.cluster.nodes() {
        node.ip("xfrm policy flush\nxfrm state flush")?;
    }
    Ok(())
}

/// The security association from one node to another, and the policies that require it for
/// everything that has a pod at either end.
fn esp_commands(from: &Node, to: &Node, family: Family, directions: &[&str]) -> String {
    let index = usize::from(family == Family::V6);
    let (source, destination) = (from.ips().of(family), to.ips().of(family));
    let tunnel = format!("src {source} dst {destination} proto esp reqid 1 mode tunnel");
    let mut commands = format!(
        "xfrm state add src {source} dst {destination} proto esp spi 0x100 reqid 1 mode tunnel \
         aead rfc4106(gcm(aes)) 0x{} 128\n",
        "5a".repeat(20)
    );
    let (from_pods, to_pods) = (&from.pod_cidrs()[index], &to.pod_cidrs()[index]);
    for selector in [
        format!("src {from_pods} dst {to_pods}"),
        format!("src {source} dst {to_pods}"),
        format!("src {from_pods} dst {destination}"),
    ] {
        for direction in directions {
            commands += &format!("xfrm policy add {selector} dir {direction} tmpl {tunnel}\n");
        }
    }
    commands
}

/// As flannel's WireGuard backend sets it up. The device has no link-layer header, and takes only
/// packets from the peer's pod range.
pub fn wireguard_leaves_nothing_in_the_clear(t: &Testbed) -> Result<()> {
    let keys = t.cluster.scratch_dir()?;
    for node in t.cluster.nodes() {
        let (key, [v4, v6]) = (keys.join(node.name()), tunnel_addresses(node));
        fs::write(&key, run(node, "wg genkey")?)?;
        node.ip(&format!(
            "link add wg0 up type wireguard
             address add {v4} dev wg0
             address add {v6} dev wg0 nodad"
        ))?;
        let port = WIREGUARD_PORT.to_string();
        let set = ["set", "wg0", "listen-port", &port, "private-key"];
        node.run(program("wg")?.args(set).arg(key))?;
    }
    for (node, peer) in t.pairs() {
        let (key, [v4, v6]) = (run(peer, "wg show wg0 public-key")?, peer.pod_cidrs());
        let endpoint = format!("{}:{WIREGUARD_PORT}", peer.ips().v4);
        run(
            node,
            &format!("wg set wg0 peer {key} endpoint {endpoint} allowed-ips {v4},{v6}"),
        )?;
        node.ip(&format!(
            "route replace {v4} dev wg0\nroute delete {v6}\nroute add {v6} dev wg0"
        ))?;
    }
    let is_wireguard =
        |packet: &Packet| packet.protocol == UDP && packet.destination_port() == WIREGUARD_PORT;
    is_served_encrypted(t, is_wireguard, || t.every_client_is_served())?;

    for node in t.cluster.nodes() {
        node.ip("link delete wg0")?;
    }
    t.restore_pod_routes()
}

fn is_served_encrypted(
    t: &Testbed,
    is_encrypted: fn(&Packet) -> bool,
    traffic: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let packets = capture::during(t.cluster.fabric(), traffic)?;
    let clear = in_the_clear(t, &packets, is_encrypted);
    ensure!(
        clear.is_empty(),
        "{} packets were in the clear, such as {:?}",
        clear.len(),
        clear[0]
    );
    let encrypted = packets.iter().filter(|packet| is_encrypted(packet)).count();
    ensure!(encrypted > 500, "only {encrypted} packets were encrypted");
    Ok(())
}

/// The packets that are not encrypted, apart from what the nodes say to hosts outside the cluster.
fn in_the_clear<'a>(
    t: &Testbed,
    packets: &'a [Packet],
    is_encrypted: fn(&Packet) -> bool,
) -> Vec<&'a Packet> {
    let is_between = |packet: &Packet, one: Ips, other: Ips| {
        one.contains(packet.source) && other.contains(packet.destination)
            || other.contains(packet.source) && one.contains(packet.destination)
    };
    // An agent checks that another node is alive with an empty connection to that node's own address.
    let is_probe = |packet: &Packet| {
        packet.protocol == TCP
            && [packet.source_port(), packet.destination_port()].contains(&HEALTH_PORT)
    };
    let is_allowed = |packet: &Packet| {
        (is_encrypted(packet) || is_probe(packet)) && is_between(packet, t.a().ips(), t.b().ips())
            || packet.is_link_upkeep()
            || is_between(packet, t.a().ips(), t.outsider.ips())
            || is_between(packet, BALANCER, t.outsider.ips())
            || (t.cluster.nodes().iter()).any(|node| is_between(packet, node.ips(), GATEWAY))
    };
    packets
        .iter()
        .filter(|packet| !is_allowed(packet))
        .collect()
}
