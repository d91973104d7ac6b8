//! The link layer of a pod's device.

use network_types::eth::{EthHdr, EtherType};

pub const IP_START: u32 = EthHdr::LEN as u32;
pub const IPV4: u32 = EtherType::Ipv4 as u32;
pub const IPV6: u32 = EtherType::Ipv6 as u32;

/// Which way a frame is going.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    FromPod,
    ToPod,
}

word!(
    Direction,
    |direction| direction as u32,
    |word| if word == 0 {
        Self::FromPod
    } else {
        Self::ToPod
    }
);
