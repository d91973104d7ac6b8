//! Finding the open TCP connections to some backends, on every path, and resetting them.
//!
//! A client takes a reset only with the exact sequence number that it expects, which we don't
//! know. But it answers an unexpected SYN with an ACK that has that number, and a rule answers the ACK.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use proxy_common::checksum::Sum;
use proxy_common::flow::Form;
use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::service::{MemberKey, ServicePortId};
use proxy_common::tcp::SYN;
use socket2::{Domain, Protocol, Socket, Type};

use super::conntrack::{Conntrack, Frontends};
use super::nftables::resets::{Resets, UNTRACKED};
use super::{Maps, sockets};

/// Linux answers one such SYN in half a second. The second is for a first that was lost.
const PROMPTS: usize = 2;
const PROMPT_INTERVAL: Duration = Duration::from_millis(550);

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    /// Its port is [`ServicePortId::NONE`] if no Service is known for the connection.
    pub backend: MemberKey,
    /// As the client sends it.
    request: Tuple,
    /// As it comes to netfilter.
    tracked: Tuple,
}

pub fn find(maps: &Maps, backends: &HashSet<(Ip, u16)>) -> io::Result<Vec<Connection>> {
    let mut found = HashMap::new();
    let mut note = |service_port, backend, request, tracked| {
        let backend = MemberKey::new(service_port, backend);
        found.entry(tracked).or_insert(Connection {
            backend,
            request,
            tracked,
        });
    };
    maps.scan_flows(|flow| {
        let tracked = flow.request(Form::Translated);
        if flow.protocol == TCP && flow.is_live() && backends.contains(&tracked.to()) {
            note(
                flow.service_port,
                tracked.to(),
                flow.request(Form::Original),
                tracked,
            );
        }
    })?;
    let mut entries = Vec::new();
    Conntrack::open()?.scan(Some(TCP), |entry| {
        let is_wanted =
            entry.is_assured && entry.is_open() && backends.contains(&entry.flow.translated.to());
        entries.extend(is_wanted.then_some(entry));
        Ok(())
    })?;
    if !entries.is_empty() {
        let (mut frontends, sockets) = (Frontends::new(maps)?, sockets::by_request(maps)?);
        for entry in entries {
            let request = entry.flow.original;
            let service_port = (frontends.of(&entry)?.map(|frontend| frontend.service_port))
                .or_else(|| Some(sockets.get(&request)?.service_port));
            note(
                service_port.unwrap_or(ServicePortId::NONE),
                entry.flow.translated.to(),
                request,
                request,
            );
        }
    }
    Ok(found.into_values().collect())
}

/// Takes about a second. Clients that send meanwhile are reset even if it fails to prompt the others.
pub fn reset(connections: &[Connection]) -> io::Result<()> {
    let to_backend = |connection: &Connection| {
        Tuple::new(
            TCP,
            connection.tracked.from(),
            connection.backend.endpoint(),
        )
    };
    let resets = Resets::of(&Vec::from_iter(connections.iter().map(to_backend)))?;
    let mut prompted = Ok(());
    for _ in 0..PROMPTS {
        prompted = prompt(connections);
        std::thread::sleep(PROMPT_INTERVAL);
    }
    drop(resets);
    // They would count for least-connection until they expired.
    let mut conntrack = Conntrack::open()?;
    (connections.iter()).try_for_each(|connection| conntrack.remove(&connection.tracked))?;
    prompted.map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("can't prompt the idle clients, which needs CAP_NET_RAW: {error}"),
        )
    })
}

fn prompt(connections: &[Connection]) -> io::Result<()> {
    for (domain, is_v4) in [(Domain::IPV4, true), (Domain::IPV6, false)] {
        let requests = connections.iter().map(|connection| connection.request);
        let mut requests = requests
            .filter(|request| request.source.is_v4() == is_v4)
            .peekable();
        if requests.peek().is_none() {
            continue;
        }
        let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
        socket.set_priority(UNTRACKED)?;
        socket.set_write_timeout(Some(Duration::from_millis(1)))?;
        for request in requests {
            // One client may have no route any more, or a firewall in front of it.
            let client = SocketAddr::new(request.source.into(), 0);
            let _ = socket.send_to(
                &challenge_syn(&request.reversed(), fastrand::u32(..)),
                &client.into(),
            );
        }
    }
    Ok(())
}

/// The kernel fills in an IPv4 header's length and checksum.
fn challenge_syn(tuple: &Tuple, seq: u32) -> Vec<u8> {
    const LEN: u8 = 20;
    const HOPS: u8 = 64;
    let ports = [
        tuple.source_port.to_be_bytes(),
        tuple.destination_port.to_be_bytes(),
    ]
    .concat();
    let mut tcp = [
        &ports[..],
        &seq.to_be_bytes(),
        &[0; 4],
        &[LEN << 2, SYN, 0xff, 0xff],
        &[0; 4],
    ]
    .concat();
    let pseudo_header = (Sum::default()
        .with_ip(tuple.source)
        .with_ip(tuple.destination))
    .with(u32::from_ne_bytes([0, TCP, 0, LEN]));
    let words = tcp
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from_ne_bytes(*word));
    let checksum = words.fold(pseudo_header, Sum::with).checksum();
    tcp[16..18].copy_from_slice(&checksum.to_ne_bytes());
    let ip = match (tuple.source.into(), tuple.destination.into()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => [
            &[0x45, 0, 0, 0, 0, 0, 0, 0, HOPS, TCP, 0, 0],
            &source.octets()[..],
            &destination.octets(),
        ]
        .concat(),
        _ => [
            &[0x60, 0, 0, 0, 0, LEN, TCP, HOPS],
            &tuple.source.octets[..],
            &tuple.destination.octets,
        ]
        .concat(),
    };
    [ip, tcp].concat()
}
