//! A watched packet leaves: what has changed becomes its flow's record.

use proxy_common::fast::{Handoff, Home, Record, Sighting};
use proxy_common::node::Signal;
use proxy_common::prefilter::FilterBit;

use super::{headers, store};
use crate::lb::frontend;
use crate::maps::{self, DEVICES, FAST_OFFERS, prefilter_has};
use crate::sys;
use crate::sys::map::Entries;
use crate::sys::shared;
use crate::sys::skb::Skb;

subprogram!(
    pub fn make_record(skb: Skb) -> Option<()> {
        let mut record = Record::default();
        let watched = store::watched()?;
        let ticket = watched.field(|watched| &watched.ticket);
        ticket.exchange(skb.ticket(), 0).then_some(())?;
        skb.set_ticket(0);
        (watched.field(|watched| &watched.arriving)).copy_to(&mut record.arriving);
        record.made = watched.field(|watched| &watched.arrived).read();
        record.stamp = watched.field(|watched| &watched.stamp).load();
        let is_same_packet =
            skb.len() == watched.field(|watched| &watched.len).load() && sys::now() == record.made;
        (is_same_packet && maps::is_leased(Signal::FastLease, record.made)).then_some(())?;
        note_changes(skb, &mut record)?;
        let is_from_afar = choose_handoff(skb, &mut record)?;
        if is_admitted(&record) {
            return keep_record(&mut record);
        }
        let is_services = watched.field(|watched| &watched.is_socket_paths).load() != 0
            || is_for_backend(&record, is_from_afar)
            || is_for_frontend(&record);
        is_services.then_some(())?;
        record.handoff = Handoff::Never as u8;
        // This fails while an earlier offer is fresh.
        keep_record(&mut record)?;
        offer_flow(&record)
    }
);

subprogram!(
    /// Fails if the stack did more than a record can say.
    fn note_changes(skb: Skb, record: &mut Record) -> Option<()> {
        let (arrived, mut left) = (&record.arriving, Sighting::default());
        headers::read(skb, &mut left)?;
        let hops = arrived.hop_limit.wrapping_sub(left.hop_limit);
        let is_repeatable = (left.seq, left.ack, left.size)
            == (arrived.seq, arrived.ack, arrived.size)
            && left.tuple.protocol == arrived.tuple.protocol
            && left.traffic_class == arrived.traffic_class
            && hops <= 1;
        is_repeatable.then_some(())?;
        shared::copy(&mut record.leaving, &left.tuple);
        (record.link, record.device, record.hops) = (left.link, left.device, hops);
        (record.mark, record.priority) = (skb.mark(), skb.priority());
        Some(())
    }
);

subprogram!(
    /// Fails unless both devices allow the fast path. Returns whether the packet came by an uplink.
    fn choose_handoff(skb: Skb, record: &mut Record) -> Option<bool> {
        let (from, came_by) = (DEVICES.value(record.arriving.device)?, skb.arrival_device());
        record.handoff = DEVICES.value(record.device)?.handoff;
        if record.handoff() == Handoff::Peer && !store::is_for_sender(record.device, record.link) {
            record.handoff = Handoff::Queue as u8;
        }
        (came_by != 0 && (came_by == record.arriving.device || came_by == from.bridge))
            .then_some(())?;
        (from.handoff != Handoff::Never as u8 && record.handoff() != Handoff::Never)
            .then_some(from.is_uplink != 0)
    }
);

/// This node can't tell whether another has sent the flow here for a Service.
#[inline(always)]
fn is_for_backend(record: &Record, is_from_afar: bool) -> bool {
    is_from_afar && prefilter_has(FilterBit::local_backend(record.leaving.to()))
}

subprogram!(
    fn offer_flow(record: &Record) -> Option<()> {
        FAST_OFFERS.output(record.leaving.reversed(), 0).ok()
    }
);

subprogram!(
    fn is_admitted(record: &Record) -> bool {
        store::admission(&record.arriving.tuple, &record.leaving.reversed()).is_some_and(
            |admission| {
                (admission.field(|admission| &admission.used.millis)).store(record.made.millis);
                // A connection that goes on was not reset after all.
                admission.field(|admission| &admission.is_reset).store(0);
                true
            },
        )
    }
);

subprogram!(
    fn is_for_frontend(record: &Record) -> bool {
        let request = &record.arriving.tuple;
        !request.goes(request.from(), record.leaving.to())
            && (frontend::may_be_frontend(request.to())
                || prefilter_has(FilterBit::node_port(request.destination_port)))
    }
);

subprogram!(
    /// It leaves a fresh record alone if that is another flow's, or if neither is to be repeated.
    fn keep_record(record: &mut Record) -> Option<()> {
        let home = Home::of(&record.arriving.tuple);
        store::slot(home.index)?.locked(
            #[inline(always)]
            |slot| {
                let held = &slot.record;
                if held.is_fresh(record.made) {
                    let is_own = held.is_of(&record.arriving.tuple);
                    (is_own && record.handoff() != Handoff::Never).then_some(())?;
                    // Its sizes are trusted no longer than the rest of it.
                    if held.stamp == record.stamp
                        && held.device == record.device
                        && held.arriving.size > record.arriving.size
                    {
                        (record.arriving.size, record.made) = (held.arriving.size, held.made);
                    }
                }
                shared::copy(&mut slot.record, record);
                slot.tag = home.tag;
                Some(())
            },
        )
    }
);
