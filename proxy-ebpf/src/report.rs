//! Counting and tracing decisions, and noting unanswered handshakes.

use core::net::Ipv6Addr;

use aya_log_ebpf::debug;
use proxy_common::net::Ip;
use proxy_common::node::handshake_slot;
use proxy_common::policy::Path;
use proxy_common::report::{self, Decision, Outcome};
use proxy_common::service::Backend;
use proxy_common::time::Moment;

use crate::maps::{HANDSHAKES, OUTCOMES, TRACE, TRACE_LEASE};
use crate::sys::{self, map::Slots, shared::Shared};

#[inline(always)]
fn count_in(slot: u32) {
    // Atomic although it is per CPU: a program can be preempted by another.
    if let Some(count) = OUTCOMES.slot(slot) {
        count.add(1);
    }
}

#[inline(always)]
pub fn count(outcome: Outcome) {
    count_in(outcome as u32);
}

#[inline(always)]
pub fn record(decision: &mut Decision, path: Path, outcome: Outcome) {
    // A connection counts as translated only once, however often it is retried.
    let is_retry = outcome == Outcome::Translated && decision.failures != 0;
    let outcome = if is_retry { Outcome::Retried } else { outcome };
    (decision.path, decision.outcome) = (path as u8, outcome as u8);
    count(outcome);
    if outcome == Outcome::Translated {
        count_in(match path {
            Path::Conntrack => report::CONNTRACK_SHARE_SLOT,
            _ => report::TC_SHARE_SLOT,
        });
    }
    publish(decision);
}

subprogram!(
    fn publish(decision: &Decision) -> () {
        if TRACE_LEASE.slot(0).map(Shared::read).is_some_and(|lease| {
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
        && let Some(slot) = HANDSHAKES.slot(handshake_slot(backend.address))
        && let since = slot.field(|slot| &slot.waiting_since.millis)
        && since.load() == 0
    {
        slot.field(|slot| &slot.node.id).store(backend.node.id);
        since.store(now.millis | 1);
    }
}

/// Notes that `source` has accepted or refused a connection.
#[inline(always)]
pub fn handshake_answered(source: Ip) {
    if let Some(slot) = HANDSHAKES.slot(handshake_slot(source))
        && let since = slot.field(|slot| &slot.waiting_since.millis)
        && since.load() != 0
    {
        since.store(0);
    }
}
