//! Clients of each kind, and counting what becomes of their connections.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use lab::{Cluster, Cni, Config, Host, PATIENCE, Spec, Target, Targets, in_parallel};
use serde_json::Value;

pub const NO_EJECTION: &str = "--backend-ejection=false";
pub const RETRIES: &str = "ebpf-proxy/connect-retries";
pub const SCHEDULER: &str = "ebpf-proxy/scheduler";
/// Stands for a backend's name in a [`Counts`].
pub const REFUSED: &str = "refused";

pub fn ejects(config: &Config) -> bool {
    !config.launch.flags.iter().any(|flag| flag == NO_EJECTION)
}

pub fn only_retries(config: &Config) -> bool {
    !ejects(config)
}

/// Without `br_netfilter`, only the tc path serves two pods on one bridge.
pub fn retries_anywhere(config: &Config) -> bool {
    only_retries(config) && config.cni != Cni::BridgeNoNetfilter
}

/// A client of the first node, and the TCP targets at which it reaches a NodePort Service.
pub struct Client {
    pub host: Host,
    pub targets: Targets,
    pub is_node: bool,
}

/// A pod, a sandboxed pod, a machine outside the cluster, and the node.
pub fn clients(c: &Cluster, web: &Spec) -> Result<[Client; 4]> {
    let node = c.node(0);
    let (cluster_ip, node_port) = (web.cluster_ip(80).tcp(), web.node_port(node, 80).tcp());
    let client = |host, targets, is_node| Client {
        host,
        targets,
        is_node,
    };
    Ok([
        client(
            node.pod("pod")?,
            cluster_ip.clone() + cluster_ip.v4_mapped(),
            false,
        ),
        client(node.unhooked_pod("sandbox")?, cluster_ip.clone(), false),
        client(c.outsider("outsider")?, node_port.clone(), false),
        client(
            node.host_network_pod("daemon"),
            cluster_ip + node_port,
            true,
        ),
    ])
}

/// How many connections each backend answered, and how many ended in each other way.
#[derive(Debug, Default)]
pub struct Counts(pub BTreeMap<String, usize>);

impl Counts {
    pub fn of(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    fn count(outcomes: Vec<String>) -> Self {
        let mut counts = Self::default();
        outcomes
            .into_iter()
            .for_each(|name| *counts.0.entry(name).or_default() += 1);
        counts
    }
}

fn outcome(client: &Host, target: Target) -> Result<String> {
    let answer = client.probe_here(target, PATIENCE)?.answer();
    Ok(answer.map_or_else(|failure| failure.to_string(), |answer| answer.backend))
}

/// Makes `count` connections, one after another, to each target in turn.
pub fn in_turn(client: &Host, targets: &[Target], count: usize) -> Result<Counts> {
    let targets = targets.iter().cycle().take(count);
    client
        .enter(|| targets.map(|target| outcome(client, *target)).collect())
        .map(Counts::count)
}

/// The same, all at once.
pub fn at_once(client: &Host, targets: &[Target], count: usize) -> Result<Counts> {
    let targets = targets.iter().cycle().take(count);
    client
        .enter(|| in_parallel(targets, |target| outcome(client, *target)))
        .map(Counts::count)
}

/// How often the host's TCP has had to send a SYN again.
pub fn retransmits(host: &Host) -> Result<usize> {
    let table = host.enter(|| Ok(fs::read_to_string("/proc/thread-self/net/netstat")?))?;
    let mut lines = table.lines().map(str::split_whitespace);
    let (names, values) = lines.next().zip(lines.next()).context("no TCP counters")?;
    let found = names.zip(values).find(|(name, _)| *name == "TCPSynRetrans");
    Ok(found.context("no such counter")?.1.parse()?)
}

/// Runs `ebpf-proxy` on the first node.
pub fn text(c: &Cluster, line: &str) -> Result<String> {
    c.node(0).cli_text(line)
}

pub fn json(c: &Cluster, line: &str) -> Result<Value> {
    c.node(0).cli_json(line)
}

/// The Service's ejected backends, as `status` shows them.
pub fn ejected(c: &Cluster, web: &Spec) -> Result<Vec<Value>> {
    let mut all: Vec<Value> =
        serde_json::from_value(json(c, "status")?["ejected_backends"].take())?;
    let own = format!("/{}:", web.name);
    all.retain(|backend| {
        backend["service"]
            .as_str()
            .is_some_and(|label| label.contains(&own))
    });
    Ok(all)
}

/// Adds rules to one of a node's filter hooks, for both families: `{ip}` is the family's
/// word, and `{0}` and `{1}` are the two hosts' addresses.
pub fn firewall(node: &Host, hook: &str, rule: &str, hosts: [&Host; 2]) -> Result<()> {
    let [first, second] = hosts.map(|host| host.ips().both());
    let rules = ["ip", "ip6"]
        .into_iter()
        .zip(first.into_iter().zip(second))
        .map(|(ip, (first, second))| {
            let rule = rule
                .replace("{0}", &first.to_string())
                .replace("{1}", &second.to_string());
            rule.replace("{ip}", ip) + "\n"
        });
    let rules = String::from_iter(rules);
    let chain = format!("chain on_{hook} {{\ntype filter hook {hook} priority 0\n{rules}}}");
    node.nft(&format!("table inet blocks {{\n{chain}\n}}"))
        .map(drop)
}
