//! Reading a packet's headers, in either family, into one form.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;
use proxy_common::checksum::Sum;
use proxy_common::net::{Ip, SCTP, TCP, Tuple, UDP};
use proxy_common::tcp::{self, Segment};
use proxy_common::time::Moment;

use crate::sys::skb::{ChecksumField, Skb};

pub const IPV4_LEN: u32 = Ipv4Hdr::LEN as u32;
pub const IPV6_LEN: u32 = Ipv6Hdr::LEN as u32;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
/// A packet with more extension headers than this isn't translated.
const MOST_EXTENSIONS: u32 = 8;

#[inline(always)]
pub const fn is_extension(protocol: u8) -> bool {
    matches!(
        protocol,
        HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS
    )
}

/// Whether an IPv4 header that begins with these words has no options, and is no fragment's.
#[inline(always)]
pub const fn is_plain_v4(first: u32, second: u32) -> bool {
    const NO_OPTIONS: u8 = 0x45;
    const FRAGMENT_BITS: u32 = u32::from_ne_bytes([0, 0, 0x3f, 0xff]);
    first.to_ne_bytes()[0] == NO_OPTIONS && second & FRAGMENT_BITS == 0
}

/// The source and destination ports in the first word of a transport header.
#[inline(always)]
pub fn ports_of(word: u32) -> (u16, u16) {
    let [source, destination]: [u16; 2] = bytemuck::cast(word);
    (u16::from_be(source), u16::from_be(destination))
}

/// The reverse of [`ports_of`].
#[inline(always)]
pub fn ports_word(tuple: &Tuple) -> u32 {
    bytemuck::cast([tuple.source_port.to_be(), tuple.destination_port.to_be()])
}

#[inline(always)]
pub fn port_change(old: &Tuple, new: &Tuple) -> Sum {
    Sum::default()
        .without(ports_word(old))
        .with(ports_word(new))
}

/// An IP header, with its options or extensions. Offsets are from the start of the `Skb`.
#[repr(C)]
#[derive(Default)]
pub struct IpLayer {
    /// Its ports are zero until the transport header is read.
    pub tuple: Tuple,
    pub transport: u32,
    /// Where the header says that the packet ends.
    pub end: u32,
    pub fragment_id: u32,
    /// In bytes.
    pub fragment_offset: u16,
    pub more_fragments: u8,
    pub is_v4: u8,
}

impl IpLayer {
    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.is_v4 != 0
    }

    #[inline(always)]
    pub const fn transport_checksum(&self) -> ChecksumField {
        ChecksumField::of(self.tuple.protocol, self.transport)
    }
}

impl ChecksumField {
    /// In the header of `protocol` that starts at `transport`.
    #[inline(always)]
    pub const fn of(protocol: u8, transport: u32) -> Self {
        let offset = match protocol {
            TCP => core::mem::offset_of!(TcpHdr, check),
            UDP => core::mem::offset_of!(UdpHdr, check),
            _ => 2,
        };
        Self {
            offset: transport + offset as u32,
            is_optional: protocol == UDP,
        }
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Shape {
    /// Its ports are unknown, or it has none.
    #[default]
    Other,
    /// TCP, UDP or SCTP, with its header: a whole packet or a first fragment.
    Transport,
    /// A later fragment. The tc path has remembered its ports from the first.
    LaterFragment,
    /// An ICMP error. The tc path has given it the tuple of an answer to the packet that
    /// it quotes, since it travels the same way as one.
    Error,
    /// An ICMP redirect, with its tuple as for an error.
    Redirect,
}

#[repr(C)]
#[derive(Default)]
pub struct Packet {
    pub ip: IpLayer,
    /// Zero unless this has a TCP header.
    pub segment: Segment,
    /// The four bytes after the ports, which differ from one packet to the next.
    pub after_ports: u32,
    /// When it was read.
    pub now: Moment,
    pub shape: Shape,
    /// It is TCP, and something follows its header.
    pub has_data: bool,
}

impl Packet {
    #[inline(always)]
    pub const fn tuple(&self) -> &Tuple {
        &self.ip.tuple
    }

    #[inline(always)]
    pub const fn is_syn(&self) -> bool {
        tcp::opens(self.segment.flags)
    }

    /// Whether the packet can begin a flow on the tc path.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        self.shape == Shape::Transport && (self.ip.tuple.protocol == UDP || self.is_syn())
    }
}

subprogram!(
    /// Fills a default `packet`, but for its time. Fails for one that is malformed.
    pub fn parse_packet(skb: Skb, packet: &mut Packet, start: u32) -> Option<()> {
        read_ip(skb, &mut packet.ip, start)?;
        let ip = &mut packet.ip;
        if ip.end > skb.len() {
            return None;
        }
        let (ports, header_len) = match ip.tuple.protocol {
            _ if ip.fragment_offset != 0 => return Some(()),
            TCP => {
                let [ports, seq, ack, fourth] = skb.load::<[u32; 4]>(ip.transport)?;
                let [data_offset, flags, ..] = fourth.to_ne_bytes();
                packet.after_ports = seq;
                packet.segment = Segment {
                    seq: u32::from_be(seq),
                    ack: u32::from_be(ack),
                    flags,
                    _pad: [0; 3],
                };
                let len = u32::from(data_offset >> 4) * 4;
                packet.has_data = ip.transport + len != ip.end;
                (len >= TcpHdr::LEN as u32).then_some((ports, len))?
            }
            UDP | SCTP => {
                let [ports, second] = skb.load::<[u32; 2]>(ip.transport)?;
                packet.after_ports = second;
                (ports, UdpHdr::LEN as u32)
            }
            _ => return Some(()),
        };
        (ip.tuple.source_port, ip.tuple.destination_port) = ports_of(ports);
        packet.shape = Shape::Transport;
        (ip.transport + header_len <= ip.end).then_some(())
    }
);

subprogram!(
    /// Fills a default `ip`.
    pub fn parse_ip(skb: Skb, ip: &mut IpLayer, start: u32) -> Option<()> {
        read_ip(skb, ip, start)
    }
);

const ICMP_LEN: u32 = 8;

/// Fills a default `quoted` with the header and ports that the ICMP error `outer` quotes.
#[inline(always)]
pub fn read_quote(skb: Skb, outer: &IpLayer, quoted: &mut IpLayer) -> Option<u32> {
    let start = outer.transport + ICMP_LEN;
    parse_ip(skb, quoted, start)?;
    let has_ports = matches!(quoted.tuple.protocol, TCP | UDP)
        && quoted.is_v4 == outer.is_v4
        && quoted.fragment_offset == 0
        && quoted.transport + 4 <= outer.end;
    has_ports.then_some(())?;
    (quoted.tuple.source_port, quoted.tuple.destination_port) =
        ports_of(skb.load(quoted.transport)?);
    Some(start)
}

#[inline(always)]
fn read_ip(skb: Skb, ip: &mut IpLayer, start: u32) -> Option<()> {
    const MORE_FRAGMENTS: u8 = 1;
    let header: Ipv4Hdr = skb.load(start)?;
    let (len, uncounted) = if header.version() == 4 {
        let header_len = u32::from(header.ihl());
        (header_len >= IPV4_LEN).then_some(())?;
        ip.is_v4 = 1;
        ip.tuple.source = Ip::from_v4(u32::from_ne_bytes(header.src_addr));
        ip.tuple.destination = Ip::from_v4(u32::from_ne_bytes(header.dst_addr));
        ip.tuple.protocol = header.proto;
        ip.transport = start + header_len;
        // IPv4 tells datagrams apart by their protocol too.
        ip.fragment_id = u32::from(header.proto) << 16 | u32::from(header.id());
        ip.fragment_offset = header.frag_offset() * 8;
        ip.more_fragments = header.frag_flags() & MORE_FRAGMENTS;
        (header.tot_len().into(), 0)
    } else {
        (read_v6(skb, ip, start)?, IPV6_LEN)
    };
    // An aggregate of segments can be too long for its length field.
    let is_oversized = len == 0 && skb.segment_size() != 0;
    ip.end = if is_oversized {
        skb.len()
    } else {
        start + uncounted + len
    };
    (ip.transport <= ip.end).then_some(())
}

/// Returns the header's length field.
#[inline(always)]
fn read_v6(skb: Skb, ip: &mut IpLayer, start: u32) -> Option<u32> {
    let header: Ipv6Hdr = skb.load(start)?;
    let tuple = &mut ip.tuple;
    (tuple.source.octets, tuple.destination.octets) = (header.src_addr, header.dst_addr);
    tuple.protocol = header.next_hdr;
    ip.transport = start + IPV6_LEN;
    // An IPv4-mapped address in an IPv6 header would be mistaken for IPv4 from here on.
    if header.version() != 6 || tuple.source.is_v4() || tuple.destination.is_v4() {
        return None;
    }
    for _ in 0..=MOST_EXTENSIONS {
        if !is_extension(ip.tuple.protocol) || ip.fragment_offset != 0 {
            return Some(header.payload_len().into());
        }
        skip_extension(skb, ip)?;
    }
    None
}

subprogram!(
    fn skip_extension(skb: Skb, ip: &mut IpLayer) -> Option<()> {
        let [first, id] = skb.load::<[u32; 2]>(ip.transport)?;
        let [next, len, third, fourth] = first.to_ne_bytes();
        match ip.tuple.protocol {
            // With segments left, the header's destination isn't the final one.
            ROUTING if fourth != 0 => return None,
            FRAGMENT => {
                ip.fragment_id = id;
                ip.fragment_offset = u16::from_be_bytes([third, fourth]) & !7;
                ip.more_fragments = fourth & 1;
                ip.transport += 8;
            }
            _ => ip.transport += (u32::from(len) + 1) * 8,
        }
        ip.tuple.protocol = next;
        Some(())
    }
);
