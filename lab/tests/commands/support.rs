//! Running a command on a node, and reading its output.

use std::process::Output;

use anyhow::{Context, Result, ensure};
use lab::{Config, Host, Node, Source, eventually};
use serde_json::Value;

/// The slow scenarios that need no API server run beside those that do.
pub fn without_api_server(config: &Config) -> bool {
    config.source == Source::Manifests && config.launch.proxy.is_ours()
}

pub const DATAPATH: &str = "ebpf-proxy/datapath";

/// A new pod, once the tc path has taken over from conntrack on its device.
pub fn pod_on_tc(node: &Node, name: &str) -> Result<Host> {
    let pod = node.pod(name)?;
    let device =
        node.run(lab::program("ip")?.args(["-json", "link", "show", &node.veth_of(&pod)]))?;
    let index = serde_json::from_str::<Value>(&device)?[0]["ifindex"].take();
    eventually(|| {
        let devices = formatted(node, "interfaces")?;
        ensure!(find(&devices, serde_json::json!({"key": index}))?["value"]["takes_flows"] == 1);
        Ok(())
    })?;
    Ok(pod)
}

/// A map's entries, as `bpftool` shows them by field name.
pub fn formatted(node: &Node, map: &str) -> Result<Value> {
    let entries = node.map_entries(map)?.into_iter();
    Ok(entries.map(|mut entry| entry["formatted"].take()).collect())
}

pub fn tc(node: &Node, line: &str) -> Result<String> {
    node.run(lab::program("tc")?.args(line.split(' ')))
}

/// Runs `ebpf-proxy` with the words of `line`, whatever its exit status.
pub fn attempt(node: &Node, line: &str) -> Result<Output> {
    node.enter(|| Ok(node.cli()?.args(line.split(' ')).output()?))
}

pub fn text(node: &Node, line: &str) -> Result<String> {
    node.run(node.cli()?.args(line.split(' ')))
}

pub fn json(node: &Node, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(&text(
        node,
        &format!("{line} -o json"),
    )?)?)
}

/// The message of a command that must fail.
pub fn error(node: &Node, line: &str) -> Result<String> {
    let output = attempt(node, line)?;
    ensure!(
        matches!(output.status.code(), Some(1 | 2)),
        "`{line}` gave {output:?}"
    );
    Ok(String::from_utf8(output.stderr)?)
}

/// The first item of `list` that has all the fields of `wanted`.
pub fn find(list: &Value, wanted: Value) -> Result<&Value> {
    let fields = wanted.as_object().context("not an object")?;
    let mut items = list.as_array().into_iter().flatten();
    items
        .find(|item| fields.iter().all(|(name, value)| item[name] == *value))
        .with_context(|| format!("no {wanted} in {list:#}"))
}

/// Some line of `text` has all of `parts`.
pub fn has_line(text: &str, parts: &[&str]) -> Result<()> {
    let found = text
        .lines()
        .any(|line| parts.iter().all(|part| line.contains(part)));
    ensure!(found, "no line has {parts:?} in:\n{text}");
    Ok(())
}

/// Puts another node's harmless program on `node`'s cgroup while `story` runs, as other software
/// would. `story` is given its id.
pub fn with_foreign_cgroup_program<T>(
    node: &Node,
    lender: &Node,
    story: impl FnOnce(&str) -> Result<T>,
) -> Result<T> {
    let cgroup = node.cgroup_root().display().to_string();
    let id = lender
        .programs()?
        .get("proxy_peer4")
        .context("no such program")?
        .id()
        .to_string();
    node.bpftool(&[
        "cgroup",
        "attach",
        &cgroup,
        "getpeername4",
        "id",
        &id,
        "multi",
    ])?;
    let outcome = story(&id);
    node.bpftool(&["cgroup", "detach", &cgroup, "getpeername4", "id", &id])?;
    outcome
}
