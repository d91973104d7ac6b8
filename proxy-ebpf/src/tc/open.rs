//! A flow's first packet: taking the flow, or leaving it to conntrack.

use proxy_common::counters::Ending;
use proxy_common::flow::{Flow, Form, Insertion, Place};
use proxy_common::net::{TCP, Tuple, UDP};
use proxy_common::node::{Device, Signal, Source};
use proxy_common::policy::{self, Client, Path};
use proxy_common::prefilter::FilterBit;
use proxy_common::report::Outcome;
use proxy_common::service::{FrontendKey, Scheduler};
use proxy_common::time::Moment;

use crate::flow::markers;
use crate::flow::table::{self, Fate};
use crate::lb::{self, Choice, frontend, scheduler};
use crate::maps::{self, DEVICES, prefilter_has};
use crate::packet::Packet;
use crate::retry::attempt;
use crate::sys::map::Entries;
use crate::sys::skb::{Skb, Verdict};
use crate::sys::socket;
use crate::{counters, report};

/// Makes a flow for the packet, or else returns its verdict.
#[inline(always)]
pub fn open(skb: Skb, packet: &Packet) -> Option<Verdict> {
    if open_service_flow(skb, packet).is_some() {
        return None;
    }
    let request = packet.tuple();
    if table::may_lead_to(request) && is_held_by_open_flow(packet) {
        let failure = move_source_port(skb, packet)?;
        report::count(failure);
        return Some(Verdict::Drop);
    }
    // One UDP socket may ask a backend directly and then through its Service.
    if request.protocol == UDP && prefilter_has(FilterBit::udp_backend(request.to())) {
        leave_to_conntrack(packet);
    }
    Some(Verdict::Next)
}

#[inline(always)]
pub fn leave_to_conntrack(packet: &Packet) {
    markers::mark_conntrack(packet.tuple(), packet.segment.seq, packet.now);
}

subprogram!(
    /// Fails for a packet that isn't a Service's, and wherever the tc path steps aside.
    fn open_service_flow(skb: Skb, packet: &Packet) -> Option<()> {
        let (request, mut choice) = (packet.tuple(), Choice::default());
        // Read before the maps are, so that a change in between isn't missed.
        let epoch = maps::epoch();
        (prefilter_has(FilterBit::cluster_range(request.destination))
            && !markers::is_conntracks(request, packet.segment.seq, packet.now)
            && frontend::find_frontend(request, &mut choice.frontend))
        .then_some(())?;
        let is_known_pod = admit_client(skb, packet, &choice)?;
        let client = Client {
            source: if is_known_pod {
                Source::Pod
            } else {
                Source::Unknown
            },
            is_host: false,
        };
        describe_connection(packet, &mut choice);
        (lb::decide(&mut choice, client, false, packet.now) == Outcome::Translated).then_some(())?;

        let insertion = if choice.decision.masquerade != 0
            || frontend::backend_is_service(&choice.decision)
            || is_backend_used_directly(skb, packet, &choice)
        {
            Insertion::Clash
        } else {
            insert_service_flow(skb, packet, &choice, epoch)
        };
        match insertion {
            Insertion::Inserted => note_opened(skb, packet, &mut choice),
            Insertion::Exists => {}
            Insertion::Clash | Insertion::Full => {
                if insertion == Insertion::Full {
                    report::count(Outcome::FlowTableOverflow);
                }
                scheduler::put_back(&choice);
                return None;
            }
        }
        Some(())
    }
);

subprogram!(
    fn describe_connection(packet: &Packet, choice: &mut Choice) -> () {
        (choice.decision.tuple, choice.decision.path) = (*packet.tuple(), Path::Tc as u8);
        attempt::recall_failures(packet, choice);
    }
);

subprogram!(
    fn note_opened(skb: Skb, packet: &Packet, choice: &mut Choice) -> () {
        attempt::note_attempt(skb, packet, choice);
        scheduler::count_connection(choice);
        if packet.tuple().protocol == TCP {
            report::handshake_begun(&choice.decision.backend, packet.now);
        } else {
            counters::count_decided(&choice.decision, Ending::Ok);
        }
        report::record(&mut choice.decision, Path::Tc, Outcome::Translated);
    }
);

subprogram!(
    /// Whether local-traffic detection knows the client for a pod. Fails if the tc path
    /// can't serve this client with this frontend.
    fn admit_client(skb: Skb, packet: &Packet, choice: &Choice) -> Option<bool> {
        let (request, settings) = (packet.tuple(), maps::settings()?);
        let key = FrontendKey::new(request.protocol, request.to());
        if policy::tc_obstacle(&key, &choice.frontend, settings).is_some()
            || frontend::is_bound_on_node(request.destination)
            || maps::is_leased(Signal::Draining, packet.now)
        {
            return None;
        }
        let device = DEVICES.value(skb.device())?;
        // Any other frame is only switched by the node.
        let is_for_bridge = || {
            let words = |mac: [u8; 6]| bytemuck::cast::<_, [u16; 3]>(mac);
            let ([a, b, c], found) = (words(device.bridge_mac), skb.load::<[u16; 3]>(0));
            device.bridge != 0 && found.is_some_and(|[d, e, f]| (a ^ d) | (b ^ e) | (c ^ f) == 0)
        };
        let source = settings.detect(request.source, device.leads_to_pods != 0);
        (device.takes_flows != 0
            && source != Source::NotPod
            && (skb.is_for_device() || is_for_bridge()))
        .then_some(source == Source::Pod)
    }
);

/// A flow that changes nothing yet.
#[inline(always)]
fn begin(flow: &mut Flow, packet: &Packet) {
    let request = packet.tuple();
    (flow.client, flow.client_port) = request.from();
    (flow.frontend, flow.frontend_port) = request.to();
    (flow.backend, flow.backend_port) = request.to();
    flow.translated_port = request.source_port;
    flow.protocol = request.protocol;
    (flow.opened, flow.last_seen) = (packet.now, packet.now);
    flow.client_sends(&packet.segment, packet.now);
}

subprogram!(
    fn insert_service_flow(skb: Skb, packet: &Packet, choice: &Choice, epoch: u32) -> Insertion {
        let mut flow = Flow::default();
        begin(&mut flow, packet);
        let backend = &choice.decision.backend;
        (flow.backend, flow.backend_port) = backend.endpoint();
        (flow.service_port, flow.node) = (choice.frontend.service_port, backend.node);
        flow.epoch = epoch;
        flow.bridge = DEVICES
            .value(skb.device())
            .map_or(0, |device| device.bridge);
        flow.counted = (choice.frontend.scheduler() == Scheduler::LeastConnection).into();
        table::insert(&flow)
    }
);

subprogram!(
    fn is_backend_used_directly(skb: Skb, packet: &Packet, choice: &Choice) -> bool {
        let (request, backend) = (packet.tuple(), choice.decision.backend.endpoint());
        let translated = Tuple::new(request.protocol, request.from(), backend);
        is_used_directly(skb, &translated, packet.now)
    }
);

subprogram!(
    /// Whether a connection that the tc path doesn't translate has the tuple `translated`.
    fn is_used_directly(skb: Skb, translated: &Tuple, now: Moment) -> bool {
        if translated.protocol == UDP {
            // A UDP socket would only find itself. Its direct traffic leaves a marker instead.
            return markers::is_conntracks(translated, 0, now);
        }
        DEVICES.value(skb.device()).is_some_and(|device| {
            device.peer_netns != Device::NO_PEER
                && socket::sends(skb, translated, device.peer_netns)
        })
    }
);

subprogram!(
    /// Whether a flow is translated to this packet's own tuple. A closed one is ended instead.
    fn is_held_by_open_flow(packet: &Packet) -> bool {
        table::visit(
            packet.tuple(),
            Form::Translated,
            packet.now,
            #[inline(always)]
            |flow| match flow.is_closed() {
                true => (Fate::Ends, false),
                false => (Fate::Stays, true),
            },
        )
        .unwrap_or(false)
    }
);

subprogram!(
    /// Gives a direct connection another source port, or says why it can't have one.
    /// Conntrack can't do this, since it sees both connections as one.
    fn move_source_port(skb: Skb, packet: &Packet) -> Option<Outcome> {
        const FIRST_UNPRIVILEGED: u16 = 1024;
        let mut flow = Flow::default();
        begin(&mut flow, packet);
        for high_bits in 1..1 << (u16::BITS - Place::PORT_BITS) {
            flow.translated_port = flow.client_port ^ high_bits << Place::PORT_BITS;
            if flow.translated_port < FIRST_UNPRIVILEGED
                || is_used_directly(skb, &flow.request(Form::Translated), packet.now)
            {
                continue;
            }
            match table::insert(&flow) {
                Insertion::Inserted | Insertion::Exists => return None,
                Insertion::Full => return Some(Outcome::FlowTableFull),
                Insertion::Clash => {}
            }
        }
        Some(Outcome::PortsExhausted)
    }
);
