//! Which accelerators are at work, and on which devices.

use std::path::Path;

use anyhow::Result;
use proxy_common::fast::Handoff;
use proxy_common::node::Signal;
use serde::Serialize;

use crate::cli::attachments;
use crate::cli::devices::Devices;
use crate::cli::output::some_of;
use crate::datapath::Maps;
use crate::datapath::attach::Hook;

/// Each is a list of device names. They are empty outside the node's network namespace.
#[derive(Default, Serialize)]
pub struct Accelerators {
    fast_path: Vec<String>,
    direct_return: Vec<String>,
    xdp: Vec<String>,
}

impl Accelerators {
    pub fn read(maps: &Maps, pin_dir: &Path) -> Result<Self> {
        let mut found = Self::default();
        let Ok(devices) = Devices::of_node(maps) else {
            return Ok(found);
        };
        let signals = maps.signals();
        let (is_fast, is_direct) = (
            signals.is_leased(Signal::FastLease)?,
            signals.knows_nodes()?,
        );
        for index in devices.network.links.iter().map(|link| link.index) {
            let device = maps.interfaces.get(&index)?.unwrap_or_default();
            let has_xdp = attachments::our_link(pin_dir, Hook::Xdp(index)).is_some();
            for (names, is_on) in [
                (
                    &mut found.fast_path,
                    is_fast && device.handoff != Handoff::Never as u8,
                ),
                (&mut found.direct_return, is_direct && device.forwards != 0),
                (&mut found.xdp, has_xdp),
            ] {
                names.extend(is_on.then(|| devices.name(index)));
            }
        }
        Ok(found)
    }

    pub fn describe(&self) -> String {
        let all = [
            ("fast path", &self.fast_path),
            ("direct server return", &self.direct_return),
            ("XDP", &self.xdp),
        ];
        let used = all.into_iter().filter(|(_, devices)| !devices.is_empty());
        let used =
            Vec::from_iter(used.map(|(name, devices)| format!("{name} on {}", some_of(devices))));
        if used.is_empty() {
            "none".into()
        } else {
            used.join("; ")
        }
    }
}
