//! A full flow table, and moving to one of another size.

use std::ops::Range;

use proxy_common::node::Signal;
use proxy_common::report::Outcome;
use proxy_userspace::datapath::Datapath;

use crate::rig::*;

fn open_all(node: &Node, net: Net, kind: Kind, ports: Range<u16>) -> Vec<Connection> {
    ports
        .map(|port| Connection::open(node, kind, net.outsider(20_000 + port), net.node_port()))
        .collect()
}

#[track_caller]
fn assert_all_work(node: &Node, connections: &[Connection]) {
    for connection in connections {
        connection.assert_works(node);
    }
}

#[test]
fn a_table_of_live_flows_refuses_new_ones() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 5));
        let live = open_all(node, net, kind, 0..FLOWS);
        node.age(3);
        assert_all_work(node, &live);
        node.age(60);
        for port in 0..20 {
            let new = Packet::first(kind, net.pod(40_000 + port), net.cluster_ip());
            assert_eq!(node.offer(Port::Pod, &new.bytes()).0, Verdict::Drop);
        }
        assert_eq!(node.count(Outcome::FlowTableFull), 20);
        assert_all_work(node, &live);
        // Even what would have been given a flow to watch it by.
        let direct = Packet::first(kind, net.pod(40_000), net.backend(1));
        assert_eq!(node.forward(&direct), direct);

        // Expired flows make room with no sweep.
        node.age(90_000);
        open_all(node, net, kind, FLOWS..2 * FLOWS);
    });
}

#[test]
fn a_flood_displaces_only_flows_that_are_not_live() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 5));
        let live = open_all(node, net, Kind::Tcp, 0..FLOWS / 2);
        for port in 0..3 * FLOWS {
            Connection::begin(node, kind, net.outsider(40_000 + port), net.node_port());
        }
        assert_eq!(node.flows().len(), usize::from(FLOWS));
        open_all(node, net, Kind::Tcp, FLOWS..FLOWS + 8);
        assert_all_work(node, &live);
    });
}

#[test]
fn a_flood_of_syns_spares_datagrams_that_await_their_answer() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 5));
        let begin = |kind, port| Connection::begin(node, kind, net.outsider(port), net.node_port());
        let asking = [20_000, 20_001, 20_002].map(|port| begin(Kind::Udp, port));
        for port in 0..3 * FLOWS {
            begin(Kind::Tcp, 40_000 + port);
            // However slow the machine, they are never idle for a second.
            asking.iter().for_each(|flow| flow.client_sends(node, 0));
        }
        assert_all_work(node, &asking);
    });
}

#[test]
fn flows_that_race_and_are_swept_leave_the_table_whole() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 5));
        let live = open_all(node, net, Kind::Tcp, 0..FLOWS / 2);
        let frame = |port| {
            framed(&Packet::first(Kind::Udp, net.pod(40_000 + port), net.cluster_ip()).bytes())
        };
        let (node, frames): (&Node, Vec<_>) = (node, (0..FLOWS).map(frame).collect());
        let (programs, trial) = (&node.datapath.programs, node.trial(Port::Pod));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let ingress = programs.fd(proxy_userspace::datapath::Program::Ingress);
                    for frame in frames.iter().cycle().take(3000) {
                        proxy_userspace::datapath::sys::try_frame(ingress, frame, trial).unwrap();
                    }
                });
            }
            (0..50).for_each(|_| node.sweep());
        });
        assert_all_work(node, &live);
    });
}

/// Each family's connections, as one load of the programs serves both.
#[test]
fn flows_move_to_a_table_of_another_size() {
    const NETS: [Net; 2] = [Net::V4, Net::V6];
    with_node(|node| {
        let pins = private_pins();
        let load = |flows| Datapath::load(&pins, &options(flows)).unwrap();
        let (mut first, mut live) = (load(64), Vec::new());
        let begun = node.with(&mut first, |node| {
            NETS.map(|net| {
                node.serve(&Service::of(net, 20));
                let closed = Connection::begin(node, Kind::Tcp, net.pod(41_000), net.cluster_ip());
                closed.server_sends(node, RST | ACK);
                live.extend(open_all(node, net, Kind::Tcp, 0..8));
                for port in 40_000..40_010 {
                    Connection::begin(node, Kind::Udp, net.pod(port), net.cluster_ip());
                }
                Connection::begin(node, Kind::Tcp, net.outsider(40_000), net.node_port())
            })
        });

        // The old programs serve until the new ones are on their hooks.
        let mut larger = load(256);
        node.with(&mut first, |node| {
            for connection in begun {
                connection.complete(node);
                live.push(connection);
            }
            let syn = Packet::first(Kind::Tcp, Net::V4.pod(41_001), Net::V4.cluster_ip());
            assert_eq!(node.offer(Port::Pod, &syn.bytes()).0, Verdict::Drop);
            // A slow switch outlasts the hold on new connections.
            node.maps().end_lease(Signal::HoldNew).unwrap();
            for net in NETS {
                for port in [41_000, 41_001] {
                    live.push(Connection::open(
                        node,
                        Kind::Tcp,
                        net.pod(port),
                        net.cluster_ip(),
                    ));
                }
            }
        });
        larger.finish_switch().unwrap();
        node.with(&mut larger, |node| {
            assert_eq!(
                node.flows()
                    .iter()
                    .filter(|flow| flow.protocol == Kind::Udp.number())
                    .count(),
                20
            );
            assert_eq!(
                node.flows().iter().filter(|flow| flow.is_live()).count(),
                live.len()
            );
            assert_all_work(node, &live);
        });

        let mut smaller = load(live.len() as u16 + 2);
        smaller.finish_switch().unwrap();
        node.with(&mut smaller, |node| {
            assert_all_work(node, &live);
            node.assert_drains();
        });
    });
}
