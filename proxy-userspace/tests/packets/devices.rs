//! Through real devices and the node's stack, with offloads.

use crate::rig::*;

fn send(node: &Node, packet: &Packet, offloads: bool) {
    let tap = node.tap(Port::towards(packet.from));
    if offloads {
        let (bytes, offload) = packet.offloaded(0);
        tap.send_offloaded(&bytes, offload);
    } else {
        tap.send(&packet.bytes());
    }
}

#[test]
fn checksums_are_right_whoever_finishes_them() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        for (port, offloads) in [(40_000, false), (40_001, true)] {
            let original = net.request(kind, port).carrying(333);
            let translated = original.sent_to(net.backend(1));
            send(node, &original, offloads);
            node.assert_delivers(&translated);
            send(node, &translated.answer(), offloads);
            node.assert_delivers(&original.answer());
        }
        assert_eq!(node.flows().len(), 2);
    });
}

#[test]
fn an_aggregate_is_cut_into_right_segments() {
    const SEGMENT: usize = 1000;
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let connection =
            Connection::open_routed(node, net.request(Kind::Tcp, 40_000), Port::Uplink);
        let directions = [
            (connection.request(ACK), connection.translated.ends()),
            (connection.reply(ACK), connection.original.answer().ends()),
        ];
        for (packet, (from, to)) in directions {
            let aggregate = packet.carrying(20 * SEGMENT + 1);
            let (bytes, offload) = aggregate.offloaded(SEGMENT);
            node.tap(Port::towards(aggregate.from))
                .send_offloaded(&bytes, offload);
            for (index, payload) in aggregate.payload.chunks(SEGMENT).enumerate() {
                let expected = Packet {
                    seq: aggregate.seq + (index * SEGMENT) as u32,
                    payload: payload.into(),
                    ..aggregate.between(from, to)
                };
                let received = node.tap(Port::towards(to)).receive();
                assert_eq!(received[net.header_len()..], expected.segment());
            }
        }
    });
}

#[test]
fn the_nodes_own_error_about_a_request_quotes_the_original() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let original = Packet {
            hops: 1,
            ..net.request(kind, 40_000)
        };
        node.tap(Port::Pod).send(&original.bytes());
        let (time_exceeded, quote) = (net.pick((11, 0), (3, 0)), original.bytes());
        let expected = icmp(original.to, original.from, time_exceeded, 0, &quote);
        let answer = node.tap(Port::Pod).receive();
        assert_eq!(answer[net.header_len()..], expected[net.header_len()..]);
    });
}
