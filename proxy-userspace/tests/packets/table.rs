//! A full flow table, and replacing it with one of another size.

use std::net::SocketAddr;

use proxy_common::LAYOUT_VERSION;
use proxy_common::flow::{Place, WAYS};
use proxy_common::net::Tuple;
use proxy_common::node::Signal;
use proxy_common::report::Outcome;
use proxy_userspace::datapath::Datapath;

use crate::rig::*;

const BUCKETS: u32 = FLOWS as u32 / WAYS as u32;
/// The last way of a bucket is kept for direct connections.
const SERVICE_WAYS: usize = WAYS - 1;

fn place(packet: &Packet) -> Place {
    let end = |address: SocketAddr| (address.ip().into(), address.port());
    let protocol = packet.kind.number();
    Place::of(&Tuple::new(protocol, end(packet.from), end(packet.to)))
}

/// Requests from four pods, whose flows all belong in the first bucket.
fn colliding(net: Net, kind: Kind) -> impl Iterator<Item = Packet> {
    (1024..1 << Place::PORT_BITS)
        .flat_map(move |port| (5..9).map(move |host| net.at(244, host, port)))
        .map(move |client| Packet::first(kind, client, net.cluster_ip()))
        .filter(|request| place(request).bucket(BUCKETS) == 0)
}

/// Fills the first bucket with unanswered flows. Returns them, and more requests for it.
fn fill_bucket(
    node: &mut Node,
    net: Net,
    kind: Kind,
) -> (Vec<Connection>, impl Iterator<Item = Packet> + use<>) {
    node.serve(&Service::of(net, 1));
    let mut requests = colliding(net, kind);
    let begin = |request| Connection::begin_with(node, request);
    let flows = requests.by_ref().take(SERVICE_WAYS).map(begin).collect();
    assert_eq!(node.flows().len(), SERVICE_WAYS);
    (flows, requests)
}

#[test]
fn a_flow_that_may_get_a_reply_is_never_evicted() {
    each_case(Kind::ALL, |node, net, kind| {
        let (waiting, mut requests) = fill_bucket(node, net, kind);
        node.age(20);
        for request in requests.by_ref().take(10) {
            let overflow = Connection::open_routed(node, request, Port::Uplink);
            assert_eq!(overflow.translated.to, net.backend(1));
        }
        assert_eq!(node.count(Outcome::FlowTableOverflow), 10);
        waiting.iter().for_each(|flow| flow.complete(node));

        node.age(90_000);
        for request in requests.take(SERVICE_WAYS) {
            assert_eq!(node.translate(&request).to, net.backend(1));
        }
    });
}

#[test]
fn only_a_closed_connection_gives_up_its_place() {
    each_family(|node, net| {
        let (flows, mut requests) = fill_bucket(node, net, Kind::Tcp);
        flows.iter().for_each(|flow| flow.complete(node));
        flows[0].close(node);
        flows[1].client_sends(node, FIN | ACK);
        node.age(3);
        let destinations = [(); 2].map(|()| node.translate(&requests.next().unwrap()).to);
        assert_eq!(destinations, [net.backend(1), net.cluster_ip()]);
        flows[1..].iter().for_each(|flow| flow.assert_works(node));
    });
}

#[test]
fn a_full_bucket_has_a_place_for_one_direct_connection_that_must_move() {
    each_case(Kind::ALL, |node, net, kind| {
        let (flows, _) = fill_bucket(node, net, kind);
        let moved = Connection::begin_with(node, flows[0].translated.clone());
        moved.complete(node);
        assert!(node.drops(Ingress, &flows[1].translated));
        assert_eq!(node.count(Outcome::FlowTableFull), 1);
        flows.iter().for_each(|flow| flow.complete(node));
    });
}

#[test]
fn no_reply_reaches_another_client_as_flows_overflow_and_clash() {
    each_case(Kind::ALL, |node, net, kind| {
        let frontends = [net.cluster_ip(), net.at(96, 11, 81)];
        for cluster_ip in frontends {
            node.serve(&Service {
                cluster_ip,
                ..Service::of(net, 2)
            });
        }
        let connections: Vec<_> = (colliding(net, kind).take(2 * WAYS))
            .flat_map(|request| frontends.map(|to| request.sent_to(to)))
            .map(|request| Connection::open_routed(node, request, Port::Uplink))
            .collect();
        assert_eq!(node.flows().len(), SERVICE_WAYS);
        connections.iter().for_each(|one| one.assert_works(node));
    });
}

#[test]
fn first_packets_that_race_agree_on_one_backend() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 20));
        let requests = (40_000..40_300).map(|port| net.request(Kind::Udp, port).bytes());
        let frames: Vec<_> = requests.map(|ip| framed(&ip)).collect();
        let (ingress, trial) = (node.datapath.programs.fd(Ingress), node.trial());
        let barrier = std::sync::Barrier::new(2);
        let send_all = || -> Vec<_> {
            barrier.wait();
            let send = |frame| proxy_userspace::datapath::sys::try_frame(ingress, frame, trial);
            frames.iter().map(|frame| send(frame).unwrap()).collect()
        };
        let (one, other) = std::thread::scope(|scope| {
            let other = scope.spawn(send_all);
            (send_all(), other.join().unwrap())
        });
        assert_eq!(one, other);
        assert_eq!(node.count(Outcome::Translated), 300);
    });
}

#[test]
fn a_full_table_does_not_saturate_the_prefilter() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 20));
        for port in 20_000..20_000 + FLOWS {
            assert!(!node.drops(Ingress, &net.request(Kind::Tcp, port)));
        }
        assert!(node.flows().len() > BUCKETS as usize * SERVICE_WAYS * 8 / 10);

        // The same pod and ports, so that only the destination tells them from the flows.
        let buckets = node.buckets();
        let needs_lookup = |port: &u16| {
            let place = place(&Packet::first(Kind::Tcp, net.pod(*port), net.backend(99)));
            let tags = buckets[place.bucket(BUCKETS) as usize].tags;
            tags.as_flattened().contains(&place.tag)
        };
        let lookups = (20_000..20_000 + FLOWS).filter(needs_lookup).count();
        assert!(lookups < usize::from(FLOWS / 200), "{lookups}");
    });
}

#[test]
fn a_handover_holds_tcp_and_never_udp() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let [tcp, udp] =
            Kind::ALL.map(|kind| Connection::open(node, kind, net.pod(40_000), net.cluster_ip()));
        node.maps().signals().lease(Signal::HoldAll).unwrap();
        assert!(node.drops(Ingress, &tcp.request(ACK)));
        assert!(node.drops(Egress, &tcp.reply(ACK)));
        assert_eq!(node.count(Outcome::Held), 2);
        udp.assert_works(node);
        node.maps().signals().end_lease(Signal::HoldAll).unwrap();
        tcp.assert_works(node);
    });
}

/// Both families at once, since loading the programs is slow.
#[test]
fn flows_move_to_conntrack_when_the_table_changes_size() {
    with_node(|node| {
        let mut connections = Vec::new();
        for net in Net::ALL {
            node.serve(&Service::of(net, 20));
            for kind in Kind::ALL {
                let open = |request| Connection::open_routed(node, request, Port::Uplink);
                let served = open(net.request(kind, 40_000));
                connections.extend([open(served.translated.clone()), served]);
            }
        }
        assert_eq!(node.flows().len(), connections.len());
        let pins = private_pins();
        node.maps().layout.put(&0, &LAYOUT_VERSION).unwrap();
        pins.restore(node.maps()).unwrap();
        let mut resized = Datapath::load(&pins, &options(FLOWS / 2)).unwrap();
        assert_eq!(resized.maps.flow_table().capacity(), u32::from(FLOWS / 2));
        resized.finish_switch(&pins).unwrap();
        connections.iter().for_each(|one| one.assert_works(node));
        assert_eq!(node.flows(), []);
    });
}
