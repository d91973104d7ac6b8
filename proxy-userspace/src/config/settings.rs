//! kube-proxy's settings as given, by flag or by file, with where each came from.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::flags::Flags;
use super::table::{SETTINGS, Setting};
use super::values::Parsed;
use crate::document;
use crate::model::Printable;

pub(super) const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(super) const KIND: &str = "KubeProxyConfiguration";

struct Given {
    text: String,
    /// The flag, or the field and file, for messages.
    origin: String,
}

#[derive(Default)]
pub(super) struct Settings {
    given: HashMap<&'static str, Given>,
    /// Those that are only accepted, by field.
    pub ignored: HashMap<&'static str, Value>,
    pub notes: Vec<String>,
    /// The notes that are about fields which don't exist.
    pub unknown: Vec<String>,
    pub file_text: Option<String>,
}

impl Settings {
    pub fn gather(flags: &Flags) -> Result<Self> {
        let mut settings = Self::default();
        if let Some(path) = &flags.config {
            settings
                .read_file(path)
                .with_context(|| format!("can't use --config {}", path.display()))?;
        }
        for (setting, text) in flags.kube_proxy.given() {
            let origin = format!("--{}", setting.flag.unwrap_or_default());
            if flags.config.is_some() && !setting.survives_config_file() {
                settings
                    .notes
                    .push(format!("{origin} is ignored: --config replaces it"));
            } else if !(text.is_empty() && setting.survives_config_file()) {
                settings.keep_if_ignored(setting, &text.into());
                settings.set(setting, text.to_owned(), origin);
            }
        }
        Ok(settings)
    }

    /// `None` if the setting wasn't given.
    pub fn get<T>(&self, field: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>> {
        debug_assert!(
            SETTINGS.iter().any(|setting| setting.field == field),
            "{field}"
        );
        let Some(Given { text, origin }) = self.given.get(field) else {
            return Ok(None);
        };
        parse(text.trim())
            .map(Some)
            .map_err(|expected| anyhow!("{origin} is {text:?}: {expected}"))
    }

    fn keep_if_ignored(&mut self, setting: &Setting, value: &Value) {
        if setting.help.is_none() {
            self.ignored.insert(setting.field, value.clone());
        }
    }

    fn set(&mut self, setting: &Setting, text: String, origin: String) {
        if setting.help.is_some() {
            self.given.insert(setting.field, Given { text, origin });
        } else {
            self.notes.push(format!(
                "{origin} is ignored: it has no meaning for this proxy"
            ));
        }
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        let text = document::read_text(path)?;
        // kubeadm's own file has other kinds beside ours.
        let (mut ours, mut other_kinds) = (Vec::new(), Vec::new());
        document::for_each(&text, |document| {
            match document {
                Value::Object(fields) if fields.get("kind") == Some(&KIND.into()) => {
                    ours.push(fields)
                }
                other => {
                    let hint = document::misspelling_of("kind", &other);
                    other_kinds.push(format!("{}{hint}", other["kind"]));
                }
            }
            Ok(())
        })?;
        ensure!(
            ours.len() <= 1,
            "it has {} {KIND} documents: keep one",
            ours.len()
        );
        let Some(mut fields) = ours.pop() else {
            let found = other_kinds
                .first()
                .map_or("no document".into(), |kind| format!("kind {kind}"));
            bail!("expected kind {KIND}, found {found}");
        };
        let hint = document::misspelling_of("apiVersion", &fields.clone().into());
        fields.remove("kind");
        fields.remove("metadata");
        let version = fields.remove("apiVersion").unwrap_or_default();
        ensure!(
            version == API_VERSION,
            "apiVersion is {version}: expected {API_VERSION}{hint}"
        );
        self.file_text = Some(text);
        self.read_section("", fields, path)
    }

    fn read_section(
        &mut self,
        prefix: &str,
        fields: Map<String, Value>,
        path: &Path,
    ) -> Result<()> {
        for (name, value) in fields {
            let field = format!("{prefix}{name}");
            let origin = format!("{} in {}", Printable(&field), path.display());
            let section = format!("{field}.");
            if let Some(setting) = SETTINGS.iter().find(|setting| setting.field == field) {
                self.keep_if_ignored(setting, &value);
                // Go tools write unset fields as zero values, which are not worth a log line.
                let unset = if setting.help.is_some() {
                    value.is_null() || value == ""
                } else {
                    is_zero(&value)
                };
                if !unset {
                    ensure!(
                        setting.help.is_none() || !value.is_object(),
                        "{field} is a mapping: expected a value"
                    );
                    self.set(setting, as_flag_text(&value), origin);
                }
            } else if SETTINGS
                .iter()
                .any(|setting| setting.field.starts_with(&section))
            {
                match value {
                    Value::Object(fields) => self.read_section(&section, fields, path)?,
                    Value::Null => {}
                    other => bail!("{field} is {other}: expected a mapping"),
                }
            } else {
                let siblings = SETTINGS
                    .iter()
                    .filter_map(|setting| setting.field.strip_prefix(prefix)?.split('.').next());
                let note = match document::respelling(&name, siblings) {
                    Some(meant) => format!("{origin} is ignored: did you mean {meant}?"),
                    None => format!("{origin} is ignored: there is no such field"),
                };
                self.unknown.push(note.clone());
                self.notes.push(note);
            }
        }
        Ok(())
    }
}

pub(super) fn as_flag_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_flag_text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn is_zero(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_zero),
        other => matches!(
            as_flag_text(other).as_str(),
            "" | "null" | "false" | "0" | "0s"
        ),
    }
}
