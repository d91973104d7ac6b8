//! The checkout, and Cargo runs in it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use toolchain::{KernelPrograms, process};

use crate::arch::Arch;
use crate::cross;
use crate::progress::announce;

/// Selects every test binary. `--tests` would leave out those that plain `cargo test` does.
pub const EVERY_TEST: [&str; 4] = ["--lib", "--bins", "--test", "*"];

#[derive(Clone)]
pub struct Workspace {
    pub root: PathBuf,
    pub target_dir: PathBuf,
    /// What programs and tests are built for, if not for this machine.
    foreign: Option<Arch>,
}

/// A compiled test harness.
pub struct TestBinary {
    pub package_dir: PathBuf,
    /// The target's name, as `cargo test --test` takes it.
    pub name: String,
    pub path: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        // `cargo run` knows where the checkout is now. It may have moved since this was compiled.
        let package =
            env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
        let root = Path::new(&package).parent();
        // This program is TARGET_DIR/PROFILE/xtask, wherever Cargo was told to build.
        let program = env::current_exe()?;
        let target_dir = program.ancestors().nth(2);
        Ok(Self {
            root: root.context("xtask is not in a workspace")?.to_owned(),
            target_dir: target_dir.context("xtask is not in target/")?.to_owned(),
            foreign: None,
        })
    }

    /// The same checkout, with its programs and tests built for `arch`.
    pub fn for_arch(&self, arch: Arch) -> Self {
        Self {
            foreign: Some(arch).filter(|arch| !arch.is_native()),
            ..self.clone()
        }
    }

    pub fn release_binary(&self, name: &str) -> PathBuf {
        let target = self.foreign.map(Arch::rust_target).unwrap_or_default();
        self.target_dir.join(target).join("release").join(name)
    }

    pub fn agent(&self) -> PathBuf {
        self.release_binary("ebpf-proxy")
    }

    pub fn kernel_programs(&self) -> Result<KernelPrograms> {
        KernelPrograms::prepare(&self.root, &self.target_dir, announce)
    }

    pub fn cargo(&self, subcommand: &str) -> Command {
        let mut command = process::cargo();
        command.current_dir(&self.root).arg(subcommand);
        command
    }

    /// Every task uses the release profile and selects targets, never packages.
    /// Dependencies then keep the same features, and are compiled once.
    pub fn cargo_release(&self, subcommand: &str) -> Command {
        let mut command = self.cargo(subcommand);
        command.args(["--release", "--locked"]);
        if let Some(arch) = self.foreign {
            cross::set_target(&mut command, arch);
        }
        command
    }

    pub fn build_binaries(&self, names: &[&str]) -> Result<()> {
        // The build script would do this too, but Cargo hides its progress.
        self.kernel_programs()?;
        announce(&format!("Building {}", names.join(" and ")));
        let targets = names.iter().flat_map(|name| ["--bin", name]);
        process::run(self.cargo_release("build").args(targets))
    }

    /// Builds every program and every test.
    pub fn build_tests(&self) -> Result<Vec<TestBinary>> {
        self.build_targets("test", &[&["--no-run"], &EVERY_TEST[..]].concat())
    }

    /// Builds the agent and the test binary `name`.
    pub fn build_test(&self, name: &str) -> Result<Vec<TestBinary>> {
        self.build_targets("build", &["--bin", "ebpf-proxy", "--test", name])
    }

    fn build_targets(&self, subcommand: &str, targets: &[&str]) -> Result<Vec<TestBinary>> {
        self.kernel_programs()?;
        self.foreign.map_or(Ok(()), cross::prepare)?;
        announce("Building the agent and the tests");
        let output = self
            .cargo_release(subcommand)
            .args(targets)
            .arg("--message-format=json-render-diagnostics")
            .stderr(Stdio::inherit())
            .output()
            .context("cannot run cargo")?;
        ensure!(output.status.success(), "the tests did not compile");
        let mut binaries: Vec<_> = String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(test_binary)
            .collect();
        binaries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(binaries)
    }
}

fn test_binary(cargo_message: &str) -> Option<TestBinary> {
    let message: Value = serde_json::from_str(cargo_message).ok()?;
    let is_test = message["profile"]["test"] == true || message["target"]["kind"][0] == "test";
    let binary = TestBinary {
        package_dir: Path::new(message["manifest_path"].as_str()?)
            .parent()?
            .to_owned(),
        name: message["target"]["name"].as_str()?.to_owned(),
        path: message["executable"].as_str()?.into(),
    };
    is_test.then_some(binary)
}
