//! What a pod receives: replies get the Service's address back.

use proxy_common::flow::{Form, Ownership};
use proxy_common::net::{Tuple, UDP};
use proxy_common::report::Outcome;
use proxy_common::service::ServicePortId;

use super::frame::Direction;
use super::prefilter;
use super::rewrite::translate_packet;
use crate::flow::markers;
use crate::flow::table::{self, Fate};
use crate::lb::scheduler;
use crate::packet::{Packet, Shape};
use crate::report;
use crate::sys::skb::{Skb, Verdict};

#[inline(always)]
pub fn to_pod(skb: Skb) -> Verdict {
    if prefilter::passes_prefilter(skb, Direction::ToPod) {
        return Verdict::Next;
    }
    let mut packet = Packet::default();
    if prefilter::read(skb, Direction::ToPod, &mut packet).is_none() {
        return Verdict::Next;
    }
    let (request, mut target) = (packet.tuple().reversed(), Tuple::default());
    if !follow_reply(&packet, &request, &mut target) {
        if request.protocol == UDP {
            // Replies keep a flow alive in conntrack, so they must renew its marker.
            markers::is_conntracks(&request, 0, packet.now);
        }
        return Verdict::Next;
    }
    if packet.shape != Shape::Redirect {
        return translate_packet(skb, &packet, &target);
    }
    // Routing within one bridge makes the node send these, which name the backend.
    if skb.arrival_device() == 0 && target.source != request.destination {
        report::count(Outcome::RedirectHidden);
        return Verdict::Drop;
    }
    Verdict::Next
}

subprogram!(
    /// Notes a reply to the translated `request` in its flow, and sets `target`.
    /// Returns whether it has a flow.
    fn follow_reply(packet: &Packet, request: &Tuple, target: &mut Tuple) -> bool {
        let (mut closed, mut is_new_clash) = (ServicePortId::NONE, false);
        let is_followed = table::visit(
            request,
            Form::Translated,
            packet.now,
            #[inline(always)]
            |flow| {
                let was_contested = flow.ownership() == Ownership::Contested;
                let is_own = packet.shape != Shape::Transport
                    || flow.backend_sends(&packet.segment, packet.now);
                is_new_clash = !was_contested && flow.ownership() == Ownership::Contested;
                *target = flow.request(Form::Original).reversed();
                closed = flow.take_count_if_closed();
                (Fate::Stays, is_own)
            },
        );
        if is_new_clash {
            report::count(Outcome::PortClash);
        }
        if closed != ServicePortId::NONE {
            scheduler::uncount_connection(closed, request.to());
        }
        is_followed == Some(true)
    }
);
