//! Every command in `docs/commands.md` runs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{
    Cluster, Family, Kind, PATIENCE, Policy, Targets, meanwhile, program, scenario, tcp, udp,
};

use crate::support::{pod_on_tc, without_api_server};

const MANUAL: &str = include_str!("../../../docs/commands.md");

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(every_command_runs)
            .when(without_api_server)
            .alone(),
    ]
}

fn commands() -> impl Iterator<Item = &'static str> {
    let blocks = MANUAL.split("```sh\n").skip(1);
    blocks.flat_map(|block| block.lines().take_while(|line| *line != "```"))
}

fn every_command_runs(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (a, b, starting) = (
        node.backend("a")?,
        c.node(1).backend("b")?,
        c.node(1).backend("c")?,
    );
    let web = c.service("web", |s| {
        s.cluster_ips.v4 = [10, 96, 1, 80].into();
        s.node_ports.insert(80, 32080);
        s.named("web")
            .kind(Kind::NodePort)
            .external_policy(Policy::Local)
            .families(&[Family::V4]);
        s.ports([tcp(80).named("http"), udp(53).named("dns")])
            .endpoints([a.endpoint(), b.endpoint(), starting.endpoint().unready()])
    })?;
    let client = pod_on_tc(node, "client")?;
    let _open = c
        .outsider("outsider")?
        .connect(web.node_port(node, 80)[0])?;
    let targets =
        web.cluster_ip(80) + web.cluster_ip(53) + Targets::new([web.cluster_ips.v4.into()], 81);
    let traffic = || {
        targets
            .iter()
            .for_each(|target| drop(client.probe(*target, PATIENCE)))
    };

    // Each runs confined to this node.
    let cli = node.cli()?;
    let run = |line: &str| {
        let line = line.replace(
            "/sys/fs/bpf/ebpf-proxy",
            &node.pin_dir().display().to_string(),
        );
        let script = format!(
            "confined=(\"$0\" \"$@\"); ebpf-proxy() {{ timeout 60 \"${{confined[@]}}\" \"$@\"; }}; {line}"
        );
        let mut bash = program("bash")?;
        bash.args(["-o", "pipefail", "-c", &script])
            .arg(cli.get_program())
            .args(cli.get_args());
        node.run(&mut bash).context(line)
    };
    let (cleanups, others): (Vec<_>, Vec<_>) =
        commands().partition(|line| line.contains("cleanup"));
    ensure!(
        !cleanups.is_empty() && others.len() > 10,
        "the manual's commands were not found"
    );
    meanwhile(Duration::from_millis(100), traffic, || {
        others.into_iter().try_for_each(|line| {
            ensure!(
                !run(line)?.is_empty() || line.starts_with("source"),
                "`{line}` printed nothing"
            );
            Ok(())
        })
    })?;
    node.stop_proxy()?;
    cleanups
        .into_iter()
        .try_for_each(|line| run(line).map(drop))
}
