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
}

impl Finding {
    fn new(result: Level, detail: &str, remedy: Option<String>) -> Self {
        Self {
            result,
            detail: Printable(detail).to_string(),
            remedy,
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
}
