//! The folder that keeps maps and links alive while no agent runs.

use std::fs::{self, File};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::maps::{Maps, RETIRED};
use super::sys;

pub const USUAL_MOUNT: &str = "/sys/fs/bpf";
const STAGED: &str = "staged";

/// How long an agent that has just been killed may take to release the lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// A pin folder, locked against other agents for as long as this lives.
#[derive(Debug)]
pub struct PinDir {
    path: PathBuf,
    lock: std::sync::Mutex<File>,
}

impl PinDir {
    /// Creates the folder if it is missing, and locks it.
    pub fn claim(path: &Path) -> Result<Self> {
        ensure_bpffs(path)?;
        Ok(Self {
            path: path.to_owned(),
            lock: create_and_lock(path)?.into(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn links(&self) -> PathBuf {
        self.path.join("links")
    }

    /// Pins `object` at `path`, in place of whatever is there, in one step.
    pub fn pin(&self, object: BorrowedFd, path: &Path) -> Result<()> {
        // Holding this also keeps other threads from the staging name.
        let mut lock = self.lock.lock().expect("no holder panics");
        if !self.path.exists() {
            *lock = create_and_lock(&self.path)?;
        }
        let staged = self.path.join(STAGED);
        let pin = || {
            fs::create_dir_all(path.parent().unwrap_or(&self.path))?;
            remove_if_present(&staged)?;
            sys::pin(object, &staged)?;
            fs::rename(&staged, path)
        };
        pin().with_context(|| format!("can't pin {}", path.display()))
    }

    /// Pins again those of `maps` whose pins are gone, and returns their names.
    pub fn restore(&self, maps: &Maps) -> Result<Vec<&'static str>> {
        let mut restored = Vec::new();
        for (name, map) in maps
            .named()
            .filter(|(name, _)| !self.path.join(name).exists())
        {
            self.pin(map.fd(), &self.path.join(name))?;
            restored.push(name);
        }
        Ok(restored)
    }

    /// Unpins the maps, and removes the folder unless it holds anything else.
    pub fn clear(self) -> Result<()> {
        for name in RETIRED
            .iter()
            .chain(Maps::NAMES.iter().rev())
            .chain(&[STAGED])
        {
            let path = self.path.join(name);
            remove_if_present(&path).with_context(|| format!("can't remove {}", path.display()))?;
        }
        for folder in [&self.links(), &self.path] {
            // It may hold another program's pins, or be a mount point.
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn create_and_lock(path: &Path) -> Result<File> {
    let open = || {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .and_then(|()| File::open(path))
    };
    let folder = open().with_context(|| format!("can't create {}", path.display()))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(fs::TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10))
            }
            Err(fs::TryLockError::WouldBlock) => bail!(
                "another ebpf-proxy is already running with the pin dir {}",
                path.display()
            ),
            Err(fs::TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("can't lock {}", path.display()));
            }
        }
    }
}

/// Whether `path` is on a BPF file system, or would be if it were created.
pub fn is_on_bpffs(path: &Path) -> bool {
    let nearest = std::path::absolute(path)
        .ok()
        .and_then(|path| path.ancestors().find_map(|folder| statfs(folder).ok()));
    nearest.is_some_and(|stats| stats.filesystem_type() == BPF_FS_MAGIC)
}

fn ensure_bpffs(path: &Path) -> Result<()> {
    if is_on_bpffs(path) {
        return Ok(());
    }
    ensure!(
        path.starts_with(USUAL_MOUNT),
        "the pin dir {} is not on a BPF file system: choose one under {USUAL_MOUNT}, or run `mount -t bpf bpf` on a folder above it",
        path.display()
    );
    mount(
        Some("bpf"),
        USUAL_MOUNT,
        Some("bpf"),
        MsFlags::empty(),
        Some("mode=700"),
    )
    .with_context(|| format!("can't mount a BPF file system on {USUAL_MOUNT}"))
}
