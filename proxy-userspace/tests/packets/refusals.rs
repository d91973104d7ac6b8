//! What a client is told, or not told, when it gets no backend.

use std::time::Instant;

use proxy_common::report::Outcome;
use proxy_userspace::datapath::Program;
use proxy_userspace::plan::Policy;

use crate::rig::*;

/// Asserts that `answer` is the refusal that `packet` calls for.
#[track_caller]
pub fn assert_refuses(net: Net, packet: &Packet, answer: &[u8]) {
    if packet.kind == Kind::Tcp && packet.extensions.is_empty() {
        let reset = Packet {
            flags: RST | ACK,
            seq: 0,
            payload: Vec::new(),
            ..packet.answer()
        };
        return assert_eq!(answer, reset.bytes());
    }
    let (mut quote, got) = (packet.bytes(), &answer[net.header_len() + 8..]);
    // The quoted checksum is not the sender's, which may have been left to a device.
    let field = quote.len() - packet.segment().len() + packet.kind.checksum_offset();
    quote[field..][..2].copy_from_slice(&got[field..][..2]);
    quote.truncate(128);
    assert_eq!(
        answer,
        icmp(packet.to, packet.from, net.pick((3, 3), (1, 4)), 0, &quote)
    );
}

#[test]
fn an_empty_service_and_an_undefined_port_are_refused() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 0));
        let frontends = [
            (net.cluster_ip(), Outcome::NoEndpoints),
            (net.node_port(), Outcome::NoEndpoints),
            (net.at(96, 10, 81), Outcome::UndefinedPort),
        ];
        for (frontend, outcome) in frontends {
            for (len, extensions) in [
                (0, vec![]),
                (1, vec![]),
                (1200, vec![]),
                (0, vec![60]),
                (301, vec![0, 60]),
            ] {
                let packet = Packet {
                    extensions,
                    ..Packet::first(kind, net.pod(40_000), frontend).carrying(len)
                };
                let before = node.count(outcome);
                let (verdict, answer) = node.offer(Port::Pod, &packet.bytes());
                assert_eq!(
                    (verdict, node.count(outcome)),
                    (Verdict::Redirect, before + 1)
                );
                assert_refuses(net, &packet, &answer);
            }
        }
        assert_eq!(node.flows(), []);
    });
}

#[test]
fn a_refusal_goes_back_to_the_senders_link_address() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 0));
        let frame = framed(&Packet::first(kind, net.pod(40_000), net.cluster_ip()).bytes());
        let (_, answer) = node
            .try_frame(Program::Ingress, node.trial(Port::Pod), &frame)
            .unwrap();
        assert_eq!(
            answer[..14],
            [&frame[6..12], &frame[..6], &frame[12..14]].concat()
        );
    });
}

#[test]
fn a_ping_to_a_cluster_ip_is_refused_and_an_error_never_is() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let (pod, service, unreachable) =
            (net.pod(40_000), net.cluster_ip(), net.pick((3, 3), (1, 4)));
        let ping = icmp(pod, service, net.pick((8, 0), (128, 0)), 7, b"hello");
        assert_eq!(
            node.offer(Port::Pod, &ping),
            (Verdict::Redirect, icmp(service, pod, unreachable, 0, &ping))
        );
        let error = icmp(
            pod,
            service,
            unreachable,
            0,
            &Packet::first(Kind::Udp, service, pod).bytes(),
        );
        let reset = Packet {
            flags: RST,
            ..Packet::first(Kind::Tcp, pod, net.at(96, 10, 81))
        };
        for unanswered in [error, reset.bytes()] {
            assert_ne!(node.offer(Port::Pod, &unanswered).0, Verdict::Redirect);
        }
    });
}

#[test]
fn some_packets_are_dropped_in_silence() {
    each_case(Kind::ALL, |node, net, kind| {
        let allowed = ipnet::IpNet::new(net.at(2, 0, 0).ip(), net.pick(24, 64)).unwrap();
        let service_range = ipnet::IpNet::new(net.at(96, 0, 0).ip(), net.pick(16, 112)).unwrap();
        node.writer
            .write_service_ranges([service_range].into_iter(), [].into_iter())
            .unwrap();
        let group = (
            net.pick("224.0.0.9", "ff02::9")
                .parse::<std::net::IpAddr>()
                .unwrap(),
            1,
        )
            .into();
        let (one, outsider) = (Service::of(net, 1), net.outsider(40_000));
        let cases = [
            (
                Service {
                    policy: Policy::Local,
                    ..one.clone()
                },
                outsider,
                net.node_port(),
                Outcome::NoLocalEndpoints,
            ),
            (
                Service {
                    source_ranges: Some(vec![allowed]),
                    ..one.clone()
                },
                outsider,
                net.node_port(),
                Outcome::SourceRange,
            ),
            (
                one,
                outsider,
                net.at(96, 77, 80),
                Outcome::UnallocatedAddress,
            ),
            (
                Service::of(net, 0),
                group,
                net.cluster_ip(),
                Outcome::NoEndpoints,
            ),
            (
                Service::of(net, 0),
                net.any(1),
                net.cluster_ip(),
                Outcome::NoEndpoints,
            ),
        ];
        for (service, from, to, outcome) in cases {
            node.serve(&service);
            let before = node.count(outcome);
            let (verdict, _) = node.offer(Port::Uplink, &Packet::first(kind, from, to).bytes());
            assert_eq!(
                (verdict, node.count(outcome)),
                (Verdict::Drop, before + 1),
                "{outcome:?}"
            );
        }
    });
}

#[test]
fn a_flood_uses_up_only_its_senders_answers() {
    const PER_SECOND: f64 = 1000.0;
    const LIMITED: u64 = 50;
    each_family(|node, net| {
        node.serve(&Service::of(net, 0));
        let flood =
            framed(&Packet::first(Kind::Tcp, net.at(244, 66, 40_000), net.cluster_ip()).bytes());
        let (started, mut answered, mut dropped) = (Instant::now(), 0, 0);
        while dropped < LIMITED {
            assert!(answered < 50_000, "nothing limits the answers");
            match node
                .try_frame(Program::Ingress, node.trial(Port::Pod), &flood)
                .unwrap()
                .0
            {
                Verdict::Redirect => answered += 1,
                Verdict::Drop => dropped += 1,
                Verdict::Next => panic!("a SYN went on"),
            }
        }
        // A second's worth at once, and the clock's tick.
        let most = PER_SECOND * (1.02 + started.elapsed().as_secs_f64());
        assert!(
            (PER_SECOND..=most).contains(&answered.into()),
            "{answered} answers"
        );
        assert_eq!(node.count(Outcome::RateLimited), LIMITED);

        let other = Packet::first(Kind::Tcp, net.pod(40_000), net.cluster_ip()).bytes();
        for _ in 0..LIMITED {
            assert_eq!(node.offer(Port::Pod, &other).0, Verdict::Redirect);
        }
    });
}
