//! Netfilter rules that name a Service's address or port, or ask whether a packet was translated.

use anyhow::{Result, ensure};
use lab::addresses::CLUSTER_CIDRS;
use lab::fixtures::{Change, Rules, every_way, from_outside, in_both_families, outsider};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Proxy, Service, SocketLb, scenario, tcp, udp};

use crate::tools::{DATAPATH, all_reach, iptables_lines, iptables_mode, spread_service};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_prerouting_chain_closes_a_node_port_and_a_balancer),
        scenario!(the_raw_and_mangle_tables_close_a_node_port),
        scenario!(a_forward_rule_closes_a_node_port_by_its_original_port),
        scenario!(an_output_chain_closes_a_node_port_to_the_node),
        scenario!(a_rule_closes_an_annotated_cluster_ip),
        scenario!(a_dns_cache_that_is_not_listening_leaves_its_address_to_the_service),
        scenario!(a_cluster_ip_that_is_bound_and_tracked_belongs_to_the_service),
        scenario!(an_iptables_rule_diverts_an_annotated_cluster_ip).when(iptables_mode),
        scenario!(an_nftables_rule_diverts_an_annotated_cluster_ip),
        scenario!(check_names_a_rule_that_is_bypassed)
            .when(|config| config.launch.proxy == Proxy::Ours(SocketLb::All)),
        scenario!(firewalld_admits_what_was_translated).alone(),
    ]
}

/// Talos filters at priority -140, before any DNAT. One client is let in.
fn a_prerouting_chain_closes_a_node_port_and_a_balancer(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let (friend, foe) = (outsider(c, &web)?, outsider(c, &web)?);
    let (port, [v4, v6]) = (web.node_ports[&80], [0, 1].map(|i| web.balancer_ips[i]));
    let admitted = in_both_families([friend.ips()], |ip, [friend]| {
        format!("{ip} saddr {friend} accept")
    });
    let pod = c.node(0).pod("client")?;

    for priority in [-300, -140, -110] {
        let chain = format!(
            "chain ingress_ {{
                type filter hook prerouting priority {priority}
                {admitted}
                meta l4proto {{ tcp, udp }} th dport {port} drop
                ip daddr {v4} drop
                ip6 daddr {v6} drop
            }}"
        );
        let _firewall = Rules::add(c.node(0), "talos", &chain)?;
        friend.reaches(from_outside(c, &web), &backends)?;
        foe.is_dropped(from_outside(c, &web))?;
        pod.is_dropped(from_outside(c, &web))?;
    }
    foe.reaches(from_outside(c, &web), &backends).map(drop)
}

/// One rule for each family and protocol. `rule` is given the protocol.
fn for_tcp_and_udp(rule: impl Fn(&str) -> String) -> String {
    iptables_lines([], |six, []| {
        ["tcp", "udp"]
            .map(|protocol| format!("ip{six}tables -w {}", rule(protocol)))
            .join("\n")
    })
}

fn the_raw_and_mangle_tables_close_a_node_port(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let (client, port) = (outsider(c, &web)?, web.node_ports[&80]);
    for table in ["raw", "mangle"] {
        let rules = for_tcp_and_udp(|protocol| {
            format!("-t {table} -I PREROUTING -p {protocol} --dport {port} -j DROP")
        });
        let _firewall = Change::add(c.node(0), &rules)?;
        client.is_dropped(web.node_port(c.node(0), 80))?;
        client.reaches(web.balancer(80), &backends)?;
    }
    Ok(())
}

/// As `--ctorigdstport` does in Docker's `DOCKER-USER` chain.
fn a_forward_rule_closes_a_node_port_by_its_original_port(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let chain = format!(
        "chain user {{
            type filter hook forward priority filter - 1
            meta l4proto {{ tcp, udp }} ct original proto-dst {} drop
        }}",
        web.node_ports[&80]
    );
    let _firewall = Rules::add(c.node(0), "original_port", &chain)?;
    for client in [outsider(c, &web)?, c.node(0).pod("client")?] {
        client.is_dropped(web.node_port(c.node(0), 80))?;
        client.reaches(web.balancer(80), &backends)?;
    }
    Ok(())
}

fn an_output_chain_closes_a_node_port_to_the_node(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let chain = format!(
        "chain egress_ {{
            type filter hook output priority mangle
            meta l4proto {{ tcp, udp }} th dport {} drop
        }}",
        web.node_ports[&80]
    );
    let _firewall = Rules::add(c.node(0), "own_node_port", &chain)?;
    c.node(0).cannot_reach(web.node_port(c.node(0), 80))?;
    c.node(0).reaches(web.balancer(80), &backends).map(drop)
}

fn a_rule_closes_an_annotated_cluster_ip(c: &Cluster) -> Result<()> {
    let (mut web, backends) = spread_service(c)?;
    web.change(|s| s.annotation(DATAPATH, "conntrack"))?;
    let pod = c.node(0).pod("client")?;
    let rules = in_both_families([web.cluster_ips], |ip, [web]| {
        format!("{ip} daddr {web} drop")
    });
    let chains = ["prerouting", "output"]
        .map(|hook| format!("chain {hook} {{ type filter hook {hook} priority raw\n{rules} }}\n"));

    let firewall = Rules::add(c.node(0), "closed_cluster_ip", &chains.concat())?;
    pod.is_dropped(web.cluster_ip(80))?;
    c.node(0).cannot_reach(web.cluster_ip(80))?;
    drop(firewall);
    pod.reaches(web.cluster_ip(80), &backends)?.seen_as(&pod)?;
    c.node(0).reaches(web.cluster_ip(80), &backends).map(drop)
}

/// A DNS Service whose ClusterIP is also an address of the first node, on a new `device`.
fn bound_dns<'c>(c: &'c Cluster, device: &str) -> Result<(Service<'c>, Backend, Change)> {
    let coredns = c.node(1).backend("coredns")?;
    let dns = c.service("dns", |s| s.ports([udp(53), tcp(53)]).backends([&coredns]))?;
    let [v4, v6] = dns.cluster_ips.cidrs();
    let bind = format!(
        "ip link add {device} up type bridge
         ip address add {v4} dev {device} scope link
         ip address add {v6} dev {device} nodad preferred_lft 0"
    );
    let device = Change::new(c.node(0), &bind, &format!("ip link delete {device}"))?;
    c.settle()?;
    Ok((dns, coredns, device))
}

/// NodeLocal DNSCache can exempt queries from conntrack only while it has a socket for them, so
/// that the Service answers while the cache restarts.
fn a_dns_cache_that_is_not_listening_leaves_its_address_to_the_service(c: &Cluster) -> Result<()> {
    let (node, (dns, coredns, _device)) = (c.node(0), bound_dns(c, "nodelocaldns")?);
    let rules = iptables_lines([dns.cluster_ips], |six, [dns]| {
        let raw = format!("ip{six}tables -w -t raw -I");
        let rules = ["tcp", "udp"].map(|protocol| {
            format!(
                "{raw} PREROUTING -d {dns} -p {protocol} --dport 53 -m socket -j NOTRACK
                 {raw} OUTPUT -s {dns} -p {protocol} --sport 53 -j NOTRACK"
            )
        });
        rules.join("\n")
    });
    let _exemption = Change::add(node, &rules)?;
    let pod = node.pod("client")?;
    pod.reaches(dns.cluster_ip(53), [&coredns])?.seen_as(&pod)?;
    node.reaches(dns.cluster_ip(53), [&coredns])?;

    let cache = lab::eventually(|| node.at(dns.cluster_ips).serve("cache", 53))?;
    pod.reaches(dns.cluster_ip(53), [&cache])?;
    drop(cache);
    // A program that another scenario is starting holds the closed listener for a moment.
    lab::within(lab::PATIENCE, || {
        pod.reaches(dns.cluster_ip(53), [&coredns])
    })
    .map(drop)
}

/// As IPVS mode leaves every ClusterIP on `kube-ipvs0`. A daemon on the same port doesn't get it.
fn a_cluster_ip_that_is_bound_and_tracked_belongs_to_the_service(c: &Cluster) -> Result<()> {
    let (node, (dns, coredns, _device)) = (c.node(0), bound_dns(c, "kube-ipvs0")?);
    let _daemon = lab::eventually(|| node.at(dns.cluster_ips).serve("daemon", 53))?;
    for client in [&node.pod("client")?, node] {
        client.reaches(dns.cluster_ip(53), [&coredns])?;
    }
    Ok(())
}

/// Sends a Service's port 80 to `other`, from the top of the nat table's chains.
fn divert_with_iptables(c: &Cluster, service: &Service, other: &Backend) -> Result<Change> {
    let mut rules = String::new();
    for (from, to) in service.cluster_ip(80).into_iter().zip(other.direct()) {
        let six = if to.address.is_ipv6() { "6" } else { "" };
        let (protocol, ip) = (from.protocol.name(), from.address.ip());
        for chain in ["PREROUTING", "OUTPUT"] {
            rules += &format!(
                "ip{six}tables -w -t nat -I {chain} -d {ip} -p {protocol} --dport 80 -j DNAT --to-destination {}\n",
                to.address
            );
        }
    }
    Change::add(c.node(0), &rules)
}

fn an_iptables_rule_diverts_an_annotated_cluster_ip(c: &Cluster) -> Result<()> {
    is_diverted(c, |service, other| divert_with_iptables(c, service, other))
}

fn an_nftables_rule_diverts_an_annotated_cluster_ip(c: &Cluster) -> Result<()> {
    is_diverted(c, |service, other| {
        let rules = in_both_families([service.cluster_ips, other.ips()], |ip, [from, to]| {
            let to = std::net::SocketAddr::new(to, other.port());
            format!("{ip} daddr {from} meta l4proto {{ tcp, udp }} dnat {ip} to {to}")
        });
        let chains = ["prerouting", "output"].map(|hook| {
            format!("chain {hook} {{ type nat hook {hook} priority -110\n{rules} }}\n")
        });
        Rules::add(c.node(0), "diversion", &chains.concat())
    })
}

fn is_diverted<T>(c: &Cluster, divert: impl Fn(&Service, &Backend) -> Result<T>) -> Result<()> {
    let ((mut web, backends), other) = (spread_service(c)?, c.node(1).backend("other")?);
    let clients = [&c.node(0).pod("client")?, c.node(0)];
    let diversion = divert(&web, &other)?;
    web.change(|s| s.annotation(DATAPATH, "conntrack"))?;
    for client in clients {
        client.reaches(web.cluster_ip(80), [&other])?;
    }
    drop(diversion);
    clients
        .iter()
        .try_for_each(|client| client.reaches(web.cluster_ip(80), &backends).map(drop))
}

fn check_names_a_rule_that_is_bypassed(c: &Cluster) -> Result<()> {
    let (mut web, [_, other]) = spread_service(c)?;
    let _diversion = divert_with_iptables(c, &web, &other)?;
    let address = web.cluster_ips.v4.to_string();
    let names_it = || {
        let report = c
            .node(0)
            .enter(|| Ok(c.node(0).cli()?.arg("check").output()?))?;
        let report = String::from_utf8(report.stdout)?;
        let mut words = report.split(|c: char| !c.is_ascii_digit() && c != '.');
        anyhow::Ok((
            words.any(|word| word.trim_end_matches('.') == address),
            report,
        ))
    };

    let (is_named, report) = names_it()?;
    ensure!(is_named, "check says nothing of {address}:\n{report}");
    web.change(|s| s.annotation(DATAPATH, "conntrack"))?;
    let (is_named, report) = names_it()?;
    ensure!(!is_named, "check still warns of {address}:\n{report}");
    Ok(())
}

/// firewalld forwards what was translated and what comes from a trusted source, and rejects the rest.
fn firewalld_admits_what_was_translated(c: &Cluster) -> Result<()> {
    let (mut web, backends) = spread_service(c)?;
    let [v4, v6] = CLUSTER_CIDRS;
    let chain = format!(
        "chain filter_forward {{
            type filter hook forward priority filter + 10
            ct state established,related accept
            ct status dnat accept
            ip saddr {v4} accept
            ip6 saddr {v6} accept
            reject
        }}"
    );
    let _firewall = Rules::add(c.node(0), "firewalld", &chain)?;
    all_reach(&every_way(c, &web)?, &backends)?;

    let (client, [near, _]) = (outsider(c, &web)?, &backends);
    web.change(|s| s.external_policy(lab::Policy::Local))?;
    client
        .reaches(from_outside(c, &web), [near])?
        .seen_as(&client)?;
    client.route(near.ips().both(), c.node(0))?;
    client.is_refused(near.direct())
}
