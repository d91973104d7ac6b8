//! The real CNI bandwidth plugin. It puts an `ingress` qdisc on a pod's veth, and fails if it
//! finds a `clsact` one there, which is what tc programs need on a kernel without tcx.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::Host;
use serde_json::{Value, json};

use crate::testbed::{Testbed, packets_sent};

pub fn the_plugin_runs_after_the_proxy(t: &Testbed) -> Result<()> {
    // A real node has the plugin in its page cache, and runs it right after it makes the veth.
    plugin(t, "VERSION", &t.pod)?;
    let pod = t.a().pod_nowait("limited")?;
    let added = plugin(t, "ADD", &pod)?;
    is_limited_and_served(t, &pod, &added)
}

pub fn the_plugin_runs_before_the_proxy(t: &Testbed) -> Result<()> {
    t.a().stop_proxy()?;
    let pod = t.a().pod("limited")?;
    let added = plugin(t, "ADD", &pod)?;
    t.start_proxy(t.a(), t.a().launch())?;
    t.cluster.settle()?;
    is_limited_and_served(t, &pod, &added)
}

fn is_limited_and_served(t: &Testbed, pod: &Host, added: &Value) -> Result<()> {
    // Once the agent has attached to a later pod, it has made its choice for this one.
    t.await_tc_path(&t.a().pod("later")?)?;

    // All that the pod sends must pass the device that limits it.
    let limiter = added["interfaces"][2]["name"].as_str();
    let limiter = limiter.with_context(|| format!("the plugin made no device: {added}"))?;
    for targets in [t.web.cluster_ip(80).tcp(), t.web.cluster_ip(80).udp()] {
        let before = packets_sent(t.a(), limiter)?;
        let answers = pod.reaches(targets, t.backends())?;
        answers.seen_as(pod)?;
        let limited = packets_sent(t.a(), limiter)? - before;
        ensure!(
            limited >= answers.0.len() as u64,
            "only {limited} packets passed the limit"
        );
    }
    pod.reaches(t.web.node_port(t.a(), 80), t.backends())?;
    plugin(t, "CHECK", pod)?;
    plugin(t, "DEL", pod).map(drop)
}

/// Runs the plugin for a pod on A, as a container runtime does, and returns its result.
fn plugin(t: &Testbed, command: &str, pod: &Host) -> Result<Value> {
    let plugins = env::var_os("CNI_PATH").context("CNI_PATH must name the plugins' folder")?;
    let config = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "type": "bandwidth",
        "ingressRate": 100_000_000,
        "ingressBurst": 10_000_000,
        "egressRate": 100_000_000,
        "egressBurst": 10_000_000,
        "prevResult": {
            "cniVersion": "1.0.0",
            "interfaces": [
                {"name": t.a().veth_of(pod)},
                {"name": "eth0", "sandbox": pod.netns_path()},
            ],
        },
    });
    let file = t.cluster.scratch_dir()?.join("config");
    fs::write(&file, config.to_string())?;
    let output = t.a().enter(|| {
        Ok(Command::new(Path::new(&plugins).join("bandwidth"))
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", pod.ips().v4.to_string())
            .env("CNI_NETNS", pod.netns_path())
            .env("CNI_IFNAME", "eth0")
            .stdin(fs::File::open(file)?)
            .output()?)
    })?;
    let result = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "CNI {command} failed: {result}");
    Ok(serde_json::from_str(&result).unwrap_or_default())
}
