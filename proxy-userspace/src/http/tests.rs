use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::*;
use crate::model::samples::list;
use crate::model::{Node, PerFamily, ServiceKey};
use crate::plan::HealthCheck;
use crate::testing::{config, private_network};

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Answer {
    fn json(&self) -> Value {
        assert!(self.head.contains("Content-Type: application/json"));
        assert!(self.head.contains("X-Content-Type-Options: nosniff"));
        serde_json::from_str(&self.body).unwrap()
    }
}

/// Waits for the listener to appear.
async fn get(address: &str, path: &str) -> Answer {
    for _ in 0..1000 {
        let Ok(mut stream) = TcpStream::connect(address).await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).await.unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        return Answer {
            status: head[9..12].parse().unwrap(),
            head: head.into(),
            body: body.into(),
        };
    }
    panic!("nothing listens on {address}");
}

/// Waits for the listener to go.
async fn is_closed(address: &str) -> bool {
    for _ in 0..1000 {
        if TcpStream::connect(address).await.is_err() {
            return true;
        }
        sleep(Duration::from_millis(10)).await;
    }
    false
}

fn start(flags: &str) -> Result<(Arc<Health>, Servers)> {
    let config = config(flags)?;
    let health = Health::new(&config, &["sync", "datapath"]);
    let servers = serve(&config, &health, &Metrics::new())?;
    Ok((health, servers))
}

const HEALTH: &str = "127.0.0.1:10256";
const METRICS: &str = "127.0.0.1:10249";

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn health_follows_stuck_changes_and_the_nodes_eligibility() {
    private_network();
    let (health, _servers) = start("--iptables-sync-period=5ms").unwrap();
    let statuses = async || {
        [
            get(HEALTH, "/healthz").await.status,
            get("[::1]:10256", "/livez").await.status,
        ]
    };
    assert_eq!(statuses().await, [200, 200]);
    assert_eq!(get(HEALTH, "/livez").await.json().get("nodeEligible"), None);

    for node in [
        None,
        Some(Node {
            leaving: true,
            ..Node::default()
        }),
    ] {
        health.set_node(node.as_ref());
        assert_eq!(statuses().await, [503, 200]);
        let body = get(HEALTH, "/healthz").await.json();
        assert_eq!(
            (&body["healthy"], &body["nodeEligible"]),
            (&true.into(), &false.into())
        );
    }
    health.set_node(Some(&Node::default()));
    health.queued();
    sleep(Duration::from_millis(11)).await;
    health.queued();
    assert_eq!(statuses().await, [503, 503]);
    health.updated();
    assert_eq!(statuses().await, [200, 200]);

    let metrics = get(METRICS, "/metrics").await.body;
    assert!(
        metrics.contains("kubeproxy_proxy_healthz_total{code=\"503\"} 5\n"),
        "{metrics}"
    );
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn readiness_names_what_it_waits_for() {
    private_network();
    let (health, _servers) = start("").unwrap();
    health.unblock("sync");
    let answer = get(HEALTH, "/readyz").await;
    assert_eq!(
        (answer.status, &answer.json()["waitingFor"]),
        (503, &json!(["datapath"]))
    );
    health.unblock("datapath");
    assert_eq!(get(HEALTH, "/readyz").await.status, 200);
    health.block("sync");
    assert_eq!(get(HEALTH, "/readyz").await.status, 503);
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn the_metrics_port_describes_the_proxy() {
    private_network();
    let _servers = start("--cluster-cidr=10.244.0.0/16").unwrap();
    assert_eq!(get(METRICS, "/proxyMode").await.body, "ebpf");
    assert_eq!(get(METRICS, "/healthz?verbose").await.body, "ok");
    assert_eq!(
        get(METRICS, "/configz").await.json()["kubeproxy.config.k8s.io"]["clusterCIDR"],
        "10.244.0.0/16"
    );
    assert_eq!(get(METRICS, "/other").await.status, 404);
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_busy_port_is_retried_or_fatal() {
    private_network();
    let kube_proxy = std::net::TcpListener::bind(HEALTH).unwrap();
    let error = start("--bind-address-hard-fail").err().unwrap();
    assert_eq!(error.to_string(), "can't listen on 0.0.0.0:10256");

    let _servers = start("").unwrap();
    assert_eq!(get(METRICS, "/healthz").await.status, 200);
    drop(kube_proxy);
    assert_eq!(get(HEALTH, "/healthz").await.status, 200);
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn idle_clients_give_way_to_a_probe() {
    private_network();
    let _servers = start("--bind-address-hard-fail").unwrap();
    let mut idle = Vec::new();
    for _ in 0..listener::MAX_CONNECTIONS {
        idle.push(TcpStream::connect(HEALTH).await.unwrap());
    }
    assert_eq!(get(HEALTH, "/healthz").await.status, 200);
    let oldest = tokio::time::timeout(Duration::from_secs(5), idle[0].read_u8()).await;
    assert_eq!(
        oldest.unwrap().unwrap_err().kind(),
        std::io::ErrorKind::UnexpectedEof
    );
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_health_check_port_follows_its_service_and_the_nodes_addresses() {
    private_network();
    let (health, servers) = start("--iptables-sync-period=5ms").unwrap();
    let mut ports = servers.health_check_ports();
    let key = ServiceKey::new("shop", "web");
    let check = |port, v4, v6| {
        Some(HealthCheck {
            port,
            local_ready: PerFamily { v4, v6 },
        })
    };
    ports.set_addresses(list("127.0.0.1 ::1"));
    ports.update(&key, check(32000, Some(2), Some(0)));

    health.set_node(None);
    let answer = get("127.0.0.1:32000", "/any/path").await;
    let service = json!({"namespace": "shop", "name": "web"});
    assert_eq!(
        answer.json(),
        json!({"service": service, "localEndpoints": 2, "serviceProxyHealthy": true})
    );
    assert!(answer.head.contains("X-Load-Balancing-Endpoint-Weight: 2"));
    assert_eq!(
        [answer.status, get("[::1]:32000", "/").await.status],
        [200, 503]
    );

    health.queued();
    sleep(Duration::from_millis(11)).await;
    assert_eq!(get("127.0.0.1:32000", "/").await.status, 503);

    ports.update(&key, check(32001, Some(1), None));
    ports.set_addresses(list("127.0.0.2 ::1"));
    assert_eq!(
        get("127.0.0.2:32001", "/").await.json()["localEndpoints"],
        1
    );
    for address in ["127.0.0.1:32000", "127.0.0.1:32001", "[::1]:32001"] {
        assert!(is_closed(address).await, "{address}");
    }
    ports.update(&key, None);
    assert!(is_closed("127.0.0.2:32001").await);
}
