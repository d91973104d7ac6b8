//! Two connections never share a translated tuple.

use std::net::{SocketAddr, TcpListener, TcpStream};

use nix::sched::{CloneFlags, unshare};
use proxy_common::report::Outcome;
use proxy_userspace::network::Network;
use proxy_userspace::network::netlink::Netlink;
use socket2::{Domain, Socket, Type};

use crate::rig::*;

/// Serves two Services that have the same backend.
fn twin_services(node: &mut Node, net: Net, second_on_conntrack: bool) -> [SocketAddr; 2] {
    let other = net.at(96, 11, 81);
    node.serve(&Service::of(net, 1));
    node.serve(&Service {
        cluster_ip: other,
        conntrack_only: second_on_conntrack,
        ..Service::of(net, 1)
    });
    [net.cluster_ip(), other]
}

/// Opens a connection from one port to each of `destinations`, which all lead to one backend.
#[track_caller]
fn assert_kept_apart(node: &Node, kind: Kind, client: SocketAddr, destinations: [SocketAddr; 2]) {
    let [first, second] = destinations
        .map(|to| Connection::open_routed(node, Packet::first(kind, client, to), Port::Uplink));
    assert_eq!(first.translated.from, client);
    assert_eq!(second.translated.from.ip(), client.ip());
    assert_ne!(second.translated.from, client);
    first.assert_works(node);
    second.assert_works(node);
}

#[test]
fn one_port_may_reach_two_services_with_one_backend() {
    each_case([false, true], |node, net, second_on_conntrack| {
        let [one, other] = twin_services(node, net, second_on_conntrack);
        for kind in Kind::ALL {
            assert_kept_apart(node, kind, net.pod(40_000), [one, other]);
            assert_kept_apart(node, kind, net.pod(40_001), [other, one]);
        }
    });
}

#[test]
fn a_direct_connection_moves_off_an_open_flows_tuple() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let destinations = [net.cluster_ip(), net.backend(1)];
        assert_kept_apart(node, kind, net.pod(40_000), destinations);
    });
}

#[test]
fn a_direct_connection_moves_off_the_port_that_another_was_moved_to() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let [served, moved] = [net.cluster_ip(), net.backend(1)]
            .map(|to| Connection::open(node, kind, net.pod(40_000), to));
        let third = Connection::open(node, kind, moved.translated.from, net.backend(1));
        for connection in [served, moved, third] {
            connection.assert_works(node);
        }
    });
}

#[test]
fn a_direct_connection_with_no_port_to_move_to_is_dropped_and_counted() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        // A port moves only by its two highest bits.
        let served = [0, 1, 2, 3]
            .map(|high| Connection::open(node, kind, net.pod(high << 14 | 2000), net.cluster_ip()));
        let direct = Packet::first(kind, net.pod(2000), net.backend(1));
        assert!(node.drops(Ingress, &direct));
        assert_eq!(node.count(Outcome::PortsExhausted), 1);
        served.iter().for_each(|flow| flow.assert_works(node));
    });
}

#[test]
fn a_closed_flow_gives_up_its_tuple() {
    each_family(|node, net| {
        let [one, other] = twin_services(node, net, false);
        let direct = net.request(Kind::Tcp, 40_000).sent_to(net.backend(1));
        for to in [one, other, net.backend(1)] {
            let connection = Connection::open(node, Kind::Tcp, net.pod(40_000), to);
            assert_eq!(connection.translated, direct);
            connection.close(node);
        }
    });
}

#[test]
fn a_datagram_for_a_service_keeps_off_an_earlier_direct_ones_tuple() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let destinations = [net.backend(1), net.cluster_ip()];
        assert_kept_apart(node, Kind::Udp, net.pod(40_000), destinations);
    });
}

/// Connects `client` to `backend` in a namespace of their own, which the device `probe` leads to.
fn connect_elsewhere(client: SocketAddr, backend: SocketAddr) -> (TcpListener, TcpStream) {
    let node = nix::unistd::gettid();
    let connect = move || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let flag = if client.is_ipv4() { "" } else { "nodad" };
        ip(&format!(
            "link set lo up
             address add {} dev lo {flag}
             address add {} dev lo {flag}
             link add eth0 type veth peer name probe netns {node}\n",
            client.ip(),
            backend.ip()
        ));
        let listener = TcpListener::bind(backend).unwrap();
        let socket = Socket::new(Domain::for_address(client), Type::STREAM, None).unwrap();
        socket.bind(&client.into()).unwrap();
        socket.connect(&backend.into()).unwrap();
        (listener, socket.into())
    };
    std::thread::spawn(connect).join().unwrap()
}

#[test]
fn a_syn_keeps_off_the_tuple_of_one_of_the_pods_sockets() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let _sockets = connect_elsewhere(net.pod(40_000), net.backend(1));
        let links = Network::read(&mut Netlink::open().unwrap()).unwrap().links;
        let pod = links.iter().find_map(|link| link.peer_netns).unwrap();
        ip("link delete probe\n");
        node.configure_device(|device| device.peer_netns = pod);
        let destination = |port| node.translate(&net.request(Kind::Tcp, port)).to;
        assert_eq!(destination(40_000), net.cluster_ip());
        assert_eq!(destination(40_001), net.backend(1));
    });
}

/// The pods' device here is a tap, like a virtual machine's, so no socket can be looked up.
#[test]
fn a_syn_that_meets_an_unseen_direct_connection_is_retried_on_conntrack() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let first = Packet::first(Kind::Tcp, net.pod(40_000), net.backend(1));
        let direct = Connection::open_routed(node, first, Port::Uplink);
        let syn = Packet {
            seq: 1 << 30,
            ..net.request(Kind::Tcp, 40_000)
        };
        assert_eq!(node.route(&syn, Port::Uplink), syn.sent_to(net.backend(1)));
        // The backend answers such a SYN with an ACK of the connection that it has.
        direct.assert_works(node);
        assert_eq!(node.count(Outcome::PortClash), 1);

        let retried = Connection::open_routed(node, syn, Port::Uplink);
        assert_ne!(retried.translated.from, net.pod(40_000));
        direct.assert_works(node);
        assert_eq!(node.flows(), []);
    });
}
