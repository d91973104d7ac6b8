//! Telling the programs every node's addresses, while a Service uses direct server return.

use std::collections::BTreeMap;
use std::future::pending;

use anyhow::{Context, Result};
use proxy_common::dsr::{MOST_NODES, NodeIps};
use proxy_common::net::Ip;
use proxy_common::service::NodeId;
use tokio::sync::watch;

use crate::datapath::writer::{Cache, node_id};
use crate::datapath::{Maps, Signals};
use crate::model::NodeAddresses;
use crate::source::NodeDirectory;

pub struct Peers {
    directory: NodeDirectory,
    own_name: String,
    followed: Option<watch::Receiver<NodeAddresses>>,
    /// Until then, the maps hold what an earlier agent wrote.
    has_decided: bool,
    nodes: Cache<NodeId, NodeIps>,
    node_ips: Cache<Ip, NodeId>,
    signals: Signals,
}

impl Peers {
    pub fn adopt(maps: &Maps, directory: NodeDirectory, own_name: &str) -> Result<Self> {
        Ok(Self {
            directory,
            own_name: own_name.into(),
            followed: None,
            has_decided: false,
            nodes: Cache::adopt(maps.nodes.clone())?,
            node_ips: Cache::adopt(maps.node_ips.clone())?,
            signals: maps.signals(),
        })
    }

    pub fn set_needed(&mut self, is_needed: bool) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_decided, true);
        if is_needed {
            (self.followed).get_or_insert_with(|| self.directory.follow_all());
        } else if self.followed.take().is_some() || is_first {
            self.write(&NodeAddresses::new())?;
        }
        Ok(())
    }

    /// Waits for a change, and writes it.
    pub async fn follow(&mut self) -> Result<()> {
        let Some(followed) = &mut self.followed else {
            return pending().await;
        };
        if followed.changed().await.is_err() {
            return pending().await;
        }
        let all = followed.borrow_and_update().clone();
        (self.write(&all))
            .with_context(|| format!("can't write the nodes' addresses, of which {MOST_NODES} fit"))
    }

    fn write(&mut self, all: &NodeAddresses) -> Result<()> {
        let (mut nodes, mut node_ips) = (BTreeMap::<_, NodeIps>::new(), BTreeMap::new());
        for (name, addresses) in all {
            let id = match name.as_str() {
                name if name == self.own_name => NodeId::LOCAL,
                name => node_id(name),
            };
            for address in addresses {
                let (ips, ip) = (nodes.entry(id).or_default(), Ip::from(*address));
                *(if ip.is_v4() { &mut ips.v4 } else { &mut ips.v6 }) = ip;
                // A Node that has gone may still be listed, with an address that is now ours.
                let owner = node_ips.entry(ip).or_insert(id);
                *owner = id.min(*owner);
            }
        }
        nodes.retain(|id, ips| {
            *id == NodeId::LOCAL
                || [ips.v4, ips.v6]
                    .iter()
                    .all(|ip| node_ips.get(ip) != Some(&NodeId::LOCAL))
        });
        self.node_ips.replace(&node_ips)?;
        self.nodes.replace(&nodes)?;
        Ok(self.signals.set_nodes(nodes.len())?)
    }
}
