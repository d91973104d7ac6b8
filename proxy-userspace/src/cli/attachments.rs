//! What is attached to the hooks that the proxy uses, whoever put it there.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Result, ensure};

use super::catalog;
use crate::datapath::attach::{self, Direction, Hook, clsact};
use crate::datapath::sys::{self, LinkState};
use crate::datapath::{Maps, Program};
use crate::model::Printable;
use crate::network::Network;
use crate::network::netlink::Netlink;

pub const SOCKET_PROGRAMS: [Program; 5] = [
    Program::Connect4,
    Program::Connect6,
    Program::Peer4,
    Program::Peer6,
    Program::Release,
];

/// Our link on `hook`, if it is pinned and attached.
pub fn our_link(pin_dir: &Path, hook: Hook) -> Option<LinkState> {
    let link = sys::open_pin(&pin_dir.join("links").join(hook.name())).ok()?;
    sys::link_state(link.as_fd())
        .ok()
        .filter(|state| state.target != 0)
}

/// The node's devices, seen from the namespace that this process is in.
pub struct Devices {
    pub netlink: Netlink,
    pub network: Network,
}

/// One side of a device that the proxy attaches to.
pub struct DeviceHook {
    pub hook: Hook,
    /// Such as `eth0 ingress`.
    pub name: String,
    /// `tcx` or `clsact`, if ours is there.
    pub attached_by: Option<&'static str>,
    pub filters: Vec<clsact::Filter>,
}

impl Devices {
    pub fn read() -> Result<Self> {
        let mut netlink = Netlink::open()?;
        let network = Network::read(&mut netlink)?;
        Ok(Self { netlink, network })
    }

    /// Fails in any network namespace but the one that `maps` serve: its devices are others.
    pub fn of_node(maps: &Maps) -> Result<Self> {
        ensure!(
            catalog::settings(maps)?.host_netns_cookie == sys::netns_cookie()?,
            "this is not the network namespace that the agent serves"
        );
        Self::read()
    }

    pub fn name(&self, index: u32) -> String {
        let link = self.network.link(index);
        link.map_or(format!("device {index}"), |link| {
            Printable(&link.name).to_string()
        })
    }

    pub fn hooks(&mut self, pin_dir: &Path) -> Result<Vec<DeviceHook>> {
        let mut found = Vec::new();
        for (hook, _) in self
            .network
            .pod_devices()
            .flat_map(|link| attach::device_programs(link.index))
        {
            let Hook::Device(index, direction) = hook else {
                continue;
            };
            let filters = clsact::filters(&mut self.netlink, index, direction)?;
            let attached_by = match our_link(pin_dir, hook) {
                Some(_) => Some("tcx"),
                None => filters
                    .iter()
                    .any(|filter| filter.is_ours)
                    .then_some("clsact"),
            };
            let side = if direction == Direction::Ingress {
                "ingress"
            } else {
                "egress"
            };
            found.push(DeviceHook {
                hook,
                name: format!("{} {side}", self.name(index)),
                attached_by,
                filters,
            });
        }
        Ok(found)
    }
}
