//! Debian's kernels, unpacked, each with what it needs to mount its root.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Context, Result, bail};
use toolchain::cache;
use toolchain::process::capture;

use crate::arch::Arch;
use crate::progress::announce;
use crate::tools;
use crate::tools::catalog::Catalog;

/// What the guest must load before it can see this machine's files.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Series(&'static str);

impl Series {
    /// The oldest supported kernel. It has no tcx, and the strictest verifier.
    pub const OLDEST: Self = Self("6.1");
    /// It has tcx, and nftables tables that are both owned and persistent.
    pub const NEWEST: Self = Self("6.12");
}

impl FromStr for Series {
    type Err = anyhow::Error;

    fn from_str(series: &str) -> Result<Self> {
        match series {
            "6.1" => Ok(Self::OLDEST),
            "6.12" => Ok(Self::NEWEST),
            _ => bail!("--kernel is 6.1 or 6.12, not {series:?}"),
        }
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

pub struct Kernel {
    dir: PathBuf,
}

impl Kernel {
    pub fn fetch(series: Series, arch: Arch) -> Result<Self> {
        let entry = match arch {
            Arch::Amd64 => format!("linux-{series}"),
            Arch::Arm64 => format!("linux-{series}-{arch}"),
        };
        let dir = cache::ensure(&entry, |dir| {
            let catalog = Catalog::fetch(arch)?;
            let release = newest_release(&catalog, series, arch)?;
            announce(&format!("Unpacking Debian's kernel {release}"));
            catalog.unpack(dir, &[&format!("linux-image-{release}"), "busybox-static"])?;
            Self { dir: dir.into() }.arrange(&release)
        })
        .with_context(|| format!("cannot fetch Linux {series} for {arch}"))?;
        Ok(Self { dir })
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join("vmlinuz")
    }

    pub fn busybox(&self) -> PathBuf {
        self.dir.join("bin/busybox")
    }

    /// The guest's `/lib/modules`.
    pub fn modules(&self) -> PathBuf {
        self.dir.join("lib/modules")
    }

    /// Uncompressed modules, whose names sort in the order of loading.
    pub fn boot_modules(&self) -> PathBuf {
        self.dir.join("boot-modules")
    }

    fn arrange(&self, release: &str) -> Result<()> {
        fs::rename(
            self.dir.join(format!("boot/vmlinuz-{release}")),
            self.image(),
        )?;
        // Newer packages keep these under /usr.
        for name in ["bin", "lib"] {
            if !self.dir.join(name).exists() {
                fs::rename(self.dir.join("usr").join(name), self.dir.join(name))?;
            }
        }

        let path = tools::provide(&[tools::GUEST])?;
        let mut depmod = Command::new("depmod");
        capture(
            depmod
                .env("PATH", &path)
                .arg("-b")
                .arg(&self.dir)
                .arg(release),
        )?;
        let plan = capture(
            Command::new("modprobe")
                .env("PATH", &path)
                .args(["--show-depends", "--all", "--set-version", release])
                .arg("--dirname")
                .arg(&self.dir)
                .args(BOOT_MODULES),
        )?;

        fs::create_dir(self.boot_modules())?;
        let mut seen = Vec::new();
        for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            if !seen.contains(&module) {
                self.add_boot_module(seen.len(), Path::new(module.trim_end()), &path)?;
                seen.push(module);
            }
        }
        Ok(())
    }

    fn add_boot_module(&self, position: usize, module: &Path, path: &OsStr) -> Result<()> {
        let name = module.file_name().context("a module has no name")?;
        let copy = self
            .boot_modules()
            .join(format!("{position:02}-{}", name.display()));
        fs::copy(module, &copy)?;
        if copy.extension().is_some_and(|extension| extension == "xz") {
            capture(Command::new("unxz").env("PATH", path).arg(copy))?;
        }
        Ok(())
    }
}

fn newest_release(catalog: &Catalog, series: Series, arch: Arch) -> Result<String> {
    let flavour = match (series, arch) {
        // Pages of 16 KiB show what counts on their usual size.
        (Series::NEWEST, Arch::Arm64) => format!("-{arch}-16k"),
        _ => format!("-{arch}"),
    };
    let packages = catalog.names_starting_with(&format!("linux-image-{series}."))?;
    newest(&packages, &flavour)
        .map(str::to_owned)
        .with_context(|| format!("apt offers no Linux {series} here, as it does on Debian 12"))
}

/// The cloud kernels lack 9p, and the real-time ones are not what nodes run.
fn newest<'a>(packages: &'a [String], flavour: &str) -> Option<&'a str> {
    packages
        .iter()
        .filter_map(|package| package.strip_prefix("linux-image-"))
        .filter(|release| {
            let version = release.strip_suffix(flavour);
            version.is_some_and(|version| version.ends_with(|c: char| c.is_ascii_digit()))
        })
        .max_by_key(|release| {
            let numbers = release.split(|c: char| !c.is_ascii_digit());
            Vec::from_iter(numbers.filter_map(|number| number.parse::<u32>().ok()))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_the_newest_generic_kernel() {
        let packages = [
            "linux-image-6.1.0-9-amd64",
            "linux-image-6.1.0-47-amd64",
            "linux-image-6.1.0-50-cloud-amd64",
            "linux-image-6.1.0-50-rt-amd64",
            "linux-image-6.1.0-50-amd64-dbg",
        ];
        let packages = packages.map(str::to_owned);
        assert_eq!(newest(&packages, "-amd64"), Some("6.1.0-47-amd64"));
    }
}
