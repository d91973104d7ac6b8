//! Finding the pod devices on which another program handles packets with tc.
//!
//! Such a program would see the backend's address one way and the Service's the other.
//! So the tc path opens no flow there, and conntrack serves the pod.

use std::collections::BTreeSet;
use std::io;

use super::{Direction, Hook, clsact};
use crate::datapath::sys::{self, Target};
use crate::network::Network;
use crate::network::netlink::Netlink;

/// The pod devices that have an `ingress` qdisc, or a tc filter that isn't ours.
pub fn with_foreign_filters(netlink: &mut Netlink, network: &Network) -> io::Result<BTreeSet<u32>> {
    let mut found = BTreeSet::new();
    let pod_devices: BTreeSet<_> = network.pod_devices().map(|link| link.index).collect();
    for (device, kind) in clsact::qdiscs(netlink)? {
        let mut is_foreign = kind == "ingress";
        if kind == "clsact" && pod_devices.contains(&device) {
            for direction in Direction::BOTH {
                let filters = clsact::filters(netlink, device, direction)?;
                is_foreign |= filters.iter().any(|filter| !filter.is_ours);
            }
        }
        found.extend((is_foreign && pod_devices.contains(&device)).then_some(device));
    }
    Ok(found)
}

/// Whether a device that has our two tcx links has another as well.
pub fn has_foreign_link(device: u32) -> bool {
    Direction::BOTH.into_iter().any(|direction| {
        let hook = Hook::Device(device, direction).attach_type();
        sys::attached_programs(Target::Device(device), hook).is_ok_and(|ids| ids.len() > 1)
    })
}
