//! Services whose ports and addresses are edited while they are in use.

use anyhow::Result;
use lab::suite::Scenario;
use lab::{Cluster, Kind, Spec, scenario, tcp, udp};

use crate::ways::{every_way_in, outsider_via};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(ports_are_added_and_removed),
        scenario!(ports_are_swapped_renamed_and_renumbered),
        scenario!(a_new_service_takes_over_a_deleted_ones_addresses),
        scenario!(a_cluster_ip_becomes_a_node_port_and_gains_udp),
    ]
}

fn ports_are_added_and_removed(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let mut web = c.service("web", |s| s.ports([tcp(80)]).backends([&a]))?;
    let port_80 = web.cluster_ip(80);

    web.change(|s| s.ports([tcp(80), tcp(81)]))?;
    client.reaches(web.cluster_ip(80) + web.cluster_ip(81), [&a])?;

    web.change(|s| s.ports([tcp(81)]))?;
    client.reaches(web.cluster_ip(81), [&a])?;
    client.cannot_reach(port_80)
}

fn ports_are_swapped_renamed_and_renumbered(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let ports = |for_a: (u16, &str), for_b: (u16, &str), s: &mut Spec| {
        s.ports([tcp(for_a.0).named(for_a.1), tcp(for_b.0).named(for_b.1)])
            .endpoints([a.endpoint().only(for_a.1), b.endpoint().only(for_b.1)]);
    };
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .with(|s| ports((80, "x"), (81, "y"), s))
    })?;
    let port_80 = every_way_in(c, &web)?;
    port_80.reach([&a])?;

    web.change(|s| s.with(|s| ports((81, "x"), (80, "y"), s)))?;
    port_80.reach([&b])?;

    web.change(|s| s.with(|s| ports((81, "p"), (80, "q"), s)))?;
    port_80.reach([&b])?;

    web.change(|s| s.with(|s| ports((81, "p"), (82, "q"), s)))?;
    port_80.reach_nothing()?;
    let outsider = outsider_via(c, &web, c.node(0))?;
    for (port, backend) in [(81, &a), (82, &b)] {
        a.reaches(web.cluster_ip(port), [backend])?;
        outsider.reaches(
            web.node_port(c.node(0), port) + web.balancer(port),
            [backend],
        )?;
    }
    Ok(())
}

fn a_new_service_takes_over_a_deleted_ones_addresses(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let old = c.service("old", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let clients = every_way_in(c, &old)?;
    clients.reach([&a])?;

    let inherited = Spec::clone(&old);
    drop(old);
    let _new = c.service("new", |s| {
        s.with(|s| inherit_addresses(s, &inherited)).backends([&b])
    })?;
    clients.reach([&b])
}

pub fn inherit_addresses(heir: &mut Spec, from: &Spec) {
    *heir = Spec {
        name: heir.name.clone(),
        ..from.clone()
    };
}

fn a_cluster_ip_becomes_a_node_port_and_gains_udp(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.ports([tcp(80)]).backends([&a]))?;
    every_way_in(c, &web)?.reach([&a])?;

    web.change(|s| s.kind(Kind::NodePort))?;
    every_way_in(c, &web)?.reach([&a])?;

    web.change(|s| s.ports([tcp(80), udp(80)]))?;
    every_way_in(c, &web)?.reach([&a])
}
