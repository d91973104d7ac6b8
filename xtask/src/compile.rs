//! The tasks that only compile.

use anyhow::{Context, Result};
use toolchain::process::run;

use crate::progress::announce;
use crate::workspace::Workspace;

pub fn kernel_programs(workspace: &Workspace) -> Result<()> {
    let programs = workspace.kernel_programs()?;
    let object = workspace.target_dir.join("proxy-ebpf.o");
    announce("Building the kernel programs");
    programs.build(&object)?;
    announce(&format!("Built {}", object.display()));
    Ok(())
}

pub fn agent(workspace: &Workspace) -> Result<()> {
    workspace.build_binaries(&["ebpf-proxy"])?;
    announce(&format!("Built {}", workspace.agent().display()));
    Ok(())
}

pub fn lint(workspace: &Workspace) -> Result<()> {
    announce("Checking the formatting");
    run(workspace.cargo("fmt").args(["--all", "--check"]))
        .context("the formatting is off: run `cargo fmt --all`")?;

    let programs = workspace.kernel_programs()?;
    announce("Running Clippy on the kernel programs");
    programs.lint()?;

    announce("Running Clippy on everything else");
    // The first selection has the unit tests, and the second the tests that need root.
    for targets in [&["--all-targets"][..], &["--test", "*"]] {
        run(workspace
            .cargo_release("clippy")
            .arg("--keep-going")
            .args(targets)
            .args(["--", "-D", "warnings"]))?;
    }
    Ok(())
}
