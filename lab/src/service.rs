//! Writing a [`Spec`] to the cluster, and keeping the two in step.

use std::collections::BTreeMap;
use std::ops::Deref;

use anyhow::Result;
use serde_json::Value;

use crate::{Cluster, Family, Kind, Policy, Spec, addresses, tcp, udp};

/// A Service that exists in the cluster, and reads as its [`Spec`]. Dropping it deletes it.
pub struct Service<'c> {
    cluster: &'c Cluster,
    spec: Spec,
    published: Published,
}

impl Cluster {
    /// Creates a Service as `describe` leaves it, and waits until every proxy serves it.
    pub fn service(
        &self,
        name: &str,
        describe: impl FnOnce(&mut Spec) -> &mut Spec,
    ) -> Result<Service<'_>> {
        let service = self.service_nowait(name, describe)?;
        self.settle()?;
        Ok(service)
    }

    pub fn service_nowait(
        &self,
        name: &str,
        describe: impl FnOnce(&mut Spec) -> &mut Spec,
    ) -> Result<Service<'_>> {
        let mut service = Service {
            cluster: self,
            spec: self.spec(name),
            published: Published::default(),
        };
        service.change_nowait(describe)?;
        Ok(service)
    }

    /// A spec with addresses of its own, and a number after `name`. Nothing is written.
    pub fn spec(&self, name: &str) -> Spec {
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

impl Service<'_> {
    /// Edits the Service and its slices, and waits until every proxy has acted on that.
    pub fn change(&mut self, edit: impl FnOnce(&mut Spec) -> &mut Spec) -> Result<()> {
        self.change_nowait(edit)?;
        self.cluster.settle()
    }

    /// Writes only the objects that the edit changes.
    pub fn change_nowait(&mut self, edit: impl FnOnce(&mut Spec) -> &mut Spec) -> Result<()> {
        edit(&mut self.spec);
        self.published.update(self.cluster, &mut self.spec)
    }

    /// Deletes it, waits until every proxy has acted on that, and returns what it was.
    pub fn delete(mut self) -> Result<Spec> {
        self.published.replace(self.cluster, Vec::new())?;
        self.cluster.settle()?;
        Ok(self.spec.clone())
    }

    /// Leaves it in the cluster for good.
    pub fn keep(mut self) -> Spec {
        self.published = Published::default();
        self.spec.clone()
    }
}

impl Deref for Service<'_> {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Drop for Service<'_> {
    fn drop(&mut self) {
        // A Service left behind has addresses that nothing else uses.
        let _ = self.published.replace(self.cluster, Vec::new());
    }
}

/// The objects that were last written for a spec.
#[derive(Default)]
pub(crate) struct Published(Vec<Value>);

impl Published {
    pub(crate) fn update(&mut self, cluster: &Cluster, spec: &mut Spec) -> Result<()> {
        if spec.has_node_ports() {
            for port in &spec.ports {
                let node_port = spec.node_ports.entry(port.number);
                node_port.or_insert_with(|| cluster.node_ports.next());
            }
        }
        if spec.has_health_check() {
            spec.health_check_port
                .get_or_insert_with(|| cluster.node_ports.next());
        }
        self.replace(cluster, spec.objects())
    }

    /// Writes new slices before it deletes old ones, as the EndpointSlice controller does.
    fn replace(&mut self, cluster: &Cluster, objects: Vec<Value>) -> Result<()> {
        let same = |a: &Value, b: &Value| {
            a["kind"] == b["kind"] && a["metadata"]["name"] == b["metadata"]["name"]
        };
        for object in &objects {
            let old = self.0.iter().find(|old| same(old, object));
            if old != Some(object) {
                cluster.store.put(object, old.is_none())?;
            }
        }
        for old in &self.0 {
            if !objects.iter().any(|object| same(old, object)) {
                cluster.store.delete(old)?;
            }
        }
        self.0 = objects;
        Ok(())
    }
}
