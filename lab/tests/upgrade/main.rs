//! A node moves from the real release, with pin layout 1, to this build and back, under load.

mod node_under_test;
mod plan;
mod quiet;
mod release;
mod stories;

use std::process::ExitCode;

use anyhow::Result;
use lab::faults::is_full_run;
use lab::{Cni, Proxy};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::plan::Plan;

/// Each story mostly waits, but has a cluster to start.
const SIDE_BY_SIDE: usize = 2;

type Story = fn(&Plan) -> Result<()>;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(SIDE_BY_SIDE);
    let trials = trials();
    if !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        // Cargo may need the network, which the lab lacks.
        if let Err(error) = release::prepare() {
            eprintln!("{error:#}");
            return ExitCode::FAILURE;
        }
        lab::seal();
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trials() -> Vec<Trial> {
    let [all, tc, conntrack] = Proxy::PATHS;
    // Each story with the configurations that the default run gives it.
    let stories: [(&str, Story, &[_]); 4] = [
        (
            "an_upgrade_keeps_every_flow",
            stories::upgrade,
            &[(Cni::Routed, all), (Cni::Bridge, conntrack)],
        ),
        (
            "a_killed_upgrade_is_finished",
            stories::killed_upgrade,
            &[(Cni::Vxlan, tc)],
        ),
        (
            "cleanup_removes_layout_1",
            stories::cleanup,
            &[(Cni::Routed, all)],
        ),
        (
            "a_rollback_keeps_connections",
            stories::rollback,
            &[(Cni::Vxlan, all)],
        ),
    ];
    let mut trials = Vec::new();
    for (name, story, usual) in stories {
        for cni in [Cni::Routed, Cni::Bridge, Cni::Vxlan] {
            let is_wanted = |proxy: &Proxy| is_full_run() || usual.contains(&(cni, *proxy));
            let proxies = Proxy::PATHS.into_iter().filter(is_wanted);
            trials.extend(proxies.map(|proxy| trial(name, story, cni, proxy)));
        }
    }
    trials
}

fn trial(name: &str, story: Story, cni: Cni, proxy: Proxy) -> Trial {
    let name = format!("{}/{}/{name}", cni.name(), proxy.name());
    Trial::ignorable_test(name, move || {
        let Some(release) = &release::binary() else {
            let reason = format!("git has no commit {} here", release::COMMIT);
            return Ok(Completion::ignored_with(reason));
        };
        story(&Plan {
            cni,
            proxy,
            release,
        })
        .map_err(|error| format!("{error:#}"))?;
        Ok(Completion::Completed)
    })
}
