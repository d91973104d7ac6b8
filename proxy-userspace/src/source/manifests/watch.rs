//! When to look at the manifests again, and which of them are still being written.
//!
//! inotify makes it prompt. Looking once a second regardless covers what inotify misses: network
//! file systems, links into other folders, and a machine that has run out of watches.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Lets a save that takes several steps finish, and bounds the work in a busy folder.
const SETTLE_TIME: Duration = Duration::from_millis(30);
/// A writer that neither writes nor closes for this long is taken to be done.
const WRITER_PATIENCE: Duration = Duration::from_secs(10);

pub struct Watch {
    root: PathBuf,
    inotify: Option<Inotify>,
    /// Files that were created or written to and not yet closed, with the last such event.
    writing: HashMap<OsString, (Flags, Instant)>,
    wake_at: Option<Instant>,
}

impl Watch {
    pub fn new(root: &Path) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        let watch = Self {
            root: root.into(),
            inotify,
            writing: HashMap::new(),
            wake_at: None,
        };
        watch.subscribe();
        watch
    }

    /// Returns when something may have changed.
    pub fn wait(&mut self) {
        self.subscribe();
        let timeout = self.wake_at.take().map_or(POLL_INTERVAL, |time| {
            time.saturating_duration_since(Instant::now())
        });
        let mut sources: Vec<_> = self
            .inotify
            .iter()
            .map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN))
            .collect();
        // An interruption only brings the next look forward.
        let _ = poll(
            &mut sources,
            PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO),
        );
        std::thread::sleep(SETTLE_TIME);
        self.drain();
        self.wake_at = None;
    }

    pub fn wake_at(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn is_being_written(&mut self, path: &Path) -> bool {
        self.drain();
        let target = path.canonicalize().unwrap_or_else(|_| path.into());
        match target.file_name().and_then(|name| self.writing.get(name)) {
            None => false,
            Some((event, _)) if event.contains(Flags::IN_MODIFY) => true,
            // A new link is never closed, but it isn't empty either.
            Some(_) => target.metadata().is_ok_and(|file| file.len() == 0),
        }
    }

    /// Watches folders, since a file's own watch is lost when it is replaced. It is repeated
    /// because the folder can be replaced too.
    fn subscribe(&self) {
        let (Some(inotify), Ok(target)) = (&self.inotify, self.root.canonicalize()) else {
            return;
        };
        let folder = if target.is_dir() {
            &target
        } else {
            target.parent().unwrap_or(&target)
        };
        let changes = Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_MOVE
            | Flags::IN_MODIFY
            | Flags::IN_CLOSE_WRITE;
        let _ = inotify.add_watch(folder, changes);
    }

    fn drain(&mut self) {
        while let Some(events) = self
            .inotify
            .as_ref()
            .and_then(|inotify| inotify.read_events().ok())
        {
            // These events won't end the next wait, having been read.
            self.wake_at(Instant::now());
            for event in events {
                let Some(name) = event.name else { continue };
                if event.mask.intersects(Flags::IN_CREATE | Flags::IN_MODIFY) {
                    self.writing.insert(name, (event.mask, Instant::now()));
                } else {
                    self.writing.remove(&name);
                }
            }
        }
        self.writing
            .retain(|_, (_, time)| time.elapsed() < WRITER_PATIENCE);
    }
}
