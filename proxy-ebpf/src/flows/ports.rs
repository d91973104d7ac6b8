//! Giving a flow a translated tuple that nothing else is using.

use proxy_common::flow::{Form, Side};
use proxy_common::net::{TCP, Tuple};
use proxy_common::node::Device;
use proxy_common::time::{Moment, SECOND};

use super::index;
use crate::maps;
use crate::sys::skb::Skb;
use crate::sys::{self, socket};

/// Tries that take only a port that no flow holds.
const UNUSED_TRIES: u32 = 4;
/// Tries after which even a flow that has only just closed gives up its port.
const PATIENT_TRIES: u32 = 32;
const ALL_TRIES: u32 = 128;
/// A prime above any range's size, so the tries visit different ports.
const STRIDE: u32 = 100_003;

/// A request for a source port. On success, `tuple` has it.
#[repr(C)]
#[derive(Default)]
pub struct Claim {
    pub tuple: Tuple,
    pub slot: u32,
    pub generation: u32,
    pub now: Moment,
    /// The namespace whose sockets could be using the tuple.
    pub netns: i32,
    pub form: u8,
    /// Try the port in `tuple` before any other.
    pub keeps_port: u8,
    /// The tuple's source is one of the node's own addresses.
    pub source_is_node: u8,
    /// Set if the port was taken over from a closed flow.
    pub inherited: u8,
    pub has_holder: u8,
    /// The slot and generation of the flow that has the port being tried.
    pub holder: [u32; 2],
}

subprogram!(
    pub fn claim_port(skb: Skb, claim: &mut Claim) -> bool {
        if claim.keeps_port != 0 && try_port(skb, claim, 0) {
            return true;
        }
        let Some(settings) = maps::settings() else {
            return false;
        };
        let start = sys::random() >> 1;
        for attempt in 0..ALL_TRIES {
            let least_idle = match attempt {
                ..UNUSED_TRIES => u32::MAX,
                UNUSED_TRIES..PATIENT_TRIES => SECOND,
                _ => 0,
            };
            let Some(offset) = (start + attempt * STRIDE).checked_rem(settings.snat_ports.into())
            else {
                break;
            };
            claim.tuple.source_port = settings.first_snat_port.wrapping_add(offset as u16);
            if try_port(skb, claim, least_idle) {
                return true;
            }
        }
        false
    }
);

/// A closed flow gives up the port once it has been idle for `least_idle`.
#[inline(always)]
fn try_port(skb: Skb, claim: &mut Claim, least_idle: u32) -> bool {
    is_port_available(skb, claim, least_idle) && take_port(claim)
}

subprogram!(
    /// Notes in `claim.holder` any flow that must first give the port up.
    fn is_port_available(skb: Skb, claim: &mut Claim, least_idle: u32) -> bool {
        let tuple = &claim.tuple;
        if tuple.from() == tuple.to() {
            // Its replies could not be told from its requests.
            return false;
        }
        (claim.has_holder, claim.inherited) = (0, 0);
        if let Some(holder) = index::find_any(tuple, Side::Translated) {
            let is_over = holder.is_over(claim.now);
            if !is_over
                && (!holder.flow.is_closed() || claim.now.since(holder.flow.last_seen) < least_idle)
            {
                return false;
            }
            (claim.has_holder, claim.inherited) = (1, (!is_over).into());
            claim.holder = [holder.slot, holder.generation];
        }
        // A pod's UDP socket would find itself here. Its direct traffic to a
        // backend has a flow of its own instead.
        let asks_sockets =
            claim.source_is_node != 0 || (tuple.protocol == TCP && claim.netns != Device::NO_PEER);
        !asks_sockets || !socket::sends(skb, tuple, claim.netns)
    }
);

subprogram!(
    fn take_port(claim: &Claim) -> bool {
        let (form, [slot, generation]) = (Form::from_code(claim.form), claim.holder);
        if claim.has_holder != 0 {
            index::evict_flow(&claim.tuple, form, slot, generation);
        }
        index::link_flow(&claim.tuple, form, claim.slot, claim.generation)
    }
);
