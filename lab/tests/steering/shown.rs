//! What the commands, the log and the metrics say of retries, ejections and bad annotations.

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, PATIENCE, scenario, within};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(retries_and_ejections_are_shown)
            .when(ejects)
            .alone(),
        scenario!(a_bad_annotation_is_named_and_ignored).when(ejects),
    ]
}

fn has_line(text: &str, parts: &[&str]) -> Result<()> {
    let is_found = (text.lines()).any(|line| parts.iter().all(|part| line.contains(part)));
    ensure!(is_found, "no line has {parts:?} in:\n{text}");
    Ok(())
}

fn retries_and_ejections_are_shown(c: &Cluster) -> Result<()> {
    let (node, a, crashed) = (
        c.node(0),
        c.node(1).backend("a")?,
        c.node(1).crashed_pod("crashed")?,
    );
    let web = c.service("web", |s| s.endpoints([a.endpoint(), crashed.listed()]))?;
    let (client, targets) = (node.pod("client")?, web.cluster_ip(80).tcp().v4());
    let trace = node.spawn(
        node.cli()?.args(["trace", &web.name]),
        &c.scratch_dir()?.join("trace"),
    )?;
    within(PATIENCE, || has_line(&trace.log(), &["Tracing"]))?;
    let counts = || {
        let series = [
            "connect_retries_total{reason=\"refused\"}",
            "backend_ejections_total{scope=\"client\"}",
        ];
        let [retries, ejections] = series.map(|name| node.metric(&format!("ebpf_proxy_{name}")));
        let retried = json(c, "status")?["connections"]["retried"]
            .as_f64()
            .unwrap_or(f64::NAN);
        anyhow::Ok([retries?, retried, ejections?])
    };
    let before = counts()?;
    within(PATIENCE, || {
        in_turn(&client, &targets, 20)?;
        has_line(&trace.log(), &["in place of an ejected backend"])
    })?;

    let [client_ip, crashed_ip, a_ip] =
        [&client, &crashed, &*a].map(|host| host.ips().v4.to_string());
    let frontend = targets[0].address.to_string();
    has_line(
        &text(c, "status")?,
        &["Ejected backend", &crashed_ip, &web.name, &client_ip],
    )?;
    let explained = text(c, &format!("explain {frontend} --from {client_ip}"))?;
    has_line(&explained, &[&crashed_ip, " no ", "it keeps failing"])?;
    has_line(&explained, &["Retries: up to 2"])?;
    has_line(
        &text(c, &format!("explain {frontend}"))?,
        &[&crashed_ip, " yes ", &client_ip],
    )?;
    ensure!(node.metric("ebpf_proxy_ejected_backends")? >= 1.0);
    has_line(
        &trace.log(),
        &["backend_refused", &client_ip, &frontend, &crashed_ip],
    )?;
    has_line(&trace.log(), &["retried", &client_ip, &frontend, &a_ip])?;
    has_line(
        &node.proxy_log(),
        &["ejected for 10 s", &web.name, &crashed_ip, &client_ip],
    )?;
    let (after, refused) = (counts()?, crashed.syns()? as f64);
    let rises = [0, 1, 2].map(|at| after[at] - before[at]);
    ensure!(
        rises == [refused, refused, 1.0],
        "{rises:?}, with {refused} refusals"
    );
    Ok(())
}

fn a_bad_annotation_is_named_and_ignored(c: &Cluster) -> Result<()> {
    let (a, crashed) = (c.node(1).backend("a")?, c.node(1).crashed_pod("crashed")?);
    let bad = [
        (RETRIES, "many", "0 to 7"),
        ("ebpf-proxy/slow-start", "30", "with its unit"),
        ("ebpf-proxy/split", "a=60,b=60\u{1b}[2J", "whole percentage"),
    ];
    let web = c.service("web", |s| {
        let s = s.endpoints([a.endpoint(), crashed.listed()]);
        bad.iter()
            .fold(s, |s, (key, value, _)| s.annotation(key, value))
    })?;
    c.node(0)
        .pod("client")?
        .reaches(web.cluster_ip(80).tcp(), [&a])?;
    for told in [
        c.node(0).proxy_log(),
        text(c, &format!("explain {}", web.name))?,
    ] {
        ensure!(
            !told.contains("\u{1b}[2J"),
            "a control character got through"
        );
        (bad.iter())
            .try_for_each(|(key, _, cause)| has_line(&told, &[key, "is ignored", cause]))?;
    }
    Ok(())
}
