//! What became of each Service port's connections, and what each backend replied.
//!
//! The programs make an entry when it is first needed, and only they add to it. The agent removes
//! those that are no longer needed.

use crate::net::Ip;
use crate::time::{Moment, SECOND};

/// The capacity of `port_counters`, and of `backend_counters`.
pub const MOST_COUNTERS: usize = 1 << 15;

coded! {
    /// How a client's connection ended up, whatever retries it took.
    pub enum Ending {
        Ok = 0 as "ok",
        Refused = 1 as "refused",
        /// The client stopped sending its SYN before anything had answered.
        Timeout = 2 as "timeout",
        /// The same, where the Service's policy or source ranges had dropped that SYN.
        Dropped = 3 as "dropped",
    }
}

coded! {
    /// What came of one attempt on one backend.
    pub enum Reply {
        Accepted = 0 as "accepted",
        Refused = 1 as "refused",
        /// A router or a firewall on the way sent an ICMP error.
        Unreachable = 2 as "unreachable",
        Silent = 3 as "silent",
    }
}

/// The most microseconds in each slot of [`PortCounters::handshakes`] but the last.
pub const HANDSHAKE_BOUNDS: [u32; 8] = [100, 250, 1000, 5000, 25_000, 100_000, 500_000, 2_500_000];

/// It has no branch, for the verifier's sake.
#[inline(always)]
pub fn handshake_slot(micros: u32) -> usize {
    let is_above = |bound: &u32| (u64::from(*bound).wrapping_sub(micros.into()) >> 63) as usize;
    HANDSHAKE_BOUNDS.iter().map(is_above).sum()
}

stored! { 144,
    /// Value of `port_counters`.
    pub struct PortCounters {
        /// By [`Ending`].
        pub endings: [u64; 4],
        pub retries: u64,
        /// The sum of the times in `handshakes`.
        pub handshake_micros: u64,
        /// Connections by the time from their first SYN to their SYN-ACK.
        pub handshakes: [u64; HANDSHAKE_BOUNDS.len() + 1],
        /// The latest client that was dropped, when, and the [`Outcome`](crate::report::Outcome).
        pub dropped_client: Ip,
        pub dropped_at: Moment,
        pub drop_outcome: u32,
    }
}

stored! { 48,
    /// Value of `backend_counters`. An ICMP error for UDP names no Service, so those are
    /// under [`ServicePortId::NONE`](crate::service::ServicePortId::NONE).
    pub struct BackendCounters {
        /// By [`Reply`].
        pub replies: [u64; 4],
        /// The sum of the times from a SYN to this backend's SYN-ACK.
        pub handshake_micros: u64,
        /// When the latest attempt that has ended began, and its [`Reply`].
        pub latest_at: Moment,
        pub latest: u32,
    }
}

impl BackendCounters {
    /// An entry that has been idle for this long is removed.
    pub const KEPT_FOR: u32 = 300 * SECOND;

    pub const fn latest(&self) -> Reply {
        Reply::from_code(self.latest as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_slot() {
        for (slot, bound) in HANDSHAKE_BOUNDS.into_iter().enumerate() {
            assert_eq!([bound, bound + 1].map(handshake_slot), [slot, slot + 1]);
        }
        assert_eq!([0, u32::MAX].map(handshake_slot), [0, 8]);
    }
}
