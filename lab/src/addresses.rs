//! The address plan. Every cluster uses the same one, since clusters never meet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU32, Ordering};

/// Holds every pod address.
pub const CLUSTER_CIDRS: [&str; 2] = ["10.240.0.0/12", "fd00:10::/48"];
/// Holds every ClusterIP.
pub const SERVICE_CIDRS: [&str; 2] = ["10.96.0.0/16", "fd00:96::/112"];
/// The nodes' default gateway, which forwards nothing. The API server listens here.
pub const GATEWAY: Ips = underlay(1);

/// As many nodes as `CLUSTER_CIDRS` can hold.
pub(crate) const MAX_NODES: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// A v4-mapped address counts as IPv4.
    pub fn of(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    /// The name that the Kubernetes API uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// One address of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ips {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Ips {
    pub fn of(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::BOTH.map(|family| self.of(family))
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        self.both().contains(&ip.to_canonical())
    }

    /// The two CIDRs that hold just these addresses.
    pub fn cidrs(self) -> [String; 2] {
        [format!("{}/32", self.v4), format!("{}/128", self.v6)]
    }
}

const fn numbered(v4: [u8; 2], v6: [u16; 4], number: u16) -> Ips {
    let [high, low] = number.to_be_bytes();
    Ips {
        v4: Ipv4Addr::new(v4[0], v4[1], high, low),
        v6: Ipv6Addr::new(v6[0], v6[1], v6[2], v6[3], 0, 0, 0, number),
    }
}

/// An address in the /16 and /64 that nodes and outside clients share.
pub(crate) const fn underlay(number: u16) -> Ips {
    numbered([192, 168], [0xfd00, 0x192, 0, 0], number)
}

pub(crate) fn node(index: u8) -> Ips {
    underlay(10 + u16::from(index))
}

/// An address in a node's pod /16 and /64. Number 0 is the network, and 1 its bridge.
pub(crate) fn pod(node: u8, number: u16) -> Ips {
    numbered([10, 240 + node], [0xfd00, 0x10, 0, node.into()], number)
}

pub(crate) fn pod_cidrs(node: u8) -> [String; 2] {
    let Ips { v4, v6 } = pod(node, 0);
    [format!("{v4}/16"), format!("{v6}/64")]
}

/// An address on the private link behind a pod.
pub(crate) fn guest(number: u16) -> Ips {
    numbered([172, 16], [0xfd00, 0x172, 0, 0], number)
}

pub(crate) fn cluster_ip(number: u16) -> Ips {
    numbered([10, 96], [0xfd00, 0x96, 0, 0], number)
}

/// An externalIP or load balancer address, from the ranges reserved for tests and documents.
pub(crate) fn external(number: u16) -> Ips {
    numbered([198, 18], [0x2001, 0xdb8, 0, 0], number)
}

/// Hands out a range's numbers in turn, and starts again only at its end. So what one scenario
/// gave up is not the next one's a moment later, when the first checks that it no longer answers.
pub(crate) struct Sequence {
    first: u16,
    length: u32,
    taken: AtomicU32,
}

impl Sequence {
    pub(crate) const fn new(first: u16, last: u16) -> Self {
        Self {
            first,
            length: (last - first) as u32 + 1,
            taken: AtomicU32::new(0),
        }
    }

    pub(crate) fn next(&self) -> u16 {
        self.first + (self.taken.fetch_add(1, Ordering::Relaxed) % self.length) as u16
    }
}
