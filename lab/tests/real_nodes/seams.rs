//! Where the socket, tc and conntrack paths meet.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{every_way, from_cluster, kernel_is_at_least, relaunch};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Config, Connection, Endpoint, Host, Kind, Proxy, Service, SocketLb};
use lab::{Targets, scenario, tcp, udp};

use crate::tools::{DATAPATH, all_reach, expect_in_conntrack, open, still_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(flows_keep_their_path_when_the_annotation_changes).when(has_all_paths),
        scenario!(flows_keep_their_path_when_tc_attaches_later)
            .when(has_all_paths)
            .alone(),
        scenario!(flows_keep_their_backend_when_a_flag_changes)
            .when(has_all_paths)
            .alone(),
        scenario!(a_backend_that_is_also_an_external_ip_is_not_translated_again),
        scenario!(a_backend_that_is_also_a_node_port_is_not_translated_again),
        scenario!(a_backend_that_is_also_a_cluster_ip_is_not_translated_again),
        scenario!(affinity_is_one_entry_on_every_path)
            .when(has_all_paths)
            .alone(),
    ]
}

/// Without tcx, the tc path takes a new pod only after a delay.
fn has_all_paths(config: &Config) -> bool {
    config.launch.proxy == Proxy::Ours(SocketLb::All) && kernel_is_at_least(6, 6)
}

/// A Service whose every new flow gets a backend that no older flow has. So a flow that is decided
/// a second time is answered by the wrong one.
struct Generations<'c> {
    cluster: &'c Cluster,
    service: Service<'c>,
    /// A pod for the socket path, and one whose TCP the tc path takes.
    clients: [Host; 2],
    older: Vec<(Backend, Vec<Connection>)>,
}

impl<'c> Generations<'c> {
    fn new(cluster: &'c Cluster) -> Result<Self> {
        let node = cluster.node(0);
        Ok(Self {
            cluster,
            service: cluster.service_nowait("web", |s| s)?,
            clients: [node.pod("client")?, node.unhooked_pod("sandbox")?],
            older: Vec::new(),
        })
    }

    /// Drains the older backends, and adds one that is ready.
    fn next_backend(&mut self) -> Result<Backend> {
        let name = format!("generation-{}", self.older.len());
        let backend = self.cluster.node(1).backend(&name)?;
        let draining = self.older.iter().map(|(old, _)| old.endpoint().draining());
        self.service
            .change(|s| s.endpoints(draining.chain([backend.endpoint()])))?;
        Ok(backend)
    }

    /// Opens new flows to `backend`, checks their path, and checks that the older flows are intact.
    #[track_caller]
    fn open(&mut self, backend: Backend, by_conntrack: bool) -> Result<()> {
        let mut flows = Vec::new();
        for client in &self.clients {
            flows.extend(open(client, self.service.cluster_ip(80), &backend)?);
        }
        expect_in_conntrack(self.cluster.node(0), &flows, by_conntrack)?;
        self.older.push((backend, flows));
        for (backend, flows) in &mut self.older {
            still_reach(flows, backend)?;
        }
        Ok(())
    }

    #[track_caller]
    fn add(&mut self, by_conntrack: bool) -> Result<()> {
        let backend = self.next_backend()?;
        self.open(backend, by_conntrack)
    }

    /// Whether conntrack translates each generation's flows.
    #[track_caller]
    fn are_on(&self, by_conntrack: &[bool]) -> Result<()> {
        for ((_, flows), expected) in self.older.iter().zip(by_conntrack) {
            expect_in_conntrack(self.cluster.node(0), flows, *expected)?;
        }
        Ok(())
    }
}

fn flows_keep_their_path_when_the_annotation_changes(c: &Cluster) -> Result<()> {
    let mut web = Generations::new(c)?;
    web.add(false)?;
    web.service
        .change(|s| s.annotation(DATAPATH, "conntrack"))?;
    web.add(true)?;
    web.service.change(|s| s.with(|s| s.annotations.clear()))?;
    web.add(false)?;
    web.are_on(&[false, true, false])
}

fn flows_keep_their_path_when_tc_attaches_later(c: &Cluster) -> Result<()> {
    let (node, mut web) = (c.node(0), Generations::new(c)?);
    let backend = web.next_backend()?;
    node.kill_proxy();
    web.clients = [node.unhooked_pod("early")?, node.unhooked_pod("early")?];
    web.open(backend, true)?;

    node.restart_proxy()?;
    web.add(false)?;
    web.are_on(&[true, false])
}

fn flows_keep_their_backend_when_a_flag_changes(c: &Cluster) -> Result<()> {
    let mut web = Generations::new(c)?;
    web.add(false)?;
    relaunch(c, &["--socket-lb=off", "--tc-lb=off"])?;
    web.add(true)?;
    relaunch(c, &[])?;
    web.add(false)?;
    relaunch(c, &["--masquerade-all"])?;
    web.add(true)?;
    relaunch(c, &[])?;
    web.add(false)?;
    expect_in_conntrack(c.node(0), &web.older[1].1, true)?;
    expect_in_conntrack(c.node(0), &web.older[3].1, true)
}

/// Every client of a Service that leads to `backend` gets it, though a client that connects to the
/// backend's own address gets another Service's.
fn is_translated_once(c: &Cluster, backend: Backend, decoy: &Backend) -> Result<()> {
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&backend]))?;
    let (pod, sandbox) = (c.node(0).pod("client")?, c.node(0).unhooked_pod("sandbox")?);
    pod.reaches(backend.direct(), [decoy])?;
    sandbox.reaches(from_cluster(c, &web), [&backend])?;
    all_reach(&every_way(c, &web)?, &[backend])
}

fn a_backend_that_is_also_an_external_ip_is_not_translated_again(c: &Cluster) -> Result<()> {
    let (backend, decoy) = (c.node(0).backend("backend")?, c.node(1).backend("decoy")?);
    let _second = c.service_nowait("second", |s| {
        s.ports([tcp(backend.port()), udp(backend.port())])
            .external_ips(backend.ips().both())
            .backends([&decoy])
    })?;
    is_translated_once(c, backend, &decoy)
}

fn a_backend_that_is_also_a_node_port_is_not_translated_again(c: &Cluster) -> Result<()> {
    let decoy = c.node(1).backend("decoy")?;
    let second = c.service_nowait("second", |s| s.kind(Kind::NodePort).backends([&decoy]))?;
    let daemon = c.node(0).serve("daemon", second.node_ports[&80])?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&daemon]))?;
    for pod in [c.node(0).pod("client")?, c.node(0).unhooked_pod("sandbox")?] {
        pod.reaches(daemon.direct(), [&decoy])?;
        pod.reaches(from_cluster(c, &web), [&daemon])?;
    }
    c.node(0).reaches(web.cluster_ip(80), [&daemon]).map(drop)
}

/// Kubernetes says that this doesn't work. The packet leaves with the second ClusterIP.
fn a_backend_that_is_also_a_cluster_ip_is_not_translated_again(c: &Cluster) -> Result<()> {
    let decoy = c.node(1).backend("decoy")?;
    let second = c.service_nowait("second", |s| s.backends([&decoy]))?;
    let endpoint = Endpoint::at(&decoy.at(second.cluster_ips), 80);
    let web = c.service("web", |s| s.endpoints([endpoint]))?;
    let (pod, sandbox) = (c.node(0).pod("client")?, c.node(0).unhooked_pod("sandbox")?);
    for client in [&pod, &sandbox, c.node(0)] {
        client.cannot_reach(web.cluster_ip(80))?;
        client.reaches(second.cluster_ip(80), [&decoy])?;
    }
    Ok(())
}

/// Six clients choose among four backends, so paths that chose for themselves would not all agree.
fn affinity_is_one_entry_on_every_path(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let backends = lab::in_parallel(["a", "b", "c", "d"], |name| c.node(1).backend(name))?;
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .affinity(Some(600))
            .backends(&backends)
    })?;
    let mut clients = lab::in_parallel(0..5, |_| node.pod("client"))?;
    clients.push(Host::clone(node));
    let choices = |targets: Targets| {
        lab::in_parallel(&clients, |client| {
            let [v4, v6] = [targets.v4(), targets.v6()];
            let kinds = [v4.tcp(), v4.udp(), v6.tcp(), v6.udp()].into_iter();
            kinds
                .map(|kind| client.sticks(kind))
                .collect::<Result<Vec<_>>>()
        })
    };
    let first = choices(web.cluster_ip(80))?;
    let is_unchanged = |targets| {
        let now = choices(targets)?;
        ensure!(now == first, "the choices went from {first:?} to {now:?}");
        Ok(())
    };

    is_unchanged(from_cluster(c, &web)).context("at the NodePort and the balancer")?;
    relaunch(c, &["--socket-lb=off"])?;
    is_unchanged(web.cluster_ip(80)).context("on the tc path")?;
    web.change(|s| s.annotation(DATAPATH, "conntrack"))?;
    is_unchanged(web.cluster_ip(80)).context("on the conntrack path")?;

    let entries = node.map_entries("affinity")?;
    for ip in clients[..5].iter().flat_map(|client| client.ips().both()) {
        let own = entries
            .iter()
            .filter(|entry| has_address(&entry["key"], ip));
        let count = own.count();
        ensure!(count == 2, "{ip} has {count} entries for its TCP and UDP");
    }
    Ok(())
}

/// Whether the bytes of a key, as bpftool prints them, hold `ip`.
fn has_address(key: &serde_json::Value, ip: IpAddr) -> bool {
    let octets = match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let wanted = Vec::from_iter(octets.iter().map(|octet| format!("\"{octet:#04x}\"")));
    key.to_string().contains(&wanted.join(","))
}
