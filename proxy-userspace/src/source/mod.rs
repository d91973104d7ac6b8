//! Where the model's events come from: an API server, or manifests on disk.

mod api;
mod decode;
mod manifests;
mod schema;
mod steering;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};

pub use self::api::{Requests, Warning};
pub use self::manifests::manifest_warnings;
use crate::config::{Config, SourceConfig};
use crate::metrics::Metrics;
use crate::model::{Event, Model, Name, NodeAddresses};

/// A source waits for the agent when this many events are unread, which bounds its memory.
const QUEUE_LENGTH: usize = 1024;

pub struct Source {
    /// Dropping it stops the source.
    pub events: mpsc::Receiver<Event>,
    pub nodes: NodeDirectory,
}

impl Source {
    /// Posts what it is sent as Events. Manifests have nowhere to post them.
    pub fn warnings(&self, node_name: &str) -> Option<mpsc::Sender<Warning>> {
        match &self.nodes.0 {
            Directory::Api(cluster) => Some(api::keep_posting(cluster, node_name)),
            Directory::Manifests(_) => None,
        }
    }
}

/// Looks up other nodes on demand: watching them all would cost every node a copy of every Node.
#[derive(Clone)]
pub struct NodeDirectory(Directory);

#[derive(Clone)]
enum Directory {
    Api(Arc<api::Cluster>),
    Manifests(manifests::Nodes),
}

impl NodeDirectory {
    /// Watches them all after all, until the receiver is dropped. Its first change is the first list.
    pub fn follow_all(&self) -> watch::Receiver<NodeAddresses> {
        match &self.0 {
            Directory::Api(cluster) => api::follow_nodes(cluster),
            Directory::Manifests(nodes) => {
                let mut nodes = nodes.clone();
                nodes.mark_changed();
                nodes
            }
        }
    }

    /// A node's primary IP in each family, or none if there is no such node. Each call may be a
    /// request to the API server, so ask before the answer is urgent, and keep it.
    pub async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        match &self.0 {
            Directory::Api(cluster) => api::node_addresses(cluster, name).await,
            Directory::Manifests(nodes) => {
                let name = Name::new(name);
                Ok(nodes.borrow().get(&name).cloned().unwrap_or_default())
            }
        }
    }
}

/// Starts following the configured source. Unusable credentials or manifests are an error here. An
/// API server that doesn't answer is not: it is tried until it does.
pub async fn start(config: &Config, metrics: Arc<Metrics>) -> Result<Source> {
    let (sender, events) = mpsc::channel(QUEUE_LENGTH);
    let directory = match &config.source {
        SourceConfig::Api(api) => {
            let cluster = api::Cluster::new(api, metrics).await?;
            api::follow(&cluster, &config.node_name, sender);
            Directory::Api(cluster)
        }
        SourceConfig::Manifests(path) => {
            Directory::Manifests(manifests::follow(path, &config.node_name, sender)?)
        }
    };
    Ok(Source {
        events,
        nodes: NodeDirectory(directory),
    })
}

/// Such as `v1.34.3`. Manifests have none.
pub async fn server_version(config: &Config) -> Result<Option<String>> {
    let SourceConfig::Api(api) = &config.source else {
        return Ok(None);
    };
    let cluster = api::Cluster::new(api, Metrics::new()).await?;
    api::server_version(&cluster).await.map(Some)
}

/// Reads the source once, and gives up after `patience`.
pub async fn snapshot(config: &Config, patience: Duration) -> Result<Model> {
    let metrics = Metrics::new();
    let mut events = start(config, metrics.clone()).await?.events;
    let mut model = Model::new(config.node_facts());
    let deadline = tokio::time::Instant::now() + patience;
    while !model.is_synced() {
        let event = tokio::time::timeout_at(deadline, events.recv())
            .await
            .ok()
            .flatten();
        model.apply(event.with_context(|| {
            let awaited: Vec<_> = model.awaited().map(|resource| resource.plural()).collect();
            let cause = metrics
                .api
                .last_error()
                .unwrap_or_else(|| format!("no answer in {patience:?}"));
            format!("can't list {}: {cause}", awaited.join(", "))
        })?);
    }
    Ok(model)
}
