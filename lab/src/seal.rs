//! Moves the program into namespaces of its own, so that all it makes vanishes with it.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::geteuid;

use crate::cgroup;

/// Tells the sealed copy of the program where its cgroup is.
const CGROUP_VARIABLE: &str = "EBPF_PROXY_LAB_CGROUP";

/// Call this first in `main`, before any thread starts.
///
/// It runs the program again as the first process of new PID, network and mount namespaces, with
/// an empty `/run` and `/sys/fs/bpf`, and returns only in that copy. The original waits, removes
/// the lab's cgroups and exits with the copy's status, after Ctrl-C too. On a machine that can't
/// run the lab, it says why in a sentence and exits with status 1.
pub fn seal() {
    let status = match sealed_cgroup() {
        Some(cgroup) => match isolate(&cgroup) {
            Ok(()) => return,
            Err(error) => Err(error.context("The lab could not isolate itself")),
        },
        None => preflight().and_then(|()| supervise().context("The lab could not start")),
    };
    process::exit(status.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        1
    }))
}

/// Checks that this machine can run the lab. The error is one sentence for the user.
pub fn preflight() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "The lab needs root to make network namespaces and load BPF programs: run it with sudo."
    );
    ensure!(
        cgroup::own().is_some(),
        "The lab needs cgroup2, which is not mounted on this machine."
    );
    ensure!(
        Path::new("/sys/kernel/btf/vmlinux").exists(),
        "The lab needs a kernel built with BTF (CONFIG_DEBUG_INFO_BTF), and this one has none."
    );
    Ok(())
}

pub(crate) fn kernel_version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// The lab's cgroup, if this is the sealed copy.
pub(crate) fn sealed_cgroup() -> Option<PathBuf> {
    let cgroup = env::var_os(CGROUP_VARIABLE)?;
    (process::id() == 1).then(|| cgroup.into())
}

fn supervise() -> Result<i32> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    let signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
    signals.thread_block()?;

    let subtree = cgroup::Subtree::create(&cgroup::own().context("no cgroup2")?)?;
    unshare(CloneFlags::CLONE_NEWPID).context("making a PID namespace")?;
    let mut command = Command::new(env::current_exe()?);
    // The machine's own HTTP proxy is out of the lab's reach.
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    let mut sealed = command
        .args(env::args_os().skip(1))
        .env(CGROUP_VARIABLE, &subtree.path)
        .spawn()?;
    loop {
        let signal = signals.wait()?;
        if signal != SIGCHLD {
            // The kernel ends everything else in a PID namespace with its first process.
            sealed.kill()?;
            sealed.wait()?;
            return Ok(128 + signal as i32);
        }
        if let Some(status) = sealed.try_wait()? {
            return Ok(status
                .code()
                .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
        }
    }
}

fn isolate(cgroup: &Path) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::empty().thread_set_mask()?;
    fs::write(cgroup.join("cgroup.procs"), "0").context("joining its cgroup")?;
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).context("making namespaces")?;

    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    for (kind, path) in [("proc", "/proc"), ("tmpfs", "/run"), ("bpf", "/sys/fs/bpf")] {
        mount(Some(kind), path, Some(kind), MsFlags::empty(), none)
            .with_context(|| format!("mounting {path}"))?;
    }

    // This one process holds the sockets of every pod.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_releases_compare_as_numbers() {
        assert_eq!(kernel_version("6.1.0-40-amd64"), Some((6, 1)));
        assert!(kernel_version("6.12-rc1") > Some((6, 2)));
        assert!(kernel_version("5.15.0-generic") < Some((6, 1)));
        assert_eq!(kernel_version("custom"), None);
    }
}
