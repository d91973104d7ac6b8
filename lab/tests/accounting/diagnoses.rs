//! Each diagnosis, on a Service that is broken in that way.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Endpoint, Host, Kind, PATIENCE, Policy, Spec, Targets};
use lab::{in_parallel, scenario, within};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let once = [
        scenario!(no_endpoint_and_no_ready_one),
        scenario!(a_local_policy_with_no_local_pod),
        scenario!(a_source_range),
        scenario!(a_dead_node).alone(),
    ];
    let everywhere = [
        scenario!(a_healthy_service_gets_none),
        scenario!(a_wrong_target_port),
        scenario!(one_nodes_backends_time_out),
        scenario!(every_backend_times_out),
        scenario!(a_failing_backend_and_then_its_ejection),
    ];
    let once = once.map(|scenario| scenario.when(on_one_path));
    [
        &once[..],
        &everywhere.map(|scenario| scenario.when(on_each_path)),
    ]
    .concat()
}

/// Each frontend's kind of diagnosis and its text, on one line.
fn diagnoses(c: &Cluster, query: &str) -> Result<Vec<String>> {
    let explained = c.node(0).cli_json(&format!("explain {query}"))?;
    let frontends = explained["frontends"].as_array().context("no frontends")?;
    let found = frontends
        .iter()
        .map(|frontend| &frontend["diagnosis"])
        .filter(|found| !found.is_null());
    Ok(found
        .map(|found| format!("{}: {}", found["kind"], found["text"]))
        .collect())
}

fn says(c: &Cluster, query: &str, parts: &[&str]) -> Result<()> {
    let found = diagnoses(c, query)?;
    let is_right = |line: &String| parts.iter().all(|part| line.contains(part));
    ensure!(
        !found.is_empty() && found.iter().all(is_right),
        "{query}: no {parts:?} in {found:#?}"
    );
    Ok(())
}

fn says_nothing(c: &Cluster, query: &str) -> Result<()> {
    let found = diagnoses(c, query)?;
    ensure!(found.is_empty(), "{query}: {found:#?}");
    Ok(())
}

fn knock(client: &Host, targets: &Targets, count: usize) -> Result<()> {
    let targets = targets.iter().cycle().take(count);
    let patience = Duration::from_millis(2400);
    client.enter(|| in_parallel(targets, |target| client.probe_here(*target, patience)).map(drop))
}

/// Its IPv4 TCP port, as a target and as `explain` takes it.
fn first_port(web: &Spec) -> (Targets, String) {
    let (targets, ip) = (web.cluster_ip(80).tcp().v4(), web.cluster_ips.v4);
    (targets, format!("{ip}:80"))
}

fn a_healthy_service_gets_none(c: &Cluster) -> Result<()> {
    let (a, b, starting) = (
        c.node(0).backend("a")?,
        c.node(1).backend("b")?,
        c.node(1).pod("c")?,
    );
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer).external_policy(Policy::Local);
        s.endpoints([a.endpoint(), b.endpoint(), starting.listed().unready()])
    })?;
    says_nothing(c, &web.name)?;
    c.node(0)
        .pod("client")?
        .reaches(web.cluster_ip(80), [&a, &b])?;
    c.outsider("outsider")?
        .reaches(web.node_port(c.node(0), 80), [&a])?;
    says_nothing(c, &web.name)
}

fn no_endpoint_and_no_ready_one(c: &Cluster) -> Result<()> {
    let (a, mut web) = (c.node(1).backend("a")?, c.service("web", |s| s)?);
    says(c, &web.name, &["no_ready_endpoint", "selector"])?;
    web.change(|s| s.endpoints([a.endpoint().unready()]))?;
    says(c, &web.name, &["no_ready_endpoint", "readiness"])
}

fn a_wrong_target_port(c: &Cluster) -> Result<()> {
    let pods = [c.node(0).backend("a")?, c.node(1).backend("b")?];
    let wrong = pods.iter().map(|pod| Endpoint::at(pod, 8000));
    let mut web = c.service("web", |s| s.endpoints(wrong))?;
    let client = c.node(0).pod("client")?;
    within(SETTLING, || {
        knock(&client, &web.cluster_ip(80), 8)?;
        says(c, &web.name, &["all_refuse", "port 8000", "targetPort"])?;
        ensure!(
            diagnoses(c, &web.name)?.len() == 4,
            "a protocol or family has none"
        );
        Ok(())
    })?;
    ensure!(
        c.node(0)
            .cli_text(&format!("explain {}", web.name))?
            .contains("  Problem: Every backend")
    );
    web.change(|s| s.backends(&pods))?;
    says_nothing(c, &web.name)
}

fn one_nodes_backends_time_out(c: &Cluster) -> Result<()> {
    let (a, far) = (c.node(1).backend("a")?, c.node(2));
    let silent = [far.silent_pod("b")?, far.silent_pod("c")?];
    let web = c.service("web", |s| {
        s.endpoints([a.endpoint(), silent[0].listed(), silent[1].listed()])
    })?;
    let (client, (targets, query)) = (c.node(0).pod("client")?, first_port(&web));
    within(SETTLING, || {
        knock(&client, &targets, 20)?;
        says(
            c,
            &query,
            &["node_times_out", far.name(), "while others answer"],
        )
    })
}

fn every_backend_times_out(c: &Cluster) -> Result<()> {
    let silent = [c.node(1).silent_pod("a")?, c.node(2).silent_pod("b")?];
    let web = c.service("web", |s| s.endpoints(silent.iter().map(Host::listed)))?;
    let (targets, query) = first_port(&web);
    knock(&c.node(0).pod("client")?, &targets, 4)?;
    within(SETTLING, || {
        says(c, &query, &["all_time_out", "NetworkPolicy"])
    })
}

fn a_dead_node(c: &Cluster) -> Result<()> {
    for node in c.nodes() {
        c.apply(&node.object())?;
    }
    // It has already looked for them in vain.
    c.node(0).restart_proxy()?;
    let (a, b) = (c.node(1).backend("a")?, c.node(2).backend("b")?);
    let web = c.service("web", |s| s.backends([&a, &b]))?;
    let (client, (targets, query)) = (c.node(0).pod("client")?, first_port(&web));
    client.reaches(&targets, [&a, &b])?;
    // The agent must have heard from a node before it can find it dead.
    within(SETTLING, || {
        ensure!(c.node(0).map_entries("contacts")?.len() == 2);
        Ok(())
    })?;
    c.node(2).unplug()?;
    let found = within(SETTLING, || {
        knock(&client, &targets, 10)?;
        says(c, &query, &["node_times_out", c.node(2).name(), "ejected"])
    });
    c.node(2).plug_in()?;
    found?;
    within(SETTLING, || client.reaches(&targets, [&a, &b]))?;
    within(SETTLING, || says_nothing(c, &query))
}

fn a_failing_backend_and_then_its_ejection(c: &Cluster) -> Result<()> {
    let (a, crashed) = (c.node(1).backend("a")?, c.node(1).crashed_pod("crashed")?);
    let web = c.service("web", |s| s.endpoints([a.endpoint(), crashed.listed()]))?;
    let (client, (targets, query)) = (c.node(0).pod("client")?, first_port(&web));
    for _ in 0..200 {
        if crashed.syns()? < 3 {
            client.probe(targets[0], PATIENCE)?.answer()?;
        }
    }
    says(c, &query, &["backend_fails", "crashed refuses"])?;
    within(SETTLING, || {
        knock(&client, &targets, 10)?;
        says(c, &query, &["ejection", "crashed refuses", "s left"])
    })?;
    let ejected = sum(&c.node(0).metrics()?, "ejected_backends", &web, "tcp-80");
    ensure!(ejected == Some(1.0), "{ejected:?}");
    Ok(())
}

fn a_local_policy_with_no_local_pod(c: &Cluster) -> Result<()> {
    let (a, outsider) = (c.node(1).backend("a")?, c.outsider("outsider")?);
    let mut web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .external_policy(Policy::Local)
            .backends([&a])
    })?;
    says_nothing(c, &web.name)?;
    let external = ["no_local_pod", "externalTrafficPolicy"];
    says(
        c,
        &format!("{} --from {}", web.name, outsider.ips().v4),
        &external,
    )?;
    outsider.is_dropped(web.node_port(c.node(0), 80))?;
    says(c, &web.name, &external)?;
    web.change(|s| s.kind(Kind::ClusterIp).internal_policy(Policy::Local))?;
    says(c, &web.name, &["no_local_pod", "internalTrafficPolicy"])
}

fn a_source_range(c: &Cluster) -> Result<()> {
    let (a, client) = (
        c.node(0).backend("in-range")?,
        c.node(0).backend("out-of-range")?,
    );
    let _its_own = c.service("other", |s| s.backends([&client]))?;
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .source_ranges(a.ips().cidrs())
            .backends([&a])
    })?;
    says_nothing(c, &web.name)?;
    says_nothing(c, &format!("{} --from in-range", web.name))?;
    says(
        c,
        &format!("{} --from default/out-of-range", web.name),
        &["source_range"],
    )?;
    client.is_dropped(web.balancer(80).v4())?;
    says(
        c,
        &web.name,
        &["source_range", &client.ips().v4.to_string()],
    )?;
    web.change(|s| s.source_ranges([a.ips().cidrs(), client.ips().cidrs()].concat()))?;
    says_nothing(c, &web.name)
}
