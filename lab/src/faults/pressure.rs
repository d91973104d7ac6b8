//! More flows, Services and changes than is comfortable.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use super::testbed::{RECOVERY, Testbed, check_sides, service_entries};
use super::{Finding, Setup};
use crate::{BACKEND_PORT, Endpoint, Host, Node, PATIENCE, Spec, Target, within};

const FLOWS: u16 = 4096;
const IDLE_CONNECTIONS: usize = 100;
const REFUSED: &str = "ebpf_proxy_refused_services";

/// The tc path's table fills, and leaves the rest to conntrack, whose size is the machine's.
pub fn syn_flood(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[&format!("--max-flows={FLOWS}")], &[])?;
    let sink = testbed.cluster.node(0).pod("sink")?;
    sink.nft("table inet sink { chain input { type filter hook input priority 0; tcp dport 8080 counter drop; }; }")?;
    let flooded = testbed
        .cluster
        .service("sink", |s| s.endpoints([Endpoint::at(&sink, BACKEND_PORT)]))?;
    let web = testbed.web()?;
    let syns = 10 * FLOWS;

    let findings = testbed.unnoticed(
        &format!("{syns} unanswered SYNs"),
        &web.cluster_ip(80),
        || {
            testbed.each(|_, node| {
                // The socket path makes no flows, so these sockets are kept from it.
                let (idler, flooder) = (node.unhooked_pod("idler")?, node.unhooked_pod("flooder")?);
                let targets = web.cluster_ip(80).tcp();
                let mut idle = Vec::new();
                for target in targets.iter().cycle().take(IDLE_CONNECTIONS) {
                    let mut connection = idler.connect(*target)?;
                    idle.push((connection.ask(PATIENCE).answer()?, connection));
                }
                for target in flooded.cluster_ip(80).tcp() {
                    flood(&flooder, target, syns / 2)?;
                }
                let survived = |(first, connection): &mut (_, crate::Connection)| {
                    ensure!(
                        connection.ask(PATIENCE).answer()? == *first,
                        "another backend answered"
                    );
                    Ok(())
                };
                let connects = idler.reaches(targets, &testbed.backends).map(drop);
                Ok(idle
                    .iter_mut()
                    .try_for_each(survived)
                    .context("an idle connection broke")
                    .and(connects))
            })
        },
    )?;

    let rules = sink.nft("list table inet sink")?;
    let arrived = rules
        .split("packets ")
        .nth(1)
        .and_then(|rest| rest.split(' ').next()?.parse().ok());
    let (arrived, sent): (usize, _) = (
        arrived.context("no counter")?,
        usize::from(syns) * testbed.sides.len(),
    );
    ensure!(
        arrived > sent / 2,
        "only {arrived} of {sent} SYNs made a flow"
    );
    Ok(findings)
}

/// Each socket is closed as soon as its SYN has left, which sends nothing more.
fn flood(client: &Host, target: Target, count: u16) -> Result<()> {
    let source: IpAddr = client.ips().of(target.family());
    client.enter(|| {
        for port in 10_000..10_000 + count {
            let socket = Socket::new(
                Domain::for_address(target.address),
                Type::STREAM.nonblocking(),
                None,
            )?;
            socket.bind(&SocketAddr::new(source, port).into())?;
            ensure!(
                socket.connect(&target.address.into()).is_err(),
                "{target} answered"
            );
        }
        Ok(())
    })
}

pub fn full_tables(setup: &Setup) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    // Each Service here takes 4 frontends and at least 12 backends.
    for (case, flag) in [
        ("frontend table full", "--max-frontends=32"),
        ("backend table full", "--max-backends=96"),
    ] {
        let testbed = Testbed::ours_alone(setup)?;
        testbed.launch(&[flag], &[])?;
        let web = testbed.web()?;
        let before = testbed.each(|_, node| service_entries(node))?;
        findings.extend(testbed.unnoticed(case, &web.cluster_ip(80), || {
            let verdict = overflow(&testbed);
            testbed.cluster.settle()?;
            let after = testbed.each(|_, node| service_entries(node))?;
            ensure!(
                after == before,
                "entries leaked: {before:?} became {after:?}"
            );
            verdict
        })?);
    }
    Ok(findings)
}

/// Fills the tables, adds one Service more, and then frees capacity for it.
fn overflow(testbed: &Testbed) -> Result<Vec<Result<()>>> {
    let add = |name| {
        testbed
            .cluster
            .service_nowait(name, |s| s.backends(&testbed.backends))
    };
    let refused = |node: &Node, is_right: fn(f64) -> bool| {
        within(RECOVERY, || {
            let count = node.metric(REFUSED)?;
            ensure!(is_right(count), "{count} Services are refused");
            Ok(())
        })
    };
    let fillers = (0..10).map(|_| add("filler")).collect::<Result<Vec<_>>>()?;
    testbed.each(|_, node| refused(node, |count| count > 0.0))?;
    let late = add("late")?;
    let spec: &Spec = &late;
    testbed.each(|_, node| {
        within(RECOVERY, || {
            ensure!(
                node.proxy_log().contains(&spec.name),
                "the log does not name {}",
                spec.name
            );
            Ok(())
        })
    })?;
    drop(fillers);
    testbed.each(|side, node| {
        let served = |()| within(RECOVERY, || side.gets_answers(spec, None));
        Ok(refused(node, |count| count == 0.0).and_then(served))
    })
}

/// kube-proxy is left out: it takes minutes to load this many Services.
pub fn churn(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::ours_alone(setup)?;
    testbed.cluster.add_filler(10_000)?;
    testbed.launch(&[], &[])?;
    let mut web = testbed.web()?;
    let mut churn_during = |case, story: &dyn Fn() -> Result<()>| {
        let results = testbed.under_load(case, &web.cluster_ip(80), || {
            let ((), changes) = testbed.churning(&mut web, Duration::from_millis(10), story)?;
            let targets = web.cluster_ip(80);
            testbed.each(|side, _| Ok((changes, side.client.reaches(&targets, &testbed.backends))))
        })?;
        anyhow::Ok(check_sides(results, |finding, (changes, converged)| {
            finding.require_no_failure_but_replies_in_flight(10);
            finding.require(converged.map(drop));
            finding.notes.push(format!("{changes} changes"));
        }))
    };
    let mut findings = churn_during("4 s of churn", &|| {
        thread::sleep(Duration::from_secs(4));
        Ok(())
    })?;
    findings.extend(churn_during("tables grow", &|| outgrow_tables(&testbed))?);
    Ok(findings)
}

/// Adds Services until the first `services` and `backends` maps can't hold them.
fn outgrow_tables(testbed: &Testbed) -> Result<()> {
    testbed.cluster.add_filler(6_500)?;
    let grown = |_: &_, node: &Node| {
        within(RECOVERY, || {
            for (table, first_size) in [("services", 1 << 14), ("backends", 1 << 16)] {
                let series = format!("ebpf_proxy_table_entries{{table=\"{table}\"}}");
                let entries = node.metric(&series)?;
                ensure!(
                    entries > f64::from(first_size),
                    "`{table}` has only {entries} entries"
                );
            }
            Ok(())
        })
    };
    testbed.each(grown).map(drop)
}
