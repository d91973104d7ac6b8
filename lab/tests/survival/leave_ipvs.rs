//! The parts of `leave-ipvs` that need no IPVS. The `guests` tests have the real one.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{at_each_system_call, connect_from, run_lines};
use lab::{Cluster, Config, Connection, PATIENCE, Source};

pub fn the_nodes_sockets_outlast_the_device() -> Result<()> {
    let c = Cluster::start(Config {
        source: Source::Manifests,
        zones: vec!["zone-a".into(); 2],
        ..Config::default()
    })?;
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    let web = c.service("web", |s| s.backends([&backend]))?;
    let [v4, v6] = web.cluster_ips.cidrs();
    node.ip(&format!(
        "link add kube-ipvs0 up type bridge
         address add {v4} dev kube-ipvs0
         address add {v6} dev kube-ipvs0 nodad"
    ))?;
    c.settle()?;
    let source_is_service = |connection: &Connection| {
        let source = connection.socket().local_addr()?.as_socket();
        anyhow::Ok(source.context("no address")?.ip() == connection.target().address.ip())
    };
    let mut held = Vec::new();
    for target in web.cluster_ip(80) {
        let connection = node.connect(target)?;
        ensure!(source_is_service(&connection)?, "the source for {target}");
        held.push(connection);
    }
    // An entry as IPVS leaves it names a backend, with no NAT to lead there.
    let (pod, other) = (node.pod("client")?, c.node(1).backend("other")?);
    let mut moved = Vec::new();
    for target in web.cluster_ip(80).udp() {
        let (client, server) = (
            pod.ips().of(target.family()),
            other.ips().of(target.family()),
        );
        let (service, port) = (target.address.ip(), other.port());
        let source = SocketAddr::new(client, node.free_port());
        let from = source.port();
        run_lines(
            node,
            &format!(
                "conntrack -I -p udp -t 100 -s {client} -d {service} --sport {from} --dport 81 \
                 -r {server} -q {client} --reply-port-src {port} --reply-port-dst {from}"
            ),
        )?;
        let mut target = target;
        target.address.set_port(81);
        moved.push(connect_from(&pod, from, target)?);
    }

    let mut leave = node.cli()?;
    at_each_system_call(node, leave.arg("leave-ipvs"), |call| {
        let index = call % held.len();
        held[index].reaches(&backend)
    })?;
    ensure!(!node.ip("link show")?.contains("kube-ipvs0"));
    (moved.iter_mut()).try_for_each(|flow| flow.reaches(&other))?;
    (held.iter_mut()).try_for_each(|connection| connection.reaches(&backend))?;
    for target in web.cluster_ip(80) {
        let mut connection = node.connect(target)?;
        ensure!(!source_is_service(&connection)?, "the source for {target}");
        connection.ask(PATIENCE).answer()?;
    }

    let routes = || run_lines(node, "ip route show table all proto 235");
    ensure!(routes()?.lines().count() == 2, "{}", routes()?);
    for connection in held {
        (connection.socket()).set_linger(Some(std::time::Duration::ZERO))?;
    }
    // A program that another test is starting holds the closed sockets for a moment.
    lab::eventually(|| {
        node.run(&mut leave)?;
        ensure!(routes()?.is_empty(), "{}", routes()?);
        Ok(())
    })
}
