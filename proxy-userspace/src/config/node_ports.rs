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

    /// Whether `ip`, an address of this node, serves NodePorts.
    pub fn serves(&self, ip: IpAddr, primary_ips: &PerFamily<Option<IpAddr>>) -> bool {
        if ip.is_loopback() && !(self.loopback && ip.is_ipv4()) {
            return false;
        }
        let family = Family::of(ip);
        let primary = primary_ips[family]
            .filter(|_| self.primary)
            .map(IpNet::from);
        let listed = self
            .cidrs
            .iter()
            .copied()
            .filter(|cidr| Family::of(cidr.addr()) == family);
        let mut entries = listed.chain(primary).peekable();
        // A family with no entry is unrestricted.
        entries.peek().is_none() || entries.any(|cidr| cidr.contains(&ip))
    }
}
