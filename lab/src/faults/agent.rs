//! The agent dies, is upgraded, and is started twice.

use std::collections::BTreeMap;
use std::f64::consts::GOLDEN_RATIO;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramInfo, loaded_programs};

use super::testbed::{RECOVERY, Testbed, check_sides, our_tables, service_entries};
use super::{Finding, Setup};
use crate::proxy::is_fast_run;
use crate::{Node, Process, Proxy, within};

const FLOWS_PER_BUCKET: u32 = 8;

pub fn restarts(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[], &[])?;
    let mut web = testbed.web()?;
    let state = |node: &Node| {
        let rules = our_tables(node)?.lines().count();
        anyhow::Ok((hook_counts(node)?, service_entries(node)?, rules))
    };
    let before =
        testbed.each(|side, node| side.proxy.is_ours().then(|| state(node)).transpose())?;

    let kills = (setup.scale_percent as u32 / 2).max(10);
    let case = format!("{kills} kills during churn");
    let results = testbed.under_load(&case, &web.cluster_ip(80), || {
        testbed.churning(&mut web, Duration::from_millis(100), || {
            kill_repeatedly(&testbed, kills)
        })?;
        let check = |(side, before)| {
            let Some(before) = before else { return Ok(()) };
            let after = state(testbed.node(side))?;
            ensure!(
                after.0.values().all(|count| *count == 1),
                "programs are stacked: {after:?}"
            );
            ensure!(
                after == before,
                "the kernel held {before:?}, and now {after:?}"
            );
            Ok(())
        };
        Ok(testbed.sides.iter().zip(before).map(check).collect())
    })?;
    Ok(check_sides(results, |finding, outcome| {
        finding.require_no_failure_but_replies_in_flight(1);
        finding.require(outcome);
    }))
}

/// Every fifth life gets as far as serving. The others end at points spread over a start, closer
/// together towards its end, where programs are swapped and maps are written.
fn kill_repeatedly(testbed: &Testbed, kills: u32) -> Result<()> {
    let mut start_time = Duration::ZERO;
    for kill in 0..kills {
        let start = Instant::now();
        testbed.each(|_, node| node.running_proxy().and_then(|_| node.restart_proxy()))?;
        if kill % 5 == 0 {
            testbed.wait_until_ready()?;
            start_time = start.elapsed();
            thread::sleep(Duration::from_millis(150));
        } else {
            let spread = (f64::from(kill) * GOLDEN_RATIO).fract();
            thread::sleep(start_time.mul_f64(1.05 * (1.0 - spread * spread)));
        }
    }
    testbed.wait_until_ready()
}

fn hook_counts(node: &Node) -> Result<BTreeMap<String, usize>> {
    let hooks = node.attachments()?;
    ensure!(
        hooks.keys().all(|hook| hook.starts_with("lo "))
            == (node.launch().proxy == Proxy::Conntrack && !is_fast_run()),
        "the hooks don't match the flags: {hooks:?}"
    );
    Ok(hooks
        .into_iter()
        .map(|(hook, ids)| (hook, ids.len()))
        .collect())
}

pub fn upgrades(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::ours_alone(setup)?;
    testbed.launch(&["--max-flows=16384", "--max-backends=1000"], &[])?;
    let web = testbed.web()?;
    let targets = web.cluster_ip(80);

    let resize = |flags: &[&str], map, size| {
        testbed.each(|_, node| Ok(upgrade(node, flags).and_then(|()| check_size(node, map, size))))
    };
    let mut findings = testbed.unnoticed("other code and larger Service maps", &targets, || {
        resize(
            &["--max-flows=16384", "--max-backends=2000", "--datapath-log"],
            "backends",
            2000,
        )
    })?;
    findings.extend(testbed.unnoticed("a larger flow table", &targets, || {
        let flags = ["--max-flows=32768", "--max-backends=2000"];
        resize(&flags, "flow_table", 32768 / FLOWS_PER_BUCKET)
    })?);
    findings.extend(testbed.unnoticed("a second agent", &targets, || {
        testbed.each(|_, node| Ok(start_second_agent(&testbed, node)))
    })?);
    findings.extend(testbed.unnoticed("an upgrade that fails", &targets, || {
        testbed.each(|_, node| Ok(fail_to_upgrade(node)))
    })?);
    Ok(findings)
}

fn upgrade(node: &Node, flags: &[&str]) -> Result<()> {
    let before = node.attachments()?;
    let old: Vec<_> = node.programs()?.values().map(ProgramInfo::id).collect();
    node.stop_proxy()?;
    node.start_proxy(node.launch().proxy.with_flags(flags))?;
    node.wait_until_ready()?;

    let after = node.attachments()?;
    let is_replaced = |(hook, ids): (_, &Vec<_>)| ids.len() == 1 && before.get(hook) != Some(ids);
    ensure!(
        after.keys().eq(before.keys()) && after.iter().all(is_replaced),
        "each hook should have one new program: {before:?} became {after:?}"
    );
    // A rule that still called an old program would keep it loaded.
    ensure!(!old.is_empty(), "no program was loaded");
    within(RECOVERY, || {
        let left = loaded_programs()
            .flatten()
            .find(|info| old.contains(&info.id()));
        ensure!(left.is_none(), "an old program is still loaded: {left:?}");
        Ok(())
    })
}

fn check_size(node: &Node, map: &str, size: u32) -> Result<()> {
    let shown = node.bpftool(&["map", "show", "pinned", &node.pin(map)])?;
    ensure!(
        shown["max_entries"] == size,
        "the map was not resized: {shown}"
    );
    Ok(())
}

fn start_second_agent(testbed: &Testbed, node: &Node) -> Result<()> {
    let before = node.attachments()?;
    let mut command = node
        .proxy_command(&node.launch())?
        .context("no agent to start")?;
    let second = node.spawn(&mut command, &testbed.cluster.scratch_dir()?.join("log"))?;
    gives_up(second, &node.pin_dir().display().to_string())?;
    ensure!(
        node.attachments()? == before,
        "the second agent changed the hooks"
    );
    node.wait_until_ready()
}

fn fail_to_upgrade(node: &Node) -> Result<()> {
    node.stop_proxy()?;
    let before = (node.attachments()?, our_tables(node)?);
    let update = format!(
        "map update pinned {} key 0 0 0 0 value 99 99 99 99",
        node.pin("layout")
    );
    node.bpftool(&update.split(' ').collect::<Vec<_>>())?;
    node.restart_proxy()?;
    let agent = node.proxy().take().context("no agent was started")?;
    gives_up(agent, "layout")?;
    ensure!(
        (node.attachments()?, our_tables(node)?) == before,
        "the failed upgrade changed the hooks or the rules"
    );
    Ok(())
}

/// The agent exits with an error, and its log ends by naming `cause`.
fn gives_up(mut agent: Process, cause: &str) -> Result<()> {
    let status = within(RECOVERY, || {
        agent.child.try_wait()?.context("the agent keeps running")
    })?;
    let log = agent.log();
    let names_cause = log.lines().rev().take(6).any(|line| line.contains(cause));
    ensure!(
        !status.success() && names_cause,
        "expected an error about {cause}, got {status}: {log}"
    );
    Ok(())
}
