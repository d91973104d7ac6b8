//! Builds Kubernetes' own Service tests into the cache, for the lab's `conformance` program.

mod edits;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toolchain::process::capture;
use toolchain::{cache, conda};

use crate::digest::{sha256, sha256_of_file};
use crate::progress::announce;
use crate::tools::{self, apt};
use crate::workspace::Workspace;
use crate::{host, lab, vm};

/// The version in Debian 12's source package.
const VERSION: &str = "1.20.2";
const SOURCE_SHA256: &str = "b83c0780efb182d928dc63d46488a847f161f04e40a94b96bf5247dd671ecdfc";
const GO_VERSION: &str = "1.19.9";
/// Where the source is, below `GOPATH`.
const CHECKOUT: &str = "src/k8s.io/kubernetes";

const SUITE: &str = include_str!("suite_test.go");
const STREAMS: &str = include_str!("streams.go");

pub fn run(workspace: &Workspace, args: &[String]) -> Result<()> {
    const TASK: &str = "conformance";
    host::require_fit(TASK)?;
    let fetch = || {
        let needs = [
            tools::NETWORK,
            tools::CLUSTER,
            tools::WORKLOADS,
            tools::PODS,
        ];
        let plugins = vm::container_runtime()?.join("usr/lib/cni");
        Ok((tools::provide(&needs)?, plugins, upstream_programs()?))
    };
    let build = || workspace.build_binaries(&["ebpf-proxy", TASK]);
    let ((path, plugins, upstream), ()) = tools::overlap(fetch, build)?;
    lab::become_program(workspace, TASK, args, |command| {
        command
            .env("PATH", path)
            .env("EBPF_PROXY_BIN", workspace.agent())
            .env("EBPF_PROXY_E2E", upstream)
            .env("CNI_PATH", plugins)
    })
}

/// The folder with `e2e.test`, `agnhost` and `kubelet-streams`.
fn upstream_programs() -> Result<PathBuf> {
    let edits = (edits::FILES, edits::REPLACEMENT);
    let recipe = sha256(format!("{SUITE}{STREAMS}{edits:?}").as_bytes());
    cache::ensure(&format!("e2e-{VERSION}-{}", &recipe[..12]), |dir| {
        let (go_root, go_path) = (fetch_go()?, fetch_source()?);
        let checkout = go_path.join(CHECKOUT);
        write_packages(&checkout)?;
        announce("Building Kubernetes' tests, which takes some minutes the first time");
        let go = |verb: &[&str], program: &str, package: &str| {
            capture(
                Command::new(go_root.join("bin/go"))
                    .args(verb)
                    .args(["-ldflags=-s -w", "-o"])
                    .arg(dir.join(program))
                    .arg(package)
                    .current_dir(&checkout)
                    .env("GOROOT", &go_root)
                    .env("GOPATH", &go_path)
                    .env("GOCACHE", go_path.join("cache"))
                    // The source has all its dependencies, and builds only without modules.
                    .envs([("GO111MODULE", "off"), ("CGO_ENABLED", "0")]),
            )
        };
        go(&["test", "-c", "-vet=off"], "e2e.test", "./lab/network")?;
        go(&["build"], "agnhost", "./test/images/agnhost")?;
        go(&["build"], "kubelet-streams", "./lab/streams").map(drop)
    })
    .context("cannot build Kubernetes' tests")
}

/// Adds two packages in a folder of their own. Upstream's files stay as they are.
fn write_packages(checkout: &Path) -> Result<()> {
    let (network, streams) = (checkout.join("lab/network"), checkout.join("lab/streams"));
    fs::create_dir_all(&network)?;
    fs::create_dir_all(&streams)?;
    for (file, markers) in edits::FILES {
        let mut source = fs::read_to_string(checkout.join("test/e2e/network").join(file))?;
        for marker in markers {
            source = edits::cut(&source, marker).with_context(|| format!("cannot edit {file}"))?;
        }
        let (old, new) = edits::REPLACEMENT;
        fs::write(network.join(file), source.replace(old, new))?;
    }
    fs::write(network.join("suite_test.go"), SUITE)?;
    Ok(fs::write(streams.join("main.go"), STREAMS)?)
}

/// Returns `GOROOT`.
fn fetch_go() -> Result<PathBuf> {
    let prefix = cache::ensure(&format!("go-{GO_VERSION}"), |dir| {
        ensure!(
            conda::is_available(),
            "Go {GO_VERSION} comes from conda-forge: put micromamba on PATH"
        );
        announce(&format!("Fetching Go {GO_VERSION} from conda-forge"));
        conda::install(dir, &[format!("go-nocgo={GO_VERSION}")])
    })?;
    Ok(prefix.join("go"))
}

/// Returns `GOPATH`.
fn fetch_source() -> Result<PathBuf> {
    cache::ensure(&format!("kubernetes-source-{VERSION}"), |dir| {
        announce("Fetching Debian's source of Kubernetes");
        let downloads = tempfile::tempdir()?;
        let archive = apt::download_source(downloads.path(), "kubernetes")?;
        ensure!(
            sha256_of_file(&archive)? == SOURCE_SHA256,
            "{} is not Kubernetes {VERSION} as Debian 12 has it",
            archive.display()
        );
        let checkout = dir.join(CHECKOUT);
        fs::create_dir_all(&checkout)?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--strip-components=1", "--file"]);
        capture(tar.arg(archive).current_dir(checkout)).map(drop)
    })
}
