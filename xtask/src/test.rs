//! Every test of the workspace, against the release binary.

use std::env;
use std::ffi::OsStr;

use anyhow::Result;

use crate::progress::announce;
use crate::totals::Totals;
use crate::workspace::{EVERY_TEST, TestBinary, Workspace};
use crate::{host, tools, vm};

/// In the names of tests that mostly wait. An unfiltered run saves them for while the guest is running.
const WAITING: &str = "waiting::";
/// In the names of tests that need a guest. On this machine they are reported as skipped.
const IN_GUEST: &str = "in_guest";
/// Cargo's options that select test binaries start with these.
const TARGET_FLAGS: [&str; 4] = ["--lib", "--bin", "--test", "--doc"];
const FULL_FLAG: &str = "--full";
/// Tells the lab's tests to run their slow cases too.
const FULL_VARIABLE: &str = "EBPF_PROXY_LAB_FULL";

pub fn run(workspace: &Workspace, args: &[String]) -> Result<()> {
    host::require_fit("test")?;
    let is_full = args.iter().any(|arg| arg == FULL_FLAG);
    let args = Vec::from_iter(
        args.iter()
            .map(String::as_str)
            .filter(|arg| *arg != FULL_FLAG),
    );
    let mut needs = vec![tools::NETWORK, tools::CLUSTER, tools::DEPLOY, tools::GUEST];
    needs.push(tools::API_CLIENT);
    needs.extend(is_full.then_some(tools::API_CLIENT_FULL));
    let only_prepares = args.contains(&"--no-run");
    // A filter asks for some tests quickly, so it boots no guest.
    let wants_guest = args.len() == usize::from(only_prepares);
    let ((path, guest), binaries) = tools::overlap(
        || {
            Ok((
                tools::provide(&needs)?,
                wants_guest.then(vm::fetch_oldest_kernel),
            ))
        },
        || workspace.build_tests(),
    )?;
    if only_prepares {
        return Ok(());
    }

    announce("Running the tests");
    let cargo_test = |args: &[&str]| {
        let cargos = || args.iter().take_while(|arg| **arg != "--");
        let names_targets =
            cargos().any(|arg| TARGET_FLAGS.iter().any(|flag| arg.starts_with(flag)));
        let mut totals = Totals::default();
        let status = totals.watch(
            workspace
                .cargo_release("test")
                .arg("--no-fail-fast")
                .args(if names_targets { &[][..] } else { &EVERY_TEST })
                .args(args)
                .env("PATH", &path)
                .envs(is_full.then_some((FULL_VARIABLE, "1")))
                .env("EBPF_PROXY_BIN", workspace.agent()),
        )?;
        totals.note_outcome(status.success());
        anyhow::Ok(totals)
    };
    let Some(fetched) = guest else {
        return cargo_test(&args)?.finish();
    };

    let mut first_round = vec!["--", "--skip", WAITING];
    if is_full {
        first_round.extend(["--skip", IN_GUEST]);
    }
    let mut totals = cargo_test(&first_round)?;
    totals += cargo_test(&["--doc"])?;
    let (waited, booted) = tools::overlap(
        || cargo_test(&["--", WAITING]),
        || Ok(on_oldest_kernel(workspace, &binaries, &path, fetched)),
    )?;
    totals += waited;
    totals += booted;
    if is_full {
        totals += vm::run_slow_tests(workspace, &binaries);
    }
    totals.finish()
}

fn on_oldest_kernel(
    workspace: &Workspace,
    binaries: &[TestBinary],
    path: &OsStr,
    fetched: Result<()>,
) -> Totals {
    let mut totals = Totals::default();
    match fetched {
        // Only Debian 12 offers the kernel. CI may not do without it.
        Err(reason) if env::var_os("CI").is_none() => {
            announce(&format!("Skipping the oldest kernel: {reason:#}"));
            totals.skipped += 1;
        }
        fetched => {
            let check = |()| vm::check_oldest_kernel(workspace, binaries, path, &mut totals);
            if let Err(error) = fetched.and_then(check) {
                eprintln!("error: {error:#}");
                totals.note_outcome(false);
            }
        }
    }
    totals
}
