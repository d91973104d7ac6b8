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
/// With the link and IP headers, these must be shorter than a chunk.
pub const LONGEST_OPTIONS: usize = 64;

/// The length of the header that IPv6 adds to a fragment.
#[inline(always)]
const fn extension_len(ip: &IpLayer) -> u32 {
    if ip.is_v4() { 0 } else { FRAGMENT_HEADER_LEN }
}

/// Where the part that is shared out among fragments begins.
#[inline(always)]
const fn share_of(ip: &IpLayer) -> u32 {
    if ip.is_fragment() {
        ip.share
    } else {
        ip.transport
    }
}

/// Where to cut a UDP datagram or fragment so that its head fits `mtu`. One that
/// stands for several isn't cut.
#[inline(always)]
pub fn cut_for(skb: Skb, work: &Work, mtu: u32) -> Option<u32> {
    let (packet, ip) = (&work.packet, &work.packet.ip);
    let header_len = share_of(ip) - ip.start;
    let added = if ip.is_fragment() {
        0
    } else {
        extension_len(ip)
    };
    let cut = (mtu.checked_sub(header_len + added)? & !7).min(LONGEST_CUT);
    let can_cut = packet.tuple.protocol == UDP
        && packet.shape != Shape::Error
        && skb.segment_size() == 0
        && header_len - ip.fixed_len() <= LONGEST_OPTIONS as u32;
    (can_cut && cut >= CHUNK_LEN && share_of(ip) + cut < ip.end).then_some(cut)
}

subprogram!(
    /// Leaves `cut` bytes of payload, and queues the rest.
    pub fn keep_head(skb: Skb, work: &mut Work, cut: u32) -> Option<()> {
        let ip = &mut work.packet.ip;
        let (was_whole, id) = (!ip.is_fragment(), sys::random() as u16);
        ip.share = share_of(ip);
        if was_whole {
            finish_checksum(skb, ip, &mut work.chunk)?;
        }
        frame::mark_bounced(
            skb,
            Bounced {
                cut: cut as u16,
                id,
            },
        )?;
        skb.copy_into(LOOPBACK_INDEX)?;
        ip.end = ip.share + cut;
        ip.more_fragments = 1;
        skb.set_len(ip.end)?;
        if was_whole {
            // The packet may still be marked for a device to finish its checksum.
            // Only removing the start of what that covers clears the mark.
            let added = extension_len(ip);
            skb.load_into(ip.share, &mut work.chunk, CHUNK_LEN)?;
            resize_share(skb, work, CHUNK_LEN, CHUNK_LEN + added)?;
            become_fragment(skb, &mut work.packet.ip, id.into())?;
            skb.store(work.packet.ip.share, &work.chunk)?;
            fragments::remember_ports(&mut work.packet, work.now);
        }
        describe_fragment(skb, &work.packet.ip)
    }
);

subprogram!(
    /// Removes the `cut` bytes that [`keep_head`] has sent. `id` is for a
    /// datagram that was whole.
    pub fn keep_tail(skb: Skb, cut: u32, id: u32) -> Option<()> {
        let work = WORK.slot(0)?;
        let ip = &mut work.packet.ip;
        parse::parse_ip(skb, ip, ETHERNET_LEN)?;
        let was_whole = !ip.is_fragment();
        ip.share = share_of(ip);
        let added = if was_whole { extension_len(ip) } else { 0 };
        resize_share(skb, work, cut - added, 0)?;
        let ip = &mut work.packet.ip;
        if was_whole {
            become_fragment(skb, ip, id)?;
        }
        ip.fragment_offset += cut as u16;
        describe_fragment(skb, ip)
    }
);

subprogram!(
    /// Removes bytes from the start of the share, and then inserts some. The kernel
    /// does both right after the fixed header, so the options are put back.
    fn resize_share(skb: Skb, work: &mut Work, removed: u32, inserted: u32) -> Option<()> {
        let ip = &mut work.packet.ip;
        let options = ip.start + ip.fixed_len();
        let options_len = ip.share - options;
        if options_len != 0 {
            skb.load_into(options, &mut work.options, options_len)?;
        }
        skb.remove_after_ip_header(removed)?;
        if inserted != 0 {
            skb.insert_after_ip_header(inserted)?;
        }
        ip.end = ip.end - removed + inserted;
        if options_len == 0 {
            Some(())
        } else {
            skb.store_summed(options, &work.options, options_len)
        }
    }
);

subprogram!(
    /// Gives a whole datagram an id. IPv6 takes the start of the share for its header.
    fn become_fragment(skb: Skb, ip: &mut IpLayer, id: u32) -> Option<()> {
        ip.set_fragment_id(id as u16);
        if !ip.is_v4() {
            skb.store(ip.protocol_field, &FRAGMENT)?;
            skb.store(
                ip.share,
                &[u32::from_ne_bytes([UDP, 0, 0, 0]), ip.fragment_id],
            )?;
            ip.share += FRAGMENT_HEADER_LEN;
            ip.transport = ip.share;
        }
        Some(())
    }
);

subprogram!(
    /// Computes a whole datagram's checksum, which no device can do for fragments.
    fn finish_checksum(skb: Skb, ip: &IpLayer, chunk: &mut Chunk) -> Option<()> {
        let field = ip.transport_checksum().offset;
        skb.store(field, &0_u16)?;
        let sum = pseudo_header(ip.source, ip.destination, UDP, ip.end - ip.transport)
            .with(sum_bytes(skb, chunk, ip.transport, ip.end)?);
        skb.store(
            field,
            &if sum.checksum() == 0 {
                u16::MAX
            } else {
                sum.checksum()
            },
        )
    }
);

subprogram!(
    /// Writes the length, id, offset and flag of `ip` into the packet.
    fn describe_fragment(skb: Skb, ip: &IpLayer) -> Option<()> {
        let len = (ip.end - ip.start) as u16;
        if ip.is_v4() {
            let mut header: Ipv4Hdr = skb.load(ip.start)?;
            let word = |bytes| u32::from(u16::from_ne_bytes(bytes));
            let sum =
                |header: &Ipv4Hdr| word(header.tot_len) + word(header.id) + word(header.frags);
            let before = sum(&header);
            header.set_tot_len(len);
            header.set_id(ip.fragment_id as u16);
            header.set_frags(ip.more_fragments, ip.fragment_offset / 8);
            skb.store(ip.start, &header)?;
            skb.change_ipv4_checksum(ip.start, Sum::default().without(before).with(sum(&header)))
        } else {
            skb.store(ip.start + 4, &(len - IPV6_LEN as u16).to_be())?;
            skb.store(
                ip.share - FRAGMENT_HEADER_LEN + 2,
                &(ip.fragment_offset | u16::from(ip.more_fragments)).to_be(),
            )
        }
    }
);
