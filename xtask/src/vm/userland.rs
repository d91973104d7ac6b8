//! Debian's programs for a guest that can't run this machine's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use toolchain::cache;
use toolchain::process::capture;

use crate::arch::Arch;
use crate::digest::sha256;
use crate::progress::announce;
use crate::tools::catalog::{self, Catalog};
use crate::tools::{GUEST, IN_GUEST, NETWORK};

/// The guest's `PATH`.
pub const PATH: &str = "/usr/sbin:/usr/bin";
/// What any Debian machine has, so that no list of tools names it.
const BASE: [&str; 7] = [
    "coreutils",
    "dash",
    "grep",
    "mount",
    "procps",
    "sed",
    "util-linux",
];

/// Returns a folder whose `bin`, `sbin` and `lib` take the place of those in `/usr`.
pub fn fetch(arch: Arch) -> Result<PathBuf> {
    let tools = [NETWORK, GUEST, IN_GUEST].into_iter();
    let packages = Vec::from_iter(tools.flat_map(catalog::packages_of).chain(BASE));
    let list = sha256(packages.join(" ").as_bytes());
    let dir = cache::ensure(&format!("userland-{arch}-{}", &list[..8]), |dir| {
        announce(&format!("Unpacking Debian's programs for {arch}"));
        Catalog::fetch(arch)?.unpack_with_dependencies(dir, &packages)?;
        arrange(dir)
    })
    .with_context(|| format!("cannot fetch the programs of an {arch} guest"))?;
    Ok(dir.join("usr"))
}

/// Does what installing the packages would have done.
fn arrange(dir: &Path) -> Result<()> {
    let merge = ["--archive", "--link", "--remove-destination"];
    capture(
        Command::new("cp")
            .args(merge)
            .args(["bin", "sbin", "lib", "usr/"])
            .current_dir(dir),
    )?;
    for program in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            let link = dir.join(format!("usr/sbin/{program}{suffix}"));
            symlink("xtables-nft-multi", link)?;
        }
    }
    // The guest mounts its kernel's modules here.
    Ok(fs::create_dir_all(dir.join("usr/lib/modules"))?)
}
