//! The keys of a manifest that Kubernetes doesn't know, which kubectl's strict validation names.
//!
//! `schema` has only the fields that the proxy reads, so the names come from k8s-openapi's types.

use std::cell::Cell;
use std::fmt;
use std::iter::once;

use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::Value;

use crate::document::respelling;
use crate::model::Resource;

type Fields = &'static [&'static str];

pub struct UnknownField {
    /// Such as `spec.ports.nodeport`. It has no indexes, so that a repeated mistake is one.
    pub path: String,
    /// The field that differs only in its letter case or separators.
    pub meant: Option<&'static str>,
}

impl fmt::Display for UnknownField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unknown field {:?} is ignored", self.path)?;
        (self.meant).map_or(Ok(()), |meant| write!(f, ": did you mean {meant:?}?"))
    }
}

pub fn of_object(resource: Resource, object: &Value) -> Vec<UnknownField> {
    let fields_at = match resource {
        Resource::Services => fields_at::<Service>,
        Resource::Slices => fields_at::<EndpointSlice>,
        Resource::Node => fields_at::<Node>,
        Resource::ServiceCidrs => fields_at::<ServiceCIDR>,
    };
    let mut found = Vec::new();
    walk(object, &mut Vec::new(), fields_at, &mut found);
    found
}

/// Those of the list itself, and not of its items.
pub fn of_list(list: &Value) -> Vec<UnknownField> {
    let fields_at = |path: &[&str]| -> Option<Fields> {
        (path.is_empty()).then_some(&["apiVersion", "kind", "metadata", "items"])
    };
    let mut found = Vec::new();
    walk(list, &mut Vec::new(), fields_at, &mut found);
    found
}

fn walk<'a>(
    value: &'a Value,
    path: &mut Vec<&'a str>,
    fields_at: fn(&[&str]) -> Option<Fields>,
    found: &mut Vec<UnknownField>,
) {
    for item in value.as_array().into_iter().flatten() {
        walk(item, path, fields_at, found);
    }
    let Some(mapping) = value.as_object() else {
        return;
    };
    let Some(fields) = fields_at(path) else {
        return;
    };
    for (key, value) in mapping {
        path.push(key);
        if fields.contains(&key.as_str()) {
            walk(value, path, fields_at, found);
        } else {
            let meant = respelling(key, fields.iter().copied());
            // A dump from a later Kubernetes has new fields there, which are nobody's mistake.
            if meant.is_some() || path[0] != "status" {
                let path = path.join(".");
                found.push(UnknownField { path, meant });
            }
        }
        path.pop();
    }
}

/// The fields of the structure at `path` in a `T`. Labels and their like have none.
fn fields_at<T: for<'de> Deserialize<'de>>(path: &[&str]) -> Option<Fields> {
    let fields = &Cell::new(None);
    drop(T::deserialize(Probe { path, fields }));
    fields.get()
}

/// Input that holds only `path`. A type tells its input which fields it has, and this notes them.
struct Probe<'a> {
    path: &'a [&'a str],
    fields: &'a Cell<Option<Fields>>,
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: Fields,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Some((key, path)) = self.path.split_first() else {
            self.fields.set(Some(fields));
            return self.deserialize_any(visitor);
        };
        visitor.visit_map(MapDeserializer::new(once((*key, Self { path, ..self }))))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(once(self)))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("the path ends here"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct map enum identifier ignored_any
    }
}

impl IntoDeserializer<'_> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Between them they have every level that the proxy reads.
    const SAMPLES: [(Resource, &str); 4] = [
        (
            Resource::Services,
            "
apiVersion: v1
kind: Service
metadata: {name: a, labels: {Name: a}, annotations: {Namespace: b}, managedFields: [{fieldsV1: {Spec: {}}}]}
spec:
  clusterIP: 10.96.0.1
  selector: {ClusterIp: a}
  ports: [{port: 80}, {port: 81, targetPort: web, nodePort: 30000}]
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 5}}
status:
  conditions: [{type: Ready}]
  loadBalancer: {ingress: [{ip: 192.0.2.1, ipMode: VIP}]}",
        ),
        (
            Resource::Slices,
            "
addressType: IPv4
ports: [{name: a, port: 80}]
endpoints:
- addresses: [10.0.0.1]
  nodeName: a
  conditions: {ready: false}
  hints: {forZones: [{name: a}], forNodes: [{name: b}]}",
        ),
        (
            Resource::Node,
            "
spec: {podCIDRs: [10.0.0.0/24], taints: [{key: a}]}
status: {capacity: {Addresses: '2'}, addresses: [{type: InternalIP, address: 10.0.0.1}]}",
        ),
        (Resource::ServiceCidrs, "spec: {cidrs: [10.96.0.0/16]}"),
    ];

    fn named(resource: Resource, yaml: &str) -> Vec<String> {
        let found = of_object(resource, &serde_saphyr::from_str(yaml).unwrap());
        found.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn each_field_is_named_in_another_case_and_free_keys_are_not() {
        let mut tried = 0;
        for (resource, yaml) in SAMPLES {
            assert_eq!(named(resource, yaml), [""; 0]);
            for (end, _) in yaml.match_indices(':') {
                let start = yaml[..end].rfind([' ', '{', '\n']).map_or(0, |at| at + 1);
                let (key, upper) = (&yaml[start..end], yaml[start..end].to_uppercase());
                let found = named(resource, &[&yaml[..start], &upper, &yaml[end..]].concat());
                // The samples' free keys are those that start with a capital.
                if key.starts_with(char::is_uppercase) {
                    assert_eq!(found, [""; 0], "{key}");
                } else {
                    let end = format!("{upper}\" is ignored: did you mean {key:?}?");
                    assert!(matches!(&found[..], [one] if one.ends_with(&end)), "{key}");
                    tried += 1;
                }
            }
        }
        assert!(tried > 45, "{tried}");
    }

    #[test]
    fn other_mistakes_are_named_but_not_a_later_versions_status() {
        let yaml = "
spec: {cluster_ip: a, externalTraficPolicy: Local, nodePort: 1, \"a\\e\": 1}
status: {novel: 1}";
        let mut found = named(Resource::Services, yaml);
        found.sort();
        assert_eq!(
            found,
            [
                r#"unknown field "spec.a\u{1b}" is ignored"#,
                r#"unknown field "spec.cluster_ip" is ignored: did you mean "clusterIP"?"#,
                r#"unknown field "spec.externalTraficPolicy" is ignored"#,
                r#"unknown field "spec.nodePort" is ignored"#,
            ]
        );
    }
}
