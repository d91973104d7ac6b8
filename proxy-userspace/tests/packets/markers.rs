//! A flow stays on the path that took it.

use proxy_common::flow::Timeouts;
use proxy_userspace::datapath::conntrack::Markers;

use crate::rig::*;

/// Runs `open` while the pods' device takes no flows.
fn on_conntrack<T>(node: &mut Node, net: Net, open: impl FnOnce(&Node) -> T) -> T {
    node.serve(&Service::of(net, 20));
    node.configure_device(|device| device.takes_flows = 0);
    let opened = open(node);
    node.configure_device(|_| ());
    opened
}

fn udp_on_conntrack(node: &mut Node, net: Net) -> Connection {
    on_conntrack(node, net, |node| {
        Connection::open_routed(node, net.request(Kind::Udp, 40_000), Port::Uplink)
    })
}

fn is_taken_by_tc(node: &Node, packet: &Packet) -> bool {
    node.translate(packet) != *packet
}

fn lifetime_in_seconds() -> u32 {
    Timeouts::KUBE_PROXY.marker_lifetime() / 1000
}

#[test]
fn a_udp_flow_stays_on_conntrack_while_either_end_talks() {
    each_family(|node, net| {
        let connection = udp_on_conntrack(node, net);
        for send in [Connection::client_sends, Connection::server_sends].repeat(2) {
            node.age_markers(lifetime_in_seconds() * 2 / 3);
            send(&connection, node, 0);
        }
        assert_eq!(node.flows(), []);
        assert!(is_taken_by_tc(node, &net.request(Kind::Udp, 40_001)));
        node.age_markers(lifetime_in_seconds() + 10);
        assert!(is_taken_by_tc(node, &connection.original));
    });
}

#[test]
fn the_agent_adds_markers_for_udp_flows_that_the_programs_did_not_see() {
    each_family(|node, net| {
        let connection = udp_on_conntrack(node, net);
        node.age_markers(lifetime_in_seconds() + 10);
        Markers::new(node.maps()).mark_all().unwrap();
        connection.assert_works(node);
        assert_eq!(node.flows(), []);
    });
}

#[test]
fn a_repeated_syn_stays_on_conntrack_and_a_new_one_does_not() {
    each_family(|node, net| {
        let syn = net.request(Kind::Tcp, 40_000);
        let translated = on_conntrack(node, net, |node| node.route(&syn, Port::Uplink));
        assert_eq!(node.route(&syn, Port::Uplink), translated);
        assert_eq!(node.flows(), []);
        assert!(is_taken_by_tc(node, &Packet { seq: 5000, ..syn }));
    });
}

#[test]
fn an_open_tcp_connection_stays_on_conntrack_without_a_marker() {
    each_family(|node, net| {
        let connection = on_conntrack(node, net, |node| {
            Connection::open_routed(node, net.request(Kind::Tcp, 40_000), Port::Uplink)
        });
        node.age_markers(lifetime_in_seconds() + 10);
        connection.assert_works(node);
        assert_eq!(node.flows(), []);
    });
}

#[test]
fn a_flow_stays_on_tc_when_new_ones_go_to_conntrack() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 20));
        let connection = Connection::open(node, kind, net.pod(40_000), net.cluster_ip());
        node.serve(&Service {
            conntrack_only: true,
            ..Service::of(net, 20)
        });
        node.configure(|settings| settings.masquerade_all = 1);
        node.configure_device(|device| device.takes_flows = 0);
        connection.assert_works(node);
        assert!(!is_taken_by_tc(node, &net.request(kind, 40_001)));
    });
}

#[test]
fn replies_alone_keep_a_service_off_a_direct_udp_flows_tuple() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let direct = Connection::open(node, Kind::Udp, net.pod(40_000), net.backend(1));
        for _ in 0..3 {
            node.age_markers(lifetime_in_seconds() * 2 / 3);
            direct.server_sends(node, 0);
        }
        assert!(!is_taken_by_tc(node, &net.request(Kind::Udp, 40_000)));
    });
}
