//! A packet arrives: it gets its flow's record, or is watched on its way through the stack.

use proxy_common::fast::{Handoff, Home, Record, Sighting};
use proxy_common::net::Tuple;
use proxy_common::report::Outcome;
use proxy_common::tcp::{ACK, FIN, RST, SYN};

use super::headers;
use super::store;
use crate::maps::{self, FAST_FLOWS};
use crate::retry::socket;
use crate::sys::map::Entries;
use crate::sys::shared;
use crate::sys::skb::{Skb, Verdict};
use crate::{report, sys};

/// A flow with no record has one packet in this many watched, so short ones cost nothing more.
const WATCH_EVERY: u32 = 16;

subprogram!(
    pub fn repeat_record(skb: Skb) -> Option<Verdict> {
        let mut seen = Sighting::default();
        headers::read(skb, &mut seen)?;
        if seen.flags & (SYN | FIN | RST) != 0 {
            note_flags(&seen);
            return None;
        }
        let home = Home::of(&seen.tuple);
        let slot = store::slot(home.index)?;
        if slot.field(|slot| &slot.tag).load() == home.tag
            && let Some(verdict) = follow_record(skb, &seen, home.index)
        {
            return (verdict != Verdict::Next).then_some(verdict);
        }
        store::note_sender(&seen);
        let heat = slot.field(|slot| &slot.heat);
        let packets = Some(heat.load() ^ home.tag).filter(|packets| *packets < WATCH_EVERY);
        let packets = (packets.unwrap_or(0) + 1) % WATCH_EVERY;
        heat.store(home.tag | packets);
        if packets == 0 {
            watch_packet(skb, &seen);
        }
        None
    }
);

subprogram!(
    /// `None` if the slot at `index` has no record of this flow to repeat or to renew.
    fn follow_record(skb: Skb, seen: &Sighting, index: u32) -> Option<Verdict> {
        let mut record = Record::default();
        store::slot(index)?.locked(
            #[inline(always)]
            |slot| shared::copy(&mut record, &slot.record),
        );
        (record.handoff() != Handoff::Never && record.is_of(&seen.tuple)).then_some(())?;
        if record.covers(seen) && record.stamp == maps::fast_stamp() && record.is_fresh(sys::now())
        {
            return Some(hand_off(skb, &record));
        }
        watch_packet(skb, seen);
        Some(Verdict::Next)
    }
);

subprogram!(
    fn hand_off(skb: Skb, record: &Record) -> Verdict {
        if headers::rewrite(skb, record).is_none() {
            report::count(Outcome::RewriteFailed);
            return Verdict::Drop;
        }
        if record.handoff() == Handoff::Queue {
            skb.label(record.mark, record.priority);
            return Skb::redirect(record.device);
        }
        skb.label(0, 0);
        if !skb.is_for_device() {
            // A bridge would have switched it.
            skb.mark_for_device();
        }
        Skb::redirect_to_peer(record.device)
    }
);

subprogram!(
    fn watch_packet(skb: Skb, seen: &Sighting) -> Option<()> {
        let watched = store::watched()?;
        watched.field(|watched| &watched.arriving).copy_from(seen);
        watched.field(|watched| &watched.len).store(skb.len());
        watched.field(|watched| &watched.arrived).write(&sys::now());
        (watched.field(|watched| &watched.stamp)).store(maps::fast_stamp());
        let is_socket_paths = socket::has_note(skb.socket_cookie());
        (watched.field(|watched| &watched.is_socket_paths)).store(is_socket_paths.into());
        let ticket = sys::random() & 0xffff | 0x8000;
        watched.field(|watched| &watched.ticket).store(ticket);
        skb.set_ticket(ticket);
        Some(())
    }
);

subprogram!(
    /// Conntrack must see all of a connection's opening, and all of its end.
    fn note_flags(seen: &Sighting) -> Option<()> {
        if seen.flags & SYN != 0 {
            // The admission was of an earlier connection's conntrack entry.
            if seen.flags & ACK != 0 && FAST_FLOWS.entry(seen.tuple).is_some() {
                FAST_FLOWS.delete(seen.tuple);
            }
            return None;
        }
        let mut leaving = Tuple::default();
        let is_credible = withdraw_record(&seen.tuple, seen.seq, &mut leaving)?;
        let reverse = leaving.reversed();
        withdraw_record(&reverse, 0, &mut leaving);
        (seen.flags & RST != 0 && is_credible).then_some(())?;
        let admission = store::admission(&seen.tuple, &reverse)?;
        admission.field(|admission| &admission.is_reset).store(1);
        Some(())
    }
);

subprogram!(
    /// The record of `tuple` is repeated no more. Returns whether it finds `seq` credible.
    fn withdraw_record(tuple: &Tuple, seq: u32, leaving: &mut Tuple) -> Option<bool> {
        let home = Home::of(tuple);
        let slot = store::slot(home.index)?;
        (slot.field(|slot| &slot.tag).load() == home.tag).then_some(())?;
        slot.locked(
            #[inline(always)]
            |slot| {
                slot.record.is_of(tuple).then_some(())?;
                slot.record.handoff = Handoff::Never as u8;
                shared::copy(leaving, &slot.record.leaving);
                Some(slot.record.finds_credible(seq))
            },
        )
    }
);
