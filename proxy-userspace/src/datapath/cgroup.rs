//! Finding the cgroup that holds all of the node's processes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

#[derive(Debug)]
pub struct Cgroup {
    pub path: PathBuf,
    pub folder: File,
    pub id: u64,
}

impl Cgroup {
    pub fn open(path: &Path) -> Result<Self> {
        let folder = File::open(path)
            .with_context(|| format!("can't open the cgroup {}", path.display()))?;
        ensure!(
            fstatfs(&folder)?.filesystem_type() == CGROUP2_SUPER_MAGIC,
            "{} is not on a cgroup2 file system",
            path.display()
        );
        Ok(Self {
            path: path.to_owned(),
            id: folder.metadata()?.ino(),
            folder,
        })
    }

    /// The machine's root cgroup, or else that of a node that is itself a container.
    pub fn node_root() -> Result<Self> {
        let table =
            fs::read_to_string("/proc/self/mounts").context("can't read the mount table")?;
        // A later mount can hide an earlier one.
        let mounts: Vec<_> = cgroup2_mounts(&table)
            .filter_map(|path| Self::open(&path).ok())
            .collect();
        ensure!(!mounts.is_empty(), "no cgroup2 file system is mounted");
        let best = mounts
            .into_iter()
            .filter(|cgroup| cgroup.is_machine_root() || !cgroup.holds_this_process())
            .max_by_key(Self::is_machine_root);
        match best {
            Some(root) => Ok(root),
            None => bail!(
                "only this container's own cgroup is mounted: mount the node's /sys/fs/cgroup, or pass --cgroup-root"
            ),
        }
    }

    pub fn is_machine_root(&self) -> bool {
        !self.path.join("cgroup.type").exists()
    }

    pub fn holds_this_process(&self) -> bool {
        let own = std::process::id().to_string();
        fs::read_to_string(self.path.join("cgroup.procs"))
            .is_ok_and(|pids| pids.lines().any(|pid| pid == own))
    }
}

fn cgroup2_mounts(table: &str) -> impl Iterator<Item = PathBuf> {
    table
        .lines()
        .filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup2", ..] => Some(path.replace("\\040", " ").into()),
            _ => None,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroup2_is_found_in_a_hybrid_layout() {
        let table = "tmpfs /sys/fs/cgroup tmpfs rw 0 0\ncgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\ncgroup2 /sys/fs/cgroup/uni\\040fied cgroup2 rw 0 0\n";
        assert_eq!(
            cgroup2_mounts(table).collect::<Vec<_>>(),
            [Path::new("/sys/fs/cgroup/uni fied")]
        );
    }
}
