//! Requests get a backend, and replies get the Service's address back.

use proxy_common::report::Outcome;
use proxy_userspace::plan::Policy;

use crate::rig::*;

#[test]
fn a_pod_reaches_a_cluster_ip_from_its_own_address() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        let ends = (net.pod(40_000), net.backend(1));
        assert_eq!(connection.translated.ends(), ends);
        for len in [1, 2, 1399] {
            let request = node.translate(&connection.request(ACK).carrying(len));
            assert_eq!(request.ends(), connection.translated.ends());
            let reply = node.translate(&connection.reply(ACK).carrying(len));
            assert_eq!(reply.ends(), (net.cluster_ip(), net.pod(40_000)));
        }
        assert_eq!(node.count(Outcome::Translated), 1);
        assert_eq!(node.flows().len(), 1);
    });
}

#[test]
fn a_backend_may_have_the_services_own_port() {
    each_case(Kind::ALL, |node, net, kind| {
        let mut backend = net.backend(1);
        backend.set_port(net.cluster_ip().port());
        node.serve(&Service::new(net, [backend]));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        assert_eq!(connection.translated.ends(), (net.pod(40_000), backend));
    });
}

#[test]
fn netfilter_sees_the_backend_in_both_directions() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::new(net, [net.at(244, 6, 8080)]));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        let (request, reply) = (connection.translated.bytes(), connection.reply(ACK).bytes());
        assert_eq!(node.pass(Ingress, &connection.original.bytes()), request);
        assert_eq!(node.pass(Egress, &request), request);
        assert_eq!(node.pass(Ingress, &reply), reply);
    });
}

#[test]
fn a_local_policy_gives_only_this_nodes_backends() {
    each_case(Kind::ALL, |node, net, kind| {
        let local = net.at(244, 6, 8080);
        node.serve(&Service {
            policy: Policy::Local,
            ..Service::new(net, [local, net.backend(1)])
        });
        for port in 40_000..40_020 {
            assert_eq!(node.translate(&net.request(kind, port)).to, local);
        }
    });
}

#[test]
fn a_datagram_without_a_checksum_gets_none() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let original = Packet {
            is_unsummed: true,
            ..net.request(Kind::Udp, 40_000)
        };
        let connection = Connection::begin_with(node, original);
        assert_eq!(connection.translated.to, net.backend(1));
        connection.assert_works(node);
    });
}

#[test]
fn a_udp_checksum_that_comes_to_zero_is_sent_as_ones() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let original = net.request(Kind::Udp, 40_000).summing_to_zero();
        assert_eq!(node.translate(&original).to, net.backend(1));
        let translated = original.sent_to(net.backend(1)).summing_to_zero();
        assert_eq!(node.translate(&translated.sent_to(original.to)), translated);
    });
}

#[test]
fn options_and_extension_headers_are_kept() {
    let chains: [&[u8]; 6] = [&[0], &[60], &[43], &[44], &[0, 60, 43, 44, 60], &[60; 8]];
    each_case(chains, |node, net, chain| {
        node.serve(&Service::of(net, 1));
        for kind in Kind::ALL {
            let original = Packet {
                extensions: chain.into(),
                ..net.request(kind, 40_000)
            };
            let connection = Connection::begin_with(node, original);
            assert_eq!(connection.translated.to, net.backend(1));
            connection.complete(node);
        }
    });
}

#[test]
fn link_padding_is_kept() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let original = net.request(kind, 40_000);
        let padded = |to| [original.sent_to(to).bytes(), vec![0xaa; 7]].concat();
        let translated = node.pass(Ingress, &padded(original.to));
        assert_eq!(translated, padded(net.backend(1)));
    });
}

#[test]
fn udp_moves_when_its_backend_goes_and_tcp_stays() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let [tcp, udp] =
            Kind::ALL.map(|kind| Connection::open(node, kind, net.pod(40_000), net.cluster_ip()));
        node.serve(&Service::of(net, 20));
        udp.assert_works(node);
        node.serve(&Service::new(net, [net.backend(2)]));
        tcp.assert_works(node);
        assert_eq!(node.translate(&udp.original).to, net.backend(2));
    });
}
