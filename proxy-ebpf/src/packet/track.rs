//! What a packet says about the life of its flow.

use proxy_common::flow::{Flow, FlowKind, Form, Side, Tenure};
use proxy_common::net::{TCP, UDP};
use proxy_common::node::Signal;
use proxy_common::report::Outcome;
use proxy_common::service::{MemberKey, ServicePortId};
use proxy_common::tcp::TcpState;

use super::Work;
use super::parse::Shape;
use crate::flows::index::{self, Hit};
use crate::flows::slots;
use crate::maps::{self, EJECTED, MEMBERS};
use crate::sys::map::Entries;
use crate::{report, select};

/// The flow whose request this is, unless the packet should begin a new one.
#[inline(always)]
pub fn dialled_flow(work: &mut Work, is_ours: impl FnOnce(&Flow) -> bool) -> Option<Hit> {
    let hit = index::find_quickly(&work.packet.tuple, Side::Dialled, work.now)
        .filter(|hit| is_ours(hit.flow))?;
    let is_settled = hit.flow.protocol == UDP && hit.flow.epoch == maps::epoch();
    let is_over = work.packet.may_open()
        && !is_settled
        && supersede_flow(work, hit.flow, hit.slot, hit.generation);
    (!is_over).then_some(hit)
}

/// The flow that has the packet's tuple as a translated one, in either direction.
#[inline(always)]
pub fn translated_flow(work: &Work) -> Option<Hit> {
    index::find_quickly(&work.packet.tuple, Side::Translated, work.now)
}

subprogram!(
    /// Ends the flow if this opening packet should choose again, and says so.
    fn supersede_flow(work: &mut Work, flow: &mut Flow, slot: u32, generation: u32) -> bool {
        if flow.is_closed() {
            // It keeps its translated tuples, which the backend may still hold.
            flow.superseded = 1;
            index::unlink_flow(&work.packet.tuple, Form::Dialled, slot, generation);
            return true;
        }
        let is_over = if flow.protocol == UDP {
            !keeps_backend(work, flow)
        } else {
            // A client's port that has met no clash is safer than any other.
            let (is_contested, avoids_port) = match flow.tenure() {
                Tenure::Contested => (true, true),
                Tenure::WireContested => (true, flow.inside_port != flow.client_port),
                Tenure::Presumed | Tenure::Inherited => (false, false),
            };
            work.avoids_port = avoids_port.into();
            let is_ejected = || {
                EJECTED.entry(&flow.node).is_some()
                    && maps::is_leased(Signal::FailoverLease, work.now)
            };
            // An unanswered flow binds only the SYN that began it.
            let is_another_syn = flow.tcp.after_syn != work.packet.segment.seq.wrapping_add(1);
            flow.tcp.state() == TcpState::SynSent
                && (is_contested || is_another_syn || is_ejected())
        };
        if is_over {
            slots::release_flow(slot, generation);
        }
        is_over
    }
);

/// Whether a UDP flow's address still leads to its Service, and its backend
/// still serves.
#[inline(always)]
fn keeps_backend(work: &mut Work, flow: &mut Flow) -> bool {
    let epoch = maps::epoch();
    if flow.epoch == epoch || flow.kind() == FlowKind::Outgoing {
        return true;
    }
    let frontend = &mut work.choice.frontend;
    let owner =
        if select::find_frontend(&work.packet.tuple, flow.kind() == FlowKind::Host, frontend) {
            frontend.service_port
        } else {
            ServicePortId::NONE
        };
    let serves = || {
        MEMBERS
            .entry(&MemberKey::new(owner, (flow.backend, flow.backend_port)))
            .is_some_and(|member| member.serving != 0)
    };
    let stays = owner == flow.service_port && (owner == ServicePortId::NONE || serves());
    if stays {
        flow.epoch = epoch;
    }
    stays
}

/// Whether a packet on a flow's translated tuple is that flow's reply. Until
/// the handshake is answered, it could be that of a connection that had the
/// tuple first and was never translated.
#[inline(always)]
pub fn is_reply(work: &Work, hit: &mut Hit) -> bool {
    let (packet, flow) = (&work.packet, &mut *hit.flow);
    if hit.is_request || packet.is_syn() {
        return false;
    }
    let is_foreign = flow.protocol == TCP
        && packet.shape == Shape::Transport
        && !flow.is_answered()
        && flow.tenure() != Tenure::Inherited
        && !flow.tcp.is_answered_by(&packet.segment);
    let contest = if hit.form == Form::Wire {
        Tenure::WireContested
    } else {
        Tenure::Contested
    };
    if is_foreign && flow.tenure() != Tenure::Contested && flow.tenure() != contest {
        flow.tenure = contest as u8;
        report::count(Outcome::PortClash);
    }
    !is_foreign
}

/// Notes that the packet has passed.
#[inline(always)]
pub fn note(work: &Work, flow: &mut Flow, is_request: bool) {
    let packet = &work.packet;
    if packet.shape != Shape::Transport {
        return;
    }
    // A SYN is no sign that the connection before it is alive.
    if !(packet.is_syn() && flow.is_live()) {
        flow.last_seen = work.now;
    }
    match (flow.protocol == TCP, is_request) {
        (true, true) => flow.tcp.client_sends(&packet.segment),
        (true, false) => flow.tcp.server_sends(&packet.segment),
        (false, true) => {}
        (false, false) => flow.tcp.server_sent = 1,
    }
    if flow.counted != 0 && flow.is_closed() {
        slots::uncount_flow(flow);
    }
}
