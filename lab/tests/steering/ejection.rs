//! A backend that keeps failing is ejected, for the clients that it fails, and taken back.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{BACKEND_PORT, Cluster, Host, Kind, PATIENCE, Spec, Targets};
use lab::{eventually, in_parallel, scenario, within};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_crashed_backend_is_ejected_and_taken_back).when(ejects),
        scenario!(a_silent_backend_is_ejected_for_everyone).when(ejects),
        scenario!(a_blocked_client_ejects_nothing_for_the_others).when(ejects),
        scenario!(at_most_half_are_ejected).when(ejects),
        scenario!(a_closed_udp_port_counts).when(ejects),
        scenario!(a_restart_keeps_an_ejection).when(ejects).alone(),
    ]
}

/// Repeats `load` until exactly one of the Service's backends is ejected, with this `scope`.
fn until_ejected(
    c: &Cluster,
    web: &Spec,
    scope: &str,
    load: impl Fn() -> Result<()>,
) -> Result<()> {
    eventually(|| {
        if let Err(error) = load() {
            return Ok(Err(error));
        }
        let ejected = ejected(c, web)?;
        ensure!(
            ejected.len() == 1 && ejected[0]["scope"] == scope,
            "ejected: {ejected:?}"
        );
        Ok(Ok(()))
    })?
}

fn is_answered(counts: &Counts) -> Result<()> {
    ensure!(
        counts.names().iter().all(|name| ["a", "b"].contains(name)),
        "{counts:?}"
    );
    Ok(())
}

fn avoids(client: &Host, targets: &Targets, pod: &Host) -> Result<()> {
    let before = pod.syns()?;
    is_answered(&in_turn(client, targets, 40)?)?;
    ensure!(pod.syns()? == before, "{client} still tries {pod}");
    Ok(())
}

fn a_crashed_backend_is_ejected_and_taken_back(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    in_parallel(0..4, |kind| {
        let crashed = c.node(1).crashed_pod("crashed")?;
        let endpoints = [a.endpoint(), b.endpoint(), crashed.listed()];
        let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
        let Client {
            host,
            targets,
            is_node,
        } = &clients(c, &web)?[kind];
        let targets = targets.v6();
        let scope = if *is_node { "node" } else { "client" };
        until_ejected(c, &web, scope, || {
            is_answered(&in_turn(host, &targets, 30)?)
        })?;
        avoids(host, &targets, &crashed)?;

        let _restarted = crashed.serve("restarted", BACKEND_PORT)?;
        eventually(|| {
            ensure!(
                in_turn(host, &targets, 3)?.of("restarted") > 0,
                "it is not taken back"
            );
            Ok(())
        })
    })
    .map(drop)
}

fn a_silent_backend_is_ejected_for_everyone(c: &Cluster) -> Result<()> {
    let (a, b, silent) = (
        c.node(0).backend("a")?,
        c.node(1).backend("b")?,
        c.node(1).silent_pod("silent")?,
    );
    let endpoints = [a.endpoint(), b.endpoint(), silent.listed()];
    let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    let clients = clients(c, &web)?;
    let load =
        |client: &Client| is_answered(&at_once(&client.host, &client.targets.v4()[..1], 12)?);
    until_ejected(c, &web, "everyone", || {
        in_parallel(&clients[..2], load).map(drop)
    })?;
    (clients.iter()).try_for_each(|client| avoids(&client.host, &client.targets.v4(), &silent))
}

fn a_blocked_client_ejects_nothing_for_the_others(c: &Cluster) -> Result<()> {
    in_parallel(
        ["drop", "meta l4proto tcp reject with tcp reset"],
        |verdict| {
            let backends = in_parallel(["a", "b", "guarded"], |name| c.node(1).backend(name))?;
            let web = c.service("web", |s| s.kind(Kind::NodePort).backends(&backends))?;
            let [blocked, others @ ..] = clients(c, &web)?;
            let rule = format!("{{ip}} saddr {{0}} {{ip}} daddr {{1}} {verdict}");
            firewall(c.node(1), "forward", &rule, [&blocked.host, &backends[2]])?;
            let load = || is_answered(&at_once(&blocked.host, &blocked.targets.v4()[..1], 12)?);
            until_ejected(c, &web, "client", load)?;
            c.node(0)
                .pod("other")?
                .reaches(web.cluster_ip(80), &backends)?;
            (others.iter())
                .try_for_each(|other| other.host.reaches(&other.targets, &backends).map(drop))
        },
    )
    .map(drop)
}

fn at_most_half_are_ejected(c: &Cluster) -> Result<()> {
    let crashed = in_parallel(0..5, |_| c.node(1).crashed_pod("crashed"))?;
    let web = c.service("web", |s| s.endpoints(crashed.iter().map(Host::listed)))?;
    let (client, targets) = (c.node(0).pod("client")?, web.cluster_ip(80).tcp().v4());
    let mut most = 0;
    for _ in 0..10 {
        ensure!(in_turn(&client, &targets, 20)?.of(REFUSED) == 20);
        thread::sleep(Duration::from_millis(100));
        most = most.max(ejected(c, &web)?.len());
    }
    ensure!(most == 2, "{most} of 5 were ejected");
    Ok(())
}

fn a_closed_udp_port_counts(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    in_parallel(0..4, |kind| {
        let doomed = c.node(1).backend("doomed")?;
        let mut web = c.service("web", |s| s.kind(Kind::NodePort).backends([&doomed]))?;
        let Client { host, targets, .. } = &clients(c, &web)?[kind];
        let target = lab::Target {
            protocol: lab::Protocol::Udp,
            ..targets[kind % 2]
        };
        let mut standing = host.connect(target)?;
        standing.reaches(&doomed)?;
        web.change(|s| s.backends([&a, &b, &doomed]))?;
        let _crashed = doomed.crash()?;

        // The backend sees the outsider as the node.
        let scope = if kind < 2 { "client" } else { "node" };
        until_ejected(c, &web, scope, || in_turn(host, &[target], 20).map(drop))?;
        is_answered(&in_turn(host, &[target], 40)?)?;
        within(PATIENCE, || standing.ask(PATIENCE).answer()).map(drop)
    })
    .map(drop)
}

fn a_restart_keeps_an_ejection(c: &Cluster) -> Result<()> {
    let (node, a, crashed) = (
        c.node(0),
        c.node(1).backend("a")?,
        c.node(1).crashed_pod("crashed")?,
    );
    let web = c.service("web", |s| s.endpoints([a.endpoint(), crashed.listed()]))?;
    let (client, targets) = (node.pod("client")?, web.cluster_ip(80).tcp().v4());
    until_ejected(c, &web, "client", || {
        is_answered(&in_turn(&client, &targets, 30)?)
    })?;
    let ejection = || {
        let entries = node
            .map_entries("ejections")?
            .into_iter()
            .map(|mut entry| entry["formatted"]["value"].take());
        let client = serde_json::json!(client.ips().v4.to_ipv6_mapped().octets());
        anyhow::Ok(Vec::from_iter(
            entries.filter(|entry| entry["client"]["octets"] == client),
        ))
    };
    let before = ejection()?;
    node.kill_proxy();
    avoids(&client, &targets, &crashed)?;
    node.restart_proxy()?;
    c.settle()?;
    ensure!(
        before.len() == 1 && ejection()? == before,
        "{before:?} became {:?}",
        ejection()?
    );

    // The new agent goes on counting from there.
    eventually(|| {
        in_turn(&client, &targets, 10)?;
        ensure!(
            ejection()?.iter().any(|entry| entry["times"] == 2),
            "it is not ejected again"
        );
        Ok(())
    })?;
    node.kill_proxy();
    node.start_proxy(node.launch().proxy.with_flags(&[NO_EJECTION]))?;
    within(PATIENCE * 2, || {
        ensure!(ejected(c, &web)?.is_empty(), "the flag took nothing back");
        Ok(())
    })
}
