//! One pod's life: its start, its readiness and its graceful end. A container is never restarted.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use lab::{ControlPlane, Node};
use serde_json::{Value, json};

use crate::container::{Container, Image};
use crate::fields::{list, text};
use crate::http;
use crate::sandbox::Sandbox;

/// What all pods share.
pub struct Runtime<'a> {
    pub api: &'a ControlPlane,
    pub image: &'a Image,
    pub nameserver: Ipv4Addr,
    /// Has each container's log and process id, and the CNI's leases.
    pub dir: PathBuf,
}

struct Pod<'a> {
    api: &'a ControlPlane,
    node: &'a Node,
    object: &'a Value,
    /// Its latest versions. They end once it is gone from the API.
    changes: &'a Receiver<Value>,
}

/// Runs `object` until it is deleted. A pod that can't run stays pending, with the reason.
pub fn run(runtime: &Runtime, node: &Node, object: &Value, changes: &Receiver<Value>) {
    let pod = Pod {
        api: runtime.api,
        node,
        object,
        changes,
    };
    if let Err(error) = pod.live(runtime)
        && let Ok(()) = pod.report(json!({"message": format!("{error:#}")}))
    {
        eprintln!("The lab could not run {}: {error:#}", pod.path());
    }
}

impl Pod<'_> {
    fn live(&self, runtime: &Runtime) -> Result<()> {
        let spec = &self.object["spec"];
        let ([container_spec], None) = (list(&spec["containers"]), spec.get("initContainers"))
        else {
            bail!("only pods with one container are supported");
        };
        let sandbox = Sandbox::create(self.node, self.object, &runtime.dir)?;
        let mut container =
            (runtime.image).start(self.object, &sandbox.host, runtime.nameserver, &runtime.dir)?;
        let mut readiness = Readiness::new(&container_spec["readinessProbe"]);
        let mut reported = Value::Null;
        let mut deadline = None;
        loop {
            let exit_code = container.exit_code()?;
            let is_ready =
                exit_code.is_none() && readiness.check(self.node, &sandbox, &container)?;
            let status = self.status(&sandbox, is_ready, exit_code);
            if status != reported {
                self.report(status.clone())?;
                reported = status;
            }
            if deadline.is_some_and(|deadline| exit_code.is_some() || Instant::now() > deadline) {
                drop((container, sandbox));
                let uid = &self.object["metadata"]["uid"];
                let now = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
                return self.send("DELETE", "", &now);
            }
            match self.changes.recv_timeout(Duration::from_millis(250)) {
                Ok(pod) => {
                    let grace = pod["metadata"]["deletionGracePeriodSeconds"].as_u64();
                    if let (Some(seconds), None) = (grace, deadline) {
                        deadline = Some(Instant::now() + Duration::from_secs(seconds));
                        container.begin_to_stop(&container_spec["lifecycle"]["preStop"])?;
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn status(&self, sandbox: &Sandbox, is_ready: bool, exit_code: Option<i32>) -> Value {
        let created = &self.object["metadata"]["creationTimestamp"];
        let container = &self.object["spec"]["containers"][0];
        let (phase, state) = match exit_code {
            None => ("Running", json!({"running": {"startedAt": created}})),
            Some(0) => ("Succeeded", json!({"terminated": {"exitCode": 0}})),
            Some(code) => ("Failed", json!({"terminated": {"exitCode": code}})),
        };
        let ips = sandbox.host.ips();
        let ready = if is_ready { "True" } else { "False" };
        json!({
            "phase": phase,
            "startTime": created,
            "hostIP": self.node.ips().v4,
            "podIP": ips.v4,
            "podIPs": ips.both().map(|ip| json!({"ip": ip})),
            "conditions": [
                {"type": "PodScheduled", "status": "True"},
                {"type": "Ready", "status": ready, "lastTransitionTime": created},
            ],
            "containerStatuses": [{
                "name": container["name"],
                "image": container["image"],
                "ready": is_ready,
                "state": state,
            }],
        })
    }

    fn report(&self, status: Value) -> Result<()> {
        let uid = &self.object["metadata"]["uid"];
        let patch = json!({"metadata": {"uid": uid}, "status": status});
        self.send("PATCH", "/status", &patch)
    }

    /// The pod may be gone already, and another may have its name.
    fn send(&self, method: &str, suffix: &str, body: &Value) -> Result<()> {
        let (status, reply) = self.api.request(method, &(self.path() + suffix), body)?;
        let is_gone =
            matches!(status, 404 | 409) || reply["details"]["causes"][0]["field"] == "metadata.uid";
        ensure!(status < 300 || is_gone, "{method} gave {status}: {reply}");
        Ok(())
    }

    fn path(&self) -> String {
        let [namespace, name] =
            ["namespace", "name"].map(|key| text(&self.object["metadata"][key]));
        format!("/api/v1/namespaces/{namespace}/pods/{name}")
    }
}

/// A readiness probe with thresholds of one.
struct Readiness<'a> {
    probe: &'a Value,
    due: Instant,
    is_ready: bool,
}

impl<'a> Readiness<'a> {
    fn new(probe: &'a Value) -> Self {
        Self {
            probe,
            due: Instant::now() + seconds(&probe["initialDelaySeconds"]),
            is_ready: probe.is_null(),
        }
    }

    fn check(&mut self, node: &Node, sandbox: &Sandbox, container: &Container) -> Result<bool> {
        if self.probe.is_null() || Instant::now() < self.due {
            return Ok(self.is_ready);
        }
        self.is_ready = if let Some(get) = self.probe.get("httpGet") {
            let port = get["port"].as_u64().context("a probe's port has a name")?;
            let address = SocketAddr::new(sandbox.host.ips().v4.into(), port.try_into()?);
            http::is_healthy(node, address, text(&get["path"]))
        } else {
            container.succeeds(self.probe)?
        };
        self.due = Instant::now() + seconds(&self.probe["periodSeconds"]);
        Ok(self.is_ready)
    }
}

fn seconds(field: &Value) -> Duration {
    Duration::from_secs(field.as_u64().unwrap_or(0))
}
