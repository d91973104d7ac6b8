//! Asking the kernel how it would route an address. No packet is sent.

use std::net::IpAddr;

use netlink_packet_route::neighbour::NeighbourMessage;
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::netlink::{Netlink, attribute, number};

const RTA_VIA: u16 = 18;
const NDA_MASTER: u16 = 9;
/// The size of both `rtmsg` and `ndmsg`.
const HEADER_LEN: usize = 12;

pub struct Route {
    pub device: u32,
    pub has_gateway: bool,
    /// The address is one of the node's own.
    pub is_local: bool,
}

/// `None` if there is no route, or one that discards.
pub fn lookup(netlink: &mut Netlink, ip: IpAddr) -> Option<Route> {
    let mut query = RouteMessage::default();
    (
        query.header.address_family,
        query.header.destination_prefix_length,
    ) = match ip {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    query
        .attributes
        .push(RouteAttribute::Destination(ip.into()));
    let answer = netlink.get(&RouteNetlinkMessage::GetRoute(query)).ok()??;
    let attributes = answer.get(HEADER_LEN..)?;
    Some(Route {
        device: number(attributes, libc::RTA_OIF)?,
        has_gateway: [libc::RTA_GATEWAY, RTA_VIA]
            .iter()
            .any(|kind| attribute(attributes, *kind).is_some()),
        is_local: RouteHeader::parse(&answer).is_ok_and(|header| header.kind == RouteType::Local),
    })
}

/// The default route of `like`'s family: that of an address reserved for documentation.
pub fn default(netlink: &mut Netlink, like: IpAddr) -> Option<Route> {
    let nowhere = match like {
        IpAddr::V4(_) => IpAddr::from([203, 0, 113, 251]),
        IpAddr::V6(_) => IpAddr::from([0x2001, 0xdb8, 0xeb9f, 0, 0, 0, 0, 1]),
    };
    lookup(netlink, nowhere)
}

/// The port of `bridge` that `ip` is on, by the neighbour table and the bridge's own.
pub fn bridge_port(netlink: &mut Netlink, bridge: u32, ip: IpAddr) -> Option<u32> {
    let mut neighbours = |family| {
        let mut query = NeighbourMessage::default();
        query.header.family = family;
        let entries = netlink.dump(&RouteNetlinkMessage::GetNeighbour(query));
        entries.into_iter().flatten().filter_map(|entry| {
            let device = u32::from_ne_bytes(*entry.get(4..)?.first_chunk()?);
            Some((device, entry.get(HEADER_LEN..)?.to_vec()))
        })
    };
    let (family, octets) = match ip {
        IpAddr::V4(ip) => (AddressFamily::Inet, ip.octets().to_vec()),
        IpAddr::V6(ip) => (AddressFamily::Inet6, ip.octets().to_vec()),
    };
    let (_, neighbour) = neighbours(family).find(|(device, entry)| {
        *device == bridge && attribute(entry, libc::NDA_DST) == Some(&octets)
    })?;
    let mac = attribute(&neighbour, libc::NDA_LLADDR)?;
    let (port, _) = neighbours(AddressFamily::Bridge).find(|(_, entry)| {
        number(entry, NDA_MASTER) == Some(bridge) && attribute(entry, libc::NDA_LLADDR) == Some(mac)
    })?;
    Some(port)
}
