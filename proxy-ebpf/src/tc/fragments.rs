//! Translating fragments without reassembling them.
//!
//! Only the first has ports, so they are remembered for the others. If another
//! overtakes the first, the whole datagram is left to conntrack, which reassembles it.

use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use proxy_common::net::Ip;
use proxy_common::time::{Moment, SECOND};

use super::frame::Direction;
use crate::packet::{Packet, Shape};
use crate::sys::map::Entries;

/// How long a datagram's fragments may take to pass, before its id may be another's.
const LIFETIME: u32 = 5 * SECOND;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DatagramKey {
    source: Ip,
    destination: Ip,
    id: u32,
    direction: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Datagram {
    seen: Moment,
    source_port: u16,
    destination_port: u16,
    /// Zero if a later fragment came first.
    protocol: u32,
}

#[btf_map(name = "datagrams")]
static DATAGRAMS: LruHashMap<DatagramKey, Datagram, 4096> = LruHashMap::new();

subprogram!(
    /// Gives a later fragment its ports, or [`Shape::Other`] to any that must be left alone.
    pub fn follow_fragment(packet: &mut Packet, direction: Direction) -> () {
        let (tuple, is_first) = (&mut packet.ip.tuple, packet.shape == Shape::Transport);
        let key = DatagramKey {
            source: tuple.source,
            destination: tuple.destination,
            id: packet.ip.fragment_id,
            direction: direction as u32,
        };
        let own = Datagram {
            seen: packet.now,
            source_port: tuple.source_port,
            destination_port: tuple.destination_port,
            protocol: if is_first { tuple.protocol.into() } else { 0 },
        };
        // Of two fragments on two CPUs, the one that adds the entry decides for both.
        if DATAGRAMS.add(key, own) {
            return;
        }
        let known = DATAGRAMS.value(key);
        match known.filter(|known| packet.now.since(known.seen) < LIFETIME) {
            Some(known) if known.protocol == 0 => packet.shape = Shape::Other,
            Some(known) if !is_first => {
                packet.shape = Shape::LaterFragment;
                tuple.protocol = known.protocol as u8;
                tuple.source_port = known.source_port;
                tuple.destination_port = known.destination_port;
            }
            _ => drop(DATAGRAMS.put(key, own)),
        }
    }
);
