//! Serves a cluster's folder of manifests as a read-only Kubernetes API, for kube-proxy.
//!
//! The real API server is too slow to emulate.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use lab::Cluster;
use lab::addresses::GATEWAY;
use serde_json::{Value, json};

const POLL: Duration = Duration::from_millis(250);
/// The plural, kind and API version of everything that kube-proxy watches.
const RESOURCES: [(&str, &str, &str); 4] = [
    ("services", "Service", "v1"),
    ("nodes", "Node", "v1"),
    ("endpointslices", "EndpointSlice", "discovery.k8s.io/v1"),
    ("servicecidrs", "ServiceCIDR", "networking.k8s.io/v1"),
];

/// Dropping it stops the server.
pub struct Api {
    pub url: String,
    _running: Arc<()>,
}

#[derive(Default)]
struct History {
    /// Watch events. An event's resource version is its position, counted from 1.
    events: Mutex<Vec<Value>>,
    grew: Condvar,
}

impl Api {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        let bind = || Ok(TcpListener::bind((GATEWAY.v4, 0))?);
        let listener = cluster.fabric().enter(bind)?;
        listener.set_nonblocking(true)?;
        let url = format!("http://{}", listener.local_addr()?);
        let (folder, running) = (cluster.manifests()?.to_owned(), Arc::new(()));
        let alive = Arc::downgrade(&running);
        thread::spawn(move || serve(&listener, &folder, &alive));
        Ok(Self {
            url,
            _running: running,
        })
    }
}

fn serve(listener: &TcpListener, folder: &Path, alive: &Weak<()>) {
    let history = Arc::new(History::default());
    let mut files = BTreeMap::new();
    while alive.strong_count() > 0 {
        // The folder goes with its cluster.
        let _ = history.follow(folder, &mut files);
        while let Ok((stream, _)) = listener.accept() {
            let (history, alive) = (history.clone(), alive.clone());
            thread::spawn(move || history.answer(&stream, &alive));
        }
        thread::sleep(POLL);
    }
}

impl History {
    fn events(&self) -> MutexGuard<'_, Vec<Value>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records an event for each file that differs from `files`, in the order they were written.
    fn follow(&self, folder: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) -> Result<()> {
        let mut changed = Vec::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let text = fs::read(&path)?;
            if files.get(&path) != Some(&text) {
                changed.push((fs::metadata(&path)?.modified()?, path, text));
            }
        }
        changed.sort();
        for (_, path, text) in changed {
            let new: Value = serde_json::from_slice(&text)?;
            let old = files.insert(path, text);
            let old = old.and_then(|old| serde_json::from_slice::<Value>(&old).ok());
            // The lab deletes an object by writing an empty list in its place.
            let exists = |object: &Value| object["kind"] != "List";
            let (change, mut object) = match (old.filter(exists), exists(&new)) {
                (None, true) => ("ADDED", new),
                (Some(_), true) => ("MODIFIED", new),
                (Some(old), false) => ("DELETED", old),
                (None, false) => continue,
            };
            let mut events = self.events();
            object["metadata"]["resourceVersion"] = (events.len() + 1).to_string().into();
            events.push(json!({"type": change, "object": object}));
            self.grew.notify_all();
        }
        Ok(())
    }

    fn answer(&self, mut stream: &TcpStream, alive: &Weak<()>) -> Result<()> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let request = lines.next().context("no request")?;
        lines.find(String::is_empty);
        let url = request.split(' ').nth(1).context("no URL")?;
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let parameter = |name| query.split('&').find_map(|pair| pair.strip_prefix(name));

        let resource = RESOURCES.iter().find(|(plural, ..)| path.ends_with(plural));
        let Some(&(_, kind, version)) = resource else {
            return Ok(stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n")?);
        };
        let name = parameter("fieldSelector=metadata.name%3D");
        let is_wanted = |event: &&Value| {
            let object = &event["object"];
            object["kind"] == kind && name.is_none_or(|name| object["metadata"]["name"] == name)
        };
        stream.write_all(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n")?;

        if parameter("watch=").is_none() {
            let events = self.events().clone();
            let list = json!({
                "apiVersion": version,
                "kind": format!("{kind}List"),
                "metadata": {"resourceVersion": events.len().to_string()},
                "items": current(events.iter().filter(is_wanted)),
            });
            return Ok(stream.write_all(list.to_string().as_bytes())?);
        }
        let mut sent: usize = parameter("resourceVersion=").unwrap_or("0").parse()?;
        while alive.strong_count() > 0 {
            let waited = (self.grew)
                .wait_timeout_while(self.events(), POLL * 20, |events| events.len() <= sent);
            let (events, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let news = events.iter().skip(sent).filter(is_wanted);
            let text: String = news.map(|event| format!("{event}\n")).collect();
            sent = events.len();
            drop(events);
            stream.write_all(text.as_bytes())?;
        }
        Ok(())
    }
}

/// The objects that exist after `events`.
fn current<'a>(events: impl Iterator<Item = &'a Value>) -> Vec<&'a Value> {
    let mut objects = BTreeMap::new();
    for event in events {
        let name = event["object"]["metadata"]["name"].as_str();
        if event["type"] == "DELETED" {
            objects.remove(&name);
        } else {
            objects.insert(name, &event["object"]);
        }
    }
    objects.into_values().collect()
}
