//! `externalTrafficPolicy: Local`, and the health check port that goes with it.

use std::panic::Location;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Cni, Host, Kind, PATIENCE, Policy, Spec, Targets, scenario, within};

use crate::ways::{one_backend_per_node, outsider_via};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(switching_between_local_and_cluster),
        scenario!(the_backend_sees_the_outside_client),
        scenario!(health_checks_follow_the_backend),
        scenario!(each_node_spreads_over_its_own_backends),
        scenario!(callers_in_the_cluster_reach_every_backend).when(conntrack_sees_replies),
        scenario!(the_cluster_ip_ignores_it),
        scenario!(a_terminating_pod_fails_the_health_check_and_still_serves),
        scenario!(pods_reach_a_terminating_pod_only_through_its_node).when(conntrack_sees_replies),
    ]
}

/// Without br_netfilter, a reply between two pods of one bridge passes netfilter by.
fn conntrack_sees_replies(config: &lab::Config) -> bool {
    config.source == lab::Source::Kubernetes && config.cni != lab::Cni::BridgeNoNetfilter
}

fn local_balancer(spec: &mut Spec) -> &mut Spec {
    spec.kind(Kind::LoadBalancer).external_policy(Policy::Local)
}

/// Each node's health check reports this many local endpoints, in both families.
#[track_caller]
fn health_checks_count(
    c: &Cluster,
    checker: &Host,
    service: &Spec,
    counts: [u32; 3],
) -> Result<()> {
    let port = service
        .health_check_port
        .context("it has no health check port")?;
    let check = || {
        for (node, count) in c.nodes().iter().zip(counts) {
            for ip in node.ips().both() {
                let (status, response) = checker.http_get((ip, port).into(), "/healthz")?;
                let weight = format!("x-load-balancing-endpoint-weight: {count}\r\n");
                ensure!(
                    status == if count > 0 { 200 } else { 503 }
                        && response.to_lowercase().contains(&weight),
                    "{ip} has {count} endpoints, and answered {response}"
                );
            }
        }
        Ok(())
    };
    // Listeners are no part of the datapath, and may follow it by a moment.
    within(PATIENCE, check).context(Location::caller())
}

fn health_checks_are_closed(c: &Cluster, checker: &Host, service: &Spec) -> Result<()> {
    let port = service
        .health_check_port
        .context("it had no health check port")?;
    let addresses = c.nodes().iter().flat_map(|node| node.ips().both());
    let listeners = Targets::new(addresses, port).tcp();
    within(PATIENCE, || checker.is_refused(&listeners))
}

fn switching_between_local_and_cluster(c: &Cluster) -> Result<()> {
    let (a, client) = (c.node(0).backend("a")?, c.node(1));
    let mut web = c.service("web", |s| local_balancer(s).backends([&a]))?;
    let behaves_as_local = |web: &Spec| {
        health_checks_count(c, client, web, [1, 0, 0])?;
        client
            .reaches(web.node_port(c.node(0), 80), [&a])?
            .seen_as(client)?;
        let through_itself = client.reaches(web.node_port(client, 80), [&a])?;
        // Into a tunnel, a node speaks from the tunnel's address.
        if c.config().cni != Cni::Vxlan {
            through_itself.seen_as(client)?;
        }
        client.is_dropped(web.node_port(c.node(2), 80))
    };
    behaves_as_local(&web)?;

    web.change(|s| s.external_policy(Policy::Cluster))?;
    for node in c.nodes() {
        client.reaches(web.node_port(node, 80), [&a])?;
    }
    health_checks_are_closed(c, client, &web)?;

    web.change(|s| s.external_policy(Policy::Local))?;
    behaves_as_local(&web)
}

fn the_backend_sees_the_outside_client(c: &Cluster) -> Result<()> {
    let (a, external_ips) = (c.node(0).backend("a")?, c.external_ips().both());
    let mut web = c.service("web", |s| {
        local_balancer(s).external_ips(external_ips).backends([&a])
    })?;
    let outsider = outsider_via(c, &web, c.node(0))?;

    let external = web.balancer(80) + web.external_ip(80) + web.node_port(c.node(0), 80);
    outsider.reaches(external, [&a])?.seen_as(&outsider)?;
    health_checks_count(c, &outsider, &web, [1, 0, 0])?;

    web.change(|s| s.kind(Kind::ClusterIp).external_ips([]))?;
    health_checks_are_closed(c, &outsider, &web)
}

fn health_checks_follow_the_backend(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let mut web = c.service("web", local_balancer)?;
    let outsider = outsider_via(c, &web, c.node(0))?;
    health_checks_count(c, &outsider, &web, [0, 0, 0])?;
    outsider.is_refused(web.balancer(80))?;

    web.change(|s| s.backends([&a]))?;
    health_checks_count(c, &outsider, &web, [1, 0, 0])?;
    outsider.reaches(web.balancer(80), [&a])?;

    web.change(|s| s.backends([&b, &third]))?;
    health_checks_count(c, &outsider, &web, [0, 1, 1])?;
    outsider.is_dropped(web.balancer(80) + web.node_port(c.node(0), 80))
}

fn each_node_spreads_over_its_own_backends(c: &Cluster) -> Result<()> {
    let (a, also_a) = (c.node(0).backend("a")?, c.node(0).backend("also-a")?);
    let b = c.node(1).backend("b")?;
    let web = c.service("web", |s| local_balancer(s).backends([&a, &also_a, &b]))?;

    let outsider = outsider_via(c, &web, c.node(0))?;
    health_checks_count(c, &outsider, &web, [2, 1, 0])?;
    outsider.reaches(web.balancer(80), [&a, &also_a])?;
    outsider.route(web.balancer_ips.clone(), c.node(1))?;
    outsider.reaches(web.balancer(80), [&b]).map(drop)
}

fn callers_in_the_cluster_reach_every_backend(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| {
        local_balancer(s)
            .internal_policy(Policy::Local)
            .backends([&a, &b])
    })?;

    for node in [c.node(0), c.node(2)] {
        let external = web.balancer(80) + web.node_port(node, 80);
        let pod = node.pod("client")?;
        pod.reaches(&external, [&a, &b])?.seen_as(&pod)?;
        node.reaches(&external, [&a, &b])?;
    }
    Ok(())
}

fn the_cluster_ip_ignores_it(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| local_balancer(s).backends([&a, &b]))?;
    c.node(0)
        .pod("client")?
        .reaches(web.cluster_ip(80), [&a, &b])
        .map(drop)
}

fn a_terminating_pod_fails_the_health_check_and_still_serves(c: &Cluster) -> Result<()> {
    let (leaving, ready) = (c.node(0).backend("leaving")?, c.node(1).backend("ready")?);
    let mut web = c.service("web", |s| local_balancer(s).backends([&leaving, &ready]))?;
    let outsider = outsider_via(c, &web, c.node(0))?;
    health_checks_count(c, &outsider, &web, [1, 1, 0])?;

    web.change(|s| s.endpoints([leaving.endpoint().draining(), ready.endpoint()]))?;
    health_checks_count(c, &outsider, &web, [0, 1, 0])?;
    outsider
        .reaches(web.balancer(80) + web.node_port(c.node(0), 80), [&leaving])
        .map(drop)
}

fn pods_reach_a_terminating_pod_only_through_its_node(c: &Cluster) -> Result<()> {
    let leaving = c.node(0).backend("leaving")?;
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .external_policy(Policy::Local)
            .endpoints([leaving.endpoint().draining()])
    })?;

    let (near, far) = (c.node(0).pod("near")?, c.node(1).pod("far")?);
    near.reaches(web.node_port(c.node(0), 80), [&leaving])?;
    far.reaches(web.node_port(c.node(0), 80), [&leaving])?;
    near.cannot_reach(web.node_port(c.node(1), 80))
}
