//! Finding the devices on which another program handles packets with tc.
//!
//! Such a program would see the backend's address one way and the Service's the other.
//! So the tc path opens no flow there, and conntrack serves the pod. The fast path would skip it.

use std::collections::BTreeSet;
use std::io;

use super::{Direction, Hook, clsact};
use crate::datapath::sys::{self, Target};
use crate::network::netlink::Netlink;

/// The devices that have an `ingress` qdisc, or a tc filter that isn't ours.
pub fn with_foreign_filters(netlink: &mut Netlink) -> io::Result<BTreeSet<u32>> {
    let mut found = BTreeSet::new();
    for (device, kind) in clsact::qdiscs(netlink)? {
        let mut is_foreign = kind == "ingress";
        if kind == "clsact" {
            for direction in Direction::BOTH {
                let filters = clsact::filters(netlink, device, direction)?;
                is_foreign |= filters.iter().any(|filter| !filter.is_ours);
            }
        }
        found.extend(is_foreign.then_some(device));
    }
    Ok(found)
}

/// Whether either side of a device has more tcx links than `ours`.
pub fn has_foreign_link(device: u32, ours: usize) -> bool {
    Direction::BOTH.into_iter().any(|direction| {
        let hook = Hook::Device(device, direction).attach_type();
        sys::attached_programs(Target::Device(device), hook).is_ok_and(|ids| ids.len() > ours)
    })
}
