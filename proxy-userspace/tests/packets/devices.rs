//! Through real devices and the node's stack: offloads, redirects and bare framing.

use std::net::UdpSocket;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use proxy_common::report::Outcome;

use crate::refusals::assert_refuses;
use crate::rig::*;

/// A client behind each kind of device, the address that it dials, and whether
/// it leaves checksums to the device.
fn clients(net: Net, kind: Kind) -> impl Iterator<Item = (Port, Packet, bool)> {
    let ways = [
        (Port::Pod, net.pod(40_000), net.cluster_ip()),
        (Port::Uplink, net.outsider(40_000), net.node_port()),
        (Port::Tunnel, net.at(2, 9, 40_000), net.cluster_ip()),
    ];
    ways.into_iter().flat_map(move |(port, from, to)| {
        [false, true].map(|offloads| (port, Packet::first(kind, from, to), offloads))
    })
}

fn send(node: &Node, port: Port, packet: &Packet, offloads: bool) {
    println!("{port:?}, offloads: {offloads}");
    if offloads {
        let (bytes, offload) = packet.offloaded(0);
        node.tap(port).send_offloaded(&bytes, offload);
    } else {
        node.tap(port).send(&packet.bytes());
    }
}

#[test]
fn requests_and_replies_cross_every_kind_of_device() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        for (port, dialled, offloads) in clients(net, kind) {
            let dialled = dialled.carrying(333);
            send(node, port, &dialled, offloads);
            let bytes = node.tap(Port::Uplink).receive();
            let seen = dialled.readdressed_as(&bytes);
            assert_eq!((seen.to, bytes), (net.backend(1), seen.routed().bytes()));
            assert_eq!(seen.from == dialled.from, port == Port::Pod);
            send(node, Port::Uplink, &seen.answer(), offloads);
            assert_eq!(node.tap(port).receive(), dialled.answer().routed().bytes());
        }
    });
}

#[test]
fn refusals_go_back_out_of_every_kind_of_device() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 0));
        for (port, dialled, offloads) in clients(net, kind) {
            for (len, extensions) in [(0, vec![]), (7, vec![]), (1000, vec![]), (7, vec![60])] {
                let packet = Packet {
                    extensions,
                    ..dialled.clone().carrying(len)
                };
                send(node, port, &packet, offloads);
                assert_refuses(net, &packet, &node.tap(port).receive());
            }
        }
    });
}

#[test]
fn an_aggregate_is_cut_into_right_segments() {
    const SEGMENT: usize = 1000;
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let connection = Connection::open(node, Kind::Tcp, net.outsider(40_000), net.node_port());
        let directions = [
            (connection.request(ACK), connection.seen.ends()),
            (connection.reply(ACK), connection.dialled.answer().ends()),
        ];
        for (packet, (from, to)) in directions {
            let aggregate = packet.carrying(20 * SEGMENT + 1);
            let (bytes, offload) = aggregate.offloaded(SEGMENT);
            node.tap(Port::Uplink).send_offloaded(&bytes, offload);
            for (index, payload) in aggregate.payload.chunks(SEGMENT).enumerate() {
                let seq = aggregate.seq + (index * SEGMENT) as u32;
                let expected = Packet {
                    seq,
                    payload: payload.into(),
                    ..aggregate.between(from, to)
                };
                assert_eq!(
                    node.tap(Port::Uplink).receive()[net.header_len()..],
                    expected.segment()
                );
            }
        }
    });
}

#[test]
fn the_nodes_own_error_about_a_request_quotes_what_was_dialled() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let dialled = Packet {
            hops: 1,
            ..Packet::first(kind, net.pod(40_000), net.cluster_ip())
        };
        node.tap(Port::Pod).send(&dialled.bytes());
        let expected = icmp(
            dialled.to,
            dialled.from,
            net.pick((11, 0), (3, 0)),
            0,
            &dialled.bytes(),
        );
        let answer = node.tap(Port::Pod).receive();
        assert_eq!(answer[net.header_len()..], expected[net.header_len()..]);
    });
}

fn host_socket(net: Net) -> UdpSocket {
    let socket = UdpSocket::bind(net.node(0)).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(3)))
        .unwrap();
    socket.connect(net.cluster_ip()).unwrap();
    socket
}

#[test]
fn the_nodes_own_socket_gets_replies_and_errors() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let (socket, uplink, mut buffer) = (host_socket(net), node.tap(Port::Uplink), [0; 99]);
        let dialled =
            Packet::first(Kind::Udp, socket.local_addr().unwrap(), net.cluster_ip()).carrying(99);
        socket.send(&dialled.payload).unwrap();
        let bytes = uplink.receive();
        let seen = dialled.readdressed_as(&bytes);
        assert_eq!(
            (seen.to, &bytes[net.header_len()..]),
            (net.backend(1), &seen.segment()[..])
        );

        uplink.send(&seen.answer().bytes());
        assert_eq!(
            (socket.recv(&mut buffer).unwrap(), &buffer[..]),
            (99, &dialled.payload[..])
        );
        uplink.send(&icmp(
            seen.to,
            seen.from,
            net.pick((3, 3), (1, 4)),
            0,
            &bytes,
        ));
        assert_eq!(
            socket.recv(&mut buffer).unwrap_err().raw_os_error(),
            Some(libc::ECONNREFUSED)
        );
    });
}

#[test]
fn the_nodes_own_socket_is_refused() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 0));
        let socket = host_socket(net);
        socket.send(b"odd").unwrap();
        assert_eq!(
            socket.recv(&mut [0]).unwrap_err().raw_os_error(),
            Some(libc::ECONNREFUSED)
        );
        let stream =
            std::net::TcpStream::connect_timeout(&net.cluster_ip(), Duration::from_secs(3));
        assert_eq!(stream.unwrap_err().raw_os_error(), Some(libc::ECONNREFUSED));
    });
}

#[test]
fn the_nodes_own_socket_learns_the_mtu_of_the_backends_route() {
    each_family(|node, net| {
        // The kernel remembers an address's MTU, so no other test dials this one.
        let cluster_ip = net.at(96, 200, 80);
        node.serve(&Service {
            cluster_ip,
            ..Service::new(net, [net.at(246, 1, 8080)])
        });
        let socket = host_socket(net);
        socket.connect(cluster_ip).unwrap();
        // An aggregate can't be fragmented, as a single datagram would be.
        setsockopt(&socket, UdpGsoSegment, &1400).unwrap();
        socket.send(&[7; 2800]).unwrap();
        assert_eq!(
            socket.recv(&mut [0]).unwrap_err().raw_os_error(),
            Some(libc::EMSGSIZE)
        );
        assert_eq!(node.count(Outcome::TooBig), 1);
        setsockopt(&socket, UdpGsoSegment, &0).unwrap();
        socket.send(&[7; 1400]).unwrap();
        let lens = [0, 1].map(|_| fragment_header(&node.tap(Port::Uplink).receive()).1.len());
        assert_eq!(lens[0] + lens[1], 1408);
    });
}
