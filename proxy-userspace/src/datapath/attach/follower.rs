//! Following the node's devices, on a thread of its own: attaching a program
//! waits on the kernel for milliseconds, and a new pod shouldn't wait on a sync.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use proxy_common::node::Device;
use tokio::sync::watch;

use super::{Hook, Hooks, Round};
use crate::config::DetectLocal;
use crate::datapath::writer::Cache;
use crate::datapath::{Maps, Programs};
use crate::metrics::Metrics;
use crate::network::Network;
use crate::network::netlink::{Changes, Netlink};

/// How often the links are checked. The kernel doesn't announce a detached one.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How often their pins and the `devices` map are.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(2);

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
        metrics: Arc<Metrics>,
    ) -> Result<(Self, watch::Receiver<Report>)> {
        let changes = Changes::subscribe().context("can't follow the node's devices")?;
        let (reports, receiver) = watch::channel(Report::default());
        let mut state = State {
            hooks,
            devices: Cache::adopt(maps.devices.clone())?,
            detect,
            netlink: Netlink::open()?,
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
    fn round(&mut self, is_thorough: bool) -> Result<()> {
        let mut network = self.reports.borrow().network.clone();
        if is_thorough {
            network = Network::read(&mut self.netlink)?;
            self.metrics
                .note_repairs("map_entry", "devices", self.devices.audit()?);
            // Before the programs that read it. A route may lead to any device, hooked or not.
            let devices: BTreeMap<_, _> = network
                .links
                .iter()
                .map(|link| (link.index, network.device(link, &self.detect)))
                .collect();
            self.devices.replace(&devices)?;
        }
        let Round {
            reattached,
            repinned,
            failures,
        } = self.hooks.reconcile(&network, is_thorough);
        let describe = |hook| match hook {
            Hook::Device(index, direction) => format!(
                "{direction:?} of {:?}",
                network.link(index).map_or("", |link| &link.name)
            ),
            Hook::Socket(program) => format!("the cgroup hook {}", program.name()),
        };
        for (kind, hooks) in [("attachment", reattached), ("pin", repinned)] {
            hooks
                .into_iter()
                .for_each(|hook| self.metrics.note_repairs(kind, &describe(hook), 1));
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
