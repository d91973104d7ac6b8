//! The watch loop against a scripted server, for answers that a real one can't be made to give on
//! cue. `tests/control_plane.rs` has the real one.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::failure::Failure;
use super::stream::WatchReader;
use super::*;
use crate::config::ApiConfig;
use crate::metrics::Metrics;
use crate::model::{Model, NodeFacts};
use crate::testing::private_network;

const SERVER: &str = "127.0.0.1:6443";
const CACHED: &str = "resourceVersion=0";
const CONSISTENT: &str = "limit=2000";
const VERIFY: &str = "limit=1 ";

async fn connection() -> (TcpListener, Connection) {
    private_network();
    let servers = vec![format!("http://{SERVER}").parse().unwrap()];
    let cluster = Cluster::new(
        &ApiConfig {
            kubeconfig: None,
            servers,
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

/// Answers the next request, which must have each word of `expected`. The body arrives a few bytes
/// at a time, and ends when the returned stream is dropped.
async fn answer(server: &TcpListener, expected: &str, status: u16, body: &str) -> TcpStream {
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
        expected.split('&').all(|word| request.contains(word)),
        "expected {expected}, got {request}"
    );
    let mut stream = stream.into_inner();
    stream.set_nodelay(true).unwrap();
    stream
        .write_all(format!("HTTP/1.1 {status} Status\r\nConnection: close\r\n\r\n").as_bytes())
        .await
        .unwrap();
    for piece in body.as_bytes().chunks(5) {
        // The client may have seen enough.
        let _ = stream.write_all(piece).await;
        tokio::task::yield_now().await;
    }
    stream
}

struct Script {
    server: TcpListener,
    events: mpsc::Receiver<Event>,
    model: Model,
}

impl Script {
    async fn start(resource: Resource) -> Self {
        let (server, connection) = connection().await;
        let (sender, events) = mpsc::channel(100);
        tokio::spawn(Watcher::new(connection, Selection::new(resource, "here"), sender).run());
        Self {
            server,
            events,
            model: Model::new(NodeFacts::new("here")),
        }
    }

    /// Has listed Services `a` and `b` at version 10.
    async fn listed() -> Self {
        let script = Self::start(Resource::Services).await;
        script.answer(CACHED, 200, &list(10, "a b")).await;
        script
    }

    async fn answer(&self, expected: &str, status: u16, body: &str) {
        answer(&self.server, expected, status, body).await;
    }

    /// Waits for a watch from `version`, and gives the Services known by then.
    async fn watches_from(&mut self, version: u32) -> String {
        self.answer(&format!("watch=true&resourceVersion={version} "), 200, "")
            .await;
        self.services()
    }

    fn services(&mut self) -> String {
        while let Ok(event) = self.events.try_recv() {
            self.model.apply(event);
        }
        let mut names: Vec<_> = self.model.keys().map(|key| key.name.as_str()).collect();
        names.sort_unstable();
        names.join(" ")
    }
}

/// A name that ends in `!` makes a Service that can't be decoded.
fn service(name: &str, version: u32) -> serde_json::Value {
    json!({
        "metadata": {"name": name.trim_end_matches('!'), "resourceVersion": version.to_string(), "uid": "é\"]},"},
        "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": if name.ends_with('!') { -1 } else { 80 }}]},
    })
}

fn list(version: u32, names: &str) -> String {
    let items: Vec<_> = names
        .split_whitespace()
        .map(|name| service(name, 1))
        .collect();
    format!(
        r#"{{"n": 12345, "metadata": {{"resourceVersion": "{version}"}}, "items": {:#} }}"#,
        json!(items)
    )
}

fn change(kind: &str, name: &str, version: u32) -> String {
    format!(
        "{}\n",
        json!({"type": kind, "object": service(name, version)})
    )
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_watch_that_is_cut_short_resumes_after_its_last_event() {
    let mut script = Script::listed().await;
    let changes = [
        ("ADDED", "c", 11),
        ("MODIFIED", "a!", 12),
        ("DELETED", "b!", 13),
        ("BOOKMARK", "", 20),
    ];
    let body = changes
        .map(|(kind, name, version)| change(kind, name, version))
        .concat()
        + "{\"type\":";
    script
        .answer("watch=true&resourceVersion=10", 200, &body)
        .await;
    script.answer(VERIFY, 200, &list(25, "a")).await;
    assert_eq!(script.watches_from(20).await, "a c");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn an_expired_version_is_listed_again_however_it_is_announced() {
    for (status, body) in [
        (200, "{\"type\":\"ERROR\",\"object\":{\"code\":410}}\n"),
        (410, ""),
    ] {
        let mut script = Script::listed().await;
        script.answer("watch=true", status, body).await;
        script.answer(CACHED, 200, &list(30, "a! c bad! d")).await;
        assert_eq!(script.watches_from(30).await, "a c d");
    }
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_busy_server_is_not_asked_for_a_list() {
    let mut script = Script::listed().await;
    script.answer("watch=true", 429, "").await;
    script.answer(VERIFY, 429, "").await;
    script.answer(VERIFY, 200, &list(10, "")).await;
    assert_eq!(script.watches_from(10).await, "a b");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn an_older_state_is_believed_only_from_etcd() {
    let mut script = Script::listed().await;
    script.answer("watch=true", 503, "").await;
    script.answer(CACHED, 200, &list(5, "stale")).await;
    script
        .answer(
            CONSISTENT,
            200,
            &list(6, "a").replace(r#""6""#, r#""6", "continue": "more""#),
        )
        .await;
    script
        .answer("continue=more", 200, &list(6, "restored"))
        .await;
    assert_eq!(script.watches_from(6).await, "a restored");

    script.answer(VERIFY, 200, &list(3, "")).await;
    script
        .answer(
            CONSISTENT,
            200,
            r#"{"items": null, "metadata": {"resourceVersion": "3"}}"#,
        )
        .await;
    assert_eq!(script.watches_from(3).await, "");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn nothing_is_pruned_for_an_answer_that_is_not_a_whole_list() {
    let mut script = Script::listed().await;
    script.answer("watch=true", 500, "").await;
    let whole = list(30, "a");
    for body in [
        &whole[..whole.len() - 1],
        "<html>",
        r#"{"metadata": {"resourceVersion": "30"}}"#,
        r#"{"items": []}"#,
    ] {
        script.answer(CACHED, 200, body).await;
    }
    let _pending = answer(&script.server, CACHED, 200, "").await;
    assert_eq!(script.services(), "a b");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_cluster_without_service_cidrs_has_none() {
    let mut script = Script::start(Resource::ServiceCidrs).await;
    script.answer("/servicecidrs", 404, "").await;
    let finished = async {
        while script.events.recv().await.unwrap() != Event::ListFinished(Resource::ServiceCidrs) {}
    };
    timeout(Duration::from_secs(20), finished).await.unwrap();
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_watch_that_is_silent_past_its_end_has_hung() {
    let (server, mut connection) = connection().await;
    let request = Selection::new(Resource::Services, "")
        .list(ListParams::default())
        .unwrap();
    let (_open, body) = tokio::join!(
        answer(&server, "", 200, ""),
        connection.send(request, Duration::from_secs(1))
    );
    let mut watch = WatchReader::new(body.unwrap(), Resource::Services, Instant::now());
    assert!(matches!(watch.next().await, Err(Failure::Unreachable(_))));
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_snapshot_gives_up_on_a_dead_server_and_says_why() {
    private_network();
    let config = crate::testing::config(&format!("--master http://{SERVER}")).unwrap();
    let snapshot = crate::source::snapshot(&config, Duration::from_millis(2100));
    let error = timeout(Duration::from_secs(20), snapshot)
        .await
        .unwrap()
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.starts_with("can't list services") && error.contains("Connection refused"),
        "{error}"
    );
}
