//! Where the tc path can't be exact, it changes nothing, and the conntrack path serves.

use proxy_common::net::{SCTP, Subnet};
use proxy_common::node::{NodeAddress, Signal};
use proxy_common::report::Outcome;
use proxy_userspace::plan::{Policy, Scheduler};

use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Reason {
    NodePort,
    Annotation,
    MasqueradeAll,
    SourceOutsidePodRange,
    DeviceLeadsToNoPods,
    Hairpin,
    HelperPort,
    BoundOnNode,
    DeviceTakesNoFlows,
    UnknownDevice,
    Draining,
    BackendIsFrontend,
}
use Reason::*;

/// Each reason, and whether the client is then masqueraded.
const REASONS: [(Reason, bool); 12] = [
    (NodePort, true),
    (Annotation, false),
    (MasqueradeAll, true),
    (SourceOutsidePodRange, true),
    (DeviceLeadsToNoPods, true),
    (Hairpin, true),
    (HelperPort, false),
    (BoundOnNode, false),
    (DeviceTakesNoFlows, false),
    (UnknownDevice, false),
    (Draining, false),
    (BackendIsFrontend, false),
];

/// Serves a Service with one backend, so that `reason` applies to a pod.
fn arrange(node: &mut Node, net: Net, reason: Reason) -> Service {
    let (mut service, maps) = (Service::of(net, 1), node.maps());
    match reason {
        NodePort => {}
        Annotation => service.conntrack_only = true,
        MasqueradeAll => node.configure(|settings| settings.masquerade_all = 1),
        SourceOutsidePodRange => node.configure(|settings| {
            let pods = Subnet::new(net.backend(0).ip(), net.pick(24, 64));
            *net.pick(&mut settings.pods_v4, &mut settings.pods_v6) = pods;
        }),
        DeviceLeadsToNoPods => node.configure(|settings| settings.detect_by_device = 1),
        Hairpin => service.backends = vec![net.pod(8080)],
        HelperPort => service.cluster_ip.set_port(5060),
        BoundOnNode => {
            let bound = NodeAddress {
                serves_node_ports: 0,
                overrides_cluster_ip: 1,
            };
            let address = service.cluster_ip.ip().into();
            maps.node_addrs.put(&address, &bound).unwrap();
        }
        DeviceTakesNoFlows => node.configure_device(|device| device.takes_flows = 0),
        UnknownDevice => maps.interfaces.remove(&node.tap(Port::Pod).index).unwrap(),
        Draining => maps.signals().lease(Signal::Draining).unwrap(),
        BackendIsFrontend => {
            let cluster_ip = net.at(96, 11, 81);
            service.backends = vec![cluster_ip];
            node.serve(&Service {
                cluster_ip,
                ..Service::of(net, 1)
            });
        }
    }
    node.serve(&service);
    service
}

#[test]
fn conntrack_serves_what_the_tc_path_leaves() {
    each_case(REASONS, |node, net, (reason, is_masqueraded)| {
        let service = arrange(node, net, reason);
        let (client, backend) = (net.pod(40_000), service.backends[0]);
        let frontend = match reason {
            NodePort => net.node_port(),
            _ => service.cluster_ip,
        };
        for kind in Kind::ALL {
            let original = Packet::first(kind, client, frontend);
            assert_eq!(node.translate(&original), original);
            let connection = Connection::open_routed(node, original, Port::towards(backend));
            let (from, to) = connection.translated.ends();
            assert_eq!((from.ip() != client.ip(), to), (is_masqueraded, backend));
        }
        assert_eq!((node.flows(), node.count(Outcome::Translated)), (vec![], 2));
    });
}

#[test]
fn the_tc_path_serves_pods_that_are_told_by_device_or_not_at_all() {
    each_case([0, 1], |node, net, by_device| {
        node.serve(&Service::of(net, 1));
        node.configure(|settings| {
            (settings.pods_v4, settings.pods_v6) = Default::default();
            settings.detect_by_device = by_device;
        });
        node.configure_device(|device| device.leads_to_pods = by_device);
        assert_eq!(
            node.translate(&net.request(Kind::Udp, 40_000)).to,
            net.backend(1)
        );
    });
}

#[test]
fn sctp_passes_unchanged() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let (client, frontend) = (net.pod(40_000), net.cluster_ip());
        // Its header begins with the ports too.
        let header = net.request(Kind::Udp, 40_000).carrying(24).segment();
        let packet = ip_packet(client, frontend, SCTP, &header);
        assert_eq!(node.pass(Ingress, &packet), packet);
        assert_eq!(node.flows(), []);
    });
}

#[test]
fn conntrack_refuses_an_empty_service_and_an_undefined_port() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 0));
        for (port, outcome) in [(80, Outcome::NoEndpoints), (81, Outcome::UndefinedPort)] {
            let original = Packet::first(kind, net.pod(40_000), net.at(96, 10, port));
            assert_eq!(node.translate(&original), original);
            node.tap(Port::Pod).send(&original.bytes());
            let answer = node.tap(Port::Pod).receive();
            let transport = &answer[net.header_len()..];
            if kind == Kind::Tcp {
                assert_eq!(
                    original.readdressed_as(&answer).ends(),
                    original.answer().ends()
                );
                assert_eq!(transport[13], RST | ACK);
            } else {
                assert_eq!((transport[0], transport[1]), net.pick((3, 3), (1, 4)));
                assert_eq!(transport[8..], original.bytes());
            }
            assert_eq!(node.count(outcome), 1);
        }
    });
}

#[test]
fn conntrack_drops_what_a_local_policy_has_no_backend_for() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service {
            policy: Policy::Local,
            ..Service::of(net, 1)
        });
        let original = net.request(kind, 40_000);
        assert_eq!(node.translate(&original), original);
        node.tap(Port::Pod).send(&original.bytes());
        assert_eq!(node.count(Outcome::NoLocalEndpoints), 1);
        assert_eq!(
            Port::ALL.map(|port| node.tap(port).try_receive()),
            [None, None]
        );
    });
}

#[test]
fn a_backend_that_needs_conntrack_keeps_its_turn() {
    each_family(|node, net| {
        node.serve(&Service {
            scheduler: Scheduler::RoundRobin,
            ..Service::new(net, [net.pod(8080), net.at(244, 6, 8080)])
        });
        let backend = |port| node.route(&net.request(Kind::Udp, port), Port::Pod).to;
        let chosen: Vec<_> = (40_000..40_008).map(backend).collect();
        assert!(
            chosen.windows(2).all(|pair| pair[0] != pair[1]),
            "{chosen:?}"
        );
        assert_eq!(node.flows().len(), 4);
    });
}
