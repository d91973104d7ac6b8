//! The client's side of a conversation with a backend.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, Socket, Type};

use crate::{Host, Ips, PATIENCE, Protocol, SILENCE, Target, Targets, await_backends, eventually};

/// What a [`Backend`](crate::Backend) said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub backend: String,
    /// The client's address as the backend saw it.
    pub source: SocketAddr,
}

impl Answer {
    /// Splits a backend's reply into its answer and the line that it echoes.
    pub fn parse(reply: &[u8]) -> Option<(Self, &str)> {
        let (backend, rest) = str::from_utf8(reply).ok()?.split_once(' ')?;
        let (source, line) = rest.split_once(' ')?;
        let (backend, source) = (backend.into(), source.parse().ok()?);
        Some((Self { backend, source }, line))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    /// ECONNREFUSED.
    Refused,
    /// Nothing came in time.
    Silence,
    /// Any other error. `InvalidData` is an answer that arrived damaged.
    Failed(ErrorKind),
}

impl Outcome {
    /// The answer, or an error that says what came in its place.
    pub fn answer(self) -> Result<Answer> {
        match self {
            Self::Answered(answer) => Ok(answer),
            other => bail!("{other}"),
        }
    }
}

impl From<io::Result<Answer>> for Outcome {
    fn from(result: io::Result<Answer>) -> Self {
        match result.map_err(|error| error.kind()) {
            Ok(answer) => Self::Answered(answer),
            Err(ErrorKind::ConnectionRefused) => Self::Refused,
            Err(ErrorKind::TimedOut | ErrorKind::WouldBlock) => Self::Silence,
            Err(kind) => Self::Failed(kind),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answered(Answer { backend, source }) => {
                write!(f, "answered by {backend}, which saw {source}")
            }
            Self::Refused => f.write_str("refused"),
            Self::Silence => f.write_str("no answer"),
            Self::Failed(kind) => write!(f, "failed: {kind}"),
        }
    }
}

/// An open TCP or SCTP connection, or a connected UDP socket, with a backend at its other end.
pub struct Connection {
    socket: Socket,
    target: Target,
    questions: u64,
}

impl Connection {
    /// Connects a socket of the caller's own making, such as one bound to a chosen port.
    pub fn open(socket: Socket, target: Target, timeout: Duration) -> io::Result<Self> {
        socket.connect_timeout(&target.address.into(), timeout)?;
        Ok(Self {
            socket,
            target,
            questions: 0,
        })
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// Asks who is there.
    pub fn ask(&mut self, timeout: Duration) -> Outcome {
        self.echo(0, timeout)
    }

    /// Asks where no answer may come. Silence here is never a backend that was only slow.
    pub fn ask_expecting_silence(&mut self) -> Result<Outcome> {
        if self.target.protocol != Protocol::Udp {
            return Ok(self.ask(PATIENCE));
        }
        let outcome = self.ask(SILENCE);
        if outcome != Outcome::Silence {
            return Ok(outcome);
        }
        self.await_late_answer(Duration::from_millis(1))
    }

    /// After a silence, waits for the backends to catch up, and then for `timeout` more.
    pub(crate) fn await_late_answer(&mut self, timeout: Duration) -> Result<Outcome> {
        await_backends()?;
        self.socket.set_read_timeout(Some(timeout))?;
        Ok(self.await_echo(&self.question(0)).into())
    }

    /// Asks with a line of at least `size` bytes, which must come back intact.
    pub fn echo(&mut self, size: usize, timeout: Duration) -> Outcome {
        self.exchange(size, timeout).into()
    }

    fn question(&self, size: usize) -> String {
        let filler = "abcdefghijklmnopqrstuvw";
        let filler = &filler.repeat(size / filler.len() + 1)[..size];
        format!("{}:{filler}\n", self.questions)
    }

    fn exchange(&mut self, size: usize, timeout: Duration) -> io::Result<Answer> {
        self.questions += 1;
        let line = self.question(size);
        self.socket.set_write_timeout(Some(timeout))?;
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.write_all(line.as_bytes())?;
        self.await_echo(&line)
    }

    fn await_echo(&mut self, line: &str) -> io::Result<Answer> {
        let number = format!("{}:", self.questions);
        loop {
            let reply = self.receive(line.len() + 512)?;
            match Answer::parse(&reply) {
                Some((answer, echo)) if echo == line => return Ok(answer),
                // The late answer to a question that was given up on.
                Some((_, echo)) if !echo.starts_with(&number) => {}
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
    }

    /// The last line of the next datagram, or of what the stream brings up to a line's end.
    fn receive(&mut self, capacity: usize) -> io::Result<Vec<u8>> {
        let (mut reply, mut buffer) = (Vec::new(), vec![0; capacity]);
        while !reply.ends_with(b"\n") {
            match self.socket.read(&mut buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => reply.extend_from_slice(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            }
            if self.target.protocol == Protocol::Udp {
                return Ok(reply);
            }
        }
        let text = String::from_utf8_lossy(&reply);
        Ok(text
            .split_inclusive('\n')
            .next_back()
            .unwrap_or_default()
            .into())
    }
}

impl Host {
    /// Makes one new connection and asks who is there. The error is for faults of the lab itself.
    pub fn probe(&self, target: Target, timeout: Duration) -> Result<Outcome> {
        self.enter(|| self.probe_here(target, timeout))
    }

    /// [`Host::probe`] for a thread within [`Host::enter`], which saves a thread for each probe.
    pub fn probe_here(&self, target: Target, timeout: Duration) -> Result<Outcome> {
        Ok(
            match Connection::open(self.socket_here(target)?, target, timeout) {
                Ok(mut connection) => connection.ask(timeout),
                Err(error) => Err(error).into(),
            },
        )
    }

    /// [`Host::probe`] where no answer may come. The kernel answers a handshake, with no thread
    /// to wait for. If it does, the backend gets time to answer too.
    pub fn probe_expecting_silence(&self, target: Target) -> Result<Outcome> {
        self.enter(
            || match Connection::open(self.socket_here(target)?, target, SILENCE) {
                Ok(mut connection) => connection.ask_expecting_silence(),
                Err(error) => Ok(Err(error).into()),
            },
        )
    }

    /// Opens a connection to keep. Nothing is sent over UDP until it is asked something.
    pub fn connect(&self, target: Target) -> Result<Connection> {
        Connection::open(self.socket(target)?, target, PATIENCE)
            .with_context(|| format!("connecting from {self} to {target}"))
    }

    /// An unconnected socket that suits `target`. A UDP one has a port that no earlier flow had.
    pub fn socket(&self, target: Target) -> Result<Socket> {
        self.enter(|| self.socket_here(target))
    }

    /// [`Host::socket`] for a thread within [`Host::enter`].
    pub fn socket_here(&self, target: Target) -> Result<Socket> {
        let domain = Domain::for_address(target.address);
        match target.protocol {
            Protocol::Sctp => Socket::new(domain, Type::STREAM, Some(socket2::Protocol::SCTP))
                .context("this kernel has no SCTP"),
            Protocol::Tcp => Ok(Socket::new(domain, Type::STREAM, None)?),
            Protocol::Udp => {
                let socket = Socket::new(domain, Type::DGRAM, None)?;
                let any = match target.address {
                    SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
                    SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
                };
                let bind = |_| socket.bind(&SocketAddr::new(any, self.next_udp_port()).into());
                ensure!(
                    (0..1000).map(bind).any(|bound| bound.is_ok()),
                    "{self} has no free UDP port"
                );
                Ok(socket)
            }
        }
    }

    /// Sends an HTTP GET over TCP, and returns the status and the whole response.
    pub fn http_get(&self, address: SocketAddr, path: &str) -> Result<(u16, String)> {
        let protocol = Protocol::Tcp;
        let mut socket = self.connect(Target { protocol, address })?.socket;
        socket.set_read_timeout(Some(PATIENCE))?;
        // An answer to HTTP/1.1 may come in chunks, whose markers fall in the middle of lines.
        let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n");
        socket.write_all(request.as_bytes())?;
        let mut response = String::new();
        socket.read_to_string(&mut response)?;
        let status = response
            .split(' ')
            .nth(1)
            .and_then(|code| code.parse().ok());
        let status =
            status.with_context(|| format!("{address} does not speak HTTP: {response:?}"))?;
        Ok((status, response))
    }

    /// Waits until a new link carries both families, which a closed port's refusal proves.
    pub(crate) fn wait_for_link(&self, peer: Ips) -> Result<()> {
        const DISCARD_PORT: u16 = 9;
        for target in Targets::new(peer.both(), DISCARD_PORT).udp() {
            eventually(|| match self.probe(target, Duration::from_millis(50))? {
                Outcome::Refused => Ok(()),
                outcome => bail!("{self} has no link to {target}: {outcome}"),
            })?;
        }
        Ok(())
    }
}
