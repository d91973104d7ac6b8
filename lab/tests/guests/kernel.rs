//! What the agent does where the kernel lacks a module, or can't protect the agent's table.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Kind, Node, Outcome, PATIENCE, meanwhile, within};

use crate::testbed::OURS;
use crate::testbed::{Testbed, await_attachment, patiently, run, without_proxies};

const MODULE: &str = "xt_bpf";
const MODPROBE_CONFIG: &str = "/etc/modprobe.d/lab.conf";
/// The promised quarter of a second, on a processor that is up to 20 times slower.
const REPAIR_TIME: Duration = Duration::from_secs(5);

pub fn without_xt_bpf_two_paths_serve_and_the_agent_is_not_ready() -> Result<()> {
    ensure!(
        !Path::new("/sys/module").join(MODULE).exists(),
        "an earlier test has loaded {MODULE}"
    );
    fs::create_dir_all("/etc/modprobe.d")?;
    fs::write(MODPROBE_CONFIG, format!("install {MODULE} /bin/false\n"))?;
    let cluster = without_proxies(1)?;
    let outcome = serves_without_the_module(&cluster);
    let _ = fs::remove_file(MODPROBE_CONFIG);
    outcome.with_context(|| cluster.log_tails())
}

fn serves_without_the_module(c: &lab::Cluster) -> Result<()> {
    let node = c.node(0);
    let (pod, sandbox) = (node.pod("client")?, node.unhooked_pod("sandbox")?);
    let (backend, outsider) = (node.backend("a")?, c.outsider("outsider")?);
    let web = c.service_nowait("web", |s| s.kind(Kind::NodePort).backends([&backend]))?;
    node.start_proxy(OURS)?;
    await_attachment(node, &pod)?;
    await_attachment(node, &sandbox)?;
    c.settle()?;

    node.reaches(web.cluster_ip(80).tcp(), [&backend])?;
    pod.reaches(web.cluster_ip(80), [&backend])?;
    sandbox.reaches(web.cluster_ip(80), [&backend])?;
    outsider.cannot_reach(web.node_port(node, 80))?;

    ensure!(node.proxy_log().contains(MODULE), "the log names no module");
    let (status, page) = readiness(node)?;
    ensure!(status == 503, "the agent is ready: {page}");
    let check = node.enter(|| Ok(node.cli()?.arg("check").output()?))?;
    let report = String::from_utf8_lossy(&check.stdout);
    ensure!(
        !check.status.success() && report.contains(MODULE),
        "`check` ended with {}:\n{report}",
        check.status
    );

    // Once the module is installed, the agent needs no restart.
    fs::remove_file(MODPROBE_CONFIG)?;
    patiently(|| {
        let (status, page) = readiness(node)?;
        ensure!(status == 200, "the agent is not ready: {page}");
        Ok(())
    })?;
    outsider
        .reaches(web.node_port(node, 80), [&backend])
        .map(drop)
}

fn readiness(node: &Node) -> Result<(u16, String)> {
    node.http_get(([127, 0, 0, 1], 10256).into(), "/readyz")
}

/// Before Linux 6.9 anyone can change the agent's table. It is written again, and an owned twin
/// serves in between. Later kernels refuse the change.
pub fn a_flushed_or_edited_table_costs_no_traffic(t: &Testbed) -> Result<()> {
    let node = t.a();
    let node_port = t.web.node_port(node, 80);
    let clients = [
        (&t.outsider, node_port.clone()),
        (&t.pod, t.web.cluster_ip(80)),
        (node, t.web.cluster_ip(80)),
    ];
    let mut open = Vec::new();
    for (client, targets) in &clients {
        for target in targets {
            let mut connection = client.connect(target)?;
            let backend = connection.ask(PATIENCE).answer()?.backend;
            open.push((connection, backend));
        }
    }
    let mut round = || {
        for (client, targets) in &clients {
            for target in targets {
                let answer = client.probe(target, PATIENCE)?.answer();
                answer.with_context(|| format!("{client} to {target}"))?;
            }
        }
        for (connection, backend) in &mut open {
            let outcome = connection.ask(PATIENCE);
            ensure!(
                matches!(&outcome, Outcome::Answered(answer) if answer.backend == *backend),
                "an open connection to {}: {outcome}",
                connection.target()
            );
        }
        Ok(())
    };

    let intact = tables(node)?;
    let await_repair = |damage: &str| {
        let damaged = Instant::now();
        within(REPAIR_TIME * 12, || {
            // The time that `nft` takes to list the tables is not the agent's.
            let waited = damaged.elapsed();
            ensure!(tables(node)? == intact, "the tables differ");
            Ok(waited)
        })
        .and_then(|waited| {
            ensure!(waited < REPAIR_TIME, "the repair took {waited:?}");
            Ok(())
        })
        .with_context(|| format!("after `{damage}`"))
    };

    // With the agent stopped, traffic meets the damage for as long as it takes to check.
    node.proxy().as_mut().context("no agent")?.pause()?;
    node.flush_rules()?;
    let is_protected = tables(node).is_ok();
    round().context("after a flush, with the agent stopped")?;
    node.proxy().as_mut().context("no agent")?.resume()?;
    await_repair("flush ruleset")?;
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    ensure!(is_protected != release.starts_with("6.1."), "on {release}");

    let chain = nat_prerouting_chain(&intact)?;
    let rounds = meanwhile(Duration::from_millis(500), round, || {
        node.flush_rules()?;
        await_repair("flush ruleset")?;
        for damage in [
            "delete table ip6 ebpf-proxy".to_owned(),
            "flush table ip ebpf-proxy".to_owned(),
            format!("flush chain ip6 ebpf-proxy {chain}"),
            format!("insert rule ip ebpf-proxy {chain} accept"),
        ] {
            let is_refused = node.nft(&damage).is_err();
            ensure!(is_refused == is_protected, "`{damage}` on {release}");
            await_repair(&damage)?;
        }
        Ok(())
    })?;
    rounds.into_iter().collect()
}

fn tables(node: &Node) -> Result<String> {
    let list = |family| {
        run(
            node,
            &format!("nft --stateless list table {family} ebpf-proxy"),
        )
    };
    Ok(list("ip")? + &list("ip6")?)
}

fn nat_prerouting_chain(listing: &str) -> Result<&str> {
    let mut chains = listing.split("\tchain ").skip(1);
    let chain = chains.find(|chain| chain.contains("type nat hook prerouting"));
    let name = chain.and_then(|chain| chain.split(' ').next());
    name.with_context(|| format!("no nat chain in:\n{listing}"))
}
