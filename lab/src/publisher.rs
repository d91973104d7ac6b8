//! Giving Services their addresses and ports, and writing their objects.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;

use crate::addresses::{self, Sequence};
use crate::store::Store;
use crate::{Family, Ips, Kind, Policy, Spec, tcp, udp};

pub(crate) struct Publisher {
    pub(crate) store: Store,
    service_numbers: Sequence,
    node_ports: Sequence,
    external_ips: Sequence,
}

impl Publisher {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            service_numbers: Sequence::new(10, 65000),
            node_ports: Sequence::new(30000, 32767),
            external_ips: Sequence::new(1, 65000),
        }
    }

    pub(crate) fn external_ips(&self) -> Ips {
        addresses::external(self.external_ips.next())
    }

    pub(crate) fn spec(&self, name: &str) -> Spec {
        let number = self.service_numbers.next();
        Spec {
            namespace: "default".into(),
            name: format!("{name}-{number}"),
            kind: Kind::ClusterIp,
            families: Family::BOTH.into(),
            cluster_ips: addresses::cluster_ip(number),
            ports: vec![tcp(80), udp(80)],
            endpoints: Vec::new(),
            internal_policy: Policy::Cluster,
            external_policy: Policy::Cluster,
            affinity: None,
            external_ips: Vec::new(),
            balancer_ips: self.external_ips().both().into(),
            balancer_proxies: false,
            source_ranges: Vec::new(),
            allocate_node_ports: true,
            node_ports: BTreeMap::new(),
            health_check_port: None,
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            slice_labels: BTreeMap::new(),
        }
    }
}

/// The objects that were last written for a spec.
#[derive(Default)]
pub(crate) struct Published(Vec<Value>);

impl Published {
    pub(crate) fn update(&mut self, publisher: &Publisher, spec: &mut Spec) -> Result<()> {
        if spec.has_node_ports() {
            for port in &spec.ports {
                let node_port = spec.node_ports.entry(port.number);
                node_port.or_insert_with(|| publisher.node_ports.next());
            }
        }
        if spec.has_health_check() {
            spec.health_check_port
                .get_or_insert_with(|| publisher.node_ports.next());
        }
        self.replace(publisher, spec.objects())
    }

    /// Writes new slices before it deletes old ones, as the EndpointSlice controller does.
    pub(crate) fn replace(&mut self, publisher: &Publisher, objects: Vec<Value>) -> Result<()> {
        let same = |a: &Value, b: &Value| {
            a["kind"] == b["kind"] && a["metadata"]["name"] == b["metadata"]["name"]
        };
        for object in &objects {
            let old = self.0.iter().find(|old| same(old, object));
            if old != Some(object) {
                publisher.store.put(object, old.is_none())?;
            }
        }
        for old in &self.0 {
            if !objects.iter().any(|object| same(old, object)) {
                publisher.store.delete(old)?;
            }
        }
        self.0 = objects;
        Ok(())
    }
}
