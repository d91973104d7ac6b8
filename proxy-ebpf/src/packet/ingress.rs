//! Where a packet enters the node: requests get their backend, and replies
//! lose their masquerade.

use proxy_common::filter::Mark;
use proxy_common::flow::{FlowKind, Form, Side};
use proxy_common::net::UDP;
use proxy_common::node::Device;
use proxy_common::tcp;

use super::frame::{self, Mac};
use super::open::{self, Opening};
use super::parse::Shape;
use super::rewrite::translate;
use super::{Step, Work, fragments, track};
use crate::flows::index::{self, Hit};
use crate::maps::{DEVICES, is_marked};
use crate::sys::map::Entries;
use crate::sys::skb::{Skb, Verdict};
use crate::{report, select};

subprogram!(
    pub fn at_ingress(skb: Skb, work: &mut Work) -> Step {
        if tcp::answers(work.packet.segment.flags) {
            report::handshake_answered(work.packet.ip.source);
        }
        // A port of a bridge receives what is addressed to the bridge. Any other
        // such frame is not the node's, or will meet the hook of a macvlan.
        if !skb.is_for_device()
            && DEVICES
                .entry(&skb.device())
                .is_none_or(|device| device.bridge == 0)
        {
            return Step::NEXT;
        }
        match work.packet.shape {
            Shape::Redirect => return Step::NEXT,
            Shape::Other => return Step::Begin { clashes: false },
            Shape::EarlyFragment => {
                fragments::hold_fragment(skb, &work.packet, work.now);
                // Nothing beyond the node could use one for a ClusterIP.
                return if select::judge_stray(&work.packet.ip.destination).is_some() {
                    Step::DROP
                } else {
                    Step::NEXT
                };
            }
            Shape::Transport | Shape::LaterFragment | Shape::Error => {}
        }
        if work.packet.was_overtaken != 0 && is_ours(work) {
            fragments::replay_fragments(skb, &work.packet, work.now);
            return Step::DROP;
        }

        if let Some(hit) = track::dialled_flow(work, |flow| flow.kind() == FlowKind::Forwarded) {
            return Step::Done(request(skb, work, hit));
        }
        let mut holder = track::translated_flow(work);
        if let Some(hit) = &mut holder
            && track::is_reply(work, hit)
        {
            return Step::Done(reply(skb, work, hit));
        }
        if work.packet.may_open() {
            return Step::Begin {
                clashes: open::clashes(holder),
            };
        }
        // With no flow, the first fragment of this datagram was turned away.
        let is_orphan =
            work.packet.shape == Shape::LaterFragment && work.packet.tuple.protocol == UDP;
        if is_orphan && select::judge_stray(&work.packet.ip.destination).is_some() {
            Step::DROP
        } else {
            Step::NEXT
        }
    }
);

subprogram!(
    fn is_ours(work: &mut Work) -> bool {
        let tuple = &work.packet.tuple;
        index::find(tuple, Side::Dialled, work.now).is_some()
            || index::find(tuple, Side::Translated, work.now).is_some()
            || select::find_frontend(tuple, false, &mut work.choice.frontend)
    }
);

#[inline(always)]
fn request(skb: Skb, work: &mut Work, mut hit: Hit) -> Verdict {
    translate(skb, work, &mut hit, Form::Inside, |_| Verdict::NEXT)
}

#[inline(always)]
fn reply(skb: Skb, work: &mut Work, hit: &mut Hit) -> Verdict {
    let kind = hit.flow.kind();
    if kind != FlowKind::Forwarded {
        // It will meet no egress hook, so it is reversed in full here.
        let onward = |work: &Work| {
            if kind == FlowKind::Host {
                frame::deliver_to_host(skb, work.packet.ip.start)
            } else {
                Verdict::NEXT
            }
        };
        return translate(skb, work, hit, Form::Dialled, onward);
    }
    if hit.form == Form::Wire {
        return translate(skb, work, hit, Form::Inside, |_| Verdict::NEXT);
    }
    // The request was routed. Were the reply switched, netfilter would see half
    // of the connection; so it is addressed to the bridge, and routed as well.
    if hit.flow.bridge != 0
        && DEVICES
            .entry(&skb.device())
            .is_some_and(|device| device.bridge == hit.flow.bridge)
    {
        skb.store(0, &hit.flow.bridge_mac)
            .and_then(|()| skb.mark_for_device());
    }
    Verdict::NEXT
}

subprogram!(
    pub fn begin_at_ingress(skb: Skb, work: &mut Work, clashes: bool) -> Verdict {
        let (bridge, netns, from_pod_device, is_uplink) = match DEVICES.entry(&skb.device()) {
            Some(device) => (
                device.bridge,
                device.peer_netns,
                device.leads_to_pods != 0,
                device.is_uplink != 0,
            ),
            None => (0, Device::NO_PEER, false, false),
        };
        let may_pass = match open::decide(skb, work, FlowKind::Forwarded, from_pod_device) {
            Opening::Stopped(verdict) => return verdict,
            Opening::Service => {
                if bridge != 0
                    && let Some(mac) = skb.load::<Mac>(0)
                {
                    (work.draft.bridge, work.draft.bridge_mac) = (bridge, mac);
                }
                false
            }
            // One UDP socket may ask a backend directly and through its Service.
            // Recording the first keeps the second off its tuple. Other nodes do
            // that for their own pods.
            Opening::Direct
                if clashes
                    || (!is_uplink
                        && work.packet.tuple.protocol == UDP
                        && is_marked(Mark::udp_backend(work.packet.tuple.to()))) =>
            {
                !clashes
            }
            Opening::Direct => return Verdict::NEXT,
        };
        match open::open(skb, work, netns) {
            Ok(hit) => request(skb, work, hit),
            Err(_) if may_pass => Verdict::NEXT,
            Err(outcome) => work.discard(outcome),
        }
    }
);
