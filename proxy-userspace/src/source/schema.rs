//! The fields that are read from Kubernetes' JSON. All others are skipped without being stored.

use std::borrow::Cow;
use std::num::NonZeroU16;

use serde::{Deserialize, Deserializer};

use crate::model::Name;

/// Borrowed from the input, unless it has escapes.
#[derive(Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Text::deserialize(deserializer).map(|text| Self::new(&text.0))
    }
}

/// Go writes an empty list or map as `null`.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// What can still be read of an object whose other fields can't.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Header {
    pub metadata: Identity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    pub name: Option<Name>,
    pub namespace: Option<Name>,
    pub resource_version: String,
    /// In a list's metadata: the token for its next page.
    pub r#continue: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct Metadata<'a> {
    pub name: Name,
    pub namespace: Option<Name>,
    #[serde(borrow)]
    pub deletion_timestamp: Option<Text<'a>>,
    #[serde(default, deserialize_with = "or_default")]
    pub labels: Labels,
    #[serde(default, borrow, deserialize_with = "or_default")]
    pub annotations: Annotations<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a mapping")]
pub struct Labels {
    #[serde(
        rename = "service.kubernetes.io/service-proxy-name",
        deserialize_with = "is_present"
    )]
    pub other_proxy: bool,
    #[serde(
        rename = "service.kubernetes.io/headless",
        deserialize_with = "is_present"
    )]
    pub headless: bool,
    #[serde(rename = "kubernetes.io/service-name")]
    pub service_name: Option<Name>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: Option<Name>,
}

fn is_present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    serde::de::IgnoredAny::deserialize(deserializer).map(|_| true)
}

/// A manifest may leave a number unquoted, which must not cost the Service its traffic.
fn any_as_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Name>, D::Error> {
    let text = |value| match value {
        serde_json::Value::String(text) => Name::new(&text),
        other => Name::new(&other.to_string()),
    };
    Ok(Option::deserialize(deserializer)?.map(text))
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a mapping")]
pub struct Annotations<'a> {
    #[serde(rename = "ebpf-proxy/scheduler")]
    pub scheduler: Option<Name>,
    #[serde(rename = "ebpf-proxy/datapath")]
    pub datapath: Option<Name>,
    #[serde(
        default,
        deserialize_with = "any_as_text",
        rename = "ebpf-proxy/connect-retries"
    )]
    pub connect_retries: Option<Name>,
    #[serde(
        default,
        deserialize_with = "any_as_text",
        rename = "ebpf-proxy/slow-start"
    )]
    pub slow_start: Option<Name>,
    #[serde(default, deserialize_with = "any_as_text", rename = "ebpf-proxy/split")]
    pub split: Option<Name>,
    #[serde(
        default,
        deserialize_with = "any_as_text",
        rename = "ebpf-proxy/forwarding"
    )]
    pub forwarding: Option<Name>,
    #[serde(borrow, rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    pub trigger_time: Option<Text<'a>>,
}

#[derive(Deserialize)]
pub struct Service<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
    #[serde(borrow)]
    pub spec: ServiceSpec<'a>,
    #[serde(borrow)]
    pub status: Option<ServiceStatus<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct ServiceSpec<'a> {
    pub r#type: Option<ServiceType>,
    #[serde(borrow, rename = "clusterIP")]
    pub cluster_ip: Option<Text<'a>>,
    #[serde(
        default,
        borrow,
        rename = "clusterIPs",
        deserialize_with = "or_default"
    )]
    pub cluster_ips: Vec<Text<'a>>,
    #[serde(default, deserialize_with = "or_default")]
    pub ports: Vec<ServicePort>,
    #[serde(
        default,
        borrow,
        rename = "externalIPs",
        deserialize_with = "or_default"
    )]
    pub external_ips: Vec<Text<'a>>,
    #[serde(default, borrow, deserialize_with = "or_default")]
    pub load_balancer_source_ranges: Vec<Text<'a>>,
    pub internal_traffic_policy: Option<Policy>,
    pub external_traffic_policy: Option<Policy>,
    pub session_affinity: Option<Affinity>,
    pub session_affinity_config: Option<AffinityConfig>,
    pub health_check_node_port: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum ServiceType {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

#[derive(Clone, Copy, Deserialize)]
pub enum Policy {
    Cluster,
    Local,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Affinity {
    None,
    #[serde(rename = "ClientIP")]
    ClientIp,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct AffinityConfig {
    #[serde(rename = "clientIP")]
    pub client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct ClientIpConfig {
    pub timeout_seconds: Option<u32>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct ServicePort {
    pub name: Option<Name>,
    pub protocol: Option<Protocol>,
    pub port: NonZeroU16,
    pub node_port: Option<u16>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct ServiceStatus<'a> {
    #[serde(borrow)]
    pub load_balancer: Option<LoadBalancerStatus<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct LoadBalancerStatus<'a> {
    #[serde(default, borrow, deserialize_with = "or_default")]
    pub ingress: Vec<Ingress<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct Ingress<'a> {
    #[serde(borrow)]
    pub ip: Option<Text<'a>>,
    #[serde(borrow)]
    pub ip_mode: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slice<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
    pub address_type: AddressType,
    #[serde(default, deserialize_with = "or_default")]
    pub ports: Vec<SlicePort>,
    #[serde(default, borrow, deserialize_with = "or_default")]
    pub endpoints: Vec<Endpoint<'a>>,
}

#[derive(Clone, Copy, Deserialize)]
pub enum AddressType {
    IPv4,
    IPv6,
    #[serde(rename = "FQDN")]
    Fqdn,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct SlicePort {
    pub name: Option<Name>,
    pub protocol: Option<Protocol>,
    /// The API server lets any 32-bit number through here.
    pub port: Option<i32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct Endpoint<'a> {
    #[serde(default, borrow, deserialize_with = "or_default")]
    pub addresses: Vec<Text<'a>>,
    #[serde(default, deserialize_with = "or_default")]
    pub conditions: Conditions,
    pub node_name: Option<Name>,
    pub hints: Option<Hints>,
    #[serde(borrow)]
    pub target_ref: Option<Reference<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct Reference<'a> {
    #[serde(borrow)]
    pub kind: Option<Text<'a>>,
    #[serde(borrow)]
    pub name: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a mapping")]
pub struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct Hints {
    #[serde(default, deserialize_with = "or_default")]
    pub for_zones: Vec<Named>,
    #[serde(default, deserialize_with = "or_default")]
    pub for_nodes: Vec<Named>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping with a name")]
pub struct Named {
    pub name: Name,
}

#[derive(Deserialize)]
pub struct Node<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
    #[serde(default, deserialize_with = "or_default")]
    pub spec: NodeSpec,
    #[serde(default, deserialize_with = "or_default")]
    pub status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a mapping")]
pub struct NodeSpec {
    #[serde(rename = "podCIDR")]
    pub pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs", deserialize_with = "or_default")]
    pub pod_cidrs: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub taints: Vec<Taint>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct Taint {
    pub key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a mapping")]
pub struct NodeStatus {
    #[serde(deserialize_with = "or_default")]
    pub addresses: Vec<NodeAddress>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct NodeAddress {
    pub r#type: String,
    pub address: String,
}

#[derive(Deserialize)]
pub struct ServiceCidr<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
    pub spec: ServiceCidrSpec,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<String>,
}
