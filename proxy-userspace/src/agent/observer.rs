//! The loop of `--observe`. It loads no program, and writes nothing to the kernel.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::watch;

use super::host;
use super::lifecycle::{every, stop_request};
use crate::config::{Config, Observe};
use crate::datapath::conntrack::{self, Translation};
use crate::http::{self, Health};
use crate::kube_proxy::KubeProxy;
use crate::metrics::Metrics;
use crate::model::{Event, Model, Resource};
use crate::observe::{Comparison, Detector, Locator, Observation};
use crate::{admin, datapath, source};

const FIRST_SYNC: &str = "sync";
const TICK: Duration = Duration::from_millis(250);
const SETTINGS_INTERVAL: Duration = Duration::from_secs(5);
/// A watch that works is heard from more often than this.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// kube-proxy's settings, or why they are not known.
type TheirConfig = Result<Config, String>;

pub async fn observe(config: Config, options: Observe) -> Result<()> {
    ensure!(
        datapath::pinned_version(&config.pin_dir)?.is_none(),
        "an earlier agent's programs still serve this node, and --observe would let them go stale: \
         run `ebpf-proxy cleanup` first, or the chart's `mode: remove`"
    );
    let mut connections = conntrack::new_connections()?;
    let metrics = Metrics::new();
    let health = Health::new(&config, &[FIRST_SYNC]);
    let mut source = source::start(&config, metrics.clone()).await?;
    let _servers = http::serve(&on_own_ports(&config, options), &health, &metrics)?;
    let mut stop = Box::pin(stop_request(&config)?);
    let mut their_config = follow_kube_proxy(&config);
    let mut requests = admin::listen_as_observer();

    let model = Model::new(config.node_facts());
    let mut observer = Observer {
        comparison: Comparison::new(options.grace, metrics.observed(), Instant::now()),
        locator: Locator::open().context("can't list the node's devices")?,
        ours: detector(&config, &model)?,
        theirs: None,
        their_config: Err("it has not been asked yet".into()),
        config,
        model,
    };
    let mut ticks = every(TICK);
    loop {
        tokio::select! {
            biased;
            reason = &mut stop => {
                tracing::info!("{reason}");
                return Ok(());
            }
            _ = ticks.tick() => {
                observer.on_tick(metrics.api.since_contact().is_some_and(|age| age > LONGEST_SILENCE));
            }
            Some(request) = requests.recv() => request.answer(|()| observer.summary()),
            Ok(()) = their_config.changed() => {
                observer.their_config = their_config.borrow_and_update().clone();
                observer.renew_detectors()?;
            }
            event = source.events.recv() => {
                let was_synced = observer.model.is_synced();
                observer.on_event(event.context("the source of Services has stopped")?)?;
                if observer.model.is_synced() && !was_synced {
                    observer.comparison.unsettle(Instant::now());
                    tracing::info!(services = observer.model.keys().count(), "observing");
                    health.unblock(FIRST_SYNC);
                }
            }
            flow = connections.recv() => {
                observer.on_connection(flow.context("conntrack's events have stopped")?);
            }
        }
    }
}

/// The configured ports are kube-proxy's.
fn on_own_ports(config: &Config, options: Observe) -> Config {
    let mut own = config.clone();
    own.healthz_address = None;
    own.metrics_address = (config.metrics_address)
        .map(|address| SocketAddr::new(address.ip(), options.metrics_port))
        .filter(|address| address.port() != 0);
    own
}

fn follow_kube_proxy(config: &Config) -> watch::Receiver<TheirConfig> {
    let (sender, receiver) = watch::channel(Err(String::new()));
    let config = config.clone();
    tokio::spawn(async move {
        loop {
            let read = match config.metrics_address {
                Some(address) => KubeProxy::at(address).masquerade_settings(&config).await,
                None => Err(anyhow!("metricsBindAddress is empty")),
            };
            let read = read.map_err(|error| format!("{error:#}"));
            if read != *sender.borrow() {
                if let Err(cause) = &read {
                    tracing::warn!(
                        "can't read kube-proxy's settings, so what the CNI masquerades will count as a difference: {cause}"
                    );
                }
                let _ = sender.send(read);
            }
            tokio::time::sleep(SETTINGS_INTERVAL).await;
        }
    });
    receiver
}

fn detector(config: &Config, model: &Model) -> Result<Detector> {
    Ok(Detector {
        settings: host::settings(config, Some(model.facts()), None)?,
        mode: config.detect_local.clone(),
    })
}

struct Observer {
    config: Config,
    their_config: TheirConfig,
    ours: Detector,
    theirs: Option<Detector>,
    model: Model,
    locator: Locator,
    comparison: Comparison,
}

impl Observer {
    fn on_event(&mut self, event: Event) -> Result<()> {
        // A list passes over the states since the last watch.
        if let Event::ListFinished(Resource::Services | Resource::Slices) = event {
            self.comparison.unsettle(Instant::now());
        }
        self.model.apply(event);
        // Only a serving agent's metrics use these, and they would pile up.
        self.model.take_changes();
        if self.model.is_synced() {
            self.comparison.follow(&mut self.model, Instant::now());
        }
        if self.model.take_node_changed() {
            self.comparison.unsettle(Instant::now());
            self.renew_detectors()?;
        }
        Ok(())
    }

    fn renew_detectors(&mut self) -> Result<()> {
        self.ours = detector(&self.config, &self.model)?;
        self.theirs = (self.their_config.as_ref().ok())
            .map(|config| detector(config, &self.model))
            .transpose()?;
        Ok(())
    }

    fn on_connection(&mut self, flow: Option<Translation>) {
        let Some(flow) = flow else {
            return self.comparison.note_lost_events();
        };
        let now = Instant::now();
        if !self.model.is_synced() || !self.comparison.may_concern(&flow, &self.model, now) {
            return;
        }
        let node = (&self.config, self.model.facts());
        match (self.locator).locate(&flow, node, (&self.ours, self.theirs.as_ref())) {
            Ok(connection) => {
                (self.comparison).add(connection, &self.ours.settings, &self.model, now)
            }
            // The devices changed faster than they could be listed.
            Err(_) => self.comparison.note_lost_events(),
        }
    }

    fn on_tick(&mut self, is_cut_off: bool) {
        let now = Instant::now();
        if is_cut_off {
            self.comparison.unsettle(now);
        }
        self.locator.refresh();
        (self.comparison).conclude(&self.ours.settings, &self.model, now);
    }

    fn summary(&self) -> Observation {
        Observation {
            version: env!("CARGO_PKG_VERSION").into(),
            node: self.model.facts().name.to_string(),
            awaiting: (self.model.awaited())
                .map(|resource| resource.plural().into())
                .collect(),
            kube_proxy_error: self.their_config.as_ref().err().cloned(),
            ..self.comparison.summary()
        }
    }
}
