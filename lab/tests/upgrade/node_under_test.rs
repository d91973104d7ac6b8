//! One node whose proxy changes, the clients that depend on it, and what they must not notice.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lab::faults::{Traffic, under_load};
use lab::{Backend, Cluster, Config, Host, Kind, Launch, Node, PATIENCE, Policy, Proxy};
use lab::{Source, Spec, Targets, in_parallel};

use crate::plan::Plan;
use crate::quiet::QuietBackend;

/// The time between each client's new connections.
const PACE: Duration = Duration::from_millis(40);

/// What a change of proxy keeps, besides serving every new connection and datagram.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kept {
    /// Open TCP connections. A UDP flow may choose a backend again.
    Connections,
    /// UDP flows too, with their backend and source port.
    Flows,
}

pub struct NodeUnderTest {
    pod: Host,
    /// Its TCP never takes the socket path, whatever the flags.
    unhooked: Host,
    outsider: Host,
    /// The first is on this node.
    backends: Vec<Backend>,
    quiet_backend: QuietBackend,
    _hashed_backends: Vec<Backend>,
    web: Spec,
    local: Spec,
    quiet: Spec,
    pub sticky: Spec,
    pub hashed: Spec,
    /// Pin layout 1 stores the hash of a set this large as a table.
    pub hashed_large: Spec,
    pub cluster: Cluster,
}

impl NodeUnderTest {
    pub fn start(plan: &Plan, source: Source, launch: Launch) -> Result<Self> {
        let cluster = Cluster::start(Config {
            source,
            zones: vec!["zone-a".into(); 2],
            ..Config::new(plan.cni, Proxy::None)
        })?;
        let (node, other) = (cluster.node(0), cluster.node(1));
        if source == Source::Manifests {
            cluster.apply(&node.object())?;
        }
        let backends = in_parallel([(node, "a"), (other, "b"), (other, "c")], |(on, name)| {
            on.backend(name)
        })?;
        let quiet_backend = QuietBackend::start(other.pod("quiet")?)?;
        let many = (9000..9036).zip(backends.iter().cycle());
        let many = many.map(|(port, host)| host.serve(&format!("port-{port}"), port));
        let many = many.collect::<Result<Vec<_>>>()?;
        let service = |name, edit: &dyn Fn(&mut Spec) -> &mut Spec| {
            let service =
                cluster.service_nowait(name, |s| edit(s.kind(Kind::NodePort).backends(&backends)));
            service.map(|service| service.keep())
        };
        let this = Self {
            pod: node.pod("pod")?,
            unhooked: node.unhooked_pod("unhooked")?,
            outsider: cluster.outsider("outsider")?,
            web: service("web", &|s| s)?,
            local: service("local", &|s| s.external_policy(Policy::Local))?,
            quiet: service("quiet", &|s| s.endpoints([quiet_backend.endpoint()]))?,
            sticky: service("sticky", &|s| s.affinity(Some(3600)))?,
            hashed: service("hashed", &|s| {
                s.annotation("ebpf-proxy/scheduler", "maglev")
            })?,
            hashed_large: service("hashed-large", &|s| {
                s.annotation("ebpf-proxy/scheduler", "maglev")
                    .backends(&many)
            })?,
            _hashed_backends: many,
            backends,
            quiet_backend,
            cluster,
        };
        this.node().start_proxy(launch)?;
        this.explained(
            this.node()
                .wait_until_ready()
                .and_then(|()| this.cluster.settle()),
        )?;
        Ok(this)
    }

    pub fn node(&self) -> &Node {
        self.cluster.node(0)
    }

    pub fn has_layout_1_pins(&self) -> bool {
        Path::new(&self.node().pin("flow_index")).exists()
    }

    /// Adds the end of the proxy's log to an error.
    pub fn explained<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| anyhow!("{error:#}\n{}", self.cluster.log_tails()))
    }

    /// Each kind of client with its targets. The node's own flows and the outsider's are
    /// masqueraded, as are the backend's when it reaches itself.
    fn ways_in(&self, service: &Spec) -> Vec<(Host, Targets)> {
        let (cluster_ip, outside) = (service.cluster_ip(80), service.node_port(self.node(), 80));
        vec![
            (self.pod.clone(), cluster_ip.clone()),
            (self.unhooked.clone(), cluster_ip.clone() + outside.clone()),
            (Host::clone(&self.backends[0]), cluster_ip.clone()),
            (Host::clone(self.node()), cluster_ip + outside.clone()),
            (self.outsider.clone(), outside),
        ]
    }

    /// Runs `story` while every kind of client has new, busy and quiet flows through the node.
    pub fn unnoticed(&self, kept: Kept, story: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut quiet = Vec::new();
        for (client, targets) in self.ways_in(&self.quiet) {
            let targets = if kept == Kept::Flows {
                targets
            } else {
                targets.tcp()
            };
            for target in targets {
                quiet.push(self.quiet_backend.open(&client, target)?);
            }
        }
        let mut clients = self.ways_in(&self.web);
        clients.push((self.outsider.clone(), self.local.node_port(self.node(), 80)));

        let leaves_layout_1 = self.has_layout_1_pins();
        let ((), per_client) = self.explained(under_load(&clients, PACE, story))?;
        // There, a request that is sent just as its flow moves can lose its reply. That is rare.
        let lost = per_client.iter().map(|one| one.failed(Traffic::OpenUdp));
        let excused = (leaves_layout_1 && lost.sum::<usize>() == 1).then_some(Traffic::OpenUdp);
        let mut problems = Vec::new();
        for ((client, _), attempts) in clients.iter().zip(per_client) {
            let moved = attempts.moved.first().filter(|_| kept == Kept::Flows);
            let moved =
                moved.map(|first| format!("{} UDP flows moved: {first}", attempts.moved.len()));
            let failed = attempts.problems_among(|failure| Some(failure.traffic) != excused);
            let found = failed.into_iter().chain(moved);
            problems.extend(found.map(|problem| format!("{client}: {problem}")));
        }
        let broken = quiet.iter().find_map(|flow| flow.check().err());
        problems.extend(broken.map(|error| format!("{error:#}")));
        self.explained(match problems.is_empty() {
            true => Ok(()),
            false => Err(anyhow!(problems.join("\n"))),
        })
    }

    /// The backend that each client gets at each of the Service's targets.
    pub fn choices(&self, service: &Spec) -> Result<Choices> {
        let mut choices = BTreeMap::new();
        for (client, targets) in self.ways_in(service) {
            for target in targets {
                let way = format!("{client} to {target}");
                let answer = client.probe(target, PATIENCE)?.answer();
                choices.insert(way.clone(), answer.context(way)?.backend);
            }
        }
        Ok(Choices(choices))
    }

    /// Leaves a Service with one backend, checks that every client follows, and gives it all back.
    pub fn follows_a_change(&self, service: &Spec) -> Result<()> {
        let publish = |old: &Spec, new: &Spec| {
            let (old, new) = (old.objects(), new.objects());
            (new[1..].iter()).try_for_each(|slice| self.cluster.apply(slice))?;
            let names = Vec::from_iter(new.iter().map(|object| &object["metadata"]["name"]));
            (old.iter())
                .filter(|object| !names.contains(&&object["metadata"]["name"]))
                .try_for_each(|slice| self.cluster.delete(slice))?;
            self.cluster.settle()
        };
        let (only, mut reduced) = (&self.backends[1], service.clone());
        publish(service, reduced.backends([only]))?;
        for (client, targets) in self.ways_in(service) {
            client.reaches(targets, [only])?;
        }
        publish(&reduced, service)
    }
}

pub struct Choices(BTreeMap<String, String>);

impl Choices {
    /// With three backends and dozens of choices, chance can't pass this.
    pub fn are_those_of(&self, before: &Self) -> Result<()> {
        for ((way, now), was) in self.0.iter().zip(before.0.values()) {
            ensure!(now == was, "{way} led to {was}, and now leads to {now}");
        }
        Ok(())
    }
}
