//! Load balancer addresses and externalIPs. An outside client's route stands in for the balancer.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Kind, PATIENCE, Policy, meanwhile, scenario, tcp, udp};

use crate::ways::{Ways, every_way_in, outsider_via};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(rolling_updates_under_the_cluster_policy),
        scenario!(rolling_updates_under_the_local_policy),
        scenario!(source_ranges),
        scenario!(source_ranges_of_one_family_leave_the_other_open),
        scenario!(the_address_follows_each_change),
        scenario!(it_works_without_node_ports),
        scenario!(two_protocols_work_before_there_is_a_balancer),
        scenario!(the_address_of_a_proxying_balancer_is_not_translated),
        scenario!(an_external_ip_that_no_node_owns),
    ]
}

fn rolling_updates_under_the_cluster_policy(c: &Cluster) -> Result<()> {
    rolling_updates(c, Policy::Cluster)
}

fn rolling_updates_under_the_local_policy(c: &Cluster) -> Result<()> {
    rolling_updates(c, Policy::Local)
}

/// Each generation of pods drains while the next starts, and is gone one generation later.
fn rolling_updates(c: &Cluster, policy: Policy) -> Result<()> {
    let generation = || Ok::<_, anyhow::Error>([c.node(0).backend("a")?, c.node(1).backend("b")?]);
    let mut generations = vec![generation()?];
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .external_policy(policy)
            .backends(&generations[0])
    })?;
    let (outsider, targets) = (outsider_via(c, &web, c.node(0))?, web.balancer(80).tcp());

    let mut turns = targets.iter().cycle();
    let request = || {
        outsider
            .probe(*turns.next().unwrap_or(&targets[0]), PATIENCE)?
            .answer()
    };
    let requests = meanwhile(Duration::from_millis(20), request, || {
        for old in 0..5 {
            generations.push(generation()?);
            let draining = generations[old].iter().map(|pod| pod.endpoint().draining());
            let ready = generations[old + 1].iter().map(Backend::endpoint);
            web.change(|s| s.endpoints(draining.chain(ready)))?;
        }
        Ok(())
    })?;
    requests.into_iter().try_for_each(|answer| answer.map(drop))
}

fn source_ranges(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let (chosen, other) = (c.node(0).pod("chosen")?, c.node(0).pod("other")?);
    let outsider = outsider_via(c, &web, c.node(0))?;
    let vip = web.balancer(80);
    let from = |clients: &[&lab::Host]| {
        Ways(
            clients
                .iter()
                .map(|&client| (client.clone(), vip.clone()))
                .collect(),
        )
    };
    let everyone = from(&[&chosen, &other, &outsider, c.node(0)]);
    everyone.reach([&a])?;

    web.change(|s| s.source_ranges([chosen.ips().cidrs(), outsider.ips().cidrs()].concat()))?;
    from(&[&chosen, &outsider]).reach([&a])?;
    from(&[&other, c.node(0)]).reach_nothing()?;

    web.change(|s| s.source_ranges(["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1"]))?;
    everyone.reach([&a])?;

    web.change(|s| s.source_ranges(["255.0.0.0/32", "ff00::/128"]))?;
    everyone.reach_nothing()?;
    outsider.reaches(web.node_port(c.node(0), 80), [&a])?;
    other.reaches(web.cluster_ip(80), [&a])?;

    web.change(|s| s.with(|s| s.source_ranges.clear()))?;
    everyone.reach([&a])
}

fn source_ranges_of_one_family_leave_the_other_open(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .source_ranges(["203.0.113.0/24"])
            .backends([&a])
    })?;

    let outsider = outsider_via(c, &web, c.node(0))?;
    outsider.reaches(web.balancer(80).v6(), [&a])?;
    outsider.is_dropped(web.balancer(80).v4())
}

fn the_address_follows_each_change(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let outsider = outsider_via(c, &web, c.node(0))?;

    web.change(|s| s.kind(Kind::LoadBalancer))?;
    let first_addresses = web.balancer(80) + web.node_port(c.node(0), 80);
    outsider.reaches(&first_addresses, [&a])?;

    web.change(|s| s.ports([tcp(81), udp(81)]))?;
    let second_addresses = web.balancer(81) + web.node_port(c.node(0), 81);
    outsider.reaches(&second_addresses, [&a])?;
    outsider.cannot_reach(first_addresses)?;

    web.change(|s| s.backends([]))?;
    outsider.is_refused(&second_addresses)?;
    web.change(|s| s.backends([&a]))?;
    outsider.reaches(&second_addresses, [&a])?;

    web.change(|s| s.kind(Kind::ClusterIp))?;
    outsider.cannot_reach(second_addresses)
}

fn it_works_without_node_ports(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| {
        s.allocate_node_ports = false;
        s.kind(Kind::LoadBalancer).backends([&a])
    })?;
    ensure!(web.node_ports.is_empty(), "the lab gave it a node port");
    every_way_in(c, &web)?.reach([&a])?;

    web.change(|s| s.with(|s| s.allocate_node_ports = true))?;
    every_way_in(c, &web)?.reach([&a])
}

fn two_protocols_work_before_there_is_a_balancer(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| {
        s.balancer_ips.clear();
        s.kind(Kind::LoadBalancer)
            .ports([tcp(80), udp(80)])
            .backends([&a])
    })?;
    every_way_in(c, &web)?.reach([&a])
}

/// Such a balancer must see every connection, so its address is left to the network.
fn the_address_of_a_proxying_balancer_is_not_translated(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| {
        s.balancer_proxies = true;
        s.kind(Kind::LoadBalancer).backends([&a])
    })?;

    let client = c.node(0).pod("client")?;
    client.reaches(web.node_port(c.node(0), 80), [&a])?;
    client.is_dropped(web.balancer(80))
}

fn an_external_ip_that_no_node_owns(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| {
        s.external_ips(c.external_ips().both()).backends([&a, &b])
    })?;
    every_way_in(c, &web)?.reach([&a, &b])
}
