//! Packages from conda-forge, on machines that have micromamba.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{capture, which};

pub fn is_available() -> bool {
    which("micromamba").is_some()
}

/// Creates `prefix` with `packages`, each as `name=version`, and what they depend on.
pub fn install(prefix: &Path, packages: &[String]) -> Result<()> {
    create(prefix, packages, &[])
}

/// Creates `prefix` with `packages` alone.
pub fn install_without_dependencies(prefix: &Path, packages: &[String]) -> Result<()> {
    create(prefix, packages, &["--no-deps"])
}

fn create(prefix: &Path, packages: &[String], flags: &[&str]) -> Result<()> {
    capture(
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet"])
            .args(["--override-channels", "--channel", "conda-forge"])
            .args(flags)
            .arg("--prefix")
            .arg(prefix)
            .args(packages),
    )
    .map(drop)
    .with_context(|| format!("cannot install {} from conda-forge", packages.join(" ")))
}
