//! Connections that are held open while a node changes its proxy, and new ones made meanwhile.
//!
//! Each exchange waits for the one before it, so a slow guest is never overloaded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Answer, Connection, Host, Outcome, Protocol, Target, Targets};

/// An emulated processor can be away for many seconds. A datagram is sent only once all the same.
const PATIENCE: Duration = Duration::from_secs(60);
const PACE: Duration = Duration::from_millis(100);
const MOST_TURNS: usize = 36_000;

/// Each must keep its backend and its source, and lose no datagram.
pub struct Held(Vec<(Host, Connection, Answer)>);

fn each_way(ways: &[(Host, Targets)]) -> impl Iterator<Item = (&Host, Target)> + Clone {
    (ways.iter()).flat_map(|(client, targets)| targets.iter().map(move |target| (client, *target)))
}

fn connect((client, target): (&Host, Target)) -> Result<(Host, Connection, Answer)> {
    let open = || {
        let mut connection = Connection::open(client.socket(target)?, target, PATIENCE)?;
        let answer = connection.ask(PATIENCE).answer()?;
        anyhow::Ok((client.clone(), connection, answer))
    };
    open().with_context(|| format!("a new connection from {client} to {target}"))
}

impl Held {
    pub fn open(ways: &[(Host, Targets)]) -> Result<Self> {
        each_way(ways).map(connect).collect::<Result<_>>().map(Self)
    }

    pub fn work(&mut self) -> Result<()> {
        (0..self.0.len()).try_for_each(|turn| self.one_works(turn))
    }

    pub fn one_works(&mut self, turn: usize) -> Result<()> {
        let index = turn % self.0.len();
        let (client, connection, first) = &mut self.0[index];
        let (outcome, target) = (connection.ask(PATIENCE), connection.target());
        ensure!(
            outcome == Outcome::Answered(first.clone()),
            "{client} to {target}, which began as {first:?}: {outcome}"
        );
        Ok(())
    }

    /// For a stopped `cleanup`, which may be holding TCP.
    pub fn udp_works(&mut self, turn: usize) -> Result<()> {
        match self.0[turn % self.0.len()].1.target().protocol {
            Protocol::Udp => self.one_works(turn),
            _ => Ok(()),
        }
    }

    /// Leaves no socket in TIME_WAIT.
    pub fn close_those_to(&mut self, targets: &Targets) -> Result<()> {
        let closed = (self.0).extract_if(.., |(_, held, _)| targets.contains(&held.target()));
        for (_, connection, _) in closed {
            connection.socket().set_linger(Some(Duration::ZERO))?;
        }
        Ok(())
    }
}

/// Tells `story` while each way in turn has a new connection, and an exchange on an open one.
pub fn under_steady_load<T>(
    ways: &[(Host, Targets)],
    story: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (mut held, is_over) = (Held::open(ways)?, AtomicBool::new(false));
    let load = || {
        for (turn, way) in each_way(ways).cycle().take(MOST_TURNS).enumerate() {
            if is_over.load(Ordering::SeqCst) && turn >= held.0.len() {
                println!("{turn} new connections, and as many exchanges on open ones");
                break;
            }
            connect(way)?;
            held.one_works(turn)?;
            thread::sleep(PACE);
        }
        held.work()
    };
    thread::scope(|scope| {
        let loading = scope.spawn(load);
        let told = story();
        is_over.store(true, Ordering::SeqCst);
        let loaded = loading.join().expect("the load does not panic");
        told.and_then(|told| loaded.map(|()| told))
    })
}
