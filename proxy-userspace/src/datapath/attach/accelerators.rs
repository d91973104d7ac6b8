//! Where the fast path, direct server return and XDP work, and where they step aside.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use proxy_common::fast::Handoff;
use proxy_common::node::{Device, Signal};

use super::hook::{Hook, node_programs};
use crate::datapath::{Program, Signals};
use crate::network::{Link, Network, abilities};

pub struct Accelerators {
    pub(super) fast_path: bool,
    /// By name.
    xdp_devices: Vec<String>,
    signals: Signals,
    direct_return: bool,
    has_ipsec: bool,
    /// XDP isn't tried again on these: a driver may reset its device each time.
    without_xdp: BTreeSet<u32>,
    /// The names in `xdp_devices` that have been logged as no uplink's.
    missing: BTreeSet<String>,
}

impl Accelerators {
    pub fn new(fast_path: bool, xdp_devices: Vec<String>, signals: Signals) -> Self {
        Self {
            fast_path,
            xdp_devices,
            signals,
            direct_return: false,
            has_ipsec: false,
            without_xdp: BTreeSet::new(),
            missing: BTreeSet::new(),
        }
    }

    /// Looks at what they depend on, but for the devices.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        self.direct_return = self.signals.knows_nodes()?;
        if !self.fast_path && !self.direct_return {
            return Ok(());
        }
        let has_ipsec = abilities::has_ipsec().unwrap_or(true);
        if has_ipsec && !self.has_ipsec {
            tracing::info!(
                "the node has IPsec policies, so the fast path and direct server return leave its traffic with other machines to the kernel"
            );
        }
        self.has_ipsec = has_ipsec;
        Ok(())
    }

    /// `may_attach` says whether a device can take a program that isn't vital.
    pub(super) fn hooks(
        &mut self,
        network: &Network,
        may_attach: impl Fn(u32) -> bool,
    ) -> BTreeMap<Hook, Program> {
        let for_fast_path = (network.uplinks().chain(network.overlays()))
            .filter(|link| self.fast_path && may_attach(link.index));
        let for_direct_return = network.uplinks().filter(|_| self.direct_return);
        let mut hooks = BTreeMap::from_iter(
            (for_fast_path.chain(for_direct_return)).flat_map(|link| node_programs(link.index)),
        );
        for name in self.xdp_devices.clone() {
            let Some(link) = network.uplinks().find(|link| link.name == name) else {
                if self.missing.insert(name.clone()) {
                    tracing::warn!(
                        "--xdp names {name:?}, which is not an Ethernet uplink of this node"
                    );
                }
                continue;
            };
            if self.without_xdp.contains(&link.index) {
                continue;
            }
            if link.kind == "veth" && !abilities::veth_carries_xdp(link.index) {
                self.give_up_xdp(
                    link,
                    "its far end would drop the packets, unless that has GRO on",
                );
            } else {
                hooks.insert(Hook::Xdp(link.index), Program::Xdp);
            }
        }
        hooks
    }

    pub(super) fn give_up_xdp(&mut self, link: &Link, reason: &str) {
        self.without_xdp.insert(link.index);
        tracing::warn!(
            "can't use XDP on {:?}, so tc forwards its packets: {reason}",
            link.name
        );
    }

    /// Sets their part of the entries of `interfaces`. `is_alone` says whether a device has no tc
    /// program but ours.
    pub(super) fn describe(
        &self,
        network: &Network,
        devices: &mut BTreeMap<u32, Device>,
        is_alone: impl Fn(u32) -> bool,
    ) {
        let fast = |link: &Link| self.fast_path && is_alone(link.index);
        for link in network.uplinks().chain(network.overlays()) {
            let device = devices.entry(link.index).or_default();
            device.is_uplink = 1;
            device.forwards =
                (self.direct_return && link.kind != "vxlan" && !self.has_ipsec).into();
            if fast(link) && !self.has_ipsec {
                device.handoff = Handoff::Queue as u8;
            }
        }
        let is_plain = |link: &Link| fast(link) && link.qdisc == "noqueue";
        for link in network.pod_devices() {
            let handoff = match &*link.kind {
                _ if !network.bridge_of(link).is_none_or(is_plain) => Handoff::Never,
                "veth" if is_plain(link) => Handoff::Peer,
                "tun" if fast(link) => Handoff::Queue,
                _ => Handoff::Never,
            };
            devices.entry(link.index).or_default().handoff = handoff as u8;
        }
    }

    /// Call it once `interfaces` is written. Without the agent's look at the node, the fast path stops.
    pub(super) fn vouch(&self, has_changed: bool) -> io::Result<()> {
        if self.fast_path {
            has_changed
                .then(|| self.signals.void_records())
                .transpose()?;
            self.signals.lease(Signal::FastLease)?;
        }
        Ok(())
    }
}
