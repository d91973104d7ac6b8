//! The first packet of a flow: deciding on it, and making the flow.

use proxy_common::flow::{Flow, FlowKind, Form, Side, Tenure};
use proxy_common::net::{TCP, UDP};
use proxy_common::node::{Device, Signal};
use proxy_common::policy::{self, Client};
use proxy_common::report::{Decision, Outcome};
use proxy_common::service::{Scheduler, ServicePortId};

use super::parse::Shape;
use super::{Work, answer};
use crate::flows::index::{self, Hit};
use crate::flows::ports::{self, Claim};
use crate::flows::slots;
use crate::maps::{self, FLOWS};
use crate::sys::map::Slots;
use crate::sys::skb::{Skb, Verdict};
use crate::{report, select};

/// What a packet with no flow turns out to be.
pub enum Opening {
    /// A Service's. `draft` has its backend.
    Service,
    /// Nobody's. `draft` leads to the address that it dialled.
    Direct,
    /// It goes no further.
    Stopped(Verdict),
}

/// Decides on a packet that has no flow, and begins a `draft` of that kind.
#[inline(always)]
pub fn decide(skb: Skb, work: &mut Work, kind: FlowKind, from_pod_device: bool) -> Opening {
    draft_direct(work, kind);
    match judge_packet(work, from_pod_device) {
        None => Opening::Direct,
        Some(Outcome::Translated) => Opening::Service,
        Some(outcome) => {
            let dropped = work.discard(outcome);
            let is_refused = matches!(outcome, Outcome::NoEndpoints | Outcome::UndefinedPort);
            Opening::Stopped(if is_refused {
                answer::refuse(skb, work)
            } else {
                dropped
            })
        }
    }
}

/// Begins a `draft` that changes nothing.
#[inline(always)]
pub fn draft_direct(work: &mut Work, kind: FlowKind) {
    begin_draft(work);
    work.draft.kind = kind as u8;
}

subprogram!(
    fn begin_draft(work: &mut Work) -> () {
        let tuple = &work.packet.tuple;
        work.choice.decision = Decision {
            tuple: *tuple,
            ..Decision::default()
        };
        work.draft = Flow::default();
        let draft = &mut work.draft;
        (draft.client, draft.client_port) = tuple.from();
        (draft.frontend, draft.frontend_port) = tuple.to();
        (draft.backend, draft.backend_port) = tuple.to();
        (draft.masquerade, draft.inside_port) = tuple.from();
        draft.protocol = tuple.protocol;
        (draft.opened, draft.last_seen) = (work.now, work.now);
        // Read before the maps are, so that a change in between isn't missed.
        draft.epoch = maps::epoch();
    }
);

/// Tries at a backend, in case the agent shrinks the set under one.
const CHOICE_TRIES: u32 = 3;

subprogram!(
    fn judge_packet(work: &mut Work, from_pod_device: bool) -> Option<Outcome> {
        for _ in 0..CHOICE_TRIES {
            if work.packet.shape == Shape::Other
                || !select::find_frontend(
                    &work.packet.tuple,
                    work.from_host != 0,
                    &mut work.choice.frontend,
                )
            {
                return select::judge_stray(&work.packet.tuple.destination);
            }
            let outcome = choose_backend(work, from_pod_device);
            if outcome != Outcome::MissingBackend {
                return Some(outcome);
            }
        }
        Some(Outcome::MissingBackend)
    }
);

subprogram!(
    fn choose_backend(work: &mut Work, from_pod_device: bool) -> Outcome {
        let (choice, draft) = (&mut work.choice, &mut work.draft);
        choice.decision.service_port = choice.frontend.service_port;
        if !choice.admits_client() {
            return Outcome::SourceRange;
        }
        let Some(settings) = maps::settings() else {
            return Outcome::MissingBackend;
        };
        let client = Client {
            source: settings.detect(draft.client, from_pod_device),
            is_host: work.from_host != 0,
        };
        let route = policy::route(&choice.frontend, client, settings.masquerade_all != 0);
        if draft.protocol == TCP && maps::is_leased(Signal::HoldNew, work.now) {
            return Outcome::Held;
        }
        if let Err(outcome) = choice.choose(route.set, work.now) {
            return outcome;
        }
        let backend = &choice.decision.backend;
        draft.service_port = choice.frontend.service_port;
        (draft.backend, draft.backend_port) = backend.endpoint();
        draft.node = backend.node;
        // A client that reaches itself would otherwise answer itself directly.
        draft.masquerades = (route.masquerade || draft.backend == draft.client).into();
        choice.decision.masquerade = draft.masquerades;
        Outcome::Translated
    }
);

/// Makes a flow of `draft`. `netns` is where the client's sockets are, if known.
#[inline(always)]
pub fn open(skb: Skb, work: &mut Work, netns: i32) -> Result<Hit, Outcome> {
    work.claim.netns = netns;
    let outcome = open_flow(skb, work);
    // Even after a failure: another CPU may have opened it first.
    index::find(&work.packet.tuple, Side::Dialled, work.now).ok_or(
        if outcome == Outcome::Translated {
            Outcome::FlowTableFull
        } else {
            outcome
        },
    )
}

subprogram!(
    fn open_flow(skb: Skb, work: &mut Work) -> Outcome {
        let Some(slot) = slots::admit_flow(&mut work.draft, work.now) else {
            return Outcome::FlowTableFull;
        };
        let Some(flow) = FLOWS.slot(slot) else {
            return Outcome::FlowTableFull;
        };
        let is_host = flow.kind() == FlowKind::Host;
        let source_is_node = flow.kind() != FlowKind::Forwarded;
        // The node's UDP sockets never share a port with one of their own flows,
        // so what they send to a backend directly needs no watching.
        let changes_port =
            work.avoids_port != 0 || (is_host && (flow.masquerades != 0 || flow.protocol == UDP));
        // An outgoing packet's own socket is no clash.
        let is_own_port = flow.kind() == FlowKind::Outgoing && !changes_port;
        work.claim = Claim {
            tuple: flow.request(Form::Inside),
            slot,
            generation: flow.generation,
            now: work.now,
            netns: if source_is_node {
                Device::NO_PEER
            } else {
                work.claim.netns
            },
            form: Form::Inside as u8,
            keeps_port: (!changes_port).into(),
            source_is_node: (source_is_node && !is_own_port).into(),
            ..Claim::default()
        };

        let outcome = if ports::claim_port(skb, &mut work.claim) {
            flow.inside_port = work.claim.tuple.source_port;
            flow.tenure = tenure(&work.claim) as u8;
            // Last, so that the flow is whole before another packet can find it.
            let is_linked =
                index::link_flow(&work.packet.tuple, Form::Dialled, slot, flow.generation);
            if is_linked {
                Outcome::Translated
            } else {
                Outcome::FlowTableFull
            }
        } else {
            Outcome::PortsExhausted
        };
        if outcome != Outcome::Translated {
            slots::empty_slot(flow, slot);
        } else if flow.service_port != ServicePortId::NONE {
            if work.choice.frontend.scheduler() == Scheduler::LeastConnection {
                slots::count_flow(flow);
            }
            if flow.protocol == TCP {
                report::handshake_begun(&work.choice.decision.backend, work.now);
            }
            report::record(&mut work.choice.decision, outcome);
        }
        slots::unlock(flow);
        outcome
    }
);

#[inline(always)]
pub fn tenure(claim: &Claim) -> Tenure {
    if claim.inherited == 0 {
        Tenure::Presumed
    } else {
        Tenure::Inherited
    }
}

/// Whether `holder` still stands in the way of a direct connection on its
/// translated tuple. A closed flow is ended instead.
#[inline(always)]
pub fn clashes(holder: Option<Hit>) -> bool {
    let Some(holder) = holder else { return false };
    let is_closed = holder.flow.is_closed();
    if is_closed {
        holder.release();
    }
    !is_closed
}
