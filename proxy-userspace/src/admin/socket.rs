//! The admin socket.
//!
//! A question and its answer are a line of JSON each, on an abstract Unix socket. That needs no
//! writable folder and belongs to the network namespace. It has no permissions either, so each end
//! checks that the other is root.

use std::io::{self, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_QUESTION: u64 = 1 << 16;

pub trait Message: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Message for T {}

pub fn ask<A: Message>(name: &str, question: &impl Message) -> Result<A> {
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // It limits `connect` too.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket
        .connect(&SockAddr::unix(format!("\0{name}"))?)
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
pub struct Request<Q, A>(Q, oneshot::Sender<A>);

impl<Q, A> Request<Q, A> {
    pub fn answer(self, answer: impl FnOnce(Q) -> A) {
        let Self(question, reply) = self;
        let _ = reply.send(answer(question));
    }
}

/// Serving doesn't depend on the socket, so a failure to bind it is only retried.
pub fn listen<Q: Message, A: Message>(
    name: impl Fn() -> io::Result<String> + Send + 'static,
) -> mpsc::Receiver<Request<Q, A>> {
    let (sender, requests) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut is_reported = false;
        while let Err(error) = accept_all(name(), &sender).await {
            if !std::mem::replace(&mut is_reported, true) {
                tracing::warn!("can't answer `ebpf-proxy explain` and `status` for now: {error}");
            }
            tokio::time::sleep(PATIENCE).await;
        }
    });
    requests
}

async fn accept_all<Q: Message, A: Message>(
    name: io::Result<String>,
    agent: &mpsc::Sender<Request<Q, A>>,
) -> io::Result<()> {
    let address = unix::SocketAddr::from_abstract_name(name?)?;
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

async fn converse<Q: Message, A: Message>(
    mut stream: UnixStream,
    agent: mpsc::Sender<Request<Q, A>>,
) -> Result<()> {
    let mut line = String::new();
    tokio::io::BufReader::new((&mut stream).take(LONGEST_QUESTION))
        .read_line(&mut line)
        .await?;
    let (reply, answer) = oneshot::channel();
    let request = Request(serde_json::from_str(&line)?, reply);
    ensure!(agent.send(request).await.is_ok(), "the agent is stopping");
    let answer = serde_json::to_vec(&answer.await?)?;
    Ok(stream.write_all(&answer).await?)
}
