//! Debian's packages for any architecture. They are only unpacked, and apt keeps their lists
//! in a temporary folder, so the system stays as it is.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use toolchain::process::capture;

use super::{Source, Tool, apt};
use crate::arch::Arch;
use crate::progress::announce;

pub struct Catalog {
    arch: Arch,
    state: TempDir,
}

impl Catalog {
    /// Fetches the package lists for `arch` from this machine's sources.
    pub fn fetch(arch: Arch) -> Result<Self> {
        ensure!(
            apt::is_available(),
            "there is no apt-get to fetch Debian's {arch} packages with"
        );
        let state = tempfile::tempdir()?;
        for dir in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(state.path().join(dir))?;
        }
        // Nothing counts as installed.
        fs::write(state.path().join("status"), "")?;
        let catalog = Self { arch, state };
        if let Err(error) = capture(catalog.command("apt-get").arg("update")) {
            announce(&format!("Using the package lists that arrived: {error}"));
        }
        Ok(catalog)
    }

    pub fn names_starting_with(&self, prefix: &str) -> Result<Vec<String>> {
        let names = capture(self.command("apt-cache").args(["pkgnames", prefix]))?;
        Ok(names.lines().map(str::to_owned).collect())
    }

    pub fn unpack(&self, dir: &Path, packages: &[&str]) -> Result<()> {
        self.download_into(dir, &["download"], packages)
    }

    pub fn unpack_with_dependencies(&self, dir: &Path, packages: &[&str]) -> Result<()> {
        let action = ["install", "--download-only", "--no-install-recommends"];
        self.download_into(dir, &action, packages)
    }

    fn download_into(&self, dir: &Path, action: &[&str], packages: &[&str]) -> Result<()> {
        let archives = self.state.path().join("archives");
        capture(
            self.command("apt-get")
                .arg("--yes")
                .args(action)
                .args(packages)
                .current_dir(&archives),
        )?;
        fs::create_dir_all(dir)?;
        for file in fs::read_dir(archives)? {
            let file = file?.path();
            if file.extension().is_some_and(|extension| extension == "deb") {
                let mut dpkg = Command::new("dpkg-deb");
                capture(dpkg.arg("--extract").arg(&file).arg(dir))?;
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let (arch, state) = (self.arch, self.state.path().display());
        let mut command = Command::new(program);
        for setting in [
            format!("APT::Architecture={arch}"),
            format!("APT::Architectures={arch}"),
            format!("Dir::Cache={state}"),
            format!("Dir::State={state}"),
            format!("Dir::State::status={state}/status"),
            // Only package lists, with no translations or application icons.
            "Acquire::Languages=none".to_owned(),
            "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false".to_owned(),
        ] {
            command.args(["-o", &setting]);
        }
        command
    }
}

/// The packages of those `tools` that come from Debian.
pub fn packages_of(tools: &[Tool]) -> impl Iterator<Item = &'static str> {
    tools.iter().filter_map(|tool| match tool.source {
        Source::Debian { package } => Some(package),
        Source::Release(_) => None,
    })
}
