//! An error about a translated packet must make sense to the one who sent it.

use std::net::SocketAddr;

use proxy_userspace::datapath::Program;
use proxy_userspace::datapath::sys::Trial;

use crate::rig::*;

/// Unreachable, too big, time exceeded and parameter problem.
fn kinds(net: Net) -> [(u8, u8); 4] {
    net.pick(
        [(3, 3), (3, 4), (11, 0), (12, 0)],
        [(1, 4), (2, 0), (3, 0), (4, 0)],
    )
}

/// An error from `from` that quotes `len` bytes of `packet`'s segment.
fn error(from: SocketAddr, kind: (u8, u8), packet: &Packet, len: usize) -> Vec<u8> {
    let bytes = packet.bytes();
    icmp(
        from,
        packet.from,
        kind,
        1280,
        &bytes[..bytes.len() - packet.segment().len() + len],
    )
}

#[track_caller]
fn cross(node: &Node, (entry, exit): (Port, Port), ip: &[u8]) -> Vec<u8> {
    node.pass(
        Program::Egress,
        exit,
        &node.pass(Program::Ingress, entry, ip),
    )
}

const TO_POD: (Port, Port) = (Port::Uplink, Port::Pod);
const FROM_POD: (Port, Port) = (Port::Pod, Port::Uplink);

#[test]
fn an_error_about_a_request_quotes_what_was_dialled() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        for (client, frontend) in [
            (net.pod(40_000), net.cluster_ip()),
            (net.outsider(40_000), net.node_port()),
        ] {
            for extensions in [vec![], vec![60, 60]] {
                let dialled = Packet {
                    extensions,
                    ..Packet::first(kind, client, frontend).carrying(33)
                };
                let seen = node.forward(&dialled);
                // A quote can't end inside the checksum and still be rebuilt here.
                let lens =
                    (4..=seen.segment().len()).filter(|len| *len != kind.checksum_offset() + 1);
                for (len, kind) in lens.zip(kinds(net).into_iter().cycle()) {
                    for sender in [net.backend(1), net.at(1, 1, 0)] {
                        let ports = (Port::Uplink, Port::towards(client));
                        let delivered = cross(node, ports, &error(sender, kind, &seen, len));
                        assert_eq!(
                            delivered,
                            error(frontend, kind, &dialled, len),
                            "{kind:?} from {sender}, {len} bytes"
                        );
                    }
                }
            }
        }
    });
}

#[test]
fn an_error_about_a_reply_quotes_what_the_backend_sent() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let router = net.at(1, 1, 0);
        for (client, frontend) in [
            (net.pod(40_000), net.cluster_ip()),
            (net.outsider(40_000), net.node_port()),
        ] {
            let connection = Connection::open(node, kind, client, frontend);
            let sent = connection.reply(ACK).carrying(40);
            let received = node.forward(&sent);
            for sender in [client, router] {
                // Only masquerade hides who found the fault.
                let shown = if sent.to == client { sender } else { sent.to };
                for (len, kind) in [8, 18, 20, 48].into_iter().zip(kinds(net)) {
                    let ports = (Port::towards(client), Port::Uplink);
                    assert_eq!(
                        cross(node, ports, &error(sender, kind, &received, len)),
                        error(shown, kind, &sent, len)
                    );
                }
            }
        }
    });
}

#[test]
fn a_quoted_udp_checksum_keeps_its_meaning_at_zero() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let plain = Packet::first(Kind::Udp, net.pod(40_000), net.cluster_ip()).summing_to_zero();
        for dialled in [
            Packet {
                is_unsummed: true,
                ..plain.clone()
            },
            plain,
        ] {
            let (seen, kind) = (node.forward(&dialled), kinds(net)[0]);
            assert_eq!(
                cross(node, TO_POD, &error(seen.to, kind, &seen, 10)),
                error(dialled.to, kind, &dialled, 10)
            );
        }
    });
}

#[test]
fn an_error_about_a_first_fragment_is_translated() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let dialled = Packet::first(Kind::Udp, net.pod(40_000), net.cluster_ip()).carrying(200);
        let head = dialled.fragments(new_id(), 64).remove(0);
        let seen = cross(node, FROM_POD, &head);
        let error = |from, quote| icmp(from, dialled.from, kinds(net)[2], 0, quote);
        assert_eq!(
            cross(node, TO_POD, &error(net.backend(1), &seen)),
            error(dialled.to, &head)
        );
    });
}

#[test]
fn an_error_that_is_not_a_flows_is_left_alone_and_changes_no_flow() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let seen = Connection::open(node, kind, net.pod(40_000), net.cluster_ip()).seen;
        let (before, kind) = (node.flows(), kinds(net)[0]);
        let others = [
            error(seen.to, kind, &seen, 3),
            error(seen.to, kind, &seen.between(net.pod(40_001), seen.to), 8),
            icmp(seen.to, net.at(244, 6, 0), kind, 0, &seen.bytes()),
            icmp(
                seen.to,
                seen.from,
                net.pick((0, 0), (129, 0)),
                0,
                &seen.bytes(),
            ),
        ];
        for other in others {
            assert_eq!(cross(node, TO_POD, &other), other);
        }
        cross(node, TO_POD, &error(seen.to, kind, &seen, 8));
        assert_eq!(node.flows(), before);
    });
}

#[test]
fn the_node_sends_no_redirect_about_a_flow() {
    with_node(|node| {
        let net = Net::V4;
        node.serve(&Service::new(net, [net.at(244, 6, 8080)]));
        let seen = Connection::begin(node, Kind::Tcp, net.pod(40_000), net.cluster_ip()).seen;
        let own = Trial {
            arrival_device: 0,
            ..node.trial(Port::Pod)
        };
        for (packet, verdict) in [
            (seen.answer(), Verdict::Drop),
            (seen.between(net.pod(40_001), seen.to), Verdict::Next),
            (seen, Verdict::Drop),
        ] {
            let frame = framed(&error(net.at(244, 1, 0), (5, 1), &packet, 8));
            assert_eq!(
                node.try_frame(Program::Egress, own, &frame).unwrap(),
                (verdict, frame)
            );
        }
    });
}
