//! Fragments, options, ICMP errors, and packets that are no Service's.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use lab::fixtures::{Rules, along, every_way, in_both_families, is_udp};
use lab::fixtures::{ours, outsider, overlay, routed};
use lab::suite::Scenario;
use lab::sys;
use lab::{Cluster, Connection, Endpoint, Family, Host, Kind, Outcome, Protocol, Target, Targets};
use lab::{PATIENCE, SILENCE, in_parallel, scenario, within};
use nix::libc::{IP_OPTIONS, IPPROTO_IP, IPPROTO_IPV6, IPV6_DSTOPTS, IPV6_HOPOPTS};
use socket2::{Domain, Socket, Type};

use crate::tunnel::{Tunnel, Weather};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(fragments_in_order),
        scenario!(fragments_in_reverse_from_the_client).when(routed),
        scenario!(fragments_in_reverse_from_the_backend).when(routed),
        scenario!(ip_options_and_extension_headers),
        scenario!(a_closed_port_on_the_backend_is_a_refusal),
        scenario!(an_unused_port_of_a_cluster_ip_is_never_forwarded),
        scenario!(a_connection_that_passes_in_one_direction_only).when(routed),
    ]
}

const SIX_FRAGMENTS: usize = 8000;

/// `size` bytes go to the backend and come back. An outsider's first datagrams are spent on finding
/// the MTU of an overlay.
pub fn echoes(c: &Cluster, client: &Host, mut flow: Connection, size: usize) -> Result<()> {
    let may_lose_some = client.node_name().is_none() || !ours(c.config());
    if overlay(c.config()) && may_lose_some && flow.target().protocol == Protocol::Udp {
        within(PATIENCE, || flow.echo(size, SILENCE).answer())?;
    }
    (0..3).try_for_each(|_| flow.echo(size, PATIENCE).answer().map(drop))
}

fn fragments_in_order(c: &Cluster) -> Result<()> {
    for backend in [c.node(0).backend("near")?, c.node(1).backend("far")?] {
        let echo = c.service("echo", |s| s.kind(Kind::LoadBalancer).backends([&backend]))?;
        let mut ways = every_way(c, &echo)?;
        let pod = ways[0].0.clone();
        ways.extend(
            backend
                .direct()
                .into_iter()
                .map(|target| (pod.clone(), target)),
        );
        along(ways.iter().filter(is_udp), |client, target| {
            echoes(c, client, client.connect(target)?, SIX_FRAGMENTS)
        })
        .with_context(|| format!("served by {}", backend.name()))?;
    }
    Ok(())
}

fn fragments_in_reverse_from_the_client(c: &Cluster) -> Result<()> {
    let (a, daemon) = (
        c.node(0).backend("a")?,
        c.node(0).host_network_backend("daemon")?,
    );
    let b = c.node(1).backend("b")?;
    let echo = c.service("echo", |s| s.kind(Kind::LoadBalancer).backends([&b]))?;
    let Tunnel { near, far, .. } = &Tunnel::dig(c, Weather::Reversed)?;
    far.route(c.node(0).ips().both(), near)?;

    let services = echo.cluster_ip(80) + echo.node_port(near, 80) + echo.balancer(80);
    for target in (services + a.direct() + daemon.direct()).udp() {
        let flow = lab::fixtures::connect_from(far, 0, target)?;
        echoes(c, far, flow, SIX_FRAGMENTS).context(target)?;
    }
    Ok(())
}

fn fragments_in_reverse_from_the_backend(c: &Cluster) -> Result<()> {
    let tunnel = Tunnel::dig(c, Weather::Reversed)?;
    let far = tunnel.far.serve("far", 8080)?;
    let echo = c.service("echo", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    along(
        every_way(c, &echo)?.iter().filter(is_udp),
        |client, target| echoes(c, client, client.connect(target)?, SIX_FRAGMENTS),
    )
}

/// A socket whose packets have IPv4 options, or IPv6 hop-by-hop and destination options.
fn socket_with_options(client: &Host, target: Target) -> Result<Socket> {
    const NO_OPERATIONS: [u8; 8] = [1; 8];
    const PADDING_HEADER: [u8; 8] = [0, 0, 1, 4, 0, 0, 0, 0];
    let socket = client.socket(target)?;
    if target.family() == Family::V4 {
        sys::set_option(&socket, IPPROTO_IP, IP_OPTIONS, &NO_OPERATIONS)?;
    } else {
        sys::set_option(&socket, IPPROTO_IPV6, IPV6_HOPOPTS, &PADDING_HEADER)?;
        sys::set_option(&socket, IPPROTO_IPV6, IPV6_DSTOPTS, &PADDING_HEADER)?;
    }
    Ok(socket)
}

fn ip_options_and_extension_headers(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut echo = c.service("echo", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let ways = every_way(c, &echo)?;
    for size in [0, SIX_FRAGMENTS] {
        along(&ways, |client, target| {
            let socket = socket_with_options(client, target)?;
            echoes(c, client, Connection::open(socket, target, PATIENCE)?, size)
        })
        .with_context(|| format!("with {size} bytes"))?;
    }

    echo.change(|s| s.backends([]))?;
    all_are_refused(&ways, socket_with_options)
}

pub fn all_are_refused(
    ways: &[(Host, Target)],
    socket: fn(&Host, Target) -> Result<Socket>,
) -> Result<()> {
    in_parallel(ways, |way| {
        along([way], |client, target| {
            is_refused_on(socket(client, target)?, target)
        })
    })
    .map(drop)
}

fn is_refused_on(socket: Socket, target: Target) -> Result<()> {
    let outcome = match Connection::open(socket, target, PATIENCE) {
        Err(error) => Err(error).into(),
        Ok(mut flow) => match flow.ask(PATIENCE) {
            // netfilter fails the node's own `send`, and then refuses too.
            Outcome::Failed(ErrorKind::PermissionDenied) => flow.ask(PATIENCE),
            outcome => outcome,
        },
    };
    ensure!(outcome == Outcome::Refused, "{outcome}, expected a refusal");
    Ok(())
}

/// The backend's reset or ICMP error reaches a socket only if all of it is translated back.
fn a_closed_port_on_the_backend_is_a_refusal(c: &Cluster) -> Result<()> {
    let (near, far) = (c.node(0), c.node(1));
    for crashed in [&near.pod("near")?, &far.pod("far")?, near, far] {
        let endpoint = Endpoint::at(crashed, near.free_port() - 10_000);
        let web = c.service("web", |s| s.kind(Kind::LoadBalancer).endpoints([endpoint]))?;
        along(&every_way(c, &web)?, |client, target| {
            client.is_refused(target)
        })
        .with_context(|| format!("served by {crashed}"))?;
    }
    Ok(())
}

/// A router that sends ClusterIPs to the node would get such a packet back, and send it again.
fn an_unused_port_of_a_cluster_ip_is_never_forwarded(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.backends([&a]))?;
    let router = c.outsider("router")?;
    router.route(web.cluster_ips.both(), c.node(0))?;
    let matches = in_both_families([web.cluster_ips], |ip, [used]| {
        format!("{ip} daddr {used} pkttype host counter name leaked")
    });
    let chain = format!(
        "counter leaked {{}}\nchain watch {{ type filter hook prerouting priority raw\n{matches} }}"
    );
    let gateway = Rules::add(c.fabric(), "leaked", &chain)?;

    for client in [router, c.node(0).pod("client")?] {
        client.is_refused(Targets::new(web.cluster_ips.both(), 81))?;
        for ip in web.cluster_ips.both() {
            let outcome = ping(&client, ip)?;
            ensure!(
                outcome == ErrorKind::ConnectionRefused,
                "{client} pinged {ip}: {outcome}"
            );
        }
    }
    ensure!(
        gateway.counted()? == 0,
        "the node forwarded some to its gateway"
    );
    Ok(())
}

/// The error that a ping ends with.
fn ping(client: &Host, ip: IpAddr) -> Result<ErrorKind> {
    let (domain, protocol, echo_request) = match ip {
        IpAddr::V4(_) => (Domain::IPV4, socket2::Protocol::ICMPV4, 8),
        IpAddr::V6(_) => (Domain::IPV6, socket2::Protocol::ICMPV6, 128),
    };
    client.sysctl(&[("ipv4/ping_group_range", "0 0")])?;
    let mut socket = client.enter(|| Ok(Socket::new(domain, Type::DGRAM, Some(protocol))?))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(&SocketAddr::new(ip, 0).into())?;
    socket.send(&[echo_request, 0, 0, 0, 0, 0, 0, 1])?;
    let answer = socket.read(&mut [0; 64]);
    Ok(answer.err().context("a ping was answered")?.kind())
}

/// The first node forwards the requests, and never sees a reply. The backend is a Service's too.
fn a_connection_that_passes_in_one_direction_only(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let client = outsider(c, &web)?;
    client.reaches(web.balancer(80), [&a])?;

    client.route(a.ips().both(), c.node(0))?;
    let matches = in_both_families([client.ips(), a.ips()], |ip, [client, a]| {
        format!("{ip} saddr {client} {ip} daddr {a} notrack")
    });
    let chain = format!("chain exempt {{ type filter hook prerouting priority raw\n{matches} }}");
    let _exemption = Rules::add(c.node(0), "asymmetric", &chain)?;

    client.reaches(a.direct(), [&a])?.seen_as(&client)
}
