//! Forwarding, bridging and routes.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::cluster::Cluster;
use super::finding::Finding;
use crate::cli::devices::Devices;
use crate::cli::output::some_of;
use crate::config::Config;
use crate::datapath::Maps;
use crate::model::{Family, PerFamily};
use crate::network::route;

/// Each family in use, with one of its ClusterIPs if any is known.
pub type Families = [(Family, Option<IpAddr>)];

pub fn families(config: &Config, cluster: Option<&Cluster>) -> Box<Families> {
    let pinned = Maps::open(&config.pin_dir)
        .ok()
        .and_then(|maps| maps.cluster_ips.entries().ok());
    let mut ips: Vec<IpAddr> = pinned
        .into_iter()
        .flatten()
        .map(|(ip, _)| ip.into())
        .chain(cluster.into_iter().flat_map(Cluster::cluster_ips))
        .collect();
    ips.sort();
    let samples = PerFamily::first_of(ips);
    let has_pods = |family| {
        config
            .cluster_cidrs
            .iter()
            .any(|cidr| Family::of(cidr.addr()) == family)
    };
    let mut families: Vec<_> = Family::ALL.map(|family| (family, samples[family])).into();
    families.retain(|(family, sample)| sample.is_some() || has_pods(*family));
    if families.is_empty() {
        families.push((Family::of(config.bind_address), None));
    }
    families.into()
}

pub fn forwarding(families: &Families) -> Result<Finding> {
    let (mut on, mut off) = (Vec::new(), Vec::new());
    for (family, _) in families {
        let name = match family {
            Family::V4 => "net.ipv4.ip_forward",
            Family::V6 => "net.ipv6.conf.all.forwarding",
        };
        if is_on(name)? {
            on.push(family.to_string());
        } else {
            off.push(name);
        }
    }
    Ok(if off.is_empty() {
        Finding::ok(format!("on for {}", on.join(" and ")))
    } else {
        Finding::fail(
            format!("off: {}", off.join(", ")),
            format!("sysctl -w {}=1", off.join("=1 ")),
        )
    })
}

/// The node's own packets are routed before netfilter sees them, as under kube-proxy.
pub fn routes(families: &Families) -> Result<Finding> {
    const REMEDY: &str = "add a default route, or one for the Service range";
    let mut devices = Devices::read()?;
    let mut found = Vec::new();
    for &(family, sample) in families {
        let (route, target) = match sample {
            Some(ip) => (route::lookup(&mut devices.netlink, ip), ip.to_string()),
            None => (
                route::default(&mut devices.netlink, family.unspecified()),
                format!("the {family} default"),
            ),
        };
        let Some(route) = route else {
            return Ok(match sample {
                Some(_) => Finding::warn(
                    format!("the node's own processes have no route to {target}"),
                    REMEDY,
                ),
                None => Finding::warn(
                    format!(
                        "there is no {family} default route, and the Service range is not known yet"
                    ),
                    REMEDY,
                ),
            });
        };
        found.push(format!("{target} by {}", devices.name(route.device)));
    }
    Ok(Finding::ok(found.join(", ")))
}

/// Without it, a reply between two pods on one bridge never meets conntrack's NAT.
pub fn bridge_netfilter(families: &Families) -> Result<Finding> {
    let devices = Devices::read()?;
    let bridges: BTreeSet<_> = (devices.network.pod_devices())
        .filter_map(|link| link.controller)
        .map(|bridge| devices.name(bridge))
        .collect();
    if bridges.is_empty() {
        return Ok(Finding::ok("no pod is on a bridge"));
    }
    let parameters = families.iter().map(|(family, _)| match family {
        Family::V4 => "net.bridge.bridge-nf-call-iptables",
        Family::V6 => "net.bridge.bridge-nf-call-ip6tables",
    });
    // They don't exist until the module is loaded.
    let off: Vec<_> = parameters
        .filter(|name| !is_on(name).unwrap_or(false))
        .collect();
    let bridges = some_of(bridges);
    Ok(if off.is_empty() {
        Finding::ok(format!("on for {bridges}"))
    } else {
        Finding::warn(
            format!("off, so the conntrack path can't connect two pods on {bridges}"),
            format!("modprobe br_netfilter; sysctl -w {}=1", off.join("=1 ")),
        )
    })
}

pub fn is_on(parameter: &str) -> Result<bool> {
    let text = fs::read_to_string(format!("/proc/sys/{}", parameter.replace('.', "/")));
    Ok(text
        .with_context(|| format!("can't read {parameter}"))?
        .trim()
        != "0")
}
