//! bpf-linker. It reads rustc's bitcode, so both must run on the same LLVM.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::process::{capture, cargo, is_executable, which};
use crate::rustc::{Rustc, llvm_library_of};
use crate::{Announce, cache};

const VERSION: &str = "0.13.0";

pub fn ensure(rustc: &Rustc, announce: Announce) -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("BPF_LINKER").map(PathBuf::from) {
        ensure!(
            chosen.is_absolute() && is_executable(&chosen),
            "BPF_LINKER must be the absolute path of a program, and {} is not",
            chosen.display()
        );
        return Ok(chosen);
    }
    if let Some(installed) = which("bpf-linker").filter(|path| has_same_llvm(path, rustc)) {
        return Ok(installed);
    }
    let advice = || {
        format!(
            "cannot set up bpf-linker: install one made for LLVM {} \
             (https://github.com/aya-rs/bpf-linker) and give its path in BPF_LINKER",
            rustc.llvm_major
        )
    };
    let llvm = rustc
        .llvm_library()
        .context("this rustc has no shared LLVM library")
        .with_context(advice)?;
    let entry = format!("bpf-linker-{VERSION}-rust-{}", rustc.release);
    let dir = cache::ensure(&entry, |dir| {
        announce(&format!(
            "Compiling bpf-linker {VERSION} into {} (once, about a minute)",
            dir.display()
        ));
        compile(dir, rustc, &llvm)
    })
    .with_context(advice)?;
    // The toolchain may have moved since the linker was compiled.
    link_llvm(&dir, &llvm).with_context(advice)?;
    Ok(dir.join("bin/bpf-linker"))
}

fn has_same_llvm(linker: &Path, rustc: &Rustc) -> bool {
    let major = &rustc.llvm_major;
    let names = [format!("libLLVM.so.{major}."), format!("libLLVM-{major}.")];
    llvm_library_of(linker)
        .and_then(|path| Some(path.file_name()?.to_str()?.to_owned()))
        .is_some_and(|library| names.iter().any(|name| library.starts_with(name)))
}

/// Compiles against rustc's own LLVM: an exact match that takes no download and no root.
fn compile(dir: &Path, rustc: &Rustc, llvm: &Path) -> Result<()> {
    link_llvm(dir, llvm)?;
    let scratch = dir.join("build");
    capture(
        cargo()
            .args(["install", "bpf-linker", "--locked", "--version", VERSION])
            .args(["--no-default-features", "--features"])
            .arg(format!("llvm-{}", rustc.llvm_major))
            .args(["--target", &rustc.host])
            // Its time is spent in LLVM, so optimising the rest gains nothing.
            .args(["--debug", "--config", "profile.dev.debug=false"])
            .arg("--root")
            .arg(dir)
            .arg("--target-dir")
            .arg(&scratch)
            .env("CARGO_ENCODED_RUSTFLAGS", "")
            .env("LLVM_PREFIX", dir),
    )?;
    Ok(fs::remove_dir_all(scratch)?)
}

/// Offers `llvm` in `dir/lib`, under the names used at link time and at run time.
fn link_llvm(dir: &Path, llvm: &Path) -> Result<()> {
    let lib = dir.join("lib");
    let _lock = cache::lock(&lib, "links")?;
    let soname = llvm.file_name().context("LLVM's path has no file name")?;
    for link in [lib.join("libLLVM.so"), lib.join(soname)] {
        if link.exists() {
            continue;
        }
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        symlink(llvm, &link).with_context(|| format!("cannot create {}", link.display()))?;
    }
    Ok(())
}
