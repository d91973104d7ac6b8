//! A connection to whichever API server answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, RETRY_AFTER};
use http::{HeaderValue, Request, Uri};
use http_body_util::{BodyExt, Limited};
use kube::Client;
use kube::client::Body;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tracing::info;

use super::body::BodyReader;
use super::credentials::load;
use super::failure::{Failure, Status, root_cause};
use super::pacing::{RateLimiter, Spread};
use super::proxy::Proxy;
use super::transport::client;
use crate::config::ApiConfig;
use crate::metrics::Metrics;

/// What the connections share.
pub struct Cluster {
    kubeconfig: Option<PathBuf>,
    servers: Vec<Uri>,
    /// The server that answered last, where a new connection starts.
    preferred: AtomicUsize,
    limiter: RateLimiter,
    /// Held by the one background request that may wait at the limiter.
    background: Mutex<()>,
    pub(super) spread: Spread,
    pub(super) metrics: Arc<Metrics>,
}

impl Cluster {
    pub async fn new(api: &ApiConfig, metrics: Arc<Metrics>) -> Result<Arc<Self>> {
        let kubeconfig = api.kubeconfig.as_deref();
        let mut given = Vec::from_iter(api.servers.iter().map(Some));
        if given.is_empty() {
            given.push(None);
        }
        let mut servers = Vec::new();
        for server in given {
            let (config, proxy) = load(kubeconfig, server).await?;
            client(&config, proxy.as_ref()).context("can't use the API credentials")?;
            if let Some(proxy) = proxy {
                info!("{} is reached through {proxy}", config.cluster_url);
            }
            servers.push(config.cluster_url);
        }
        metrics.api.expect_contact();
        Ok(Arc::new(Self {
            kubeconfig: api.kubeconfig.clone(),
            servers,
            preferred: AtomicUsize::new(0),
            limiter: RateLimiter::new(api.rate_limit),
            background: Mutex::default(),
            spread: Spread::new(fastrand::f64()),
            metrics,
        }))
    }

    pub fn servers(&self) -> &[Uri] {
        &self.servers
    }
}

pub struct Connection {
    pub cluster: Arc<Cluster>,
    server: usize,
    client: Option<Client>,
    proxy: Option<Proxy>,
    wants_gzip: bool,
}

impl Connection {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            server: cluster.preferred.load(Relaxed),
            client: None,
            proxy: None,
            wants_gzip: false,
        }
    }

    pub fn server(&self) -> &Uri {
        &self.cluster.servers[self.server]
    }

    /// Makes the next request go to the next server, with the credentials read from disk again.
    pub fn start_over(&mut self) {
        self.client = None;
        self.server = (self.server + 1) % self.cluster.servers.len();
    }

    /// Waits for the rate limit first. `patience` bounds the wait for the answer to start, and then
    /// each silence in it.
    pub async fn send(
        &mut self,
        request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<BodyReader, Failure> {
        self.cluster.limiter.acquire().await;
        self.send_now(request, patience).await
    }

    /// However many of these are waiting, [`Self::send`] waits behind one at most.
    pub async fn send_in_background(
        &mut self,
        request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<BodyReader, Failure> {
        let turn = self.cluster.background.lock().await;
        self.cluster.limiter.acquire().await;
        drop(turn);
        self.send_now(request, patience).await
    }

    /// For watches, which client-go doesn't count against the rate limit either.
    pub async fn send_now(
        &mut self,
        mut request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<BodyReader, Failure> {
        let client = self
            .client()
            .await
            .map_err(|error| Failure::Unreachable(format!("{error:#}")))?;
        if self.wants_gzip {
            (request.headers_mut()).insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let (started, method) = (Instant::now(), request.method().clone());
        let response = match timeout(patience, client.send(request.map(Body::from))).await {
            Ok(response) => response.map_err(|error| root_cause(&error)),
            Err(_) => Err(format!("no answer in {patience:?}")),
        };
        let response = response.map_err(|cause| match &self.proxy {
            Some(proxy) => Failure::Unreachable(format!("through {proxy}: {cause}")),
            None => Failure::Unreachable(cause),
        });
        let code = response
            .as_ref()
            .ok()
            .map(|response| response.status().as_u16());
        let host = self
            .server()
            .authority()
            .map_or("", |authority| authority.as_str());
        self.cluster
            .metrics
            .api
            .request(host, method.as_str(), code, started.elapsed());

        let (head, body) = response?.into_parts();
        if head.status.is_success() {
            self.cluster.preferred.store(self.server, Relaxed);
            return Ok(BodyReader::new(
                body,
                (head.headers.get(CONTENT_ENCODING)).is_some_and(|encoding| encoding == "gzip"),
                patience,
                self.cluster.metrics.clone(),
            ));
        }
        let body = timeout(
            Duration::from_secs(1),
            Limited::new(body, 16 << 10).collect(),
        )
        .await;
        let status = body
            .ok()
            .and_then(|body| serde_json::from_slice::<Status>(&body.ok()?.to_bytes()).ok());
        let reason = || {
            head.status
                .canonical_reason()
                .unwrap_or_default()
                .to_owned()
        };
        let retry_after = head
            .headers
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Refused {
            status: Status {
                code: head.status.as_u16(),
                message: status.map_or_else(reason, |status| status.message),
                details: None,
            },
            retry_after: retry_after.map(Duration::from_secs),
        })
    }

    pub(super) async fn client(&mut self) -> Result<Client> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let (config, proxy) = load(self.cluster.kubeconfig.as_deref(), Some(self.server())).await?;
        let client = client(&config, proxy.as_ref())?;
        (self.proxy, self.wants_gzip) = (proxy, !config.disable_compression);
        Ok(self.client.insert(client).clone())
    }
}
