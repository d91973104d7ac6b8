//! The agent: one loop from the source's events to the kernel's maps.
//!
//! The loop only does work that follows from a change. Everything that takes longer in a larger
//! cluster, or waits on the kernel, has another thread.

mod audit;
mod growth;
pub(crate) mod host;
mod job;
mod kernel;
mod lifecycle;
mod observer;
mod peers;
mod probe;
mod ranges;
mod removal;
mod services;
mod stats;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use self::job::Job;
use self::kernel::{Finished, Kernel};
pub use self::lifecycle::{block_on, pause};
use self::lifecycle::{claim_pins, every, receive, stop_request};
pub use self::observer::observe;
use self::peers::Peers;
pub use self::removal::cleanup;
use self::services::Services;
use crate::admin;
use crate::config::Config;
use crate::datapath::attach::Report;
use crate::heap;
use crate::http::{self, Health};
use crate::kube_proxy::KubeProxy;
use crate::metrics::{Metrics, SyncKind};
use crate::model::Model;
use crate::outlier::{self, Outliers};
use crate::source;

/// What `/readyz` waits for.
const FIRST_SYNC: &str = "sync";
const DATAPATH: &str = "datapath";
const HOOKS: &str = "hooks";
const NFTABLES: &str = "nftables";

/// How often the maps are spot-checked, and whatever has failed is tried again.
const TICK: Duration = Duration::from_millis(250);

/// Runs until a signal or a changed configuration file. It leaves everything serving.
pub async fn run(config: Config) -> Result<()> {
    heap::use_one_heap();
    let pins = claim_pins(&config)?;
    let extension = outlier::extend_ejections(&config);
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

    let warnings = source.warnings(&config.node_name);
    let mut agent = Agent {
        peers: Peers::adopt(
            &kernel.datapath.maps,
            source.nodes.clone(),
            &config.node_name,
        )?,
        outliers: Outliers::start(&config, &kernel.datapath.maps, source.nodes, &metrics)?,
        services: Services::new(metrics.clone(), servers.health_check_ports(), warnings),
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
    };
    extension.inspect(JoinHandle::abort);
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
            _ = polls.tick() => {
                let Kernel { writer, datapath, .. } = &mut agent.kernel;
                let polled = agent.outliers.poll(&mut agent.model, writer, &datapath.maps);
                agent.follow_ejections().and(polled)
            }
            finding = agent.outliers.finding() => {
                let concluded = agent.outliers.conclude(finding, &mut agent.model, &agent.kernel.writer);
                agent.follow_ejections().and(concluded)
            }
            finished = agent.kernel.finished() => agent.on_finished(finished),
            written = agent.peers.follow() => written,
            changed = agent.reports.changed() => {
                changed.context("the device follower has stopped")?;
                agent.on_network();
                agent.sync()
            }
            Some(request) = requests.recv() => {
                request.answer(|question| admin::answer(question, &agent.model, &agent.config));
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

/// Keeps the node served until kube-proxy does. Only then does it succeed, so `cleanup` can follow.
pub async fn run_until_kube_proxy(mut config: Config) -> Result<()> {
    if crate::datapath::pinned_version(&config.pin_dir)?.is_none() {
        tracing::info!("nothing is pinned on this node, so there is nothing to wait for");
        return Ok(());
    }
    let kube_proxy = KubeProxy::at(config.metrics_address.take().context(
        "--until-kube-proxy reads kube-proxy's metrics, but metricsBindAddress turns them off",
    )?);
    // kube-proxy would exit on finding its port taken.
    config.healthz_address.take_if(|_| config.bind_hard_fail);
    tokio::select! {
        stopped = run(config) => {
            stopped?;
            bail!("stopped before kube-proxy had taken over")
        }
        () = kube_proxy.await_sync() => Ok(()),
    }
}

/// Sets the kernel parameters that kube-proxy sets, and nothing else.
pub fn init_only(config: &Config) {
    host::tune(config);
    host::tune_conntrack(&config.conntrack);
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
    outliers: Outliers,
    peers: Peers,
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

    fn follow_ejections(&mut self) -> Result<()> {
        let synced = if self.model.has_dirty() {
            self.sync()
        } else {
            Ok(())
        };
        if self.outliers.take_stale_flows() {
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
        self.outliers.meet_cluster(&mut self.model)?;
        let written = self
            .services
            .write_changed(&mut self.model, &mut self.kernel);
        self.kernel.tell_flows()?;
        written?;
        self.peers.set_needed(self.services.has_direct_return())?;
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
