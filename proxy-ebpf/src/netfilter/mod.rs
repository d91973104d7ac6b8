//! The conntrack path. nftables rules call these programs for a flow's first packet,
//! and then have the kernel translate, refuse or drop it.

pub mod answer;

use proxy_common::net::{TCP, UDP};
use proxy_common::node::Source;
use proxy_common::policy::{Client, Path};
use proxy_common::report::Outcome;
use proxy_common::service::{Feature, FrontendKind};
use proxy_common::tcp;

pub use self::answer::Action;
use crate::flow::markers;
use crate::lb::{self, Choice, frontend, scheduler};
use crate::maps::{self, DEVICES};
use crate::packet::{Packet, Shape, parse_packet};
use crate::retry::answer::Answer;
use crate::retry::{attempt, socket, unanswered};
use crate::sys::map::Entries;
use crate::sys::skb::Skb;
use crate::{dsr, report, sys};

/// Which rule is asking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Ahead of iptables' NAT rules, for a frontend with an address of its own.
    Early,
    /// The same, for a packet whose destination is local.
    NodePort,
    /// After iptables' NAT rules, for annotated ClusterIPs and for addresses that no frontend has.
    Late,
}

/// Tries at a backend, in case the agent shrinks the set under one.
const CHOICE_TRIES: u32 = 3;

/// Decides on a packet, and keeps the answer for the rules that follow. Returns whether
/// those rules must act on the packet.
#[inline(always)]
pub fn decide(skb: Skb, stage: Stage) -> bool {
    let (mut packet, mut choice) = (Packet::default(), Choice::default());
    // A reset opens nothing. The kernel's own refusals pass through these rules as well.
    if parse_packet(skb, &mut packet, 0).is_none() || packet.segment.flags & tcp::RST != 0 {
        return false;
    }
    (choice.decision.tuple, choice.decision.path) = (*packet.tuple(), Path::Conntrack as u8);
    let mut outcome = Outcome::MissingBackend;
    for _ in 0..CHOICE_TRIES {
        if packet.shape != Shape::Transport || !find_frontend(skb, &packet, stage, &mut choice) {
            let unserved = (stage == Stage::Late)
                .then(|| frontend::unserved_address(&packet.tuple().destination));
            let Some(reason) = unserved.flatten() else {
                return false;
            };
            outcome = reason;
            break;
        }
        packet.now = sys::now();
        outcome = choose_for_conntrack(skb, &packet, &mut choice);
        if outcome != Outcome::MissingBackend {
            break;
        }
    }
    choice.decision.outcome = outcome as u8;
    answer::keep_answer(skb, &packet, &choice.decision).is_some()
}

#[inline(always)]
fn find_frontend(skb: Skb, packet: &Packet, stage: Stage, choice: &mut Choice) -> bool {
    let (request, found) = (packet.tuple(), &mut choice.frontend);
    if stage == Stage::NodePort {
        return frontend::find_node_port(request, skb.arrival_device() == 0, found);
    }
    if !frontend::find_frontend(request, found) {
        return stage == Stage::Early
            && packet.is_syn()
            && attempt::recall_failures(packet, choice).is_some()
            && attempt::recall_frontend(choice).is_some();
    }
    // The late stage also takes a frontend that has appeared since the early one.
    stage == Stage::Late
        || !found.has(Feature::ConntrackOnly)
        || found.kind() != FrontendKind::ClusterIp
}

subprogram!(
    fn choose_for_conntrack(skb: Skb, packet: &Packet, choice: &mut Choice) -> Outcome {
        let Some(settings) = maps::settings() else {
            return Outcome::MissingBackend;
        };
        let (request, is_host) = (packet.tuple(), skb.arrival_device() == 0);
        let from_pod_device = settings.detect_by_device != 0
            && !is_host
            && DEVICES
                .value(skb.device())
                .is_some_and(|device| device.leads_to_pods != 0);
        let source = settings.detect(request.source, from_pod_device);
        let (client, masquerade_all) = (Client { source, is_host }, settings.masquerade_all != 0);
        attempt::recall_failures(packet, choice);
        let outcome = lb::decide(choice, client, masquerade_all, packet.now);
        if outcome != Outcome::Translated {
            return outcome;
        }
        if choice.frontend.has(Feature::DirectReturn) && !is_host && source != Source::Pod {
            dsr::keep_here(packet, choice);
        }
        scheduler::count_connection(choice);
        if attempt::note_attempt(skb, packet, choice).is_some() {
            unanswered::note_unanswered(packet);
        }
        if request.protocol == TCP {
            report::handshake_begun(&choice.decision.backend, packet.now);
        }
        let tc_could_take_it = !is_host
            && choice.frontend.kind() == FrontendKind::ClusterIp
            && matches!(request.protocol, TCP | UDP);
        if tc_could_take_it {
            markers::mark_conntrack(request, packet.segment.seq, packet.now);
        }
        outcome
    }
);

#[inline(always)]
pub fn count_lost() -> bool {
    report::count(Outcome::DecisionLost);
    true
}

#[inline(always)]
pub fn count_martian() -> bool {
    report::count(Outcome::Martian);
    true
}

/// For a SYN or an answer to one, before conntrack sees it, whichever path the connection is on.
/// Returns whether the SYN must lose its conntrack entry, or the answer must be kept from the client.
#[inline(always)]
pub fn note_handshake(skb: Skb) -> Option<()> {
    let (mut packet, mut answer) = (Packet::default(), Answer::default());
    parse_packet(skb, &mut packet, 0)?;
    if packet.is_syn() {
        if skb.arrival_device() == 0 {
            socket::note_syn(skb.socket_cookie(), packet.tuple(), packet.segment.seq);
        }
        return attempt::begins_retry(skb, &packet, false)
            .or_else(|| unanswered::supersedes_unanswered(&packet));
    }
    answer.read(skb, &packet)?;
    if packet.tuple().protocol == TCP && skb.arrival_device() != 0 {
        report::handshake_answered(packet.tuple().source);
    }
    answer.hides()
}
