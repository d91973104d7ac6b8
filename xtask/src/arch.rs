//! The processor architectures that ebpf-proxy is built for.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    /// This machine's.
    pub fn native() -> Result<Self> {
        std::env::consts::ARCH.parse()
    }

    pub fn is_native(self) -> bool {
        self.machine() == std::env::consts::ARCH
    }

    /// As Debian, Go and container images name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As `uname`, compilers and QEMU name it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// Debian's name for its library folders, and the prefix of its C compiler.
    pub fn gnu_triplet(self) -> String {
        format!("{}-linux-gnu", self.machine())
    }
}

impl FromStr for Arch {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |arch: &Self| [arch.name(), arch.machine()].contains(&name);
        let Some(arch) = Self::ALL.into_iter().find(is_named) else {
            bail!("the architecture must be amd64 or arm64, not {name:?}");
        };
        Ok(arch)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
