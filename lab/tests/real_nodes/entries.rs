//! Connection tracking entries that go too early, or must go at once.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use lab::fixtures::{Rules, every_way, from_cluster, from_outside, in_both_families, is_tcp};
use lab::fixtures::{outsider, relaunch, run_lines};
use lab::suite::Scenario;
use lab::{Backend, Cluster, Connection, Kind, Outcome, PATIENCE, SILENCE, in_parallel, scenario};

use crate::tools::{expect_in_conntrack, is_in_conntrack, open, selector, still_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_connection_whose_entry_is_deleted_does_not_hang),
        scenario!(a_connection_that_moves_to_another_node_does_not_hang),
        scenario!(a_udp_entry_goes_with_its_backend_and_no_other_does),
        scenario!(a_udp_entry_in_a_zone_goes_with_its_backend),
        scenario!(an_untranslated_udp_entry_goes_when_its_service_comes),
        scenario!(a_connection_that_outlives_its_entry_does_not_hang).alone(),
    ]
}

/// With one backend, a connection carries on if its source stays the same, and is reset if not.
fn carry_on_or_are_reset(flows: &mut [Connection], backend: &Backend) -> Result<()> {
    in_parallel(flows, |flow| match flow.ask(PATIENCE) {
        Outcome::Answered(answer) if answer.backend == backend.name() => Ok(()),
        Outcome::Failed(ErrorKind::ConnectionReset) => Ok(()),
        outcome => bail!("{}: {outcome}", selector(flow)?),
    })
    .map(drop)
}

fn connect_every_way(c: &Cluster, web: &lab::Spec, backend: &Backend) -> Result<Vec<Connection>> {
    let mut flows = Vec::new();
    for (client, target) in every_way(c, web)?.iter().filter(is_tcp) {
        flows.extend(open(client, (*target).into(), backend)?);
    }
    let sandbox = c.node(0).unhooked_pod("sandbox")?;
    flows.extend(open(&sandbox, web.cluster_ip(80).tcp(), backend)?);
    // A delayed ACK would make a new entry.
    thread::sleep(SILENCE);
    Ok(flows)
}

fn a_connection_that_outlives_its_entry_does_not_hang(c: &Cluster) -> Result<()> {
    let mut launch = c.config().launch.flags.clone();
    launch.push("--conntrack-tcp-timeout-established=2s".into());
    relaunch(c, &Vec::from_iter(launch.iter().map(String::as_str)))?;
    let far = c.node(1).backend("far")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    let mut flows = connect_every_way(c, &web, &far)?;

    thread::sleep(Duration::from_secs(3));
    expect_in_conntrack(c.node(0), &flows, false)?;
    carry_on_or_are_reset(&mut flows, &far)
}

fn a_connection_whose_entry_is_deleted_does_not_hang(c: &Cluster) -> Result<()> {
    let far = c.node(1).backend("far")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&far]))?;
    let mut flows = connect_every_way(c, &web, &far)?;

    for flow in &flows {
        if is_in_conntrack(c.node(0), flow)? {
            run_lines(c.node(0), &format!("conntrack -D {}", selector(flow)?))?;
        }
    }
    carry_on_or_are_reset(&mut flows, &far)
}

/// As when a router's set of equal-cost next hops changes.
fn a_connection_that_moves_to_another_node_does_not_hang(c: &Cluster) -> Result<()> {
    for backend in [c.node(0).backend("near")?, c.node(1).backend("far")?] {
        let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&backend]))?;
        let client = outsider(c, &web)?;
        let mut over_tcp = open(&client, web.balancer(80).tcp(), &backend)?;
        let mut over_udp = open(&client, web.balancer(80).udp(), &backend)?;
        thread::sleep(SILENCE);

        client.route(web.balancer_ips.clone(), c.node(1))?;
        carry_on_or_are_reset(&mut over_tcp, &backend)?;
        still_reach(&mut over_udp, &backend)?;
    }
    Ok(())
}

fn a_udp_entry_goes_with_its_backend_and_no_other_does(c: &Cluster) -> Result<()> {
    let (node, old, new) = (
        c.node(0),
        c.node(1).backend("old")?,
        c.node(1).backend("new")?,
    );
    let mut dns = c.service_nowait("dns", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let other = c.service("other", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let (pod, client) = (node.pod("client")?, outsider(c, &dns)?);

    let mut stale = open(&client, from_outside(c, &dns).udp(), &old)?;
    stale.extend(open(node, from_cluster(c, &dns).udp(), &old)?);
    stale.extend(open(&pod, from_outside(c, &dns).udp(), &old)?);
    let unrelated = from_outside(c, &dns).tcp() + from_outside(c, &other) + old.direct();
    let mut kept = open(&pod, unrelated, &old)?;
    expect_in_conntrack(node, &stale, true)?;

    dns.change(|s| s.backends([&new]))?;
    expect_in_conntrack(node, &stale, false)?;
    expect_in_conntrack(node, &kept, true)?;
    still_reach(&mut stale, &new)?;
    still_reach(&mut kept, &old)
}

/// Some CNIs track their traffic in a zone of its own, where a deletion must name the zone.
fn a_udp_entry_in_a_zone_goes_with_its_backend(c: &Cluster) -> Result<()> {
    let (node, old, new) = (
        c.node(0),
        c.node(1).backend("old")?,
        c.node(1).backend("new")?,
    );
    let mut dns = c.service("dns", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let pod = node.pod("client")?;
    let rules = in_both_families([pod.ips(), old.ips(), new.ips()], |ip, [pod, old, new]| {
        format!("{ip} saddr {{ {pod}, {old}, {new} }} ct zone set 7")
    });
    let chain = format!("chain zones {{ type filter hook prerouting priority raw\n{rules} }}");
    let _zone = Rules::add(node, "zones", &chain)?;

    let mut flows = open(&pod, from_cluster(c, &dns).udp(), &old)?;
    dns.change(|s| s.backends([&new]))?;
    still_reach(&mut flows, &new)
}

/// A client that keeps sending would keep such an entry alive for ever.
fn an_untranslated_udp_entry_goes_when_its_service_comes(c: &Cluster) -> Result<()> {
    let (node, far) = (c.node(0), c.node(1).backend("far")?);
    let spec = c
        .service_nowait("dns", |s| s.kind(Kind::LoadBalancer).backends([&far]))?
        .delete()?;
    let mut flows = Vec::new();
    for (client, target) in every_way(c, &spec)?.iter().filter(|way| !is_tcp(way)) {
        flows.push(client.connect(*target)?);
    }
    in_parallel(&mut flows, |flow| {
        if let outcome @ Outcome::Answered(_) = flow.ask(SILENCE) {
            bail!("{} has no Service yet, and was {outcome}", flow.target());
        }
        flow.socket().take_error()?;
        Ok(())
    })?;
    // nftables mode drops a packet for an unallocated ClusterIP, which then leaves no entry.
    flows.sort_by_key(|flow| spec.cluster_ips.contains(flow.target().address.ip()));
    let external = flows.partition_point(|f| !spec.cluster_ips.contains(f.target().address.ip()));
    expect_in_conntrack(node, &flows[..external], true)?;

    let _dns = c.service("dns", |s| s.with(|s| *s = spec))?;
    still_reach(&mut flows, &far)
}
