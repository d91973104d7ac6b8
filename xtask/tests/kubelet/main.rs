//! The shipped image, chart and manifest under a real kubelet, from kube-proxy and back to it.
//!
//! It takes minutes, so only `cargo xtask vm --kubelet` and `cargo xtask test --full` run it.

mod load;
mod manual;
mod plugin;
mod rig;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::addresses::GATEWAY;
use lab::within;
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

use crate::load::Load;
use crate::manual::Manual;
use crate::rig::{PATIENCE, POD_CIDR, Rig, announce};

const IN_AGENT: &str = "kubectl -n kube-system exec daemonset/ebpf-proxy -- ebpf-proxy";
const ROLLOUT: &str = "kubectl -n kube-system rollout status --timeout=300s daemonset/ebpf-proxy";

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    let trial = Trial::test(
        "in_guest_from_kube_proxy_and_back_as_the_manual_says",
        || {
            let rig = Rig::start().map_err(|error| format!("{error:#}"))?;
            story(&rig).map_err(|error| format!("{error:#}\n\n{}", rig.report()).into())
        },
    )
    .with_ignored_flag(true);
    if !arguments.list && !arguments.is_ignored(&trial) {
        lab::seal();
    }
    libtest_mimic::run(&arguments, vec![trial]).exit_code()
}

fn story(rig: &Rig) -> Result<()> {
    announce("kube-proxy serves the node");
    let api = rig.cluster.control_plane()?;
    within(PATIENCE, || api.get("/api/v1/nodes/guest"))?;
    rig.shell("kubectl apply -f $TESTS/kube-proxy.yaml")?;
    let load = Load::prepare(rig)?;
    load.add_clients("early")?;

    let mut manual = Manual::new(rig);
    let acts = [
        observe,
        serve_and_upgrade,
        uninstall_with_no_kube_proxy,
        remove,
        serve_by_manifest_and_uninstall_at_once,
    ];
    let mut rounds = 0;
    for act in acts {
        rounds += load.during(|| act(rig, &load, &mut manual))?;
    }
    manual.require_finished()?;
    let from_pods = load.count_from_pods()?;
    announce(&format!(
        "{from_pods} requests from pods and {rounds} rounds from outside succeeded, and none failed"
    ));
    Ok(())
}

fn observe(rig: &Rig, _: &Load, manual: &mut Manual) -> Result<()> {
    manual.follow("Try it")?;
    within(PATIENCE, || {
        let found: Value = rig.shell(&format!("{IN_AGENT} status -o json"))?.parse()?;
        ensure!(found["same"].as_u64() >= Some(30), "{found}");
        ensure!(found["different"] == 0 && found["pending"] == 0, "{found}");
        ensure!(found["kube_proxy_error"].is_null(), "{found}");
        Ok(())
    })?;
    let findings = manual.follow("Read the findings")?;
    ensure!(
        !findings.contains("FAIL") && findings.contains("observing"),
        "{findings}"
    );
    require_clean_node(rig)
}

fn serve_and_upgrade(rig: &Rig, load: &Load, manual: &mut Manual) -> Result<()> {
    manual.follow("Take the traffic")?;
    load.add_clients("late")?;
    manual.follow("Stop kube-proxy")?;
    let rules = on_node(rig, "iptables-save -t nat")?;
    ensure!(!rules.contains("KUBE-SERVICES"), "{rules}");

    let values = manual::least_capabilities()?;
    rig.shell(&format!(
        "cat >>values.yaml <<END\n  tag: next\nremove: {{patienceSeconds: 60}}\n{values}END"
    ))?;
    manual.follow("Upgrade")?;
    let pod = rig.shell("kubectl -n kube-system get pods -l ebpf-proxy/mode=serve -o yaml")?;
    ensure!(
        pod.contains(":next") && pod.contains("privileged: false"),
        "{pod}"
    );

    announce("scaling is followed");
    rig.shell("kubectl scale deployment/web --replicas=2")?;
    load.await_web_pods("late", 2)?;
    let services = rig.shell(&format!("{IN_AGENT} services web"))?;
    ensure!(services.matches("active").count() == 2, "{services}");
    ensure!(!leftovers(rig)?.is_empty(), "the inspection is blind");
    plugin::try_each_command(rig)
}

fn uninstall_with_no_kube_proxy(rig: &Rig, _: &Load, manual: &mut Manual) -> Result<()> {
    let spec = || rig.shell("kubectl -n kube-system get daemonset ebpf-proxy -o jsonpath={.spec}");
    let before = spec()?;
    let refusal = manual
        .repeat(9)
        .err()
        .context("it uninstalled")?
        .to_string();
    ensure!(
        refusal.contains("Start kube-proxy on every node"),
        "{refusal}"
    );
    ensure!(spec()? == before, "the DaemonSet has changed");
    announce("it stopped, and the release is rolled back");
    rig.shell(&format!(
        "helm rollback ebpf-proxy 3 --namespace kube-system; {ROLLOUT}"
    ))
    .map(drop)
}

fn remove(rig: &Rig, _: &Load, manual: &mut Manual) -> Result<()> {
    manual.follow("Start kube-proxy again")?;
    manual.follow("Give the traffic back")?;
    require_clean_node(rig)?;
    manual.follow("Uninstall")?;
    require_clean_cluster(rig)
}

fn serve_by_manifest_and_uninstall_at_once(rig: &Rig, _: &Load, manual: &mut Manual) -> Result<()> {
    announce(
        "the manifest serves, and the chart takes its place with a first API server that is down",
    );
    let servers = format!(
        "https://{}:1,{}",
        GATEWAY.v4,
        rig.cluster.control_plane()?.url()
    );
    rig.shell(&format!(
        "kubectl apply -f deploy/ebpf-proxy.yaml
        {ROLLOUT}
        kubectl delete --cascade=foreground -f deploy/ebpf-proxy.yaml
        helm install ebpf-proxy deploy/chart --namespace kube-system \
            --set 'apiServers={{{servers}}}' --set config.clusterCIDR={POD_CIDR}
        {ROLLOUT}"
    ))?;
    manual.repeat(9)?;
    require_clean_cluster(rig)?;
    require_clean_node(rig)
}

fn on_node(rig: &Rig, script: &str) -> Result<String> {
    rig.shell(&format!(
        "kubectl exec inspector -- busybox chroot /node /bin/sh -ec 'PATH=/usr/sbin:/usr/bin; {script}'"
    ))
}

/// The node's programs, links, pins and rules that are neither runc's nor kube-proxy's.
fn leftovers(rig: &Rig) -> Result<Vec<String>> {
    let objects = on_node(rig, "bpftool prog show; bpftool link show")?;
    let objects = (objects.lines())
        .filter(|line| line.starts_with(|c: char| c.is_ascii_digit()))
        .filter(|line| !line.contains("cgroup_device"));
    let rest = on_node(
        rig,
        "ls /sys/fs/bpf; nft list tables; iptables-save; tc qdisc",
    )?;
    let rest = (rest.lines()).filter(|line| line.contains("ebpf-proxy") || line.contains("clsact"));
    Ok(objects.chain(rest).map(str::to_owned).collect())
}

fn require_clean_node(rig: &Rig) -> Result<()> {
    // The kernel frees a program a moment after its last use.
    within(Duration::from_secs(30), || {
        let left = leftovers(rig)?;
        ensure!(left.is_empty(), "the node still has {left:#?}");
        Ok(())
    })
}

fn require_clean_cluster(rig: &Rig) -> Result<()> {
    const KINDS: &str = "daemonsets,pods,jobs,configmaps,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
    within(PATIENCE, || {
        let names = rig.shell(&format!("kubectl -n kube-system get {KINDS} -o name"))?;
        let left = Vec::from_iter(names.lines().filter(|name| name.contains("ebpf-proxy")));
        ensure!(left.is_empty(), "the cluster still has {left:?}");
        Ok(())
    })
}
