//! Packets, built and summed without any of the product's code.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder, PacketBuilderStep, TcpHeader,
};

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;
pub const ETHERNET_LEN: usize = 14;
const FRAGMENT: u8 = 44;

/// Work that a sender has left for a device to do.
#[derive(Clone, Copy, Debug)]
pub struct Offload {
    /// Where the transport header is in the IP packet.
    pub transport: usize,
    /// Where the checksum is in that header.
    pub field: usize,
    /// If not zero, the TCP payload is to be cut into pieces of this size.
    pub segment_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tcp,
    Udp,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn number(self) -> u8 {
        [6, 17][self as usize]
    }

    pub fn checksum_offset(self) -> usize {
        [16, 6][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub kind: Kind,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub hops: u8,
    /// IPv6 extension headers, by type. IPv4 has a word of options for each.
    pub extensions: Vec<u8>,
    /// A UDP checksum of zero.
    pub is_unsummed: bool,
    pub payload: Vec<u8>,
}

impl Packet {
    /// A SYN or a datagram.
    pub fn first(kind: Kind, from: SocketAddr, to: SocketAddr) -> Self {
        Self {
            kind,
            from,
            to,
            flags: SYN,
            seq: 1000,
            ack: 0,
            hops: 64,
            extensions: Vec::new(),
            is_unsummed: false,
            payload: Vec::new(),
        }
    }

    pub fn carrying(mut self, len: usize) -> Self {
        self.payload = (0..len).map(|at| (at % 251) as u8).collect();
        self
    }

    /// With a payload that brings the checksum to zero.
    pub fn summing_to_zero(mut self) -> Self {
        self.payload = vec![0; 2];
        self.payload = self.segment()[self.kind.checksum_offset()..][..2].into();
        self
    }

    /// The SYN-ACK or datagram that answers this.
    pub fn answer(&self) -> Self {
        Self {
            flags: SYN | ACK,
            seq: 7000,
            ack: self.seq + 1,
            ..self.between(self.to, self.from)
        }
    }

    pub fn between(&self, from: SocketAddr, to: SocketAddr) -> Self {
        Self {
            from,
            to,
            ..self.clone()
        }
    }

    pub fn sent_to(&self, to: SocketAddr) -> Self {
        self.between(self.from, to)
    }

    /// As it is after the node has routed it.
    pub fn routed(&self) -> Self {
        Self {
            hops: self.hops - 1,
            ..self.clone()
        }
    }

    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        (self.from, self.to)
    }

    /// The transport header and the payload.
    pub fn segment(&self) -> Vec<u8> {
        let (builder, header_len) = builder(self.from.ip(), self.to.ip());
        let (from, to, mut bytes) = (self.from.port(), self.to.port(), Vec::new());
        match self.kind {
            Kind::Udp => builder.udp(from, to).write(&mut bytes, &self.payload),
            Kind::Tcp => {
                let mut header = TcpHeader::new(from, to, self.seq, u16::MAX);
                header.acknowledgment_number = self.ack;
                [header.fin, header.syn, header.rst, header.ack] =
                    [FIN, SYN, RST, ACK].map(|flag| self.flags & flag != 0);
                builder.tcp_header(header).write(&mut bytes, &self.payload)
            }
        }
        .unwrap();
        if self.is_unsummed {
            bytes[header_len + 6..][..2].fill(0);
        }
        bytes.split_off(header_len)
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.wrap(self.kind.number(), &self.segment(), None)
    }

    /// As fragments of `size` bytes of payload, in order.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Vec<u8>> {
        let segment = self.segment();
        let fragment = |(index, piece): (usize, &[u8])| {
            let place = Place {
                id,
                offset: index * size,
                more: (index + 1) * size < segment.len(),
            };
            self.wrap(self.kind.number(), piece, Some(place))
        };
        segment.chunks(size).enumerate().map(fragment).collect()
    }

    /// With only the pseudo-header summed, as a sender that offloads leaves it.
    pub fn offloaded(&self, segment_size: usize) -> (Vec<u8>, Offload) {
        let (mut bytes, len) = (self.bytes(), self.segment().len());
        let offload = Offload {
            transport: bytes.len() - len,
            field: self.kind.checksum_offset(),
            segment_size,
        };
        let sum = Sum16BitWords::new()
            .add_slice(&octets(self.from.ip()))
            .add_slice(&octets(self.to.ip()))
            .add_2bytes([0, self.kind.number()])
            .add_2bytes((len as u16).to_be_bytes());
        bytes[offload.transport + offload.field..][..2]
            .copy_from_slice(&(!sum.ones_complement()).to_ne_bytes());
        (bytes, offload)
    }

    /// This packet with the addresses and ports of `bytes`, which has its layout.
    pub fn readdressed_as(&self, bytes: &[u8]) -> Self {
        let (from, to, transport): (IpAddr, IpAddr, _) = if self.from.is_ipv4() {
            let header = Ipv4Header::from_slice(bytes).unwrap().0;
            (
                header.source.into(),
                header.destination.into(),
                header.header_len(),
            )
        } else {
            let header = Ipv6Header::from_slice(bytes).unwrap().0;
            let extensions = self
                .extensions
                .len()
                .max(usize::from(header.next_header.0 == FRAGMENT));
            (
                header.source.into(),
                header.destination.into(),
                Ipv6Header::LEN + 8 * extensions,
            )
        };
        let port =
            |at: usize| u16::from_be_bytes([bytes[transport + at], bytes[transport + at + 1]]);
        self.between((from, port(0)).into(), (to, port(2)).into())
    }

    fn wrap(&self, mut protocol: u8, payload: &[u8], place: Option<Place>) -> Vec<u8> {
        match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                const NO_OPERATION: u8 = 1;
                let mut header =
                    Ipv4Header::new(0, self.hops, IpNumber(protocol), from.octets(), to.octets())
                        .unwrap();
                header.options = vec![NO_OPERATION; 4 * self.extensions.len()][..]
                    .try_into()
                    .unwrap();
                header.set_payload_len(payload.len()).unwrap();
                header.dont_fragment = place.is_none();
                if let Some(place) = place {
                    (header.identification, header.more_fragments) = (place.id, place.more);
                    header.fragment_offset = (place.offset as u16 / 8).try_into().unwrap();
                }
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes(), payload].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let mut rest = payload.to_vec();
                if let Some(place) = place {
                    let [high, low] = (place.offset as u16 | u16::from(place.more)).to_be_bytes();
                    let [id_high, id_low] = place.id.to_be_bytes();
                    rest.splice(..0, [protocol, 0, high, low, 0, 0, id_high, id_low]);
                    protocol = FRAGMENT;
                }
                // Zeros are padding, or a route with no segment left, or a whole fragment.
                for extension in self.extensions.iter().rev() {
                    rest.splice(..0, [protocol, 0, 0, 0, 0, 0, 0, 0]);
                    protocol = *extension;
                }
                let header = Ipv6Header {
                    payload_length: rest.len() as u16,
                    next_header: IpNumber(protocol),
                    hop_limit: self.hops,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                [&header.to_bytes()[..], &rest].concat()
            }
            _ => panic!("{self:?} mixes families"),
        }
    }
}

/// A fragment id. The programs remember one for longer than a test takes.
pub fn new_id() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Where a fragment belongs.
#[derive(Clone, Copy, Debug)]
struct Place {
    id: u16,
    offset: usize,
    more: bool,
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn builder(from: IpAddr, to: IpAddr) -> (PacketBuilderStep<IpHeaders>, usize) {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => (
            PacketBuilder::ipv4(from.octets(), to.octets(), 1),
            Ipv4Header::MIN_LEN,
        ),
        (IpAddr::V6(from), IpAddr::V6(to)) => (
            PacketBuilder::ipv6(from.octets(), to.octets(), 1),
            Ipv6Header::LEN,
        ),
        _ => panic!("{from} and {to} mix families"),
    }
}

/// A packet of any protocol. The ports of `from` and `to` are ignored.
pub fn ip_packet(from: SocketAddr, to: SocketAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    Packet::first(Kind::Udp, from, to).wrap(protocol, payload, None)
}

/// An ICMP or ICMPv6 message.
pub fn icmp(
    from: SocketAddr,
    to: SocketAddr,
    (kind, code): (u8, u8),
    detail: u32,
    body: &[u8],
) -> Vec<u8> {
    let (builder, header_len) = builder(from.ip(), to.ip());
    let (detail, mut bytes) = (detail.to_be_bytes(), Vec::new());
    let protocol = if from.is_ipv4() {
        builder
            .icmpv4_raw(kind, code, detail)
            .write(&mut bytes, body)
            .unwrap();
        IpNumber::ICMP
    } else {
        builder
            .icmpv6_raw(kind, code, detail)
            .write(&mut bytes, body)
            .unwrap();
        IpNumber::IPV6_ICMP
    };
    ip_packet(from, to, protocol.0, &bytes[header_len..])
}

/// `ip` in an Ethernet frame for one of the node's devices.
pub fn framed(ip: &[u8]) -> Vec<u8> {
    let ether_type = if ip[0] >> 4 == 4 {
        [8, 0]
    } else {
        [0x86, 0xdd]
    };
    [&[2; 6][..], &[6; 6], &ether_type, ip].concat()
}
