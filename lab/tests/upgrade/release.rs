//! The last release with pin layout 1, built from this repository's history.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use toolchain::cache;
use toolchain::process::{capture, cargo, run};

pub const COMMIT: &str = "4fe5cac";
const PROGRAM: &str = "ebpf-proxy";
/// Names a build of the release to use in place of one from git.
const BINARY_VARIABLE: &str = "EBPF_PROXY_RELEASE_BIN";

/// Builds the release unless that has been done, or this checkout lacks its commit.
pub fn prepare() -> Result<()> {
    let mut look_up = git();
    look_up.args(["cat-file", "-e", &format!("{COMMIT}^{{commit}}")]);
    if binary().is_none() && capture(&mut look_up).is_ok() {
        cache::ensure(&cache_entry(), build)
            .with_context(|| format!("building the release, {COMMIT}"))?;
    }
    Ok(())
}

pub fn binary() -> Option<PathBuf> {
    let chosen = env::var_os(BINARY_VARIABLE).map(PathBuf::from);
    chosen.or_else(|| Some(cache::find(&cache_entry())?.join(PROGRAM)))
}

fn cache_entry() -> String {
    format!("release-{COMMIT}")
}

fn git() -> Command {
    let mut command = Command::new("git");
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(""));
    command
}

fn build(destination: &Path) -> Result<()> {
    eprintln!(
        "Building the release, {COMMIT}, into {}",
        destination.display()
    );
    let source = destination.join("source");
    let (archive, target) = (source.join("source.tar"), source.join("target"));
    fs::create_dir_all(&source)?;
    copy_dependencies(&target)?;
    run(git().args(["archive", COMMIT, "--output"]).arg(&archive))?;
    // With `-m` the files are newer than anything copied, so Cargo compiles the release's crates.
    run(Command::new("tar")
        .arg("-xmf")
        .arg(&archive)
        .current_dir(&source))?;

    // There are no examples. Asking for them gives the dependencies the features that they have in
    // a build of the tests, which is what was copied.
    let arguments = ["--release", "--locked", "--bin", PROGRAM, "--examples"];
    let mut command = cargo();
    command.arg("build").args(arguments).current_dir(&source);
    run(command.env("CARGO_TARGET_DIR", &target))?;
    fs::rename(
        target.join("release").join(PROGRAM),
        destination.join(PROGRAM),
    )?;
    Ok(fs::remove_dir_all(source)?)
}

/// The release can't be built in the checkout's own target folder. Its crates have the same names
/// and versions, so Cargo would take one's compiled files for the other's.
fn copy_dependencies(target: &Path) -> Result<()> {
    let own = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("");
    fs::create_dir_all(target.join("release/deps"))?;
    let copy = |paths: &[PathBuf], folder: &str| {
        let paths: Vec<_> = paths.iter().filter(|path| path.exists()).collect();
        if paths.is_empty() {
            return Ok(());
        }
        let mut command = Command::new("cp");
        run(command.arg("-a").args(paths).arg(target.join(folder)))
    };
    copy(&[own.join("kernel-programs")], "")?;
    let release = own.join("release");
    copy(
        &[release.join(".fingerprint"), release.join("build")],
        "release",
    )?;
    // The files with no extension are programs and tests, and take most of the space.
    let files = fs::read_dir(release.join("deps")).into_iter().flatten();
    let libraries: Vec<_> = (files.flatten().map(|file| file.path()))
        .filter(|path| path.extension().is_some())
        .collect();
    copy(&libraries, "release/deps")
}
