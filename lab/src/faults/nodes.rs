//! Nodes that die while the API still lists them, and nodes that only seem to.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use socket2::{Domain, Socket, Type};

use super::rescue::{self, ACQUAINTANCE};
use super::testbed::{ALL_PATHS, RECOVERY, Testbed, check_sides};
use super::{Finding, Setup, Traffic};
use crate::fixtures::delay_thread;
use crate::{Backend, Endpoint, Host, Node, Spec, program, within};

const EJECTIONS: &str = "ebpf_proxy_ejections_total";
const BACKEND_EJECTIONS: &str = "ebpf_proxy_backend_ejections_total";
const EJECTED: &str = "ebpf_proxy_ejected_nodes";
/// Kubernetes would take 40 to 50 s, and kube-proxy's clients would fail for all of it.
const SILENT_FOR: Duration = Duration::from_secs(5);
/// Several times what a real death takes to be confirmed.
const ALARM_FOR: Duration = Duration::from_secs(3);
/// An ejection that nobody renews ends after 10 s.
const BEYOND_THE_LEASE: Duration = Duration::from_secs(12);

pub fn dead_node(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[], &[])?;
    let web = testbed.web()?.keep();
    let cases = [
        "one node of three is silent, and the agent restarts",
        "a node dies",
    ];
    die_twice(setup, &testbed, cases, &web, 1)
}

pub fn dead_zone(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[], &[])?;
    let placed = testbed.backends.iter().zip(testbed.cluster.nodes());
    let hinted = placed.map(|(backend, node)| backend.endpoint().for_zone(node.zone()));
    let web = testbed.cluster.service("web", |s| s.endpoints(hinted))?;
    testbed.each(|side, _| {
        side.client
            .reaches(web.cluster_ip(80), &testbed.backends[..2])
    })?;
    let cases = [
        "the zone is silent, and the agent restarts",
        "the zone dies",
    ];
    die_twice(setup, &testbed, cases, &web, 2)
}

/// The first `count` backend nodes die under steady load, and then for each kind of client.
fn die_twice(
    setup: &Setup,
    testbed: &Testbed,
    [under_load, for_each_client]: [&str; 2],
    web: &Spec,
    count: usize,
) -> Result<Vec<Finding>> {
    let mut findings = silence(testbed, under_load, web, count, Node::restart_proxy)?;
    let rescued = rescue::dead_nodes(setup, testbed, for_each_client, &web.endpoints, count)?;
    findings.extend(rescued);
    Ok(findings)
}

pub fn slow_restart(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::of(setup, &[ALL_PATHS])?;
    testbed.launch(&[], &[])?;
    let web = testbed.web()?;
    let case = "one node of three is silent, and the agent starts slowly";
    silence(&testbed, case, &web, 1, |node| {
        node.restart_proxy()?;
        delay_thread(node.running_proxy()?, "load", BEYOND_THE_LEASE)
    })
}

/// Unplugs the first `count` backend nodes, restarts the agents, and plugs the nodes in again.
fn silence(
    testbed: &Testbed,
    case: &str,
    web: &Spec,
    count: usize,
    restart: fn(&Node) -> Result<()>,
) -> Result<Vec<Finding>> {
    let victims = &testbed.cluster.nodes()[..count];
    let mut silenced = Instant::now();
    let results = testbed.under_load(case, &web.cluster_ip(80), || {
        thread::sleep(ACQUAINTANCE);
        victims.iter().try_for_each(Node::unplug)?;
        silenced = Instant::now();
        let ejected = testbed.time(RECOVERY / 2, |side, node| {
            ensure!(
                !side.proxy.is_ours() || node.metric(EJECTED)? == count as f64,
                "not ejected"
            );
            Ok(())
        })?;
        // An agent has a second to move the UDP flows. On a busy machine, conntrack's can take longer.
        let due = Instant::now() + Duration::from_secs(1);
        let moved = testbed.each(|side, node| {
            if side.proxy.is_ours() && node.metric(EJECTED)? == count as f64 {
                let dead = &testbed.backends[..count];
                within(RECOVERY / 2, || has_no_udp_entry_for(node, dead))?;
            }
            Ok(silenced.elapsed())
        })?;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        testbed.agents().try_for_each(restart)?;
        testbed.wait_until_ready()?;
        thread::sleep(SILENT_FOR.saturating_sub(silenced.elapsed()).max(ALARM_FOR));
        victims.iter().try_for_each(Node::plug_in)?;
        let back = testbed.time(RECOVERY, |side, _| {
            testbed.backends[..count]
                .iter()
                .try_for_each(|backend| side.finds(web, backend))
        })?;
        Ok(ejected.into_iter().zip(moved).zip(back).collect())
    })?;
    Ok(check_sides(results, |finding, ((ejected, moved), back)| {
        let steered_by = match ejected {
            Ok(took) => moved.max(took + Duration::from_secs(1)),
            Err(waited) => {
                finding.broken.push(format!("not ejected after {waited:?}"));
                waited
            }
        };
        // An open TCP connection dies with its backend, under any proxy.
        finding.forbid(|failure| {
            failure.traffic != Traffic::OpenTcp && failure.begun > silenced + steered_by
        });
        let failures = finding
            .attempts
            .failures
            .iter()
            .filter(|failure| failure.traffic != Traffic::OpenTcp);
        let last = failures
            .map(|failure| failure.begun.saturating_duration_since(silenced))
            .max();
        finding.deadline("last failure", Ok(last.unwrap_or_default()), 1);
        finding.deadline("taken back", back, 5);
    }))
}

fn has_no_udp_entry_for(node: &Node, backends: &[Backend]) -> Result<()> {
    for ip in backends.iter().flat_map(|backend| backend.ips().both()) {
        let filter = format!("--dump --proto udp --dst-nat --reply-src {ip}");
        let entries = node.run(program("conntrack")?.args(filter.split(' ')))?;
        ensure!(entries.is_empty(), "flows stay on {ip}:\n{entries}");
    }
    Ok(())
}

pub fn false_alarms(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::ours_alone(setup)?;
    let (quiet, walled, busy) = (
        &testbed.backends[0],
        &testbed.backends[1],
        &testbed.backends[2],
    );
    let nodes = testbed.cluster.nodes();
    nodes[1].nft(
        "table inet wall {
            chain input { type filter hook input priority 0; iifname eth0 meta l4proto { tcp, udp } drop; }
        }",
    )?;
    testbed.launch(&[], &[])?;
    let web = testbed.web()?;
    let service = |endpoint| {
        Ok::<_, anyhow::Error>(
            testbed
                .cluster
                .service("one", |s| s.endpoints([endpoint]))?
                .keep(),
        )
    };
    // The load stays off the suspected node: an answered handshake there would clear it.
    let elsewhere = service(busy.endpoint())?.cluster_ip(80);
    testbed.each(|side, _| side.client.reaches(web.cluster_ip(80), &testbed.backends))?;
    testbed.each(|side, node| {
        within(RECOVERY, || {
            side.client.reaches(web.cluster_ip(80), &testbed.backends)?;
            let (open, walled) = (checks(node, "reachable"), checks(node, "unreachable"));
            ensure!(
                open >= 2.0 && walled >= 1.0,
                "the agent has not probed every node"
            );
            Ok(())
        })
    })?;

    let mut findings = Vec::new();
    for (case, backend, node, is_suspected) in [
        ("a NetworkPolicy blocks a client", quiet, &nodes[0], true),
        (
            "the same, with a firewall between nodes",
            walled,
            &nodes[1],
            false,
        ),
    ] {
        let blocked = service(backend.endpoint())?;
        findings.extend(testbed.unnoticed(case, &elsewhere, || {
            node.nft("table inet network_policy { chain forward { type filter hook forward priority 0; drop; }; }")?;
            let verdicts = knock(&testbed, &blocked, is_suspected);
            node.nft("delete table inet network_policy").and(verdicts)
        })?);
    }

    let (_listener, endpoint) = full_queue(quiet)?;
    let overloaded = service(endpoint)?;
    findings.extend(testbed.unnoticed("a full accept queue", &elsewhere, || {
        knock(&testbed, &overloaded, true)
    })?);

    let lossy = testbed.under_load("2% of packets are lost", &web.cluster_ip(80), || {
        let fabric = testbed.cluster.fabric();
        let chains = nodes.iter().enumerate().map(|(at, node)| {
            let hook = format!(
                "type filter hook ingress device \"{}\" priority 0",
                node.name()
            );
            format!("chain c{at} {{ {hook}; numgen random mod 100 < 2 drop; }}\n")
        });
        fabric.nft(&format!(
            "table netdev loss {{\n{}}}",
            chains.collect::<String>()
        ))?;
        thread::sleep(ALARM_FOR * 2);
        fabric.nft("delete table netdev loss")?;
        testbed.each(|_, node| Ok(ejected_nothing(node)))
    })?;
    let cut_off = testbed.under_load("the node's own link is lost", &web.cluster_ip(80), || {
        testbed.each(|_, node| {
            node.unplug()?;
            thread::sleep(ALARM_FOR);
            node.plug_in()?;
            thread::sleep(ALARM_FOR / 2);
            Ok(ejected_nothing(node))
        })
    })?;
    findings.extend(check_sides(
        lossy.into_iter().chain(cut_off).collect(),
        |finding, verdict| {
            if finding.attempts.failures.is_empty() {
                finding
                    .broken
                    .push("no packet was lost, so nothing was tested".into());
            }
            finding.require(verdict);
        },
    ));
    Ok(findings)
}

/// Each client connects to a Service that never answers. If the agent may suspect its node, that
/// goes on until the agent has probed the node and cleared it.
fn knock(testbed: &Testbed, service: &Spec, is_suspected: bool) -> Result<Vec<Result<()>>> {
    testbed.each(|side, node| {
        let (start, cleared) = (Instant::now(), checks(node, "false_alarm"));
        let has_looked = || !is_suspected || checks(node, "false_alarm") > cleared;
        while (start.elapsed() < ALARM_FOR || !has_looked()) && ejected_nothing(node).is_ok() {
            ensure!(start.elapsed() < RECOVERY, "the node was never suspected");
            side.client.is_dropped(service.cluster_ip(80).tcp())?;
        }
        Ok(ejected_nothing(node))
    })
}

/// A series appears with its first count.
fn checks(node: &Node, result: &str) -> f64 {
    let series = format!("ebpf_proxy_node_checks_total{{result=\"{result}\"}}");
    node.metric(&series).unwrap_or(0.0)
}

fn ejected_nothing(node: &Node) -> Result<()> {
    let ejections = node.metric(EJECTIONS)? + node.metric(BACKEND_EJECTIONS)?;
    ensure!(
        ejections == 0.0,
        "{ejections} ejections so far:\n{}",
        node.proxy_log()
    );
    Ok(())
}

/// A listener that accepts nothing, and the connection that fills its queue.
fn full_queue(pod: &Host) -> Result<([Socket; 2], Endpoint)> {
    const PORT: u16 = 8081;
    let sockets = pod.enter(|| {
        let open = || Socket::new(Domain::IPV6, Type::STREAM, None);
        let (listener, filler) = (open()?, open()?);
        listener.bind(&SocketAddr::from(([0u16; 8], PORT)).into())?;
        listener.listen(0)?;
        filler.connect(&SocketAddr::from((pod.ips().v6, PORT)).into())?;
        Ok([listener, filler])
    })?;
    Ok((sockets, Endpoint::at(pod, PORT)))
}
