//! Fragments are translated one by one, or else all left to conntrack.

use proxy_userspace::plan::Scheduler;

use crate::rig::*;

const SIZE: usize = 1000;
const LEN: usize = 3 * SIZE + 101;
const ORDERS: [[usize; 4]; 4] = [[0, 1, 2, 3], [0, 3, 2, 1], [3, 2, 1, 0], [2, 0, 3, 1]];

/// Asserts that `program` makes the fragments of `output` from those of `input`.
#[track_caller]
fn assert_makes(node: &Node, program: Program, order: [usize; 4], input: &Packet, output: &Packet) {
    let id = new_id();
    let [input, output] = [input, output].map(|packet| packet.fragments(id, SIZE));
    for index in order {
        assert_passes_as(node, program, &input[index], &output[index]);
    }
}

/// It doesn't check a card's sum: a later fragment has no checksum to cancel a change to it.
#[track_caller]
fn assert_passes_as(node: &Node, program: Program, input: &[u8], output: &[u8]) {
    let result = node.try_frame(program, node.trial(), &framed(input));
    assert_eq!(result.unwrap(), (Verdict::Next, framed(output)));
}

#[test]
fn all_fragments_are_translated_if_the_first_comes_first_and_otherwise_none() {
    each_case(ORDERS, |node, net, order| {
        node.serve(&Service::of(net, 1));
        for kind in Kind::ALL {
            let original = net.request(kind, 40_000).carrying(LEN);
            if order[0] == 0 {
                let translated = original.sent_to(net.backend(1));
                assert_makes(node, Ingress, order, &original, &translated);
                let (sent, received) = (translated.answer(), original.answer());
                assert_makes(node, Egress, order, &sent, &received);
            } else {
                assert_makes(node, Ingress, order, &original, &original);
                assert_eq!(node.flows(), []);
            }
        }
    });
}

/// Sends `packet` through the node in fragments, and returns it as it leaves. Netfilter
/// reassembles it on the way, and cuts it anew.
#[track_caller]
fn route(node: &Node, net: Net, packet: &Packet, order: [usize; 4]) -> Packet {
    let fragments = packet.fragments(new_id(), SIZE);
    for index in order {
        node.tap(Port::towards(packet.from)).send(&fragments[index]);
    }
    let (exit, headers) = (node.tap(Port::towards(packet.to)), net.pick(20, 48));
    let first = exit.receive();
    let (translated, mut segment) = (packet.readdressed_as(&first), first[headers..].to_vec());
    while segment.len() < packet.segment().len() {
        segment.extend(&exit.receive()[headers..]);
    }
    assert_eq!(segment, translated.segment());
    translated
}

#[test]
fn a_datagram_and_its_reply_arrive_in_whatever_order_their_fragments_come() {
    each_case(ORDERS, |node, net, order| {
        node.serve(&Service::of(net, 20));
        let original = net.request(Kind::Udp, 40_000).carrying(LEN);
        let translated = route(node, net, &original, order);
        assert_ne!(translated.to, original.to);
        for order in ORDERS {
            let reply = route(node, net, &translated.answer(), order);
            assert_eq!(reply, original.answer());
        }
        assert_eq!(route(node, net, &original, ORDERS[0]), translated);
    });
}

#[test]
fn other_fragments_pass_unchanged() {
    each_case(ORDERS, |node, net, order| {
        node.serve(&Service::of(net, 0));
        for to in [net.backend(9), net.cluster_ip()] {
            let packet = Packet::first(Kind::Udp, net.pod(40_000), to).carrying(LEN);
            assert_makes(node, Ingress, order, &packet, &packet);
            assert_makes(node, Egress, order, &packet.answer(), &packet.answer());
        }
    });
}

#[test]
fn interleaved_datagrams_keep_their_own_backends() {
    each_family(|node, net| {
        node.serve(&Service {
            scheduler: Scheduler::RoundRobin,
            ..Service::of(net, 2)
        });
        let datagrams = [40_000, 40_001].map(|port| {
            let original = net.request(Kind::Udp, port).carrying(LEN);
            (new_id(), node.translate(&original), original)
        });
        assert_ne!(datagrams[0].1.to, datagrams[1].1.to);
        for index in 0..4 {
            for (id, translated, original) in &datagrams {
                let [input, output] = [original, translated].map(|one| one.fragments(*id, SIZE));
                assert_passes_as(node, Ingress, &input[index], &output[index]);
            }
        }
    });
}
