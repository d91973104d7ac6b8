//! `check`, on a sound node and on one with every fault that a namespace can have.

use std::fs;

use anyhow::{Context, Result, ensure};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use lab::suite::Scenario;
use lab::{Cluster, Node, Proxy, program, scenario};
use serde_json::{Value, json};

use crate::support::{
    attempt, find, has_line, pod_on_tc, text, with_foreign_cgroup_program, without_api_server,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_sound_node_passes).when(without_api_server),
        scenario!(each_fault_is_named_with_a_remedy)
            .when(|config| config.launch.proxy == Proxy::None),
        scenario!(other_programs_are_named_by_where_they_run)
            .when(without_api_server)
            .alone(),
    ]
}

/// The findings, and whether the command succeeded.
pub fn check(node: &Node, flags: &str) -> Result<(Value, bool)> {
    let output = attempt(node, format!("{flags} check -o json").trim())?;
    let findings = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
    Ok((findings, output.status.success()))
}

pub fn finds(findings: &Value, name: &str, result: &str, parts: &[&str]) -> Result<()> {
    let finding = find(findings, json!({"check": name, "result": result}))?;
    ensure!(
        finding["remedy"].is_string() == (result != "ok"),
        "{finding}"
    );
    has_line(finding["detail"].as_str().unwrap_or_default(), parts)
}

fn has_tcx(node: &Node) -> Result<bool> {
    node.enter(|| Ok(SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok()))
}

fn a_sound_node_passes(c: &Cluster) -> Result<()> {
    let table = text(c.node(0), "--conntrack-max-per-core=0 check")?;
    has_line(&table, &["programs", "ok", "accepts all"])?;
    has_line(&table, &["modules", "ok"])?;
    has_line(&table, &["nftables-table", "ok", "in place"])?;
    has_line(&table, &["bridge-netfilter", "ok", "cni0"])?;
    has_line(&table, &["routes", "ok", "10.96.", "fd00:96:", "eth0"])?;
    ensure!(
        table.lines().skip(1).all(|row| row.contains("  ok  ")),
        "{table}"
    );
    Ok(())
}

fn each_fault_is_named_with_a_remedy(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    node.sysctl(&[("ipv4/ip_forward", "0")])?;
    node.ip("route delete default\nlink add kube-ipvs0 type bridge")?;
    let pod = node.pod_nowait("bridged")?;
    node.ip(&format!(
        "link add pods type bridge\nlink set {} master pods",
        node.veth_of(&pod)
    ))?;
    node.nft(
        "table ip6 kube-proxy { chain services { }; }
         table inet strict {
             chain forward { type filter hook forward priority filter; policy drop; }
             chain early { type nat hook prerouting priority dstnat; ip daddr 10.96.0.10 redirect; }
         }",
    )?;
    for (tool, rule) in [
        ("iptables-nft", "-t nat -N KUBE-SERVICES"),
        ("iptables-nft", "-t mangle -N KUBE-KUBELET-CANARY"),
        ("iptables-legacy", "-t nat -N KUBE-SERVICES"),
        ("iptables-legacy", "-P FORWARD DROP"),
        ("ip6tables-legacy", "-N KUBE-FORWARD"),
        ("ip6tables-legacy", "-P FORWARD DROP"),
    ] {
        node.run(program(tool)?.args(rule.split(' ')))?;
    }
    let state = || anyhow::Ok((node.nft("list ruleset")?, node.attachments()?));
    let before = state()?;

    let (cgroup, pins) = (
        node.cgroup_root().join("pods"),
        c.scratch_dir()?.join("pins"),
    );
    let flags = format!(
        "--cgroup-root={} --pin-dir={} --conntrack-min=2000000000 --proxy-mode=nftables",
        cgroup.display(),
        pins.display()
    );
    let (findings, has_passed) = check(node, &flags)?;
    ensure!(!has_passed);
    let tables = [
        "ip6tables-legacy filter",
        "iptables-legacy nat",
        "nftables ip nat",
        "nftables ip6 kube-proxy;",
    ];
    let expected: [(_, _, &[&str]); 11] = [
        ("cgroup", "fail", &["does not hold this process"]),
        ("bpffs", "fail", &["not on a BPF file system"]),
        ("forwarding", "fail", &["net.ipv4.ip_forward"]),
        ("routes", "warn", &["no IPv4 default route"]),
        ("kube-proxy-rules", "warn", &tables),
        ("kube-ipvs0", "warn", &["IPVS"]),
        (
            "forward-policy",
            "warn",
            &[
                "inet strict forward",
                "iptables-legacy filter FORWARD",
                "ip6tables-legacy filter FORWARD",
            ],
        ),
        ("bridge-netfilter", "warn", &["two pods on pods"]),
        ("nftables-table", "ok", &["first starts"]),
        ("dnat-rules", "ok", &["not known yet", "inet strict early"]),
        ("conntrack", "warn", &["2000000000"]),
    ];
    for (name, result, parts) in expected {
        finds(&findings, name, result, parts)?;
    }
    let (findings, _) = check(node, "")?;
    finds(
        &findings,
        "forward-policy",
        "warn",
        &["in nftables inet strict forward, where"],
    )?;
    ensure!(
        state()? == before && !pins.exists(),
        "the check changed something"
    );
    ensure!(fs::metadata(node.pin_dir()).is_err());
    Ok(())
}

/// Another node's programs stand in for other software's, on a device that carries nothing.
fn other_programs_are_named_by_where_they_run(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let spare = pod_on_tc(node, "spare")?;
    let device = node.veth_of(&spare);
    let theirs = c
        .node(1)
        .programs()?
        .remove("proxy_ingress")
        .context("no such program")?;
    let mut first = SchedClassifier::from_program_info(theirs, "first".into())?;
    let options = match has_tcx(node)? {
        true => TcAttachOptions::TcxOrder(LinkOrder::first()),
        false => TcAttachOptions::Netlink(aya::programs::tc::NlOptions {
            priority: 1,
            ..Default::default()
        }),
    };
    node.enter(|| Ok(first.attach_with_options(&device, TcAttachType::Ingress, options)?))?;

    let findings = with_foreign_cgroup_program(node, c.node(1), |_| check(node, ""));
    node.enter(|| Ok(first.unload()?))?;
    let on_device = format!("leaves to conntrack: proxy_ingress ({device})");
    finds(
        &findings?.0,
        "other-programs",
        "ok",
        &["after ours: proxy_peer4 (peer4)", &on_device],
    )?;

    node.uninstall()?;
    let (findings, _) = with_foreign_cgroup_program(node, c.node(1), |_| check(node, ""))?;
    finds(
        &findings,
        "other-programs",
        "warn",
        &["before ours: proxy_peer4 (peer4)"],
    )
}
