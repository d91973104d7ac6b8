//! kube-proxy's rules, as a pure function from one Service, its slices and the node's facts to
//! frontends and backends.

mod amendment;
mod backends;
mod direct_return;
mod frontends;
mod notice;
mod records;
mod split;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

pub use proxy_common::service::{FrontendKind, Scheduler};

pub use crate::model::{Family, NodeFacts, PerFamily, Policy, Protocol};
use crate::model::{Model, Service, ServiceKey, ServicePort, Slice};
pub use amendment::{Amendment, amendment};
use backends::Selection;
pub use backends::{Backend, EndpointExplanation, Verdict};
use frontends::Addresses;
pub use frontends::Frontend;
pub use notice::Notice;
pub use records::{Care, HealthCheck, PortExplanation, PortPlan, ServicePlan, Target};

/// The plan of a Service in the model, or `None` if there is no such Service.
pub fn plan_of(model: &Model, key: &ServiceKey) -> Option<ServicePlan> {
    plan_with(model, key, model.facts())
}

/// The same, with other facts than the model's.
pub fn plan_with(model: &Model, key: &ServiceKey, facts: &NodeFacts) -> Option<ServicePlan> {
    let (service, slices) = model.get(key)?;
    let mut plan = plan(service, slices, facts);
    split::add_targets(&mut plan, &split::targets(model, key, service), facts);
    Some(plan)
}

/// The reasons behind [`plan_of`]'s sets. A port's own endpoints come before its targets'.
pub fn explain_of(model: &Model, key: &ServiceKey) -> Option<Vec<PortExplanation>> {
    let (service, slices) = model.get(key)?;
    let mut ports = explain(service, slices, model.facts());
    split::explain_targets(
        &mut ports,
        &split::targets(model, key, service),
        model.facts(),
    );
    Some(ports)
}

/// It leaves out the Service's split, which needs other Services.
pub fn plan(service: &Service, slices: &[Slice], facts: &NodeFacts) -> ServicePlan {
    let mut notices: Vec<_> = service
        .invalid
        .iter()
        .cloned()
        .map(Notice::Invalid)
        .collect();
    let conntrack_only = conntrack_only(service, &mut notices);
    let scheduler = scheduler(service, facts, &mut notices);
    let care = care(service, scheduler, facts, &mut notices);
    notices.extend(direct_return::obstacle(service).map(Notice::NoDirectReturn));
    let addresses = Addresses::admit(service, facts, &mut notices);

    let ports = proxied_ports(service)
        .map(|(cluster_ip, port)| {
            let family = Family::of(cluster_ip);
            let selection = selection(service, port, family, slices, facts);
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
                care,
                split: Vec::new(),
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
            let endpoints = selection(service, port, family, slices, facts).explain();
            PortExplanation {
                name: port.name.clone(),
                protocol: port.protocol,
                family,
                endpoints,
            }
        })
        .collect()
}

fn selection<'a>(
    service: &Service,
    port: &ServicePort,
    family: Family,
    slices: &'a [Slice],
    facts: &'a NodeFacts,
) -> Selection<'a> {
    let selection = Selection::new((&port.name, port.protocol), family, slices, facts);
    if direct_return::applies(service, port.protocol) {
        selection.without_hints()
    } else {
        selection
    }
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

fn care(
    service: &Service,
    scheduler: Scheduler,
    facts: &NodeFacts,
    notices: &mut Vec<Notice>,
) -> Care {
    let mut care = Care {
        retries: facts.default_retries,
        ejects: facts.ejects_backends,
        slow_start: None,
    };
    if let Some(steering) = &service.steering {
        notices.extend(steering.bad.iter().cloned().map(Notice::BadAnnotation));
        care.retries = steering.connect_retries.unwrap_or(care.retries);
        care.slow_start = steering.slow_start;
        if care.slow_start.take_if(|_| scheduler.is_hashed()).is_some() {
            notices.push(Notice::NoSlowStart(scheduler));
        }
    }
    care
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
