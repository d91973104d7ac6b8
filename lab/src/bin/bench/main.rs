//! The benchmark. `docs/performance.md` describes its method.

mod chart;
mod comparison;
mod control;
mod options;
mod programs;
mod report;
mod scaling;
mod stats;
mod testbed;
mod traffic;
mod workload;

use std::sync::LazyLock;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;

use crate::options::{Options, Part};
use crate::report::Report;

fn main() -> Result<()> {
    let options = Options::parse();
    lab::seal();

    let mut report = Report::new(&options.out)?;
    comparison::run(&options, &mut report)?;
    if options.wants(Part::Scaling) {
        scaling::run(&options, &mut report)?;
    }
    if options.wants(Part::LargeService) {
        scaling::large_service(&options, &mut report)?;
    }
    progress("Done");
    report.conclude();
    Ok(())
}

/// Says what is being done, apart from the results.
fn progress(step: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("[{:4.0} s] {step}", START.elapsed().as_secs_f64());
}
