//! Planning only the endpoints that have changed, where that gives the same result.
//!
//! One endpoint can change which of the others are used: by being the last that is ready, the only
//! one without hints, one on this node, or a second copy of an address. If none of those can be the
//! case, each endpoint is in or out on its own account.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::{ServicePlan, plan};
use crate::model::{Endpoint, NodeFacts, Service, Slice};

/// The Service's plan as if it had only the changed endpoints and one other.
pub struct Amendment {
    pub before: ServicePlan,
    pub after: ServicePlan,
}

/// `former` is what one of `slices` has replaced. `None` if the whole Service must be planned.
pub fn amendment(
    service: &Service,
    slices: &[Slice],
    former: &Slice,
    facts: &NodeFacts,
) -> Option<Amendment> {
    let current = slices.iter().find(|slice| slice.name == former.name)?;
    let is_separable = (former.family, &former.ports) == (current.family, &current.ports)
        && service.split_targets().is_empty()
        && facts.ejected.is_empty();
    is_separable.then_some(())?;

    let both = || former.endpoints.iter().chain(&current.endpoints);
    let changed = both().filter(|one| copies(former, one.ip) != copies(current, one.ip));
    let mut ips = BTreeSet::new();
    for endpoint in changed {
        (endpoint.node.as_ref() != Some(&facts.name)).then_some(())?;
        ips.insert(endpoint.ip);
    }
    // With this one, the Service has a ready endpoint and uses no hints, before and after.
    let steady = current.endpoints.iter().find(|one| {
        one.ready
            && one.hints.is_none()
            && !ips.contains(&one.ip)
            && copies(current, one.ip).len() == 1
    })?;
    ips.insert(steady.ip);
    let mut others = slices.iter().filter(|slice| slice.name != former.name);
    (others.all(|slice| ips.iter().all(|ip| copies(slice, *ip).is_empty()))).then_some(())?;

    let plan_part = |slice: &Slice| {
        let part = Slice {
            name: slice.name.clone(),
            family: slice.family,
            ports: slice.ports.clone(),
            endpoints: (ips.iter().flat_map(|ip| copies(slice, *ip)))
                .cloned()
                .collect(),
        };
        plan(service, &[part], facts)
    };
    Some(Amendment {
        before: plan_part(former),
        after: plan_part(current),
    })
}

fn copies(slice: &Slice, ip: IpAddr) -> &[Endpoint] {
    let from = &slice.endpoints[slice.endpoints.partition_point(|one| one.ip < ip)..];
    &from[..from.iter().take_while(|one| one.ip == ip).count()]
}
