//! The array tests that let other traffic leave before any hash lookup.
//!
//! Both may say "maybe" of a packet that isn't ours, and never say "no" of
//! one that is.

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
pub const FLOW_CELLS: usize = 1 << 16;

stored! { 8,
    /// A cell of `flow_counts`: how many keys of `flow_index` hash to it.
    pub struct FlowCount {
        pub dialled: u32,
        pub translated: u32,
    }
}

/// The cell of `tuple`, which is the same in both directions.
#[inline(always)]
pub fn flow_cell(tuple: &Tuple) -> u32 {
    let from = tuple.source.hash_with(tuple.source_port.into());
    let to = tuple.destination.hash_with(tuple.destination_port.into());
    (from.wrapping_add(to) >> (64 - FLOW_CELLS.ilog2())) as u32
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
            .map(|port| flow_cell(&flow(port)))
            .collect();
        assert!(cells.len() > 950);
        assert_eq!(flow_cell(&flow(7)), flow_cell(&flow(7).reversed()));
    }
}
