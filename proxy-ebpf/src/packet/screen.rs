//! Letting traffic that isn't ours go, by array tests alone. All of the node's
//! packets pay for this code, so it calls no helper. Whatever is unusual about
//! a packet, it leaves to the full parser.

use proxy_common::filter::{Direction, FlowCell, Mark, Tallies};
use proxy_common::net::{ICMP, ICMPV6, Ip, TCP, Tuple, UDP};
use proxy_common::tcp;

use super::frame::{Framing, IPV4, IPV6};
use super::parse;
use crate::maps::{self, FLOW_COUNTS, is_marked};
use crate::report;
use crate::select::may_be_service;
use crate::sys::map::Slots;
use crate::sys::skb::Skb;

#[inline(always)]
pub fn lets_pass(skb: Skb, framing: Framing, direction: Direction) -> bool {
    let ip_start = framing.header_len();
    let verdict = match skb.ether_type() {
        IPV4 => screen_v4(skb, ip_start, direction),
        IPV6 => screen_v6(skb, ip_start, direction),
        _ => return true,
    };
    verdict == Some(true)
}

#[inline(always)]
fn screen_v4(skb: Skb, start: u32, direction: Direction) -> Option<bool> {
    const NO_OPTIONS: u8 = 0x45;
    const FRAGMENT_BITS: u32 = u32::from_ne_bytes([0, 0, 0x3f, 0xff]);
    let [first, fragment, third, source, destination] = skb.peek(start)?;
    if first.to_ne_bytes()[0] != NO_OPTIONS || fragment & FRAGMENT_BITS != 0 {
        return None;
    }
    screen(
        skb,
        start + parse::IPV4_LEN,
        third.to_ne_bytes()[1],
        (Ip::from_v4(source), Ip::from_v4(destination)),
        direction,
    )
}

#[inline(always)]
fn screen_v6(skb: Skb, start: u32, direction: Direction) -> Option<bool> {
    let [_, second, a, b, c, d, e, f, g, h] = skb.peek(start)?;
    let protocol = second.to_ne_bytes()[2];
    if parse::is_extension(protocol) {
        return None;
    }
    screen(
        skb,
        start + parse::IPV6_LEN,
        protocol,
        (Ip::from_words([a, b, c, d]), Ip::from_words([e, f, g, h])),
        direction,
    )
}

#[inline(always)]
fn screen(
    skb: Skb,
    transport: u32,
    protocol: u8,
    (source, destination): (Ip, Ip),
    direction: Direction,
) -> Option<bool> {
    let (ports, may_open) = match protocol {
        TCP => {
            let [ports, _, _, fourth] = skb.peek(transport)?;
            let flags = fourth.to_ne_bytes()[1];
            if direction == Direction::In && tcp::answers(flags) {
                report::handshake_answered(source);
            }
            (ports, tcp::opens(flags))
        }
        UDP => (skb.peek::<1>(transport)?[0], true),
        ICMP | ICMPV6 => return None,
        _ => return Some(!is_marked(Mark::cluster_range(destination))),
    };
    let (source_port, destination_port) = parse::ports_of(ports);
    let tuple = Tuple::new(
        protocol,
        (source, source_port),
        (destination, destination_port),
    );
    let cell = FlowCell::of(&tuple);
    let count = *FLOW_COUNTS.slot(cell.index)?;
    // A SYN can clash with a flow in either direction.
    if count.has_any(cell.duty(direction))
        || (protocol == TCP && may_open && count.has_any(Tallies::TRANSLATED))
    {
        return Some(false);
    }
    if !may_open {
        return Some(true);
    }
    let is_local = skb.arrival_device() == 0;
    let may_dial = (direction == Direction::In || is_local) && may_be_service(&tuple);
    let may_be_recorded = protocol == UDP
        && match direction {
            Direction::In => is_marked(Mark::udp_backend(tuple.to())),
            Direction::Out => {
                is_marked(Mark::node_port(source_port)) || (!is_local && may_take_our_port(&tuple))
            }
        };
    Some(!may_dial && !may_be_recorded)
}

/// Whether a datagram is going to a backend from a port that we masquerade to.
#[inline(always)]
pub fn may_take_our_port(tuple: &Tuple) -> bool {
    maps::settings().is_some_and(|settings| {
        tuple.source_port.wrapping_sub(settings.first_snat_port) < settings.snat_ports
    }) && is_marked(Mark::udp_backend(tuple.to()))
}
