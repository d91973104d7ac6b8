//! Runs Kubernetes' own Service tests under each proxy. `docs/testing.md` describes its method.

mod balancer;
mod container;
mod fields;
mod http;
mod kubelet;
mod pod;
mod report;
mod rig;
mod sandbox;
mod specs;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, value_parser};
use lab::{Cni, Config, Proxy};

use crate::container::Image;
use crate::report::{Report, Run};
use crate::specs::Suite;

/// Runs Kubernetes' own Service tests under ebpf-proxy and under kube-proxy, and compares.
#[derive(Parser)]
#[command(name = "cargo xtask conformance")]
struct Options {
    /// Run only the specs that have one of these in their name [default: all]
    focus: Vec<String>,
    /// The proxies to run, each in a cluster of its own
    #[arg(long, value_delimiter = ',', value_parser = proxies())]
    #[arg(default_value = "socket_lb_all,kube_proxy_iptables")]
    proxy: Vec<Proxy>,
    /// How many specs run at once
    #[arg(long, default_value_t = 12, value_parser = value_parser!(u8).range(1..=32))]
    jobs: u8,
    /// The folder for each spec's output
    #[arg(long, default_value = "target/conformance")]
    out: PathBuf,
    /// Print the specs' names, and run none
    #[arg(long)]
    list: bool,
}

fn proxies() -> impl TypedValueParser<Value = Proxy> {
    let others = [Proxy::Iptables, Proxy::Nftables, Proxy::None];
    let all = [Proxy::PATHS, others].concat();
    let names = all.iter().map(|proxy| &*proxy.name().leak());
    PossibleValuesParser::new(names.collect::<Vec<_>>()).try_map(move |name| {
        let proxy = all.iter().find(|proxy| proxy.name() == name);
        proxy.copied().context("no such proxy")
    })
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    lab::seal();

    let suite = Suite::locate()?;
    let specs = suite.list(&options.focus)?;
    ensure!(
        !specs.is_empty(),
        "no spec has any of {:?} in its name: --list prints them all",
        options.focus
    );
    if options.list {
        specs.iter().for_each(|spec| println!("{spec}"));
        return Ok(ExitCode::SUCCESS);
    }

    let image = Image::mount(&suite.program("agnhost"))?;
    let mut runs = Vec::new();
    for proxy in options.proxy {
        let (name, start) = (proxy.name(), Instant::now());
        let logs = options.out.join(&name);
        fs::create_dir_all(&logs).with_context(|| format!("creating {}", logs.display()))?;
        eprintln!("Running {} specs under {name}", specs.len());
        let config = Config::new(Cni::Bridge, proxy);
        let verdicts = rig::with_cluster(config, &suite, &image, |cluster, client| {
            suite.run_all(&specs, options.jobs, cluster, client, &logs)
        })
        .with_context(|| format!("the run under {name} did not finish"))?;
        eprintln!("{name} took {:.0?}\n", start.elapsed());
        runs.push(Run { proxy, verdicts });
    }

    let report = Report { specs, runs };
    println!("{report}");
    let shortfalls = report.shortfalls();
    for shortfall in &shortfalls {
        println!("FAILED: {shortfall}");
    }
    Ok(ExitCode::from(u8::from(!shortfalls.is_empty())))
}
