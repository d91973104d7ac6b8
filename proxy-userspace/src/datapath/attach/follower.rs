//! Following the node's devices, on a thread of its own: attaching a program
//! waits on the kernel for milliseconds, and no Service change should wait for that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use proxy_common::node::Device;
use tokio::sync::watch;

use super::{Accelerators, Hook, Hooks, LOOPBACK, Round, TcPath, neighbours};
use crate::config::DetectLocal;
use crate::datapath::conntrack::Markers;
use crate::datapath::writer::{Audited, Cache};
use crate::datapath::{Maps, Programs};
use crate::metrics::Metrics;
use crate::network::Network;
use crate::network::netlink::{Changes, Netlink};

/// How often the links are checked. The kernel doesn't announce a detached one.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How often their pins and the `interfaces` map are.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(2);
/// Without tcx, our qdisc would keep the CNI from adding an `ingress` one, as the bandwidth
/// plugin does. So a new device is left to conntrack for this long.
const CLSACT_GRACE: Duration = Duration::from_secs(10);
/// The programs have marked every conntrack flow of a device that is younger than this.
const MARKED_AGE: Duration = Duration::from_secs(60);

/// What the follower last found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub network: Network,
    /// Hooks that lack their program, each with the reason.
    pub failures: BTreeSet<String>,
}

/// The thread owns the state, so that the reports end if it dies, and the agent with them.
pub struct Follower(Weak<Mutex<State>>);

struct State {
    hooks: Hooks,
    devices: Cache<u32, Device>,
    detect: DetectLocal,
    tc_path: TcPath,
    accelerators: Accelerators,
    markers: Markers,
    /// When each pod device appeared. `None` if it was there before the agent.
    appeared: BTreeMap<u32, Option<Instant>>,
    with_foreign_filters: BTreeSet<u32>,
    has_warned_of_loopback: bool,
    netlink: Netlink,
    metrics: Arc<Metrics>,
    reports: watch::Sender<Report>,
}

impl Follower {
    /// Attaches to the devices that there are, and then follows them for as long as
    /// someone receives the reports.
    pub fn start(
        hooks: Hooks,
        maps: &Maps,
        detect: DetectLocal,
        tc_path: TcPath,
        accelerators: Accelerators,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, watch::Receiver<Report>)> {
        let changes = Changes::subscribe().context("can't follow the node's devices")?;
        let (reports, receiver) = watch::channel(Report::default());
        let mut netlink = Netlink::open()?;
        let mut state = State {
            hooks,
            devices: Cache::adopt(maps.interfaces.clone())?,
            detect,
            tc_path,
            accelerators,
            markers: Markers::new(maps),
            appeared: Network::read(&mut netlink)?
                .pod_devices()
                .map(|link| (link.index, None))
                .collect(),
            with_foreign_filters: BTreeSet::new(),
            has_warned_of_loopback: false,
            netlink,
            metrics,
            reports,
        };
        state.round(true)?;

        let state = Arc::new(Mutex::new(state));
        let follower = Self(Arc::downgrade(&state));
        std::thread::Builder::new()
            .name("devices".into())
            .spawn(move || {
                let mut last_thorough = Instant::now();
                loop {
                    let is_thorough =
                        changes.wait(CHECK_INTERVAL) || last_thorough.elapsed() > THOROUGH_INTERVAL;
                    let mut state = state.lock().expect("no holder panics");
                    if state.reports.is_closed() {
                        return;
                    }
                    match state.round(is_thorough) {
                        Ok(()) if is_thorough => last_thorough = Instant::now(),
                        Ok(()) => {}
                        Err(error) => tracing::warn!("can't follow the node's devices: {error:#}"),
                    };
                }
            })?;
        Ok((follower, receiver))
    }

    /// Whether the last round put every program on its hook.
    pub fn is_whole(&self) -> bool {
        self.0.upgrade().is_some_and(|state| {
            let state = state.lock().expect("no holder panics");
            state.reports.borrow().failures.is_empty()
        })
    }

    /// Swaps `programs` in on every hook.
    pub fn switch(&self, programs: Programs) -> Result<()> {
        let state = self
            .0
            .upgrade()
            .context("the device follower has stopped")?;
        let mut state = state.lock().expect("no holder panics");
        state.hooks.set_programs(programs);
        state.round(true)
    }
}

impl State {
    fn is_younger_than(&self, device: u32, age: Duration) -> bool {
        matches!(self.appeared.get(&device), Some(Some(appeared)) if appeared.elapsed() < age)
    }

    /// Whether a pod device should have the programs. One that has flows must keep them.
    fn wants(&self, device: u32) -> bool {
        let may_attach = self.hooks.has_tcx
            || !(self.with_foreign_filters.contains(&device)
                || self.is_younger_than(device, CLSACT_GRACE));
        if self.tc_path == TcPath::On || self.accelerators.fast_path {
            self.hooks.is_on(device) || may_attach
        } else {
            self.tc_path == TcPath::Finishing && self.hooks.is_on(device)
        }
    }

    fn write_devices(&mut self, network: &Network) -> Result<()> {
        let is_alone = |device| {
            let ours = self.hooks.serves(device).into();
            !(self.with_foreign_filters.contains(&device)
                || (self.hooks.has_tcx && neighbours::has_foreign_link(device, ours)))
        };
        let takes_flows = |device| {
            self.tc_path == TcPath::On
                && self.appeared.contains_key(&device)
                && self.hooks.serves(device)
                && is_alone(device)
        };
        let mut devices = BTreeMap::new();
        let mut has_unmarked_flows = false;
        for link in &network.links {
            let mut device = network.device(link, &self.detect);
            device.takes_flows = takes_flows(link.index).into();
            has_unmarked_flows |= device.takes_flows != 0
                && self
                    .devices
                    .get(&link.index)
                    .is_none_or(|old| old.takes_flows == 0)
                && !self.is_younger_than(link.index, MARKED_AGE);
            devices.insert(link.index, device);
        }
        if has_unmarked_flows && let Err(error) = self.markers.mark_all() {
            tracing::warn!("can't read conntrack, so UDP flows may change their backend: {error}");
        }
        self.accelerators.describe(network, &mut devices, is_alone);
        let has_changed = self.devices.replace(&devices)?;
        Ok(self.accelerators.vouch(has_changed)?)
    }

    fn round(&mut self, is_thorough: bool) -> Result<()> {
        let mut network = self.reports.borrow().network.clone();
        if is_thorough {
            network = Network::read(&mut self.netlink)?;
            self.metrics
                .note_repairs("map_entry", "interfaces", self.devices.repair()?);
            self.with_foreign_filters = neighbours::with_foreign_filters(&mut self.netlink)?;
            let appeared =
                |index| (self.appeared.get(&index).copied()).unwrap_or(Some(Instant::now()));
            self.appeared = (network.pod_devices())
                .map(|link| (link.index, appeared(link.index)))
                .collect();
        }
        self.accelerators.refresh()?;
        let may_attach =
            |device| self.hooks.has_tcx || !self.with_foreign_filters.contains(&device);
        self.hooks.node_hooks = self.accelerators.hooks(&network, may_attach);
        let wanted = self
            .appeared
            .keys()
            .copied()
            .filter(|device| self.wants(*device));
        let Round {
            reattached,
            repinned,
            mut failures,
        } = self
            .hooks
            .reconcile(&wanted.collect(), self.tc_path, is_thorough);
        self.write_devices(&network)?;
        let describe = |hook| match hook {
            Hook::Device(index, direction) => format!(
                "{direction:?} of {:?}",
                network.link(index).map_or("", |link| &link.name)
            ),
            Hook::Xdp(index) => format!(
                "XDP of {:?}",
                network.link(index).map_or("", |link| &link.name)
            ),
            Hook::Socket(program) => format!("the cgroup hook {}", program.name()),
        };
        for (kind, hooks) in [("attachment", reattached), ("pin", repinned)] {
            hooks
                .into_iter()
                .for_each(|hook| self.metrics.note_repairs(kind, &describe(hook), 1));
        }
        for (hook, error) in failures.extract_if(.., |(hook, _)| matches!(hook, Hook::Xdp(_))) {
            if let Some(link) = network.uplinks().find(|link| hook == Hook::Xdp(link.index)) {
                self.accelerators.give_up_xdp(link, &xdp_failure(&error));
            }
        }
        // Services work without it, so the agent is ready all the same.
        let on_loopback = failures
            .extract_if(.., |(hook, _)| *hook == LOOPBACK)
            .next();
        if let Some((_, error)) = on_loopback
            && !std::mem::replace(&mut self.has_warned_of_loopback, true)
        {
            tracing::warn!(
                "can't attach to lo, so a refused handshake's retry waits for the client's next SYN: {error:#}"
            );
        }
        let failures: BTreeSet<_> = failures
            .into_iter()
            .map(|(hook, error)| format!("can't attach to {}: {error:#}", describe(hook)))
            .collect();
        let report = Report { network, failures };
        self.reports.send_if_modified(|last| {
            report
                .failures
                .difference(&last.failures)
                .for_each(|failure| tracing::error!("{failure}"));
            let has_changed = *last != report;
            *last = report;
            has_changed
        });
        Ok(())
    }
}

fn xdp_failure(error: &anyhow::Error) -> String {
    match (error.downcast_ref()).and_then(std::io::Error::raw_os_error) {
        Some(libc::EBUSY | libc::EEXIST) => "it has another XDP program".into(),
        Some(libc::EOPNOTSUPP) => "its driver has no XDP".into(),
        _ => format!("its driver refuses the program: {error:#}"),
    }
}
