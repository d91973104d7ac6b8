//! The HTTP client. kube's own has no TCP keepalive, and retries on a dead server where we would
//! move on.

use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::USER_AGENT;
use http::{HeaderValue, Request, Uri};
use hyper_rustls::MaybeHttpsStream;
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::proxy::{Protocol, Proxy};

const TCP_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TLS_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const AGENT: &str = concat!("ebpf-proxy/", env!("CARGO_PKG_VERSION"));

/// Opens a stream of bytes to the API server, on which its TLS then runs.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub fn client(config: &Config, proxy: Option<&Proxy>) -> Result<Client> {
    let tls = config.rustls_https_connector_with_connector(dialer(config, proxy)?)?;
    let mut connector = TimeoutConnector::new(tls);
    connector.set_connect_timeout(Some(TLS_CONNECT_TIMEOUT));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .http1_max_buf_size(64 << 10)
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(|mut request: Request<Body>| {
            (request.headers_mut()).insert(USER_AGENT, HeaderValue::from_static(AGENT));
            request
        })
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, "default"))
}

fn dialer(config: &Config, proxy: Option<&Proxy>) -> Result<Dialer> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TCP_CONNECT_TIMEOUT));
    // A lost server or path shows within ten seconds, at no cost to the API server's process.
    tcp.set_keepalive(Some(Duration::from_secs(4)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(1)));
    tcp.set_keepalive_retries(Some(5));
    let plain = tcp.clone().map_response(MaybeHttpsStream::Http);
    let plain = Dialer::new(plain.map_err(BoxError::from));
    let Some(proxy) = proxy else {
        return Ok(plain);
    };

    let (scheme, to_proxy) = match proxy.protocol {
        // Like client-go, this checks the proxy's certificate against the cluster's authority.
        Protocol::Https => (
            "https",
            Dialer::new(config.rustls_https_connector_with_connector(tcp)?),
        ),
        Protocol::Http | Protocol::Socks5 => ("http", plain),
    };
    let url = format!("{scheme}://{}", proxy.address).parse()?;
    if proxy.protocol == Protocol::Socks5 {
        let mut socks = SocksV5::new(url, to_proxy);
        if let Some((user, password)) = proxy.credentials.clone() {
            socks = socks.with_auth(user, password);
        }
        return Ok(Dialer::new(socks.map_err(BoxError::from)));
    }
    let mut tunnel = Tunnel::new(url, to_proxy);
    if let Some((user, password)) = &proxy.credentials {
        let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
        tunnel = tunnel.with_auth(format!("Basic {encoded}").try_into()?);
    }
    Ok(Dialer::new(tunnel.map_err(BoxError::from)))
}
