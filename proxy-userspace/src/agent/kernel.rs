//! The agent's hold on the kernel: programs, hooks and maps, and their repair.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use proxy_common::net::Ip;
use proxy_common::node::{NodeAddress, Settings};
use tokio::sync::watch;

use super::audit::{AuditedMaps, Auditor, Findings};
use super::growth::{Growth, Holders, Progress};
use super::job::Job;
use super::{host, stats};
use crate::config::{Config, SocketLb};
use crate::datapath::attach::{Accelerators, Follower, Hooks, Report, TcPath};
use crate::datapath::cgroup::Cgroup;
use crate::datapath::conntrack::{Chore, Chores};
use crate::datapath::iptables::{self, ForwardKeeper};
use crate::datapath::nftables::Keeper;
use crate::datapath::writer::{Cache, ServiceRows, Shortfall, Tables, Writer};
use crate::datapath::{self, Datapath, Extras, Limits, LoadOptions, Maps, PinDir, counters, fast};
use crate::metrics::Metrics;
use crate::model::NodeFacts;
use crate::network::Network;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub struct Kernel {
    pub writer: Writer,
    pub datapath: Datapath,
    /// Why the socket hooks have no cgroup, if they need one.
    pub cgroup_error: Option<String>,
    pub nftables: Arc<Keeper>,
    _forward_chain: Option<ForwardKeeper>,
    chores: Chores,
    pins: Arc<PinDir>,
    settings: Cache<u32, Settings>,
    addresses: Cache<Ip, NodeAddress>,
    auditor: Auditor,
    growth: Growth,
    metrics: Arc<Metrics>,
    next_sweep: Instant,
}

/// The result of work on another thread.
pub enum Finished {
    Audit(Findings),
    GrowthStep(Progress),
}

/// Whether a Service's entries fit in the tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    Now,
    /// A table is growing. Ask again when it has.
    Later,
    Never(Shortfall),
}

impl Kernel {
    /// Loads the programs and puts them on their hooks, in place of any earlier agent's.
    pub fn start(
        config: &Config,
        pins: PinDir,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, watch::Receiver<Report>)> {
        let socket_path = config.socket_lb != SocketLb::Off;
        let cgroup = match &config.cgroup_root {
            Some(path) => Ok(Cgroup::open(path).context("--cgroup-root")?),
            None => Cgroup::node_root(),
        };
        // The other paths are complete without it.
        let cgroup_error = cgroup
            .as_ref()
            .err()
            .filter(|_| socket_path)
            .map(|error| format!("{error:#}"));

        let earlier = datapath::pinned_settings(pins.path());
        let options = LoadOptions {
            limits: Limits {
                frontends: config.max_frontends,
                backends: config.max_backends,
                flows: config.max_flows,
            },
            settings: host::settings(config, None, earlier.as_ref())?,
            extras: Extras {
                log: config.datapath_log,
                fast_path: config.fast_path,
            },
        };
        let pins = Arc::new(pins);
        let mut datapath = Datapath::load(&pins, &options)?;
        let maps = datapath.maps.clone();
        let chores = Chores::start(maps.clone())?;
        let nftables = Keeper::start(
            host::nftables_options(config),
            datapath.programs.clone(),
            pins.clone(),
            chores.clone(),
            metrics.clone(),
        )?;
        host::tune_conntrack(&config.conntrack);
        if let Some(problem) = nftables.problem().filter(|_| datapath.is_upgrade()) {
            bail!("the earlier release keeps serving, since {problem}");
        }
        let forward_chain = if config.is_nftables_mode {
            iptables::remove_forward_accept().unwrap_or_else(|error| tracing::warn!("{error:#}"));
            None
        } else {
            Some(ForwardKeeper::start(config.masquerade_mark)?)
        };
        datapath.relieve_earlier_release()?;
        let hooks = Hooks::adopt(
            pins.clone(),
            datapath.programs.clone(),
            cgroup.ok(),
            socket_path,
        )?;
        let (detect, tc_path) = (config.detect_local.clone(), tc_path(config, &maps)?);
        let accelerators = Accelerators::new(config.fast_path, config.xdp.clone(), maps.signals());
        let (follower, reports) =
            Follower::start(hooks, &maps, detect, tc_path, accelerators, metrics.clone())?;
        datapath.finish_switch(&pins)?;
        if config.fast_path {
            fast::keep_admitting(&maps).context("--fast-path")?;
        } else {
            fast::release_all(&maps)?;
        }
        if config.service_metrics {
            counters::keep_settling(&datapath)?;
        }

        for kind in ["map_entry", "attachment", "pin", "table"] {
            metrics.repaired(kind, 0);
        }
        let (folder, limits) = (pins.path().to_owned(), options.limits);
        metrics.read_kernel_with(move || {
            Maps::open(&folder)
                .and_then(|maps| stats::read(&maps, limits))
                .ok()
        });
        let holders = Holders {
            pins: pins.clone(),
            nftables: Arc::new(nftables),
            follower: Arc::new(follower),
            chores: chores.clone(),
        };
        let kernel = Self {
            writer: Writer::new(Tables::adopt(&maps).context("can't read the pinned Services")?),
            settings: Cache::adopt(maps.settings)?,
            addresses: Cache::adopt(maps.node_addrs)?,
            datapath,
            cgroup_error,
            nftables: holders.nftables.clone(),
            _forward_chain: forward_chain,
            chores,
            pins,
            auditor: Auditor::new(metrics.clone()),
            growth: Growth::new(holders, limits, options.extras),
            metrics,
            next_sweep: Instant::now() + SWEEP_INTERVAL,
        };
        Ok((kernel, reports))
    }

    /// Writes the node's settings and addresses, and returns those that serve NodePorts.
    pub fn write_node(
        &mut self,
        config: &Config,
        facts: &NodeFacts,
        network: &Network,
    ) -> Result<Vec<IpAddr>> {
        self.settings
            .put(0, host::settings(config, Some(facts), None)?)?;
        let mut addresses = BTreeMap::<Ip, NodeAddress>::new();
        for address in &network.addresses {
            let entry = addresses.entry(address.ip.into()).or_default();
            entry.overrides_cluster_ip = 1;
            if !network.is_ipvs(address) {
                let serves_node_ports = config
                    .node_port_addresses
                    .serves(address.ip, &facts.primary_ips);
                entry.serves_node_ports = serves_node_ports.into();
            }
        }
        if self.addresses.replace(&addresses)? {
            self.recheck_flows()?;
        }
        Ok(addresses
            .into_iter()
            .filter(|(_, entry)| entry.serves_node_ports != 0)
            .map(|(ip, _)| ip.into())
            .collect())
    }

    /// Has UDP flows check their backends, if any may have gone.
    pub fn tell_flows(&mut self) -> Result<()> {
        let changed = self.writer.take_changed_udp();
        if !changed.is_empty() {
            self.chores.send(Chore::CheckUdp(changed));
            self.datapath.maps.signals().advance_epoch()?;
        }
        Ok(())
    }

    /// Has every flow that isn't bound to its backend checked against the maps.
    pub fn recheck_flows(&self) -> Result<()> {
        self.chores.send(Chore::CheckAll);
        Ok(self.datapath.maps.signals().advance_epoch()?)
    }

    /// Says whether `rows` fit, and starts to grow a table that is too small for them.
    pub fn fit(&mut self, rows: &ServiceRows) -> Fit {
        let Some(shortfall @ Shortfall { table, needed }) = self.writer.shortfall(rows) else {
            return Fit::Now;
        };
        if self.growth.is_possible(table, needed) {
            self.growth
                .start(Some((table, needed)), &mut self.writer, &self.datapath);
            if self.growth.is_running() {
                return Fit::Later;
            }
        }
        Fit::Never(shortfall)
    }

    /// The same, but it waits for the tables to grow. Only for use before the agent is ready.
    pub fn wait_for_fit(&mut self, rows: &ServiceRows) -> Fit {
        loop {
            match self.fit(rows) {
                Fit::Later => {
                    let progress = futures::executor::block_on(self.growth.progress());
                    self.growth
                        .advance(progress, &mut self.writer.tables, &mut self.datapath);
                }
                fit => return fit,
            }
        }
    }

    /// Whether a Service that didn't fit may fit now, for the first time since the last call.
    pub fn take_new_capacity(&mut self) -> bool {
        self.growth.take_readiness()
    }

    pub fn is_growing(&self) -> bool {
        self.growth.is_running()
    }

    /// Looks quickly for damage to the maps, and starts the slower work that is due.
    pub fn check(&mut self) -> Result<()> {
        if let Some(log) = &mut self.datapath.log {
            log.flush();
        }
        self.growth.start(None, &mut self.writer, &self.datapath);
        if Instant::now() >= self.next_sweep {
            self.next_sweep = Instant::now() + SWEEP_INTERVAL;
            self.writer.end_ramps()?;
            self.writer.pack();
            let maps = self.datapath.maps.clone();
            Job::start("sweep", move || {
                if let Err(error) = maps.sweep().and(counters::sweep(&maps)) {
                    tracing::warn!("can't remove expired entries: {error}");
                }
                crate::heap::release_freed_memory();
            })?;
        }
        self.with_auditor(Auditor::check)
    }

    /// Resolves when work on another thread ends. Pass the result to [`Self::conclude`].
    pub async fn finished(&mut self) -> Finished {
        tokio::select! {
            findings = self.auditor.findings() => Finished::Audit(findings),
            progress = self.growth.progress() => Finished::GrowthStep(progress),
        }
    }

    pub fn conclude(&mut self, finished: Finished) -> Result<()> {
        match finished {
            Finished::GrowthStep(progress) => {
                self.growth
                    .advance(progress, &mut self.writer.tables, &mut self.datapath)
            }
            Finished::Audit(findings) => {
                self.with_auditor(|auditor, maps| auditor.conclude(findings, maps))?;
                self.writer.tidy_prefilter_if_due()?;
                for name in self.pins.restore(&self.datapath.maps)? {
                    self.metrics.note_repairs("pin", name, 1);
                }
            }
        }
        Ok(())
    }

    /// `act` returns whether it repaired anything.
    fn with_auditor(
        &mut self,
        act: impl FnOnce(&mut Auditor, AuditedMaps) -> std::io::Result<bool>,
    ) -> Result<()> {
        let mut maps: AuditedMaps = vec![
            ("settings", &mut self.settings),
            ("node_addrs", &mut self.addresses),
        ];
        maps.extend(self.writer.tables.audited());
        if act(&mut self.auditor, maps).context("can't check the maps")? {
            // Flows that began meanwhile went by the wrong entries.
            self.recheck_flows()?;
        }
        Ok(())
    }
}

fn tc_path(config: &Config, maps: &Maps) -> Result<TcPath> {
    if config.tc_lb {
        return Ok(TcPath::On);
    }
    let mut has_flows = false;
    maps.scan_flows(|flow| has_flows |= !flow.is_closed())?;
    Ok(if has_flows {
        TcPath::Finishing
    } else {
        TcPath::Off
    })
}
