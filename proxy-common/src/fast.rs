//! The fast path's records of what the node's stack did to a flow's packets.

use crate::flow::bpf_spin_lock;
use crate::net::Tuple;
use crate::time::Moment;

/// The length of `fast_records` while the fast path is on. A flow takes one for each direction.
pub const RECORDS: u32 = 1 << 16;
/// The capacity of `fast_flows`.
pub const MOST_FAST_FLOWS: usize = 1 << 15;
/// A record is repeated for this many milliseconds. Then a packet crosses the stack again.
pub const RECORD_LIFETIME: u32 = 500;
/// A TCP segment also does once the flow has moved on by this many bytes, so that the tc
/// path still finds its FIN credible.
const RECORD_REACH: u32 = 1 << 22;

coded! {
    /// How the fast path may hand a packet to a device.
    pub enum Handoff {
        /// Something on the device must see the stack's own work.
        Never = 0 as "never",
        /// Through its qdisc.
        Queue = 1 as "queue",
        /// Straight into the pod at its far end.
        Peer = 2 as "peer",
    }
}

stored! { 72,
    /// A packet at a device.
    pub struct Sighting {
        pub tuple: Tuple,
        /// Both Ethernet addresses.
        pub link: [u32; 3],
        pub device: u32,
        /// Its length on the wire, or that of each of its segments.
        pub size: u32,
        /// Zero for UDP, like `ack` and `flags`.
        pub seq: u32,
        pub ack: u32,
        pub flags: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
        pub _pad: u8,
    }
}

stored! { 160,
    /// What became of the packets of one direction of a flow.
    pub struct Record {
        /// Its `size` is the largest that has got through since the record was made.
        pub arriving: Sighting,
        pub leaving: Tuple,
        pub link: [u32; 3],
        pub device: u32,
        pub mark: u32,
        pub priority: u32,
        /// What the node's epochs came to when the packet arrived.
        pub stamp: u32,
        pub made: Moment,
        /// A [`Handoff`]. It is `Never` until the agent has admitted the flow, and after a FIN.
        pub handoff: u8,
        /// What the stack took off the hop limit.
        pub hops: u8,
        pub _pad: [u8; 14],
    }
}

stored! { 176,
    /// Value of `fast_records`.
    pub struct RecordSlot {
        pub lock: bpf_spin_lock,
        /// The [`Home::tag`] of the record's flow. It is read without the lock.
        pub tag: u32,
        /// The tag of the last other flow that came by, plus the number of its packets in a row.
        pub heat: u32,
        pub _pad: u32,
        pub record: Record,
    }
}

stored! { 8,
    /// Value of `fast_flows`: a flow that the agent has admitted, by the tuple of its replies.
    pub struct Admission {
        /// When a record was last made of it.
        pub used: Moment,
        /// It has had a credible reset.
        pub is_reset: u32,
    }
}

/// Where the record of a tuple is kept.
#[derive(Clone, Copy)]
pub struct Home {
    pub index: u32,
    /// Its low byte is zero, and it never is.
    pub tag: u32,
}

impl Home {
    #[inline(always)]
    pub fn of(tuple: &Tuple) -> Self {
        let ports = u64::from(tuple.source_port) << 24
            | u64::from(tuple.destination_port) << 8
            | u64::from(tuple.protocol);
        let hash = (tuple.destination).hash_with(tuple.source.hash_with(ports));
        Self {
            index: (hash >> (64 - RECORDS.ilog2())) as u32,
            tag: ((hash >> 24) as u32) << 8 | 1 << 8,
        }
    }
}

impl Record {
    #[inline(always)]
    pub fn is_of(&self, tuple: &Tuple) -> bool {
        let own = &self.arriving.tuple;
        own.protocol == tuple.protocol && own.goes(tuple.from(), tuple.to())
    }

    #[inline(always)]
    pub const fn handoff(&self) -> Handoff {
        Handoff::from_code(self.handoff)
    }

    #[inline(always)]
    pub const fn is_fresh(&self, now: Moment) -> bool {
        // Another CPU's clock may be a tick ahead.
        const SKEW: u32 = 10;
        now.plus(SKEW).millis.wrapping_sub(self.made.millis) < RECORD_LIFETIME + SKEW
    }

    /// Whether the stack, as it last was, would do the same to this packet of the flow.
    #[inline(always)]
    pub fn covers(&self, packet: &Sighting) -> bool {
        let seen = &self.arriving;
        let differences = (seen.link[0] ^ packet.link[0])
            | (seen.link[1] ^ packet.link[1])
            | (seen.link[2] ^ packet.link[2])
            | (seen.device ^ packet.device)
            // The low two bits signal congestion.
            | u32::from((seen.traffic_class ^ packet.traffic_class) >> 2);
        let progress = packet.seq.wrapping_sub(seen.seq) | packet.ack.wrapping_sub(seen.ack);
        differences == 0
            && progress < RECORD_REACH
            && packet.size <= seen.size
            && packet.hop_limit > 1
    }

    /// Whether a reset with this sequence number is likely the sender's own.
    #[inline(always)]
    pub const fn finds_credible(&self, seq: u32) -> bool {
        (seq.wrapping_sub(self.arriving.seq)).wrapping_add(RECORD_REACH) < 4 * RECORD_REACH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_covers_only_packets_like_the_one_that_the_stack_saw() {
        let seen = Sighting {
            size: 100,
            hop_limit: 64,
            seq: u32::MAX,
            ..Sighting::default()
        };
        let record = Record {
            arriving: seen,
            ..Record::default()
        };
        let covers = |edit: fn(&mut Sighting)| {
            let mut packet = seen;
            edit(&mut packet);
            record.covers(&packet)
        };
        assert!(covers(|packet| (packet.size, packet.seq) = (99, 70_000)));
        assert!(covers(|packet| packet.traffic_class = 3));
        assert!(!covers(|packet| packet.size = 101));
        assert!(!covers(|packet| packet.hop_limit = 1));
        assert!(!covers(|packet| packet.device = 2));
        assert!(!covers(|packet| packet.link[2] = 1));
        assert!(!covers(|packet| packet.traffic_class = 4));
        assert!(!covers(|packet| packet.seq -= 1));
        assert!(!covers(|packet| packet.ack = RECORD_REACH));
    }

    #[test]
    fn a_record_goes_stale_and_stays_so() {
        let made = Moment { millis: u32::MAX };
        let record = Record {
            made,
            ..Record::default()
        };
        let ages = [u32::MAX, 0, RECORD_LIFETIME - 1, RECORD_LIFETIME, 3 << 30];
        let fresh = ages.map(|age| record.is_fresh(made.plus(age)));
        assert_eq!(fresh, [true, true, true, false, false]);
    }
}
