//! `trace`. A node has one at a time, so each scenario takes its own node.

use std::io;
use std::net::SocketAddr;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Node, PATIENCE, Process, Targets, scenario, within};
use serde_json::{Value, json};

use crate::support::{error, find, has_line, pod_on_tc};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(all_paths_and_drops_of_one_service),
        scenario!(it_ends_with_its_count_or_its_reader),
    ]
}

fn start(c: &Cluster, node: &Node, line: &str) -> Result<Process> {
    let trace = node.spawn(
        node.cli()?.args(line.split(' ')),
        &c.scratch_dir()?.join("trace"),
    )?;
    within(PATIENCE, || has_line(&trace.log(), &["Tracing"]))?;
    Ok(trace)
}

fn is_off(node: &Node) -> Result<()> {
    let lease = &node.map_entries("trace_lease")?[0]["formatted"]["value"];
    ensure!(lease["enabled"] == 0, "tracing is still on: {lease}");
    Ok(())
}

fn all_paths_and_drops_of_one_service(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (client, a) = (pod_on_tc(node, "client")?, c.node(1).backend("a")?);
    let web = c.service_nowait("web", |s| s.backends([&a]))?;
    let other = c.service("other", |s| s.backends([&a]))?;
    let trace = start(c, node, &format!("trace {} -o json", web.name))?;
    has_line(&error(node, "trace")?, &["another trace"])?;

    for target in (other.cluster_ip(80) + web.cluster_ip(80)).v4().iter() {
        client.probe(*target, PATIENCE)?.answer()?;
    }
    node.probe(web.cluster_ip(80).udp().v4()[0], PATIENCE)?
        .answer()?;
    client.is_refused(Targets::new([web.cluster_ips.v4.into()], 81).udp())?;
    within(PATIENCE, || has_line(&trace.log(), &["undefined_port"]))?;
    let log = trace.log();
    let lines: Value = log
        .lines()
        .skip(1)
        .map(serde_json::from_str::<Value>)
        .collect::<Result<_, _>>()?;
    let backend = SocketAddr::from((a.ips().v4, a.port()));
    let frontend = SocketAddr::from((web.cluster_ips.v4, 80));
    find(
        &lines,
        json!({"outcome": "shortcut", "path": "socket", "protocol": "TCP", "frontend": frontend, "backend": backend}),
    )?;
    find(
        &lines,
        json!({"outcome": "translated", "path": "tc", "service": format!("default/{}:udp-80", web.name), "backend": backend}),
    )?;
    find(
        &lines,
        json!({"outcome": "translated", "path": "conntrack", "backend": backend, "masquerade": true}),
    )?;
    find(
        &lines,
        json!({"outcome": "undefined_port", "path": "conntrack"}),
    )?;
    ensure!(log.lines().count() == 5, "{log}");

    ensure!(trace.stop()?.success());
    is_off(node)
}

fn it_ends_with_its_count_or_its_reader(c: &Cluster) -> Result<()> {
    let node = c.node(1);
    let (client, empty) = (node.pod("client")?, c.service("empty", |s| s)?);
    let mut trace = start(
        c,
        node,
        &format!("trace --drops --count 1 {}", empty.cluster_ips.v4),
    )?;
    client.is_refused(empty.cluster_ip(80))?;
    within(PATIENCE, || {
        ensure!(trace.check_running().is_err(), "it is still running");
        Ok(())
    })?;
    has_line(
        &trace.log(),
        &[
            "no_endpoints",
            "conntrack",
            &client.ips().v4.to_string(),
            &empty.name,
        ],
    )?;
    ensure!(trace.log().lines().count() == 3, "{}", trace.log());
    is_off(node)?;

    // Nothing matches, so no write would tell it.
    let (_, closed) = io::pipe()?;
    let mut quiet = node.enter(|| {
        Ok(node
            .cli()?
            .args(["trace", "nothing"])
            .stdout(closed)
            .stderr(Stdio::null())
            .spawn()?)
    })?;
    let ended = within(PATIENCE, || {
        quiet.try_wait()?.context("it outlives its reader")
    });
    let _ = quiet.kill();
    ensure!(ended?.success());
    is_off(node)
}
