//! Prometheus metrics: kube-proxy's under their own names, so that dashboards keep working, and
//! ours under `ebpf_proxy_`.

mod api;
mod observed;
mod registrar;
mod scraped;
mod services;
mod sync;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use prometheus::{IntCounter, IntCounterVec, IntGauge, TextEncoder};
use proxy_common::outlier::Scope;

pub use api::ApiMetrics;
pub use observed::ObservedMetrics;
use registrar::Registrar;
pub use scraped::{KernelStats, TableUse};
pub use services::{PortLabels, PortStats, ServiceStats};
pub use sync::{SyncKind, SyncMetrics};

type KernelReader = Box<dyn Fn() -> Option<KernelStats> + Send + Sync>;

pub struct Metrics {
    pub sync: SyncMetrics,
    pub api: ApiMetrics,
    /// Nodes that were found dead.
    pub ejections: IntCounter,
    /// Nodes that are ejected now.
    pub ejected_nodes: IntGauge,
    /// Connections to backends that went with their node.
    pub connection_resets: IntCounter,
    /// Services that don't fit in the kernel's tables.
    pub refused_services: IntGauge,
    /// Times that the maps have been read back whole.
    pub audits: IntCounter,
    pub(crate) healthz: IntCounterVec,
    pub(crate) livez: IntCounterVec,
    backend_ejections: IntCounterVec,
    node_checks: IntCounterVec,
    repairs: IntCounterVec,
    registry: Registrar,
    started: SystemTime,
    kernel: OnceLock<KernelReader>,
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        let registry = Registrar::default();
        let started = SystemTime::now();
        let backend_ejections = registry.counters(
            "ebpf_proxy_backend_ejections_total",
            "Times a backend was ejected for failing, by the clients that it was ejected for.",
            &["scope"],
        );
        for scope in [Scope::Client, Scope::Node, Scope::Everyone] {
            backend_ejections.with_label_values(&[scope.name()]);
        }
        Arc::new(Self {
            sync: SyncMetrics::new(&registry, started),
            api: ApiMetrics::new(&registry),
            ejections: registry.add(IntCounter::new(
                "ebpf_proxy_ejections_total",
                "Times a node was found dead.",
            )),
            ejected_nodes: registry.add(IntGauge::new(
                "ebpf_proxy_ejected_nodes",
                "Nodes that are ejected now.",
            )),
            connection_resets: registry.add(IntCounter::new(
                "ebpf_proxy_connection_resets_total",
                "Connections reset because their backend had left its Service and its node was dead.",
            )),
            refused_services: registry.add(IntGauge::new(
                "ebpf_proxy_refused_services",
                "Services that the kernel's tables have no capacity for.",
            )),
            audits: registry.add(IntCounter::new(
                "ebpf_proxy_audits_total",
                "Times the Service maps were read back and checked.",
            )),
            healthz: registry.counters(
                "kubeproxy_proxy_healthz_total",
                "Answers to /healthz.",
                &["code"],
            ),
            livez: registry.counters(
                "kubeproxy_proxy_livez_total",
                "Answers to /livez.",
                &["code"],
            ),
            backend_ejections,
            node_checks: registry.counters(
                "ebpf_proxy_node_checks_total",
                "Probes of other nodes that ejected none.",
                &["result"],
            ),
            repairs: registry.counters(
                "ebpf_proxy_repairs_total",
                "Kernel state found damaged and put right.",
                &["kind"],
            ),
            registry,
            started,
            kernel: OnceLock::new(),
        })
    }

    /// Adds the series of `--observe`. Call it once.
    pub fn observed(&self) -> ObservedMetrics {
        ObservedMetrics::new(&self.registry)
    }

    pub fn backend_ejected(&self, scope: Scope) {
        self.backend_ejections
            .with_label_values(&[scope.name()])
            .inc();
    }

    pub fn node_checked(&self, result: &'static str) {
        self.node_checks.with_label_values(&[result]).inc();
    }

    /// A count of 0 makes the series appear, which `increase()` needs to see the first repair.
    pub fn repaired(&self, kind: &'static str, count: u64) {
        self.repairs.with_label_values(&[kind]).inc_by(count);
    }

    /// Logs and counts the repairs of one `place`, if there were any.
    pub fn note_repairs(&self, kind: &'static str, place: &str, count: u64) {
        if count > 0 {
            tracing::warn!(
                kind,
                count,
                "repaired {place}, which something else had changed"
            );
            self.repaired(kind, count);
        }
    }

    /// Sets, once, the function that each scrape calls. It runs off the agent's thread. If it
    /// fails, the scrape leaves its series out, since a zero would look like a reset.
    pub fn read_kernel_with(&self, read: impl Fn() -> Option<KernelStats> + Send + Sync + 'static) {
        let _ = self.kernel.set(Box::new(read));
    }

    /// The text exposition format.
    pub fn render(&self) -> String {
        let scraped = Registrar::default();
        scraped::process(&scraped, self.started);
        self.api.scrape(&scraped);
        let mut services = None;
        if let Some(mut stats) = self.kernel.get().and_then(|read| read()) {
            services = stats.services.take();
            scraped::kernel(&scraped, stats);
        }
        let families = [self.registry.0.gather(), scraped.0.gather()].concat();
        let mut text = TextEncoder::new()
            .encode_to_string(&families)
            .expect("gathered families have names and samples");
        if let Some(services) = services {
            services.write(&mut text).expect("a string takes any text");
        }
        text
    }
}
