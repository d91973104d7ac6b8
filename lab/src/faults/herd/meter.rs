//! What the proxies ask of the API server: from its audit log, and from counters on its port.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Cluster, ControlPlane, Host, program};

/// Totals, or the difference between two of them.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Connections that the server accepted.
    pub connections: u64,
    pub requests: u64,
    /// The requests that list all Services or all slices.
    pub lists: u64,
    /// Sent by the server, headers and TLS included.
    pub bytes: u64,
}

impl Load {
    pub fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            connections: each(self.connections, other.connections),
            requests: each(self.requests, other.requests),
            lists: each(self.lists, other.lists),
            bytes: each(self.bytes, other.bytes),
        }
    }
}

pub struct Meter {
    fabric: Host,
    policy: PathBuf,
    log_path: PathBuf,
    log: BufReader<File>,
    total: Load,
}

impl Meter {
    pub fn new(cluster: &Cluster) -> Result<Self> {
        let dir = cluster.scratch_dir()?;
        let (policy, log_path) = (dir.join("policy"), dir.join("audit.log"));
        let rules = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [{"level": "Metadata", "users": ["system:kube-proxy"]}],
        });
        fs::write(&policy, rules.to_string())?;
        fs::write(&log_path, "")?;
        let port = ControlPlane::PORT;
        cluster.fabric().nft(&format!(
            "table ip load {{
                counter accepted {{ }}
                counter sent {{ }}
                chain out {{
                    type filter hook output priority 10;
                    oifname switch tcp sport {port} counter name sent;
                    oifname switch tcp sport {port} tcp flags syn counter name accepted;
                }}
            }}"
        ))?;
        Ok(Self {
            fabric: cluster.fabric().clone(),
            log: BufReader::new(File::open(&log_path)?),
            policy,
            log_path,
            total: Load::default(),
        })
    }

    /// What the API server needs to write the audit log.
    pub fn flags(&self) -> [String; 2] {
        [
            format!("--audit-policy-file={}", self.policy.display()),
            format!("--audit-log-path={}", self.log_path.display()),
        ]
    }

    /// The totals so far.
    pub fn read(&mut self) -> Result<Load> {
        let mut line = String::new();
        while self.log.read_line(&mut line)? > 0 && line.ends_with('\n') {
            let event: Value = serde_json::from_str(&std::mem::take(&mut line))?;
            let object = &event["objectRef"];
            let is_large =
                object["resource"] == "services" || object["resource"] == "endpointslices";
            self.total.requests += 1;
            self.total.lists +=
                u64::from(event["verb"] == "list" && is_large && object["name"].is_null());
        }
        // The rest of this line is still being written.
        self.log.seek_relative(-(line.len() as i64))?;

        let counters = (self.fabric).run(program("nft")?.args(["-j", "list counters"]))?;
        let counters: Value = serde_json::from_str(&counters)?;
        let counter = |name: &str, unit: &str| {
            let mut all = counters["nftables"].as_array().into_iter().flatten();
            all.find(|entry| entry["counter"]["name"] == name)
                .and_then(|entry| entry["counter"][unit].as_u64())
                .with_context(|| format!("no counter {name}"))
        };
        self.total.connections = counter("accepted", "packets")?;
        self.total.bytes = counter("sent", "bytes")?;
        Ok(self.total)
    }
}
