//! `status`, `services`, `flows` and `completions`.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Kind, eventually, scenario, tcp};
use serde_json::{Value, json};

use crate::support::{error, find, formatted, has_line, json, pod_on_tc, text, without_api_server};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(status_shows_the_agent_its_hooks_and_drops),
        scenario!(services_and_flows_show_who_is_connected),
        scenario!(each_path_counts_its_own_connections)
            .when(without_api_server)
            .alone(),
        scenario!(bpftool_shows_every_frontend_and_backend_by_field_name),
        scenario!(another_namespace_is_told_what_it_cannot_see),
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
    // A kernel without tcx needs one more.
    let mut hooks = vec!["connect4", "connect6", "peer4", "peer6", "release"];
    hooks.extend((status["device_hooks"]["attached_by"] == "clsact").then_some("syn"));
    ensure!(status["socket_hooks"] == json!(hooks), "{status:#}");
    ensure!(status["device_hooks"]["attached"].as_u64() >= Some(4));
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
    let column = table.find("PROTOCOL").context("no heading")?;
    let mut rows = table.lines().skip(1).take_while(|row| !row.is_empty());
    ensure!(
        rows.all(|row| matches!(&row[column..column + 4], "TCP " | "UDP " | "SCTP")),
        "not aligned:\n{table}"
    );

    let flow = json!({"service": name, "frontend": target.address, "backend": address(&old), "seen_as": seen, "state": "established", "path": "conntrack"});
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

fn each_path_counts_its_own_connections(c: &Cluster) -> Result<()> {
    const PATHS: [&str; 3] = ["socket", "tc", "conntrack"];
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let (pod, outsider) = (pod_on_tc(node, "client")?, c.outsider("outsider")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&far]))?;
    node.sysctl(&[("netfilter/nf_conntrack_timestamp", "1")])?;
    let counts = || {
        let status = json(node, "status")?;
        let count = |path| {
            let shown = find(&status["paths"], json!({"name": path, "state": "on"}))?;
            let metric =
                node.metric(&format!("ebpf_proxy_connections_total{{path=\"{path}\"}}"))?;
            ensure!(
                shown["connections"] == metric as u64,
                "the metric is {metric}: {shown:#}"
            );
            ensure!(shown["open"].is_u64(), "{shown:#}");
            Ok(metric as u64)
        };
        PATHS.map(count).into_iter().collect::<Result<Vec<_>>>()
    };
    let before = eventually(counts)?;

    let (cluster_ip, node_port) = (web.cluster_ip(80), web.node_port(node, 80));
    let mut open = Vec::new();
    for (client, targets) in [
        (&pod, cluster_ip.tcp().v4()),
        (&pod, cluster_ip.udp()),
        (&outsider, node_port),
    ] {
        for target in targets.iter() {
            let mut connection = client.connect(*target)?;
            connection.ask(lab::PATIENCE).answer()?;
            open.push(connection);
        }
    }
    let added: Vec<_> = counts()?
        .iter()
        .zip(before)
        .map(|(now, before)| now - before)
        .collect();
    ensure!(added == [1, 2, 4], "{PATHS:?} counted {added:?}");

    let flows = json(node, &format!("flows {}", web.name))?;
    let rows = flows.as_array().context("no list")?;
    let has_times = |row: &Value| row["age_seconds"].is_u64() && row["idle_seconds"].is_u64();
    ensure!(rows.len() == 7 && rows.iter().all(has_times), "{flows:#}");
    let ports = json(node, &format!("services {}", web.cluster_ips.v4))?;
    let port = find(&ports, json!({"protocol": "UDP"}))?;
    find(
        &port["frontends"],
        json!({"kind": "ClusterIP", "connections": 1}),
    )?;
    find(&port["backends"], json!({"connections": 2}))?;

    ensure!(node.metric("ebpf_proxy_conntrack_path_up")? == 1.0);
    ensure!(node.metric("ebpf_proxy_table_entries{table=\"conntrack\"}")? >= 4.0);
    let refusals = || node.metric("ebpf_proxy_drops_total{reason=\"undefined_port\"}");
    let before = refusals()?;
    pod.is_refused(lab::Targets::new([web.cluster_ips.v4.into()], 81).tcp())?;
    ensure!(refusals()? == before + 1.0);
    Ok(())
}

fn bpftool_shows_every_frontend_and_backend_by_field_name(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let pods = [node.backend("a")?, c.node(1).backend("b")?];
    let web = c.service("web", |s| s.backends(&pods))?;
    let (services, backends) = (formatted(node, "services")?, formatted(node, "backends")?);
    let stored = |ip| match ip {
        IpAddr::V4(ip) => json!({"octets": ip.to_ipv6_mapped().octets()}),
        IpAddr::V6(ip) => json!({"octets": ip.octets()}),
    };
    for target in web.cluster_ip(80).iter() {
        let protocol = if target.protocol == lab::Protocol::Tcp {
            6
        } else {
            17
        };
        let key = json!({"address": stored(target.address.ip()), "port": 80, "protocol": protocol});
        let frontend = &entry(&services, key, json!({"cluster_backends": 2}))?["value"];
        for pod in &pods {
            let key = json!({"service_port": frontend["service_port"], "set": 0});
            let address = stored(pod.ips().of(target.family()));
            entry(
                &backends,
                key,
                json!({"address": address, "port": pod.port()}),
            )?;
        }
    }
    Ok(())
}

/// The entry of `dump` whose key and value have these fields.
fn entry(dump: &Value, key: Value, value: Value) -> Result<&Value> {
    let has = |part: &Value, fields: &Value| find(&json!([part]), fields.clone()).is_ok();
    let mut entries = dump.as_array().into_iter().flatten();
    let found = entries.find(|entry| has(&entry["key"], &key) && has(&entry["value"], &value));
    found.with_context(|| {
        format!(
            "no {key} leads to {value} in a map that starts with {}",
            dump[0]
        )
    })
}

fn another_namespace_is_told_what_it_cannot_see(c: &Cluster) -> Result<()> {
    let (node, elsewhere) = (c.node(0), c.outsider("elsewhere")?);
    for (line, remark) in [
        ("status", "conntrack  unknown"),
        ("flows", "connections are left out"),
        ("explain marker", "were not looked at"),
    ] {
        let output = elsewhere.enter(|| Ok(node.cli()?.args(line.split(' ')).output()?))?;
        ensure!(output.status.success(), "`{line}` gave {output:?}");
        has_line(
            &String::from_utf8([output.stdout, output.stderr].concat())?,
            &[remark],
        )?;
    }
    Ok(())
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
        "explain marker",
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
