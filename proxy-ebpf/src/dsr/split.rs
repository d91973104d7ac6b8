//! Making two fragments of a packet that is too big for the tunnel.
//!
//! Both arrive on the uplink again, and are sent on like any other fragments. The backend's node
//! reassembles them in conntrack. So the client needs no ICMP error, which it may never get.

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use bytemuck::cast;
use proxy_common::checksum::Sum;

use crate::packet::{FRAGMENT, IPV6_LEN, IpLayer, Packet};
use crate::sys;
use crate::sys::map::Slots;
use crate::sys::skb::{Skb, Verdict};
use crate::tc::frame::IP_START;

/// The second fragment gets this many bytes, and up to seven more.
const TAIL_LEN: u32 = 128;
const FRAGMENT_HEADER_LEN: u32 = 8;
const V6_PAYLOAD: u32 = IP_START + IPV6_LEN;

#[btf_map(name = "dsr_tail")]
static TAIL: PerCpuArray<[u32; TAIL_LEN as usize / 4 + 2], 1> = PerCpuArray::new();

subprogram!(
    /// The first fragment is at least `excess` bytes shorter than the packet.
    pub fn split_in_two(skb: Skb, packet: &Packet, excess: u32) -> Option<Verdict> {
        let ip = &packet.ip;
        let payload = ip.end.checked_sub(ip.transport)?;
        (excess + FRAGMENT_HEADER_LEN <= TAIL_LEN && payload >= 2 * TAIL_LEN).then_some(())?;
        let (tail, tail_len) = (TAIL.slot(0)?, TAIL_LEN + payload % 8);
        let head_len = payload - tail_len;
        skb.copy_out(ip.transport + head_len, tail, tail_len)?;
        let start = make_fragment(skb, ip)?;
        let offset = u32::from(ip.fragment_offset);

        skb.resize(start + head_len)?;
        place_fragment(skb, start + head_len, offset, true)?;
        skb.repeat_arrival()?;

        skb.resize(start + tail_len)?;
        skb.copy_in(start, tail, tail_len)?;
        place_fragment(
            skb,
            start + tail_len,
            offset + head_len,
            ip.more_fragments != 0,
        )?;
        Some(Skb::redirect_to_ingress(skb.device()))
    }
);

subprogram!(
    /// Gives a whole packet an id for its fragments. Returns where the fragment's payload starts.
    fn make_fragment(skb: Skb, ip: &IpLayer) -> Option<u32> {
        let is_whole = ip.fragment_offset == 0 && ip.more_fragments == 0;
        if ip.is_v4() {
            if is_whole {
                change_v4_field(skb, 4, sys::random() & 0xffff)?;
            }
            return Some(ip.transport);
        }
        let start = V6_PAYLOAD + FRAGMENT_HEADER_LEN;
        // Other extension headers would have to be told apart.
        (ip.transport == if is_whole { V6_PAYLOAD } else { start }).then_some(())?;
        if is_whole {
            let next: u8 = skb.load(IP_START + 6)?;
            skb.add_extension_room(FRAGMENT_HEADER_LEN)?;
            skb.store(
                V6_PAYLOAD,
                &[u32::from_ne_bytes([next, 0, 0, 0]), sys::random()],
            )?;
            skb.store(IP_START + 6, &FRAGMENT)?;
        }
        Some(start)
    }
);

subprogram!(
    /// Writes a fragment's length and position. `end` is the frame's length.
    fn place_fragment(skb: Skb, end: u32, offset: u32, has_more: bool) -> Option<()> {
        if skb.load::<u8>(IP_START)? >> 4 == 4 {
            change_v4_field(skb, 2, end - IP_START)?;
            return change_v4_field(skb, 6, u32::from(has_more) << 13 | (offset / 8));
        }
        skb.store(IP_START + 4, &((end - V6_PAYLOAD) as u16).to_be())?;
        skb.store(
            V6_PAYLOAD + 2,
            &(offset as u16 | u16::from(has_more)).to_be(),
        )
    }
);

/// Sets the two bytes at `offset` in the IPv4 header.
#[inline(always)]
fn change_v4_field(skb: Skb, offset: u32, value: u32) -> Option<()> {
    let (old, new) = (skb.load::<u16>(IP_START + offset)?, (value as u16).to_be());
    skb.store(IP_START + offset, &new)?;
    let change = Sum::default().without(cast([old, 0])).with(cast([new, 0]));
    skb.change_ipv4_checksum(IP_START, change)
}
