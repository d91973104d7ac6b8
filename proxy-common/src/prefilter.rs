//! A Bloom filter of Service addresses, so that other traffic needs no hash map lookup.
//!
//! It may say "maybe" of an address that no Service has. It never says "no" of
//! one that a Service has.

use crate::net::{Ip, mix};

const INDEX_BITS: u32 = 19;

/// The length of `prefilter`, a bitmap that the agent writes.
pub const PREFILTER_WORDS: usize = 1 << (INDEX_BITS - 6);

/// A bit of `prefilter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FilterBit(u32);

impl FilterBit {
    #[inline(always)]
    const fn from_hash(hash: u64) -> Self {
        Self((hash >> (64 - INDEX_BITS)) as u32)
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

    /// A backend on this node has this address and port.
    #[inline(always)]
    pub fn local_backend((address, port): (Ip, u16)) -> Self {
        Self::from_hash(address.hash_with(5 << 24 | u64::from(port)))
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

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn a_range_bit_covers_its_neighbours_and_not_the_pods() {
        let bit = |text: &str| FilterBit::cluster_range(text.parse::<IpAddr>().unwrap().into());
        for (one, neighbour, pod) in [
            ("10.96.0.1", "10.96.200.7", "10.244.0.1"),
            ("fd00:96::1", "fd00:96::ffff", "fd00:244::1"),
        ] {
            assert_eq!(bit(one), bit(neighbour));
            assert_ne!(bit(one), bit(pod));
        }
    }
}
