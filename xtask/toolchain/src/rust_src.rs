//! The standard library's source. Rust ships no compiled `core` for BPF.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::capture;
use crate::rustc::Rustc;
use crate::{Announce, cache, conda};

const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub enum RustSrc {
    /// Where Cargo looks by itself.
    InSysroot,
    Elsewhere(PathBuf),
}

pub fn ensure(rustc: &Rustc, announce: Announce) -> Result<RustSrc> {
    let entry = format!("rust-src-{}", rustc.release);
    if is_in_sysroot(rustc) {
        return Ok(RustSrc::InSysroot);
    }
    if let Some(dir) = cache::find(&entry) {
        return Ok(RustSrc::Elsewhere(dir.join(LIBRARY)));
    }

    announce("Adding rust-src with rustup");
    let Err(rustup_error) = add_with_rustup(rustc) else {
        return Ok(RustSrc::InSysroot);
    };
    let advice = format!(
        "the kernel programs need the source of Rust {}: run `rustup component add rust-src`, \
         or install your distribution's rust-src package",
        rustc.release
    );
    if !conda::is_available() {
        return Err(rustup_error.context(advice));
    }

    announce("rustup could not add it: fetching rust-src from conda-forge");
    let package = format!("rust-src={}", rustc.release);
    let dir = cache::ensure(&entry, |dir| {
        conda::install_without_dependencies(dir, &[package])
    })
    .context(advice)?;
    Ok(RustSrc::Elsewhere(dir.join(LIBRARY)))
}

fn is_in_sysroot(rustc: &Rustc) -> bool {
    rustc.sysroot.join(LIBRARY).join("Cargo.lock").exists()
}

fn add_with_rustup(rustc: &Rustc) -> Result<()> {
    capture(Command::new("rustup").args(["component", "add", "rust-src"]))?;
    ensure!(is_in_sysroot(rustc), "rustup does not manage this rustc");
    Ok(())
}
