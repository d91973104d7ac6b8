//! The address plan.

use std::net::{IpAddr, SocketAddr};

use super::{Kind, Packet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Net {
    V4,
    V6,
}

/// One of the node's devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Pod,
    Uplink,
}

impl Port {
    pub const ALL: [Self; 2] = [Self::Pod, Self::Uplink];

    pub fn name(self) -> &'static str {
        ["pod", "uplink"][self as usize]
    }

    /// The device behind which `address` lies.
    pub fn towards(address: SocketAddr) -> Self {
        match address.ip() {
            IpAddr::V4(ip) if ip.octets()[1] == 244 => Self::Pod,
            IpAddr::V6(ip) if ip.segments()[1] == 244 => Self::Pod,
            _ => Self::Uplink,
        }
    }
}

impl Net {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn at(self, subnet: u8, host: u8, port: u16) -> SocketAddr {
        let v6 = [0xfd00, subnet.into(), 0, 0, 0, 0, 0, host.into()];
        SocketAddr::new(self.pick([10, subnet, 0, host].into(), v6.into()), port)
    }

    pub fn any(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.pick([0_u8; 4].into(), [0_u8; 16].into()), port)
    }

    pub fn pod(self, port: u16) -> SocketAddr {
        self.at(244, 5, port)
    }

    /// The node's address on its pods' device.
    pub fn pod_gateway(self, port: u16) -> SocketAddr {
        self.at(244, 1, port)
    }

    pub fn router(self) -> SocketAddr {
        self.at(1, 1, 0)
    }

    /// The node's address on its uplink.
    pub fn node(self, port: u16) -> SocketAddr {
        self.at(1, 10, port)
    }

    pub fn cluster_ip(self) -> SocketAddr {
        self.at(96, 10, 80)
    }

    pub fn node_port(self) -> SocketAddr {
        self.node(30_080)
    }

    /// A backend on another node.
    pub fn backend(self, number: u8) -> SocketAddr {
        self.at(245, number, 8080)
    }

    /// A pod's first packet to the ClusterIP.
    pub fn request(self, kind: Kind, port: u16) -> Packet {
        Packet::first(kind, self.pod(port), self.cluster_ip())
    }

    pub fn header_len(self) -> usize {
        self.pick(20, 40)
    }
}
