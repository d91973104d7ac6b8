//! The node's devices, and which of them an address is behind.

use std::net::IpAddr;

use anyhow::Result;

use crate::datapath::Maps;
use crate::model::Printable;
use crate::network::netlink::Netlink;
use crate::network::{Network, route};

/// The devices of the network namespace that this process is in.
pub struct Devices {
    pub netlink: Netlink,
    pub network: Network,
}

impl Devices {
    pub fn read() -> Result<Self> {
        let mut netlink = Netlink::open()?;
        let network = Network::read(&mut netlink)?;
        Ok(Self { netlink, network })
    }

    pub fn of_node(maps: &Maps) -> Result<Self> {
        maps.require_node_namespace()?;
        Self::read()
    }

    pub fn name(&self, index: u32) -> String {
        let link = self.network.link(index);
        link.map_or(format!("device {index}"), |link| {
            Printable(&link.name).to_string()
        })
    }

    pub fn route_to(&mut self, ip: IpAddr) -> Option<u32> {
        route::lookup(&mut self.netlink, ip).map(|route| route.device)
    }

    /// The device that `ip` is routed to, if it is a pod of this node. Such a pod is on the
    /// link of a veth or bridge that isn't the node's way out.
    pub fn route_to_pod(&mut self, ip: IpAddr) -> Option<u32> {
        let route = route::lookup(&mut self.netlink, ip)?;
        let uplink = route::default(&mut self.netlink, ip);
        let kind = &*self.network.link(route.device)?.kind;
        let is_pod = !route.has_gateway
            && uplink.is_none_or(|uplink| uplink.device != route.device)
            && matches!(kind, "veth" | "netkit" | "bridge" | "openvswitch");
        is_pod.then_some(route.device)
    }

    /// The devices by which the packets of the pod at `ip` may arrive, given the one that it is
    /// routed to. A bridge that hasn't heard from the pod lately can't tell its ports apart.
    pub fn ports_to_pod(&mut self, routed: u32, ip: IpAddr) -> Vec<u32> {
        let links = self.network.links.iter();
        let ports: Vec<_> = links
            .filter(|link| link.controller == Some(routed))
            .map(|link| link.index)
            .collect();
        if ports.is_empty() {
            return vec![routed];
        }
        route::bridge_port(&mut self.netlink, routed, ip).map_or(ports, |port| vec![port])
    }
}
