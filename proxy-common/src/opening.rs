//! An *opening* is a TCP connection to a Service whose handshake is under way. It is kept so that
//! its SYN can go to another backend.
//!
//! Openings are found by the SYN's sequence number. That is all that an answer still has in common
//! with its SYN once the source has been masqueraded.

use crate::net::{Ip, Tuple, mix};
use crate::service::{FrontendKey, ServicePortId};
use crate::time::{Moment, SECOND};

/// The length of `opening_states`, each value of which has a [`State`] for each way.
pub const BUCKETS: usize = 1 << 10;
/// An opening is in one of this many neighbouring places.
pub const WAYS: usize = 8;
/// The length of `openings`.
pub const OPENINGS: usize = BUCKETS * WAYS;
/// The length of `unanswered`.
pub const MOST_UNANSWERED: usize = 1 << 14;
pub const MOST_RETRIES: u8 = 7;
/// An IPv6 header, and a TCP header with the most options.
pub const HEADER_WORDS: usize = 25;

/// A packet with this priority is our own copy of a SYN, which becomes a reset that ends the
/// SYN's conntrack entry. Only a privileged sender can choose such a priority.
pub const SYN_COPY: u32 = 0xeb9f_0001;
/// The same for our copy of a refusal, which goes to `lo` and becomes the SYN again.
pub const REFUSAL_COPY: u32 = 0xeb9f_0002;

#[inline(always)]
pub const fn bucket_of(seq: u32) -> u32 {
    (mix(seq as u64) >> (64 - BUCKETS.ilog2())) as u32
}

stored! { 256,
    /// Value of `openings`.
    pub struct Opening {
        /// As the client sends it. On the socket path, it goes to the first backend.
        pub request: Tuple,
        pub frontend: FrontendKey,
        pub service_port: ServicePortId,
        /// Where the latest SYN went.
        pub backend: Ip,
        pub backend_port: u16,
        /// The [`Path`](crate::policy::Path) that sent it there.
        pub path: u8,
        /// The [`Set`](crate::service::Set) that the backend is from.
        pub set: u8,
        /// How many backends have failed. They are in `tried`.
        pub failures: u8,
        pub was_refused: u8,
        /// The bytes of `headers` that are in use.
        pub headers_len: u8,
        pub _pad: u8,
        /// The device that the SYN came in by, or zero if the node sent it.
        pub device: u32,
        /// The SYN's Ethernet addresses.
        pub link_header: [u32; 3],
        /// Its IP and TCP headers, as they came.
        pub headers: [u32; HEADER_WORDS],
        /// Each one's [`fingerprint`], or zero.
        pub tried: [u32; 8],
        /// When the first SYN and the one to the latest backend were sent. The clock wraps.
        pub begun_micros: u32,
        pub sent_micros: u32,
        /// Milliseconds between the client's last two SYNs, or zero.
        pub syn_gap: u32,
    }
}

/// Stands for a backend in [`Opening::tried`]. It is never zero.
#[inline(always)]
pub fn fingerprint((address, port): (Ip, u16)) -> u32 {
    (address.hash_with(port.into()) >> 32) as u32 | 1
}

coded! {
    pub enum Phase {
        Free = 0 as "free",
        /// One program is writing the opening.
        Held = 1 as "held",
        /// A socket has connected, and its SYN has yet to reach netfilter.
        Connecting = 2 as "connecting",
        /// The SYN is on its way to the backend.
        Waiting = 3 as "waiting",
        /// The same, and the agent has counted that against the backend.
        Overdue = 4 as "overdue",
        /// The backend's refusal was kept from the client.
        Refused = 5 as "refused",
        /// The SYN has been sent again, or the client has been prompted to.
        Resent = 6 as "resent",
        /// The SYN has come again, and is about to get another backend.
        Retrying = 7 as "retrying",
        /// The decision was to drop the SYN. It is kept so that the connection counts once.
        Dropped = 8 as "dropped",
    }
}

/// A word of `opening_states`: a sequence number, a [`Phase`], and when that phase began. It is one
/// word, so that of an answer and a retry that race, exactly one changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(pub u64);

impl State {
    const TIME_MASK: u32 = (1 << 24) - 1;
    /// An opening gives up its place after this long in one phase, if another needs it.
    const KEPT_FOR: u32 = 4 * SECOND;
    /// Or after this long, if nothing has been kept from its client.
    const BRIEFLY: u32 = 50;

    #[inline(always)]
    pub const fn new(seq: u32, phase: Phase, since: Moment) -> Self {
        Self((seq as u64) << 32 | (since.millis << 8) as u64 | phase as u64)
    }

    #[inline(always)]
    pub const fn seq(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub const fn phase(self) -> Phase {
        Phase::from_code(self.0 as u8)
    }

    #[inline(always)]
    pub const fn is_free(self) -> bool {
        self.0 as u8 == Phase::Free as u8
    }

    /// Whether it is that of the opening whose SYN has `seq`.
    #[inline(always)]
    pub const fn is_of(self, seq: u32) -> bool {
        self.seq() == seq && !self.is_free()
    }

    /// Milliseconds in this phase: zero if another CPU has read a later clock. It wraps after 4 hours.
    #[inline(always)]
    pub const fn age(self, now: Moment) -> u32 {
        let age = now.millis.wrapping_sub(self.0 as u32 >> 8) & Self::TIME_MASK;
        if age > Self::TIME_MASK - SECOND {
            0
        } else {
            age
        }
    }

    #[inline(always)]
    pub const fn is_stale(self, now: Moment) -> bool {
        self.age(now) > Self::KEPT_FOR
    }

    /// Of a full bucket's openings, the highest gives up its place. Zero never does.
    #[inline(always)]
    pub const fn eviction_rank(self, has_failures: bool, now: Moment) -> u32 {
        let age = self.age(now);
        match self.phase() {
            _ if self.is_stale(now) => 2 << 24 | age,
            _ if has_failures => 0,
            Phase::Dropped => 1 << 24 | age,
            Phase::Waiting | Phase::Overdue | Phase::Connecting if age >= Self::BRIEFLY => age,
            _ => 0,
        }
    }

    /// Whether the client has given up. One that hasn't at most doubles the gap between its SYNs.
    #[inline(always)]
    pub const fn is_abandoned(self, syn_gap: u32, now: Moment) -> bool {
        let gap = if syn_gap < SECOND { SECOND } else { syn_gap };
        !self.is_free() && self.age(now) > gap.saturating_mul(2).saturating_add(3 * SECOND / 2)
    }

    /// The same opening in another phase, with its age kept.
    #[inline(always)]
    pub const fn with(self, phase: Phase) -> Self {
        Self(self.0 & !0xff | phase as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_keeps_trying_is_never_taken_to_have_given_up() {
        let linux_6_1 = [1, 2, 4, 8, 16, 32, 64];
        let linux_6_5 = [1, 1, 1, 1, 1, 2, 4];
        let rfc_2988 = [3, 6, 12, 24, 48, 60, 60];
        let (sent, mut last) = (Moment::default(), 0);
        let state = State::new(1, Phase::Overdue, sent);
        for gaps in [linux_6_1, linux_6_5, rfc_2988] {
            last = gaps.into_iter().fold(0, |last, gap| {
                assert!(!state.is_abandoned(last, sent.plus(gap * SECOND + 300)));
                gap * SECOND
            });
        }
        assert!(state.is_abandoned(0, sent.plus(4 * SECOND)));
        assert!(state.is_abandoned(last, sent.plus(122 * SECOND)));
    }

    #[test]
    fn an_opening_that_hides_answers_keeps_its_place_until_it_is_stale() {
        let rank = |phase, has_failures, age| {
            let since = Moment::default();
            State::new(1, phase, since).eviction_rank(has_failures, since.plus(age))
        };
        assert_eq!(rank(Phase::Waiting, true, 3900), 0);
        assert_eq!(rank(Phase::Held, false, 100), 0);
        assert_eq!(rank(Phase::Waiting, false, 10), 0);
        let rising = [
            rank(Phase::Waiting, false, 60),
            rank(Phase::Overdue, false, 3900),
            rank(Phase::Dropped, false, 0),
            rank(Phase::Waiting, true, 4100),
        ];
        assert!(rising[0] > 0 && rising.is_sorted());
    }

    #[test]
    fn a_state_keeps_its_parts_and_its_age_across_the_clocks_wrap() {
        for millis in [0, (1 << 24) - 3, u32::MAX - 3] {
            let since = Moment { millis };
            let state = State::new(u32::MAX, Phase::Waiting, since).with(Phase::Overdue);
            assert_eq!((state.seq(), state.phase()), (u32::MAX, Phase::Overdue));
            assert_eq!(state.age(since.plus(700)), 700);
            assert_eq!(state.age(since.plus(u32::MAX - 4)), 0);
            assert!(!state.is_stale(since.plus(SECOND)) && state.is_stale(since.plus(9 * SECOND)));
        }
    }
}
