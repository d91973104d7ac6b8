//! The procedure of `docs/ipvs.md`: from the real kube-proxy in IPVS mode to the agent, and back.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{at_each_system_call, from_cluster, from_outside, outsider};
use lab::{Backend, Cluster, Host, Kind, Launch, Node, Policy, Proxy, Spec, Targets, program};

use crate::api::Api;
use crate::held::{Held, under_steady_load};
use crate::testbed::{OURS, patiently, run, without_proxies};

const MANUAL: &str = include_str!("../../../docs/ipvs.md");
/// With long timeouts, since a held flow is idle while a proxy starts under emulation.
const FLAGS: [&str; 5] = [
    "--proxy-mode=ipvs",
    "--conntrack-udp-timeout=1h",
    "--conntrack-udp-timeout-stream=1h",
    "--ipvs-udp-timeout=1h",
    "--ipvs-tcp-timeout=1h",
];
const PORT_RANGE: &str = "ipv4/ip_local_port_range";

pub fn there_and_back() -> Result<()> {
    let cluster = without_proxies(2)?;
    migrate(&cluster).with_context(|| cluster.log_tails())
}

fn migrate(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (near, far) = (node.backend("near")?, c.node(1).backend("far")?);
    let on_node = node.host_network_backend("on-node")?;
    let service = |name, policy, backends: &[&Backend]| {
        c.service_nowait(name, |s| {
            let s = s.kind(Kind::LoadBalancer).external_policy(policy);
            s.backends(backends.iter().copied())
        })
    };
    let web = service("web", Policy::Cluster, &[&near, &far])?;
    let local = service("local", Policy::Local, &[&near])?;
    let host = service("host", Policy::Cluster, &[&on_node])?;
    let doomed = service("doomed", Policy::Cluster, &[&far])?;
    let (pod, outside) = (node.pod("client")?, outsider(c, &web)?);
    for other in [&local, &host, &doomed] {
        outside.route(other.balancer_ips.clone(), node)?;
    }
    let ways = |service: &Spec| {
        [
            (pod.clone(), from_cluster(c, service)),
            (Host::clone(node), from_cluster(c, service)),
            (outside.clone(), from_outside(c, service)),
        ]
    };
    let mut held_ways = ways(&web).to_vec();
    held_ways.extend([
        (outside.clone(), from_outside(c, &local)),
        (Host::clone(&near), local.cluster_ip(80)),
        (pod.clone(), host.cluster_ip(80)),
        (Host::clone(node), host.cluster_ip(80)),
    ]);

    let api = Api::start(c)?;
    let mut manual = Manual::new(node);
    start_kube_proxy(node, &api)?;
    let mut held = Held::open(&held_ways)?;
    Held::open(&ways(&doomed))?;
    let crowded = Crowded::open(node, &local)?;

    let doomed = under_steady_load(&ways(&web), || {
        let finding = manual.check()?;
        ensure!(
            finding.contains("WARN") && finding.contains("leave-ipvs"),
            "{finding}"
        );
        let refusal = node.run(node.cli()?.arg("leave-ipvs"));
        ensure!(refusal.is_err(), "IPVS was emptied with no agent to serve");
        take_over(c, node)?;
        crowded.new_connections_work()?;
        let gone = Spec::clone(&doomed);
        drop(doomed);
        patiently(|| {
            ensure!(!node.run(node.cli()?.arg("services"))?.contains("doomed"));
            Ok(())
        })?;
        // Only IPVS serves it now.
        Held::open(&ways(&gone))?;
        held.work()?;

        // The first run is killed once IPVS is empty, and the second finishes.
        let command = manual.next("ebpf-proxy leave-ipvs")?;
        let mut was_stopped = false;
        let killed = at_each_system_call(node, &command, |call| {
            held.one_works(call)?;
            was_stopped = call % 16 == 0 && virtual_servers()? == 0;
            ensure!(!was_stopped, "stopped");
            Ok(())
        });
        killed.or_else(|error| was_stopped.then_some(0).ok_or(error))?;
        ensure!(was_stopped, "leave-ipvs ended too soon to be killed");
        held.work()?;
        at_each_system_call(node, &command, |call| held.one_works(call))?;
        held.work()?;

        // It reports an error though it removes its rules, so those are checked instead.
        let mut command = manual.next("kube-proxy --cleanup")?;
        node.enter(|| Ok(command.output()?))?;
        Ok(gone)
    })?;
    held.work()?;
    for (client, targets) in ways(&doomed) {
        client.cannot_reach(targets)?;
    }
    for (list, leftover) in [
        ("ip link", "kube-ipvs0"),
        ("nft list tables", "ebpf-proxy-ipvs"),
        ("iptables-save", "KUBE"),
        ("ip6tables-save", "KUBE"),
        ("conntrack -L", "zone"),
    ] {
        let listing = run(node, list)?;
        ensure!(!listing.contains(leftover), "`{list}` shows {listing}");
    }
    ensure!(
        node.enter(virtual_servers)? == 0,
        "IPVS has virtual servers"
    );

    // A route stays only while it is needed, and no new socket needs one.
    let mut later = Held::open(&held_ways)?;
    held.close_those_to(&host.cluster_ip(80))?;
    let finding = manual.check()?;
    ensure!(
        finding.contains("WARN") && finding.contains("local routes"),
        "{finding}"
    );
    node.run(&mut manual.next("ebpf-proxy leave-ipvs")?)?;
    let routes = kept_routes(node)?;
    let has_route = |targets: Targets| {
        Vec::from_iter(
            targets
                .iter()
                .map(|to| routes.contains(&format!(" {} ", to.address.ip()))),
        )
    };
    ensure!(
        has_route(web.cluster_ip(80)) == [true; 4] && has_route(host.cluster_ip(80)) == [false; 4],
        "{routes}"
    );
    held.work()?;
    later.work()?;

    under_steady_load(&ways(&web), || {
        // IPVS takes a direct connection's replies for its own if the client's port is the same.
        // The page states that limit for the socket path, and here it mustn't strike by chance.
        for client in [&pod, &**node] {
            client.sysctl(&[(PORT_RANGE, "61000 65000")])?;
        }
        node.stop_proxy()?;
        start_kube_proxy(node, &api)?;
        let command = manual.next("ebpf-proxy cleanup")?;
        at_each_system_call(node, &command, |call| later.udp_works(call)).map(drop)
    })?;
    held.work()?;
    later.work()?;
    ensure!(node.attachments()?.is_empty() && kept_routes(node)?.is_empty());
    ensure!(!node.nft("list tables")?.contains("ebpf-proxy"));
    let _through_ipvs = Held::open(&held_ways)?;
    let connections = run(node, "cat /proc/net/ip_vs_conn")?;
    ensure!(connections.contains("TCP"), "IPVS does not serve");
    manual.finish()
}

fn virtual_servers() -> Result<usize> {
    let listing = std::fs::read_to_string("/proc/thread-self/net/ip_vs")?;
    Ok(listing
        .lines()
        .filter(|line| line.starts_with("TCP"))
        .count())
}

fn kept_routes(node: &Node) -> Result<String> {
    Ok(run(node, "ip route show table local proto 235")?
        + &run(node, "ip -6 route show table local proto 235")?)
}

fn start_kube_proxy(node: &Node, api: &Api) -> Result<()> {
    let master = format!("--master={}", api.url);
    // A sync runs many programs, which is slow under emulation.
    let flags = [&FLAGS[..], &["--ipvs-sync-period=1h", &master]].concat();
    node.start_proxy(Launch {
        binary: Some(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/guests/kube-proxy.sh")),
        ..Proxy::Iptables.with_flags(&flags)
    })?;
    for family in ["IPv4", "IPv6"] {
        let synced =
            format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{family}\"}}");
        patiently(|| {
            if let Err(exited) = node.running_proxy() {
                return Ok(Err(exited));
            }
            ensure!(node.metric(&synced)? > 0.0, "kube-proxy has not synced");
            Ok(Ok(()))
        })??;
    }
    Ok(())
}

/// The agent starts beside kube-proxy, which holds the health port until it stops.
fn take_over(c: &Cluster, node: &Node) -> Result<()> {
    let command = node.proxy_command(&OURS.with_flags(&FLAGS))?;
    let log = c.scratch_dir()?.join("log");
    let agent = node.spawn(&mut command.context("no agent to start")?, &log)?;
    let has_synced = || {
        ensure!(agent.log().contains("serving services"), "{}", agent.log());
        Ok(())
    };
    patiently(has_synced)?;
    node.stop_proxy()?;
    *node.proxy() = Some(agent);
    patiently(|| node.wait_until_ready())
}

/// The page's commands, which must be the ones that are run, in the same order.
struct Manual<'a> {
    node: &'a Node,
    lines: Box<dyn Iterator<Item = &'static str>>,
}

impl<'a> Manual<'a> {
    fn new(node: &'a Node) -> Self {
        let blocks = MANUAL.split("```sh\n").skip(1);
        let lines = blocks.flat_map(|block| {
            block
                .lines()
                .map(str::trim)
                .take_while(|line| *line != "```")
        });
        Self {
            node,
            lines: Box::new(lines),
        }
    }

    fn next(&mut self, line: &str) -> Result<Command> {
        println!("$ {line}");
        let written = self.lines.next();
        ensure!(
            written == Some(line),
            "the page has {written:?} for `{line}`"
        );
        let (name, argument) = line.split_once(' ').context("no argument")?;
        let mut command = match name {
            "ebpf-proxy" => self.node.cli()?,
            _ => program(name)?,
        };
        command.arg(argument);
        Ok(command)
    }

    /// What `check` says of IPVS, with its remedy.
    fn check(&mut self) -> Result<String> {
        let mut command = self.next("ebpf-proxy check")?;
        let report = self.node.enter(|| Ok(command.output()?))?.stdout;
        let report = String::from_utf8(report)?;
        let lines = report
            .lines()
            .skip_while(|line| !line.starts_with("kube-ipvs0"));
        Ok(lines.take(2).collect())
    }

    fn finish(mut self) -> Result<()> {
        let left = self.lines.next();
        ensure!(left.is_none(), "the page's {left:?} was not run");
        Ok(())
    }
}

/// A pod with two ports, of which a connection through IPVS has one. On the socket path, a new
/// connection could take that port too, and IPVS would then translate its replies.
struct Crowded {
    ways: [(Host, Targets); 1],
    held: Held,
}

impl Crowded {
    fn open(node: &Node, service: &Spec) -> Result<Self> {
        let pod = node.pod("crowded")?;
        pod.sysctl(&[(PORT_RANGE, "40000 40001")])?;
        let ways = [(pod, service.cluster_ip(80).tcp())];
        let held = Held::open(&ways)?;
        Ok(Self { ways, held })
    }

    /// The kernel tries the even port first.
    fn new_connections_work(mut self) -> Result<()> {
        Held::open(&self.ways)?;
        self.held.work()
    }
}
