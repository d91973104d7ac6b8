//! The backends that a Service's split gives it. Only a target's slices count, so its own
//! split, policies and annotations have no effect here.

use super::backends::Selection;
use super::notice::Notice;
use super::records::{PortExplanation, ServicePlan, Target};
use crate::model::{Model, NodeFacts, Service, ServiceKey, Slice, SplitTarget};

/// Each target, with its Service and slices if it exists.
pub(super) type Targets<'a> = Vec<(&'a SplitTarget, Option<(&'a Service, &'a [Slice])>)>;

pub(super) fn targets<'a>(model: &'a Model, key: &ServiceKey, service: &'a Service) -> Targets<'a> {
    let find = |target: &'a SplitTarget| (target, model.get(&key.sibling(&target.service)));
    service.split_targets().iter().map(find).collect()
}

pub(super) fn add_targets(plan: &mut ServicePlan, targets: &Targets, facts: &NodeFacts) {
    for (target, found) in targets {
        for port in &mut plan.ports {
            let has_port = |service: &Service| {
                (service.ports.iter())
                    .any(|own| (&own.name, own.protocol) == (&port.name, port.protocol))
            };
            let notice = match found {
                None => Some(Notice::NoSplitTarget(target.service.clone())),
                Some((service, _)) => (!has_port(service)).then(|| Notice::NoSplitPort {
                    target: target.service.clone(),
                    port: port.name.clone(),
                    protocol: port.protocol,
                }),
            };
            plan.notices
                .extend(notice.filter(|notice| !plan.notices.contains(notice)));

            let slices = found.map_or(&[][..], |(_, slices)| slices);
            let selection =
                Selection::of_target((&port.name, port.protocol), port.family, slices, facts);
            let mut backends = selection.backends();
            for backend in &mut backends {
                backend.in_cluster_set &= target.percent != 0;
                backend.in_local_set &= target.percent != 0;
                port.has_endpoints |= backend.in_cluster_set;
            }
            let percent = target.percent;
            port.split.push(Target { percent, backends });
        }
    }
}

pub(super) fn explain_targets(ports: &mut [PortExplanation], targets: &Targets, facts: &NodeFacts) {
    for (target, found) in targets.iter().filter(|(target, _)| target.percent != 0) {
        let slices = found.map_or(&[][..], |(_, slices)| slices);
        for port in &mut *ports {
            let selection =
                Selection::of_target((&port.name, port.protocol), port.family, slices, facts);
            for mut endpoint in selection.explain() {
                endpoint.target = Some((*target).clone());
                port.endpoints.push(endpoint);
            }
        }
    }
}
