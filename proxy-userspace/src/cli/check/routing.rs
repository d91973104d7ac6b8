//! Forwarding, routes and port ranges.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Result, bail};

use super::{Finding, sysctl};
use crate::cli::attachments::Devices;
use crate::cli::route;
use crate::config::Config;
use crate::datapath::Maps;
use crate::model::{Family, PerFamily};

const USUAL_NODE_PORTS: RangeInclusive<u64> = 30000..=32767;

/// Each family in use, with one of its ClusterIPs if an agent has written any.
fn families(config: &Config) -> Vec<(Family, Option<IpAddr>)> {
    let pinned = Maps::open(&config.pin_dir)
        .ok()
        .and_then(|maps| maps.cluster_ips.entries().ok());
    let mut ips: Vec<IpAddr> = pinned
        .into_iter()
        .flatten()
        .map(|(ip, _)| ip.into())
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
    families
}

pub fn forwarding(config: &Config) -> Result<Finding> {
    let (mut on, mut off) = (Vec::new(), Vec::new());
    for (family, _) in families(config) {
        let name = if family == Family::V4 {
            "ipv4/ip_forward"
        } else {
            "ipv6/conf/all/forwarding"
        };
        if sysctl(name)? == [0] {
            off.push(format!("net.{}", name.replace('/', ".")));
        } else {
            on.push(family.to_string());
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

/// The node's own packets are routed before any program sees them.
pub fn routes(config: &Config) -> Result<Finding> {
    const REMEDY: &str =
        "add a default route, or one for the Service range, through the node's main device";
    let mut devices = Devices::read()?;
    let mut found = Vec::new();
    for (family, sample) in families(config) {
        let (route, target) = match sample {
            Some(ip) => (route::lookup(&mut devices.netlink, ip), ip.to_string()),
            None => (
                route::default(&mut devices.netlink, family.unspecified()),
                format!("the {family} default"),
            ),
        };
        let Some(route) = route else {
            return Ok(match sample {
                Some(_) => Finding::fail(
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
        let device = devices.name(route.device);
        if devices
            .network
            .link(route.device)
            .is_some_and(|link| link.kind == "dummy")
        {
            return Ok(Finding::fail(
                format!("{target} is routed to the dummy device {device}, where no program runs"),
                REMEDY,
            ));
        }
        found.push(format!("{target} by {device}"));
    }
    Ok(Finding::ok(found.join(", ")))
}

pub fn snat_ports(config: &Config) -> Result<Finding> {
    let Some(ports) = &config.snat_ports else {
        return Ok(Finding::ok("netfilter picks masqueraded ports"));
    };
    let [low, high] = sysctl("ipv4/ip_local_port_range")?[..] else {
        bail!("net.ipv4.ip_local_port_range is not a range");
    };
    let (first, last) = (u64::from(*ports.start()), u64::from(*ports.end()));
    let overlaps: Vec<_> = [
        ("ephemeral ports", low..=high),
        ("usual NodePorts", USUAL_NODE_PORTS),
    ]
    .into_iter()
    .filter(|(_, other)| first <= *other.end() && *other.start() <= last)
    .map(|(name, other)| format!("the {name} ({}-{})", other.start(), other.end()))
    .collect();
    Ok(if overlaps.is_empty() {
        Finding::ok(format!(
            "{first}-{last} is clear of the ephemeral ports and the usual NodePorts"
        ))
    } else {
        Finding::warn(
            format!(
                "{first}-{last} overlaps {}, so more clashes have to be remapped",
                overlaps.join(" and ")
            ),
            "change --snat-port-range or net.ipv4.ip_local_port_range",
        )
    })
}
