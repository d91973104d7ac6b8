//! The proxy under test, and its command line.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::addresses::CLUSTER_CIDRS;
use crate::program;

/// Whether every agent is to have the accelerators on.
pub(crate) fn is_fast_run() -> bool {
    env::var_os("EBPF_PROXY_LAB_FAST").is_some()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// Ours, with the tc path on.
    Ours(SocketLb),
    /// Ours, with the conntrack path alone.
    Conntrack,
    /// The real kube-proxy in nftables mode.
    Nftables,
    /// The real kube-proxy in iptables mode.
    Iptables,
    None,
}

/// The value of `--socket-lb`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketLb {
    All,
    Host,
    Off,
}

impl SocketLb {
    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Host => "host",
            Self::Off => "off",
        }
    }
}

impl Proxy {
    /// The settings that give a pod's TCP to the socket, tc and conntrack path in turn.
    pub const PATHS: [Self; 3] = [
        Self::Ours(SocketLb::All),
        Self::Ours(SocketLb::Off),
        Self::Conntrack,
    ];

    pub fn name(self) -> String {
        match self {
            Self::Ours(mode) => format!("socket_lb_{}", mode.name()),
            Self::Conntrack => "conntrack_only".into(),
            Self::Nftables => "kube_proxy_nftables".into(),
            Self::Iptables => "kube_proxy_iptables".into(),
            Self::None => "no_proxy".into(),
        }
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Ours(_) | Self::Conntrack)
    }

    /// This proxy with extra flags, each written as `--name` or `--name=value`.
    pub fn with_flags(self, flags: &[&str]) -> Launch {
        Launch {
            proxy: self,
            flags: flags.iter().map(ToString::to_string).collect(),
            binary: None,
        }
    }
}

/// How a node runs its proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub proxy: Proxy,
    /// A `--name=value` here replaces the lab's own value for that flag, except for the flags that
    /// keep a proxy off the machine: `--cgroup-root`, `--pin-dir`, `--conntrack-max-per-core` and
    /// `--oom-score-adj`. The only other `--pin-dir` allowed is [`Launch::with_spare_pin_dir`]'s.
    pub flags: Vec<String>,
    /// Another build to run in place of the usual one.
    pub binary: Option<PathBuf>,
}

/// What a proxy's command line says of its node.
pub(crate) struct Placement<'a> {
    pub(crate) node_name: &'a str,
    pub(crate) source_flag: &'a str,
    pub(crate) cgroup_root: &'a Path,
    pub(crate) pin_dir: &'a Path,
}

impl From<Proxy> for Launch {
    fn from(proxy: Proxy) -> Self {
        proxy.with_flags(&[])
    }
}

impl Launch {
    /// With pins in a second folder of the node's own, beside its `pin_dir`, as for a rollback.
    pub fn with_spare_pin_dir(mut self, pin_dir: &Path) -> Self {
        self.flags.push(spare_pin_dir_flag(pin_dir));
        self
    }

    /// The command that runs the proxy on `node`, if there is a proxy.
    pub(crate) fn command(&self, node: &Placement) -> Result<Option<Command>> {
        let mut confining = vec![
            "--conntrack-max-per-core=0".to_owned(),
            "--oom-score-adj=0".to_owned(),
        ];
        let mut defaults = vec![
            node.source_flag.to_owned(),
            format!("--hostname-override={}", node.node_name),
            format!("--cluster-cidr={}", CLUSTER_CIDRS.join(",")),
        ];
        let kube_proxy_flags = |mode| {
            [
                format!("--proxy-mode={mode}"),
                "--iptables-min-sync-period=300ms".into(),
                // For `has_missed_its_zone`.
                "--vmodule=config=4".into(),
            ]
        };
        match self.proxy {
            Proxy::None => return Ok(None),
            Proxy::Nftables => defaults.extend(kube_proxy_flags("nftables")),
            Proxy::Iptables => defaults.extend(kube_proxy_flags("iptables")),
            Proxy::Ours(mode) => defaults.push(format!("--socket-lb={}", mode.name())),
            Proxy::Conntrack => defaults.extend(["--socket-lb=off".into(), "--tc-lb=off".into()]),
        }
        if self.proxy.is_ours() {
            confining.push(format!("--cgroup-root={}", node.cgroup_root.display()));
            confining.push(format!("--pin-dir={}", node.pin_dir.display()));
        }
        if self.proxy.is_ours() && self.binary.is_none() && is_fast_run() {
            defaults.extend(["--fast-path=true".into(), "--xdp=eth0".into()]);
        }
        let spare = spare_pin_dir_flag(node.pin_dir);
        for own in self.flags.iter().filter(|own| **own != spare) {
            if let Some(flag) = confining.iter().find(|flag| name(flag) == name(own)) {
                bail!("the lab always passes {flag}, which keeps the proxy off the machine");
            }
        }
        confining.retain(|flag| !self.sets(flag));
        defaults.retain(|flag| !self.sets(flag));

        let mut command = match &self.binary {
            Some(binary) => Command::new(binary),
            None if self.proxy.is_ours() => Command::new(our_binary()?),
            None => program("kube-proxy")?,
        };
        command.args(confining).args(defaults).args(&self.flags);
        Ok(Some(command))
    }

    fn sets(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| name(own) == name(flag))
    }
}

fn name(flag: &str) -> &str {
    flag.split_once('=').map_or(flag, |(name, _)| name)
}

fn spare_pin_dir_flag(pin_dir: &Path) -> String {
    format!("--pin-dir={}-spare", pin_dir.display())
}

/// kube-proxy 1.34 can hear of its Node before its proxier listens. It then ignores zone hints for
/// as long as it runs.
pub(crate) fn has_missed_its_zone(log: &str) -> bool {
    log.rsplit_once("\"Version info\"").is_some_and(|(_, run)| {
        run.starts_with(" version=\"v1.34.") && !run.contains("OnTopologyChange")
    })
}

/// `$EBPF_PROXY_BIN`, or else the workspace's release build. Cargo starts tests in their crate's
/// folder, so a relative path is taken from the workspace's.
pub(crate) fn our_binary() -> Result<PathBuf> {
    let chosen = env::var_os("EBPF_PROXY_BIN").unwrap_or("target/release/ebpf-proxy".into());
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .with_file_name("")
        .join(chosen);
    ensure!(
        path.is_file(),
        "{} does not exist: run `cargo xtask build`, or set EBPF_PROXY_BIN",
        path.display()
    );
    Ok(path)
}
