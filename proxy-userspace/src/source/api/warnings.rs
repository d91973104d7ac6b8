//! Posting Events on a Service, for what its owner can fix.
//!
//! Every node meets the same problem at the same moment. So only a few, drawn by lot, post it.
//! They all give it the same name, and the API server keeps the first.

use std::sync::Arc;
use std::time::Duration;

use http::Request;
use http::header::CONTENT_TYPE;
use kube::core::params::ListParams;
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::sleep;

use super::connection::{Cluster, Connection};
use super::failure::Failure;
use crate::model::ServiceKey;

/// On average. The chance that none does is 1 in 3,000.
const POSTING_NODES: u32 = 8;
const QUEUE_LENGTH: usize = 64;
const INTERVAL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);
const TRIES: u32 = 3;
const LONGEST_MESSAGE: usize = 1024;
const REST_WHEN_FORBIDDEN: Duration = Duration::from_secs(600);

pub struct Warning {
    pub service: ServiceKey,
    pub reason: &'static str,
    /// It must be the same on every node.
    pub message: String,
}

/// It takes no more while its queue is full.
pub fn keep_posting(cluster: &Arc<Cluster>, node: &str) -> Sender<Warning> {
    let (sender, warnings) = mpsc::channel(QUEUE_LENGTH);
    tokio::spawn(post_all(cluster.clone(), node.to_owned(), warnings));
    sender
}

fn wins_lot(nodes: u32, random: &mut fastrand::Rng) -> bool {
    random.u32(..nodes) < POSTING_NODES
}

async fn post_all(cluster: Arc<Cluster>, node: String, mut warnings: Receiver<Warning>) {
    let mut random = fastrand::Rng::new();
    while let Some(warning) = warnings.recv().await {
        while cluster.spread.nodes() == 0 {
            sleep(INTERVAL).await;
        }
        if !wins_lot(cluster.spread.nodes(), &mut random) {
            continue;
        }
        let mut connection = Connection::new(&cluster);
        for tries in 1..=TRIES {
            let posted = post(&mut connection, &node, &warning).await;
            sleep(INTERVAL * tries).await;
            match posted.map_err(|failure| (failure.code(), failure)) {
                Ok(()) | Err((Some(409), _)) => break,
                // A namespace that is being deleted takes no Events either.
                Err((Some(403), failure)) if !failure.to_string().contains("terminated") => {
                    tracing::warn!(
                        "can't post Events, so Services' problems are only in this log: {failure}"
                    );
                    sleep(REST_WHEN_FORBIDDEN).await;
                    break;
                }
                Err((_, failure)) if tries == TRIES => {
                    tracing::warn!(service = %warning.service, "can't post an Event: {failure}");
                }
                Err(_) => connection.start_over(),
            }
        }
    }
}

async fn post(connection: &mut Connection, node: &str, warning: &Warning) -> Result<(), Failure> {
    let (namespace, name) = (
        warning.service.namespace.as_str(),
        warning.service.name.as_str(),
    );
    let base = format!("/api/v1/namespaces/{namespace}");
    // `kubectl describe` finds an object's Events by its uid.
    let by_name = ListParams::default()
        .match_any()
        .fields(&format!("metadata.name={name}"));
    let lookup = kube::core::Request::new(format!("{base}/services")).list(&by_name)?;
    let list: Value = connection
        .send_in_background(lookup, PATIENCE)
        .await?
        .whole()
        .await?;
    let Some(uid) = list["items"][0]["metadata"]["uid"].as_str() else {
        return Ok(());
    };
    let message = &warning.message[..warning.message.floor_char_boundary(LONGEST_MESSAGE)];
    let digest = ring::digest::digest(&ring::digest::SHA256, [uid, message].concat().as_bytes());
    let digest = u64::from_be_bytes(digest.as_ref().first_chunk().copied().unwrap_or_default());
    let now = format!("{:.0}", jiff::Timestamp::now());
    let event = json!({
        "metadata": {"name": format!("{name}.{digest:016x}")},
        "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid},
        "type": "Warning",
        "reason": warning.reason,
        "message": message,
        "source": {"component": "ebpf-proxy", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let request = Request::post(format!("{base}/events")).header(CONTENT_TYPE, "application/json");
    let request = request.body(event.to_string().into_bytes());
    let request = request.map_err(|error| Failure::Broken(error.to_string()))?;
    connection
        .send_in_background(request, PATIENCE)
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_nodes_post_however_many_there_are() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut posting = |nodes| (0..nodes).filter(|_| wins_lot(nodes, &mut random)).count();
        assert_eq!([1, 3, 8].map(&mut posting), [1, 3, 8]);
        for nodes in [9, 100, 5000].repeat(20) {
            assert!((1..=20).contains(&posting(nodes)));
        }
    }
}
