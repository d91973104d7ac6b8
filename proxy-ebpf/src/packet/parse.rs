//! Reading a packet's headers, in either family, into one form.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;
use proxy_common::net::{ICMP, ICMPV6, Ip, TCP, Tuple, UDP};
use proxy_common::tcp::{self, Segment};
use proxy_common::time::Moment;

use super::fragments;
use super::frame::{IPV4, IPV6};
use crate::sys::skb::{ChecksumField, Skb};

pub const IPV4_LEN: u32 = Ipv4Hdr::LEN as u32;
pub const IPV6_LEN: u32 = Ipv6Hdr::LEN as u32;
pub const TCP_LEN: u32 = TcpHdr::LEN as u32;
pub const ICMP_LEN: u32 = 8;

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

/// The source and destination ports in the first word of a TCP or UDP header.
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

/// An IP header, with its options or extensions. Offsets are from the frame's start.
#[repr(C)]
pub struct IpLayer {
    pub source: Ip,
    pub destination: Ip,
    pub start: u32,
    pub transport: u32,
    /// Where the header says that the packet ends.
    pub end: u32,
    /// Where a fragment's share of its datagram begins. Only set for a fragment.
    pub share: u32,
    /// The byte of an IPv6 packet that names `protocol`.
    pub protocol_field: u32,
    pub fragment_id: u32,
    /// In bytes.
    pub fragment_offset: u16,
    pub more_fragments: u8,
    pub protocol: u8,
    pub is_v4: u8,
}

impl IpLayer {
    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.is_v4 != 0
    }

    #[inline(always)]
    pub const fn is_fragment(&self) -> bool {
        self.fragment_offset != 0 || self.more_fragments != 0
    }

    /// IPv4 tells datagrams apart by their protocol too.
    #[inline(always)]
    pub fn set_fragment_id(&mut self, id: u16) {
        self.fragment_id = u32::from(self.protocol) << 16 | u32::from(id);
    }

    /// The length of the header without options or extensions.
    #[inline(always)]
    pub const fn fixed_len(&self) -> u32 {
        if self.is_v4() { IPV4_LEN } else { IPV6_LEN }
    }

    #[inline(always)]
    pub const fn transport_checksum(&self) -> ChecksumField {
        let offset = match self.protocol {
            TCP => core::mem::offset_of!(TcpHdr, check),
            UDP => core::mem::offset_of!(UdpHdr, check),
            _ => 2,
        };
        ChecksumField {
            offset: self.transport + offset as u32,
            is_optional: self.protocol == UDP,
        }
    }
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// TCP or UDP, with its header: a whole packet or a first fragment.
    Transport,
    /// A later fragment. Its ports are remembered from the first.
    LaterFragment,
    /// A later fragment that has overtaken the first.
    EarlyFragment,
    /// An ICMP error. Its tuple is that of an answer to the packet that it
    /// quotes, since it travels the same way as one.
    Error,
    /// An ICMP redirect, with its tuple as for an error.
    Redirect,
    /// Anything else that is addressed to a host. Its ports are zero.
    Other,
}

#[repr(C)]
pub struct Packet {
    pub tuple: Tuple,
    pub ip: IpLayer,
    /// The header inside an error.
    pub quoted: IpLayer,
    /// Zero unless this has a TCP header.
    pub segment: Segment,
    /// The length of the TCP or UDP header.
    pub transport_len: u32,
    pub shape: Shape,
    /// This is a first fragment, and others have come before it.
    pub was_overtaken: u8,
}

impl Packet {
    #[inline(always)]
    pub const fn is_syn(&self) -> bool {
        tcp::opens(self.segment.flags)
    }

    /// Whether the packet can begin a flow. The rest of a TCP connection that
    /// has none is left alone, as it may be kube-proxy's.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        self.shape == Shape::Transport && (self.tuple.protocol == UDP || self.is_syn())
    }
}

subprogram!(
    /// Fails for a packet that is malformed, or can be no concern of ours.
    pub fn parse_packet(skb: Skb, packet: &mut Packet, ip_start: u32, now: Moment) -> bool {
        read_packet(skb, packet, ip_start, now).is_some()
    }
);

#[inline(always)]
fn read_packet(skb: Skb, packet: &mut Packet, ip_start: u32, now: Moment) -> Option<()> {
    read_ip(skb, &mut packet.ip, ip_start)?;
    let ip = &packet.ip;
    if ip.end > skb.len() {
        return None;
    }
    packet.tuple = Tuple::new(ip.protocol, (ip.source, 0), (ip.destination, 0));
    packet.segment = Segment::default();
    packet.was_overtaken = 0;
    if ip.fragment_offset != 0 {
        return fragments::recall_ports(packet, now).then_some(());
    }
    packet.shape = match (ip.protocol, ip.is_v4()) {
        (TCP | UDP, _) => read_transport(skb, packet)?,
        (ICMP, true) | (ICMPV6, false) => read_icmp(skb, packet)?,
        _ => Shape::Other,
    };
    if packet.ip.more_fragments != 0 && packet.shape == Shape::Transport {
        fragments::remember_ports(packet, now);
    }
    Some(())
}

#[inline(always)]
fn read_transport(skb: Skb, packet: &mut Packet) -> Option<Shape> {
    let at = packet.ip.transport;
    let ports = if packet.ip.protocol == TCP {
        let [ports, seq, ack, fourth] = skb.load_header::<[u32; 4]>(at)?;
        let [data_offset, flags, ..] = fourth.to_ne_bytes();
        packet.transport_len = u32::from(data_offset >> 4) * 4;
        packet.segment = Segment {
            seq: u32::from_be(seq),
            ack: u32::from_be(ack),
            flags,
            _pad: [0; 3],
        };
        (packet.transport_len >= TCP_LEN).then_some(ports)?
    } else {
        packet.transport_len = UdpHdr::LEN as u32;
        skb.load_header(at)?
    };
    (packet.tuple.source_port, packet.tuple.destination_port) = ports_of(ports);
    (at + packet.transport_len <= packet.ip.end).then_some(Shape::Transport)
}

#[inline(always)]
fn read_icmp(skb: Skb, packet: &mut Packet) -> Option<Shape> {
    let quote = packet.ip.transport + ICMP_LEN;
    let shape = match (packet.ip.is_v4(), skb.load::<u8>(packet.ip.transport)?) {
        // Unreachable or too big, time exceeded, and parameter problem.
        (true, 3 | 11 | 12) | (false, 1..=4) => Shape::Error,
        (true, 5) => Shape::Redirect,
        // Echo requests.
        (true, 8) | (false, 128) => return (quote <= packet.ip.end).then_some(Shape::Other),
        _ => return None,
    };
    parse_ip(skb, &mut packet.quoted, quote)?;
    let quoted = &packet.quoted;
    let has_ports = matches!(quoted.protocol, TCP | UDP)
        && quoted.fragment_offset == 0
        && quoted.transport + 4 <= packet.ip.end;
    if !has_ports || quoted.source != packet.ip.destination {
        return None;
    }
    let (source_port, destination_port) = ports_of(skb.load(quoted.transport)?);
    packet.tuple = Tuple::new(
        quoted.protocol,
        (quoted.destination, destination_port),
        (quoted.source, source_port),
    );
    Some(shape)
}

subprogram!(
    pub fn parse_ip(skb: Skb, ip: &mut IpLayer, start: u32) -> Option<()> {
        read_ip(skb, ip, start)
    }
);

#[inline(always)]
fn read_ip(skb: Skb, ip: &mut IpLayer, start: u32) -> Option<()> {
    ip.start = start;
    let len = match skb.ether_type() {
        IPV4 => read_v4(skb, ip)?,
        IPV6 => read_v6(skb, ip)?,
        _ => return None,
    };
    // An aggregate of segments can be too long for its length field.
    let is_oversized = len == 0 && skb.segment_size() != 0;
    ip.end = if is_oversized {
        skb.len()
    } else {
        start + len + if ip.is_v4() { 0 } else { IPV6_LEN }
    };
    (ip.transport <= ip.end).then_some(())
}

/// Returns the header's length field.
#[inline(always)]
fn read_v4(skb: Skb, ip: &mut IpLayer) -> Option<u32> {
    const MORE_FRAGMENTS: u8 = 1;
    let header: Ipv4Hdr = skb.load_header(ip.start)?;
    let header_len = u32::from(header.ihl());
    ip.is_v4 = 1;
    ip.source = Ip::from_v4(u32::from_ne_bytes(header.src_addr));
    ip.destination = Ip::from_v4(u32::from_ne_bytes(header.dst_addr));
    ip.transport = ip.start + header_len;
    ip.share = ip.transport;
    ip.protocol = header.proto;
    ip.set_fragment_id(header.id());
    ip.fragment_offset = header.frag_offset() * 8;
    ip.more_fragments = header.frag_flags() & MORE_FRAGMENTS;
    (header.version() == 4 && header_len >= IPV4_LEN).then_some(header.tot_len().into())
}

/// Returns the header's length field.
#[inline(always)]
fn read_v6(skb: Skb, ip: &mut IpLayer) -> Option<u32> {
    let header: Ipv6Hdr = skb.load(ip.start)?;
    ip.is_v4 = 0;
    ip.source = Ip {
        octets: header.src_addr,
    };
    ip.destination = Ip {
        octets: header.dst_addr,
    };
    ip.transport = ip.start + IPV6_LEN;
    ip.protocol = header.next_hdr;
    ip.protocol_field = ip.start + core::mem::offset_of!(Ipv6Hdr, next_hdr) as u32;
    (ip.fragment_offset, ip.more_fragments) = (0, 0);
    // A mapped address on the wire would pass for IPv4 from here on.
    if header.version() != 6 || ip.source.is_v4() || ip.destination.is_v4() {
        return None;
    }
    for _ in 0..=MOST_EXTENSIONS {
        if !is_extension(ip.protocol) || ip.fragment_offset != 0 {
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
        ip.protocol_field = ip.transport;
        match ip.protocol {
            // With segments left, the header's destination isn't the final one.
            ROUTING if fourth != 0 => return None,
            FRAGMENT => {
                ip.fragment_id = id;
                ip.fragment_offset = u16::from_be_bytes([third, fourth]) & !7;
                ip.more_fragments = fourth & 1;
                ip.transport += 8;
                ip.share = ip.transport;
            }
            _ => ip.transport += (u32::from(len) + 1) * 8,
        }
        ip.protocol = next;
        Some(())
    }
);
