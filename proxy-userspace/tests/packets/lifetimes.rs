//! A flow follows its connection, and lasts as long as netfilter's would.

use proxy_common::tcp::TcpState::{self, *};

use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Sends {
    Client(u8),
    Server(u8),
}
use Sends::{Client, Server};

const SYN_ACK: Sends = Server(SYN | ACK);

/// What follows the SYN, the state that it leads to, and that state's timeout.
const HISTORIES: [(&[Sends], TcpState, u32); 10] = [
    (&[], SynSent, 120),
    (&[Server(RST | ACK)], Reset, 10),
    (&[SYN_ACK], SynReceived, 60),
    (&[SYN_ACK, Client(RST)], Reset, 10),
    (&[SYN_ACK, Client(ACK)], Established, 86_400),
    (&[SYN_ACK, Client(ACK), SYN_ACK], Established, 86_400),
    (&[SYN_ACK, Client(ACK), Server(RST)], Reset, 10),
    (&[SYN_ACK, Client(FIN | ACK)], HalfClosed, 3600),
    (&[SYN_ACK, Client(ACK), Server(FIN | ACK)], HalfClosed, 3600),
    (
        &[SYN_ACK, Client(FIN | ACK), Server(FIN | ACK), Client(ACK)],
        TimeWait,
        120,
    ),
];

/// Asserts that the one flow lasts about `seconds` more.
#[track_caller]
fn assert_lasts(node: &Node, connection: &Connection, seconds: u32) {
    node.age(seconds - 5);
    assert_eq!(node.flows().len(), 1);
    node.age(6);
    let late = connection.reply(ACK);
    assert_eq!(node.translate(&late), late);
    assert_eq!(node.flows(), []);
}

#[test]
fn each_tcp_state_has_its_timeout() {
    each_case(HISTORIES, |node, net, (history, state, timeout)| {
        node.serve(&Service::of(net, 1));
        let connection = Connection::begin(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        for step in history {
            match *step {
                Client(flags) => connection.client_sends(node, flags),
                Server(flags) => connection.server_sends(node, flags),
            }
        }
        assert_eq!(node.flows()[0].tcp.state(), state);
        assert_lasts(node, &connection, timeout);
    });
}

#[test]
fn udp_lasts_longer_once_it_is_a_stream() {
    each_case([(0, 30), (3, 120)], |node, net, (talks_for, timeout)| {
        node.serve(&Service::of(net, 1));
        let connection = Connection::open(node, Kind::Udp, net.pod(40_000), net.cluster_ip());
        if talks_for > 0 {
            node.age(talks_for);
            connection.assert_works(node);
        }
        assert_lasts(node, &connection, timeout);
    });
}

#[test]
fn traffic_in_either_direction_keeps_a_flow() {
    each_case(Kind::ALL, |node, net, kind| {
        node.configure(|settings| {
            (settings.timeouts.established, settings.timeouts.udp_stream) = (30, 30)
        });
        node.serve(&Service::of(net, 20));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        for send in [Connection::client_sends, Connection::server_sends].repeat(3) {
            node.age(20);
            send(&connection, node, ACK);
        }
        assert_lasts(node, &connection, 30);
    });
}

#[test]
fn out_of_window_segments_are_translated_and_end_nothing() {
    each_case([RST, RST | ACK, FIN | ACK, SYN], |node, net, flags| {
        node.serve(&Service::of(net, 20));
        let connection = Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        let out_of_window = |packet| Packet {
            seq: 1 << 31,
            ack: 1 << 30,
            ..packet
        };
        assert_eq!(
            node.translate(&out_of_window(connection.request(flags)))
                .ends(),
            connection.translated.ends()
        );
        if flags != SYN {
            assert_eq!(
                node.translate(&out_of_window(connection.reply(flags))).from,
                net.cluster_ip()
            );
        }
        assert_eq!(node.flows()[0].tcp.state(), Established);
        connection.assert_works(node);
    });
}

#[test]
fn a_repeated_syn_keeps_its_backend() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 20));
        let connection = Connection::begin(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        for _ in 0..5 {
            assert_eq!(node.translate(&connection.original), connection.translated);
        }
        connection.complete(node);
    });
}

#[test]
fn a_closed_connections_port_may_connect_again() {
    each_case([1, 2], |node, net, next_backend| {
        node.serve(&Service::of(net, 1));
        let old = Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        old.close(node);
        node.serve(&Service::new(net, [net.backend(next_backend)]));
        let new = Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        assert_eq!(new.translated.to, net.backend(next_backend));
        // The old flow's end must not take the new one with it.
        node.age(200);
        new.assert_works(node);
    });
}

#[test]
fn a_new_syn_on_an_unanswered_flows_port_chooses_again() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let syn = net.request(Kind::Tcp, 40_000);
        node.translate(&syn);
        node.serve(&Service::new(net, [net.backend(2)]));
        assert_eq!(node.translate(&syn).to, net.backend(1));
        assert_eq!(
            node.translate(&Packet { seq: 5000, ..syn }).to,
            net.backend(2)
        );
    });
}

#[test]
fn tcp_outlives_its_service_and_udp_does_not() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let [tcp, udp] =
            Kind::ALL.map(|kind| Connection::open(node, kind, net.pod(40_000), net.cluster_ip()));
        node.remove_services();
        tcp.assert_works(node);
        assert_eq!(node.translate(&udp.original), udp.original);
        assert_eq!(node.flows().len(), 1);
    });
}
