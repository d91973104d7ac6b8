//! Thousands of new flows a second, from one thread for each client.
//!
//! Each flow sends a line that names its own socket, and must get that line back.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::libc::EINPROGRESS;
use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

use crate::faults::load::{Failure, HANDSHAKE};
use crate::faults::{Attempts, Traffic};
use crate::{Host, Protocol, Target, in_parallel};

/// If every flow is lost, the sockets that wait this long still fit the limit on open files.
const TIMEOUT: Duration = Duration::from_secs(3);
/// A client that has fallen behind reads its replies after this many new flows.
const LARGEST_BURST: usize = 32;
const TICK_MILLISECONDS: u8 = 2;

#[derive(Clone, Copy)]
pub enum Ports {
    /// Chosen by the kernel, which may choose one again while its last flow is still tracked.
    Ephemeral,
    /// No two flows share one.
    Unused,
}

pub struct Stream {
    pub target: Target,
    pub ports: Ports,
    /// Over all clients.
    pub per_second: usize,
    pub count: usize,
}

#[derive(Default)]
pub struct Losses {
    /// A TCP connection that had to send its SYN again counts as failed.
    pub attempts: Attempts,
    /// Replies that came to a socket other than the one that asked.
    pub misdelivered: usize,
}

impl Stream {
    pub fn send_from(&self, clients: &[Host]) -> Result<Losses> {
        let mut total = Losses::default();
        let share = |client: &Host| client.enter(|| self.send_share(client, clients.len()));
        for losses in in_parallel(clients, share)? {
            let tried = losses.attempts.tried(self.traffic());
            *total.attempts.tried.entry(self.traffic()).or_default() += tried;
            total.attempts.failures.extend(losses.attempts.failures);
            total.misdelivered += losses.misdelivered;
        }
        Ok(total)
    }

    fn traffic(&self) -> Traffic {
        match self.target.protocol {
            Protocol::Tcp => Traffic::NewTcp,
            _ => Traffic::NewUdp,
        }
    }

    fn send_share(&self, client: &Host, shares: usize) -> Result<Losses> {
        let (count, rate) = (self.count / shares, self.per_second as f64 / shares as f64);
        let (start, mut opened) = (Instant::now(), 0);
        let (mut losses, mut waiting) = (Losses::default(), Vec::new());
        while opened < count || !waiting.is_empty() {
            let due = (start.elapsed().as_secs_f64() * rate) as usize;
            let goal = due.min(count).min(opened + LARGEST_BURST);
            while opened < goal {
                waiting.push(self.open(client, opened)?);
                opened += 1;
            }
            let mut watched: Vec<_> = waiting.iter().map(Flow::awaited).collect();
            poll(&mut watched, TICK_MILLISECONDS)?;
            let ready: Vec<_> = watched.iter().map(|fd| fd.any() == Some(true)).collect();
            let mut ready = ready.into_iter();
            waiting.retain_mut(|flow| {
                let has_ended = match ready.next() {
                    Some(true) => flow.advance(self.target.protocol, &mut losses.misdelivered),
                    _ if flow.begun.elapsed() > TIMEOUT => Err(ErrorKind::TimedOut.into()),
                    _ => Ok(false),
                };
                if let Err(error) = &has_ended {
                    losses.attempts.failures.push(Failure {
                        traffic: self.traffic(),
                        begun: flow.begun,
                        what: format!("{client} to {}: {error}", self.target),
                    });
                }
                matches!(has_ended, Ok(false))
            });
        }
        losses.attempts.tried.insert(self.traffic(), opened);
        Ok(losses)
    }

    fn open(&self, client: &Host, number: usize) -> Result<Flow> {
        let socket = match (self.target.protocol, self.ports) {
            (Protocol::Udp, Ports::Ephemeral) => {
                Socket::new(Domain::for_address(self.target.address), Type::DGRAM, None)?
            }
            _ => client.socket_here(self.target)?,
        };
        socket.set_nonblocking(true)?;
        match socket.connect(&self.target.address.into()) {
            Err(error) if error.raw_os_error() == Some(EINPROGRESS) => {}
            connected => connected.with_context(|| format!("{client} to {}", self.target))?,
        }
        let sender = socket.local_addr()?.as_socket().context("no address")?;
        Ok(Flow {
            socket,
            sender: format!("{sender}#"),
            number,
            begun: Instant::now(),
            stage: Stage::Connecting,
        })
    }
}

#[derive(PartialEq)]
enum Stage {
    Connecting,
    Asked,
    /// TCP goes on to wait for the backend to close.
    Answered,
}

struct Flow {
    socket: Socket,
    sender: String,
    number: usize,
    begun: Instant,
    stage: Stage,
}

impl Flow {
    fn awaited(&self) -> PollFd<'_> {
        let event = match self.stage {
            Stage::Connecting => PollFlags::POLLOUT,
            Stage::Asked | Stage::Answered => PollFlags::POLLIN,
        };
        PollFd::new(self.socket.as_fd(), event)
    }

    /// Takes the next step on a socket that is ready, and says whether the flow has ended well.
    fn advance(&mut self, protocol: Protocol, misdelivered: &mut usize) -> io::Result<bool> {
        let line = format!("{}{}", self.sender, self.number);
        if self.stage == Stage::Connecting {
            if protocol == Protocol::Tcp && self.begun.elapsed() > HANDSHAKE {
                return Err(io::Error::other("the SYN was sent again"));
            }
            self.socket.send(line.as_bytes())?;
            self.stage = Stage::Asked;
            return Ok(false);
        }
        let mut buffer = [0; 128];
        let length = self.socket.read(&mut buffer)?;
        match &buffer[..length] {
            [] if self.stage == Stage::Answered => return Ok(true),
            [] => return Err(ErrorKind::UnexpectedEof.into()),
            reply if reply == line.as_bytes() => self.stage = Stage::Answered,
            // A late reply to an earlier socket with this port, which no proxy could tell apart.
            reply if reply.starts_with(self.sender.as_bytes()) => {}
            _ => *misdelivered += 1,
        }
        Ok(self.stage == Stage::Answered && protocol == Protocol::Udp)
    }
}
