//! `flows`, `services`, `top` and `report`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Connection, PATIENCE, meanwhile, program, scenario, within};
use nix::pty::{Winsize, openpty};
use serde_json::{Value, json};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(sockets_are_listed_with_their_pod_even_if_they_share_a_slot).when(on_one_path),
        scenario!(top_prints_samples).when(on_each_path),
        scenario!(top_is_live_on_a_terminal).when(on_one_path),
        scenario!(a_command_can_end_with_its_input).when(on_one_path),
        scenario!(the_report_has_every_part_and_no_credential),
        scenario!(a_pod_that_backs_no_service_is_asked_of_the_api_server),
    ]
}

fn sockets_are_listed_with_their_pod_even_if_they_share_a_slot(c: &Cluster) -> Result<()> {
    const SLOTS: u64 = 1 << 14;
    let (node, a) = (c.node(0), c.node(1).backend("web-0")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    let (client, target) = (node.pod("client")?, web.cluster_ip(80).tcp()[0]);
    let first = client.connect(target)?;
    let slot = first.socket().cookie()? % SLOTS;
    let second = client.enter(|| {
        let mut sockets = (0..1_000_000).map_while(|_| client.socket_here(target).ok());
        let socket =
            sockets.find(|socket| socket.cookie().is_ok_and(|cookie| cookie % SLOTS == slot));
        Ok(Connection::open(
            socket.context("no cookie has that slot")?,
            target,
            PATIENCE,
        )?)
    })?;
    let flows = node.cli_json(&format!("flows {}", web.name))?;
    let row = |flow: &Value| json!([flow["path"], flow["frontend"], flow["pod"]]);
    let rows = Vec::from_iter(flows.as_array().into_iter().flatten().map(row));
    ensure!(
        rows == vec![json!(["socket", target.address, "web-0"]); 2],
        "{flows:#}"
    );
    let port = node.cli_json(&format!("services {}:tcp-80", web.name))?[0].take();
    ensure!(
        port["frontends"][0]["connections"] == 2 && port["backends"][0]["connections"] == 2,
        "{port:#}"
    );
    ensure!(
        node.cli_text(&format!("services {}", web.name))?
            .contains("pod web-0")
    );

    let cookie = second.socket().cookie()?;
    let is_kept = || {
        anyhow::Ok(
            (node.map_entries("spare_peers")?.iter())
                .any(|entry| entry["formatted"]["key"] == cookie),
        )
    };
    ensure!(is_kept()?);
    drop(second);
    within(PATIENCE, || {
        ensure!(!is_kept()?, "a closed socket keeps its entry");
        Ok(())
    })
}

fn top_prints_samples(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("web-0")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    let (client, targets) = (node.pod("client")?, web.cluster_ip(80).tcp());
    let log = c.scratch_dir()?.join("log");
    let query = format!("{}:tcp-80", web.name);
    let top = node.spawn(
        node.cli()?
            .args(["top", &query, "--interval=0.2", "-o", "json"]),
        &log,
    )?;
    within(SETTLING, || {
        ensure!(top.log().contains('\n'), "no sample");
        Ok(())
    })?;
    let _held = client.connect(targets[0])?;
    for target in targets.iter().cycle().take(30) {
        client.probe(*target, PATIENCE)?.answer()?;
    }
    within(SETTLING, || {
        let samples: Vec<Value> = top
            .log()
            .lines()
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        let count = |sample: &Value| {
            Some(sample["services"][0]["ok"].as_f64()? * sample["seconds"].as_f64()?)
        };
        let total: f64 = samples.iter().filter_map(count).sum();
        let last = &samples[samples.len() - 1];
        ensure!(
            total.round() == 31.0 && last["services"][0]["open"] == 1,
            "{total}, and {last:#}"
        );
        let backend = &last["services"][0]["backends"][0];
        ensure!(
            last["node"] == node.name()
                && backend["pod"] == "web-0"
                && backend["node"] == c.node(1).name()
        );
        Ok(())
    })?;
    let table = node.cli_text("top -c 1 --interval 0.1")?;
    ensure!(
        table.contains("HANDSHAKE") && table.contains(&query),
        "{table}"
    );
    Ok(())
}

fn top_is_live_on_a_terminal(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("the-pod")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    let (client, target) = (node.pod("client")?, web.cluster_ip(80).tcp()[0]);
    let size = Winsize {
        ws_row: 20,
        ws_col: 120,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = openpty(&size, None)?;
    // A session of its own makes this its controlling terminal.
    let (cli, mut command) = (node.cli()?, program("setsid")?);
    command
        .args(["--ctty", "timeout", "--foreground", "60"])
        .arg(cli.get_program())
        .args(cli.get_args());
    command.args(["top", &format!("{}:tcp-80", web.name), "--interval=0.1"]);
    command
        .stdin(terminal.slave.try_clone()?)
        .stdout(terminal.slave);
    let mut top = node.enter(move || Ok(command.spawn()?))?;

    let (mut keys, drawn) = (
        File::from(terminal.master),
        Arc::new(Mutex::new(Vec::new())),
    );
    let (mut screen, shared) = (keys.try_clone()?, drawn.clone());
    std::thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let Ok(len @ 1..) = screen.read(&mut bytes) {
            shared.lock().unwrap().extend(&bytes[..len]);
        }
    });
    let shows = |text: &str| {
        within(SETTLING, || {
            let drawn = String::from_utf8_lossy(&drawn.lock().unwrap()).into_owned();
            ensure!(drawn.contains(text), "no {text:?} in {drawn:?}");
            Ok(())
        })
    };
    let traffic = || drop(client.probe(target, PATIENCE));
    let seen = meanwhile(Duration::from_millis(20), traffic, || {
        shows(&web.name)?;
        keys.write_all(b"\r")?;
        shows("the-pod")
    });
    keys.write_all(b"q")?;
    ensure!(top.wait()?.success());
    // It leaves the alternate screen.
    seen.map(drop).and(shows("\u{1b}[?1049l"))
}

fn a_command_can_end_with_its_input(c: &Cluster) -> Result<()> {
    let mut command = c.node(0).cli()?;
    command
        .args(["--until-input-ends", "top"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut top = c.node(0).enter(|| Ok(command.spawn()?))?;
    std::thread::sleep(Duration::from_millis(500));
    ensure!(top.try_wait()?.is_none(), "it ended too soon");
    drop(top.stdin.take());
    let ended = within(PATIENCE, || top.try_wait()?.context("it goes on"));
    top.kill()?;
    ended.map(drop)
}

fn the_report_has_every_part_and_no_credential(c: &Cluster) -> Result<()> {
    let (node, dir, a) = (c.node(0), c.scratch_dir()?, c.node(1).backend("a")?);
    let web = c.service("web", |s| s.backends([&a]))?;
    node.pod("client")?.reaches(web.cluster_ip(80), [&a])?;
    let kubeconfig = c.control_plane()?.proxy_kubeconfig();
    let report = || {
        let mut command = node.cli()?;
        command.current_dir(&dir).args([
            "report",
            "--master=https://me:swordfish@127.0.0.1:1",
            "--kubeconfig",
        ]);
        node.run(command.arg(&kubeconfig))
    };
    report()?;
    let again = report().err().context("it overwrote the first")?;
    ensure!(again.to_string().contains("File exists"), "{again}");
    node.run(
        program("tar")?
            .current_dir(&dir)
            .args(["xzf", "ebpf-proxy-report.tar.gz"]),
    )?;

    let (root, ip) = (
        dir.join("ebpf-proxy-report"),
        web.cluster_ips.v4.to_string(),
    );
    for (part, expected) in [
        ("versions.txt", "Linux "),
        ("settings.json", "connect-retries"),
        ("check.json", "nftables-table"),
        ("status.json", node.name()),
        ("services.json", &web.name),
        ("flows.json", &ip),
        ("rules.txt", "nat("),
        ("maps/services.txt", &ip),
        ("maps/port_counters.txt", "endings"),
    ] {
        let text = fs::read_to_string(root.join(part)).context(part)?;
        ensure!(text.contains(expected), "no {expected} in {part}");
    }
    let all = node.run(
        program("tar")?
            .current_dir(&dir)
            .args(["xzvOf", "ebpf-proxy-report.tar.gz"]),
    )?;
    let token = fs::read_to_string(kubeconfig.with_file_name("proxy.token"))?;
    for secret in [token.trim(), "swordfish", "BEGIN "] {
        ensure!(!all.contains(secret), "it holds {secret}");
    }
    Ok(())
}

fn a_pod_that_backs_no_service_is_asked_of_the_api_server(c: &Cluster) -> Result<()> {
    let (node, api, client) = (c.node(0), c.control_plane()?, c.node(0).pod("client")?);
    let web = c.service("web", |s| s)?;
    c.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "default", "name": "default"}}))?;
    let pods = "/api/v1/namespaces/default/pods";
    let pod = json!({"metadata": {"name": "lonely"}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    api.request("POST", pods, &pod)?;
    let status = json!({"status": {"podIP": client.ips().v4, "podIPs": [{"ip": client.ips().v4}]}});
    let (code, answer) = api.request("PATCH", &format!("{pods}/lonely/status"), &status)?;
    ensure!(code == 200, "{answer}");
    let explain = |kubeconfig: std::path::PathBuf| {
        node.cli_text(&format!(
            "--kubeconfig={} explain {} --from lonely",
            kubeconfig.display(),
            web.name
        ))
    };
    let text = explain(api.admin_kubeconfig())?;
    ensure!(
        text.contains(&format!("{}, a pod on this node", client.ips().v4)),
        "{text}"
    );
    let refusal = explain(api.proxy_kubeconfig())
        .err()
        .context("it may read pods")?
        .to_string();
    ensure!(
        refusal.contains("kubectl ebpf-proxy") && refusal.contains("forbidden"),
        "{refusal}"
    );
    Ok(())
}
