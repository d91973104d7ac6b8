//! Giving a packet another tuple, with its checksums kept right.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use proxy_common::checksum::Sum;
use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::node::Signal;
use proxy_common::report::Outcome;

use super::frame::IP_START;
use crate::packet::{
    IPV4_LEN, IpLayer, Packet, Shape, parse_ip, port_change, ports_word, read_quote,
};
use crate::sys::skb::{Skb, Verdict};
use crate::{maps, report};

#[inline(always)]
pub fn translate_packet(skb: Skb, packet: &Packet, target: &Tuple) -> Verdict {
    let rewrite = || match packet.shape {
        Shape::Error => {
            let covered = rewrite_quoted_packet(skb, packet, target)?;
            rewrite_error_header(skb, packet, target, covered)
        }
        _ => rewrite_headers(skb, packet, target),
    };
    let failure = if target.protocol == TCP && maps::is_leased(Signal::HoldAll, packet.now) {
        Outcome::Held
    } else if rewrite().is_none() {
        Outcome::RewriteFailed
    } else {
        return Verdict::Next;
    };
    report::count(failure);
    Verdict::Drop
}

subprogram!(
    fn rewrite_headers(skb: Skb, packet: &Packet, target: &Tuple) -> Option<()> {
        let ip = &packet.ip;
        if packet.shape == Shape::Transport && ip.is_v4() && ip.transport == IP_START + IPV4_LEN {
            return rewrite_adjacent(skb, ip, target);
        }
        let addresses = readdress(skb, ip, IP_START, (target.source, target.destination))?;
        if packet.shape == Shape::LaterFragment {
            return Some(());
        }
        skb.store(ip.transport, &ports_word(target))?;
        let ports = port_change(&ip.tuple, target);
        skb.change_checksum(ip.transport_checksum(), addresses, ports)
    }
);

/// In IPv4 with no options, the header checksum, addresses and ports are one store.
#[inline(always)]
fn rewrite_adjacent(skb: Skb, ip: &IpLayer, target: &Tuple) -> Option<()> {
    let at = IP_START + 8;
    let (source, destination) = (target.source.v4(), target.destination.v4());
    let addresses = Sum::default()
        .without(ip.tuple.source.v4())
        .without(ip.tuple.destination.v4())
        .with(source)
        .with(destination);
    let [ttl_and_protocol, checksum] = skb.load::<[u16; 2]>(at)?;
    let third = bytemuck::cast([ttl_and_protocol, addresses.applied_to(checksum)]);
    skb.store(at, &[third, source, destination, ports_word(target)])?;
    let ports = port_change(&ip.tuple, target);
    skb.change_checksum(ip.transport_checksum(), addresses, ports)
}

/// Changes the addresses of the header at `start`, and returns the change to their sum.
#[inline(always)]
fn readdress(skb: Skb, ip: &IpLayer, start: u32, (source, destination): (Ip, Ip)) -> Option<Sum> {
    let change = Sum::default()
        .replacing(ip.tuple.source, source)
        .replacing(ip.tuple.destination, destination);
    if ip.is_v4() {
        let at = start + core::mem::offset_of!(Ipv4Hdr, src_addr) as u32;
        skb.store(at, &[source.v4(), destination.v4()])?;
        skb.change_ipv4_checksum(start, change)?;
    } else {
        let at = start + core::mem::offset_of!(Ipv6Hdr, src_addr) as u32;
        // No header checksum cancels this change, as one does in IPv4. In a quoted
        // header, the ICMP checksum does.
        if start == IP_START {
            skb.store_summed(at, &[source, destination])?
        } else {
            skb.store(at, &[source, destination])?
        }
    }
    Some(change)
}

subprogram!(
    /// Translates what an error quotes. Its result is that of [`rewrite_quote`].
    fn rewrite_quoted_packet(skb: Skb, error: &Packet, target: &Tuple) -> Option<u32> {
        let mut quoted = IpLayer::default();
        let start = read_quote(skb, &error.ip, &mut quoted)?;
        rewrite_quote(skb, &quoted, start, error.ip.end, target)
    }
);

subprogram!(
    /// Translates an error's own header, and adds `covered` to its ICMP checksum.
    fn rewrite_error_header(skb: Skb, error: &Packet, target: &Tuple, covered: u32) -> Option<()> {
        let mut outer = IpLayer::default();
        parse_ip(skb, &mut outer, IP_START)?;
        // The error may come from a router. Its source changes only if the quoted
        // destination is translated, as in conntrack.
        let source = if target.source == error.tuple().source {
            outer.tuple.source.bits()
        } else {
            target.source.bits()
        };
        let addresses = (Ip::from_bits(source), target.destination);
        let change = readdress(skb, &outer, IP_START, addresses)?;
        let pseudo_header = if outer.is_v4() {
            Sum::default()
        } else {
            change
        };
        let covered = Sum::default().with(covered);
        skb.change_checksum(outer.transport_checksum(), pseudo_header, covered)
    }
);

subprogram!(
    /// Returns the folded change to the bytes that the ICMP checksum covers.
    fn rewrite_quote(
        skb: Skb,
        quoted: &IpLayer,
        start: u32,
        end: u32,
        target: &Tuple,
    ) -> Option<u32> {
        let addresses = readdress(skb, quoted, start, (target.destination, target.source))?;
        let (old_ports, new_ports) = (ports_word(&quoted.tuple), ports_word(&target.reversed()));
        skb.store(quoted.transport, &new_ports)?;
        let change = addresses.without(old_ports).with(new_ports);
        // The checksum of a quoted IPv4 header cancels the change to its addresses.
        let mut covered = if quoted.is_v4() {
            Sum::default().without(old_ports).with(new_ports)
        } else {
            change
        };

        // The quote may end before the transport checksum.
        let field = quoted.transport_checksum();
        if field.offset + 2 <= end
            && let Some(old) = skb
                .load::<u16>(field.offset)
                .filter(|old| *old != 0 || !field.is_optional)
        {
            let new = match change.applied_to(old) {
                0 if field.is_optional => u16::MAX,
                new => new,
            };
            skb.store(field.offset, &new)?;
            covered = covered.without(old.into()).with(new.into());
        }
        Some(covered.folded().into())
    }
);
