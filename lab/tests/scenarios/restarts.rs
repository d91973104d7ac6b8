//! Proxies and API servers that stop and start again.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Answer, Cluster, Cni, Kind, Source, Target, scenario};

use crate::affinity::{THREE_HOURS, choices};
use crate::clients::peers_are_the_original_destinations;
use crate::udp::unconnected;
use crate::ways::{every_way_in, lasting_udp_ways, one_backend_per_node};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(services_work_while_the_proxy_is_down_and_catch_up_after).alone(),
        scenario!(an_unconnected_udp_socket_keeps_its_backend).alone(),
        scenario!(twenty_pods_keep_their_own_affinity).alone(),
        scenario!(a_firewall_flush_changes_nothing)
            .alone()
            .ours_only("kube-proxy needs up to a sync period to restore its rules, or longer"),
        scenario!(the_api_server_restarts)
            .alone()
            .when(|config| config.cni == Cni::Routed && config.source == Source::Kubernetes),
    ]
}

fn services_work_while_the_proxy_is_down_and_catch_up_after(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(1).backend("old")?, c.node(0).backend("new")?);
    let mut web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let clients = every_way_in(c, &web)?;
    let (mut over_tcp, mut over_udp) = (clients.tcp().connect()?, clients.udp().connect()?);
    over_tcp.reach(&old)?;
    over_udp.reach(&old)?;

    c.node(0).stop_proxy()?;
    clients.reach([&old])?;
    over_udp.reach(&old)?;
    web.change(|s| s.backends([&new]))?;

    c.node(0).restart_proxy()?;
    c.settle()?;
    clients.reach([&new])?;
    over_udp.reach(&new)?;
    over_tcp.reach(&old)?;
    peers_are_the_original_destinations(&over_tcp)
}

fn an_unconnected_udp_socket_keeps_its_backend(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let (unused, added) = (c.node(2).backend("unused")?, c.node(2).backend("added")?);
    let mut quic = c.service("quic", |s| s.kind(Kind::LoadBalancer).backends([&a, &b]))?;
    let mut sessions = Vec::new();
    for (client, targets) in lasting_udp_ways(c, &quic)?.0 {
        for target in targets {
            sessions.push((unconnected(&client, target)?, target, client.clone()));
        }
    }
    let ask_all = || -> Result<Vec<_>> {
        let ask = |(socket, target, client): &(_, _, _)| {
            backends_of_many_datagrams(socket, *target)
                .with_context(|| format!("{client} to {target}"))
        };
        sessions.iter().map(ask).collect()
    };
    let first = ask_all()?;
    ensure!(
        first.iter().all(|backends| backends.len() == 1),
        "sessions hop: {first:?}"
    );

    quic.change(|s| s.backends([&unused, &b, &added, &a]))?;
    ensure!(
        ask_all()? == first,
        "a session moved when backends were added"
    );
    quic.change(|s| s.backends([&b, &added, &a]))?;
    ensure!(
        ask_all()? == first,
        "a session moved when an unused backend left"
    );
    c.node(0).restart_proxy()?;
    c.settle()?;
    ensure!(
        ask_all()? == first,
        "a session moved when the proxy restarted"
    );
    Ok(())
}

fn backends_of_many_datagrams(socket: &UdpSocket, target: Target) -> Result<BTreeSet<String>> {
    let ask = |_| {
        let mut reply = [0; 200];
        socket.send_to(b"who", target.address)?;
        let length = socket.recv(&mut reply)?;
        Ok(Answer::parse(&reply[..length])
            .context("a damaged answer")?
            .0
            .backend)
    };
    (0..25).map(ask).collect()
}

fn twenty_pods_keep_their_own_affinity(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .affinity(THREE_HOURS)
            .backends(&backends)
    })?;
    let pods = lab::in_parallel(0..20, |_| c.node(0).pod("client"))?;
    let targets = web.cluster_ip(80) + web.balancer(80);
    let all_choices = || lab::in_parallel(&pods, |pod| choices(pod, &targets));

    let before = all_choices()?;
    for kind in 0..before[0].len() {
        let differ = before.iter().any(|chosen| chosen[kind] != before[0][kind]);
        ensure!(differ, "all twenty pods share one choice: {before:?}");
    }

    c.node(0).restart_proxy()?;
    c.settle()?;
    ensure!(
        all_choices()? == before,
        "a pod's backend changed when the proxy restarted"
    );
    Ok(())
}

fn a_firewall_flush_changes_nothing(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let clients = every_way_in(c, &web)?;

    c.node(0).flush_rules()?;
    clients.reach([&a])
}

/// It takes long and the pod network plays no part, so one shape is enough.
fn the_api_server_restarts(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let old = c.service("old", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let clients = every_way_in(c, &old)?;

    *c.control_plane()?.api_server() = None;
    let meanwhile = clients.reach([&a]);
    c.control_plane()?.start_api_server(&[])?;
    meanwhile?;

    let new = c.service("new", |s| s.kind(Kind::NodePort).backends([&a]))?;
    every_way_in(c, &new)?.reach([&a])?;
    clients.reach([&a])
}
