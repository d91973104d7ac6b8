//! A packet capture on the network between the nodes.

use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use lab::Host;
use socket2::{Domain, Protocol, Socket, Type};

use crate::testbed::STARTUP;

const ETH_P_ALL: u16 = 3;
const ICMPV6: u8 = 58;
const HOP_BY_HOP: u8 = 0;

/// An IP packet's outer headers.
#[derive(Debug)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// The first bytes after the IP header, such as the ports.
    pub start: [u8; 4],
}

impl Packet {
    /// Reads an Ethernet frame. `None` for one that isn't IP.
    fn parse(frame: &[u8]) -> Option<Self> {
        fn bytes<const N: usize>(packet: &[u8], at: usize) -> Option<[u8; N]> {
            packet.get(at..)?.first_chunk().copied()
        }
        let ip = frame.get(14..)?;
        match bytes(frame, 12)? {
            [0x08, 0x00] => Some(Self {
                source: bytes::<4>(ip, 12)?.into(),
                destination: bytes::<4>(ip, 16)?.into(),
                protocol: ip[9],
                start: bytes(ip, usize::from(ip[0] & 0xf) * 4).unwrap_or_default(),
            }),
            [0x86, 0xdd] => Some(Self {
                source: bytes::<16>(ip, 8)?.into(),
                destination: bytes::<16>(ip, 24)?.into(),
                protocol: ip[6],
                start: bytes(ip, 40).unwrap_or_default(),
            }),
            _ => None,
        }
    }

    /// Neighbour discovery, and multicast membership reports.
    pub fn is_link_upkeep(&self) -> bool {
        match self.protocol {
            ICMPV6 => (133..=136).contains(&self.start[0]),
            HOP_BY_HOP => self.destination.is_multicast(),
            _ => false,
        }
    }

    pub fn source_port(&self) -> u16 {
        u16::from_be_bytes([self.start[0], self.start[1]])
    }

    pub fn destination_port(&self) -> u16 {
        u16::from_be_bytes([self.start[2], self.start[3]])
    }
}

/// The IP packets that cross any device of `host` while `traffic` runs.
pub fn during(host: &Host, traffic: impl FnOnce() -> Result<()>) -> Result<Vec<Packet>> {
    let everything = Protocol::from(i32::from(ETH_P_ALL.to_be()));
    let socket = host.enter(|| Ok(Socket::new(Domain::PACKET, Type::RAW, Some(everything))?))?;
    socket.set_recv_buffer_size(16 << 20)?;
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;

    let (is_over, deadline) = (AtomicBool::new(false), Instant::now() + STARTUP);
    let read_all = || {
        let (mut packets, mut frame) = (Vec::new(), [0; 128]);
        while Instant::now() < deadline {
            match (&socket).read(&mut frame) {
                Ok(length) => packets.extend(Packet::parse(&frame[..length])),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if is_over.load(Ordering::SeqCst) => return Ok(packets),
                Err(_) => {}
            }
        }
        Err(anyhow!("the capture did not end"))
    };
    thread::scope(|scope| {
        let reader = scope.spawn(read_all);
        let outcome = traffic();
        is_over.store(true, Ordering::SeqCst);
        let packets = reader.join().map_err(|_| anyhow!("the capture panicked"))?;
        outcome.and(packets)
    })
}
