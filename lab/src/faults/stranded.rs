//! Open connections to a backend that has left its Service, and whose node is dead.

use std::io::{ErrorKind, Read};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::clients::Client;
use super::load::{Attempts, Failure, Traffic};
use super::rescue::ACQUAINTANCE;
use super::testbed::{RECOVERY, Testbed};
use super::{Finding, Setup};
use crate::{Connection, Kind, Node, Outcome, PATIENCE, Spec, in_parallel, within};

const SCHEDULER: &str = "ebpf-proxy/scheduler";

pub fn stranded(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[], &[])?;
    let mut findings = strand(
        &testbed,
        "its node dies, and then it is removed",
        "random",
        false,
    )?;
    findings.extend(strand(
        &testbed,
        "it is removed, and then its node dies",
        "least-connection",
        true,
    )?);
    Ok(findings)
}

/// For each side, two connections from each kind of client to each family.
fn open(testbed: &Testbed, web: &Spec) -> Result<Vec<Vec<Connection>>> {
    let mut open = Vec::from_iter(testbed.sides.iter().map(|_| Vec::new()));
    for client in Client::ALL {
        for ((side, host), open) in testbed
            .sides
            .iter()
            .zip(client.hosts(testbed)?)
            .zip(&mut open)
        {
            for target in client
                .targets(web, testbed.node(side))
                .iter()
                .flat_map(|target| [*target; 2])
            {
                let mut connection = host.connect(target)?;
                connection.ask(PATIENCE).answer()?;
                open.push(connection);
            }
        }
    }
    Ok(open)
}

fn strand(
    testbed: &Testbed,
    case: &str,
    scheduler: &str,
    is_removed_first: bool,
) -> Result<Vec<Finding>> {
    let (cluster, node) = (&testbed.cluster, testbed.cluster.node(0));
    let (gone, leaving, other) = (
        node.backend("gone")?,
        node.backend("leaving")?,
        &testbed.backends[1],
    );
    let service = |backend| {
        cluster.service("web", |s| {
            s.kind(Kind::NodePort)
                .annotation(SCHEDULER, scheduler)
                .backends([backend])
        })
    };
    let (mut web, mut draining, still_listed) =
        (service(&gone)?, service(&leaving)?, service(&gone)?);
    let doomed = open(testbed, &web)?;
    let spared = [open(testbed, &draining)?, open(testbed, &still_listed)?];
    draining.change(|s| {
        s.endpoints([
            leaving.endpoint().conditions(false, false, true),
            other.endpoint(),
        ])
    })?;
    // Another node must have answered, to show that the agent's own link is up.
    testbed.each(|side, _| side.finds(&draining, other))?;
    thread::sleep(ACQUAINTANCE);

    if is_removed_first {
        web.change(|s| s.backends([other]))?;
        thread::sleep(ACQUAINTANCE);
        node.unplug()?;
    } else {
        // The new agent has never seen the node alive.
        testbed.agents().for_each(Node::kill_proxy);
        node.unplug()?;
        testbed.agents().try_for_each(Node::restart_proxy)?;
        testbed.wait_until_ready()?;
        web.change_nowait(|s| s.backends([other]))?;
    }
    let stranded = Instant::now();
    let ends = in_parallel(doomed, |connections| {
        in_parallel(connections.into_iter().enumerate(), |(at, it)| {
            Ok(await_reset(it, at % 2 == 0, stranded))
        })
    })?;
    node.plug_in()?;
    web.change(|s| s.backends([&gone]))?;

    let [draining, still_listed] = spared;
    let sides = testbed
        .sides
        .iter()
        .zip(ends)
        .zip(draining.into_iter().zip(still_listed));
    in_parallel(sides, |((side, ends), (draining, still_listed))| {
        let mut attempts = Attempts::default();
        attempts.tried.insert(Traffic::OpenTcp, ends.len());
        let hung = ends.iter().filter_map(|end| end.as_ref().err());
        let failure = |error: &anyhow::Error| Failure {
            traffic: Traffic::OpenTcp,
            begun: stranded,
            what: error.to_string(),
        };
        attempts.failures.extend(hung.map(failure));
        let slowest = match attempts.failures.is_empty() {
            true => Ok(ends.into_iter().flatten().max().unwrap_or_default()),
            false => Err(PATIENCE),
        };
        let mut finding = Finding::new(case, side.proxy, attempts);
        finding.require_none_of(Traffic::OpenTcp);
        finding.deadline("reset", slowest, 2);
        if side.proxy.is_ours() && scheduler == "least-connection" {
            finding.require(counts(testbed.node(side), still_listed.len()));
        }
        for mut connection in draining.into_iter().chain(still_listed) {
            finding.require(
                connection
                    .ask(PATIENCE)
                    .answer()
                    .map(drop)
                    .map_err(|error| error.context("a connection that had to be spared")),
            );
        }
        Ok(finding)
    })
}

/// How long after `since` the connection was reset. Unless it `sends`, it only waits.
fn await_reset(mut connection: Connection, sends: bool, since: Instant) -> Result<Duration> {
    connection.socket().set_read_timeout(Some(PATIENCE))?;
    let outcome = match sends {
        true => connection.ask(PATIENCE),
        false => Err(connection
            .socket()
            .read(&mut [0])
            .err()
            .unwrap_or(ErrorKind::UnexpectedEof.into()))
        .into(),
    };
    let what = if sends { "sends" } else { "waits" };
    ensure!(
        outcome == Outcome::Failed(ErrorKind::ConnectionReset),
        "one to {} that {what}: {outcome}",
        connection.target()
    );
    Ok(since.elapsed())
}

/// Least-connection counts only the connections that are still `open` to a listed backend.
fn counts(node: &Node, open: usize) -> Result<()> {
    within(RECOVERY, || {
        let loads = node.map_entries("loads")?;
        let counted: u64 = (loads
            .iter()
            .filter_map(|entry| entry["formatted"]["value"]["connections"].as_u64()))
        .sum();
        ensure!(
            counted == open as u64,
            "{counted} connections are counted, and {open} are open"
        );
        Ok(())
    })
}
