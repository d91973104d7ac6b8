//! Builds the kernel programs, and names the object in `PROXY_EBPF_OBJECT`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use toolchain::{KernelPrograms, SOURCES};

fn main() -> ExitCode {
    let Err(error) = build() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn build() -> Result<()> {
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").context("no manifest folder")?);
    let workspace = package.parent().context("no workspace")?;
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("no output folder")?);

    for source in SOURCES {
        // An absolute path would go on naming the old checkout after a move or a copy.
        println!("cargo::rerun-if-changed=../{source}");
    }
    println!("cargo::rerun-if-env-changed=BPF_LINKER");

    let object = out_dir.join("proxy-ebpf.o");
    KernelPrograms::prepare(workspace, target_dir(&out_dir), announce)?.build(&object)?;
    println!("cargo::rustc-env=PROXY_EBPF_OBJECT={}", object.display());
    Ok(())
}

/// Cargo does not name its target folder, but it leaves this file at the top of it.
fn target_dir(out_dir: &Path) -> &Path {
    // TARGET_DIR/[TRIPLE/]PROFILE/build/PACKAGE/out
    let mut candidates = out_dir.ancestors().skip(4).take(2);
    candidates
        .find(|dir| dir.join(".rustc_info.json").exists())
        .or_else(|| out_dir.ancestors().nth(4))
        .unwrap_or(out_dir)
}

/// A warning is the only thing that Cargo shows of a build script that succeeds.
fn announce(step: &str) {
    println!("cargo::warning={step}");
}
