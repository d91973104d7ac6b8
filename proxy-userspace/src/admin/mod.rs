//! What the commands ask of a running agent, since the maps don't hold it: node names, why an
//! endpoint is left out, and what `--observe` has found.

mod socket;

use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use self::socket::Request;
use crate::datapath::writer::service_port_id;
use crate::model::{Model, ServiceKey};
use crate::observe::Observation;
use crate::plan::{self, Verdict};

/// An observer pins nothing, so its socket is not named after a pin dir.
const OBSERVER_SOCKET: &str = "ebpf-proxy/observer";

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Question {
    /// The namespace and name of a Service to explain.
    pub service: Option<(String, String)>,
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

pub fn answer(question: Question, model: &Model) -> Answer {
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
    }
}

fn explain(model: &Model, key: &ServiceKey) -> Option<ServiceAnswer> {
    let (service, slices) = model.get(key)?;
    let endpoint = |endpoint: plan::EndpointExplanation| Endpoint {
        address: endpoint.address,
        node: endpoint.node.map(|node| node.to_string()),
        cluster_set: endpoint.cluster_set.into(),
        local_set: endpoint.local_set.into(),
    };
    let port = |port: plan::PortExplanation| {
        let id = service_port_id(key, port.name.as_str(), port.protocol, port.family).id;
        (id, port.endpoints.into_iter().map(endpoint).collect())
    };
    let notices = plan::plan(service, slices, model.facts()).notices;
    Some(ServiceAnswer {
        notices: notices.iter().map(ToString::to_string).collect(),
        ports: plan::explain(service, slices, model.facts())
            .into_iter()
            .map(port)
            .collect(),
    })
}
