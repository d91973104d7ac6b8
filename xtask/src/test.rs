//! Every test of the workspace, against the release binary.

use std::env;
use std::ffi::OsStr;

use anyhow::Result;

use crate::tally::Tally;
use crate::workspace::{TestBinary, Workspace};
use crate::{announce, host, tools, vm};

/// In the names of tests that mostly wait. A full run saves them for while the guest is running.
const WAITING: &str = "waiting::";

pub fn run(workspace: &Workspace, args: &[String]) -> Result<()> {
    host::require_fit("test")?;
    let needs = [tools::NETWORK, tools::CLUSTER, tools::DEPLOY, tools::GUEST];
    let only_prepares = args.iter().any(|arg| arg == "--no-run");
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
        let mut tally = Tally::default();
        let status = tally.watch(
            workspace
                .cargo_release("test")
                .arg("--no-fail-fast")
                .args(args)
                .env("PATH", &path)
                .env("EBPF_PROXY_BIN", workspace.agent()),
        )?;
        tally.note_outcome(status.success());
        anyhow::Ok(tally)
    };
    let Some(fetched) = guest else {
        return cargo_test(&Vec::from_iter(args.iter().map(String::as_str)))?.finish();
    };

    let mut tally = cargo_test(&["--", "--skip", WAITING])?;
    let (waited, booted) = tools::overlap(
        || cargo_test(&["--tests", "--", WAITING]),
        || Ok(on_oldest_kernel(workspace, &binaries, &path, fetched)),
    )?;
    tally += waited;
    tally += booted;
    tally.finish()
}

fn on_oldest_kernel(
    workspace: &Workspace,
    binaries: &[TestBinary],
    path: &OsStr,
    fetched: Result<()>,
) -> Tally {
    let mut tally = Tally::default();
    match fetched {
        // Only Debian 12 offers the kernel. CI may not do without it.
        Err(reason) if env::var_os("CI").is_none() => {
            announce(&format!("Skipping the oldest kernel: {reason:#}"));
            tally.skipped += 1;
        }
        fetched => {
            let check = |()| vm::check_oldest_kernel(workspace, binaries, path, &mut tally);
            if let Err(error) = fetched.and_then(check) {
                eprintln!("error: {error:#}");
                tally.note_outcome(false);
            }
        }
    }
    tally
}
