//! The API source, running in this process.

use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use clap::Parser;
use lab::{Cluster, ControlPlane, eventually};
use proxy_userspace::config::{Config, Flags};
use proxy_userspace::metrics::Metrics;
use proxy_userspace::model::{Model, ServiceKey};
use proxy_userspace::plan::plan_of;
use proxy_userspace::source::{self, NodeDirectory};
use tokio::runtime::Handle;

use crate::objects::create;

/// A source and a model on the first node, whose first API address is dead.
pub struct Follower {
    pub model: Arc<Mutex<Model>>,
    metrics: Arc<Metrics>,
    log: tempfile::NamedTempFile,
    pub nodes: NodeDirectory,
    pub runtime: Handle,
}

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

impl Follower {
    /// Follows a cluster that has just been given the Service `web`.
    pub fn of_web(cluster: &Cluster, api: &ControlPlane) -> Result<Self> {
        create(api, "web", "10.244.0.1")?;
        let follower = Self::start(cluster, api)?;
        follower.sees("web", Some("10.244.0.1"))?;
        Ok(follower)
    }

    pub fn start(cluster: &Cluster, api: &ControlPlane) -> Result<Self> {
        let cli = Cli::parse_from([
            "ebpf-proxy".into(),
            format!("--hostname-override={}", cluster.node(0).name()),
            format!("--kubeconfig={}", api.proxy_kubeconfig().display()),
            format!("--master=https://127.0.0.1:1,{}", api.url()),
        ]);
        let config = Config::resolve(&cli.flags)?;
        cluster.node(0).enter(|| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let metrics = Metrics::new();
            let mut source = runtime.block_on(source::start(&config, metrics.clone()))?;
            let model = Arc::new(Mutex::new(Model::new(config.node_facts())));
            let weak = Arc::downgrade(&model);
            let log = tempfile::NamedTempFile::new()?;
            let logger = tracing_subscriber::fmt()
                .with_max_level(tracing::Level::DEBUG)
                .with_writer(log.reopen()?)
                .finish();
            let follower = Self {
                model,
                metrics,
                log,
                nodes: source.nodes,
                runtime: runtime.handle().clone(),
            };
            std::thread::spawn(move || {
                let _logging = tracing::subscriber::set_default(logger);
                while let (Some(event), Some(model)) =
                    (runtime.block_on(source.events.recv()), weak.upgrade())
                {
                    model.lock().unwrap().apply(event);
                }
            });
            Ok(follower)
        })
    }

    /// Waits until the Service has just this backend, or doesn't exist.
    pub fn sees(&self, name: &str, backend: Option<&str>) -> Result<()> {
        eventually(|| {
            let model = self.model.lock().unwrap();
            ensure!(
                model.is_synced(),
                "not synced: {:?}",
                self.metrics.api.last_error()
            );
            let plan = plan_of(&model, &ServiceKey::new("default", name));
            let found = plan.map(|plan| {
                plan.ports[0]
                    .backends
                    .iter()
                    .map(|b| b.address.ip().to_string())
                    .collect::<String>()
            });
            ensure!(
                found.as_deref() == backend,
                "{name} has {found:?}, not {backend:?}"
            );
            Ok(())
        })
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    pub fn reports(&self, cause: &str) -> Result<()> {
        let log = self.log()?;
        ensure!(log.contains(cause), "no {cause:?} in the log:\n{log}");
        Ok(())
    }
}
