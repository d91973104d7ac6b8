//! Compiling for another architecture than this machine's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toolchain::process::capture;

use crate::arch::Arch;
use crate::progress::announce;
use crate::tools::apt;

/// Installs Rust's standard library and a C compiler for `arch`, where they are missing.
pub fn prepare(arch: Arch) -> Result<()> {
    if arch.is_native() {
        return Ok(());
    }
    let target = arch.rust_target();
    let std = capture(Command::new("rustc").args(["--print=target-libdir", "--target", &target]))?;
    if !Path::new(std.trim_end()).exists() {
        announce(&format!("Adding {target} with rustup"));
        capture(Command::new("rustup").args(["target", "add", &target]))
            .with_context(|| format!("Rust has no standard library for {target}"))?;
    }
    if c_library(arch, "libc.a").is_err() {
        let compiler = format!("gcc-{}", arch.gnu_triplet().replace('_', "-"));
        apt::install(&[&compiler, &format!("libc6-dev-{arch}-cross")])?;
    }
    Ok(())
}

/// Has a Cargo command build for `arch`, in that target's own folder.
pub fn set_target(cargo: &mut Command, arch: Arch) {
    let target = arch.rust_target();
    cargo.args(["--target", &target]);
    if !arch.is_native() {
        let key = target.to_uppercase().replace('-', "_");
        cargo.env(format!("CARGO_TARGET_{key}_LINKER"), c_compiler(arch));
    }
}

/// Where the C compiler for `arch` finds the library file `name`.
pub fn c_library(arch: Arch, name: &str) -> Result<PathBuf> {
    let compiler = c_compiler(arch);
    let found = capture(Command::new(&compiler).arg(format!("-print-file-name={name}")))?;
    let found = PathBuf::from(found.trim_end());
    ensure!(found.is_absolute(), "{compiler} has no {name}");
    Ok(found)
}

fn c_compiler(arch: Arch) -> String {
    if arch.is_native() {
        "cc".to_owned()
    } else {
        format!("{}-gcc", arch.gnu_triplet())
    }
}
