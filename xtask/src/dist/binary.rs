//! A static binary for one architecture.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toolchain::{cache, process};

use crate::arch::Arch;
use crate::cross;
use crate::progress::announce;
use crate::tools::catalog::Catalog;
use crate::workspace::Workspace;

#[derive(Clone, Copy, PartialEq)]
pub struct Program {
    pub package: &'static str,
    pub name: &'static str,
}

pub const AGENT: Program = Program {
    package: "proxy-userspace",
    name: "ebpf-proxy",
};
pub const PLUGIN: Program = Program {
    package: "proxy-console",
    name: "kubectl-ebpf_proxy",
};

pub struct Binary {
    pub program: Program,
    pub arch: Arch,
    pub path: PathBuf,
    pub glibc: Glibc,
    /// The version of GCC's support library.
    pub libgcc: String,
}

#[derive(Debug, PartialEq)]
pub struct Glibc {
    pub version: String,
    /// The version is that of Debian's package, which tells what has been fixed in it.
    pub is_debians: bool,
}

impl Binary {
    pub fn build(workspace: &Workspace, program: Program, arch: Arch) -> Result<Self> {
        workspace.kernel_programs()?;
        cross::prepare(arch)?;
        let mut cargo = workspace.cargo("rustc");
        // Naming the target keeps the flag from macros, which cannot be linked statically.
        cross::set_target(&mut cargo, arch);
        cargo
            .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
            .args(["--locked", "--profile", "dist"])
            .args(["--package", program.package, "--bin", program.name, "--"]);

        let glibc = if arch.is_native() {
            Glibc::read(&cross::c_library(arch, "libc.so.6")?)?
        } else {
            let (dir, triplet) = (fetch_glibc(arch)?, arch.gnu_triplet());
            let archives = dir.join("usr/lib").join(&triplet);
            cargo.arg(format!("-Clink-arg=-B{}", archives.display()));
            Glibc::read(&dir.join("lib").join(triplet).join("libc.so.6"))?
        };
        // Cargo doesn't watch the C library, but it links again when an argument changes.
        cargo.arg(format!("--cfg=glibc={:?}", glibc.version));

        announce(&format!("Building a static {} for {arch}", program.name));
        process::run(&mut cargo)?;
        let target_dir = workspace.target_dir.join(arch.rust_target());
        let path = target_dir.join("dist").join(program.name);
        // GCC keeps it in a folder that is named after its version.
        let libgcc = cross::c_library(arch, "libgcc.a")?;
        let libgcc = libgcc.iter().nth_back(1).context("libgcc has no folder")?;
        Ok(Self {
            program,
            arch,
            path,
            glibc,
            libgcc: libgcc.to_string_lossy().into_owned(),
        })
    }
}

/// The C library that comes with Debian's cross compiler gets no security updates. This one does.
fn fetch_glibc(arch: Arch) -> Result<PathBuf> {
    cache::ensure(&format!("glibc-{arch}"), |dir| {
        announce(&format!("Unpacking Debian's C library for {arch}"));
        Catalog::fetch(arch)?.unpack(dir, &["libc6", "libc6-dev"])
    })
    .with_context(|| format!("cannot fetch the C library for {arch}"))
}

impl Glibc {
    /// Only the shared library says which version it and its static twin are.
    fn read(shared: &Path) -> Result<Self> {
        let name = shared.display();
        let bytes = fs::read(shared).with_context(|| format!("cannot read {name}"))?;
        Self::parse(&String::from_utf8_lossy(&bytes))
            .with_context(|| format!("{name} does not give a version of glibc"))
    }

    fn parse(text: &str) -> Option<Self> {
        let banner = text.split_once("GNU C Library (")?.1.lines().next()?;
        let (build, release) = banner.split_once(") stable release version ")?;
        let debians = build.strip_prefix("Debian GLIBC ");
        Some(Self {
            version: debians.unwrap_or(release.trim_end_matches('.')).to_owned(),
            is_debians: debians.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glibcs_version_includes_debians_revision() {
        let parse = |build| {
            let text = format!("\0GNU C Library ({build}) stable release version 2.36.\nCopyright");
            Glibc::parse(&text).map(|glibc| (glibc.version, glibc.is_debians))
        };
        assert_eq!(
            parse("Debian GLIBC 2.36-9+deb12u10"),
            Some(("2.36-9+deb12u10".to_owned(), true))
        );
        assert_eq!(parse("GNU libc"), Some(("2.36".to_owned(), false)));
        assert_eq!(Glibc::parse("musl libc (x86_64)"), None);
    }
}
