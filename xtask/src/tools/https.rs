//! Fetching a URL, with the machine's own proxy and certificate authorities.
//!
//! `HTTPS_PROXY`, `NO_PROXY`, `SSL_CERT_FILE` and `SSL_CERT_DIR` apply.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Error};

const RETRIES: u64 = 2;
/// Several times the largest release.
const MOST_BYTES: u64 = 1 << 30;

pub fn get(url: &str) -> Result<Vec<u8>> {
    let agent = agent();
    let attempt = || {
        let body = agent.get(url).call()?.into_body();
        body.into_with_config().limit(MOST_BYTES).read_to_vec()
    };
    let mut outcome = attempt();
    for retry in 1..=RETRIES {
        if outcome.as_ref().is_err_and(may_pass) {
            thread::sleep(Duration::from_secs(retry));
            outcome = attempt();
        }
    }
    outcome.with_context(|| format!("cannot download {url}"))
}

fn may_pass(error: &Error) -> bool {
    matches!(
        error,
        Error::Io(_) | Error::Timeout(_) | Error::StatusCode(408 | 429 | 500..)
    )
}

fn agent() -> Agent {
    #[allow(
        deprecated,
        reason = "the agent uses ring, and the other provider is minutes of C to build"
    )]
    let ring = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(ring.into())
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    Agent::config_builder()
        .tls_config(tls)
        .https_only(true)
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(60)))
        .timeout_recv_body(Some(Duration::from_secs(1800)))
        .build()
        .into()
}
