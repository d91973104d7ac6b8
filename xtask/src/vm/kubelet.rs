//! Gathers what the `kubelet` test needs, and runs it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toolchain::cache;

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
    let fetch = || {
        let path = tools::provide(&[
            tools::NETWORK,
            tools::CLUSTER,
            tools::WORKLOADS,
            tools::DEPLOY,
        ])?;
        Guest::prepare(options)?;
        write_busybox_image(
            &Kernel::fetch(options.series, options.arch)?,
            &busybox_image,
        )?;
        Ok((path, container_runtime()?))
    };
    let ((path, runtime), agent_image) = tools::overlap(fetch, || dist::build(workspace))?;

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
