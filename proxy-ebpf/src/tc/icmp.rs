//! ICMP errors, which quote a packet of the flow that they are about.

use proxy_common::net::{ICMP, ICMPV6, TCP, UDP};

use crate::packet::{IpLayer, Packet, Shape, parse_ip, ports_of};
use crate::sys::skb::Skb;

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

subprogram!(
    /// Gives an error or a redirect its shape and tuple. Fails for any other ICMP.
    pub fn read_error(skb: Skb, packet: &mut Packet) -> Option<()> {
        let ip = &packet.ip;
        packet.shape = match (ip.tuple.protocol, ip.is_v4(), skb.load::<u8>(ip.transport)?) {
            // Unreachable or too big, time exceeded, and parameter problem.
            (ICMP, true, 3 | 11 | 12) | (ICMPV6, false, 1..=4) => Shape::Error,
            (ICMP, true, 5) => Shape::Redirect,
            _ => return None,
        };
        let mut quoted = IpLayer::default();
        read_quote(skb, ip, &mut quoted)?;
        (quoted.tuple.source == ip.tuple.destination).then_some(())?;
        packet.ip.tuple = quoted.tuple.reversed();
        Some(())
    }
);
