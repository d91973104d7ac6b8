//! How each scheduler, and session affinity, choose a backend.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use proxy_common::hashing;
use proxy_common::node::Signal;
use proxy_userspace::plan::Scheduler;

use crate::rig::*;

fn choose(node: &Node, net: Net, client: SocketAddr) -> SocketAddr {
    node.translate(&Packet::first(Kind::Tcp, client, net.cluster_ip()))
        .to
}

fn count_by_backend(backends: impl Iterator<Item = SocketAddr>) -> Vec<u32> {
    let mut counts = BTreeMap::new();
    backends.for_each(|backend| *counts.entry(backend).or_default() += 1);
    counts.into_values().collect()
}

#[test]
fn random_spreads_connections_evenly() {
    each_family(|node, net| {
        node.serve(&Service::of(net, 3));
        let counts =
            count_by_backend((0..900).map(|port| choose(node, net, net.pod(40_000 + port))));
        // Seven standard deviations.
        assert!(
            counts.len() == 3 && counts.iter().all(|count| count.abs_diff(300) < 100),
            "{counts:?}"
        );
    });
}

#[test]
fn round_robin_takes_turns() {
    each_family(|node, net| {
        node.serve(&Service {
            scheduler: Scheduler::RoundRobin,
            ..Service::of(net, 5)
        });
        let chosen: Vec<_> = (0..15)
            .map(|port| choose(node, net, net.pod(40_000 + port)))
            .collect();
        for round in chosen.windows(5) {
            assert_eq!(count_by_backend(round.iter().copied()), [1; 5]);
        }
    });
}

#[test]
fn least_connection_refills_the_backend_whose_connections_have_closed() {
    each_family(|node, net| {
        node.serve(&Service {
            scheduler: Scheduler::LeastConnection,
            ..Service::of(net, 4)
        });
        let open = |port| Connection::open(node, Kind::Tcp, net.pod(port), net.cluster_ip());
        let connections: Vec<_> = (40_000..40_020).map(open).collect();
        assert_eq!(
            count_by_backend(
                connections
                    .iter()
                    .map(|connection| connection.translated.to)
            ),
            [5; 4]
        );
        for connection in connections
            .iter()
            .filter(|connection| connection.translated.to == net.backend(3))
        {
            connection.close(node);
            connection.client_sends(node, ACK);
        }
        for port in 41_000..41_005 {
            assert_eq!(open(port).translated.to, net.backend(3));
        }
        assert_eq!(
            count_by_backend((42_000..42_004).map(|port| open(port).translated.to)),
            [1; 4]
        );
    });
}

#[test]
fn maglev_moves_only_the_clients_of_a_backend_that_goes() {
    // The programs cache their results for the larger set.
    each_case([4, 33], |node, net, count| {
        let mut chosen = |count, port| -> Vec<_> {
            node.serve(&Service {
                scheduler: Scheduler::Maglev,
                ..Service::of(net, count)
            });
            (2..250)
                .map(|host| choose(node, net, net.at(244, host, port)))
                .collect()
        };
        let (before, after) = (chosen(count, 40_000), chosen(count - 1, 40_001));
        assert!(before.contains(&net.backend(count)));
        assert!(count_by_backend(before.iter().copied()).len() >= usize::from(count) * 9 / 10);
        for (before, after) in before.into_iter().zip(after) {
            assert_eq!(before == after, before != net.backend(count));
        }
    });
}

#[test]
fn maglev_gives_each_client_its_highest_scoring_backend_as_a_large_set_changes() {
    each_family(|node, net| {
        let mut service = Service {
            scheduler: Scheduler::Maglev,
            ..Service::of(net, 200)
        };
        let all = service.backends.clone();
        let mut ports = 40_000..;
        // The second and last differ from the one before in their backends, but not in number.
        for range in [0..150, 50..200, 0..200, 120..140, 0..150, 1..151] {
            service.backends = all[range].to_vec();
            node.serve(&service);
            // The second connection is answered from the cache.
            for port in ports.by_ref().take(2) {
                for client in (2..100).map(|host| net.at(244, host, port)) {
                    let bucket = hashing::bucket(client.ip().into());
                    let winner = service.backends.iter().max_by_key(|backend| {
                        hashing::score(bucket, (backend.ip().into(), backend.port()))
                    });
                    assert_eq!(Some(&choose(node, net, client)), winner);
                }
            }
        }
    });
}

#[test]
fn maglev_port_spreads_one_client_by_its_port_alike_on_both_paths() {
    // The programs cache their results for the larger set.
    each_case([4, 33], |node, net, count| {
        let service = Service {
            scheduler: Scheduler::MaglevPort,
            ..Service::of(net, count)
        };
        node.serve(&service);
        let winner = |client: SocketAddr| {
            let bucket = hashing::bucket_with_port(client.ip().into(), client.port());
            let backends = service.backends.iter().copied();
            backends
                .max_by_key(|backend| hashing::score(bucket, (backend.ip().into(), backend.port())))
        };
        let clients = || (40_000..40_400).map(|port| net.pod(port));
        for client in clients() {
            assert_eq!(Some(choose(node, net, client)), winner(client));
        }
        let counts = count_by_backend(clients().filter_map(winner));
        assert_eq!(counts.len(), usize::from(count), "{counts:?}");

        for client in (41_000..41_020).map(|port| net.pod(port)) {
            let request = Packet::first(Kind::Tcp, client, net.node_port());
            assert_eq!(Some(node.route(&request, Port::Uplink).to), winner(client));
        }
    });
}

#[test]
fn affinity_holds_until_it_expires_or_its_backend_goes() {
    each_family(|node, net| {
        let mut service = Service {
            scheduler: Scheduler::RoundRobin,
            affinity_seconds: Some(600),
            ..Service::of(net, 5)
        };
        node.serve(&service);
        let one_backend = |node: &Node, first: u16| {
            let chosen = [0, 1, 2, 3].map(|offset| choose(node, net, net.pod(first + offset)));
            assert_eq!(chosen, [chosen[0]; 4]);
            chosen[0]
        };
        let first = one_backend(node, 40_000);
        assert_ne!(choose(node, net, net.at(244, 6, 40_000)), first);

        for (key, mut entry) in node.maps().affinity.entries().unwrap() {
            entry.expires.millis = entry.expires.millis.wrapping_sub(601_000);
            node.maps().affinity.put(&key, &entry).unwrap();
        }
        let second = one_backend(node, 41_000);
        assert_ne!(second, first);
        node.maps().sweep().unwrap();
        assert_eq!(node.maps().affinity.entries().unwrap().len(), 1);

        service.backends.retain(|backend| *backend != second);
        node.serve(&service);
        assert!(service.backends.contains(&one_backend(node, 42_000)));
    });
}

#[test]
fn a_client_has_one_affinity_on_both_paths() {
    each_family(|node, net| {
        node.serve(&Service {
            scheduler: Scheduler::RoundRobin,
            affinity_seconds: Some(600),
            ..Service::of(net, 5)
        });
        let chosen = choose(node, net, net.pod(40_000));
        let to_node_port = Packet::first(Kind::Tcp, net.pod(40_001), net.node_port());
        assert_eq!(node.route(&to_node_port, Port::Uplink).to, chosen);
        assert_eq!(node.maps().affinity.entries().unwrap().len(), 1);
    });
}

#[test]
fn an_ejection_moves_udp_and_ends_with_its_lease() {
    each_family(|node, net| {
        let (dead, alive) = (net.backend(1), net.backend(2));
        node.serve(&Service::of(net, 1));
        let established = Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        let udp = Connection::open(node, Kind::Udp, net.pod(40_000), net.cluster_ip());

        node.serve(&Service {
            scheduler: Scheduler::RoundRobin,
            ejected: Some(dead),
            ..Service::of(net, 2)
        });
        let maps = node.maps();
        let next_two = |port| [port, port + 1].map(|port| choose(node, net, net.pod(port)));
        node.age(1);
        maps.signals().lease(Signal::FailoverLease).unwrap();
        assert_eq!(node.translate(&udp.original).to, alive);
        assert_eq!(next_two(41_000), [alive; 2]);
        established.assert_works(node);

        maps.signals().end_lease(Signal::FailoverLease).unwrap();
        assert!(next_two(42_000).contains(&dead));
    });
}
