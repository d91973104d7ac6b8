//! Counting and tracing decisions, and noting unanswered handshakes.

use core::net::Ipv6Addr;

use aya_log_ebpf::debug;
use proxy_common::net::Ip;
use proxy_common::node::handshake_cell;
use proxy_common::report::{self, Decision, Outcome};
use proxy_common::service::Backend;
use proxy_common::time::Moment;

use crate::maps::{HANDSHAKES, OUTCOMES, TRACE, TRACE_LEASE};
use crate::sys::{self, map::Slots};

#[inline(always)]
pub fn count(outcome: Outcome) {
    if let Some(count) = OUTCOMES.slot(outcome as u32) {
        *count += 1;
    }
}

#[inline(always)]
pub fn record(decision: &mut Decision, outcome: Outcome) {
    decision.outcome = outcome as u8;
    count(outcome);
    publish(decision);
}

subprogram!(
    fn publish(decision: &Decision) -> () {
        if TRACE_LEASE.slot(0).is_some_and(|lease| {
            lease.enabled != 0 && sys::now().is_before(lease.until, 2 * report::TRACE_LEASE)
        }) {
            // A tracer that falls behind misses records, and costs nothing more.
            let _ = TRACE.output(decision, 0);
        }
        let Decision {
            tuple,
            backend,
            outcome,
            ..
        } = decision;
        debug!(
            &(),
            "outcome {} for protocol {} [{:i}]:{} -> [{:i}]:{}, backend [{:i}]:{}",
            *outcome,
            tuple.protocol,
            Ipv6Addr::from(tuple.source.octets),
            tuple.source_port,
            Ipv6Addr::from(tuple.destination.octets),
            tuple.destination_port,
            Ipv6Addr::from(backend.address.octets),
            backend.port,
        );
    }
);

/// Notes that a SYN is on its way to `backend`.
#[inline(always)]
pub fn handshake_begun(backend: &Backend, now: Moment) {
    if backend.node.is_remote()
        && let Some(cell) = HANDSHAKES.slot(handshake_cell(backend.address))
        && cell.waiting_since.millis == 0
    {
        cell.node = backend.node;
        cell.waiting_since.millis = now.millis | 1;
    }
}

/// Notes that `source` has accepted or refused a connection.
#[inline(always)]
pub fn handshake_answered(source: Ip) {
    if let Some(cell) = HANDSHAKES.slot(handshake_cell(source))
        && cell.waiting_since.millis != 0
    {
        cell.waiting_since.millis = 0;
    }
}
