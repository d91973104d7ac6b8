//! An IPv4 echo server on one thread. It answers a datagram after a set delay, and closes a
//! connection as soon as it has answered.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::SockRef;

use crate::{Endpoint, Host};

const PORT: u16 = 8053;
/// Holds seconds of requests, so a starved thread doesn't look like a proxy that loses them.
const RECEIVE_BUFFER: usize = 32 << 20;

/// Dropping it stops the thread.
pub struct Server {
    endpoint: Endpoint,
    _stop: PipeWriter,
}

impl Server {
    pub fn start(pod: &Host, delay: Duration) -> Result<Self> {
        let (stop_signal, stop) = io::pipe()?;
        let address = (pod.ips().v4, PORT);
        let (tcp, udp) =
            pod.enter(|| Ok((TcpListener::bind(address)?, UdpSocket::bind(address)?)))?;
        SockRef::from(&tcp).listen(4096)?;
        setsockopt(&udp, sockopt::RcvBufForce, &RECEIVE_BUFFER)?;
        tcp.set_nonblocking(true)?;
        udp.set_nonblocking(true)?;
        thread::spawn(move || serve(&tcp, &udp, delay, &stop_signal));
        Ok(Self {
            endpoint: Endpoint::at(pod, PORT),
            _stop: stop,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }
}

/// An error on a socket is one client's loss, which that client reports.
fn serve(tcp: &TcpListener, udp: &UdpSocket, delay: Duration, stop_signal: &PipeReader) {
    let (mut streams, mut replies) = (Vec::<TcpStream>::new(), VecDeque::new());
    let mut buffer = [0; 128];
    loop {
        let sources = [stop_signal.as_fd(), tcp.as_fd(), udp.as_fd()];
        let mut watched: Vec<_> = (sources.into_iter().chain(streams.iter().map(AsFd::as_fd)))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let timeout = PollTimeout::from((!replies.is_empty()).then_some(1u8));
        let _ = poll(&mut watched, timeout);
        if watched[0].any() == Some(true) {
            return;
        }

        while let Ok((stream, _)) = tcp.accept() {
            streams.extend(stream.set_nonblocking(true).map(|()| stream));
        }
        streams.retain_mut(|stream| match stream.read(&mut buffer) {
            Ok(length) => {
                let _ = stream.write_all(&buffer[..length]);
                false
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });

        while let Ok((length, source)) = udp.recv_from(&mut buffer) {
            replies.push_back((Instant::now() + delay, source, buffer[..length].to_vec()));
        }
        let now = Instant::now();
        while let Some((_, source, line)) = replies.pop_front_if(|(due, ..)| *due <= now) {
            let _ = udp.send_to(&line, source);
        }
    }
}
