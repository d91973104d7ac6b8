//! The addresses at which a Service port is reached.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::{FrontendKind, Notice, direct_return};
use crate::model::{Family, NodeFacts, Policy, Protocol, Service, ServicePort};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frontend {
    pub kind: FrontendKind,
    /// A NodePort has the unspecified IP of its family.
    pub address: SocketAddr,
    /// The internal traffic policy for a ClusterIP, and the external one otherwise.
    pub policy: Policy,
    /// The clients that may connect. `None` admits all.
    pub source_ranges: Option<Vec<IpNet>>,
    /// Outside clients' packets go to their backend's node unchanged.
    pub is_direct_return: bool,
}

/// A Service with the external addresses that it may have.
pub(super) struct Addresses<'a> {
    service: &'a Service,
    facts: &'a NodeFacts,
    external: Vec<(FrontendKind, IpAddr)>,
}

impl<'a> Addresses<'a> {
    pub fn admit(service: &'a Service, facts: &'a NodeFacts, notices: &mut Vec<Notice>) -> Self {
        // Load balancer addresses go first: repeating one as an externalIP must not lift its
        // source ranges.
        let balancers = service
            .load_balancer_ips
            .iter()
            .map(|&ip| (FrontendKind::LoadBalancer, ip));
        let external_ips = service
            .external_ips
            .iter()
            .map(|&ip| (FrontendKind::ExternalIp, ip));
        let mut external = Vec::new();
        for (kind, ip) in balancers.chain(external_ips) {
            let taken = service.cluster_ips[Family::of(ip)] == Some(ip)
                || external.iter().any(|&(_, admitted)| admitted == ip);
            match refusal(kind, ip, facts) {
                _ if taken => {}
                Some(notice) => notices.push(notice),
                None => external.push((kind, ip)),
            }
        }
        Self {
            service,
            facts,
            external,
        }
    }

    pub fn frontends(
        &self,
        cluster_ip: IpAddr,
        port: &ServicePort,
        notices: &mut Vec<Notice>,
    ) -> Vec<Frontend> {
        let family = Family::of(cluster_ip);
        let mut frontends =
            vec![self.frontend(FrontendKind::ClusterIp, (cluster_ip, port.port).into())];
        if let Some(node_port) = port.node_port {
            frontends.push(self.frontend(
                FrontendKind::NodePort,
                (family.unspecified(), node_port).into(),
            ));
        }
        for &(kind, ip) in self
            .external
            .iter()
            .filter(|(_, ip)| Family::of(*ip) == family)
        {
            let address = SocketAddr::new(ip, port.port);
            // With the API connection captured, the agent could never learn of the correction.
            if port.protocol == Protocol::Tcp && self.facts.api_servers.contains(&address) {
                notices.push(Notice::CapturesApiServer(address));
            } else {
                frontends.push(Frontend {
                    is_direct_return: direct_return::applies(self.service, port.protocol),
                    ..self.frontend(kind, address)
                });
            }
        }
        frontends
    }

    fn frontend(&self, kind: FrontendKind, address: SocketAddr) -> Frontend {
        let policy = match kind {
            FrontendKind::ClusterIp => self.service.internal_policy,
            _ => self.service.external_policy,
        };
        let source_ranges = match kind {
            FrontendKind::LoadBalancer => self.source_ranges(Family::of(address.ip())),
            _ => None,
        };
        Frontend {
            kind,
            address,
            policy,
            source_ranges,
            is_direct_return: false,
        }
    }

    fn source_ranges(&self, family: Family) -> Option<Vec<IpNet>> {
        let in_family = |net: &IpNet| Family::of(net.addr()) == family;
        let mut ranges: Vec<IpNet> = self
            .service
            .source_ranges
            .iter()
            .copied()
            .filter(in_family)
            .collect();
        if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0) {
            return None;
        }
        // The node reaches an address that is routed to itself with that address as its source.
        let node_ip = self.facts.primary_ips[family];
        if node_ip.is_some_and(|ip| ranges.iter().any(|range| range.contains(&ip))) {
            let balancers = self
                .service
                .load_balancer_ips
                .iter()
                .copied()
                .map(IpNet::from);
            ranges.extend(balancers.filter(in_family));
        }
        ranges.sort_unstable();
        ranges.dedup();
        Some(ranges)
    }
}

fn refusal(kind: FrontendKind, ip: IpAddr, facts: &NodeFacts) -> Option<Notice> {
    // Anyone who can create a Service picks its externalIPs, while only a controller writes its
    // status, so externalIPs are checked more strictly.
    let user_chosen = kind == FrontendKind::ExternalIp;
    let link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || (user_chosen && link_local) {
        return Some(Notice::SpecialAddress(ip));
    }
    let allowlist = facts
        .external_ip_allowlist
        .as_ref()
        .filter(|_| user_chosen)?;
    (!allowlist.iter().any(|net| net.contains(&ip))).then_some(Notice::NotAllowed(ip))
}
