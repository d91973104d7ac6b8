//! What kube-proxy's IPVS mode has left on the node.

use anyhow::Result;

use super::finding::Finding;
use crate::cli::devices::Devices;
use crate::cli::output::some_of;
use crate::datapath::ipvs::{addresses, table};

pub fn leftovers() -> Result<Finding> {
    let mut devices = Devices::read()?;
    let (network, servers) = (&devices.network, table::count_virtual_servers()?);
    if let Some(device) = network.ipvs_device() {
        let bound = (network.addresses.iter()).filter(|address| address.device == device);
        return Ok(Finding::warn(
            format!(
                "kube-proxy's IPVS mode has {} addresses on this device, {servers} virtual servers and {} connections",
                bound.count(),
                table::connections()?.len()
            ),
            "once the agent serves and kube-proxy has stopped, run `ebpf-proxy leave-ipvs`. Run `kube-proxy --cleanup` only after that: it breaks IPVS's connections",
        ));
    }
    if servers > 0 {
        return Ok(Finding::warn(
            format!("absent, but IPVS has {servers} virtual servers"),
            "if they are kube-proxy's, they may still serve a deleted Service's NodePort: run `kube-proxy --cleanup`",
        ));
    }
    let kept = addresses::kept(&mut devices.netlink)?;
    Ok(if !kept.unused.is_empty() {
        Finding::warn(
            format!(
                "absent, but local routes that no socket needs are left for {}",
                some_of(&kept.unused)
            ),
            "run `ebpf-proxy leave-ipvs` again",
        )
    } else if !kept.in_use.is_empty() {
        Finding::ok(format!(
            "absent; sockets from IPVS's time keep local routes for {}",
            some_of(&kept.in_use)
        ))
    } else {
        Finding::ok("absent")
    })
}
