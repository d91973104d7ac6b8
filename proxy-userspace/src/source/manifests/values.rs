//! Values that the API server would refuse, and that would otherwise fail to match in silence.

use serde_json::Value;

use crate::model::Resource;

const ADDRESS_TYPES: [&str; 5] = [
    "InternalIP",
    "ExternalIP",
    "Hostname",
    "InternalDNS",
    "ExternalDNS",
];

/// A warning for each, with the name of its field.
pub fn invalid(resource: Resource, object: &Value) -> Vec<(String, String)> {
    let (metadata, status) = (&object["metadata"], &object["status"]);
    let mut found = Vec::new();
    let mut require = |field: &str, value: &Value, is_valid: &dyn Fn(&str) -> bool, rule: &str| {
        if let Some(text) = value.as_str().filter(|text| !is_valid(text)) {
            found.push((field.into(), format!("{field} {text:?} is not {rule}")));
        }
    };

    let service = &metadata["labels"]["kubernetes.io/service-name"];
    let nodes = items(&object["endpoints"]).map(|endpoint| ("nodeName", &endpoint["nodeName"]));
    let names = [
        ("name", &metadata["name"]),
        ("namespace", &metadata["namespace"]),
        ("kubernetes.io/service-name", service),
    ];
    for (field, name) in names.into_iter().chain(nodes) {
        let rule = "a Kubernetes name, so it may not match: use a-z, 0-9 and inner hyphens";
        require(field, name, &is_name, rule);
    }
    for ingress in items(&status["loadBalancer"]["ingress"]) {
        let rule = "VIP or Proxy, so the address is not served";
        let is_mode = |text: &str| ["VIP", "Proxy"].contains(&text);
        require("ipMode", &ingress["ipMode"], &is_mode, rule);
    }
    for address in items(&status["addresses"]).filter(|_| resource == Resource::Node) {
        let rule = "InternalIP or ExternalIP, so the address is not used";
        let is_type = |text: &str| ADDRESS_TYPES.contains(&text);
        require("address type", &address["type"], &is_type, rule);
    }
    found
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An empty one stands for the default.
fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.');
    text.chars().all(is_allowed) && text.trim_matches(['-', '.']) == text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_would_match_nothing_is_named() {
        let valid = "
metadata: {name: a.b-1, namespace: shop, labels: {kubernetes.io/service-name: web}}
endpoints: [{nodeName: ''}, {nodeName: here}]
status:
  loadBalancer: {ingress: [{ip: 192.0.2.1}, {ipMode: Proxy}, {ipMode: VIP}]}
  addresses: [{type: Hostname}, {type: InternalIP}]";
        let fields = |yaml: &str| -> Vec<_> {
            let found = invalid(Resource::Node, &serde_saphyr::from_str(yaml).unwrap());
            found.into_iter().map(|(field, _)| field).collect()
        };
        assert_eq!(fields(valid), [""; 0]);
        for (right, wrong, field) in [
            ("a.b-1", "a_b", "name"),
            ("shop", "SHOP", "namespace"),
            ("shop", "shop.", "namespace"),
            ("web", "' web'", "kubernetes.io/service-name"),
            ("here", "Here", "nodeName"),
            ("VIP", "vip", "ipMode"),
            ("InternalIP", "InternalIp", "address type"),
        ] {
            assert_eq!(fields(&valid.replace(right, wrong)), [field], "{wrong}");
        }
    }
}
