//! Two connections never share a translated tuple.

use std::collections::HashSet;
use std::net::UdpSocket;

use proxy_common::report::Outcome;

use crate::rig::*;

#[test]
fn one_port_may_dial_two_services_with_one_backend() {
    each_case(Kind::ALL, |node, net, kind| {
        let other = net.at(96, 11, 81);
        node.serve(&Service::of(net, 1));
        node.serve(&Service {
            cluster_ip: other,
            ..Service::of(net, 1)
        });
        let [first, second] = [net.cluster_ip(), other]
            .map(|frontend| Connection::open(node, kind, net.pod(40_000), frontend));
        assert_eq!(second.seen.from.ip(), first.seen.from.ip());
        assert_ne!(second.seen.from, first.seen.from);
        first.assert_works(node);
        second.assert_works(node);
    });
}

#[test]
fn a_direct_connection_moves_off_a_live_flows_tuple() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let [served, direct] = [net.cluster_ip(), net.backend(1)]
            .map(|to| Connection::open(node, kind, net.pod(40_000), to));
        assert_ne!(direct.seen.from, served.seen.from);
        served.assert_works(node);
        direct.assert_works(node);
    });
}

#[test]
fn a_direct_connection_takes_a_closed_flows_tuple() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let served = Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        served.client_sends(node, FIN | ACK);
        served.server_sends(node, FIN | ACK);
        let direct = Connection::open(node, Kind::Tcp, net.pod(40_000), net.backend(1));
        assert_eq!(direct.seen, direct.dialled);
    });
}

#[test]
fn a_datagram_for_a_service_keeps_off_an_earlier_direct_ones_tuple() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let [direct, served] = [net.backend(1), net.cluster_ip()]
            .map(|to| Connection::open(node, Kind::Udp, net.pod(40_000), to));
        assert_eq!(direct.seen, direct.dialled);
        direct.assert_works(node);
        served.assert_works(node);
    });
}

#[test]
fn a_syn_that_meets_an_earlier_direct_connection_is_retried_on_another_port() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        Connection::begin(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        let challenge = Packet {
            flags: ACK,
            ack: 1 << 31,
            ..Packet::first(Kind::Tcp, net.backend(1), net.pod(40_000))
        };
        assert_eq!(node.forward(&challenge), challenge);
        let retried = Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        assert_ne!(retried.seen.from, net.pod(40_000));
        assert_eq!(node.forward(&challenge), challenge);
    });
}

#[test]
fn a_clash_on_the_wire_leaves_the_clients_own_port_alone() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let client = net.outsider(40_000);
        let first = Connection::begin(node, Kind::Tcp, client, net.node_port());
        let challenge = Packet {
            flags: ACK,
            ack: 1 << 31,
            ..Packet::first(Kind::Tcp, first.seen.to, first.seen.from)
        };
        assert_eq!(node.enter(&challenge), challenge);
        assert_eq!(node.count(Outcome::PortClash), 1);
        assert_eq!(node.enter(&first.dialled).from, client);
        assert_eq!(node.enter(&challenge), challenge);
        Connection::open(node, Kind::Tcp, client, net.node_port()).assert_works(node);
    });
}

#[test]
fn masquerade_ports_run_out_and_only_closed_flows_give_theirs_up() {
    each_family(|node, net| {
        node.configure(|settings| settings.snat_ports = 8);
        node.serve(&Service::of(net, 1));
        let open = |port| Connection::open(node, Kind::Tcp, net.outsider(port), net.node_port());
        let held: Vec<_> = (40_000..40_008).map(open).collect();
        assert_eq!(
            held.iter()
                .map(|connection| connection.seen.from)
                .collect::<HashSet<_>>()
                .len(),
            8
        );

        let ninth = node.enter(&Packet::first(
            Kind::Tcp,
            net.outsider(41_000),
            net.node_port(),
        ));
        let (verdict, _) = node
            .try_frame(
                proxy_userspace::datapath::Program::Egress,
                node.trial(Port::Uplink),
                &framed(&ninth.bytes()),
            )
            .unwrap();
        assert_eq!(
            (verdict, node.count(Outcome::PortsExhausted)),
            (Verdict::Drop, 1)
        );

        held[0].client_sends(node, RST);
        assert_eq!(open(41_000).seen.from, held[0].seen.from);
        held[1..]
            .iter()
            .for_each(|connection| connection.assert_works(node));
    });
}

#[test]
fn masquerade_spares_the_ports_of_the_nodes_sockets() {
    each_family(|node, net| {
        node.configure(|settings| settings.snat_ports = 4);
        node.serve(&Service::of(net, 1));
        let _sockets =
            [0, 1, 3].map(|offset| UdpSocket::bind(net.any(SNAT_PORTS.start + offset)).unwrap());
        let connection = Connection::open(node, Kind::Udp, net.outsider(40_000), net.node_port());
        assert_eq!(connection.seen.from, net.node(SNAT_PORTS.start + 2));
    });
}

#[test]
fn a_connection_that_the_cni_masquerades_onto_our_tuple_is_moved() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let ours = Connection::open(node, kind, net.outsider(40_000), net.node_port());
        let moved = node.leave(&ours.seen);
        assert_eq!(
            (moved.from.ip(), moved.to),
            (ours.seen.from.ip(), ours.seen.to)
        );
        assert_ne!(moved.from, ours.seen.from);
        assert_eq!(node.enter(&moved.answer()), ours.seen.answer());
        ours.assert_works(node);
    });
}
