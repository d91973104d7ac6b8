//! What consistent hashing costs the other Services, and in memory.

use anyhow::Result;
use lab::{Family, Source, in_parallel, tcp};

use crate::control::Movers;
use crate::options::Options;
use crate::report::{MIB, Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Testbed};

const SERVICES: u32 = 300;
const ENDPOINTS: u32 = 40;
const WRITERS: u32 = 4;

struct Cost {
    /// Of the first change after the burst.
    latency_ms: f64,
    memory_mib: f64,
    refused: f64,
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let title = format!("{SERVICES} Services of {ENDPOINTS} endpoints");
    progress(&format!("Adding {title} under two schedulers"));
    let (random, hashed) = (burst(options, "random")?, burst(options, "maglev")?);

    let mut delay = Table::new(
        "hashing-change",
        format!("The next change after {title}"),
        "ms",
    );
    let mut memory = Table::new(
        "hashing-memory",
        format!("Resident memory and kernel maps with {title}"),
        "MiB",
    );
    for (label, cost) in [
        ("ebpf-proxy, random", &random),
        ("ebpf-proxy, maglev", &hashed),
    ] {
        delay.add_value(label, cost.latency_ms);
        memory.add(
            label,
            &Series::of([cost.memory_mib]),
            Some(&Series::of([random.memory_mib])),
        );
    }
    report.table(delay)?;
    report.table(memory)?;
    report.target(
        "The next change after the hashed Services, in ms",
        hashed.latency_ms,
        50.0,
    )?;
    report.target(
        "Memory with the hashed Services, in MiB",
        hashed.memory_mib,
        50.0,
    )?;
    report.target("Hashed Services refused", hashed.refused, 0.0)
}

fn burst(options: &Options, scheduler: &str) -> Result<Cost> {
    let testbed = Testbed::build(&[Contender::Ours], 2, options.cni(), Source::Kubernetes)?;
    let (cluster, station) = (&testbed.cluster, testbed.ours()?);
    let next = Movers::create(&testbed, station, 1)?;
    testbed.start_proxy(station)?;
    in_parallel(0..WRITERS, |writer| {
        for service in (writer..SERVICES).step_by(WRITERS as usize) {
            let numbers = service * ENDPOINTS..(service + 1) * ENDPOINTS;
            let service = cluster.service_nowait("burst", |s| {
                s.families(&[Family::V4])
                    .ports([tcp(80)])
                    .annotation("ebpf-proxy/scheduler", scheduler)
                    .endpoints(numbers.map(|number| cluster.far_endpoint(number)))
            })?;
            service.keep();
        }
        Ok(())
    })?;
    let latency_ms = next.move_to(&testbed, 1)?.served.median();
    let node = testbed.node(station);
    Ok(Cost {
        latency_ms,
        memory_mib: (node.proxy_usage()?.resident_bytes + node.map_bytes()?) as f64 / MIB,
        refused: node.metric("ebpf_proxy_refused_services")?,
    })
}
