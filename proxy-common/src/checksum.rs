//! Internet checksum arithmetic (RFC 1071), on words as they lie in a packet.

use crate::net::Ip;

/// A one's complement sum under way.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub const fn with(self, word: u32) -> Self {
        Self(self.0 + word as u64)
    }

    #[inline(always)]
    pub const fn without(self, word: u32) -> Self {
        self.with(!word)
    }

    #[inline(always)]
    pub fn with_ip(self, ip: Ip) -> Self {
        let [a, b, c, d] = ip.words();
        self.with(a).with(b).with(c).with(d)
    }

    /// The fixed words of an IPv4 address's stored form add up to zero, so
    /// this serves both families.
    #[inline(always)]
    pub fn replacing(self, old: Ip, new: Ip) -> Self {
        let [a, b, c, d] = old.words();
        self.without(a)
            .without(b)
            .without(c)
            .without(d)
            .with_ip(new)
    }

    #[inline(always)]
    pub const fn folded(self) -> u16 {
        let sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        let sum = (sum & 0xffff) + (sum >> 16);
        let sum = (sum & 0xffff) + (sum >> 16);
        ((sum & 0xffff) + (sum >> 16)) as u16
    }

    /// One's complement has two zeros.
    #[inline(always)]
    pub const fn is_zero(self) -> bool {
        matches!(self.folded(), 0 | u16::MAX)
    }

    /// The checksum field for data with this sum.
    #[inline(always)]
    pub const fn checksum(self) -> u16 {
        !self.folded()
    }

    /// What `checksum` becomes when its data changes by this sum.
    #[inline(always)]
    pub const fn applied_to(self, checksum: u16) -> u16 {
        self.with(!checksum as u32).checksum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn total(bytes: &[u8]) -> u64 {
        let words = bytes
            .chunks(2)
            .map(|pair| u64::from(u16::from_ne_bytes([pair[0], pair[1]])));
        words.sum::<u64>() % 0xffff
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_updated_checksum_still_verifies(old: [u8; 16], new: [u8; 16], rest: u32) {
            let (old, new) = (Ip { octets: old }, Ip { octets: new });
            let before = Sum::default().with_ip(old).with(rest).checksum();
            let after = Sum::default().replacing(old, new).applied_to(before);
            let data = [&new.octets[..], &rest.to_ne_bytes(), &after.to_ne_bytes()].concat();
            prop_assert_eq!(total(&data), 0);
        }
    }
}
