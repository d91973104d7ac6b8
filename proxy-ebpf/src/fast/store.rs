//! The records, and the packet that each CPU is taking through the stack.

use aya_ebpf::btf_maps::{Array, PerCpuArray};
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable, cast};
use proxy_common::fast::{Admission, RecordSlot, Sighting};
use proxy_common::net::Tuple;
use proxy_common::time::Moment;

use crate::maps::FAST_FLOWS;
use crate::sys::map::{Entries, Slots};
use crate::sys::shared::Shared;

/// The agent sets its length.
#[btf_map(name = "fast_records")]
static RECORDS: Array<RecordSlot, 1> = Array::new();

/// The stack forwards a packet in one go, on one CPU. One that it queues makes no record.
#[btf_map(name = "fast_watched")]
static WATCHED: PerCpuArray<Watched, 1> = PerCpuArray::new();

/// By device, the last Ethernet address that it was sent from, beside the device's index.
#[btf_map(name = "fast_senders")]
static SENDERS: Array<u64, { SENDER_SLOTS as usize }> = Array::new();
const SENDER_SLOTS: u32 = 4096;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Watched {
    /// The packet carries the same number. It is random, since a queued packet may leave on another CPU.
    pub ticket: u32,
    pub len: u32,
    pub arrived: Moment,
    pub stamp: u32,
    pub is_socket_paths: u64,
    pub arriving: Sighting,
}

#[inline(always)]
pub fn slot(index: u32) -> Option<Shared<RecordSlot>> {
    RECORDS.slot(index)
}

#[inline(always)]
pub fn watched() -> Option<Shared<Watched>> {
    WATCHED.slot(0)
}

/// The admission of the flow whose two directions arrive with these tuples.
#[inline(always)]
pub fn admission(one: &Tuple, other: &Tuple) -> Option<Shared<Admission>> {
    match FAST_FLOWS.entry(*one) {
        Some(found) => Some(found),
        None => FAST_FLOWS.entry(*other),
    }
}

subprogram!(
    pub fn note_sender(seen: &Sighting) -> () {
        let [.., a, b, c]: [u16; 6] = cast(seen.link);
        let sender = cast([a, b, c, seen.device as u16]);
        if let Some(word) = SENDERS
            .slot(seen.device % SENDER_SLOTS)
            .filter(|word| word.load() != sender)
        {
            word.store(sender);
        }
    }
);

/// Whether a frame is addressed to the pod behind `device`. A packet that is handed straight to
/// the pod would be taken even if it weren't.
#[inline(always)]
pub fn is_for_sender(device: u32, link: [u32; 3]) -> bool {
    let [a, b, c, ..]: [u16; 6] = cast(link);
    (SENDERS.slot(device % SENDER_SLOTS))
        .is_some_and(|word| word.load() == cast([a, b, c, device as u16]))
}
