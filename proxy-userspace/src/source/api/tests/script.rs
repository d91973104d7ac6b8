//! A server that gives the answers that a test dictates.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::super::*;
use crate::config::{ApiConfig, RateLimit};
use crate::metrics::Metrics;
use crate::model::{Model, NodeFacts};
use crate::testing::private_network;

pub const SERVER: &str = "127.0.0.1:6443";
pub const CACHED: &str = "resourceVersion=0";
pub const CONSISTENT: &str = "limit=2000";
pub const VERIFY: &str = "/namespaces/default/services?&metadata.name";

pub const UNLIMITED: RateLimit = RateLimit {
    qps: -1.0,
    burst: 1,
};

pub async fn connection(rate_limit: RateLimit) -> (TcpListener, Connection) {
    private_network();
    let servers = vec![format!("http://{SERVER}").parse().unwrap()];
    let cluster = Cluster::new(
        &ApiConfig {
            kubeconfig: None,
            servers,
            rate_limit,
        },
        Metrics::new(),
    )
    .await
    .unwrap();
    (
        TcpListener::bind(SERVER).await.unwrap(),
        Connection::new(&cluster),
    )
}

pub async fn answer(server: &TcpListener, expected: &str, status: u16, body: &str) -> TcpStream {
    answer_with(
        server,
        expected,
        &format!("{status} Status"),
        body.as_bytes(),
    )
    .await
}

/// Answers the next request, which must have each word of `expected`, and none that follows a `!`.
/// The body arrives a few bytes at a time, and ends when the returned stream is dropped.
pub async fn answer_with(
    server: &TcpListener,
    expected: &str,
    head: &str,
    body: &[u8],
) -> TcpStream {
    let (stream, _) = timeout(Duration::from_secs(20), server.accept())
        .await
        .unwrap()
        .unwrap();
    let mut stream = BufReader::new(stream);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        assert_ne!(stream.read_line(&mut request).await.unwrap(), 0);
    }
    assert!(
        expected
            .split('&')
            .all(|word| request.contains(word.trim_start_matches('!')) != word.starts_with('!')),
        "expected {expected}, got {request}"
    );
    let mut stream = stream.into_inner();
    stream.set_nodelay(true).unwrap();
    stream
        .write_all(format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes())
        .await
        .unwrap();
    for piece in body.chunks(5) {
        // The client may have seen enough.
        let _ = stream.write_all(piece).await;
        tokio::task::yield_now().await;
    }
    stream
}

pub struct Script {
    pub server: TcpListener,
    pub events: mpsc::Receiver<Event>,
    model: Model,
}

impl Script {
    pub async fn start(resource: Resource) -> Self {
        let (server, connection) = connection(UNLIMITED).await;
        let (sender, events) = mpsc::channel(100);
        tokio::spawn(Watcher::new(connection, Selection::new(resource, "here"), sender).run());
        Self {
            server,
            events,
            model: Model::new(NodeFacts::new("here")),
        }
    }

    /// Has listed Services `a` and `b` at version 10.
    pub async fn listed() -> Self {
        let script = Self::start(Resource::Services).await;
        script.answer(CACHED, 200, &list(10, "a b")).await;
        script
    }

    pub async fn answer(&self, expected: &str, status: u16, body: &str) {
        answer(&self.server, expected, status, body).await;
    }

    /// The server goes away for longer than a brief cut, and comes back at `version`.
    pub async fn outage(&self, version: u32) {
        answer_with(&self.server, VERIFY, "503 Down\r\nRetry-After: 2", b"").await;
        self.answer(VERIFY, 200, &list(version, "")).await;
    }

    /// Waits for a watch from `version`, and gives the Services known by then.
    pub async fn watches_from(&mut self, version: u32) -> String {
        self.answer(&format!("watch=true&resourceVersion={version} "), 200, "")
            .await;
        self.services()
    }

    pub fn services(&mut self) -> String {
        while let Ok(event) = self.events.try_recv() {
            self.model.apply(event);
        }
        let mut names: Vec<_> = self.model.keys().map(|key| key.name.as_str()).collect();
        names.sort_unstable();
        names.join(" ")
    }
}

/// A name that ends in `!` makes a Service that can't be decoded.
pub fn service(name: &str, version: u32) -> serde_json::Value {
    json!({
        "metadata": {"name": name.trim_end_matches('!'), "resourceVersion": version.to_string(), "uid": "é\"]},"},
        "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": if name.ends_with('!') { -1 } else { 80 }}]},
    })
}

pub fn list(version: u32, names: &str) -> String {
    let items: Vec<_> = names
        .split_whitespace()
        .map(|name| service(name, 1))
        .collect();
    format!(
        r#"{{"n": 12345, "metadata": {{"resourceVersion": "{version}"}}, "items": {:#} }}"#,
        json!(items)
    )
}

pub fn change(kind: &str, name: &str, version: u32) -> String {
    format!(
        "{}\n",
        json!({"type": kind, "object": service(name, version)})
    )
}
