//! The path that `explain` names is the one on which `flows` then finds the connection.

use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{
    Cluster, Host, Kind, Node, PATIENCE, Proxy, SocketLb, Target, Targets, eventually, scenario,
    sctp, tcp, udp,
};
use serde_json::{Value, json};

use crate::explain::case;
use crate::support::{DATAPATH, find, has_line, json, pod_on_tc, tc, text};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(the_client_and_the_frontend_decide).when(|config| config.launch.proxy.is_ours()),
        scenario!(a_service_can_need_a_later_path),
        scenario!(a_pod_that_is_its_own_backend_needs_conntrack),
        scenario!(a_cluster_ip_that_is_bound_on_the_node_needs_conntrack),
        scenario!(a_shared_device_is_left_to_conntrack)
            .when(|config| config.launch.proxy.is_ours()),
        scenario!(flags_turn_paths_off).alone(),
    ]
}

/// Checks that `client` is said to take `path`, and that the path before it is skipped for `reason`.
fn explains(node: &Node, client: &Host, target: Target, path: &str, reason: &str) -> Result<Value> {
    let case = case(node, client, target)?;
    let last = case["skipped"].as_array().context("no list")?.last();
    let given = last
        .and_then(|skipped| skipped["reason"].as_str())
        .unwrap_or_default();
    ensure!(
        case["path"] == path && given.contains(reason),
        "{client} to {target}: {case:#}"
    );
    Ok(case)
}

/// The same, and a real connection does take it.
fn takes(node: &Node, client: &Host, targets: Targets, path: &str, reason: &str) -> Result<()> {
    for target in targets.iter().copied() {
        let case = explains(node, client, target, path, reason)?;
        let mut connection = client.connect(target)?;
        let seen = connection.ask(PATIENCE).answer()?.source;
        let source = connection.socket().local_addr()?.as_socket();
        let flows = json(node, &format!("flows {}", target.address))?;
        let flow = find(
            &flows,
            json!({"client": source, "protocol": target.protocol.name()}),
        );
        let (flow, seen_as) = (flow?, Some(seen).filter(|seen| Some(*seen) != source));
        ensure!(
            flow["path"] == path
                && flow["seen_as"] == json!(seen_as)
                && (seen_as.is_none() || case["masquerade"] == true),
            "{client} to {target} was seen as {seen}: {flow:#}\n{case:#}"
        );
    }
    Ok(())
}

fn state_of(node: &Node, path: &str) -> Result<Value> {
    find(&json(node, "status")?["paths"], json!({"name": path})).cloned()
}

fn the_client_and_the_frontend_decide(c: &Cluster) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let (pod, outsider) = (pod_on_tc(node, "client")?, c.outsider("outsider")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&far]))?;
    outsider.route(web.cluster_ips.both(), node)?;
    let (cluster_ip, node_port) = (web.cluster_ip(80), web.node_port(node, 80));
    takes(node, &pod, cluster_ip.tcp(), "socket", "")?;
    takes(node, &pod, cluster_ip.udp(), "tc", "UDP")?;
    takes(node, &pod, node_port, "conntrack", "only a ClusterIP")?;
    takes(node, node, cluster_ip.tcp(), "socket", "")?;
    takes(node, node, cluster_ip.udp(), "conntrack", "node's own")?;
    takes(node, &outsider, cluster_ip, "conntrack", "not on this node")
}

fn a_service_can_need_a_later_path(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (pod, far) = (pod_on_tc(node, "client")?, c.node(1).backend("far")?);
    let sticky = c.service_nowait("sticky", |s| s.affinity(Some(60)).backends([&far]))?;
    let annotated = c.service_nowait("annotated", |s| {
        s.annotation(DATAPATH, "conntrack").backends([&far])
    })?;
    let odd = c.service_nowait("odd", |s| s.ports([udp(69), sctp(80)]).backends([&far]))?;
    let empty = c.service("empty", |s| s.ports([tcp(80)]))?;
    takes(node, &pod, sticky.cluster_ip(80).tcp(), "tc", "affinity")?;
    takes(
        node,
        &pod,
        annotated.cluster_ip(80),
        "conntrack",
        "annotated",
    )?;
    takes(node, &pod, odd.cluster_ip(69), "conntrack", "helper")?;
    explains(node, &pod, empty.cluster_ip(80)[0], "conntrack", "refuses")?;

    let table = text(node, &format!("explain {}:80", odd.name))?;
    has_line(&table, &["Path:", "conntrack"])?;
    has_line(&table, &["not socket or tc:", "SCTP"])?;
    let table = text(node, "services")?;
    has_line(&table, &[&odd.name, "SCTP", "ClusterIP"])?;
    has_line(&table, &[&annotated.name, "conntrack only"])?;
    for (service, is_annotated) in [(&annotated, true), (&sticky, false)] {
        let ports = json(node, &format!("services {}", service.name))?;
        ensure!(ports[0]["conntrack_only"] == is_annotated, "{ports:#}");
    }
    Ok(())
}

fn a_pod_that_is_its_own_backend_needs_conntrack(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let own = pod_on_tc(node, "own")?.serve("own", lab::BACKEND_PORT)?;
    // The socket path knows a backend by a listener that loopback reaches, as a wildcard one does.
    let _listeners = own.enter(|| {
        let listen = |ip| TcpListener::bind((ip, own.port()));
        Ok([listen("127.0.0.1")?, listen("::1")?])
    })?;
    let mut web = c.service("web", |s| s.backends([&own]))?;
    takes(node, &own, web.cluster_ip(80), "conntrack", "own backend")?;

    let other = c.node(1).backend("other")?;
    web.change(|s| s.backends([&own, &other]))?;
    explains(node, &own, web.cluster_ip(80).tcp()[0], "tc", "own backend")?;
    let table = text(
        node,
        &format!("explain {} --from {}", web.name, own.ips().v4),
    )?;
    has_line(&table, &["Note:", "given itself", "conntrack"])
}

fn a_cluster_ip_that_is_bound_on_the_node_needs_conntrack(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (pod, far) = (pod_on_tc(node, "client")?, c.node(1).backend("far")?);
    let dns = c.service("dns", |s| s.backends([&far]))?;
    let (ip, targets) = (dns.cluster_ips.v4, dns.cluster_ip(80).v4());
    node.ip(&format!(
        "link add cache type bridge\naddress add {ip}/32 dev cache"
    ))?;
    eventually(|| explains(node, &pod, targets[0], "conntrack", "bound"))?;
    takes(node, &pod, targets, "conntrack", "bound")?;
    node.ip("link delete cache").map(drop)
}

fn a_shared_device_is_left_to_conntrack(c: &Cluster) -> Result<()> {
    let node = c.node(1);
    let (plain, shaped) = (pod_on_tc(node, "plain")?, node.pod("shaped")?);
    let far = c.node(0).backend("far")?;
    let web = c.service("web", |s| s.backends([&far]))?;
    let (device, targets) = (node.veth_of(&shaped), web.cluster_ip(80).udp());
    tc(node, &format!("qdisc add dev {device} ingress"))?;
    let reason = format!("{device} has an ingress qdisc");
    eventually(|| explains(node, &shaped, targets[0], "conntrack", &reason))?;
    takes(node, &shaped, targets.clone(), "conntrack", &reason)?;
    takes(node, &plain, targets, "tc", "UDP")?;

    eventually(|| {
        has_line(
            &text(node, &format!("explain {}", web.name))?,
            &["Note:", &reason],
        )?;
        has_line(&text(node, "status")?, &["tc", "partial", &reason])
    })
}

fn flags_turn_paths_off(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (pod, far) = (pod_on_tc(node, "client")?, c.node(1).backend("far")?);
    let web = c.service("web", |s| s.backends([&far]))?;
    let targets = web.cluster_ip(80).tcp().v4();
    let all = Proxy::Ours(SocketLb::All);
    let cases = [
        (
            Proxy::Ours(SocketLb::Host).into(),
            "tc",
            "--socket-lb is host",
            ["on", "on"],
        ),
        (
            all.with_flags(&["--masquerade-all"]),
            "conntrack",
            "masqueraded",
            ["on", "on"],
        ),
        (
            Proxy::Ours(SocketLb::Off).into(),
            "tc",
            "no connect hook",
            ["off", "on"],
        ),
        (
            Proxy::Conntrack.into(),
            "conntrack",
            "--tc-lb is off",
            ["off", "off"],
        ),
    ];
    for (launch, path, reason, states) in cases {
        node.kill_proxy();
        node.start_proxy(launch)?;
        node.wait_until_ready()?;
        takes(node, &pod, targets.clone(), path, reason)?;
        for (path, expected) in ["socket", "tc"].into_iter().zip(states) {
            let state = state_of(node, path)?;
            ensure!(state["state"] == expected, "with {reason}: {state:#}");
        }
    }
    let status = text(node, "status")?;
    ensure!(!status.contains("MISSING"), "{status}");
    Ok(())
}
