//! Two nodes, and one Service with a backend on each. Clients are on the first node, A.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Backend, Cluster, Cni, Config, Host, Kind, Node, Proxy, Source, Spec};
use lab::{program, within};
use serde_json::json;

use crate::api::Api;

pub const OURS: Proxy = Proxy::Ours(lab::SocketLb::All);

/// For a program to start on an emulated processor.
pub const STARTUP: Duration = Duration::from_secs(600);

pub struct Testbed {
    pub proxy: Proxy,
    pub pod: Host,
    /// A pod whose TCP the socket path can't take.
    pub sandbox: Host,
    pub outsider: Host,
    /// The backend on A.
    pub near: Backend,
    /// The backend on B.
    pub far: Backend,
    /// A NodePort Service of both backends, on port 80.
    pub web: Spec,
    pub cluster: Cluster,
    _api: Option<Api>,
}

impl Testbed {
    pub fn start(proxy: Proxy) -> Result<Self> {
        let cluster = without_proxies(2)?;
        let (a, b) = (cluster.node(0), cluster.node(1));
        let (pod, sandbox) = (a.pod("client")?, a.unhooked_pod("sandbox")?);
        let (near, far) = (a.backend("near")?, b.backend("far")?);
        let web = cluster.service_nowait("web", |s| s.kind(Kind::NodePort).backends([&near, &far]));
        let web = web?.keep();

        let api = (!proxy.is_ours()).then(|| Api::start(&cluster));
        let api = api.transpose()?;
        let mut launch = proxy.with_flags(&[]);
        if let Some(api) = &api {
            launch.flags = vec![format!("--master={}", api.url)];
            let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
            launch.binary = Some(tests.join("guests/kube-proxy.sh"));
        }
        let testbed = Self {
            proxy,
            pod,
            sandbox,
            outsider: cluster.outsider("outsider")?,
            near,
            far,
            web,
            cluster,
            _api: api,
        };
        let started = || {
            testbed.start_proxy(testbed.a(), launch.clone())?;
            // B has no clients. Only the tc path would do anything there: it sees the backend's packets.
            if matches!(proxy, Proxy::Ours(_)) {
                testbed.start_proxy(testbed.b(), launch.clone())?;
            }
            testbed.cluster.settle()?;
            testbed.await_tc_path(&testbed.pod)?;
            testbed.await_tc_path(&testbed.sandbox)
        };
        started().with_context(|| testbed.cluster.log_tails())?;
        Ok(testbed)
    }

    pub fn a(&self) -> &Node {
        self.cluster.node(0)
    }

    pub fn b(&self) -> &Node {
        self.cluster.node(1)
    }

    /// Each node, with the other.
    pub fn pairs(&self) -> [(&Node, &Node); 2] {
        [(self.a(), self.b()), (self.b(), self.a())]
    }

    pub fn backends(&self) -> [&Backend; 2] {
        [&self.near, &self.far]
    }

    /// Starts a proxy, and waits until it has written its rules.
    pub fn start_proxy(&self, node: &Node, launch: lab::Launch) -> Result<()> {
        if self.proxy.is_ours() {
            node.start_proxy(launch)?;
            return patiently(|| {
                node.running_proxy()?;
                let (status, page) = node.http_get(([127, 0, 0, 1], 10256).into(), "/readyz")?;
                ensure!(status == 200, "{} is not ready: {page}", node.name());
                Ok(())
            });
        }
        // kube-proxy 1.34 can miss a zone that is there when it starts, and the lab would then
        // start it again. So the zone comes later.
        let mut without_zone = node.object();
        without_zone["metadata"]["labels"] = json!({});
        self.cluster.apply(&without_zone)?;
        let earlier = node.proxy_log().len();
        node.start_proxy(launch)?;
        let await_log = |text| {
            patiently(|| {
                ensure!(node.proxy_log()[earlier..].contains(text), "no {text:?}");
                Ok(())
            })
        };
        await_log("Caches are synced\" controller=\"endpoint slice config")?;
        self.cluster.apply(&node.object())?;
        await_log("OnTopologyChange")
    }

    /// Waits until the agent has attached to the device of a pod on A, if it is going to.
    /// Until then, conntrack would pass a test that is meant for the tc path.
    pub fn await_tc_path(&self, pod: &Host) -> Result<()> {
        match self.proxy {
            Proxy::Ours(_) => await_attachment(self.a(), pod),
            _ => Ok(()),
        }
    }

    /// Every kind of client reaches both backends, over TCP and UDP and in both families.
    pub fn every_client_is_served(&self) -> Result<()> {
        let (cluster_ip, node_port) = (self.web.cluster_ip(80), self.web.node_port(self.a(), 80));
        for pod in [&self.pod, &self.sandbox] {
            pod.reaches(&cluster_ip, self.backends())?.seen_as(pod)?;
        }
        self.near.reaches(&cluster_ip, self.backends())?;
        self.pod.reaches(&node_port, self.backends())?;
        self.a().reaches(&cluster_ip, self.backends())?;
        self.a().reaches(&node_port, self.backends())?;
        self.outsider
            .reaches(&node_port, self.backends())?
            .not_seen_as(&self.outsider)
    }

    /// Puts back the plain routes between the nodes' pods.
    pub fn restore_pod_routes(&self) -> Result<()> {
        for (node, peer) in self.pairs() {
            for (pods, via) in peer.pod_cidrs().iter().zip(peer.ips().both()) {
                node.ip(&format!("route replace {pods} via {via} dev eth0"))?;
            }
        }
        Ok(())
    }
}

pub fn without_proxies(nodes: usize) -> Result<Cluster> {
    Cluster::start(Config {
        source: Source::Manifests,
        zones: vec!["zone-a".to_owned(); nodes],
        ..Config::new(Cni::Routed, Proxy::None)
    })
}

/// Retries for as long as a program may take to start, and leaves it the processor meanwhile.
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(STARTUP, || {
        attempt().inspect_err(|_| std::thread::sleep(Duration::from_secs(1)))
    })
}

pub fn await_attachment(node: &Node, pod: &Host) -> Result<()> {
    patiently(|| node.has_programs_for(pod))
}

/// Runs a command line whose words have no spaces.
pub fn run(host: &Host, line: &str) -> Result<String> {
    let mut words = line.split_whitespace();
    host.run(program(words.next().context("no command")?)?.args(words))
}

/// The first address of a pod range, or for IPv6 the last of its first 65,536. No pod has these.
pub fn tunnel_addresses(node: &Node) -> [String; 2] {
    let [v4, v6] = node.pod_cidrs();
    [v4.replace("/16", "/32"), v6.replace("/64", "ffff/128")]
}

/// How many packets `device` has sent.
pub fn packets_sent(host: &Host, device: &str) -> Result<u64> {
    let shown = run(host, &format!("ip -json -stats link show {device}"))?;
    let shown: serde_json::Value = serde_json::from_str(&shown)?;
    let packets = shown[0]["stats64"]["tx"]["packets"].as_u64();
    packets.with_context(|| format!("{device} has no counters"))
}
