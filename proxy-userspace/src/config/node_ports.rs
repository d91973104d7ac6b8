//! Which of the node's addresses serve NodePorts.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::values::{self, Parsed};
use crate::model::{Family, PerFamily};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePortAddresses {
    pub cidrs: Vec<IpNet>,
    pub primary: bool,
    /// Whether 127.0.0.0/8 may serve at all.
    pub loopback: bool,
}

impl NodePortAddresses {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let mut parsed = Self::default();
        for item in values::items(text) {
            match item {
                "primary" => parsed.primary = true,
                "all" => parsed
                    .cidrs
                    .extend(Family::ALL.map(|family| IpNet::new_assert(family.unspecified(), 0))),
                "localhost" => parsed.cidrs.extend([
                    IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8).trunc(),
                    IpAddr::from(Ipv6Addr::LOCALHOST).into(),
                ]),
                _ => parsed
                    .cidrs
                    .push(values::cidr(item).or(Err("expected CIDRs, primary, localhost or all"))?),
            }
        }
        parsed.loopback = parsed.cidrs.iter().any(|cidr| cidr.addr().is_loopback());
        Ok(parsed)
    }

    /// Whether no address is ruled out in either family. Loopback has its own rule, in `loopback`.
    pub fn serves_everywhere(&self) -> bool {
        Family::ALL.into_iter().all(|family| {
            let mut listed = self.listed(family).peekable();
            (listed.peek().is_none() && !self.primary) || listed.any(|cidr| cidr.prefix_len() == 0)
        })
    }

    fn listed(&self, family: Family) -> impl Iterator<Item = IpNet> {
        let cidrs = self.cidrs.iter().copied();
        cidrs.filter(move |cidr| Family::of(cidr.addr()) == family)
    }

    /// Whether `ip`, an address of this node, serves NodePorts.
    pub fn serves(&self, ip: IpAddr, primary_ips: &PerFamily<Option<IpAddr>>) -> bool {
        if ip.is_loopback() && !(self.loopback && ip.is_ipv4()) {
            return false;
        }
        let family = Family::of(ip);
        let primary = primary_ips[family]
            .filter(|_| self.primary)
            .map(IpNet::from);
        let mut entries = self.listed(family).chain(primary).peekable();
        // A family with no entry is unrestricted.
        entries.peek().is_none() || entries.any(|cidr| cidr.contains(&ip))
    }
}
