//! The link layer of a device.

use network_types::eth::EtherType;

use crate::sys::skb::Skb;

pub const IP_START: u32 = Skb::LINK_HEADER_LEN;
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
