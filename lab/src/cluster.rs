//! A whole cluster: the network between its nodes, its control plane and its Services.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::addresses::{self, MAX_NODES, Sequence};
use crate::process::tail;
use crate::proxy::is_fast_run;
use crate::publisher::Publisher;
use crate::site::Site;
use crate::store::Store;
use crate::sync_marker::SyncMarker;
use crate::{Config, ControlPlane, Host, Ips, Node, Source, Spec, in_parallel};

/// A dual-stack cluster. Several can run at once, and threads can share one.
pub struct Cluster {
    // Fields drop in this order: the proxies stop before their API server does.
    sync_marker: SyncMarker,
    nodes: Vec<Node>,
    pub(crate) publisher: Publisher,
    site: Arc<Site>,
    config: Config,
    outsiders: Sequence,
    scratch_dirs: Sequence,
}

impl Cluster {
    /// Builds the cluster and starts its proxies, without waiting for them.
    pub fn start(config: Config) -> Result<Self> {
        let count = config.zones.len();
        ensure!(
            (1..=MAX_NODES).contains(&count),
            "a cluster has 1 to {MAX_NODES} nodes"
        );
        let site = Arc::new(Site::create(&config)?);
        let nodes = in_parallel((0..).zip(&config.zones), |(index, zone)| {
            Node::create(&site, index, count as u8, zone)
        })?;
        let store = match config.source {
            Source::Manifests => Store::Manifests(site.dir.join("manifests")),
            Source::Kubernetes => {
                let api = ControlPlane::start(&site.fabric, &site.dir, &site.logs)?;
                Store::Api(Box::new(api))
            }
        };
        for node in &nodes {
            if config.source == Source::Kubernetes {
                store.put(&node.object(), true)?;
            }
            if is_fast_run() {
                node.set_switch_gro(true)?;
            }
            node.start_proxy(config.launch.clone())?;
        }
        Ok(Self {
            sync_marker: SyncMarker::default(),
            nodes,
            publisher: Publisher::new(store),
            site,
            config,
            outsiders: Sequence::new(257, 65000),
            scratch_dirs: Sequence::new(1, u16::MAX),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The network between the nodes. It has the bridge `switch`, with a port named after each
    /// node, and is their default gateway, where packets end.
    pub fn fabric(&self) -> &Host {
        &self.site.fabric
    }

    /// A new machine on the nodes' network that is no part of the cluster. It reaches node
    /// addresses, and whatever it is given a [`Host::route`] for.
    pub fn outsider(&self, name: &str) -> Result<Host> {
        let number = self.outsiders.next();
        let ips = addresses::underlay(number);
        let host = Host::create(name, ips, None, &self.site.unhooked_cgroup)?;
        // Like a router, it keeps to its routes when a node suggests another.
        host.sysctl(&[
            ("ipv4/conf/all/accept_redirects", "0"),
            ("ipv4/conf/default/accept_redirects", "0"),
            ("ipv6/conf/default/accept_redirects", "0"),
        ])?;
        self.site.plug_in(&host, &format!("outside-{number}"))?;
        Ok(host)
    }

    /// Unused addresses for an externalIP or a load balancer. No host owns them.
    pub fn external_ips(&self) -> Ips {
        self.publisher.external_ips()
    }

    /// A spec with addresses of its own, and a number after `name`. Nothing is written.
    pub fn spec(&self, name: &str) -> Spec {
        self.publisher.spec(name)
    }

    /// Fails in a cluster that reads manifests.
    pub fn control_plane(&self) -> Result<&ControlPlane> {
        match &self.publisher.store {
            Store::Api(api) => Ok(api),
            Store::Manifests(_) => anyhow::bail!("this cluster has no API server"),
        }
    }

    /// The folder that the agents watch. Fails in a cluster that has an API server.
    pub fn manifests(&self) -> Result<&Path> {
        self.publisher
            .store
            .manifests()
            .context("this cluster reads no manifests")
    }

    /// Creates or replaces any object, with its status, and does not wait for the proxies.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.publisher.store.put(object, true)
    }

    pub fn delete(&self, object: &Value) -> Result<()> {
        self.publisher.store.delete(object)
    }

    /// Waits until every running proxy has acted on all the Services and slices written so far.
    /// After it, the very first connection must go to the right place.
    ///
    /// It watches a Service of its own, `marker`, which its first call creates.
    pub fn settle(&self) -> Result<()> {
        self.sync_marker
            .settle(&self.nodes, &self.publisher)
            .context("the proxies did not catch up")
    }

    /// A new empty directory, which goes with the cluster.
    pub fn scratch_dir(&self) -> Result<PathBuf> {
        let dir = self
            .site
            .dir
            .join(format!("scratch-{}", self.scratch_dirs.next()));
        fs::create_dir(&dir)?;
        Ok(dir)
    }

    /// The end of each proxy's log, to print beside a failure. To keep whole logs, name a folder
    /// in `$EBPF_PROXY_LAB_LOGS`.
    pub fn log_tails(&self) -> String {
        self.nodes
            .iter()
            .map(|node| tail(&node.proxy_log_path()))
            .collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            eprint!("{}", self.log_tails());
        }
    }
}
