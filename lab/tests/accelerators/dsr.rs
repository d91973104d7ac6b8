//! `ebpf-proxy/forwarding: dsr`.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use lab::fixtures::{direct_return, finish_checksums};
use lab::suite::Scenario;
use lab::{BACKEND_PORT, Backend, Cluster, Connection, Host, Node, PATIENCE, Protocol, SILENCE};
use lab::{await_backends, eventually, program, scenario};

use crate::support::Meter;

const TUNNEL_PORT: u16 = 6479;

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [
        scenario!(the_backend_sees_the_client_and_answers_it_directly),
        scenario!(packets_of_any_size_get_through),
        scenario!(connections_survive_another_entry_node),
        scenario!(flows_stay_when_backends_come_and_udp_leaves_when_they_go),
        scenario!(source_ranges_and_refusals_hold),
        scenario!(icmp_errors_reach_the_backend),
        scenario!(only_nodes_may_use_the_tunnel),
        scenario!(it_needs_no_agent_and_ends_with_its_last_service).alone(),
        scenario!(a_node_with_ipsec_masquerades).alone(),
    ];
    scenarios.map(|scenario| scenario.when(|_| true)).into()
}

fn two_backends(c: &Cluster) -> Result<[Backend; 2]> {
    Ok([c.node(1).backend("a")?, c.node(2).backend("b")?])
}

/// Eight to each target, each with the name of its backend.
fn open_many(client: &Host, targets: &lab::Targets) -> Result<Vec<(Connection, String)>> {
    let open = |target| {
        let mut connection = client.connect(target)?;
        let backend = connection.ask(PATIENCE).answer()?.backend;
        Ok((connection, backend))
    };
    (targets.into_iter().flat_map(|target| [target; 8]))
        .map(open)
        .collect()
}

fn all_stay(connections: &mut [(Connection, String)]) -> Result<()> {
    for (connection, backend) in connections {
        let target = connection.target();
        let answer = connection
            .ask(PATIENCE)
            .answer()
            .with_context(|| format!("to {target}"))?;
        ensure!(
            answer.backend == *backend,
            "a flow to {target} has left {backend}"
        );
    }
    Ok(())
}

fn the_backend_sees_the_client_and_answers_it_directly(c: &Cluster) -> Result<()> {
    let [a, b] = two_backends(c)?;
    let (mut web, client) = direct_return(c, &[&a, &b])?;
    let meter = Meter::new(c.node(0), &client)?;
    client
        .reaches(web.balancer(80), [&a, &b])?
        .seen_as(&client)?;

    let (external, local) = (c.external_ips().both(), c.node(0).backend("local")?);
    web.change(|s| s.external_ips(external))?;
    client.route(external, c.node(0))?;
    client
        .reaches(web.external_ip(80), [&a, &b])?
        .seen_as(&client)?;
    ensure!(meter.read()? == 0, "the entry node's stack saw packets");

    web.change(|s| s.backends([&a, &local]))?;
    client
        .reaches(web.balancer(80), [&a, &local])?
        .seen_as(&client)?;
    client
        .reaches(web.node_port(c.node(0), 80), [&a, &local])?
        .not_seen_as(&client)?;
    let pod = c.node(0).pod("pod")?;
    pod.reaches(web.cluster_ip(80) + web.balancer(80), [&a, &local])?;
    c.node(0).reaches(web.balancer(80), [&a, &local])?;

    let explained = c.node(0).cli_text(&format!("explain {}", web.name))?;
    ensure!(explained.contains("direct server return"), "{explained}");
    web.change(|s| s.affinity(Some(600)).backends([&a, &b]))?;
    client.sticks(web.balancer(80).v4().tcp()).map(drop)
}

pub fn echo_all_sizes(client: &Host, targets: &lab::Targets) -> Result<()> {
    for target in targets {
        let mut connection = client.connect(target)?;
        let large = match target.protocol {
            Protocol::Tcp => [3_000_000; 3],
            _ => [2000, 4400, 30_000],
        };
        for size in (1380..1480).step_by(3).chain(large) {
            let answer = connection.echo(size, PATIENCE).answer();
            answer.with_context(|| format!("{size} bytes to {target}"))?;
        }
    }
    Ok(())
}

fn packets_of_any_size_get_through(c: &Cluster) -> Result<()> {
    let backend = c.node(1).backend("backend")?;
    let (web, client) = direct_return(c, &[&backend])?;
    // A pod's link may be narrower, and TCP then agrees on smaller segments. UDP has to be told.
    let targets = match c.config().cni.mtu() {
        1500 => web.balancer(80),
        _ => web.balancer(80).tcp(),
    };
    echo_all_sizes(&client, &targets).context("as aggregates")?;
    finish_checksums(&client)?;
    backend.run(program("ethtool")?.args(["-K", "eth0", "rx", "off"]))?;
    echo_all_sizes(&client, &targets).context("as on a wire")
}

fn connections_survive_another_entry_node(c: &Cluster) -> Result<()> {
    let [a, b] = two_backends(c)?;
    let (web, client) = direct_return(c, &[&a, &b])?;
    for first in c.nodes() {
        client.route(web.balancer_ips.iter().copied(), first)?;
        let mut connections = open_many(&client, &web.balancer(80))?;
        for node in c.nodes() {
            client.route(web.balancer_ips.iter().copied(), node)?;
            all_stay(&mut connections)
                .with_context(|| format!("from {} to {}", first.name(), node.name()))?;
        }
    }
    Ok(())
}

fn flows_stay_when_backends_come_and_udp_leaves_when_they_go(c: &Cluster) -> Result<()> {
    let [old, new] = two_backends(c)?;
    let (mut web, client) = direct_return(c, &[&old])?;
    let mut connections = open_many(&client, &web.balancer(80))?;
    web.change(|s| s.backends([&old, &new]))?;
    all_stay(&mut connections)?;
    web.change(|s| s.backends([&new]))?;
    for (connection, _) in &mut connections {
        let is_tcp = connection.target().protocol == Protocol::Tcp;
        connection.reaches(if is_tcp { &old } else { &new })?;
    }
    Ok(())
}

fn source_ranges_and_refusals_hold(c: &Cluster) -> Result<()> {
    let backend = c.node(1).backend("backend")?;
    let (mut web, client) = direct_return(c, &[&backend])?;
    let stranger = c.outsider("stranger")?;
    stranger.route(web.balancer_ips.iter().copied(), c.node(0))?;
    web.change(|s| s.source_ranges(client.ips().cidrs()))?;
    client
        .reaches(web.balancer(80), [&backend])?
        .seen_as(&client)?;
    stranger.is_dropped(web.balancer(80))?;
    web.change(|s| s.backends([]))?;
    client.is_refused(web.balancer(80))
}

/// Path MTU discovery depends on it.
fn icmp_errors_reach_the_backend(c: &Cluster) -> Result<()> {
    let backend = c.node(1).backend("backend")?;
    let (mut web, client) = direct_return(c, &[&backend])?;
    let pod = c.node(1).pod("server")?;
    web.change(|s| s.endpoints([pod.listed()]))?;
    for target in &web.balancer(80).udp() {
        let address = (pod.ips().of(target.family()), BACKEND_PORT);
        let server = pod.enter(|| Ok(UdpSocket::bind(address)?))?;
        server.set_read_timeout(Some(PATIENCE))?;
        client.connect(target)?.socket().send(b"x")?;
        server.connect(server.recv_from(&mut [0])?.1)?;
        // Another thread's new process may hold the client's socket for a moment.
        eventually(|| {
            let error = (server.send(b"y").err()).or(server.take_error()?);
            ensure!(error.is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused));
            Ok(())
        })?;
    }
    Ok(())
}

/// An IPv4 datagram with no UDP checksum.
fn datagram(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => ip.octets(),
        IpAddr::V6(_) => unreachable!("the test is of IPv4"),
    };
    let mut header = [
        &[0x45, 0, 0, 30, 0, 0, 0, 0, 64, 17, 0, 0][..],
        &octets(source),
        &octets(destination),
    ]
    .concat();
    let sum: u32 = (header.chunks(2))
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    header[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let ports = [source.port(), destination.port(), 10, 0].map(u16::to_be_bytes);
    [header, ports.concat(), b"x\n".into()].concat()
}

fn only_nodes_may_use_the_tunnel(c: &Cluster) -> Result<()> {
    let (home, backend) = (c.node(1), c.node(1).backend("backend")?);
    let (web, client) = direct_return(c, &[&backend])?;
    let pod = c.node(0).pod("pod")?;
    let (from, to) = (pod.ips().v4, home.ips().v4);
    c.node(0).nft(&format!(
        "table ip outbound {{ chain out {{
            type nat hook postrouting priority srcnat; ip saddr {from} ip daddr {to} masquerade;
        }}; }}"
    ))?;
    let arrives = |sender: &Host, destination: SocketAddr| {
        let (before, inner) = (
            backend.datagrams(),
            datagram((client.ips().v4, 999).into(), destination),
        );
        let socket = sender.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        socket.send_to(&inner, (to, TUNNEL_PORT))?;
        std::thread::sleep(SILENCE);
        await_backends().map(|()| backend.datagrams() > before)
    };
    let balancer = web.balancer(80).v4()[0].address;
    ensure!(!arrives(&client, balancer)? && !arrives(&pod, balancer)?);
    let drops = |node: &Node| node.metric("ebpf_proxy_drops_total{reason=\"foreign_tunnel\"}");
    ensure!(drops(home)? >= 1.0 && drops(c.node(0))? >= 1.0);

    // The same packet is taken from a machine that is a Node, but only for such a Service.
    let mut node = c.node(0).object();
    node["metadata"] = serde_json::json!({"name": "newcomer"});
    node["spec"] = serde_json::json!({});
    let sender = c.outsider("newcomer")?;
    node["status"]["addresses"] =
        serde_json::json!([{"type": "InternalIP", "address": sender.ips().v4}]);
    c.apply(&node)?;
    let expect = |expected| {
        eventually(|| {
            ensure!(arrives(&sender, balancer)? == expected);
            Ok(())
        })
    };
    expect(true)?;
    ensure!(!arrives(&sender, backend.direct().v4()[0].address)?);
    c.delete(&node)?;
    expect(false)
}

fn it_needs_no_agent_and_ends_with_its_last_service(c: &Cluster) -> Result<()> {
    let [a, b] = two_backends(c)?;
    let (mut web, client) = direct_return(c, &[&a, &b])?;
    // Without tcx, a new pod gets its programs late, and may lose a packet at that moment.
    eventually(|| c.node(1).has_programs_for(&a))?;
    eventually(|| c.node(2).has_programs_for(&b))?;
    let mut connections = open_many(&client, &web.balancer(80))?;
    c.nodes().iter().for_each(Node::kill_proxy);
    client
        .reaches(web.balancer(80), [&a, &b])?
        .seen_as(&client)?;
    let restart = || {
        c.nodes().iter().try_for_each(Node::restart_proxy)?;
        c.settle()
    };
    let pause = std::time::Duration::from_millis(10);
    (lab::meanwhile(pause, || all_stay(&mut connections), restart)?.into_iter())
        .collect::<Result<()>>()?;

    web.change(|s| s.annotation("ebpf-proxy/forwarding", "nat"))?;
    client
        .reaches(web.balancer(80), [&a, &b])?
        .not_seen_as(&client)?;
    ensure!(c.node(0).map_entries("node_ips")?.is_empty());
    eventually(|| {
        let is_attached = c
            .node(0)
            .attachments()?
            .keys()
            .any(|hook| hook.contains("eth0"));
        ensure!(is_attached == crate::support::has_fast_path(c.config()));
        Ok(())
    })
}

fn a_node_with_ipsec_masquerades(c: &Cluster) -> Result<()> {
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    let (web, client) = direct_return(c, &[&backend])?;
    node.ip("xfrm policy add src 203.0.113.1 dst 203.0.113.2 dir out tmpl proto esp")?;
    let masqueraded = eventually(|| {
        client
            .reaches(web.balancer(80), [&backend])?
            .not_seen_as(&client)?;
        open_many(&client, &web.balancer(80))
    });
    node.ip("xfrm policy flush")?;
    let mut connections = masqueraded?;
    eventually(|| {
        client
            .reaches(web.balancer(80), [&backend])?
            .seen_as(&client)
    })?;
    all_stay(&mut connections)
}
