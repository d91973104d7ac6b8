use super::*;
use crate::model::Name;
use crate::model::samples::{facts, list, service, slice};

/// The last octets of the backends that pass `test`.
fn octets(port: &PortPlan, test: impl Fn(&Backend) -> bool) -> String {
    let ips = port
        .backends
        .iter()
        .filter(|b| test(b))
        .map(|b| b.address.ip().to_string());
    ips.map(|ip| ip.replace("10.0.0.", ""))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Each row is the endpoints, then the expected Cluster set, Local set and serving backends.
fn check_sets(facts: &NodeFacts, rows: &[[&str; 4]]) {
    for [endpoints, expected @ ..] in rows {
        let port = plan(&service(), &[slice("s", endpoints)], facts)
            .ports
            .remove(0);
        let sets = [
            octets(&port, |b| b.in_cluster_set),
            octets(&port, |b| b.in_local_set),
            octets(&port, |b| b.serving),
        ];
        assert_eq!(sets, *expected, "{endpoints}");
        assert_eq!(port.has_endpoints, !expected[0].is_empty(), "{endpoints}");
    }
}

fn frontends(service: &Service, facts: &NodeFacts) -> Vec<String> {
    let ports = plan(service, &[], facts).ports;
    let describe = |f: &Frontend| format!("{:?} {} {:?}", f.kind, f.address, f.policy);
    ports
        .iter()
        .flat_map(|port| &port.frontends)
        .map(describe)
        .collect()
}

#[test]
fn conditions() {
    check_sets(
        &facts(),
        &[
            ["", "", "", ""],
            ["3, 2 @far, 1 @here", "1 2 3", "1", "1 2 3"],
            ["1 @here down, 2 @far", "2", "", "2"],
            ["1 @here unready", "", "", "1"],
            ["1 @here down terminating", "", "", ""],
            ["1 @here terminating, 2 @here", "1 2", "1 2", "1 2"],
            ["1 @here draining, 2 @here", "2", "2", "1 2"],
            ["1 @here draining, 2 @far", "2", "1", "1 2"],
            [
                "1 @here draining, 2 @far draining, 3 unready",
                "1 2",
                "1",
                "1 2 3",
            ],
        ],
    );
}

#[test]
fn duplicates_collapse_and_the_copy_that_is_not_terminating_wins() {
    check_sets(
        &facts(),
        &[
            ["1 @far, 1 @far", "1", "", "1"],
            ["1 @here draining, 1 @far", "1", "", "1"],
            ["1 @far down, 1 @here draining", "", "", ""],
        ],
    );
}

#[test]
fn hints() {
    check_sets(
        &facts(),
        &[
            ["1 zone=a, 2 @here zone=b", "1", "2", "1 2"],
            ["1 zone=b, 2 zone=c", "1 2", "", "1 2"],
            ["1 zone=a, 2 zone=b, 3", "1 2 3", "", "1 2 3"],
            ["1 zone=a, 2 zone=b, 3 down", "1", "", "1 2"],
            ["1 zone=a down, 2 zone=b", "2", "", "2"],
            ["1 zone=a draining, 2 zone=b draining", "1 2", "", "1 2"],
            ["1 zone=a node=here, 2 zone=a node=far", "1", "", "1 2"],
            ["1 zone=a node=here, 2 zone=a, 3 zone=b", "1 2", "", "1 2 3"],
            ["1 zone=a node=near, 2 zone=b node=far", "1", "", "1 2"],
        ],
    );
    check_sets(
        &NodeFacts::new("here"),
        &[["1 zone=a, 2 zone=b", "1 2", "", "1 2"]],
    );
}

#[test]
fn ejection() {
    let facts = NodeFacts {
        ejected: ["dead".into(), "here".into()].into(),
        ..facts()
    };
    check_sets(
        &facts,
        &[
            ["1 @dead, 2 @far, 3", "2 3", "", "2 3"],
            ["1 @dead, 2 @here", "2", "2", "2"],
            [
                "1 @dead zone=a, 2 @far zone=b, 3 @far zone=c",
                "2 3",
                "",
                "2 3",
            ],
            [
                "1 @dead zone=a, 2 @near zone=a, 3 @far zone=b",
                "2",
                "",
                "2 3",
            ],
            ["1 @dead, 2 @near zone=a, 3 @far zone=b", "2 3", "", "2 3"],
            ["1 @dead, 2 @far draining", "2", "", "2"],
            ["1 @dead, 2 @far down", "1", "", "1"],
            ["1 @dead zone=a, 2 @dead zone=b", "1", "", "1 2"],
        ],
    );
}

#[test]
fn explanations_name_the_rule() {
    let facts = NodeFacts {
        ejected: ["dead".into()].into(),
        ..facts()
    };
    let slices = [slice(
        "s",
        "1 zone=a, 2 zone=b, 3 down, 4 @here draining, 5 @dead zone=a",
    )];
    let endpoints = explain(&service(), &slices, &facts).remove(0).endpoints;
    let verdicts: Vec<_> = endpoints
        .iter()
        .map(|e| (e.cluster_set, e.local_set))
        .collect();
    use Verdict::*;
    assert_eq!(
        verdicts,
        [
            (Ready, OtherNode),
            (HintedForOtherZone, OtherNode),
            (NotReady, OtherNode),
            (Terminating, LastResort),
            (Ejected, OtherNode)
        ]
    );
}

#[test]
fn slices_join_by_port_name_protocol_and_family() {
    let mut slices = [
        slice("a", "1"),
        slice("b", "1"),
        slice("c", "3"),
        slice("d", "4"),
        slice("e", "5"),
    ];
    slices[1].ports[0].port = 9090;
    slices[2].ports[0].name = "other".into();
    slices[3].ports[0].protocol = Protocol::Udp;
    slices[4].family = Family::V6;
    let port = plan(&service(), &slices, &facts()).ports.remove(0);
    let addresses: Box<[_]> = port.backends.iter().map(|b| b.address).collect();
    assert_eq!(addresses, list("10.0.0.1:8080 10.0.0.1:9090"));
}

#[test]
fn each_frontend_has_its_policy_and_needs_a_cluster_ip_of_its_family() {
    let mut service = Service {
        external_ips: list("192.0.2.1 2001:db8::1 192.0.2.2 10.96.0.1"),
        load_balancer_ips: list("192.0.2.2"),
        external_policy: Policy::Local,
        ..service()
    };
    service.ports[0].node_port = Some(30080);
    let v4 = [
        "ClusterIp 10.96.0.1:80 Cluster",
        "NodePort 0.0.0.0:30080 Local",
        "LoadBalancer 192.0.2.2:80 Local",
        "ExternalIp 192.0.2.1:80 Local",
    ];
    assert_eq!(frontends(&service, &facts()), v4);

    service.cluster_ips.v6 = "fd00::1".parse().ok();
    let v6 = [
        "ClusterIp [fd00::1]:80 Cluster",
        "NodePort [::]:30080 Local",
        "ExternalIp [2001:db8::1]:80 Local",
    ];
    assert_eq!(frontends(&service, &facts()), [&v4[..], &v6[..]].concat());
}

#[test]
fn source_ranges_guard_only_load_balancer_addresses() {
    let facts = NodeFacts {
        primary_ips: PerFamily::first_of(list("172.16.0.1")),
        ..facts()
    };
    for (ranges, expected) in [
        ("", None),
        ("fd00::/8", None),
        ("10.0.0.0/8 0.0.0.0/0", None),
        ("10.0.0.0/8 ::/0", Some("10.0.0.0/8")),
        ("172.16.0.0/12", Some("172.16.0.0/12 192.0.2.2/32")),
    ] {
        let service = Service {
            external_ips: list("192.0.2.1"),
            load_balancer_ips: list("192.0.2.2"),
            source_ranges: list(ranges),
            ..service()
        };
        let port = plan(&service, &[], &facts).ports.remove(0);
        let found: Vec<_> = port
            .frontends
            .into_iter()
            .map(|f| f.source_ranges)
            .collect();
        assert_eq!(
            found,
            [None, expected.map(|text| list(text).into()), None],
            "{ranges}"
        );
    }
}

#[test]
fn refused_addresses_are_named_and_the_rest_work() {
    let facts = NodeFacts {
        external_ip_allowlist: Some(list("192.0.2.0/24").into()),
        api_servers: list("192.0.2.9:80 192.0.2.1:6443 203.0.113.9:80").into(),
        ..facts()
    };
    let service = Service {
        external_ips: list("192.0.2.1 198.51.100.1 192.0.2.9 0.0.0.0"),
        load_balancer_ips: list("203.0.113.1 203.0.113.9"),
        ..service()
    };
    assert_eq!(
        frontends(&service, &facts)[1..],
        [
            "LoadBalancer 203.0.113.1:80 Cluster",
            "ExternalIp 192.0.2.1:80 Cluster"
        ]
    );
    assert_eq!(
        plan(&service, &[], &facts).notices,
        [
            Notice::NotAllowed([198, 51, 100, 1].into()),
            Notice::SpecialAddress([0; 4].into()),
            Notice::CapturesApiServer(([203, 0, 113, 9], 80).into()),
            Notice::CapturesApiServer(([192, 0, 2, 9], 80).into()),
        ]
    );
}

#[test]
fn an_sctp_port_is_planned_like_a_tcp_port() {
    let (mut service, mut slices) = (service(), [slice("a", "1 @here, 2 @far")]);
    let mut expected = plan(&service, &slices, &facts());
    expected.ports[0].protocol = Protocol::Sctp;
    service.ports[0].protocol = Protocol::Sctp;
    slices[0].ports[0].protocol = Protocol::Sctp;
    assert_eq!(plan(&service, &slices, &facts()), expected);
}

#[test]
fn only_the_known_datapath_annotation_counts() {
    for (annotation, expected, notices) in [
        (None, false, vec![]),
        (Some("conntrack"), true, vec![]),
        (
            Some("tc"),
            false,
            vec![Notice::UnknownDatapath("tc".into())],
        ),
    ] {
        let service = Service {
            datapath: annotation.map(Name::new),
            ..service()
        };
        let plan = plan(&service, &[], &facts());
        assert_eq!(
            (plan.ports[0].conntrack_only, plan.notices),
            (expected, notices)
        );
    }
}

#[test]
fn the_annotation_overrides_the_default_scheduler_if_it_is_known() {
    let facts = NodeFacts {
        default_scheduler: Scheduler::RoundRobin,
        ..facts()
    };
    for (annotation, expected, notices) in [
        (None, Scheduler::RoundRobin, 0),
        (Some("maglev"), Scheduler::Maglev, 0),
        (Some("maglev-port"), Scheduler::MaglevPort, 0),
        (Some("best"), Scheduler::RoundRobin, 1),
    ] {
        let plan = plan(
            &Service {
                scheduler: annotation.map(Name::new),
                ..service()
            },
            &[],
            &facts,
        );
        assert_eq!(
            (plan.ports[0].scheduler, plan.notices.len()),
            (expected, notices)
        );
    }
}

#[test]
fn the_health_check_counts_distinct_local_ready_addresses() {
    let service = Service {
        health_check_port: Some(32000),
        ..service()
    };
    let slices = [
        slice("a", "1 @here, 2 @here draining, 3 @far"),
        slice("b", "1 @here, 4 @here"),
    ];
    let expected = HealthCheck {
        port: 32000,
        local_ready: PerFamily {
            v4: Some(2),
            v6: None,
        },
    };
    assert_eq!(
        plan(&service, &slices, &facts()).health_check,
        Some(expected)
    );
}
