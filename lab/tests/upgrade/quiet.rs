//! Flows that are silent while the proxy changes, and on which the backend then speaks first.
//!
//! A busy flow could hide a lost entry, since its next request may choose the same backend again.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use anyhow::{Context, Result, ensure};
use lab::{Connection, Endpoint, Family, Host, PATIENCE, Protocol, Target};
use socket2::SockRef;

const PORT: u16 = 8081;

/// A backend that answers only when the test says so.
pub struct QuietBackend {
    pod: Host,
    sockets: [(TcpListener, UdpSocket); 2],
}

pub struct QuietFlow<'a> {
    name: String,
    client: Connection,
    backend: BackendEnd<'a>,
}

enum BackendEnd<'a> {
    Tcp(TcpStream),
    Udp(&'a UdpSocket, SocketAddr),
}

impl QuietBackend {
    pub fn start(pod: Host) -> Result<Self> {
        let listen = |ip| {
            let (tcp, udp) = (TcpListener::bind((ip, PORT))?, UdpSocket::bind((ip, PORT))?);
            // Accepted sockets inherit the timeout.
            SockRef::from(&tcp).set_read_timeout(Some(PATIENCE))?;
            udp.set_read_timeout(Some(PATIENCE))?;
            anyhow::Ok((tcp, udp))
        };
        let [v4, v6] = pod.ips().both();
        let sockets = pod.enter(|| Ok([listen(v4)?, listen(v6)?]))?;
        Ok(Self { pod, sockets })
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(&self.pod, PORT)
    }

    /// A UDP flow is left with a request that has had no reply.
    pub fn open(&self, from: &Host, target: Target) -> Result<QuietFlow<'_>> {
        let (tcp, udp) = &self.sockets[usize::from(target.family() == Family::V6)];
        let client = from.connect(target)?;
        client.socket().set_read_timeout(Some(PATIENCE))?;
        let backend = if target.protocol == Protocol::Tcp {
            BackendEnd::Tcp(tcp.accept()?.0)
        } else {
            client.socket().send(b"?")?;
            BackendEnd::Udp(udp, udp.recv_from(&mut [0])?.1)
        };
        Ok(QuietFlow {
            name: format!("the quiet flow from {from} to {target}"),
            client,
            backend,
        })
    }
}

impl QuietFlow<'_> {
    pub fn check(&self) -> Result<()> {
        self.exchange().context(self.name.clone())
    }

    fn exchange(&self) -> Result<()> {
        let mut client = self.client.socket();
        match &self.backend {
            BackendEnd::Tcp(stream) => (&*stream).write(b"!")?,
            BackendEnd::Udp(socket, source) => socket.send_to(b"!", source)?,
        };
        client.read_exact(&mut [0]).context("the reply was lost")?;
        client.write_all(b"?")?;
        match &self.backend {
            BackendEnd::Tcp(stream) => (&*stream).read_exact(&mut [0])?,
            BackendEnd::Udp(socket, before) => {
                let (_, after) = socket.recv_from(&mut [0])?;
                ensure!(after == *before, "its source {before} became {after}");
            }
        }
        Ok(())
    }
}
