//! An agent with `--observe`, beside a node's kube-proxy.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Cluster, Launch, Node, Process, Spec, eventually};

pub struct Observer<'a> {
    node: &'a Node,
    pub process: Process,
    grace: Duration,
}

impl<'a> Observer<'a> {
    /// Returns once it has listed the cluster. It reports no difference until [`Self::await_grace`].
    pub fn start(c: &Cluster, node: &'a Node, launch: Launch, grace: Duration) -> Result<Self> {
        let mut command = node.proxy_command(&launch)?.context("no agent to start")?;
        command.arg("--observe");
        command.arg(format!("--observe-grace={}ms", grace.as_millis()));
        let mut observer = Self {
            node,
            process: node.spawn(&mut command, &c.scratch_dir()?.join("log"))?,
            grace,
        };
        eventually(|| {
            if let Err(exited) = observer.process.check_running() {
                return Ok(Err(exited));
            }
            let status = observer.status()?;
            ensure!(
                status["awaiting"] == json!([]) && status["kube_proxy_error"].is_null(),
                "{status}"
            );
            Ok(Ok(()))
        })??;
        Ok(observer)
    }

    /// A flag that has an observer on `node` take `specs` for the cluster's Services.
    pub fn misinformed<'s>(
        c: &Cluster,
        node: &Node,
        specs: impl IntoIterator<Item = &'s Spec>,
    ) -> Result<String> {
        let mut items = vec![node.object()];
        items.extend(specs.into_iter().flat_map(Spec::objects));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        let file: PathBuf = c.scratch_dir()?.join("cluster.json");
        fs::write(&file, list.to_string())?;
        Ok(format!("--manifests={}", file.display()))
    }

    /// After this, only the present state of the cluster excuses a connection.
    pub fn await_grace(&self) {
        thread::sleep(self.grace);
    }

    pub fn status(&self) -> Result<Value> {
        let output = self
            .node
            .run(self.node.cli()?.args(["status", "-o=json"]))?;
        Ok(serde_json::from_str(&output)?)
    }

    /// Its status, once every connection that it has seen has a verdict.
    pub fn findings(&self) -> Result<Value> {
        let mut earlier = Value::Null;
        eventually(|| {
            let status = self.status()?;
            let is_steady = std::mem::replace(&mut earlier, status.clone()) == status;
            ensure!(is_steady && status["pending"] == 0, "{status}");
            Ok(status)
        })
    }
}
