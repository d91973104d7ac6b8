//! Routes and addresses that decide where a packet would go if it were not translated.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::slice;

use anyhow::{Context, Result};
use lab::addresses::{GATEWAY, SERVICE_CIDRS};
use lab::fixtures::{Change, assign, every_way, from_cluster, new_subnet, second_network};
use lab::suite::Scenario;
use lab::{Cluster, Connection, Host, Ips, Kind, PATIENCE, Policy, Spec, Targets, scenario};

use crate::tools::{all_reach, enter_nftables_mode, has_nftables_mode, ip_lines};
use crate::tools::{iptables_mode, spread_service};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_balancer_in_the_nodes_subnet_that_nobody_answers_for),
        scenario!(a_balancer_on_a_local_route),
        scenario!(a_balancer_that_is_bound_on_the_uplink),
        scenario!(a_node_port_on_a_local_route),
        scenario!(sockets_bound_to_a_device_or_an_address),
        scenario!(a_machine_in_the_service_range_is_reachable).when(iptables_mode),
        scenario!(nftables_mode_hides_a_machine_in_the_service_range)
            .when(has_nftables_mode)
            .alone(),
        scenario!(the_service_range_is_routed_to_the_uplink).alone(),
        scenario!(the_default_route_leads_nowhere).alone(),
    ]
}

/// An address on the nodes' network that the lab gives to no host.
fn unused_on_the_nodes_network(number: u8) -> Ips {
    Ips {
        v4: Ipv4Addr::new(192, 168, 255, number),
        v6: Ipv6Addr::new(0xfd00, 0x192, 0, 0, 0, 0, 0xffff, number.into()),
    }
}

fn balancer_ips(service: &Spec) -> Result<Ips> {
    match service.balancer_ips[..] {
        [std::net::IpAddr::V4(v4), std::net::IpAddr::V6(v6)] => Ok(Ips { v4, v6 }),
        _ => anyhow::bail!("the balancer is not dual-stack"),
    }
}

/// As with MetalLB, while no speaker announces the address.
fn a_balancer_in_the_nodes_subnet_that_nobody_answers_for(c: &Cluster) -> Result<()> {
    let (mut web, backends) = spread_service(c)?;
    web.change(|s| {
        s.balancer_ips = unused_on_the_nodes_network(1).both().into();
        s.external_ips(unused_on_the_nodes_network(2).both())
    })?;
    for client in [&c.node(0).pod("client")?, c.node(0)] {
        client.reaches(web.balancer(80) + web.external_ip(80), &backends)?;
    }
    Ok(())
}

/// As Google's guest agent adds for each forwarding rule.
fn a_balancer_on_a_local_route(c: &Cluster) -> Result<()> {
    balancer_is_served(c, |ip, balancer| {
        format!("{ip} route add local {balancer} dev eth0 scope host")
    })
}

/// As kube-vip and keepalived hold one.
fn a_balancer_that_is_bound_on_the_uplink(c: &Cluster) -> Result<()> {
    balancer_is_served(c, |ip, balancer| {
        // Deprecated, so that no other scenario's connection takes it as its source.
        format!("{ip} address add {balancer} dev eth0 preferred_lft 0")
    })
}

fn balancer_is_served(c: &Cluster, claim: fn(&str, std::net::IpAddr) -> String) -> Result<()> {
    let (mut web, backends) = spread_service(c)?;
    let commands = ip_lines([balancer_ips(&web)?], |ip, [address]| claim(ip, address));
    let _claim = Change::add(c.node(0), &commands)?;
    c.settle()?;
    let ways = every_way(c, &web)?;
    all_reach(&ways, &backends)?;

    let [near, _] = &backends;
    web.change(|s| s.external_policy(Policy::Local).backends([near]))?;
    all_reach(&ways, slice::from_ref(near))
}

/// A cloud balancer sends its health checks and traffic to its own address.
fn a_node_port_on_a_local_route(c: &Cluster) -> Result<()> {
    let ((web, backends), ips) = (spread_service(c)?, c.external_ips());
    let commands = ip_lines([ips], |ip, [address]| {
        format!("{ip} route add local {address} dev eth0 scope host")
    });
    let _route = Change::add(c.node(0), &commands)?;
    let outsider = c.outsider("outsider")?;
    outsider.route(ips.both(), c.node(0))?;
    c.settle()?;

    let node_port = web.node_port(&c.node(0).at(ips), 80);
    for client in [&outsider, &c.node(0).pod("client")?, c.node(0)] {
        client.reaches(&node_port, &backends)?;
    }
    Ok(())
}

/// As `curl --interface` makes them.
fn sockets_bound_to_a_device_or_an_address(c: &Cluster) -> Result<()> {
    let far = c.node(1).backend("far")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    for client in [&c.node(0).pod("client")?, c.node(0)] {
        for target in web.cluster_ip(80) + web.balancer(80) {
            let socket = client.socket(target)?;
            socket.bind_device(Some(b"eth0"))?;
            let flow = Connection::open(socket, target, PATIENCE);
            flow.with_context(|| format!("{client} on eth0 to {target}"))?
                .reaches(&far)?;
        }
    }

    // The backend has no route to this address, so only a masqueraded connection is answered.
    let (near, _far_end) = second_network(c, "storage")?;
    for target in from_cluster(c, &web).tcp() {
        let socket = near.socket(target)?;
        socket.bind(&SocketAddr::new(near.ips().of(target.family()), 0).into())?;
        let flow = Connection::open(socket, target, PATIENCE);
        flow.with_context(|| format!("{near} to {target}"))?
            .reaches(&far)?;
    }
    Ok(())
}

/// A server outside the cluster, at an address that no Service has, and the clients that use it.
fn machine_in_the_service_range(c: &Cluster) -> Result<(lab::Backend, [Host; 2])> {
    let (machine, ips) = (c.outsider("machine")?, c.spec("unallocated").cluster_ips);
    let [v4, v6] = ips.cidrs();
    machine.ip(&format!(
        "address add {v4} dev eth0\naddress add {v6} dev eth0 nodad"
    ))?;
    let pod = c.node(0).pod("client")?;
    machine.route(pod.ips().both(), c.node(0))?;
    c.node(0).route(ips.both(), &machine)?;
    let server = lab::eventually(|| machine.at(ips).serve("machine", 8080))?;
    Ok((server, [pod, Host::clone(c.node(0))]))
}

fn a_machine_in_the_service_range_is_reachable(c: &Cluster) -> Result<()> {
    let (machine, clients) = machine_in_the_service_range(c)?;
    clients.iter().try_for_each(|client| {
        client
            .reaches(machine.direct(), [&machine])?
            .seen_as(client)
    })
}

fn nftables_mode_hides_a_machine_in_the_service_range(c: &Cluster) -> Result<()> {
    enter_nftables_mode(c)?;
    let (machine, [pod, node]) = machine_in_the_service_range(c)?;
    pod.is_dropped(machine.direct())?;
    node.cannot_reach(machine.direct())
}

/// The usual advice for a node with no default route.
fn the_service_range_is_routed_to_the_uplink(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let commands = SERVICE_CIDRS.map(|range| format!("ip route add {range} dev eth0\n"));
    let _routes = Change::add(c.node(0), &commands.concat())?;
    all_reach(&every_way(c, &web)?, &backends)
}

/// As k3s advises for an air-gapped node. A bridge with no ports stands in for the dummy device.
fn the_default_route_leads_nowhere(c: &Cluster) -> Result<()> {
    let ((web, backends), [own, gateway]) = (spread_service(c)?, new_subnet());
    let default_via = |gateway| {
        ip_lines([gateway], |ip, [gateway]| {
            format!("{ip} route replace default via {gateway}")
        })
    };
    let _device = Change::new(
        c.node(0),
        "ip link add nowhere arp off type bridge",
        "ip link delete nowhere",
    )?;
    assign(c.node(0), "nowhere", own)?;
    let _route = Change::new(c.node(0), &default_via(gateway), &default_via(GATEWAY))?;
    c.settle()?;

    all_reach(&every_way(c, &web)?, &backends)?;
    c.node(0)
        .is_dropped(Targets::new(c.external_ips().both(), 80))
}
