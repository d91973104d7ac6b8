//! Where the proxies read objects from: the API server, or a folder of manifests.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::gettid;
use serde_json::{Value, json};

use crate::ControlPlane;

pub(crate) enum Store {
    Api(Box<ControlPlane>),
    Manifests(PathBuf),
}

impl Store {
    /// Creates or replaces an object. `is_new` is a guess, which saves a request when it is right.
    pub(crate) fn put(&self, object: &Value, is_new: bool) -> Result<()> {
        match self {
            Self::Api(api) => put_in_api(api, object, is_new),
            Self::Manifests(dir) => save(dir, &file_name(object)?, object),
        }
    }

    pub(crate) fn delete(&self, object: &Value) -> Result<()> {
        match self {
            Self::Api(api) => {
                let path = format!("{}/{}", collection(object)?, name(object)?);
                accepted(&path, api.request("DELETE", &path, &Value::Null)?)
            }
            // An agent waits a moment for a removed file to come back, as an editor's does, so a
            // removal would fall behind later changes. An emptied file takes effect in order.
            Self::Manifests(dir) => {
                let nothing = json!({"apiVersion": "v1", "kind": "List", "items": []});
                save(dir, &file_name(object)?, &nothing)
            }
        }
    }

    pub(crate) fn manifests(&self) -> Option<&Path> {
        match self {
            Self::Api(_) => None,
            Self::Manifests(dir) => Some(dir),
        }
    }
}

/// Writes beside the folder and renames into it, so no agent reads half a file.
fn save(dir: &Path, file: &str, content: &Value) -> Result<()> {
    // Scenarios may save the same object at once, so each thread has a draft of its own.
    let draft = dir.with_file_name(format!("draft-{}", gettid()));
    fs::write(&draft, content.to_string())?;
    Ok(fs::rename(draft, dir.join(file))?)
}

fn put_in_api(api: &ControlPlane, object: &Value, is_new: bool) -> Result<()> {
    let collection = collection(object)?;
    let path = format!("{collection}/{}", name(object)?);
    let create = || api.request("POST", &collection, object);
    let replace = || api.request("PUT", &path, object);
    let reply = match if is_new { create()? } else { replace()? } {
        (409, _) if is_new => replace()?,
        (404, _) if !is_new => create()?,
        reply => reply,
    };
    // Writing an object leaves its status as it was.
    let status_differs = object["status"].is_object() && reply.1["status"] != object["status"];
    accepted(&path, reply)?;
    if status_differs {
        accepted(
            &path,
            api.request("PUT", &format!("{path}/status"), object)?,
        )?;
    }
    Ok(())
}

fn accepted(path: &str, (status, body): (u16, Value)) -> Result<()> {
    ensure!(status < 300, "{path} gave {status}: {}", body["message"]);
    Ok(())
}

fn text<'a>(object: &'a Value, pointer: &str) -> Result<&'a str> {
    let field = object.pointer(pointer).and_then(Value::as_str);
    field.with_context(|| format!("an object has no {pointer}: {object}"))
}

fn name(object: &Value) -> Result<&str> {
    text(object, "/metadata/name")
}

fn plural(object: &Value) -> Result<String> {
    Ok(format!("{}s", text(object, "/kind")?.to_lowercase()))
}

pub(crate) fn collection(object: &Value) -> Result<String> {
    let group = match text(object, "/apiVersion")? {
        "v1" => "/api/v1".into(),
        version => format!("/apis/{version}"),
    };
    Ok(match text(object, "/metadata/namespace") {
        Ok(namespace) => format!("{group}/namespaces/{namespace}/{}", plural(object)?),
        Err(_) => format!("{group}/{}", plural(object)?),
    })
}

fn file_name(object: &Value) -> Result<String> {
    let namespace = text(object, "/metadata/namespace").unwrap_or("cluster");
    Ok(format!(
        "{}.{namespace}.{}.json",
        plural(object)?,
        name(object)?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::in_parallel;

    #[test]
    fn threads_may_save_the_same_object() -> Result<()> {
        let site = tempfile::tempdir()?;
        let (dir, node) = (site.path().join("manifests"), json!({"kind": "Node"}));
        fs::create_dir(&dir)?;
        in_parallel(0..4, |_| {
            for _ in 0..200 {
                save(&dir, "node.json", &node)?;
                assert_eq!(fs::read_to_string(dir.join("node.json"))?, node.to_string());
            }
            Ok(())
        })
        .map(drop)
    }
}
