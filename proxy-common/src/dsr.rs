//! Direct server return: a client's packet goes to its backend's node unchanged, inside UDP.

use bytemuck::{Pod, Zeroable, cast};

use crate::checksum::Sum;
use crate::net::{Ip, TCP, UDP};
use crate::service::Backend;
use crate::time::{Moment, SECOND};

/// The tunnel's destination port. Nodes of every release must agree on it.
pub const TUNNEL_PORT: u16 = 6479;
/// The `priority` of the tunnel's packets, by which a node tells them from a pod's imitation.
pub const TUNNEL_PRIORITY: u32 = 0xeb9f_d500;
/// The capacity of `nodes`, and half that of `node_ips`.
pub const MOST_NODES: usize = 1 << 13;
/// The capacity of `dsr_flows`.
pub const MOST_DSR_FLOWS: usize = 1 << 17;

stored! { 32,
    /// Value of `nodes`. An address that the node lacks is all zeros.
    pub struct NodeIps {
        pub v4: Ip,
        pub v6: Ip,
    }
}

stored! { 32,
    /// Value of `dsr_flows`. It keeps a flow with its backend when the hash would now pick another.
    pub struct DsrFlow {
        /// Its node is this one if this node's conntrack has the flow, wherever the backend is.
        pub backend: Backend,
        pub expires: Moment,
        pub is_closing: u32,
    }
}

impl DsrFlow {
    const LONGEST: u32 = 3600 * SECOND;

    /// How long an entry outlasts a packet.
    #[inline(always)]
    pub const fn lifetime(protocol: u8, is_established: bool) -> u32 {
        match (protocol, is_established) {
            (TCP, true) => Self::LONGEST,
            (TCP, false) => 10 * SECOND,
            _ => 30 * SECOND,
        }
    }

    #[inline(always)]
    pub const fn is_live(&self, now: Moment) -> bool {
        now.is_before(self.expires, Self::LONGEST + SECOND)
    }
}

/// The outer headers of one flow's packets.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Tunnel {
    pub source: Ip,
    pub destination: Ip,
    /// It differs from flow to flow, so that routers and network cards spread them.
    pub source_port: u16,
    pub _pad: [u8; 6],
}

impl Tunnel {
    const HOP_LIMIT: u8 = 64;
    const UDP_LEN: u32 = 8;

    /// The bytes that it adds to a packet.
    #[inline(always)]
    pub const fn overhead(is_v4: bool) -> u32 {
        Self::UDP_LEN + if is_v4 { 20 } else { 40 }
    }

    /// An aggregate of segments can be too long for a length field. Each gets its own later.
    #[inline(always)]
    fn length(len: u32) -> u16 {
        (len.min(u16::MAX.into()) as u16).to_be()
    }

    /// There is no checksum, since the inner packet has its own.
    #[inline(always)]
    fn udp(&self, inner_len: u32) -> [u32; 2] {
        [
            cast([self.source_port.to_be(), TUNNEL_PORT.to_be()]),
            cast([Self::length(inner_len + Self::UDP_LEN), 0]),
        ]
    }

    #[inline(always)]
    pub fn v4_headers(&self, inner_len: u32) -> [u32; 7] {
        const DONT_FRAGMENT: u32 = u32::from_ne_bytes([0, 0, 0x40, 0]);
        let len = Self::length(inner_len + Self::overhead(true));
        let first = cast([u16::from_ne_bytes([0x45, 0]), len]);
        let hops_and_protocol = u16::from_ne_bytes([Self::HOP_LIMIT, UDP]);
        let (source, destination) = (self.source.v4(), self.destination.v4());
        let sum = Sum::default().with(first).with(DONT_FRAGMENT);
        let sum = (sum.with(hops_and_protocol.into()).with(source)).with(destination);
        let third = cast([hops_and_protocol, sum.checksum()]);
        let [ports, udp_len] = self.udp(inner_len);
        [
            first,
            DONT_FRAGMENT,
            third,
            source,
            destination,
            ports,
            udp_len,
        ]
    }

    #[inline(always)]
    pub fn v6_headers(&self, inner_len: u32) -> [u32; 12] {
        const VERSION: u32 = u32::from_ne_bytes([0x60, 0, 0, 0]);
        let len = Self::length(inner_len + Self::UDP_LEN);
        let second = cast([len, u16::from_ne_bytes([UDP, Self::HOP_LIMIT])]);
        let ([a, b, c, d], [e, f, g, h]) = (self.source.words(), self.destination.words());
        let [ports, udp_len] = self.udp(inner_len);
        [VERSION, second, a, b, c, d, e, f, g, h, ports, udp_len]
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn the_ipv4_headers_are_as_they_go_on_the_wire() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap().into();
        let tunnel = Tunnel {
            source: ip("192.168.0.1"),
            destination: ip("192.168.0.199"),
            source_port: 0xc001,
            ..Tunnel::default()
        };
        let expected = [
            [0x45, 0, 0, 0x73],
            [0, 0, 0x40, 0],
            [0x40, 0x11, 0xb8, 0x61],
            [192, 168, 0, 1],
            [192, 168, 0, 199],
            [0xc0, 0x01, 0x19, 0x4f],
            [0, 0x5f, 0, 0],
        ];
        assert_eq!(tunnel.v4_headers(87).map(u32::to_ne_bytes), expected);
    }
}
