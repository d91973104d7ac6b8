//! How the API server is doing, as seen from here.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus::{HistogramVec, IntCounterVec};

use super::registrar::{Registrar, lock};

/// client-go's.
const BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

pub struct ApiMetrics {
    requests: IntCounterVec,
    durations: HistogramVec,
    /// `None` when there is no API server to hear from.
    last_contact: Mutex<Option<Instant>>,
    last_error: Mutex<Option<String>>,
}

impl ApiMetrics {
    pub(super) fn new(registry: &Registrar) -> Self {
        Self {
            requests: registry.counters(
                "rest_client_requests_total",
                "Requests to the API server.",
                &["code", "host", "method"],
            ),
            durations: registry.histograms(
                "rest_client_request_duration_seconds",
                "Time until the API server starts to answer.",
                &["host", "verb"],
                BUCKETS.into(),
            ),
            last_contact: Mutex::default(),
            last_error: Mutex::default(),
        }
    }

    /// `code` is `None` for a request that got no answer.
    pub fn request(&self, host: &str, method: &str, code: Option<u16>, duration: Duration) {
        let code = code.map_or("<error>".into(), |code| code.to_string());
        self.requests
            .with_label_values(&[&code, host, method])
            .inc();
        self.durations
            .with_label_values(&[host, method])
            .observe(duration.as_secs_f64());
    }

    /// Starts the clock, so that a server that never answers shows too.
    pub fn expect_contact(&self) {
        lock(&self.last_contact).get_or_insert_with(Instant::now);
    }

    pub fn contact(&self) {
        *lock(&self.last_contact) = Some(Instant::now());
    }

    pub fn since_contact(&self) -> Option<Duration> {
        lock(&self.last_contact).map(|time| time.elapsed())
    }

    pub fn set_last_error(&self, error: String) {
        *lock(&self.last_error) = Some(error);
    }

    pub fn last_error(&self) -> Option<String> {
        lock(&self.last_error).clone()
    }

    pub(super) fn scrape(&self, registry: &Registrar) {
        if let Some(age) = self.since_contact() {
            let help = "Time since a list or watch last heard from the API server.";
            registry.constant(
                "ebpf_proxy_api_last_contact_age_seconds",
                help,
                age.as_secs_f64(),
            );
        }
    }
}
