//! The result of one check.

use serde::Serialize;

use crate::model::Printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It serves, but some traffic may not behave as under kube-proxy.
    Warn,
    /// It can't serve.
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub result: Level,
    pub detail: String,
    pub remedy: Option<String>,
    /// Each Service, setting or feature that it is about, where there can be many.
    pub items: Vec<String>,
}

impl Finding {
    fn new(result: Level, detail: &str, remedy: Option<String>) -> Self {
        Self {
            result,
            detail: Printable(detail).to_string(),
            remedy,
            items: Vec::new(),
        }
    }

    pub fn ok(detail: impl AsRef<str>) -> Self {
        Self::new(Level::Ok, detail.as_ref(), None)
    }

    pub fn warn(detail: impl AsRef<str>, remedy: impl Into<String>) -> Self {
        Self::new(Level::Warn, detail.as_ref(), Some(remedy.into()))
    }

    pub fn fail(detail: impl AsRef<str>, remedy: impl Into<String>) -> Self {
        Self::new(Level::Fail, detail.as_ref(), Some(remedy.into()))
    }

    pub fn with_items(mut self, items: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let printable = items
            .into_iter()
            .map(|item| Printable(item.as_ref()).to_string());
        self.items.extend(printable);
        self
    }

    /// A warning about `items`, which gives each of their remedies once. With none, all is well.
    pub fn about<'a>(
        items: impl IntoIterator<Item = (String, &'a str)>,
        if_none: &str,
        if_any: &str,
    ) -> Self {
        let (mut texts, mut remedies) = (Vec::new(), Vec::new());
        for (text, remedy) in items {
            texts.push(text);
            if !remedies.contains(&remedy) {
                remedies.push(remedy);
            }
        }
        if texts.is_empty() {
            return Self::ok(if_none);
        }
        Self::warn(if_any, remedies.join("; ")).with_items(texts)
    }
}
