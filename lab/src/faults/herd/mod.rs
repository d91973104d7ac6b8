//! Many proxies lose the API server together. What do they ask of it when it returns?

mod meter;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

pub use self::meter::Load;
use self::meter::Meter;
use crate::addresses::{self, GATEWAY};
use crate::proxy::Placement;
use crate::{Backend, Cluster, Cni, Config, ControlPlane, Family, Host, Process, Proxy, Spec};
use crate::{cgroup, meanwhile, tcp, within};

const SERVICES: usize = 500;
const STARTED_TOGETHER: usize = 5;
/// Long enough for kube-proxy to give its connection up.
const NETWORK_OUTAGE: Duration = Duration::from_secs(60);
const SERVER_OUTAGE: Duration = Duration::from_secs(20);
/// How long the load is counted for, after each outage. kube-proxy backs off for up to a minute.
const WINDOW: Duration = Duration::from_secs(75);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// What followed one outage.
pub struct Recovery {
    pub case: &'static str,
    pub total: Load,
    /// The most of each in any one second.
    pub peak: Load,
    /// When each proxy served a change made as the outage ended, soonest first. One that had not
    /// by the end of the count is left out.
    pub up_to_date: Vec<Duration>,
}

/// A machine that is a Node to the API server and runs a real proxy, but has no pods.
struct Watcher {
    host: Host,
    process: Process,
}

struct Herd<'c> {
    cluster: &'c Cluster,
    backends: [Backend; 2],
    canary: Spec,
    moves: usize,
    watchers: Vec<Watcher>,
}

/// Takes `count` copies of `proxy` through a quiet spell, a network outage and a server restart.
pub fn herd(proxy: Proxy, count: u16) -> Result<Vec<Recovery>> {
    let cluster = Cluster::start(Config {
        zones: vec!["zone-a".into()],
        ..Config::new(Cni::Routed, Proxy::None)
    })?;
    let (api, mut meter) = (cluster.control_plane()?, Meter::new(&cluster)?);
    let flags = meter.flags();
    let start_server = || api.start_api_server(&flags.each_ref().map(String::as_str));
    start_server()?;
    cluster.add_filler(SERVICES)?;
    let serve = |name, port| cluster.fabric().serve(name, port);
    let mut canary = cluster.spec("canary");
    canary.families(&[Family::V4]).ports([tcp(80)]);
    let mut herd = Herd {
        cluster: &cluster,
        backends: [serve("a", 8001)?, serve("b", 8002)?],
        canary,
        moves: 0,
        watchers: Vec::new(),
    };
    cluster.apply(&herd.canary.objects()[0])?;
    herd.move_canary()?;
    herd.start(proxy, count)?;

    let quiet = herd.measure(&mut meter, "no outage", || Ok(()))?;

    let port = ControlPlane::PORT;
    cluster.fabric().nft(&format!(
        "table ip outage {{
            chain in {{ type filter hook input priority 0; iifname switch tcp dport {port} drop; }}
            chain out {{ type filter hook output priority 0; oifname switch tcp sport {port} drop; }}
        }}"
    ))?;
    for _ in 0..10 {
        thread::sleep(NETWORK_OUTAGE / 10);
        herd.move_canary()?;
    }
    let network = herd.measure(&mut meter, "the network is down for 60 s", || {
        cluster.fabric().nft("delete table ip outage").map(drop)
    })?;

    *api.api_server() = None;
    thread::sleep(SERVER_OUTAGE);
    let restart = herd.measure(&mut meter, "the API server is down for 20 s", start_server)?;
    Ok(vec![quiet, network, restart])
}

impl Herd<'_> {
    /// Every Node exists first, as in a cluster that has been running for a while.
    fn start(&mut self, proxy: Proxy, count: u16) -> Result<()> {
        let hosts = Vec::from_iter((0..count).map(|number| {
            (
                format!("watcher-{number}"),
                addresses::underlay(1000 + number),
            )
        }));
        for (name, ips) in &hosts {
            self.cluster.apply(&json!({
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name},
                "status": {"addresses": [{"type": "InternalIP", "address": ips.v4}]},
            }))?;
        }
        let site = &self.cluster.node(0).site;
        // A small flow table spares the machine's memory, and no pod needs it.
        let flags = if proxy.is_ours() {
            &["--max-flows=4096"][..]
        } else {
            &[]
        };
        for (name, ips) in hosts {
            let cgroup_root = cgroup::child(&site.cgroup, &name)?;
            let host = Host::create(
                &name,
                ips,
                Some(&name),
                &cgroup::child(&cgroup_root, "system")?,
            )?;
            // IPv4 alone, since all namespaces share the machine's small table of neighbours.
            host.sysctl(&[("ipv6/conf/default/disable_ipv6", "1")])?;
            site.fabric.ip(&format!(
                "link add {name} master switch type veth peer name eth0 netns {}
                 link set {name} addrgenmode none
                 link set {name} up",
                host.netns_path()
            ))?;
            host.ip(&format!(
                "link set lo up
                 link set eth0 up
                 address add {}/16 dev eth0
                 route add default via {}",
                ips.v4, GATEWAY.v4
            ))?;
            let command = proxy.with_flags(flags).command(&Placement {
                node_name: &name,
                source_flag: &site.source_flag,
                cgroup_root: &cgroup_root,
                pin_dir: &site.pins.join(&name),
            })?;
            let log = site.logs.join(format!("{name}.log"));
            let process = host.spawn(&mut command.context("no proxy")?, &log)?;
            self.watchers.push(Watcher { host, process });
            if self.watchers.len().is_multiple_of(STARTED_TOGETHER) {
                self.wait_until_followed()?;
            }
        }
        self.wait_until_followed()
    }

    fn wait_until_followed(&self) -> Result<()> {
        for watcher in self.watchers.iter().rev().take(STARTED_TOGETHER) {
            within(Duration::from_secs(120), || self.is_followed_by(watcher))
                .with_context(|| watcher.process.log())?;
        }
        Ok(())
    }

    fn move_canary(&mut self) -> Result<()> {
        self.moves += 1;
        let objects = self
            .canary
            .backends([&self.backends[self.moves % 2]])
            .objects();
        (objects[1..].iter()).try_for_each(|slice| self.cluster.apply(slice))
    }

    fn is_followed_by(&self, watcher: &Watcher) -> Result<()> {
        let outcome = watcher
            .host
            .probe(self.canary.cluster_ip(80)[0], Duration::from_millis(200))?;
        let backend = outcome.answer()?.backend;
        ensure!(
            backend == self.backends[self.moves % 2].name(),
            "the canary leads to {backend}"
        );
        Ok(())
    }

    /// Counts from before `end_outage`, since a server answers before it says that it is ready.
    fn measure(
        &mut self,
        meter: &mut Meter,
        case: &'static str,
        end_outage: impl FnOnce() -> Result<()>,
    ) -> Result<Recovery> {
        let mut up_to_date = Vec::new();
        let sample = || anyhow::Ok((meter.read()?, Instant::now()));
        let samples = meanwhile(SAMPLE_INTERVAL, sample, || {
            end_outage()?;
            self.move_canary()?;
            let ended = Instant::now();
            let mut behind = Vec::from_iter(&self.watchers);
            while ended.elapsed() < WINDOW {
                thread::sleep(Duration::from_millis(500));
                behind.retain(|watcher| self.is_followed_by(watcher).is_err());
                up_to_date.resize(self.watchers.len() - behind.len(), ended.elapsed());
            }
            Ok(())
        })?;
        let samples = samples.into_iter().collect::<Result<Vec<_>>>()?;
        for watcher in &mut self.watchers {
            watcher.process.check_running()?;
        }

        let mut recovery = Recovery {
            case,
            total: Load::default(),
            peak: Load::default(),
            up_to_date,
        };
        for (index, (load, time)) in samples.iter().enumerate() {
            let second_ago =
                samples.partition_point(|(_, then)| *then + Duration::from_secs(1) < *time);
            // A sample that came late takes in all that it missed.
            let before = samples[second_ago.min(index.saturating_sub(1))].0;
            recovery.peak =
                (recovery.peak).combine(load.combine(before, u64::saturating_sub), u64::max);
            recovery.total = load.combine(samples[0].0, u64::saturating_sub);
        }
        Ok(recovery)
    }
}
