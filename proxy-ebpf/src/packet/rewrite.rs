//! Giving a packet another tuple, with its checksums kept right.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use proxy_common::checksum::Sum;
use proxy_common::flow::{Flow, Form};
use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::node::Signal;
use proxy_common::report::Outcome;

use super::Work;
use super::parse::{IPV4_LEN, IpLayer, Packet, Shape, ports_word};
use crate::flows::index::Hit;
use crate::sys::skb::{Skb, Verdict};
use crate::{maps, report};

/// Puts the packet in `form`, in the direction that it is going, and then
/// returns `onward`'s verdict.
#[inline(always)]
pub fn translate(
    skb: Skb,
    work: &mut Work,
    hit: &Hit,
    form: Form,
    onward: impl FnOnce(&Work) -> Verdict,
) -> Verdict {
    if hit.flow.protocol == TCP && maps::is_leased(Signal::HoldAll, work.now) {
        report::count(Outcome::Held);
        return Verdict::DROP;
    }
    aim(hit.flow, form, hit.is_request, &mut work.target);
    let (packet, target) = (&work.packet, &work.target);
    let rewrite = || {
        if packet.shape == Shape::Error {
            rewrite_error(skb, packet, target)
        } else {
            rewrite_packet(skb, packet, target)
        }
    };
    if hit.is_intact() && rewrite().is_some() {
        onward(work)
    } else {
        report::count(Outcome::RewriteFailed);
        Verdict::DROP
    }
}

subprogram!(
    fn aim(flow: &Flow, form: Form, is_request: bool, target: &mut Tuple) -> () {
        *target = flow.request(form);
        if !is_request {
            *target = target.reversed();
        }
    }
);

subprogram!(
    fn rewrite_packet(skb: Skb, packet: &Packet, target: &Tuple) -> Option<()> {
        let (old_ports, new_ports) = (ports_word(&packet.tuple), ports_word(target));
        if old_ports == new_ports
            && packet.ip.source == target.source
            && packet.ip.destination == target.destination
        {
            return Some(());
        }
        let (ip, ports) = (
            &packet.ip,
            Sum::default().without(old_ports).with(new_ports),
        );
        if packet.shape == Shape::Transport && ip.is_v4() && ip.transport == ip.start + IPV4_LEN {
            // The commonest case in one helper call, not three: these fields are adjacent.
            let addresses = Sum::default()
                .replacing(ip.source, target.source)
                .replacing(ip.destination, target.destination);
            let at = ip.start + 8;
            let [ttl_and_protocol, checksum]: [u16; 2] =
                bytemuck::cast(skb.load_header::<u32>(at)?);
            let third = bytemuck::cast([ttl_and_protocol, addresses.applied_to(checksum)]);
            skb.store(
                at,
                &[
                    third,
                    target.source.v4(),
                    target.destination.v4(),
                    new_ports,
                ],
            )?;
            return skb.change_checksum(ip.transport_checksum(), addresses, ports);
        }
        let addresses = readdress(skb, ip, target.source, target.destination, true)?;
        if packet.shape == Shape::LaterFragment {
            return Some(());
        }
        skb.store(packet.ip.transport, &new_ports)?;
        skb.change_checksum(ip.transport_checksum(), addresses, ports)
    }
);

/// Returns the change to the sum of the addresses. `is_outer`: the header isn't
/// one that an ICMP checksum covers.
#[inline(always)]
fn readdress(skb: Skb, ip: &IpLayer, source: Ip, destination: Ip, is_outer: bool) -> Option<Sum> {
    let change = Sum::default()
        .replacing(ip.source, source)
        .replacing(ip.destination, destination);
    if ip.is_v4() {
        skb.store(
            ip.start + core::mem::offset_of!(Ipv4Hdr, src_addr) as u32,
            &[source.v4(), destination.v4()],
        )?;
        skb.change_ipv4_checksum(ip.start, change)?;
    } else {
        // No header checksum cancels this change, as one does in IPv4.
        let (at, addresses) = (
            ip.start + core::mem::offset_of!(Ipv6Hdr, src_addr) as u32,
            [source, destination],
        );
        if is_outer {
            skb.store_summed(at, &addresses, size_of_val(&addresses) as u32)?
        } else {
            skb.store(at, &addresses)?
        }
    }
    Some(change)
}

subprogram!(
    /// Translates the header that an error quotes, and the error's own.
    fn rewrite_error(skb: Skb, packet: &Packet, target: &Tuple) -> Option<()> {
        let quoted = &packet.quoted;
        let addresses = readdress(skb, quoted, target.destination, target.source, false)?;
        let (old_ports, new_ports) = (
            ports_word(&packet.tuple.reversed()),
            ports_word(&target.reversed()),
        );
        skb.store(quoted.transport, &new_ports)?;
        let mut covered = if quoted.is_v4() {
            Sum::default()
        } else {
            addresses
        }
        .without(old_ports)
        .with(new_ports);

        // The quote may end before the transport checksum.
        let field = quoted.transport_checksum();
        if field.offset + 2 <= packet.ip.end
            && let Some(old) = skb
                .load::<u16>(field.offset)
                .filter(|old| *old != 0 || !field.is_optional)
        {
            let new = addresses.without(old_ports).with(new_ports).applied_to(old);
            let new = if new == 0 && field.is_optional {
                u16::MAX
            } else {
                new
            };
            skb.store(field.offset, &new)?;
            covered = covered.without(old.into()).with(new.into());
        }

        // A router's address stays, unless the end behind it is being disguised.
        let source = if target.source == packet.tuple.source {
            packet.ip.source
        } else {
            target.source
        };
        let outer = readdress(skb, &packet.ip, source, target.destination, true)?;
        let pseudo_header = if packet.ip.is_v4() {
            Sum::default()
        } else {
            outer
        };
        skb.change_checksum(packet.ip.transport_checksum(), pseudo_header, covered)
    }
);
