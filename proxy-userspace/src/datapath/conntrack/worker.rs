//! The thread that does whatever has to walk conntrack's table, which can take long.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, mem};

use proxy_common::service::FrontendKey;

use super::netlink::Conntrack;
use super::{loads, stale};
use crate::datapath::Maps;
use crate::pace::{self, Pace};

/// A first packet that was decided before a change may get its entry only after the pass
/// that follows the change. So each pass is made again after this long.
const SECOND_PASS: Duration = Duration::from_millis(500);
/// A pass rests as long as it took, so that steady churn doesn't take a whole core.
const LONGEST_PASS_REST: Duration = Duration::from_millis(500);
const RECOUNTS: Pace = Pace {
    factor: 50,
    shortest: Duration::from_millis(200),
    longest: Duration::from_secs(10),
};
/// While no Service needs a recount.
const IDLE_RECOUNTS: Pace = Pace {
    factor: 1000,
    ..RECOUNTS
};

pub enum Chore {
    /// These UDP frontends have changed or gone, or their backends have.
    CheckUdp(HashSet<FrontendKey>),
    /// Nodes or backends have been ejected, or flows may have begun while the rules or maps were wrong.
    CheckAll,
    /// Go on with these maps, some of which are larger copies.
    Rebind(Box<Maps>),
}

/// A handle to the thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub struct Chores(Sender<Chore>);

impl Chores {
    pub fn start(maps: Maps) -> io::Result<Self> {
        let (sender, chores) = mpsc::channel();
        let worker = Worker {
            maps,
            again: None,
            next_recount: Instant::now(),
            last_error: None,
        };
        std::thread::Builder::new()
            .name("conntrack".into())
            .spawn(move || worker.run(&chores))?;
        Ok(Self(sender))
    }

    pub fn send(&self, chore: Chore) {
        self.0.send(chore).expect("the thread outlives its senders");
    }
}

/// What one pass over the table looks at.
#[derive(Default)]
struct Pass {
    udp: HashSet<FrontendKey>,
    all: bool,
}

impl Pass {
    fn add(&mut self, other: &Self) {
        self.udp.extend(&other.udp);
        self.all |= other.all;
    }

    fn make(&self, maps: &Maps, just_changed: &HashSet<FrontendKey>) -> io::Result<()> {
        if !self.udp.is_empty() {
            stale::remove_udp(&mut Conntrack::open()?, maps, Some(&self.udp), just_changed)?;
        }
        if self.all {
            let mut conntrack = Conntrack::open()?;
            stale::remove_udp(&mut conntrack, maps, None, just_changed)?;
            stale::remove_doomed_handshakes(&mut conntrack, maps)?;
        }
        if self.all || !self.udp.is_empty() {
            maps.signals().void_records()?;
        }
        Ok(())
    }
}

struct Worker {
    maps: Maps,
    /// The passes to repeat, and when each is due.
    again: Option<(Instant, Pass)>,
    next_recount: Instant,
    last_error: Option<String>,
}

impl Worker {
    fn run(mut self, chores: &Receiver<Chore>) {
        loop {
            let again = self.again.as_ref().map(|(due, _)| *due);
            let due = again.map_or(self.next_recount, |due| due.min(self.next_recount));
            let first = match chores.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let mut new = Pass::default();
            for chore in first.into_iter().chain(chores.try_iter()) {
                match chore {
                    Chore::CheckUdp(keys) => new.udp.extend(keys),
                    Chore::CheckAll => new.all = true,
                    Chore::Rebind(maps) => self.maps = *maps,
                }
            }
            let started = Instant::now();
            let removed = self.remove_stale(&new);
            let rest = started.elapsed().min(LONGEST_PASS_REST);
            let result = removed.and(self.recount());
            let error = result.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != self.last_error) {
                tracing::warn!("can't tidy conntrack's table: {error}");
            }
            self.last_error = error.or(mem::take(&mut self.last_error));
            std::thread::sleep(rest);
        }
    }

    fn remove_stale(&mut self, new: &Pass) -> io::Result<()> {
        let now = Instant::now();
        let due = self.again.take_if(|(due, _)| now >= *due);
        let mut pass = due.map(|(_, pass)| pass).unwrap_or_default();
        pass.add(new);
        if new.all || !new.udp.is_empty() {
            let (_, again) =
                (self.again).get_or_insert_with(|| (now + SECOND_PASS, Pass::default()));
            again.add(new);
        }
        pass.make(&self.maps, &new.udp)
    }

    fn recount(&mut self) -> io::Result<()> {
        if Instant::now() < self.next_recount {
            return Ok(());
        }
        let (is_needed, cost) =
            pace::with_cost(|| loads::recount(&mut Conntrack::open()?, &self.maps));
        let pace = match is_needed {
            Ok(true) => RECOUNTS,
            _ => IDLE_RECOUNTS,
        };
        self.next_recount = Instant::now() + pace.rest(cost);
        is_needed.map(drop)
    }
}
