//! Asking whether a node is there. It is the node's own address that is asked,
//! never a pod's: the policy that blocked a client would block that probe too.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

/// The service proxy's health port, and the kubelet's. A reset is an answer too.
const PORTS: [u16; 2] = [10256, 10250];

/// A death takes this many lost probes. At 2% loss each way, they are all lost
/// by chance once in 270 million suspicions.
const PROBES: u32 = 6;
const PROBE_GAP: Duration = Duration::from_millis(50);
/// Each probe waits at least this long, and four round trips.
const LEAST_PATIENCE: Duration = Duration::from_millis(150);
const FIRST_PATIENCE: Duration = Duration::from_millis(1500);

/// An address and port of a node that has answered.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub address: SocketAddr,
    pub round_trip: Duration,
}

impl Contact {
    pub fn patience(&self) -> Duration {
        LEAST_PATIENCE.max(self.round_trip * 4)
    }
}

async fn knock(address: SocketAddr, patience: Duration) -> Option<Contact> {
    let started = Instant::now();
    match timeout(patience, TcpStream::connect(address)).await.ok()? {
        // A reset leaves nothing behind at either end.
        Ok(stream) => drop(socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))),
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset
            ) => {}
        Err(_) => return None,
    }
    Some(Contact {
        address,
        round_trip: started.elapsed(),
    })
}

/// The first port of the node that answers.
pub async fn meet(ips: &[IpAddr]) -> Option<Contact> {
    for port in PORTS {
        for ip in ips {
            if let Some(contact) = knock(SocketAddr::new(*ip, port), FIRST_PATIENCE).await {
                return Some(contact);
            }
        }
    }
    None
}

pub async fn answers(contact: Contact) -> bool {
    knock(contact.address, contact.patience()).await.is_some()
}

/// Whether `suspect` is silent while a witness is not. Our own dead link would
/// silence both, so one must answer as the probes begin and as they end.
pub async fn is_dead(suspect: Contact, witnesses: Vec<SocketAddr>) -> bool {
    let witnesses: Vec<_> = witnesses
        .into_iter()
        .filter(|witness| is_elsewhere(*witness))
        .collect();
    let is_silent = async {
        let probe = |number| async move {
            sleep(PROBE_GAP * number).await;
            answers(suspect).await
        };
        !any((0..PROBES).map(probe)).await
    };
    let witness_answers = |delay| {
        let witnesses = &witnesses;
        async move {
            sleep(delay).await;
            any(witnesses
                .iter()
                .map(|witness| async { knock(*witness, suspect.patience()).await.is_some() }))
            .await
        }
    };
    // The first waits one gap, so that a healthy suspect costs one probe in all.
    let is_witnessed = async {
        join_all([PROBE_GAP, PROBE_GAP * (PROBES - 2)].map(witness_answers))
            .await
            .into_iter()
            .all(|answered| answered)
    };
    let require = |condition: bool| condition.then_some(()).ok_or(());
    tokio::try_join!(async { require(is_silent.await) }, async {
        require(is_witnessed.await)
    })
    .is_ok()
}

async fn any(attempts: impl Iterator<Item = impl Future<Output = bool>>) -> bool {
    attempts
        .collect::<FuturesUnordered<_>>()
        .any(std::future::ready)
        .await
}

/// An API server on this node would answer with our link down. The route to one
/// of our own addresses has that address as its source.
fn is_elsewhere(address: SocketAddr) -> bool {
    let source = || {
        let socket = UdpSocket::bind((crate::model::Family::of(address.ip()).unspecified(), 0))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    source().is_ok_and(|source| source.ip() != address.ip() && !source.ip().is_loopback())
}
