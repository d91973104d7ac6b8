//! The objects in one manifest file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tracing::warn;

use crate::document;
use crate::model::{Event, Name, Object, Printable, Resource};
use crate::source::decode::decode;

/// All of the file's objects with their names, or none: a mistake may well be half of an edit.
pub fn parse(path: &Path) -> Result<Vec<(Name, Object)>> {
    let mut parser = Parser {
        path,
        objects: Vec::new(),
    };
    let mut number = 0;
    document::for_each(&document::read_text(path)?, |document| {
        number += 1;
        parser
            .add(&document, None)
            .with_context(|| format!("document {number}"))
    })?;
    Ok(parser.objects)
}

struct Parser<'a> {
    path: &'a Path,
    objects: Vec<(Name, Object)>,
}

impl Parser<'_> {
    /// The items of a `ServiceList` and its like have their kind only by implication.
    fn add(&mut self, value: &Value, implied_kind: Option<&str>) -> Result<()> {
        if let Value::Array(items) = value {
            return self.add_items(items, implied_kind);
        }
        let kind = value["kind"]
            .as_str()
            .or(implied_kind)
            .filter(|kind| !kind.is_empty());
        let kind = kind.context("it has no kind, so it is not a Kubernetes object")?;
        ensure!(!is_misspelt(kind), "kind {kind:?} is misspelt");
        let group = value["apiVersion"]
            .as_str()
            .map(|version| version.rsplit_once('/').map_or("", |(group, _)| group));
        // Other groups reuse these kinds: Knative has a Service, and Longhorn a Node.
        let resource = match (kind, group) {
            ("Service", None | Some("")) => Resource::Services,
            ("Node", None | Some("")) => Resource::Node,
            ("EndpointSlice", None | Some("" | "discovery.k8s.io")) => Resource::Slices,
            ("ServiceCIDR", None | Some("" | "networking.k8s.io")) => Resource::ServiceCidrs,
            ("List" | "ServiceList" | "EndpointSliceList" | "NodeList" | "ServiceCIDRList", _) => {
                return match &value["items"] {
                    Value::Array(items) => self.add_items(items, kind.strip_suffix("List")),
                    Value::Null => Ok(()),
                    _ => bail!("items is not a list"),
                };
            }
            _ => return Ok(()),
        };
        let label = || {
            format!(
                "{kind} {}",
                Printable(value["metadata"]["name"].as_str().unwrap_or("with no name"))
            )
        };

        let mut track = serde_path_to_error::Track::new();
        let decoded = decode(
            resource,
            serde_path_to_error::Deserializer::new(value, &mut track),
        );
        let decoded = decoded.map_err(|error| {
            let cause = match track.path().to_string().as_str() {
                "." => error.to_string(),
                field => format!("{field}: {error}"),
            };
            anyhow!("{}: {}", label(), Printable(&in_plain_words(&cause)))
        })?;
        ensure!(
            !decoded.name.as_str().is_empty(),
            "a {kind} has an empty name"
        );
        if let Some(flaw) = decoded.flaws.first() {
            bail!("{}: {flaw}", label());
        }
        if let Some(hint) = decoded.hint {
            warn!("{:?}: {} is skipped: {hint}", self.path, label());
        }
        if let Event::Put(object) = decoded.event {
            self.objects.push((decoded.name, object));
        }
        Ok(())
    }

    fn add_items(&mut self, items: &[Value], kind: Option<&str>) -> Result<()> {
        let mut numbered = items.iter().zip(1..);
        numbered.try_for_each(|(item, number)| {
            self.add(item, kind)
                .with_context(|| format!("item {number}"))
        })
    }
}

/// Other kinds are skipped silently, but a typo in one of our kinds must be reported.
fn is_misspelt(kind: &str) -> bool {
    let ours = ["Service", "EndpointSlice", "Node", "ServiceCIDR", "List"];
    !kind.bytes().all(|byte| byte.is_ascii_alphanumeric())
        || ours
            .iter()
            .any(|&ours| ours != kind && ours.eq_ignore_ascii_case(kind))
}

/// serde names the Rust type that it wanted.
fn in_plain_words(error: &str) -> String {
    error
        .replace("expected a nonzero u16", "expected a port number")
        .replace("expected u16", "expected a port number")
        .replace("expected i32", "expected a port number")
        .replace("expected u32", "expected a whole number")
}
