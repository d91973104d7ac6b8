//! UDP flows, which have no end that would let a proxy choose again.

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Answer, Backend, Cluster, Host, Kind, PATIENCE, Policy, Target, Targets};
use lab::{meanwhile, scenario, within};

use crate::ways::{Flows, Ways, every_way_in, lasting_udp_ways, outsider_via};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_connected_socket_follows_its_backends),
        scenario!(a_flow_older_than_its_service_finds_it),
        scenario!(a_flow_ends_with_the_last_backend_or_the_service)
            .ours_only("kube-proxy 1.34 keeps the flows of a Service that is emptied or deleted"),
        scenario!(a_sender_that_never_reads_follows_its_backend),
        scenario!(a_socket_that_moved_on_is_left_alone),
        scenario!(a_flow_waits_for_a_slow_pod),
        scenario!(a_flow_follows_a_change_of_target_port),
        scenario!(a_flow_follows_the_daemon_on_its_node),
        scenario!(a_flow_stays_with_a_terminating_pod_that_still_serves),
        scenario!(a_flow_to_a_published_unready_pod_outlasts_a_change_of_the_node)
            .ours_only("kube-proxy ends such flows at every change to a UDP Service")
            .alone(),
        scenario!(answers_come_from_the_address_that_was_asked),
    ]
}

/// The flows begin before there is a backend, and each keeps its socket and source port.
fn a_connected_socket_follows_its_backends(c: &Cluster) -> Result<()> {
    let mut dns = c.service("dns", |s| s.kind(Kind::LoadBalancer))?;
    let mut flows = every_way_in(c, &dns)?.udp().connect()?;
    flows.reach_nothing()?;

    for (name, node) in [("first", 1), ("same-node", 1), ("other-node", 0)] {
        let backend = c.node(node).backend(name)?;
        dns.change(|s| s.backends([&backend]))?;
        flows.reach(&backend)?;
    }
    Ok(())
}

fn a_flow_older_than_its_service_finds_it(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let spec = c
        .service_nowait("dns", |s| s.kind(Kind::LoadBalancer))?
        .delete()?;
    let mut flows = every_way_in(c, &spec)?.udp().connect()?;
    flows.reach_nothing()?;

    let mut dns = c.service("dns", |s| s.with(|s| *s = spec))?;
    flows.reach_nothing()?;
    dns.change(|s| s.backends([&a]))?;
    flows.reach(&a)
}

fn a_flow_ends_with_the_last_backend_or_the_service(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let mut metrics = c.service("metrics", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let mut flows = every_way_in(c, &metrics)?.udp().connect()?;
    flows.reach(&a)?;

    metrics.change(|s| s.backends([]))?;
    flows.reach_nothing()?;
    metrics.change(|s| s.backends([&b]))?;
    flows.reach(&b)?;
    metrics.delete()?;
    flows.reach_nothing()?;

    let received = [a.datagrams(), b.datagrams()];
    ensure!(
        received == [flows.0.len(); 2],
        "datagrams went to a former backend: {received:?}"
    );
    Ok(())
}

fn a_sender_that_never_reads_follows_its_backend(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(1).backend("old")?, c.node(0).backend("new")?);
    let mut statsd = c.service("statsd", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let senders = every_way_in(c, &statsd)?.udp().connect()?;
    all_arrive(&senders, &old)?;

    statsd.change(|s| s.backends([&new]))?;
    all_arrive(&senders, &new)
}

/// Sends one datagram on each flow, and reads nothing.
fn all_arrive(senders: &Flows, backend: &Backend) -> Result<()> {
    for (_, sender) in &senders.0 {
        sender.socket().send(b"requests:1|c")?;
    }
    within(PATIENCE, || {
        let (arrived, sent) = (backend.datagrams(), senders.0.len());
        ensure!(
            arrived == sent,
            "{} got {arrived} of {sent} datagrams",
            backend.name()
        );
        Ok(())
    })
}

fn a_socket_that_moved_on_is_left_alone(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (old, new) = (c.node(1).backend("old")?, c.node(2).backend("new")?);
    let bystander = c.node(1).backend("bystander")?;
    let mut dns = c.service("dns", |s| s.backends([&old]))?;
    let mut flows = Ways(vec![(client, dns.cluster_ip(80).udp())]).connect()?;
    flows.reach(&old)?;

    for ((_, flow), elsewhere) in flows.0.iter().zip(bystander.direct().udp()) {
        flow.socket().connect(&elsewhere.address.into())?;
    }
    flows.reach(&bystander)?;
    dns.change(|s| s.backends([&new]))?;
    flows.reach(&bystander)
}

fn a_flow_waits_for_a_slow_pod(c: &Cluster) -> Result<()> {
    let slow = c.node(1).backend("slow")?;
    let mut dns = c.service("dns", |s| {
        s.kind(Kind::NodePort)
            .endpoints([slow.endpoint().unready()])
    })?;
    let mut flows = every_way_in(c, &dns)?.udp().connect()?;
    flows.reach_nothing()?;

    dns.change(|s| s.backends([&slow]))?;
    flows.reach(&slow)
}

fn a_flow_follows_a_change_of_target_port(c: &Cluster) -> Result<()> {
    let pod = c.node(1).pod("server")?;
    let (old, new) = (pod.serve("old-port", 8080)?, pod.serve("new-port", 9090)?);
    let mut dns = c.service("dns", |s| s.kind(Kind::NodePort).backends([&old]))?;
    let mut flows = every_way_in(c, &dns)?.udp().connect()?;
    flows.reach(&old)?;

    dns.change(|s| s.backends([&new]))?;
    flows.reach(&new)
}

fn a_flow_follows_the_daemon_on_its_node(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(0).backend("old")?, c.node(0).backend("new")?);
    let far = c.node(1).backend("far")?;
    let mut logs = c.service("logs", |s| {
        s.internal_policy(Policy::Local).backends([&old, &far])
    })?;
    let mut flows = every_way_in(c, &logs)?.udp().connect()?;
    flows.reach(&old)?;

    logs.change(|s| s.backends([&new, &far]))?;
    flows.reach(&new)
}

fn a_flow_stays_with_a_terminating_pod_that_still_serves(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(1).backend("old")?, c.node(2).backend("new")?);
    let mut game = c.service("game", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let clients = lasting_udp_ways(c, &game)?;
    let mut flows = clients.connect()?;
    flows.reach(&old)?;

    game.change(|s| s.endpoints([old.endpoint().draining(), new.endpoint()]))?;
    clients.reach([&new])?;
    flows.reach(&old)?;

    game.change(|s| {
        s.endpoints([
            old.endpoint().conditions(false, false, true),
            new.endpoint(),
        ])
    })?;
    flows.reach(&new)
}

/// A flow that is ended loses any reply that is on its way, and gets a new masqueraded port.
fn a_flow_to_a_published_unready_pod_outlasts_a_change_of_the_node(c: &Cluster) -> Result<()> {
    let (node, peer) = (c.node(0), c.node(1).backend("peer")?);
    let gossip = c.service("gossip", |s| {
        s.kind(Kind::NodePort)
            .endpoints([peer.endpoint().conditions(true, false, false)])
    })?;
    let way = (c.outsider("outsider")?, gossip.node_port(node, 80).udp());
    let mut flows = Ways(vec![way]).connect()?;
    let mut answers = || {
        let flows = flows.0.iter_mut();
        Result::<Vec<_>>::from_iter(flows.map(|(_, flow)| flow.ask(PATIENCE).answer()))
    };
    let before = answers()?;

    for verb in ["add", "delete"] {
        node.ip(&format!("address {verb} 203.0.113.9/32 dev lo"))?;
        c.settle()?;
    }
    let after = answers()?;
    ensure!(after == before, "{before:?} became {after:?}");
    Ok(())
}

/// Resolvers discard an answer from an address that they did not ask.
fn answers_come_from_the_address_that_was_asked(c: &Cluster) -> Result<()> {
    let (pod, shared) = (c.node(0).pod("client")?, c.node(1).backend("shared")?);
    let one = c.service_nowait("one", |s| s.kind(Kind::LoadBalancer).backends([&shared]))?;
    let two = c.service("two", |s| s.kind(Kind::LoadBalancer).backends([&shared]))?;
    let outsider = outsider_via(c, &one, c.node(0))?;
    outsider.route(two.balancer_ips.clone(), c.node(0))?;
    let external = one.node_port(c.node(0), 80) + one.balancer(80) + two.balancer(80);
    let internal = one.cluster_ip(80) + two.cluster_ip(80) + shared.direct() + external.clone();

    let churn = || pod.reaches(one.cluster_ip(80).udp(), [&shared]).map(drop);
    let churned = meanwhile(Duration::from_millis(10), churn, || {
        for (client, targets) in [
            (&pod, &internal),
            (c.node(0), &internal),
            (&outsider, &external),
        ] {
            for targets in [targets.v4(), targets.v6(), targets.v4_mapped()] {
                ask_all_from_one_socket(client, &targets.udp())
                    .with_context(|| client.to_string())?;
            }
        }
        Ok(())
    })?;
    churned.into_iter().collect()
}

/// All the questions are out before the first answer is read, and it is all done twice.
fn ask_all_from_one_socket(client: &Host, targets: &Targets) -> Result<()> {
    let socket = unconnected(client, targets[0])?;
    for _ in 0..2 {
        for target in targets {
            socket.send_to(target.address.to_string().as_bytes(), target.address)?;
        }
        for answered in 0..targets.len() {
            let mut reply = [0; 200];
            let (length, source) = (socket.recv_from(&mut reply))
                .with_context(|| format!("only {answered} of {targets:?} answered"))?;
            let (_, asked) = Answer::parse(&reply[..length]).context("a damaged answer")?;
            ensure!(
                source.to_string() == asked,
                "asked {asked}, and {source} answered"
            );
        }
    }
    Ok(())
}

pub fn unconnected(client: &Host, target: Target) -> Result<UdpSocket> {
    let socket = UdpSocket::from(client.socket(target)?);
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}
