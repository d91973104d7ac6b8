//! Whether this node should get traffic, and whether the agent is ready.
//!
//! Neither depends on the API server being reachable: every node would fail at once, while the
//! kernel still serves.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;
use tracing::info;

use super::listener::{Reply, json_reply, status_of};
use crate::config::{Config, SourceConfig};
use crate::model::Node;

pub struct Health {
    timeout: Duration,
    /// Manifests need not include a Node.
    needs_node: bool,
    state: Mutex<State>,
}

struct State {
    /// When the oldest change that is not yet in the kernel arrived.
    waiting_since: Option<Instant>,
    last_updated: Option<Timestamp>,
    node_eligible: bool,
    blockers: BTreeMap<&'static str, Instant>,
}

impl Health {
    /// Not ready until each of `blockers` is cleared.
    pub fn new(config: &Config, blockers: &[&'static str]) -> Arc<Self> {
        let state = State {
            waiting_since: None,
            last_updated: None,
            // Until the Node has been asked for, a restart must not take the node out of rotation.
            node_eligible: true,
            blockers: blockers
                .iter()
                .map(|&name| (name, Instant::now()))
                .collect(),
        };
        let needs_node = matches!(config.source, SourceConfig::Api(_));
        Arc::new(Self {
            timeout: config.sync_period * 2,
            needs_node,
            state: Mutex::new(state),
        })
    }

    /// A change is waiting to be written.
    pub fn queued(&self) {
        self.state().waiting_since.get_or_insert_with(Instant::now);
    }

    /// Every change so far is in the kernel.
    pub fn updated(&self) {
        let mut state = self.state();
        state.waiting_since = None;
        state.last_updated = Some(Timestamp::now());
    }

    /// Our Node, or `None` if the source is synced and has none.
    pub fn set_node(&self, node: Option<&Node>) {
        self.state().node_eligible = node.map_or(!self.needs_node, |node| !node.leaving);
    }

    pub fn block(&self, name: &'static str) {
        self.state()
            .blockers
            .entry(name)
            .or_insert_with(Instant::now);
    }

    pub fn unblock(&self, name: &'static str) {
        let mut state = self.state();
        if let Some(since) = state.blockers.remove(name) {
            info!(
                "no longer waiting for {name}, after {:.1?}",
                since.elapsed()
            );
            if state.blockers.is_empty() {
                info!("ready");
            }
        }
    }

    pub fn is_live(&self) -> bool {
        self.state()
            .waiting_since
            .is_none_or(|since| since.elapsed() < self.timeout)
    }

    pub(super) fn livez(&self) -> Reply {
        self.report(None)
    }

    pub(super) fn healthz(&self) -> Reply {
        let eligible = self.state().node_eligible;
        self.report(Some(eligible))
    }

    pub(super) fn readyz(&self) -> Reply {
        let waiting: Vec<_> = self.state().blockers.keys().copied().collect();
        json_reply(
            status_of(waiting.is_empty()),
            &json!({"ready": waiting.is_empty(), "waitingFor": waiting}),
        )
    }

    fn report(&self, node_eligible: Option<bool>) -> Reply {
        let healthy = self.is_live();
        let passes = healthy && node_eligible != Some(false);
        let now = Timestamp::now().to_string();
        // Go's zero time stands for "never".
        let updated = self
            .state()
            .last_updated
            .map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        let family = json!({"lastUpdated": updated, "healthy": healthy});
        let mut body = json!({
            "lastUpdated": if passes { &now } else { &updated },
            "currentTime": now,
            "healthy": healthy,
            "status": {"IPv4": family, "IPv6": family},
        });
        if let Some(eligible) = node_eligible {
            body["nodeEligible"] = eligible.into();
        }
        json_reply(status_of(passes), &body)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
