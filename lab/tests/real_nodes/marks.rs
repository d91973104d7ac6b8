//! Packet marks, connection marks, the routing rules that read them, and masquerading.

use std::collections::BTreeSet;
use std::slice;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{Change, Rules, along, assign, every_way, from_cluster, from_outside};
use lab::fixtures::{in_both_families, new_subnet, ours, outsider, relaunch, second_network};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Connection, Host, Kind, PATIENCE, Policy, scenario};

use crate::tools::{DATAPATH, all_reach, ip_lines, iptables_mode, spread_service};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_connection_mark_brings_replies_back_by_the_first_uplink),
        scenario!(an_output_mark_routes_the_nodes_own_connections),
        scenario!(a_sockets_mark_routes_the_nodes_own_connections),
        scenario!(a_pods_second_uplink_carries_its_service_traffic),
        scenario!(a_packets_priority_survives_translation),
        scenario!(the_default_masquerade_bit_is_shared_with_other_software),
        scenario!(the_masquerade_bit_can_be_moved)
            .when(iptables_mode)
            .alone(),
        scenario!(masqueraded_ports_stay_in_the_range_that_is_given)
            .when(ours)
            .alone(),
    ]
}

/// The AWS VPC CNI routes a pod by the card that has its address. What arrives on eth0 for the
/// node's own address gets a connection mark, which routes the replies by the main table.
fn a_connection_mark_brings_replies_back_by_the_first_uplink(c: &Cluster) -> Result<()> {
    let (node, pod) = (c.node(0), c.node(0).backend("pod")?);
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .external_policy(Policy::Local)
            .backends([&pod])
    })?;
    let (client, (_, router)) = (c.outsider("client")?, second_network(c, "eni1")?);
    let routing = ip_lines([pod.ips(), router.ips()], |ip, [pod, router]| {
        format!(
            "{ip} route add default via {router} table 2
             {ip} rule add pref 1024 fwmark 0x80/0x80 lookup main
             {ip} rule add pref 1536 from {pod} lookup 2"
        )
    });
    let _routing = Change::add(node, &routing)?;
    // The CNI turns strict reverse path filtering off for the same reason.
    node.sysctl(&[("ipv4/conf/eth0/rp_filter", "2")])?;
    client.is_dropped(web.node_port(node, 80))?;

    let chain = format!(
        "chain mangle {{
            type filter hook prerouting priority mangle
            iifname eth0 fib daddr . iif type local ct mark set ct mark | 0x80
            iifname {} meta mark set ct mark & 0x80
        }}",
        node.veth_of(&pod)
    );
    let _marking = Rules::add(node, "aws", &chain)?;
    client
        .reaches(web.node_port(node, 80), [&pod])?
        .seen_as(&client)
}

/// A backend beyond the first node's new `device`, to which only the routing table `table` leads.
fn backend_in_table(c: &Cluster, device: &str, table: u32) -> Result<(Backend, Change)> {
    let ((near, router), [ips, _]) = (second_network(c, device)?, new_subnet());
    let far = assign(&router, "lo", ips)?;
    router.ip("link set eth0 down")?;
    router.ip(&format!(
        "route replace default via {}\nroute replace ::/0 via {}",
        near.ips().v4,
        near.ips().v6
    ))?;
    c.node(0)
        .sysctl(&[(&format!("ipv4/conf/{device}/rp_filter"), "2")])?;
    let route = ip_lines([ips, router.ips()], |ip, [far, router]| {
        format!("{ip} route add {far} via {router} table {table}")
    });
    let route = Change::add(c.node(0), &route)?;
    Ok((lab::eventually(|| far.serve("far", 8080))?, route))
}

fn route_by_mark(c: &Cluster, mark: u32, table: u32) -> Result<Change> {
    let rules = ip_lines([], |ip, []| {
        format!("{ip} rule add pref {table} fwmark {mark}/{mark} lookup {table}")
    });
    Change::add(c.node(0), &rules)
}

/// As a VPN client or an egress gateway steers traffic.
fn an_output_mark_routes_the_nodes_own_connections(c: &Cluster) -> Result<()> {
    const MARK: u32 = 0x100;
    let (node, (far, _route)) = (c.node(0), backend_in_table(c, "vpn0", 101)?);
    let mut web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    let _rule = route_by_mark(c, MARK, 101)?;
    node.is_dropped(from_cluster(c, &web))?;

    let mark_all = |matches: &str| {
        let rules = matches.replace('\n', &format!(" meta mark set mark | {MARK}\n"));
        let chain = format!("chain out {{ type route hook output priority mangle\n{rules} }}");
        Rules::add(node, "steering", &chain)
    };
    let by_port = format!("th dport {{ 80, {} }}", web.node_ports[&80]);
    let by_backend = in_both_families([far.ips()], |ip, [far]| format!("{ip} daddr {far}"));
    let frontends = from_cluster(c, &web).tcp().into_iter().map(|target| {
        let ip = if target.address.is_ipv6() {
            "ip6"
        } else {
            "ip"
        };
        format!("{ip} daddr {} {by_port}\n", target.address.ip())
    });
    let by_frontend: String = frontends.collect();

    let marking = mark_all(&(by_frontend.clone() + &by_backend))?;
    node.reaches(from_cluster(c, &web), [&far])?;
    drop(marking);

    // A rule that knows only the ClusterIP needs the annotation.
    web.change(|s| s.annotation(DATAPATH, "conntrack"))?;
    let _marking = mark_all(&by_frontend)?;
    node.reaches(from_cluster(c, &web), [&far]).map(drop)
}

fn a_sockets_mark_routes_the_nodes_own_connections(c: &Cluster) -> Result<()> {
    const MARK: u32 = 0x200;
    let (node, (far, _route)) = (c.node(0), backend_in_table(c, "vpn1", 102)?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    let _rule = route_by_mark(c, MARK, 102)?;
    node.is_dropped(from_cluster(c, &web))?;

    for target in from_cluster(c, &web) {
        let socket = node.socket(target)?;
        socket.set_mark(MARK)?;
        let flow = Connection::open(socket, target, PATIENCE);
        flow.context(target)?.reaches(&far)?;
    }
    Ok(())
}

/// The rule reads the pod's address, so it applies before any masquerade.
fn a_pods_second_uplink_carries_its_service_traffic(c: &Cluster) -> Result<()> {
    let (node, (far, _route)) = (c.node(0), backend_in_table(c, "eni2", 103)?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    let (routed, other) = (node.pod("routed")?, node.pod("other")?);
    let rules = ip_lines([routed.ips()], |ip, [pod]| {
        format!("{ip} rule add pref 103 from {pod} lookup 103")
    });
    let _rule = Change::add(node, &rules)?;

    routed
        .reaches(web.cluster_ip(80), [&far])?
        .seen_as(&routed)?;
    routed.reaches(from_outside(c, &web), [&far])?;
    other.is_dropped(from_cluster(c, &web))
}

/// A shaper's class is chosen before translation, and read after it.
fn a_packets_priority_survives_translation(c: &Cluster) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    // Forwarding IPv4 would otherwise set the priority anew, from the packet's TOS.
    node.sysctl(&[("ipv4/ip_forward_update_priority", "0")])?;
    let classify = format!(
        "meta l4proto {{ tcp, udp }} th dport {{ 80, 8080, {} }} meta priority set \"1:23\"",
        web.node_ports[&80]
    );
    let lost = in_both_families([far.ips()], |ip, [far]| {
        format!("{ip} daddr {far} th dport 8080 meta priority != \"1:23\" counter name lost")
    });
    let chains = format!(
        "counter lost {{}}
        chain arriving {{ type filter hook prerouting priority mangle; {classify}; }}
        chain own {{ type filter hook output priority mangle; {classify}; }}
        chain leaving {{ type filter hook postrouting priority srcnat + 10\n{lost} }}"
    );
    let shaper = Rules::add(node, "shaper", &chains)?;

    all_reach(&every_way(c, &web)?, slice::from_ref(&far))?;
    let lost = shaper.counted()?;
    ensure!(lost == 0, "{lost} packets left with another priority");
    Ok(())
}

fn the_default_masquerade_bit_is_shared_with_other_software(c: &Cluster) -> Result<()> {
    masquerades_by(c, 1 << 14, 1 << 5)
}

fn the_masquerade_bit_can_be_moved(c: &Cluster) -> Result<()> {
    relaunch(c, &["--iptables-masquerade-bit=5"])?;
    masquerades_by(c, 1 << 5, 1 << 14)
}

/// Calico looks for the bit in FORWARD, and the portmap plugin sets it to have a packet masqueraded.
/// It is cleared afterwards, or a tunnel's outer packet would be masqueraded too.
fn masquerades_by(c: &Cluster, bit: u32, other_bit: u32) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    let (client, marked, other) = (outsider(c, &web)?, node.pod("marked")?, node.pod("other")?);
    let set = in_both_families([marked.ips(), other.ips()], |ip, [marked, other]| {
        format!(
            "{ip} saddr {marked} meta mark set mark | {bit}
             {ip} saddr {other} meta mark set mark | {other_bit}"
        )
    });
    let unmarked = in_both_families([client.ips()], |ip, [client]| {
        format!("{ip} saddr {client} ct state new meta mark != {bit} drop")
    });
    let still_marked = in_both_families([far.ips()], |ip, [far]| {
        format!("{ip} daddr {far} ct state new meta mark & {bit} != 0 drop")
    });
    let chains = format!(
        "chain arriving {{ type filter hook prerouting priority mangle\n{set} }}
        chain passing {{ type filter hook forward priority filter\n{unmarked} }}
        chain leaving {{ type filter hook postrouting priority srcnat + 10\n{still_marked} }}"
    );
    let _rules = Rules::add(node, "masquerade_bit", &chains)?;

    client
        .reaches(from_outside(c, &web), [&far])?
        .seen_as(node)?;
    marked.reaches(far.direct(), [&far])?.seen_as(node)?;
    other
        .reaches(far.direct() + web.cluster_ip(80), [&far])?
        .seen_as(&other)
}

/// kube-proxy has no such flag. Without it, the ports are the kernel's choice, as they are there.
fn masqueraded_ports_stay_in_the_range_that_is_given(c: &Cluster) -> Result<()> {
    const RANGE: std::ops::RangeInclusive<u16> = 20000..=20999;
    let (web, backends) = spread_service(c)?;
    let (client, pod) = (outsider(c, &web)?, c.node(0).pod("client")?);
    let ports_seen = |client: &Host, targets| {
        let answers = client.reaches(targets, &backends)?.0.into_iter();
        anyhow::Ok(BTreeSet::from_iter(
            answers.map(|(_, answer)| answer.source.port()),
        ))
    };
    let ports = ports_seen(&client, from_outside(c, &web))?;
    ensure!(
        ports.first() < Some(&32768) && ports.last() > Some(&32768),
        "with no range, the ports are {ports:?}"
    );

    let (first, last) = RANGE.into_inner();
    relaunch(c, &[&format!("--snat-port-range={first}-{last}")])?;
    for client in [&client, &pod, c.node(0)] {
        let ports = ports_seen(client, from_outside(c, &web))?;
        let are_in_range = ports.iter().all(|port| RANGE.contains(port));
        ensure!(are_in_range, "{client} was seen at the ports {ports:?}");
    }
    let ways = web.cluster_ip(80).into_iter().map(|t| (pod.clone(), t));
    along(&ways.collect::<Vec<_>>(), |pod, target| {
        let mut flow = pod.connect(target)?;
        let seen = flow.ask(PATIENCE).answer()?.source;
        let own = flow.socket().local_addr()?.as_socket();
        ensure!(own == Some(seen), "{own:?} was seen as {seen}");
        Ok(())
    })
}
