//! Keeping our tables in place, on a thread of its own: a repair must not wait for a sync.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tokio::sync::watch;

use super::rules::{self, Options};
use super::table::{self, Table};
use super::{localnet, missing_for_retries, missing_modules};
use crate::datapath::conntrack::{Chore, Chores};
use crate::datapath::{PinDir, Programs};
use crate::metrics::Metrics;
use crate::network::netlink::Netlink;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait after the kernel has refused the tables.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The thread ends when this is dropped. The tables stay.
pub struct Keeper {
    state: Arc<Mutex<State>>,
    problem: watch::Receiver<Option<String>>,
}

struct State {
    /// It owns the tables. `None` until netfilter can be reached.
    netlink: Option<Netlink>,
    options: Options,
    can_copy: bool,
    programs: Programs,
    pins: Arc<PinDir>,
    chores: Chores,
    metrics: Arc<Metrics>,
    /// The tables that others can change, each with its fingerprint as written.
    exposed: Vec<(Table, u64)>,
    /// The ruleset's generation when those were last checked.
    generation: Option<u32>,
    next_try: Instant,
    problem: watch::Sender<Option<String>>,
}

impl Keeper {
    /// Writes the tables. If the kernel refuses them, [`Self::problem`] says why, and the
    /// thread keeps trying.
    pub fn start(
        options: Options,
        programs: Programs,
        pins: Arc<PinDir>,
        chores: Chores,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let (sender, problem) = watch::channel(None);
        let lack = missing_for_retries().inspect(|lack| {
            tracing::warn!("failed handshakes can't be retried: the kernel lacks {lack}");
        });
        let mut state = State {
            netlink: None,
            options,
            can_copy: lack.is_none(),
            programs,
            pins,
            chores,
            metrics,
            exposed: Vec::new(),
            generation: None,
            next_try: Instant::now(),
            problem: sender,
        };
        state.install();
        let state = Arc::new(Mutex::new(state));
        let weak = Arc::downgrade(&state);
        std::thread::Builder::new()
            .name("nftables".into())
            .spawn(move || {
                while let Some(state) = weak.upgrade() {
                    state.lock().expect("no holder panics").round();
                    drop(state);
                    std::thread::sleep(CHECK_INTERVAL);
                }
            })?;
        Ok(Self { state, problem })
    }

    /// Why the conntrack path is not serving, if it isn't.
    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }

    /// Has the rules call `programs`.
    pub fn switch(&self, programs: Programs) {
        let mut state = self.state.lock().expect("no holder panics");
        state.programs = programs;
        state.install();
    }
}

impl State {
    fn round(&mut self) {
        if self.problem.borrow().is_some() {
            if Instant::now() >= self.next_try {
                self.install();
            }
        } else if let Err(error) = self.repair() {
            tracing::warn!("can't check the nftables table: {error:#}");
            self.install();
        }
    }

    fn install(&mut self) {
        let problem = self.write_tables().err().map(|error| {
            let error = match &missing_modules()[..] {
                [] => error,
                modules => anyhow!("the kernel lacks the module {}", modules.join(" and ")),
            };
            format!("the conntrack path is not serving, so neither are NodePorts and load balancers: {error:#}")
        });
        self.next_try = Instant::now() + RETRY_INTERVAL;
        if let Some(problem) = problem
            .as_ref()
            .filter(|_| *self.problem.borrow() != problem)
        {
            tracing::error!("{problem}");
        }
        if self.problem.send_replace(problem.clone()).is_some() && problem.is_none() {
            tracing::info!("the conntrack path is serving");
            self.chores.send(Chore::CheckAll);
        }
    }

    fn write_tables(&mut self) -> Result<()> {
        let netlink = match &mut self.netlink {
            Some(netlink) => netlink,
            none => none.insert(Netlink::open_netfilter().context("can't reach netfilter")?),
        };
        if !self.options.localhost_node_ports {
            localnet::turn_off(&self.pins)?;
        }
        self.exposed.clear();
        for family in super::families() {
            let chains = rules::chains(family, &self.options, &self.programs, self.can_copy);
            for table in Table::needed(netlink, family) {
                table
                    .write(netlink, &chains)
                    .with_context(|| format!("can't write the nftables table {}", table.name))?;
                if table.is_exposed() {
                    self.exposed.push((table, table.fingerprint(netlink)?));
                }
            }
        }
        if self.options.localhost_node_ports
            && let Err(error) = localnet::turn_on(&self.pins)
        {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }

    fn repair(&mut self) -> Result<()> {
        let Some(netlink) = self.netlink.as_mut().filter(|_| !self.exposed.is_empty()) else {
            return Ok(());
        };
        let generation = table::generation(netlink)?;
        if std::mem::replace(&mut self.generation, generation) == generation {
            return Ok(());
        }
        for (table, written) in &mut self.exposed {
            if table.fingerprint(netlink)? != *written {
                let chains =
                    rules::chains(table.family, &self.options, &self.programs, self.can_copy);
                table.write(netlink, &chains)?;
                *written = table.fingerprint(netlink)?;
                self.metrics.note_repairs("table", "the nftables table", 1);
                self.chores.send(Chore::CheckAll);
            }
        }
        Ok(())
    }
}
