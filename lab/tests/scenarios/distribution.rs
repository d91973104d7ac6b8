//! Zone and node hints. The lab writes them as the EndpointSlice controller does for
//! `trafficDistribution` and for topology mode Auto, and the proxy reads nothing else.

use anyhow::Result;
use lab::suite::Scenario;
use lab::{Backend, Cluster, Endpoint, Kind, Policy, eventually, scenario};

use crate::ways::{every_way_in, one_backend_per_node, outsider_via};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(clients_stay_in_their_zone_and_an_empty_zone_uses_all),
        scenario!(a_zone_spans_several_nodes),
        scenario!(own_node_then_own_zone_then_everything),
        scenario!(one_endpoint_without_a_hint_turns_hints_off),
        scenario!(a_local_policy_overrides_hints),
        scenario!(a_node_moves_to_another_zone).alone(),
    ]
}

fn for_zone_of(c: &Cluster, node: usize, backend: &Backend) -> Endpoint {
    backend.endpoint().for_zone(c.node(node).zone())
}

fn clients_stay_in_their_zone_and_an_empty_zone_uses_all(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .endpoints([for_zone_of(c, 0, &a), for_zone_of(c, 1, &b)])
    })?;

    for (node, expected) in c.nodes().iter().zip([vec![&a], vec![&b], vec![&a, &b]]) {
        let outsider = outsider_via(c, &web, node)?;
        node.pod("client")?
            .reaches(web.cluster_ip(80), expected.clone())?;
        node.reaches(web.cluster_ip(80), expected.clone())?;
        outsider.reaches(web.node_port(node, 80) + web.balancer(80), expected)?;
    }
    Ok(())
}

fn a_zone_spans_several_nodes(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.endpoints([
            for_zone_of(c, 0, &a),
            for_zone_of(c, 0, &b),
            for_zone_of(c, 2, &third),
        ])
    })?;
    every_way_in(c, &web)?.reach([&a, &b])
}

fn own_node_then_own_zone_then_everything(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let [own_node, own_zone, elsewhere] = one_backend_per_node(c)?;
    let hinted = [
        for_zone_of(c, 0, &own_node).for_node(c.node(0).name()),
        for_zone_of(c, 0, &own_zone).for_node(c.node(1).name()),
        for_zone_of(c, 2, &elsewhere).for_node(c.node(2).name()),
    ];
    let mut web = c.service("web", |s| s.endpoints(hinted.clone()))?;
    client.reaches(web.cluster_ip(80), [&own_node])?;

    web.change(|s| s.endpoints(hinted[1..].to_vec()))?;
    client.reaches(web.cluster_ip(80), [&own_zone])?;
    web.change(|s| s.endpoints(hinted[2..].to_vec()))?;
    client.reaches(web.cluster_ip(80), [&elsewhere])?;
    web.change(|s| s.endpoints(hinted.clone()))?;
    client.reaches(web.cluster_ip(80), [&own_node]).map(drop)
}

fn one_endpoint_without_a_hint_turns_hints_off(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.endpoints([
            for_zone_of(c, 0, &a),
            for_zone_of(c, 1, &b),
            third.endpoint(),
        ])
    })?;
    every_way_in(c, &web)?.reach([&a, &b, &third])
}

fn a_local_policy_overrides_hints(c: &Cluster) -> Result<()> {
    let (near, far) = (c.node(0).backend("near")?, c.node(1).backend("far")?);
    let web = c.service("web", |s| {
        s.internal_policy(Policy::Local)
            .endpoints([for_zone_of(c, 1, &near), for_zone_of(c, 0, &far)])
    })?;
    every_way_in(c, &web)?.reach([&near])
}

fn a_node_moves_to_another_zone(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| {
        s.endpoints([for_zone_of(c, 0, &a), for_zone_of(c, 1, &b)])
    })?;

    let mut moved = c.node(0).object();
    moved["metadata"]["labels"]["topology.kubernetes.io/zone"] = c.node(1).zone().into();
    // Settling says nothing of Nodes, which come through a watch of their own.
    c.apply(&moved)?;
    let followed = eventually(|| client.reaches(web.cluster_ip(80), [&b]));
    c.apply(&c.node(0).object())?;
    eventually(|| client.reaches(web.cluster_ip(80), [&a]))
        .and(followed)
        .map(drop)
}
