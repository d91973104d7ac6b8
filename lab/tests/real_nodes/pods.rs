//! Pods with networks, rules or containers of their own, and pods that the proxy hasn't seen yet.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use lab::addresses::SERVICE_CIDRS;
use lab::fixtures::{Change, Rules, assign, from_cluster, in_both_families, new_subnet};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Host, Ips, Kind, PATIENCE, in_parallel, scenario};

use crate::tools::{open, spread_service, still_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(only_the_service_range_goes_by_the_first_interface),
        scenario!(a_cluster_ip_that_is_routed_by_the_second_interface_is_not_ours),
        scenario!(a_pods_own_nftables_rule_takes_a_cluster_ip),
        scenario!(a_pods_own_iptables_rule_takes_a_cluster_ip),
        scenario!(a_pods_own_firewall_sees_the_cluster_ip),
        scenario!(a_container_in_a_pod_reaches_the_outer_cluster),
        scenario!(a_cluster_in_a_pod_keeps_its_own_cluster_ip),
        scenario!(a_pods_first_datagram_is_answered),
        scenario!(a_pod_made_while_the_proxy_is_down_is_served).alone(),
    ]
}

/// Gives `pod` the interface `net1`, as Multus does, and returns the router at its other end.
fn second_interface(c: &Cluster, pod: &Host) -> Result<Host> {
    let ([own, other], router) = (new_subnet(), c.outsider("router")?);
    pod.ip(&format!(
        "link add net1 type veth peer name eth1 netns {}",
        router.netns_path()
    ))?;
    assign(pod, "net1", own)?;
    assign(&router, "eth1", other)
}

fn only_the_service_range_goes_by_the_first_interface(c: &Cluster) -> Result<()> {
    let ((web, backends), pod) = (spread_service(c)?, c.node(0).pod("multus")?);
    pod.reaches(web.cluster_ip(80), &backends)?;

    let router = second_interface(c, &pod)?;
    let (Ips { v4, v6 }, [range4, range6]) = (router.ips(), SERVICE_CIDRS);
    pod.ip(&format!(
        "route add {range4} via 169.254.1.1 dev eth0
         route add {range6} via fe80::ecee:eeff:feee:eeee dev eth0
         route replace default via {v4}
         route replace ::/0 via {v6}"
    ))?;
    pod.reaches(web.cluster_ip(80), &backends)?.seen_as(&pod)
}

/// The second network has a machine at the same address.
fn a_cluster_ip_that_is_routed_by_the_second_interface_is_not_ours(c: &Cluster) -> Result<()> {
    let ((web, _backends), pod) = (spread_service(c)?, c.node(0).pod("multus")?);
    let (router, [v4, v6]) = (second_interface(c, &pod)?, web.cluster_ips.cidrs());
    router.ip(&format!(
        "address add {v4} dev lo\naddress add {v6} dev lo nodad"
    ))?;
    let machine = lab::eventually(|| router.at(web.cluster_ips).serve("machine", 80))?;
    pod.route(web.cluster_ips.both(), &router)?;
    pod.reaches(web.cluster_ip(80), [&machine]).map(drop)
}

/// An nftables chain on `hook` that sends `from` to `backend`.
fn dnat_chain(hook: &str, from: Ips, backend: &Backend) -> String {
    let rules = in_both_families([from, backend.ips()], |ip, [from, to]| {
        let to = SocketAddr::new(to, backend.port());
        format!("{ip} daddr {from} meta l4proto {{ tcp, udp }} dnat {ip} to {to}")
    });
    format!("chain {hook} {{ type nat hook {hook} priority -100\n{rules} }}\n")
}

/// The rule comes after the pod's first connections, and goes again.
fn a_pods_own_nftables_rule_takes_a_cluster_ip(c: &Cluster) -> Result<()> {
    let ((web, outer), inner) = (spread_service(c)?, c.node(0).backend("inner")?);
    inner.reaches(web.cluster_ip(80), &outer)?;
    let rules = Rules::add(
        &inner,
        "inner",
        &dnat_chain("output", web.cluster_ips, &inner),
    )?;
    inner.reaches(web.cluster_ip(80), [&inner])?;
    drop(rules);
    inner.reaches(web.cluster_ip(80), &outer).map(drop)
}

fn a_pods_own_iptables_rule_takes_a_cluster_ip(c: &Cluster) -> Result<()> {
    let (web, _outer) = spread_service(c)?;
    for variant in ["nft", "legacy"] {
        let inner = c.node(0).backend("inner")?;
        let pairs = web.cluster_ip(80).into_iter().zip(inner.direct());
        let rules = pairs.map(|(from, to)| {
            format!(
                "ip{}tables-{variant} -w -t nat -I OUTPUT -d {} -p {} -j DNAT --to-destination {}\n",
                if to.address.is_ipv6() { "6" } else { "" },
                from.address.ip(),
                from.protocol.name(),
                to.address
            )
        });
        let _rules = Change::add(&inner, &rules.collect::<String>())?;
        inner
            .reaches(web.cluster_ip(80), [&inner])
            .context(variant)?;
    }
    Ok(())
}

/// A sidecar's kill switch lets the pod call one Service and nothing else.
fn a_pods_own_firewall_sees_the_cluster_ip(c: &Cluster) -> Result<()> {
    let ((open, backends), pod) = (spread_service(c)?, c.node(0).pod("guarded")?);
    let closed = c.service("closed", |s| s.backends(&backends))?;
    let allowed = in_both_families([open.cluster_ips], |ip, [open]| {
        format!("{ip} daddr {open} accept")
    });
    let chain = format!(
        "chain out {{ type filter hook output priority filter
            {allowed}
            meta l4proto {{ tcp, udp }} drop
        }}"
    );
    let _firewall = Rules::add(&pod, "kill_switch", &chain)?;
    pod.reaches(open.cluster_ip(80), &backends)?;
    pod.cannot_reach(closed.cluster_ip(80))
}

fn a_container_in_a_pod_reaches_the_outer_cluster(c: &Cluster) -> Result<()> {
    let ((web, backends), pod) = (spread_service(c)?, c.node(0).pod("docker")?);
    let container = c.node(0).container_in(&pod, "container")?;
    container
        .reaches(web.cluster_ip(80), &backends)?
        .seen_as(&pod)?;
    container
        .reaches(from_cluster(c, &web), &backends)
        .map(drop)
}

/// As kind makes one. The inner cluster's pod has no rule of its own: its node has.
fn a_cluster_in_a_pod_keeps_its_own_cluster_ip(c: &Cluster) -> Result<()> {
    let ((web, _outer), inner_node) = (spread_service(c)?, c.node(0).backend("inner")?);
    let inner_pod = c.node(0).container_in(&inner_node, "inner-pod")?;
    let chains =
        ["prerouting", "output"].map(|hook| dnat_chain(hook, web.cluster_ips, &inner_node));
    let _inner_proxy = Rules::add(&inner_node, "inner", &chains.concat())?;

    inner_pod
        .reaches(web.cluster_ip(80), [&inner_node])?
        .seen_as(&inner_pod)?;
    inner_node
        .reaches(web.cluster_ip(80), [&inner_node])
        .map(drop)
}

/// Each pod sends once, as soon as it has a route. Its socket is still served a while later.
fn a_pods_first_datagram_is_answered(c: &Cluster) -> Result<()> {
    let far = c.node(1).backend("far")?;
    let dns = c.service("dns", |s| s.backends([&far]))?;
    let targets = dns.cluster_ip(80).udp().into_iter().cycle().take(24);
    let mut flows = in_parallel(targets, |target| {
        let pod = c.node(0).pod_nowait("newborn")?;
        let mut flow = pod.connect(target)?;
        let answer = flow.ask(PATIENCE).answer();
        answer.with_context(|| format!("{pod} to {target}"))?;
        Ok(flow)
    })?;
    c.settle()?;
    still_reach(&mut flows, &far)
}

fn a_pod_made_while_the_proxy_is_down_is_served(c: &Cluster) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    node.kill_proxy();

    let mut flows = Vec::new();
    for pod in [node.pod("client")?, node.unhooked_pod("sandbox")?] {
        pod.reaches(web.cluster_ip(80), [&far])?.seen_as(&pod)?;
        flows.extend(open(&pod, from_cluster(c, &web), &far)?);
    }
    node.restart_proxy()?;
    c.settle()?;
    still_reach(&mut flows, &far)
}
