//! Seeded random clusters under this proxy and under the real kube-proxy, which must look the same.
//!
//! `DIFFERENTIAL_PROBES` sets the least number of probes on each pod network, and
//! `DIFFERENTIAL_SEED` the first seed. A story gives one node all three paths, one the tc and
//! conntrack paths, and one conntrack alone. `EBPF_PROXY_LAB_FULL=1` plays more seeds, and adds
//! stories with each of those settings on every node.

mod compare;
mod observers;
mod random;
mod sample;
mod side;
mod surroundings;
mod tolerated;
mod twins;
mod uplink;

use std::env;
use std::process::ExitCode;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use lab::faults::is_full_run;
use lab::{Cni, Launch, Policy, Proxy, Spec};
use libtest_mimic::{Arguments, Trial};

use crate::compare::Report;
use crate::twins::{Fault, Story, Twins};

/// A seed makes 432.
const QUICK_PROBES: u64 = 400;
const FULL_PROBES: u64 = 1200;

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

    let mut trials = Vec::new();
    for (cni, seed) in FIRST_SEEDS {
        let mixed = trial(cni, "agrees_with_kube_proxy", move |twins| {
            agree(twins, seed, None)
        });
        trials.push(mixed.with_ignored_flag(cni == Cni::Bridge && !is_full_run()));
        let uniform = Proxy::PATHS.into_iter().filter(|_| is_full_run());
        for (proxy, seed) in uniform.zip((seed + 100..).step_by(100)) {
            let name = format!("{}/agrees_with_kube_proxy", proxy.name());
            trials.push(trial(cni, &name, move |twins| {
                agree(twins, seed, Some(proxy))
            }));
        }
    }
    let in_full = is_full_run().then_some(("other_surroundings", Fault::NoSurroundings));
    trials.extend(FAULTS.into_iter().chain(in_full).map(|(name, fault)| {
        trial(Cni::Routed, &format!("catches_{name}"), move |twins| {
            catch(twins, fault)
        })
    }));
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Trials in a row on one pod network share their clusters.
fn trial(cni: Cni, name: &str, test: impl FnOnce(&Twins) -> Result<()> + Send + 'static) -> Trial {
    static RUNNING: Mutex<Option<Twins>> = Mutex::new(None);
    let run = move || {
        let mut running = RUNNING.lock().map_err(|_| anyhow!("a trial panicked"))?;
        let reusable = running.take().filter(|twins| twins.cni() == cni);
        let twins = reusable.map_or_else(|| Twins::start(cni), Ok)?;
        // A story that fails may leave its surroundings in place.
        test(&twins).map(|()| *running = Some(twins))
    };
    Trial::test(format!("{}/{name}", cni.name()), move || {
        run().map_err(|error| format!("{error:#}").into())
    })
}

fn agree(twins: &Twins, first_seed: u64, proxy: Option<Proxy>) -> Result<()> {
    let usual = if is_full_run() {
        FULL_PROBES
    } else {
        QUICK_PROBES
    };
    let wanted = setting("DIFFERENTIAL_PROBES", usual)?;
    let mut seed = setting("DIFFERENTIAL_SEED", first_seed)?;
    let mut report = Report::default();
    while report.probes < wanted && report.differences.is_empty() {
        twins.play(
            Story {
                seed,
                proxy,
                fault: None,
            },
            &mut report,
        )?;
        seed += 1;
    }
    ensure!(
        report.differences.is_empty(),
        "{report}{}",
        twins.drop_counts()?
    );
    // Two dead clusters would agree too.
    ensure!(report.saw_every_outcome(), "too little variety: {report}");
    ensure!(
        report.observed_differences.is_empty() && report.observed_same > report.probes,
        "{report}"
    );
    print!("{report} ");
    Ok(())
}

/// The seed is one that `agree` passes, so the fault is what makes the difference.
fn catch(twins: &Twins, fault: Fault) -> Result<()> {
    let [.., (_, seed)] = FIRST_SEEDS;
    let mut report = Report::default();
    twins.play(
        Story {
            seed,
            proxy: None,
            fault: Some(fault),
        },
        &mut report,
    )?;
    ensure!(!report.differences.is_empty(), "it went unseen: {report}");
    // An observer shares kube-proxy's surroundings.
    ensure!(
        matches!(fault, Fault::NoSurroundings) == report.observed_differences.is_empty(),
        "the observers got it wrong: {report}"
    );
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
