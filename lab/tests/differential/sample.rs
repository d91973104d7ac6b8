//! What one client sees at one target, over many connections.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{Answer, Host, Protocol, Target};
use nix::libc::EINPROGRESS;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::Socket;

/// Connections made at once. Many more could overflow a backend's UDP socket.
const VOLLEY: usize = 4;
/// How long a volley may keep the next one waiting, once there is reason to expect silence.
const PACE: Duration = Duration::from_millis(20);
/// How long otherwise. On a busy machine, volleys must not pile up at a backend.
const STALL: Duration = Duration::from_secs(2);

/// The end of one connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sight {
    Answered { backend: String, source: IpAddr },
    Refused,
    Dropped,
    Failed(ErrorKind),
}

pub type Sights = BTreeSet<Sight>;

impl fmt::Display for Sight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answered { backend, source } => write!(f, "{backend} saw {source}"),
            Self::Refused => f.write_str("refused"),
            Self::Dropped => f.write_str("dropped"),
            Self::Failed(kind) => write!(f, "failed: {kind}"),
        }
    }
}

/// Silent connections stay open, so that a late answer can be told from a lost one.
pub struct Sample<'a> {
    client: &'a Host,
    target: Target,
    pub connections: usize,
    ended: Sights,
    open: Vec<Attempt>,
}

impl<'a> Sample<'a> {
    pub fn new(client: &'a Host, target: Target) -> Self {
        Self {
            client,
            target,
            connections: 0,
            ended: Sights::new(),
            open: Vec::new(),
        }
    }

    /// What it has seen so far. A connection that is still open counts as dropped.
    pub fn sights(&self) -> Sights {
        let silence = (!self.open.is_empty()).then_some(Sight::Dropped);
        self.ended.iter().cloned().chain(silence).collect()
    }

    /// The client's ports that still wait, each with whether its request was sent.
    pub fn silent_ports(&self) -> impl Iterator<Item = (u16, bool)> {
        self.open.iter().filter_map(|attempt| {
            let address = attempt.socket.local_addr().ok()?.as_socket()?;
            Some((address.port(), attempt.has_asked))
        })
    }

    pub fn answers(&self) -> usize {
        let is_answer = |sight: &&Sight| matches!(sight, Sight::Answered { .. });
        self.ended.iter().filter(is_answer).count()
    }

    /// Makes connections until there have been as many as `wanted` says.
    pub fn grow(&mut self, wanted: impl Fn(&Self) -> usize + Send) -> Result<()> {
        self.client.enter(move || {
            while self.connections < wanted(self) {
                let expects_answers = self.connections > 0 && self.open.is_empty();
                for _ in 0..VOLLEY {
                    self.open_one()?;
                }
                self.listen(if expects_answers { STALL } else { PACE })?;
            }
            Ok(())
        })
    }

    fn open_one(&mut self) -> Result<()> {
        self.connections += 1;
        let socket = self.client.socket_here(self.target)?;
        socket.set_nonblocking(true)?;
        let mut attempt = Attempt {
            socket,
            has_asked: false,
        };
        let is_udp = self.target.protocol == Protocol::Udp;
        match attempt.socket.connect(&self.target.address.into()) {
            Err(error) if error.raw_os_error() != Some(EINPROGRESS) => {
                self.ended.insert(error.into());
                return Ok(());
            }
            _ if !is_udp => {}
            _ => match attempt.ask() {
                // netfilter dropped or rejected a node's own datagram. A refusal may still follow.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    self.ended.insert(error.into());
                }
                sent => sent?,
            },
        }
        self.open.push(attempt);
        Ok(())
    }

    /// Waits until every connection has ended, or for `limit`.
    pub fn listen(&mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        while !self.open.is_empty() {
            let left = deadline.saturating_duration_since(Instant::now());
            let mut watched: Vec<_> = self.open.iter().map(Attempt::awaited).collect();
            if poll(&mut watched, PollTimeout::try_from(left)?)? == 0 {
                break;
            }
            let stirred: Vec<_> = watched.iter().map(|fd| fd.any() == Some(true)).collect();
            let mut stirred = stirred.into_iter();
            self.open.retain_mut(|attempt| {
                let end = (stirred.next() == Some(true)).then(|| attempt.advance());
                end.flatten().map(|end| self.ended.insert(end)).is_none()
            });
        }
        Ok(())
    }

    /// Takes the answers that have come, and awaits those of completed handshakes.
    pub fn finish_answered(&mut self) -> Result<()> {
        let is_connected = |attempt: &Attempt| attempt.has_asked;
        let deadline = Instant::now() + STALL;
        self.listen(Duration::ZERO)?;
        while self.target.protocol != Protocol::Udp
            && self.open.iter().any(is_connected)
            && Instant::now() < deadline
        {
            self.listen(PACE)?;
        }
        Ok(())
    }
}

struct Attempt {
    socket: Socket,
    has_asked: bool,
}

impl Attempt {
    fn awaited(&self) -> PollFd<'_> {
        let event = if self.has_asked {
            PollFlags::POLLIN
        } else {
            PollFlags::POLLOUT
        };
        PollFd::new(self.socket.as_fd(), event)
    }

    fn ask(&mut self) -> io::Result<()> {
        self.has_asked = true;
        self.socket.send(b"?\n").map(drop)
    }

    /// Takes the next step once the socket has stirred, and says how it ended if it has.
    fn advance(&mut self) -> Option<Sight> {
        if !self.has_asked {
            let refusal = self.socket.take_error().unwrap_or_else(Some);
            return refusal.or_else(|| self.ask().err()).map(Sight::from);
        }
        let mut reply = [0; 256];
        Some(match self.socket.read(&mut reply) {
            Err(error) => error.into(),
            Ok(length) => match Answer::parse(&reply[..length]) {
                Some((Answer { backend, source }, "?\n")) => Sight::Answered {
                    backend,
                    source: source.ip(),
                },
                _ => Sight::Failed(ErrorKind::InvalidData),
            },
        })
    }
}

impl From<io::Error> for Sight {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            kind => Self::Failed(kind),
        }
    }
}
