//! The admin socket. It gives the commands what the maps don't hold: node names, and why
//! an endpoint is left out.
//!
//! A question and its answer are a line of JSON each, on an abstract Unix socket. That needs no
//! writable folder and belongs to the network namespace. It has no permissions either, so each end
//! checks that the other is root.

use std::io::{self, BufReader, Write};
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net as unix;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use crate::datapath::writer::service_port_id;
use crate::model::{Model, ServiceKey};
use crate::plan::{self, Verdict};

const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_QUESTION: u64 = 4096;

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
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // It limits `connect` too.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket
        .connect(&SockAddr::unix(format!("\0{}", socket_name(pin_dir)?))?)
        .ok()
        .context("no agent answers in this network namespace")?;
    ensure!(
        getsockopt(&socket, PeerCredentials)?.uid() == 0,
        "the agent's socket is held by a process that is not root"
    );
    let line = format!("{}\n", serde_json::to_string(question)?);
    let sent = socket.write_all(line.as_bytes());
    sent.ok()
        .and_then(|()| serde_json::from_reader(BufReader::new(socket)).ok())
        .with_context(|| format!("the agent gave no readable answer within {PATIENCE:?}"))
}

/// A question that waits for the agent's loop, which owns the model.
pub struct Request(Question, oneshot::Sender<Answer>);

impl Request {
    pub fn answer(self, model: &Model) {
        let Self(question, reply) = self;
        let key = question
            .service
            .map(|(namespace, name)| ServiceKey::new(&namespace, &name));
        let facts = model.facts();
        let _ = reply.send(Answer {
            version: env!("CARGO_PKG_VERSION").into(),
            node: facts.name.to_string(),
            awaited: model
                .awaited()
                .map(|resource| resource.plural().into())
                .collect(),
            ejected: facts.ejected.iter().map(ToString::to_string).collect(),
            is_foreign: key.as_ref().is_some_and(|key| model.is_foreign(key)),
            service: key.and_then(|key| explain(model, &key)),
        });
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

/// Serving doesn't depend on the socket, so a failure to bind it is only retried.
pub fn listen(pin_dir: PathBuf) -> mpsc::Receiver<Request> {
    let (sender, requests) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut is_reported = false;
        while let Err(error) = accept_all(&pin_dir, &sender).await {
            if !std::mem::replace(&mut is_reported, true) {
                tracing::warn!("can't answer `ebpf-proxy explain` for now: {error}");
            }
            tokio::time::sleep(PATIENCE).await;
        }
    });
    requests
}

async fn accept_all(pin_dir: &Path, agent: &mpsc::Sender<Request>) -> io::Result<()> {
    let address = unix::SocketAddr::from_abstract_name(socket_name(pin_dir)?)?;
    let listener = unix::UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    while !agent.is_closed() {
        let (stream, _) = listener.accept().await?;
        if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
            tokio::spawn(tokio::time::timeout(
                PATIENCE * 2,
                converse(stream, agent.clone()),
            ));
        }
    }
    Ok(())
}

async fn converse(mut stream: UnixStream, agent: mpsc::Sender<Request>) -> Result<()> {
    let mut line = String::new();
    tokio::io::BufReader::new((&mut stream).take(LONGEST_QUESTION))
        .read_line(&mut line)
        .await?;
    let (reply, answer) = oneshot::channel();
    let request = Request(serde_json::from_str(&line)?, reply);
    ensure!(agent.send(request).await.is_ok(), "the agent is stopping");
    Ok(stream
        .write_all(&serde_json::to_vec(&answer.await?)?)
        .await?)
}
