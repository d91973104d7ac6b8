//! TCP with both ends in hand, and long transfers that are checked by their hash.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;

use anyhow::{Context, Result, ensure};
use lab::{Endpoint, Host, PATIENCE, Target};
use ring::digest::{self, Digest, SHA256};
use socket2::SockRef;

/// Its length is prime, so no lost or repeated segment leaves a transfer looking the same.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 1_048_573];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// A listener on both families, whose connections the scenario takes itself.
pub struct Server {
    pub host: Host,
    listener: TcpListener,
}

impl Server {
    pub fn listen(host: Host, port: u16) -> Result<Self> {
        let listener = host.enter(|| Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?))?;
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
        Ok(Self { host, listener })
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::at(&self.host, self.listener.local_addr()?.port()))
    }

    /// Connects `client` to `target`, which must lead here.
    pub fn connect(&self, client: &Host, target: Target) -> Result<Ends> {
        let client: TcpStream = client.connect(target)?.socket().try_clone()?.into();
        let (server, _) = self.listener.accept().context("it led elsewhere")?;
        for end in [&client, &server] {
            end.set_read_timeout(Some(PATIENCE))?;
            end.set_write_timeout(Some(PATIENCE))?;
        }
        Ok(Ends { client, server })
    }
}

pub struct Ends {
    pub client: TcpStream,
    pub server: TcpStream,
}

impl Ends {
    pub fn upload(&self, cargo: &Cargo) -> Result<()> {
        cargo.ship(&self.client, &self.server).context("uploading")
    }

    pub fn download(&self, cargo: &Cargo) -> Result<()> {
        cargo
            .ship(&self.server, &self.client)
            .context("downloading")
    }

    pub fn both_ways(&self, cargo: &Cargo) -> Result<()> {
        self.upload(cargo)?;
        self.download(cargo)
    }
}

/// So many bytes of noise.
pub struct Cargo {
    size: usize,
    hash: Digest,
}

impl Cargo {
    pub fn of(size: usize) -> Self {
        let mut hash = digest::Context::new(&SHA256);
        pieces(size).for_each(|piece| hash.update(piece));
        let hash = hash.finish();
        Self { size, hash }
    }

    fn ship(&self, mut from: &TcpStream, to: &TcpStream) -> Result<()> {
        let hash = thread::scope(|scope| {
            // A sender that fails leaves the receiver short, which reports it.
            scope.spawn(move || pieces(self.size).try_for_each(|piece| from.write_all(piece)));
            self.receive(to)
        })?;
        ensure!(hash.as_ref() == self.hash.as_ref(), "it arrived damaged");
        Ok(())
    }

    fn receive(&self, mut stream: &TcpStream) -> Result<Digest> {
        let (mut hash, mut buffer) = (digest::Context::new(&SHA256), vec![0; 1 << 16]);
        for done in (0..self.size).step_by(buffer.len()) {
            buffer.truncate(self.size - done);
            let received = stream.read_exact(&mut buffer);
            received.with_context(|| format!("after {done} of {} bytes", self.size))?;
            hash.update(&buffer);
        }
        Ok(hash.finish())
    }
}

fn pieces(size: usize) -> impl Iterator<Item = &'static [u8]> {
    let starts = (0..size).step_by(NOISE.len());
    starts.map(move |start| &NOISE[..NOISE.len().min(size - start)])
}
