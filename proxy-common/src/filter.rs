//! The array tests that let other traffic leave before any hash lookup.
//!
//! Both may say "maybe" of a packet that isn't ours, and never say "no" of
//! one that is.

use crate::flow::FlowHint;
use crate::net::{Ip, Tuple, mix};

const MARK_BITS: u32 = 19;

/// The length of `marks`, a bitmap that the agent writes.
pub const MARK_WORDS: usize = 1 << (MARK_BITS - 6);

/// A bit of `marks`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mark(u32);

impl Mark {
    #[inline(always)]
    const fn from_hash(hash: u64) -> Self {
        Self((hash >> (64 - MARK_BITS)) as u32)
    }

    /// ClusterIPs lie among the 65,536 addresses around `address`.
    #[inline(always)]
    pub fn cluster_range(address: Ip) -> Self {
        let [a, b, c, d] = address.words();
        let range = Ip::from_words([a, b, c, d & u32::from_ne_bytes([0xff, 0xff, 0, 0])]);
        Self::from_hash(range.hash_with(1 << 24))
    }

    /// An external IP or a load balancer has this address and port.
    #[inline(always)]
    pub fn external((address, port): (Ip, u16)) -> Self {
        Self::from_hash(address.hash_with(2 << 24 | u64::from(port)))
    }

    #[inline(always)]
    pub fn node_port(port: u16) -> Self {
        Self::from_hash(mix(3 << 24 | u64::from(port)))
    }

    /// A UDP backend has this address and port.
    #[inline(always)]
    pub fn udp_backend((address, port): (Ip, u16)) -> Self {
        Self::from_hash(address.hash_with(4 << 24 | u64::from(port)))
    }

    #[inline(always)]
    pub const fn word(self) -> u32 {
        self.0 >> 6
    }

    #[inline(always)]
    pub const fn mask(self) -> u64 {
        1 << (self.0 & 63)
    }
}

/// The length of `flow_counts`, which the kernel programs keep.
pub const FLOW_CELLS: usize = 1 << 17;

/// The hook that a packet is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// The packets of a tuple that have something to be done to them. The others
/// are screened out like any stranger's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Duties {
    pub request_in: bool,
    pub reply_in: bool,
    pub request_out: bool,
    pub reply_out: bool,
}

/// A tuple's place in `flow_counts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowCell {
    /// The same in both directions.
    pub index: u32,
    /// Tells the two directions apart.
    ascends: bool,
}

/// A set of the tallies that each cell keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tallies(pub u8);

impl Tallies {
    /// Keys of dialled forms.
    pub const DIALLED: Self = Self(1);
    /// Keys of translated forms.
    pub const TRANSLATED: Self = Self(2);
    /// The other four count duties, by hook and direction.
    const COUNT: u32 = 6;

    #[inline(always)]
    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The lowest bit of each of these tallies in a [`FlowCount`].
    #[inline(always)]
    const fn units(self) -> u64 {
        let (mut units, mut tally) = (0, 0);
        while tally < Self::COUNT {
            units |= (self.0 as u64 >> tally & 1) << (TOTAL_BITS + tally * TALLY_BITS);
            tally += 1;
        }
        units
    }

    /// What a key with these tallies adds to its cell.
    #[inline(always)]
    pub const fn weight(self) -> u64 {
        self.units() | 1
    }
}

impl FlowCell {
    #[inline(always)]
    pub fn of(tuple: &Tuple) -> Self {
        let from = tuple.source.hash_with(tuple.source_port.into());
        let to = tuple.destination.hash_with(tuple.destination_port.into());
        Self {
            index: (from.wrapping_add(to) >> (64 - FLOW_CELLS.ilog2())) as u32,
            ascends: from < to,
        }
    }

    /// The tally of duties that this cell's packet has at a hook.
    #[inline(always)]
    pub const fn duty(self, direction: Direction) -> Tallies {
        Tallies(4 << (2 * direction as u8 + self.ascends as u8))
    }

    /// The tallies of `duties`, if this is the cell of their request.
    #[inline(always)]
    pub const fn duties(self, duties: Duties) -> Tallies {
        let (request, reply) = (
            self,
            Self {
                ascends: !self.ascends,
                ..self
            },
        );
        Tallies(
            (request.duty(Direction::In).0 * duties.request_in as u8)
                | (reply.duty(Direction::In).0 * duties.reply_in as u8)
                | (request.duty(Direction::Out).0 * duties.request_out as u8)
                | (reply.duty(Direction::Out).0 * duties.reply_out as u8),
        )
    }
}

const TOTAL_BITS: u32 = 22;
const TALLY_BITS: u32 = 7;

stored! { 16,
    /// A cell of `flow_counts`.
    pub struct FlowCount {
        /// The number of keys of `flow_index` that hash to it, and above that
        /// their [`Tallies`]. One atomic addition changes them all.
        pub packed: u64,
        /// Where the latest of those keys led, for each [`Side`](crate::flow::Side).
        pub hints: [FlowHint; 2],
    }
}

impl FlowCount {
    /// Whether any of `tallies` may be above zero.
    #[inline(always)]
    pub const fn has_any(self, tallies: Tallies) -> bool {
        const TALLY: u64 = (1 << TALLY_BITS) - 1;
        // With more keys than a tally can count, it may have wrapped to zero.
        const CROWDED: u64 = ((1 << TOTAL_BITS) - 1) & !TALLY;
        self.packed != 0 && self.packed & (CROWDED | (tallies.units() * TALLY)) != 0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::net::IpAddr;

    use super::*;

    fn ip(text: &str) -> Ip {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn a_range_mark_covers_its_neighbours_and_not_the_pods() {
        for (one, neighbour, pod) in [
            ("10.96.0.1", "10.96.200.7", "10.244.0.1"),
            ("fd00:96::1", "fd00:96::ffff", "fd00:244::1"),
        ] {
            assert_eq!(
                Mark::cluster_range(ip(one)),
                Mark::cluster_range(ip(neighbour))
            );
            assert_ne!(Mark::cluster_range(ip(one)), Mark::cluster_range(ip(pod)));
        }
    }

    #[test]
    fn one_clients_flows_spread_over_the_cells_alike_in_both_directions() {
        let flow = |port| Tuple::new(6, (ip("10.244.0.5"), port), (ip("10.244.1.9"), 80));
        let cells: HashSet<_> = (40_000..41_000)
            .map(|port| FlowCell::of(&flow(port)).index)
            .collect();
        assert!(cells.len() > 950);
        assert_eq!(
            FlowCell::of(&flow(7)).index,
            FlowCell::of(&flow(7).reversed()).index
        );
    }

    #[test]
    fn a_cell_shows_each_duty_however_many_keys_it_has() {
        let request = Tuple::new(6, (ip("10.244.0.5"), 7), (ip("10.244.1.9"), 80));
        let (out, back) = (FlowCell::of(&request), FlowCell::of(&request.reversed()));
        let duties = Duties {
            request_in: true,
            reply_out: true,
            ..Duties::default()
        };
        let weight = out.duties(duties).or(Tallies::TRANSLATED).weight();
        let asked = [
            out.duty(Direction::In),
            back.duty(Direction::Out),
            Tallies::TRANSLATED,
        ];
        for keys in 0..1000 {
            let count = FlowCount {
                packed: weight.wrapping_mul(keys),
                ..FlowCount::default()
            };
            assert!(
                asked
                    .iter()
                    .all(|tallies| count.has_any(*tallies) == (keys > 0)),
                "{keys} keys"
            );
        }
        let others = out
            .duty(Direction::Out)
            .or(back.duty(Direction::In))
            .or(Tallies::DIALLED);
        assert!(
            !FlowCount {
                packed: weight * 100,
                ..FlowCount::default()
            }
            .has_any(others)
        );
    }
}
