//! Every test of the workspace, against the release binary.

use std::env;

use anyhow::Result;

use crate::tally::Tally;
use crate::workspace::Workspace;
use crate::{announce, host, tools, vm};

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

    match guest {
        None => {}
        // Only Debian 12 offers the kernel. CI may not do without it.
        Some(Err(reason)) if env::var_os("CI").is_none() => {
            announce(&format!("Skipping the oldest kernel: {reason:#}"));
            tally.skipped += 1;
        }
        Some(fetched) => {
            let failed_before = tally.failed;
            let check = |()| vm::check_oldest_kernel(workspace, &binaries, &path, &mut tally);
            if let Err(error) = fetched.and_then(check) {
                eprintln!("error: {error:#}");
                tally.failed = tally.failed.max(failed_before + 1);
            }
        }
    }
    tally.finish()
}
