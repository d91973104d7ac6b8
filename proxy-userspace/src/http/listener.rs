//! A small HTTP server that outlasts busy ports and slow clients.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A connection carries one request, and has this long for all of it.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(15);
pub(super) const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 << 10;

pub(super) type Reply = Response<Full<Bytes>>;

/// A task that ends when this is dropped.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Closes, with its connections, when dropped.
pub(super) struct Listener {
    _task: Task,
}

impl Listener {
    /// Answers each request with `answer(path)`. Without a `socket`, it binds one as soon as it can.
    pub fn start<F>(
        runtime: &Handle,
        purpose: String,
        address: SocketAddr,
        socket: Option<TcpListener>,
        answer: impl Fn(&str) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let task = runtime.spawn(async move {
            let socket = match socket {
                Some(socket) => socket,
                None => bind_patiently(&purpose, address).await,
            };
            let mut connections = VecDeque::<Task>::new();
            loop {
                let Ok((stream, _)) = socket.accept().await else {
                    // Most likely out of descriptors: free one, and don't spin.
                    connections.pop_front();
                    sleep(Duration::from_millis(50)).await;
                    continue;
                };
                connections.retain(|task| !task.0.is_finished());
                // The oldest gives way, so that idle clients can't lock out a load balancer's probe.
                if connections.len() >= MAX_CONNECTIONS {
                    connections.pop_front();
                }
                connections.push_back(Task(tokio::spawn(converse(stream, answer.clone()))));
                // In a burst, each connection gets its turn before it could count as the oldest.
                tokio::task::yield_now().await;
            }
        });
        Self { _task: Task(task) }
    }
}

async fn converse<F: Future<Output = Reply>>(stream: TcpStream, answer: impl Fn(&str) -> F) {
    let service = service_fn(move |request: Request<Incoming>| {
        let reply = answer(request.uri().path());
        async { Ok::<_, Infallible>(reply.await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client's failure is its own affair.
    let _ = timeout(CONNECTION_LIFETIME, connection).await;
}

async fn bind_patiently(purpose: &str, address: SocketAddr) -> TcpListener {
    let mut failed = false;
    loop {
        match bind(address) {
            Ok(socket) if failed => {
                info!("now listening on {address} for {purpose}");
                return socket;
            }
            Ok(socket) => return socket,
            Err(error) if !failed => {
                warn!("can't listen on {address} for {purpose}, and will keep trying: {error}")
            }
            Err(_) => {}
        }
        failed = true;
        sleep(BIND_RETRY_INTERVAL).await;
    }
}

/// A wildcard of either family serves both, as it does in Go.
pub(super) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let (socket, address) = match TcpSocket::new_v6() {
        Ok(socket) if address.ip().is_unspecified() => {
            setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
            (socket, (Ipv6Addr::UNSPECIFIED, address.port()).into())
        }
        socket if address.is_ipv6() => (socket?, address),
        _ => (TcpSocket::new_v4()?, address),
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

pub(super) fn reply(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
        .headers_mut()
        .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    reply
}

pub(super) fn text_reply(status: StatusCode, body: impl Into<Bytes>) -> Reply {
    reply(status, "text/plain; charset=utf-8", body)
}

pub(super) fn json_reply(status: StatusCode, body: &serde_json::Value) -> Reply {
    reply(status, "application/json", body.to_string())
}

pub fn status_of(healthy: bool) -> StatusCode {
    if healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
