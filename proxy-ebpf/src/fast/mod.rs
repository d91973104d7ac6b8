//! The fast path: repeating what the node's stack did to an established flow.
//!
//! A packet that crosses the stack is seen twice, as it arrives and as it leaves. The difference
//! is its flow's *record*, which later packets get in place of the stack. Records are
//! short-lived, and losing one costs only speed.

mod arrival;
mod departure;
mod headers;
mod store;

use crate::sys::kernel::FAST_PATH;
use crate::sys::skb::{Skb, Verdict};

/// It comes before all that changes a packet on its way in. `None` leaves the packet to the stack.
#[inline(always)]
pub fn arrive(skb: Skb) -> Option<Verdict> {
    (FAST_PATH.load() != 0).then(|| arrival::repeat_record(skb))?
}

/// It comes after all that changes a packet on its way out.
#[inline(always)]
pub fn leave(skb: Skb, verdict: Verdict) -> Verdict {
    if FAST_PATH.load() != 0 && verdict == Verdict::Next && skb.ticket() != 0 {
        departure::make_record(skb);
    }
    verdict
}
