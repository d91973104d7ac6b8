//! QEMU: the machine's own, or Debian's unpacked into the cache.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toolchain::cache;
use toolchain::process::which;

use crate::progress::announce;
use crate::tools::apt;

const PROGRAM: &str = "qemu-system-x86_64";

pub enum Qemu {
    Installed,
    /// Installing the package could replace or remove the machine's other QEMU packages.
    Unpacked(PathBuf),
}

impl Qemu {
    pub fn fetch() -> Result<Self> {
        if which(PROGRAM).is_some() {
            return Ok(Self::Installed);
        }
        ensure!(apt::is_available(), "{PROGRAM} is not on PATH");
        cache::ensure("qemu", |dir| {
            announce("Unpacking Debian's QEMU");
            apt::unpack(dir, &apt::with_missing_dependencies("qemu-system-x86")?)
        })
        .map(Self::Unpacked)
        .context("cannot fetch QEMU")
    }

    /// QEMU, as a command that is stopped after `seconds`.
    pub fn command(&self, seconds: u64) -> Result<Command> {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--kill-after=10", &seconds.to_string()]);
        let Self::Unpacked(dir) = self else {
            command.arg(PROGRAM);
            return Ok(command);
        };
        let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|l| dir.join(l));
        command
            .env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
            .env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?)
            .arg(dir.join("usr/bin").join(PROGRAM));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(dir.join(firmware));
        }
        Ok(command)
    }
}
