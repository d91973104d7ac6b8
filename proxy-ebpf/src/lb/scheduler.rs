//! Picking one of a set's backends.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use proxy_common::net::{Ip, mix};
use proxy_common::service::{MemberKey, Scheduler, ServicePortId};

use super::choice::Choice;
use super::hashing;
use crate::maps::LOADS;
use crate::sys;
use crate::sys::map::{Entries, Slots};
use crate::sys::shared::Shared;

/// The most backends that are compared for one connection.
pub(super) const COMPARED_BACKENDS: u32 = 32;
const RETURNED_PICKS: u32 = 64;

/// See [`put_back`]. Each word is a hash of the set in its high half, and a slot.
#[btf_map(name = "returned_picks")]
static RETURNED: Array<u64, { RETURNED_PICKS as usize }> = Array::new();

/// The place for a returned pick from `choice`'s set, and the set's hash, which is never zero.
#[inline(always)]
fn returned_pick(choice: &Choice) -> Option<(Shared<u64>, u64)> {
    let hash = mix(choice.frontend.service_port.id ^ choice.set_id()) >> 32;
    Some((RETURNED.slot(hash as u32 % RETURNED_PICKS)?, hash | 1 << 31))
}

/// Has the set's next connection get this backend, as a path leaves the connection to the
/// next path. Picking afresh would give the backends that cause this too small a share.
#[inline(always)]
pub fn put_back(choice: &Choice) {
    let would_repeat =
        choice.frontend.affinity_seconds != 0 || choice.frontend.scheduler().is_hashed();
    if !would_repeat && let Some((word, set)) = returned_pick(choice) {
        word.store(set << 32 | u64::from(choice.slot));
    }
}

#[inline(always)]
fn take_returned(choice: &Choice) -> Option<u32> {
    let (word, set) = returned_pick(choice)?;
    let pick = word.load();
    (pick >> 32 == set && word.exchange(pick, 0)).then_some(pick as u32)
}

#[inline(always)]
fn counter(key: MemberKey) -> Option<Shared<u32>> {
    Some(LOADS.entry(key)?.field(|load| &load.connections))
}

#[inline(always)]
pub(super) fn load_of(key: MemberKey) -> u32 {
    counter(key).map_or(0, Shared::<u32>::load)
}

subprogram!(
    /// Sets `decision.backend`. Fails if the agent has just made the set smaller.
    pub fn schedule(choice: &mut Choice) -> bool {
        let slots = choice.slots();
        // A hashed frontend may share its set with one whose picks are put back.
        let scheduler = choice.frontend.scheduler();
        let returned = (!scheduler.is_hashed()).then(|| take_returned(choice));
        let position = match (returned.flatten(), scheduler) {
            (Some(slot), _) => slot,
            (_, Scheduler::Random) => sys::random(),
            (_, Scheduler::RoundRobin) => {
                let key = MemberKey::turns(choice.frontend.service_port, choice.decision.branch);
                counter(key).map_or_else(sys::random, |turns| turns.add(1))
            }
            (_, Scheduler::LeastConnection) => return least_loaded(choice, slots),
            (_, Scheduler::Maglev | Scheduler::MaglevPort) => return hashing::choose(choice),
        };
        (position.checked_rem(slots)).is_some_and(|slot| choice.take_slot(slot))
    }
);

/// Takes the least loaded of a run of slots. It starts anywhere, to spread ties.
#[inline(always)]
fn least_loaded(choice: &mut Choice, slots: u32) -> bool {
    let Some(first) = sys::random().checked_rem(slots) else {
        return false;
    };
    let mut least = u64::MAX;
    for step in 0..COMPARED_BACKENDS {
        if step >= slots {
            break;
        }
        compare_load(choice, (first + step) % slots, &mut least);
    }
    least != u64::MAX
}

subprogram!(
    fn compare_load(choice: &mut Choice, slot: u32, least: &mut u64) -> () {
        let Some(backend) = choice.backend_in(slot) else {
            return;
        };
        let key = MemberKey::new(choice.frontend.service_port, backend.endpoint());
        let load = load_of(key).into();
        if load < *least {
            (*least, choice.slot, choice.decision.backend) = (load, slot, backend);
        }
    }
);

subprogram!(
    /// Counts a new connection against its backend, if its scheduler is least-connection.
    pub fn count_connection(choice: &Choice) -> () {
        let key = MemberKey::new(
            choice.frontend.service_port,
            choice.decision.backend.endpoint(),
        );
        if choice.frontend.scheduler() == Scheduler::LeastConnection
            && let Some(connections) = counter(key)
        {
            connections.add(1);
        }
    }
);

/// Undoes [`count_connection`]. The agent's next recount mends a race that is lost here.
#[inline(always)]
pub fn uncount_connection(service_port: ServicePortId, backend: (Ip, u16)) {
    if let Some(connections) = counter(MemberKey::new(service_port, backend)) {
        let count = connections.load();
        connections.exchange(count, count.saturating_sub(1));
    }
}
