//! Where a packet leaves the node: requests are masqueraded, replies get the
//! Service's address back, and the node's own requests are bounced to loopback.

use proxy_common::filter::Mark;
use proxy_common::flow::{Flow, FlowKind, Form, Side};
use proxy_common::net::{TCP, UDP};
use proxy_common::node::{Device, LOOPBACK_INDEX};
use proxy_common::report::Outcome;
use proxy_common::service::{FrontendKind, ServicePortId};

use super::parse::Shape;
use super::rewrite::translate;
use super::{Step, Work, frame, open, screen, track};
use crate::flows::index::{self, Hit};
use crate::flows::ports::{self, Claim};
use crate::maps::{DEVICES, NODE_ADDRESSES, is_marked};
use crate::select;
use crate::sys::atomic;
use crate::sys::map::Entries;
use crate::sys::skb::{Skb, Verdict};

subprogram!(
    pub fn at_egress(skb: Skb, work: &mut Work) -> Step {
        let is_local = skb.arrival_device() == 0;
        let on_loopback = skb.device() == LOOPBACK_INDEX;
        if on_loopback && !is_local {
            // One of our hooks has sent it here, and has finished with it.
            return Step::NEXT;
        }
        match work.packet.shape {
            Shape::EarlyFragment => return Step::NEXT,
            Shape::Other => return Step::Begin { clashes: false },
            Shape::Redirect => {
                // Routing within one bridge makes the node send these.
                let is_of_flow = index::find(&work.packet.tuple, Side::Translated, work.now)
                    .is_some_and(|hit| hit.flow.service_port != ServicePortId::NONE);
                return if is_local && is_of_flow {
                    Step::DROP
                } else {
                    Step::NEXT
                };
            }
            Shape::Transport | Shape::LaterFragment | Shape::Error => {}
        }

        let is_from_loopback = skb.arrival_device() == LOOPBACK_INDEX;
        let starts_here = |flow: &Flow| match flow.kind() {
            FlowKind::Host => is_local,
            FlowKind::Outgoing => !is_from_loopback,
            _ => false,
        };
        if let Some(hit) = track::dialled_flow(work, starts_here) {
            return Step::Done(if hit.flow.kind() == FlowKind::Host {
                frame::bounce(skb, work.packet.ip.start)
            } else {
                outgoing(skb, work, hit)
            });
        }

        let mut holder = track::translated_flow(work);
        if let Some(hit) = &mut holder
            && hit.form == Form::Inside
        {
            match hit.flow.kind() {
                FlowKind::Forwarded if hit.is_request => {
                    return Step::Done(request(skb, work, hit));
                }
                FlowKind::Host if hit.is_request && is_from_loopback => return Step::NEXT,
                // Its backend is on the node too.
                FlowKind::Host if on_loopback && track::is_reply(work, hit) => {
                    return Step::Done(frame::bounce(skb, work.packet.ip.start));
                }
                FlowKind::Forwarded | FlowKind::Outgoing if track::is_reply(work, hit) => {
                    return Step::Done(translate(skb, work, hit, Form::Dialled, |_| Verdict::NEXT));
                }
                _ => {}
            }
        }
        if work.packet.may_open() {
            return Step::Begin {
                clashes: open::clashes(holder),
            };
        }
        // The first fragment may still be queued on loopback, with its flow yet to be made.
        let follows_first = is_local
            && work.packet.shape == Shape::LaterFragment
            && work.packet.tuple.protocol == UDP;
        Step::Done(if follows_first && is_from_host_to_service(work) {
            frame::bounce(skb, work.packet.ip.start)
        } else {
            Verdict::NEXT
        })
    }
);

#[inline(always)]
fn outgoing(skb: Skb, work: &mut Work, mut hit: Hit) -> Verdict {
    translate(skb, work, &mut hit, Form::Inside, |_| Verdict::NEXT)
}

#[inline(always)]
fn request(skb: Skb, work: &mut Work, hit: &mut Hit) -> Verdict {
    let (flow, packet) = (&mut *hit.flow, &work.packet);
    // Before the handshake is answered, only an untranslated connection on the
    // same tuple sends anything but a SYN or a reset.
    let is_foreign = flow.protocol == TCP
        && !flow.is_answered()
        && packet.segment.flags & proxy_common::tcp::ACK != 0;
    if flow.masquerades == 0 || is_foreign {
        return Verdict::NEXT;
    }
    if flow.wire_port == 0 {
        if !packet.may_open() {
            // The CNI has been masquerading this flow, and missed this packet.
            return Verdict::NEXT;
        }
        if let Some(outcome) = masquerade_flow(skb, work, flow, hit.slot, hit.generation) {
            open::draft_direct(work, FlowKind::Forwarded);
            work.choice.decision.service_port = flow.service_port;
            return work.discard(outcome);
        }
    }
    translate(skb, work, hit, Form::Wire, |_| Verdict::NEXT)
}

subprogram!(
    /// Gives a flow its wire form, or says why it can't have one.
    fn masquerade_flow(
        skb: Skb,
        work: &mut Work,
        flow: &mut Flow,
        slot: u32,
        generation: u32,
    ) -> Option<Outcome> {
        let source = DEVICES
            .entry(&skb.device())
            .map(|device| device.source_for(flow.backend));
        let Some(source) = source.filter(|source| !source.is_unspecified()) else {
            return Some(Outcome::NoRoute);
        };
        flow.masquerade = source;
        work.claim = Claim {
            tuple: flow.request(Form::Wire),
            slot,
            generation,
            now: work.now,
            netns: Device::NO_PEER,
            form: Form::Wire as u8,
            source_is_node: 1,
            ..Claim::default()
        };
        if !ports::claim_port(skb, &mut work.claim) {
            return Some(Outcome::PortsExhausted);
        }
        // Two datagrams of a new flow can get here together. The first port stands.
        if flow.generation == generation
            && atomic::exchange(&mut flow.wire_port, 0, work.claim.tuple.source_port.into())
        {
            flow.tenure = open::tenure(&work.claim) as u8;
        } else {
            index::unlink_flow(&work.claim.tuple, Form::Wire, slot, generation);
        }
        None
    }
);

subprogram!(
    pub fn begin_at_egress(skb: Skb, work: &mut Work, clashes: bool) -> Verdict {
        // On loopback, conntrack must see a moved connection's replies as such,
        // and only a bounce sheds its entry.
        if (clashes && skb.device() == LOOPBACK_INDEX)
            || (skb.arrival_device() == 0 && is_from_host_to_service(work))
        {
            return frame::bounce(skb, work.packet.ip.start);
        }
        if !clashes && !needs_reserving(skb, work) {
            return Verdict::NEXT;
        }
        open::draft_direct(work, FlowKind::Outgoing);
        work.avoids_port = clashes.into();
        match open::open(skb, work, Device::NO_PEER) {
            Ok(hit) => outgoing(skb, work, hit),
            Err(outcome) if clashes => work.discard(outcome),
            Err(_) => Verdict::NEXT,
        }
    }
);

#[inline(always)]
fn is_from_host_to_service(work: &mut Work) -> bool {
    let tuple = &work.packet.tuple;
    let has_ports = work.packet.shape != Shape::Other;
    let is_service = (has_ports && select::find_frontend(tuple, true, &mut work.choice.frontend))
        || select::judge_stray(&tuple.destination).is_some();
    // A macvlan or ipvlan pod's packets look local too.
    is_service && (tuple.source.is_v4_loopback() || NODE_ADDRESSES.entry(&tuple.source).is_some())
}

/// Whether the answers to this datagram could be mistaken for something of
/// ours: for requests to a NodePort, or for replies to a port that we may yet
/// masquerade to. The node's own sockets are asked about the latter instead.
#[inline(always)]
fn needs_reserving(skb: Skb, work: &mut Work) -> bool {
    let tuple = &work.packet.tuple;
    if tuple.protocol != UDP {
        return false;
    }
    if skb.arrival_device() != 0 && screen::may_take_our_port(tuple) {
        return NODE_ADDRESSES.entry(&tuple.source).is_some();
    }
    work.target = tuple.reversed();
    let frontend = &mut work.choice.frontend;
    is_marked(Mark::node_port(tuple.source_port))
        && select::find_frontend(&work.target, true, frontend)
        && frontend.kind() == FrontendKind::NodePort
        // Another proxy's reply to a client of that NodePort must not reserve it.
        && index::find(&work.target, Side::Dialled, work.now).is_none()
}
