//! Turning a packet into a TCP reset or an ICMP error for its sender.

use proxy_common::checksum::Sum;
use proxy_common::net::{ICMP, ICMPV6, TCP, UDP};
use proxy_common::report::Outcome;
use proxy_common::tcp::{ACK, RST};

use super::parse::{ICMP_LEN, IPV4_LEN, IpLayer, Shape, TCP_LEN, ports_word};
use super::sum::{CHUNK_LEN, pseudo_header, sum_chunk};
use super::{Work, frame};
use crate::maps::ANSWER_BUDGETS;
use crate::report;
use crate::sys;
use crate::sys::map::Slots;
use crate::sys::skb::{Skb, Verdict};

const HOP_LIMIT: u8 = 64;

/// Senders share this many budgets, by a hash of their address, so that one
/// flood doesn't silence the answers to all. One more budget is the node's.
pub const BUDGET_CELLS: u32 = 256;
const SENDER_ANSWERS_PER_SECOND: u64 = 1000;
const NODE_ANSWERS_PER_SECOND: u64 = 10_000;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

subprogram!(
    /// Tells the sender that nothing listens there.
    pub fn refuse(skb: Skb, work: &mut Work) -> Verdict {
        let ip = &work.packet.ip;
        // A socket that is still inside `connect()` takes an ICMP error as a
        // hint, and only gives up a second later. A reset ends it at once.
        let is_plain_tcp =
            ip.protocol == TCP && !ip.is_fragment() && ip.transport == ip.start + ip.fixed_len();
        let port_unreachable = u32::from_ne_bytes(if ip.is_v4() {
            [3, 3, 0, 0]
        } else {
            [1, 4, 0, 0]
        });
        answer(skb, work, |work| {
            if is_plain_tcp {
                become_reset(skb, work)
            } else {
                become_error(skb, work, port_unreachable, 0)
            }
        })
    }
);

subprogram!(
    /// Tells the sender to keep within `mtu`.
    pub fn too_big(skb: Skb, work: &mut Work, mtu: u32) -> Verdict {
        if work.packet.shape != Shape::Transport {
            return Verdict::DROP;
        }
        let too_big = u32::from_ne_bytes(if work.packet.ip.is_v4() {
            [3, 4, 0, 0]
        } else {
            [2, 0, 0, 0]
        });
        answer(skb, work, |work| {
            become_error(skb, work, too_big, mtu.to_be())
        })
    }
);

#[inline(always)]
fn answer(skb: Skb, work: &mut Work, build: impl FnOnce(&mut Work) -> Option<()>) -> Verdict {
    let sender = work.packet.ip.source;
    if !sender.is_unicast() {
        return Verdict::DROP;
    }
    let cell = (sender.hash_with(0) >> 32) as u32 % BUDGET_CELLS;
    if !spend(cell, SENDER_ANSWERS_PER_SECOND) || !spend(BUDGET_CELLS, NODE_ANSWERS_PER_SECOND) {
        report::count(Outcome::RateLimited);
        return Verdict::DROP;
    }
    if build(work).is_none() {
        report::count(Outcome::RewriteFailed);
        return Verdict::DROP;
    }
    let ip_start = work.packet.ip.start;
    if work.from_host != 0 {
        frame::deliver_to_host(skb, ip_start)
    } else {
        frame::turn_back(skb, ip_start).unwrap_or(Verdict::DROP)
    }
}

/// A budget is the time up to which answers have been paid for, and may run a
/// second ahead. CPUs that race here let a few more through.
#[inline(always)]
fn spend(cell: u32, per_second: u64) -> bool {
    let Some(paid_until) = ANSWER_BUDGETS.slot(cell) else {
        return false;
    };
    let now = sys::nanos();
    let next = now.max(*paid_until) + NANOS_PER_SECOND / per_second;
    let allowed = next <= now + NANOS_PER_SECOND;
    if allowed {
        *paid_until = next;
    }
    allowed
}

subprogram!(
    /// Writes the header of an answer to `ip` in its place.
    fn write_answer_header(skb: Skb, ip: &IpLayer, protocol: u32, payload_len: u32) -> Option<()> {
        let (protocol, payload_len) = (protocol as u8, payload_len as u16);
        if ip.is_v4() {
            const DONT_FRAGMENT: u32 = u32::from_ne_bytes([0, 0, 0x40, 0]);
            let [high, low] = (payload_len + IPV4_LEN as u16).to_be_bytes();
            let (first, third) = (
                u32::from_ne_bytes([0x45, 0, high, low]),
                u32::from_ne_bytes([HOP_LIMIT, protocol, 0, 0]),
            );
            skb.store(
                ip.start,
                &[
                    first,
                    DONT_FRAGMENT,
                    third,
                    ip.destination.v4(),
                    ip.source.v4(),
                ],
            )?;
            skb.change_ipv4_checksum(
                ip.start,
                Sum::default()
                    .with(first)
                    .with(DONT_FRAGMENT)
                    .with(third)
                    .with_ip(ip.source)
                    .with_ip(ip.destination),
            )
        } else {
            let [high, low] = payload_len.to_be_bytes();
            skb.store(ip.start, &[0x60, 0, 0, 0, high, low, protocol, HOP_LIMIT])?;
            skb.store(ip.start + 8, &[ip.destination, ip.source])
        }
    }
);

subprogram!(
    fn become_reset(skb: Skb, work: &Work) -> Option<()> {
        let (packet, ip) = (&work.packet, &work.packet.ip);
        skb.set_len(ip.transport + TCP_LEN)?;
        write_answer_header(skb, ip, TCP.into(), TCP_LEN)?;
        let ports = ports_word(&packet.tuple.reversed());
        let ack = packet.segment.seq.wrapping_add(1).to_be();
        let flags = u32::from_ne_bytes([(TCP_LEN as u8 / 4) << 4, RST | ACK, 0, 0]);
        skb.store(ip.transport, &[ports, 0, ack, flags, 0])?;
        // Built up from zero by the helper, which knows if a device will finish it.
        let covered = Sum::default().with(ports).with(ack).with(flags);
        skb.change_checksum(
            ip.transport_checksum(),
            pseudo_header(ip.destination, ip.source, TCP, TCP_LEN),
            covered,
        )
    }
);

subprogram!(
    /// `kind` and `detail` are the two words of the ICMP header. It quotes one chunk.
    fn become_error(skb: Skb, work: &mut Work, kind: u32, detail: u32) -> Option<()> {
        let ip = &work.packet.ip;
        let end = ip.end.min(ip.start + CHUNK_LEN);
        skb.set_len(end)?;
        if matches!(ip.protocol, TCP | UDP) {
            // The packet may still be marked for a device to finish this checksum,
            // which would spoil the error's. So the field is given the one value
            // that finishing leaves as it is: minus half the sum of the rest.
            let field = ip.transport_checksum().offset;
            skb.store(field, &0_u16)?;
            let rest = sum_chunk(skb, &mut work.chunk, ip.transport, end)? as u16;
            skb.store(field, &(!rest).rotate_right(1))?;
        }
        let len = ICMP_LEN + end - ip.start;
        let (protocol, sum) = if ip.is_v4() {
            (ICMP, Sum::default())
        } else {
            (
                ICMPV6,
                pseudo_header(ip.destination, ip.source, ICMPV6, len),
            )
        };
        let checksum = sum
            .with(kind)
            .with(detail)
            .with(sum_chunk(skb, &mut work.chunk, ip.start, end)?)
            .checksum();

        skb.insert_before_ip_header(ip.fixed_len() + ICMP_LEN)?;
        write_answer_header(skb, ip, protocol.into(), len)?;
        skb.store(
            ip.start + ip.fixed_len(),
            &[kind | bytemuck::cast::<_, u32>([0, checksum]), detail],
        )
    }
);
