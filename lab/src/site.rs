//! The network, folders and cgroup that a cluster's nodes share.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::addresses::{GATEWAY, Sequence};
use crate::{Cni, Config, Host, Source, Targets};
use crate::{cgroup, cni, seal};

pub(crate) struct Site {
    pub(crate) cni: Cni,
    pub(crate) fabric: Host,
    pub(crate) cgroup: PathBuf,
    pub(crate) unhooked_cgroup: PathBuf,
    pub(crate) dir: PathBuf,
    pub(crate) logs: PathBuf,
    pub(crate) pins: PathBuf,
    pub(crate) source_flag: String,
    pub(crate) marker_targets: OnceLock<Targets>,
}

impl Site {
    pub(crate) fn create(config: &Config) -> Result<Self> {
        static CLUSTERS: Sequence = Sequence::new(1, u16::MAX);
        let lab = seal::sealed_cgroup().context("call lab::seal() at the start of main")?;
        let (cni, proxy) = (config.cni.name(), config.launch.proxy.name());
        let name = format!("{}-{cni}-{proxy}", CLUSTERS.next());

        let dir = Path::new("/run/lab").join(&name);
        let pins = Path::new("/sys/fs/bpf").join(&name);
        let logs = env::var_os("EBPF_PROXY_LAB_LOGS")
            .map_or(dir.clone(), |kept| Path::new(&kept).join(&name));
        for directory in [&dir.join("manifests"), &pins, &logs] {
            fs::create_dir_all(directory)
                .with_context(|| format!("creating {}", directory.display()))?;
        }
        let cgroup = cgroup::child(&lab, &name)?;
        let unhooked_cgroup = cgroup::child(&cgroup, "unhooked")?;

        let fabric = Host::create("fabric", GATEWAY, None, &unhooked_cgroup)?;
        cni::set_bridge_netfilter(&fabric, false)?;
        fabric.ip(&format!(
            "link set lo up
             link add switch address 02:00:00:00:00:01 up type bridge mcast_snooping 0
             address add {}/16 dev switch
             address add {}/64 dev switch nodad
             route add blackhole 0.0.0.0/0
             route add blackhole ::/0",
            GATEWAY.v4, GATEWAY.v6
        ))?;
        let source_flag = match config.source {
            Source::Kubernetes => format!("--kubeconfig={}/proxy.kubeconfig", dir.display()),
            Source::Manifests => format!("--manifests={}/manifests", dir.display()),
        };
        Ok(Self {
            cni: config.cni,
            fabric,
            cgroup,
            unhooked_cgroup,
            dir,
            logs,
            pins,
            source_flag,
            marker_targets: OnceLock::new(),
        })
    }

    /// Connects a host's `eth0` to the switch, at a new port called `port`.
    pub(crate) fn plug_in(&self, host: &Host, port: &str) -> Result<()> {
        self.fabric.ip(&format!(
            "link add {port} master switch up type veth peer name eth0 netns {}",
            host.netns_path()
        ))?;
        host.ip(&cni::on_link(host.ips(), GATEWAY))?;
        host.wait_for_link(GATEWAY)
    }
}

impl Drop for Site {
    /// Frees memory for the next cluster. Whatever stays goes with the lab.
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.pins);
        let _ = fs::remove_dir_all(&self.dir);
        let _ = cgroup::remove(&self.cgroup);
    }
}
