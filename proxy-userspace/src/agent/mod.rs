//! The agent: one loop from the source's events to the kernel's maps.
//!
//! The loop only does work that follows from a change. Everything that takes longer in a larger
//! cluster, or waits on the kernel, has another thread.

mod audit;
mod growth;
pub(crate) mod host;
mod job;
mod kernel;
mod probe;
mod ranges;
mod services;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::{Interval, MissedTickBehavior};

use self::job::Job;
use self::kernel::{Finished, Kernel};
use self::services::Services;
use crate::admin;
use crate::config::Config;
use crate::datapath::attach::{self, Report};
use crate::datapath::{self, Layout1, Maps, PinDir, handover, iptables, nftables};
use crate::heap;
use crate::http::{self, Health};
use crate::metrics::{Metrics, SyncKind};
use crate::model::{Event, Model};
use crate::outlier::{self, Ejector};
use crate::source::{self, NodeDirectory};

/// What `/readyz` waits for.
const FIRST_SYNC: &str = "sync";
const DATAPATH: &str = "datapath";
const HOOKS: &str = "hooks";
const NFTABLES: &str = "nftables";

/// How often the maps are spot-checked, and whatever has failed is tried again.
const TICK: Duration = Duration::from_millis(250);
const EVENTS_AT_ONCE: usize = 1024;

/// Runs until a signal or a changed configuration file. It leaves everything serving.
pub async fn run(config: Config) -> Result<()> {
    heap::use_one_heap();
    let pins = claim_pins(&config)?;
    let metrics = Metrics::new();
    let health = Health::new(&config, &[FIRST_SYNC, DATAPATH, HOOKS]);
    let mut source = source::start(&config, metrics.clone()).await?;
    let servers = http::serve(&config, &health, &metrics)?;
    host::tune(&config);
    let mut stop = Box::pin(stop_request(&config)?);

    // The first lists download while the programs load.
    let mut model = Model::new(config.node_facts());
    let mut starting = Job::start("load", {
        let (config, metrics) = (config.clone(), metrics.clone());
        move || Kernel::start(&config, pins, metrics)
    })?;
    let (kernel, reports) = loop {
        tokio::select! {
            started = starting.result() => break started?,
            received = receive(&mut source.events, &mut model) => received?,
        }
    };

    let mut agent = Agent {
        services: Services::new(metrics.clone(), servers.health_check_ports()),
        config,
        model,
        kernel,
        reports,
        metrics,
        health,
        has_synced: false,
        node_is_stale: true,
        ranges_are_stale: true,
        is_proven: false,
        last_error: None,
        nodes: source.nodes,
        ejector: None,
    };
    agent.on_network();
    let mut requests = admin::listen(agent.config.pin_dir.clone());
    let (mut ticks, mut polls) = (every(TICK), every(outlier::POLL_INTERVAL));
    loop {
        let step = tokio::select! {
            biased;
            reason = &mut stop => {
                tracing::info!("{reason}; the kernel keeps serving");
                return Ok(());
            }
            _ = ticks.tick() => agent.on_tick(),
            _ = polls.tick(), if agent.ejector.is_some() => agent.with_ejector(Ejector::poll),
            Some(finding) = OptionFuture::from(agent.ejector.as_mut().map(Ejector::finding)) => {
                agent.with_ejector(|ejector, model| ejector.conclude(finding, model))
            }
            finished = agent.kernel.finished() => agent.on_finished(finished),
            changed = agent.reports.changed() => {
                changed.context("the device follower has stopped")?;
                agent.on_network();
                agent.sync()
            }
            Some(request) = requests.recv() => {
                request.answer(&agent.model);
                continue;
            }
            received = receive(&mut source.events, &mut agent.model) => {
                received?;
                agent.sync()
            }
        };
        agent.note(step);
    }
}

/// Sets the kernel parameters that kube-proxy sets, and nothing else.
pub fn init_only(config: &Config) {
    host::tune(config);
    host::tune_conntrack(&config.conntrack);
}

/// Removes everything that an agent with this pin dir has put in the kernel.
pub fn cleanup(config: &Config) -> Result<()> {
    let pins = claim_pins(config)?;
    let handed_over = match datapath::pinned_version(pins.path()) {
        Ok(None) => Ok(()),
        Ok(Some(1)) => Layout1::open(pins.path()).and_then(|earlier| earlier.hand_over(None)),
        _ => match Maps::open(pins.path()) {
            Ok(maps) => {
                maps.require_node_namespace()
                    .context("run cleanup on the node, or in a pod with `hostNetwork: true`")?;
                handover::leave_node(&maps)
            }
            Err(error) => Err(error),
        },
    };
    // Pins that this build can't read are removed all the same.
    if let Err(error) = handed_over {
        tracing::warn!("open connections may break: {error:#}");
    }
    attach::detach_all(&pins)?;
    nftables::remove_all(&pins)?;
    pins.clear()?;
    iptables::remove_forward_accept()
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

fn claim_pins(config: &Config) -> Result<PinDir> {
    host::check_fitness()?;
    PinDir::claim(&config.pin_dir)
}

async fn receive(events: &mut mpsc::Receiver<Event>, model: &mut Model) -> Result<()> {
    let mut batch = Vec::new();
    if events.recv_many(&mut batch, EVENTS_AT_ONCE).await == 0 {
        bail!("the source of Services has stopped");
    }
    batch.into_iter().for_each(|event| model.apply(event));
    Ok(())
}

fn stop_request(config: &Config) -> Result<impl Future<Output = &'static str> + use<>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let file_changed = config.file_changed();
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => "stopping on SIGTERM",
            _ = interrupt.recv() => "stopping on SIGINT",
            () = file_changed => "stopping, to be restarted with the changed configuration file",
        }
    })
}

struct Agent {
    config: Config,
    model: Model,
    services: Services,
    kernel: Kernel,
    reports: watch::Receiver<Report>,
    metrics: Arc<Metrics>,
    health: Arc<Health>,
    has_synced: bool,
    /// The node's addresses or its Node object have changed since they were written.
    node_is_stale: bool,
    ranges_are_stale: bool,
    /// A connection has gone through the datapath.
    is_proven: bool,
    last_error: Option<String>,
    nodes: NodeDirectory,
    /// From the first sync on, unless it is turned off.
    ejector: Option<Ejector>,
}

impl Agent {
    fn on_network(&mut self) {
        self.node_is_stale = true;
        if self.reports.borrow_and_update().failures.is_empty() {
            self.health.unblock(HOOKS);
        } else {
            self.health.block(HOOKS);
        }
    }

    fn on_tick(&mut self) -> Result<()> {
        // The keeper has logged its problem, and no proof can succeed meanwhile.
        let proof = if self.kernel.nftables.problem().is_some() {
            self.health.block(NFTABLES);
            Ok(())
        } else {
            self.health.unblock(NFTABLES);
            self.prove()
        };
        if self.kernel.take_new_capacity() {
            self.services.retry_refused();
        }
        self.sync().and(self.kernel.check())?;
        proof.inspect(|()| self.last_error = None)
    }

    fn on_finished(&mut self, finished: Finished) -> Result<()> {
        let is_growth = matches!(finished, Finished::GrowthStep(_));
        let result = self.kernel.conclude(finished).and(self.sync());
        if is_growth && !self.model.facts().ejected.is_empty() {
            // Some failover sets may have waited for the larger table.
            self.kernel.recheck_flows()?;
        }
        result
    }

    fn with_ejector(
        &mut self,
        act: impl FnOnce(&mut Ejector, &mut Model) -> Result<()>,
    ) -> Result<()> {
        let Some(ejector) = &mut self.ejector else {
            return Ok(());
        };
        let ejected = self.model.facts().ejected.clone();
        act(ejector, &mut self.model).context("can't follow the other nodes")?;
        let synced = if self.model.has_dirty() {
            self.sync()
        } else {
            Ok(())
        };
        if self.model.facts().ejected != ejected {
            self.kernel.recheck_flows()?;
        }
        synced
    }

    fn prove(&mut self) -> Result<()> {
        if !self.is_proven {
            probe::prove(&mut self.kernel, &self.config).context("not ready")?;
            self.is_proven = true;
            self.health.unblock(DATAPATH);
        }
        Ok(())
    }

    /// Writes whatever has changed. Nothing is written from a partial view.
    fn sync(&mut self) -> Result<()> {
        self.sync_services()?;
        self.ranges_are_stale |= self.model.take_ranges_changed();
        if self.has_synced && self.ranges_are_stale {
            self.ranges_are_stale =
                !ranges::write(&self.model, &mut self.kernel, self.config.is_nftables_mode)?;
        }
        Ok(())
    }

    fn sync_services(&mut self) -> Result<()> {
        self.node_is_stale |= self.model.take_node_changed();
        if !self.model.is_synced()
            || (self.has_synced
                && !self.node_is_stale
                && !self.model.has_dirty()
                && !self.services.has_backlog(&self.kernel))
        {
            return Ok(());
        }
        let started = Instant::now();
        self.health.queued();
        self.metrics.sync.queued(self.model.take_changes());
        if self.node_is_stale {
            self.health.set_node(self.model.node());
            let node_port_addresses = self.kernel.write_node(
                &self.config,
                self.model.facts(),
                &self.reports.borrow().network,
            )?;
            self.services.set_node_port_addresses(node_port_addresses);
        }
        if self.config.node_ejection && self.ejector.is_none() {
            self.ejector = Some(Ejector::start(
                &self.kernel.datapath.maps,
                self.nodes.clone(),
                self.metrics.clone(),
                &mut self.model,
            )?);
        }
        let written = self
            .services
            .write_changed(&mut self.model, &mut self.kernel);
        self.kernel.tell_flows()?;
        written?;
        self.node_is_stale = false;

        self.health.updated();
        self.metrics.sync.finished(
            if self.has_synced {
                SyncKind::Partial
            } else {
                SyncKind::Full
            },
            started.elapsed(),
        );
        if !self.has_synced {
            // The last agent may have stopped between a write and telling the flows.
            self.kernel.recheck_flows()?;
            self.has_synced = true;
            self.health.unblock(FIRST_SYNC);
            tracing::info!(services = self.model.keys().count(), "serving");
            heap::release_freed_memory();
        }
        Ok(())
    }

    /// Logs an error once, however often it is met in a row.
    fn note(&mut self, step: Result<()>) {
        if let Err(error) = step {
            let error = format!("{error:#}");
            if self.last_error.as_ref() != Some(&error) {
                tracing::error!("{error}");
                self.last_error = Some(error);
            }
        }
    }
}
