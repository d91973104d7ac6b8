//! Stands in for every node's kubelet: it reports the nodes ready, and runs the pods bound to them.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, ControlPlane, Node, Process};
use serde_json::{Value, json};

use crate::container::{self, Image};
use crate::pod::{self, Runtime};

pub struct Kubelet<'a> {
    cluster: &'a Cluster,
    runtime: Runtime<'a>,
}

impl<'a> Kubelet<'a> {
    pub fn new(cluster: &'a Cluster, image: &'a Image, nameserver: Ipv4Addr) -> Result<Self> {
        let runtime = Runtime {
            api: cluster.control_plane()?,
            image,
            nameserver,
            dir: cluster.scratch_dir()?,
        };
        Ok(Self { cluster, runtime })
    }

    /// Returns each node's copy of the program `streams`, which serves exec and logs.
    pub fn register_nodes(&self, streams: &Path) -> Result<Vec<Process>> {
        let Runtime { api, dir, .. } = &self.runtime;
        // The API server does not check a kubelet's certificate, so its own will do.
        let beside_api = |name| -> PathBuf { api.admin_kubeconfig().with_file_name(name) };
        let register = |node: &Node| {
            report_ready(api, node)?;
            let mut command = Command::new(streams);
            command
                .arg(dir)
                .args(["apiserver.crt", "apiserver.key"].map(beside_api));
            // From the pods' cgroup, which the commands that it starts inherit.
            (node.host_network_pod("streams")).spawn(
                container::with_environment(&mut command),
                &dir.join(node.name()),
            )
        };
        self.cluster.nodes().iter().map(register).collect()
    }

    /// Gives each pod a thread, and sends it the pod's changes until the pod is gone.
    pub fn run(&self, is_over: &AtomicBool) -> Result<()> {
        thread::scope(|scope| {
            let mut pods: HashMap<Value, Sender<Value>> = HashMap::new();
            let mut version = "0".to_owned();
            while !is_over.load(Ordering::Relaxed) {
                let watch = format!("/api/v1/pods?watch=1&resourceVersion={version}");
                let (status, events) = self.runtime.api.stream(&watch)?;
                ensure!(status == 200, "{watch} gave {status}");
                for line in BufReader::new(events).lines() {
                    let mut event: Value = serde_json::from_str(&line?)?;
                    let pod = event["object"].take();
                    version = (pod["metadata"]["resourceVersion"].as_str())
                        .with_context(|| format!("{watch} gave {pod}"))?
                        .to_owned();
                    let uid = pod["metadata"]["uid"].clone();
                    if event["type"] == "DELETED" {
                        pods.remove(&uid);
                    } else if let Some(node) = self.node_of(&pod) {
                        let changes = pods.entry(uid).or_insert_with(|| {
                            let (sender, changes) = mpsc::channel();
                            let pod = pod.clone();
                            scope.spawn(move || pod::run(&self.runtime, node, &pod, &changes));
                            sender
                        });
                        // Its thread ends a moment before the last event.
                        let _ = changes.send(pod);
                    }
                }
            }
            Ok(())
        })
    }

    fn node_of(&self, pod: &Value) -> Option<&'a Node> {
        (self.cluster.nodes().iter()).find(|node| pod["spec"]["nodeName"] == node.name())
    }
}

fn report_ready(api: &ControlPlane, node: &Node) -> Result<()> {
    let path = format!("/api/v1/nodes/{}", node.name());
    let resources = json!({"cpu": "8", "memory": "32Gi", "pods": "250"});
    let status = json!({"status": {
        "capacity": resources,
        "allocatable": resources,
        "conditions": [{"type": "Ready", "status": "True"}],
    }});
    let untainted = json!({"spec": {"taints": null}});
    for (path, patch) in [(format!("{path}/status"), status), (path, untainted)] {
        let (status, body) = api.request("PATCH", &path, &patch)?;
        ensure!(status == 200, "{path} gave {status}: {body}");
    }
    Ok(())
}
