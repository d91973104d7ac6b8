//! A SYN: noting where it goes, and what to do when it comes again.

use proxy_common::counters::{Ending, Reply};
use proxy_common::opening::Phase;
use proxy_common::policy::Path;
use proxy_common::report::{Decision, Outcome};
use proxy_common::service::{Frontend, FrontendKey, FrontendKind, ServicePortId};
use proxy_common::time::Moment;

use super::failure;
use crate::flow::openings::{self, Place};
use crate::lb::{Choice, frontend, scheduler};
use crate::packet::{IPV4_LEN, IPV6_LEN, Packet};
use crate::sys::skb::Skb;
use crate::{counters, sys};

/// A SYN that comes again sooner is a duplicate, or the same one at another hook.
const SHORTEST_RETRANSMIT: u32 = 250;

subprogram!(
    /// Notes that the path in `choice.decision` is sending `syn` to the chosen backend.
    pub fn note_attempt(skb: Skb, syn: &Packet, choice: &Choice) -> Option<()> {
        (syn.is_syn() && is_followed(&choice.frontend)).then_some(())?;
        let (request, seq) = (syn.tuple(), syn.segment.seq);
        let (mut place, is_new) = match Place::of_syn(request, seq) {
            Some(mut known) => {
                let is_first = known.state.phase() == Phase::Dropped && known.failures() == 0;
                known.enter(Phase::Held, syn.now)?;
                (known, is_first)
            }
            None => (Place::claim(seq, syn.now)?, true),
        };
        if is_new {
            let (mut address, port) = request.to();
            if choice.frontend.kind() == FrontendKind::NodePort {
                address = address.any_of_family();
            }
            place.begin(request, FrontendKey::new(request.protocol, (address, port)));
        }
        let Decision {
            service_port,
            backend,
            path,
            set,
            ..
        } = &choice.decision;
        place.send_to(*service_port, backend.endpoint(), *path, *set);
        await_answer(skb, syn, &mut place, syn.now)
    }
);

#[inline(always)]
pub fn is_followed(frontend: &Frontend) -> bool {
    frontend.follows_handshakes() || counters::is_kept()
}

/// A SYN with data may have had an effect, and is never retried. Nor can its answer be recognised.
#[inline(always)]
fn await_answer(skb: Skb, syn: &Packet, place: &mut Place, now: Moment) -> Option<()> {
    let (ip, opening) = (&syn.ip, place.opening);
    let is_at_device = opening.field(|opening| &opening.path).read() == Path::Tc as u8;
    let start = if is_at_device {
        Skb::LINK_HEADER_LEN
    } else {
        0
    };
    let has_options = ip.transport != start + if ip.is_v4() { IPV4_LEN } else { IPV6_LEN };
    let len = ip.end.wrapping_sub(start);
    let headers = opening.field(|opening| &opening.headers);
    if syn.has_data || has_options || skb.copy_out(start, headers, len).is_none() {
        return place.end(|index| counters::count_ending(index, Ending::Ok));
    }
    let device = skb.arrival_device();
    opening
        .field(|opening| &opening.headers_len)
        .write(&(len as u8));
    opening.field(|opening| &opening.device).store(device);
    if device != 0 {
        skb.copy_out_link_addresses(opening.field(|opening| &opening.link_header));
    }
    place.enter(Phase::Waiting, now)
}

subprogram!(
    /// Counts a decision of the conntrack path that gives the SYN with `seq` no backend.
    pub fn note_denial(decision: &Decision, seq: u32, is_refusal: bool) -> Option<()> {
        (counters::is_kept() && decision.service_port != ServicePortId::NONE).then_some(())?;
        let (request, now) = (&decision.tuple, sys::now());
        let mut place = match (Place::of_syn(request, seq), is_refusal) {
            (None, true) => return counters::count_decided(decision, Ending::Refused),
            (Some(mut known), true) => {
                return known.end(|index| counters::count_ending(index, Ending::Refused));
            }
            (Some(known), false) => known,
            (None, false) => {
                let (new, nowhere) = (Place::claim(seq, now)?, Default::default());
                new.begin(request, FrontendKey::default());
                new.send_to(decision.service_port, nowhere, Path::Conntrack as u8, 0);
                new
            }
        };
        place.enter(Phase::Dropped, now)
    }
);

/// Looks at a SYN on the tc path, or before conntrack does. It succeeds if the SYN is to get
/// another backend, and then the caller ends the flow that it has.
#[inline(always)]
pub fn begins_retry(skb: Skb, syn: &Packet, is_at_device: bool) -> Option<()> {
    openings::index_of(syn.segment.seq)?;
    review_opening(skb, syn, is_at_device)
}

subprogram!(
    fn review_opening(skb: Skb, syn: &Packet, is_at_device: bool) -> Option<()> {
        let (mut place, now) = (Place::of_syn(syn.tuple(), syn.segment.seq)?, sys::now());
        let path = place.opening.field(|opening| &opening.path).read();
        (!is_at_device || path == Path::Tc as u8).then_some(())?;
        let is_retransmit = place.state.age(now) >= SHORTEST_RETRANSMIT;
        if is_retransmit {
            (place.opening.field(|opening| &opening.syn_gap)).store(place.state.age(now));
        }
        match place.state.phase() {
            Phase::Connecting => {
                await_answer(skb, syn, &mut place, now);
                return None;
            }
            Phase::Waiting | Phase::Overdue if is_retransmit && failure::may_retry(place.index) => {
                place.enter(Phase::Retrying, now)?;
                counters::count_reply(place.index, Reply::Silent);
                failure::note_failure(place.index, Outcome::BackendSilent);
            }
            // The client is still trying.
            phase @ (Phase::Waiting | Phase::Overdue) if is_retransmit => {
                place.enter(phase, now);
                return None;
            }
            Phase::Refused | Phase::Resent => place.enter(Phase::Retrying, now)?,
            // It was never decided again, as when a rule has put its flow in a conntrack zone.
            Phase::Retrying if is_retransmit => {
                place.end(|_| counters::count_unknown());
                return None;
            }
            _ => return None,
        }
        let service_port = place.opening.field(|opening| &opening.service_port).read();
        scheduler::uncount_connection(service_port, place.backend());
        Some(())
    }
);

subprogram!(
    /// If backends have failed this SYN, has `choice` avoid them.
    pub fn recall_failures(syn: &Packet, choice: &mut Choice) -> Option<()> {
        syn.is_syn().then_some(())?;
        let place = Place::of_syn(syn.tuple(), syn.segment.seq)?;
        (choice.opening, choice.decision.failures) = (place.index as u16, place.failures());
        (choice.decision.failures != 0).then_some(())
    }
);

subprogram!(
    /// A retry of the socket path is addressed to its first backend. This has `choice`, which has
    /// recalled its failures, stand for the frontend that the socket asked for.
    pub fn recall_frontend(choice: &mut Choice) -> Option<()> {
        let opening = Place::at(choice.opening.into())?.opening;
        let asked = opening.field(|opening| &opening.frontend).read();
        let is_found = frontend::reread_frontend(&asked, &mut choice.frontend);
        (is_found && choice.frontend.kind() == FrontendKind::ClusterIp).then_some(())?;
        let tuple = &mut choice.decision.tuple;
        (tuple.destination, tuple.destination_port) = (asked.address, asked.port);
        Some(())
    }
);
