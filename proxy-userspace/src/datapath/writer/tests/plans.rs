//! Service plans to write: plain ones, and random ones.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;
use proptest::prelude::*;

use crate::model::{Family, Name};
use crate::plan::{self, FrontendKind, Policy, PortPlan, Protocol, Scheduler, ServicePlan};

fn backend(number: u16) -> plan::Backend {
    let [high, low] = number.to_be_bytes();
    let local = number.is_multiple_of(3);
    plan::Backend {
        address: ([10, 244, high, low], 8080).into(),
        node: Some(Name::new("far")),
        local,
        in_cluster_set: true,
        in_local_set: local,
        serving: true,
    }
}

pub fn frontend(kind: FrontendKind, address: SocketAddr) -> plan::Frontend {
    plan::Frontend {
        is_direct_return: false,
        kind,
        address,
        policy: Policy::Cluster,
        source_ranges: None,
    }
}

/// A Service with one TCP port at 10.96.0.`octet`.
pub fn simple(octet: u8, backends: impl IntoIterator<Item = u16>) -> ServicePlan {
    let address = SocketAddr::from(([10, 96, 0, octet], 80));
    let port = PortPlan {
        name: Name::new("http"),
        protocol: Protocol::Tcp,
        family: Family::V4,
        frontends: vec![frontend(FrontendKind::ClusterIp, address)],
        backends: backends.into_iter().map(backend).collect(),
        has_endpoints: true,
        affinity_seconds: None,
        scheduler: Scheduler::Random,
        conntrack_only: false,
        care: Default::default(),
        split: Vec::new(),
    };
    ServicePlan {
        cluster_ips: vec![address.ip()],
        ports: vec![port],
        ..ServicePlan::default()
    }
}

prop_compose! {
    /// Addresses come from small pools, so that Services and ports clash and swap.
    fn any_port()(
        backends in prop::collection::btree_set(0..8_u16, 0..6),
        (is_udp, is_local, is_sticky, has_node_port) in any::<(bool, bool, bool, bool)>(),
        balancer in prop::option::of((1..3_u8, prop::option::of(prop::collection::vec(8..11_u8, 0..3)))),
        scheduler in prop::sample::select(Scheduler::ALL),
        split in prop::collection::vec((0..30_u8, prop::collection::btree_set(5..12_u16, 0..3)), 0..3),
    ) -> PortPlan {
        let mut port = simple(0, backends).ports.remove(0);
        let target = |(percent, numbers): (u8, BTreeSet<u16>)| plan::Target { percent, backends: numbers.into_iter().map(backend).collect() };
        port.split = split.into_iter().map(target).collect();
        port.frontends.extend(has_node_port.then(|| frontend(FrontendKind::NodePort, ([0; 4], 0).into())));
        port.frontends.extend(balancer.map(|(octet, lengths)| plan::Frontend {
            policy: if is_local { Policy::Local } else { Policy::Cluster },
            source_ranges: lengths.map(|lengths| lengths.into_iter().map(|length| IpNet::new([192, 0, 0, 0].into(), length).unwrap()).collect()),
            ..frontend(FrontendKind::LoadBalancer, ([10, 96, 0, octet + 10], 0).into())
        }));
        PortPlan { protocol: if is_udp { Protocol::Udp } else { Protocol::Tcp }, affinity_seconds: is_sticky.then_some(60), scheduler, ..port }
    }
}

prop_compose! {
    pub fn any_plan()(octet in 1..4_u8, mut ports in prop::collection::vec(any_port(), 0..3), names in Just(["a", "b", "c"]).prop_shuffle()) -> ServicePlan {
        let plan = simple(octet, []);
        for ((port, name), number) in ports.iter_mut().zip(names).zip(80..) {
            port.name = Name::new(name);
            port.frontends[0].address.set_ip(plan.cluster_ips[0]);
            port.frontends.iter_mut().for_each(|frontend| frontend.address.set_port(number));
        }
        ServicePlan { ports, ..plan }
    }
}
