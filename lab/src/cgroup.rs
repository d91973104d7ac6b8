//! The lab's cgroup subtree.
//!
//! A socket belongs for life to the cgroup of the thread that made it. The subtree is *threaded*,
//! so one process can have threads in every node's cgroup, and needs no helper in any of them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, process};

use anyhow::{Context, Result};

use crate::within;

const PREFIX: &str = "ebpf-proxy-lab-";

/// The cgroup2 directory of this process, wherever the hierarchy is mounted.
pub(crate) fn own() -> Option<PathBuf> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(cgroups.lines().find_map(|line| line.strip_prefix("0::"))?);
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    mounts
        .lines()
        .filter(|line| line.contains(" - cgroup2 "))
        .find_map(|line| {
            let mut fields = line.split(' ').skip(3);
            let (root, mount_point) = (fields.next()?, fields.next()?);
            Some(Path::new(mount_point).join(own.strip_prefix(root).ok()?))
        })
}

/// The top of one lab's subtree. A lock on it shows that it is in use for as long as its maker lives.
pub(crate) struct Subtree {
    pub(crate) path: PathBuf,
    _in_use: File,
}

impl Subtree {
    /// Also removes the subtrees of labs that were killed before they could do so themselves.
    pub(crate) fn create(parent: &Path) -> Result<Self> {
        // Without this, another lab could sweep ours between its creation and its lock.
        let turn = File::open(parent)?;
        turn.lock()?;
        for entry in fs::read_dir(parent)?.flatten() {
            let abandoned = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && File::open(entry.path()).is_ok_and(|dir| dir.try_lock().is_ok());
            if abandoned {
                // One that still has a dying process is left for the next sweep.
                let _ = remove(&entry.path());
            }
        }
        let path = parent.join(format!("{PREFIX}{}", process::id()));
        fs::create_dir(&path).with_context(|| format!("creating {}", path.display()))?;
        let in_use = File::open(&path)?;
        in_use.lock()?;
        Ok(Self {
            path,
            _in_use: in_use,
        })
    }
}

impl Drop for Subtree {
    fn drop(&mut self) {
        if let Err(error) = within(Duration::from_secs(5), || Ok(remove(&self.path)?)) {
            eprintln!("Could not remove {}: {error:#}", self.path.display());
        }
    }
}

/// Makes a threaded cgroup below `parent`.
pub(crate) fn child(parent: &Path, name: &str) -> Result<PathBuf> {
    let path = parent.join(name);
    fs::create_dir(&path)
        .and_then(|()| fs::write(path.join("cgroup.type"), "threaded"))
        .with_context(|| format!("creating the cgroup {}", path.display()))?;
    Ok(path)
}

/// Moves the calling thread alone. The threads and programs that it starts inherit the cgroup.
pub(crate) fn join(cgroup: &Path) -> Result<()> {
    fs::write(cgroup.join("cgroup.threads"), "0")
        .with_context(|| format!("joining the cgroup {}", cgroup.display()))
}

pub(crate) fn remove(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}
