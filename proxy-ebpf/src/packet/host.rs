//! The node's own connections, for which loopback stands in as a pod's veth.
//!
//! Their packets were routed before any hook saw them. Here they are translated
//! and routed again, and go straight to the backend's device.

use proxy_common::flow::{Flow, FlowKind, Form};
use proxy_common::net::Tuple;
use proxy_common::node::{Device, LOOPBACK_INDEX};
use proxy_common::policy::Source;
use proxy_common::report::Outcome;

use super::open::{self, Opening};
use super::parse::Shape;
use super::rewrite::translate;
use super::{Step, Work, answer, frame, split, track};
use crate::flows::index::Hit;
use crate::maps::{self, DEVICES, NODE_ADDRESSES};
use crate::report;
use crate::sys::map::Entries;
use crate::sys::route::{self, Lookup, NextHop};
use crate::sys::skb::{Skb, Verdict};
use crate::sys::socket;

subprogram!(
    pub fn at_loopback(skb: Skb, work: &mut Work) -> Step {
        if let Some(hit) = track::dialled_flow(work, |flow| flow.kind() == FlowKind::Host) {
            return Step::Done(request(skb, work, hit));
        }
        let mut holder = track::translated_flow(work);
        if let Some(hit) = &mut holder
            && hit.flow.kind() == FlowKind::Host
            && track::is_reply(work, hit)
        {
            return Step::Done(translate(skb, work, hit, Form::Dialled, |work| {
                frame::deliver_to_host(skb, work.packet.ip.start)
            }));
        }
        if work.packet.may_open() || work.packet.shape == Shape::Other {
            Step::Begin {
                clashes: holder.is_some(),
            }
        } else {
            Step::DROP
        }
    }
);

subprogram!(
    pub fn begin_at_loopback(skb: Skb, work: &mut Work, clashes: bool) -> Verdict {
        match open::decide(skb, work, FlowKind::Host, false) {
            Opening::Stopped(verdict) => return verdict,
            // Its Service has gone since it was bounced.
            Opening::Direct if !clashes => return Verdict::DROP,
            Opening::Direct => {}
            Opening::Service => {
                if choose_source(skb, work).is_none() {
                    return work.discard(Outcome::NoRoute);
                }
                if meets_closed_port(skb, work) {
                    return answer::refuse(skb, work);
                }
            }
        }
        match open::open(skb, work, Device::NO_PEER) {
            Ok(hit) => request(skb, work, hit),
            Err(outcome) => work.discard(outcome),
        }
    }
);

subprogram!(
    /// Whether `draft` is for a TCP port of the node where nothing listens. IPv4
    /// would send no reset: the route that a redirect attaches isn't of the local type.
    fn meets_closed_port(skb: Skb, work: &mut Work) -> bool {
        if work.next_hop.device != LOOPBACK_INDEX
            || !work.packet.is_syn()
            || !work.packet.ip.is_v4()
        {
            return false;
        }
        work.target = work.draft.request(Form::Inside);
        !socket::receives(skb, &work.target)
    }
);

#[inline(always)]
fn request(skb: Skb, work: &mut Work, mut hit: Hit) -> Verdict {
    let len = longest_segment(skb, work);
    match find_next_hop(skb, hit.flow, len, &mut work.next_hop) {
        Some(FITS) => {}
        Some(mtu) => {
            let Some(cut) = split::cut_for(skb, work, mtu) else {
                report::count(Outcome::TooBig);
                return answer::too_big(skb, work, mtu);
            };
            if split::keep_head(skb, work, cut)
                .and_then(|()| find_next_hop(skb, hit.flow, 0, &mut work.next_hop))
                .is_none()
            {
                report::count(Outcome::RewriteFailed);
                return Verdict::DROP;
            }
        }
        None => {
            report::count(Outcome::NoRoute);
            return Verdict::DROP;
        }
    }
    translate(skb, work, &mut hit, Form::Inside, |work| {
        work.next_hop.send()
    })
}

/// The length of the longest IP packet that this will be sent as.
#[inline(always)]
fn longest_segment(skb: Skb, work: &Work) -> u32 {
    let (ip, segment_size) = (&work.packet.ip, skb.segment_size());
    let end = if segment_size == 0 {
        ip.end
    } else {
        ip.transport + work.packet.transport_len + segment_size
    };
    end - ip.start
}

const FITS: u32 = 0;

subprogram!(
    /// Returns [`FITS`] and sets `next_hop`, or returns the route's MTU.
    fn find_next_hop(skb: Skb, flow: &Flow, len: u32, next_hop: &mut NextHop) -> Option<u32> {
        let tuple = Tuple::new(
            flow.protocol,
            (flow.client, flow.client_port),
            (flow.backend, flow.backend_port),
        );
        // With a length of zero, the kernel would judge the packet in hand.
        *next_hop = match route::look_up(skb, &tuple, len.clamp(1, u16::MAX.into()) as u16) {
            Lookup::Via(next_hop) => next_hop,
            Lookup::TooBig { mtu } => return Some(mtu.max(1)),
            Lookup::NotForwarded
                if flow.backend.is_v4_loopback()
                    || NODE_ADDRESSES.entry(&flow.backend).is_some() =>
            {
                NextHop::HOST
            }
            Lookup::NotForwarded => return None,
        };
        Some(FITS)
    }
);

subprogram!(
    /// Sets the address that `draft`'s backend will see.
    fn choose_source(skb: Skb, work: &mut Work) -> Option<()> {
        let draft = &mut work.draft;
        find_next_hop(skb, draft, 0, &mut work.next_hop)?;
        // These packets miss the CNI's own masquerade, which is what makes a
        // node's address routable across an overlay. So it is done here.
        let stays_on_node = work.next_hop.device == LOOPBACK_INDEX
            || draft.node == proxy_common::service::NodeId::LOCAL;
        let is_routable =
            stays_on_node || maps::settings()?.detect(draft.client, false) == Source::Pod;
        if (draft.masquerades != 0 || !is_routable) && !draft.backend.is_v4_loopback() {
            let source = DEVICES
                .entry(&work.next_hop.device)?
                .source_for(draft.backend);
            draft.masquerade = (!source.is_unspecified()).then_some(source)?;
        }
        Some(())
    }
);
