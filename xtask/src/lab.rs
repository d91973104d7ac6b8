//! The tasks that are programs of the lab: demo, bench and chaos.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::host;
use crate::tools::{self, Tool};
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace, task: &str, args: &[String], needs: &[&[Tool]]) -> Result<()> {
    host::require_fit(task)?;
    let (path, ()) = tools::overlap(
        || tools::provide(needs),
        || workspace.build_binaries(&["ebpf-proxy", task]),
    )?;

    // Replacing this process leaves Ctrl-C, clean-up and the exit status to the lab.
    let error = Command::new(workspace.release_binary(task))
        .args(args.strip_prefix(&["--".to_owned()]).unwrap_or(args))
        .env("PATH", path)
        .env("EBPF_PROXY_BIN", workspace.agent())
        .exec();
    Err(error).with_context(|| format!("cannot run the lab's {task} program"))
}
