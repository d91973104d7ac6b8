//! NodePorts.

use std::net::Ipv4Addr;

use anyhow::Result;
use lab::suite::Scenario;
use lab::{Cluster, Config, Kind, Proxy, Source, Spec, Targets, scenario};

use crate::ways::{every_way_in, one_backend_per_node};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(conformance_functioning_node_port),
        scenario!(conformance_external_name_to_node_port),
        scenario!(conformance_node_port_to_external_name),
        scenario!(every_node_serves_it_and_masquerades),
        scenario!(a_deleted_service_gives_the_port_back_to_the_node),
        scenario!(it_hides_a_listener_on_the_node),
        scenario!(localhost_reaches_every_backend).when(serves_localhost),
        scenario!(localhost_keeps_affinity).when(serves_localhost),
    ]
}

fn conformance_functioning_node_port(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a, &b]))?;
    every_way_in(c, &web)?.reach([&a, &b])
}

fn conformance_external_name_to_node_port(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::ExternalName))?;

    web.change(|s| s.kind(Kind::NodePort).backends([&a]))?;
    every_way_in(c, &web)?.reach([&a])
}

fn conformance_node_port_to_external_name(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let clients = every_way_in(c, &web)?;
    clients.reach([&a])?;

    web.change(|s| s.kind(Kind::ExternalName))?;
    clients.reach_nothing()
}

fn every_node_serves_it_and_masquerades(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a, &b]))?;

    for client in [c.outsider("outsider")?, c.node(0).pod("client")?] {
        for node in c.nodes() {
            client
                .reaches(web.node_port(node, 80), [&a, &b])?
                .not_seen_as(&client)?;
        }
    }
    Ok(())
}

fn a_deleted_service_gives_the_port_back_to_the_node(c: &Cluster) -> Result<()> {
    let (a, outsider) = (c.node(1).backend("a")?, c.outsider("outsider")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let node_port = web.node_port(c.node(0), 80);
    outsider.reaches(&node_port, [&a])?;

    let deleted = web.delete()?;
    outsider.is_refused(&node_port)?;
    let daemon = c.node(0).serve("daemon", deleted.node_ports[&80])?;
    outsider.reaches(&node_port, [&daemon])?.seen_as(&outsider)
}

fn it_hides_a_listener_on_the_node(c: &Cluster) -> Result<()> {
    let (a, outsider) = (c.node(1).backend("a")?, c.outsider("outsider")?);
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let _squatter = c.node(0).serve("squatter", web.node_ports[&80])?;
    outsider.reaches(web.node_port(c.node(0), 80), [&a])?;

    web.change(|s| s.backends([]))?;
    outsider.is_refused(web.node_port(c.node(0), 80))
}

/// kube-proxy's nftables mode has no NodePorts on loopback.
fn serves_localhost(config: &Config) -> bool {
    config.launch.proxy != Proxy::Nftables && config.source == Source::Kubernetes
}

fn on_localhost(service: &Spec) -> Targets {
    Targets::new([Ipv4Addr::LOCALHOST.into()], service.node_ports[&80])
}

fn localhost_reaches_every_backend(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let registry = c.service("registry", |s| s.kind(Kind::NodePort).backends([&a, &b]))?;

    c.node(0).reaches(on_localhost(&registry), [&a, &b])?;
    // A pod's localhost is its own.
    a.is_refused(on_localhost(&registry))
}

fn localhost_keeps_affinity(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .affinity(Some(600))
            .backends(&backends)
    })?;
    c.node(0).sticks(on_localhost(&web).tcp()).map(drop)
}
