//! A server that says who it is, and whom it heard from.
//!
//! Over TCP and UDP alike, it answers each line with `NAME SOURCE LINE`.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::sys::raise_priority;
use crate::{Endpoint, Host, Targets, eventually, lock};

/// The port that [`Node::backend`](crate::Node::backend) listens on.
pub const BACKEND_PORT: u16 = 8080;

/// A running server, which reads as its [`Host`], so it can be a client too. Dropping it stops the
/// listeners, and leaves open connections alone.
pub struct Backend {
    host: Host,
    name: String,
    port: u16,
    counts: Arc<Counts>,
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

#[derive(Default)]
struct Counts {
    datagrams: AtomicUsize,
    connections: AtomicUsize,
}

impl Host {
    /// Starts a backend on `port` of this host's two addresses.
    pub fn serve(&self, name: &str, port: u16) -> Result<Backend> {
        let counts = Arc::new(Counts::default());
        let (stop_signal, stop) = io::pipe()?;
        let thread = self.enter(|| {
            let server = Arc::new(Server {
                name: name.into(),
                sockets: (self.ips().both().into_iter())
                    .map(|ip| listen((ip, port).into()))
                    .collect::<io::Result<_>>()
                    .with_context(|| format!("listening on port {port} of {self}"))?,
                counts: counts.clone(),
                answering: Mutex::default(),
            });
            lock(&SERVERS).push(Arc::downgrade(&server));
            Ok(thread::spawn(move || server.run(&stop_signal)))
        })?;
        Ok(Backend {
            host: self.clone(),
            name: name.into(),
            port,
            counts,
            running: Some((stop, thread)),
        })
    }
}

impl Backend {
    /// The name in its answers.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// A ready endpoint that leads here.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(&self.host, self.port)
    }

    /// Its own addresses, with no Service in between.
    pub fn direct(&self) -> Targets {
        Targets::new(self.ips().both(), self.port)
    }

    /// How many UDP datagrams it has received.
    pub fn datagrams(&self) -> usize {
        self.counts.datagrams.load(Ordering::SeqCst)
    }

    /// How many TCP connections it has accepted.
    pub fn connections(&self) -> usize {
        self.counts.connections.load(Ordering::SeqCst)
    }
}

impl Deref for Backend {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            // Nobody else holds its sockets meanwhile, so its ports are free afterwards.
            let _servers = lock(&SERVERS);
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let (tcp, udp) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
    socket2::SockRef::from(&tcp).listen(4096)?;
    socket2::SockRef::from(&udp).set_recv_buffer_size(4 << 20)?;
    tcp.set_nonblocking(true)?;
    udp.set_nonblocking(true)?;
    Ok((tcp, udp))
}

struct Server {
    name: String,
    sockets: Vec<(TcpListener, UdpSocket)>,
    counts: Arc<Counts>,
    /// Held from reading a datagram until its answer is sent.
    answering: Mutex<()>,
}

static SERVERS: Mutex<Vec<Weak<Server>>> = Mutex::new(Vec::new());

/// Waits until every backend has answered the datagrams that have reached it. After this,
/// silence can't mean that a backend's thread has yet to run.
pub fn await_backends() -> Result<()> {
    let mut servers = lock(&SERVERS);
    servers.retain(|server| server.strong_count() > 0);
    (servers.iter().filter_map(Weak::upgrade)).try_for_each(|server| server.await_idle())
}

impl Server {
    fn await_idle(&self) -> Result<()> {
        eventually(|| {
            let _answering = lock(&self.answering);
            let is_waiting = |(_, udp): &(_, UdpSocket)| udp.peek_from(&mut []).is_ok();
            ensure!(
                !self.sockets.iter().any(is_waiting),
                "{} is stuck",
                self.name
            );
            Ok(())
        })
    }

    /// Serves until the other end of `stop_signal` closes.
    fn run(&self, stop_signal: &PipeReader) {
        // On a busy machine, one thread with an equal share can't keep up with many clients' threads.
        let _ = raise_priority();
        let sockets = self
            .sockets
            .iter()
            .flat_map(|(tcp, udp)| [tcp.as_fd(), udp.as_fd()]);
        let mut watched: Vec<_> = std::iter::once(stop_signal.as_fd())
            .chain(sockets)
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let mut buffer = vec![0; 1 << 16];
        while watched[0].any() != Some(true) {
            for (tcp, udp) in &self.sockets {
                // An error here is one client's loss, which that client reports.
                if let Ok((stream, source)) = tcp.accept() {
                    self.counts.connections.fetch_add(1, Ordering::SeqCst);
                    let heading = self.heading(source);
                    thread::spawn(move || converse(&stream, &heading));
                }
                let _answering = lock(&self.answering);
                if let Ok((length, source)) = udp.recv_from(&mut buffer) {
                    self.counts.datagrams.fetch_add(1, Ordering::SeqCst);
                    let _ =
                        udp.send_to(&[&self.heading(source), &buffer[..length]].concat(), source);
                }
            }
            let _ = poll(&mut watched, PollTimeout::NONE);
        }
    }

    fn heading(&self, source: SocketAddr) -> Vec<u8> {
        format!("{} {source} ", self.name).into_bytes()
    }
}

fn converse(mut stream: &TcpStream, heading: &[u8]) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut lines = BufReader::new(stream);
    loop {
        let mut answer = heading.to_vec();
        if lines.read_until(b'\n', &mut answer)? == 0 {
            return Ok(());
        }
        stream.write_all(&answer)?;
    }
}
