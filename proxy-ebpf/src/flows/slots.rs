//! Filling and emptying slots.
//!
//! A cursor goes round the table, so the slot that a new flow looks at first
//! holds the oldest flow, if any. Making room needs no agent and no timer.

use proxy_common::flow::{Flow, FlowKind, Form};
use proxy_common::net::{TCP, UDP};
use proxy_common::service::MemberKey;
use proxy_common::time::{Moment, SECOND};

use super::index::unlink_form;
use crate::maps::{self, Cursor, FLOWS, LOADS};
use crate::programs::FLOW_CAPACITY;
use crate::sys::map::{Entries, Slots};
use crate::sys::{self, atomic};

/// Tries that spare a flow that was in use a moment ago.
const GENTLE_TRIES: u32 = 8;
/// Then tries that take the oldest flows that aren't live.
const OLDEST_TRIES: u32 = 16;
/// Then random tries, to get past a long run of live flows. With nine in ten
/// flows live, they all fail for one new flow in 25,000.
const RANDOM_TRIES: u32 = 96;

subprogram!(
    /// Puts `draft` in a slot, and returns the slot locked.
    pub fn admit_flow(draft: &mut Flow, now: Moment) -> Option<u32> {
        let oldest = Cursor::NewFlow.advance(1);
        // A flood of SYNs makes room among its own, as a UDP flow may be awaiting its answer.
        let spares_udp = draft.protocol == TCP;
        let take = |position, least_idle| take_slot(position, now, least_idle, spares_udp);
        let slot = take(oldest, SECOND)
            .or_else(|| first_of(GENTLE_TRIES, || take(sys::random(), 10 * SECOND)))
            .or_else(|| take(oldest, 0))
            .or_else(|| first_of(OLDEST_TRIES, || take(Cursor::NewFlow.advance(1), 0)))
            .or_else(|| first_of(GENTLE_TRIES, || take(sys::random(), 0)))
            .or_else(|| first_of(RANDOM_TRIES, || take_slot(sys::random(), now, 0, false)))?;
        let flow = FLOWS.slot(slot)?;
        (draft.lock, draft.generation) = (flow.lock, flow.generation);
        sys::copy(draft, flow);
        Some(slot)
    }
);

#[inline(always)]
fn first_of(tries: u32, attempt: impl Fn() -> Option<u32>) -> Option<u32> {
    for _ in 0..tries {
        if let Some(slot) = attempt() {
            return Some(slot);
        }
    }
    None
}

subprogram!(
    /// Locks and empties the slot at `position`, unless its flow is live or
    /// has been idle for less than `least_idle`, or than a second if it is spared.
    fn take_slot(position: u32, now: Moment, least_idle: u32, spares_udp: bool) -> Option<u32> {
        let slot = position.checked_rem(FLOW_CAPACITY.load())?;
        let flow = FLOWS.slot(slot)?;
        let generation = flow.generation;
        let was_free = flow.kind() == FlowKind::Free;
        let is_spared = spares_udp && flow.protocol == UDP;
        let least_idle = least_idle.max(if is_spared { SECOND } else { 0 });
        let gives_way = was_free
            || maps::is_expired(flow, now)
            || (!flow.is_live() && now.since(flow.last_seen) >= least_idle);
        if !gives_way || !lock(flow) {
            return None;
        }
        if flow.generation != generation || was_free != (flow.kind() == FlowKind::Free) {
            unlock(flow);
            return None;
        }
        if !was_free {
            empty_slot(flow, slot);
        }
        Some(slot)
    }
);

subprogram!(
    /// Ends a flow, unless another CPU is already doing so.
    pub fn release_flow(slot: u32, generation: u32) -> () {
        if let Some(flow) = FLOWS.slot(slot)
            && lock(flow)
        {
            if flow.generation == generation && flow.kind() != FlowKind::Free {
                empty_slot(flow, slot);
            }
            unlock(flow);
        }
    }
);

/// The caller holds the lock.
#[inline(always)]
pub fn empty_slot(flow: &mut Flow, slot: u32) {
    uncount_flow(flow);
    unlink_form(flow, Form::Dialled, slot);
    unlink_form(flow, Form::Inside, slot);
    if flow.wire_port != 0 {
        unlink_form(flow, Form::Wire, slot);
    }
    flow.kind = FlowKind::Free as u8;
    atomic::add(&mut flow.generation, 1);
}

#[inline(always)]
fn lock(flow: &mut Flow) -> bool {
    atomic::exchange(&mut flow.lock, 0, 1)
}

#[inline(always)]
pub fn unlock(flow: &mut Flow) {
    atomic::exchange(&mut flow.lock, 1, 0);
}

#[inline(always)]
fn load_of(flow: &Flow) -> Option<&'static mut u32> {
    let load = LOADS.entry(&MemberKey::new(
        flow.service_port,
        (flow.backend, flow.backend_port),
    ))?;
    Some(&mut load.connections)
}

/// Counts the flow against its backend, for the least-connection scheduler.
#[inline(always)]
pub fn count_flow(flow: &mut Flow) {
    if let Some(connections) = load_of(flow) {
        atomic::add(connections, 1);
        flow.counted = 1;
    }
}

subprogram!(
    /// Undoes [`count_flow`], once.
    pub fn uncount_flow(flow: &mut Flow) -> () {
        // The count starts again from zero if its backend leaves and comes back.
        if flow.counted != 0
            && atomic::exchange(&mut flow.counted, 1, 0)
            && let Some(connections) = load_of(flow).filter(|connections| **connections != 0)
        {
            atomic::decrement(connections);
        }
    }
);
