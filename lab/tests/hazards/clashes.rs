//! Flows that want the same tuple, and more flows than the flow table can hold.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{Rules, along, connect_from, every_way, from_cluster, from_outside};
use lab::fixtures::{in_both_families, is_tcp, metric, ours_routed, outsider, relaunch, routed};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Cni, Connection, Host, Kind, Outcome, Protocol, Target, Targets};
use lab::{PATIENCE, SILENCE, scenario, tcp};

use crate::stream::{Cargo, Server};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(one_port_to_two_services_and_their_backend),
        scenario!(one_port_to_a_backend_and_then_its_services),
        scenario!(a_port_is_reused_for_the_backend_after_its_service),
        scenario!(a_mount_reconnects_from_its_old_port_to_a_moved_server),
        scenario!(the_node_connects_from_a_port_that_is_masquerading).when(routed),
        scenario!(three_allocators_share_a_few_ports)
            .when(ours_routed)
            .alone(),
        scenario!(idle_connections_survive_ten_tablefuls_of_short_ones)
            .when(ours_routed)
            .alone(),
        scenario!(a_full_table_leaves_new_flows_to_conntrack)
            .when(ours_routed)
            .alone(),
    ]
}

/// Each flow gets its own answers, and the backend can tell them all apart.
fn are_distinct(flows: &mut [Connection], backend: &Backend) -> Result<()> {
    let mut seen = Vec::new();
    for (size, flow) in flows.iter_mut().enumerate() {
        let target = flow.target();
        let answer = flow.echo(size, PATIENCE).answer();
        let answer = answer.with_context(|| format!("flow {size}, to {target}"))?;
        ensure!(
            answer.backend == backend.name(),
            "{target} led to {}",
            answer.backend
        );
        let source = (target.protocol, answer.source);
        ensure!(!seen.contains(&source), "two flows were seen as {source:?}");
        seen.push(source);
    }
    Ok(())
}

fn one_port_to_two_services_and_their_backend(c: &Cluster) -> Result<()> {
    one_port_for_all(c, |services, direct| services + direct)
}

fn one_port_to_a_backend_and_then_its_services(c: &Cluster) -> Result<()> {
    one_port_for_all(c, |services, direct| direct + services)
}

fn one_port_for_all(c: &Cluster, order: fn(Targets, Targets) -> Targets) -> Result<()> {
    let (pod, sandbox) = (c.node(0).pod("client")?, c.node(0).unhooked_pod("sandbox")?);
    let mut backends = vec![c.node(1).backend("far")?];
    // Conntrack takes some of these flows, and without br_netfilter it would miss their replies.
    if c.config().cni != Cni::BridgeNoNetfilter {
        backends.push(c.node(0).backend("near")?);
    }
    for backend in backends {
        let first = c.service("first", |s| s.kind(Kind::LoadBalancer).backends([&backend]))?;
        let second = c.service("second", |s| {
            s.kind(Kind::LoadBalancer).backends([&backend])
        })?;
        for client in [&pod, &sandbox, c.node(0)] {
            let port = c.node(0).free_port();
            let mut flows = Vec::new();
            for target in order(
                from_cluster(c, &first) + from_cluster(c, &second),
                backend.direct(),
            ) {
                flows.push(connect_from(client, port, target)?);
                are_distinct(&mut flows, &backend)
                    .with_context(|| format!("{client} to {}", backend.name()))?;
            }
        }
    }
    Ok(())
}

/// Ends a connection with a reset, which frees its port at once.
fn abort(flow: Connection) -> Result<()> {
    Ok(flow.socket().set_linger(Some(Duration::ZERO))?)
}

fn a_port_is_reused_for_the_backend_after_its_service(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    for client in [&c.node(0).pod("client")?, c.node(0)] {
        let port = c.node(0).free_port();
        for target in web.cluster_ip(80) + a.direct() + from_cluster(c, &web) + a.direct() {
            let mut flow = connect_from(client, port, target)?;
            flow.reaches(&a)?;
            abort(flow)?;
        }
    }
    Ok(())
}

/// Does what the kernel's NFS client does: it keeps one reserved port, and connects to the address that
/// its socket had. The kernel's own client needs a server, which the lab has not.
fn a_mount_reconnects_from_its_old_port_to_a_moved_server(c: &Cluster) -> Result<()> {
    const RESERVED_PORT: u16 = 700;
    let (old, new) = (c.node(1).backend("old")?, c.node(2).backend("new")?);
    let mut nfs = c.service("nfs", |s| s.ports([tcp(2049)]).backends([&old]))?;
    // A program that another scenario is starting holds a closed socket for a moment.
    let mount = |target| {
        lab::within(lab::PATIENCE, || {
            connect_from(c.node(0), RESERVED_PORT, target)
        })
    };
    let mut mounts = nfs
        .cluster_ip(2049)
        .into_iter()
        .map(mount)
        .collect::<Result<Vec<_>>>()?;
    are_distinct(&mut mounts, &old)?;

    nfs.change(|s| s.backends([&new]))?;
    for stale in mounts {
        let address = stale.socket().peer_addr()?.as_socket().context("no peer")?;
        abort(stale)?;
        mount(Target {
            protocol: Protocol::Tcp,
            address,
        })?
        .reaches(&new)?;
    }
    Ok(())
}

fn direct_like(backend: &Backend, like: Target) -> Target {
    backend
        .direct()
        .filter(|target| (target.protocol, target.family()) == (like.protocol, like.family()))[0]
}

fn the_node_connects_from_a_port_that_is_masquerading(c: &Cluster) -> Result<()> {
    for backend in [
        c.node(1).backend("pod")?,
        c.node(1).host_network_backend("daemon")?,
    ] {
        let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&backend]))?;
        let outsider = outsider(c, &web)?;
        for target in from_outside(c, &web) {
            let mut visitor = outsider.connect(target)?;
            let taken = visitor.ask(PATIENCE).answer()?.source.port();
            let own = match connect_from(c.node(0), taken, direct_like(&backend, target)) {
                // Another scenario's socket has that port.
                Err(error) if is_in_use(&error) => continue,
                own => own?,
            };
            are_distinct(&mut [own, visitor], &backend)?;
        }
    }
    Ok(())
}

fn is_in_use(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(std::io::Error::kind);
    kind == Some(std::io::ErrorKind::AddrInUse)
}

/// The proxy, the CNI's masquerade and the node's sockets all take from 24 ports of one address.
fn three_allocators_share_a_few_ports(c: &Cluster) -> Result<()> {
    const FIRST: u16 = 61000;
    const LAST: u16 = 61023;
    const ROUNDS: u16 = 4;
    relaunch(c, &[&format!("--snat-port-range={FIRST}-{LAST}")])?;
    let (a, pod) = (c.node(1).backend("a")?, c.node(0).pod("masqueraded")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let outsider = outsider(c, &web)?;
    let rules = in_both_families([pod.ips()], |ip, [pod]| {
        format!(
            "{ip} saddr {pod} meta l4proto {{ tcp, udp }} masquerade to :{FIRST}-{LAST} fully-random"
        )
    });
    let chain = format!("chain out {{ type nat hook postrouting priority srcnat\n{rules} }}");
    let _cni = Rules::add(c.node(0), "few_ports", &chain)?;

    for target in web.node_port(c.node(0), 80) {
        let (direct, mut flows) = (direct_like(&a, target), Vec::new());
        for port in FIRST..FIRST + ROUNDS {
            let clients: [&dyn Fn() -> Result<Connection>; 3] = [
                &|| connect_from(c.node(0), port, direct),
                &|| pod.connect(direct),
                &|| outsider.connect(target),
            ];
            for connect in clients {
                flows.push(connect()?);
                are_distinct(&mut flows, &a)?;
            }
        }
        // conntrack moves a socket of the node out of the range if the CNI has its port.
        let most = (FIRST..=LAST).len() + usize::from(ROUNDS);
        fill(&outsider, target, &mut flows, most + 1)?;
        are_distinct(&mut flows, &a).context("once the ports had run out")?;
    }
    Ok(())
}

/// Adds flows until one gets no answer, which must happen before there are `limit`.
fn fill(client: &Host, target: Target, flows: &mut Vec<Connection>, limit: usize) -> Result<()> {
    // Long enough for a SYN to be sent again.
    let timeout = SILENCE * 5;
    while flows.len() < limit {
        let outcome = match Connection::open(client.socket(target)?, target, timeout) {
            Ok(mut flow) => match flow.ask(timeout) {
                Outcome::Answered(_) => {
                    flows.push(flow);
                    continue;
                }
                outcome => outcome,
            },
            Err(error) => Err(error).into(),
        };
        ensure!(
            outcome == Outcome::Silence,
            "flow {} to {target}: {outcome}",
            flows.len()
        );
        return Ok(());
    }
    anyhow::bail!("all {limit} flows to {target} fitted in the table")
}

const SMALL_TABLE: usize = 1024;

fn idle_connections_survive_ten_tablefuls_of_short_ones(c: &Cluster) -> Result<()> {
    relaunch(
        c,
        &[&format!("--max-flows={SMALL_TABLE}"), "--socket-lb=off"],
    )?;
    let (server, a) = (
        Server::listen(c.node(1).pod("server")?, 8080)?,
        c.node(1).backend("a")?,
    );
    let endpoint = server.endpoint()?;
    let database = c.service("database", |s| {
        s.kind(Kind::LoadBalancer).endpoints([endpoint])
    })?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let ways = every_way(c, &database)?;
    let idle = ways.iter().filter(is_tcp).cycle().take(100);
    let idle = idle
        .map(|(client, target)| server.connect(client, *target))
        .collect::<Result<Vec<_>>>()?;

    let ways = every_way(c, &web)?;
    let each = 10 * SMALL_TABLE / ways.iter().filter(is_tcp).count();
    along(ways.iter().filter(is_tcp), |client, target| {
        client.enter(|| {
            (0..each).try_for_each(|_| client.probe_here(target, PATIENCE)?.answer().map(drop))
        })
    })?;

    let word = Cargo::of(4);
    for pair in idle.chunks(2) {
        pair[0]
            .upload(&word)
            .and_then(|()| pair[0].download(&word))?;
        pair[1]
            .download(&word)
            .and_then(|()| pair[1].upload(&word))?;
    }
    Ok(())
}

fn a_full_table_leaves_new_flows_to_conntrack(c: &Cluster) -> Result<()> {
    relaunch(
        c,
        &[&format!("--max-flows={SMALL_TABLE}"), "--socket-lb=off"],
    )?;
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    let overflows = || metric(c, "ebpf_proxy_flow_table_overflows_total");

    let (mut flows, before) = (Vec::new(), overflows()?);
    for target in web.cluster_ip(80).iter().cycle().take(2 * SMALL_TABLE) {
        let mut flow = client.connect(*target)?;
        flow.reaches(&a)?;
        flows.push(flow);
    }
    ensure!(overflows()? > before, "the table never filled");
    are_distinct(&mut flows, &a)
}
