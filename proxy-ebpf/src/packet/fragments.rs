//! Translating fragments without reassembling them.
//!
//! Only the first has ports, so they are remembered for the others. One that
//! overtakes the first can't be judged yet, and may be nobody's but the stack's.
//! It goes on unchanged, and a copy is held; if the first turns out to be ours,
//! the copies are received again behind it.

use proxy_common::net::{Ip, TCP, UDP};
use proxy_common::time::{Moment, SECOND};

use super::parse::{self, Packet, Shape};
use crate::maps::{Cursor, DATAGRAMS, HELD};
use crate::sys::map::{Entries, Slots};
use crate::sys::skb::Skb;
use crate::sys::{self, atomic};

/// The most early fragments that are held at once. The oldest gives way.
pub const HELD_FRAGMENTS: u32 = 64;
/// A jumbo frame.
const LONGEST_FRAME: usize = 9216;
/// How long a datagram's fragments may take to pass, before its id may be another's.
const LIFETIME: u32 = 5 * SECOND;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DatagramKey {
    source: Ip,
    destination: Ip,
    id: u64,
}

#[repr(C)]
pub struct Datagram {
    seen: Moment,
    source_port: u16,
    destination_port: u16,
    /// Zero until the first fragment has come.
    protocol: u32,
}

#[repr(C)]
pub struct HeldFragment {
    datagram: DatagramKey,
    seen: Moment,
    /// Zero if there is none.
    len: u32,
    frame: [u8; LONGEST_FRAME],
}

#[inline(always)]
fn key_of(packet: &Packet) -> DatagramKey {
    DatagramKey {
        source: packet.ip.source,
        destination: packet.ip.destination,
        id: packet.ip.fragment_id.into(),
    }
}

#[inline(always)]
fn datagram(key: &DatagramKey, now: Moment) -> Option<&'static mut Datagram> {
    DATAGRAMS
        .entry(key)
        .filter(|datagram| now.since(datagram.seen) < LIFETIME)
}

subprogram!(
    pub fn remember_ports(packet: &mut Packet, now: Moment) -> () {
        let (key, tuple) = (key_of(packet), &packet.tuple);
        packet.was_overtaken = datagram(&key, now)
            .is_some_and(|datagram| datagram.protocol == 0)
            .into();
        DATAGRAMS.put(
            &key,
            &Datagram {
                seen: now,
                source_port: tuple.source_port,
                destination_port: tuple.destination_port,
                protocol: tuple.protocol.into(),
            },
        );
    }
);

subprogram!(
    /// Completes the tuple of a later fragment. Fails if it can't have ports.
    pub fn recall_ports(packet: &mut Packet, now: Moment) -> bool {
        packet.shape = Shape::EarlyFragment;
        if let Some(datagram) =
            datagram(&key_of(packet), now).filter(|datagram| datagram.protocol != 0)
        {
            packet.shape = Shape::LaterFragment;
            packet.tuple.protocol = datagram.protocol as u8;
            packet.tuple.source_port = datagram.source_port;
            packet.tuple.destination_port = datagram.destination_port;
        }
        matches!(packet.ip.protocol, TCP | UDP) || parse::is_extension(packet.ip.protocol)
    }
);

subprogram!(
    /// Keeps a copy of an early fragment.
    pub fn hold_fragment(skb: Skb, packet: &Packet, now: Moment) -> Option<()> {
        let held = HELD.slot(Cursor::HeldFragment.advance(1) % HELD_FRAGMENTS)?;
        let (key, len) = (key_of(packet), skb.len());
        held.len = 0;
        sys::fence();
        (held.datagram, held.seen) = (key, now);
        skb.load_into(0, &mut held.frame, len)?;
        atomic::exchange(&mut held.len, 0, len);

        let awaited = Datagram {
            seen: now,
            source_port: 0,
            destination_port: 0,
            protocol: 0,
        };
        if DATAGRAMS.add(&key, &awaited) {
            return Some(());
        }
        match datagram(&key, now) {
            None => DATAGRAMS.put(&key, &awaited).then_some(()),
            // The first fragment has just passed on another CPU.
            Some(datagram) if datagram.protocol != 0 && atomic::exchange(&mut held.len, len, 0) => {
                skb.copy_into(skb.device())
            }
            Some(_) => Some(()),
        }
    }
);

subprogram!(
    /// Has the device receive this first fragment again, and then the held
    /// ones. The packet is used up.
    pub fn replay_fragments(skb: Skb, packet: &Packet, now: Moment) -> Option<()> {
        let key = key_of(packet);
        skb.copy_into(skb.device())?;
        for slot in 0..HELD_FRAGMENTS {
            replay_fragment(skb, &key, slot, now);
        }
        Some(())
    }
);

subprogram!(
    fn replay_fragment(skb: Skb, key: &DatagramKey, slot: u32, now: Moment) -> Option<()> {
        let held = HELD.slot(slot)?;
        let len = held.len;
        if len == 0 || held.datagram != *key || now.since(held.seen) >= LIFETIME {
            return None;
        }
        skb.set_len(len)?;
        skb.store_summed(0, &held.frame, len)?;
        // The slot may have gone to a newer fragment during the copy.
        sys::fence();
        (held.datagram == *key && atomic::exchange(&mut held.len, len, 0)).then_some(())?;
        skb.copy_into(skb.device())
    }
);
