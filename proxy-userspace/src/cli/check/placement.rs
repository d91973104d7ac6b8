//! The Services and pods that would be served otherwise because of how this node is set up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;

use super::cluster::Cluster;
use super::finding::Finding;
use super::routing;
use super::rulesets::{Chain, INPUT};
use crate::cli::devices::Devices;
use crate::config::{Config, DetectLocal, Mode, SocketLb};
use crate::model::{Family, Protocol};
use crate::network::IPVS_DEVICE;

/// kube-proxy masquerades a client outside the pod range, and the socket path can't.
pub fn pod_range(cluster: &Cluster, config: &Config) -> Result<Finding> {
    let facts = cluster.model.facts();
    let ranges: &[IpNet] = match config.detect_local {
        _ if config.socket_lb != SocketLb::All || config.masquerade_all => &[],
        DetectLocal::ClusterCidr => &config.cluster_cidrs,
        DetectLocal::NodeCidr => &facts.pod_cidrs,
        DetectLocal::BridgeInterface(_) | DetectLocal::InterfaceNamePrefix(_) => &[],
    };
    let range_that_lacks = |net: IpNet| {
        let mut ranges = ranges.iter();
        let range = ranges.find(|range| Family::of(range.addr()) == Family::of(net.addr()));
        range.filter(|range| !range.contains(&net))
    };
    let addresses = Devices::read()?.network.addresses;
    let is_nodes = |ip: IpAddr| {
        addresses.iter().any(|address| address.ip == ip)
            || facts.primary_ips.ips().any(|own| own == ip)
    };

    let mut outside = BTreeMap::new();
    for cidr in &facts.pod_cidrs {
        if let Some(range) = range_that_lacks(*cidr) {
            outside.insert(*cidr, format!("this Node's {cidr} is not within {range}"));
        }
    }
    for (key, _) in &cluster.plans {
        let slices = cluster.model.get(key).map_or(&[][..], |(_, slices)| slices);
        for endpoint in slices.iter().flat_map(|slice| &slice.endpoints) {
            let ip = endpoint.ip;
            if endpoint.node.as_ref() == Some(&facts.name)
                && let Some(range) = range_that_lacks(ip.into())
                && !is_nodes(ip)
            {
                let text = || format!("{ip}, an endpoint of {key}, is not in {range}");
                outside.entry(ip.into()).or_insert_with(text);
            }
        }
    }
    let remedy = "widen --cluster-cidr if it is too narrow; to go on masquerading these pods, use --socket-lb host";
    Ok(Finding::about(
        outside.into_values().map(|text| (text, remedy)),
        "no known pod of this node depends on being masqueraded",
        "kube-proxy masquerades these pods' connections to ClusterIPs, and the socket path doesn't",
    ))
}

/// No socket is tried. That would load the `sctp` module, which breaks SCTP stacks in user space.
pub fn has_sctp_conntrack() -> bool {
    let exists = |name| Path::new("/proc/sys/net/netfilter").join(name).exists();
    // Nothing can be told before conntrack is loaded.
    exists("nf_conntrack_sctp_timeout_established") || !exists("nf_conntrack_max")
}

pub fn sctp(cluster: &Cluster, is_translated: bool) -> Finding {
    let users = cluster.plans.iter().filter(|(_, plan)| {
        !is_translated && (plan.ports.iter()).any(|port| port.protocol == Protocol::Sctp)
    });
    let remedy = "use a kernel built with CONFIG_NF_CT_PROTO_SCTP";
    Finding::about(
        users.map(|(key, _)| (key.to_string(), remedy)),
        "conntrack can translate every Service's protocols",
        "this kernel's conntrack lacks SCTP, so the SCTP ports of these would not be served",
    )
}

/// In its iptables and IPVS modes, kube-proxy opens these ports in iptables' INPUT chain.
pub fn health_check_ports(cluster: &Cluster, chains: &[Chain], config: &Config) -> Finding {
    let closed = chains.iter().find(|chain| {
        config.mode != Mode::Nftables
            && chain.filters_at == Some(INPUT)
            && chain.drops_by_default
            && chain.is_iptables_filter("INPUT")
    });
    let Some(closed) = closed else {
        return Finding::ok("kube-proxy opens no INPUT chain that would stay closed");
    };
    let remedy = "accept TCP to these ports, or to the whole NodePort range, in that chain";
    let ports = cluster.plans.iter().filter_map(|(key, plan)| {
        Some((format!("{key}: port {}", plan.health_check?.port), remedy))
    });
    Finding::about(
        ports,
        "no Service has a health check port",
        &format!(
            "the policy is DROP in {}, where kube-proxy opens these ports and the agent doesn't",
            closed.title()
        ),
    )
}

/// IPVS mode binds external addresses to the node, which then answers ARP for them unless
/// `strictARP` has told it not to.
pub fn arp(cluster: &Cluster, config: &Config) -> Result<Finding> {
    let is_strict = routing::is_on("net.ipv4.conf.all.arp_ignore")?;
    if config.mode != Mode::Ipvs || is_strict {
        return Ok(Finding::ok("kube-proxy answers ARP for no Service"));
    }
    let subnets: Vec<_> = getifaddrs()?
        .filter(|own| own.interface_name != IPVS_DEVICE)
        .filter_map(|own| {
            let v4 = |address: Option<SockaddrStorage>| Some(address?.as_sockaddr_in()?.ip());
            IpNet::with_netmask(v4(own.address)?.into(), v4(own.netmask)?.into()).ok()
        })
        .collect();
    let is_neighbour = |ip: &IpAddr| {
        subnets.iter().any(|subnet| subnet.contains(ip))
            && subnets.iter().all(|subnet| subnet.addr() != *ip)
    };
    let remedy = "unless a machine has the address, announce it with MetalLB or kube-vip, or route it to a node";
    let mut items = BTreeSet::new();
    for (key, plan) in &cluster.plans {
        let frontends = plan.ports.iter().flat_map(|port| &port.frontends);
        let ips = frontends.map(|frontend| frontend.address.ip());
        items.extend((ips.filter(is_neighbour)).map(|ip| (format!("{key}: {ip}"), remedy)));
    }
    Ok(Finding::about(
        items,
        "no Service has an address on this node's links",
        "in ipvs mode the node answers ARP for these addresses, and with the agent it doesn't",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Event, Model, Object, ServiceKey, samples};

    #[test]
    fn sctp_services_are_named_only_where_conntrack_lacks_it() {
        let mut model = Model::new(samples::facts());
        for (name, protocol) in [("web", Protocol::Tcp), ("diameter", Protocol::Sctp)] {
            let mut service = samples::service();
            service.ports[0].protocol = protocol;
            let key = ServiceKey::new("default", name);
            model.apply(Event::Put(Object::Service(key, service.into())));
        }
        let cluster = Cluster::new(model);
        assert_eq!(sctp(&cluster, false).items, ["default/diameter"]);
        assert_eq!(sctp(&cluster, true).remedy, None);
    }
}
