//! Which endpoints get new connections.

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Endpoint, Kind, PATIENCE, Proxy, scenario, tcp};

use crate::ways::{every_way_in, one_backend_per_node};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(conformance_one_address_in_two_slices),
        scenario!(conformance_two_addresses_in_two_slices),
        scenario!(a_named_target_port_differs_between_backends),
        scenario!(a_deleted_backend_leaves_exactly_the_others),
        scenario!(no_endpoints_is_a_refusal).when(|config| config.launch.proxy != Proxy::Iptables),
        scenario!(an_unready_pod_answers_only_while_it_is_published),
        scenario!(readiness_moves_traffic_from_blue_to_green),
        scenario!(a_terminating_pod_serves_only_while_none_is_ready),
        scenario!(missing_conditions_mean_ready),
        scenario!(a_service_for_another_proxy_is_left_alone),
        scenario!(a_headless_slice_is_ignored),
        scenario!(services_that_share_a_backend_never_disturb_each_other),
        scenario!(a_backend_in_several_slices_counts_once),
    ]
}

fn conformance_one_address_in_two_slices(c: &Cluster) -> Result<()> {
    let (client, pod) = (c.node(0).pod("client")?, c.node(1).pod("server")?);
    let (first, second) = (pod.serve("first", 8090)?, pod.serve("second", 9090)?);

    let web = c.service("web", |s| {
        s.ports([tcp(80), tcp(81)]).endpoints([
            first.endpoint().only("tcp-80"),
            second.endpoint().only("tcp-81"),
        ])
    })?;
    client.reaches(web.cluster_ip(80), [&first])?;
    client.reaches(web.cluster_ip(81), [&second]).map(drop)
}

fn conformance_two_addresses_in_two_slices(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (a, b) = (c.node(1).backend("a")?, c.node(2).backend("b")?);

    let web = c.service("web", |s| {
        s.ports([tcp(80), tcp(81)])
            .endpoints([a.endpoint().only("tcp-80"), b.endpoint().only("tcp-81")])
    })?;
    client.reaches(web.cluster_ip(80), [&a])?;
    client.reaches(web.cluster_ip(81), [&b]).map(drop)
}

fn a_named_target_port_differs_between_backends(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let old = c.node(1).pod("old")?.serve("old", 8000)?;
    let new = c.node(2).pod("new")?.serve("new", 9000)?;
    let mut web = c.service("web", |s| s.backends([&old]))?;

    web.change(|s| s.backends([&old, &new]))?;
    client.reaches(web.cluster_ip(80), [&old, &new])?;
    web.change(|s| s.backends([&new]))?;
    client.reaches(web.cluster_ip(80), [&new]).map(drop)
}

fn a_deleted_backend_leaves_exactly_the_others(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer).backends([&a, &b, &third])
    })?;
    let clients = every_way_in(c, &web)?;
    clients.reach([&a, &b, &third])?;

    web.change(|s| s.backends([&b, &third]))?;
    clients.reach([&b, &third])
}

/// kube-proxy's iptables mode doesn't refuse the node itself at a balancer's address.
fn no_endpoints_is_a_refusal(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::LoadBalancer))?;
    let clients = every_way_in(c, &web)?.tcp();
    clients.are_refused()?;

    web.change(|s| s.backends([&a]))?;
    clients.reach([&a])?;

    web.change(|s| s.backends([]))?;
    clients.are_refused()?;
    c.node(0)
        .unhooked_pod("sandbox")?
        .is_refused(web.cluster_ip(80))
}

/// With publishNotReadyAddresses, the controller marks a pod ready whatever its state.
fn an_unready_pod_answers_only_while_it_is_published(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let state = |published, terminating| [a.endpoint().conditions(published, false, terminating)];
    let mut web = c.service("web", |s| {
        s.kind(Kind::NodePort).endpoints(state(true, false))
    })?;
    let clients = every_way_in(c, &web)?;
    clients.reach([&a])?;

    web.change(|s| s.endpoints(state(false, false)))?;
    clients.tcp().are_refused()?;
    web.change(|s| s.endpoints(state(true, true)))?;
    clients.reach([&a])?;
    web.change(|s| s.endpoints(state(false, true)))?;
    clients.tcp().are_refused()
}

fn readiness_moves_traffic_from_blue_to_green(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (blue, green) = (c.node(1).backend("blue")?, c.node(2).backend("green")?);
    let mut web = c.service("web", |s| {
        s.endpoints([blue.endpoint(), green.endpoint().unready()])
    })?;
    client.reaches(web.cluster_ip(80), [&blue])?;

    web.change(|s| s.endpoints([blue.endpoint().unready(), green.endpoint()]))?;
    client.reaches(web.cluster_ip(80), [&green]).map(drop)
}

fn a_terminating_pod_serves_only_while_none_is_ready(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(0).backend("old")?, c.node(1).backend("new")?);
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .endpoints([old.endpoint().draining(), new.endpoint().unready()])
    })?;
    let clients = every_way_in(c, &web)?;
    clients.reach([&old])?;
    new.reaches(web.cluster_ip(80) + web.node_port(c.node(1), 80), [&old])?;

    web.change(|s| s.endpoints([old.endpoint().draining(), new.endpoint()]))?;
    clients.reach([&new])
}

fn missing_conditions_mean_ready(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let bare = Endpoint {
        ready: None,
        serving: None,
        terminating: None,
        node: None,
        ..a.endpoint()
    };
    let web = c.service("web", |s| s.endpoints([bare]))?;
    client.reaches(web.cluster_ip(80), [&a]).map(drop)
}

fn a_service_for_another_proxy_is_left_alone(c: &Cluster) -> Result<()> {
    const LABEL: &str = "service.kubernetes.io/service-proxy-name";
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| {
        s.labels.insert(LABEL.into(), "another".into());
        s.backends([&a])
    })?;
    let clients = every_way_in(c, &web)?;
    clients.reach_nothing()?;

    web.change(|s| s.with(|s| s.labels.clear()))?;
    clients.reach([&a])?;
    web.change(|s| s.with(|s| s.labels.insert(LABEL.into(), String::new())))?;
    clients.reach_nothing()
}

fn a_headless_slice_is_ignored(c: &Cluster) -> Result<()> {
    const LABEL: &str = "service.kubernetes.io/headless";
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let mut web = c.service("web", |s| s.backends([&a]))?;
    client.reaches(web.cluster_ip(80), [&a])?;

    web.change(|s| s.with(|s| s.slice_labels.insert(LABEL.into(), String::new())))?;
    client.is_refused(web.cluster_ip(80))?;
    web.change(|s| s.with(|s| s.slice_labels.clear()))?;
    client.reaches(web.cluster_ip(80), [&a]).map(drop)
}

fn services_that_share_a_backend_never_disturb_each_other(c: &Cluster) -> Result<()> {
    let (shared, other) = (c.node(1).backend("shared")?, c.node(0).backend("other")?);
    let twice = [shared.endpoint(), shared.endpoint().in_slice("copy")];
    let mut web = c.service_nowait("web", |s| s.kind(Kind::LoadBalancer).endpoints(twice))?;
    let longer_name = format!("{}-2", web.name);
    let web_2 = c.service("", |s| {
        s.named(&longer_name)
            .kind(Kind::LoadBalancer)
            .backends([&shared])
    })?;
    let (to_web, to_web_2) = (every_way_in(c, &web)?, every_way_in(c, &web_2)?);
    let mut open_to_web_2 = to_web_2.connect()?;
    open_to_web_2.reach(&shared)?;

    for (endpoints, expected) in [
        (vec![shared.endpoint().in_slice("copy")], &shared),
        (vec![other.endpoint()], &other),
        (vec![other.endpoint(), shared.endpoint().draining()], &other),
        (vec![shared.endpoint()], &shared),
    ] {
        web.change(|s| s.endpoints(endpoints))?;
        to_web.reach([expected])?;
        to_web_2.reach([&shared])?;
        open_to_web_2.reach(&shared)?;
    }

    web.delete()?;
    to_web_2.reach([&shared])?;
    open_to_web_2.reach(&shared)
}

fn a_backend_in_several_slices_counts_once(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (copied, single) = (c.node(1).backend("copied")?, c.node(2).backend("single")?);
    let web = c.service("web", |s| {
        let copies = ["one", "two", "three"].map(|slice| copied.endpoint().in_slice(slice));
        s.endpoints(copies.into_iter().chain([single.endpoint()]))
    })?;

    // A fair half is 400, give or take 14. Counted three times, it would get 600.
    let mut share = 0;
    for target in web.cluster_ip(80).iter().cycle().take(800) {
        share += usize::from(client.probe(*target, PATIENCE)?.answer()?.backend == "copied");
    }
    ensure!(
        (310..=490).contains(&share),
        "it got {share} of 800 connections"
    );
    Ok(())
}
