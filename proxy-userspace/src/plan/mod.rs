//! kube-proxy's rules, as a pure function from one Service, its slices and the node's facts to
//! frontends and backends.

mod backends;
mod frontends;
mod notice;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

pub use proxy_common::service::{FrontendKind, Scheduler};

pub use crate::model::{Family, NodeFacts, PerFamily, Policy, Protocol};
use crate::model::{Model, Name, Service, ServiceKey, ServicePort, Slice};
use backends::Selection;
pub use backends::{Backend, EndpointExplanation, Verdict};
use frontends::Addresses;
pub use frontends::Frontend;
pub use notice::Notice;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePlan {
    /// Kept apart from the ports, so that undefined ports can be refused.
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<PortPlan>,
    pub health_check: Option<HealthCheck>,
    pub notices: Vec<Notice>,
}

/// One Service port in one family. Its frontends share backends and session affinity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub name: Name,
    pub protocol: Protocol,
    pub family: Family,
    /// The ClusterIP comes first. No address appears twice.
    pub frontends: Vec<Frontend>,
    /// Every endpoint that is serving or in a set, once, sorted by address.
    pub backends: Vec<Backend>,
    /// Whether any node has a usable endpoint. An empty set drops if so, and rejects if not.
    pub has_endpoints: bool,
    pub affinity_seconds: Option<u32>,
    pub scheduler: Scheduler,
    /// The socket and tc paths must leave this port to conntrack.
    pub conntrack_only: bool,
}

/// A `healthCheckNodePort`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    /// Distinct ready addresses on this node, for the families that the Service has.
    pub local_ready: PerFamily<Option<u32>>,
}

/// Why each endpoint of one [`PortPlan`] is in or out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortExplanation {
    pub name: Name,
    pub protocol: Protocol,
    pub family: Family,
    pub endpoints: Vec<EndpointExplanation>,
}

/// The plan of a Service in the model, or `None` if there is no such Service.
pub fn plan_of(model: &Model, key: &ServiceKey) -> Option<ServicePlan> {
    model
        .get(key)
        .map(|(service, slices)| plan(service, slices, model.facts()))
}

pub fn plan(service: &Service, slices: &[Slice], facts: &NodeFacts) -> ServicePlan {
    let mut notices: Vec<_> = service
        .invalid
        .iter()
        .cloned()
        .map(Notice::Invalid)
        .collect();
    let conntrack_only = conntrack_only(service, &mut notices);
    let scheduler = scheduler(service, facts, &mut notices);
    let addresses = Addresses::admit(service, facts, &mut notices);

    let ports = proxied_ports(service)
        .map(|(cluster_ip, port)| {
            let family = Family::of(cluster_ip);
            let selection = Selection::new(port, family, slices, facts);
            PortPlan {
                name: port.name.clone(),
                protocol: port.protocol,
                family,
                frontends: addresses.frontends(cluster_ip, port, &mut notices),
                backends: selection.backends(),
                has_endpoints: selection.has_endpoints(),
                affinity_seconds: service.affinity_seconds,
                scheduler,
                conntrack_only,
            }
        })
        .collect();

    ServicePlan {
        cluster_ips: service.cluster_ips.ips().collect(),
        ports,
        health_check: health_check(service, slices, facts),
        notices,
    }
}

/// The reasons behind [`plan`]'s sets, in the order of its ports.
pub fn explain(service: &Service, slices: &[Slice], facts: &NodeFacts) -> Vec<PortExplanation> {
    proxied_ports(service)
        .map(|(cluster_ip, port)| {
            let family = Family::of(cluster_ip);
            let endpoints = Selection::new(port, family, slices, facts).explain();
            PortExplanation {
                name: port.name.clone(),
                protocol: port.protocol,
                family,
                endpoints,
            }
        })
        .collect()
}

/// A family without a ClusterIP has no frontend of any kind.
fn proxied_ports(service: &Service) -> impl Iterator<Item = (IpAddr, &ServicePort)> {
    service
        .cluster_ips
        .ips()
        .flat_map(|cluster_ip| service.ports.iter().map(move |port| (cluster_ip, port)))
}

fn conntrack_only(service: &Service, notices: &mut Vec<Notice>) -> bool {
    let Some(name) = &service.datapath else {
        return false;
    };
    let is_known = name.as_str() == "conntrack";
    if !is_known {
        notices.push(Notice::UnknownDatapath(name.clone()));
    }
    is_known
}

fn scheduler(service: &Service, facts: &NodeFacts, notices: &mut Vec<Notice>) -> Scheduler {
    let fallback = facts.default_scheduler;
    let Some(name) = &service.scheduler else {
        return fallback;
    };
    Scheduler::from_name(name.as_str()).unwrap_or_else(|| {
        notices.push(Notice::UnknownScheduler {
            name: name.clone(),
            fallback,
        });
        fallback
    })
}

fn health_check(service: &Service, slices: &[Slice], facts: &NodeFacts) -> Option<HealthCheck> {
    let count = |family| {
        let mut ips: Vec<IpAddr> = slices
            .iter()
            .filter(|slice| slice.family == family && !slice.ports.is_empty())
            .flat_map(|slice| &slice.endpoints)
            .filter(|endpoint| endpoint.ready && endpoint.node.as_ref() == Some(&facts.name))
            .map(|endpoint| endpoint.ip)
            .collect();
        ips.sort_unstable();
        ips.dedup();
        ips.len() as u32
    };
    Some(HealthCheck {
        port: service.health_check_port?,
        local_ready: PerFamily::from_fn(|family| {
            service.cluster_ips[family].map(|_| count(family))
        }),
    })
}
