//! From Kubernetes' objects to the model's events: what is proxied, and what absent fields mean.

use serde::{Deserialize, Deserializer};

use super::schema::{self, AddressType, Affinity, ServiceType, Text};
use super::steering;
use crate::model::{
    Endpoint, Event, Family, Hints, InvalidValue, Name, Node, Object, ObjectId, ObjectKey,
    PerFamily, Policy, Protocol, Resource, Service, ServicePort, Slice, SlicePort, parse_cidr,
    parse_ip,
};

const DEFAULT_AFFINITY_SECONDS: u32 = 3 * 60 * 60;

pub struct Decoded {
    pub name: Name,
    /// `Put`, or `Delete` for an object that is not ours to proxy.
    pub event: Event,
    /// What was left out of the event for being malformed.
    pub flaws: Vec<String>,
    /// Why the object has no effect, where its author may not have meant that.
    pub hint: Option<&'static str>,
}

pub fn decode<'de, D: Deserializer<'de>>(
    resource: Resource,
    input: D,
) -> Result<Decoded, D::Error> {
    Ok(match resource {
        Resource::Services => service(Deserialize::deserialize(input)?),
        Resource::Slices => slice(Deserialize::deserialize(input)?),
        Resource::Node => node(Deserialize::deserialize(input)?),
        Resource::ServiceCidrs => service_cidr(Deserialize::deserialize(input)?),
    })
}

pub fn object_id(resource: Resource, identity: &schema::Identity) -> Option<ObjectId> {
    let name = identity.name.as_ref()?;
    Some(match resource {
        Resource::Services => ObjectId::Service(key(&identity.namespace, name)),
        Resource::Slices => ObjectId::Slice(key(&identity.namespace, name)),
        Resource::Node => ObjectId::Node(name.clone()),
        Resource::ServiceCidrs => ObjectId::ServiceCidr(name.clone()),
    })
}

pub fn key(namespace: &Option<Name>, name: &Name) -> ObjectKey {
    let namespace = not_empty(namespace.clone()).unwrap_or_else(|| "default".into());
    ObjectKey {
        namespace,
        name: name.clone(),
    }
}

impl Decoded {
    fn new(name: Name, event: Event) -> Self {
        Self {
            name,
            event,
            flaws: Vec::new(),
            hint: None,
        }
    }
}

fn service(
    schema::Service {
        metadata,
        spec,
        status,
    }: schema::Service,
) -> Decoded {
    let key = key(&metadata.namespace, &metadata.name);
    let mut decoded = Decoded::new(metadata.name, Event::Delete(ObjectId::Service(key.clone())));
    let cluster_ips = spec
        .cluster_ip
        .iter()
        .chain(&spec.cluster_ips)
        .map(|ip| &*ip.0)
        .filter(|ip| !ip.is_empty());
    let headless = cluster_ips.clone().any(|ip| ip == "None");
    if headless || spec.r#type == Some(ServiceType::ExternalName) {
        return decoded;
    }
    let cluster_ips = parse_all("clusterIP", cluster_ips, parse_ip, &mut decoded.flaws);
    if cluster_ips.is_empty() {
        decoded.hint = Some("it has no spec.clusterIP");
        return decoded;
    }
    if metadata.labels.other_proxy {
        decoded.event = Event::Put(Object::ForeignService(
            key,
            PerFamily::first_of(cluster_ips),
        ));
        return decoded;
    }

    let ingress = status
        .and_then(|status| status.load_balancer)
        .map(|lb| lb.ingress)
        .unwrap_or_default();
    let virtual_ips = ingress
        .iter()
        .filter(|entry| entry.ip_mode.as_ref().is_none_or(|mode| mode.0 == "VIP"))
        .filter_map(|entry| entry.ip.as_ref().filter(|ip| !ip.0.is_empty()));
    let external_policy = policy(spec.external_traffic_policy);
    let checks_health =
        spec.r#type == Some(ServiceType::LoadBalancer) && external_policy == Policy::Local;
    let timeout = spec
        .session_affinity_config
        .and_then(|config| config.client_ip?.timeout_seconds);
    let port = |port: schema::ServicePort| ServicePort {
        name: port.name.unwrap_or_else(|| "".into()),
        protocol: protocol(port.protocol),
        port: port.port.get(),
        node_port: port.node_port.filter(|&port| port != 0),
    };

    let mut invalid = Vec::new();
    let ranges = &spec.load_balancer_source_ranges;
    let service = Service {
        cluster_ips: PerFamily::first_of(cluster_ips),
        ports: exactly(spec.ports.into_iter().map(port)),
        external_ips: keep_valid("externalIP", &spec.external_ips, parse_ip, &mut invalid),
        load_balancer_ips: keep_valid("load balancer IP", virtual_ips, parse_ip, &mut invalid),
        source_ranges: keep_valid(
            "source range",
            ranges,
            |text| parse_cidr(text.trim()),
            &mut invalid,
        ),
        internal_policy: policy(spec.internal_traffic_policy),
        external_policy,
        affinity_seconds: (spec.session_affinity == Some(Affinity::ClientIp)).then(|| {
            timeout
                .filter(|&seconds| seconds != 0)
                .unwrap_or(DEFAULT_AFFINITY_SECONDS)
        }),
        health_check_port: spec
            .health_check_node_port
            .filter(|&port| port != 0 && checks_health),
        steering: steering::read(&key.name, &metadata.annotations),
        scheduler: not_empty(metadata.annotations.scheduler),
        datapath: not_empty(metadata.annotations.datapath),
        is_labelled_headless: metadata.labels.headless,
        invalid: invalid.into(),
    };
    decoded.event = Event::Put(Object::Service(key, service.into()));
    decoded
}

fn slice(
    schema::Slice {
        metadata,
        address_type,
        ports,
        endpoints,
    }: schema::Slice,
) -> Decoded {
    let key = key(&metadata.namespace, &metadata.name);
    let mut decoded = Decoded::new(metadata.name, Event::Delete(ObjectId::Slice(key.clone())));
    let family = match address_type {
        _ if metadata.labels.headless => return decoded,
        AddressType::Fqdn => return decoded,
        AddressType::IPv4 => Family::V4,
        AddressType::IPv6 => Family::V6,
    };
    let Some(service_name) = not_empty(metadata.labels.service_name) else {
        decoded.hint = Some("it has no kubernetes.io/service-name label");
        return decoded;
    };

    let flaws = &mut decoded.flaws;
    let ports = exactly(ports.into_iter().filter_map(|port| slice_port(port, flaws)));
    let mut endpoints = exactly(
        endpoints
            .into_iter()
            .filter_map(|e| endpoint(e, family, flaws)),
    );
    endpoints.sort_by_key(|endpoint| endpoint.ip);
    let triggered_at = metadata
        .annotations
        .trigger_time
        .and_then(|time| time.0.parse::<jiff::Timestamp>().ok());
    decoded.event = Event::Put(Object::Slice {
        service: key.sibling(&service_name),
        slice: Slice {
            name: key.name,
            family,
            ports,
            endpoints,
        },
        triggered_at: triggered_at.map(Into::into),
    });
    decoded
}

fn slice_port(port: schema::SlicePort, flaws: &mut Vec<String>) -> Option<SlicePort> {
    let number = port.port.filter(|&number| number != 0)?;
    let Ok(number) = u16::try_from(number) else {
        flaws.push(format!("port {number} is not valid"));
        return None;
    };
    // The API server turns an absent name into an empty one, so manifests get the same.
    Some(SlicePort {
        name: port.name.unwrap_or_else(|| "".into()),
        protocol: protocol(port.protocol),
        port: number,
    })
}

fn endpoint(
    endpoint: schema::Endpoint,
    family: Family,
    flaws: &mut Vec<String>,
) -> Option<Endpoint> {
    let Text(address) = endpoint.addresses.first()?;
    let Some(ip) = parse_ip(address).filter(|&ip| Family::of(ip) == family) else {
        flaws.push(format!("endpoint {address:?} is not an {family} address"));
        return None;
    };
    let names = |hints: Vec<schema::Named>| exactly(hints.into_iter().map(|hint| hint.name));
    Some(Endpoint {
        ip,
        node: not_empty(endpoint.node_name),
        pod: (endpoint.target_ref)
            .filter(|target| target.kind.as_ref().is_none_or(|kind| kind.0 == "Pod"))
            .and_then(|target| Some(target.name?.0.into())),
        ready: endpoint.conditions.ready.unwrap_or(true),
        serving: endpoint.conditions.serving.unwrap_or(true),
        terminating: endpoint.conditions.terminating.unwrap_or(false),
        hints: endpoint.hints.map(|hints| {
            Hints {
                zones: names(hints.for_zones),
                nodes: names(hints.for_nodes),
            }
            .into()
        }),
    })
}

fn node(
    schema::Node {
        metadata,
        spec,
        status,
    }: schema::Node,
) -> Decoded {
    let mut flaws = Vec::new();
    let addresses = |kind| {
        status
            .addresses
            .iter()
            .filter(move |a| a.r#type == kind)
            .map(|a| a.address.as_str())
    };
    let ips = parse_all(
        "address",
        addresses("InternalIP").chain(addresses("ExternalIP")),
        parse_ip,
        &mut flaws,
    );
    let pod_cidrs = if spec.pod_cidrs.is_empty() {
        spec.pod_cidr.as_slice()
    } else {
        &spec.pod_cidrs
    };
    let pod_cidrs = pod_cidrs
        .iter()
        .map(String::as_str)
        .filter(|cidr| !cidr.is_empty());
    let node = Node {
        name: metadata.name.clone(),
        zone: not_empty(metadata.labels.zone),
        primary_ips: PerFamily::first_of(ips),
        pod_cidrs: parse_all("podCIDR", pod_cidrs, parse_cidr, &mut flaws),
        leaving: metadata.deletion_timestamp.is_some()
            || spec
                .taints
                .iter()
                .any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler"),
    };
    Decoded {
        flaws,
        ..Decoded::new(metadata.name, Event::Put(Object::Node(node.into())))
    }
}

fn service_cidr(schema::ServiceCidr { metadata, spec }: schema::ServiceCidr) -> Decoded {
    let mut flaws = Vec::new();
    let cidrs = parse_all(
        "CIDR",
        spec.cidrs.iter().map(String::as_str),
        parse_cidr,
        &mut flaws,
    );
    let event = Event::Put(Object::ServiceCidr(metadata.name.clone(), cidrs));
    Decoded {
        flaws,
        ..Decoded::new(metadata.name, event)
    }
}

fn parse_all<'a, T>(
    field: &str,
    texts: impl Iterator<Item = &'a str>,
    parse: fn(&str) -> Option<T>,
    flaws: &mut Vec<String>,
) -> Vec<T> {
    let mut parsed = Vec::new();
    for text in texts {
        match parse(text) {
            Some(value) => parsed.push(value),
            None => flaws.push(format!("{field} {text:?} is not valid")),
        }
    }
    parsed
}

/// For the lists in which a bad entry is skipped alone, and reported in the Service's plan.
fn keep_valid<'a, T>(
    field: &'static str,
    texts: impl IntoIterator<Item = &'a Text<'a>>,
    parse: fn(&str) -> Option<T>,
    invalid: &mut Vec<InvalidValue>,
) -> Box<[T]> {
    exactly(texts.into_iter().filter_map(|Text(text)| {
        let parsed = parse(text);
        if parsed.is_none() {
            invalid.push(InvalidValue {
                field,
                value: text.as_ref().into(),
            });
        }
        parsed
    }))
}

/// Collects into an allocation of the final size. `collect` would shrink the decoder's larger
/// buffer in place, and leave a hole in the heap behind every record.
fn exactly<T>(items: impl Iterator<Item = T>) -> Box<[T]> {
    let mut exact = Vec::with_capacity(items.size_hint().1.unwrap_or(0));
    exact.extend(items);
    exact.into()
}

fn not_empty(name: Option<Name>) -> Option<Name> {
    name.filter(|name| !name.as_str().is_empty())
}

fn policy(policy: Option<schema::Policy>) -> Policy {
    match policy {
        None | Some(schema::Policy::Cluster) => Policy::Cluster,
        Some(schema::Policy::Local) => Policy::Local,
    }
}

fn protocol(protocol: Option<schema::Protocol>) -> Protocol {
    match protocol {
        None | Some(schema::Protocol::Tcp) => Protocol::Tcp,
        Some(schema::Protocol::Udp) => Protocol::Udp,
        Some(schema::Protocol::Sctp) => Protocol::Sctp,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::model::samples::{self, list};

    fn object(resource: Resource, yaml: &str) -> Option<Object> {
        let value: Value = serde_saphyr::from_str(yaml).unwrap();
        match decode(resource, &value).unwrap().event {
            Event::Put(object) => Some(object),
            _ => None,
        }
    }

    #[test]
    fn what_is_not_ours_is_a_deletion() {
        for yaml in [
            "{metadata: {name: a}, spec: {}}",
            "{metadata: {name: a}, spec: {clusterIP: None}}",
            "{metadata: {name: a}, spec: {clusterIP: 10.96.0.1, type: ExternalName}}",
        ] {
            assert_eq!(object(Resource::Services, yaml), None, "{yaml}");
        }
        for (labels, address_type) in [
            ("kubernetes.io/service-name: ''", "IPv4"),
            ("kubernetes.io/service-name: a", "FQDN"),
            (
                "kubernetes.io/service-name: a, service.kubernetes.io/headless: ''",
                "IPv4",
            ),
        ] {
            let yaml = format!(
                "{{metadata: {{name: a, labels: {{{labels}}}}}, addressType: {address_type}}}"
            );
            assert_eq!(object(Resource::Slices, &yaml), None, "{yaml}");
        }
    }

    #[test]
    fn another_proxys_service_is_only_its_addresses() {
        let yaml = "
metadata: {name: a, labels: {service.kubernetes.io/service-proxy-name: ''}}
spec: {clusterIPs: [10.96.0.1, 'fd00::1'], ports: [{port: 80}]}";
        let ips = PerFamily::first_of(list("10.96.0.1 fd00::1"));
        assert_eq!(
            object(Resource::Services, yaml),
            Some(Object::ForeignService(ObjectKey::new("default", "a"), ips))
        );
    }

    #[test]
    fn a_load_balancer() {
        let yaml = "
metadata: {name: web, annotations: {ebpf-proxy/scheduler: maglev, ebpf-proxy/datapath: conntrack}}
spec:
  type: LoadBalancer
  clusterIPs: ['fd00::1', 010.96.0.1]
  ports: [{name: http, port: 80, nodePort: 0, targetPort: web}]
  externalIPs: [192.0.2.1, nonsense]
  loadBalancerSourceRanges: [' 10.1.2.3/8 ']
  externalTrafficPolicy: Local
  healthCheckNodePort: 32000
  sessionAffinity: ClientIP
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.2}, {ip: 192.0.2.3, ipMode: Proxy}, {hostname: lb.example}]";
        let expected = Service {
            cluster_ips: PerFamily::first_of(list("10.96.0.1 fd00::1")),
            external_ips: list("192.0.2.1"),
            load_balancer_ips: list("192.0.2.2"),
            source_ranges: list("10.0.0.0/8"),
            external_policy: Policy::Local,
            affinity_seconds: Some(10800),
            health_check_port: Some(32000),
            scheduler: Some("maglev".into()),
            datapath: Some("conntrack".into()),
            invalid: [InvalidValue {
                field: "externalIP",
                value: "nonsense".into(),
            }]
            .into(),
            ..samples::service()
        };
        assert_eq!(
            object(Resource::Services, yaml),
            Some(Object::Service(
                ObjectKey::new("default", "web"),
                expected.into()
            ))
        );
    }

    #[test]
    fn a_slice() {
        let yaml = "
metadata:
  name: web-1
  namespace: shop
  labels: {kubernetes.io/service-name: web}
  annotations: {endpoints.kubernetes.io/last-change-trigger-time: '1970-01-01T00:00:01.5Z'}
addressType: IPv4
ports: [{name: http, port: 8080}, {name: all}, {name: huge, port: 70000}]
endpoints:
- {addresses: [10.0.0.2, 10.0.0.9], conditions: {ready: false}, hints: {forZones: [{name: a}]}}
- {addresses: [10.0.0.1], nodeName: here, conditions: null}
- {addresses: []}";
        let expected = Object::Slice {
            service: ObjectKey::new("shop", "web"),
            slice: samples::slice("web-1", "1 @here, 2 unready zone=a"),
            triggered_at: Some(std::time::UNIX_EPOCH + std::time::Duration::from_millis(1500)),
        };
        assert_eq!(object(Resource::Slices, yaml), Some(expected));
    }

    #[test]
    fn a_node() {
        let yaml = "
metadata: {name: here, labels: {topology.kubernetes.io/zone: a}}
spec: {podCIDR: 10.244.1.0/24, taints: [{key: ToBeDeletedByClusterAutoscaler}]}
status:
  addresses:
  - {type: Hostname, address: here}
  - {type: ExternalIP, address: 192.0.2.1}
  - {type: ExternalIP, address: '2001:db8::1'}
  - {type: InternalIP, address: 172.16.0.1}";
        let expected = Node {
            name: "here".into(),
            zone: Some("a".into()),
            primary_ips: PerFamily::first_of(list("172.16.0.1 2001:db8::1")),
            pod_cidrs: list("10.244.1.0/24").into(),
            leaving: true,
        };
        assert_eq!(
            object(Resource::Node, yaml),
            Some(Object::Node(expected.into()))
        );
    }
}
