//! Other software on the hooks and devices that the proxy uses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::AsFd;

use anyhow::Result;

use super::finding::Finding;
use crate::cli::attachments::{self, Foreign, PodDevice, SOCKET_PROGRAMS};
use crate::cli::devices::Devices;
use crate::cli::output::some_of;
use crate::config::{Config, SocketLb};
use crate::datapath::attach::Hook;
use crate::datapath::cgroup::Cgroup;
use crate::datapath::sys::{self, Target};

/// The hooks or devices that each foreign program is on, by its name.
#[derive(Default)]
struct Places(BTreeMap<String, BTreeSet<String>>);

impl Places {
    fn add(&mut self, program: String, place: &str) {
        self.0.entry(program).or_default().insert(place.into());
    }

    fn describe(&self, heading: &str) -> Option<String> {
        let programs = self
            .0
            .iter()
            .map(|(name, places)| format!("{name} ({})", some_of(places)));
        (!self.0.is_empty()).then(|| format!("{heading}: {}", some_of(programs)))
    }
}

/// Only a cgroup program that runs first can do harm. The tc path steps aside for any other.
pub fn other_programs(config: &Config) -> Result<Finding> {
    let names: HashMap<_, _> = aya::programs::loaded_programs()
        .flatten()
        .map(|info| (info.id(), String::from_utf8_lossy(info.name()).into_owned()))
        .filter(|(_, name)| !name.is_empty())
        .collect();
    let name_of = |id| {
        names
            .get(&id)
            .cloned()
            .unwrap_or_else(|| format!("program {id}"))
    };

    let [mut before, mut after, mut on_devices] = <[Places; 3]>::default();
    let cgroup = config
        .cgroup_root
        .as_deref()
        .map_or_else(Cgroup::node_root, Cgroup::open);
    if let Some(cgroup) = cgroup.ok().filter(|_| config.socket_lb != SocketLb::Off) {
        for hook in SOCKET_PROGRAMS.map(Hook::Socket) {
            let ours = attachments::our_link(&config.pin_dir, hook).map(|link| link.program_id);
            // Ours goes last when it is attached.
            let mut side = &mut before;
            for id in
                sys::attached_programs(Target::Cgroup(cgroup.folder.as_fd()), hook.attach_type())?
            {
                if Some(id) == ours {
                    side = &mut after;
                } else {
                    side.add(name_of(id), &hook.name());
                }
            }
        }
    }
    if config.tc_lb {
        for device in PodDevice::all(&mut Devices::read()?, &config.pin_dir)? {
            for foreign in device.foreign {
                let name = match foreign {
                    Foreign::Program(id) => name_of(id),
                    Foreign::Filter(kind) => format!("a {kind} filter"),
                    Foreign::IngressQdisc => "an ingress qdisc".into(),
                };
                on_devices.add(name, &device.name);
            }
        }
    }

    let parts = [
        before.describe("before ours"),
        after.describe("after ours"),
        on_devices.describe("on pod devices, which the tc path leaves to conntrack"),
    ];
    let detail = Vec::from_iter(parts.into_iter().flatten()).join("; ");
    Ok(if detail.is_empty() {
        Finding::ok("none on our hooks")
    } else if before.0.is_empty() {
        Finding::ok(detail)
    } else {
        Finding::warn(
            detail,
            "one that changes addresses hides connections from the proxy: turn its Service handling off, or attach it after ours",
        )
    })
}
