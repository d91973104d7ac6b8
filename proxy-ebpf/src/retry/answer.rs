//! What comes back for a SYN, before conntrack has seen it.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use proxy_common::counters::{Ending, Reply};
use proxy_common::net::{ICMP, ICMPV6, Ip, TCP, UDP};
use proxy_common::opening::{Phase, fingerprint};
use proxy_common::outlier::{Ejection, Failure};
use proxy_common::prefilter::FilterBit;
use proxy_common::report::Outcome;
use proxy_common::service::{MemberKey, ServicePortId};
use proxy_common::tcp::{self, ACK, RST};
use proxy_common::time::Moment;

use super::{failure, unanswered};
use crate::flow::openings::{self, Place};
use crate::maps::{self, EJECTIONS, FAILURES, NODE_ADDRESSES, prefilter_has};
use crate::packet::{IpLayer, Packet, read_quote};
use crate::sys::map::Entries;
use crate::sys::skb::Skb;
use crate::{counters, report, sys};

#[repr(C)]
#[derive(Default)]
pub struct Answer {
    /// Where the SYN or datagram went.
    backend: Ip,
    /// Known only for UDP.
    client: Ip,
    /// The SYN's.
    pub seq: u32,
    backend_port: u16,
    is_udp: bool,
    accepts: bool,
    /// It is from the backend, and not from a router or a firewall on the way.
    is_first_hand: bool,
}

impl Answer {
    /// Fills a default answer, if `packet` is a SYN-ACK, a reset or a "destination unreachable".
    #[inline(always)]
    pub fn read(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        if packet.tuple().protocol != TCP {
            return read_unreachable(skb, packet, self);
        }
        let flags = packet.segment.flags;
        (tcp::answers(flags) && flags & ACK != 0).then_some(())?;
        (self.backend, self.backend_port) = packet.tuple().from();
        self.seq = packet.segment.ack.wrapping_sub(1);
        (self.accepts, self.is_first_hand) = (flags & RST == 0, true);
        Some(())
    }

    /// Notes it. It succeeds if the answer must be kept from the client.
    #[inline(always)]
    pub fn hides(&self) -> Option<()> {
        if self.is_udp {
            report_closed_port(self);
            return None;
        }
        review_answer(self, openings::index_of(self.seq)?)
    }

    #[inline(always)]
    fn backend(&self) -> (Ip, u16) {
        (self.backend, self.backend_port)
    }

    /// It goes on to the client, and so ends the opening.
    #[inline(always)]
    fn end(&self, place: &mut Place) -> Option<()> {
        place.end(|index| match self.accepts {
            true => {
                unanswered::forget_unanswered(index);
                counters::count_accepted(index);
            }
            false => counters::count_ending(index, Ending::Refused),
        })
    }
}

subprogram!(
    fn read_unreachable(skb: Skb, packet: &Packet, answer: &mut Answer) -> Option<()> {
        let (ip, mut quoted) = (&packet.ip, IpLayer::default());
        let is_closed_port = match (ip.tuple.protocol, skb.load::<[u8; 2]>(ip.transport)?) {
            // Code 4 only asks for smaller packets.
            (ICMP, [3, code]) if code != 4 => code == 3,
            (ICMPV6, [1, code]) => code == 4,
            _ => return None,
        };
        read_quote(skb, ip, &mut quoted)?;
        (answer.backend, answer.backend_port) = quoted.tuple.to();
        answer.client = quoted.tuple.source;
        answer.seq = u32::from_be(skb.load(quoted.transport + 4)?);
        answer.is_udp = quoted.tuple.protocol == UDP;
        answer.is_first_hand = is_closed_port && ip.tuple.source == answer.backend;
        Some(())
    }
);

subprogram!(
    fn review_answer(answer: &Answer, index: u32) -> Option<()> {
        let mut place = Place::at(index).filter(|place| place.state.is_of(answer.seq))?;
        let (phase, is_current) = (place.state.phase(), place.backend() == answer.backend());
        // A socket on the socket path would take a late answer from its first backend for its own.
        let is_late = if is_current {
            phase == Phase::Retrying && answer.accepts
        } else {
            place.failures() != 0 && openings::has_tried(place.index, fingerprint(answer.backend()))
        };
        if is_late {
            report::count(Outcome::LateAnswerHidden);
            return Some(());
        }
        match phase {
            Phase::Held => return None,
            Phase::Refused | Phase::Resent if is_current && !answer.accepts => return Some(()),
            Phase::Waiting | Phase::Overdue if is_current && !answer.accepts => {
                let now = sys::now();
                report_refusal(place.index, answer, now);
                if may_hide_refusal(&place) {
                    place.enter(Phase::Refused, now)?;
                    place
                        .opening
                        .field(|opening| &opening.was_refused)
                        .write(&1);
                    return failure::note_failure(place.index, Outcome::BackendRefused);
                }
            }
            _ if answer.accepts && maps::has_outliers() => {
                note_acceptance(place.index, sys::now());
            }
            _ => {}
        }
        // If this fails, the agent has just found it overdue, or its SYN has just come again.
        if answer.end(&mut place).is_none() {
            return settle_race(answer);
        }
        None
    }
);

subprogram!(
    fn settle_race(answer: &Answer) -> Option<()> {
        let mut place = Place::of(answer.seq)?;
        if matches!(place.state.phase(), Phase::Waiting | Phase::Overdue)
            && place.backend() == answer.backend()
            && answer.end(&mut place).is_some()
        {
            return None;
        }
        answer
            .accepts
            .then(|| report::count(Outcome::LateAnswerHidden))
    }
);

/// Linux sends a SYN early only once. After a second refusal, the node's own socket would wait a
/// second or more, even if every backend refuses.
#[inline(always)]
fn may_hide_refusal(place: &Place) -> bool {
    let is_own = place.opening.field(|opening| &opening.device).load() == 0;
    let was_refused = place.opening.field(|opening| &opening.was_refused).read() != 0;
    !(is_own && was_refused) && failure::may_retry(place.index)
}

/// The agent reads the ring on a timer. If it falls behind, it misses failures and ejects later.
#[inline(always)]
fn report_failure(backend: MemberKey, client: Ip, begun: Moment, is_refusal: bool) {
    let failure = Failure {
        backend,
        client,
        begun,
        is_refusal: is_refusal.into(),
        _pad: [0; 3],
    };
    let _ = FAILURES.output(failure, BPF_RB_NO_WAKEUP.into());
}

subprogram!(
    fn report_refusal(index: u32, answer: &Answer, now: Moment) -> Option<()> {
        let place = Place::at(index)?;
        let opening = place.opening;
        let client = match opening.field(|opening| &opening.device).load() {
            0 => 0,
            _ => opening
                .field(|opening| &opening.request.source)
                .read()
                .bits(),
        };
        let service_port = opening.field(|opening| &opening.service_port).read();
        let begun = now.plus(place.state.age(now).wrapping_neg());
        let backend = MemberKey::new(service_port, answer.backend());
        report_failure(backend, Ip::from_bits(client), begun, answer.is_first_hand);
        let reply = if answer.is_first_hand {
            Reply::Refused
        } else {
            Reply::Unreachable
        };
        counters::count_reply(index, reply)
    }
);

subprogram!(
    fn report_closed_port(answer: &Answer) -> () {
        if answer.is_first_hand && prefilter_has(FilterBit::udp_backend(answer.backend())) {
            let is_node = NODE_ADDRESSES.entry(answer.client).is_some();
            let client = if is_node { 0 } else { answer.client.bits() };
            let backend = MemberKey::new(ServicePortId::NONE, answer.backend());
            report_failure(backend, Ip::from_bits(client), sys::now(), true);
            counters::count_closed_udp_port(answer.backend());
        }
    }
);

subprogram!(
    fn note_acceptance(index: u32, now: Moment) -> Option<()> {
        let place = Place::at(index)?;
        let service_port = place.opening.field(|opening| &opening.service_port).read();
        let stamp = |key| {
            let accepted = EJECTIONS.entry(key)?.field(|entry| &entry.accepted.millis);
            accepted.store(now.millis | 1);
            Some(())
        };
        stamp(Ejection::any_backend(service_port))?;
        stamp(MemberKey::new(service_port, place.backend()))
    }
);
