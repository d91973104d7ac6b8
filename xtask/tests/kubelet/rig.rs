//! A lab control plane whose only node is a guest with a real kubelet.

use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::addresses::GATEWAY;
use lab::{Cluster, Cni, Config, Process, Proxy, program};
use serde_json::json;
use tempfile::TempDir;

/// Every step waits for an emulated machine.
pub const PATIENCE: Duration = Duration::from_secs(300);
pub const POD_CIDR: &str = "10.244.0.0/24";
pub const NODE_IP: Ipv4Addr = Ipv4Addr::from_bits(GATEWAY.v4.to_bits() + 200);

pub struct Rig {
    processes: Vec<Process>,
    pub cluster: Cluster,
    /// Outside `/run`, which the guest replaces with its own.
    shared: TempDir,
    home: PathBuf,
}

pub fn announce(text: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("  {:4} s  {text}", START.elapsed().as_secs());
}

fn beside_tests(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/kubelet")
        .join(name)
}

impl Rig {
    pub fn start() -> Result<Self> {
        let cluster = Cluster::start(Config {
            zones: vec!["unused".to_owned()],
            ..Config::new(Cni::Routed, Proxy::None)
        })?;
        cluster.delete(&cluster.node(0).object())?;
        // For `kubectl logs`: nothing resolves the node's name.
        let by_address = ["--kubelet-preferred-address-types=InternalIP"];
        cluster.control_plane()?.start_api_server(&by_address)?;

        let mut rig = Self {
            processes: Vec::new(),
            home: cluster.scratch_dir()?,
            cluster,
            shared: tempfile::tempdir()?,
        };
        symlink(beside_tests("../../../deploy"), rig.home.join("deploy"))?;
        rig.start_guest()?;
        rig.start_controllers()?;
        rig.write_kubeadm_config_map()?;
        Ok(rig)
    }

    /// Runs `script` as an administrator would, in a folder that has the checkout's `deploy`.
    /// Returns all that it prints.
    pub fn shell(&self, script: &str) -> Result<String> {
        let mut shell = program("sh")?;
        shell
            .args(["-ec", &format!("exec 2>&1\n{script}")])
            .current_dir(&self.home)
            .env("HOME", &self.home)
            .env(
                "KUBECONFIG",
                self.cluster.control_plane()?.admin_kubeconfig(),
            )
            .env("REGISTRY", "localhost")
            .env("TESTS", beside_tests(""));
        let output = self.cluster.fabric().enter(|| Ok(shell.output()?))?;
        let text = String::from_utf8_lossy(&output.stdout);
        ensure!(output.status.success(), "this failed:\n{script}\n\n{text}");
        Ok(text.into())
    }

    /// What helps to explain a failure.
    pub fn report(&self) -> String {
        let guest = self.processes[0].log();
        let lines: Vec<_> = guest.lines().collect();
        let mut report = lines[lines.len().saturating_sub(30)..].join("\n");
        for entry in fs::read_dir(&self.shared).into_iter().flatten().flatten() {
            report += &fs::read_to_string(entry.path().join("console")).unwrap_or_default();
        }
        for query in [
            "kubectl get nodes,pods,events --all-namespaces",
            "kubectl -n kube-system logs daemonset/ebpf-proxy --all-containers --tail=40",
            "kubectl -n kube-system logs daemonset/kube-proxy --tail=20",
        ] {
            report += "\n\n";
            report += &self.shell(query).unwrap_or_else(|error| error.to_string());
        }
        report
    }

    fn administrator(&self, name: &str) -> Result<Command> {
        let mut command = program(name)?;
        command
            .arg("--kubeconfig")
            .arg(self.cluster.control_plane()?.admin_kubeconfig());
        Ok(command)
    }

    fn spawn(&mut self, command: &mut Command) -> Result<()> {
        let log = self.cluster.scratch_dir()?.join("log");
        self.processes
            .push(self.cluster.fabric().spawn(command, &log)?);
        Ok(())
    }

    /// The lab keeps the API server's key and certificate beside the kubeconfigs.
    fn server_file(&self, name: &str) -> Result<PathBuf> {
        Ok(self
            .cluster
            .control_plane()?
            .admin_kubeconfig()
            .with_file_name(name))
    }

    fn start_controllers(&mut self) -> Result<()> {
        let alone = ["--leader-elect=false", "--secure-port=0"];
        self.spawn(self.administrator("kube-scheduler")?.args(alone))?;
        self.spawn(
            self.administrator("kube-controller-manager")?
                .args(alone)
                .arg("--node-monitor-grace-period=10m")
                .arg("--flex-volume-plugin-dir")
                .arg(self.cluster.scratch_dir()?)
                .arg("--root-ca-file")
                .arg(self.server_file("apiserver.crt")?)
                .arg("--service-account-private-key-file")
                .arg(self.server_file("apiserver.key")?),
        )
    }

    fn start_guest(&mut self) -> Result<()> {
        let shared = self.shared.path().to_owned();
        for name in ["apiserver.crt", "admin.token"] {
            fs::copy(self.server_file(name)?, shared.join(name))?;
        }
        let kubeconfig =
            self.kubeconfig(&shared.join("apiserver.crt"), &shared.join("admin.token"))?;
        fs::write(shared.join("kubeconfig"), kubeconfig)?;

        let given = |name| env::var(name).context("run this with `cargo xtask vm --kubelet`");
        let mut guest = Command::new(env!("CARGO_BIN_EXE_xtask"));
        guest
            .env("TMPDIR", self.shared.path())
            .arg("vm")
            .args(given("GUEST_OPTIONS")?.split(' '))
            .args(["--tap", "guest", "--", "env"])
            .arg(format!("NODE_IP={NODE_IP}"))
            .arg(format!("GATEWAY={}", GATEWAY.v4))
            .arg(concat!("VERSION=", env!("CARGO_PKG_VERSION")))
            .arg(format!("POD_CIDR={POD_CIDR}"))
            .arg(format!("KUBECONFIG={}/kubeconfig", shared.display()));
        for name in [
            "CONTAINER_RUNTIME",
            "AGENT_IMAGE",
            "BUSYBOX_IMAGE",
            "KUBE_PROXY_IMAGE",
        ] {
            guest.arg(format!("{name}={}", given(name)?));
        }
        self.cluster
            .fabric()
            .ip("tuntap add guest mode tap\nlink set guest master switch up")?;
        self.spawn(guest.arg("sh").arg(beside_tests("node.sh")))
    }

    fn write_kubeadm_config_map(&self) -> Result<()> {
        let account = Path::new("/var/run/secrets/kubernetes.io/serviceaccount");
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
            "clusterCIDR": POD_CIDR,
        });
        self.cluster.apply(&json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"namespace": "kube-system", "name": "kube-proxy"},
            "data": {
                "config.conf": config.to_string(),
                "kubeconfig.conf": self.kubeconfig(&account.join("ca.crt"), &account.join("token"))?,
            },
        }))
    }

    fn kubeconfig(&self, authority: &Path, token: &Path) -> Result<String> {
        let server = self.cluster.control_plane()?.url();
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "default",
            "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
            "clusters": [{"name": "default", "cluster": {"server": server, "certificate-authority": authority}}],
            "users": [{"name": "default", "user": {"tokenFile": token}}],
        });
        Ok(config.to_string())
    }
}
