//! An error about a translated packet must make sense to the one who sent it.

use std::net::SocketAddr;

use proxy_common::report::Outcome;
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
    let end = bytes.len() - packet.segment().len() + len;
    icmp(from, packet.from, kind, 1280, &bytes[..end])
}

#[test]
fn an_error_about_a_request_quotes_the_original() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        for extensions in [vec![], vec![60, 60]] {
            let original = Packet {
                extensions,
                ..net.request(kind, 40_000).carrying(33)
            };
            let translated = node.translate(&original);
            // A quote can't end within the checksum and still be rebuilt here.
            let lens =
                (4..=original.segment().len()).filter(|len| *len != kind.checksum_offset() + 1);
            for (len, kind) in lens.zip(kinds(net).into_iter().cycle()) {
                for sender in [net.backend(1), net.router()] {
                    assert_eq!(
                        node.pass(Egress, &error(sender, kind, &translated, len)),
                        error(original.to, kind, &original, len),
                        "{kind:?} from {sender}, {len} bytes"
                    );
                }
            }
        }
    });
}

#[test]
fn an_error_about_a_reply_quotes_what_the_backend_sent() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        // The second is a direct connection whose port is moved.
        for to in [net.cluster_ip(), net.backend(1)] {
            let sent = Connection::open(node, kind, net.pod(40_000), to)
                .reply(ACK)
                .carrying(40);
            let received = node.translate(&sent);
            for sender in [net.pod(0), net.at(244, 9, 0)] {
                for (len, kind) in [8, 18, 20, 48].into_iter().zip(kinds(net)) {
                    assert_eq!(
                        node.pass(Ingress, &error(sender, kind, &received, len)),
                        error(sender, kind, &sent, len)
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
        let plain = net.request(Kind::Udp, 40_000).summing_to_zero();
        for original in [
            Packet {
                is_unsummed: true,
                ..plain.clone()
            },
            plain,
        ] {
            let (translated, kind) = (node.translate(&original), kinds(net)[0]);
            assert_eq!(
                node.pass(Egress, &error(translated.to, kind, &translated, 10)),
                error(original.to, kind, &original, 10)
            );
        }
    });
}

#[test]
fn an_error_about_a_first_fragment_is_translated() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let original = net.request(Kind::Udp, 40_000).carrying(200);
        let head = original.fragments(new_id(), 64).remove(0);
        let translated = node.pass(Ingress, &head);
        let error = |from, quote| icmp(from, original.from, kinds(net)[2], 0, quote);
        assert_eq!(
            node.pass(Egress, &error(net.backend(1), &translated)),
            error(original.to, &head)
        );
    });
}

#[test]
fn an_error_that_is_not_a_flows_is_left_alone_and_changes_no_flow() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let request = Connection::open(node, kind, net.pod(40_000), net.cluster_ip()).translated;
        let ((client, backend), quote) = (request.ends(), request.bytes());
        let (before, kind, echo_reply) = (node.flows(), kinds(net)[0], net.pick((0, 0), (129, 0)));
        let others = [
            error(backend, kind, &request, 3),
            error(backend, kind, &request.between(net.pod(40_001), backend), 8),
            icmp(backend, net.at(244, 6, 0), kind, 0, &quote),
            icmp(backend, client, echo_reply, 0, &quote),
        ];
        for other in others {
            assert_eq!(node.pass(Egress, &other), other);
        }
        node.pass(Egress, &error(backend, kind, &request, 8));
        assert_eq!(node.flows(), before);
    });
}

#[test]
fn a_client_gets_no_redirect_that_names_its_backend() {
    with_node(|node| {
        let net = Net::V4;
        node.serve(&Service::new(net, [net.at(244, 6, 8080)]));
        let request = node.translate(&net.request(Kind::Tcp, 40_000));
        let own = Trial {
            arrival_device: 0,
            ..node.trial()
        };
        for (packet, verdict) in [
            (request.answer(), Verdict::Next),
            (request.between(net.pod(40_001), request.to), Verdict::Next),
            (request, Verdict::Drop),
        ] {
            let frame = framed(&error(net.pod_gateway(0), (5, 1), &packet, 8));
            let result = node.try_frame(Egress, own, &frame);
            assert_eq!(result.unwrap(), (verdict, frame));
        }
        assert_eq!(node.count(Outcome::RedirectHidden), 1);
    });
}
