//! Keeping a decision while nftables rules read it out, as `proxy_common::readout` describes.
//!
//! Another packet may overwrite a slot at any point, so nothing read from one is trusted.
//! The last rule's program checks the result against a seal: one word that hashes the
//! packet, the action and the backend. If that fails, the rules ask for a new decision.

use core::hint::black_box;

use aya_ebpf::btf_maps::{Array, PerCpuArray};
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use proxy_common::counters::Ending;
use proxy_common::net::{Ip, TCP, mix};
use proxy_common::policy::Path;
use proxy_common::readout::{self, Difference, Question};
use proxy_common::report::{Decision, Outcome};

use crate::packet::{Packet, parse_packet};
use crate::retry::attempt;
use crate::sys::map::Slots;
use crate::sys::shared::Shared;
use crate::sys::skb::Skb;
use crate::{counters, report};

const SOCKET_SLOTS: u32 = 1024;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Answer {
    seal: u64,
    difference: Difference,
    /// A [`Question`].
    question: u32,
    has_backend: u32,
    decision: Decision,
}

/// For packets that arrive, which stay on one CPU while netfilter looks at them.
#[btf_map(name = "cpu_answers")]
static BY_CPU: PerCpuArray<Answer, 1> = PerCpuArray::new();
/// For the node's own packets, whose sender can be preempted and moved.
#[btf_map(name = "socket_answers")]
static BY_SOCKET: Array<Answer, { SOCKET_SLOTS as usize }> = Array::new();

#[inline(always)]
fn slot_of(skb: Skb) -> Option<Shared<Answer>> {
    let is_own = skb.arrival_device() == 0;
    match if is_own { skb.socket_cookie() } else { 0 } {
        0 => BY_CPU.slot(0),
        // Otherwise the compiler merges both lookups into one call, which the kernel can't inline.
        cookie => black_box(BY_SOCKET.slot((mix(cookie) >> 32) as u32 % SOCKET_SLOTS)),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Dnat,
    /// DNAT, and masquerade too.
    Masquerade,
    Refuse,
    Drop,
}

impl Action {
    #[inline(always)]
    fn of(decision: &Decision) -> Self {
        match Outcome::from_code(decision.outcome) {
            Outcome::Translated if decision.masquerade == 0 => Self::Dnat,
            Outcome::Translated => Self::Masquerade,
            Outcome::NoEndpoints | Outcome::UndefinedPort => Self::Refuse,
            _ => Self::Drop,
        }
    }

    #[inline(always)]
    const fn has_backend(self) -> bool {
        matches!(self, Self::Dnat | Self::Masquerade)
    }
}

/// It leaves out the packet's source, which the rules overwrite.
#[inline(always)]
fn seal(skb: Skb, packet: &Packet, action: Action, backend: (Ip, u16)) -> u64 {
    let tuple = packet.tuple();
    let sender = mix(skb.socket_cookie()) ^ u64::from(skb.len()) << 32;
    let header = u64::from(packet.after_ports) << 32
        | u64::from(tuple.destination_port) << 16
        | u64::from(tuple.protocol) << 8
        | action as u64;
    let seal = tuple.destination.hash_with(mix(sender) ^ header);
    if action.has_backend() {
        backend.0.hash_with(mix(seal ^ u64::from(backend.1)))
    } else {
        seal
    }
}

subprogram!(
    pub fn keep_answer(skb: Skb, packet: &Packet, decision: &Decision) -> Option<()> {
        let (slot, action) = (slot_of(skb)?, Action::of(decision));
        slot.field(|slot| &slot.decision).write(decision);
        slot.field(|slot| &slot.difference)
            .write(&readout::port_guess(decision.backend.port));
        slot.field(|slot| &slot.question)
            .store(Question::PORT_GUESS.0);
        slot.field(|slot| &slot.has_backend)
            .store(action.has_backend().into());
        slot.field(|slot| &slot.seal)
            .store(seal(skb, packet, action, decision.backend.endpoint()));
        Some(())
    }
);

#[inline(always)]
pub fn has_backend(skb: Skb) -> bool {
    slot_of(skb).is_some_and(|slot| slot.field(|slot| &slot.has_backend).load() != 0)
}

/// Compares the packet's source, which is now a guess, with the backend.
#[inline(always)]
pub fn compare_guess(skb: Skb) -> bool {
    let mut packet = Packet::default();
    let Some(slot) = parse_packet(skb, &mut packet, 0).and(slot_of(skb)) else {
        return false;
    };
    let guess = packet.tuple().from();
    let backend = slot.field(|slot| &slot.decision.backend).read();
    slot.field(|slot| &slot.difference)
        .write(&readout::difference(guess, backend.endpoint()));
    slot.field(|slot| &slot.question)
        .store(Question::first_for(guess.0).0);
    true
}

#[inline(always)]
pub fn next_bit(skb: Skb) -> bool {
    let Some(slot) = slot_of(skb) else {
        return false;
    };
    let position = slot.field(|slot| &slot.question);
    let question = Question(position.load());
    let at = question.byte();
    if at >= size_of::<Difference>() {
        return false;
    }
    let byte = slot.field(|slot| &bytemuck::cast_ref::<_, [u8; 24]>(&slot.difference)[at]);
    let (answer, next) = question.answer(byte.read());
    position.store(next.0);
    answer
}

/// Whether this packet's decision is `action`, with the backend that its source now holds.
#[inline(always)]
pub fn confirm(skb: Skb, action: Action) -> bool {
    let mut packet = Packet::default();
    let Some(slot) = parse_packet(skb, &mut packet, 0).and(slot_of(skb)) else {
        return false;
    };
    if slot.field(|slot| &slot.seal).load() != seal(skb, &packet, action, packet.tuple().from()) {
        return false;
    }
    let mut decision = slot.field(|slot| &slot.decision).read();
    let outcome = Outcome::from_code(decision.outcome);
    report::record(&mut decision, Path::Conntrack, outcome);
    count(&packet, &decision, action);
    true
}

/// A SYN that has a backend counts later, by its answer.
#[inline(always)]
fn count(packet: &Packet, decision: &Decision, action: Action) {
    let ending = match action {
        Action::Dnat | Action::Masquerade => Ending::Ok,
        Action::Refuse => Ending::Refused,
        Action::Drop => Ending::Dropped,
    };
    if ending == Ending::Dropped {
        counters::note_drop(decision);
    }
    if decision.tuple.protocol != TCP {
        counters::count_decided(decision, ending);
    } else if ending != Ending::Ok && packet.is_syn() {
        attempt::note_denial(decision, packet.segment.seq, ending == Ending::Refused);
    }
}
