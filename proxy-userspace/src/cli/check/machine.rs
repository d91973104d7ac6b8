//! The kernel, and the file systems that the agent needs.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::finding::Finding;
use crate::agent::host;
use crate::cli::attachments;
use crate::cli::output::some_of;
use crate::config::{Config, SocketLb};
use crate::datapath::attach::Hook;
use crate::datapath::cgroup::Cgroup;
use crate::datapath::features::Lacks;
use crate::datapath::{self, Datapath, Limits, LoadOptions, Maps, Program};

/// Loads the programs. They are attached to nothing, and go at once.
pub fn trial_load(config: &Config) -> Result<()> {
    let options = LoadOptions {
        // The smallest table that the agent makes by itself.
        limits: Limits {
            flows: Some(1 << 16),
            ..Limits::default()
        },
        settings: host::settings(config, None, None)?,
        ..LoadOptions::default()
    };
    Datapath::load_unpinned(&options).map(drop)
}

pub fn kernel(trial: &Result<()>) -> Finding {
    let (major, minor) = datapath::version();
    match trial.as_ref().err().and_then(|error| error.downcast_ref()) {
        None => Finding::ok(format!("Linux {major}.{minor}")),
        Some(Lacks(features)) => Finding::fail(
            format!("Linux {major}.{minor} lacks what the programs need"),
            "use a kernel that has these, as Linux 6.1 and later do in their usual configurations",
        )
        .with_items(features),
    }
}

pub fn programs(trial: &Result<()>) -> Finding {
    match trial {
        Ok(()) => Finding::ok(format!("the kernel accepts all {}", Program::ALL.len())),
        Err(error) if error.is::<Lacks>() => {
            Finding::fail("this kernel can't load them", "see `kernel`")
        }
        Err(error) => Finding::fail(
            // The verifier's log follows, and can be megabytes long.
            format!("{error:#}")
                .split(". Verifier output")
                .next()
                .unwrap_or_default(),
            "run privileged, on a kernel with BPF for tc and cgroups; the agent's log has the verifier's whole answer",
        ),
    }
}

pub fn cgroup(config: &Config) -> Result<Finding> {
    const REMEDY: &str = "mount the node's /sys/fs/cgroup and give its root as --cgroup-root, or use --socket-lb off";
    if config.socket_lb == SocketLb::Off && config.cgroup_root.is_none() {
        return Ok(Finding::ok("not needed with --socket-lb off"));
    }
    let cgroup = match config
        .cgroup_root
        .as_deref()
        .map_or_else(Cgroup::node_root, Cgroup::open)
    {
        Ok(cgroup) => cgroup,
        Err(error) => return Ok(Finding::fail(format!("{error:#}"), REMEDY)),
    };
    let path = cgroup.path.display();
    let attached = attachments::our_link(&config.pin_dir, Hook::Socket(Program::Connect4));
    let is_partial = config.socket_lb != SocketLb::Off && !cgroup.is_machine_root();
    Ok(
        if is_partial && !is_beneath(&cgroup.path, &nix::unistd::gettid().to_string()) {
            Finding::fail(
                format!("{path} does not hold this process, so it is not the node's root"),
                REMEDY,
            )
        } else if is_partial && cgroup.holds_this_process() {
            Finding::warn(
                format!(
                    "{path} is this process's own cgroup, so other pods would not take the socket path"
                ),
                REMEDY,
            )
        } else if attached.is_some_and(|link| link.target != cgroup.id) {
            Finding::warn(
                format!("the socket hooks are attached to another cgroup than {path}"),
                "start the agent with this --cgroup-root, which moves them",
            )
        } else {
            Finding::ok(path.to_string())
        },
    )
}

/// `/proc/self/cgroup` can't tell: it is relative to a cgroup namespace, and the mount may not be.
fn is_beneath(cgroup: &Path, thread: &str) -> bool {
    let threads = fs::read_to_string(cgroup.join("cgroup.threads")).unwrap_or_default();
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let mut children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    threads.lines().any(|id| id == thread)
        || children.any(|child| is_beneath(&child.path(), thread))
}

pub fn bpffs(pin_dir: &Path) -> Finding {
    let path = pin_dir.display();
    if !datapath::is_on_bpffs(pin_dir) {
        let detail = format!("{path} is not on a BPF file system");
        return if pin_dir.starts_with(datapath::USUAL_MOUNT) {
            Finding::warn(
                detail,
                "the agent mounts one; in a pod, that needs bidirectional mount propagation to outlive it",
            )
        } else {
            Finding::fail(
                detail,
                "choose a --pin-dir under /sys/fs/bpf, or run `mount -t bpf bpf` on a folder above it",
            )
        };
    }
    if !pin_dir.join("layout").exists() {
        return Finding::ok(format!("{path}, with nothing pinned yet"));
    }
    if matches!(datapath::pinned_version(pin_dir), Ok(Some(1))) {
        return Finding::ok(format!("{path}, with layout 1, which the agent converts"));
    }
    match Maps::open(pin_dir) {
        Ok(_) => Finding::ok(format!("{path}, with maps that this build can adopt")),
        Err(error) => Finding::warn(
            format!("{error:#}"),
            "the agent remakes a missing map; for another layout, run the build that made it, or its `cleanup`",
        ),
    }
}

pub fn network_mounts() -> Result<Finding> {
    if datapath::mounts_keep_their_address() {
        return Ok(Finding::ok(
            "the kernel's clients keep the address that they connected to",
        ));
    }
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let exposed = mounts_on_unusual_ports(&mounts);
    Ok(if exposed.is_empty() {
        Finding::ok(
            "on this kernel, mounts are safe on ports 111, 445 and 2049 only; none in view uses another",
        )
    } else {
        Finding::warn(
            format!(
                "on this kernel, a mount by ClusterIP on an unusual port can't follow its server: {}",
                some_of(exposed)
            ),
            "use the usual port, --socket-lb off, or a kernel with tcx, such as Linux 6.6",
        )
    })
}

fn mounts_on_unusual_ports(table: &str) -> Vec<&str> {
    let is_unusual = |option: &str| {
        option
            .strip_prefix("port=")
            .is_some_and(|port| !matches!(port, "0" | "445" | "2049"))
    };
    let exposed = table
        .lines()
        .filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [source, _, "nfs" | "nfs4" | "cifs" | "smb3", options, ..]
                if options.split(',').any(is_unusual) =>
            {
                Some(source)
            }
            _ => None,
        });
    exposed.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_network_mounts_on_other_ports_are_exposed() {
        let table = "10.96.0.5:/a /a nfs4 rw,port=0,addr=10.96.0.5 0 0
10.96.0.6:/b /b nfs rw,port=20490 0 0
//10.96.0.7/c /c cifs rw,port=445 0 0
host /d 9p rw,port=564 0 0";
        assert_eq!(mounts_on_unusual_ports(table), ["10.96.0.6:/b"]);
    }
}
