//! Noting which flows conntrack has, so that the tc path leaves them there.

use bytemuck::cast;
use proxy_common::flow::{Marker, MarkerKey};
use proxy_common::net::{Tuple, UDP};
use proxy_common::time::{Moment, SECOND};

use crate::maps::{self, CONNTRACK_FLOWS};
use crate::sys::map::Slots;

/// A TCP marker only has to last while an answer to the first SYN may be on its way.
const TCP_LIFETIME: u32 = 8 * SECOND;

subprogram!(
    /// `sequence` is that of a SYN, and zero for UDP.
    pub fn mark_conntrack(request: &Tuple, sequence: u32, now: Moment) -> Option<()> {
        let (key, longest) = (MarkerKey::of(request, sequence), longest()?);
        let lifetime = if request.protocol == UDP {
            longest
        } else {
            TCP_LIFETIME
        };
        let slot = CONNTRACK_FLOWS.slot(key.index)?;
        // A compare-and-swap fails only if another CPU has changed the slot, so try again.
        for _ in 0..3 {
            let old = slot.load();
            let new = cast::<_, Marker>(old).with(key, now, lifetime, longest)?;
            (!slot.exchange(old, cast(new))).then_some(())?;
        }
        None
    }
);

subprogram!(
    /// Whether conntrack may have this flow. A match also renews the marker.
    pub fn is_conntracks(request: &Tuple, sequence: u32, now: Moment) -> bool {
        let key = MarkerKey::of(request, sequence);
        let is_marked =
            CONNTRACK_FLOWS
                .slot(key.index)
                .zip(longest())
                .is_some_and(|(slot, longest)| {
                    cast::<_, Marker>(slot.load()).matches(key, now, longest)
                });
        if is_marked {
            mark_conntrack(request, sequence, now);
        }
        is_marked
    }
);

#[inline(always)]
fn longest() -> Option<u32> {
    Some(maps::settings()?.timeouts.marker_lifetime())
}
