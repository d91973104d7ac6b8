//! From a packet's tuple to its flow.

use proxy_common::filter::{FlowCell, Tallies};
use proxy_common::flow::{Flow, FlowKey, FlowRef, Form};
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
    /// Whether what has been read from `flow` so far was this flow's, and not
    /// that of another that has since taken its slot.
    #[inline(always)]
    pub fn is_intact(&self) -> bool {
        sys::fence();
        self.flow.generation == self.generation
    }

    #[inline(always)]
    pub fn is_over(&self, now: Moment) -> bool {
        !self.is_intact() || maps::is_expired(self.flow, now)
    }

    #[inline(always)]
    pub fn release(&self) {
        slots::release_flow(self.slot, self.generation);
    }
}

/// Which of the index's two kinds of key to look for.
#[derive(Clone, Copy)]
pub enum Side {
    Dialled,
    Translated,
}

/// The unexpired flow that has `tuple` on that side.
#[inline(always)]
pub fn find(tuple: &Tuple, side: Side, now: Moment) -> Option<Hit> {
    let hit = find_any(tuple, side)?;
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
    let is_request = look_up_flow(tuple, matches!(side, Side::Translated), &mut found)?;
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
const fn side_tally(is_translated: bool) -> Tallies {
    if is_translated {
        Tallies::TRANSLATED
    } else {
        Tallies::DIALLED
    }
}

subprogram!(
    /// Returns whether the packet is a request.
    fn look_up_flow(tuple: &Tuple, is_translated: bool, found: &mut FlowRef) -> Option<bool> {
        if !FLOW_COUNTS
            .slot(FlowCell::of(tuple).index)?
            .has_any(side_tally(is_translated))
        {
            return None;
        }
        let (key, source_first) = FlowKey::of(
            tuple,
            if is_translated {
                Form::Inside
            } else {
                Form::Dialled
            },
        );
        *found = *FLOW_INDEX.entry(&key)?;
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
        let tallies = cell
            .duties(flow.duties(form))
            .or(side_tally(form != Form::Dialled));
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
        if !linked {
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
