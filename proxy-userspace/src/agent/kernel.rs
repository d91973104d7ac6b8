//! The agent's hold on the kernel: programs, hooks and maps, and their repair.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use proxy_common::net::Ip;
use proxy_common::node::{NodeAddress, Settings};
use proxy_common::policy::Path;
use proxy_common::report::Outcome;
use tokio::sync::watch;

use super::host;
use crate::config::{Config, SocketLb};
use crate::datapath::attach::{Follower, Hooks, Report, TcPath};
use crate::datapath::cgroup::Cgroup;
use crate::datapath::conntrack::{Chore, Chores};
use crate::datapath::iptables::{self, ForwardKeeper};
use crate::datapath::nftables::{self, Keeper};
use crate::datapath::writer::{Cache, ServiceRows, Shortfall, Tables, Writer};
use crate::datapath::{self, Datapath, Limits, LoadOptions, Maps, PinDir};
use crate::metrics::{KernelStats, Metrics, TableUse};
use crate::model::NodeFacts;
use crate::network::Network;

/// A full audit waits this many times as long as the last one took, so it
/// costs a fixed share of a core at any size.
const AUDIT_REST: u32 = 600;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// How long to wait after a table has failed to grow.
const GROWTH_REST: Duration = Duration::from_secs(30);

pub struct Kernel {
    pub writer: Writer,
    pub datapath: Datapath,
    /// Why the socket hooks have no cgroup, if they need one.
    pub cgroup_error: Option<String>,
    pub nftables: Keeper,
    _forward_chain: Option<ForwardKeeper>,
    chores: Chores,
    pins: Arc<PinDir>,
    options: LoadOptions,
    follower: Follower,
    settings: Cache<u32, Settings>,
    addresses: Cache<Ip, NodeAddress>,
    metrics: Arc<Metrics>,
    next_audit: Instant,
    next_sweep: Instant,
    next_growth: Instant,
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
            grow: None,
            settings: host::settings(config, None, earlier.as_ref())?,
            log: config.datapath_log,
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
        let (follower, reports) = Follower::start(hooks, &maps, detect, tc_path, metrics.clone())?;
        datapath.finish_switch(&pins)?;

        for kind in ["map_entry", "attachment", "pin", "table"] {
            metrics.repaired(kind, 0);
        }
        let (folder, limits) = (pins.path().to_owned(), options.limits);
        metrics.read_kernel_with(move || {
            Maps::open(&folder)
                .and_then(|maps| stats(&maps, limits))
                .ok()
        });
        let now = Instant::now();
        let kernel = Self {
            writer: Writer::new(Tables::adopt(&maps).context("can't read the pinned Services")?),
            settings: Cache::adopt(maps.settings)?,
            addresses: Cache::adopt(maps.node_addrs)?,
            datapath,
            cgroup_error,
            nftables,
            _forward_chain: forward_chain,
            chores,
            pins,
            options,
            follower,
            metrics,
            next_audit: now + Duration::from_millis(500),
            next_sweep: now + SWEEP_INTERVAL,
            next_growth: now,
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
        self.options.settings = host::settings(config, Some(facts), None)?;
        self.settings.put(0, self.options.settings)?;
        let mut addresses = BTreeMap::<Ip, NodeAddress>::new();
        for address in &network.addresses {
            let entry = addresses.entry(address.ip.into()).or_default();
            if !network.is_ipvs(address) {
                let serves_node_ports = config
                    .node_port_addresses
                    .serves(address.ip, &facts.primary_ips);
                *entry = NodeAddress {
                    serves_node_ports: serves_node_ports.into(),
                    overrides_cluster_ip: 1,
                };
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

    /// Grows the tables until `rows` fit, or returns the one that can't grow.
    pub fn make_capacity(&mut self, rows: &ServiceRows) -> Option<Shortfall> {
        while let Some(shortfall @ Shortfall { table, needed }) = self.writer.shortfall(rows) {
            let Some(size) = self
                .options
                .limits
                .grown(table, needed)
                .filter(|_| Instant::now() >= self.next_growth)
            else {
                return Some(shortfall);
            };
            tracing::info!("growing the table `{}` to {size} entries", table.name());
            if let Err(error) = self.reload(&LoadOptions {
                grow: Some((table, size)),
                ..self.options.clone()
            }) {
                tracing::error!("can't grow the table `{}`: {error:#}", table.name());
                self.next_growth = Instant::now() + GROWTH_REST;
                return Some(shortfall);
            }
        }
        None
    }

    fn reload(&mut self, options: &LoadOptions) -> Result<()> {
        self.restore_pins()?;
        self.datapath = Datapath::load(&self.pins, options)?;
        self.writer.tables.rebind(&self.datapath.maps);
        self.chores
            .send(Chore::Rebind(self.datapath.maps.clone().into()));
        self.nftables.switch(self.datapath.programs.clone());
        self.follower.switch(self.datapath.programs.clone())?;
        self.datapath.finish_switch(&self.pins)
    }

    /// Finds and repairs what others have done to the maps, and does the tidying that is due.
    pub fn check(&mut self) -> Result<()> {
        if let Some(log) = &mut self.datapath.log {
            log.flush();
        }
        let started = Instant::now();
        if started >= self.next_audit || !self.writer.tables.spot_check()? {
            self.audit().context("can't check the maps")?;
            self.next_audit =
                Instant::now() + (started.elapsed() * AUDIT_REST).min(Duration::from_secs(30));
        }
        if started >= self.next_sweep {
            self.next_sweep = started + SWEEP_INTERVAL;
            self.writer.pack();
            crate::heap::release_freed_memory();
            let maps = self.datapath.maps.clone();
            tokio::task::spawn_blocking(move || {
                maps.sweep_affinity()
                    .inspect_err(|error| tracing::warn!("can't sweep the affinity table: {error}"))
            });
        }
        Ok(())
    }

    fn audit(&mut self) -> Result<()> {
        self.restore_pins()?;
        let mut repairs = vec![
            ("settings", self.settings.audit()?),
            ("node_addrs", self.addresses.audit()?),
        ];
        repairs.extend(self.writer.tables.audit()?);
        self.writer.tables.tidy_prefilter()?;
        for (map, entries) in &repairs {
            self.metrics.note_repairs("map_entry", map, *entries);
        }
        if repairs.iter().any(|(_, entries)| *entries > 0) {
            // Flows that began meanwhile went by the wrong entries.
            self.recheck_flows()?;
        }
        Ok(())
    }

    fn restore_pins(&self) -> Result<()> {
        self.pins
            .restore(&self.datapath.maps)?
            .into_iter()
            .for_each(|name| self.metrics.note_repairs("pin", name, 1));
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

fn stats(maps: &Maps, limits: Limits) -> Result<KernelStats> {
    let drops = Outcome::ALL.iter().filter(|outcome| outcome.is_drop());
    Ok(KernelStats {
        connections: (Path::ALL.iter())
            .map(|path| Ok((path.name(), maps.connection_count(*path)?)))
            .collect::<Result<_>>()?,
        flow_table_overflows: maps.outcome_count(Outcome::FlowTableOverflow)?,
        conntrack_path_is_up: nftables::unserved_families().is_empty(),
        drops: drops
            .map(|outcome| Ok((outcome.name(), maps.outcome_count(*outcome)?)))
            .collect::<Result<_>>()?,
        tables: maps
            .usage()?
            .into_iter()
            .map(|(name, entries, capacity)| TableUse {
                name,
                entries,
                capacity: limits.ceiling(name, capacity).into(),
            })
            .collect(),
    })
}
