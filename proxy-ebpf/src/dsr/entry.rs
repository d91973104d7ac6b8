//! The node that the client's packet reaches first.

use proxy_common::dsr::{TUNNEL_PRIORITY, Tunnel};
use proxy_common::report::Outcome;

use super::{flows, split};
use crate::lb::Choice;
use crate::maps::DEVICES;
use crate::packet::{Packet, Shape};
use crate::report;
use crate::sys::map::Entries;
use crate::sys::route::Route;
use crate::sys::skb::{Skb, Verdict};
use crate::tc::frame::IP_START;

subprogram!(
    pub fn forwards(device: u32) -> bool {
        (DEVICES.value(device)).is_some_and(|device| device.forwards != 0)
    }
);

subprogram!(
    /// `None` leaves the packet as it was.
    pub fn forward_to_node(skb: Skb, packet: &Packet) -> Option<Verdict> {
        let (mut choice, mut tunnel) = (Choice::default(), Tunnel::default());
        flows::find_frontend(packet, &mut choice)?;
        (packet.shape != Shape::Redirect && forwards(skb.device())).then_some(())?;
        flows::choose_tunnel(packet, &mut choice, &mut tunnel)?;
        let verdict = send_in_tunnel(skb, packet, &tunnel)?;
        if verdict == Verdict::Redirect {
            flows::note_sent(packet, &mut choice);
        }
        Some(verdict)
    }
);

subprogram!(
    /// `None` if the other node isn't reached by an uplink.
    fn send_in_tunnel(skb: Skb, packet: &Packet, tunnel: &Tunnel) -> Option<Verdict> {
        let overhead = Tunnel::overhead(packet.ip.is_v4());
        let size = match skb.segment_size() {
            0 => packet.ip.end,
            payload => {
                let header = skb
                    .load::<u8>(packet.ip.transport + 12)
                    .filter(|_| packet.has_data);
                let header = header.map_or(8, |offset| u32::from(offset >> 4) * 4);
                packet.ip.transport + header + payload
            }
        } - IP_START;
        let (mut route, mut excess) = (skb.route(tunnel, size + overhead), 0);
        if let Route::TooBig { mtu } = route {
            (route, excess) = (
                skb.route(tunnel, overhead),
                (size + overhead).saturating_sub(mtu),
            );
        }
        let Route::Out { device, link } = route else {
            return None;
        };
        forwards(device).then_some(())?;
        let fail = |outcome| {
            report::count(outcome);
            Some(Verdict::Drop)
        };
        if excess != 0 && skb.segment_size() == 0 {
            return split::split_in_two(skb, packet, excess).or_else(|| fail(Outcome::TooBig));
        }
        if excess > overhead || (excess != 0 && !packet.has_data) {
            return fail(Outcome::TooBig);
        }
        if wrap_packet(skb, packet, tunnel, excess != 0).is_none() {
            return fail(Outcome::RewriteFailed);
        }
        skb.label(0, TUNNEL_PRIORITY);
        Some(match link.and_then(|link| skb.store(0, &link)) {
            Some(()) => Skb::redirect(device),
            None => Skb::redirect_to_neighbour(device),
        })
    }
);

subprogram!(
    fn wrap_packet(
        skb: Skb,
        packet: &Packet,
        tunnel: &Tunnel,
        shrinks_segments: bool,
    ) -> Option<()> {
        let len = packet.ip.end - IP_START;
        skb.add_tunnel_room(packet.ip.is_v4(), shrinks_segments)?;
        if packet.ip.is_v4() {
            skb.store_summed(IP_START, &tunnel.v4_headers(len))
        } else {
            skb.store_summed(IP_START, &tunnel.v6_headers(len))
        }
    }
);
