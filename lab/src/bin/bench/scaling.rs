//! How this proxy's costs grow with the cluster, and with a Service.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Endpoint, Family, Node, Source, Spec, eventually, tcp};

use crate::control::{self, Movers};
use crate::options::Options;
use crate::report::{MIB, Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Testbed};
use crate::traffic;

const GROWTH: usize = 10;
/// The ratio that counts as no growth for latencies of a few milliseconds, which are noisy.
const FLAT_LATENCY: f64 = 1.25;
/// The EndpointSlice controller's default.
const ENDPOINTS_PER_SLICE: u32 = 100;
const SYNCS: &str = "kubeproxy_sync_proxy_rules_duration_seconds_count";

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let sizes = [options.scale_to() / GROWTH, options.scale_to()];
    progress(&format!("Building a cluster of {} Services", sizes[0]));
    let contenders = [Contender::NoProxy, Contender::Ours];
    let mut testbed = Testbed::build(&contenders, sizes[0], options.cni(), Source::Kubernetes)?;

    let mut connect = Table::new(
        "scaling-connect",
        "connect() as the cluster grows, over no proxy",
        "µs",
    );
    let mut change = Table::new(
        "scaling-change",
        "Change latency as the cluster grows, over a bare watch",
        "ms",
    );
    let mut start = Table::new(
        "scaling-start",
        "Start as the cluster grows, over downloading both lists",
        "s",
    );
    let mut memory = Table::new(
        "scaling-memory",
        "Resident memory and kernel maps as the cluster grows",
        "MiB",
    );
    for size in sizes {
        progress(&format!("Measuring ebpf-proxy among {size} Services"));
        testbed.grow_to(size)?;
        let (ours, label) = (testbed.ours()?, format!("ebpf-proxy, {size} Services"));
        let movers = Movers::create(&testbed, ours, options.changes())?;
        let (floor, starts) = control::starts(&testbed, ours, options.starts())?;
        start.add(&label, &starts, Some(&floor));
        let latency = movers.move_to(&testbed, 1)?;
        change.add(&label, &latency.served, Some(&latency.bare_watch));
        let heat = traffic::connect_in(&testbed, options.rounds())?;
        connect.add(&label, heat.ours()?, Some(heat.floor()));
        let node = testbed.node(ours);
        memory.add_value(
            &label,
            (node.proxy_usage()?.resident_bytes + node.map_bytes()?) as f64 / MIB,
        );
    }

    for (what, table, limit, against_floor) in [
        ("connect()", connect, traffic::FLAT, true),
        ("Change latency", change, FLAT_LATENCY, true),
        ("Start", start, GROWTH as f64, false),
        ("Memory", memory, GROWTH as f64, false),
    ] {
        let [few, many] = [0, 1].map(|at| {
            let row = &table.rows[at];
            row.ratio.filter(|_| against_floor).unwrap_or(row.median)
        });
        report.table(table)?;
        report.target(
            format!("{what} among {} Services ÷ among {}", sizes[1], sizes[0]),
            many / few,
            limit,
        )?;
    }
    Ok(())
}

/// A connection would find the new endpoint once in 5,000 tries, so this times the agent's CPU.
pub fn large_service(options: &Options, report: &mut Report) -> Result<()> {
    progress("Changing one endpoint of a small Service and of a large one");
    let testbed = Testbed::build(&[Contender::Ours], 2, options.cni(), Source::Kubernetes)?;
    let (cluster, node) = (&testbed.cluster, testbed.node(testbed.ours()?));
    // The middle one is one full slice, which is the least that the large one's change can be.
    let sizes = [5, ENDPOINTS_PER_SLICE, 5000];
    let mut services = Vec::new();
    for size in sizes {
        services.push(
            cluster
                .service_nowait("sized", |s| {
                    let endpoints = (0..size).map(|number| in_its_slice(cluster, number));
                    s.families(&[Family::V4])
                        .ports([tcp(80)])
                        .endpoints(endpoints)
                })?
                .keep(),
        );
    }
    testbed.start_proxy(testbed.ours()?)?;

    let mut costs = sizes.map(|_| Vec::new());
    for round in 0..options.changes() as u32 {
        for (service, costs) in services.iter_mut().zip(&mut costs) {
            let fresh = cluster.far_endpoint(10_000 + round).in_slice("0");
            costs.push(cost_of_change(cluster, node, service, fresh)?.as_secs_f64() * 1e6);
        }
    }
    let costs = costs.map(Series::of);
    let mut table = Table::new(
        "large-service",
        "The agent's CPU time for one changed endpoint",
        "µs",
    );
    for (size, cost) in sizes.iter().zip(&costs) {
        table.add(
            format!("ebpf-proxy, a Service of {size}"),
            cost,
            Some(&costs[0]),
        );
    }
    report.table(table)?;
    report.target(
        "One change among 5000 endpoints ÷ among 5",
        costs[2].ratio(&costs[0]),
        1.5,
    )
}

fn in_its_slice(cluster: &Cluster, number: u32) -> Endpoint {
    cluster
        .far_endpoint(number)
        .in_slice(&(number / ENDPOINTS_PER_SLICE).to_string())
}

/// Replaces the Service's first endpoint, which rewrites its first slice.
fn cost_of_change(
    cluster: &Cluster,
    node: &Node,
    spec: &mut Spec,
    fresh: Endpoint,
) -> Result<Duration> {
    spec.endpoints[0] = fresh;
    let slice = spec.objects().remove(1);
    let syncs = node.metric(SYNCS)?;
    let before = node.proxy_usage()?.cpu;
    cluster.apply(&slice)?;
    // Answering for its metrics costs the agent more than a change does, so it is asked last.
    thread::sleep(Duration::from_millis(30));
    eventually(|| {
        let cost = node.proxy_usage()?.cpu - before;
        ensure!(
            node.metric(SYNCS)? > syncs,
            "the agent has not written a change"
        );
        Ok(cost)
    })
}
