//! A lab cluster with what upstream's specs expect besides: controllers, DNS, pods and a balancer.

use std::fs;
use std::net::Ipv4Addr;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result, anyhow};
use lab::{Cluster, Config, Endpoint, Family, Host, Process, eventually, program, tcp, udp};

use crate::balancer;
use crate::container::Image;
use crate::kubelet::Kubelet;
use crate::specs::Suite;

const CONTROLLERS: [&str; 7] = [
    "deployment",
    "endpoint",
    "endpointslice",
    "garbagecollector",
    "namespace",
    "replicaset",
    "replicationcontroller",
];

/// Gives `job` a new cluster, and a machine outside it that reaches its load balancers.
pub fn with_cluster<T>(
    config: Config,
    suite: &Suite,
    image: &Image,
    job: impl FnOnce(&Cluster, &Host) -> Result<T>,
) -> Result<T> {
    let cluster = Cluster::start(config)?;
    cluster.settle()?;
    let mut programs = start_controllers(&cluster)?;
    let (nameserver, coredns) = start_dns(&cluster)?;
    programs.push(coredns);
    let kubelet = Kubelet::new(&cluster, image, nameserver)?;
    programs.extend(kubelet.register_nodes(&suite.program("kubelet-streams"))?);
    let client = cluster.outsider("client")?;
    let api = cluster.control_plane()?;

    let is_over = AtomicBool::new(false);
    let outcome = thread::scope(|scope| {
        let helpers = [
            scope.spawn(|| kubelet.run(&is_over).context("running pods")),
            scope.spawn(|| balancer::run(&cluster, &client, &is_over).context("balancing")),
        ];
        // The helpers have to be stopped after a panic too.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| job(&cluster, &client)));
        let all_ran = programs.iter_mut().try_for_each(Process::check_running);
        let ended_early = helpers.into_iter().find(|helper| helper.is_finished());
        is_over.store(true, Ordering::Relaxed);
        // This ends the watch of pods.
        *api.api_server() = None;
        if let Some(helper) = ended_early {
            helper.join().map_err(|_| anyhow!("a thread panicked"))??;
        }
        all_ran.and(outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })?;
    for node in cluster.nodes() {
        (node.proxy().iter_mut()).try_for_each(Process::check_running)?;
    }
    Ok(outcome)
}

fn start_controllers(cluster: &Cluster) -> Result<Vec<Process>> {
    let dir = cluster.scratch_dir()?;
    let start = |name: &str, flags: &[String]| {
        let mut command = program(name)?;
        command
            .arg("--kubeconfig")
            .arg(cluster.control_plane()?.admin_kubeconfig())
            .args(["--leader-elect=false", "--secure-port=0"])
            .args(flags);
        cluster.fabric().spawn(&mut command, &dir.join(name))
    };
    let controllers = format!("--controllers={}", CONTROLLERS.join(","));
    Ok(vec![
        start("kube-scheduler", &[])?,
        start("kube-controller-manager", &[controllers])?,
    ])
}

/// CoreDNS runs in a pod behind a ClusterIP, so names resolve only through the proxy.
fn start_dns(cluster: &Cluster) -> Result<(Ipv4Addr, Process)> {
    let dir = cluster.scratch_dir()?;
    let kubeconfig = cluster.control_plane()?.admin_kubeconfig();
    let corefile = format!(
        ". {{\n kubernetes cluster.local {{\n kubeconfig {} lab\n }}\n}}\n",
        kubeconfig.display()
    );
    fs::write(dir.join("Corefile"), corefile)?;
    let pod = cluster.node(0).pod("coredns")?;
    let coredns = pod.spawn(program("coredns")?.current_dir(&dir), &dir.join("log"))?;
    let service = cluster.service("dns", |s| {
        s.families(&[Family::V4])
            .ports([udp(53), tcp(53)])
            .endpoints([Endpoint::at(&pod, 53)])
    })?;
    let question = ["kubernetes.default.svc.cluster.local", "127.0.0.1"];
    eventually(|| pod.run(program("nslookup")?.args(question)))
        .with_context(|| format!("CoreDNS does not answer:\n{}", coredns.log()))?;
    Ok((service.keep().cluster_ips.v4, coredns))
}
