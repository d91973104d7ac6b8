//! A Kubernetes node: its pods and its proxy.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::addresses::{self, Sequence};
use crate::process::read_log;
use crate::proxy::Placement;
use crate::site::Site;
use crate::{BACKEND_PORT, Backend, Cni, Host, Launch, Outcome, Process, Proxy, Targets};
use crate::{cgroup, cni, eventually, lock, program, proxy};

/// Like a hardened node, this drops whatever conntrack can't place in a connection. A proxy that
/// shows netfilter only one direction of a flow fails here.
const FIREWALL: &str = "table inet firewall {
    chain input { type filter hook input priority filter; ct state invalid counter drop; }
    chain forward { type filter hook forward priority filter; ct state invalid counter drop; }
    chain output { type filter hook output priority filter; ct state invalid counter drop; }
}\n";

/// As a [`Host`], a node stands for its own processes, such as the kubelet.
pub struct Node {
    host: Host,
    index: u8,
    zone: String,
    pub(crate) site: Arc<Site>,
    cgroup_root: PathBuf,
    pods_cgroup: PathBuf,
    pin_dir: PathBuf,
    pod_numbers: Sequence,
    host_ports: Sequence,
    launch: Mutex<Launch>,
    proxy: Mutex<Option<Process>>,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub(crate) fn create(site: &Arc<Site>, index: u8, nodes: u8, zone: &str) -> Result<Self> {
        let name = format!("node-{index}");
        let cgroup_root = cgroup::child(&site.cgroup, &name)?;
        let system = cgroup::child(&cgroup_root, "system")?;
        let host = Host::create(&name, addresses::node(index), Some(&name), &system)?;
        host.sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")])?;
        site.plug_in(&host, &name)?;
        site.cni.set_up_node(&host, index, nodes)?;
        host.nft(FIREWALL)?;
        // For the API server's answers to pods. The fabric still forwards nothing.
        site.fabric.ip(&cni::routes_to_pods(index))?;
        Ok(Self {
            host,
            index,
            zone: zone.into(),
            site: site.clone(),
            pods_cgroup: cgroup::child(&cgroup_root, "pods")?,
            cgroup_root,
            pin_dir: site.pins.join(name),
            pod_numbers: Sequence::new(2, 65000),
            host_ports: Sequence::new(20000, 29999),
            launch: Mutex::new(Proxy::None.into()),
            proxy: Mutex::default(),
        })
    }

    pub fn zone(&self) -> &str {
        &self.zone
    }

    pub fn pod_cidrs(&self) -> [String; 2] {
        addresses::pod_cidrs(self.index)
    }

    /// The Node object, as a kubelet would register it.
    pub fn object(&self) -> Value {
        let addresses = self.ips().both();
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name(), "labels": {
                "kubernetes.io/hostname": self.name(),
                "topology.kubernetes.io/zone": self.zone,
            }},
            "spec": {"podCIDR": self.pod_cidrs()[0], "podCIDRs": self.pod_cidrs()},
            "status": {"addresses": addresses.map(|ip| json!({"type": "InternalIP", "address": ip}))},
        })
    }

    /// A new pod. Once the cluster has settled for the first time, this also waits until the
    /// node's proxy, if it is running, serves the pod.
    pub fn pod(&self, name: &str) -> Result<Host> {
        self.served(self.pod_nowait(name)?)
    }

    /// A new pod whose veth the proxy may not have noticed yet.
    pub fn pod_nowait(&self, name: &str) -> Result<Host> {
        self.add_pod(name, &self.pods_cgroup)
    }

    /// A pod whose sockets no cgroup hook sees, as under gVisor or Kata.
    pub fn unhooked_pod(&self, name: &str) -> Result<Host> {
        self.served(self.add_pod(name, &self.site.unhooked_cgroup)?)
    }

    /// A machine behind `pod`, which routes and masquerades for it as a VPN or VM pod does.
    pub fn guest_behind(&self, pod: &Host, name: &str) -> Result<Host> {
        Self::add_behind(pod, name, &self.site.unhooked_cgroup)
    }

    /// A container nested in `pod`, as Docker in Docker makes one. Unlike a guest's, its sockets are
    /// in the pod's cgroup.
    pub fn container_in(&self, pod: &Host, name: &str) -> Result<Host> {
        Self::add_behind(pod, name, &self.pods_cgroup)
    }

    fn add_behind(pod: &Host, name: &str, cgroup: &Path) -> Result<Host> {
        let (gateway, ips) = (addresses::guest(1), addresses::guest(2));
        let guest = Host::create(name, ips, None, cgroup)?;
        pod.sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")])?;
        pod.ip(&format!(
            "link add guest up type veth peer name eth0 netns {}
             address add {}/16 dev guest
             address add {}/64 dev guest nodad",
            guest.netns_path(),
            gateway.v4,
            gateway.v6
        ))?;
        pod.nft(
            "table inet guest {
                chain out { type nat hook postrouting priority srcnat; iifname guest masquerade; }
            }",
        )?;
        guest.ip(&cni::on_link(ips, gateway))?;
        guest.wait_for_link(gateway)?;
        Ok(guest)
    }

    /// A pod with no device yet, for a real CNI plugin to connect. [`Host::at`] names its addresses.
    pub fn sandbox(&self, name: &str) -> Result<Host> {
        let none = addresses::pod(self.index, 0);
        Host::create(name, none, Some(self.name()), &self.pods_cgroup)
    }

    /// A pod that shares the node's network.
    pub fn host_network_pod(&self, name: &str) -> Host {
        self.alias(name, &self.pods_cgroup)
    }

    /// A new pod that answers on [`BACKEND_PORT`].
    pub fn backend(&self, name: &str) -> Result<Backend> {
        self.pod(name)?.serve(name, BACKEND_PORT)
    }

    /// A host-network pod that answers on a port of its own.
    pub fn host_network_backend(&self, name: &str) -> Result<Backend> {
        self.host_network_pod(name).serve(name, self.free_port())
    }

    /// A port of the node that no other caller gets.
    pub fn free_port(&self) -> u16 {
        self.host_ports.next()
    }

    /// The name of the node's end of a pod's veth.
    pub fn veth_of(&self, pod: &Host) -> String {
        format!("veth{}", pod.ips().v4.to_bits() & 0xffff)
    }

    fn add_pod(&self, name: &str, cgroup: &Path) -> Result<Host> {
        let ips = addresses::pod(self.index, self.pod_numbers.next());
        let pod = Host::create(name, ips, Some(self.name()), cgroup)?;
        self.site
            .cni
            .add_pod(self, self.index, &pod, &self.veth_of(&pod))?;
        Ok(pod)
    }

    fn served(&self, pod: Host) -> Result<Host> {
        pod.wait_for_link(self.ips())?;
        if let Some(targets) = self.site.marker_targets.get() {
            self.wait_until_served(&pod, targets)
                .and_then(|()| self.wait_until_device_is_known(&pod))
                .context("the proxy does not serve a new pod")?;
        }
        Ok(pod)
    }

    /// Waits until `client` gets answers from `targets`, unless the node's proxy was stopped.
    pub(crate) fn wait_until_served(&self, client: &Host, targets: &Targets) -> Result<()> {
        for target in targets {
            // Short at first, since a miss may be silent, and longer in case the machine is busy.
            let mut timeout = Duration::from_millis(4);
            eventually(|| {
                match self.proxy().as_mut().map(|proxy| proxy.check_running()) {
                    None => return Ok(Ok(())),
                    Some(Ok(())) => {}
                    Some(exited) => return Ok(exited),
                }
                timeout = (timeout * 5 / 4).min(Duration::from_millis(250));
                match client.probe(target, timeout)? {
                    Outcome::Answered(_) => Ok(Ok(())),
                    outcome => bail!("{client} to {target}: {outcome}"),
                }
            })??;
        }
        Ok(())
    }

    /// The uplink is a veth, whose far end takes XDP's frames only with GRO on.
    pub fn set_switch_gro(&self, is_on: bool) -> Result<()> {
        let setting = ["-K", self.name(), "gro", if is_on { "on" } else { "off" }];
        (self.site.fabric.run(program("ethtool")?.args(setting))).map(drop)
    }

    /// Cuts the node off in silence, as a power cut looks to the others. Its link stays up.
    pub fn unplug(&self) -> Result<()> {
        let command = format!("link set {} nomaster", self.name());
        self.site.fabric.ip(&command).map(drop)
    }

    pub fn plug_in(&self) -> Result<()> {
        let command = format!("link set {} master switch", self.name());
        self.site.fabric.ip(&command).map(drop)
    }

    /// Removes every nftables and iptables rule but the lab's own, as a firewall reload does.
    pub fn flush_rules(&self) -> Result<()> {
        let cni = match self.site.cni {
            Cni::Vxlan => cni::masquerade_rules(self.index),
            _ => String::new(),
        };
        self.nft(&format!("flush ruleset\n{FIREWALL}{cni}"))
            .map(drop)
    }

    /// The cgroup above all of the node's processes and pods: the agent's `--cgroup-root`.
    pub fn cgroup_root(&self) -> &Path {
        &self.cgroup_root
    }

    /// The agent's `--pin-dir`.
    pub fn pin_dir(&self) -> &Path {
        &self.pin_dir
    }

    /// The command that runs `launch` on this node, if it has a proxy.
    pub fn proxy_command(&self, launch: &Launch) -> Result<Option<Command>> {
        launch.command(&Placement {
            node_name: self.name(),
            source_flag: &self.site.source_flag,
            cgroup_root: &self.cgroup_root,
            pin_dir: &self.pin_dir,
        })
    }

    /// Starts a proxy without waiting for it. [`Cluster::settle`](crate::Cluster::settle) waits.
    pub fn start_proxy(&self, launch: impl Into<Launch>) -> Result<()> {
        let launch = launch.into();
        let mut proxy = self.proxy();
        ensure!(proxy.is_none(), "{} already runs a proxy", self.name());
        if let Some(mut command) = self.proxy_command(&launch)? {
            *proxy = Some(self.spawn(&mut command, &self.proxy_log_path())?);
        }
        *lock(&self.launch) = launch;
        Ok(())
    }

    /// How the proxy was last started.
    pub fn launch(&self) -> Launch {
        lock(&self.launch).clone()
    }

    /// Sends the proxy SIGTERM and waits for it to exit.
    pub fn stop_proxy(&self) -> Result<()> {
        let proxy = self.proxy().take();
        proxy.map(Process::stop).transpose().map(drop)
    }

    /// Sends the proxy SIGKILL.
    pub fn kill_proxy(&self) {
        *self.proxy() = None;
    }

    /// Kills the proxy, if it is running, and starts it as it was last started.
    pub fn restart_proxy(&self) -> Result<()> {
        self.kill_proxy();
        self.start_proxy(self.launch())
    }

    /// The running proxy, to pause it or read its id.
    pub fn proxy(&self) -> MutexGuard<'_, Option<Process>> {
        lock(&self.proxy)
    }

    /// All that this node's proxies have logged, across restarts.
    pub fn proxy_log(&self) -> String {
        read_log(&self.proxy_log_path())
    }

    pub(crate) fn proxy_log_path(&self) -> PathBuf {
        self.site.logs.join(format!("{}.log", self.name()))
    }

    /// `ebpf-proxy`, confined to this node. Add a subcommand, and give it to [`Host::run`].
    pub fn cli(&self) -> Result<Command> {
        let mut command = Command::new(proxy::our_binary()?);
        command.arg("--pin-dir").arg(&self.pin_dir);
        command.arg("--cgroup-root").arg(&self.cgroup_root);
        Ok(command)
    }
}
