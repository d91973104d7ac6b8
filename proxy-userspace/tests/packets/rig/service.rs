//! A Service with a ClusterIP and a NodePort, for each protocol.

use std::net::SocketAddr;

use ipnet::IpNet;
use proxy_userspace::datapath::writer::ServiceRows;
use proxy_userspace::model::{Name, ServiceKey};
use proxy_userspace::plan::{
    Backend, Care, Family, Frontend, FrontendKind, Policy, PortPlan, Protocol, Scheduler,
    ServicePlan,
};

use super::{Net, Port};

#[derive(Clone)]
pub struct Service {
    pub net: Net,
    pub cluster_ip: SocketAddr,
    pub backends: Vec<SocketAddr>,
    /// Of the ClusterIP.
    pub policy: Policy,
    pub conntrack_only: bool,
    /// Of the NodePort.
    pub source_ranges: Option<Vec<IpNet>>,
    pub scheduler: Scheduler,
    pub affinity_seconds: Option<u32>,
    /// A backend whose node is left out of the failover set. A node is named after its backend.
    pub ejected: Option<SocketAddr>,
}

impl Service {
    pub fn new(net: Net, backends: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self {
            net,
            cluster_ip: net.cluster_ip(),
            backends: backends.into_iter().collect(),
            policy: Policy::Cluster,
            conntrack_only: false,
            source_ranges: None,
            scheduler: Scheduler::Random,
            affinity_seconds: None,
            ejected: None,
        }
    }

    /// With the backends from 1 to `count`.
    pub fn of(net: Net, count: u8) -> Self {
        Self::new(net, (1..=count).map(|number| net.backend(number)))
    }

    pub(super) fn rows(&self, namespace: &str) -> (ServiceKey, ServiceRows) {
        let key = ServiceKey::new(namespace, &self.cluster_ip.ip().to_string());
        let mut failover = self.clone();
        failover
            .backends
            .retain(|backend| Some(*backend) != self.ejected);
        let rows = ServiceRows::new(&key, &self.plan(), Some(&failover.plan()));
        (key, rows)
    }

    fn plan(&self) -> ServicePlan {
        ServicePlan {
            cluster_ips: vec![self.cluster_ip.ip()],
            ports: [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
                .map(|protocol| self.port(protocol))
                .into(),
            ..ServicePlan::default()
        }
    }

    fn port(&self, protocol: Protocol) -> PortPlan {
        let backend = |address: &SocketAddr| {
            let local = Port::towards(*address) == Port::Pod;
            Backend {
                address: *address,
                node: Some(Name::new(&address.to_string())),
                local,
                in_cluster_set: true,
                in_local_set: local,
                serving: true,
            }
        };
        let cluster_ip = Frontend {
            is_direct_return: false,
            kind: FrontendKind::ClusterIp,
            address: self.cluster_ip,
            policy: self.policy,
            source_ranges: None,
        };
        let node_port = Frontend {
            is_direct_return: false,
            kind: FrontendKind::NodePort,
            address: self.net.any(30_000 + self.cluster_ip.port()),
            policy: Policy::Cluster,
            source_ranges: self.source_ranges.clone(),
        };
        PortPlan {
            name: Name::new(""),
            protocol,
            family: self.net.pick(Family::V4, Family::V6),
            frontends: vec![cluster_ip, node_port],
            backends: self.backends.iter().map(backend).collect(),
            has_endpoints: !self.backends.is_empty(),
            affinity_seconds: self.affinity_seconds,
            scheduler: self.scheduler,
            conntrack_only: self.conntrack_only,
            care: Care::default(),
            split: Vec::new(),
        }
    }
}
