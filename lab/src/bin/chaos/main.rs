//! Breaks things under load, and prints what that cost each proxy's clients.

mod herd;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, value_parser};
use lab::Proxy;
use lab::faults::{self, Deadline, Finding, Setup, Traffic};
use lab::table::markdown;

/// Breaks things under steady TCP and UDP load, on each of the three paths, beside kube-proxy.
#[derive(Parser)]
#[command(name = "cargo xtask chaos")]
struct Options {
    /// The faults to run [default: all]
    #[arg(value_parser = fault_names())]
    faults: Vec<String>,
    /// kube-proxy's modes to run beside
    #[arg(long, value_delimiter = ',', default_value = "nftables,iptables")]
    #[arg(value_parser = ["nftables", "iptables", "none"])]
    kube_proxy: Vec<String>,
    /// Run the five heavy loads with this share of their length and flows, and `restarts` with this share of its kills
    #[arg(long, value_name = "PERCENT", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u8).range(1..=100))]
    scale: u8,
    /// In place of the faults, churn for this long and check that nothing has leaked
    #[arg(long, value_name = "MINUTES", conflicts_with = "faults")]
    #[arg(value_parser = value_parser!(u64).range(1..=1440))]
    soak: Option<u64>,
    /// In place of the faults, show what this many proxies ask of the API server after an outage
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["faults", "soak"])]
    #[arg(value_parser = value_parser!(u16).range(1..=200))]
    watchers: Option<u16>,
}

fn fault_names() -> PossibleValuesParser {
    let names = faults::ALL.iter();
    names
        .map(|fault| PossibleValue::new(fault.name).help(fault.summary))
        .into()
}

fn main() -> ExitCode {
    let options = Options::parse();
    lab::seal();

    let modes = [("nftables", Proxy::Nftables), ("iptables", Proxy::Iptables)].into_iter();
    let chosen = modes.filter(|(name, _)| options.kube_proxy.iter().any(|mode| mode == name));
    let setup = Setup {
        peers: chosen.map(|(_, proxy)| proxy).collect(),
        pace: Duration::from_millis(10),
        scale_percent: options.scale.into(),
    };
    if let Some(count) = options.watchers {
        return herd::show(&setup.peers, count);
    }
    let mut missed = Vec::new();
    if let Some(minutes) = options.soak {
        let length = Duration::from_secs(minutes * 60);
        if !show("soak", &format!("{minutes} minutes of churn"), || {
            faults::soak(&setup, length)
        }) {
            missed.push("soak");
        }
    } else {
        for fault in faults::ALL {
            let is_chosen =
                options.faults.is_empty() || options.faults.iter().any(|name| name == fault.name);
            if is_chosen && !show(fault.name, fault.summary, || (fault.run)(&setup)) {
                missed.push(fault.name);
            }
        }
    }
    if missed.is_empty() {
        println!("ebpf-proxy kept every promise.");
        return ExitCode::SUCCESS;
    }
    println!("ebpf-proxy fell short in: {}", missed.join(", "));
    ExitCode::FAILURE
}

/// Runs one fault and prints its table. Returns whether this proxy passed.
fn show(name: &str, summary: &str, run: impl FnOnce() -> Result<Vec<Finding>>) -> bool {
    println!("### {name}\n\n{summary}.\n");
    let start = Instant::now();
    let findings = match run() {
        Ok(findings) => findings,
        Err(error) => {
            println!("It could not be run to its end: {error:#}\n");
            return false;
        }
    };
    let heading = [
        "Fault",
        "Proxy",
        "New TCP failed",
        "New UDP",
        "Open TCP",
        "Open UDP",
        "Outage",
        "Then",
        "",
    ];
    println!(
        "{}",
        markdown(&heading, &findings.iter().map(row).collect::<Vec<_>>())
    );
    for finding in findings.iter().filter(|finding| finding.is_ours) {
        for promise in &finding.broken {
            println!("- {}, {}: {promise}", finding.case, finding.proxy);
        }
    }
    eprintln!("({name} took {:.0?})\n", start.elapsed());
    findings
        .iter()
        .all(|finding| !finding.is_ours || passed(finding))
}

fn passed(finding: &Finding) -> bool {
    finding.broken.is_empty() && finding.deadlines.iter().all(Deadline::is_met)
}

fn row(finding: &Finding) -> Vec<String> {
    let attempts = &finding.attempts;
    let counts = Traffic::ALL.map(|traffic| match attempts.tried(traffic) {
        0 => String::new(),
        tried => format!("{}/{tried}", attempts.failed(traffic)),
    });
    let times = finding
        .deadlines
        .iter()
        .map(|Deadline { what, took, .. }| match took {
            Ok(took) => format!("{what} in {}", seconds(*took)),
            Err(waited) => format!("not {what} in {}", seconds(*waited)),
        });
    let verdict = match (finding.is_ours, passed(finding)) {
        (false, _) => "",
        (true, true) => "pass",
        (true, false) => "MISS",
    };
    let mut row = vec![finding.case.clone(), finding.proxy.clone()];
    row.extend(counts);
    row.push(attempts.outage().map_or("none".into(), seconds));
    row.push(
        times
            .chain(finding.notes.clone())
            .collect::<Vec<_>>()
            .join(", "),
    );
    row.push(verdict.into());
    row
}

fn seconds(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}
