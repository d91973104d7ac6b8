//! What is read from each version of the API server, with the rights that it gives kube-proxy.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, ControlPlane, eventually};
use serde_json::{Value, json};

use crate::follower::Follower;
use crate::objects::{SERVICES, move_to, write};

pub fn the_current_server(cluster: &Cluster, api: &ControlPlane) -> Result<()> {
    objects_are_followed(cluster, api, 2)?;

    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node-proxier";
    let mut role = api.get(path)?;
    let rules = role["rules"].as_array_mut().context("no rules")?;
    rules.retain(|rule| rule["resources"] != json!(["servicecidrs"]));
    write(api, "PUT", path, role)?;
    // The server takes a moment to act on a role.
    eventually(|| {
        let follower = Follower::start(cluster, api)?;
        follower.sees("web", Some("10.244.0.2"))?;
        follower.reports("going without servicecidrs: status 403")
    })
}

/// The first to have EndpointSlices as they are today.
pub fn kubernetes_1_21(cluster: &Cluster, api: &ControlPlane) -> Result<()> {
    replace_server(cluster, api, "1.21", &[])?;
    objects_are_followed(cluster, api, 0)
}

pub fn kubernetes_1_29(cluster: &Cluster, api: &ControlPlane) -> Result<()> {
    replace_server(cluster, api, "1.29", &[])?;
    objects_are_followed(cluster, api, 0)
}

pub fn kubernetes_1_32_with_beta_service_cidrs(
    cluster: &Cluster,
    api: &ControlPlane,
) -> Result<()> {
    let flags = [
        "--feature-gates=MultiCIDRServiceAllocator=true",
        "--runtime-config=networking.k8s.io/v1beta1=true",
    ];
    replace_server(cluster, api, "1.32", &flags)?;
    objects_are_followed(cluster, api, 2)
}

/// Starts afresh, so that no role or object of the newer server is left.
fn replace_server(
    cluster: &Cluster,
    api: &ControlPlane,
    version: &str,
    flags: &[&str],
) -> Result<()> {
    (*api.api_server(), *api.etcd()) = (None, None);
    fs::remove_dir_all(api.etcd_dir())?;
    api.start_etcd()?;
    api.start_api_server_from(&format!("kube-apiserver-{version}"), flags)?;
    let running = api.get("/version")?["gitVersion"].to_string();
    ensure!(
        running.contains(&format!("v{version}.")),
        "this is {running}"
    );
    (cluster.nodes().iter()).try_for_each(|node| cluster.apply(&node.object()))
}

fn objects_are_followed(cluster: &Cluster, api: &ControlPlane, service_cidrs: usize) -> Result<()> {
    let headless = json!({"metadata": {"name": "headless"}, "spec": {"clusterIP": "None", "ports": [{"port": 80}]}});
    write(api, "POST", SERVICES, headless)?;
    let follower = Follower::of_web(cluster, api)?;
    follower.sees("headless", None)?;
    eventually(|| follower.reports("the cluster has 3 nodes"))?;
    move_to(api, "web", "10.244.0.2")?;
    follower.sees("web", Some("10.244.0.2"))?;

    for (label, expected) in [(json!(""), None), (Value::Null, Some("10.244.0.2"))] {
        let labels = json!({"service.kubernetes.io/service-proxy-name": label});
        write(
            api,
            "PATCH",
            &format!("{SERVICES}/web"),
            json!({"metadata": {"labels": labels}}),
        )?;
        follower.sees("web", expected)?;
    }

    let labels = json!({"topology.kubernetes.io/zone": "moved"});
    write(
        api,
        "PATCH",
        &format!("/api/v1/nodes/{}", cluster.node(0).name()),
        json!({"metadata": {"labels": labels}}),
    )?;
    eventually(|| {
        let model = follower.model.lock().unwrap();
        ensure!(model.facts().zone == Some("moved".into()));
        ensure!(model.service_cidrs().count() == service_cidrs);
        ensure!(model.facts().api_servers.len() == 2);
        Ok(())
    })?;

    let other = cluster.node(1);
    let addresses = |name| follower.runtime.block_on(follower.nodes.addresses(name));
    cluster.node(0).enter(|| {
        ensure!(addresses(other.name())? == [IpAddr::from(other.ips().v4), other.ips().v6.into()]);
        ensure!(addresses("unknown")?.is_empty());
        Ok(())
    })
}
