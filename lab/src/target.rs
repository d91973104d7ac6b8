//! The addresses and ports that a client connects to.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::{Add, Deref};

use anyhow::{Result, ensure};

use crate::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    /// Needs a kernel with SCTP, such as a guest's.
    Sctp,
}

impl Protocol {
    /// The name that the Kubernetes API uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl Target {
    pub fn family(&self) -> Family {
        Family::of(self.address.ip())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol.name())
    }
}

/// Targets that should all behave alike, such as one port in both families and protocols.
/// `+` joins two sets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Targets(Vec<Target>);

impl Targets {
    /// `port` of each address, over TCP and UDP.
    pub fn new(ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Self {
        let addresses = ips.into_iter().map(|ip| SocketAddr::new(ip, port));
        addresses
            .flat_map(|address| {
                [Protocol::Tcp, Protocol::Udp].map(|protocol| Target { protocol, address })
            })
            .collect()
    }

    pub fn filter(&self, keep: impl Fn(&Target) -> bool) -> Self {
        self.into_iter().filter(keep).collect()
    }

    pub fn tcp(&self) -> Self {
        self.filter(|target| target.protocol == Protocol::Tcp)
    }

    pub fn udp(&self) -> Self {
        self.filter(|target| target.protocol == Protocol::Udp)
    }

    /// The addresses of the TCP targets, with SCTP as the protocol.
    pub fn over_sctp(&self) -> Self {
        let protocol = Protocol::Sctp;
        let targets = self.tcp().into_iter();
        targets
            .map(|target| Target { protocol, ..target })
            .collect()
    }

    pub fn v4(&self) -> Self {
        self.filter(|target| target.family() == Family::V4)
    }

    pub fn v6(&self) -> Self {
        self.filter(|target| target.family() == Family::V6)
    }

    /// The IPv4 targets as `::ffff:a.b.c.d`, which an IPv6 socket connects to.
    pub fn v4_mapped(&self) -> Self {
        let mapped = self.into_iter().filter_map(|mut target| {
            let IpAddr::V4(ip) = target.address.ip() else {
                return None;
            };
            target.address.set_ip(ip.to_ipv6_mapped().into());
            Some(target)
        });
        mapped.collect()
    }

    /// A check over no targets would pass without having checked anything.
    pub(crate) fn not_empty(self) -> Result<Self> {
        ensure!(!self.is_empty(), "there is no target to connect to");
        Ok(self)
    }
}

impl Deref for Targets {
    type Target = [Target];

    fn deref(&self) -> &[Target] {
        &self.0
    }
}

impl Add for Targets {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        self.into_iter().chain(more).collect()
    }
}

impl From<Target> for Targets {
    fn from(target: Target) -> Self {
        Self(vec![target])
    }
}

impl From<&Targets> for Targets {
    fn from(targets: &Targets) -> Self {
        targets.clone()
    }
}

impl FromIterator<Target> for Targets {
    fn from_iter<I: IntoIterator<Item = Target>>(targets: I) -> Self {
        Self(targets.into_iter().collect())
    }
}

impl IntoIterator for Targets {
    type Item = Target;
    type IntoIter = std::vec::IntoIter<Target>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Targets {
    type Item = Target;
    type IntoIter = std::iter::Copied<std::slice::Iter<'a, Target>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter().copied()
    }
}
