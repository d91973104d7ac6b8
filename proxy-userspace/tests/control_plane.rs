//! The API source against a real kube-apiserver and etcd, with kube-proxy's rights, through each
//! fault of the control plane.

use std::fs;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lab::{Cluster, Cni, ControlPlane, Proxy, eventually, program, within};
use libtest_mimic::{Arguments, Trial};
use proxy_userspace::config::{Config, Flags};
use proxy_userspace::metrics::Metrics;
use proxy_userspace::model::{Model, ServiceKey};
use proxy_userspace::plan::plan_of;
use proxy_userspace::source::{self, NodeDirectory};
use serde_json::{Value, json};
use tokio::runtime::Handle;

const SERVICES: &str = "/api/v1/namespaces/default/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

type Scenario = fn(&Cluster, &ControlPlane, &Follower) -> Result<()>;

fn main() {
    lab::seal();
    let scenarios: [(&str, Scenario); 3] = [
        ("objects_are_followed", objects_are_followed),
        (
            "a_restored_etcd_and_a_rotated_token",
            a_restored_etcd_and_a_rotated_token,
        ),
        (
            "waiting::a_hung_server_is_noticed_within_a_minute",
            a_hung_server_is_noticed_within_a_minute,
        ),
    ];
    let trials = scenarios.map(|(name, scenario)| {
        Trial::test(name, move || {
            Ok(run(scenario).map_err(|error| format!("{error:#}"))?)
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}

fn run(scenario: Scenario) -> Result<()> {
    let cluster = Cluster::start(lab::Config::new(Cni::Routed, Proxy::None))?;
    let api = cluster.control_plane()?;
    create(api, "web", "10.244.0.1")?;
    let follower = Follower::start(&cluster, api)?;
    follower.sees("web", Some("10.244.0.1"))?;
    scenario(&cluster, api, &follower)
}

fn objects_are_followed(cluster: &Cluster, api: &ControlPlane, follower: &Follower) -> Result<()> {
    move_to(api, "web", "10.244.0.2")?;
    follower.sees("web", Some("10.244.0.2"))?;

    for (label, expected) in [(json!(""), None), (Value::Null, Some("10.244.0.2"))] {
        let labels = json!({"service.kubernetes.io/service-proxy-name": label});
        write(
            api,
            "PATCH",
            &format!("{SERVICES}/web"),
            json!({"metadata": {"labels": labels}}),
        )?;
        follower.sees("web", expected)?;
    }

    let labels = json!({"topology.kubernetes.io/zone": "moved"});
    write(
        api,
        "PATCH",
        &format!("/api/v1/nodes/{}", cluster.node(0).name()),
        json!({"metadata": {"labels": labels}}),
    )?;
    eventually(|| {
        let model = follower.model.lock().unwrap();
        ensure!(model.facts().zone == Some("moved".into()));
        ensure!(model.service_cidrs().count() == 2);
        ensure!(model.facts().api_servers.len() == 2);
        Ok(())
    })?;

    let other = cluster.node(1);
    let addresses = |name| follower.runtime.block_on(follower.nodes.addresses(name));
    cluster.node(0).enter(|| {
        ensure!(addresses(other.name())? == [IpAddr::from(other.ips().v4), other.ips().v6.into()]);
        ensure!(addresses("unknown")?.is_empty());
        Ok(())
    })
}

fn a_restored_etcd_and_a_rotated_token(
    cluster: &Cluster,
    api: &ControlPlane,
    follower: &Follower,
) -> Result<()> {
    let snapshot = cluster.scratch_dir()?.join("etcd");
    api.etcd().as_mut().context("no etcd")?.pause()?;
    cluster
        .fabric()
        .run(program("cp")?.arg("-a").arg(api.etcd_dir()).arg(&snapshot))?;
    api.etcd().as_mut().context("no etcd")?.resume()?;

    // Enough writes that the restored etcd stays behind the version that the follower has seen.
    for octet in 2..=100 {
        move_to(api, "web", &format!("10.244.0.{octet}"))?;
    }
    create(api, "lost", "10.244.1.1")?;
    follower.sees("lost", Some("10.244.1.1"))?;

    *api.api_server() = None;
    *api.etcd() = None;
    fs::remove_dir_all(api.etcd_dir())?;
    fs::rename(snapshot, api.etcd_dir())?;
    let token_file = api.proxy_kubeconfig().with_extension("token");
    let accepted = token_file.with_file_name("tokens.csv");
    fs::write(
        &accepted,
        fs::read_to_string(&accepted)?.replace(&fs::read_to_string(&token_file)?, "rotated"),
    )?;
    api.start_etcd()?;
    api.start_api_server(&[])?;

    eventually(|| follower.reports("status 401"))?;
    follower.sees("lost", Some("10.244.1.1"))?;
    fs::write(token_file, "rotated")?;
    follower.sees("lost", None)?;
    follower.sees("web", Some("10.244.0.1"))?;
    move_to(api, "web", "10.244.0.2")?;
    follower.sees("web", Some("10.244.0.2"))
}

fn a_hung_server_is_noticed_within_a_minute(
    _: &Cluster,
    api: &ControlPlane,
    follower: &Follower,
) -> Result<()> {
    // Only an open watch can go silent, and these changes arrive through one.
    for address in ["10.244.0.2", "10.244.0.1"] {
        move_to(api, "web", address)?;
        follower.sees("web", Some(address))?;
    }
    api.api_server()
        .as_mut()
        .context("no API server")?
        .pause()?;
    within(Duration::from_secs(60), || follower.reports("gone silent"))?;
    follower.sees("web", Some("10.244.0.1"))?;
    api.api_server()
        .as_mut()
        .context("no API server")?
        .resume()?;
    eventually(|| move_to(api, "web", "10.244.0.2"))?;
    follower.sees("web", Some("10.244.0.2"))
}

/// A source and a model on the first node, whose first API address is dead.
struct Follower {
    model: Arc<Mutex<Model>>,
    metrics: Arc<Metrics>,
    log: tempfile::NamedTempFile,
    nodes: NodeDirectory,
    runtime: Handle,
}

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

impl Follower {
    fn start(cluster: &Cluster, api: &ControlPlane) -> Result<Self> {
        let cli = Cli::parse_from([
            "ebpf-proxy".into(),
            format!("--hostname-override={}", cluster.node(0).name()),
            format!("--kubeconfig={}", api.proxy_kubeconfig().display()),
            format!("--master=https://127.0.0.1:1,{}", api.url()),
        ]);
        let config = Config::resolve(&cli.flags)?;
        cluster.node(0).enter(|| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let metrics = Metrics::new();
            let mut source = runtime.block_on(source::start(&config, metrics.clone()))?;
            let model = Arc::new(Mutex::new(Model::new(config.node_facts())));
            let weak = Arc::downgrade(&model);
            let log = tempfile::NamedTempFile::new()?;
            let logger = tracing_subscriber::fmt()
                .with_writer(log.reopen()?)
                .finish();
            let follower = Self {
                model,
                metrics,
                log,
                nodes: source.nodes,
                runtime: runtime.handle().clone(),
            };
            std::thread::spawn(move || {
                let _logging = tracing::subscriber::set_default(logger);
                while let (Some(event), Some(model)) =
                    (runtime.block_on(source.events.recv()), weak.upgrade())
                {
                    model.lock().unwrap().apply(event);
                }
            });
            Ok(follower)
        })
    }

    /// Waits until the Service has just this backend, or doesn't exist.
    fn sees(&self, name: &str, backend: Option<&str>) -> Result<()> {
        eventually(|| {
            let model = self.model.lock().unwrap();
            ensure!(
                model.is_synced(),
                "not synced: {:?}",
                self.metrics.api.last_error()
            );
            let plan = plan_of(&model, &ServiceKey::new("default", name));
            let found = plan.map(|plan| {
                plan.ports[0]
                    .backends
                    .iter()
                    .map(|b| b.address.ip().to_string())
                    .collect::<String>()
            });
            ensure!(
                found.as_deref() == backend,
                "{name} has {found:?}, not {backend:?}"
            );
            Ok(())
        })
    }

    fn reports(&self, cause: &str) -> Result<()> {
        let log = fs::read_to_string(&self.log)?;
        ensure!(log.contains(cause), "no {cause:?} in the log:\n{log}");
        Ok(())
    }
}

fn write(api: &ControlPlane, method: &str, path: &str, body: Value) -> Result<()> {
    let (status, answer) = api.request(method, path, &body)?;
    ensure!(status < 300, "{method} {path}: {answer}");
    Ok(())
}

fn create(api: &ControlPlane, name: &str, backend: &str) -> Result<()> {
    write(
        api,
        "POST",
        SERVICES,
        json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}),
    )?;
    let slice = json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"port": 8080}],
        "endpoints": [{"addresses": [backend]}],
    });
    write(api, "POST", SLICES, slice)
}

fn move_to(api: &ControlPlane, name: &str, backend: &str) -> Result<()> {
    write(
        api,
        "PATCH",
        &format!("{SLICES}/{name}"),
        json!({"endpoints": [{"addresses": [backend]}]}),
    )
}
