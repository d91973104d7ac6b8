//! A failed handshake is tried on another backend, for every kind of client.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::fixtures::{connect_from, socket_at};
use lab::suite::Scenario;
use lab::{Cluster, Endpoint, Kind, PATIENCE, Policy, in_parallel, scenario, within};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_refusal_costs_no_wait).when(only_retries),
        scenario!(silence_costs_one_retransmit).when(only_retries),
        scenario!(a_port_whose_client_gave_up_is_decided_afresh).when(only_retries),
        scenario!(two_backends_may_refuse).when(only_retries),
        scenario!(an_unreachable_backend_counts_as_refusing).when(only_retries),
        scenario!(backends_in_the_nodes_own_network).when(retries_anywhere),
        scenario!(a_retry_keeps_to_the_policy_and_the_source).when(retries_anywhere),
        scenario!(a_retry_keeps_to_the_hints).when(only_retries),
        scenario!(affinity_and_hashing_move_with_a_retry).when(only_retries),
        scenario!(least_connection_counts_each_connection_once).when(only_retries),
        scenario!(a_pod_that_no_agent_has_seen)
            .when(only_retries)
            .alone(),
        scenario!(it_needs_no_agent_and_follows_the_flag)
            .when(only_retries)
            .alone(),
    ]
}

fn a_refusal_costs_no_wait(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    for node in c.nodes() {
        let crashed = node.crashed_pod("crashed")?;
        let endpoints = [a.endpoint(), b.endpoint(), crashed.listed()];
        let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
        for Client {
            host,
            targets,
            is_node,
        } in clients(c, &web)?
        {
            let before = (crashed.syns()?, retransmits(&host)?);
            let counts = in_turn(&host, &targets, 90)?;
            ensure!(
                counts.names() == ["a", "b"],
                "{host}, crashed on {}: {counts:?}",
                node.name()
            );
            ensure!(
                crashed.syns()? > before.0,
                "{host} never met the crashed pod"
            );
            ensure!(
                is_node || retransmits(&host)? == before.1,
                "{host} had to wait"
            );
        }
    }
    Ok(())
}

fn silence_costs_one_retransmit(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    in_parallel(c.nodes(), |node| {
        let silent = node.silent_pod("silent")?;
        let endpoints = [a.endpoint(), b.endpoint(), silent.listed()];
        let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
        for Client {
            host,
            targets,
            is_node,
        } in clients(c, &web)?
        {
            let before = (silent.syns()?, retransmits(&host)?);
            let counts = at_once(&host, &targets, 48)?;
            ensure!(
                counts.names() == ["a", "b"],
                "{host}, silent on {}: {counts:?}",
                node.name()
            );
            let (lost, resent) = (silent.syns()? - before.0, retransmits(&host)? - before.1);
            ensure!(
                lost > 0 && (is_node || resent == lost),
                "{host} lost {lost} SYNs, and resent {resent}"
            );
        }
        Ok(())
    })
    .map(drop)
}

fn a_port_whose_client_gave_up_is_decided_afresh(c: &Cluster) -> Result<()> {
    const SHORT_TIMEOUT: Duration = Duration::from_millis(20);
    let (a, silent) = (c.node(1).backend("a")?, c.node(1).silent_pod("silent")?);
    let mut web = c.service("web", |s| {
        s.kind(Kind::NodePort).endpoints([silent.listed()])
    })?;
    let mut abandoned = Vec::new();
    for Client { host, targets, .. } in clients(c, &web)? {
        for target in targets {
            let port = c.node(0).free_port();
            let socket = socket_at(&host, port, target)?;
            let connected = socket.connect_timeout(&target.address.into(), SHORT_TIMEOUT);
            ensure!(connected.is_err_and(|error| error.kind() == ErrorKind::TimedOut));
            // A program that another thread is starting may hold the socket after it is dropped.
            socket.shutdown(Shutdown::Both)?;
            abandoned.push((host.clone(), port, target));
        }
    }
    within(PATIENCE, || {
        ensure!(silent.syns()? >= abandoned.len(), "some SYN never arrived");
        Ok(())
    })?;
    web.change(|s| s.backends([&a]))?;
    let syns = silent.syns()?;
    for (host, port, target) in abandoned {
        connect_from(&host, port, target)?.ask(PATIENCE).answer()?;
    }
    ensure!(silent.syns()? == syns, "a SYN went to the old backend");
    Ok(())
}

/// The node's own sockets get only one retry after a refusal.
fn two_backends_may_refuse(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let crashed = in_parallel(c.nodes(), |node| node.crashed_pod("crashed"))?;
    let endpoints = crashed.iter().map(|pod| pod.listed()).chain([a.endpoint()]);
    let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    for Client {
        host,
        targets,
        is_node,
    } in clients(c, &web)?
    {
        let counts = in_turn(&host, &targets, 60)?;
        let expected = if is_node { &["a", REFUSED][..] } else { &["a"] };
        ensure!(counts.names() == expected, "{host}: {counts:?}");
    }
    Ok(())
}

fn an_unreachable_backend_counts_as_refusing(c: &Cluster) -> Result<()> {
    let (a, far) = (c.node(1).backend("a")?, c.node(1).crashed_pod("far")?);
    let rule =
        "type filter hook input priority 0; tcp dport 8080 reject with icmpx admin-prohibited";
    far.nft(&format!("table inet gone {{ chain input {{ {rule}; }}; }}"))?;
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .endpoints([a.endpoint(), far.listed()])
    })?;
    for Client { host, targets, .. } in clients(c, &web)? {
        let before = far.syns()?;
        let counts = in_turn(&host, &targets, 30)?;
        ensure!(
            counts.names() == ["a"] && far.syns()? > before,
            "{host}: {counts:?}"
        );
    }
    Ok(())
}

fn backends_in_the_nodes_own_network(c: &Cluster) -> Result<()> {
    let (node, pod) = (c.node(0), c.node(1).backend("pod")?);
    let (daemon, crashed) = (
        node.host_network_backend("daemon")?,
        Endpoint::at(node, node.free_port()),
    );
    let endpoints = [pod.endpoint(), daemon.endpoint(), crashed];
    let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    for Client { host, targets, .. } in clients(c, &web)? {
        let counts = in_turn(&host, &targets, 60)?;
        ensure!(counts.names() == ["daemon", "pod"], "{host}: {counts:?}");
    }
    Ok(())
}

fn a_retry_keeps_to_the_policy_and_the_source(c: &Cluster) -> Result<()> {
    let (near, far) = (c.node(0).backend("near")?, c.node(1).backend("far")?);
    let crashed = c.node(0).crashed_pod("crashed")?;
    let endpoints = [near.endpoint(), far.endpoint(), crashed.listed()];
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    let [pod, sandbox, outsider, _] = clients(c, &web)?;
    for Client { host, targets, .. } in [&pod, &sandbox] {
        host.reaches(targets, [&near, &far])?.seen_as(host)?;
    }
    outsider
        .host
        .reaches(&outsider.targets, [&near, &far])?
        .not_seen_as(&outsider.host)?;
    // A pod that is retried onto itself must be masqueraded.
    near.reaches(web.cluster_ip(80).tcp(), [&near, &far])?;

    web.change(|s| {
        s.internal_policy(Policy::Local)
            .external_policy(Policy::Local)
    })?;
    for Client { host, targets, .. } in [&pod, &sandbox, &outsider] {
        host.reaches(targets, [&near])?.seen_as(host)?;
    }
    web.change(|s| s.endpoints([far.endpoint(), crashed.listed()]))?;
    [pod, sandbox, outsider]
        .iter()
        .try_for_each(|client| client.host.is_refused(&client.targets))
}

fn a_retry_keeps_to_the_hints(c: &Cluster) -> Result<()> {
    c.nodes()
        .iter()
        .try_for_each(|node| c.apply(&node.object()))?;
    let (near, far) = (c.node(0).backend("near")?, c.node(1).backend("far")?);
    let crashed = c.node(0).crashed_pod("crashed")?;
    let (here, there) = (c.node(0).zone(), c.node(1).zone());
    let endpoints = [
        near.endpoint().for_zone(here),
        crashed.listed().for_zone(here),
        far.endpoint().for_zone(there),
    ];
    let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    (clients(c, &web)?.iter())
        .try_for_each(|client| client.host.reaches(&client.targets, [&near]).map(drop))
}

fn affinity_and_hashing_move_with_a_retry(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    for is_hashed in [false, true] {
        let mut backends = in_parallel(["a", "b", "c", "d"], |name| c.node(1).backend(name))?;
        let web = c.service("web", |s| match is_hashed {
            true => s.annotation(SCHEDULER, "maglev").backends(&backends),
            false => s.affinity(Some(600)).backends(&backends),
        })?;
        let target = web.cluster_ip(80).tcp()[usize::from(is_hashed)];
        let mut crashed = Vec::new();
        for _ in 0..2 {
            let name = client.sticks(target)?;
            for backend in backends.extract_if(.., |backend| backend.name() == name) {
                crashed.push(backend.crash()?);
            }
        }
        client.sticks(target)?;
        let syns = crashed[1].syns()?;
        ensure!(
            if is_hashed { syns > 1 } else { syns == 1 },
            "the crashed pod got {syns} SYNs"
        );
    }
    Ok(())
}

fn least_connection_counts_each_connection_once(c: &Cluster) -> Result<()> {
    let (node, backends) = (
        c.node(0),
        in_parallel(["a", "b"], |name| c.node(1).backend(name))?,
    );
    let (crashed, silent) = (
        c.node(1).crashed_pod("crashed")?,
        c.node(1).silent_pod("silent")?,
    );
    let endpoints = backends
        .iter()
        .map(|it| it.listed())
        .chain([crashed.listed(), silent.listed()]);
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .annotation(SCHEDULER, "least-connection")
            .endpoints(endpoints)
    })?;
    let counts = |pod: &lab::Host| -> Result<u64> {
        let address = serde_json::json!(pod.ips().v4.to_ipv6_mapped().octets());
        let entries = node
            .map_entries("loads")?
            .into_iter()
            .map(|mut entry| entry["formatted"].take());
        let own = entries.filter(|entry| entry["key"]["address"]["octets"] == address);
        Ok(own
            .filter_map(|entry| entry["value"]["connections"].as_u64())
            .sum())
    };
    let expect = |open: u64| {
        within(PATIENCE * 2, || {
            let found = [
                counts(&backends[0])? + counts(&backends[1])?,
                counts(&crashed)?,
                counts(&silent)?,
            ];
            ensure!(
                found == [open, 0, 0],
                "the counts are {found:?}, with {open} open"
            );
            Ok(())
        })
    };
    let clients = clients(c, &web)?;
    let open = in_parallel(clients.iter().cycle().take(16), |client| {
        client.host.connect(client.targets.v4()[0])
    })?;
    ensure!(
        crashed.syns()? > 0 && silent.syns()? > 0,
        "nothing was retried"
    );
    expect(16)?;
    drop(open);
    expect(0)
}

/// Only the socket path needs a program on the pod's device, and only where it has no `sock_ops` one.
fn a_pod_that_no_agent_has_seen(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let crashed = c.node(1).crashed_pod("crashed")?;
    let web = c.service("web", |s| s.endpoints([a.endpoint(), crashed.listed()]))?;
    let hooks = node.attachments()?;
    let has_hook = |name| hooks.keys().any(|hook| hook.contains(name));
    let is_retried = !has_hook("connect") || has_hook("sock_ops");

    node.kill_proxy();
    let (pod, targets) = (node.pod("new")?, web.cluster_ip(80).tcp());
    let unseen = in_turn(&pod, &targets, 40)?;
    node.restart_proxy()?;
    c.settle()?;
    let expected: &[&str] = if is_retried { &["a"] } else { &["a", REFUSED] };
    ensure!(unseen.names() == expected, "{unseen:?} with {hooks:?}");
    pod.reaches(targets, [&a]).map(drop)
}

fn it_needs_no_agent_and_follows_the_flag(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let (crashed, silent) = (
        c.node(1).crashed_pod("crashed")?,
        c.node(1).silent_pod("silent")?,
    );
    let endpoints = [a.endpoint(), crashed.listed(), silent.listed()];
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    let clients = clients(c, &web)?;
    let all_get = |expected: &[&str]| {
        in_parallel(&clients, |Client { host, targets, .. }| {
            let counts = at_once(host, targets, 30)?;
            ensure!(counts.names() == expected, "{host}: {counts:?}");
            Ok(())
        })
        .map(drop)
    };
    node.kill_proxy();
    all_get(&["a"])?;

    node.start_proxy(
        node.launch()
            .proxy
            .with_flags(&[NO_EJECTION, "--connect-retries=0"]),
    )?;
    web.change(|s| s.endpoints([a.endpoint(), crashed.listed()]))?;
    all_get(&["a", REFUSED])?;
    web.change(|s| s.annotation(RETRIES, "1"))?;
    all_get(&["a"])
}
