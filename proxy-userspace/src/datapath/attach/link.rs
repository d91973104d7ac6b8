//! A BPF link that outlives the agent through its pin.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::hook::Effort;
use crate::datapath::{PinDir, Program, Programs, remove_if_present, sys};

/// The agent holds the link too, so losing the pin doesn't detach it.
pub struct PinnedLink {
    fd: OwnedFd,
    path: PathBuf,
}

impl PinnedLink {
    pub fn open(path: PathBuf) -> Result<Self> {
        let fd = sys::open_pin(&path).with_context(|| format!("can't open {}", path.display()))?;
        Ok(Self { fd, path })
    }

    pub fn pin(pins: &PinDir, fd: OwnedFd, path: PathBuf) -> Result<Self> {
        pins.pin(fd.as_fd(), &path)?;
        Ok(Self { fd, path })
    }

    /// Gives the link the right program and pin, unless it is no longer on `target`.
    pub(super) fn keep(
        &self,
        pins: &PinDir,
        target: u64,
        programs: &Programs,
        program: Program,
        checks_pin: bool,
    ) -> Result<Option<Effort>> {
        let state = sys::link_state(self.fd.as_fd())?;
        if state.target != target {
            return Ok(None);
        }
        if state.program_id != programs.id(program) {
            sys::update_link(self.fd.as_fd(), programs.fd(program))?;
            return Ok(Some(Effort::Attached));
        }
        if checks_pin && !self.path.exists() {
            pins.pin(self.fd.as_fd(), &self.path)?;
            return Ok(Some(Effort::Pinned));
        }
        Ok(Some(Effort::Nothing))
    }

    pub fn remove(self) -> Result<()> {
        // Unpinning alone detaches it only later, from a kernel work queue.
        let remove =
            || sys::detach_link(self.fd.as_fd()).and_then(|()| remove_if_present(&self.path));
        remove().with_context(|| format!("can't remove {}", self.path.display()))
    }
}
