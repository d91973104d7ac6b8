//! `status`, `services`, `flows` and `completions`.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Kind, eventually, scenario, tcp};
use serde_json::json;

use crate::{error, find, has_line, json, text, without_api_server};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(status_shows_the_agent_its_hooks_and_drops),
        scenario!(services_and_flows_show_who_is_connected),
        scenario!(names_stay_printable).when(without_api_server),
        scenario!(a_closed_pipe_is_no_error),
        scenario!(mistakes_get_a_message),
        scenario!(bash_completes_a_command),
    ]
}

fn status_shows_the_agent_its_hooks_and_drops(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let empty = c.service("empty", |s| s)?;
    node.pod("client")?.is_refused(empty.cluster_ip(80))?;
    let agent = node.running_proxy()?;

    let status = json(node, "status")?;
    ensure!(
        status["agent"]["running"] == true && status["agent"]["node"] == node.name(),
        "{status:#}"
    );
    ensure!(status["socket_hooks"] == json!(["connect4", "connect6", "peer4", "peer6", "release"]));
    ensure!(status["device_hooks"]["attached"].as_u64() >= Some(6));
    ensure!(status["drops"]["no_endpoints"].as_u64() >= Some(4));
    ensure!(find(&status["tables"], json!({"name": "services"}))?["entries"].as_u64() >= Some(4));

    let table = text(node, "status")?;
    has_line(&table, &["Agent", "running", node.name()])?;
    has_line(&table, &["no_endpoints"])?;
    ensure!(node.running_proxy()? == agent);
    Ok(())
}

fn services_and_flows_show_who_is_connected(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (old, new) = (c.node(1).backend("old")?, node.backend("new")?);
    let mut web = c.service("web", |s| {
        s.kind(Kind::NodePort).ports([tcp(80)]).backends([&old])
    })?;
    let (outsider, target) = (c.outsider("client")?, web.node_port(node, 80).v4()[0]);
    let mut connection = outsider.connect(target)?;
    let seen = connection.ask(lab::PATIENCE).answer()?.source;
    web.change(|s| s.backends([&new]))?;

    let address = |backend: &lab::Backend| SocketAddr::from((backend.ips().v4, backend.port()));
    let name = format!("default/{}:tcp-80", web.name);
    let port = &json(node, &format!("services {}", web.name))?[0];
    ensure!(port["service"] == name.as_str(), "{port:#}");
    find(
        &port["frontends"],
        json!({"kind": "ClusterIP", "connections": 0}),
    )?;
    find(
        &port["frontends"],
        json!({"kind": "NodePort", "connections": 1}),
    )?;
    find(
        &port["backends"],
        json!({"address": address(&old), "state": "draining", "node": "remote", "connections": 1}),
    )?;
    find(
        &port["backends"],
        json!({"address": address(&new), "state": "active", "node": "local", "connections": 0}),
    )?;

    let table = text(node, "services")?;
    has_line(&table, &[&name, &address(&old).to_string(), "draining"])?;
    has_line(&table, &["shortcut", "no flow"])?;
    let column = table.find("PROTOCOL").context("no heading")?;
    let mut rows = table.lines().skip(1).take_while(|row| !row.is_empty());
    ensure!(
        rows.all(|row| matches!(&row[column..column + 3], "TCP" | "UDP")),
        "not aligned:\n{table}"
    );

    let flow = json!({"service": name, "frontend": target.address, "backend": address(&old), "seen_as": seen, "state": "established"});
    for selector in [web.name.clone(), outsider.ips().v4.to_string()] {
        let flows = json(node, &format!("flows {selector}"))?;
        ensure!(flows.as_array().map(Vec::len) == Some(1), "{flows:#}");
        find(&flows, flow.clone())?;
    }
    has_line(
        &text(node, "flows")?,
        &[&name, &seen.to_string(), "established"],
    )?;

    drop(connection);
    eventually(|| {
        ensure!(json(node, &format!("flows {name}"))? == json!([]));
        Ok(())
    })?;
    find(
        &json(node, &format!("flows --all {name}"))?,
        json!({"frontend": target.address}),
    )
    .map(drop)
}

/// A file, unlike an API server, lets any name through.
fn names_stay_printable(c: &Cluster) -> Result<()> {
    let (node, ip) = (c.node(0), c.spec("odd").cluster_ips.v4);
    let service = json!({
        "kind": "Service",
        "metadata": {"name": "odd\t\n\u{1b}[2J\u{9b}"},
        "spec": {"clusterIP": ip, "ports": [{"port": 80}]},
    });
    let draft = c.scratch_dir()?.join("odd.json");
    fs::write(&draft, service.to_string())?;
    fs::rename(draft, c.manifests()?.join("odd.json"))?;
    c.settle()?;
    for command in ["services", "services -o json", "explain", "explain -o json"] {
        let printed = text(node, &format!("{command} {ip}"))?;
        has_line(&printed, &["default/odd", "u{1b}[2J"])?;
        ensure!(
            printed.chars().all(|c| c == '\n' || !c.is_control()),
            "{printed:?}"
        );
    }
    Ok(())
}

fn a_closed_pipe_is_no_error(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    for line in [
        "status",
        "services",
        "services -o json",
        "flows",
        "explain witness",
        "completions zsh",
    ] {
        let (_, closed) = io::pipe()?;
        let output =
            node.enter(|| Ok(node.cli()?.args(line.split(' ')).stdout(closed).output()?))?;
        ensure!(
            output.status.success() && output.stderr.is_empty(),
            "`{line}` gave {output:?}"
        );
    }
    Ok(())
}

fn mistakes_get_a_message(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    has_line(
        &error(node, "services nothing")?,
        &["no Service", "nothing"],
    )?;
    has_line(
        &error(node, "explain 10.96.0:80")?,
        &["expected", "IP:PORT"],
    )?;
    let unused = node.pin_dir().with_file_name("unused");
    has_line(
        &error(node, &format!("status --pin-dir {}", unused.display()))?,
        &["nothing is pinned"],
    )?;
    ensure!(!unused.exists(), "a command made its pin dir");

    // The build may be where only root can reach it, but not once it is open.
    let binary = fs::File::open(node.cli()?.get_program())?;
    let mut command = std::process::Command::new("/proc/self/fd/0");
    command
        .args(node.cli()?.get_args())
        .arg("status")
        .stdin(Stdio::from(binary))
        .uid(65534);
    let output = node.enter(|| Ok(command.output()?))?;
    has_line(&String::from_utf8(output.stderr)?, &["needs root"])
}

fn bash_completes_a_command(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let script = c.scratch_dir()?.join("completions");
    fs::write(&script, text(node, "completions bash")?)?;
    let typing = r#"source "$0"; function=$(complete -p ebpf-proxy | grep -o '_ebpf[^ ]*')
        COMP_WORDS=(ebpf-proxy expl) COMP_CWORD=1; $function ebpf-proxy expl ebpf-proxy; echo "${COMPREPLY[@]}""#;
    let offered = node.run(lab::program("bash")?.args(["-c", typing]).arg(script))?;
    ensure!(offered == "explain\n", "bash offered {offered:?}");
    Ok(())
}
