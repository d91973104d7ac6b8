//! Whether a Service's external addresses get the direct server return that it asks for.

use crate::model::{Policy, Protocol, Service};

fn is_asked_for(service: &Service) -> bool {
    (service.steering.as_ref()).is_some_and(|steering| steering.direct_return)
}

/// What else the Service asks for that rules it out.
pub fn obstacle(service: &Service) -> Option<&'static str> {
    if !is_asked_for(service) {
        None
    } else if service.external_policy == Policy::Local {
        Some("under the Local policy, no packet goes to another node")
    } else if !service.split_targets().is_empty() {
        Some("under ebpf-proxy/split, nodes would not agree on a backend")
    } else {
        let is_conntracks =
            (service.datapath.as_ref()).is_some_and(|name| name.as_str() == "conntrack");
        is_conntracks.then_some("ebpf-proxy/datapath asks for conntrack")
    }
}

pub fn applies(service: &Service, protocol: Protocol) -> bool {
    let has_address = !service.load_balancer_ips.is_empty() || !service.external_ips.is_empty();
    is_asked_for(service)
        && obstacle(service).is_none()
        && has_address
        && protocol != Protocol::Sctp
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::{facts, list, service};
    use crate::model::{SplitTarget, Steering};
    use crate::plan::plan;

    /// The addresses that get it, and the notices, after `edit` to a Service that asks for it.
    fn outcome(edit: fn(&mut Service)) -> (Vec<String>, String) {
        let mut service = Service {
            external_ips: list("198.51.100.1"),
            steering: Some(Box::new(Steering {
                direct_return: true,
                ..Steering::default()
            })),
            ..service()
        };
        service.ports[0].node_port = Some(30080);
        edit(&mut service);
        let plan = plan(&service, &[], &facts());
        let direct = (plan.ports[0].frontends.iter()).filter(|frontend| frontend.is_direct_return);
        (
            direct
                .map(|frontend| frontend.address.to_string())
                .collect(),
            plan.notices.iter().map(ToString::to_string).collect(),
        )
    }

    #[test]
    fn only_external_addresses_get_it_and_not_for_sctp() {
        assert_eq!(outcome(|_| ()).0, ["198.51.100.1:80"]);
        assert_eq!(outcome(|s| s.steering = None), Default::default());
        assert!(
            outcome(|s| s.ports[0].protocol = Protocol::Sctp)
                .0
                .is_empty()
        );
    }

    #[test]
    fn what_rules_it_out_is_named() {
        let split = |service: &mut Service| {
            service.steering.as_mut().unwrap().split.push(SplitTarget {
                service: "canary".into(),
                percent: 5,
            });
        };
        for (cause, (addresses, notices)) in [
            ("Local", outcome(|s| s.external_policy = Policy::Local)),
            ("split", outcome(split)),
            (
                "datapath",
                outcome(|s| s.datapath = Some("conntrack".into())),
            ),
        ] {
            assert!(addresses.is_empty() && notices.contains(cause), "{notices}");
        }
    }
}
