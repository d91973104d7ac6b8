//! The table of what many proxies ask of the API server after an outage.

use std::process::ExitCode;

use lab::Proxy;
use lab::faults::{self, Load, Recovery};
use lab::table::markdown;

const HEADING: [&str; 6] = [
    "After",
    "Connections",
    "Requests",
    "Whole lists",
    "MB sent",
    "Up to date: half, all",
];

/// Fails if a run breaks off, or if one of our agents never catches up.
pub fn show(peers: &[Proxy], count: u16) -> ExitCode {
    println!("Each figure is a total, with its peak in one second.\n");
    let mut status = ExitCode::SUCCESS;
    for proxy in [Proxy::Conntrack].iter().chain(peers) {
        let name = if proxy.is_ours() {
            "ebpf-proxy".into()
        } else {
            proxy.name()
        };
        println!("### {count} × {name}\n");
        match faults::herd(*proxy, count) {
            Ok(recoveries) => {
                let rows = recoveries.iter().map(|found| row(found, count.into()));
                println!("{}", markdown(&HEADING, &rows.collect::<Vec<_>>()));
                let is_behind = |found: &Recovery| found.up_to_date.len() < count.into();
                if proxy.is_ours() && recoveries.iter().any(is_behind) {
                    status = ExitCode::FAILURE;
                }
            }
            Err(error) => {
                println!("It could not be run to its end: {error:#}\n");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}

fn row(recovery: &Recovery, count: usize) -> Vec<String> {
    let Recovery { total, peak, .. } = recovery;
    let counted = |of: fn(&Load) -> u64| format!("{} ({})", of(total), of(peak));
    let megabytes = |load: &Load| load.bytes as f64 / 1e6;
    let time = |index: usize| {
        let time = recovery.up_to_date.get(index);
        time.map_or("not in time".into(), |time| {
            format!("{:.1} s", time.as_secs_f64())
        })
    };
    vec![
        recovery.case.into(),
        counted(|load| load.connections),
        counted(|load| load.requests),
        counted(|load| load.lists),
        format!("{:.2} ({:.2})", megabytes(total), megabytes(peak)),
        format!("{}, {}", time((count - 1) / 2), time(count - 1)),
    ]
}
