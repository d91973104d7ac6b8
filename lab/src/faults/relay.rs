//! A plain HTTP relay that forwards to the real API server, which can misbehave as API servers and
//! their load balancers do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::addresses::GATEWAY;
use crate::{Cluster, ControlPlane, PATIENCE, lock, meanwhile, within};

const PORT: u16 = 8001;
const SERVICES: &str = "/api/v1/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const LONGEST_HOLD: Duration = Duration::from_secs(300);

pub struct Relay<'c> {
    api: &'c ControlPlane,
    listener: TcpListener,
    state: Mutex<State>,
    holds_slices: Arc<AtomicBool>,
}

#[derive(Default)]
struct State {
    throttles: bool,
    /// For a collection, the oldest version that a watch may start at.
    oldest: Vec<(&'static str, u64)>,
    watches: Vec<Arc<Response>>,
    misdeeds: usize,
}

/// One response on its way to a proxy.
struct Response {
    client: TcpStream,
    is_mute: AtomicBool,
}

impl<'c> Relay<'c> {
    pub fn new(cluster: &'c Cluster) -> Result<Self> {
        let listener = cluster
            .fabric()
            .enter(|| Ok(TcpListener::bind((GATEWAY.v4, PORT))?))?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            api: cluster.control_plane()?,
            listener,
            state: Mutex::default(),
            holds_slices: Arc::default(),
        })
    }

    /// The flag that sends a proxy here.
    pub fn flag() -> String {
        format!("--master=http://{}:{PORT}", GATEWAY.v4)
    }

    /// Answers requests for as long as `story` runs.
    pub fn serve<T>(&self, story: impl FnOnce() -> Result<T>) -> Result<T> {
        let answer_all = || {
            while let Ok((client, _)) = self.listener.accept() {
                // A request that goes wrong is one more fault for the proxy to get over.
                let _ = self.answer(client);
            }
        };
        let mut result = None;
        meanwhile(Duration::from_millis(5), answer_all, || {
            story().map(|told| result = Some(told))
        })?;
        result.context("the story was not told")
    }

    /// Every request gets 429 while this is on.
    pub fn throttle(&self, on: bool) {
        lock(&self.state).throttles = on;
    }

    /// Lists of slices stop halfway while this is on.
    pub fn hold_slices(&self, on: bool) {
        self.holds_slices.store(on, Ordering::SeqCst);
    }

    /// The open watches stay open, and never deliver anything again.
    pub fn mute_watches(&self) {
        for watch in &lock(&self.state).watches {
            watch.is_mute.store(true, Ordering::SeqCst);
        }
    }

    pub fn cut_watches(&self) {
        for watch in lock(&self.state).watches.drain(..) {
            let _ = watch.client.shutdown(Shutdown::Both);
        }
    }

    /// Forgets history, as a compaction does: a watch from before the last write gets 410.
    pub fn compact(&self) -> Result<()> {
        let newest = |collection| {
            let list = self.api.get(collection)?;
            let items = list["items"].as_array().into_iter().flatten();
            let versions =
                items.filter_map(|item| item["metadata"]["resourceVersion"].as_str()?.parse().ok());
            anyhow::Ok((collection, versions.max().context("an empty list")?))
        };
        lock(&self.state).oldest = vec![newest(SERVICES)?, newest(SLICES)?];
        Ok(())
    }

    /// Fails unless a request was refused or held since the last call, or else nothing was tested.
    pub fn check_misbehaved(&self) -> Result<()> {
        let misdeeds = std::mem::take(&mut lock(&self.state).misdeeds);
        ensure!(misdeeds > 0, "no request met the fault");
        Ok(())
    }

    fn answer(&self, client: TcpStream) -> Result<()> {
        client.set_read_timeout(Some(PATIENCE))?;
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let request = head
            .first()
            .and_then(|line| line.strip_prefix("GET ")?.split(' ').next());
        let response = Arc::new(Response {
            client,
            is_mute: AtomicBool::new(false),
        });
        let Some(path) = request else {
            return response.send_whole(405, &status(405, "MethodNotAllowed"));
        };
        let is_watch = parameter(path, "watch") == Some("true");
        let version = parameter(path, "resourceVersion").and_then(|text| text.parse::<u64>().ok());
        let is_held =
            !is_watch && path.starts_with(SLICES) && self.holds_slices.load(Ordering::SeqCst);

        let mut state = lock(&self.state);
        let is_gone = is_watch
            && state.oldest.iter().any(|(collection, oldest)| {
                path.starts_with(collection)
                    && version.is_some_and(|version| (1..*oldest).contains(&version))
            });
        state.misdeeds += usize::from(state.throttles || is_gone || is_held);
        if state.throttles {
            return response.send_whole(429, &status(429, "TooManyRequests"));
        } else if is_gone {
            return response.send_whole(
                200,
                &json!({"type": "ERROR", "object": status(410, "Expired")}),
            );
        } else if is_watch {
            state.watches.push(response.clone());
        }
        drop(state);

        let (code, body) = self.api.stream(path)?;
        response.send_head(code)?;
        let hold = self.holds_slices.clone();
        thread::spawn(move || {
            if is_held {
                response.send_in_halves(body, &hold)
            } else {
                response.send_all(body)
            }
        });
        Ok(())
    }
}

impl Response {
    fn send_head(&self, code: u16) -> Result<()> {
        let head = format!(
            "HTTP/1.1 {code} \r\nContent-Type: application/json\r\nRetry-After: 1\r\n\
             Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        );
        self.client.set_nodelay(true)?;
        Ok((&self.client).write_all(head.as_bytes())?)
    }

    /// An empty chunk ends the response.
    fn send_chunk(&self, bytes: &[u8]) -> Result<()> {
        if !self.is_mute.load(Ordering::SeqCst) {
            let chunk = [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat();
            (&self.client).write_all(&chunk)?;
        }
        Ok(())
    }

    fn send_whole(&self, code: u16, body: &Value) -> Result<()> {
        self.send_head(code)?;
        self.send_all(format!("{body}\n").as_bytes())
    }

    fn send_all(&self, mut body: impl Read) -> Result<()> {
        let mut buffer = [0; 16 << 10];
        loop {
            let length = body.read(&mut buffer)?;
            self.send_chunk(&buffer[..length])?;
            if length == 0 {
                return Ok(());
            }
        }
    }

    fn send_in_halves(&self, mut body: impl Read, hold: &AtomicBool) -> Result<()> {
        let mut list = Vec::new();
        body.read_to_end(&mut list)?;
        let (first, second) = list.split_at(list.len() / 2);
        self.send_chunk(first)?;
        within(LONGEST_HOLD, || {
            ensure!(!hold.load(Ordering::SeqCst), "the list is held");
            Ok(())
        })?;
        self.send_all(second)
    }
}

fn parameter<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    path.split(['?', '&'])
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

fn status(code: u16, reason: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {},
        "status": "Failure", "code": code, "reason": reason, "message": reason,
    })
}
