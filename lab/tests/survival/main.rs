//! The agent does the right thing under each fault of `cargo xtask chaos`, and under each
//! scheduler. How fast it does so is for that command to measure.

mod handover;
mod leave_ipvs;
mod schedulers;
mod trial;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::faults::{self, Fault, Setup};
use libtest_mimic::Arguments;

use crate::trial::trial;

/// Faults mostly wait, but each has a cluster to start.
const SIDE_BY_SIDE: usize = 5;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    if !arguments.list {
        lab::seal();
    }
    arguments.test_threads.get_or_insert(SIDE_BY_SIDE);

    let faults = faults::ALL.iter().map(|fault| {
        trial(format!("faults::{}", fault.name), || survives(fault))
            .with_ignored_flag(fault.is_slow && !faults::is_full_run())
    });
    let handovers = [
        trial(
            "handover::udp_is_served_at_every_step".into(),
            handover::udp_is_served_at_every_step,
        ),
        trial(
            "leave_ipvs::the_nodes_sockets_outlast_the_device".into(),
            leave_ipvs::the_nodes_sockets_outlast_the_device,
        ),
    ];
    let trials = (faults.chain(handovers).chain(schedulers::trials())).collect();
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn survives(fault: &Fault) -> Result<()> {
    let findings = (fault.run)(&Setup {
        peers: Vec::new(),
        pace: Duration::from_millis(20),
        scale_percent: if faults::is_full_run() { 100 } else { 5 },
    })?;
    ensure!(!findings.is_empty(), "nothing was checked");
    let broken: Vec<_> = (findings.iter())
        .flat_map(|finding| {
            finding
                .broken
                .iter()
                .map(|promise| format!("{}, {}: {promise}", finding.case, finding.proxy))
        })
        .collect();
    ensure!(broken.is_empty(), "{}", broken.join("\n"));
    Ok(())
}
