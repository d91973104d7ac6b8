//! `--until-kube-proxy` and then `cleanup`, as the chart's `remove` mode runs them.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Kind, Launch, Node, PATIENCE, eventually, program, scenario};

use crate::observing::ours;

/// As docs/install.md lists them.
const CAPABILITIES: [&str; 3] = ["net_admin", "bpf", "perfmon"];

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(with_least_capabilities_it_serves_until_kube_proxy_is_back).alone()]
}

fn with_only(capabilities: &[&str], command: &Command) -> Result<Command> {
    let kept: String = capabilities
        .iter()
        .map(|name| format!(",+{name}"))
        .collect();
    let mut limited = program("setpriv")?;
    limited.args(["--inh-caps=-all", &format!("--bounding-set=-all{kept}")]);
    limited.arg(command.get_program()).args(command.get_args());
    Ok(limited)
}

fn agent(node: &Node, launch: &Launch) -> Result<Command> {
    node.proxy_command(launch)?.context("no agent to start")
}

fn with_least_capabilities_it_serves_until_kube_proxy_is_back(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (a, b, client) = (
        node.backend("a")?,
        c.node(1).backend("b")?,
        node.pod("client")?,
    );
    let outsider = c.outsider("outsider")?;
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let serving = agent(node, &ours(c, &["--probe-port=10266"]))?;
    let leaving = agent(node, &ours(c, &["--until-kube-proxy"]))?;
    let spawn = |command| {
        let log = c.scratch_dir()?.join("log");
        node.spawn(&mut with_only(&CAPABILITIES, command)?, &log)
    };
    let status_of = |port, path| Ok(node.http_get((Ipv4Addr::LOCALHOST, port).into(), path)?.0);

    // With nothing to hand over it doesn't wait, and doesn't start serving.
    node.run(&mut with_only(&CAPABILITIES, &leaving)?)?;
    ensure!(!node.pin_dir().exists());
    for missing in CAPABILITIES {
        let others = Vec::from_iter(CAPABILITIES.into_iter().filter(|name| *name != missing));
        let mut agent = node.spawn(
            &mut with_only(&others, &serving)?,
            &c.scratch_dir()?.join("log"),
        )?;
        eventually(|| {
            let is_told = agent.log().contains("ERROR") || agent.check_running().is_err();
            ensure!(is_told, "{missing} is not needed: {}", agent.log());
            Ok(())
        })?;
    }

    let first = spawn(&serving)?;
    // kube-proxy has the health port.
    eventually(|| {
        ensure!(status_of(10266, "/readyz")? == 200, "{}", first.log());
        Ok(())
    })?;
    node.stop_proxy()?;
    node.flush_rules()?;
    let ways_in = [
        (&client, web.cluster_ip(80)),
        (&outsider, web.node_port(node, 80)),
    ];
    for (client, targets) in &ways_in {
        client.reaches(targets.clone(), [&a])?;
    }
    let log = first.log();
    ensure!(
        !log.contains("not permitted") && !log.contains("denied"),
        "{log}"
    );
    first.stop()?;

    let refusal = node.run(&mut agent(node, &ours(c, &["--observe"]))?).err();
    ensure!(
        refusal.is_some_and(|error| format!("{error:#}").contains("`ebpf-proxy cleanup` first"))
    );
    let interrupted = spawn(&leaving)?;
    eventually(|| {
        ensure!(interrupted.log().contains("serving until kube-proxy"));
        status_of(10256, "/healthz")
    })?;
    ensure!(!interrupted.stop()?.success(), "cleanup would follow");

    *node.proxy() = Some(spawn(&leaving)?);
    web.change(|s| s.backends([&b]))?;
    ensure!(status_of(10256, "/healthz")? == 200);
    let mut open = Vec::new();
    for (client, targets) in &ways_in {
        for target in targets {
            let mut connection = client.connect(target)?;
            connection.reaches(&b)?;
            open.push(connection);
        }
    }

    let mut last = node.proxy().take().context("no agent")?;
    last.check_running()?;
    node.start_proxy(c.config().launch.clone())?;
    ensure!(last.wait()?.success());
    node.run(&mut with_only(&CAPABILITIES, node.cli()?.arg("cleanup"))?)?;

    ensure!(node.attachments()?.is_empty() && !node.pin_dir().exists());
    ensure!(!node.nft("list ruleset")?.contains("ebpf-proxy"));
    for (client, targets) in ways_in {
        client.reaches(targets, [&b])?;
    }
    (open.iter_mut()).try_for_each(|connection| connection.ask(PATIENCE).answer().map(drop))
}
