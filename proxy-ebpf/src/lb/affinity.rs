//! Session affinity: a client keeps its backend, whichever path takes its connection.

use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::macros::btf_map;
use proxy_common::report::Outcome;
use proxy_common::service::{Affinity, AffinityKey, Backend, MemberKey};
use proxy_common::time::{Moment, SECOND};

use super::choice::Choice;
use super::substitute;
use crate::maps::{AFFINITY, MEMBERS};
use crate::report;
use crate::sys::map::Entries;

/// When two connections find the same stale entry, the first to add its backend here
/// decides for both. The key is a hash of the entry.
#[btf_map(name = "affinity_races")]
static SUCCESSORS: LruHashMap<u64, Backend, 1024> = LruHashMap::new();

#[inline(always)]
fn key_of(choice: &Choice) -> AffinityKey {
    AffinityKey {
        service_port: choice.frontend.service_port,
        client: choice.decision.tuple.source,
    }
}

#[inline(always)]
fn expiry(choice: &Choice, now: Moment) -> Moment {
    // Zero is reserved to mean that there was no entry.
    let lifetime = choice.frontend.affinity_seconds.wrapping_mul(SECOND);
    Moment {
        millis: now.plus(lifetime).millis | 1,
    }
}

/// Gives a client the backend that it had, if that is still in its set, or else a new one.
#[inline(always)]
pub fn choose(choice: &mut Choice, now: Moment) -> bool {
    let mut stale = Moment::default();
    if recall_backend(choice, now, &mut stale) && !substitute::is_unfit(choice, now) {
        return true;
    }
    if !substitute::schedule_fit(choice, now) {
        return false;
    }
    if stale != Moment::default() {
        agree_on_successor(choice, stale);
    }
    // Adding fails if another connection has just made the entry, which is then used.
    if !remember_backend(choice, now, stale != Moment::default())
        && !recall_backend(choice, now, &mut stale)
    {
        report::count(Outcome::AffinityFull);
    }
    true
}

subprogram!(
    /// Sets `decision.backend` from a usable entry, and renews that. Any entry leaves its
    /// expiry in `stale`, in case it is to be replaced.
    fn recall_backend(choice: &mut Choice, now: Moment, stale: &mut Moment) -> bool {
        let Some(entry) = AFFINITY.entry(key_of(choice)) else {
            return false;
        };
        let affinity = entry.read();
        // This also fails for a copy that was torn as the entry's memory was reused.
        let member = MemberKey::new(choice.frontend.service_port, affinity.backend.endpoint());
        let is_member = MEMBERS
            .value(member)
            .is_some_and(|member| member.sets & choice.set().bit() != 0);
        stale.millis = affinity.expires.millis | 1;
        if !is_member || !affinity.is_live(now) {
            return false;
        }
        choice.decision.backend = affinity.backend;
        let stored = entry.field(|entry| &entry.expires.millis);
        stored.exchange(affinity.expires.millis, expiry(choice, now).millis);
        true
    }
);

subprogram!(
    fn agree_on_successor(choice: &mut Choice, stale: Moment) -> () {
        let salt = choice.frontend.service_port.id ^ u64::from(stale.millis) << 8;
        let client = choice.decision.tuple.source;
        // Each retry is a race of its own, or it would get the backend that has just failed.
        let attempt = choice.decision.failures << 2 | choice.decision.set;
        let race = client.hash_with(salt ^ u64::from(attempt));
        if !SUCCESSORS.add(race, choice.decision.backend)
            && let Some(winner) = SUCCESSORS.value(race)
            && MEMBERS
                .value(MemberKey::new(
                    choice.frontend.service_port,
                    winner.endpoint(),
                ))
                .is_some_and(|member| member.sets & choice.set().bit() != 0)
        {
            choice.decision.backend = winner;
        }
    }
);

subprogram!(
    fn remember_backend(choice: &Choice, now: Moment, replaces: bool) -> bool {
        let affinity = Affinity {
            backend: choice.decision.backend,
            expires: expiry(choice, now),
            _pad: 0,
        };
        if replaces {
            AFFINITY.put(key_of(choice), affinity)
        } else {
            AFFINITY.add(key_of(choice), affinity)
        }
    }
);
