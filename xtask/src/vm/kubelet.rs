//! Gathers what the `kubelet` test needs, and runs it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use toolchain::cache;
use toolchain::process::{capture, is_executable};

use super::guest::Guest;
use super::kernel::Kernel;
use super::options::Options;
use crate::dist::image::{self, Image};
use crate::progress::announce;
use crate::tools::{self, apt};
use crate::totals::Totals;
use crate::workspace::Workspace;
use crate::{dist, host};

pub fn run(workspace: &Workspace, options: &Options) -> Result<Totals> {
    host::require_fit("vm --kubelet")?;
    let scratch = tempfile::tempdir()?;
    let busybox_image = scratch.path().join("busybox.tar");
    let kube_proxy_image = scratch.path().join("kube-proxy.tar");
    let fetch = || {
        let path = tools::provide(&[
            tools::NETWORK,
            tools::CLUSTER,
            tools::WORKLOADS,
            tools::DEPLOY,
            tools::IN_GUEST,
        ])?;
        Guest::prepare(options)?;
        write_busybox_image(
            &Kernel::fetch(options.series, options.arch)?,
            &busybox_image,
        )?;
        write_kube_proxy_image(&path, &kube_proxy_image)?;
        Ok((path, container_runtime()?))
    };
    let ((path, runtime), agent_image) = tools::overlap(fetch, || dist::build(workspace))?;
    let plugin = dist::build_plugin(workspace)?;
    let path = env::join_paths(env::split_paths(&path).chain(plugin.parent().map(Into::into)))?;

    announce("Running the image under a kubelet");
    let guest_options = format!(
        "--kernel {} --accel {} --timeout {}",
        options.series,
        options.accelerator,
        options.timeout.as_secs()
    );
    let mut totals = Totals::default();
    let status = totals.watch(
        workspace
            .cargo_release("test")
            .args(["--test", "kubelet", "--", "--ignored"])
            .env("PATH", path)
            .env("GUEST_OPTIONS", guest_options)
            .env("CONTAINER_RUNTIME", runtime)
            .env("AGENT_IMAGE", agent_image)
            .env("KUBE_PROXY_IMAGE", kube_proxy_image)
            .env("BUSYBOX_IMAGE", busybox_image),
    )?;
    totals.note_outcome(status.success());
    Ok(totals)
}

/// Serves as the pause image, the web server and the client.
fn write_busybox_image(kernel: &Kernel, archive: &Path) -> Result<()> {
    let image = Image {
        name: "localhost/busybox:test",
        program: (kernel.busybox(), "usr/local/bin/busybox"),
        default_arguments: &["sleep", "inf"],
        files: Vec::new(),
        helpers: Vec::new(),
    };
    image::write(&image, archive)
}

/// The real kube-proxy, with this machine's iptables, ipset and nft.
fn write_kube_proxy_image(path: &OsStr, archive: &Path) -> Result<()> {
    let find = |name| {
        let mut places = env::split_paths(path).map(|dir| dir.join(name));
        places
            .find(|file| is_executable(file))
            .with_context(|| format!("{name} is not on PATH"))
    };
    let mut helpers = Vec::new();
    for name in ["ipset", "nft"] {
        helpers.push((find(name)?, format!("usr/local/bin/{name}")));
    }
    for name in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            let place = format!("usr/local/bin/{name}{suffix}");
            helpers.push((find("iptables-nft")?, place));
        }
    }
    let extensions = fs::read_dir(format!("/usr/lib/{}-linux-gnu/xtables", env::consts::ARCH))?;
    let mut libraries: BTreeSet<_> = extensions
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<_>>()?;
    let programs = helpers.iter().map(|(program, _)| program);
    let linked = capture(Command::new("ldd").args(programs).args(&libraries))?;
    let words = linked.split_whitespace().map(PathBuf::from);
    libraries.extend(words.filter(|word| word.is_file()));
    for library in libraries {
        let place = library.strip_prefix("/")?.display().to_string();
        helpers.push((library, place));
    }
    let image = Image {
        name: "localhost/kube-proxy:test",
        program: (find("kube-proxy")?, "usr/local/bin/kube-proxy"),
        default_arguments: &[],
        files: Vec::new(),
        helpers,
    };
    image::write(&image, archive)
}

/// Debian's containerd, runc and CNI plugins, unpacked.
pub fn container_runtime() -> Result<PathBuf> {
    cache::ensure("container-runtime", |dir| {
        announce("Unpacking Debian's containerd, runc and CNI plugins");
        let packages = ["containerd", "runc", "containernetworking-plugins"];
        apt::unpack(dir, &packages.map(str::to_owned))
    })
    .context("cannot fetch a container runtime")
}
