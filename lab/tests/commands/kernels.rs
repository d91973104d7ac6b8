//! A kernel is judged by what it does, whatever its version number.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Config, Kind, Launch, Proxy, SocketLb, program, scenario, tcp, udp};
use serde_json::{Value, json};

use crate::check::finds;
use crate::support::{find, has_line, json};

pub fn scenarios() -> Vec<Scenario> {
    let has_no_proxy = |config: &Config| config.launch.proxy == Proxy::None;
    vec![
        scenario!(an_old_version_number_changes_nothing).when(has_no_proxy),
        scenario!(a_refusal_names_its_cause).when(has_no_proxy),
    ]
}

fn executable(c: &Cluster, content: &[u8]) -> Result<PathBuf> {
    // A child that another thread forks meanwhile would keep a file that we wrote open, and busy.
    let dir = c.scratch_dir()?;
    fs::write(dir.join("draft"), content)?;
    fs::set_permissions(dir.join("draft"), fs::Permissions::from_mode(0o755))?;
    (c.node(0)).run(program("cp")?.args(["draft", "agent"]).current_dir(&dir))?;
    Ok(dir.join("agent"))
}

/// The agent, started by `wrapper`.
fn wrapped(c: &Cluster, wrapper: &str) -> Result<PathBuf> {
    let cli = c.node(0).cli()?;
    let script = format!("#!/bin/sh\nexec {wrapper} {:?} \"$@\"", cli.get_program());
    executable(c, script.as_bytes())
}

fn check_with(c: &Cluster, binary: &Path) -> Result<Value> {
    let mut command = Command::new(binary);
    command.args(c.node(0).cli()?.get_args());
    let output = (c.node(0)).enter(|| Ok(command.args(["check", "-o", "json"]).output()?))?;
    serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))
}

fn launch(binary: PathBuf) -> Launch {
    Launch {
        binary: Some(binary),
        ..Proxy::Ours(SocketLb::All).into()
    }
}

fn an_old_version_number_changes_nothing(outer: &Cluster) -> Result<()> {
    let old = wrapped(outer, "setarch --uname-2.6")?;
    let c = &Cluster::start(Config {
        launch: launch(old.clone()),
        ..outer.config().clone()
    })?;
    let (node, a) = (c.node(0), c.node(0).backend("a")?);
    let nfs = c.service("nfs", |s| {
        (s.kind(Kind::NodePort).ports([tcp(2049), udp(2049)])).backends([&a])
    })?;
    let targets = nfs.cluster_ip(2049) + nfs.node_port(node, 2049);
    node.pod("client")?.reaches(targets, [&a])?;

    let findings = check_with(c, &old)?;
    finds(&findings, "kernel", "ok", &["Linux 2.6"])?;
    finds(&findings, "programs", "ok", &["accepts all"])?;
    // The true number leads to the same.
    let mounts = json!({"check": "nfs-smb"});
    let usual = check_with(c, node.cli()?.get_program().as_ref())?;
    let usual = find(&usual, mounts.clone())?;
    ensure!(find(&findings, mounts)? == usual);
    let explained = json(node, &format!("explain {}:2049", nfs.cluster_ips.v4))?;
    let path = &find(&explained["frontends"], json!({"protocol": "TCP"}))?["path"];
    let is_safe = usual["detail"].to_string().contains("keep the address");
    ensure!((path == "socket") == is_safe, "{path}, though {usual}");
    Ok(())
}

/// A copy of the agent whose programs call the helper `to` in place of `from`.
fn calling(c: &Cluster, from: u8, to: u8) -> Result<PathBuf> {
    const EM_BPF: [u8; 2] = [247, 0];
    let mut binary = fs::read(c.node(0).cli()?.get_program())?;
    let start = (binary.windows(20))
        .position(|header| header.starts_with(b"\x7fELF") && header[18..] == EM_BPF)
        .context("the agent holds no BPF object")?;
    let object = &mut binary[start..];
    let section_headers = u64::from_le_bytes(object[40..48].try_into()?) as usize;
    for instruction in object[..section_headers].chunks_exact_mut(8) {
        if instruction == [0x85, 0, 0, 0, from, 0, 0, 0] {
            instruction[4] = to;
        }
    }
    executable(c, &binary)
}

/// This kernel has all that the programs need, so they are made to need more.
fn a_refusal_names_its_cause(outer: &Cluster) -> Result<()> {
    const SK_STORAGE_GET: u8 = 107;
    const XDP_ADJUST_HEAD: u8 = 44;
    const GET_PRANDOM_U32: u8 = 7;
    let c = &Cluster::start(outer.config().clone())?;
    let lacking = calling(c, SK_STORAGE_GET, XDP_ADJUST_HEAD)?;
    let helper = "the helper bpf_xdp_adjust_head (in cgroup sock_addr programs)";
    let findings = check_with(c, &lacking)?;
    let kernel = find(&findings, json!({"check": "kernel", "result": "fail"}))?;
    ensure!(kernel["items"] == json!([helper]), "{kernel}");

    let agent = c.node(0).proxy_command(&launch(lacking))?;
    let output = (c.node(0)).enter(|| Ok(agent.context("no proxy")?.output()?))?;
    let error = String::from_utf8(output.stderr)?;
    has_line(&error, &[&format!("error: this kernel lacks {helper}")])?;

    // The kernel has this helper, but its result is no pointer.
    let findings = check_with(c, &calling(c, SK_STORAGE_GET, GET_PRANDOM_U32)?)?;
    finds(&findings, "kernel", "ok", &[])?;
    let objection = ["the verifier says", "invalid mem access"];
    finds(&findings, "programs", "fail", &objection)?;

    let weak = wrapped(
        c,
        "setpriv --inh-caps=-all --bounding-set=-sys_admin,-perfmon",
    )?;
    let findings = check_with(c, &weak)?;
    finds(&findings, "kernel", "ok", &[])?;
    finds(&findings, "programs", "fail", &["lacks CAP_PERFMON:"])
}
