//! Heavy loads at default settings. The agent may lose no more than kube-proxy does, and no reply
//! may reach another client.
//!
//! The proxies take turns, since each load needs much of a CPU.

mod bystanders;
mod clients;
mod idle;
mod server;

use std::time::Duration;

use anyhow::{Result, ensure};

use self::bystanders::Bystanders;
use self::clients::{Losses, Ports, Stream};
use self::idle::{IdleConnections, Listeners};
use self::server::Server;
use super::testbed::{ALL_PATHS, Testbed};
use super::{Attempts, Finding, Setup, Traffic};
use crate::{Host, Kind, Node, Service, Target, in_parallel};

/// With no kube-proxy to compare with, one flow in this many may be lost. netfilter tries only
/// some of the free source ports, and a TCP backend may still have the chosen one in TIME_WAIT.
const UDP_LOSS_ALONE: usize = 10_000;
const TCP_LOSS_ALONE: usize = 250;
/// How much more than kube-proxy a full table may slow other traffic. Timing varies by this much.
const SLOWDOWN_MARGIN: f64 = 0.05;

pub fn slow_replies(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = start(setup, 1)?;
    let (_servers, service) = serve(&testbed, 3, Duration::from_millis(100))?;
    let listeners = Listeners::start(&testbed)?;
    in_turn(setup, &testbed, "masqueraded UDP flows", |node| {
        let idle = IdleConnections::open(node, &listeners, scaled(setup, 58_000))?;
        let stream = Stream {
            target: node_port(&service, node, Traffic::NewUdp),
            ports: Ports::Unused,
            per_second: 3000,
            count: scaled(setup, 55_000),
        };
        let mut losses = stream.send_from(&outsiders(&testbed, 4)?)?;
        idle.check(&mut losses.attempts);
        Ok(losses)
    })
}

pub fn one_address(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = start(setup, 1)?;
    let (_servers, service) = serve(&testbed, 1, Duration::ZERO)?;
    in_turn(setup, &testbed, "NodePort connections", |node| {
        let stream = Stream {
            target: node_port(&service, node, Traffic::NewTcp),
            ports: Ports::Ephemeral,
            per_second: 1000,
            count: scaled(setup, 20_000),
        };
        stream.send_from(&outsiders(&testbed, 1)?)
    })
}

pub fn one_backend(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = start(setup, 1)?;
    let (_servers, service) = serve(&testbed, 1, Duration::ZERO)?;
    in_turn(setup, &testbed, "NodePort UDP flows", |node| {
        let stream = Stream {
            target: node_port(&service, node, Traffic::NewUdp),
            ports: Ports::Unused,
            per_second: 2500,
            count: scaled(setup, 45_000),
        };
        stream.send_from(&outsiders(&testbed, 4)?)
    })
}

pub fn dns(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = start(setup, 1)?;
    let (_servers, service) = serve(&testbed, 2, Duration::ZERO)?;
    in_turn(setup, &testbed, "queries to a ClusterIP", |node| {
        let stream = Stream {
            target: service.cluster_ip(80).v4().udp()[0],
            ports: Ports::Ephemeral,
            per_second: 2000,
            count: scaled(setup, 40_000),
        };
        stream.send_from(&in_parallel(0..4, |_| node.pod("resolver"))?)
    })
}

/// Each proxy has a second node with no flows. Timing the two in turn cancels the machine's drift.
pub fn many_flows(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = start(setup, 2)?;
    let listeners = Listeners::start(&testbed)?;
    let (mut findings, mut worst_peer) = (Vec::new(), None::<f64>);
    for pair in testbed.sides.chunks(2) {
        let (full, empty) = (testbed.node(&pair[0]), testbed.node(&pair[1]));
        let idle = IdleConnections::open(full, &listeners, scaled(setup, 130_000))?;
        let rounds = scaled(setup, 400);
        let ratio = Bystanders::on(full)?.time_against(&Bystanders::on(empty)?, rounds)?;
        let mut attempts = Attempts::default();
        idle.check(&mut attempts);

        let mut finding = Finding::new("idle connections", pair[0].proxy, attempts);
        finding.require(idle_connections_lasted(&finding.attempts));
        finding.notes.push(format!(
            "other traffic takes {ratio:.2} times as long as with no flows"
        ));
        match worst_peer {
            _ if !finding.is_ours => worst_peer = Some(worst_peer.unwrap_or(1.0).max(ratio)),
            Some(theirs) if ratio > theirs + SLOWDOWN_MARGIN => finding.broken.push(format!(
                "other traffic is slowed {ratio:.2} times, and under kube-proxy {theirs:.2} times"
            )),
            _ => {}
        }
        findings.push(finding);
    }
    Ok(findings)
}

/// The agent comes last, so kube-proxy's figures are known when its own are checked.
fn start(setup: &Setup, nodes_each: usize) -> Result<Testbed> {
    let proxies = setup.peers.iter().chain([&ALL_PATHS]);
    let proxies: Vec<_> = proxies.flat_map(|proxy| vec![*proxy; nodes_each]).collect();
    let testbed = Testbed::of(setup, &proxies)?;
    testbed.launch(&[], &[])?;
    Ok(testbed)
}

fn scaled(setup: &Setup, count: usize) -> usize {
    count * setup.scale_percent / 100
}

/// A NodePort Service with `count` servers, which answer datagrams after `delay`.
fn serve(testbed: &Testbed, count: usize, delay: Duration) -> Result<(Vec<Server>, Service<'_>)> {
    let servers = in_parallel(&testbed.backends[..count], |pod| Server::start(pod, delay))?;
    let service = testbed.cluster.service("loaded", |s| {
        s.kind(Kind::NodePort)
            .endpoints(servers.iter().map(Server::endpoint))
    })?;
    Ok((servers, service))
}

fn node_port(service: &Service, node: &Node, traffic: Traffic) -> Target {
    let targets = service.node_port(node, 80).v4();
    match traffic {
        Traffic::NewTcp | Traffic::OpenTcp => targets.tcp()[0],
        Traffic::NewUdp | Traffic::OpenUdp => targets.udp()[0],
    }
}

fn outsiders(testbed: &Testbed, count: usize) -> Result<Vec<Host>> {
    in_parallel(0..count, |_| testbed.cluster.outsider("outsider"))
}

fn in_turn(
    setup: &Setup,
    testbed: &Testbed,
    case: &str,
    load: impl Fn(&Node) -> Result<Losses>,
) -> Result<Vec<Finding>> {
    let (mut findings, mut worst_peer) = (Vec::new(), 0);
    for side in &testbed.sides {
        let Losses {
            attempts,
            misdelivered,
        } = load(testbed.node(side))?;
        let lost = attempts.failed(Traffic::NewTcp) + attempts.failed(Traffic::NewUdp);
        let is_too_many = if setup.peers.is_empty() {
            lost > attempts.tried(Traffic::NewTcp) / TCP_LOSS_ALONE
                + attempts.tried(Traffic::NewUdp) / UDP_LOSS_ALONE
        } else {
            exceeds_beyond_chance(lost, worst_peer)
        };
        let mut finding = Finding::new(case, side.proxy, attempts);
        finding.require(idle_connections_lasted(&finding.attempts));
        finding.notes.push(format!("{misdelivered} misdelivered"));
        if misdelivered > 0 {
            let promise = format!("{misdelivered} replies reached another client");
            finding.broken.push(promise);
        }
        if !finding.is_ours {
            worst_peer = worst_peer.max(lost);
        } else if is_too_many {
            let first = &finding.attempts.failures[0].what;
            finding
                .broken
                .push(format!("{lost} were lost, as in {first}"));
        }
        findings.push(finding);
    }
    Ok(findings)
}

fn idle_connections_lasted(attempts: &Attempts) -> Result<()> {
    let broken = attempts.failed(Traffic::OpenTcp);
    ensure!(broken == 0, "{broken} idle connections broke");
    Ok(())
}

/// Losses come from random choices of port, so two runs of one proxy differ too. The difference of
/// two such counts has their sum as its variance, and this allows 2.5 standard deviations.
fn exceeds_beyond_chance(ours: usize, theirs: usize) -> bool {
    ours.saturating_sub(theirs) as f64 > 2.5 * ((ours + theirs) as f64).sqrt()
}

#[cfg(test)]
mod tests {
    use super::exceeds_beyond_chance;

    #[test]
    fn only_a_clear_excess_of_losses_counts() {
        for (ours, theirs) in [(0, 0), (1, 0), (30, 22), (0, 500)] {
            assert!(!exceeds_beyond_chance(ours, theirs), "{ours}, {theirs}");
        }
        for (ours, theirs) in [(13, 0), (700, 1), (50, 22)] {
            assert!(exceeds_beyond_chance(ours, theirs), "{ours}, {theirs}");
        }
    }
}
