//! Address families, and addresses parsed the way Kubernetes parses them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Index, IndexMut};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Kubernetes' spelling.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One value for each family, indexed by [`Family`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerFamily<T> {
    pub v4: T,
    pub v6: T,
}

impl<T> PerFamily<T> {
    pub fn from_fn(mut value: impl FnMut(Family) -> T) -> Self {
        Self {
            v4: value(Family::V4),
            v6: value(Family::V6),
        }
    }
}

impl PerFamily<Option<IpAddr>> {
    /// Keeps the first address of each family.
    pub fn first_of(ips: impl IntoIterator<Item = IpAddr>) -> Self {
        let mut first = Self::default();
        for ip in ips {
            first[Family::of(ip)].get_or_insert(ip);
        }
        first
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.v4.into_iter().chain(self.v6)
    }
}

impl<T> Index<Family> for PerFamily<T> {
    type Output = T;

    fn index(&self, family: Family) -> &T {
        match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        }
    }
}

impl<T> IndexMut<Family> for PerFamily<T> {
    fn index_mut(&mut self, family: Family) -> &mut T {
        match family {
            Family::V4 => &mut self.v4,
            Family::V6 => &mut self.v6,
        }
    }
}

/// Parses an address. Leading zeros are decimal, and `::ffff:a.b.c.d` is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_as_written(text).map(|ip| ip.to_canonical())
}

/// Parses a CIDR with [`parse_ip`]'s rules, and clears its host bits.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let written = parse_as_written(address)?;
    let length = decimal(length)?;
    let net = match written.to_canonical() {
        mapped if mapped != written && length >= 96 => IpNet::new(mapped, length - 96),
        _ => IpNet::new(written, length),
    };
    net.ok().map(|net| net.trunc())
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    if let Ok(ip) = text.parse() {
        return Some(ip);
    }
    match text.rsplit_once(':') {
        None => padded_ipv4(text).map(IpAddr::V4),
        Some((head, tail)) => format!("{head}:{}", padded_ipv4(tail)?).parse().ok(),
    }
}

fn padded_ipv4(text: &str) -> Option<Ipv4Addr> {
    let octets: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

/// Digits only: `str::parse` would also take a sign.
fn decimal(text: &str) -> Option<u8> {
    text.parse()
        .ok()
        .filter(|_| text.bytes().all(|b| b.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses() {
        for (text, expected) in [
            ("010.0.0.001", Some("10.0.0.1")),
            ("::ffff:10.0.0.1", Some("10.0.0.1")),
            ("::ffff:010.0.0.1", Some("10.0.0.1")),
            ("FD00::0001", Some("fd00::1")),
            ("10.0.0", None),
            ("10.0.0.256", None),
            ("+10.0.0.1", None),
            ("10.0.0.1:80", None),
            ("", None),
        ] {
            assert_eq!(
                parse_ip(text).map(|ip| ip.to_string()).as_deref(),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn cidrs() {
        for (text, expected) in [
            ("010.1.2.3/08", Some("10.0.0.0/8")),
            ("::ffff:10.1.2.3/112", Some("10.1.0.0/16")),
            ("fd00::1/64", Some("fd00::/64")),
            ("10.0.0.0/33", None),
            ("10.0.0.0", None),
        ] {
            assert_eq!(
                parse_cidr(text).map(|net| net.to_string()).as_deref(),
                expected,
                "{text}"
            );
        }
    }
}
