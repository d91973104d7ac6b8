//! The API server's version, which every client may read.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::Request;
use serde::Deserialize;

use super::connection::{Cluster, Connection};

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    git_version: String,
}

/// Asks each server once, until one answers.
pub async fn server_version(cluster: &Arc<Cluster>) -> Result<String> {
    let mut connection = Connection::new(cluster);
    for _ in 1..cluster.servers().len() {
        match ask(&mut connection).await {
            Ok(version) => return Ok(version),
            Err(_) => connection.start_over(),
        }
    }
    let answer = ask(&mut connection).await;
    answer.with_context(|| format!("can't use the API server at {}", connection.server()))
}

async fn ask(connection: &mut Connection) -> Result<String> {
    let request = Request::get("/version").body(Vec::new())?;
    let mut body = connection.send(request, PATIENCE).await?;
    Ok(body.whole::<Version>().await?.git_version)
}
