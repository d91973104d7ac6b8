//! Reaching the agents through kubectl, and so with the user's own credentials.

use std::ffi::OsString;
use std::net::IpAddr;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const AGENT_LABEL: &str = "app.kubernetes.io/name=ebpf-proxy";

#[derive(clap::Args)]
pub struct Kubectl {
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<OsString>,
    /// The namespace of a pod or Service that is named without one
    #[arg(long, short, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// The namespace that the chart is installed in
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        default_value = "kube-system"
    )]
    agent_namespace: String,
}

pub struct Agent {
    pub node: String,
    pod: String,
}

pub struct Pod {
    pub node: String,
    pub ips: Vec<IpAddr>,
}

impl Kubectl {
    fn command(&self, namespace: Option<&str>) -> Command {
        let mut command = Command::new("kubectl");
        let flags = [
            ("--kubeconfig", self.kubeconfig.as_deref()),
            ("--context", self.context.as_deref()),
            ("--namespace", namespace.map(AsRef::as_ref)),
        ];
        for (flag, value) in flags {
            command.args(value.into_iter().flat_map(|value| [flag.as_ref(), value]));
        }
        command
    }

    fn get(&self, namespace: Option<&str>, arguments: &[&str]) -> Result<Value> {
        let mut command = self.command(namespace);
        let output = command
            .args(["get", "--output=json", "pods"])
            .args(arguments)
            .output();
        Ok(succeeded(output)?.parse()?)
    }

    /// `name` is `[NAMESPACE/]NAME`.
    pub fn pod(&self, name: &str) -> Result<Pod> {
        let (namespace, bare) = match name.split_once('/') {
            Some((namespace, bare)) => (Some(namespace), bare),
            None => (self.namespace.as_deref(), name),
        };
        let pod = self.get(namespace, &["--", bare])?;
        let ips = pod["status"]["podIPs"].as_array().into_iter().flatten();
        let ips = Vec::from_iter(ips.filter_map(|entry| entry["ip"].as_str()?.parse().ok()));
        let node = pod["spec"]["nodeName"].as_str().filter(|_| !ips.is_empty());
        let node = node.with_context(|| format!("the pod {name:?} has no address yet"))?;
        Ok(Pod {
            node: node.into(),
            ips,
        })
    }

    /// Those on `nodes`, or all if that is empty.
    pub fn agents(&self, nodes: &[String]) -> Result<Vec<Agent>> {
        let namespace = self.agent_namespace.as_str();
        let field = match nodes {
            [node] => format!("--field-selector=spec.nodeName={node}"),
            _ => "--field-selector=".into(),
        };
        let list = self.get(Some(namespace), &["--selector", AGENT_LABEL, &field])?;
        let agent = |pod: &Value| {
            (pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet").then_some(())?;
            Some(Agent {
                node: pod["spec"]["nodeName"].as_str()?.into(),
                pod: pod["metadata"]["name"].as_str()?.into(),
            })
        };
        let pods = list["items"].as_array().into_iter().flatten();
        let mut agents = Vec::from_iter(pods.filter_map(agent));
        agents.retain(|agent| nodes.is_empty() || nodes.contains(&agent.node));
        agents.sort_by(|a, b| a.node.cmp(&b.node));
        let hint = format!("in the namespace {namespace:?}. --agent-namespace names another");
        for node in nodes {
            let is_found = agents.iter().any(|agent| agent.node == *node);
            ensure!(is_found, "the node {node:?} has no ebpf-proxy pod {hint}");
        }
        ensure!(!agents.is_empty(), "there is no ebpf-proxy pod {hint}");
        Ok(agents)
    }

    /// Runs `ebpf-proxy` beside the agent.
    pub fn exec(&self, agent: &Agent, arguments: &[String]) -> Command {
        let mut command = self.command(Some(&self.agent_namespace));
        command
            .args(["exec", "--stdin", "--container=ebpf-proxy", &agent.pod])
            .args(["--", "ebpf-proxy"])
            .args(arguments);
        command
    }
}

/// What kubectl printed, or else its complaint.
pub fn succeeded(output: std::io::Result<Output>) -> Result<String> {
    let output = output.context("can't run kubectl")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let lines = (complaint.lines()).filter(|line| !line.starts_with("command terminated"));
    let lines = lines.map(|line| line.trim_start_matches("error: "));
    ensure!(
        output.status.success(),
        "{}",
        Vec::from_iter(lines).join(" ")
    );
    Ok(String::from_utf8(output.stdout)?)
}
