//! Probing whether a node is up. Probes go to the node's own address, never to a pod's:
//! a NetworkPolicy that blocked a client would block a probe of the pod too.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use proxy_common::node::NodeContact;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

/// The service proxy's health port, and the kubelet's. A reset is an answer too.
const PORTS: [u16; 2] = [10256, 10250];

/// A node is dead if this many are lost. At 2% loss each way, they are all lost
/// by chance once in 270 million suspicions.
const PROBES: u32 = 6;
const PROBE_GAP: Duration = Duration::from_millis(50);
/// Each probe waits at least this long, and four round trips.
const LEAST_PATIENCE: Duration = Duration::from_millis(150);
const FIRST_PATIENCE: Duration = Duration::from_millis(1500);
const CONFIRMING_PROBES: u32 = 3;

/// An address and port of a node that has answered.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub address: SocketAddr,
    pub round_trip: Duration,
}

impl From<NodeContact> for Contact {
    fn from(stored: NodeContact) -> Self {
        Self {
            address: SocketAddr::new(stored.address.into(), stored.port),
            round_trip: Duration::from_micros(stored.round_trip_micros.into()),
        }
    }
}

impl From<Contact> for NodeContact {
    fn from(contact: Contact) -> Self {
        Self {
            address: contact.address.ip().into(),
            round_trip_micros: contact.round_trip.as_micros() as u32,
            port: contact.address.port(),
            _pad: [0; 2],
        }
    }
}

impl Contact {
    pub fn patience(&self) -> Duration {
        LEAST_PATIENCE.max(self.round_trip * 4)
    }
}

async fn probe_once(address: SocketAddr, patience: Duration) -> Option<Contact> {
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

/// Probes the node's addresses and ports in turn, and returns the first that answers.
pub async fn first_contact(ips: &[IpAddr]) -> Option<Contact> {
    for port in PORTS {
        for ip in ips {
            if let Some(contact) = measure(SocketAddr::new(*ip, port)).await {
                return Some(contact);
            }
        }
    }
    None
}

/// A slow answer may have waited for a retransmit, or for the node to come back. Its time would
/// put off every later ejection, so further probes have to confirm it.
async fn measure(address: SocketAddr) -> Option<Contact> {
    let mut contact = probe_once(address, FIRST_PATIENCE).await?;
    for _ in 0..CONFIRMING_PROBES {
        if contact.patience() > LEAST_PATIENCE
            && let Some(again) = probe_once(address, FIRST_PATIENCE).await
        {
            contact.round_trip = contact.round_trip.min(again.round_trip);
        }
    }
    Some(contact)
}

pub async fn answers(contact: Contact) -> bool {
    probe_once(contact.address, contact.patience())
        .await
        .is_some()
}

/// Whether `suspect` is silent while one of `peers` (other nodes and API servers) answers.
/// If our own link were down all would be silent, so a peer must answer both as the
/// probes begin and as they end.
pub async fn is_dead(suspect: Contact, peers: Vec<SocketAddr>) -> bool {
    let peers: Vec<_> = peers
        .into_iter()
        .filter(|peer| is_elsewhere(*peer))
        .collect();
    let is_silent = async {
        let probe = |number| async move {
            sleep(PROBE_GAP * number).await;
            answers(suspect).await
        };
        !any((0..PROBES).map(probe)).await
    };
    let peer_answers = |delay| {
        let peers = &peers;
        async move {
            sleep(delay).await;
            any(peers
                .iter()
                .map(|peer| async { probe_once(*peer, suspect.patience()).await.is_some() }))
            .await
        }
    };
    // The first waits one gap, so that a healthy suspect costs one probe in all.
    let is_link_up = async {
        join_all([PROBE_GAP, PROBE_GAP * (PROBES - 2)].map(peer_answers))
            .await
            .into_iter()
            .all(|answered| answered)
    };
    let require = |condition: bool| condition.then_some(()).ok_or(());
    tokio::try_join!(async { require(is_silent.await) }, async {
        require(is_link_up.await)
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

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpStream};

    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_retransmit_is_not_taken_for_the_round_trip() {
        const RETRANSMIT: Duration = Duration::from_millis(900);
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let listener = socket.listen(0).unwrap();
        let address = listener.local_addr().unwrap();
        // It fills the queue, so the first SYN is lost.
        let _waiting = TcpStream::connect(address).unwrap();
        let recover = async {
            sleep(PROBE_GAP).await;
            socket2::SockRef::from(&listener).listen(16).unwrap();
        };

        let started = Instant::now();
        let contact = tokio::join!(measure(address), recover).0.unwrap();
        assert!(started.elapsed() > RETRANSMIT, "no SYN was lost");
        assert!(contact.round_trip < RETRANSMIT, "{contact:?}");
    }
}
