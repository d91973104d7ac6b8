//! Adding to the counters of Service ports and backends. An `index` is that of an opening.

use proxy_common::counters::{BackendCounters, Ending, PortCounters, Reply, handshake_slot};
use proxy_common::net::Ip;
use proxy_common::opening::{Opening, Phase};
use proxy_common::report::{Decision, Outcome};
use proxy_common::service::{MemberKey, ServicePortId};
use proxy_common::time::Moment;

use crate::maps::{self, BACKEND_COUNTERS, OPENINGS, PORT_COUNTERS};
use crate::sys::map::{Entries, Slots};
use crate::sys::shared::Shared;
use crate::{report, sys};

static NEW_PORT: PortCounters = bytemuck::zeroed();
static NEW_BACKEND: BackendCounters = bytemuck::zeroed();

#[inline(always)]
pub fn is_kept() -> bool {
    maps::settings().is_some_and(|settings| settings.keeps_counters != 0)
}

#[inline(always)]
fn port(id: ServicePortId) -> Option<Shared<PortCounters>> {
    (is_kept() && id != ServicePortId::NONE).then_some(())?;
    PORT_COUNTERS.entry_or(id, &NEW_PORT)
}

#[inline(always)]
fn add_ending(id: ServicePortId, ending: Ending) -> Option<Shared<PortCounters>> {
    (is_kept() && id != ServicePortId::NONE).then_some(())?;
    let Some(port) = PORT_COUNTERS.entry_or(id, &NEW_PORT) else {
        report::count(Outcome::CountersFull);
        return None;
    };
    port.field(|port| &port.endings[sys::below_four(ending as usize)])
        .add(1);
    Some(port)
}

/// `begun` is when the attempt did. A silence is noticed late, and must not hide a later success.
#[inline(always)]
fn add_reply(key: MemberKey, reply: Reply, begun: Moment) -> Option<Shared<BackendCounters>> {
    is_kept().then_some(())?;
    let backend = BACKEND_COUNTERS.entry_or(key, &NEW_BACKEND)?;
    (backend.field(|backend| &backend.replies[sys::below_four(reply as usize)])).add(1);
    let latest_at = backend.field(|backend| &backend.latest_at.millis);
    let millis = latest_at.load();
    if millis == 0 || !begun.is_before(Moment { millis }, BackendCounters::KEPT_FOR) {
        backend.field(|backend| &backend.latest).store(reply as u32);
        latest_at.store(begun.millis);
    }
    Some(backend)
}

#[inline(always)]
fn port_of(opening: Shared<Opening>) -> ServicePortId {
    opening.field(|opening| &opening.service_port).read()
}

#[inline(always)]
pub fn count_unknown() {
    if is_kept() {
        report::count(Outcome::EndingUnknown);
    }
}

subprogram!(
    /// For a connection that has no opening.
    pub fn count_decided(decision: &Decision, ending: Ending) -> Option<()> {
        add_ending(decision.service_port, ending)?;
        (ending == Ending::Ok).then_some(())?;
        let backend = MemberKey::new(decision.service_port, decision.backend.endpoint());
        add_reply(backend, Reply::Accepted, sys::now()).map(drop)
    }
);

subprogram!(
    pub fn note_drop(decision: &Decision) -> Option<()> {
        let port = port(decision.service_port)?;
        (port.field(|port| &port.dropped_client)).write(&decision.tuple.source);
        (port.field(|port| &port.drop_outcome)).store(decision.outcome.into());
        (port.field(|port| &port.dropped_at.millis)).store(sys::now().millis);
        Some(())
    }
);

subprogram!(
    pub fn count_ending(index: u32, ending: Ending) -> () {
        OPENINGS
            .slot(index)
            .and_then(|opening| add_ending(port_of(opening), ending));
    }
);

subprogram!(
    /// A SYN-ACK has just come.
    pub fn count_accepted(index: u32) -> Option<()> {
        let opening = OPENINGS.slot(index)?;
        let port = add_ending(port_of(opening), Ending::Ok)?;
        let now = sys::micros();
        let micros = now.wrapping_sub(opening.field(|opening| &opening.begun_micros).load());
        let slot = core::hint::black_box(handshake_slot(micros)).min(8);
        port.field(|port| &port.handshakes[slot]).add(1);
        port.field(|port| &port.handshake_micros).add(micros.into());
        count_reply_at(index, Reply::Accepted, now)
    }
);

/// Of the backend that the opening's latest SYN went to.
#[inline(always)]
pub fn count_reply(index: u32, reply: Reply) -> Option<()> {
    count_reply_at(index, reply, sys::micros())
}

subprogram!(
    fn count_reply_at(index: u32, reply: Reply, now_micros: u32) -> Option<()> {
        let opening = OPENINGS.slot(index)?;
        let micros = now_micros.wrapping_sub(opening.field(|opening| &opening.sent_micros).load());
        let begun = sys::now().plus((micros / 1000).wrapping_neg());
        let address = opening.field(|opening| &opening.backend).read();
        let port = opening.field(|opening| &opening.backend_port).read();
        let backend = add_reply(
            MemberKey::new(port_of(opening), (address, port)),
            reply,
            begun,
        )?;
        if reply == Reply::Accepted {
            (backend.field(|backend| &backend.handshake_micros)).add(micros.into());
        }
        Some(())
    }
);

/// For an opening that ends in `phase` with no answer.
#[inline(always)]
pub fn count_abandoned(index: u32, phase: Phase) {
    match phase {
        Phase::Free => {}
        // Netfilter never saw its SYN, and so wouldn't have seen an answer.
        Phase::Connecting | Phase::Held => count_unknown(),
        Phase::Dropped => count_ending(index, Ending::Dropped),
        Phase::Refused | Phase::Resent | Phase::Retrying => count_ending(index, Ending::Timeout),
        Phase::Waiting | Phase::Overdue => {
            count_reply(index, Reply::Silent);
            count_ending(index, Ending::Timeout);
        }
    }
}

subprogram!(
    pub fn count_retry(index: u32) -> Option<()> {
        let port = port(port_of(OPENINGS.slot(index)?))?;
        port.field(|port| &port.retries).add(1);
        Some(())
    }
);

#[inline(always)]
pub fn count_closed_udp_port(backend: (Ip, u16)) {
    add_reply(
        MemberKey::new(ServicePortId::NONE, backend),
        Reply::Refused,
        sys::now(),
    );
}
