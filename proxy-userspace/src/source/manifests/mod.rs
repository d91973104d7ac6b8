//! Services, slices and Nodes from a file or a folder, followed as they change.

mod fields;
mod files;
mod parse;
#[cfg(test)]
mod tests;
mod values;
mod watch;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use tokio::sync::mpsc::Sender;
use tracing::{error, info, warn};

use crate::model::{Event, Name, NodeAddresses, Object, ObjectId, Resource};
use files::{Files, Refresh};
use watch::Watch;

/// The most that one reading logs.
const MOST_WARNINGS: usize = 100;

/// The addresses of every Node in the manifests.
pub type Nodes = tokio::sync::watch::Receiver<NodeAddresses>;

pub fn follow(path: &Path, node_name: &str, events: Sender<Event>) -> Result<Nodes> {
    let mut watch = Watch::new(path);
    let mut files = Files::new(path);
    // There is no last good state yet, and going on without a file would take its Services out of
    // the kernel, where an earlier run may have left them serving.
    let Refresh {
        errors, warnings, ..
    } = files.refresh(&mut watch);
    log(&warnings);
    if !errors.is_empty() {
        bail!("can't use --manifests: {}", errors.join("; "));
    }

    let (node_sender, nodes) = tokio::sync::watch::channel(node_addresses(&files));
    let node_name = Name::new(node_name);
    // Parsing a large file takes a while, and the agent's thread has health checks to answer.
    let follow = move || {
        let mut unpublished = true;
        while !events.is_closed() {
            if unpublished && files.is_whole() {
                unpublished = false;
                node_sender.send_replace(node_addresses(&files));
                publish(merge(&files, &node_name), &events);
            }
            watch.wait();
            let refresh = files.refresh(&mut watch);
            unpublished |= refresh.changed;
            log(&refresh.warnings);
            for error in refresh.errors {
                error!("{error}; its last good content keeps serving");
            }
        }
    };
    std::thread::Builder::new()
        .name("manifests".into())
        .spawn(follow)
        .context("can't start a thread")?;
    Ok(nodes)
}

/// What the files say to no effect: unknown fields, invalid values, and objects that are skipped.
pub fn manifest_warnings(path: &Path) -> Vec<String> {
    Files::new(path).refresh(&mut Watch::new(path)).warnings
}

fn log(warnings: &[String]) {
    for warning in warnings.iter().take(MOST_WARNINGS) {
        warn!("{warning}");
    }
    if warnings.len() > MOST_WARNINGS {
        let count = warnings.len();
        warn!("the manifests have {count} warnings in all, which `ebpf-proxy check` lists");
    }
}

fn node_addresses(files: &Files) -> NodeAddresses {
    let nodes = files
        .objects()
        .filter_map(|(_, name, object)| match object {
            Object::Node(node) => Some((name.clone(), node.primary_ips.ips().collect())),
            _ => None,
        });
    nodes.collect()
}

/// The objects of all files. Of two with one name the later wins, as with `kubectl apply`.
fn merge<'a>(files: &'a Files, node_name: &Name) -> Vec<&'a Object> {
    let mut objects = HashMap::new();
    for (path, name, object) in files.objects() {
        if matches!(object, Object::Node(_)) && name != node_name {
            continue;
        }
        if let Some((earlier, _)) = objects.insert(object.id(), (path, object)) {
            warn!("{name} is in {earlier:?} and again in {path:?}: the later one is used");
        }
    }
    let services = objects
        .keys()
        .filter(|id| matches!(id, ObjectId::Service(_)))
        .count();
    info!(services, "read the manifests");
    objects.into_values().map(|(_, object)| object).collect()
}

fn publish(objects: Vec<&Object>, events: &Sender<Event>) {
    let puts = objects.into_iter().cloned().map(Event::Put);
    // Slices take effect first, so that a new Service is never seen without its endpoints.
    let order = [
        Resource::Node,
        Resource::ServiceCidrs,
        Resource::Slices,
        Resource::Services,
    ];
    let mut all = order
        .map(Event::ListStarted)
        .into_iter()
        .chain(puts)
        .chain(order.map(Event::ListFinished));
    let _ = all.try_for_each(|event| events.blocking_send(event).ok());
}
