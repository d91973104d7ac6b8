//! A cluster in which each proxy has a node and a client, and all share three backend nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::load::under_load;
use super::{Finding, Setup};
use crate::fixtures::{arm_direct_return, await_accelerators};
use crate::process::tail;
use crate::{Backend, Cluster, Cni, Config, Host, Node, Outcome, Proxy, Service, SocketLb};
use crate::{Source, Spec, Targets, in_parallel, meanwhile, within};

/// The agent as it runs by default.
pub const ALL_PATHS: Proxy = Proxy::Ours(SocketLb::All);
pub const HOME_ZONE: &str = "zone-a";
const BACKEND_ZONES: [&str; 3] = [HOME_ZONE, HOME_ZONE, "zone-b"];
/// How long to wait for something that should take seconds.
pub const RECOVERY: Duration = Duration::from_secs(40);
/// A probe in a polling loop. If the machine is too busy for it, the next one will do.
pub const GLANCE: Duration = Duration::from_millis(50);

/// How long something took, or how long it was waited for.
pub type Time = Result<Duration, Duration>;
/// One for each side.
pub type Times = Vec<Time>;

pub struct Side {
    pub proxy: Proxy,
    pub client: Host,
    index: usize,
}

pub struct Testbed {
    pub sides: Vec<Side>,
    /// Each on a node of its own, which runs no proxy. The last is in another zone.
    pub backends: Vec<Backend>,
    pub cluster: Cluster,
    pace: Duration,
}

impl Testbed {
    /// Each of the three paths beside the setup's peers.
    pub fn with_peers(setup: &Setup) -> Result<Self> {
        Self::of(setup, &[&Proxy::PATHS[..], &setup.peers].concat())
    }

    /// For faults of the control plane, which is the same whichever path is on.
    pub fn with_api_server(setup: &Setup) -> Result<Self> {
        let proxies = [&[ALL_PATHS][..], &setup.peers].concat();
        Self::build(setup, &proxies, Source::Kubernetes, Cni::Routed)
    }

    /// It has an API server only if kube-proxy is among `proxies`.
    pub fn of(setup: &Setup, proxies: &[Proxy]) -> Result<Self> {
        let source = if proxies.iter().all(|proxy| proxy.is_ours()) {
            Source::Manifests
        } else {
            Source::Kubernetes
        };
        Self::build(setup, proxies, source, Cni::Routed)
    }

    /// For faults that kube-proxy has no counterpart to.
    pub fn ours_alone(setup: &Setup) -> Result<Self> {
        Self::of(setup, &Proxy::PATHS)
    }

    /// No proxy runs until [`Testbed::launch`].
    pub fn build(setup: &Setup, proxies: &[Proxy], source: Source, cni: Cni) -> Result<Self> {
        let zones = BACKEND_ZONES
            .into_iter()
            .chain(proxies.iter().map(|_| HOME_ZONE));
        let cluster = Cluster::start(Config {
            source,
            zones: zones.map(String::from).collect(),
            ..Config::new(cni, Proxy::None)
        })?;
        if source == Source::Manifests {
            cluster
                .nodes()
                .iter()
                .try_for_each(|node| cluster.apply(&node.object()))?;
        }
        let backends = in_parallel(
            cluster.nodes().iter().zip(["a", "b", "c"]),
            |(node, name)| node.backend(name),
        )?;
        let sides = in_parallel((backends.len()..).zip(proxies), |(index, proxy)| {
            let client = cluster.node(index).pod("client")?;
            Ok(Side {
                proxy: *proxy,
                client,
                index,
            })
        })?;
        Ok(Self {
            sides,
            backends,
            cluster,
            pace: setup.pace,
        })
    }

    /// Starts the proxies, with flags for this project's and for kube-proxy.
    pub fn launch(&self, ours: &[&str], theirs: &[&str]) -> Result<()> {
        for side in &self.sides {
            let flags = if side.proxy.is_ours() { ours } else { theirs };
            self.node(side).start_proxy(side.proxy.with_flags(flags))?;
        }
        self.wait_until_ready()?;
        arm_direct_return(&self.cluster)?;
        self.explained(self.cluster.settle())?;
        await_accelerators(&self.cluster)
    }

    /// Adds the end of each proxy's log to an error.
    fn explained<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            let logs = self
                .sides
                .iter()
                .map(|side| tail(&self.node(side).proxy_log_path()));
            anyhow!("{error:#}\n{}", logs.collect::<String>())
        })
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.agents().try_for_each(Node::wait_until_ready)
    }

    /// The nodes that run this project's proxy.
    pub fn agents(&self) -> impl Iterator<Item = &Node> {
        let ours = self.sides.iter().filter(|side| side.proxy.is_ours());
        ours.map(|side| self.node(side))
    }

    pub fn node(&self, side: &Side) -> &Node {
        self.cluster.node(side.index)
    }

    /// A Service with all three backends.
    pub fn web(&self) -> Result<Service<'_>> {
        self.cluster.service("web", |s| s.backends(&self.backends))
    }

    /// Does `job` on every side at once.
    pub fn each<T: Send>(&self, job: impl Fn(&Side, &Node) -> Result<T> + Sync) -> Result<Vec<T>> {
        in_parallel(&self.sides, |side| job(side, self.node(side)))
    }

    /// Times how long `check` takes to pass on each side.
    pub fn time(
        &self,
        limit: Duration,
        check: impl Fn(&Side, &Node) -> Result<()> + Sync,
    ) -> Result<Times> {
        let start = Instant::now();
        self.each(|side, node| {
            let passed = within(limit, || check(side, node));
            Ok(passed.map(|()| start.elapsed()).map_err(|_| limit))
        })
    }

    /// Tells `story` while every side's client loads the Service. Returns a finding for each side,
    /// with the story's result for that side.
    pub fn under_load<T>(
        &self,
        case: &str,
        targets: &Targets,
        story: impl FnOnce() -> Result<Vec<T>>,
    ) -> Result<Vec<(Finding, T)>> {
        let clients = self.each(|side, _| Ok((side.client.clone(), targets.clone())))?;
        self.under_load_from(case, &clients, story)
    }

    /// The same, with a client and its targets given for each side.
    pub fn under_load_from<T>(
        &self,
        case: &str,
        clients: &[(Host, Targets)],
        story: impl FnOnce() -> Result<Vec<T>>,
    ) -> Result<Vec<(Finding, T)>> {
        let told = under_load(clients, self.pace, story);
        let (results, per_client) = self.explained(told.context(case.to_owned()))?;
        ensure!(
            results.len() == self.sides.len(),
            "{case} has no result for some side"
        );
        let findings = (self.sides.iter().zip(per_client))
            .map(|(side, attempts)| Finding::new(case, side.proxy, attempts));
        Ok(findings.zip(results).collect())
    }

    /// A fault that clients must not notice. `story` returns what else it found on each side.
    pub fn unnoticed(
        &self,
        case: &str,
        targets: &Targets,
        story: impl FnOnce() -> Result<Vec<Result<()>>>,
    ) -> Result<Vec<Finding>> {
        let results = self.under_load(case, targets, story)?;
        Ok(check_sides(results, |finding, outcome| {
            finding.require_no_failure();
            finding.require(outcome);
        }))
    }

    /// Tells `story` while healthy backends come and go, `pause` apart. Also returns the number of
    /// changes. The Service ends with all three.
    pub fn churning<T>(
        &self,
        web: &mut Service,
        pause: Duration,
        story: impl FnOnce() -> Result<T>,
    ) -> Result<(T, usize)> {
        const TURNS: [&[usize]; 6] = [&[0, 1], &[1], &[2, 1], &[2, 0, 1], &[0], &[2, 0]];
        let (mut turns, mut due, mut result) = (0, Instant::now(), None);
        let change = || {
            due += pause;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            turns += 1;
            let chosen = TURNS[turns % TURNS.len()]
                .iter()
                .map(|at| &self.backends[*at]);
            web.change_nowait(|s| s.backends(chosen))
        };
        let changes = meanwhile(Duration::ZERO, change, || {
            story().map(|told| result = Some(told))
        })?;
        let count = changes.into_iter().collect::<Result<Vec<()>>>()?.len();
        web.change(|s| s.backends(&self.backends))?;
        Ok((result.context("the story was not told")?, count))
    }

    /// Writes the slices of `spec` with `backend` alone, whatever the cluster holds now.
    pub fn point(&self, spec: &Spec, backend: &Backend) -> Result<()> {
        let objects = spec.clone().backends([backend]).objects();
        objects[1..]
            .iter()
            .try_for_each(|slice| self.cluster.apply(slice))
    }
}

impl Side {
    /// A new connection to each of the Service's targets is answered by `backend`, or by any.
    pub fn gets_answers(&self, spec: &Spec, backend: Option<&Backend>) -> Result<()> {
        spec.cluster_ip(80).iter().try_for_each(|target| {
            let answer = self.client.probe(*target, GLANCE)?.answer()?;
            let is_right = backend.is_none_or(|backend| backend.name() == answer.backend);
            ensure!(is_right, "{target} still leads to {}", answer.backend);
            Ok(())
        })
    }

    /// No handshake with the Service completes. The kernel alone makes those, however busy it is.
    pub fn has_lost(&self, spec: &Spec) -> Result<()> {
        spec.cluster_ip(80).tcp().iter().try_for_each(|target| {
            let socket = self.client.socket(*target)?;
            let connected = socket.connect_timeout(&target.address.into(), GLANCE);
            ensure!(connected.is_err(), "the deleted {target} still answers");
            Ok(())
        })
    }

    /// Some of a few connections reach `backend`.
    pub fn finds(&self, spec: &Spec, backend: &Backend) -> Result<()> {
        let target = spec.cluster_ip(80)[0];
        let mut outcomes = (0..10).filter_map(|_| self.client.probe(target, GLANCE).ok());
        let is_found = outcomes.any(|outcome| matches!(outcome, Outcome::Answered(answer) if answer.backend == backend.name()));
        ensure!(is_found, "no connection reached {}", backend.name());
        Ok(())
    }
}

pub fn check_sides<T>(
    results: Vec<(Finding, T)>,
    mut verdict: impl FnMut(&mut Finding, T),
) -> Vec<Finding> {
    let checked = results.into_iter().map(|(mut finding, result)| {
        verdict(&mut finding, result);
        finding
    });
    checked.collect()
}

/// The number of entries in each map that follows the Services.
pub fn service_entries(node: &Node) -> Result<BTreeMap<&'static str, usize>> {
    let maps = [
        "services",
        "backends",
        "members",
        "loads",
        "cluster_ips",
        "names",
        "ranges",
    ];
    maps.into_iter()
        .map(|map| Ok((map, node.map_entries(map)?.len())))
        .collect()
}

/// The agent's nftables tables, which are the same whatever Services there are.
pub fn our_tables(node: &Node) -> Result<String> {
    let tables = node.nft("list tables")?;
    let ours = tables.lines().filter(|table| table.contains(" ebpf-proxy"));
    let ours: BTreeSet<_> = ours.map(|table| format!("list {table}\n")).collect();
    ours.iter().map(|command| node.nft(command)).collect()
}
