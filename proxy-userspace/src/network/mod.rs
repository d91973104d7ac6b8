//! The node's devices and addresses, and what the kernel programs need to know of them.

pub mod netlink;
mod read;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use proxy_common::node::{Device, LOOPBACK_INDEX};

use crate::config::DetectLocal;
use crate::model::Family;

/// kube-proxy's IPVS mode binds every Service address to this device.
pub const IPVS_DEVICE: &str = "kube-ipvs0";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// In order of index.
    pub links: Vec<Link>,
    /// In the kernel's order, which puts a device's primary address first.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `veth` or `bridge`. Empty for hardware.
    pub kind: String,
    /// `None` for a link layer that the programs can't read.
    pub framing: Option<Framing>,
    /// The bridge or bond that this is a port of.
    pub controller: Option<u32>,
    pub peer_netns: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    /// There is no link header.
    Bare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub device: u32,
    pub ip: IpAddr,
    /// It is global and settled, so that traffic can be masqueraded to it.
    pub is_source: bool,
    /// Other addresses are on its link.
    pub has_subnet: bool,
}

impl Link {
    /// What a macvlan sends meets its parent's hook. What it receives is not
    /// addressed to its parent, so that needs a hook of its own.
    pub fn is_hooked_on_egress(&self) -> bool {
        self.kind != "macvlan"
    }
}

impl Network {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links
            .binary_search_by_key(&index, |link| link.index)
            .ok()
            .map(|at| &self.links[at])
    }

    /// The devices to attach to. Of stacked devices only one layer is chosen, so
    /// that a packet meets the programs once on its way in and once on its way out.
    pub fn hooked(&self) -> impl Iterator<Item = (&Link, Framing)> {
        const UNHOOKED_KINDS: [&str; 6] = ["bridge", "vrf", "ipvlan", "ifb", "dummy", "nlmon"];
        self.links.iter().filter_map(|link| {
            let controller = link.controller.and_then(|index| self.link(index));
            // An Open vSwitch internal port is the node's own end of the switch.
            let is_beneath_another = controller
                .is_some_and(|above| !matches!(&*above.kind, "bridge" | "vrf"))
                && link.kind != "openvswitch";
            (!is_beneath_another && !UNHOOKED_KINDS.contains(&&*link.kind))
                .then_some((link, link.framing?))
        })
    }

    /// The entry of the `devices` map for `link`.
    pub fn device(&self, link: &Link, detect: &DetectLocal) -> Device {
        let bridge = link
            .controller
            .and_then(|index| self.link(index))
            .filter(|above| above.kind == "bridge");
        let routed = bridge.unwrap_or(link);
        let leads_to_pods = match detect {
            DetectLocal::BridgeInterface(name) => routed.name == *name,
            DetectLocal::InterfaceNamePrefix(prefix) => routed.name.starts_with(prefix),
            DetectLocal::ClusterCidr | DetectLocal::NodeCidr => false,
        };
        Device {
            source_v4: self.masquerade_address(routed.index, Family::V4).into(),
            source_v6: self.masquerade_address(routed.index, Family::V6).into(),
            bridge: bridge.map_or(0, |bridge| bridge.index),
            peer_netns: link
                .peer_netns
                .filter(|_| link.index != LOOPBACK_INDEX)
                .unwrap_or(Device::NO_PEER),
            leads_to_pods: leads_to_pods.into(),
            is_uplink: (bridge.is_none() && self.is_uplink(link)).into(),
            _pad: [0; 6],
        }
    }

    /// A node that is itself a container has a veth for an uplink, told by its subnet.
    fn is_uplink(&self, link: &Link) -> bool {
        let has_subnet = |address: &Address| {
            address.device == link.index && address.is_source && address.has_subnet
        };
        match &*link.kind {
            "tun" | "netkit" => false,
            "veth" => self.addresses.iter().any(has_subnet),
            _ => true,
        }
    }

    /// As netfilter chooses it: the device's first address, or else any device's.
    fn masquerade_address(&self, device: u32, family: Family) -> IpAddr {
        let usable = self.addresses.iter().filter(|address| {
            address.is_source && Family::of(address.ip) == family && !self.is_ipvs(address)
        });
        usable
            .min_by_key(|address| (address.device != device, address.device))
            .map_or(family.unspecified(), |address| address.ip)
    }

    pub fn is_ipvs(&self, address: &Address) -> bool {
        self.link(address.device)
            .is_some_and(|link| link.name == IPVS_DEVICE)
    }
}
