//! The entry node's work in XDP, for the plainest packets. The tc program gets all others.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use bytemuck::cast;
use proxy_common::checksum::Sum;
use proxy_common::dsr::Tunnel;
use proxy_common::net::{Ip, TCP, UDP};

use super::recent::{self, Way};
use super::{entry, flows};
use crate::lb::Choice;
use crate::maps;
use crate::packet::{self, IPV4_LEN, IPV6_LEN, Packet, Shape, ports_of};
use crate::sys;
use crate::sys::route::Route;
use crate::sys::xdp::Frame;
use crate::tc::frame::{IP_START, IPV4, IPV6};

const ETHER_TYPE: u32 = 12;

#[inline(always)]
pub fn arrive(frame: Frame) -> u32 {
    let mut packet = Packet::default();
    if !maps::knows_nodes() || read_frame(frame, &mut packet).is_none() {
        return XDP_PASS;
    }
    packet.now = sys::now();
    match repeat_frame(frame, &packet) {
        Some(action) => action,
        None => forward_frame(frame, &packet).unwrap_or(XDP_PASS),
    }
}

subprogram!(
    fn forward_frame(frame: Frame, packet: &Packet) -> Option<u32> {
        let (mut choice, mut way) = (Choice::default(), Way::default());
        flows::find_frontend(packet, &mut choice)?;
        entry::forwards(frame.device()).then_some(())?;
        flows::choose_tunnel(packet, &mut choice, &mut way.tunnel)?;
        route_frame(frame, packet, &mut way)?;
        let action = wrap_frame(frame, packet, &way)?;
        // A flow's second packet must not be skipped: it gives the entry its full lifetime.
        if !flows::note_sent(packet, &mut choice) {
            recent::remember_way(packet, &way);
        }
        Some(action)
    }
);

subprogram!(
    fn repeat_frame(frame: Frame, packet: &Packet) -> Option<u32> {
        let mut way = Way::default();
        recent::recall_way(packet, &mut way)?;
        wrap_frame(frame, packet, &way)
    }
);

subprogram!(
    /// `None` unless the frame fits, and its next hop is a known neighbour.
    fn route_frame(frame: Frame, packet: &Packet, way: &mut Way) -> Option<()> {
        let len = packet.ip.end - IP_START + Tunnel::overhead(packet.ip.is_v4());
        let Route::Out { device, link } = frame.route(&way.tunnel, len) else {
            return None;
        };
        (way.device, way.link) = (device, link?);
        Some(())
    }
);

subprogram!(
    /// `None` unless the frame goes back out by its device.
    fn wrap_frame(frame: Frame, packet: &Packet, way: &Way) -> Option<u32> {
        let (is_v4, len) = (packet.ip.is_v4(), packet.ip.end - IP_START);
        let (tunnel, link) = (&way.tunnel, way.link);
        // A switch may flood another machine's frames to this one.
        let [a, b, c] = frame.peek::<[u16; 3]>(0)?;
        let [.., own_a, own_b, own_c]: [u16; 6] = cast(link);
        (way.device == frame.device() && (a, b, c) == (own_a, own_b, own_c)).then_some(())?;
        frame.grow(Tunnel::overhead(is_v4))?;
        let wrapped = if is_v4 {
            (frame.poke(ETHER_TYPE, IPV4 as u16)).and(frame.poke(IP_START, tunnel.v4_headers(len)))
        } else {
            (frame.poke(ETHER_TYPE, IPV6 as u16)).and(frame.poke(IP_START, tunnel.v6_headers(len)))
        };
        Some(
            wrapped
                .and(frame.poke(0, link))
                .map_or(XDP_DROP, |()| XDP_TX),
        )
    }
);

subprogram!(
    fn read_frame(frame: Frame, packet: &mut Packet) -> Option<()> {
        read(frame, packet)
    }
);

/// Fills a default `packet`, but for its time.
#[inline(always)]
fn read(frame: Frame, packet: &mut Packet) -> Option<()> {
    let ip = &mut packet.ip;
    match frame.peek::<u16>(ETHER_TYPE)?.into() {
        IPV4 => {
            let [first, fragment, third, source, destination]: [u32; 5] = frame.peek(IP_START)?;
            packet::is_plain_v4(first, fragment).then_some(())?;
            (ip.tuple.source, ip.tuple.destination) =
                (Ip::from_v4(source), Ip::from_v4(destination));
            (ip.tuple.protocol, ip.is_v4) = (third.to_ne_bytes()[1], 1);
            ip.end = IP_START + (u32::from_be(first) & 0xffff);
            read_transport::<IPV4_LEN>(frame, packet)
        }
        IPV6 => {
            let [_, second, a, b, c, d, e, f, g, h]: [u32; 10] = frame.peek(IP_START)?;
            ip.tuple.source = Ip::from_words([a, b, c, d]);
            ip.tuple.destination = Ip::from_words([e, f, g, h]);
            (!ip.tuple.source.is_v4() && !ip.tuple.destination.is_v4()).then_some(())?;
            ip.tuple.protocol = second.to_ne_bytes()[2];
            ip.end = IP_START + IPV6_LEN + (u32::from_be(second) >> 16);
            read_transport::<IPV6_LEN>(frame, packet)
        }
        _ => None,
    }
}

#[inline(always)]
fn read_transport<const IP_LEN: u32>(frame: Frame, packet: &mut Packet) -> Option<()> {
    let (start, tuple) = (IP_START + IP_LEN, &mut packet.ip.tuple);
    let checksum: u16 = match tuple.protocol {
        TCP => {
            packet.segment.flags = frame.peek(start + 13)?;
            frame.peek(start + 16)?
        }
        UDP => frame.peek(start + 6)?,
        _ => return None,
    };
    (tuple.source_port, tuple.destination_port) = ports_of(frame.peek(start)?);
    (start + 8..=frame.len())
        .contains(&packet.ip.end)
        .then_some(())?;
    packet.shape = Shape::Transport;
    // A virtual device can hand over a packet whose checksum has only been begun, with the sum
    // of its pseudo-header. XDP would forget that it is unfinished.
    let begun = (Sum::default().with_ip(tuple.source)).with_ip(tuple.destination);
    let begun = begun.with((packet.ip.end - start + u32::from(tuple.protocol)).to_be());
    (begun.folded() != checksum).then_some(())
}
