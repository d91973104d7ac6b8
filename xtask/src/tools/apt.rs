//! Debian packages: installed, or only unpacked into a folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use toolchain::process::{capture, which};

use crate::progress::announce;

/// Packages that come with a service, and its name. The lab runs its own copies.
const SERVICES: [(&str, &str); 3] = [
    ("etcd-server", "etcd"),
    ("redis-server", "redis-server"),
    ("nginx-light", "nginx"),
];

pub fn is_available() -> bool {
    which("apt-get").is_some()
}

/// Installs `packages`, and leaves none of their services running.
pub fn install(packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    ensure!(
        is_available(),
        "programs are missing and there is no apt-get: install your system's packages for {names}"
    );
    announce(&format!("Installing with apt: {names}"));
    refresh();
    capture(
        apt_get()
            .args(["install", "--yes", "--no-install-recommends", "--no-remove"])
            .args(packages)
            .env("DEBIAN_FRONTEND", "noninteractive")
            // These keep systemd and SysV init from starting what is installed.
            .env("SYSTEMD_OFFLINE", "1")
            .env("RUNLEVEL", "1"),
    )
    .with_context(|| format!("cannot install {names}"))?;

    let runs_systemd = Path::new("/run/systemd/system").exists();
    for (package, service) in SERVICES {
        if runs_systemd && packages.contains(&package) {
            capture(Command::new("systemctl").args(["disable", "--now", service]))?;
        }
    }
    Ok(())
}

/// Unpacks `packages` into `dir`, without their dependencies. The system stays as it is.
pub fn unpack(dir: &Path, packages: &[String]) -> Result<()> {
    refresh();
    let downloads = dir.join("downloads");
    fs::create_dir_all(&downloads)?;
    capture(
        apt_get()
            .arg("download")
            .args(packages)
            .current_dir(&downloads),
    )?;
    for archive in fs::read_dir(&downloads)? {
        let archive = archive?.path();
        capture(
            Command::new("dpkg-deb")
                .arg("--extract")
                .arg(archive)
                .arg(dir),
        )?;
    }
    Ok(fs::remove_dir_all(downloads)?)
}

/// Downloads the source of `package` into `dir`, from this machine's Debian mirrors, and returns
/// its makers' archive. The lists of source packages go there too, so the system stays as it is.
pub fn download_source(dir: &Path, package: &str) -> Result<PathBuf> {
    refresh();
    let mirrors = capture(
        apt_get()
            .args(["indextargets", "--format"])
            .arg("deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)")
            .args(["Origin: Debian", "Created-By: Packages"]),
    )
    .ok()
    .filter(|mirrors| !mirrors.trim().is_empty())
    .with_context(|| format!("the source of {package} comes from Debian, which apt lacks here"))?;
    fs::write(dir.join("sources.list"), mirrors)?;
    fs::create_dir_all(dir.join("lists/partial"))?;
    let places = [
        ("Etc::SourceList", "sources.list"),
        ("Etc::SourceParts", "none"),
        ("State::Lists", "lists"),
        ("Cache", "."),
    ];
    let options = places.map(|(name, path)| format!("-oDir::{name}={}", dir.join(path).display()));
    for task in [&["update"][..], &["source", "--download-only", package]] {
        capture(apt_get().args(&options).args(task).current_dir(dir))?;
    }
    fs::read_dir(dir)?
        .filter_map(|entry| Some(entry.ok()?.path()))
        .find(|file| file.to_string_lossy().contains(".orig.tar."))
        .with_context(|| format!("the source of {package} has no original archive"))
}

/// `package` and those of its dependencies that this machine lacks, each as `name=version`.
pub fn with_missing_dependencies(package: &str) -> Result<Vec<String>> {
    refresh();
    let plan = capture(
        apt_get()
            .args(["install", "--simulate", "--reinstall"])
            .args(["--no-install-recommends", package]),
    )?;
    Ok(plan.lines().filter_map(planned_package).collect())
}

/// Reads `Inst NAME [OLD VERSION] (VERSION ORIGIN [ARCH])`.
fn planned_package(line: &str) -> Option<String> {
    let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
    let (version, _) = rest.split_once('(')?.1.split_once(' ')?;
    Some(format!("{name}={version}"))
}

/// Updates the package lists, once in a run.
fn refresh() {
    static DONE: Mutex<bool> = Mutex::new(false);
    let mut done = DONE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if !*done && let Err(error) = capture(apt_get().arg("update")) {
        // Without root, or with one dead source, the lists at hand may still do.
        announce(&format!("Using the package lists as they are: {error}"));
    }
    *done = true;
}

fn apt_get() -> Command {
    let mut command = Command::new("apt-get");
    command
        .args(["--quiet", "-o", "DPkg::Lock::Timeout=300"])
        .env("LC_ALL", "C");
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_new_and_replaced_packages_from_a_plan() {
        let plan = "Remv qemu-utils [1:10.0.2]\n\
                    Inst seabios (1.16.2-1 Debian:12.11/stable [all])\n\
                    Inst libc6 [2.36-9] (2.36-9+deb12u1 Debian:12.11/stable [amd64]) []\n\
                    Conf seabios (1.16.2-1 Debian:12.11/stable [all])";
        let packages: Vec<_> = plan.lines().filter_map(planned_package).collect();
        assert_eq!(packages, ["seabios=1.16.2-1", "libc6=2.36-9+deb12u1"]);
    }
}
