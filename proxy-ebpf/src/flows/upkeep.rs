//! Work on the flow table that the agent asks for. It is done here so that it
//! follows the same rules, and takes the same locks, as packets do.

use proxy_common::flow::{ADOPTED_FLOW_OFFSET, Flow, FlowKind, Form, SWEEP_SLOTS, Side};
use proxy_common::time::Moment;

use super::index::{self, link_flow};
use super::slots;
use crate::maps::{self, Cursor, FLOWS, WORK};
use crate::programs::FLOW_CAPACITY;
use crate::sys::map::Slots;
use crate::sys::skb::Skb;
use crate::sys::{self};

/// Releases the expired flows among the next few slots. Traffic doesn't depend
/// on this; it gives memory back, and keeps the counts current.
#[inline(always)]
pub fn sweep() {
    let (first, now) = (Cursor::Sweep.advance(SWEEP_SLOTS), sys::now());
    for step in 0..SWEEP_SLOTS {
        sweep_slot(first.wrapping_add(step), now);
    }
}

subprogram!(
    fn sweep_slot(position: u32, now: Moment) -> () {
        let Some(slot) = position.checked_rem(FLOW_CAPACITY.load()) else {
            return;
        };
        if let Some(flow) = FLOWS.slot(slot) {
            let generation = flow.generation;
            sys::fence();
            if flow.kind() != FlowKind::Free && maps::is_expired(flow, now) {
                slots::release_flow(slot, generation);
            }
        }
    }
);

/// Adds the flow in `skb`, which comes from a table that this one replaces.
#[inline(always)]
pub fn adopt(skb: Skb) -> bool {
    let Some(draft) = WORK.slot(0).map(|work| &mut work.draft) else {
        return false;
    };
    skb.load_into(ADOPTED_FLOW_OFFSET as u32, draft, size_of::<Flow>() as u32)
        .is_some()
        && adopt_flow(draft)
}

subprogram!(
    fn adopt_flow(draft: &mut Flow) -> bool {
        let now = sys::now();
        if let Some(hit) = index::find(&draft.request(Form::Dialled), Side::Dialled, now) {
            if !hit.flow.is_closed() || draft.opened.since(hit.flow.opened) == 0 {
                catch_up(hit.flow, draft);
                return true;
            }
            // Its client has since dialled again from the same port.
            hit.release();
        }
        let Some(slot) = slots::admit_flow(draft, now) else {
            return false;
        };
        let Some(flow) = FLOWS.slot(slot) else {
            return false;
        };
        let link = |form| link_flow(&flow.request(form), form, slot, flow.generation);
        let linked =
            link(Form::Inside) && (flow.wire_port == 0 || link(Form::Wire)) && link(Form::Dialled);
        if !linked {
            slots::empty_slot(flow, slot);
        }
        slots::unlock(flow);
        linked
    }
);

/// The old programs go on serving after a flow is first adopted. A handshake
/// that only they saw would leave it unanswered here, and soon ended.
#[inline(always)]
fn catch_up(flow: &mut Flow, old: &Flow) {
    if flow.opened == old.opened && old.tcp.state() > flow.tcp.state() {
        (flow.tcp, flow.tenure) = (old.tcp, old.tenure);
    }
}
