//! Cargo, pointed at the BPF target.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{cargo, run};
use crate::rust_src::{self, RustSrc};
use crate::rustc::Rustc;
use crate::{Announce, cache, linker};

/// What the object is made from, relative to the workspace.
pub const SOURCES: [&str; 4] = ["proxy-ebpf", "proxy-common", "Cargo.toml", "Cargo.lock"];

pub const PACKAGE: &str = "proxy-ebpf";
const PROFILE: &str = "bpf";
pub const TARGET: &str = "bpfel-unknown-none";

/// The `proxy-ebpf` crate with everything that compiling it takes.
pub struct KernelPrograms {
    workspace: PathBuf,
    target_dir: PathBuf,
    rust_src: RustSrc,
    linker: PathBuf,
}

impl KernelPrograms {
    /// Finds the tools, and sets up the missing ones.
    ///
    /// Work goes into a folder of its own in `target_dir`. An enclosing Cargo
    /// holds no lock there, and all of its profiles share one compiled `core`.
    pub fn prepare(workspace: &Path, target_dir: &Path, announce: Announce) -> Result<Self> {
        let rustc = Rustc::detect()?;
        Ok(Self {
            workspace: workspace.to_owned(),
            target_dir: target_dir.join("kernel-programs"),
            rust_src: rust_src::ensure(&rustc, announce)?,
            linker: linker::ensure(&rustc, announce)?,
        })
    }

    /// Builds the object and copies it to `destination`.
    pub fn build(&self, destination: &Path) -> Result<()> {
        // Cargo's own lock ends before the copy, when another build could replace the file.
        let _lock = cache::lock(&self.target_dir, "object")?;
        run(&mut self.cargo("build")).context("the kernel programs did not compile")?;
        let object = self.target_dir.join(TARGET).join(PROFILE).join(PACKAGE);
        fs::copy(&object, destination)
            .map(drop)
            .with_context(|| format!("cannot write {}", destination.display()))
    }

    /// Runs Clippy for the BPF target. A warning is an error.
    pub fn lint(&self) -> Result<()> {
        run(self.cargo("clippy").args(["--", "-D", "warnings"]))
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let linker = format!("-Clinker={}", self.linker.display());
        let rustflags = [
            // Fetching atomics need v3. Linux 6.1 does not know v4.
            "-Ctarget-cpu=v3",
            "-Clink-arg=--btf",
            // Otherwise even three bytes of padding are zeroed by a call to a loop.
            "-Clink-arg=--disable-expand-memcpy-in-order",
            &linker,
        ];
        let mut command = cargo();
        command
            .current_dir(&self.workspace)
            .args([subcommand, "--locked", "--package", PACKAGE, "--bins"])
            .args(["--profile", PROFILE, "--target", TARGET])
            .arg("--target-dir")
            .arg(&self.target_dir)
            .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
            // Compiling `core` is unstable, and this variable lets stable Rust do it.
            .arg("-Zbuild-std=core")
            .env("RUSTC_BOOTSTRAP", "1");
        if let RustSrc::Elsewhere(library) = &self.rust_src {
            // Cargo has no other way to name the source, short of writing into the toolchain.
            command.env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
        }
        command
    }
}
