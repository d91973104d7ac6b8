//! A whole cluster: the network between its nodes, its control plane and its Services.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::addresses::{self, GATEWAY, MAX_NODES, Sequence};
use crate::process::tail;
use crate::store::Store;
use crate::sync_marker::SyncMarker;
use crate::{Cni, ControlPlane, Host, Ips, Launch, Node, Proxy, SocketLb, Targets};
use crate::{cgroup, cni, in_parallel, seal};

/// Where the proxies learn of Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A real etcd and kube-apiserver.
    Kubernetes,
    /// A folder given to `--manifests`. It needs no Kubernetes program.
    Manifests,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub cni: Cni,
    /// Started on every node. For a different one on each, give [`Proxy::None`] here and call
    /// [`Node::start_proxy`].
    pub launch: Launch,
    pub source: Source,
    /// The zone of each node, and so the number of nodes.
    pub zones: Vec<String>,
    /// Its scenarios are reported as skipped, except in a full run.
    pub is_extra: bool,
}

impl Config {
    /// Three nodes, each in its own zone, with a control plane.
    pub fn new(cni: Cni, launch: impl Into<Launch>) -> Self {
        Self {
            cni,
            launch: launch.into(),
            source: Source::Kubernetes,
            zones: ["zone-a", "zone-b", "zone-c"].map(String::from).into(),
            is_extra: false,
        }
    }

    /// See [`Self::is_extra`].
    pub fn extra(self) -> Self {
        Self {
            is_extra: true,
            ..self
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Cni::Routed, Proxy::Ours(SocketLb::All))
    }
}

/// What a cluster's nodes share.
pub(crate) struct Site {
    pub(crate) cni: Cni,
    pub(crate) fabric: Host,
    pub(crate) cgroup: PathBuf,
    pub(crate) unhooked_cgroup: PathBuf,
    pub(crate) dir: PathBuf,
    pub(crate) logs: PathBuf,
    pub(crate) pins: PathBuf,
    pub(crate) source_flag: String,
    pub(crate) marker_targets: OnceLock<Targets>,
}

impl Site {
    fn create(config: &Config) -> Result<Self> {
        static CLUSTERS: Sequence = Sequence::new(1, u16::MAX);
        let lab = seal::sealed_cgroup().context("call lab::seal() at the start of main")?;
        let (cni, proxy) = (config.cni.name(), config.launch.proxy.name());
        let name = format!("{}-{cni}-{proxy}", CLUSTERS.next());

        let dir = Path::new("/run/lab").join(&name);
        let pins = Path::new("/sys/fs/bpf").join(&name);
        let logs = env::var_os("EBPF_PROXY_LAB_LOGS")
            .map_or(dir.clone(), |kept| Path::new(&kept).join(&name));
        for directory in [&dir.join("manifests"), &pins, &logs] {
            fs::create_dir_all(directory)
                .with_context(|| format!("creating {}", directory.display()))?;
        }
        let cgroup = cgroup::child(&lab, &name)?;
        let unhooked_cgroup = cgroup::child(&cgroup, "unhooked")?;

        let fabric = Host::create("fabric", GATEWAY, None, &unhooked_cgroup)?;
        cni::set_bridge_netfilter(&fabric, false)?;
        fabric.ip(&format!(
            "link set lo up
             link add switch address 02:00:00:00:00:01 up type bridge mcast_snooping 0
             address add {}/16 dev switch
             address add {}/64 dev switch nodad
             route add blackhole 0.0.0.0/0
             route add blackhole ::/0",
            GATEWAY.v4, GATEWAY.v6
        ))?;
        let source_flag = match config.source {
            Source::Kubernetes => format!("--kubeconfig={}/proxy.kubeconfig", dir.display()),
            Source::Manifests => format!("--manifests={}/manifests", dir.display()),
        };
        Ok(Self {
            cni: config.cni,
            fabric,
            cgroup,
            unhooked_cgroup,
            dir,
            logs,
            pins,
            source_flag,
            marker_targets: OnceLock::new(),
        })
    }

    /// Connects a host's `eth0` to the switch, at a new port called `port`.
    pub(crate) fn plug_in(&self, host: &Host, port: &str) -> Result<()> {
        self.fabric.ip(&format!(
            "link add {port} master switch up type veth peer name eth0 netns {}",
            host.netns_path()
        ))?;
        host.ip(&cni::on_link(host.ips(), GATEWAY))?;
        host.wait_for_link(GATEWAY)
    }
}

impl Drop for Site {
    /// Frees memory for the next cluster. Whatever stays goes with the lab.
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.pins);
        let _ = fs::remove_dir_all(&self.dir);
        let _ = cgroup::remove(&self.cgroup);
    }
}

/// A dual-stack cluster. Several can run at once, and threads can share one.
pub struct Cluster {
    // Fields drop in this order: the proxies stop before their API server does.
    pub(crate) sync_marker: SyncMarker,
    nodes: Vec<Node>,
    pub(crate) store: Store,
    pub(crate) site: Arc<Site>,
    config: Config,
    pub(crate) service_numbers: Sequence,
    pub(crate) node_ports: Sequence,
    external_ips: Sequence,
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
            node.start_proxy(config.launch.clone())?;
        }
        Ok(Self {
            sync_marker: SyncMarker::default(),
            nodes,
            store,
            site,
            config,
            service_numbers: Sequence::new(10, 65000),
            node_ports: Sequence::new(30000, 32767),
            external_ips: Sequence::new(1, 65000),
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
        addresses::external(self.external_ips.next())
    }

    /// Fails in a cluster that reads manifests.
    pub fn control_plane(&self) -> Result<&ControlPlane> {
        match &self.store {
            Store::Api(api) => Ok(api),
            Store::Manifests(_) => anyhow::bail!("this cluster has no API server"),
        }
    }

    /// The folder that the agents watch. Fails in a cluster that has an API server.
    pub fn manifests(&self) -> Result<&Path> {
        self.store
            .manifests()
            .context("this cluster reads no manifests")
    }

    /// Creates or replaces any object, with its status, and does not wait for the proxies.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.store.put(object, true)
    }

    pub fn delete(&self, object: &Value) -> Result<()> {
        self.store.delete(object)
    }

    /// Waits until every running proxy has acted on all the Services and slices written so far.
    /// After it, the very first connection must go to the right place.
    ///
    /// It watches a Service of its own, `marker`, which its first call creates.
    pub fn settle(&self) -> Result<()> {
        self.sync_marker
            .settle(self)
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
