//! Getting at the kernel's state, which only root may read.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::datapath::Maps;

pub fn require_root() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "this command needs root, to read the kernel's BPF state"
    );
    Ok(())
}

pub fn open_maps(pin_dir: &Path) -> Result<Maps> {
    require_root()?;
    Maps::open(pin_dir)
}
