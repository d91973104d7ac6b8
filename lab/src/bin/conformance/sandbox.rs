//! A pod's network namespace, connected by the real CNI plugins.

use std::env;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use lab::{Host, Ips, Node};
use serde_json::{Value, json};

use crate::fields::{list, text};

/// Dropping it disconnects it.
pub struct Sandbox<'a> {
    pub host: Host,
    node: &'a Node,
    id: String,
    /// The configuration of each plugin that has connected it.
    plugins: Vec<Value>,
}

impl<'a> Sandbox<'a> {
    pub fn create(node: &'a Node, pod: &Value, dir: &Path) -> Result<Self> {
        let mut sandbox = Self {
            host: node.host_network_pod(node.name()),
            node,
            id: text(&pod["metadata"]["uid"]).into(),
            plugins: Vec::new(),
        };
        if pod["spec"]["hostNetwork"] == true {
            return Ok(sandbox);
        }
        sandbox.host = node.sandbox(text(&pod["metadata"]["name"]))?;
        sandbox.host.ip("link set lo up")?;
        let result = sandbox.add(bridge(node, dir))?;
        let address = |index: usize| {
            let cidr = text(&result["ips"][index]["address"]);
            cidr.split('/').next()?.parse().ok()
        };
        let (Some(IpAddr::V4(v4)), Some(IpAddr::V6(v6))) = (address(0), address(1)) else {
            bail!("the bridge plugin gave no pair of addresses: {result}");
        };
        sandbox.host = sandbox.host.at(Ips { v4, v6 });

        let ports = list(&pod["spec"]["containers"][0]["ports"]).iter();
        let host_ports: Vec<_> = ports.filter(|port| port["hostPort"].is_u64()).collect();
        if !host_ports.is_empty() {
            sandbox.add(json!({
                "type": "portmap",
                "runtimeConfig": {"portMappings": host_ports},
                "prevResult": result,
            }))?;
        }
        Ok(sandbox)
    }

    fn add(&mut self, mut config: Value) -> Result<Value> {
        config["cniVersion"] = "1.0.0".into();
        config["name"] = self.node.name().into();
        let result = self.call("ADD", &config)?;
        self.plugins.push(config);
        Ok(serde_json::from_str(&result)?)
    }

    fn call(&self, verb: &str, config: &Value) -> Result<String> {
        let dir = PathBuf::from(env::var_os("CNI_PATH").context("CNI_PATH is not set")?);
        let mut command = Command::new(dir.join(text(&config["type"])));
        command
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &self.id)
            .env("CNI_NETNS", self.host.netns_path())
            .env("CNI_IFNAME", "eth0");
        self.node.feed(&mut command, &config.to_string())
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        for config in self.plugins.iter().rev() {
            if let Err(error) = self.call("DEL", config) {
                eprintln!("The lab could not disconnect {}: {error:#}", self.host);
            }
        }
    }
}

fn bridge(node: &Node, dir: &Path) -> Value {
    // The lab's own pods have the first addresses.
    let range = |cidr: String, first: &str| {
        let start = cidr.replace(".0.0/16", first).replace("/64", first);
        json!([{"subnet": cidr, "rangeStart": start}])
    };
    let [v4, v6] = node.pod_cidrs();
    json!({
        "type": "bridge",
        "bridge": "cni0",
        "hairpinMode": true,
        "ipam": {
            "type": "host-local",
            "dataDir": dir.join("leases"),
            "ranges": [range(v4, ".1.1"), range(v6, "101")],
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        },
    })
}
