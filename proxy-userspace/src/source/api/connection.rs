//! Credentials, and a connection to whichever API server answers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use http::{Request, Uri};
use http_body_util::{BodyExt, Limited};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::time::{Instant, timeout};
use tower::{BoxError, ServiceBuilder};

use super::failure::{Failure, Status, root_cause};
use super::stream::BodyReader;
use crate::config::ApiConfig;
use crate::metrics::Metrics;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TCP_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TLS_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// What the connections share.
pub struct Cluster {
    kubeconfig: Option<PathBuf>,
    servers: Vec<Uri>,
    /// The server that answered last, where a new connection starts.
    preferred: AtomicUsize,
    pub(super) metrics: Arc<Metrics>,
}

impl Cluster {
    pub async fn new(api: &ApiConfig, metrics: Arc<Metrics>) -> Result<Arc<Self>> {
        let config = load(api.kubeconfig.as_deref(), api.servers.first()).await?;
        client(&config).context("can't use the API credentials")?;
        let servers = if api.servers.is_empty() {
            vec![config.cluster_url]
        } else {
            api.servers.clone()
        };
        metrics.api.expect_contact();
        Ok(Arc::new(Self {
            kubeconfig: api.kubeconfig.clone(),
            servers,
            preferred: AtomicUsize::new(0),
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
}

impl Connection {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            server: cluster.preferred.load(Relaxed),
            client: None,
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

    /// `patience` bounds the wait for the answer to start, and then each silence in it.
    pub async fn send(
        &mut self,
        request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<BodyReader, Failure> {
        let client = self
            .client()
            .await
            .map_err(|error| Failure::Unreachable(format!("{error:#}")))?;
        let started = Instant::now();
        let response = match timeout(patience, client.send(request.map(Body::from))).await {
            Ok(response) => response.map_err(|error| Failure::Unreachable(root_cause(&error))),
            Err(_) => Err(Failure::Unreachable(format!("no answer in {patience:?}"))),
        };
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
            .request(host, code, started.elapsed());

        let (head, body) = response?.into_parts();
        if head.status.is_success() {
            self.cluster.preferred.store(self.server, Relaxed);
            return Ok(BodyReader::new(
                body,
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
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Refused {
            status: Status {
                code: head.status.as_u16(),
                message: status.map_or_else(reason, |status| status.message),
            },
            retry_after: retry_after.map(Duration::from_secs),
        })
    }

    pub(super) async fn client(&mut self) -> Result<Client> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let config = load(self.cluster.kubeconfig.as_deref(), Some(self.server())).await?;
        Ok(self.client.insert(client(&config)?).clone())
    }
}

async fn load(kubeconfig: Option<&Path>, server: Option<&Uri>) -> Result<Config> {
    let Some(path) = kubeconfig else {
        return match server {
            Some(server) => Ok(service_account(server)),
            None => Config::incluster()
                .context("no cluster to follow: pass --kubeconfig, --master or --manifests"),
        };
    };
    let read = async {
        Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default())
            .await
    };
    let mut config = read
        .await
        .with_context(|| format!("can't use kubeconfig {}", path.display()))?;
    if let Some(server) = server {
        config.cluster_url = server.clone();
    }
    Ok(config)
}

/// The pod's credentials, if there are any, with a real address. The one in the pod's environment
/// is a ClusterIP, which nothing serves until this proxy runs.
fn service_account(server: &Uri) -> Config {
    let mut config = Config::new(server.clone());
    let (token, authority) = (
        format!("{SERVICE_ACCOUNT}/token"),
        format!("{SERVICE_ACCOUNT}/ca.crt"),
    );
    if server.scheme_str() == Some("https") && Path::new(&token).exists() {
        config.auth_info.token_file = Some(token);
        config.root_cert_file = Some(authority.into());
        // Without this, kube looks for the system's certificates, and the image has none.
        config.root_cert = Some(Vec::new());
    }
    config
}

/// kube's own client has no TCP keepalive, and retries on a dead server where we would move on.
fn client(config: &Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TCP_CONNECT_TIMEOUT));
    // A lost server or path shows within ten seconds, at no cost to the API server's process.
    tcp.set_keepalive(Some(Duration::from_secs(4)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(1)));
    tcp.set_keepalive_retries(Some(5));
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(Some(TLS_CONNECT_TIMEOUT));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .http1_max_buf_size(64 << 10)
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(|mut request: Request<Body>| {
            let agent = concat!("ebpf-proxy/", env!("CARGO_PKG_VERSION"));
            request.headers_mut().insert(
                http::header::USER_AGENT,
                http::HeaderValue::from_static(agent),
            );
            request
        })
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, "default"))
}
