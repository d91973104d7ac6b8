//! `explain`, held against what connections really do.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Host, Kind, Node, Policy, Target, eventually, scenario, tcp};
use serde_json::{Value, json};

use crate::support::{error, find, has_line, json, text};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(each_client_gets_what_is_explained).when(|config| config.launch.proxy.is_ours()),
        scenario!(endpoints_that_are_left_out_have_a_reason),
        scenario!(a_client_that_is_tied_to_a_backend_is_told_which),
        scenario!(addresses_that_lead_nowhere),
        scenario!(nftables_mode_drops_unallocated_addresses).alone(),
    ]
}

pub fn case(node: &Node, client: &Host, target: Target) -> Result<Value> {
    let from = client.ips().of(target.family());
    let explanation = json(node, &format!("explain {} --from {from}", target.address))?;
    find(
        &explanation["frontends"],
        json!({"protocol": target.protocol.name()}),
    )
    .cloned()
}

fn used<'a>(case: &Value, backends: [&'a Backend; 2]) -> Vec<&'a Backend> {
    let is_used = |backend: &&Backend| {
        let addresses = backend
            .ips()
            .both()
            .map(|ip| SocketAddr::new(ip, backend.port()));
        addresses.iter().any(|address| {
            find(
                &case["endpoints"],
                json!({"address": address, "used": true}),
            )
            .is_ok()
        })
    };
    backends.into_iter().filter(is_used).collect()
}

fn each_client_gets_what_is_explained(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (near, far) = (node.backend("near")?, c.node(1).backend("far")?);
    let (pod, outsider) = (node.pod("client")?, c.outsider("outsider")?);
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .external_policy(Policy::Local)
            .backends([&near, &far])
    })?;
    outsider.route(web.cluster_ips.both(), node)?;

    let (cluster_ip, node_port) = (web.cluster_ip(80), web.node_port(node, 80));
    let cases = [
        (&pod, cluster_ip.tcp(), "shortcut", 2),
        (&pod, cluster_ip.udp(), "translated", 2),
        (&pod, node_port.tcp(), "translated", 2),
        (&**node, cluster_ip.tcp(), "shortcut", 2),
        (&outsider, cluster_ip.tcp(), "translated", 2),
        (&outsider, node_port.tcp(), "translated", 1),
    ];
    for (client, targets, outcome, backends) in cases {
        for target in targets.iter().copied() {
            let case = case(node, client, target)?;
            let used = used(&case, [&near, &far]);
            ensure!(
                case["outcome"] == outcome && used.len() == backends,
                "{client} to {target}: {case:#}"
            );
            let answers = client.reaches(targets.filter(|other| *other == target), used)?;
            if case["masquerade"] == true {
                answers.not_seen_as(client)?;
            } else if client.name() != node.name() {
                // The node has more addresses than the lab knows it by.
                answers.seen_as(client)?;
            }
        }
    }
    Ok(())
}

fn endpoints_that_are_left_out_have_a_reason(c: &Cluster) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1));
    let pods = [
        node.backend("a")?,
        far.backend("b")?,
        far.backend("c")?,
        far.backend("d")?,
    ];
    let web = c.service("web", |s| {
        s.ports([tcp(80)]).endpoints([
            pods[0].endpoint().for_zone("zone-a"),
            pods[1].endpoint().for_zone("zone-b"),
            pods[2].endpoint().unready(),
            pods[3].endpoint().draining(),
        ])
    })?;
    let table = text(node, &format!("explain default/{}:80", web.name))?;
    let rows = [
        ["node-0", "yes", "ready"],
        ["node-1", "no ", "hinted for another zone"],
        ["node-1", "no ", "not ready"],
        ["node-1", "no ", "terminating"],
    ];
    for (pod, [on, is_used, why]) in pods.iter().zip(rows) {
        has_line(
            &table,
            &[
                &format!("{}:{}", pod.ips().v4, pod.port()),
                on,
                is_used,
                why,
            ],
        )?;
    }
    ensure!(!table.contains("MISMATCH"), "{table}");
    Ok(())
}

fn a_client_that_is_tied_to_a_backend_is_told_which(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (a, b, client) = (
        node.backend("a")?,
        c.node(1).backend("b")?,
        node.pod("client")?,
    );
    let sticky = c.service("sticky", |s| s.affinity(Some(60)).backends([&a, &b]))?;
    let hashed = c.service("hashed", |s| {
        s.annotation("ebpf-proxy/scheduler", "maglev")
            .backends([&a, &b])
    })?;
    for service in [&sticky, &hashed] {
        let targets = service.cluster_ip(80).tcp().v4();
        let reached = client.sticks(targets.clone())?;
        let case = case(node, &client, targets[0])?;
        let names: Vec<_> = used(&case, [&a, &b])
            .into_iter()
            .map(Backend::name)
            .collect();
        ensure!(
            names == [&reached] && case["outcome"] == "translated",
            "it reaches {reached}: {case:#}"
        );
    }
    Ok(())
}

fn addresses_that_lead_nowhere(c: &Cluster) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let empty = c.service_nowait("empty", |s| s)?;
    let local = c.service_nowait("local", |s| {
        s.internal_policy(Policy::Local).backends([&far])
    })?;
    let fenced = c.service_nowait("fenced", |s| {
        s.kind(Kind::LoadBalancer)
            .source_ranges(["192.0.2.0/24".to_owned()])
            .backends([&far])
    })?;
    let foreign = c.service("foreign", |s| {
        s.with(|s| {
            s.labels.insert(
                "service.kubernetes.io/service-proxy-name".into(),
                "other".into(),
            )
        })
    })?;

    let balancer = fenced.balancer(80).v4()[0].address;
    let cases = [
        (empty.name.clone(), "no_endpoints"),
        (local.name.clone(), "no_local_endpoints"),
        (format!("{balancer} --from 198.51.100.1"), "source_range"),
        (format!("{balancer} --from 192.0.2.1"), "translated"),
        (format!("{}:81", empty.cluster_ips.v4), "undefined_port"),
        (
            format!("[{}]:80", c.spec("unused").cluster_ips.v6),
            "untouched",
        ),
        (format!("{}:80", foreign.cluster_ips.v4), "untouched"),
        (format!("{}:22", node.ips().v4), "untouched"),
    ];
    for (question, outcome) in cases {
        let explanation = json(node, &format!("explain {question}"))?;
        ensure!(
            explanation["frontends"][0]["outcome"] == outcome,
            "{question}: {explanation:#}"
        );
    }
    has_line(
        &error(node, &format!("explain {}", foreign.name))?,
        &["another proxy"],
    )?;
    has_line(
        &error(node, &format!("explain {}:81", empty.name))?,
        &["no such port"],
    )?;
    has_line(&error(node, "explain nothing")?, &["doesn't exist"])
}

fn nftables_mode_drops_unallocated_addresses(c: &Cluster) -> Result<()> {
    let (node, unused) = (c.node(0), c.spec("unused").cluster_ips.v6);
    node.kill_proxy();
    node.start_proxy(node.launch().proxy.with_flags(&["--proxy-mode=nftables"]))?;
    let dropped = json!({"outcome": "unallocated_address", "path": "conntrack"});
    eventually(|| {
        let explanation = json(node, &format!("explain [{unused}]:80"))?;
        find(&explanation["frontends"], dropped.clone()).map(drop)
    })
}
