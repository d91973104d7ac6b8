//! `kubectl ebpf-proxy`, against the DaemonSet.

use anyhow::{Context, Result, ensure};
use lab::within;
use serde_json::Value;

use crate::rig::{PATIENCE, Rig, announce};

pub fn try_each_command(rig: &Rig) -> Result<()> {
    announce("the kubectl plugin runs each of its commands");
    let run = |line: &str| rig.shell(&format!("kubectl ebpf-proxy {line}"));
    let has = |text: &str, parts: &[&str]| {
        ensure!(
            parts.iter().all(|part| text.contains(part)),
            "no {parts:?} in:\n{text}"
        );
        Ok(())
    };
    let status: Value = run("status -o json")?.parse()?;
    ensure!(
        status[0]["node"] == "guest" && status[0]["result"]["agent"]["running"] == true,
        "{status:#}"
    );
    let client = rig.shell("kubectl get pod late -o jsonpath={.status.podIP}")?;
    has(
        &run("explain web --from late")?,
        &["== guest ==", &format!("{client}, a pod on this node")],
    )?;
    has(
        &run("top web --pod late --count 1 --interval 10")?,
        &["on guest", "default/web", "  web-"],
    )?;
    // The second would be refused if the first were still running on the node.
    for _ in 0..2 {
        let line = within(PATIENCE, || run("trace web --node guest --count 1 -o json"))?;
        has(&line, &["\"node\":\"guest\"", "default/web"])?;
    }

    let failure =
        |line| Ok::<_, anyhow::Error>(run(line).err().context("it succeeded")?.to_string());
    has(
        &failure("status --node absent")?,
        &["\"absent\" has no ebpf-proxy pod"],
    )?;
    has(
        &failure("explain absent")?,
        &["== guest ==", "no Service in the kernel"],
    )?;

    announce("the chart's rights suffice for an Event");
    rig.shell("kubectl annotate service web ebpf-proxy/slow-start=soon")?;
    within(PATIENCE, || {
        has(
            &rig.shell("kubectl describe service web")?,
            &["BadAnnotation"],
        )
    })
}
