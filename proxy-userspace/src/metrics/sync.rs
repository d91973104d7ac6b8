//! kube-proxy's metrics about programming the datapath. One sync covers both families, so both
//! `ip_family` series get the same durations.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use prometheus::{GaugeVec, HistogramVec, IntCounter, IntGauge};

use super::registrar::{Registrar, lock, unix_seconds};
use crate::model::{Changes, Family, Policy, ServiceKey};
use crate::plan::{FrontendKind, ServicePlan};

/// Trigger times wait for a sync to succeed, and must not pile up while none does.
const MAX_WAITING_TRIGGERS: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncKind {
    /// Every Service, as at start.
    Full,
    Partial,
}

/// A `traffic_policy` and an `ip_family`.
type PortLabels = [&'static str; 2];

pub struct SyncMetrics {
    duration: HistogramVec,
    full_duration: HistogramVec,
    partial_duration: HistogramVec,
    programming: HistogramVec,
    services: ChangeCount,
    endpoints: ChangeCount,
    last_synced: GaugeVec,
    last_queued: GaugeVec,
    no_local_endpoints: GaugeVec,
    started: SystemTime,
    triggers: Mutex<Vec<(Family, SystemTime)>>,
    /// What each Service adds to `no_local_endpoints`, for the few that add anything.
    starved_ports: Mutex<HashMap<ServiceKey, Vec<PortLabels>>>,
}

struct ChangeCount {
    total: IntCounter,
    pending: IntGauge,
}

impl ChangeCount {
    fn new(registry: &Registrar, noun: &str, kind: &str) -> Self {
        let name = format!("kubeproxy_sync_proxy_rules_{noun}_changes");
        Self {
            total: registry.add(IntCounter::new(
                format!("{name}_total"),
                format!("{kind} changes."),
            )),
            pending: registry.add(IntGauge::new(
                format!("{name}_pending"),
                format!("{kind} changes not yet in the kernel."),
            )),
        }
    }

    fn add(&self, count: u64) {
        self.total.inc_by(count);
        self.pending.add(count as i64);
    }
}

impl SyncMetrics {
    pub(super) fn new(registry: &Registrar, started: SystemTime) -> Self {
        let histograms = |name: &str, help, buckets| {
            let histograms = registry.histograms(
                &format!("kubeproxy_{name}_duration_seconds"),
                help,
                &["ip_family"],
                buckets,
            );
            for family in Family::ALL {
                histograms.with_label_values(&[family.as_str()]);
            }
            histograms
        };
        let gauges = |name: &str, help, labels| {
            registry.gauges(&format!("kubeproxy_sync_proxy_rules_{name}"), help, labels)
        };
        let doubling = || (0..15).map(|power| 0.001 * f64::from(1 << power)).collect();
        let seconds = (1..60)
            .chain((60..120).step_by(5))
            .chain((120..=300).step_by(30))
            .map(f64::from);
        let no_local_endpoints = gauges(
            "no_local_endpoints_total",
            "Service ports with a Local policy whose endpoints are all on other nodes.",
            &["traffic_policy", "ip_family"],
        );
        for family in Family::ALL {
            for policy in ["internal", "external"] {
                no_local_endpoints.with_label_values(&[policy, family.as_str()]);
            }
        }
        Self {
            duration: histograms(
                "sync_proxy_rules",
                "Time to write a batch of changes.",
                doubling(),
            ),
            full_duration: histograms(
                "sync_full_proxy_rules",
                "Time to write every Service.",
                doubling(),
            ),
            partial_duration: histograms(
                "sync_partial_proxy_rules",
                "Time to write the changed Services.",
                doubling(),
            ),
            programming: histograms(
                "network_programming",
                "Time from a pod's or Service's change until it is in the kernel.",
                [0.25, 0.5].into_iter().chain(seconds).collect(),
            ),
            services: ChangeCount::new(registry, "service", "Service"),
            endpoints: ChangeCount::new(registry, "endpoint", "EndpointSlice"),
            last_synced: gauges(
                "last_timestamp_seconds",
                "When changes were last written.",
                &["ip_family"],
            ),
            last_queued: gauges(
                "last_queued_timestamp_seconds",
                "When a change last arrived.",
                &["ip_family"],
            ),
            no_local_endpoints,
            started,
            triggers: Mutex::default(),
            starved_ports: Mutex::default(),
        }
    }

    /// Changes have arrived, and are about to be written.
    pub fn queued(&self, changes: Changes) {
        self.services.add(changes.services);
        self.endpoints.add(changes.slices);
        let mut triggers = lock(&self.triggers);
        triggers.extend(
            changes
                .triggers
                .into_iter()
                .filter(|&(_, time)| time >= self.started),
        );
        triggers.truncate(MAX_WAITING_TRIGGERS);
        for family in Family::ALL {
            self.last_queued
                .with_label_values(&[family.as_str()])
                .set(unix_seconds(SystemTime::now()));
        }
    }

    /// Everything queued is now in the kernel.
    pub fn finished(&self, kind: SyncKind, duration: Duration) {
        let now = SystemTime::now();
        let of_kind = if kind == SyncKind::Full {
            &self.full_duration
        } else {
            &self.partial_duration
        };
        for labels in Family::ALL.map(|family| [family.as_str()]) {
            self.duration
                .with_label_values(&labels)
                .observe(duration.as_secs_f64());
            of_kind
                .with_label_values(&labels)
                .observe(duration.as_secs_f64());
            self.last_synced
                .with_label_values(&labels)
                .set(unix_seconds(now));
        }
        self.services.pending.set(0);
        self.endpoints.pending.set(0);
        for (family, time) in std::mem::take(&mut *lock(&self.triggers)) {
            let latency = now.duration_since(time).unwrap_or_default();
            self.programming
                .with_label_values(&[family.as_str()])
                .observe(latency.as_secs_f64());
        }
    }

    /// A Service has a new plan, or none any more.
    pub fn planned(&self, key: &ServiceKey, plan: Option<&ServicePlan>) {
        let mut starved = lock(&self.starved_ports);
        for labels in starved.remove(key).unwrap_or_default() {
            self.no_local_endpoints.with_label_values(&labels).dec();
        }
        for port in plan
            .iter()
            .flat_map(|plan| &plan.ports)
            .filter(|port| port.has_endpoints)
        {
            for (policy, internal) in [("internal", true), ("external", false)] {
                let mut frontends = port
                    .frontends
                    .iter()
                    .filter(|f| (f.kind == FrontendKind::ClusterIp) == internal);
                if frontends.any(|f| f.policy == Policy::Local)
                    && !port.backends.iter().any(|b| b.in_local_set)
                {
                    let labels = [policy, port.family.as_str()];
                    self.no_local_endpoints.with_label_values(&labels).inc();
                    starved.entry(key.clone()).or_default().push(labels);
                }
            }
        }
    }
}
