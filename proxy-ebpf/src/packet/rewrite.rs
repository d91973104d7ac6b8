//! Giving a packet another tuple, with its checksums kept right.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use proxy_common::checksum::Sum;
use proxy_common::flow::{Flow, Form};
use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::node::Signal;
use proxy_common::report::Outcome;

use super::parse::{IPV4_LEN, IpLayer, Packet, Shape, ports_word};
use super::{Work, track};
use crate::flows::index::{self, Hit};
use crate::sys::skb::{Skb, Verdict};
use crate::{maps, report};

/// Puts the packet in `form`, in the direction that it is going, and then
/// returns `onward`'s verdict.
#[inline(always)]
pub fn translate(
    skb: Skb,
    work: &mut Work,
    hit: &mut Hit,
    form: Form,
    onward: impl FnOnce(&Work) -> Verdict,
) -> Verdict {
    let passage = Passage {
        form,
        is_request: hit.is_request,
        // A packet leaves or takes its dialled form once on its way through the node.
        is_noted: hit.form == Form::Dialled || form == Form::Dialled,
    };
    if translate_packet(skb, work, hit.flow, hit.generation, passage) {
        onward(work)
    } else {
        Verdict::DROP
    }
}

#[derive(Clone, Copy)]
struct Passage {
    form: Form,
    is_request: bool,
    is_noted: bool,
}

word!(
    Passage,
    |passage| (passage.form as u32) << 2
        | u32::from(passage.is_request) << 1
        | u32::from(passage.is_noted),
    |word| Self {
        form: Form::from_code((word >> 2) as u8),
        is_request: word & 2 != 0,
        is_noted: word & 1 != 0,
    }
);

subprogram!(
    /// One function for the common case: a call can cost more than all of its work.
    fn translate_packet(
        skb: Skb,
        work: &mut Work,
        flow: &mut Flow,
        generation: u32,
        passage: Passage,
    ) -> bool {
        if passage.is_noted {
            track::note(work, flow, passage.is_request);
        }
        if flow.protocol == TCP && maps::is_leased(Signal::HoldAll, work.now) {
            report::count(Outcome::Held);
            return false;
        }
        work.target = flow.request(passage.form);
        if !passage.is_request {
            work.target = work.target.reversed();
        }
        let is_done = index::is_tenant(flow, generation)
            && rewrite(skb, &work.packet, &work.target).is_some();
        if !is_done {
            report::count(Outcome::RewriteFailed);
        }
        is_done
    }
);

#[inline(always)]
fn rewrite(skb: Skb, packet: &Packet, target: &Tuple) -> Option<()> {
    let ip = &packet.ip;
    if packet.shape == Shape::Error {
        rewrite_error(skb, packet, target)
    } else if packet.tuple.goes(target.from(), target.to()) {
        Some(())
    } else if packet.shape == Shape::Transport && ip.is_v4() && ip.transport == ip.start + IPV4_LEN
    {
        rewrite_adjacent(skb, packet, target)
    } else {
        rewrite_apart(skb, packet, target)
    }
}

/// In IPv4 with no options, the header checksum, addresses and ports are one store.
#[inline(always)]
fn rewrite_adjacent(skb: Skb, packet: &Packet, target: &Tuple) -> Option<()> {
    let (ip, at) = (&packet.ip, packet.ip.start + 8);
    let (source, destination) = (target.source.v4(), target.destination.v4());
    let addresses = Sum::default()
        .without(ip.source.v4())
        .without(ip.destination.v4())
        .with(source)
        .with(destination);
    let [ttl_and_protocol, checksum]: [u16; 2] = bytemuck::cast(skb.load_header::<u32>(at)?);
    let third = bytemuck::cast([ttl_and_protocol, addresses.applied_to(checksum)]);
    skb.store(at, &[third, source, destination, ports_word(target)])?;
    skb.change_checksum(
        ip.transport_checksum(),
        addresses,
        port_change(&packet.tuple, target),
    )
}

subprogram!(
    fn rewrite_apart(skb: Skb, packet: &Packet, target: &Tuple) -> Option<()> {
        let ip = &packet.ip;
        let addresses = readdress(skb, ip, target.source, target.destination, true)?;
        if packet.shape == Shape::LaterFragment {
            return Some(());
        }
        skb.store(ip.transport, &ports_word(target))?;
        skb.change_checksum(
            ip.transport_checksum(),
            addresses,
            port_change(&packet.tuple, target),
        )
    }
);

#[inline(always)]
fn port_change(old: &Tuple, new: &Tuple) -> Sum {
    Sum::default()
        .without(ports_word(old))
        .with(ports_word(new))
}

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
