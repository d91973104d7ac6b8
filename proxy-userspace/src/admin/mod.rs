//! What the commands ask of a running agent, since the maps don't hold it: node and pod names, why
//! an endpoint is left out, and what `--observe` has found.

mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use self::socket::Request;
use crate::config::Config;
use crate::datapath::writer::service_port_id;
use crate::model::{Model, Printable, ServiceKey};
use crate::observe::Observation;
use crate::plan::{self, Verdict};

/// An observer pins nothing, so its socket is not named after a pin dir.
const OBSERVER_SOCKET: &str = "ebpf-proxy/observer";

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Question {
    /// The namespace and name of a Service to explain.
    pub service: Option<(String, String)>,
    /// Services whose pods are wanted.
    #[serde(default)]
    pub pods_of: Vec<(String, String)>,
    /// A pod whose addresses are wanted. An empty namespace matches any.
    #[serde(default)]
    pub pod: Option<(String, String)>,
    #[serde(default)]
    pub wants_settings: bool,
}

/// All of its text is printable.
#[derive(Debug, Deserialize, Serialize)]
pub struct Answer {
    pub version: String,
    pub node: String,
    /// The resources that the agent has not listed yet.
    pub awaited: Vec<String>,
    pub ejected: Vec<String>,
    pub is_foreign: bool,
    pub service: Option<ServiceAnswer>,
    /// For each of `pods_of`.
    #[serde(default)]
    pub pods: Vec<Vec<Pod>>,
    /// Those of `pod`, by namespace. Only a pod that is some Service's endpoint is known.
    #[serde(default)]
    pub pod_ips: BTreeMap<String, BTreeSet<IpAddr>>,
    #[serde(default)]
    pub settings: Option<serde_json::Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Pod {
    pub ip: IpAddr,
    pub name: Option<String>,
    pub node: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ServiceAnswer {
    pub notices: Vec<String>,
    /// Each port's id in the maps, and its endpoints.
    pub ports: Vec<(u64, Vec<Endpoint>)>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub node: Option<String>,
    /// The target of the split that it belongs to.
    #[serde(default)]
    pub target: Option<String>,
    pub cluster_set: Standing,
    pub local_set: Standing,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Standing {
    pub is_in: bool,
    pub reason: String,
}

impl From<Verdict> for Standing {
    fn from(verdict: Verdict) -> Self {
        Self {
            is_in: verdict.is_in(),
            reason: verdict.to_string(),
        }
    }
}

/// A digest, since a path can be longer than a socket's name.
fn socket_name(pin_dir: &Path) -> io::Result<String> {
    let path = pin_dir.canonicalize()?;
    let digest = ring::digest::digest(&ring::digest::SHA256, path.as_os_str().as_bytes());
    let start = digest.as_ref().first_chunk().copied().unwrap_or_default();
    Ok(format!("ebpf-proxy/{:016x}", u64::from_be_bytes(start)))
}

/// Asks the agent that runs with `pin_dir` in this network namespace.
pub fn ask(pin_dir: &Path, question: &Question) -> Result<Answer> {
    socket::ask(&socket_name(pin_dir)?, question)
}

pub fn listen(pin_dir: PathBuf) -> mpsc::Receiver<Request<Question, Answer>> {
    socket::listen(move || socket_name(&pin_dir))
}

/// Asks the agent that runs with `--observe` in this network namespace.
pub fn ask_observer() -> Result<Observation> {
    socket::ask(OBSERVER_SOCKET, &())
}

pub fn listen_as_observer() -> mpsc::Receiver<Request<(), Observation>> {
    socket::listen(|| Ok(OBSERVER_SOCKET.into()))
}

pub fn answer(question: Question, model: &Model, config: &Config) -> Answer {
    let key = question
        .service
        .map(|(namespace, name)| ServiceKey::new(&namespace, &name));
    let facts = model.facts();
    Answer {
        version: env!("CARGO_PKG_VERSION").into(),
        node: facts.name.to_string(),
        awaited: model
            .awaited()
            .map(|resource| resource.plural().into())
            .collect(),
        ejected: facts.ejected.iter().map(ToString::to_string).collect(),
        is_foreign: key.as_ref().is_some_and(|key| model.is_foreign(key)),
        service: key.and_then(|key| explain(model, &key)),
        pods: (question.pods_of.iter())
            .map(|(namespace, name)| pods(model, &ServiceKey::new(namespace, name)))
            .collect(),
        pod_ips: (question.pod)
            .map(|(namespace, name)| pod_ips(model, &namespace, &name))
            .unwrap_or_default(),
        settings: question.wants_settings.then(|| config.for_report()),
    }
}

fn pods(model: &Model, key: &ServiceKey) -> Vec<Pod> {
    let pod = |endpoint: &crate::model::Endpoint| Pod {
        ip: endpoint.ip,
        name: (endpoint.pod.as_ref()).map(|name| Printable(name).to_string()),
        node: endpoint.node.as_ref().map(ToString::to_string),
    };
    model.endpoints_of(key).map(pod).collect()
}

fn pod_ips(model: &Model, namespace: &str, name: &str) -> BTreeMap<String, BTreeSet<IpAddr>> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for key in
        (model.keys()).filter(|key| namespace.is_empty() || key.namespace.as_str() == namespace)
    {
        for endpoint in
            (model.endpoints_of(key)).filter(|endpoint| endpoint.pod.as_deref() == Some(name))
        {
            found
                .entry(key.namespace.to_string())
                .or_default()
                .insert(endpoint.ip);
        }
    }
    found
}

fn explain(model: &Model, key: &ServiceKey) -> Option<ServiceAnswer> {
    let endpoint = |endpoint: plan::EndpointExplanation| Endpoint {
        address: endpoint.address,
        node: endpoint.node.map(|node| node.to_string()),
        target: (endpoint.target).map(|target| format!("{}={}", target.service, target.percent)),
        cluster_set: endpoint.cluster_set.into(),
        local_set: endpoint.local_set.into(),
    };
    let port = |port: plan::PortExplanation| {
        let id = service_port_id(key, port.name.as_str(), port.protocol, port.family).id;
        (id, port.endpoints.into_iter().map(endpoint).collect())
    };
    let notices = plan::plan_of(model, key)?.notices;
    Some(ServiceAnswer {
        notices: notices.iter().map(ToString::to_string).collect(),
        ports: plan::explain_of(model, key)?
            .into_iter()
            .map(port)
            .collect(),
    })
}
