//! Reading and rewriting the plainest packets: TCP and UDP, with no options, extensions or fragments.

use bytemuck::cast;
use proxy_common::checksum::Sum;
use proxy_common::fast::{Record, Sighting};
use proxy_common::net::{Ip, TCP, Tuple, UDP};

use crate::packet::{self, IPV4_LEN, IPV6_LEN, ports_of, ports_word};
use crate::sys::skb::{ChecksumField, Skb};
use crate::tc::frame::{IP_START, IPV4, IPV6};

/// Fills a default `seen`.
#[inline(always)]
pub fn read(skb: Skb, seen: &mut Sighting) -> Option<()> {
    (skb.vlan_present() == 0).then_some(())?;
    match skb.ether_type() {
        IPV4 => {
            let [first, fragment, third, source, destination] = skb.peek(IP_START)?;
            packet::is_plain_v4(first, fragment).then_some(())?;
            [seen.hop_limit, seen.tuple.protocol, _, _] = third.to_ne_bytes();
            seen.traffic_class = first.to_ne_bytes()[1];
            seen.tuple.source = Ip::from_v4(source);
            seen.tuple.destination = Ip::from_v4(destination);
            read_rest::<IPV4_LEN>(skb, seen)
        }
        IPV6 => {
            let [first, second, a, b, c, d, e, f, g, h] = skb.peek(IP_START)?;
            [_, _, seen.tuple.protocol, seen.hop_limit] = second.to_ne_bytes();
            seen.traffic_class = (u32::from_be(first) >> 20) as u8;
            seen.tuple.source = Ip::from_words([a, b, c, d]);
            seen.tuple.destination = Ip::from_words([e, f, g, h]);
            (!seen.tuple.source.is_v4()).then_some(())?;
            read_rest::<IPV6_LEN>(skb, seen)
        }
        _ => None,
    }
}

#[inline(always)]
fn read_rest<const IP_LEN: u32>(skb: Skb, seen: &mut Sighting) -> Option<()> {
    let (ports, header_len) = match seen.tuple.protocol {
        TCP => {
            let [ports, seq, ack, fourth] = skb.peek(IP_START + IP_LEN)?;
            let [data_offset, flags, ..] = fourth.to_ne_bytes();
            (seen.seq, seen.ack, seen.flags) = (u32::from_be(seq), u32::from_be(ack), flags);
            (ports, u32::from(data_offset >> 4) * 4)
        }
        UDP => (skb.peek::<2>(IP_START + IP_LEN)?[0], 8),
        _ => return None,
    };
    (seen.tuple.source_port, seen.tuple.destination_port) = ports_of(ports);
    seen.size = match skb.segment_size() {
        0 => skb.len(),
        payload => IP_START + IP_LEN + header_len + payload,
    };
    (seen.link, seen.device) = (skb.peek(0)?, skb.device());
    Some(())
}

/// Does to the packet what `record` says that the stack did.
#[inline(always)]
pub fn rewrite(skb: Skb, record: &Record) -> Option<()> {
    let (old, new) = (&record.arriving.tuple, &record.leaving);
    skb.store(0, &record.link)?;
    let (addresses, transport) = if old.source.is_v4() {
        (rewrite_v4(skb, record)?, IP_START + IPV4_LEN)
    } else {
        (rewrite_v6(skb, record)?, IP_START + IPV6_LEN)
    };
    if old.goes(new.from(), new.to()) {
        return Some(());
    }
    let field = ChecksumField::of(old.protocol, transport);
    skb.change_checksum(field, addresses, packet::port_change(old, new))
}

/// Both of these return the change to the addresses' sum.
#[inline(always)]
fn rewrite_v4(skb: Skb, record: &Record) -> Option<Sum> {
    let (old, new): (&Tuple, &Tuple) = (&record.arriving.tuple, &record.leaving);
    let (source, destination) = (new.source.v4(), new.destination.v4());
    let addresses = (Sum::default().without(old.source.v4()))
        .without(old.destination.v4())
        .with(source)
        .with(destination);
    let [before, checksum]: [u16; 2] = cast(skb.peek::<1>(IP_START + 8)?);
    let [hop_limit, protocol] = before.to_ne_bytes();
    let after = u16::from_ne_bytes([hop_limit.wrapping_sub(record.hops), protocol]);
    let change = addresses.without(before.into()).with(after.into());
    let third = cast([after, change.applied_to(checksum)]);
    skb.store(IP_START + 8, &[third, source, destination, ports_word(new)])?;
    Some(addresses)
}

#[inline(always)]
fn rewrite_v6(skb: Skb, record: &Record) -> Option<Sum> {
    let (old, new) = (&record.arriving.tuple, &record.leaving);
    let mut second = skb.peek::<1>(IP_START + 4)?[0].to_ne_bytes();
    second[3] = second[3].wrapping_sub(record.hops);
    let ([a, b, c, d], [e, f, g, h]) = (new.source.words(), new.destination.words());
    let second = u32::from_ne_bytes(second);
    skb.store_summed(IP_START + 4, &[second, a, b, c, d, e, f, g, h])?;
    skb.store(IP_START + IPV6_LEN, &ports_word(new))?;
    let sources = Sum::default().replacing(old.source, new.source);
    Some(sources.replacing(old.destination, new.destination))
}
