//! Addresses that a Service must not take from their owners.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use lab::addresses::GATEWAY;
use lab::fixtures::{ours_routed, relaunch};
use lab::suite::Scenario;
use lab::{Cluster, ControlPlane, Kind, Targets, scenario, tcp, udp};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(an_external_ip_of_a_node_takes_only_its_own_port),
        scenario!(the_api_servers_address_is_never_taken)
            .when(ours_routed)
            .alone(),
        scenario!(an_external_ip_outside_the_allow_list_is_refused)
            .when(ours_routed)
            .alone(),
        scenario!(localhost_node_ports_are_the_nodes_alone).when(ours_routed),
    ]
}

fn an_external_ip_of_a_node_takes_only_its_own_port(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(1), c.node(2).backend("a")?);
    let (sshd, port) = (node.host_network_backend("sshd")?, 8443);
    let web = c.service("web", |s| {
        s.ports([tcp(port), udp(port)])
            .external_ips(node.ips().both())
            .backends([&a])
    })?;

    for client in [
        &c.outsider("outsider")?,
        &c.node(0).pod("client")?,
        c.node(0),
        node,
    ] {
        client.reaches(web.external_ip(port), [&a])?;
        client.reaches(sshd.direct(), [&sshd])?;
    }
    Ok(())
}

fn the_api_servers_address_is_never_taken(c: &Cluster) -> Result<()> {
    let (a, port) = (c.node(1).backend("a")?, ControlPlane::PORT);
    let mut web = c.service("web", |s| {
        s.ports([tcp(port), tcp(80)])
            .external_ips([GATEWAY.v4.into()])
            .backends([&a])
    })?;
    is_logged(c, &web.name, "API server")?;
    c.node(0).reaches(web.external_ip(80), [&a])?;

    // A new agent has to connect afresh, past the tables that the old one left.
    relaunch(c, &[])?;
    web.change(|s| {
        s.balancer_ips = vec![GATEWAY.v4.into()];
        s.kind(Kind::LoadBalancer).external_ips([])
    })?;
    relaunch(c, &[])?;
    c.node(0).reaches(web.cluster_ip(port), [&a]).map(drop)
}

fn an_external_ip_outside_the_allow_list_is_refused(c: &Cluster) -> Result<()> {
    let (allowed, other, a) = (c.external_ips(), c.external_ips(), c.node(1).backend("a")?);
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .external_ips([allowed.both(), other.both()].concat())
            .backends([&a])
    })?;
    let client = c.node(0).pod("client")?;
    client.reaches(web.external_ip(80), [&a])?;

    relaunch(
        c,
        &[&format!(
            "--external-ip-allowlist={}",
            allowed.cidrs().join(",")
        )],
    )?;
    client.reaches(Targets::new(allowed.both(), 80) + web.balancer(80), [&a])?;
    client.is_dropped(Targets::new(other.both(), 80))?;
    is_logged(c, &web.name, &other.v4.to_string())
}

fn is_logged(c: &Cluster, service: &str, cause: &str) -> Result<()> {
    let log = c.node(0).proxy_log();
    let is_reported = log
        .lines()
        .any(|line| line.contains(service) && line.contains(cause));
    ensure!(
        is_reported,
        "no line of the log names {service} and {cause}"
    );
    Ok(())
}

/// kube-proxy lets a neighbour reach them too.
fn localhost_node_ports_are_the_nodes_alone(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let registry = c.service("registry", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let localhost = Targets::new([Ipv4Addr::LOCALHOST.into()], registry.node_ports[&80]);
    node.reaches(&localhost, [&a])?;

    let neighbour = c.outsider("neighbour")?;
    neighbour.sysctl(&[("ipv4/conf/all/route_localnet", "1")])?;
    neighbour.ip("address delete 127.0.0.1/8 dev lo")?;
    neighbour.route([Ipv4Addr::LOCALHOST.into()], node)?;
    neighbour.is_dropped(&localhost)
}
