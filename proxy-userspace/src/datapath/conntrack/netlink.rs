//! Listing, removing and inserting entries of netfilter's connection table.
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use proxy_common::net::{Ip, TCP, Tuple};

use crate::network::netlink::{Message, Netlink, attribute, nested, plain};

const SUBSYSTEM: u16 = 1 << 8;
const NEW: u16 = SUBSYSTEM;
const GET: u16 = SUBSYSTEM | 1;
const DELETE: u16 = SUBSYSTEM | 2;
const GET_STATS: u16 = SUBSYSTEM | 5;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_NAT_SRC: u16 = 6;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_ID: u16 = 12;
const CTA_NAT_DST: u16 = 13;
const CTA_ZONE: u16 = 18;
const CTA_TIMESTAMP: u16 = 20;
const CTA_FILTER: u16 = 25;

const CTA_TIMESTAMP_START: u16 = 1;

const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;

const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_TUPLE_ZONE: u16 = 3;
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
const TCP_CLOSE: u8 = 8;
/// No segment is invalid for lying outside the window.
const BE_LIBERAL: u8 = 0x08;
/// Data awaits its ACK, which shortens the timeout. And an ACK is known, by which resets are judged.
const SEQUENCE_NOTES: u8 = 0x10 | 0x20;
/// Seen a reply, assured and confirmed.
const STATUS_ESTABLISHED: u32 = 0b1110;

const STATUS_SEEN_REPLY: u32 = 0b10;
const STATUS_ASSURED: u32 = 0b100;
const STATUS_DNAT: u32 = 1 << 5;
const STATUS_SEQ_ADJUST: u32 = 1 << 6;
/// From here on, both ends have closed or one has reset.
const TCP_LAST_ACK: u8 = 6;

/// A packet can make a new entry between the removal of the old one and the insertion.
const INSERT_TRIES: usize = 10;

/// A request before netfilter's NAT, and after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    pub original: Tuple,
    pub translated: Tuple,
}

impl Translation {
    pub fn changes_destination(&self) -> bool {
        self.original.to() != self.translated.to()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub flow: Translation,
    pub is_answered: bool,
    /// For UDP, it has lasted long enough to be a stream.
    pub is_assured: bool,
    /// Netfilter changes its destination. It doesn't for IPVS, which only records the backend here.
    pub is_dnat: bool,
    /// A helper reads its payload, or netfilter changes its sequence numbers.
    pub needs_every_packet: bool,
    /// In nanoseconds since 1970, if `nf_conntrack_timestamp` is set.
    pub started: Option<u64>,
    /// As `enum tcp_conntrack` numbers it. `None` for another protocol.
    pub tcp_state: Option<u8>,
    /// How long it lasts if it stays idle.
    pub seconds_left: u32,
    pub mark: u32,
    /// Tells it from a later entry with the same tuple.
    id: [u8; 4],
    zone: Option<[u8; 2]>,
}

impl Entry {
    pub fn is_open(&self) -> bool {
        self.tcp_state.is_none_or(|state| state < TCP_LAST_ACK)
    }

    pub fn is_established(&self) -> bool {
        self.is_answered && self.tcp_state.is_none_or(|state| state == TCP_ESTABLISHED)
    }

    /// An entry whose directions are in different zones counts as in the default one.
    pub fn zone(&self) -> Zone {
        (self.zone).map_or(Zone::Default, |id| Zone::OfBoth(u16::from_be_bytes(id)))
    }
}

/// Packets find only the entries of their own zone, which is 0 unless a rule sets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Default,
    /// Requests are in zone 0.
    OfReplies(u16),
    OfBoth(u16),
}

/// A connection that is under way, as it is written to the table.
#[derive(Clone, Copy, Debug)]
pub struct Established {
    pub flow: Translation,
    pub mark: u32,
    /// How long it lasts if it stays idle.
    pub seconds: u32,
}

pub struct Conntrack(Netlink);

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Netlink::open_netfilter().map(Self)
    }

    /// Fails if the kernel has no netlink interface to conntrack.
    pub fn ping(&mut self) -> io::Result<()> {
        self.0.request_encoded(GET_STATS, 0, &[0; 4]).map(drop)
    }

    /// Shows `visit` each entry that has ports, or only those of one protocol.
    pub fn scan(
        &mut self,
        protocol: Option<u8>,
        mut visit: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        // The kernel filters by protocol only within one family.
        let filtered = |protocol| {
            let number = nested(CTA_TUPLE_PROTO, &[plain(CTA_PROTO_NUM, &[protocol])]);
            let flags = plain(CTA_FILTER_ORIG_FLAGS, &FILTER_BY_PROTOCOL.to_ne_bytes());
            let filter = [
                nested(CTA_TUPLE_ORIG, &[number]),
                nested(CTA_FILTER, &[flags]),
            ]
            .concat();
            [libc::AF_INET, libc::AF_INET6]
                .map(|family| [&[family as u8, 0, 0, 0], &filter[..]].concat())
                .to_vec()
        };
        let mut result = Ok(());
        for query in protocol.map_or(vec![vec![0; 4]], filtered) {
            self.0.dump_each(GET, &query, |payload| {
                if let Some(entry) = payload
                    .get(4..)
                    .and_then(read_entry)
                    .filter(|_| result.is_ok())
                {
                    result = visit(entry);
                }
            })?;
        }
        result
    }

    pub fn remove_where(
        &mut self,
        protocol: u8,
        mut is_stale: impl FnMut(&Entry) -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut stale = Vec::new();
        self.scan(Some(protocol), |entry| {
            stale.extend(is_stale(&entry)?.then_some(entry));
            Ok(())
        })?;
        for entry in stale {
            let mut identity = vec![plain(CTA_ID, &entry.id)];
            identity.extend(entry.zone.map(|zone| plain(CTA_ZONE, &zone)));
            let request = message(&entry.flow.original, &identity);
            match self.0.request_encoded(DELETE, 0, &request) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// The entry that has `tuple` in either direction.
    pub fn find(&mut self, tuple: &Tuple) -> io::Result<Option<Entry>> {
        match self.0.request_encoded(GET, 0, &message(tuple, &[])) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => Ok(found?.and_then(|payload| read_entry(payload.get(4..)?))),
        }
    }

    /// Has it accept a TCP connection's segments although it misses others.
    pub fn be_liberal(&mut self, entry: &Entry) -> io::Result<()> {
        self.update_tcp(entry, [BE_LIBERAL; 2], Vec::new(), None)
    }

    /// Has it forget what it concluded from those that it saw, and last `seconds` from now.
    pub fn forget_sequences(&mut self, entry: &Entry, seconds: Option<u32>) -> io::Result<()> {
        self.update_tcp(entry, [0, SEQUENCE_NOTES], Vec::new(), seconds)
    }

    /// As a reset would.
    pub fn close(&mut self, entry: &Entry, seconds: Option<u32>) -> io::Result<()> {
        let state = plain(CTA_PROTOINFO_TCP_STATE, &[TCP_CLOSE]);
        self.update_tcp(entry, [0, SEQUENCE_NOTES], state, seconds)
    }

    fn update_tcp(
        &mut self,
        entry: &Entry,
        flags_and_mask: [u8; 2],
        state: Vec<u8>,
        seconds: Option<u32>,
    ) -> io::Result<()> {
        let tcp = [
            state,
            plain(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, &flags_and_mask),
            plain(CTA_PROTOINFO_TCP_FLAGS_REPLY, &flags_and_mask),
        ];
        let mut attributes = vec![nested(CTA_PROTOINFO, &[nested(CTA_PROTOINFO_TCP, &tcp)])];
        attributes.extend(seconds.map(|seconds| plain(CTA_TIMEOUT, &seconds.to_be_bytes())));
        match (self.0).request_encoded(NEW, 0, &message(&entry.flow.original, &attributes)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Removes the entry that has `tuple` in either direction, if there is one.
    pub fn remove(&mut self, tuple: &Tuple) -> io::Result<()> {
        match self.0.request_encoded(DELETE, 0, &message(tuple, &[])) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Adds `connection` in place of the entries that have its tuples, and of the one that
    /// has the tuple `known_as`.
    pub fn replace(
        &mut self,
        known_as: Option<Tuple>,
        connection: &Established,
        zone: Zone,
    ) -> io::Result<()> {
        let Established {
            flow,
            mark,
            seconds,
        } = connection;
        let (mut reply_zone, mut whole_zone) = (Vec::new(), Vec::new());
        match zone {
            Zone::Default => {}
            Zone::OfReplies(id) => reply_zone = plain(CTA_TUPLE_ZONE, &id.to_be_bytes()),
            Zone::OfBoth(id) => whole_zone = plain(CTA_ZONE, &id.to_be_bytes()),
        }
        let displaced_reply = reply_zone.is_empty().then(|| flow.translated.reversed());
        let message = |tuple: &Tuple, attributes: &[Vec<u8>]| {
            [message(tuple, attributes), whole_zone.clone()].concat()
        };
        // Netfilter missed the handshake, so it knows no window scale to check segments with.
        let tcp = [
            plain(CTA_PROTOINFO_TCP_STATE, &[TCP_ESTABLISHED]),
            plain(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, &[BE_LIBERAL; 2]),
            plain(CTA_PROTOINFO_TCP_FLAGS_REPLY, &[BE_LIBERAL; 2]),
        ];
        let mut attributes = vec![
            // The kernel applies the two translations to this.
            nested(
                CTA_TUPLE_REPLY,
                &[tuple_attributes(&flow.original.reversed()), reply_zone],
            ),
            translation(CTA_NAT_DST, flow.translated.to()),
            // Given even when it changes nothing, or a clash would be settled with another port.
            translation(CTA_NAT_SRC, flow.translated.from()),
            plain(CTA_TIMEOUT, &seconds.to_be_bytes()),
            plain(CTA_MARK, &mark.to_be_bytes()),
        ];
        if flow.original.protocol == TCP {
            attributes.push(nested(CTA_PROTOINFO, &[nested(CTA_PROTOINFO_TCP, &tcp)]));
        }
        let displaced = [Some(flow.original), known_as, displaced_reply];
        let mut messages = Vec::from_iter(displaced.iter().flatten().map(|tuple| Message {
            kind: DELETE,
            flags: 0,
            payload: message(tuple, &[]),
        }));
        messages.push(Message {
            kind: NEW,
            flags: NLM_F_CREATE | NLM_F_EXCL,
            payload: message(&flow.original, &attributes),
        });
        let mut tries = 1;
        while let Err(error) = self.0.request_together(&messages) {
            if error.kind() != io::ErrorKind::AlreadyExists || tries == INSERT_TRIES {
                return Err(error);
            }
            tries += 1;
        }
        // Kernels disagree on the status that a new entry may be given, but not on an update.
        let status = plain(CTA_STATUS, &STATUS_ESTABLISHED.to_be_bytes());
        self.0
            .request_encoded(NEW, 0, &message(&flow.original, &[status]))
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
        nested(CTA_TUPLE_ORIG, &[tuple_attributes(request)]),
        attributes.concat(),
    ]
    .concat()
}

fn address(v4_kind: u16, v6_kind: u16, ip: Ip) -> Vec<u8> {
    match ip.into() {
        IpAddr::V4(ip) => plain(v4_kind, &ip.octets()),
        IpAddr::V6(ip) => plain(v6_kind, &ip.octets()),
    }
}

fn tuple_attributes(tuple: &Tuple) -> Vec<u8> {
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
    [
        nested(CTA_TUPLE_IP, &addresses),
        nested(CTA_TUPLE_PROTO, &protocol),
    ]
    .concat()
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

pub(super) fn read_entry(attributes: &[u8]) -> Option<Entry> {
    let number = |kind| array(attributes, kind).map_or(0, u32::from_be_bytes);
    let tcp =
        attribute(attributes, CTA_PROTOINFO).and_then(|info| attribute(info, CTA_PROTOINFO_TCP));
    Some(Entry {
        flow: Translation {
            original: read_tuple(attribute(attributes, CTA_TUPLE_ORIG)?)?,
            translated: read_tuple(attribute(attributes, CTA_TUPLE_REPLY)?)?.reversed(),
        },
        is_answered: number(CTA_STATUS) & STATUS_SEEN_REPLY != 0,
        is_assured: number(CTA_STATUS) & STATUS_ASSURED != 0,
        is_dnat: number(CTA_STATUS) & STATUS_DNAT != 0,
        needs_every_packet: number(CTA_STATUS) & STATUS_SEQ_ADJUST != 0
            || attribute(attributes, CTA_HELP).is_some(),
        started: attribute(attributes, CTA_TIMESTAMP)
            .and_then(|times| array(times, CTA_TIMESTAMP_START))
            .map(u64::from_be_bytes),
        tcp_state: tcp
            .and_then(|tcp| array(tcp, CTA_PROTOINFO_TCP_STATE))
            .map(|[state]| state),
        seconds_left: number(CTA_TIMEOUT),
        mark: number(CTA_MARK),
        id: array(attributes, CTA_ID)?,
        zone: array(attributes, CTA_ZONE),
    })
}

fn read_tuple(attributes: &[u8]) -> Option<Tuple> {
    let addresses = attribute(attributes, CTA_TUPLE_IP)?;
    let protocol = attribute(attributes, CTA_TUPLE_PROTO)?;
    let end = |offset| {
        let v4 = array::<4>(addresses, CTA_IP_V4_SRC + offset).map(IpAddr::from);
        let ip = v4.or_else(|| array::<16>(addresses, CTA_IP_V6_SRC + offset).map(IpAddr::from))?;
        let port = u16::from_be_bytes(array(protocol, CTA_PROTO_SRC_PORT + offset)?);
        Some((ip.into(), port))
    };
    let [number] = array(protocol, CTA_PROTO_NUM)?;
    Some(Tuple::new(number, end(0)?, end(1)?))
}

fn array<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    attribute(attributes, kind)?.try_into().ok()
}
