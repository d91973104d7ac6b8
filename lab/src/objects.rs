//! Turns a [`Spec`] into Kubernetes objects.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Endpoint, Family, Kind, Spec};

impl Spec {
    /// The Service, and then its EndpointSlices.
    pub fn objects(&self) -> Vec<Value> {
        let mut slices: BTreeMap<String, Vec<&Endpoint>> = BTreeMap::new();
        for endpoint in &self.endpoints {
            let ports = endpoint.only_port.as_deref().unwrap_or("all");
            let name = format!("{}-{}-{ports}-{}", self.name, endpoint.slice, endpoint.port);
            slices.entry(name).or_default().push(endpoint);
        }
        let mut objects = vec![self.service()];
        for (name, endpoints) in &slices {
            objects.extend(
                self.families
                    .iter()
                    .map(|family| self.slice(name, *family, endpoints)),
            );
        }
        objects.iter_mut().for_each(remove_nulls);
        objects
    }

    fn service(&self) -> Value {
        let is_balancer = self.kind == Kind::LoadBalancer;
        let ip_mode = if self.balancer_proxies {
            "Proxy"
        } else {
            "VIP"
        };
        let ingress: Vec<_> = (self.balancer_ips.iter())
            .filter(|ip| is_balancer && self.families.contains(&Family::of(**ip)))
            .map(|ip| json!({"ip": ip, "ipMode": ip_mode}))
            .collect();
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {
                "namespace": self.namespace,
                "name": self.name,
                "labels": self.labels,
                "annotations": self.annotations,
            },
            "spec": self.service_spec(),
            "status": {"loadBalancer": {"ingress": unless_empty(&ingress)}},
        })
    }

    fn service_spec(&self) -> Value {
        let ports = self.ports.iter().map(|port| {
            json!({
                "name": port.name,
                "protocol": port.protocol.name(),
                "port": port.number,
                "nodePort": self.node_ports.get(&port.number).filter(|_| self.has_node_ports()),
            })
        });
        let ports: Vec<_> = ports.collect();
        let kind = match self.kind {
            Kind::ExternalName => {
                return json!({"type": "ExternalName", "externalName": "example.com", "ports": ports});
            }
            Kind::ClusterIp | Kind::Headless => "ClusterIP",
            Kind::NodePort => "NodePort",
            Kind::LoadBalancer => "LoadBalancer",
        };
        let cluster_ips: Vec<_> = match self.kind {
            Kind::Headless => vec!["None".into()],
            _ => (self.families.iter())
                .map(|family| self.cluster_ips.of(*family).to_string())
                .collect(),
        };
        let is_balancer = self.kind == Kind::LoadBalancer;
        let is_external = kind != "ClusterIP" || !self.external_ips.is_empty();
        json!({
            "type": kind,
            "ports": ports,
            "clusterIP": cluster_ips.first(),
            "clusterIPs": cluster_ips,
            "ipFamilies": self.families.iter().map(|family| family.name()).collect::<Vec<_>>(),
            "ipFamilyPolicy": if self.families.len() == 1 { "SingleStack" } else { "RequireDualStack" },
            "internalTrafficPolicy": format!("{:?}", self.internal_policy),
            "externalTrafficPolicy": is_external.then(|| format!("{:?}", self.external_policy)),
            "sessionAffinity": if self.affinity.is_some() { "ClientIP" } else { "None" },
            "sessionAffinityConfig": self.affinity.map(|seconds| json!({"clientIP": {"timeoutSeconds": seconds}})),
            "externalIPs": unless_empty(&self.external_ips),
            "allocateLoadBalancerNodePorts": is_balancer.then_some(self.allocate_node_ports),
            "loadBalancerSourceRanges": unless_empty(&self.source_ranges).filter(|_| is_balancer),
            "healthCheckNodePort": self.health_check_port.filter(|_| self.has_health_check()),
        })
    }

    /// The endpoints, of which there is at least one, agree on their ports.
    fn slice(&self, name: &str, family: Family, endpoints: &[&Endpoint]) -> Value {
        let Endpoint {
            port, only_port, ..
        } = endpoints[0];
        let ports: Vec<_> = (self.ports.iter())
            .filter(|own| only_port.as_ref().is_none_or(|only| *only == own.name))
            .map(|own| json!({"name": own.name, "protocol": own.protocol.name(), "port": port}))
            .collect();
        let mut labels = self.slice_labels.clone();
        labels.insert("kubernetes.io/service-name".into(), self.name.clone());
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": self.namespace,
                "name": format!("{name}-{}", family.name().to_lowercase()),
                "labels": labels,
            },
            "addressType": family.name(),
            "ports": ports,
            "endpoints": endpoints.iter().map(|endpoint| endpoint.object(family)).collect::<Vec<_>>(),
        })
    }
}

impl Endpoint {
    fn object(&self, family: Family) -> Value {
        let named = |names: &[String]| {
            unless_empty(names).map(|names| {
                names
                    .iter()
                    .map(|name| json!({"name": name}))
                    .collect::<Vec<_>>()
            })
        };
        let (zones, nodes) = (named(&self.for_zones), named(&self.for_nodes));
        let is_hinted = zones.is_some() || nodes.is_some();
        json!({
            "addresses": [self.ips.of(family)],
            "nodeName": self.node,
            "targetRef": {"kind": "Pod", "name": self.pod},
            "conditions": {"ready": self.ready, "serving": self.serving, "terminating": self.terminating},
            "hints": is_hinted.then(|| json!({"forZones": zones, "forNodes": nodes})),
        })
    }
}

fn unless_empty<T>(items: &[T]) -> Option<&[T]> {
    (!items.is_empty()).then_some(items)
}

/// Leaves unset fields out, as the API server does.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
