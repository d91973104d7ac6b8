//! Having a refused SYN come again at once.
//!
//! Netfilter can't make a packet, but a rule can send a copy of the refusal to `lo`. There this
//! program overwrites it with the SYN that was kept, and gives that to the device that the SYN
//! first came in by. So every program and rule meets it as a new one.
//!
//! The node's own SYN must come from its socket, since rules may match on that. So the copy
//! becomes an ACK with a wrong number instead, which makes Linux send the SYN again.

use proxy_common::checksum::Sum;
use proxy_common::net::TCP;
use proxy_common::opening::{HEADER_WORDS, Phase, REFUSAL_COPY};
use proxy_common::tcp::ACK;

use super::answer::Answer;
use crate::flow::openings::Place;
use crate::packet::{IPV4_LEN, IPV6_LEN, Packet, parse_packet};
use crate::sys;
use crate::sys::shared::Shared;
use crate::sys::skb::{ChecksumField, Skb, Verdict};

type Headers = Shared<[u32; HEADER_WORDS]>;

const START: u32 = Skb::LINK_HEADER_LEN;
/// Indexes of words in a TCP header.
const SEQ: usize = 1;
const ACK_NUMBER: usize = 2;
const FLAGS: usize = 3;
const CHECKSUM: usize = 4;
const MOST_TCP_WORDS: usize = 15;

#[inline(always)]
pub fn on_loopback(skb: Skb) -> Verdict {
    if skb.priority() != REFUSAL_COPY {
        return Verdict::Next;
    }
    let Some(place) = claim_refused(skb).and_then(Place::at) else {
        return Verdict::Drop;
    };
    if write_syn(skb, place.index).is_none() {
        return Verdict::Drop;
    }
    skb.forget_origin();
    match place.opening.field(|opening| &opening.device).load() {
        0 => Verdict::Next,
        device => Skb::redirect_to_ingress(device),
    }
}

subprogram!(
    /// The index of the refused opening. Each refusal gets one SYN, however often it is copied.
    fn claim_refused(skb: Skb) -> Option<u32> {
        let (mut packet, mut answer) = (Packet::default(), Answer::default());
        parse_packet(skb, &mut packet, START)?;
        answer.read(skb, &packet)?;
        let mut place = Place::of(answer.seq)?;
        (place.state.phase() == Phase::Refused).then_some(())?;
        place.enter(Phase::Resent, sys::now())?;
        Some(place.index)
    }
);

subprogram!(
    fn write_syn(skb: Skb, index: u32) -> Option<()> {
        let place = Place::at(index)?;
        let client = place
            .opening
            .field(|opening| &opening.request.source)
            .read();
        if client.is_v4() {
            write::<{ IPV4_LEN as usize / 4 }, 1>(skb, &place)
        } else {
            write::<{ IPV6_LEN as usize / 4 }, 4>(skb, &place)
        }
    }
);

/// `IP` and `ADDRESS` are the words in an IP header and in an address.
#[inline(always)]
fn write<const IP: usize, const ADDRESS: usize>(skb: Skb, place: &Place) -> Option<()> {
    let opening = place.opening;
    let headers = opening.field(|opening| &opening.headers);
    let len = u32::from(opening.field(|opening| &opening.headers_len).read());
    if opening.field(|opening| &opening.device).load() == 0 {
        turn_into_wrong_ack::<IP, ADDRESS>(headers);
    } else {
        skb.store(0, &opening.field(|opening| &opening.link_header).read())?;
    }
    // The SYN's own checksum may have been left to a network card, and so may the copy's.
    word(headers, IP + CHECKSUM).store(0);
    skb.resize(START + len)?;
    skb.copy_in(START, headers, len)?;

    let tcp_len = len.wrapping_sub(4 * IP as u32);
    let sum = |sum: Sum, at| sum.with(word(headers, at).load());
    let pseudo_header = (IP - 2 * ADDRESS..IP).fold(Sum::default(), sum);
    let pseudo_header = pseudo_header
        .with(tcp_len.to_be())
        .with(u32::from(TCP).to_be());
    let covered = (0..MOST_TCP_WORDS)
        .take_while(|at| 4 * (*at as u32) < tcp_len)
        .map(|at| IP + at)
        .fold(Sum::default(), sum);
    let field = ChecksumField {
        offset: START + 4 * (IP + CHECKSUM) as u32,
        is_optional: false,
    };
    skb.change_checksum(field, pseudo_header, covered)
}

#[inline(always)]
fn word(headers: Headers, at: usize) -> Shared<u32> {
    headers.field(|headers| &headers[at])
}

/// It acknowledges one too few. Swapping the addresses keeps an IPv4 header's checksum right.
#[inline(always)]
fn turn_into_wrong_ack<const IP: usize, const ADDRESS: usize>(headers: Headers) {
    for at in IP - 2 * ADDRESS..IP - ADDRESS {
        let (source, destination) = (word(headers, at), word(headers, at + ADDRESS));
        let earlier = source.load();
        source.store(destination.load());
        destination.store(earlier);
    }
    let tcp = |at| word(headers, IP + at);
    tcp(0).store(tcp(0).load().rotate_left(16));
    tcp(ACK_NUMBER).store(tcp(SEQ).load());
    let [data_offset, _, window @ ..] = tcp(FLAGS).load().to_ne_bytes();
    tcp(FLAGS).store(u32::from_ne_bytes([data_offset, ACK, window[0], window[1]]));
}
