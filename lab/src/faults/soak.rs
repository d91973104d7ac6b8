//! A long run with churn, which must leave the agent as it found it.

use std::collections::{BTreeMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::testbed::{Testbed, check_sides, our_tables, service_entries};
use super::{Finding, Setup};
use crate::{Cni, Kind, Node, Proxy, Service, Source, Usage, within};

/// The allocator and the buffers reach their working size in this much of the run.
const WARM_UP: Duration = Duration::from_secs(20);
/// Longer than the timeouts of closed TCP flows and of UDP flows.
const DRAIN: Duration = Duration::from_secs(300);
const PASSING_SERVICES: usize = 30;
const MEMORY_GROWTH: f64 = 1.2;

pub fn soak(setup: &Setup, length: Duration) -> Result<Vec<Finding>> {
    let testbed = Testbed::build(setup, &Proxy::PATHS, Source::Kubernetes, Cni::Routed)?;
    testbed.launch(&[], &[])?;
    let mut web = testbed.web()?;
    let flows = testbed.each(|_, node| flows_of(node))?;
    stir(&testbed, &mut web, WARM_UP)?;
    let before = testbed.each(|_, node| State::of(node))?;

    let results = testbed.under_load(
        "Services, endpoints and pods come and go",
        &web.cluster_ip(80),
        || {
            stir(&testbed, &mut web, length)?;
            Ok(testbed.sides.iter().zip(before).zip(flows).collect())
        },
    )?;
    Ok(check_sides(results, |finding, ((side, before), flows)| {
        let node = testbed.node(side);
        finding.require_no_failure_but_replies_in_flight(1);
        finding.require(within(DRAIN, || {
            let left = flows_of(node)?;
            if left > flows {
                thread::sleep(Duration::from_secs(2));
            }
            ensure!(left <= flows, "there were {flows} flows, and are {left}");
            Ok(())
        }));
        let compared = State::of(node).and_then(|after| {
            finding.notes.push(before.describe(&after));
            before.check(&after)
        });
        finding.require(compared);
    }))
}

/// Ends with the Services and pods that it began with.
fn stir(testbed: &Testbed, web: &mut Service, length: Duration) -> Result<()> {
    let start = Instant::now();
    let (mut services, mut pods) = (VecDeque::new(), Vec::new());
    for turn in (0..).take_while(|_| start.elapsed() < length) {
        let leaving = turn % testbed.backends.len();
        let staying = (testbed.backends.iter().enumerate()).filter(|(at, _)| *at != leaving);
        web.change_nowait(|s| s.backends(staying.map(|(_, backend)| backend)))?;

        let scheduler = ["random", "round-robin", "least-connection", "maglev"][turn % 4];
        services.push_back(testbed.cluster.service_nowait("passing", |s| {
            s.kind(Kind::LoadBalancer)
                .with(|s| s.allocate_node_ports = false)
                .source_ranges(["10.0.0.0/8"])
                .annotation("ebpf-proxy/scheduler", scheduler)
                .backends(&testbed.backends)
        })?);
        if services.len() > PASSING_SERVICES {
            services.pop_front();
        }
        if turn % 20 == 0 {
            pods = testbed.each(|_, node| node.pod("passing"))?;
        }
        thread::sleep(Duration::from_millis(100));
    }
    drop((services, pods));
    web.change(|s| s.backends(&testbed.backends))?;
    // The kernel removes a pod's devices a moment after its last user has gone.
    thread::sleep(Duration::from_secs(3));
    Ok(())
}

/// The live flows of the tc path.
fn flows_of(node: &Node) -> Result<f64> {
    node.metric("ebpf_proxy_table_entries{table=\"flows\"}")
}

struct State {
    entries: BTreeMap<&'static str, usize>,
    usage: Usage,
}

impl State {
    fn of(node: &Node) -> Result<Self> {
        let mut entries = service_entries(node)?;
        entries.insert("interfaces", node.map_entries("interfaces")?.len());
        entries.insert("rules", our_tables(node)?.lines().count());
        entries.insert("hooks", node.attachments()?.len());
        Ok(Self {
            entries,
            usage: node.proxy_usage()?,
        })
    }

    fn describe(&self, after: &Self) -> String {
        let [
            (entries, files, kib),
            (entries_after, files_after, kib_after),
        ] = [self, after].map(|state| {
            (
                state.entries.values().sum::<usize>(),
                state.usage.open_files,
                state.usage.resident_bytes >> 10,
            )
        });
        format!(
            "entries {entries} to {entries_after}, files {files} to {files_after}, resident {kib} to {kib_after} KiB"
        )
    }

    fn check(&self, after: &Self) -> Result<()> {
        ensure!(
            after.entries == self.entries,
            "{:?} became {:?}",
            self.entries,
            after.entries
        );
        ensure!(
            after.usage.open_files <= self.usage.open_files,
            "file descriptors leaked"
        );
        let growth = after.usage.resident_bytes as f64 / self.usage.resident_bytes as f64;
        ensure!(
            growth <= MEMORY_GROWTH,
            "resident memory grew {growth:.2} times"
        );
        Ok(())
    }
}
