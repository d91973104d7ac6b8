//! kube-proxy's HTTP endpoints: node health, Services' health check ports, and metrics.
//!
//! They have a thread of their own, so that a load balancer's probe never waits for a sync.

mod health;
mod health_check;
mod listener;
#[cfg(test)]
mod tests;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use http::StatusCode;
use serde_json::json;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

pub use health::Health;
pub use health_check::HealthCheckPorts;
use listener::{Listener, Reply, json_reply, text_reply};

use crate::config::Config;
use crate::metrics::Metrics;

/// The thread and its listeners, which close when this is dropped.
#[must_use]
pub struct Servers {
    runtime: Handle,
    health: Arc<Health>,
    _listeners: Vec<Listener>,
    _keeps_running: oneshot::Sender<()>,
}

impl Servers {
    pub fn health_check_ports(&self) -> HealthCheckPorts {
        HealthCheckPorts::new(self.runtime.clone(), self.health.clone())
    }
}

/// The thread runs until the sender is dropped.
fn start_thread() -> std::io::Result<(Handle, oneshot::Sender<()>)> {
    // The name is for the runtime's blocking threads, which only scrapes use.
    let runtime = Builder::new_current_thread()
        .thread_name("scrape")
        .enable_all()
        .build()?;
    let (handle, (keeps_running, stop)) = (runtime.handle().clone(), oneshot::channel());
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(stop))?;
    Ok((handle, keeps_running))
}

/// Starts the listeners. A busy address is retried, as kube-proxy may still hold it, unless the
/// configuration makes that an error.
pub fn serve(config: &Config, health: &Arc<Health>, metrics: &Arc<Metrics>) -> Result<Servers> {
    let (runtime, keeps_running) = start_thread().context("can't start the HTTP thread")?;
    // A socket belongs to the runtime that it is made in.
    let _context = runtime.enter();
    let mut listeners = Vec::new();
    let bound = |address: SocketAddr| {
        let socket = config
            .bind_hard_fail
            .then(|| listener::bind(address))
            .transpose();
        socket.with_context(|| format!("can't listen on {address}"))
    };
    let probe_address = (config.probe_port).map(|port| (Ipv4Addr::LOCALHOST, port).into());
    for address in config.healthz_address.into_iter().chain(probe_address) {
        let (health, metrics) = (health.clone(), metrics.clone());
        let answer = move |path: &str| std::future::ready(health_route(path, &health, &metrics));
        listeners.push(Listener::start(
            &runtime,
            "health".into(),
            address,
            bound(address)?,
            answer,
        ));
    }
    if let Some(address) = config.metrics_address {
        let site = Arc::new(MetricsSite {
            metrics: metrics.clone(),
            configz: json!({"kubeproxy.config.k8s.io": config.effective()}),
            scraping: Arc::default(),
        });
        let answer = move |path: &str| site.clone().route(path.to_owned());
        listeners.push(Listener::start(
            &runtime,
            "metrics".into(),
            address,
            bound(address)?,
            answer,
        ));
    }
    Ok(Servers {
        runtime: runtime.clone(),
        health: health.clone(),
        _listeners: listeners,
        _keeps_running: keeps_running,
    })
}

fn health_route(path: &str, health: &Health, metrics: &Metrics) -> Reply {
    let (reply, counter) = match path {
        "/healthz" => (health.healthz(), &metrics.healthz),
        "/livez" => (health.livez(), &metrics.livez),
        "/readyz" => return health.readyz(),
        _ => return not_found(),
    };
    counter.with_label_values(&[reply.status().as_str()]).inc();
    reply
}

struct MetricsSite {
    metrics: Arc<Metrics>,
    configz: serde_json::Value,
    /// A scrape reads the kernel's tables on a thread of its own, so they take turns.
    scraping: Arc<tokio::sync::Mutex<()>>,
}

impl MetricsSite {
    async fn route(self: Arc<Self>, path: String) -> Reply {
        match path.as_str() {
            "/metrics" => self.scrape().await,
            "/proxyMode" => text_reply(StatusCode::OK, "ebpf"),
            "/configz" => json_reply(StatusCode::OK, &self.configz),
            "/healthz" => text_reply(StatusCode::OK, "ok"),
            _ => not_found(),
        }
    }

    async fn scrape(self: Arc<Self>) -> Reply {
        let turn = self.scraping.clone().lock_owned().await;
        let render = move || {
            let _turn = turn;
            self.metrics.render()
        };
        match tokio::task::spawn_blocking(render).await {
            Ok(text) => listener::reply(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                text,
            ),
            Err(error) => text_reply(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }
}

fn not_found() -> Reply {
    text_reply(StatusCode::NOT_FOUND, "404 page not found\n")
}
