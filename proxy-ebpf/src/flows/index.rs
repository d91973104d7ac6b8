//! From a packet's tuple to its flow.

use proxy_common::filter::{FlowCell, Tallies};
use proxy_common::flow::{Flow, FlowHint, FlowKey, FlowRef, Form, Side};
use proxy_common::net::Tuple;
use proxy_common::time::Moment;

use super::slots;
use crate::maps::{self, FLOW_COUNTS, FLOW_INDEX, FLOWS};
use crate::sys::map::{Entries, Slots};
use crate::sys::{self, atomic};

/// The flow that a packet belongs to.
pub struct Hit {
    pub flow: &'static mut Flow,
    pub slot: u32,
    pub generation: u32,
    pub form: Form,
    /// The packet is going from the client to the backend.
    pub is_request: bool,
}

impl Hit {
    #[inline(always)]
    pub fn is_over(&self, now: Moment) -> bool {
        !is_tenant(self.flow, self.generation) || maps::is_expired(self.flow, now)
    }

    #[inline(always)]
    pub fn release(&self) {
        slots::release_flow(self.slot, self.generation);
    }
}

/// Whether what has been read from the slot so far was of this generation, and
/// not of another flow that has since taken it.
#[inline(always)]
pub fn is_tenant(slot: &Flow, generation: u32) -> bool {
    sys::fence();
    slot.generation == generation
}

/// The unexpired flow that has `tuple` on that side.
#[inline(always)]
pub fn find(tuple: &Tuple, side: Side, now: Moment) -> Option<Hit> {
    unless_over(find_any(tuple, side)?, tuple, now)
}

/// As [`find`], and with no call for most packets. Each use adds to the programs' size.
#[inline(always)]
pub fn find_quickly(tuple: &Tuple, side: Side, now: Moment) -> Option<Hit> {
    let count = FLOW_COUNTS.slot(FlowCell::of(tuple).index)?;
    if !count.has_any(side_tally(side)) {
        return None;
    }
    let hint = count.hints[side as usize];
    let hit = follow(hint, tuple, side).or_else(|| find_any(tuple, side))?;
    unless_over(hit, tuple, now)
}

#[inline(always)]
fn follow(hint: FlowHint, tuple: &Tuple, side: Side) -> Option<Hit> {
    let (flow, form) = (FLOWS.slot(hint.slot())?, hint.form(side));
    let generation = flow.generation;
    sys::fence();
    // A locked slot is being filled or emptied.
    if flow.lock != 0 {
        return None;
    }
    let is_request = flow.is_request(tuple, form)?;
    Some(Hit {
        flow,
        slot: hint.slot(),
        generation,
        form,
        is_request,
    })
}

#[inline(always)]
fn unless_over(hit: Hit, tuple: &Tuple, now: Moment) -> Option<Hit> {
    if hit.is_over(now) {
        evict_flow(tuple, hit.form, hit.slot, hit.generation);
        return None;
    }
    Some(hit)
}

/// As [`find`], but the flow may be over.
#[inline(always)]
pub fn find_any(tuple: &Tuple, side: Side) -> Option<Hit> {
    let mut found = FlowRef::default();
    let is_request = look_up_flow(tuple, side == Side::Translated, &mut found)?;
    Some(Hit {
        flow: FLOWS.slot(found.slot)?,
        slot: found.slot,
        generation: found.generation,
        form: Form::from_code(found.form),
        is_request,
    })
}

/// Ends the flow that `tuple` leads to. The key can outlast the flow, if it was
/// added just as that ended.
#[inline(always)]
pub fn evict_flow(tuple: &Tuple, form: Form, slot: u32, generation: u32) {
    slots::release_flow(slot, generation);
    unlink_flow(tuple, form, slot, generation);
}

#[inline(always)]
const fn side_tally(side: Side) -> Tallies {
    match side {
        Side::Dialled => Tallies::DIALLED,
        Side::Translated => Tallies::TRANSLATED,
    }
}

subprogram!(
    /// Returns whether the packet is a request.
    fn look_up_flow(tuple: &Tuple, is_translated: bool, found: &mut FlowRef) -> Option<bool> {
        let form = if is_translated {
            Form::Inside
        } else {
            Form::Dialled
        };
        let count = FLOW_COUNTS.slot(FlowCell::of(tuple).index)?;
        if !count.has_any(side_tally(form.side())) {
            return None;
        }
        let (key, source_first) = FlowKey::of(tuple, form);
        *found = *FLOW_INDEX.entry(&key)?;
        // A lasting flow takes its hint back from the short ones that come after it.
        if FLOWS.slot(found.slot)?.is_live() {
            count.hints[form.side() as usize] =
                FlowHint::new(found.slot, Form::from_code(found.form));
        }
        Some(source_first == (found.client_first != 0))
    }
);

subprogram!(
    /// Makes `request` lead to a flow, unless it already leads to one.
    pub fn link_flow(request: &Tuple, form: Form, slot: u32, generation: u32) -> bool {
        let cell = FlowCell::of(request);
        let (Some(flow), Some(count)) = (FLOWS.slot(slot), FLOW_COUNTS.slot(cell.index)) else {
            return false;
        };
        let tallies = cell.duties(flow.duties(form)).or(side_tally(form.side()));
        // Counted first, so that no packet is screened out while its key exists.
        atomic::add_wide(&mut count.packed, tallies.weight());
        let (key, client_first) = FlowKey::of(request, form);
        let linked = FLOW_INDEX.add(
            &key,
            &FlowRef {
                slot,
                generation,
                form: form as u8,
                client_first: client_first.into(),
                tallies: tallies.0,
                _pad: 0,
            },
        );
        if linked {
            count.hints[form.side() as usize] = FlowHint::new(slot, form);
        } else {
            atomic::add_wide(&mut count.packed, tallies.weight().wrapping_neg());
        }
        linked
    }
);

subprogram!(
    /// Undoes [`link_flow`], if `request` still leads to that flow.
    pub fn unlink_flow(request: &Tuple, form: Form, slot: u32, generation: u32) -> () {
        unlink(&FlowKey::of(request, form).0, slot, generation);
    }
);

subprogram!(
    /// The same, for one of a flow's own forms.
    pub fn unlink_form(flow: &Flow, form: Form, slot: u32) -> () {
        unlink(
            &FlowKey::of(&flow.request(form), form).0,
            slot,
            flow.generation,
        );
    }
);

#[inline(always)]
fn unlink(key: &FlowKey, slot: u32, generation: u32) {
    let ours = FLOW_INDEX
        .entry(key)
        .filter(|found| found.slot == slot && found.generation == generation);
    let tuple = Tuple::new(
        key.protocol,
        (key.first, key.first_port),
        (key.second, key.second_port),
    );
    if let Some(tallies) = ours.map(|found| Tallies(found.tallies))
        && FLOW_INDEX.remove(key).is_ok()
        && let Some(count) = FLOW_COUNTS.slot(FlowCell::of(&tuple).index)
    {
        atomic::add_wide(&mut count.packed, tallies.weight().wrapping_neg());
    }
}
