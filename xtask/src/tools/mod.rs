//! Other people's programs that the tests run, and where missing ones come from.

pub mod apt;
pub mod catalog;
mod download;
mod https;
mod release;

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, panic, thread};

use anyhow::{Context, Result};
use toolchain::process::is_executable;

use self::release::{COREDNS, HELM, KUBERNETES, KUBERNETES_WORKLOADS, PROMETHEUS, Release};

pub struct Tool {
    program: &'static str,
    source: Source,
}

enum Source {
    Debian { package: &'static str },
    Release(&'static Release),
}

/// What any lab needs.
pub const NETWORK: &[Tool] = &[
    debian("bpftool", "bpftool"),
    debian("conntrack", "conntrack"),
    debian("curl", "curl"),
    debian("dig", "bind9-dnsutils"),
    debian("ethtool", "ethtool"),
    debian("ip", "iproute2"),
    debian("iperf3", "iperf3"),
    debian("iptables", "iptables"),
    debian("nft", "nftables"),
    debian("nginx", "nginx-light"),
];

/// What a lab with a control plane needs besides.
pub const CLUSTER: &[Tool] = &[
    debian("etcd", "etcd-server"),
    released("coredns", &COREDNS),
    released("kube-apiserver", &KUBERNETES),
    released("kube-proxy", &KUBERNETES),
    released("kubectl", &KUBERNETES),
];

/// The benchmark's servers and load generators.
pub const LOADS: &[Tool] = &[
    debian("dnsperf", "dnsperf"),
    debian("redis-benchmark", "redis-tools"),
    debian("redis-server", "redis-server"),
    debian("wrk", "wrk"),
];

/// What the tests of the API client need besides: proxies, and an old server.
pub const API_CLIENT: &[Tool] = &[
    debian("microsocks", "microsocks"),
    debian("socat", "socat"),
    debian("tinyproxy", "tinyproxy-bin"),
    released("kube-apiserver-1.29", &release::API_SERVER_1_29),
];

/// The other old servers, for a full run.
pub const API_CLIENT_FULL: &[Tool] = &[
    released("kube-apiserver-1.21", &release::API_SERVER_1_21),
    released("kube-apiserver-1.32", &release::API_SERVER_1_32),
];

/// What turns a DaemonSet into running pods.
pub const WORKLOADS: &[Tool] = &[
    released("kube-controller-manager", &KUBERNETES_WORKLOADS),
    released("kube-scheduler", &KUBERNETES_WORKLOADS),
    released("kubelet", &KUBERNETES_WORKLOADS),
];

/// What the pods of Kubernetes' own tests run besides.
pub const PODS: &[Tool] = &[
    debian("nc.openbsd", "netcat-openbsd"),
    debian("wget", "wget"),
];

/// What checks the files in `deploy/`.
pub const DEPLOY: &[Tool] = &[
    released("helm", &HELM),
    released("prometheus", &PROMETHEUS),
    released("promtool", &PROMETHEUS),
];

/// What prepares a guest's kernel.
pub const GUEST: &[Tool] = &[
    debian("cpio", "cpio"),
    debian("depmod", "kmod"),
    debian("unxz", "xz-utils"),
];

/// What the tests that run only in a guest need besides.
pub const IN_GUEST: &[Tool] = &[debian("ipset", "ipset"), debian("wg", "wireguard-tools")];

const fn debian(program: &'static str, package: &'static str) -> Tool {
    let source = Source::Debian { package };
    Tool { program, source }
}

const fn released(program: &'static str, release: &'static Release) -> Tool {
    let source = Source::Release(release);
    Tool { program, source }
}

/// Fetches the missing tools, and returns a `PATH` that has all of them.
pub fn provide(needs: &[&[Tool]]) -> Result<OsString> {
    let mut dirs = usual_dirs();
    let tools = || needs.iter().copied().flatten();

    let packages: Vec<_> = tools()
        .filter(|tool| !tool.is_in(&dirs))
        .filter_map(|tool| match tool.source {
            Source::Debian { package } => Some(package),
            Source::Release(_) => None,
        })
        .collect();
    if !packages.is_empty() {
        apt::install(&packages)?;
    }

    for tool in tools() {
        if let Source::Release(release) = tool.source
            && !tool.is_in(&dirs)
        {
            let dir = release
                .fetch()
                .with_context(|| format!("{} is not on PATH", tool.program))?;
            dirs.push(dir);
        }
        anyhow::ensure!(
            tool.is_in(&dirs),
            "{} is still missing after its package was installed: put it on PATH",
            tool.program
        );
    }
    Ok(env::join_paths(dirs)?)
}

/// Runs `wait`, such as a download, while `work` keeps the processors busy.
pub fn overlap<A: Send, B>(
    wait: impl FnOnce() -> Result<A> + Send,
    work: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let waiting = scope.spawn(wait);
        let worked = work();
        let waited = waiting.join().unwrap_or_else(|e| panic::resume_unwind(e));
        Ok((waited?, worked?))
    })
}

/// What the user already has comes before anything fetched.
fn usual_dirs() -> Vec<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty());
    let mut dirs = Vec::from_iter(assets.and_then(|dir| std::path::absolute(dir).ok()));
    dirs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    // `sudo -E` keeps a user's PATH, which often lacks these.
    dirs.extend(["/usr/sbin", "/sbin"].map(PathBuf::from));
    dirs
}

impl Tool {
    fn is_in(&self, dirs: &[PathBuf]) -> bool {
        dirs.iter()
            .any(|dir| is_executable(&dir.join(self.program)))
    }
}
