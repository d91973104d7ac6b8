//! The HTTP health check that kubelets and load balancers make.

use std::net::SocketAddr;
use std::time::Duration;

use lab::Host;
use ureq::Agent;

pub fn is_healthy(client: &Host, server: SocketAddr, path: &str) -> bool {
    let config = Agent::config_builder()
        .proxy(None)
        .timeout_global(Some(Duration::from_secs(5)));
    let request = Agent::from(config.build()).get(format!("http://{server}{path}"));
    client.enter(|| Ok(request.call()?)).is_ok()
}
