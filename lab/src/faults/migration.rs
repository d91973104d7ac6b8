//! A node moves from kube-proxy to this proxy, and back, with no reboot.

use std::fs;
use std::io::Read;
use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};

use super::finding::label;
use super::testbed::{RECOVERY, Testbed, check_sides, our_tables};
use super::{Finding, Setup};
use crate::{Cni, Endpoint, Host, Kind, Launch, Node, PATIENCE, Protocol, Proxy, Service};
use crate::{Source, Spec, Target, within};

pub fn there_and_back(setup: &Setup) -> Result<Vec<Finding>> {
    let modes = [
        Proxy::Nftables,
        Proxy::Nftables,
        Proxy::Iptables,
        Proxy::Iptables,
    ];
    // This CNI has NAT rules of its own. With the node's last such rule, the kernel would stop
    // translating the connections that kube-proxy's rules began.
    let testbed = Testbed::build(setup, &modes, Source::Kubernetes, Cni::Vxlan)?;
    let successors = || Proxy::PATHS.into_iter().cycle();
    testbed.launch(&[], &[])?;
    let canary = testbed
        .cluster
        .service_nowait("canary", |s| s.backends([&testbed.backends[0]]))?;
    let web = testbed.cluster.service("web", |s| {
        s.kind(Kind::NodePort).backends(&testbed.backends)
    })?;
    let outsider = testbed.cluster.outsider("outsider")?;
    let debtors = testbed.each(|_, _| Debtor::start(&testbed))?;
    let routing = testbed.each(|_, node| routing_of(node))?;

    let there = testbed.under_load("from", &web.cluster_ip(80), || {
        crate::in_parallel(
            testbed.sides.iter().zip(successors()),
            |(side, successor)| take_over(&testbed, testbed.node(side), successor),
        )?;
        follow(&testbed, &canary, 1)
    })?;
    // These stay idle while their backend leaves.
    let idle = testbed.each(|side, _| {
        let open = |target: &Target| {
            let mut connection = side.client.connect(*target)?;
            connection
                .reaches(&testbed.backends[1])
                .map(|()| connection)
        };
        let targets = canary.cluster_ip(80).udp();
        targets.iter().map(open).collect::<Result<Vec<_>>>()
    })?;
    follow(&testbed, &canary, 0)?;
    let back = testbed.under_load("back to", &web.cluster_ip(80), || {
        crate::in_parallel(testbed.sides.iter().zip(&debtors), |(side, debtor)| {
            let node = testbed.node(side);
            keeping_other_ways_in(node, &outsider, &web, || {
                bring_back(node, side.proxy)?;
                debtor.answers_after(&side.client, || clean_up(node))
            })
        })?;
        // Before any change, at which kube-proxy would remove stale conntrack entries.
        for mut connection in idle.into_iter().flatten() {
            connection.reaches(&testbed.backends[0])?;
        }
        follow(&testbed, &canary, 2)
    })?;
    let left = testbed.each(|_, node| routing_of(node))?;
    ensure!(
        left == routing,
        "routing was {routing:?}, and is now {left:?}"
    );

    let mut successors = successors();
    Ok(check_sides(
        there.into_iter().chain(back).collect(),
        |finding, took| {
            finding.case = format!("{} {}", finding.case, finding.proxy);
            finding.proxy = successors.next().map(label).unwrap_or_default().into();
            finding.is_ours = true;
            finding.require_no_failure();
            finding.deadline("up to date", took, RECOVERY.as_secs());
        },
    ))
}

fn follow(testbed: &Testbed, canary: &Spec, backend: usize) -> Result<super::testbed::Times> {
    let backend = &testbed.backends[backend];
    testbed.point(canary, backend)?;
    testbed.time(RECOVERY, |side, _| side.gets_answers(canary, Some(backend)))
}

/// The agent starts beside kube-proxy, which holds the health and metrics ports until it stops.
fn take_over(testbed: &Testbed, node: &Node, successor: Proxy) -> Result<()> {
    let mut command = node
        .proxy_command(&Launch::from(successor))?
        .context("no agent to start")?;
    let mut agent = node.spawn(&mut command, &testbed.cluster.scratch_dir()?.join("log"))?;
    within(RECOVERY, || {
        agent.check_running()?;
        let is_serving = !our_tables(node)?.is_empty() && !node.map_entries("services")?.is_empty();
        ensure!(is_serving, "the agent has not started:\n{}", agent.log());
        Ok(())
    })?;
    node.stop_proxy()?;
    *node.proxy() = Some(agent);
    node.wait_until_ready()?;
    // `kube-proxy --cleanup` would do the same, but also tries to load the machine's IPVS module.
    node.flush_rules()
}

fn bring_back(node: &Node, kube_proxy: Proxy) -> Result<()> {
    node.stop_proxy()?;
    node.start_proxy(kube_proxy)?;
    for family in ["IPv4", "IPv6"] {
        let synced =
            format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{family}\"}}");
        within(RECOVERY, || {
            ensure!(
                node.metric(&synced)? > 0.0,
                "kube-proxy has written no rules"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn clean_up(node: &Node) -> Result<()> {
    // It is given no kubeconfig, so it works with the API server out of reach.
    node.run(node.cli()?.arg("cleanup"))?;
    let hooks = node.attachments()?;
    ensure!(
        hooks.is_empty(),
        "cleanup left programs attached: {hooks:?}"
    );
    let pins = fs::read_dir(node.pin_dir()).map_or(0, Iterator::count);
    ensure!(pins == 0, "cleanup left {pins} pins");
    let rules = node.nft("list ruleset")?;
    ensure!(!rules.contains("ebpf-proxy"), "cleanup left rules: {rules}");
    Ok(())
}

/// The load comes from pods. The node's own connections, and masqueraded ones, must last too.
fn keeping_other_ways_in(
    node: &Node,
    outsider: &Host,
    web: &Spec,
    step: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut open = Vec::new();
    for (client, targets) in [
        (&**node, web.cluster_ip(80) + web.node_port(node, 80)),
        (outsider, web.node_port(node, 80)),
    ] {
        for target in targets {
            let mut connection = client.connect(target)?;
            open.push((client, connection.ask(PATIENCE).answer()?, connection));
        }
    }
    step()?;
    open.into_iter()
        .try_for_each(|(client, before, mut connection)| {
            let target = connection.target();
            let after = connection
                .ask(PATIENCE)
                .answer()
                .with_context(|| format!("{client} to {target}"))?;
            ensure!(
                target.protocol == Protocol::Udp || after == before,
                "{client} to {target}: {before:?} became {after:?}"
            );
            Ok(())
        })
}

/// A UDP Service whose backend takes its time to reply.
struct Debtor<'a> {
    service: Service<'a>,
    sockets: [UdpSocket; 2],
}

impl<'a> Debtor<'a> {
    fn start(testbed: &'a Testbed) -> Result<Self> {
        let (host, port) = (&testbed.backends[0], testbed.cluster.node(0).free_port());
        let [v4, v6] = host.ips().both();
        let sockets =
            host.enter(|| Ok([UdpSocket::bind((v4, port))?, UdpSocket::bind((v6, port))?]))?;
        let endpoint = Endpoint::at(host, port);
        let service = (testbed.cluster).service("debtor", |s| s.endpoints([endpoint]))?;
        Ok(Self { service, sockets })
    }

    /// `client` sends one datagram before `step` and one after, and only then gets both replies.
    fn answers_after(&self, client: &Host, step: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut flows = Vec::new();
        for (target, server) in self.service.cluster_ip(80).udp().iter().zip(&self.sockets) {
            server.set_read_timeout(Some(PATIENCE))?;
            let connection = client.connect(*target)?;
            connection.socket().send(b"?")?;
            flows.push((connection, server, server.recv_from(&mut [0])?.1));
        }
        step()?;
        for (connection, server, before) in flows {
            let (mut socket, target) = (connection.socket(), connection.target());
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.send(b"?")?;
            let (_, after) = server.recv_from(&mut [0])?;
            for source in [before, after] {
                server.send_to(b"!", source)?;
                (socket.read_exact(&mut [0]))
                    .with_context(|| format!("{client} to {target}: a late reply was lost"))?;
            }
            ensure!(after == before, "{before} became {after}");
        }
        Ok(())
    }
}

fn routing_of(node: &Node) -> Result<String> {
    node.ip("route show table all\nrule show")
}
