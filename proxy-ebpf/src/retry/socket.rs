//! Beginning the opening of a connection on the socket path.
//!
//! `connect()` knows the Service, but the socket has no source yet. Netfilter has the SYN, but a
//! pod's SYN has lost its socket by then. So `connect()` leaves a note under the socket's cookie,
//! and the first program that sees both the socket and its SYN completes it.

use proxy_common::net::Tuple;
use proxy_common::opening::Phase;
use proxy_common::policy::Path;
use proxy_common::service::{FrontendKey, PeerRequest, PeerSlot};

use super::attempt;
use crate::flow::openings::Place;
use crate::lb::Choice;
use crate::maps::{PEER_REQUESTS, PEER_SLOTS, SPARE_PEERS};
use crate::sys::map::{Entries, Slots};
use crate::sys::shared::Shared;
use crate::{counters, sys};

static NEW_NOTE: PeerRequest = bytemuck::zeroed();

/// The note in the socket's slot, if it holds that slot.
#[inline(always)]
fn in_slot(socket: u64) -> Option<Shared<PeerRequest>> {
    let index = PeerSlot::index_of(socket);
    (PEER_SLOTS.slot(index)?.field(|slot| &slot.socket).load() == socket).then_some(())?;
    PEER_REQUESTS.slot(index)
}

#[inline(always)]
fn note_of(socket: u64) -> Option<Shared<PeerRequest>> {
    match in_slot(socket) {
        Some(note) => Some(note),
        // Otherwise the compiler merges both lookups into one call, which the kernel can't inline.
        None => core::hint::black_box(SPARE_PEERS.entry(socket)),
    }
}

/// Whether the socket path has given `socket` its backend.
#[inline(always)]
pub fn has_note(socket: u64) -> bool {
    socket != 0 && note_of(socket).is_some()
}

#[inline(always)]
pub fn leave_note(socket: u64, asked: &FrontendKey, choice: &Choice) {
    let Some(note) = in_slot(socket).or_else(|| SPARE_PEERS.entry_or(socket, &NEW_NOTE)) else {
        return counters::count_unknown();
    };
    let is_followed = attempt::is_followed(&choice.frontend);
    note.field(|note| &note.frontend).write(asked);
    (note.field(|note| &note.service_port)).write(&choice.frontend.service_port);
    note.field(|note| &note.set).write(&choice.decision.set);
    note.field(|note| &note.is_followed)
        .write(&is_followed.into());
    note.field(|note| &note.awaits_syn).write(&1);
}

/// For a socket whose `connect()` is left as it is.
#[inline(always)]
pub fn withdraw_note(socket: u64) {
    if let Some(note) = note_of(socket) {
        note.field(|note| &note.awaits_syn).write(&0);
        note.field(|note| &note.request).write(&NEW_NOTE.request);
    }
}

/// `socket` is sending the SYN `request`. Only its first SYN counts.
#[inline(always)]
pub fn note_syn(socket: u64, request: &Tuple, seq: u32) -> Option<()> {
    let (high, low) = ((socket >> 32) as u32, socket as u32);
    (socket != 0 && complete_note(high, low, request)).then_some(())?;
    // Claimed from here, since Linux 6.1 has no stack left for that one call further down.
    begin_opening(high, low, request, Place::claim(seq, sys::now())?.index)
}

subprogram!(
    /// Returns whether the SYN needs an opening.
    fn complete_note(high: u32, low: u32, request: &Tuple) -> bool {
        let awaits_syn =
            |note: &Shared<PeerRequest>| note.field(|note| &note.awaits_syn).read() != 0;
        let Some(note) = note_of(u64::from(high) << 32 | u64::from(low)).filter(awaits_syn) else {
            return false;
        };
        note.field(|note| &note.request).write(request);
        note.field(|note| &note.awaits_syn).write(&0);
        note.field(|note| &note.is_followed).read() != 0
    }
);

subprogram!(
    /// Fills the place that is held at `index`.
    fn begin_opening(high: u32, low: u32, request: &Tuple, index: u32) -> Option<()> {
        let mut place = Place::at(index)?;
        let Some(note) = note_of(u64::from(high) << 32 | u64::from(low)) else {
            return place.end(|_| counters::count_unknown());
        };
        place.begin(request, note.field(|note| &note.frontend).read());
        let service_port = note.field(|note| &note.service_port).read();
        let set = note.field(|note| &note.set).read();
        place.send_to(service_port, request.to(), Path::Socket as u8, set);
        place.enter(Phase::Connecting, sys::now())
    }
);
