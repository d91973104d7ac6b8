//! The node's devices and addresses, and what the kernel programs need to know of them.

pub mod abilities;
pub mod netlink;
mod read;
pub mod route;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use proxy_common::node::Device;

use crate::config::DetectLocal;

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
    /// `None` unless it is an Ethernet device.
    pub mac: Option<[u8; 6]>,
    /// The bridge or bond that this is a port of.
    pub controller: Option<u32>,
    pub peer_netns: Option<i32>,
    /// The kind of its root qdisc.
    pub qdisc: String,
    /// It is a VXLAN device that takes each packet's destination from the packet's route.
    pub is_external: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub device: u32,
    pub ip: IpAddr,
    /// It is global and settled, so that traffic can be sent from it.
    pub is_source: bool,
    /// Other addresses are on its link.
    pub has_subnet: bool,
}

impl Network {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links
            .binary_search_by_key(&index, |link| link.index)
            .ok()
            .map(|at| &self.links[at])
    }

    /// The node's ends of its pods' devices, which are where the tc path works.
    pub fn pod_devices(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| {
            let leads_inward = match &*link.kind {
                "veth" | "netkit" => link.peer_netns.is_some(),
                "tun" => true,
                _ => false,
            };
            leads_inward
                && link.mac.is_some()
                && !self.has_subnet(link)
                && (link.controller.is_none() || self.bridge_of(link).is_some())
        })
    }

    /// The Ethernet devices by which the node's routes can lead to other machines.
    pub fn uplinks(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| {
            let leads_outward = match &*link.kind {
                "" | "bond" | "vlan" => true,
                "veth" => self.has_subnet(link),
                _ => false,
            };
            leads_outward && link.mac.is_some() && link.controller.is_none()
        })
    }

    /// The overlay devices that carry a frame wherever its Ethernet address says.
    pub fn overlays(&self) -> impl Iterator<Item = &Link> {
        (self.links.iter())
            .filter(|link| link.kind == "vxlan" && !link.is_external && link.controller.is_none())
    }

    pub fn bridge_of(&self, link: &Link) -> Option<&Link> {
        self.link(link.controller?)
            .filter(|above| above.kind == "bridge")
    }

    /// A node that is itself a container has a veth for an uplink, told by its subnet.
    fn has_subnet(&self, link: &Link) -> bool {
        (self.addresses.iter())
            .any(|address| address.device == link.index && address.is_source && address.has_subnet)
    }

    /// The entry of the `interfaces` map for `link`, as long as it takes no flows.
    pub fn device(&self, link: &Link, detect: &DetectLocal) -> Device {
        let bridge = self.bridge_of(link);
        let routed = bridge.unwrap_or(link);
        let leads_to_pods = match detect {
            DetectLocal::BridgeInterface(name) => routed.name == *name,
            DetectLocal::InterfaceNamePrefix(prefix) => routed.name.starts_with(prefix),
            DetectLocal::ClusterCidr | DetectLocal::NodeCidr => false,
        };
        Device {
            bridge: bridge.map_or(0, |bridge| bridge.index),
            peer_netns: link.peer_netns.unwrap_or(Device::NO_PEER),
            bridge_mac: bridge.and_then(|bridge| bridge.mac).unwrap_or_default(),
            leads_to_pods: leads_to_pods.into(),
            ..Device::default()
        }
    }

    /// The index of [`IPVS_DEVICE`].
    pub fn ipvs_device(&self) -> Option<u32> {
        let device = self.links.iter().find(|link| link.name == IPVS_DEVICE);
        device.map(|link| link.index)
    }

    pub fn is_ipvs(&self, address: &Address) -> bool {
        self.link(address.device)
            .is_some_and(|link| link.name == IPVS_DEVICE)
    }
}
