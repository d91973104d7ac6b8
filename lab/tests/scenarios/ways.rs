//! Tells one story about all of a Service's addresses and all kinds of client at once.

use std::panic::Location;

use anyhow::{Context, Result, ensure};
use lab::in_parallel;
use lab::{Backend, Cluster, Cni, Connection, Host, Kind, Outcome, Spec, Targets};

/// Clients, each with its targets.
pub struct Ways(pub Vec<(Host, Targets)>);

/// Port 80 at each address that the Service has now: from a pod on the first node, from that node
/// itself, and from outside through it. The pod and the node use another node's NodePort too.
pub fn every_way_in(c: &Cluster, service: &Spec) -> Result<Ways> {
    let mut external = service.node_port(c.node(0), 80) + service.external_ip(80);
    if service.kind == Kind::LoadBalancer {
        external = external + service.balancer(80);
    }
    let internal = service.cluster_ip(80) + external.clone() + service.node_port(c.node(2), 80);
    let mut ways = vec![
        (c.node(0).pod("client")?, internal.clone()),
        (Host::clone(c.node(0)), internal),
    ];
    if !external.is_empty() {
        ways.push((outsider_via(c, service, c.node(0))?, external));
    }
    Ok(Ways(ways))
}

/// The UDP ways along which a flow should keep its backend.
///
/// kube-proxy clears conntrack by port number, so also the masquerade of a pod's flow to another
/// node's NodePort. That flow then arrives from a new port, and is not expected to last.
pub fn lasting_udp_ways(c: &Cluster, service: &Spec) -> Result<Ways> {
    let mut ways = every_way_in(c, service)?.udp();
    if c.config().cni == Cni::Vxlan && !c.config().launch.proxy.is_ours() {
        for (_, targets) in &mut ways.0 {
            *targets = targets.filter(|target| !c.node(2).ips().contains(target.address.ip()));
        }
    }
    Ok(ways)
}

/// An outside client whose packets for the Service's external addresses arrive at `node`.
pub fn outsider_via(c: &Cluster, service: &Spec, node: &Host) -> Result<Host> {
    let outsider = c.outsider("outsider")?;
    let addresses = service.balancer_ips.iter().chain(&service.external_ips);
    outsider.route(addresses.copied(), node)?;
    Ok(outsider)
}

/// A backend on each node, named `a`, `b` and `c`.
pub fn one_backend_per_node(c: &Cluster) -> Result<[Backend; 3]> {
    Ok([
        c.node(0).backend("a")?,
        c.node(1).backend("b")?,
        c.node(2).backend("c")?,
    ])
}

impl Ways {
    pub fn tcp(&self) -> Self {
        self.narrowed(Targets::tcp)
    }

    pub fn udp(&self) -> Self {
        self.narrowed(Targets::udp)
    }

    fn narrowed(&self, narrow: fn(&Targets) -> Targets) -> Self {
        Self(
            self.0
                .iter()
                .map(|(host, targets)| (host.clone(), narrow(targets)))
                .collect(),
        )
    }

    #[track_caller]
    pub fn reach<const N: usize>(&self, backends: [&Backend; N]) -> Result<()> {
        self.each(|host, targets| host.reaches(targets, backends).map(drop))
    }

    #[track_caller]
    pub fn are_refused(&self) -> Result<()> {
        self.each(|host, targets| host.is_refused(targets))
    }

    #[track_caller]
    pub fn reach_nothing(&self) -> Result<()> {
        self.each(|host, targets| host.cannot_reach(targets))
    }

    #[track_caller]
    fn each(&self, check: impl Fn(&Host, &Targets) -> Result<()> + Sync) -> Result<()> {
        let checked = in_parallel(&self.0, |(host, targets)| check(host, targets));
        checked.map(drop).context(Location::caller())
    }

    /// One lasting connection along each way.
    pub fn connect(&self) -> Result<Flows> {
        let mut flows = Vec::new();
        for (host, targets) in &self.0 {
            for target in targets {
                flows.push((host.clone(), host.connect(target)?));
            }
        }
        ensure!(!flows.is_empty(), "there is no target to connect to");
        Ok(Flows(flows))
    }
}

/// Open connections, each with its client.
pub struct Flows(pub Vec<(Host, Connection)>);

impl Flows {
    #[track_caller]
    pub fn reach(&mut self, backend: &Backend) -> Result<()> {
        for (host, flow) in &mut self.0 {
            flow.reaches(backend)
                .with_context(|| format!("from {host}"))?;
        }
        Ok(())
    }

    #[track_caller]
    pub fn reach_nothing(&mut self) -> Result<()> {
        let checked = in_parallel(&mut self.0, |(host, flow)| {
            let outcome = flow.ask_expecting_silence()?;
            // netfilter refuses a node's own datagram twice: with EPERM, and then with ICMP.
            flow.socket().take_error()?;
            let is_answered = matches!(outcome, Outcome::Answered(_));
            ensure!(
                !is_answered,
                "an open flow from {host} to {}: {outcome}",
                flow.target()
            );
            Ok(())
        });
        checked.map(drop).context(Location::caller())
    }
}
