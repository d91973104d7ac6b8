//! Frames that the node switches, or that belong to a VLAN.

use crate::rig::*;

const BRIDGE_MAC: [u8; 6] = [4; 6];
const OTHER_MAC: [u8; 6] = [8; 6];

fn join_bridge(node: &Node, index: u32) {
    node.configure_device(|device| (device.bridge, device.bridge_mac) = (index, BRIDGE_MAC));
}

fn frame_to(mac: [u8; 6], packet: &Packet) -> Vec<u8> {
    [&mac, &framed(&packet.bytes())[6..]].concat()
}

#[track_caller]
fn from_pod(node: &Node, frame: &[u8]) -> Vec<u8> {
    let (verdict, frame) = node.try_frame(Ingress, node.trial(), frame).unwrap();
    assert_eq!(verdict, Verdict::Next);
    frame
}

#[test]
fn a_bridges_port_opens_flows_only_for_frames_to_the_bridge() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        join_bridge(node, 99);
        let original = net.request(kind, 40_000);
        for frame in [OTHER_MAC, [0xff; 6]].map(|mac| frame_to(mac, &original)) {
            assert_eq!(from_pod(node, &frame), frame);
        }
        assert_eq!(node.flows(), []);
        assert_eq!(
            from_pod(node, &frame_to(BRIDGE_MAC, &original)),
            frame_to(BRIDGE_MAC, &original.sent_to(net.backend(1)))
        );
    });
}

#[test]
fn a_reply_within_a_bridge_is_addressed_to_the_bridge() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::new(net, [net.at(244, 6, 8080)]));
        join_bridge(node, 99);
        let connection = Connection::begin(node, kind, net.pod(40_000), net.cluster_ip());
        let reply = connection.translated.answer();
        let switched = frame_to(OTHER_MAC, &reply);
        assert_eq!(from_pod(node, &switched), frame_to(BRIDGE_MAC, &reply));

        let unrelated = frame_to(OTHER_MAC, &reply.sent_to(net.pod(40_001)));
        assert_eq!(from_pod(node, &unrelated), unrelated);
        join_bridge(node, 98);
        assert_eq!(from_pod(node, &switched), switched);
    });
}

#[test]
fn a_direct_connection_within_a_bridge_moves_its_port_and_is_still_switched() {
    each_case(Kind::ALL, |node, net, kind| {
        let (client, backend) = (net.pod(40_000), net.at(244, 6, 8080));
        node.serve(&Service::new(net, [backend]));
        join_bridge(node, 99);
        Connection::open(node, kind, client, net.cluster_ip());
        let direct = Packet::first(kind, client, backend);
        let frame = from_pod(node, &frame_to(OTHER_MAC, &direct));
        let moved = direct.readdressed_as(&frame[14..]);
        assert_ne!(moved.from, client);
        assert_eq!(frame, frame_to(OTHER_MAC, &moved));
        let reply = frame_to(OTHER_MAC, &moved.answer());
        assert_eq!(from_pod(node, &reply), reply);
        assert_eq!(node.translate(&moved.answer()), direct.answer());
    });
}

#[test]
fn a_vlans_frame_is_left_alone_and_a_mere_priority_tag_is_not() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let original = net.request(kind, 40_000);
        let send_tagged = |[high, low]: [u8; 2]| {
            let mut frame = framed(&original.bytes());
            frame.splice(12..12, [0x81, 0, high, low]);
            node.tap(Port::Pod).send_frame(&frame);
        };
        send_tagged([0, 7]);
        assert_eq!(node.flows(), []);
        send_tagged([0xa0, 0]);
        let translated = original.sent_to(net.backend(1));
        node.assert_delivers(&translated);
        assert_eq!(node.flows().len(), 1);
    });
}
