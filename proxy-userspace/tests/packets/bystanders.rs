//! Traffic that isn't a Service's, or makes no sense, is left to the stack.

use etherparse::checksum::Sum16BitWords;
use etherparse::{NetSlice, SlicedPacket};

use crate::rig::*;

const HOOKS: [Program; 2] = [Ingress, Egress];

/// `None` if the kernel won't try a frame that is too short for its IP header.
fn run(node: &Node, program: Program, frame: &[u8]) -> Option<(Verdict, Vec<u8>)> {
    match node.try_frame(program, node.trial(), frame) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) && frame.len() < 14 + 40 => None,
        result => Some(result.unwrap()),
    }
}

#[track_caller]
fn assert_untouched(node: &Node, frame: &[u8]) {
    for program in HOOKS {
        if let Some(result) = run(node, program, frame) {
            assert_eq!(result, (Verdict::Next, frame.to_vec()), "{program:?}");
        }
    }
}

/// Packets of every shape that the programs parse.
fn shapes(net: Net, from: std::net::SocketAddr, to: std::net::SocketAddr) -> Vec<Vec<u8>> {
    let mut shapes = Vec::new();
    for kind in Kind::ALL {
        let packet = Packet::first(kind, from, to).carrying(9);
        shapes.push(packet.bytes());
        shapes.push(
            Packet {
                flags: ACK,
                extensions: vec![0, 43, 60],
                ..packet.clone()
            }
            .bytes(),
        );
        shapes.push(icmp(
            from,
            to,
            net.pick((3, 3), (1, 4)),
            0,
            &packet.answer().bytes(),
        ));
        shapes.extend(packet.carrying(30).fragments(kind.number().into(), 24));
    }
    shapes.push(icmp(from, to, net.pick((8, 0), (128, 0)), 0, b"ping"));
    shapes.push(ip_packet(from, to, 132, &[0x55; 24]));
    shapes
}

fn busy(node: &mut Node, net: Net) -> [Connection; 2] {
    node.serve(&Service::of(net, 1));
    Kind::ALL.map(|kind| Connection::open(node, kind, net.pod(40_000), net.cluster_ip()))
}

#[test]
fn other_traffic_passes_unchanged_and_makes_no_flow() {
    each_family(|node, net| {
        busy(node, net);
        let before = node.flows();
        let near_misses = [
            net.backend(2),
            net.at(245, 1, 8081),
            // No Service range is known, so this may be anybody's.
            net.at(96, 11, 80),
            net.node(30_081),
            net.node_port(),
        ];
        for to in near_misses {
            for ip in shapes(net, net.pod(40_000), to) {
                assert_untouched(node, &framed(&ip));
            }
        }
        assert_eq!(node.flows(), before);
    });
}

#[test]
fn frames_of_other_protocols_or_for_other_hosts_pass_unchanged() {
    each_case(Kind::ALL, |node, net, kind| {
        node.serve(&Service::of(net, 1));
        let frame = framed(&net.request(kind, 40_000).bytes());
        let other_family: &[u8] = net.pick(&[0x86, 0xdd], &[8, 0]);
        for (at, bytes) in [
            (12, &[8, 6][..]),
            (12, &[0x88, 0x47]),
            (12, other_family),
            (0, &[4; 6]),
            (0, &[0xff; 6]),
        ] {
            let mut frame = [&frame[..], &[0; 20]].concat();
            frame[at..][..bytes.len()].copy_from_slice(bytes);
            assert_untouched(node, &frame);
        }
        assert_eq!(node.flows(), []);
    });
}

#[test]
fn a_packet_cut_short_at_any_length_passes_unchanged() {
    each_family(|node, net| {
        busy(node, net);
        let before = node.flows();
        for (from, to) in [
            (net.pod(40_000), net.cluster_ip()),
            (net.backend(1), net.pod(40_000)),
        ] {
            for frame in shapes(net, from, to).iter().map(|ip| framed(ip)) {
                for len in 14..frame.len() {
                    for program in HOOKS {
                        let result = run(node, program, &frame[..len]);
                        assert!(
                            result.is_none_or(
                                |result| result == (Verdict::Next, frame[..len].to_vec())
                            ),
                            "{program:?}, {len} of {frame:x?}"
                        );
                    }
                }
            }
        }
        // Devices take what a trial run refuses.
        let ip = net.request(Kind::Tcp, 40_001).bytes();
        for len in 1..ip.len() {
            node.tap(Port::Pod).send(&ip[..len]);
        }
        assert_eq!(
            (node.tap(Port::Uplink).try_receive(), node.flows()),
            (None, before)
        );
    });
}

#[test]
fn malformed_headers_open_no_flow() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 1));
        let syn = net.request(Kind::Tcp, 40_000);
        let (plain, tcp) = (syn.bytes(), net.header_len());
        let datagram = Packet {
            kind: Kind::Udp,
            ..syn.clone()
        }
        .bytes();
        let extended = |extensions: &[u8]| {
            Packet {
                extensions: extensions.into(),
                ..syn.clone()
            }
            .bytes()
        };
        let mapped = std::net::Ipv4Addr::new(10, 244, 0, 5)
            .to_ipv6_mapped()
            .octets();
        let (routed, too_many) = (extended(&[43]), extended(&[60; 9]));

        let mut faults: Vec<(&str, &[u8], usize, &[u8])> = vec![
            ("version", &plain, 0, &[0x55]),
            ("short TCP header", &plain, tcp + 12, &[0x40]),
            ("TCP header past the end", &plain, tcp + 12, &[0xf0]),
            ("no flags", &plain, tcp + 13, &[0]),
            ("SYN and FIN", &plain, tcp + 13, &[SYN | FIN]),
            ("SYN and RST", &plain, tcp + 13, &[SYN | RST]),
        ];
        match net {
            Net::V4 => faults.extend::<[(_, &[u8], _, &[u8]); _]>([
                ("short IP header", &plain, 0, &[0x44]),
                ("IP header past the end", &plain, 0, &[0x4f]),
                ("no length", &plain, 2, &[0, 0]),
                ("length past the end", &plain, 2, &[0xff, 0xff]),
                ("length within the TCP header", &plain, 2, &[0, 39]),
                ("length within the UDP header", &datagram, 2, &[0, 27]),
            ]),
            Net::V6 => faults.extend::<[(_, &[u8], _, &[u8]); _]>([
                ("no length", &plain, 4, &[0, 0]),
                ("length past the end", &plain, 4, &[0xff, 0xff]),
                ("length within the TCP header", &plain, 4, &[0, 19]),
                ("length within the UDP header", &datagram, 4, &[0, 7]),
                ("mapped source", &plain, 8, &mapped),
                ("extension past the end", &routed, 41, &[0xff]),
                ("segments left", &routed, 43, &[1]),
                ("too many extensions", &too_many, 0, &[]),
            ]),
        }
        for (fault, ip, at, bytes) in faults {
            println!("{fault}");
            let mut frame = framed(ip);
            frame[14 + at..][..bytes.len()].copy_from_slice(bytes);
            assert_untouched(node, &frame);
        }
        assert_eq!(node.flows(), []);
    });
}

/// By how much the IP header's and the transport's checksums are off, in a whole
/// packet that `etherparse` accepts.
fn checksum_errors(frame: &[u8]) -> Option<(u16, u16)> {
    let sum = Sum16BitWords::new;
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    packet.transport?;
    let (header, addresses, payload) = match packet.net? {
        NetSlice::Ipv4(ip) => (
            sum().add_slice(ip.header().slice()),
            &frame[26..34],
            ip.payload().clone(),
        ),
        NetSlice::Ipv6(ip) => (sum(), &frame[22..54], ip.payload().clone()),
        NetSlice::Arp(_) => return None,
    };
    let pseudo_header = match payload.ip_number.0 {
        1 => sum(),
        17 if payload.payload[6..8] == [0, 0] => return None,
        _ => sum().add_slice(addresses),
    };
    let transport = pseudo_header.add_slice(payload.payload);
    Some((
        header.ones_complement() % 0xffff,
        transport.ones_complement() % 0xffff,
    ))
}

fn mutations(seeds: Vec<Vec<u8>>, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    let mutate = move |seed: Vec<u8>| {
        let mut frame = framed(&seed);
        for _ in 0..random.usize(1..4) {
            let at = random.usize(14..frame.len());
            frame[at] =
                [random.u8(..), frame[at] ^ 1 << random.u8(..8), 0, 0xff][random.usize(..4)];
        }
        frame
    };
    seeds.into_iter().cycle().take(count).map(mutate)
}

#[test]
fn other_traffic_passes_unchanged_however_it_is_damaged() {
    each_family(|node, net| {
        busy(node, net);
        for frame in mutations(
            shapes(net, net.at(244, 7, 40_000), net.at(17, 17, 443)),
            1500,
        ) {
            assert_untouched(node, &frame);
        }
    });
}

#[test]
fn translation_neither_hides_nor_adds_damage() {
    each_family(|node, net| {
        let connections = busy(node, net);
        // From a pod that no other test uses, as its fragments will be remembered.
        let target = Kind::ALL
            .map(|kind| Connection::open(node, kind, net.at(244, 8, 50_000), net.cluster_ip()));
        let seeds = [
            target[0].original.ends(),
            target[0].translated.answer().ends(),
        ]
        .map(|(from, to)| shapes(net, from, to));
        let mut translated = 0;
        for frame in mutations(seeds.concat(), 4000) {
            for program in HOOKS {
                let Some((Verdict::Next, after)) = run(node, program, &frame) else {
                    continue;
                };
                assert_eq!(after.len(), frame.len());
                if after != frame
                    && let Some(errors) = checksum_errors(&frame)
                {
                    assert_eq!(
                        checksum_errors(&after),
                        Some(errors),
                        "{program:?} made {after:x?} of {frame:x?}"
                    );
                    translated += 1;
                }
            }
        }
        assert!(translated > 300, "only {translated} were translated");
        connections[0].assert_works(node);
    });
}
