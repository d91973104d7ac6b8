//! What `--observe` has found.

use prometheus::{IntCounter, IntCounterVec};

use super::registrar::Registrar;

pub struct ObservedMetrics {
    pub same: IntCounter,
    pub different: IntCounter,
    differences: IntCounterVec,
    skips: IntCounterVec,
}

impl ObservedMetrics {
    pub(super) fn new(registry: &Registrar) -> Self {
        let verdicts = registry.counters(
            "ebpf_proxy_observed_connections_total",
            "kube-proxy's connections, by whether this proxy could have done the same.",
            &["verdict"],
        );
        Self {
            same: verdicts.with_label_values(&["same"]),
            different: verdicts.with_label_values(&["different"]),
            differences: registry.counters(
                "ebpf_proxy_observed_differences_total",
                "Connections that this proxy would have treated differently.",
                &["reason"],
            ),
            skips: registry.counters(
                "ebpf_proxy_observed_skips_total",
                "Connections that got no verdict.",
                &["reason"],
            ),
        }
    }

    pub fn count_different(&self, reason: &'static str, count: u64) {
        self.different.inc_by(count);
        self.differences.with_label_values(&[reason]).inc_by(count);
    }

    pub fn count_skipped(&self, reason: &'static str, count: u64) {
        self.skips.with_label_values(&[reason]).inc_by(count);
    }
}
