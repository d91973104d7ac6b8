//! More idle TCP connections than a process may have sockets.
//!
//! Each has a real handshake. Most then lose both sockets without a packet being sent, so the nodes
//! between go on tracking them. A sample keeps its sockets, to be checked afterwards.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

use crate::faults::load::Failure;
use crate::faults::testbed::Testbed;
use crate::faults::{Attempts, Traffic};
use crate::{Endpoint, Host, Node, PATIENCE, Target, in_parallel};

const PORT: u16 = 8054;
const FIRST_SOURCE_PORT: u16 = 2000;
const CONNECTIONS_PER_POD: usize = 15_000;
/// One connection in this many keeps its sockets.
const SAMPLED: u16 = 100;

/// The backends of a Service that only accepts connections.
pub struct Listeners {
    sockets: Vec<TcpListener>,
    target: Target,
}

impl Listeners {
    pub fn start(testbed: &Testbed) -> Result<Self> {
        let sockets = in_parallel(&testbed.backends, |pod| {
            pod.enter(|| Ok(TcpListener::bind((pod.ips().v4, PORT))?))
        })?;
        let endpoints = testbed.backends.iter().map(|pod| Endpoint::at(pod, PORT));
        let service = testbed
            .cluster
            .service("idle", |s| s.endpoints(endpoints))?;
        let target = service.keep().cluster_ip(80).v4().tcp()[0];
        Ok(Self { sockets, target })
    }

    fn accept(&self) -> Result<TcpStream> {
        let mut watched: Vec<_> = (self.sockets.iter())
            .map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
            .collect();
        poll(&mut watched, PollTimeout::try_from(PATIENCE)?)?;
        let ready = watched.iter().position(|fd| fd.any() == Some(true));
        let listener = &self.sockets[ready.context("a handshake did not reach its backend")?];
        Ok(listener.accept()?.0)
    }
}

#[derive(Default)]
pub struct IdleConnections {
    sample: Vec<[TcpStream; 2]>,
    /// A pod's flows may be removed along with its device.
    pods: Vec<Host>,
}

impl IdleConnections {
    /// The socket path keeps no flows, so these come from pods that it doesn't see.
    pub fn open(node: &Node, listeners: &Listeners, count: usize) -> Result<Self> {
        let mut idle = Self::default();
        for first in (0..count).step_by(CONNECTIONS_PER_POD) {
            let pod = node.unhooked_pod("idler")?;
            let ports = (FIRST_SOURCE_PORT..).take(CONNECTIONS_PER_POD.min(count - first));
            pod.enter(|| {
                for port in ports {
                    let ends = connect(&pod, port, listeners)
                        .with_context(|| format!("opening an idle connection from {pod}"))?;
                    if port % SAMPLED == 0 {
                        idle.sample.push(ends);
                    } else {
                        // In repair mode, closing a socket sends nothing.
                        (ends.iter())
                            .try_for_each(|end| setsockopt(end, sockopt::TcpRepair, &1))?;
                    }
                }
                Ok(())
            })?;
            idle.pods.push(pod);
        }
        Ok(idle)
    }

    /// Counts the sample as [`Traffic::OpenTcp`]. The backend speaks first, which works only if the
    /// node still has the flow.
    pub fn check(self, attempts: &mut Attempts) {
        attempts.tried.insert(Traffic::OpenTcp, self.sample.len());
        let begun = Instant::now();
        for [client, backend] in &self.sample {
            // Once some have waited in vain, the rest get only a moment each.
            let patience = PATIENCE.saturating_sub(begun.elapsed()).max(PATIENCE / 100);
            let pass = |mut from: &TcpStream, mut to: &TcpStream| {
                to.set_read_timeout(Some(patience))?;
                from.write_all(b"?")?;
                to.read_exact(&mut [0])
            };
            if let Err(error) = pass(backend, client).and_then(|()| pass(client, backend)) {
                attempts.failures.push(Failure {
                    traffic: Traffic::OpenTcp,
                    begun,
                    what: format!("an idle connection: {error}"),
                });
            }
        }
    }
}

/// The client's end and the backend's.
fn connect(pod: &Host, port: u16, listeners: &Listeners) -> Result<[TcpStream; 2]> {
    let socket = pod.socket_here(listeners.target)?;
    socket.bind(&SocketAddr::from((pod.ips().v4, port)).into())?;
    socket.connect_timeout(&listeners.target.address.into(), PATIENCE)?;
    Ok([socket.into(), listeners.accept()?])
}
