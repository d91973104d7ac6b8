//! A load balancer that passes packets through unchanged: multipath routes on the one client.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, ControlPlane, Host};
use serde_json::{Value, json};

use crate::fields::{list, text};
use crate::http;

/// Gives each LoadBalancer Service an address, and routes that to its healthy nodes.
pub fn run(cluster: &Cluster, client: &Host, is_over: &AtomicBool) -> Result<()> {
    let api = cluster.control_plane()?;
    // Each connection picks its own node.
    client.sysctl(&[("ipv4/fib_multipath_hash_policy", "1")])?;
    let mut routes: HashMap<String, String> = HashMap::new();
    while !is_over.load(Ordering::Relaxed) {
        let services = api.get("/api/v1/services?fieldSelector=spec.type=LoadBalancer")?;
        let mut wanted = HashMap::new();
        for service in list(&services["items"]) {
            match service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str() {
                None => assign(api, service, cluster.external_ips().v4)?,
                Some(ip) => wanted
                    .extend(next_hops(cluster, client, service).map(|hops| (ip.to_owned(), hops))),
            }
        }
        for ip in routes.keys().filter(|ip| !wanted.contains_key(*ip)) {
            client.ip(&format!("route delete {ip}"))?;
        }
        for (ip, hops) in wanted
            .iter()
            .filter(|(ip, hops)| routes.get(*ip) != Some(*hops))
        {
            client.ip(&format!("route replace {ip} {hops}"))?;
        }
        routes = wanted;
        thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

fn assign(api: &ControlPlane, service: &Value, ip: Ipv4Addr) -> Result<()> {
    let metadata = &service["metadata"];
    let [namespace, name] = ["namespace", "name"].map(|key| text(&metadata[key]));
    let path = format!("/api/v1/namespaces/{namespace}/services/{name}/status");
    let patch = json!({
        "metadata": {"resourceVersion": metadata["resourceVersion"]},
        "status": {"loadBalancer": {"ingress": [{"ip": ip}]}},
    });
    let (status, reply) = api.request("PATCH", &path, &patch)?;
    // One that has changed meanwhile gets its turn in the next round.
    ensure!(matches!(status, 200 | 404 | 409), "{path} gave {reply}");
    Ok(())
}

/// The end of an `ip route` command, unless no node is healthy.
fn next_hops(cluster: &Cluster, client: &Host, service: &Value) -> Option<String> {
    let spec = &service["spec"];
    let health_port = (spec["healthCheckNodePort"].as_u64()).and_then(|port| port.try_into().ok());
    let healthy = (cluster.nodes().iter().map(|node| node.ips().v4)).filter(|ip| {
        health_port.is_none_or(|port| {
            http::is_healthy(client, SocketAddr::new((*ip).into(), port), "/healthz")
        })
    });
    // Each node keeps its own affinity, so a client has to stay with one node.
    let is_sticky = spec["sessionAffinity"] == "ClientIP";
    let chosen = healthy.take(if is_sticky { 1 } else { usize::MAX });
    let hops: String = chosen.map(|ip| format!(" nexthop via {ip}")).collect();
    (!hops.is_empty()).then_some(hops)
}
