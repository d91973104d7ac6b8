//! What is attached to the hooks that the proxy uses, whoever put it there.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Result;

use super::devices::Devices;
use crate::datapath::attach::{Direction, Hook, clsact};
use crate::datapath::sys::{self, LinkState, Target};
use crate::datapath::{Maps, Program};

pub const SOCKET_PROGRAMS: [Program; 6] = [
    Program::Connect4,
    Program::Connect6,
    Program::Peer4,
    Program::Peer6,
    Program::Release,
    Program::Syn,
];

/// Our link on `hook`, if it is pinned and attached.
pub fn our_link(pin_dir: &Path, hook: Hook) -> Option<LinkState> {
    let link = sys::open_pin(&pin_dir.join("links").join(hook.name())).ok()?;
    sys::link_state(link.as_fd())
        .ok()
        .filter(|state| state.target != 0)
}

/// The node's end of a pod's device, where the tc path works.
pub struct PodDevice {
    pub index: u32,
    pub name: String,
    /// `ingress` and `egress`, each with `tcx` or `clsact` if our program is there.
    pub sides: Vec<(&'static str, Option<&'static str>)>,
    pub foreign: Vec<Foreign>,
}

/// Other software's tc state on a pod's device.
pub enum Foreign {
    Program(u32),
    /// A filter that runs no BPF program, by its kind.
    Filter(String),
    IngressQdisc,
}

impl PodDevice {
    pub fn all(devices: &mut Devices, pin_dir: &Path) -> Result<Vec<Self>> {
        let qdiscs = clsact::qdiscs(&mut devices.netlink)?;
        let mut found = Vec::new();
        for index in devices.network.pod_devices().map(|link| link.index) {
            let mut device = Self {
                index,
                name: devices.name(index),
                sides: Vec::new(),
                foreign: Vec::new(),
            };
            if qdiscs.contains(&(index, "ingress".into())) {
                device.foreign.push(Foreign::IngressQdisc);
            }
            for direction in Direction::BOTH {
                let filters = clsact::filters(&mut devices.netlink, index, direction)?;
                device.add_side(pin_dir, direction, filters);
            }
            found.push(device);
        }
        Ok(found)
    }

    fn add_side(&mut self, pin_dir: &Path, direction: Direction, filters: Vec<clsact::Filter>) {
        let hook = Hook::Device(self.index, direction);
        let linked = our_link(pin_dir, hook).map(|link| link.program_id);
        let attached_by = match linked {
            Some(_) => Some("tcx"),
            None => (filters.iter().any(|filter| filter.is_ours)).then_some("clsact"),
        };
        let side = match direction {
            Direction::Ingress => "ingress",
            Direction::Egress => "egress",
        };
        self.sides.push((side, attached_by));

        // The kernel may have no tcx, and the device may have gone since it was listed.
        let programs = sys::attached_programs(Target::Device(self.index), hook.attach_type());
        let programs = programs.into_iter().flatten();
        let others = programs.filter(|id| Some(*id) != linked);
        self.foreign.extend(others.map(Foreign::Program));
        let others = filters.into_iter().filter(|filter| !filter.is_ours);
        self.foreign.extend(
            others.map(|filter| {
                (filter.program).map_or(Foreign::Filter(filter.kind), Foreign::Program)
            }),
        );
    }

    /// Why the tc path opens no flow here although it is on, in words that follow the device's name.
    pub fn obstacle(&self, maps: &Maps) -> Result<Option<&'static str>> {
        let entry = maps.interfaces.get(&self.index)?;
        let is_attached = self.sides.iter().all(|(_, means)| means.is_some());
        if is_attached && entry.is_some_and(|entry| entry.takes_flows != 0) {
            return Ok(None);
        }
        Ok(Some(match self.foreign.first() {
            Some(Foreign::IngressQdisc) => "has an ingress qdisc",
            Some(_) => "has another tc program or filter",
            None => "has not been set up by the agent yet",
        }))
    }
}
