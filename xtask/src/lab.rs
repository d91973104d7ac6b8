//! The tasks that are programs of the lab, such as demo, bench and chaos.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools::{self, Tool};
use crate::workspace::Workspace;
use crate::{dist, host};

const QUICK: [&str; 3] = ["--quick", "--help", "-h"];

pub fn run(workspace: &Workspace, task: &str, args: &[String], needs: &[&[Tool]]) -> Result<()> {
    host::require_fit(task)?;
    // Figures are of the binary that is shipped, which takes minutes longer to build.
    let is_shipped = task == "bench" && !args.iter().any(|arg| QUICK.contains(&arg.as_str()));
    let build = || {
        if is_shipped {
            workspace.build_binaries(&[task])?;
            dist::build_static(workspace)
        } else {
            workspace.build_binaries(&["ebpf-proxy", task])?;
            Ok(workspace.agent())
        }
    };
    let (path, agent) = tools::overlap(|| tools::provide(needs), build)?;
    become_program(workspace, task, args, |command| {
        command.env("PATH", path).env("EBPF_PROXY_BIN", agent)
    })
}

/// Replaces this process, which leaves Ctrl-C, clean-up and the exit status to the lab.
pub fn become_program(
    workspace: &Workspace,
    task: &str,
    args: &[String],
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<()> {
    let error = configure(&mut Command::new(workspace.release_binary(task)))
        .args(args.strip_prefix(&["--".to_owned()]).unwrap_or(args))
        .exec();
    Err(error).with_context(|| format!("cannot run the lab's {task} program"))
}
