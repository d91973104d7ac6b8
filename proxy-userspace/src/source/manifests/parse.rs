//! The objects in one manifest file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::fields::{self, UnknownField};
use super::values;
use crate::document;
use crate::model::{Event, Name, Object, Printable, Resource};
use crate::source::decode::decode;

pub struct Parsed {
    pub objects: Vec<(Name, Object)>,
    /// What the file says to no effect.
    pub warnings: Vec<String>,
}

/// All of the file's objects with their names, or none: a mistake may well be half of an edit.
pub fn parse(path: &Path) -> Result<Parsed> {
    let mut parser = Parser::default();
    let mut number = 0;
    document::for_each(&document::read_text(path)?, |document| {
        number += 1;
        parser
            .add(&document, None)
            .with_context(|| format!("document {number}"))
    })?;
    let mistakes = parser.mistakes.into_values();
    let mistakes = mistakes.map(|(warning, count)| match count {
        1 => warning,
        _ => format!("{warning} ({count} times in this file)"),
    });
    Ok(Parsed {
        objects: parser.objects,
        warnings: mistakes.chain(parser.skipped).collect(),
    })
}

#[derive(Default)]
struct Parser {
    objects: Vec<(Name, Object)>,
    /// By field: the warning about the first mistake in it, and how many there are.
    mistakes: BTreeMap<String, (String, usize)>,
    skipped: Vec<String>,
}

impl Parser {
    /// The items of a `ServiceList` and its like have their kind only by implication.
    fn add(&mut self, value: &Value, implied_kind: Option<&str>) -> Result<()> {
        if let Value::Array(items) = value {
            return self.add_items(items, implied_kind);
        }
        let kind = value["kind"]
            .as_str()
            .or(implied_kind)
            .filter(|kind| !kind.is_empty());
        let kind = kind.with_context(|| {
            let hint = document::misspelling_of("kind", value);
            format!("it has no kind, so it is not a Kubernetes object{hint}")
        })?;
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
                self.note(described(fields::of_list(value)), || kind.to_owned());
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

        let unknown = fields::of_object(resource, value);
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
            // A field may be missing only because it is misspelt.
            let misspelt = unknown.iter().find(|field| field.meant.is_some());
            let hint = misspelt.map_or_else(String::new, |field| format!("; {field}"));
            anyhow!("{}: {}{hint}", label(), Printable(&in_plain_words(&cause)))
        })?;
        self.note(
            described(unknown).chain(values::invalid(resource, value)),
            label,
        );
        ensure!(
            !decoded.name.as_str().is_empty(),
            "a {kind} has an empty name"
        );
        if let Some(flaw) = decoded.flaws.first() {
            bail!("{}: {flaw}", label());
        }
        if let Some(hint) = decoded.hint {
            self.skipped.push(format!("{} is skipped: {hint}", label()));
        }
        if let Event::Put(object) = decoded.event {
            self.objects.push((decoded.name, object));
        }
        Ok(())
    }

    /// These refuse nothing, so that a file from a later Kubernetes is still served.
    fn note(&mut self, found: impl Iterator<Item = (String, String)>, label: impl Fn() -> String) {
        for (field, warning) in found {
            let first = || (format!("{}: {warning}", label()), 0);
            self.mistakes.entry(field).or_insert_with(first).1 += 1;
        }
    }

    fn add_items(&mut self, items: &[Value], kind: Option<&str>) -> Result<()> {
        let mut numbered = items.iter().zip(1..);
        numbered.try_for_each(|(item, number)| {
            self.add(item, kind)
                .with_context(|| format!("item {number}"))
        })
    }
}

fn described(unknown: Vec<UnknownField>) -> impl Iterator<Item = (String, String)> {
    (unknown.into_iter()).map(|field| (field.path.clone(), field.to_string()))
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
