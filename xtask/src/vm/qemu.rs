//! QEMU: the machine's own, or Debian's unpacked into the cache.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toolchain::cache;
use toolchain::process::which;

use crate::arch::Arch;
use crate::progress::announce;
use crate::tools::apt;

pub struct Qemu {
    arch: Arch,
    /// Installing the package could replace or remove the machine's other QEMU packages.
    unpacked: Option<PathBuf>,
}

impl Qemu {
    pub fn fetch(arch: Arch) -> Result<Self> {
        let mut qemu = Self {
            arch,
            unpacked: None,
        };
        if which(&qemu.program()).is_some() {
            return Ok(qemu);
        }
        ensure!(apt::is_available(), "{} is not on PATH", qemu.program());
        let (entry, package) = match arch {
            Arch::Amd64 => ("qemu", "qemu-system-x86"),
            Arch::Arm64 => ("qemu-arm64", "qemu-system-arm"),
        };
        let dir = cache::ensure(entry, |dir| {
            announce(&format!("Unpacking Debian's {package}"));
            apt::unpack(dir, &apt::with_missing_dependencies(package)?)
        });
        qemu.unpacked = Some(dir.context("cannot fetch QEMU")?);
        Ok(qemu)
    }

    /// QEMU, as a command that is stopped after `seconds`. Each of `serial_ports` is the value
    /// of a `-chardev` option, and the guest knows them as ttyS0, ttyS1 and so on.
    pub fn command(&self, seconds: u64, serial_ports: &[&str]) -> Result<Command> {
        let mut command = self.launcher(seconds)?;
        let (machine, processor, serial) = match self.arch {
            // Programs may use any x86-64-v2 instruction. AVX is slow to emulate.
            Arch::Amd64 => ("pc", "Nehalem,+rdrand", "isa-serial"),
            // A common server core. It has no pointer authentication, which is slow to emulate.
            Arch::Arm64 => ("virt", "neoverse-n1", "pci-serial"),
        };
        command.args(["-machine", machine, "-cpu", processor]);
        if !self.arch.is_native() {
            // Its clock counts 2 ns an instruction. Otherwise this slow guest would miss the
            // tests' deadlines whenever this machine is busy.
            command.args(["-icount", "shift=1"]);
        }
        for (index, port) in serial_ports.iter().enumerate() {
            command.args(["-chardev", &format!("{port},id=tty{index}")]);
            command.args(["-device", &format!("{serial},chardev=tty{index}")]);
        }
        Ok(command)
    }

    fn program(&self) -> String {
        format!("qemu-system-{}", self.arch.machine())
    }

    fn launcher(&self, seconds: u64) -> Result<Command> {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--kill-after=10", &seconds.to_string()]);
        let Some(dir) = &self.unpacked else {
            command.arg(self.program());
            return Ok(command);
        };
        let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|l| dir.join(l));
        command
            .env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
            .env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?)
            .arg(dir.join("usr/bin").join(self.program()));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(dir.join(firmware));
        }
        Ok(command)
    }
}
