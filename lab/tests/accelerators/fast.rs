//! `--fast-path`.

use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Connection, Host, Kind, Node, Outcome, PATIENCE, Protocol, Targets};
use lab::{eventually, in_parallel, program, scenario};

use crate::support::{Meter, has_fast_path};

const EXCHANGES: usize = 200;
/// What the manual allows a new rule, route or neighbour.
const DELAY: Duration = Duration::from_secs(1);

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [
        scenario!(every_clients_flows_skip_both_nodes_stacks),
        scenario!(other_traffic_crosses_the_stack),
        scenario!(a_new_rule_takes_effect),
        scenario!(a_new_route_takes_effect),
        scenario!(a_new_neighbour_takes_effect),
        scenario!(a_udp_flow_leaves_a_removed_backend),
        scenario!(conntrack_entries_end_as_they_would_have),
        scenario!(packets_of_any_size_arrive_whole),
        scenario!(a_shaping_qdisc_or_another_program_is_not_skipped),
        scenario!(ipsec_policies_keep_other_machines_traffic_in_the_stack).alone(),
        scenario!(flows_outlive_the_agent_and_the_flag).alone(),
    ];
    scenarios
        .map(|scenario| scenario.when(has_fast_path))
        .into()
}

/// The most packets that any of `meters` sees of a burst of twice [`EXCHANGES`].
fn burst(connection: &mut Connection, meters: &[&Meter]) -> Result<usize> {
    let read = || {
        meters
            .iter()
            .map(|meter| meter.read())
            .collect::<Result<Vec<_>>>()
    };
    let before = read()?;
    for _ in 0..EXCHANGES {
        let answer = connection.ask(PATIENCE).answer();
        answer.with_context(|| format!("to {}", connection.target()))?;
    }
    let seen = read()?
        .into_iter()
        .zip(before)
        .map(|(now, before)| now - before);
    seen.max().context("no meter")
}

fn speeds_up(connection: &mut Connection, meters: &[&Meter]) -> Result<()> {
    eventually(|| {
        let (seen, target) = (burst(connection, meters)?, connection.target());
        ensure!(
            seen < EXCHANGES / 4,
            "the stack saw {seen} packets of a flow to {target}"
        );
        Ok(())
    })
}

fn crosses_the_stack(connection: &mut Connection, meter: &Meter) -> Result<()> {
    for _ in 0..3 {
        let (seen, target) = (burst(connection, &[meter])?, connection.target());
        ensure!(
            seen >= 2 * EXCHANGES,
            "the stack saw only {seen} packets of a flow to {target}"
        );
        sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn fast_connections(client: &Host, targets: Targets, meter: &Meter) -> Result<Vec<Connection>> {
    let open = |target| {
        let mut connection = client.connect(target)?;
        speeds_up(&mut connection, &[meter]).map(|()| connection)
    };
    targets.into_iter().map(open).collect()
}

fn every_clients_flows_skip_both_nodes_stacks(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (pod, sandbox) = (node.pod("pod")?, node.unhooked_pod("sandbox")?);
    let outsider = c.outsider("outsider")?;
    for home in [node, c.node(1)] {
        let backend = home.backend("backend")?;
        let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&backend]))?;
        let (here, there) = (
            Meter::new(node, &backend)?,
            Meter::new(c.node(1), &backend)?,
        );
        for (client, targets) in [
            (&pod, web.cluster_ip(80)),
            (&sandbox, web.cluster_ip(80).tcp()),
            (&outsider, web.node_port(node, 80)),
        ] {
            for target in &targets {
                let mut connection = client.connect(target)?;
                let first = connection.ask(PATIENCE).answer()?;
                speeds_up(&mut connection, &[&here, &there])
                    .with_context(|| format!("{client} to a backend on {}", home.name()))?;
                ensure!(connection.ask(PATIENCE).answer()? == first);
            }
        }
    }
    Ok(())
}

fn other_traffic_crosses_the_stack(c: &Cluster) -> Result<()> {
    let (pod, server) = (c.node(0).pod("pod")?, c.node(1).backend("server")?);
    for node in [c.node(0), c.node(1)] {
        let meter = Meter::new(node, &server)?;
        for target in &server.direct() {
            crosses_the_stack(&mut pod.connect(target)?, &meter)?;
        }
    }
    Ok(())
}

/// Keeps a pod's flows to a backend on `home` busy, has `cut` break their way, and expects silence.
fn is_cut_off(c: &Cluster, home: &Node, cut: impl FnOnce(&Backend) -> Result<()>) -> Result<()> {
    let (pod, backend) = (c.node(0).pod("pod")?, home.backend("backend")?);
    let web = c.service("web", |s| s.backends([&backend]))?;
    let meter = Meter::new(home, &backend)?;
    let mut connections = fast_connections(&pod, web.cluster_ip(80), &meter)?;
    let brief = Duration::from_millis(20);
    let ask_all = || in_parallel(&mut connections, |connection| Ok(connection.ask(brief)));
    let outcomes = lab::meanwhile(Duration::ZERO, ask_all, || {
        cut(&backend).map(|()| sleep(DELAY))
    })?;
    let last = outcomes.into_iter().last().context("nothing was asked")??;
    let is_answered = |outcome: &Outcome| matches!(outcome, Outcome::Answered(_));
    ensure!(!last.iter().any(is_answered), "{last:?}");
    Ok(())
}

fn a_new_rule_takes_effect(c: &Cluster) -> Result<()> {
    is_cut_off(c, c.node(0), |backend| {
        let (v4, v6) = (backend.ips().v4, backend.ips().v6);
        let rules = format!("ip daddr {v4} drop; ip6 daddr {v6} drop");
        let chain = format!("chain forward {{ type filter hook forward priority 0; {rules}; }}");
        c.node(0)
            .nft(&format!("table inet blocks {{ {chain}; }}"))
            .map(drop)
    })
}

fn a_new_route_takes_effect(c: &Cluster) -> Result<()> {
    is_cut_off(c, c.node(1), |backend| {
        let routes = backend
            .ips()
            .both()
            .map(|ip| format!("route add blackhole {ip}\n"));
        c.node(0).ip(&routes.concat()).map(drop)
    })
}

fn a_new_neighbour_takes_effect(c: &Cluster) -> Result<()> {
    is_cut_off(c, c.node(1), |backend| {
        let device = match c.config().cni {
            lab::Cni::Routed => c.node(1).veth_of(backend),
            _ => "cni0".into(),
        };
        let wrong = |ip| format!("neighbour replace {ip} lladdr 02:00:00:00:99:99 dev {device}\n");
        c.node(1)
            .ip(&backend.ips().both().map(wrong).concat())
            .map(drop)
    })
}

fn a_udp_flow_leaves_a_removed_backend(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(0).backend("old")?, c.node(1).backend("new")?);
    let (pod, meter) = (c.node(0).pod("pod")?, Meter::new(c.node(0), &old)?);
    let mut web = c.service("web", |s| s.backends([&old]))?;
    for target in &web.cluster_ip(80).udp() {
        web.change(|s| s.backends([&old]))?;
        let mut flow = pod.connect(target)?;
        speeds_up(&mut flow, &[&meter])?;
        // It stays busy, and so keeps a fresh record, until the very change.
        let ask = || flow.ask(Duration::from_millis(20));
        lab::meanwhile(Duration::from_millis(1), ask, || {
            web.change(|s| s.backends([&new]))
        })?;
        flow.reaches(&new)?;
    }
    Ok(())
}

/// The state and timeout of the entry that has this client's port, if there is one.
fn entry(node: &Node, client: std::net::SocketAddr) -> Result<Option<(String, u32)>> {
    let (source, port) = (client.ip().to_string(), client.port().to_string());
    let filter = ["-L", "-p", "tcp", "-s", &source, "--sport", &port];
    let line = node.run(program("conntrack")?.args(filter))?;
    Ok(match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, seconds, state, ..] => Some((state.into(), seconds.parse()?)),
        _ => None,
    })
}

fn conntrack_entries_end_as_they_would_have(c: &Cluster) -> Result<()> {
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&backend]))?;
    let meter = Meter::new(node, &backend)?;
    let clients = [
        (node.unhooked_pod("sandbox")?, web.cluster_ip(80).tcp().v4()),
        (c.outsider("outsider")?, web.node_port(node, 80).tcp().v6()),
    ];
    let mut expected = Vec::new();
    let mut idle = Vec::new();
    for (client, targets) in clients {
        for state in ["TIME_WAIT", "CLOSE", "ESTABLISHED"] {
            let mut connection = client.connect(targets[0])?;
            speeds_up(&mut connection, &[&meter])?;
            // Far more than a window passes unseen.
            (0..40).try_for_each(|_| connection.echo(500_000, PATIENCE).answer().map(drop))?;
            let source = connection.socket().local_addr()?.as_socket();
            expected.push((source.context("no address")?, state));
            match state {
                "TIME_WAIT" => connection.socket().shutdown(Shutdown::Both)?,
                "CLOSE" => connection.socket().set_linger(Some(Duration::ZERO))?,
                _ => idle.push(connection),
            }
        }
    }
    for (source, state) in expected {
        eventually(|| {
            let found = entry(node, source)?;
            let is_right = match &found {
                None => state == "CLOSE",
                Some((own, seconds)) => {
                    own == state && (*seconds > 3600) == (state == "ESTABLISHED")
                }
            };
            ensure!(is_right, "{source} should be {state}: {found:?}");
            Ok(())
        })?;
    }
    eventually(|| {
        let flows = node.cli_text(&format!("flows {}", web.name))?;
        ensure!(
            flows.matches("established").count() == idle.len(),
            "{flows}"
        );
        Ok(())
    })?;
    (idle.iter_mut()).try_for_each(|connection| connection.reaches(&backend))
}

fn packets_of_any_size_arrive_whole(c: &Cluster) -> Result<()> {
    let (pod, backend) = (c.node(0).pod("pod")?, c.node(1).backend("backend")?);
    let web = c.service("web", |s| s.backends([&backend]))?;
    let meter = Meter::new(c.node(0), &backend)?;
    // The backend checks every checksum itself.
    pod.run(program("ethtool")?.args(["-K", "eth0", "tx", "off"]))?;
    backend.run(program("ethtool")?.args(["-K", "eth0", "rx", "off", "tx", "off"]))?;
    let mut connections = fast_connections(&pod, web.cluster_ip(80), &meter)?;
    for connection in &mut connections {
        for size in (0..1600)
            .step_by(53)
            .chain([9000])
            .flat_map(|size| [size; 3])
        {
            let answer = connection.echo(size, PATIENCE).answer();
            answer.with_context(|| format!("{size} bytes to {}", connection.target()))?;
        }
    }
    let routes = backend.ips().both().map(|ip| format!("route get {ip}\n"));
    for route in c
        .node(1)
        .ip(&routes.concat())?
        .lines()
        .filter(|line| line.contains(" dev "))
    {
        let words = Vec::from_iter(route.split(' '));
        let device = words.iter().skip_while(|word| **word != "dev").nth(1);
        let (ip, device) = (words[0], device.context("no device")?);
        c.node(1)
            .ip(&format!("route replace {ip} dev {device} mtu lock 1280"))?;
    }
    sleep(DELAY);
    // The node's ICMP error must tell the client of that.
    for connection in connections
        .iter_mut()
        .filter(|own| own.target().protocol == Protocol::Tcp)
    {
        speeds_up(connection, &[&meter])?;
        connection.echo(100_000, PATIENCE).answer()?;
        ensure!(
            connection.socket().tcp_mss()? < 1280,
            "{}",
            connection.target()
        );
    }
    Ok(())
}

fn a_shaping_qdisc_or_another_program_is_not_skipped(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    for setup in [
        "qdisc add dev {} root tbf rate 1gbit burst 1m latency 10ms",
        "qdisc replace dev {} clsact\nfilter add dev {} egress prio 9 u32 match u32 0 0 classid 1:1",
    ] {
        let (pod, backend) = (node.pod("pod")?, node.backend("backend")?);
        let web = c.service("web", |s| s.backends([&backend]))?;
        let meter = Meter::new(node, &backend)?;
        let mut connections = fast_connections(&pod, web.cluster_ip(80).v4(), &meter)?;
        let commands = setup.replace("{}", &node.veth_of(&backend));
        node.feed(program("tc")?.args(["-batch", "-"]), &commands)?;
        for connection in &mut connections {
            eventually(|| crosses_the_stack(connection, &meter))?;
        }
    }
    Ok(())
}

fn ipsec_policies_keep_other_machines_traffic_in_the_stack(c: &Cluster) -> Result<()> {
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    let (pod, meter) = (node.pod("pod")?, Meter::new(node, &backend)?);
    let web = c.service("web", |s| s.backends([&backend]))?;
    let mut connections = fast_connections(&pod, web.cluster_ip(80).v4(), &meter)?;
    node.ip("xfrm policy add src 203.0.113.1 dst 203.0.113.2 dir out tmpl proto esp")?;
    let crossed = (connections.iter_mut())
        .try_for_each(|connection| eventually(|| crosses_the_stack(connection, &meter)));
    node.ip("xfrm policy flush")?;
    crossed?;
    (connections.iter_mut()).try_for_each(|connection| speeds_up(connection, &[&meter]))
}

fn flows_outlive_the_agent_and_the_flag(c: &Cluster) -> Result<()> {
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    let (pod, meter) = (node.unhooked_pod("sandbox")?, Meter::new(node, &backend)?);
    let web = c.service("web", |s| s.backends([&backend]))?;
    let mut connections = fast_connections(&pod, web.cluster_ip(80).v6(), &meter)?;
    node.restart_proxy()?;
    node.wait_until_ready()?;
    (connections.iter_mut()).try_for_each(|connection| speeds_up(connection, &[&meter]))?;
    ensure!(node.metric("ebpf_proxy_table_entries{table=\"fast_flows\"}")? >= 1.0);

    node.kill_proxy();
    node.start_proxy(node.launch().proxy.with_flags(&["--fast-path=false"]))?;
    node.wait_until_ready()?;
    for connection in &mut connections {
        crosses_the_stack(connection, &meter)?;
    }
    ensure!(node.map_entries("fast_flows")?.is_empty());
    Ok(())
}
