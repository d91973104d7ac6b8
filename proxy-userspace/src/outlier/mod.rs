//! Noticing dead nodes and failing backends long before Kubernetes does.

mod backends;
mod departed;
mod failures;
mod handshakes;
mod nodes;
mod probe;
mod verdict;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use proxy_common::node::Signal;
use proxy_common::service::NodeId;
use tokio::task::JoinHandle;

use self::backends::Backends;
use self::departed::Departed;
pub use self::nodes::Finding;
use self::nodes::Nodes;
use crate::config::Config;
use crate::datapath::Maps;
use crate::datapath::writer::{Writer, node_id};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::source::NodeDirectory;

/// How often the handshakes are looked at.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Has the last agent's ejections of nodes last through this one's start. Abort the task then.
/// It ends by itself after a minute, since nothing would notice a node's return if the start hung.
pub fn extend_ejections(config: &Config) -> Option<JoinHandle<()>> {
    let signals = Maps::open(&config.pin_dir).ok()?.signals();
    let renew = move || {
        signals.is_leased(Signal::FailoverLease).unwrap_or(false)
            && signals.lease(Signal::FailoverLease).is_ok()
    };
    (config.node_ejection && renew()).then(|| {
        tokio::spawn(async move {
            for _ in 0..60 {
                tokio::time::sleep(Duration::from_secs(1)).await;
                renew();
            }
        })
    })
}

pub struct Outliers {
    /// Each is `None` if it is turned off.
    nodes: Option<Nodes>,
    backends: Option<Backends>,
    departed: Departed,
    /// UDP flows may be on a node or backend that has been ejected.
    has_stale_flows: bool,
}

impl Outliers {
    /// Takes over what the last agent ejected. It needs no API server for that.
    pub fn start(
        config: &Config,
        maps: &Maps,
        directory: NodeDirectory,
        metrics: &Arc<Metrics>,
    ) -> Result<Self> {
        if !config.backend_ejection {
            backends::take_all_back(maps)?;
        }
        let nodes = config
            .node_ejection
            .then(|| Nodes::start(maps, directory, metrics.clone()));
        let backends = config
            .backend_ejection
            .then(|| Backends::start(maps, metrics.clone()));
        Ok(Self {
            nodes: nodes.transpose()?,
            backends: backends.transpose()?,
            departed: Departed::new(metrics.clone()),
            has_stale_flows: false,
        })
    }

    /// Call it before the first sync, once the model is whole.
    pub fn meet_cluster(&mut self, model: &mut Model) -> Result<()> {
        (self.nodes.as_mut()).map_or(Ok(()), |nodes| nodes.learn_names(model))
    }

    /// Call it every [`POLL_INTERVAL`].
    pub fn poll(&mut self, model: &mut Model, writer: &mut Writer, maps: &Maps) -> Result<()> {
        let departures = writer.take_departures();
        let mut result = Ok(());
        if let Some(backends) = &mut self.backends {
            result = (backends.poll(&departures, writer))
                .map(|moves_udp| self.has_stale_flows |= moves_udp)
                .context("can't follow the failing backends");
        }
        if let Some(nodes) = &mut self.nodes {
            self.departed.poll(departures, nodes, model, maps);
        }
        self.with_nodes(model, writer, Nodes::poll).and(result)
    }

    /// Resolves when a probing task ends. Pass the result to [`Self::conclude`].
    pub async fn finding(&mut self) -> (NodeId, Finding) {
        match &mut self.nodes {
            Some(nodes) => nodes.finding().await,
            None => std::future::pending().await,
        }
    }

    pub fn conclude(
        &mut self,
        finding: (NodeId, Finding),
        model: &mut Model,
        writer: &Writer,
    ) -> Result<()> {
        self.with_nodes(model, writer, |nodes, model| nodes.conclude(finding, model))
    }

    /// Whether flows must check their backends, once the model's changes are written.
    pub fn take_stale_flows(&mut self) -> bool {
        std::mem::take(&mut self.has_stale_flows)
    }

    fn with_nodes(
        &mut self,
        model: &mut Model,
        writer: &Writer,
        act: impl FnOnce(&mut Nodes, &mut Model) -> Result<()>,
    ) -> Result<()> {
        let Some(nodes) = &mut self.nodes else {
            return Ok(());
        };
        let before = model.facts().ejected.clone();
        act(nodes, model).context("can't follow the other nodes")?;
        let after = &model.facts().ejected;
        self.has_stale_flows |= *after != before;
        let returned =
            HashSet::from_iter(before.difference(after).map(|name| node_id(name.as_str())));
        match &mut self.backends {
            Some(backends) if !returned.is_empty() => Ok(backends.pardon_nodes(&returned, writer)?),
            _ => Ok(()),
        }
    }
}
