//! The tunnel's end on the backend's node, and keeping others out of the tunnel.

use proxy_common::dsr::{TUNNEL_PORT, TUNNEL_PRIORITY, Tunnel};
use proxy_common::net::UDP;
use proxy_common::report::Outcome;
use proxy_common::service::NodeId;

use super::flows;
use crate::lb::Choice;
use crate::maps::{self, DEVICES, NODE_IPS};
use crate::packet::{Packet, Shape, parse_packet};
use crate::report;
use crate::sys::map::Entries;
use crate::sys::skb::{Skb, Verdict};
use crate::tc::frame::IP_START;

/// The node whose tunnel the packet is for.
#[inline(always)]
fn tunnel_end(packet: &Packet) -> Option<NodeId> {
    let tuple = packet.tuple();
    (tuple.protocol == UDP && tuple.destination_port == TUNNEL_PORT).then_some(())?;
    (packet.shape == Shape::Transport).then(|| NODE_IPS.value(tuple.destination))?
}

subprogram!(
    pub fn is_for_tunnel(packet: &Packet) -> bool {
        tunnel_end(packet) == Some(NodeId::LOCAL)
    }
);

#[inline(always)]
pub fn drop_foreign() -> Verdict {
    report::count(Outcome::ForeignTunnel);
    Verdict::Drop
}

subprogram!(
    /// Fails unless another node has sent it.
    pub fn unwrap_tunnel(skb: Skb, outer: &Packet) -> Option<()> {
        let ip = &outer.ip;
        let is_nodes = NODE_IPS
            .value(ip.tuple.source)
            .is_some_and(NodeId::is_remote)
            && DEVICES
                .value(skb.device())
                .is_some_and(|device| device.is_uplink != 0)
            && ip.more_fragments == 0
            && ip.transport + 8 == IP_START + Tunnel::overhead(ip.is_v4());
        is_nodes.then(|| skb.remove_tunnel_headers(ip.is_v4()))?
    }
);

subprogram!(
    /// Fails unless it is for a frontend that has direct server return.
    pub fn follow_inner_packet(packet: &Packet) -> Option<()> {
        let mut choice = Choice::default();
        (packet.shape != Shape::Redirect).then_some(())?;
        flows::find_frontend(packet, &mut choice)?;
        flows::recall_flow(packet, &mut choice);
        Some(())
    }
);

subprogram!(
    /// A packet leaves by an uplink. The CNI may have given a pod's packet the node's own address,
    /// which the other nodes trust.
    pub fn guard_tunnel(skb: Skb) -> Verdict {
        if !maps::knows_nodes() || skb.priority() == TUNNEL_PRIORITY {
            return Verdict::Next;
        }
        let mut packet = Packet::default();
        match parse_packet(skb, &mut packet, IP_START).and_then(|()| tunnel_end(&packet)) {
            Some(_) => drop_foreign(),
            None => Verdict::Next,
        }
    }
);
