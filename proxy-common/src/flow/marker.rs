//! Markers tell the tc path which flows conntrack has, since it can't ask conntrack.
//!
//! A marker may also match another flow, which conntrack then serves too. It never
//! misses its own.

use crate::net::Tuple;
use crate::time::{Moment, SECOND};

/// The length of `conntrack_flows`.
pub const MARKERS: usize = 1 << 17;

/// Matches every flow. Two flows that share a slot leave this in it.
const ANY_FLOW: u32 = u32::MAX;
/// Markers outlast their flows by this much, so most packets needn't renew them.
const SLACK: u32 = 4 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkerKey {
    pub index: u32,
    fingerprint: u32,
}

impl MarkerKey {
    /// `sequence` is that of a TCP connection's SYN, and zero for UDP.
    #[inline(always)]
    pub fn of(request: &Tuple, sequence: u32) -> Self {
        let ports = u64::from(request.source_port) << 16 | u64::from(request.destination_port);
        let source = request.source.hash_with(ports | u64::from(sequence) << 32);
        let hash = crate::net::mix(request.destination.hash_with(source));
        Self {
            index: (hash >> (64 - MARKERS.ilog2())) as u32,
            fingerprint: (hash >> 15) as u32,
        }
    }
}

stored! { 8,
    /// A slot of `conntrack_flows`. It is read and written as one word.
    pub struct Marker {
        pub fingerprint: u32,
        pub until: Moment,
    }
}

impl Marker {
    /// `longest` is the longest lifetime that any marker is given.
    #[inline(always)]
    const fn is_live(self, now: Moment, longest: u32) -> bool {
        now.is_before(self.until, longest + 2 * SLACK)
    }

    #[inline(always)]
    pub const fn matches(self, key: MarkerKey, now: Moment, longest: u32) -> bool {
        self.is_live(now, longest)
            && (self.fingerprint == key.fingerprint || self.fingerprint == ANY_FLOW)
    }

    /// What the slot must hold to match `key` for `lifetime` as well, if that is a change.
    #[inline(always)]
    pub const fn with(
        self,
        key: MarkerKey,
        now: Moment,
        lifetime: u32,
        longest: u32,
    ) -> Option<Self> {
        let is_live = self.is_live(now, longest);
        let lasts = is_live && self.until.since(now) >= lifetime;
        if lasts && self.matches(key, now, longest) {
            return None;
        }
        let is_shared = is_live && self.fingerprint != key.fingerprint;
        Some(Self {
            fingerprint: if is_shared { ANY_FLOW } else { key.fingerprint },
            until: if lasts {
                self.until
            } else {
                now.plus(lifetime + SLACK)
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LONGEST: u32 = 120 * SECOND;

    const fn key(fingerprint: u32) -> MarkerKey {
        MarkerKey {
            index: 0,
            fingerprint,
        }
    }

    #[test]
    fn a_marker_alone_in_its_slot_matches_only_its_flow_and_only_for_a_while() {
        let now = Moment { millis: 1 << 30 };
        let marker = Marker::default()
            .with(key(1), now, SECOND, LONGEST)
            .unwrap();
        assert!(marker.matches(key(1), now, LONGEST));
        assert!(!marker.matches(key(2), now, LONGEST));
        assert!(!marker.matches(key(1), now.plus(SECOND + SLACK), LONGEST));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_marker_never_misses_its_flow(
            start: u32,
            notes in prop::collection::vec((0..4_u32, 0..LONGEST, 1..=LONGEST), 1..20),
        ) {
            let (mut slot, mut now, mut flows) = (Marker::default(), Moment { millis: start }, Vec::new());
            for (flow, pause, lifetime) in notes {
                now = now.plus(pause);
                slot = slot.with(key(flow), now, lifetime, LONGEST).unwrap_or(slot);
                flows.push((flow, now.plus(lifetime - 1)));
                for &(flow, last) in flows.iter().filter(|(_, last)| now.since(*last) == 0) {
                    prop_assert!(slot.matches(key(flow), now, LONGEST) && slot.matches(key(flow), last, LONGEST));
                }
            }
        }
    }
}
