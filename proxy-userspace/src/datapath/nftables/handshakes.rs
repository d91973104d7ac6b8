//! The chains that show handshakes to the programs before conntrack sees them, and carry out retries.
//!
//! NAT rules see only the first packet of a conntrack entry. So a SYN that is to be retried must
//! lose its entry first, and so must one that finds the entry of an abandoned connection. A copy of
//! the SYN is made a reset, which has conntrack remove an unanswered entry, and is then dropped.
//! The SYN itself goes on, and is decided as a new one.

use proxy_common::net::{ICMP, ICMPV6, TCP};
use proxy_common::opening::{REFUSAL_COPY, SYN_COPY};
use proxy_common::tcp::{ACK, RST, SYN};

use super::batch::{Chain, base_chain, chain};
use super::expression::{
    self as step, Expression, FIRST, Field, accept, discard, goto, has_priority,
};
use crate::datapath::{Program, Programs};
use crate::model::Family;

/// After the `raw` table, where a CNI drops forged packets.
const BEFORE_CONNTRACK: i32 = libc::NF_IP_PRI_RAW + 1;
const AFTER_CONNTRACK: i32 = libc::NF_IP_PRI_CONNTRACK + 1;

/// Unless it `can_copy` packets, it only shows them to the programs.
pub fn chains(family: Family, programs: &Programs, can_copy: bool) -> Vec<Chain> {
    let (icmp, unreachable) = match family {
        Family::V4 => (ICMP, 3),
        Family::V6 => (ICMPV6, 1),
    };
    let flags = || [step::has_protocol(TCP), step::load(Field::TCP_FLAGS, FIRST)].concat();
    let entry = |name, hook, then: Expression| {
        let rules = vec![
            vec![flags(), step::has_any(&[SYN | RST]), then.clone()],
            vec![
                step::has_protocol(icmp),
                step::load(Field::ICMP_TYPE, FIRST),
                step::equals(&[unreachable]),
                then,
            ],
        ];
        base_chain(name, ("filter", hook, BEFORE_CONNTRACK), rules)
    };
    let mut note = vec![step::ask(programs.fd(Program::NoteHandshake))];
    note.extend(can_copy.then(|| goto("retry")));
    let mut own = vec![note.clone()];
    let mut chains = Vec::new();
    if can_copy {
        let is = |value| {
            [
                flags(),
                step::bitwise(&[SYN | ACK | RST], &[0]),
                step::equals(&[value]),
            ]
            .concat()
        };
        let retry = vec![
            vec![is(SYN), step::copy_to_loopback(family, SYN_COPY), accept()],
            vec![is(SYN | ACK), discard()],
            vec![step::copy_to_loopback(family, REFUSAL_COPY), discard()],
        ];
        let make_reset = vec![
            has_priority(SYN_COPY),
            step::constant(&[RST], FIRST),
            step::store(Field::TCP_FLAGS, FIRST),
            // An entry that is still at its first SYN takes zero, whatever number that SYN had.
            step::constant(&[0; 4], FIRST),
            step::store(Field::TCP_SEQUENCE, FIRST),
            // A copy is untracked, until it is given a zone.
            step::set_zone(0),
            accept(),
        ];
        own.splice(
            ..0,
            [make_reset, vec![has_priority(REFUSAL_COPY), accept()]],
        );
        let hook = ("filter", libc::NF_INET_LOCAL_OUT, AFTER_CONNTRACK);
        let spent = base_chain(
            "spent-copies",
            hook,
            vec![vec![has_priority(SYN_COPY), discard()]],
        );
        chains.extend([chain("retry", retry), spent]);
    }
    chains.extend([
        entry("handshakes", libc::NF_INET_PRE_ROUTING, note.concat()),
        entry(
            "own-handshakes",
            libc::NF_INET_LOCAL_OUT,
            goto("own-handshake"),
        ),
        chain("own-handshake", own),
    ]);
    chains
}
