//! `internalTrafficPolicy: Local`.

use anyhow::Result;
use lab::suite::Scenario;
use lab::{Backend, Cluster, Kind, Policy, scenario};

use crate::ways::outsider_via;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(only_clients_on_the_backends_node_reach_it),
        scenario!(the_same_for_a_host_network_backend),
        scenario!(a_terminating_local_pod_comes_before_a_ready_remote_one),
        scenario!(no_endpoint_anywhere_is_a_refusal_not_a_drop),
        scenario!(external_addresses_ignore_it),
    ]
}

fn only_clients_on_the_backends_node_reach_it(c: &Cluster) -> Result<()> {
    serves_only_its_own_node(c, &c.node(0).backend("daemon")?)
}

fn the_same_for_a_host_network_backend(c: &Cluster) -> Result<()> {
    serves_only_its_own_node(c, &c.node(0).host_network_backend("daemon")?)
}

fn serves_only_its_own_node(c: &Cluster, daemon: &Backend) -> Result<()> {
    let logs = c.service("logs", |s| {
        s.internal_policy(Policy::Local).backends([daemon])
    })?;

    c.node(0)
        .pod("near")?
        .reaches(logs.cluster_ip(80), [daemon])?;
    c.node(0).reaches(logs.cluster_ip(80), [daemon])?;
    c.node(1).pod("far")?.is_dropped(logs.cluster_ip(80))?;
    c.node(1).cannot_reach(logs.cluster_ip(80))
}

fn a_terminating_local_pod_comes_before_a_ready_remote_one(c: &Cluster) -> Result<()> {
    let (leaving, ready) = (c.node(0).backend("leaving")?, c.node(1).backend("ready")?);
    let logs = c.service("logs", |s| {
        s.internal_policy(Policy::Local)
            .endpoints([leaving.endpoint().draining(), ready.endpoint()])
    })?;

    c.node(0)
        .pod("client")?
        .reaches(logs.cluster_ip(80), [&leaving])?;
    c.node(1)
        .pod("client")?
        .reaches(logs.cluster_ip(80), [&ready])?;
    c.node(2).pod("client")?.is_dropped(logs.cluster_ip(80))
}

fn no_endpoint_anywhere_is_a_refusal_not_a_drop(c: &Cluster) -> Result<()> {
    let logs = c.service("logs", |s| s.internal_policy(Policy::Local))?;
    c.node(0).pod("client")?.is_refused(logs.cluster_ip(80))
}

fn external_addresses_ignore_it(c: &Cluster) -> Result<()> {
    let (near, far) = (c.node(0).backend("near")?, c.node(1).backend("far")?);
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .internal_policy(Policy::Local)
            .backends([&near, &far])
    })?;

    let pod = c.node(0).pod("client")?;
    pod.reaches(web.cluster_ip(80), [&near])?;
    for client in [&pod, c.node(0), &outsider_via(c, &web, c.node(0))?] {
        client.reaches(
            web.node_port(c.node(0), 80) + web.balancer(80),
            [&near, &far],
        )?;
    }
    Ok(())
}
