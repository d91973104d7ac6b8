//! What a pod sends: requests get their backend.

use proxy_common::flow::{Flow, Form, Ownership};
use proxy_common::net::{TCP, Tuple};
use proxy_common::service::{Frontend, MemberKey, ServicePortId};
use proxy_common::tcp::TcpState;

use super::frame::Direction;
use super::rewrite::translate_packet;
use super::{open, prefilter};
use crate::flow::table::{self, Fate};
use crate::lb::{frontend, scheduler};
use crate::maps::{self, DEVICES, EJECTIONS, MEMBERS};
use crate::packet::{Packet, Shape};
use crate::retry::attempt;
use crate::sys::map::Entries;
use crate::sys::skb::{Skb, Verdict};

#[inline(always)]
pub fn from_pod(skb: Skb) -> Verdict {
    if prefilter::passes_prefilter(skb, Direction::FromPod) {
        return Verdict::Next;
    }
    let mut packet = Packet::default();
    if prefilter::read(skb, Direction::FromPod, &mut packet).is_none()
        || packet.shape == Shape::Redirect
        || (!skb.is_for_device() && route_bridged_reply(skb, &packet).is_some())
    {
        return Verdict::Next;
    }
    if packet.is_syn() && attempt::begins_retry(skb, &packet, true).is_some() {
        end_unanswered_flow(&packet);
    }
    if let Some(verdict) = translate_request(skb, &packet) {
        return verdict;
    }
    if !packet.may_open() {
        return Verdict::Next;
    }
    open::open(skb, &packet)
        .or_else(|| translate_request(skb, &packet))
        .unwrap_or(Verdict::Next)
}

subprogram!(
    /// A request within one bridge was routed. If its reply were switched, netfilter would
    /// see half of the connection. So it is addressed to the bridge, and routed as well.
    fn route_bridged_reply(skb: Skb, packet: &Packet) -> Option<()> {
        let request = packet.tuple().reversed();
        table::may_lead_to(&request).then_some(())?;
        let bridge = table::visit(
            &request,
            Form::Translated,
            packet.now,
            #[inline(always)]
            |flow| (Fate::Stays, flow.bridge),
        )?;
        let device = DEVICES.value(skb.device())?;
        (bridge != 0 && bridge == device.bridge).then_some(())?;
        skb.store(0, &device.bridge_mac)?;
        skb.mark_for_device()
    }
);

subprogram!(
    fn end_unanswered_flow(packet: &Packet) -> Option<()> {
        table::visit(
            packet.tuple(),
            Form::Original,
            packet.now,
            #[inline(always)]
            |flow| match flow.tcp.state() {
                TcpState::SynSent => (Fate::Ends, ()),
                _ => (Fate::Stays, ()),
            },
        )
    }
);

subprogram!(
    /// `None` if the packet has no flow, or should begin a new one.
    fn translate_request(skb: Skb, packet: &Packet) -> Option<Verdict> {
        let mut target = Tuple::default();
        if !follow_request(packet, true, &mut target)? {
            review_flow(packet)?;
            follow_request(packet, false, &mut target)?;
        }
        Some(translate_packet(skb, packet, &target))
    }
);

subprogram!(
    /// Notes the packet in its flow, and sets `target`. With `may_review`, it does neither
    /// and returns `false` if the flow may have to choose its backend again.
    fn follow_request(packet: &Packet, may_review: bool, target: &mut Tuple) -> Option<bool> {
        let (epoch, may_review) = (maps::epoch(), may_review && packet.may_open());
        let mut closed = ServicePortId::NONE;
        let is_followed = table::visit(
            packet.tuple(),
            Form::Original,
            packet.now,
            #[inline(always)]
            |flow| {
                let is_settled = if flow.protocol == TCP {
                    flow.is_first_syn(&packet.segment, packet.now)
                } else {
                    flow.epoch == epoch
                };
                if may_review && !is_settled {
                    return (Fate::Stays, false);
                }
                if packet.shape == Shape::Transport {
                    flow.client_sends(&packet.segment, packet.now);
                }
                (*target, closed) = (flow.request(Form::Translated), flow.take_count_if_closed());
                (Fate::Stays, true)
            },
        )?;
        if closed != ServicePortId::NONE {
            scheduler::uncount_connection(closed, target.to());
        }
        Some(is_followed)
    }
);

subprogram!(
    /// Ends the packet's flow, and fails, if the packet should begin a new one.
    fn review_flow(packet: &Packet) -> Option<()> {
        // Read before the maps are, so that a change in between isn't missed.
        let epoch = maps::epoch();
        let mut seen = Flow::default();
        copy_flow(packet, &mut seen)?;
        let is_over = if seen.protocol == TCP {
            is_abandoned(&seen, packet)
        } else {
            !keeps_backend(packet, &seen)
        };
        if seen.ownership() == Ownership::Contested {
            open::leave_to_conntrack(packet);
        }
        conclude_review(packet, &seen, epoch, is_over)
    }
);

subprogram!(
    fn copy_flow(packet: &Packet, copy: &mut Flow) -> Option<()> {
        table::visit(
            packet.tuple(),
            Form::Original,
            packet.now,
            #[inline(always)]
            |flow| (Fate::Stays, *copy = *flow),
        )
    }
);

subprogram!(
    /// Acts on a review of `seen`, unless another CPU has since replaced that flow.
    fn conclude_review(packet: &Packet, seen: &Flow, epoch: u32, is_over: bool) -> Option<()> {
        let stays = table::visit(
            packet.tuple(),
            Form::Original,
            packet.now,
            #[inline(always)]
            |flow| {
                if (flow.opened, flow.epoch) != (seen.opened, seen.epoch) {
                    (Fate::Stays, true)
                } else if flow.is_closed() {
                    // It keeps its translated tuple, which the backend may still hold.
                    flow.superseded = 1;
                    (Fate::Stays, false)
                } else if is_over {
                    (Fate::Ends, false)
                } else {
                    flow.epoch = epoch;
                    (Fate::Stays, true)
                }
            },
        )?;
        stays.then_some(())
    }
);

/// An unanswered flow is kept only for the SYN that began it, and only while that can succeed.
#[inline(always)]
fn is_abandoned(flow: &Flow, syn: &Packet) -> bool {
    let is_another_syn = flow.tcp.after_syn != syn.segment.seq.wrapping_add(1);
    flow.tcp.state() == TcpState::SynSent
        && (flow.ownership() == Ownership::Contested || is_another_syn)
}

subprogram!(
    /// Whether a UDP flow's address still leads to its Service, and its backend still serves.
    fn keeps_backend(packet: &Packet, flow: &Flow) -> bool {
        let mut found = Frontend::default();
        if !frontend::find_frontend(packet.tuple(), &mut found) {
            return flow.service_port == ServicePortId::NONE;
        }
        let backend = MemberKey::new(flow.service_port, (flow.backend, flow.backend_port));
        found.service_port == flow.service_port
            && MEMBERS
                .value(backend)
                .is_some_and(|member| member.serving != 0)
            && !(EJECTIONS.value(backend))
                .is_some_and(|ejection| ejection.applies_to(flow.client, false, packet.now))
    }
);
