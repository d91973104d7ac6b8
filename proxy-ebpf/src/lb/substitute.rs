//! Replacing the scheduler's choice, if that backend has failed this connection, is ejected,
//! or is too new for its whole share. It never leaves a connection without a backend.

use proxy_common::hashing;
use proxy_common::net::{Ip, mix};
use proxy_common::opening::fingerprint;
use proxy_common::outlier::{FULL_WEIGHT, Scope};
use proxy_common::service::{Feature, MemberKey, Scheduler};
use proxy_common::split::BRANCHES;
use proxy_common::time::Moment;

use super::choice::Choice;
use super::scheduler::{self, COMPARED_BACKENDS, load_of};
use super::split;
use crate::flow::openings;
use crate::maps::{self, EJECTIONS, RAMPS};
use crate::sys;
use crate::sys::map::Entries;

/// A backend's *handicap* is zero, what its ramp lacks of the full weight, or one of these.
const EJECTED: u32 = FULL_WEIGHT;
const TRIED: u32 = FULL_WEIGHT + 1;
/// A rank begins with this much of the handicap: 1 for any ramp, 2 if ejected, and 3 if tried.
const CLASS_SHIFT: u32 = 32;

/// Sets `decision.backend`. Fails if the agent has just made the set smaller.
#[inline(always)]
pub fn schedule_fit(choice: &mut Choice, now: Moment) -> bool {
    if !scheduler::schedule(choice) {
        return false;
    }
    if may_be_needed(choice) && !keeps_chosen(choice, now) {
        choose_substitute(choice, now);
    }
    true
}

/// Whether any backend of this choice can have a handicap.
#[inline(always)]
fn may_be_needed(choice: &Choice) -> bool {
    choice.decision.failures != 0 || choice.frontend.has(Feature::SlowStart) || maps::has_outliers()
}

/// Whether the chosen backend should get no connection from this client.
#[inline(always)]
pub fn is_unfit(choice: &Choice, now: Moment) -> bool {
    may_be_needed(choice) && handicap_of_chosen(choice, now) >= EJECTED
}

subprogram!(
    /// Whether the chosen backend is ejected for one client, which a path must know the address to tell.
    pub fn is_ejected_for_one_client(choice: &Choice, now: Moment) -> bool {
        let key = key_of(choice, choice.decision.backend.endpoint());
        (EJECTIONS.value(key)).is_some_and(|ejection| ejection.scope_at(now) == Scope::Client)
    }
);

#[inline(always)]
fn key_of(choice: &Choice, backend: (Ip, u16)) -> MemberKey {
    MemberKey::new(choice.frontend.service_port, backend)
}

#[inline(always)]
fn handicap(choice: &Choice, key: MemberKey, now: Moment) -> u32 {
    if choice.decision.failures != 0
        && openings::has_tried(choice.opening.into(), fingerprint(key.endpoint()))
    {
        return TRIED;
    }
    let client = choice.decision.tuple.source;
    if choice.frontend.has(Feature::Ejection)
        && let Some(ejection) = EJECTIONS.value(key)
        && ejection.applies_to(client, choice.is_seen_as_node, now)
    {
        return EJECTED;
    }
    if choice.frontend.has(Feature::SlowStart)
        && let Some(ramp) = RAMPS.value(key)
    {
        return FULL_WEIGHT - ramp.weight(now);
    }
    0
}

subprogram!(
    fn handicap_of_chosen(choice: &Choice, now: Moment) -> u32 {
        handicap(
            choice,
            key_of(choice, choice.decision.backend.endpoint()),
            now,
        )
    }
);

subprogram!(
    /// Whether the chosen backend keeps the connection.
    fn keeps_chosen(choice: &mut Choice, now: Moment) -> bool {
        // A new backend is always the least loaded. So it gets its chance by a draw instead.
        let is_drawn = choice.frontend.has(Feature::SlowStart)
            && choice.frontend.scheduler() == Scheduler::LeastConnection
            && (sys::random().checked_rem(choice.slots()))
                .is_some_and(|slot| choice.take_slot(slot));
        let handicap = handicap_of_chosen(choice, now);
        choice.decision.avoids_ejected = (handicap == EJECTED).into();
        if handicap == 0 {
            return !is_drawn;
        }
        sys::random() % FULL_WEIGHT >= handicap
    }
);

subprogram!(
    /// Takes the best backend of the branch. If all of those are unfit, it tries the other branches.
    fn choose_substitute(choice: &mut Choice, now: Moment) -> () {
        let mut best = u64::MAX;
        for next_branch in 0..=BRANCHES as u32 {
            let start = start_of_run(choice);
            for step in 0..COMPARED_BACKENDS {
                if !rank_slot(choice, start, step, now, &mut best) {
                    break;
                }
            }
            if best >> CLASS_SHIFT < 2 || !choice.frontend.has(Feature::Split) {
                return;
            }
            split::enter_branch(choice, next_branch);
        }
    }
);

subprogram!(
    fn start_of_run(choice: &Choice) -> u32 {
        if choice.frontend.scheduler().is_hashed() {
            (mix(choice.bucket().into()) >> 33) as u32
        } else {
            sys::random() >> 1
        }
    }
);

subprogram!(
    /// Takes the slot if it ranks below `best`. Returns false once the run has covered the set.
    fn rank_slot(choice: &mut Choice, start: u32, step: u32, now: Moment, best: &mut u64) -> bool {
        let slots = choice.slots();
        let Some(slot) = start
            .wrapping_add(step)
            .checked_rem(slots)
            .filter(|_| step < slots)
        else {
            return false;
        };
        let Some(key) = choice
            .backend_in(slot)
            .map(|found| key_of(choice, found.endpoint()))
        else {
            return true;
        };
        let (class, merit): (u64, u32) = match handicap(choice, key, now) {
            0 => (0, merit(choice, key)),
            EJECTED => (2, merit(choice, key)),
            TRIED => (3, merit(choice, key)),
            // Among new backends, the further ramps win more often.
            lacking => {
                let draw = sys::random() >> 8;
                (1, draw.checked_div(FULL_WEIGHT - lacking).unwrap_or(draw))
            }
        };
        let rank = class << CLASS_SHIFT | u64::from(merit);
        if rank < *best && choice.take_slot(slot) {
            *best = rank;
        }
        true
    }
);

/// The scheduler's own order, best first.
#[inline(always)]
fn merit(choice: &Choice, key: MemberKey) -> u32 {
    match choice.frontend.scheduler() {
        Scheduler::Random | Scheduler::RoundRobin => sys::random(),
        Scheduler::LeastConnection => load_of(key),
        Scheduler::Maglev | Scheduler::MaglevPort => {
            (!hashing::score(choice.bucket(), key.endpoint()) >> 32) as u32
        }
    }
}
