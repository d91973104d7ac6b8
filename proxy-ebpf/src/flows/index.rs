//! From a packet's tuple to its flow.

use proxy_common::filter::flow_cell;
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
    let form = match side {
        Side::Dialled => Form::Dialled,
        Side::Translated => Form::Inside,
    };
    let mut found = FlowRef::default();
    let is_request = look_up_flow(tuple, form, &mut found)?;
    let hit = Hit {
        flow: FLOWS.slot(found.slot)?,
        slot: found.slot,
        generation: found.generation,
        form: Form::from_code(found.form),
        is_request,
    };
    if !hit.is_intact() {
        // The flow ended just as this key was added to it.
        unlink_flow(tuple, form, hit.slot, hit.generation);
        None
    } else if maps::is_expired(hit.flow, now) {
        hit.release();
        None
    } else {
        Some(hit)
    }
}

#[inline(always)]
fn count_of(tuple: &Tuple, is_translated: bool) -> Option<&'static mut u32> {
    let counts = FLOW_COUNTS.slot(flow_cell(tuple))?;
    Some(if is_translated {
        &mut counts.translated
    } else {
        &mut counts.dialled
    })
}

subprogram! {
    /// Returns whether the packet is a request.
    fn look_up_flow(tuple: &Tuple, form: Form, found: &mut FlowRef) -> Option<bool> {
        if *count_of(tuple, form != Form::Dialled)? == 0 {
            return None;
        }
        let (key, source_first) = FlowKey::of(tuple, form);
        *found = *FLOW_INDEX.entry(&key)?;
        Some(source_first == (found.client_first != 0))
    }
}

subprogram! {
    /// Makes `request` lead to a flow, unless it already leads to one.
    pub fn link_flow(request: &Tuple, form: Form, slot: u32, generation: u32) -> bool {
        let Some(count) = count_of(request, form != Form::Dialled) else { return false };
        let (key, client_first) = FlowKey::of(request, form);
        // Counted first, so that no packet is screened out while its key exists.
        atomic::add(count, 1);
        let linked = FLOW_INDEX.add(&key, &FlowRef { slot, generation, form: form as u8, client_first: client_first.into(), _pad: [0; 2] });
        if !linked {
            atomic::decrement(count);
        }
        linked
    }
}

subprogram! {
    /// Undoes [`link_flow`], if `request` still leads to that flow.
    pub fn unlink_flow(request: &Tuple, form: Form, slot: u32, generation: u32) -> () {
        unlink(&FlowKey::of(request, form).0, slot, generation);
    }
}

subprogram! {
    /// The same, for one of a flow's own forms.
    pub fn unlink_form(flow: &Flow, form: Form, slot: u32) -> () {
        unlink(&FlowKey::of(&flow.request(form), form).0, slot, flow.generation);
    }
}

#[inline(always)]
fn unlink(key: &FlowKey, slot: u32, generation: u32) {
    if FLOW_INDEX
        .entry(key)
        .is_some_and(|found| found.slot == slot && found.generation == generation)
        && FLOW_INDEX.remove(key).is_ok()
        && let Some(count) = count_of(
            &Tuple::new(
                key.protocol,
                (key.first, key.first_port),
                (key.second, key.second_port),
            ),
            key.translated != 0,
        )
    {
        atomic::decrement(count);
    }
}
