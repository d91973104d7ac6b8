//! A ClusterIP at work, in a sealed lab with no Kubernetes.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lab::{Backend, Cluster, Config, Family, Host, Node, PATIENCE, Source, Target};
use lab::{in_parallel, tcp, within};
use serde_json::Value;

const REQUESTS: usize = 90;

/// Shows a ClusterIP at work, with no Kubernetes.
#[derive(Parser)]
#[command(name = "cargo xtask demo")]
struct Arguments {}

fn main() -> Result<()> {
    Arguments::parse();
    lab::seal();

    step("A node with ebpf-proxy, three web pods and a client, each a network namespace");
    let cluster = Cluster::start(Config {
        source: Source::Manifests,
        zones: vec!["demo".into()],
        ..Config::default()
    })?;
    let node = cluster.node(0);
    let pods = in_parallel(["web-a", "web-b", "web-c"], |name| node.backend(name))?;
    let client = node.pod("client")?;
    for pod in pods.iter().map(|pod| &**pod).chain([&client]) {
        println!("   {:8}{}", pod.name(), pod.ips().v4);
    }
    node.wait_until_ready()?;

    step("A Service and its EndpointSlice are saved in the folder given to --manifests");
    let mut web = cluster.service_nowait("web", |s| {
        s.named("web")
            .families(&[Family::V4])
            .ports([tcp(80)])
            .backends(&pods)
    })?;
    let target = web.cluster_ip(80)[0];
    println!(
        "   web is {}, an address that no device has",
        target.address
    );
    wait_for_backends(node, 3)?;
    show_requests(&client, target, &pods, &pods)?;
    show_map(node, "services")?;
    show_map(node, "backends")?;

    step("web-b leaves the EndpointSlice");
    let staying = [&pods[0], &pods[2]];
    web.change_nowait(|s| s.backends(staying))?;
    wait_for_backends(node, 2)?;
    show_requests(&client, target, &pods, staying)?;
    show_map(node, "backends")?;

    step("The agent is killed with SIGKILL, and the kernel keeps serving");
    node.kill_proxy();
    show_requests(&client, target, &pods, staying)?;

    println!(
        "\nThe agent wrote no netfilter rule for this Service. The lab vanishes with this program."
    );
    Ok(())
}

fn step(title: &str) {
    println!("\n== {title}");
}

fn wait_for_backends(node: &Node, count: usize) -> Result<()> {
    within(PATIENCE, || {
        let (frontends, backends) = (node.map_entries("services")?, node.map_entries("backends")?);
        ensure!(
            frontends.len() == 1 && backends.len() == count,
            "the agent has not written the Service:\n{}",
            node.proxy_log()
        );
        Ok(())
    })
}

/// Draws who answered, and fails unless that is each of `expected` and no other.
fn show_requests<'a>(
    client: &Host,
    target: Target,
    pods: &[Backend],
    expected: impl IntoIterator<Item = &'a Backend>,
) -> Result<()> {
    let mut answers = BTreeMap::<_, usize>::new();
    client.enter(|| {
        for _ in 0..REQUESTS {
            let answer = client.probe_here(target, PATIENCE)?.answer()?;
            *answers.entry(answer.backend).or_default() += 1;
        }
        Ok(())
    })?;
    println!(
        "\n   {REQUESTS} requests from the client to {}:",
        target.address
    );
    for pod in pods {
        let count = answers.get(pod.name()).copied().unwrap_or(0);
        println!("   {:8}{count:2} {}", pod.name(), "█".repeat(count));
    }
    let expected = expected.into_iter().map(Backend::name);
    ensure!(answers.keys().eq(expected), "the wrong pods answered");
    Ok(())
}

/// Prints bpftool's dump with an entry on each line.
fn show_map(node: &Node, name: &str) -> Result<()> {
    println!("\n   $ bpftool map dump pinned PIN_DIR/{name}    # shortened");
    let mut lines = Vec::new();
    for entry in node.map_entries(name)? {
        let entry = entry.get("formatted").context("the map has no BTF")?;
        lines.push(format!(
            "{}  ->  {}",
            shorten(&entry["key"]),
            shorten(&entry["value"])
        ));
    }
    lines.sort();
    lines.iter().for_each(|line| println!("   {line}"));
    Ok(())
}

/// Writes addresses as people do, and leaves out padding, hashes and unused options.
fn shorten(value: &Value) -> String {
    let Value::Object(fields) = value else {
        return value.to_string();
    };
    if let Ok(octets) = serde_json::from_value::<[u8; 16]>(value["octets"].clone()) {
        return Ipv6Addr::from(octets).to_canonical().to_string();
    }
    if let (1, Some(only)) = (fields.len(), fields.values().next()) {
        return shorten(only);
    }
    let shown = fields.iter().filter(|(name, field)| {
        let is_internal = name.starts_with('_') || ["tag", "node"].contains(&name.as_str());
        !is_internal && (**field != 0 || *name == "slot")
    });
    let shown: Vec<_> = shown
        .map(|(name, field)| format!("{name}={}", shorten(field)))
        .collect();
    shown.join(" ")
}
