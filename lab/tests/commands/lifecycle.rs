//! What an operator sees when parts are down or wrong, and after `cleanup`.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{
    Cluster, Kind, Node, PATIENCE, Policy, SILENCE, eventually, meanwhile, program, scenario,
    within,
};
use serde_json::json;

use crate::check::{check, finds};
use crate::support::{
    error, find, has_line, json, tc, text, with_foreign_cgroup_program, without_api_server,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(the_commands_work_with_the_agent_stopped)
            .when(without_api_server)
            .alone(),
        scenario!(a_missing_table_shows_in_each_command).alone(),
        scenario!(cleanup_removes_all_of_ours_and_nothing_else)
            .when(without_api_server)
            .alone(),
        scenario!(hooks_on_the_wrong_cgroup_are_never_ready)
            .when(without_api_server)
            .alone(),
        scenario!(an_ejected_node_shows_in_each_command).alone(),
        scenario!(health_outlasts_the_api_server_but_not_failed_writes).alone(),
    ]
}

fn status_of(node: &Node, port: u16, path: &str) -> Result<u16> {
    Ok(node
        .http_get(SocketAddr::from((node.ips().v4, port)), path)?
        .0)
}

fn the_commands_work_with_the_agent_stopped(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    let backend = SocketAddr::from((a.ips().v4, a.port())).to_string();
    let explain = format!("explain {}", web.name);

    node.proxy().as_mut().context("no agent")?.pause()?;
    has_line(&text(node, &explain)?, &["Note:", "no readable answer"])?;

    node.kill_proxy();
    let late = node.pod_nowait("late")?;
    let status = text(node, "status")?;
    has_line(&status, &["Agent", "not running"])?;
    has_line(&status, &["MISSING", &node.veth_of(&late)])?;
    has_line(&status, &["tc", "partial", &node.veth_of(&late)])?;
    has_line(&status, &["conntrack", " on "])?;
    has_line(&text(node, "services")?, &[&web.name, &backend, "active"])?;
    has_line(&text(node, "flows")?, &["default/marker"])?;
    let explanation = text(node, &explain)?;
    has_line(&explanation, &[&backend, "remote", "yes"])?;
    has_line(&explanation, &["Note:", "no agent answers"])
}

fn a_missing_table_shows_in_each_command(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    node.kill_proxy();
    node.nft("flush table ip6 ebpf-proxy")?;

    has_line(&text(node, "status")?, &["conntrack", "down", "for IPv6:"])?;
    let (findings, has_passed) = check(node, "")?;
    ensure!(!has_passed);
    finds(&findings, "nftables-table", "fail", &["for IPv6,"])?;
    let targets = web.node_port(node, 80).tcp();
    for (target, outcome) in [
        (targets.v4()[0], "translated"),
        (targets.v6()[0], "untouched"),
    ] {
        let explanation = json(node, &format!("explain {}", target.address))?;
        find(&explanation["frontends"], json!({"outcome": outcome}))?;
    }
    Ok(())
}

fn cleanup_removes_all_of_ours_and_nothing_else(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    has_line(&error(node, "cleanup")?, &["already running"])?;
    let pod = node.pod("elsewhere")?;
    node.stop_proxy()?;
    let refusal = pod.run(node.cli()?.arg("cleanup")).err();
    has_line(
        &format!("{refusal:?}"),
        &["hostNetwork", "not the network namespace"],
    )?;
    ensure!(
        !node.attachments()?.is_empty(),
        "a refused cleanup detached the programs"
    );
    node.uninstall()?;
    ensure!(!node.pin_dir().exists() && node.attachments()?.is_empty());

    // Other software's filter, cgroup program and pin, in the very places that ours go.
    tc(node, "qdisc add dev eth0 clsact")?;
    tc(
        node,
        "filter add dev eth0 ingress prio 9 protocol ip u32 match ip dst 192.0.2.1/32 classid 1:1",
    )?;
    iptables(node, "-P FORWARD DROP")?;
    fs::create_dir(node.pin_dir())?;
    with_foreign_cgroup_program(node, c.node(1), |id| {
        node.bpftool(&["prog", "pin", "id", id, &node.pin("theirs")])?;
        install_and_clean_up(node, c.node(1))
    })?;
    tc(node, "qdisc delete dev eth0 clsact")?;
    iptables(node, "-P FORWARD ACCEPT")?;
    Ok(fs::remove_file(node.pin("theirs"))?)
}

fn iptables(node: &Node, line: &str) -> Result<String> {
    node.run(program("iptables-nft")?.args(line.split(' ')))
}

fn install_and_clean_up(node: &Node, neighbour: &Node) -> Result<()> {
    let state = || {
        let pins = fs::read_dir(node.pin_dir())?.map(|pin| Ok(pin?.file_name()));
        let network = [
            tc(node, "qdisc show")?,
            tc(node, "filter show dev eth0 ingress")?,
            node.ip("route show table all\nrule show")?,
            node.run(program("nft")?.args(["--stateless", "list", "ruleset"]))?,
            node.enter(|| {
                Ok(fs::read_to_string(
                    "/proc/sys/net/ipv4/conf/all/route_localnet",
                )?)
            })?,
        ];
        anyhow::Ok((
            node.attachments()?,
            pins.collect::<Result<Vec<_>>>()?,
            network,
        ))
    };
    let (before, next_door) = (state()?, neighbour.attachments()?);

    node.restart_proxy()?;
    node.wait_until_ready()?;
    eventually(|| has_line(&iptables(node, "-S FORWARD")?, &["-j ACCEPT"]))?;
    ensure!(state()? != before);
    node.stop_proxy()?;
    // The second finds nothing left to remove.
    for line in ["--cleanup", "cleanup"] {
        text(node, line)?;
        let after = state()?;
        ensure!(after == before, "`{line}` left {after:#?}, not {before:#?}");
    }
    ensure!(neighbour.attachments()? == next_door);
    Ok(())
}

fn an_ejected_node_shows_in_each_command(c: &Cluster) -> Result<()> {
    let (node, dying) = (c.node(0), c.node(1));
    let (client, near, far) = (
        node.pod("client")?,
        node.backend("near")?,
        dying.backend("far")?,
    );
    let web = c.service("web", |s| s.backends([&near, &far]))?;
    let target = web.cluster_ip(80).tcp().v4()[0];
    let connect = || client.probe(target, SILENCE).map(drop);
    // The agent trusts only a probe that has been answered before.
    meanwhile(SILENCE / 10, connect, || {
        thread::sleep(Duration::from_secs(2));
        dying.unplug()?;
        let shown = within(PATIENCE, || {
            has_line(&text(node, "status")?, &["Ejected nodes", dying.name()])?;
            let far = far.ips().v4.to_string();
            has_line(
                &text(node, &format!("services {}", web.name))?,
                &[&far, "ejected"],
            )?;
            let explanation = text(node, &format!("explain {}", target.address))?;
            ensure!(!explanation.contains("MISMATCH"), "{explanation}");
            has_line(&explanation, &[&far, "its node does not answer"])
        });
        dying.plug_in().and(shown)
    })?;
    eventually(|| has_line(&text(node, "status")?, &["Ejected nodes", "none"]))
}

fn hooks_on_the_wrong_cgroup_are_never_ready(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (client, a) = (node.pod("client")?, c.node(1).backend("a")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    node.kill_proxy();

    // It looks like a root to its own processes, and holds none of the node's processes.
    let wrong = node.cgroup_root().join("container");
    fs::create_dir(&wrong)?;
    let mut command = node.proxy_command(&node.launch())?.context("no agent")?;
    command.arg("--cgroup-root").arg(&wrong);
    let agent = node.spawn(&mut command, &c.scratch_dir()?.join("log"))?;
    eventually(|| has_line(&agent.log(), &["not ready", "--cgroup-root"]))?;
    eventually(|| has_line(&agent.log(), &["serving"]))?;
    for round in 0..8 {
        ensure!(
            status_of(node, 10256, "/readyz")? == 503,
            "it is ready:\n{}",
            agent.log()
        );
        if round == 3 {
            fs::remove_dir(&wrong)?;
        }
        thread::sleep(Duration::from_millis(150));
    }
    // The other paths need no cgroup.
    client.reaches(web.cluster_ip(80), [&a])?;

    drop(agent);
    node.restart_proxy()?;
    node.wait_until_ready()
}

fn health_outlasts_the_api_server_but_not_failed_writes(c: &Cluster) -> Result<()> {
    let (node, api) = (c.node(0), c.control_plane()?);
    let a = node.backend("a")?;
    let mut web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .external_policy(Policy::Local)
            .backends([&a])
    })?;
    let health_port = web.health_check_port.context("no health port")?;
    let health = |expected| {
        let statuses = [
            status_of(node, 10256, "/healthz")?,
            status_of(node, health_port, "/")?,
        ];
        ensure!(
            statuses == [expected; 2],
            "the health ports gave {statuses:?}"
        );
        Ok(())
    };
    // A change that waits for two of these periods is a failure.
    node.kill_proxy();
    node.start_proxy(
        node.launch()
            .proxy
            .with_flags(&["--iptables-sync-period=300ms"]),
    )?;
    node.wait_until_ready()?;
    eventually(|| health(200))?;
    let established = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";
    ensure!(node.enter(|| Ok(fs::read_to_string(established)?))? == "86400\n");

    *api.api_server() = None;
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(150));
        health(200)?;
    }
    let explanation = json(node, &format!("explain {}", web.name))?;
    find(
        &explanation["frontends"][0]["endpoints"],
        json!({"node": "node-0", "reason": "ready"}),
    )?;
    api.start_api_server(&[])?;

    node.bpftool(&["map", "freeze", "pinned", &node.pin("services")])?;
    web.change_nowait(|s| s.affinity(Some(60)))?;
    eventually(|| health(503))?;
    node.uninstall()
}
