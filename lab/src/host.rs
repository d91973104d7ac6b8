//! A place to open sockets and run programs: a network namespace and a cgroup.

use std::fs::{self, File};
use std::io::Write;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};

use crate::addresses::Sequence;
use crate::wait::join;
use crate::{Ips, Process, cgroup, program};

/// A node, a pod or a machine outside the cluster. Clones are the same host, and it disappears,
/// with its devices, once the last clone and the last of its sockets are gone.
#[derive(Clone)]
pub struct Host {
    name: String,
    ips: Ips,
    node: Option<String>,
    cgroup: PathBuf,
    network: Arc<Network>,
}

struct Network {
    namespace: File,
    udp_ports: Sequence,
}

impl Host {
    /// Makes a host whose only device is `lo`.
    pub(crate) fn create(name: &str, ips: Ips, node: Option<&str>, cgroup: &Path) -> Result<Self> {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        })?;
        let host = Self {
            name: name.into(),
            ips,
            node: node.map(Into::into),
            cgroup: cgroup.into(),
            network: Arc::new(Network {
                namespace,
                udp_ports: Sequence::new(32768, 60999),
            }),
        };
        host.sysctl(&[
            // A new namespace inherits these from the machine.
            ("ipv4/ip_forward", "0"),
            ("ipv4/conf/all/rp_filter", "1"),
            ("ipv4/conf/default/rp_filter", "1"),
            // IPv6 addresses work at once, and no refusal is lost to the kernel's rate limit.
            ("ipv6/conf/all/accept_dad", "0"),
            ("ipv6/conf/default/accept_dad", "0"),
            ("ipv4/icmp_ratemask", "0"),
            ("ipv6/icmp/ratemask", "\n"),
        ])?;
        Ok(host)
    }

    /// The same network, seen from another cgroup.
    pub(crate) fn alias(&self, name: &str, cgroup: &Path) -> Self {
        Self {
            name: name.into(),
            cgroup: cgroup.into(),
            ..self.clone()
        }
    }

    /// The same host, known by other addresses, which the caller gives it.
    pub fn at(&self, ips: Ips) -> Self {
        Self {
            ips,
            ..self.clone()
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn ips(&self) -> Ips {
        self.ips
    }

    /// The node that it is or runs on, if it is part of the cluster.
    pub fn node_name(&self) -> Option<&str> {
        self.node.as_deref()
    }

    /// A path that `ip` takes after the word `netns`, to move a device here.
    pub fn netns_path(&self) -> String {
        let descriptor = self.network.namespace.as_raw_fd();
        format!("/proc/{}/fd/{descriptor}", process::id())
    }

    /// Runs `job` on this host. The sockets, threads and programs that it makes belong to the
    /// host for good, and can be returned and used from anywhere.
    pub fn enter<T: Send>(&self, job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.network.namespace, CloneFlags::CLONE_NEWNET)?;
            cgroup::join(&self.cgroup)?;
            job()
        })
    }

    /// Runs a command to its end and returns its output. It fails unless the command succeeds.
    pub fn run(&self, command: &mut Command) -> Result<String> {
        self.feed(command, "")
    }

    /// Runs `ip` commands, one a line, such as `route add blackhole 10.0.0.0/8`.
    pub fn ip(&self, commands: &str) -> Result<String> {
        self.feed(program("ip")?.args(["-batch", "-"]), commands)
    }

    /// Runs an nftables script.
    pub fn nft(&self, script: &str) -> Result<String> {
        self.feed(program("nft")?.args(["-f", "-"]), script)
    }

    /// Like [`Self::run`], with `input` as the standard input.
    pub fn feed(&self, command: &mut Command, input: &str) -> Result<String> {
        let output = self.enter(|| {
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()?;
            let mut stdin = child.stdin.take().context("no standard input")?;
            thread::scope(|scope| {
                // A command that stops reading explains itself through its status.
                scope.spawn(move || stdin.write_all(input.as_bytes()));
                Ok(child.wait_with_output()?)
            })
        });
        let output = output.with_context(|| format!("running {command:?} on {self}"))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.success(),
            "{command:?} on {self} ended with {}: {}{stdout}{input}",
            output.status,
            String::from_utf8_lossy(&output.stderr),
        );
        Ok(stdout.into_owned())
    }

    /// Starts a command in the background, with its output added to the file `log`.
    pub fn spawn(&self, command: &mut Command, log: &Path) -> Result<Process> {
        let file = File::options().create(true).append(true).open(log)?;
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file);
        let child = self
            .enter(|| Ok(command.spawn()?))
            .with_context(|| format!("starting {:?} on {self}", command.get_program()))?;
        Ok(Process {
            child,
            log: log.into(),
        })
    }

    /// Writes settings by their path under `/proc/sys/net`, such as `("ipv4/ip_forward", "1")`.
    /// Outside the first network namespace, only that namespace's own can be written.
    pub fn sysctl(&self, settings: &[(&str, &str)]) -> Result<()> {
        self.enter(|| {
            settings.iter().try_for_each(|(name, value)| {
                fs::write(format!("/proc/sys/net/{name}"), value)
                    .with_context(|| format!("setting net/{name} on {self}"))
            })
        })
    }

    /// Sends this host's packets for `destinations` to `gateway`, as a load balancer or a BGP
    /// route would. It replaces any earlier choice.
    pub fn route(
        &self,
        destinations: impl IntoIterator<Item = IpAddr>,
        gateway: &Host,
    ) -> Result<()> {
        let routes = destinations.into_iter().map(|ip| {
            let via = gateway.ips.of(crate::Family::of(ip));
            format!("route replace {ip} via {via}\n")
        });
        self.ip(&routes.collect::<String>()).map(drop)
    }

    /// A source port that no recent probe has used. The kernel picks at random, and a port that
    /// came up twice would continue an old UDP flow where a new one was meant.
    pub(crate) fn next_udp_port(&self) -> u16 {
        self.network.udp_ports.next()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node_name().filter(|node| *node != self.name) {
            Some(node) => write!(f, "{} ({} on {node})", self.name, self.ips.v4),
            None => write!(f, "{} ({})", self.name, self.ips.v4),
        }
    }
}

/// Namespaces and cgroups are changed only on threads that end with the job.
fn on_own_thread<T: Send>(job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| join(scope.spawn(job)))
}
