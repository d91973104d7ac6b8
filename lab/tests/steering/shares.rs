//! Slow start, and splits. Each range of counts is over five standard deviations wide each way.

use std::ops::RangeInclusive;
use std::time::Instant;

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Kind, Policy, Port, Protocol, eventually, in_parallel, scenario, tcp};

use crate::support::*;

const SLOW_START: &str = "ebpf-proxy/slow-start";
const SPLIT: &str = "ebpf-proxy/split";
const SCHEDULERS: [&str; 3] = ["random", "round-robin", "least-connection"];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_new_backend_ramps_up).when(ejects),
        scenario!(a_restart_ramps_nothing).when(ejects).alone(),
        scenario!(a_split_gives_each_target_its_share).when(ejects),
        scenario!(a_target_is_matched_by_port_name_and_gives_its_share_back).when(ejects),
        scenario!(a_split_keeps_affinity_udp_flows_and_the_policy).when(ejects),
        scenario!(a_crashed_canary_costs_no_connection).when(only_retries),
    ]
}

fn has(counts: &Counts, name: &str, range: RangeInclusive<usize>) -> Result<()> {
    ensure!(
        range.contains(&counts.of(name)),
        "{name} should have {range:?} of {counts:?}"
    );
    Ok(())
}

fn a_new_backend_ramps_up(c: &Cluster) -> Result<()> {
    const SECONDS: f64 = 12.0;
    let (old, new, client) = (
        c.node(1).backend("old")?,
        c.node(1).backend("new")?,
        c.node(0).pod("client")?,
    );
    in_parallel(SCHEDULERS, |scheduler| {
        let mut web = c.service("web", |s| {
            s.annotation(SCHEDULER, scheduler)
                .annotation(SLOW_START, "12s")
                .backends([&old])
        })?;
        let (targets, earliest) = (web.cluster_ip(80).tcp(), Instant::now());
        web.change(|s| s.backends([&old, &new]))?;
        let latest = Instant::now();
        // However slow the machine is, the ramp was between these two while the batch ran.
        let share =
            |since: Instant| (since.elapsed().as_secs_f64() / SECONDS).clamp(0.05, 1.0) / 2.0;
        let (mut least, mut most, mut got) = (0.0, 0.0, 0.0);
        while latest.elapsed().as_secs_f64() < SECONDS {
            least += 10.0 * share(latest);
            got += in_turn(&client, &targets, 10)?.of("new") as f64;
            most += 10.0 * share(earliest);
            let slack = 5.0 * most.sqrt() + 3.0;
            ensure!(
                (least - slack..most + slack).contains(&got),
                "{scheduler}: {got}, not {least} to {most}"
            );
            std::thread::sleep(std::time::Duration::from_millis(150));
        }
        Ok(())
    })
    .map(drop)
}

fn a_restart_ramps_nothing(c: &Cluster) -> Result<()> {
    let (node, client) = (c.node(0), c.node(0).pod("client")?);
    let backends = in_parallel(["a", "b", "new"], |name| c.node(1).backend(name))?;
    let mut web = c.service("web", |s| {
        s.annotation(SLOW_START, "1h").backends(&backends[..2])
    })?;
    web.change(|s| s.backends(&backends))?;
    let ramps = node.map_entries("ramps")?;
    ensure!(
        ramps.len() == 4,
        "one backend has two protocols and two families, not {ramps:?}"
    );
    node.restart_proxy()?;
    c.settle()?;
    ensure!(
        node.map_entries("ramps")? == ramps,
        "the ramps have changed"
    );
    let counts = in_turn(&client, &web.cluster_ip(80), 400)?;
    has(&counts, "a", 140..=250).and(has(&counts, "new", 0..=25))?;
    let explained = text(c, &format!("explain {}", web.name))?;
    ensure!(
        explained.contains("slow start, at 4% of its share"),
        "{explained}"
    );

    web.change(|s| s.annotation(SLOW_START, ""))?;
    has(
        &in_turn(&client, &web.cluster_ip(80), 300)?,
        "new",
        55..=145,
    )
}

fn a_split_gives_each_target_its_share(c: &Cluster) -> Result<()> {
    let pods = in_parallel(["a", "b", "canary", "beta", "beyond"], |name| {
        c.node(1).backend(name)
    })?;
    let beyond = c.service_nowait("beyond", |s| s.backends([&pods[4]]))?;
    let beta = c.service_nowait("beta", |s| s.backends([&pods[3]]))?;
    let onwards = format!("{}=100", beyond.name);
    let canary = c.service_nowait("canary", |s| {
        s.annotation(SPLIT, &onwards).backends([&pods[2]])
    })?;
    let split = format!("{}=20, {}=50", canary.name, beta.name);
    let mut web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .annotation(SPLIT, &split)
            .backends(&pods[..2])
    })?;
    let clients = clients(c, &web)?;
    for (scheduler, client) in SCHEDULERS
        .into_iter()
        .chain(["maglev-port"])
        .zip([0, 3, 1, 2])
    {
        web.change(|s| s.annotation(SCHEDULER, scheduler))?;
        let counts = in_turn(&clients[client].host, &clients[client].targets, 500)?;
        ensure!(
            counts.names() == ["a", "b", "beta", "canary"],
            "{scheduler}: {counts:?}"
        );
        has(&counts, "canary", 55..=145).and(has(&counts, "beta", 194..=306))?;
    }
    has(
        &in_turn(&clients[0].host, &web.cluster_ip(80).udp(), 500)?,
        "canary",
        55..=145,
    )?;
    clients[0]
        .host
        .reaches(canary.cluster_ip(80), [&pods[4]])
        .map(drop)
}

fn a_target_is_matched_by_port_name_and_gives_its_share_back(c: &Cluster) -> Result<()> {
    let (own, client) = (c.node(1).backend("own")?, c.node(0).pod("client")?);
    let other = c.node(1).pod("other")?.serve("other", 9090)?;
    let http = |number| Port::new(Protocol::Tcp, number).named("http");
    let name = format!("{}-canary", c.spec("web").name);
    let split = format!("{name}=100");
    let mut web = c.service("web", |s| {
        s.ports([http(80), tcp(81)])
            .annotation(SPLIT, &split)
            .backends([&own])
    })?;
    let [named, unmatched] = [80, 81].map(|port| web.cluster_ip(port));
    client.reaches(&named, [&own])?;

    let mut canary = c.service("canary", |s| {
        s.named(&name).ports([http(8000)]).backends([&other])
    })?;
    client.reaches(&named, [&other])?;
    client.reaches(&unmatched, [&own])?;
    for unusable in [other.endpoint().unready(), other.endpoint().draining()] {
        canary.change(|s| s.endpoints([unusable]))?;
        client.reaches(&named, [&own])?;
    }
    canary.change(|s| s.backends([&other]))?;
    web.change(|s| s.annotation(SPLIT, &format!("{name}=1")).backends([]))?;
    client.reaches(&named, [&other])?;
    client.is_refused(&unmatched)?;
    canary.delete()?;
    client.is_refused(&named)
}

fn a_split_keeps_affinity_udp_flows_and_the_policy(c: &Cluster) -> Result<()> {
    let (own, far, client) = (
        c.node(0).backend("own")?,
        c.node(1).backend("far")?,
        c.node(0).pod("client")?,
    );
    let canary = c.service_nowait("canary", |s| s.backends([&far]))?;
    let split = |percent| format!("{}={percent}", canary.name);
    let mut web = c.service("web", |s| {
        s.affinity(Some(600))
            .annotation(SPLIT, &split(100))
            .backends([&own])
    })?;
    let targets = web.cluster_ip(80);
    client.reaches(&targets, [&far])?;
    let mut flow = client.connect(targets.udp()[0])?;
    flow.reaches(&far)?;
    web.change(|s| s.annotation(SPLIT, &split(1)))?;
    client.reaches(&targets, [&far])?;
    flow.reaches(&far)?;

    web.change(|s| s.annotation(SPLIT, ""))?;
    client.reaches(&targets, [&own])?;
    eventually(|| flow.reaches(&own))?;
    web.change(|s| {
        s.affinity(None)
            .internal_policy(Policy::Local)
            .annotation(SPLIT, &split(100))
    })?;
    client.reaches(&targets, [&own]).map(drop)
}

fn a_crashed_canary_costs_no_connection(c: &Cluster) -> Result<()> {
    let (own, crashed) = (c.node(1).backend("own")?, c.node(1).crashed_pod("crashed")?);
    let canary = c.service_nowait("canary", |s| s.endpoints([crashed.listed()]))?;
    let split = format!("{}=90", canary.name);
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .annotation(SPLIT, &split)
            .backends([&own])
    })?;
    for Client { host, targets, .. } in clients(c, &web)? {
        host.reaches(targets, [&own])?;
    }
    ensure!(crashed.syns()? > 0, "the canary got nothing");
    Ok(())
}
