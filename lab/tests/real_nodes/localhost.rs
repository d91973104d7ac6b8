//! NodePorts on 127.0.0.1. They need `route_localnet`, which must open nothing else.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use lab::fixtures::{Rules, relaunch};
use lab::suite::Scenario;
use lab::{Cluster, Host, Ips, Targets, scenario};

use crate::tools::{iptables_mode, spread_service};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(the_node_reaches_a_node_port_on_ipv4_loopback_only).when(iptables_mode),
        scenario!(a_daemon_on_loopback_is_closed_to_neighbours_and_pods),
        scenario!(a_flag_turns_them_off).when(iptables_mode).alone(),
    ]
}

const LOOPBACK: Ips = Ips {
    v4: Ipv4Addr::LOCALHOST,
    v6: Ipv6Addr::LOCALHOST,
};

fn the_node_reaches_a_node_port_on_ipv4_loopback_only(c: &Cluster) -> Result<()> {
    let (node, (web, backends)) = (c.node(0), spread_service(c)?);
    let targets = Targets::new(LOOPBACK.both(), web.node_ports[&80]);
    node.reaches(targets.v4(), &backends)?.seen_as(node)?;
    node.is_refused(targets.v6())
}

/// Has `host` send its packets for 127.0.0.1 to `next_hop`.
fn send_loopback_away(host: &Host, next_hop: &str) -> Result<()> {
    host.sysctl(&[("ipv4/conf/all/route_localnet", "1")])?;
    host.ip(&format!(
        "address delete 127.0.0.1/8 dev lo\nroute add 127.0.0.1 via {next_hop}"
    ))
    .map(drop)
}

/// The kubelet and etcd have ports that trust whatever reaches them on loopback.
fn a_daemon_on_loopback_is_closed_to_neighbours_and_pods(c: &Cluster) -> Result<()> {
    let (node, _service) = (c.node(0), spread_service(c)?);
    let daemon = node.at(LOOPBACK).serve("daemon", node.free_port())?;
    let chain = format!(
        "counter arrived {{}}
        chain watch {{
            type filter hook prerouting priority raw - 10
            iifname != lo ip daddr 127.0.0.1 th dport {} counter name arrived
        }}",
        daemon.port()
    );
    let watch = Rules::add(node, "martians", &chain)?;

    let (neighbour, pod) = (c.outsider("neighbour")?, node.pod("pod")?);
    send_loopback_away(&neighbour, &node.ips().v4.to_string())?;
    send_loopback_away(&pod, "169.254.1.1")?;
    for client in [&neighbour, &pod] {
        let before = watch.counted()?;
        client.is_dropped(daemon.direct().v4())?;
        ensure!(watch.counted()? > before, "{client} sent the node nothing");
    }
    ensure!(daemon.datagrams() == 0, "the daemon received a datagram");
    node.reaches(daemon.direct(), [&daemon]).map(drop)
}

fn a_flag_turns_them_off(c: &Cluster) -> Result<()> {
    let (node, (web, backends)) = (c.node(0), spread_service(c)?);
    relaunch(c, &["--iptables-localhost-nodeports=false"])?;
    node.is_refused(Targets::new(LOOPBACK.both(), web.node_ports[&80]))?;
    node.reaches(web.node_port(node, 80), &backends).map(drop)
}
