//! Finding the frontend that an address belongs to.

use proxy_common::net::{Ip, Tuple};
use proxy_common::prefilter::FilterBit;
use proxy_common::report::{Decision, Outcome};
use proxy_common::service::{Frontend, FrontendKey, ServicePortId};

use crate::maps::{self, CLUSTER_IPS, NODE_ADDRESSES, RANGES, SERVICES, prefilter_has};
use crate::sys::map::{Entries, in_ranges};
use crate::sys::shared::read_barrier;

#[inline(always)]
fn read(key: FrontendKey, frontend: &mut Frontend) -> bool {
    let tag = key.tag();
    // A second try, in case the agent replaces the entry under the first.
    for _ in 0..2 {
        let Some(stored) = SERVICES.entry(key) else {
            return false;
        };
        stored.read_into(frontend);
        read_barrier();
        if stored.field(|stored| &stored.tag).load() == tag {
            return true;
        }
    }
    false
}

#[inline(always)]
pub fn may_be_frontend(destination: (Ip, u16)) -> bool {
    prefilter_has(FilterBit::cluster_range(destination.0))
        || prefilter_has(FilterBit::external(destination))
}

subprogram!(
    /// Copies the frontend that has exactly the destination of `request`.
    pub fn find_frontend(request: &Tuple, frontend: &mut Frontend) -> bool {
        may_be_frontend(request.to())
            && !request.destination.is_unspecified()
            && read(FrontendKey::new(request.protocol, request.to()), frontend)
    }
);

subprogram!(
    /// Copies the frontend that has `key`.
    pub fn reread_frontend(key: &FrontendKey, frontend: &mut Frontend) -> bool {
        read(*key, frontend)
    }
);

subprogram!(
    /// Copies the NodePort that `request` is for. Its destination is known to be local.
    pub fn find_node_port(request: &Tuple, from_host: bool, frontend: &mut Frontend) -> bool {
        let (mut address, port) = request.to();
        if !prefilter_has(FilterBit::node_port(port)) {
            return false;
        }
        if address.is_v4_loopback() {
            // A neighbour can put any address in a packet.
            if !from_host {
                return false;
            }
            address = Ip::v4_localhost();
        }
        let serves = match NODE_ADDRESSES.value(address) {
            Some(listed) => listed.serves_node_ports,
            None => maps::settings().map_or(0, |settings| settings.node_ports_everywhere),
        };
        let key = FrontendKey::new(request.protocol, (address.any_of_family(), port));
        serves != 0 && read(key, frontend)
    }
);

/// Whether the node has bound this ClusterIP, as a node-local DNS cache does.
#[inline(always)]
pub fn is_bound_on_node(address: Ip) -> bool {
    NODE_ADDRESSES
        .value(address)
        .is_some_and(|bound| bound.overrides_cluster_ip != 0)
}

subprogram!(
    /// Why a packet that matches no frontend must not go on to `destination`.
    pub fn unserved_address(destination: &Ip) -> Option<Outcome> {
        if !prefilter_has(FilterBit::cluster_range(*destination))
            || NODE_ADDRESSES.entry(*destination).is_some()
        {
            return None;
        }
        match CLUSTER_IPS.value(*destination) {
            Some(cluster_ip) => (cluster_ip.foreign == 0).then_some(Outcome::UndefinedPort),
            None => in_ranges(&RANGES, ServicePortId::NONE, *destination)
                .then_some(Outcome::UnallocatedAddress),
        }
    }
);

subprogram!(
    /// Whether a later path might take the chosen backend for a Service, and decide again.
    pub fn backend_is_service(decision: &Decision) -> bool {
        let (address, port) = decision.backend.endpoint();
        let has = |address| {
            let key = FrontendKey::new(decision.tuple.protocol, (address, port));
            SERVICES.entry(key).is_some()
        };
        (prefilter_has(FilterBit::node_port(port)) && has(address.any_of_family()))
            || (may_be_frontend((address, port))
                && (has(address) || unserved_address(&decision.backend.address).is_some()))
    }
);
