//! Fragments are translated one by one, in whatever order they come.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use proxy_userspace::datapath::Program;
use proxy_userspace::datapath::sys::Trial;

use crate::rig::*;

const SIZE: usize = 1000;
const ORDERS: [[usize; 4]; 4] = [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1], [0, 3, 2, 1]];

/// Sends `packet` in four fragments, and returns it as it leaves the node.
#[track_caller]
fn send(node: &Node, packet: &Packet, order: [usize; 4], (entry, exit): (Port, Port)) -> Packet {
    let id = new_id();
    let fragments = packet.fragments(id, SIZE);
    for index in order {
        node.tap(entry).send(&fragments[index]);
    }
    // One that overtook the first may also come out untranslated, ahead of it.
    let first = loop {
        let fragment = node.tap(exit).receive();
        let (place, _) = fragment_header(&fragment);
        if (place.id, place.offset) == (id, 0) {
            break fragment;
        }
    };
    let translated = packet.readdressed_as(&first);
    let rest: BTreeSet<_> = (1..4).map(|_| node.tap(exit).receive()).collect();
    let expected = translated.routed().fragments(id, SIZE);
    assert_eq!(first, expected[0]);
    assert_eq!(rest, expected[1..].iter().cloned().collect());
    translated
}

#[test]
fn every_fragment_of_a_request_and_its_reply_is_translated() {
    each_case(ORDERS, |node, net, order| {
        node.serve(&Service::of(net, 1));
        let ways = [
            (net.pod(40_000), net.cluster_ip(), Port::Pod),
            (net.outsider(40_000), net.node_port(), Port::Uplink),
            (net.at(2, 9, 40_000), net.node_port(), Port::Tunnel),
        ];
        for (client, frontend, port) in ways {
            for kind in Kind::ALL {
                let dialled = Packet::first(kind, client, frontend).carrying(3 * SIZE + 101);
                let seen = send(node, &dialled, order, (port, Port::Uplink));
                assert_eq!(seen.to, net.backend(1));
                assert_eq!(
                    send(node, &seen.answer(), order, (Port::Uplink, port)),
                    dialled.answer()
                );
            }
        }
    });
}

/// A test run carries out no redirect, so the first fragment never makes its flow.
#[test]
fn the_nodes_own_fragments_follow_a_first_that_is_still_queued() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let packet =
            Packet::first(Kind::Udp, net.node(40_000), net.cluster_ip()).carrying(3 * SIZE + 101);
        let own = Trial {
            arrival_device: 0,
            ..node.trial(Port::Uplink)
        };
        for fragment in packet.fragments(new_id(), SIZE) {
            let (verdict, _) = node
                .try_frame(Program::Egress, own, &framed(&fragment))
                .unwrap();
            assert_eq!(verdict, Verdict::Redirect);
        }
    });
}

#[test]
fn other_fragments_pass_once_and_in_their_order() {
    each_case(ORDERS, |node, net, order| {
        node.serve(&Service::of(net, 1));
        let packet =
            Packet::first(Kind::Udp, net.pod(40_000), net.backend(9)).carrying(3 * SIZE + 101);
        let id = new_id();
        for index in order {
            node.tap(Port::Pod).send(&packet.fragments(id, SIZE)[index]);
            assert_eq!(
                node.tap(Port::Uplink).receive(),
                packet.routed().fragments(id, SIZE)[index]
            );
        }
        assert_eq!(node.tap(Port::Uplink).try_receive(), None);
    });
}

#[test]
fn interleaved_datagrams_keep_their_own_backends() {
    each_family(|node, net| {
        node.serve(&Service {
            scheduler: proxy_userspace::plan::Scheduler::RoundRobin,
            ..Service::of(net, 2)
        });
        let datagrams = [40_000, 40_001].map(|port| {
            (
                new_id(),
                Packet::first(Kind::Udp, net.pod(port), net.cluster_ip()).carrying(2 * SIZE),
            )
        });
        for index in 0..3 {
            for ((id, packet), backend) in datagrams.iter().zip([1, 2]) {
                let expected = packet
                    .between(packet.from, net.backend(backend))
                    .fragments(*id, SIZE)
                    .remove(index);
                assert_eq!(
                    node.offer(Port::Pod, &packet.fragments(*id, SIZE)[index]),
                    (Verdict::Next, expected)
                );
            }
        }
    });
}

#[test]
fn no_fragment_of_a_refused_datagram_leaves_the_node() {
    each_case(ORDERS, |node, net, order| {
        node.serve(&Service::of(net, 0));
        let packet =
            Packet::first(Kind::Udp, net.pod(40_000), net.cluster_ip()).carrying(3 * SIZE + 101);
        let fragments = packet.fragments(new_id(), SIZE);
        for index in order {
            node.tap(Port::Pod).send(&fragments[index]);
        }
        let answer = node.tap(Port::Pod).receive();
        let quote = &answer[net.header_len() + 8..];
        assert_eq!(
            answer,
            icmp(packet.to, packet.from, net.pick((3, 3), (1, 4)), 0, quote)
        );
        assert_eq!(packet.readdressed_as(quote), packet);
        assert_eq!(node.tap(Port::Uplink).try_receive(), None);
    });
}

#[test]
fn the_nodes_own_datagrams_are_cut_to_fit_the_backends_route() {
    each_case([1273, 1400, 2000, 2881, 9000], |node, net, len| {
        node.serve(&Service::new(net, [net.at(246, 1, 8080)]));
        let socket = UdpSocket::bind(net.node(0)).unwrap();
        let dialled =
            Packet::first(Kind::Udp, socket.local_addr().unwrap(), net.cluster_ip()).carrying(len);
        socket.send_to(&dialled.payload, dialled.to).unwrap();

        let (mut whole, mut missing, mut seen) = (vec![0; len + 8], len + 8, None);
        while missing > 0 {
            let fragment = node.tap(Port::Uplink).receive();
            assert!(fragment.len() <= NARROW_MTU);
            let (place, payload) = fragment_header(&fragment);
            assert_eq!(place.more, place.offset + payload.len() < whole.len());
            whole[place.offset..][..payload.len()].copy_from_slice(payload);
            missing -= payload.len();
            seen = seen.or_else(|| (place.offset == 0).then(|| dialled.readdressed_as(&fragment)));
        }
        let seen = seen.unwrap();
        assert_eq!((seen.to, seen.segment()), (net.at(246, 1, 8080), whole));
    });
}
