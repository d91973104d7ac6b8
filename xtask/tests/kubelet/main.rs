//! The shipped image and manifest under a real kubelet, with RBAC on and no kube-proxy.
//!
//! It takes minutes, so only `cargo xtask vm --kubelet` and `cargo xtask test --full` run it.

mod rig;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use lab::{Host, program, within};
use libtest_mimic::{Arguments, Trial};

use crate::rig::{NODE_IP, Rig, beside_tests};

/// Every step waits for an emulated machine.
const PATIENCE: Duration = Duration::from_secs(300);

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    let trial = Trial::test("in_guest_the_shipped_daemonset_serves_and_restarts", || {
        let rig = Rig::start().map_err(|error| format!("{error:#}"))?;
        story(&rig).map_err(|error| format!("{error:#}\n\n{}", rig.report()).into())
    })
    .with_ignored_flag(true);
    if !arguments.list && !arguments.is_ignored(&trial) {
        lab::seal();
    }
    libtest_mimic::run(&arguments, vec![trial]).exit_code()
}

fn story(rig: &Rig) -> Result<()> {
    step("the DaemonSet becomes Ready");
    let api = rig.cluster.control_plane()?;
    within(PATIENCE, || api.get("/api/v1/nodes/guest"))?;
    rig.apply(&beside_tests("../../../deploy/ebpf-proxy.yaml"))?;
    rig.kubectl("-n kube-system wait --timeout=300s --for=jsonpath={.status.numberReady}=1 daemonset/ebpf-proxy")?;

    step("an outside client uses a NodePort");
    rig.apply(&beside_tests("workloads.yaml"))?;
    rig.kubectl("rollout status --timeout=300s deployment/web")?;
    let outsider = rig.cluster.outsider("outsider")?;
    within(PATIENCE, || ask_node_port(&outsider))?;

    step("a pod reaches the Deployment through its ClusterIP, and scaling is followed");
    rig.apply(&beside_tests("client.yaml"))?;
    client_has_reached(rig, 1)?;
    rig.kubectl("scale deployment/web --replicas=2")?;
    client_has_reached(rig, 2)?;

    step("a rolling restart fails no connection");
    let before = rig.kubectl("logs client")?.lines().count();
    let from_outside = under_load(&outsider, || {
        rig.kubectl("-n kube-system rollout restart daemonset/ebpf-proxy")?;
        rig.kubectl("-n kube-system rollout status --timeout=300s daemonset/ebpf-proxy")
    })?;
    // A request that hangs is logged only when it gives up.
    let after = rig.kubectl("logs client")?.lines().count();
    let answers = within(PATIENCE, || {
        let answers = rig.kubectl("logs client")?;
        ensure!(
            answers.lines().count() > after,
            "the client pod has stopped"
        );
        Ok(answers)
    })?;
    ensure!(
        !answers.contains("FAILED"),
        "the client pod saw:\n{answers}"
    );
    let from_pod = answers.lines().count() - before;
    ensure!(from_pod > 0 && from_outside > 0, "there was no load");
    step(&format!(
        "{from_pod} requests from the pod and {from_outside} from outside succeeded"
    ));

    step("the chart takes the manifest's place, and fails no connection");
    under_load(&outsider, || {
        rig.kubectl("-n kube-system delete --cascade=foreground daemonset/ebpf-proxy")?;
        rig.kubectl("-n kube-system delete serviceaccount,clusterrole,clusterrolebinding -l app.kubernetes.io/name=ebpf-proxy")?;
        rig.install_chart()?;
        rig.kubectl("-n kube-system wait --timeout=300s --for=jsonpath={.status.numberReady}=1 daemonset/ebpf-proxy")
    })?;

    step("the commands work in the agent's pod");
    let services =
        rig.kubectl("-n kube-system exec daemonset/ebpf-proxy -- ebpf-proxy services web")?;
    ensure!(services.matches("active").count() == 2, "{services}");
    Ok(())
}

fn step(text: &str) {
    eprintln!("  {text}");
}

fn ask_node_port(client: &Host) -> Result<()> {
    let answer = client.run(
        program("curl")?
            .args([
                "--silent",
                "--show-error",
                "--noproxy",
                "*",
                "--max-time",
                "20",
            ])
            .arg(format!("http://{NODE_IP}:30080/hostname")),
    )?;
    ensure!(
        answer.starts_with("web-"),
        "the NodePort answered {answer:?}"
    );
    Ok(())
}

fn client_has_reached(rig: &Rig, count: usize) -> Result<()> {
    within(PATIENCE, || {
        thread::sleep(Duration::from_secs(2));
        let log = rig.kubectl("logs client")?;
        let pods: BTreeSet<_> = log
            .lines()
            .filter(|line| line.starts_with("web-"))
            .collect();
        ensure!(
            pods.len() == count,
            "the client reached {pods:?}, not {count} pods"
        );
        Ok(())
    })
}

/// Asks the NodePort until `work` is done, and returns how often. One failure fails it.
fn under_load<T>(client: &Host, work: impl FnOnce() -> Result<T>) -> Result<usize> {
    const MOST_REQUESTS: usize = 3000;
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            let mut requests = 0;
            while requests < MOST_REQUESTS && !done.load(Ordering::Relaxed) {
                ask_node_port(client)?;
                requests += 1;
                thread::sleep(Duration::from_millis(100));
            }
            Ok(requests)
        });
        let outcome = work();
        done.store(true, Ordering::Relaxed);
        outcome?;
        load.join().map_err(|_| anyhow!("the client panicked"))?
    })
}
