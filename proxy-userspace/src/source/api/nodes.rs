//! Following the addresses of all Nodes.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::connection::{Cluster, Connection};
use super::selection::Selection;
use super::watcher::Watcher;
use crate::model::{Event, NodeAddresses, Object, ObjectId};

/// The first change is the first whole list. The watch ends with the last receiver.
pub fn follow_nodes(cluster: &Arc<Cluster>) -> watch::Receiver<NodeAddresses> {
    let (sender, mut events) = mpsc::channel(256);
    let watcher = Watcher::new(Connection::new(cluster), Selection::all_nodes(), sender);
    let (known, receiver) = watch::channel(NodeAddresses::new());
    tokio::spawn(async move {
        let collect = async {
            let mut list = None;
            while let Some(event) = events.recv().await {
                apply(event, &mut list, &known);
            }
        };
        tokio::select! {
            _ = watcher.run() => {}
            () = collect => {}
            () = known.closed() => {}
        }
    });
    receiver
}

/// A list takes effect once it is whole. Most changes to a Node leave its addresses alone.
fn apply(event: Event, list: &mut Option<NodeAddresses>, known: &watch::Sender<NodeAddresses>) {
    let (name, addresses) = match event {
        Event::ListStarted(_) => return *list = Some(NodeAddresses::new()),
        Event::ListFinished(_) => return drop(list.take().map(|list| known.send_replace(list))),
        Event::Put(Object::Node(node)) => (node.name, Some(node.primary_ips.ips().collect())),
        Event::Delete(ObjectId::Node(name)) => (name, None),
        Event::Unreadable(ObjectId::Node(name)) => {
            let addresses = known.borrow().get(&name).cloned();
            (name, addresses)
        }
        _ => return,
    };
    let change = |nodes: &mut NodeAddresses| match addresses {
        Some(addresses) => nodes.insert(name, Vec::clone(&addresses)) != Some(addresses),
        None => nodes.remove(&name).is_some(),
    };
    match list {
        Some(list) => change(list),
        None => known.send_if_modified(change),
    };
}
