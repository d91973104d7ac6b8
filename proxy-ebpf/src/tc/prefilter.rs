//! Passing the packets that belong to no Service, using array lookups only. All of the
//! pods' packets pay for this code, so it calls no helper, except for a SYN.

use proxy_common::net::{ICMP, ICMPV6, Ip, TCP, Tuple, UDP};
use proxy_common::prefilter::FilterBit;
use proxy_common::tcp;

use super::frame::{Direction, IP_START, IPV4, IPV6};
use super::{fragments, icmp};
use crate::flow::table;
use crate::maps::prefilter_has;
use crate::packet::{self, IPV4_LEN, IPV6_LEN, Packet, Shape};
use crate::retry;
use crate::sys::{self, skb::Skb};

/// Fills a default `packet`, unless the tc path can ignore it.
#[inline(always)]
pub fn read(skb: Skb, direction: Direction, packet: &mut Packet) -> Option<()> {
    // A VLAN's frame is for that VLAN's device.
    if skb.is_in_vlan() {
        return None;
    }
    let is_v4 = skb.ether_type() == IPV4;
    packet::parse_packet(skb, packet, IP_START)?;
    (packet.ip.is_v4() == is_v4).then_some(())?;
    packet.now = sys::now();
    if packet.ip.fragment_offset != 0 || packet.ip.more_fragments != 0 {
        fragments::follow_fragment(packet, direction);
    } else if matches!(packet.tuple().protocol, ICMP | ICMPV6) {
        icmp::read_error(skb, packet)?;
    }
    (packet.shape != Shape::Other && matches!(packet.tuple().protocol, TCP | UDP)).then_some(())
}

subprogram!(
    /// Whether the packet can pass without being parsed in full. Any unusual packet is parsed.
    pub fn passes_prefilter(skb: Skb, direction: Direction) -> bool {
        let passes = match skb.ether_type() {
            IPV4 => passes_v4(skb, direction),
            IPV6 => passes_v6(skb, direction),
            _ => return true,
        };
        passes == Some(true)
    }
);

#[inline(always)]
fn passes_v4(skb: Skb, direction: Direction) -> Option<bool> {
    let [first, fragment, third, source, destination, ports] = skb.peek(IP_START)?;
    if !packet::is_plain_v4(first, fragment) {
        return None;
    }
    let addresses = (Ip::from_v4(source), Ip::from_v4(destination));
    passes_tuple::<IPV4_LEN>(skb, third.to_ne_bytes()[1], addresses, ports, direction)
}

#[inline(always)]
fn passes_v6(skb: Skb, direction: Direction) -> Option<bool> {
    let [_, second, a, b, c, d, e, f, g, h] = skb.peek(IP_START)?;
    let [ports] = skb.peek(IP_START + IPV6_LEN)?;
    let protocol = second.to_ne_bytes()[2];
    if packet::is_extension(protocol) {
        return None;
    }
    let addresses = (Ip::from_words([a, b, c, d]), Ip::from_words([e, f, g, h]));
    passes_tuple::<IPV6_LEN>(skb, protocol, addresses, ports, direction)
}

#[inline(always)]
fn passes_tuple<const IP_LEN: u32>(
    skb: Skb,
    protocol: u8,
    (source, destination): (Ip, Ip),
    ports: u32,
    direction: Direction,
) -> Option<bool> {
    if !matches!(protocol, TCP | UDP) {
        return Some(!matches!(protocol, ICMP | ICMPV6));
    }
    let (source_port, destination_port) = packet::ports_of(ports);
    let tuple = Tuple::new(
        protocol,
        (source, source_port),
        (destination, destination_port),
    );
    let is_udp = protocol == UDP;
    if direction == Direction::FromPod
        && !is_udp
        && let Some([_, seq, _, fourth]) = skb.peek(IP_START + IP_LEN)
        && tcp::opens(fourth.to_ne_bytes()[1])
    {
        retry::socket::note_syn(skb.socket_cookie(), &tuple, u32::from_be(seq));
    }
    let matters = match direction {
        Direction::FromPod => {
            prefilter_has(FilterBit::cluster_range(destination))
                || table::may_have(&tuple)
                || (is_udp && prefilter_has(FilterBit::udp_backend(tuple.to())))
                || (!skb.is_for_device() && table::may_lead_to(&tuple.reversed()))
        }
        Direction::ToPod => {
            table::may_lead_to(&tuple.reversed())
                || (is_udp && prefilter_has(FilterBit::cluster_range(source)))
                || (is_udp && prefilter_has(FilterBit::udp_backend(tuple.from())))
        }
    };
    Some(!matters)
}
