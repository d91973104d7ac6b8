//! Listing the node's devices and addresses.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage::{GetAddress, GetLink};
use netlink_packet_route::address::{
    AddressHeader, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{
    LinkAttribute, LinkExtentMask, LinkHeader, LinkLayerType, LinkMessage,
};

use super::netlink::{Netlink, attribute, number, text};
use super::{Address, Link, Network};

impl Network {
    pub fn read(netlink: &mut Netlink) -> io::Result<Self> {
        let mut query = LinkMessage::default();
        query
            .attributes
            .push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        let mut links: Vec<_> = netlink
            .dump(&GetLink(query))?
            .iter()
            .filter_map(|payload| link(payload))
            .collect();
        links.sort_by_key(|link| link.index);
        let addresses = netlink
            .dump(&GetAddress(AddressMessage::default()))?
            .iter()
            .filter_map(|payload| address(payload))
            .collect();
        Ok(Self { links, addresses })
    }
}

fn link(payload: &[u8]) -> Option<Link> {
    const VXLAN_EXTERNAL: u16 = 25;
    let header = LinkHeader::parse(payload).ok()?;
    let attributes = payload.get(size_of::<libc::ifinfomsg>()..)?;
    let info = attribute(attributes, libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = text(info, libc::IFLA_INFO_KIND).unwrap_or_default();
    let external =
        attribute(info, libc::IFLA_INFO_DATA).and_then(|data| attribute(data, VXLAN_EXTERNAL));
    Some(Link {
        index: header.index,
        name: text(attributes, libc::IFLA_IFNAME)?,
        is_external: kind == "vxlan" && external == Some(&[1]),
        kind,
        qdisc: text(attributes, libc::IFLA_QDISC).unwrap_or_default(),
        mac: attribute(attributes, libc::IFLA_ADDRESS)
            .filter(|_| header.link_layer_type == LinkLayerType::Ether)
            .and_then(|mac| mac.try_into().ok()),
        controller: number(attributes, libc::IFLA_MASTER),
        peer_netns: number(attributes, libc::IFLA_LINK_NETNSID).map(u32::cast_signed),
    })
}

fn address(payload: &[u8]) -> Option<Address> {
    const HEADER_LEN: usize = 8;
    let header = AddressHeader::parse(payload).ok()?;
    let attributes = payload.get(HEADER_LEN..)?;
    // On a point-to-point link, IFA_ADDRESS is the far end's.
    let bytes = attribute(attributes, libc::IFA_LOCAL)
        .or_else(|| attribute(attributes, libc::IFA_ADDRESS))?;
    let ip = <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()?;
    let unsettled = AddressHeaderFlags::Secondary
        | AddressHeaderFlags::Tentative
        | AddressHeaderFlags::Dadfailed;
    let is_deprecated = ip.is_ipv6() && header.flags.contains(AddressHeaderFlags::Deprecated);
    Some(Address {
        device: header.index,
        ip,
        has_subnet: usize::from(header.prefix_len) < bytes.len() * 8,
        is_source: header.scope == AddressScope::Universe
            && !header.flags.intersects(unsettled)
            && !is_deprecated,
    })
}
