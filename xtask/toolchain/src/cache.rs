//! Tools that are set up once per user, under `$XDG_CACHE_HOME/ebpf-proxy`.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Written last, so that an interrupted set-up is done again.
const COMPLETE: &str = ".complete";

pub fn root() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is nowhere to keep tools: set XDG_CACHE_HOME or HOME")?;
    Ok(base.join("ebpf-proxy"))
}

/// The folder of the entry `name`, if it was ever completed.
pub fn find(name: &str) -> Option<PathBuf> {
    let dir = root().ok()?.join(name);
    dir.join(COMPLETE).exists().then_some(dir)
}

/// The folder of the entry `name`. Unless it is complete, `fill` creates it first.
///
/// It is filled in place, because installed programs remember their own path.
pub fn ensure(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if let Some(dir) = find(name) {
        return Ok(dir);
    }
    let root = root()?;
    let _lock = lock(&root, name)?;
    let dir = root.join(name);
    if find(name).is_none() {
        if dir.exists() {
            fs::remove_dir_all(&dir).with_context(|| format!("cannot clear {}", dir.display()))?;
        }
        fill(&dir)?;
        File::create(dir.join(COMPLETE))
            .with_context(|| format!("cannot write to {}", dir.display()))?;
    }
    Ok(dir)
}

/// Waits for the lock `name` in `dir`, and holds it until the file is dropped.
pub fn lock(dir: &Path, name: &str) -> Result<File> {
    let path = dir.join(format!(".{name}.lock"));
    fs::create_dir_all(dir)
        .and_then(|()| File::create(&path))
        .and_then(|file| file.lock().map(|()| file))
        .with_context(|| format!("cannot lock {}", path.display()))
}
