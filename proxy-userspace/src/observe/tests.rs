use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proxy_common::net::TCP;
use proxy_common::node::Source;

use super::connection::Masquerading;
use super::*;
use crate::metrics::Metrics;
use crate::model::samples::{facts, list, service, slice};
use crate::model::{Event, Object, ObjectId, Policy, Service, ServiceKey, ServicePort};

const GRACE: u64 = 10;
const NODE: &str = "192.168.0.1";

/// A comparison with a clock of whole seconds, well past its start.
struct Rig {
    comparison: Comparison,
    model: Model,
    now: Instant,
}

impl Rig {
    fn new(service: Service, endpoints: &str) -> Self {
        let mut rig = Self::just_started(service, endpoints);
        rig.wait(2 * GRACE);
        rig
    }

    fn just_started(service: Service, endpoints: &str) -> Self {
        let (now, grace) = (Instant::now(), Duration::from_secs(GRACE));
        let mut node = facts();
        node.external_ip_allowlist = Some(list("198.18.0.0/24").into());
        let mut rig = Self {
            comparison: Comparison::new(grace, Metrics::new().observed(), now),
            model: Model::new(node),
            now,
        };
        let ranges = Object::ServiceCidr("all".into(), list("10.96.0.0/16").into());
        rig.apply(Event::Put(ranges));
        rig.put_service("web", service);
        rig.put_endpoints("web", endpoints);
        rig
    }

    fn apply(&mut self, event: Event) {
        self.model.apply(event);
        self.comparison.follow(&mut self.model, self.now);
    }

    fn put_service(&mut self, name: &str, service: Service) {
        self.apply(Event::Put(Object::Service(key(name), service.into())));
    }

    fn put_endpoints(&mut self, name: &str, endpoints: &str) {
        self.apply(Event::Put(Object::Slice {
            service: key(name),
            slice: slice(name, endpoints),
            triggered_at: None,
        }));
    }

    fn wait(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            (self.comparison).conclude(&Settings::default(), &self.model, self.now);
        }
    }

    fn see(&mut self, connection: Connection) {
        (self.comparison).add(connection, &Settings::default(), &self.model, self.now);
    }

    /// The one connection's verdict, reason or skip, and the explanation of a difference.
    fn outcome(mut self) -> (String, String) {
        self.wait(GRACE);
        let mut found = self.comparison.summary();
        assert_eq!(found.pending, 0);
        let word = |word: &str| (word.to_owned(), String::new());
        match (found.differences.pop(), found.skipped.pop_first()) {
            (Some(difference), None) => (difference.reason, difference.explanation),
            (None, Some((skip, 1))) => word(&skip),
            _ if found.masqueraded_by_others == 1 => word("same, by others"),
            _ if found.same == 1 => word("same"),
            _ => word("no Service"),
        }
    }
}

fn key(name: &str) -> ServiceKey {
    ServiceKey::new("default", name)
}

fn stance(source: Source, all: bool) -> Masquerading {
    Masquerading { source, all }
}

/// From a pod, with its address kept, to the backend with this last octet. Zero is no backend.
fn from_pod(address: &str, backend: u8) -> Connection {
    let address: SocketAddr = address.parse().unwrap();
    let client = [10, 0, 0, 100].into();
    Connection {
        client,
        destination: FrontendKey::new(TCP, (address.ip().into(), address.port())),
        backend: (backend != 0).then(|| ([10, 0, 0, backend], 8080).into()),
        source: client,
        is_from_host: false,
        is_from_hooked_pod: false,
        destination_is_local: address.ip().to_string() == NODE,
        serves_node_ports: true,
        backend_is_local: false,
        ours: stance(Source::Pod, false),
        theirs: Some(stance(Source::Pod, false)),
    }
}

fn to_cluster_ip(backend: u8) -> Connection {
    from_pod("10.96.0.1:80", backend)
}

fn masqueraded(connection: Connection) -> Connection {
    Connection {
        source: NODE.parse().unwrap(),
        ..connection
    }
}

fn external() -> Service {
    Service {
        ports: [ServicePort {
            node_port: Some(30080),
            ..service().ports[0].clone()
        }]
        .into(),
        external_ips: list("198.18.0.1 198.19.0.1"),
        load_balancer_ips: list("198.20.0.1"),
        source_ranges: list("172.16.0.0/12"),
        external_policy: Policy::Local,
        ..service()
    }
}

#[test]
fn each_kind_of_connection_gets_its_verdict() {
    let with = |mut connection: Connection, edit: fn(&mut Connection)| {
        edit(&mut connection);
        connection
    };
    let outsider = |backend| {
        with(from_pod("198.18.0.1:80", backend), |c| {
            c.ours.source = Source::NotPod;
        })
    };
    let node_port = |backend| from_pod("192.168.0.1:30080", backend);
    let (plain, snat) = (to_cluster_ip(1), masqueraded(to_cluster_ip(1)));
    let outside_the_range = |c: &mut Connection| {
        c.ours.source = Source::NotPod;
        (c.theirs, c.is_from_hooked_pod) = (Some(c.ours), true);
    };
    #[rustfmt::skip]
    let cases = [
        (plain, "same", ""),
        (to_cluster_ip(3), "backend", "cluster set: not ready"),
        (to_cluster_ip(9), "backend", "not an endpoint"),
        (outsider(1), "same", ""),
        (outsider(2), "backend", "local set: not on this node"),
        (with(plain, |c| c.ours.all = true), "masqueraded", "kube-proxy keeps its address"),
        (with(snat, |c| c.ours.all = true), "same", ""),
        (with(plain, |c| (c.ours.all, c.backend_is_local) = (true, true)), "same", ""),
        (with(snat, |c| c.is_from_host = true), "same", ""),
        (with(snat, |c| c.client = [10, 0, 0, 1].into()), "same", ""),
        (snat, "same, by others", ""),
        (with(snat, |c| c.theirs = Some(stance(Source::Pod, true))), "not_masqueraded", "and kube-proxy makes it 192.168.0.1"),
        (with(snat, |c| c.theirs = None), "not_masqueraded", "kube-proxy or the CNI"),
        (with(snat, outside_the_range), "not_masqueraded", "--socket-lb host"),
        (from_pod("198.20.0.1:80", 1), "source_range", "loadBalancerSourceRanges"),
        (from_pod("198.19.0.1:80", 1), "not_served", "--external-ip-allowlist"),
        (from_pod("10.96.0.2:80", 1), "not_served", "no Service"),
        (node_port(1), "same", ""),
        (with(node_port(1), |c| c.serves_node_ports = false), "not_served", "nodePortAddresses"),
        (node_port(0), "not_translated", "leaves it alone"),
        (with(node_port(0), |c| c.serves_node_ports = false), "no Service", ""),
        (from_pod("192.168.0.2:30080", 0), "no Service", ""),
        (from_pod("192.168.0.1:8080", 1), "no Service", ""),
    ];
    for (connection, verdict, words) in cases {
        let mut rig = Rig::new(external(), "1 @here, 2 @far, 3 @far down");
        rig.see(connection);
        let (found, explanation) = rig.outcome();
        assert_eq!(found, verdict, "{connection:?}");
        assert!(explanation.contains(words), "{explanation}");
    }
}

#[test]
fn what_may_be_the_operators_doing_or_from_before_the_start_is_skipped() {
    let annotated = Service {
        datapath: Some("conntrack".into()),
        ..service()
    };
    let settled = || Rig::new(annotated.clone(), "1");
    for (mut rig, address, outcome) in [
        (settled(), "10.96.0.1:80", "annotated"),
        (settled(), "10.96.0.1:81", "annotated"),
        (settled(), "10.96.0.2:80", "not_served"),
        (Rig::new(service(), "1"), "10.96.0.1:81", "not_served"),
        (
            Rig::just_started(service(), "1"),
            "10.96.0.1:80",
            "settling",
        ),
    ] {
        rig.see(from_pod(address, 9));
        assert_eq!(rig.outcome().0, outcome, "{address}");
    }
}

#[test]
fn the_loser_of_a_shared_address_is_a_difference_once_the_winner_has_settled() {
    let rival = Service {
        cluster_ips: crate::model::PerFamily::first_of(list("10.96.0.2")),
        load_balancer_ips: list("198.18.0.1"),
        ..service()
    };
    for (seconds, verdict) in [(GRACE - 1, "same"), (GRACE, "conflict")] {
        let mut rig = Rig::new(external(), "1 @here");
        rig.put_service("rival", rival.clone());
        rig.put_endpoints("rival", "7");
        rig.wait(seconds);
        rig.see(from_pod("198.18.0.1:80", 1));
        assert_eq!(rig.outcome().0, verdict);
    }
}

#[test]
fn a_new_policy_with_the_old_endpoints_is_in_flight() {
    let local = Service {
        internal_policy: Policy::Local,
        ..service()
    };
    let mut rig = Rig::new(local, "1 @here, 2 @far");
    rig.put_endpoints("web", "1 @here");
    rig.put_service("web", service());
    rig.see(to_cluster_ip(2));
    assert_eq!(rig.outcome().0, "same");
}

#[test]
fn a_deleted_service_leaves_nothing_behind() {
    let mut rig = Rig::new(external(), "1 @here, 2 @far");
    rig.put_service("web", service());
    rig.apply(Event::Delete(ObjectId::Service(key("web"))));
    rig.wait(2 * GRACE + 1);
    assert!(rig.comparison.history.is_empty());
}

#[test]
fn a_flood_of_differences_is_bounded_and_still_counted() {
    let mut rig = Rig::new(service(), "1");
    for client in 0..MOST_PENDING as u32 + 5 {
        rig.see(Connection {
            client: client.to_be_bytes().into(),
            ..to_cluster_ip(9)
        });
    }
    rig.wait(GRACE);
    let found = rig.comparison.summary();
    assert_eq!(found.skipped["overload"], 5);
    assert_eq!(found.differences.len(), 1);
    assert_eq!(found.differences[0].connections, MOST_PENDING as u64);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, failure_persistence: None, ..ProptestConfig::default() })]

    /// The Service has one backend each second, and the connection comes in the middle.
    #[test]
    fn a_backend_is_the_same_exactly_if_it_served_within_the_grace(
        backends in prop::collection::vec(1..40u8, 4 * GRACE as usize),
        chosen in 1..40u8,
    ) {
        let (grace, middle) = (GRACE as usize, 2 * GRACE as usize);
        let mut rig = Rig::new(service(), "");
        for (second, backend) in backends.iter().enumerate() {
            rig.put_endpoints("web", &backend.to_string());
            if second == middle {
                rig.see(to_cluster_ip(chosen));
            }
            rig.wait(1);
        }
        let has_served = backends[middle - grace - 1..middle + grace].contains(&chosen);
        prop_assert_eq!(rig.outcome().0, if has_served { "same" } else { "backend" });
    }
}
