//! The life of a ClusterIP Service.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Cni, Config, Family, Kind, Proxy, Source, Targets};
use lab::{eventually, scenario, sctp, tcp, udp};
use serde_json::json;

use crate::ways::{every_way_in, one_backend_per_node};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(conformance_basic_endpoints).when(|_| true),
        scenario!(conformance_multiport_endpoints),
        scenario!(conformance_same_port_with_two_protocols),
        scenario!(conformance_external_name_to_cluster_ip),
        scenario!(conformance_cluster_ip_to_external_name),
        scenario!(conformance_two_hundred_services).when(routed_with_api_server),
        scenario!(each_protocol_of_a_port_has_its_own_backends),
        scenario!(up_and_down),
        scenario!(recreated_under_the_same_name),
        scenario!(an_unnamed_port),
        scenario!(a_single_stack_service_has_nothing_in_the_other_family),
        scenario!(an_undefined_port_is_refused)
            .when(|config| config.launch.proxy != Proxy::Iptables),
        scenario!(an_unallocated_address_is_dropped_and_another_proxys_is_not)
            .when(|config| config.source == Source::Kubernetes && config.cni == Cni::Routed)
            .alone()
            .ours_only("kube-proxy drops the addresses of other proxies' Services too"),
        scenario!(an_sctp_port_leaves_the_other_ports_working),
        scenario!(an_address_from_a_new_service_cidr),
        scenario!(the_proxy_answers_on_its_own_ports),
    ]
}

fn conformance_basic_endpoints(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);

    let mut web = c.service("web", |s| s.backends([&a]))?;
    client.reaches(web.cluster_ip(80), [&a])?;
    web.change(|s| s.backends([&a, &b]))?;
    client.reaches(web.cluster_ip(80), [&a, &b])?;
    web.change(|s| s.backends([&b]))?;
    client.reaches(web.cluster_ip(80), [&b])?;
    web.change(|s| s.backends([]))?;
    client.is_refused(web.cluster_ip(80))
}

fn conformance_multiport_endpoints(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let a = c.node(0).pod("a")?.serve("a", 100)?;
    let b = c.node(1).pod("b")?.serve("b", 101)?;

    let web = c.service("web", |s| {
        s.ports([tcp(80).named("first"), tcp(81).named("second")])
            .endpoints([a.endpoint().only("first"), b.endpoint().only("second")])
    })?;
    client.reaches(web.cluster_ip(80), [&a])?;
    client.reaches(web.cluster_ip(81), [&b]).map(drop)
}

fn conformance_same_port_with_two_protocols(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let mut web = c.service("web", |s| s.ports([tcp(80), udp(80)]).backends([&a]))?;
    let port_80 = web.cluster_ip(80);
    client.reaches(&port_80, [&a])?;

    web.change(|s| s.ports([tcp(80)]))?;
    client.reaches(port_80.tcp(), [&a])?;
    client.cannot_reach(port_80.udp())?;

    web.change(|s| s.ports([udp(80)]))?;
    client.reaches(port_80.udp(), [&a])?;
    client.cannot_reach(port_80.tcp())
}

fn conformance_external_name_to_cluster_ip(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.kind(Kind::ExternalName))?;

    web.change(|s| s.kind(Kind::ClusterIp).backends([&a]))?;
    every_way_in(c, &web)?.reach([&a])
}

fn conformance_cluster_ip_to_external_name(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let mut web = c.service("web", |s| s.backends([&a]))?;
    let clients = every_way_in(c, &web)?;
    clients.reach([&a])?;

    web.change(|s| s.kind(Kind::ExternalName))?;
    clients.reach_nothing()
}

/// The pod network plays no part in this, so one shape is enough.
fn conformance_two_hundred_services(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let create = |_| {
        c.service_nowait("many", |s| {
            s.families(&[Family::V4]).ports([tcp(80)]).backends([&a])
        })
    };
    let services = (0..200).map(create).collect::<Result<Vec<_>>>()?;
    c.settle()?;

    let all: Targets = services
        .iter()
        .flat_map(|service| service.cluster_ip(80))
        .collect();
    client.reaches(all, [&a]).map(drop)
}

fn routed_with_api_server(config: &Config) -> bool {
    config.cni == Cni::Routed && config.source == Source::Kubernetes
}

fn each_protocol_of_a_port_has_its_own_backends(c: &Cluster) -> Result<()> {
    let over_tcp = c.node(0).pod("tcp")?.serve("tcp", 1053)?;
    let over_udp = c.node(1).pod("udp")?.serve("udp", 2053)?;
    let mut dns = c.service("dns", |s| {
        s.kind(Kind::LoadBalancer).endpoints([
            over_tcp.endpoint().only("tcp-80"),
            over_udp.endpoint().only("udp-80"),
        ])
    })?;
    let clients = every_way_in(c, &dns)?;
    clients.tcp().reach([&over_tcp])?;
    clients.udp().reach([&over_udp])?;

    dns.change(|s| s.ports([tcp(80)]).backends([&over_tcp]))?;
    clients.tcp().reach([&over_tcp])?;
    clients.udp().reach_nothing()
}

fn up_and_down(c: &Cluster) -> Result<()> {
    let [a, b, third] = one_backend_per_node(c)?;
    let first = c.service_nowait("first", |s| s.backends([&a, &b, &third]))?;
    let second = c.service("second", |s| s.backends([&a, &b, &third]))?;
    let (to_first, to_second) = (every_way_in(c, &first)?, every_way_in(c, &second)?);
    to_first.reach([&a, &b, &third])?;
    to_second.reach([&a, &b, &third])?;

    first.delete()?;
    to_first.reach_nothing()?;
    to_second.reach([&a, &b, &third])?;

    let newcomer = c.service("newcomer", |s| s.backends([&a, &b]))?;
    every_way_in(c, &newcomer)?.reach([&a, &b])?;
    to_second.reach([&a, &b, &third])
}

fn recreated_under_the_same_name(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let old = c.service("web", |s| s.backends([&a]))?;
    let (name, old_address) = (old.name.clone(), old.cluster_ip(80));

    drop(old);
    let new = c.service("web", |s| s.named(&name).backends([&a]))?;
    client.reaches(new.cluster_ip(80), [&a])?;
    client.cannot_reach(old_address)
}

fn an_unnamed_port(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let web = c.service("web", |s| s.ports([tcp(80).named("")]).backends([&a]))?;
    client.reaches(web.cluster_ip(80), [&a]).map(drop)
}

fn a_single_stack_service_has_nothing_in_the_other_family(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    for family in Family::BOTH {
        let web = c.service("web", |s| {
            s.kind(Kind::NodePort).families(&[family]).backends([&a])
        })?;
        every_way_in(c, &web)?.reach([&a])?;

        let node_port = Targets::new(c.node(0).ips().both(), web.node_ports[&80]);
        a.cannot_reach(node_port.filter(|target| target.family() != family))?;
    }
    Ok(())
}

/// kube-proxy's iptables mode has no rule for this, and sends the packet on.
fn an_undefined_port_is_refused(c: &Cluster) -> Result<()> {
    let (client, a) = (c.node(0).pod("client")?, c.node(1).backend("a")?);
    let web = c.service("web", |s| s.ports([tcp(80)]).backends([&a]))?;

    client.is_refused(Targets::new(web.cluster_ips.both(), 81))?;
    client.is_refused(Targets::new(web.cluster_ips.both(), 80).udp())
}

fn an_unallocated_address_is_dropped_and_another_proxys_is_not(c: &Cluster) -> Result<()> {
    const LABEL: &str = "service.kubernetes.io/service-proxy-name";
    lab::fixtures::relaunch(c, &["--proxy-mode=nftables"])?;
    let (client, other) = (c.node(0).pod("client")?, c.node(0).backend("other")?);
    let web = c.service("web", |s| {
        s.labels.insert(LABEL.into(), "another".into());
        s
    })?;
    // The other proxy is a pod that owns the addresses.
    let ips = web.cluster_ips;
    other.ip(&format!(
        "address add {} dev eth0\naddress add {} dev eth0 nodad",
        ips.v4, ips.v6
    ))?;
    c.node(0).route(ips.both(), &other)?;
    let targets = || Targets::new(ips.both(), 81);
    client.is_refused(targets())?;

    web.delete()?;
    client.is_dropped(targets())
}

fn an_sctp_port_leaves_the_other_ports_working(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("signalling", |s| {
        s.kind(Kind::NodePort)
            .ports([sctp(3868), tcp(80), udp(80)])
            .backends([&a])
    })?;
    every_way_in(c, &web)?.reach([&a])
}

fn an_address_from_a_new_service_cidr(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    c.apply(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "more"},
        "spec": {"cidrs": ["10.97.0.0/24"]},
    }))?;

    // The API server takes a moment to allocate from it.
    let web = eventually(|| {
        c.service_nowait("web", |s| {
            s.cluster_ips.v4 = Ipv4Addr::new(10, 97, 0, 10);
            s.kind(Kind::NodePort).backends([&a])
        })
    })?;
    c.settle()?;
    every_way_in(c, &web)?.reach([&a])
}

fn the_proxy_answers_on_its_own_ports(c: &Cluster) -> Result<()> {
    let get = |port, path| {
        c.node(0)
            .http_get(SocketAddr::from((Ipv4Addr::LOCALHOST, port)), path)
    };
    for path in ["/healthz", "/livez"] {
        let (status, response) = get(10256, path)?;
        ensure!(
            status == 200 && response.contains("lastUpdated"),
            "{path} gave {response}"
        );
    }
    let (status, response) = get(10249, "/proxyMode")?;
    ensure!(status == 200, "/proxyMode gave {response}");

    let (_, response) = get(10249, "/metrics")?;
    let (_, page) = response.split_once("\r\n\r\n").context("no body")?;
    ensure!(page.contains("\nkubeproxy_"), "/metrics gave {response}");
    for sample in page.lines().filter(|line| !line.starts_with('#')) {
        let value = sample
            .rsplit_once(' ')
            .map(|(_, value)| value.parse::<f64>());
        ensure!(matches!(value, Some(Ok(_))), "{sample:?} is no sample");
    }
    Ok(())
}
