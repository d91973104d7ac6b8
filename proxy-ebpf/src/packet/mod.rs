//! The packet path: translate on the way in, reverse on the way out.
//!
//! `screen` lets other traffic go. `ingress`, `egress` and `host` each hold one
//! hook's decisions, and the other modules are the steps that they share.

pub mod answer;
mod egress;
pub mod fragments;
mod frame;
mod host;
mod ingress;
mod open;
mod parse;
mod rewrite;
mod screen;
mod split;
mod sum;
mod track;

use proxy_common::filter::Direction;
use proxy_common::flow::Flow;
use proxy_common::net::Tuple;
use proxy_common::report::Outcome;
use proxy_common::time::Moment;

use self::parse::Packet;
use crate::flows::ports::Claim;
use crate::maps::WORK;
use crate::report;
use crate::select::Choice;
use crate::sys;
use crate::sys::map::Slots;
use crate::sys::route::NextHop;
use crate::sys::skb::{Skb, Verdict};

pub use self::frame::Framing;

/// Everything about the packet in hand. It is too big for the stack, so each
/// CPU has one; a tc program isn't interrupted by another.
#[repr(C)]
pub struct Work {
    packet: Packet,
    /// The tuple that the packet is about to be given.
    target: Tuple,
    choice: Choice,
    /// The flow that is being opened.
    pub draft: Flow,
    claim: Claim,
    next_hop: NextHop,
    chunk: sum::Chunk,
    /// IP options or extension headers, while a datagram is cut.
    options: [u8; split::LONGEST_OPTIONS],
    now: Moment,
    /// The timer tick in which `now` was read.
    tick: u64,
    /// The packet is one of the node's own, on the loopback device.
    from_host: u8,
    /// The client's own port has been found to clash.
    avoids_port: u8,
}

#[inline(always)]
pub fn on_ingress(skb: Skb, framing: Framing) -> Verdict {
    if screen::lets_pass(skb, framing, Direction::In) {
        return Verdict::NEXT;
    }
    read(skb, framing, false).map_or(Verdict::NEXT, |work| {
        ingress::at_ingress(skb, work)
            .or_begin(|clashes| ingress::begin_at_ingress(skb, work, clashes))
    })
}

#[inline(always)]
pub fn on_egress(skb: Skb, framing: Framing) -> Verdict {
    if screen::lets_pass(skb, framing, Direction::Out) {
        return Verdict::NEXT;
    }
    read(skb, framing, false).map_or(Verdict::NEXT, |work| {
        egress::at_egress(skb, work).or_begin(|clashes| egress::begin_at_egress(skb, work, clashes))
    })
}

/// Loopback ingress, which only takes what an egress hook has bounced to it.
#[inline(always)]
pub fn on_loopback(skb: Skb) -> Verdict {
    let Some(bounced) = frame::bounced(skb) else {
        return Verdict::NEXT;
    };
    if bounced.cut != 0 && split::keep_tail(skb, bounced.cut.into(), bounced.id.into()).is_none() {
        return Verdict::DROP;
    }
    read(skb, Framing::Ethernet, true).map_or(Verdict::DROP, |work| {
        host::at_loopback(skb, work).or_begin(|clashes| host::begin_at_loopback(skb, work, clashes))
    })
}

/// What a hook makes of a packet from the flows that exist. A flow is begun
/// after that function returns, as the kernel allows only eight nested calls.
#[derive(Clone, Copy)]
enum Step {
    Done(Verdict),
    /// `clashes`: the packet's tuple is one that a live flow is translated to.
    Begin {
        clashes: bool,
    },
}

/// Above every verdict's code.
const BEGIN: u32 = 0x100;

word!(
    Step,
    |step| match step {
        Self::Done(verdict) => verdict.into_word(),
        Self::Begin { clashes } => BEGIN | u32::from(clashes),
    },
    |word| if word & !1 == BEGIN {
        Self::Begin {
            clashes: word & 1 != 0,
        }
    } else {
        Self::Done(Verdict::from_word(word))
    }
);

impl Step {
    const NEXT: Self = Self::Done(Verdict::NEXT);
    const DROP: Self = Self::Done(Verdict::DROP);

    #[inline(always)]
    fn or_begin(self, begin: impl FnOnce(bool) -> Verdict) -> Verdict {
        match self {
            Self::Done(verdict) => verdict,
            Self::Begin { clashes } => begin(clashes),
        }
    }
}

/// What can't be parsed is the stack's to judge.
#[inline(always)]
fn read(skb: Skb, framing: Framing, from_host: bool) -> Option<&'static mut Work> {
    if skb.is_in_vlan() {
        return None;
    }
    let work = WORK.slot(0)?;
    // The clock takes a call to read, and stands still between ticks.
    let tick = sys::tick();
    if work.tick != tick {
        (work.tick, work.now) = (tick, sys::now());
    }
    work.from_host = from_host.into();
    work.avoids_port = 0;
    parse::parse_packet(skb, &mut work.packet, framing.header_len(), work.now).then_some(work)
}

impl Work {
    /// Drops the packet, and reports why.
    #[inline(always)]
    fn discard(&mut self, outcome: Outcome) -> Verdict {
        self.choice.decision.tuple = self.packet.tuple;
        report::record(&mut self.choice.decision, outcome);
        Verdict::DROP
    }
}
