//! Single requests, for the commands.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use serde_json::Value;

use super::connection::{Cluster, Connection};
use crate::config::ApiConfig;
use crate::metrics::Metrics;

const PATIENCE: Duration = Duration::from_secs(15);
const TRIES_PER_SERVER: usize = 2;

pub struct Requests(Connection);

impl Requests {
    pub async fn new(api: &ApiConfig) -> Result<Self> {
        let cluster = Cluster::new(api, Metrics::new()).await?;
        Ok(Self(Connection::new(&cluster)))
    }

    pub async fn get(&mut self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, Vec::new()).await
    }

    /// `patch` is a JSON Patch. It may be sent twice.
    pub async fn patch(&mut self, path: &str, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, path, serde_json::to_vec(patch)?)
            .await
    }

    async fn send(&mut self, method: Method, path: &str, body: Vec<u8>) -> Result<Value> {
        let mut answer = Err(anyhow!("there is no API server"));
        for _ in 0..self.0.cluster.servers().len() * TRIES_PER_SERVER {
            let request = (Request::builder().method(&method).uri(path))
                .header(CONTENT_TYPE, "application/json-patch+json")
                .body(body.clone())?;
            let client = self.0.client().await?;
            let sent = tokio::time::timeout(PATIENCE, client.request(request));
            answer = async { Ok(sent.await??) }.await;
            if answer.is_ok() {
                break;
            }
            self.0.start_over();
        }
        answer.with_context(|| format!("can't {method} {path}"))
    }
}
