//! Devices and addresses that the node gains after the proxy has started. The first attempt counts.

use anyhow::Result;
use lab::fixtures::{
    along, assign, every_way, new_subnet, overlay, relaunch, routed, second_network,
    set_on_loopback,
};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Host, Ips, Kind, Policy, Service, scenario};

use crate::tunnel::{Tunnel, Weather};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_second_network_card),
        scenario!(a_device_stacked_on_the_uplink),
        scenario!(a_tunnel_with_no_link_header),
        scenario!(a_backend_beyond_a_tunnel),
        // Loopback's address is the first choice for masquerading towards a routed pod.
        scenario!(an_address_on_loopback_comes_and_goes).alone(),
        scenario!(the_overlays_own_address).when(overlay),
        scenario!(a_backend_that_only_a_routing_rule_leads_to),
        scenario!(node_ports_only_on_the_listed_addresses)
            .when(routed)
            .alone(),
    ]
}

fn spread_service(c: &Cluster) -> Result<(Service<'_>, [Backend; 3])> {
    let backends = [
        c.node(0).backend("a")?,
        c.node(1).backend("b")?,
        c.node(0).host_network_backend("daemon")?,
    ];
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends(&backends))?;
    Ok((web, backends))
}

/// `far` reaches a Service through the first node, which it knows as `near`, under both policies.
fn serves_through(c: &Cluster, connect: impl FnOnce() -> Result<(Host, Host)>) -> Result<()> {
    let (mut web, backends) = spread_service(c)?;
    let (near, far) = connect()?;
    far.route(web.balancer_ips.clone(), &near)?;
    c.settle()?;

    let targets = web.node_port(&near, 80) + web.balancer(80);
    far.reaches(&targets, &backends)?;
    c.node(0).reaches(web.node_port(&near, 80), &backends)?;

    web.change(|s| s.external_policy(Policy::Local).backends([&backends[0]]))?;
    far.reaches(&targets, [&backends[0]])?.seen_as(&far)?;
    web.change(|s| s.backends([]))?;
    far.is_refused(&targets)
}

fn a_second_network_card(c: &Cluster) -> Result<()> {
    serves_through(c, || second_network(c, "eth1"))
}

/// A macvlan stands in for a VLAN, which not every kernel has. Packets meet both devices' hooks.
fn a_device_stacked_on_the_uplink(c: &Cluster) -> Result<()> {
    serves_through(c, || {
        let ([near_ips, far_ips], far) = (new_subnet(), c.outsider("far")?);
        c.node(0).ip("link add stacked link eth0 type macvlan")?;
        far.ip("link add stacked link eth0 type macvlan")?;
        Ok((
            assign(c.node(0), "stacked", near_ips)?,
            assign(&far, "stacked", far_ips)?,
        ))
    })
}

/// A tun device stands in for WireGuard, which frames packets in the same way.
fn a_tunnel_with_no_link_header(c: &Cluster) -> Result<()> {
    let mut tunnel = None;
    serves_through(c, || {
        let Tunnel { near, far, .. } = tunnel.insert(Tunnel::dig(c, Weather::Calm)?);
        Ok((near.clone(), far.clone()))
    })
}

fn a_backend_beyond_a_tunnel(c: &Cluster) -> Result<()> {
    let tunnel = Tunnel::dig(c, Weather::Calm)?;
    let far = tunnel.far.serve("far", 8080)?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    along(&every_way(c, &web)?, |client, target| {
        client.reaches(target, [&far]).map(drop)
    })
}

/// As on a node that announces its address over BGP.
fn an_address_on_loopback_comes_and_goes(c: &Cluster) -> Result<()> {
    let ((web, backends), [ips, _]) = (spread_service(c)?, new_subnet());
    let (outsider, pod) = (c.outsider("outsider")?, c.node(0).pod("client")?);
    outsider.route(ips.both(), c.node(0))?;
    let node_port = web.node_port(&c.node(0).at(ips), 80);

    set_on_loopback(c, "add", ips)?;
    for client in [&outsider, &pod, c.node(0)] {
        client.reaches(&node_port, &backends)?;
    }
    set_on_loopback(c, "delete", ips)?;
    [&outsider, &pod, c.node(0)]
        .iter()
        .try_for_each(|client| client.is_dropped(&node_port))
}

fn the_overlays_own_address(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let (v4, v6) = ("10.240.0.0".parse()?, "fd00:10::ffff".parse()?);
    let node_port = web.node_port(&c.node(0).at(Ips { v4, v6 }), 80);
    for client in [&c.node(2).pod("client")?, c.node(2), c.node(0)] {
        client.reaches(&node_port, &backends)?;
    }
    Ok(())
}

/// The main table has no route to it, as with a cloud CNI's second card.
fn a_backend_that_only_a_routing_rule_leads_to(c: &Cluster) -> Result<()> {
    let ((near, router), [ips, _]) = (second_network(c, "eth2")?, new_subnet());
    let far = assign(&router, "lo", ips)?;
    router.ip(&format!(
        "route replace default via {}\nroute replace ::/0 via {}",
        near.ips().v4,
        near.ips().v6
    ))?;
    for (family, (ip, via)) in ["-4", "-6"]
        .into_iter()
        .zip(ips.both().into_iter().zip(router.ips().both()))
    {
        c.node(0)
            .ip(&format!("route add {ip} via {via} table 100"))?;
        c.node(0).run(lab::program("ip")?.args([
            family,
            "rule",
            "add",
            "to",
            &ip.to_string(),
            "table",
            "100",
        ]))?;
    }
    let far = lab::eventually(|| far.serve("far", 8080))?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;

    along(&every_way(c, &web)?, |client, target| {
        c.node(0).ip("neighbour flush dev eth2")?;
        client.connect(target)?.reaches(&far)
    })
}

fn node_ports_only_on_the_listed_addresses(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let (near, far) = second_network(c, "eth3")?;
    let (primary, second) = (web.node_port(c.node(0), 80), web.node_port(&near, 80));
    let outsider = c.outsider("outsider")?;

    relaunch(c, &["--nodeport-addresses=primary"])?;
    outsider.reaches(&primary, &backends)?;
    far.is_refused(&second)?;

    relaunch(c, &["--nodeport-addresses=172.20.0.0/16,fd20::/32"])?;
    far.reaches(&second, &backends)?;
    outsider.is_refused(&primary)?;
    c.node(0).is_refused(&primary)?;

    // A family with no entry is served on every address.
    relaunch(c, &["--nodeport-addresses=172.20.0.0/16"])?;
    outsider.is_refused(primary.v4())?;
    outsider.reaches(primary.v6(), &backends).map(drop)
}
