//! Lists and watches on the API server, with the rights of `system:node-proxier`.
//!
//! kube supplies credentials, TLS and request building. The watch loop is our own, because kube's
//! buffers whole list pages, takes minutes to notice a dead connection, and can't tell that etcd
//! has gone back in time.

mod body;
mod connection;
mod credentials;
mod failure;
mod nodes;
mod pacing;
mod proxy;
mod requests;
mod selection;
mod stream;
#[cfg(test)]
mod tests;
mod transport;
mod version;
mod warnings;
mod watcher;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::core::params::ListParams;
use tokio::sync::mpsc::Sender;
use tokio::time::{sleep, timeout};
use tracing::debug;

pub use connection::Cluster;
use connection::Connection;
use failure::Failure;
pub use nodes::follow_nodes;
pub use requests::Requests;
use selection::Selection;
use stream::{ListPart, ListReader, Summary};
pub use version::server_version;
pub use warnings::{Warning, keep_posting};
use watcher::Watcher;

use crate::model::{Event, Object, Resource};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(60);
const COUNT_INTERVAL: Duration = Duration::from_secs(20 * 60);
const COUNT_RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub fn follow(cluster: &Arc<Cluster>, node_name: &str, events: Sender<Event>) {
    let (cluster, node_name) = (cluster.clone(), node_name.to_owned());
    tokio::spawn(async move {
        let run = async {
            // The addresses go first, so that no Service is ever planned without them.
            let mut known = Vec::new();
            announce_addresses(&cluster, &mut known, &events).await;
            let watchers = Resource::ALL.map(|resource| {
                Watcher::new(
                    Connection::new(&cluster),
                    Selection::new(resource, &node_name),
                    events.clone(),
                )
                .run()
            });
            let announcer = async {
                loop {
                    sleep(RESOLVE_INTERVAL).await;
                    announce_addresses(&cluster, &mut known, &events).await;
                }
            };
            let watchers = futures::future::join_all(watchers);
            tokio::join!(watchers, announcer, keep_counting_nodes(&cluster))
        };
        tokio::select! {
            _ = run => {}
            () = events.closed() => {}
        }
    });
}

/// The cluster's size has to be known before an outage, when there is a server to ask.
async fn keep_counting_nodes(cluster: &Arc<Cluster>) {
    loop {
        let (mut connection, mut interval) = (Connection::new(cluster), COUNT_RETRY_INTERVAL);
        for _ in cluster.servers() {
            match count_nodes(&mut connection).await {
                Ok(count) => {
                    debug!("the cluster has {count} nodes");
                    cluster.spread.set_nodes(count);
                    interval = COUNT_INTERVAL;
                    break;
                }
                Err(failure) => debug!("can't count the nodes: {failure}"),
            }
            connection.start_over();
        }
        drop(connection);
        sleep(pacing::jittered(interval)).await;
    }
}

async fn count_nodes(connection: &mut Connection) -> Result<u32, Failure> {
    let request = Selection::new(Resource::Node, "").count()?;
    let body = connection.send_in_background(request, LOOKUP_TIMEOUT);
    let Summary { metadata } = body.await?.whole().await?;
    let others = metadata.remaining_item_count.unwrap_or(0);
    Ok(u32::try_from(others).map_or(u32::MAX, |others| others.saturating_add(1)))
}

/// `known` holds each server's last addresses, which stand while its name fails to resolve.
async fn announce_addresses(
    cluster: &Cluster,
    known: &mut Vec<Vec<SocketAddr>>,
    events: &Sender<Event>,
) {
    known.resize(cluster.servers().len(), Vec::new());
    let lookups =
        cluster
            .servers()
            .iter()
            .zip(known.iter_mut())
            .map(|(url, addresses)| async move {
                let (host, port) = proxy::host_and_port(url);
                if let Ok(Ok(found)) = timeout(
                    Duration::from_secs(2),
                    tokio::net::lookup_host((host, port)),
                )
                .await
                {
                    *addresses = found
                        .map(|address| SocketAddr::new(address.ip().to_canonical(), port))
                        .collect();
                }
            });
    futures::future::join_all(lookups).await;
    let mut addresses = known.concat();
    addresses.sort_unstable();
    let _ = events.send(Event::ApiServers(addresses)).await;
}

pub async fn node_addresses(cluster: &Arc<Cluster>, name: &str) -> Result<Vec<IpAddr>> {
    let mut connection = Connection::new(cluster);
    let selection = Selection::new(Resource::Node, name);
    let lookup = async {
        let body = connection
            .send_in_background(
                selection.list(ListParams::default().match_any())?,
                LOOKUP_TIMEOUT,
            )
            .await?;
        let mut list = ListReader::new(body, Resource::Node);
        while let Some(part) = list.next().await? {
            if let ListPart::Item(Some(Event::Put(Object::Node(node)))) = part {
                return Ok(node.primary_ips.ips().collect());
            }
        }
        Ok::<_, Failure>(Vec::new())
    };
    lookup
        .await
        .with_context(|| format!("can't look up node {name:?}"))
}
