//! Requests get a backend, and replies get the Service's address back.

use proxy_common::node::Device;
use proxy_common::report::Outcome;
use proxy_userspace::datapath::Program;
use proxy_userspace::plan::Policy;

use crate::rig::*;

#[test]
fn a_pod_reaches_a_cluster_ip_from_its_own_address() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        assert_eq!(connection.seen.ends(), (net.pod(40_000), net.backend(1)));
        for len in [1, 2, 1399] {
            let request = node.forward(&connection.request(ACK).carrying(len));
            assert_eq!(request.ends(), connection.seen.ends());
            // Routing and netfilter see the backend's address in both directions.
            let reply = connection.reply(ACK).carrying(len);
            assert_eq!(node.enter(&reply), reply);
            assert_eq!(
                node.leave(&reply).ends(),
                (net.cluster_ip(), net.pod(40_000))
            );
        }
        assert_eq!(
            (node.count(Outcome::Translated), node.flows().len()),
            (1, 1)
        );
    });
}

#[test]
fn a_backend_may_have_the_services_own_port() {
    each_case(Kind::ALL, |node, net, kind| {
        let mut backend = net.backend(1);
        backend.set_port(net.cluster_ip().port());
        node.serve(&Service::new(net, [backend]));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        assert_eq!(connection.seen.ends(), (net.pod(40_000), backend));
    });
}

#[test]
fn an_outsider_is_masqueraded_only_as_it_leaves() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        for (client, frontend) in [
            (net.outsider(40_000), net.node_port()),
            (net.outsider(40_001), net.cluster_ip()),
        ] {
            let dialled = Packet::first(kind, client, frontend);
            let inside = node.enter(&dialled);
            assert_eq!(inside.ends(), (client, net.backend(1)));
            let seen = node.leave(&inside);
            assert_eq!(
                (seen.from.ip(), seen.to),
                (net.node(0).ip(), net.backend(1))
            );
            assert!(SNAT_PORTS.contains(&seen.from.port()));
            assert_eq!(node.enter(&seen.answer()), inside.answer());
            Connection { dialled, seen }.complete(node);
        }
    });
}

#[test]
fn a_local_policy_keeps_the_outsiders_address() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service {
            policy: Policy::Local,
            ..Service::new(net, [net.pod(8080), net.backend(1)])
        });
        for client in (40_000..40_010).map(|port| net.outsider(port)) {
            let connection = Connection::open(node, kind, client, net.node_port());
            assert_eq!(connection.seen.ends(), (client, net.pod(8080)));
        }
    });
}

#[test]
fn a_pod_that_reaches_itself_is_masqueraded() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::new(net, [net.pod(8080)]));
        // The second's translated tuple would be the same in both directions.
        for port in [40_000, 8080] {
            let seen = Connection::open(node, kind, net.pod(port), net.cluster_ip()).seen;
            assert_eq!(
                (seen.from.ip(), seen.to),
                (net.at(244, 1, 0).ip(), net.pod(8080))
            );
        }
    });
}

#[test]
fn a_datagram_without_a_checksum_gets_none() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let dialled = Packet {
            is_unsummed: true,
            ..Packet::first(Kind::Udp, net.outsider(40_000), net.node_port())
        };
        let seen = node.forward(&dialled);
        assert_eq!(seen.to, net.backend(1));
        Connection { dialled, seen }.assert_works(node);
    });
}

#[test]
fn a_udp_checksum_that_comes_to_zero_is_sent_as_ones() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let seen = Packet::first(Kind::Udp, net.pod(40_000), net.backend(1)).summing_to_zero();
        assert_eq!(
            node.forward(&seen.between(seen.from, net.cluster_ip())),
            seen
        );
        let dialled = seen.between(seen.from, net.cluster_ip()).summing_to_zero();
        assert_eq!(node.forward(&dialled).to, net.backend(1));
    });
}

#[test]
fn options_and_extension_headers_are_kept() {
    let chains: [&[u8]; 6] = [&[0], &[60], &[43], &[44], &[0, 60, 43, 44, 60], &[60; 8]];
    each_case(chains, |node, net, chain| {
        node.serve(&Service::of(net, 1));
        for kind in Kind::ALL {
            let dialled = Packet {
                extensions: chain.into(),
                ..Packet::first(kind, net.outsider(40_000), net.node_port())
            };
            let seen = node.forward(&dialled);
            assert_eq!(
                (seen.from.ip(), seen.to),
                (net.node(0).ip(), net.backend(1))
            );
            Connection { dialled, seen }.complete(node);
        }
    });
}

#[test]
fn link_padding_is_kept() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let padded = |to| {
            [
                Packet::first(kind, net.pod(40_000), to).bytes(),
                vec![0xaa; 7],
            ]
            .concat()
        };
        assert_eq!(
            node.pass(Program::Ingress, Port::Pod, &padded(net.cluster_ip())),
            padded(net.backend(1))
        );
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
        assert_eq!(node.forward(&udp.dialled).to, net.backend(2));
    });
}

#[test]
fn a_reply_within_a_bridge_is_addressed_to_the_bridge() {
    each_case(Kind::ALL, |node, net, kind| {
        let (devices, index) = (node.maps().devices.clone(), node.tap(Port::Pod).index);
        let port = Device {
            bridge: 99,
            ..devices.get(&index).unwrap().unwrap()
        };
        devices.put(&index, &port).unwrap();
        node.serve(&Service::new(net, [net.at(244, 6, 8080)]));
        let connection = Connection::begin(node, kind, net.pod(40_000), net.cluster_ip());

        let routed = framed(&connection.seen.answer().bytes());
        let switched = [&[4; 6], &routed[6..]].concat();
        let result = node.try_frame(Program::Ingress, node.trial(Port::Pod), &switched);
        assert_eq!(result.unwrap(), (Verdict::Next, routed));
    });
}
