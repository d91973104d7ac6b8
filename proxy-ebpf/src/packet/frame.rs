//! The link layer, and the two ways between a device and the node's own stack.

use network_types::eth::{EthHdr, EtherType};
use proxy_common::node::LOOPBACK_INDEX;

use crate::sys::route::NextHop;
use crate::sys::skb::{Skb, Verdict};

pub const ETHERNET_LEN: u32 = EthHdr::LEN as u32;
pub const IPV4: u32 = EtherType::Ipv4 as u32;
pub const IPV6: u32 = EtherType::Ipv6 as u32;

pub type Mac = [u8; 6];

#[derive(Clone, Copy)]
pub enum Framing {
    Ethernet,
    /// The IP header comes first, as on tun and WireGuard devices.
    Bare,
}

impl Framing {
    #[inline(always)]
    pub const fn header_len(self) -> u32 {
        match self {
            Self::Ethernet => ETHERNET_LEN,
            Self::Bare => 0,
        }
    }
}

/// A bounced frame is told from other loopback traffic, whose addresses are all
/// zeros, by a source address that starts with these bytes.
const BOUNCE_MARK: u16 = u16::from_ne_bytes([0x02, 0xeb]);

/// What the source address of a bounced frame carries.
pub struct Bounced {
    /// If not zero, this is a copy of a datagram whose first `cut` bytes of
    /// payload have been sent already.
    pub cut: u16,
    /// The id of its fragments, if it was whole.
    pub id: u16,
}

#[inline(always)]
pub fn bounced(skb: Skb) -> Option<Bounced> {
    let [_, _, _, mark, cut, id]: [u16; 6] = bytemuck::cast(skb.peek::<3>(0)?);
    (mark == BOUNCE_MARK).then_some(Bounced { cut, id })
}

#[inline(always)]
pub fn mark_bounced(skb: Skb, Bounced { cut, id }: Bounced) -> Option<()> {
    skb.store(0, &[0, 0, 0, BOUNCE_MARK, cut, id, skb.ether_type() as u16])
}

#[inline(always)]
fn ensure_ethernet(skb: Skb, ip_start: u32) -> Option<()> {
    if ip_start == 0 {
        skb.prepend(ETHERNET_LEN)
    } else {
        Some(())
    }
}

subprogram!(
    /// Sends one of the node's own packets to loopback ingress. That sheds the
    /// route and the conntrack entry that it was given for the Service address.
    pub fn bounce(skb: Skb, ip_start: u32) -> Verdict {
        match ensure_ethernet(skb, ip_start)
            .and_then(|()| mark_bounced(skb, Bounced { cut: 0, id: 0 }))
        {
            Some(()) => skb.redirect_into(LOOPBACK_INDEX),
            None => Verdict::DROP,
        }
    }
);

subprogram!(
    /// Hands a packet to the node's own sockets, whatever its source address.
    pub fn deliver_to_host(skb: Skb, ip_start: u32) -> Verdict {
        match ensure_ethernet(skb, ip_start).and_then(|()| skb.mark_for_device()) {
            Some(()) => NextHop::HOST.send(),
            None => Verdict::DROP,
        }
    }
);

/// Sends a packet back out of the device that it came in by.
#[inline(always)]
pub fn turn_back(skb: Skb, ip_start: u32) -> Option<Verdict> {
    if ip_start != 0 {
        let [destination, source] = skb.load::<[Mac; 2]>(0)?;
        skb.store(0, &[source, destination])?;
    }
    Some(skb.redirect_out_of(skb.device()))
}
