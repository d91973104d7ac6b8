//! Addresses and tuples, in one form for both families.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable, cast};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

/// An IPv6 address, or an IPv4 address as `::ffff:a.b.c.d`.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Ip {
    pub octets: [u8; 16],
}

impl core::fmt::Debug for Ip {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        core::fmt::Display::fmt(&IpAddr::from(*self), f)
    }
}

/// Compared as two words: the derived form calls `memcmp`, which BPF lacks.
impl PartialEq for Ip {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let ([a, b], [c, d]) = (self.halves(), other.halves());
        (a ^ c) | (b ^ d) == 0
    }
}

impl core::hash::Hash for Ip {
    fn hash<H: core::hash::Hasher>(&self, state: &mut H) {
        self.octets.hash(state);
    }
}

impl Ip {
    const V4_MARK: u32 = u32::from_ne_bytes([0, 0, 0xff, 0xff]);

    /// From an IPv4 address as it lies in a packet.
    #[inline(always)]
    pub fn from_v4(address: u32) -> Self {
        cast([0, 0, Self::V4_MARK, address])
    }

    /// From an IPv6 address as it lies in a packet.
    #[inline(always)]
    pub fn from_words(words: [u32; 4]) -> Self {
        cast(words)
    }

    #[inline(always)]
    pub fn words(self) -> [u32; 4] {
        cast(self)
    }

    #[inline(always)]
    pub fn halves(self) -> [u64; 2] {
        cast(self)
    }

    /// The address as a number, which the compiler keeps in two registers. A
    /// choice between two `Ip`s would put both on the programs' 512-byte stack.
    #[inline(always)]
    pub fn bits(self) -> u128 {
        u128::from_ne_bytes(self.octets)
    }

    #[inline(always)]
    pub fn from_bits(bits: u128) -> Self {
        Self {
            octets: bits.to_ne_bytes(),
        }
    }

    #[inline(always)]
    pub fn is_v4(self) -> bool {
        self.halves()[0] == 0 && self.words()[2] == Self::V4_MARK
    }

    /// The IPv4 address as it lies in a packet.
    #[inline(always)]
    pub fn v4(self) -> u32 {
        self.words()[3]
    }

    /// The unspecified address of this address's family.
    #[inline(always)]
    pub fn any_of_family(self) -> Self {
        let mark = if self.is_v4() { Self::V4_MARK } else { 0 };
        Self::from_words([0, 0, mark, 0])
    }

    #[inline(always)]
    pub fn is_unspecified(self) -> bool {
        self == self.any_of_family()
    }

    #[inline(always)]
    pub fn v4_localhost() -> Self {
        Self::from_v4(u32::from_ne_bytes([127, 0, 0, 1]))
    }

    #[inline(always)]
    pub fn is_v4_loopback(self) -> bool {
        self.is_v4() && self.octets[12] == 127
    }

    /// Whether the address names one host, and so may be sent an error.
    #[inline(always)]
    pub fn is_unicast(self) -> bool {
        let group = if self.is_v4() {
            self.octets[12] >= 224
        } else {
            self.octets[0] == 0xff
        };
        !group && !self.is_unspecified()
    }

    /// A hash of the address and `salt`, best in its high bits.
    #[inline(always)]
    pub fn hash_with(self, salt: u64) -> u64 {
        let [high, low] = self.halves();
        mix(mix(high) ^ low ^ salt)
    }
}

/// Spreads every bit of `value` over the high bits of the result.
#[inline(always)]
pub const fn mix(value: u64) -> u64 {
    (value ^ (value >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl From<IpAddr> for Ip {
    fn from(address: IpAddr) -> Self {
        let v6 = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        Self {
            octets: v6.octets(),
        }
    }
}

impl From<Ip> for IpAddr {
    fn from(ip: Ip) -> Self {
        Ipv6Addr::from(ip.octets).to_canonical()
    }
}

stored! { 32,
    /// A range of addresses of one family. All zeros means that there is none.
    pub struct Subnet {
        pub network: Ip,
        pub mask: Ip,
    }
}

impl Subnet {
    pub fn new(address: IpAddr, prefix_len: u8) -> Self {
        let host_bits = if address.is_ipv4() { 32 } else { 128 } - u32::from(prefix_len);
        let mask = u128::MAX.checked_shl(host_bits).unwrap_or(0);
        let network = u128::from_be_bytes(Ip::from(address).octets) & mask;
        Self {
            network: Ip {
                octets: network.to_be_bytes(),
            },
            mask: Ip {
                octets: mask.to_be_bytes(),
            },
        }
    }

    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.mask != Ip::default()
    }

    #[inline(always)]
    pub fn contains(&self, ip: Ip) -> bool {
        let ([high, low], [high_mask, low_mask]) = (ip.halves(), self.mask.halves());
        self.network == cast([high & high_mask, low & low_mask])
    }
}

stored! { 40,
    /// The addresses, ports and protocol of a packet.
    pub struct Tuple {
        pub source: Ip,
        pub destination: Ip,
        pub source_port: u16,
        pub destination_port: u16,
        pub protocol: u8,
        pub _pad: [u8; 3],
    }
}

impl Tuple {
    #[inline(always)]
    pub fn new(protocol: u8, source: (Ip, u16), destination: (Ip, u16)) -> Self {
        Self {
            source: Ip::from_bits(source.0.bits()),
            destination: Ip::from_bits(destination.0.bits()),
            source_port: source.1,
            destination_port: destination.1,
            protocol,
            _pad: [0; 3],
        }
    }

    pub fn between(protocol: u8, source: SocketAddr, destination: SocketAddr) -> Self {
        let end = |address: SocketAddr| (address.ip().into(), address.port());
        Self::new(protocol, end(source), end(destination))
    }

    #[inline(always)]
    pub fn from(&self) -> (Ip, u16) {
        (self.source, self.source_port)
    }

    #[inline(always)]
    pub fn to(&self) -> (Ip, u16) {
        (self.destination, self.destination_port)
    }

    #[inline(always)]
    pub fn goes(&self, from: (Ip, u16), to: (Ip, u16)) -> bool {
        (self.source_port, self.destination_port) == (from.1, to.1)
            && self.source == from.0
            && self.destination == to.0
    }

    /// The tuple of an answer to this packet.
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self::new(self.protocol, self.to(), self.from())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> Ip {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn both_families_survive_the_stored_form() {
        for (text, is_v4) in [
            ("10.96.0.1", true),
            ("0.0.0.0", true),
            ("fd00::1", false),
            ("::", false),
        ] {
            assert_eq!(IpAddr::from(ip(text)).to_string(), text);
            assert_eq!(ip(text).is_v4(), is_v4);
        }
    }

    #[test]
    fn a_subnet_holds_only_its_own_addresses() {
        let v4 = Subnet::new("10.244.3.9".parse().unwrap(), 16);
        assert!(v4.contains(ip("10.244.255.1")));
        assert!(!v4.contains(ip("10.245.0.1")));
        let v6 = Subnet::new("fd00:1::".parse().unwrap(), 56);
        assert!(v6.contains(ip("fd00:1:0:ff::1")));
        assert!(!v6.contains(ip("fd00:1:0:100::1")));
    }

    #[test]
    fn groups_and_unspecified_addresses_are_not_unicast() {
        for text in ["224.0.0.1", "255.255.255.255", "0.0.0.0", "ff02::1", "::"] {
            assert!(!ip(text).is_unicast(), "{text}");
        }
        assert!(ip("10.0.0.1").is_unicast() && ip("fd00::1").is_unicast());
    }
}
