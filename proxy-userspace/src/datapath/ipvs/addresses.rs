//! Removing `kube-ipvs0`, though sockets of the node use its addresses.
//!
//! A socket that connects to an address of its own node gets that address as its source too,
//! and breaks once the address isn't local. So each such address is replaced by a local route,
//! which keeps those sockets working and gives new ones the node's own address.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelLink, DelRoute, GetRoute, NewRoute};
use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};
use proxy_common::node::LOOPBACK_INDEX;

use super::table::listing;
use crate::network::Network;
use crate::network::netlink::{Netlink, attribute};

/// Tells our routes from others.
const PROTOCOL: u8 = 235;
/// The kernel's own route for an address comes first.
const METRIC: u32 = 1024;

fn local_route(ip: IpAddr) -> RouteMessage {
    let mut route = RouteMessage::default();
    let header = &mut route.header;
    (header.address_family, header.destination_prefix_length) = match ip {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    (header.table, header.protocol) = (libc::RT_TABLE_LOCAL, PROTOCOL.into());
    (header.kind, header.scope) = (RouteType::Local, RouteScope::Host);
    route.attributes = vec![
        RouteAttribute::Destination(ip.into()),
        RouteAttribute::Oif(LOOPBACK_INDEX),
        RouteAttribute::Priority(METRIC),
    ];
    route
}

/// Every address gets a route, since a socket may take any of them until the device has gone.
pub(super) fn remove_device(netlink: &mut Netlink) -> io::Result<()> {
    let network = Network::read(netlink)?;
    let Some(device) = network.ipvs_device() else {
        return Ok(());
    };
    let (bound, mut own): (Vec<_>, Vec<_>) =
        (network.addresses.iter().copied()).partition(|address| address.device == device);
    own.retain(|address| address.is_source);
    own.sort_by_key(|address| !address.has_subnet);
    for address in bound {
        let source = own
            .iter()
            .find(|own| own.ip.is_ipv4() == address.ip.is_ipv4());
        let mut route = local_route(address.ip);
        (route.attributes).extend(source.map(|own| RouteAttribute::PrefSource(own.ip.into())));
        match netlink.request(NewRoute(route), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    let mut link = LinkMessage::default();
    link.header.index = device;
    netlink.request(DelLink(link), 0)
}

/// The addresses that have a route of ours.
pub struct Kept {
    pub in_use: Vec<IpAddr>,
    pub unused: Vec<IpAddr>,
}

pub fn kept(netlink: &mut Netlink) -> io::Result<Kept> {
    let routes = netlink.dump(&GetRoute(RouteMessage::default()))?;
    let mut sources = BTreeSet::new();
    for name in ["tcp", "tcp6", "udp", "udp6"] {
        sources.extend(listing(name)?.lines().filter_map(socket_source));
    }
    let (in_use, unused) = (routes.iter().filter_map(|route| destination_if_ours(route)))
        .partition(|ip| sources.contains(ip));
    Ok(Kept { in_use, unused })
}

/// Returns how many are still in use.
pub(super) fn release_unused(netlink: &mut Netlink) -> io::Result<usize> {
    let Kept { in_use, unused } = kept(netlink)?;
    release(netlink, unused)?;
    Ok(in_use.len())
}

pub(super) fn release_all(netlink: &mut Netlink) -> io::Result<()> {
    let Kept { in_use, unused } = kept(netlink)?;
    release(netlink, [in_use, unused].concat())
}

fn release(netlink: &mut Netlink, addresses: Vec<IpAddr>) -> io::Result<()> {
    (addresses.into_iter()).try_for_each(|ip| netlink.request(DelRoute(local_route(ip)), 0))
}

fn destination_if_ours(route: &[u8]) -> Option<IpAddr> {
    // This is `rtmsg`.
    let ([_, _, _, _, table, protocol, _, kind, ..], attributes) =
        route.split_first_chunk::<12>()?;
    ((*table, *protocol, *kind) == (libc::RT_TABLE_LOCAL, PROTOCOL, libc::RTN_LOCAL))
        .then(|| address(attribute(attributes, libc::RTA_DST)?))?
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

/// The kernel prints an address as 32-bit words, in this machine's byte order.
fn socket_source(line: &str) -> Option<IpAddr> {
    let (digits, _port) = line.split_whitespace().nth(1)?.split_once(':')?;
    let mut bytes = Vec::new();
    for word in digits.as_bytes().chunks(8) {
        bytes.extend(
            u32::from_str_radix(str::from_utf8(word).ok()?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    Some(address(&bytes)?.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn a_sockets_source_is_read_in_each_form() {
        let lines = "  sl  local_address rem_address   st
            0: 0A00600A:9C40 0A00600A:0050 01
            1: 960000FD00000000000000000A000000:9C40 960000FD00000000000000000A000000:0050 01
            2: 0000000000000000FFFF00000B00600A:9C40 0000000000000000FFFF00000B00600A:0050 01";
        let sources = lines
            .lines()
            .filter_map(socket_source)
            .map(|ip| ip.to_string());
        assert_eq!(
            Vec::from_iter(sources),
            ["10.96.0.10", "fd00:96::a", "10.96.0.11"]
        );
    }
}
