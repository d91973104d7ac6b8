//! Every kind of client and backend, and the addresses that each of them sees.

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Cni, Kind, PATIENCE, SILENCE, eventually, in_parallel, scenario, within};

use crate::ways::{Flows, every_way_in, one_backend_per_node};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(pods_keep_their_source_address).when(|_| true),
        scenario!(the_node_and_its_host_network_pods).when(|_| true),
        scenario!(a_sandboxed_pod_that_no_socket_hook_sees),
        scenario!(a_guest_routed_through_a_pod),
        scenario!(a_pod_created_a_moment_ago),
        scenario!(an_outsider_with_a_route_to_the_cluster_ip_is_masqueraded),
        scenario!(hairpin),
        scenario!(hairpin_on_the_host_network),
        scenario!(a_backend_calls_its_own_service),
        scenario!(host_network_backends),
        scenario!(large_requests),
        scenario!(ipv4_through_an_ipv6_socket).when(|_| true),
        scenario!(getpeername_gives_the_service_address).when(|_| true),
    ]
}

fn pods_keep_their_source_address(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.backends([&a, &b]))?;

    for node in c.nodes() {
        let client = node.pod("client")?;
        client
            .reaches(web.cluster_ip(80), [&a, &b])?
            .seen_as(&client)?;
    }
    Ok(())
}

fn the_node_and_its_host_network_pods(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let web = c.service("web", |s| s.backends([&a, &b, &third]))?;

    c.node(0).reaches(web.cluster_ip(80), [&a, &b, &third])?;
    let agent = c.node(1).host_network_pod("agent");
    agent
        .reaches(web.cluster_ip(80), [&a, &b, &third])
        .map(drop)
}

fn a_sandboxed_pod_that_no_socket_hook_sees(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a, &b]))?;

    let sandbox = c.node(0).unhooked_pod("sandbox")?;
    sandbox
        .reaches(web.cluster_ip(80), [&a, &b])?
        .seen_as(&sandbox)?;
    sandbox
        .reaches(web.node_port(c.node(0), 80) + web.balancer(80), [&a, &b])
        .map(drop)
}

fn a_guest_routed_through_a_pod(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a, &b]))?;

    let vpn = c.node(0).pod("vpn")?;
    let guest = c.node(0).guest_behind(&vpn, "guest")?;
    guest.reaches(web.cluster_ip(80), [&a, &b])?.seen_as(&vpn)?;
    guest
        .reaches(web.node_port(c.node(0), 80) + web.balancer(80), [&a, &b])
        .map(drop)
}

/// The first SYN may pass before the proxy knows the veth. The connection must still succeed.
fn a_pod_created_a_moment_ago(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.backends([&a]))?;

    for target in web.cluster_ip(80).tcp() {
        let newborn = c.node(0).pod_nowait("newborn")?;
        newborn.connect(target)?.reaches(&a)?;
        let over_udp = web.cluster_ip(80).udp();
        eventually(|| newborn.reaches(&over_udp, [&a]))?;
    }
    Ok(())
}

fn an_outsider_with_a_route_to_the_cluster_ip_is_masqueraded(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.backends([&a, &b]))?;

    let outsider = c.outsider("outsider")?;
    outsider.route(web.cluster_ips.both(), c.node(0))?;
    outsider
        .reaches(web.cluster_ip(80), [&a, &b])?
        .not_seen_as(&outsider)
}

fn hairpin(c: &Cluster) -> Result<()> {
    let sandboxed = c
        .node(0)
        .unhooked_pod("sandboxed")?
        .serve("sandboxed", 8080)?;
    for only in [c.node(0).backend("only")?, sandboxed] {
        let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&only]))?;

        only.reaches(web.cluster_ip(80), [&only])?;
        let node_ports = web.node_port(c.node(0), 80) + web.node_port(c.node(1), 80);
        only.reaches(node_ports + web.balancer(80), [&only])?
            .not_seen_as(&only)?;
    }
    Ok(())
}

fn hairpin_on_the_host_network(c: &Cluster) -> Result<()> {
    let only = c.node(0).host_network_backend("only")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&only]))?;

    only.reaches(web.cluster_ip(80), [&only])?;
    let node_ports = web.node_port(c.node(0), 80) + web.node_port(c.node(1), 80);
    only.reaches(node_ports + web.balancer(80), [&only])
        .map(drop)
}

fn a_backend_calls_its_own_service(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a, &b, &third]))?;
    a.reaches(
        web.cluster_ip(80) + web.node_port(c.node(0), 80),
        [&a, &b, &third],
    )
    .map(drop)
}

fn host_network_backends(c: &Cluster) -> Result<()> {
    let near = c.node(0).host_network_backend("near")?;
    let far = c.node(1).host_network_backend("far")?;
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer).backends([&near, &far])
    })?;
    every_way_in(c, &web)?.reach([&near, &far])
}

/// Over UDP, 2,000 bytes travel as fragments in both directions.
fn large_requests(c: &Cluster) -> Result<()> {
    let (near, far) = (c.node(0), c.node(1));
    let pod = near.pod("client")?;
    let backends = [
        near.backend("near")?,
        far.backend("far")?,
        near.host_network_backend("near-host")?,
        far.host_network_backend("far-host")?,
    ];
    in_parallel(&backends, |backend| {
        let echo = c.service("echo", |s| s.kind(Kind::NodePort).backends([backend]))?;
        for target in echo.cluster_ip(80) + echo.node_port(near, 80) {
            for client in [&pod, near] {
                let mut flow = client.connect(target)?;
                let answer = if c.config().cni == Cni::Vxlan {
                    // Where MTUs differ, the first datagrams are spent on finding that out.
                    within(PATIENCE, || flow.echo(2000, SILENCE).answer())
                } else {
                    flow.echo(2000, PATIENCE).answer()
                };
                answer
                    .with_context(|| format!("{client} through {target} to {}", backend.name()))?;
            }
        }
        Ok(())
    })
    .map(drop)
}

fn ipv4_through_an_ipv6_socket(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a, &b]))?;

    let mut clients = every_way_in(c, &web)?;
    for (_, targets) in &mut clients.0 {
        *targets = targets.v4_mapped();
    }
    clients.reach([&a, &b])?;
    peers_are_the_original_destinations(&clients.connect()?)
}

fn getpeername_gives_the_service_address(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let mut flows = every_way_in(c, &web)?.connect()?;
    flows.reach(&a)?;
    peers_are_the_original_destinations(&flows)?;

    web.change(|s| s.backends([]))?;
    peers_are_the_original_destinations(&flows)
}

pub fn peers_are_the_original_destinations(flows: &Flows) -> Result<()> {
    for (host, flow) in &flows.0 {
        let (peer, original) = (flow.socket().peer_addr()?.as_socket(), flow.target());
        ensure!(
            peer == Some(original.address),
            "{host} connected to {original}, but its peer is {peer:?}"
        );
    }
    Ok(())
}
