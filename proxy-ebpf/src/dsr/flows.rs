//! Which node a flow goes to.

use proxy_common::dsr::{DsrFlow, Tunnel};
use proxy_common::net::{Ip, TCP};
use proxy_common::node::Source;
use proxy_common::policy::{Client, Path};
use proxy_common::report::Outcome;
use proxy_common::service::{Feature, MemberKey, NodeId};
use proxy_common::tcp::{FIN, RST};

use crate::lb::{self, Choice, frontend};
use crate::maps::{DSR_FLOWS, MEMBERS, NODES};
use crate::packet::{Packet, Shape};
use crate::report;
use crate::sys::map::Entries;
use crate::sys::shared;

/// Copies the packet's frontend, if that has direct server return.
#[inline(always)]
pub fn find_frontend(packet: &Packet, choice: &mut Choice) -> Option<()> {
    (frontend::find_frontend(packet.tuple(), &mut choice.frontend)
        && choice.frontend.has(Feature::DirectReturn))
    .then_some(())
}

/// Fills `tunnel`, if the packet is for a backend on another node. Whatever is to be refused or
/// dropped stays on this node, for the conntrack path.
#[inline(always)]
pub fn choose_tunnel(packet: &Packet, choice: &mut Choice, tunnel: &mut Tunnel) -> Option<()> {
    if packet.is_syn() || recall_flow(packet, choice).is_none() {
        shared::copy(&mut choice.decision.tuple, packet.tuple());
        let client = Client {
            source: Source::NotPod,
            is_host: false,
        };
        (lb::decide(choice, client, false, packet.now) == Outcome::Translated).then_some(())?;
        choice.decision.masquerade = 0;
        choice.decision.outcome = Outcome::SentToNode as u8;
    }
    address_tunnel(packet, choice, tunnel)
}

subprogram!(
    /// Sets `decision.backend`, if the flow has one, and renews its entry.
    pub fn recall_flow(packet: &Packet, choice: &mut Choice) -> Option<()> {
        let entry = DSR_FLOWS.entry(*packet.tuple())?;
        let (flow, protocol) = (entry.read(), packet.tuple().protocol);
        let member = MemberKey::new(choice.frontend.service_port, flow.backend.endpoint());
        let serves = || {
            MEMBERS
                .value(member)
                .is_some_and(|member| member.serving != 0)
        };
        (flow.is_live(packet.now) && (protocol == TCP || serves())).then_some(())?;
        let is_closing = flow.is_closing != 0 || packet.segment.flags & (FIN | RST) != 0;
        let lifetime = DsrFlow::lifetime(protocol, !is_closing && !packet.is_syn());
        (entry.field(|flow| &flow.is_closing)).store(is_closing.into());
        (entry.field(|flow| &flow.expires.millis)).store(packet.now.plus(lifetime).millis);
        choice.decision.backend = flow.backend;
        Some(())
    }
);

subprogram!(
    fn address_tunnel(packet: &Packet, choice: &Choice, tunnel: &mut Tunnel) -> Option<()> {
        const FIRST_DYNAMIC_PORT: u16 = 0xc000;
        let (request, node) = (packet.tuple(), choice.decision.backend.node);
        node.is_remote().then_some(())?;
        let address_of = |node| {
            let ips = NODES.entry(node)?;
            let address = match packet.ip.is_v4() {
                true => ips.field(|ips| &ips.v4).read(),
                false => ips.field(|ips| &ips.v6).read(),
            };
            (address != Ip::default()).then_some(address)
        };
        tunnel.source = address_of(NodeId::LOCAL)?;
        tunnel.destination = address_of(node)?;
        let hash = request.source.hash_with(request.source_port.into());
        tunnel.source_port = FIRST_DYNAMIC_PORT | (hash >> 50) as u16;
        Some(())
    }
);

subprogram!(
    /// Call it once the packet is sure to be sent. Returns whether its flow is new.
    pub fn note_sent(packet: &Packet, choice: &mut Choice) -> bool {
        let is_new = choice.decision.outcome == Outcome::SentToNode as u8;
        if is_new && packet.shape == Shape::Transport {
            remember_flow(packet, choice, choice.decision.backend.node.id);
            report::record(&mut choice.decision, Path::Tc, Outcome::SentToNode);
        }
        is_new
    }
);

/// The conntrack path has chosen a backend for an outside client. So the flow's later packets
/// must stay on this node, and a backend here can answer the client directly.
#[inline(always)]
pub fn keep_here(packet: &Packet, choice: &mut Choice) {
    remember_flow(packet, choice, NodeId::LOCAL.id);
    if choice.decision.backend.node == NodeId::LOCAL {
        let decision = &mut choice.decision;
        decision.masquerade = (decision.backend.address == decision.tuple.source).into();
    }
}

subprogram!(
    /// If the table is full, the hash alone keeps the flow with its backend.
    fn remember_flow(packet: &Packet, choice: &Choice, node: u32) -> bool {
        let mut flow = DsrFlow {
            backend: choice.decision.backend,
            expires: (packet.now).plus(DsrFlow::lifetime(packet.tuple().protocol, false)),
            is_closing: 0,
        };
        flow.backend.node.id = node;
        DSR_FLOWS.put(*packet.tuple(), flow)
    }
);
