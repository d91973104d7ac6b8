//! `sessionAffinity: ClientIP`.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Host, Kind, PATIENCE, Policy, Service, Spec, Targets, scenario};

use crate::ways::{one_backend_per_node, outsider_via};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(conformance_cluster_ip),
        scenario!(conformance_node_port),
        scenario!(conformance_switching_on_a_cluster_ip),
        scenario!(conformance_switching_on_a_node_port),
        scenario!(switching_on_a_balancer_under_each_policy),
        scenario!(all_addresses_of_a_port_share_one_choice),
        scenario!(a_client_chooses_again_when_its_backend_leaves),
        scenario!(an_idle_client_chooses_again_at_a_cluster_ip),
        scenario!(an_idle_client_chooses_again_at_a_node_port),
    ]
}

pub const THREE_HOURS: Option<u32> = Some(10800);

/// The client sticks to a backend in each family and protocol, across all the addresses given.
/// Returns the four choices.
#[track_caller]
pub fn choices(client: &Host, targets: &Targets) -> Result<Vec<String>> {
    let mut chosen = Vec::new();
    for family in [targets.v4(), targets.v6()] {
        chosen.push(client.sticks(family.tcp())?);
        chosen.push(client.sticks(family.udp())?);
    }
    Ok(chosen)
}

fn conformance_cluster_ip(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let web = c.service("web", |s| s.affinity(THREE_HOURS).backends(&backends))?;

    choices(&c.node(0).pod("client")?, &web.cluster_ip(80))?;
    choices(c.node(0), &web.cluster_ip(80)).map(drop)
}

fn conformance_node_port(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .affinity(THREE_HOURS)
            .backends(&backends)
    })?;
    choices(&c.node(0).pod("client")?, &web.node_port(c.node(1), 80)).map(drop)
}

fn conformance_switching_on_a_cluster_ip(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let mut web = c.service("web", |s| s.affinity(THREE_HOURS).backends(&backends))?;
    let targets = web.cluster_ip(80);
    switches(&mut web, &c.node(0).pod("client")?, &targets, &backends)
}

fn conformance_switching_on_a_node_port(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let mut web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .affinity(THREE_HOURS)
            .backends(&backends)
    })?;
    let targets = web.node_port(c.node(1), 80);
    switches(&mut web, &c.node(0).pod("client")?, &targets, &backends)
}

fn switching_on_a_balancer_under_each_policy(c: &Cluster) -> Result<()> {
    let backends = [c.node(0).backend("a")?, c.node(0).backend("b")?];
    for policy in [Policy::Cluster, Policy::Local] {
        let mut web = c.service("web", |s| {
            s.kind(Kind::LoadBalancer)
                .external_policy(policy)
                .affinity(THREE_HOURS)
                .backends(&backends)
        })?;
        let (outsider, targets) = (outsider_via(c, &web, c.node(0))?, web.balancer(80));
        switches(&mut web, &outsider, &targets, &backends)?;
    }
    Ok(())
}

fn switches(
    web: &mut Service,
    client: &Host,
    targets: &Targets,
    backends: &[Backend],
) -> Result<()> {
    choices(client, targets)?;
    web.change(|s| s.affinity(None))?;
    client.reaches(targets, backends)?;
    web.change(|s| s.affinity(THREE_HOURS))?;
    choices(client, targets).map(drop)
}

fn all_addresses_of_a_port_share_one_choice(c: &Cluster) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .affinity(THREE_HOURS)
            .backends(&backends)
    })?;

    let all = web.cluster_ip(80) + web.node_port(c.node(0), 80) + web.balancer(80);
    choices(&c.node(0).pod("client")?, &all).map(drop)
}

fn a_client_chooses_again_when_its_backend_leaves(c: &Cluster) -> Result<()> {
    let (client, backends) = (c.node(0).pod("client")?, one_backend_per_node(c)?);
    let mut web = c.service("web", |s| s.affinity(THREE_HOURS).backends(&backends))?;
    let target = web.cluster_ip(80).v4().tcp();
    let first = client.sticks(&target)?;

    web.change(|s| s.backends(backends.iter().filter(|backend| backend.name() != first)))?;
    let second = client.sticks(&target)?;
    ensure!(second != first, "it stayed with {first}, which has left");

    web.change(|s| s.backends(&backends))?;
    let third = client.sticks(&target)?;
    ensure!(
        third == second,
        "it left {second} for {third} when {first} came back"
    );
    Ok(())
}

fn an_idle_client_chooses_again_at_a_cluster_ip(c: &Cluster) -> Result<()> {
    chooses_again_when_idle(c, |web| web.cluster_ip(80))
}

fn an_idle_client_chooses_again_at_a_node_port(c: &Cluster) -> Result<()> {
    chooses_again_when_idle(c, |web| web.node_port(c.node(0), 80))
}

/// Each target must move at least once. Twenty fair choices among three agree once in 10^9.
fn chooses_again_when_idle(c: &Cluster, address: impl Fn(&Spec) -> Targets) -> Result<()> {
    let backends = one_backend_per_node(c)?;
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort).affinity(Some(1)).backends(&backends)
    })?;
    let clients = (0..4)
        .map(|_| c.node(0).pod("client"))
        .collect::<Result<Vec<_>>>()?;
    let ask_all = |target| {
        let ask = |client: &Host| Ok(client.probe(target, PATIENCE)?.answer()?.backend);
        clients.iter().map(ask).collect::<Result<Vec<_>>>()
    };

    lab::in_parallel(address(&web), |target| {
        let first = ask_all(target)?;
        for _ in 0..5 {
            // The timeout, and the second that a coarse clock may add to it.
            thread::sleep(Duration::from_millis(2100));
            if ask_all(target)? != first {
                return Ok(());
            }
        }
        anyhow::bail!("idle clients of {target} never left {first:?}")
    })
    .map(drop)
}
