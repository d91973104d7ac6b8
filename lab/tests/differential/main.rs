//! Seeded random clusters under this proxy and under the real kube-proxy, which must look the same.
//!
//! `DIFFERENTIAL_PROBES` sets the least number of probes on each pod network, and
//! `DIFFERENTIAL_SEED` the first seed.

mod compare;
mod random;
mod sample;
mod tolerated;
mod twins;

use std::env;
use std::process::ExitCode;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{Cni, Launch, Policy, Spec};
use libtest_mimic::{Arguments, Trial};

use crate::compare::Report;
use crate::twins::{Fault, Twins};

const QUICK_PROBES: u64 = 400;

/// Each pod network has seeds of its own. kube-proxy can't serve a bridge without br_netfilter.
const FIRST_SEEDS: [(Cni, u64); 3] = [(Cni::Bridge, 1000), (Cni::Vxlan, 2000), (Cni::Routed, 3000)];

const FAULTS: [(&str, Fault); 3] = [
    ("a_wrong_source_address", Fault::Flags(masquerade_all)),
    ("a_missing_backend", Fault::Service(withhold_an_endpoint)),
    (
        "a_wrong_traffic_policy",
        Fault::Service(swap_external_policy),
    ),
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    if !arguments.list {
        lab::seal();
    }
    arguments.test_threads = Some(1);

    let agreements = FIRST_SEEDS.map(|(cni, seed)| {
        trial(cni, "agrees_with_kube_proxy", move |twins| {
            agree(twins, seed)
        })
    });
    let catches = FAULTS.map(|(name, fault)| {
        trial(Cni::Routed, &format!("catches_{name}"), move |twins| {
            catch(twins, fault)
        })
    });
    libtest_mimic::run(&arguments, agreements.into_iter().chain(catches).collect()).exit_code()
}

/// Trials in a row on one pod network share their clusters.
fn trial(cni: Cni, name: &str, test: impl FnOnce(&Twins) -> Result<()> + Send + 'static) -> Trial {
    static RUNNING: Mutex<Option<Twins>> = Mutex::new(None);
    let run = move || {
        let mut running = RUNNING.lock().map_err(|_| anyhow!("a trial panicked"))?;
        let reusable = running.take().filter(|twins| twins.cni() == cni);
        let twins = reusable.map_or_else(|| Twins::start(cni), Ok)?;
        test(running.insert(twins))
    };
    Trial::test(format!("{}/{name}", cni.name()), move || {
        run().map_err(|error| format!("{error:#}").into())
    })
}

fn agree(twins: &Twins, first_seed: u64) -> Result<()> {
    let wanted = setting("DIFFERENTIAL_PROBES", QUICK_PROBES)?;
    let mut seed = setting("DIFFERENTIAL_SEED", first_seed)?;
    let mut report = Report::default();
    while report.probes < wanted && report.differences.is_empty() {
        twins.play(seed, None, &mut report)?;
        seed += 1;
    }
    ensure!(
        report.differences.is_empty(),
        "{report}{}",
        twins.drop_counts()?
    );
    // Two dead clusters would agree too.
    ensure!(report.saw_every_outcome(), "too little variety: {report}");
    print!("{report} ");
    Ok(())
}

/// The seed is one that `agree` passes, so the fault is what makes the difference.
fn catch(twins: &Twins, fault: Fault) -> Result<()> {
    let [.., (_, seed)] = FIRST_SEEDS;
    let mut report = Report::default();
    twins.play(seed, Some(fault), &mut report)?;
    ensure!(!report.differences.is_empty(), "it went unseen: {report}");
    Ok(())
}

fn masquerade_all(launch: &mut Launch) {
    launch.flags.push("--masquerade-all".into());
}

fn withhold_an_endpoint(spec: &mut Spec) {
    if spec.endpoints.len() > 2 {
        spec.endpoints.pop();
    }
}

fn swap_external_policy(spec: &mut Spec) {
    spec.external_policy = match spec.external_policy {
        Policy::Cluster => Policy::Local,
        Policy::Local => Policy::Cluster,
    };
}

fn setting(variable: &str, default: u64) -> Result<u64> {
    env::var(variable).map_or(Ok(default), |text| {
        text.parse()
            .with_context(|| format!("{variable}={text:?} is not a number"))
    })
}
