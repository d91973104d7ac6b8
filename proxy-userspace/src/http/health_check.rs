//! `healthCheckNodePort`: tells a Service's load balancer whether this node has endpoints for it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderValue;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::Health;
use super::listener::{Listener, Reply, json_reply, status_of};
use crate::model::{Family, ServiceKey};
use crate::plan::HealthCheck;

pub struct HealthCheckPorts {
    runtime: Handle,
    health: Arc<Health>,
    addresses: Vec<IpAddr>,
    services: HashMap<ServiceKey, Served>,
}

struct Served {
    check: watch::Sender<HealthCheck>,
    listeners: HashMap<SocketAddr, Listener>,
}

impl HealthCheckPorts {
    pub(super) fn new(runtime: Handle, health: Arc<Health>) -> Self {
        Self {
            runtime,
            health,
            addresses: Vec::new(),
            services: HashMap::new(),
        }
    }

    /// Sets the node's addresses that serve NodePorts. Each gets a listener of its own.
    pub fn set_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        // A link-local address can't be bound without its device.
        let bindable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.addresses = addresses.into_iter().filter(bindable).collect();
        for (key, served) in &mut self.services {
            served.reconcile(key, &self.addresses, &self.health, &self.runtime);
        }
    }

    /// Follows a Service's plan. Call it once the plan is in the kernel.
    pub fn update(&mut self, key: &ServiceKey, check: Option<HealthCheck>) {
        let Some(check) = check else {
            self.services.remove(key);
            return;
        };
        let new = || Served {
            check: watch::Sender::new(check),
            listeners: HashMap::new(),
        };
        let served = self.services.entry(key.clone()).or_insert_with(new);
        served.check.send_replace(check);
        served.reconcile(key, &self.addresses, &self.health, &self.runtime);
    }
}

impl Served {
    fn reconcile(
        &mut self,
        key: &ServiceKey,
        addresses: &[IpAddr],
        health: &Arc<Health>,
        runtime: &Handle,
    ) {
        let check = *self.check.borrow();
        let ips = addresses
            .iter()
            .filter(|&&ip| check.local_ready[Family::of(ip)].is_some());
        let wanted: Vec<_> = ips.map(|&ip| SocketAddr::new(ip, check.port)).collect();
        self.listeners.retain(|address, _| wanted.contains(address));
        for address in wanted {
            self.listeners.entry(address).or_insert_with(|| {
                let purpose = format!("the health check of {key}");
                let (key, check, health) = (key.clone(), self.check.subscribe(), health.clone());
                Listener::start(runtime, purpose, address, None, move |_: &str| {
                    let count = check.borrow().local_ready[Family::of(address.ip())].unwrap_or(0);
                    std::future::ready(answer(&key, count, health.is_live()))
                })
            });
        }
    }
}

fn answer(key: &ServiceKey, local_endpoints: u32, live: bool) -> Reply {
    let body = json!({
        "service": {"namespace": key.namespace.as_str(), "name": key.name.as_str()},
        "localEndpoints": local_endpoints,
        "serviceProxyHealthy": live,
    });
    let mut reply = json_reply(status_of(live && local_endpoints > 0), &body);
    reply.headers_mut().insert(
        "x-load-balancing-endpoint-weight",
        HeaderValue::from(local_endpoints),
    );
    reply
}
