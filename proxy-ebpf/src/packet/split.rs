//! Cutting a fragment in two.
//!
//! The node fragments its own datagrams for the route to the Service address,
//! and the route to the backend may be narrower. A redirect never fragments. So
//! the head goes on, and a copy is bounced again to become the tail.

use network_types::ip::Ipv4Hdr;
use proxy_common::checksum::Sum;
use proxy_common::node::LOOPBACK_INDEX;

use super::frame::{self, Bounced, ETHERNET_LEN};
use super::parse::{self, IPV4_LEN, IPV6_LEN, IpLayer};
use crate::maps::WORK;
use crate::sys::map::Slots;
use crate::sys::skb::Skb;

const FRAGMENT_HEADER_LEN: u32 = 8;
/// The most that the kernel removes from a packet at once.
const LONGEST_CUT: u32 = 4088;

subprogram! {
    /// Cuts a fragment with no options down to `mtu`, and queues the rest.
    pub fn keep_head(skb: Skb, ip: &mut IpLayer, mtu: u32) -> Option<()> {
        let header_len = if ip.is_v4() { IPV4_LEN } else { IPV6_LEN + FRAGMENT_HEADER_LEN };
        let cut = (mtu.checked_sub(header_len)? & !7).min(LONGEST_CUT);
        if !ip.is_fragment() || ip.transport != ip.start + header_len || cut == 0 || ip.transport + cut >= ip.end {
            return None;
        }
        frame::mark_bounced(skb, Bounced { cut: cut as u16 })?;
        skb.copy_into(LOOPBACK_INDEX)?;
        ip.end = ip.transport + cut;
        ip.more_fragments = 1;
        skb.set_len(ip.end)?;
        describe_fragment(skb, ip)
    }
}

subprogram! {
    /// Removes the `cut` bytes that [`keep_head`] has sent.
    pub fn keep_tail(skb: Skb, cut: u32) -> bool {
        let shorten = || {
            let ip = &mut WORK.slot(0)?.packet.ip;
            parse::parse_ip(skb, ip, ETHERNET_LEN)?;
            skb.remove_after_ip_header(cut)?;
            ip.end -= cut;
            ip.fragment_offset += cut as u16;
            describe_fragment(skb, ip)
        };
        shorten().is_some()
    }
}

subprogram! {
    /// Writes the length, offset and flag of `ip` into the packet.
    fn describe_fragment(skb: Skb, ip: &IpLayer) -> Option<()> {
        let len = (ip.end - ip.start) as u16;
        if ip.is_v4() {
            let mut header: Ipv4Hdr = skb.load(ip.start)?;
            let sum = |header: &Ipv4Hdr| u32::from(u16::from_ne_bytes(header.tot_len)) + u32::from(u16::from_ne_bytes(header.frags));
            let before = sum(&header);
            header.set_tot_len(len);
            header.set_frags(ip.more_fragments, ip.fragment_offset / 8);
            skb.store(ip.start, &header)?;
            skb.change_ipv4_checksum(ip.start, Sum::default().without(before).with(sum(&header)))
        } else {
            let [high, low] = (ip.fragment_offset | u16::from(ip.more_fragments)).to_be_bytes();
            skb.store(ip.start + 4, &(len - IPV6_LEN as u16).to_be())?;
            skb.store(ip.start + IPV6_LEN, &[u32::from_ne_bytes([ip.protocol, 0, high, low]), ip.fragment_id])
        }
    }
}
