//! Removing and inserting entries of netfilter's connection table.
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL};
use proxy_common::net::{Ip, TCP, Tuple};

use crate::network::netlink::{Netlink, attribute};

const SUBSYSTEM: u16 = 1 << 8;
const NEW: u16 = SUBSYSTEM;
const GET: u16 = SUBSYSTEM | 1;
const DELETE: u16 = SUBSYSTEM | 2;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_NAT_SRC: u16 = 6;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_NAT_DST: u16 = 13;

const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// Each destination's number follows its source's.
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;

const CTA_NAT_V4_MINIP: u16 = 1;
const CTA_NAT_PROTO: u16 = 3;
const CTA_NAT_V6_MINIP: u16 = 4;
const CTA_PROTONAT_PORT_MIN: u16 = 1;

const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;
const TCP_ESTABLISHED: u8 = 3;
/// Netfilter missed the handshake, so it knows no window scale to judge segments by.
const BE_LIBERAL: u8 = 0x08;
/// Seen a reply, assured and confirmed.
const STATUS_ESTABLISHED: u32 = 0b1110;

pub struct Entry {
    /// A request before netfilter's NAT, and after it.
    pub request: Tuple,
    pub leaves_as: Tuple,
    pub mark: u32,
}

pub struct Conntrack(Netlink);

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Netlink::open_netfilter().map(Self)
    }

    /// Removes the entry that has `tuple` in either direction, and returns it.
    pub fn take(&mut self, tuple: &Tuple) -> io::Result<Option<Entry>> {
        let query = message(tuple, &[]);
        let taken = self.0.request_encoded(GET, 0, &query).and_then(|found| {
            self.0.request_encoded(DELETE, 0, &query)?;
            Ok(found.and_then(|payload| read_entry(payload.get(4..)?)))
        });
        match taken {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other,
        }
    }

    /// Adds a connection that is under way, and that lasts for `seconds` if it stays idle.
    pub fn insert_established(&mut self, entry: &Entry, seconds: u32) -> io::Result<()> {
        let tcp = [
            plain(CTA_PROTOINFO_TCP_STATE, &[TCP_ESTABLISHED]),
            plain(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, &[BE_LIBERAL; 2]),
            plain(CTA_PROTOINFO_TCP_FLAGS_REPLY, &[BE_LIBERAL; 2]),
        ];
        let mut attributes = vec![
            // The kernel applies the two translations to this.
            tuple_attribute(CTA_TUPLE_REPLY, &entry.request.reversed()),
            translation(CTA_NAT_DST, entry.leaves_as.to()),
            // Given even when it changes nothing, or a clash would be settled with another port.
            translation(CTA_NAT_SRC, entry.leaves_as.from()),
            plain(CTA_TIMEOUT, &seconds.to_be_bytes()),
            plain(CTA_MARK, &entry.mark.to_be_bytes()),
        ];
        if entry.request.protocol == TCP {
            attributes.push(nested(CTA_PROTOINFO, &[nested(CTA_PROTOINFO_TCP, &tcp)]));
        }
        let create = message(&entry.request, &attributes);
        self.0
            .request_encoded(NEW, NLM_F_CREATE | NLM_F_EXCL, &create)?;
        // Kernels disagree on the status that a new entry may be given, but not on an update.
        let status = plain(CTA_STATUS, &STATUS_ESTABLISHED.to_be_bytes());
        self.0
            .request_encoded(NEW, 0, &message(&entry.request, &[status]))
            .map(drop)
    }
}

fn message(request: &Tuple, attributes: &[Vec<u8>]) -> Vec<u8> {
    let family = if request.source.is_v4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    };
    [
        vec![family as u8, 0, 0, 0],
        tuple_attribute(CTA_TUPLE_ORIG, request),
        attributes.concat(),
    ]
    .concat()
}

fn plain(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len();
    let mut bytes = [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(len.next_multiple_of(4), 0);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    plain(kind | NLA_F_NESTED, &attributes.concat())
}

fn address(v4_kind: u16, v6_kind: u16, ip: Ip) -> Vec<u8> {
    match ip.into() {
        IpAddr::V4(ip) => plain(v4_kind, &ip.octets()),
        IpAddr::V6(ip) => plain(v6_kind, &ip.octets()),
    }
}

fn tuple_attribute(kind: u16, tuple: &Tuple) -> Vec<u8> {
    let addresses = [
        address(CTA_IP_V4_SRC, CTA_IP_V6_SRC, tuple.source),
        address(CTA_IP_V4_SRC + 1, CTA_IP_V6_SRC + 1, tuple.destination),
    ];
    let protocol = [
        plain(CTA_PROTO_NUM, &[tuple.protocol]),
        plain(CTA_PROTO_SRC_PORT, &tuple.source_port.to_be_bytes()),
        plain(
            CTA_PROTO_SRC_PORT + 1,
            &tuple.destination_port.to_be_bytes(),
        ),
    ];
    nested(
        kind,
        &[
            nested(CTA_TUPLE_IP, &addresses),
            nested(CTA_TUPLE_PROTO, &protocol),
        ],
    )
}

/// A range with no maximum is its minimum alone.
fn translation(kind: u16, (ip, port): (Ip, u16)) -> Vec<u8> {
    let port = plain(CTA_PROTONAT_PORT_MIN, &port.to_be_bytes());
    nested(
        kind,
        &[
            address(CTA_NAT_V4_MINIP, CTA_NAT_V6_MINIP, ip),
            nested(CTA_NAT_PROTO, &[port]),
        ],
    )
}

fn read_entry(attributes: &[u8]) -> Option<Entry> {
    Some(Entry {
        request: read_tuple(&attribute(attributes, CTA_TUPLE_ORIG)?)?,
        leaves_as: read_tuple(&attribute(attributes, CTA_TUPLE_REPLY)?)?.reversed(),
        mark: array(attributes, CTA_MARK).map_or(0, u32::from_be_bytes),
    })
}

fn read_tuple(attributes: &[u8]) -> Option<Tuple> {
    let addresses = attribute(attributes, CTA_TUPLE_IP)?;
    let protocol = attribute(attributes, CTA_TUPLE_PROTO)?;
    let end = |offset| {
        let v4 = array::<4>(&addresses, CTA_IP_V4_SRC + offset).map(IpAddr::from);
        let ip =
            v4.or_else(|| array::<16>(&addresses, CTA_IP_V6_SRC + offset).map(IpAddr::from))?;
        let port = u16::from_be_bytes(array(&protocol, CTA_PROTO_SRC_PORT + offset)?);
        Some((ip.into(), port))
    };
    let [number] = array(&protocol, CTA_PROTO_NUM)?;
    Some(Tuple::new(number, end(0)?, end(1)?))
}

fn array<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    attribute(attributes, kind)?.try_into().ok()
}
