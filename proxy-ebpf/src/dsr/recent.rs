//! How XDP sent the flows that this CPU has just seen.
//!
//! Finding a packet's way takes six map lookups and the routing table. A busy flow does that once
//! in each tick of the coarse clock, so a change reaches it within 10 ms.

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use proxy_common::dsr::Tunnel;
use proxy_common::net::Tuple;
use proxy_common::tcp::{FIN, RST, SYN};
use proxy_common::time::Moment;

use crate::packet::Packet;
use crate::sys::map::Slots;
use crate::sys::shared::Shared;

const SLOTS: u32 = 128;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Sent {
    request: Tuple,
    way: Way,
    at: Moment,
    /// Where the packet ended. One that is no longer fits the route too.
    end: u32,
}

/// What a frame needs to leave for its backend's node.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Way {
    pub tunnel: Tunnel,
    pub device: u32,
    /// The two Ethernet addresses.
    pub link: [u32; 3],
}

#[btf_map(name = "xdp_flows")]
static SENT: PerCpuArray<Sent, { SLOTS as usize }> = PerCpuArray::new();

#[inline(always)]
fn slot_of(request: &Tuple) -> Option<Shared<Sent>> {
    let hash = request.source.hash_with(request.source_port.into());
    SENT.slot((hash >> 32) as u32 % SLOTS)
}

subprogram!(
    /// Fills `way`, if the packet can follow the one before it.
    pub fn recall_way(packet: &Packet, way: &mut Way) -> Option<()> {
        let sent = slot_of(packet.tuple())?;
        let end = sent.field(|sent| &sent.end);
        // These change the flow's entry, and perhaps its backend.
        if packet.segment.flags & (SYN | FIN | RST) != 0 {
            end.store(0);
        }
        (sent.field(|sent| &sent.at.millis).load() == packet.now.millis
            && packet.ip.end <= end.load()
            && sent.field(|sent| &sent.request).read() == *packet.tuple())
        .then(|| sent.field(|sent| &sent.way).copy_to(way))
    }
);

subprogram!(
    pub fn remember_way(packet: &Packet, way: &Way) -> Option<()> {
        let sent = slot_of(packet.tuple())?;
        sent.field(|sent| &sent.request).copy_from(packet.tuple());
        sent.field(|sent| &sent.way).copy_from(way);
        sent.field(|sent| &sent.at.millis).store(packet.now.millis);
        sent.field(|sent| &sent.end).store(packet.ip.end);
        Some(())
    }
);
