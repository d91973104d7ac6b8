//! The benchmark. `docs/performance.md` describes its method.

mod applications;
mod chart;
mod comparison;
mod control;
mod forwarding;
mod full_table;
mod hashing;
mod options;
mod programs;
mod report;
mod scaling;
mod scrape;
mod stats;
mod table;
mod testbed;
mod traffic;
mod two_nodes;
mod workload;

use anyhow::Result;
use clap::Parser;

use crate::options::{Options, Part};
use crate::report::{Report, progress};

fn main() -> Result<()> {
    let options = Options::parse();
    lab::seal();

    let mut report = Report::new(&options.out)?;
    comparison::run(&options, &mut report)?;
    if options.wants(Part::TwoNodes) || options.wants(Part::Applications) {
        two_nodes::run(&options, &mut report)?;
    }
    if options.wants(Part::Forwarding) {
        forwarding::run(&options, &mut report)?;
    }
    if options.wants(Part::Scaling) {
        scaling::run(&options, &mut report)?;
    }
    if options.wants(Part::LargeService) {
        scaling::large_service(&options, &mut report)?;
    }
    if options.wants(Part::Hashing) {
        hashing::run(&options, &mut report)?;
    }
    if options.wants(Part::Scrape) {
        scrape::run(&options, &mut report)?;
    }
    progress("Done");
    report.conclude();
    Ok(())
}
