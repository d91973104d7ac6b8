//! The flow table. Every read and write of a flow happens under its bucket's lock.

use proxy_common::flow::{Bucket, Flow, Form, Insertion, Place, WAYS, has_tag};
use proxy_common::net::Tuple;
use proxy_common::time::Moment;

use crate::maps::{self, FLOW_TABLE};
use crate::sys::kernel::FLOW_BUCKETS;
use crate::sys::map::Slots;
use crate::sys::shared::Shared;

#[inline(always)]
fn bucket_of(place: Place) -> Option<Shared<Bucket>> {
    FLOW_TABLE.slot(place.bucket(FLOW_BUCKETS.load()))
}

/// Whether a flow may have `request` in either form. It takes no lock.
#[inline(always)]
pub fn may_have(request: &Tuple) -> bool {
    let place = Place::of(request);
    bucket_of(place).is_some_and(|bucket| {
        has_tag(bucket.tags(Form::Original), place.tag)
            || has_tag(bucket.tags(Form::Translated), place.tag)
    })
}

/// Whether a flow may be translated to `request`. It takes no lock.
#[inline(always)]
pub fn may_lead_to(request: &Tuple) -> bool {
    let place = Place::of(request);
    bucket_of(place).is_some_and(|bucket| has_tag(bucket.tags(Form::Translated), place.tag))
}

/// What becomes of a flow after a visit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Stays,
    Ends,
}

/// Runs `visit` on the flow that has `request` in `form`, under the lock.
#[inline(always)]
pub fn visit<R>(
    request: &Tuple,
    form: Form,
    now: Moment,
    visit: impl FnOnce(&mut Flow) -> (Fate, R),
) -> Option<R> {
    let timeouts = &maps::settings()?.timeouts;
    bucket_of(Place::of(request))?.locked(
        #[inline(always)]
        |bucket| {
            let way = bucket.find(request, form, now, timeouts)?;
            let (fate, result) = visit(&mut bucket.flows[way % WAYS]);
            if fate == Fate::Ends {
                bucket.end(way);
            }
            Some(result)
        },
    )
}

/// Adds `flow`. An expired flow is removed only when its place or its tuple is needed.
#[inline(always)]
pub fn insert(flow: &Flow) -> Insertion {
    match try_insert(flow) {
        Insertion::Clash | Insertion::Full => {
            (0..WAYS as u32).for_each(|way| expire_way(flow, way).unwrap_or(()));
            try_insert(flow)
        }
        done => done,
    }
}

subprogram!(
    fn try_insert(flow: &Flow) -> Insertion {
        bucket_of(Place::of(&flow.request(Form::Original))).map_or(Insertion::Full, |bucket| {
            bucket.locked(
                #[inline(always)]
                |bucket| bucket.insert(flow),
            )
        })
    }
);

subprogram!(
    /// Ends the flow in one way of `new`'s bucket, if it has expired.
    fn expire_way(new: &Flow, way: u32) -> Option<()> {
        let timeouts = &maps::settings()?.timeouts;
        bucket_of(Place::of(&new.request(Form::Original)))?.locked(
            #[inline(always)]
            |bucket| bucket.expire(way as usize, new.opened, timeouts),
        );
        Some(())
    }
);
