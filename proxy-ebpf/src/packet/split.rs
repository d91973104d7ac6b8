//! Fragmenting the node's own datagrams.
//!
//! The node sizes them for the route to the Service address, and the route to
//! the backend may be narrower. A redirect never fragments. So the head goes on,
//! and a copy is bounced again to become the tail, which may be cut in turn.

use network_types::ip::Ipv4Hdr;
use proxy_common::checksum::Sum;
use proxy_common::net::UDP;
use proxy_common::node::LOOPBACK_INDEX;

use super::frame::{self, Bounced, ETHERNET_LEN};
use super::parse::{self, FRAGMENT, IPV6_LEN, IpLayer, Shape};
use super::sum::{CHUNK_LEN, Chunk, pseudo_header, sum_bytes};
use super::{Work, fragments};
use crate::maps::WORK;
use crate::sys;
use crate::sys::map::Slots;
use crate::sys::skb::Skb;

const FRAGMENT_HEADER_LEN: u32 = 8;
/// The most that the kernel removes from a packet at once.
const LONGEST_CUT: u32 = 4088;

/// The length of the header that IPv6 adds to a fragment.
#[inline(always)]
const fn extension_len(ip: &IpLayer) -> u32 {
    if ip.is_v4() { 0 } else { FRAGMENT_HEADER_LEN }
}

/// Where to cut a UDP datagram or fragment so that its head fits `mtu`. One with
/// options, or that stands for several, isn't cut.
#[inline(always)]
pub fn cut_for(skb: Skb, work: &Work, mtu: u32) -> Option<u32> {
    let (packet, ip) = (&work.packet, &work.packet.ip);
    let header_len = ip.fixed_len()
        + if ip.is_fragment() {
            extension_len(ip)
        } else {
            0
        };
    let cut = (mtu.checked_sub(ip.fixed_len() + extension_len(ip))? & !7).min(LONGEST_CUT);
    let is_plain = ip.protocol == UDP
        && packet.shape != Shape::Error
        && skb.segment_size() == 0
        && ip.transport == ip.start + header_len;
    (is_plain && cut >= CHUNK_LEN && ip.transport + cut < ip.end).then_some(cut)
}

subprogram! {
    /// Leaves `cut` bytes of payload, and queues the rest.
    pub fn keep_head(skb: Skb, work: &mut Work, cut: u32) -> Option<()> {
        let ip = &mut work.packet.ip;
        let (was_whole, id) = (!ip.is_fragment(), sys::random() as u16);
        if was_whole {
            finish_checksum(skb, ip, &mut work.chunk)?;
        }
        frame::mark_bounced(skb, Bounced { cut: cut as u16, id })?;
        skb.copy_into(LOOPBACK_INDEX)?;
        ip.end = ip.transport + cut;
        ip.more_fragments = 1;
        skb.set_len(ip.end)?;
        if was_whole {
            // The packet may still be marked for a device to finish its checksum.
            // Only removing the start of what that covers clears the mark.
            let room = extension_len(ip);
            skb.load_into(ip.transport, &mut work.chunk, CHUNK_LEN)?;
            skb.remove_after_ip_header(CHUNK_LEN)?;
            skb.insert_after_ip_header(CHUNK_LEN + room)?;
            (ip.transport, ip.end) = (ip.transport + room, ip.end + room);
            skb.store(ip.transport, &work.chunk)?;
            ip.set_fragment_id(id);
            fragments::remember_ports(&mut work.packet, work.now);
        }
        describe_fragment(skb, &work.packet.ip)
    }
}

subprogram! {
    /// Removes the `cut` bytes that [`keep_head`] has sent. `id` is for a
    /// datagram that was whole.
    pub fn keep_tail(skb: Skb, cut: u32, id: u32) -> Option<()> {
        let ip = &mut WORK.slot(0)?.packet.ip;
        parse::parse_ip(skb, ip, ETHERNET_LEN)?;
        let mut removed = cut;
        if !ip.is_fragment() {
            ip.set_fragment_id(id as u16);
            removed -= extension_len(ip);
        }
        skb.remove_after_ip_header(removed)?;
        ip.end -= removed;
        ip.fragment_offset += cut as u16;
        describe_fragment(skb, ip)
    }
}

subprogram! {
    /// Computes a whole datagram's checksum, which no device can do for fragments.
    fn finish_checksum(skb: Skb, ip: &IpLayer, chunk: &mut Chunk) -> Option<()> {
        let field = ip.transport_checksum().offset;
        skb.store(field, &0_u16)?;
        let sum = pseudo_header(ip.source, ip.destination, UDP, ip.end - ip.transport).with(sum_bytes(skb, chunk, ip.transport, ip.end)?);
        skb.store(field, &if sum.checksum() == 0 { u16::MAX } else { sum.checksum() })
    }
}

subprogram! {
    /// Writes the length, id, offset and flag of `ip` into the packet.
    fn describe_fragment(skb: Skb, ip: &IpLayer) -> Option<()> {
        let len = (ip.end - ip.start) as u16;
        if ip.is_v4() {
            let mut header: Ipv4Hdr = skb.load(ip.start)?;
            let word = |bytes| u32::from(u16::from_ne_bytes(bytes));
            let sum = |header: &Ipv4Hdr| word(header.tot_len) + word(header.id) + word(header.frags);
            let before = sum(&header);
            header.set_tot_len(len);
            header.set_id(ip.fragment_id as u16);
            header.set_frags(ip.more_fragments, ip.fragment_offset / 8);
            skb.store(ip.start, &header)?;
            skb.change_ipv4_checksum(ip.start, Sum::default().without(before).with(sum(&header)))
        } else {
            let [len_high, len_low] = (len - IPV6_LEN as u16).to_be_bytes();
            skb.store(ip.start + 4, &[len_high, len_low, FRAGMENT])?;
            let [high, low] = (ip.fragment_offset | u16::from(ip.more_fragments)).to_be_bytes();
            skb.store(ip.start + IPV6_LEN, &[u32::from_ne_bytes([ip.protocol, 0, high, low]), ip.fragment_id])
        }
    }
}
