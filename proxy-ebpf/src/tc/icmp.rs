//! ICMP errors, which quote a packet of the flow that they are about.

use proxy_common::net::{ICMP, ICMPV6};

use crate::packet::{IpLayer, Packet, Shape, read_quote};
use crate::sys::skb::Skb;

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
