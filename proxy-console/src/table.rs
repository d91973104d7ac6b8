//! The cells of `top`'s two tables.

use crate::sample::{Backend, Service};

pub const SERVICE_HEADINGS: [&str; 9] = [
    "SERVICE",
    "PROTO",
    "CONN/S",
    "REFUSED",
    "TIMEOUT",
    "DROPPED",
    "RETRIES",
    "OPEN",
    "HANDSHAKE",
];
pub const BACKEND_HEADINGS: [&str; 9] = [
    "BACKEND",
    "POD",
    "NODE",
    "TRIES/S",
    "REFUSED",
    "TIMEOUT",
    "OPEN",
    "HANDSHAKE",
    "STATE",
];

fn rate(rate: f64) -> String {
    let decimals = usize::from(rate > 0.0 && rate < 10.0);
    format!("{rate:.decimals$}")
}

fn time(millis: Option<f64>) -> String {
    millis.map_or("-".into(), |millis| format!("{millis:.2} ms"))
}

pub fn service_cells(
    Service {
        service,
        protocol,
        traffic,
        ..
    }: &Service,
) -> [String; 9] {
    [
        service.clone(),
        protocol.clone(),
        rate(traffic.rate()),
        rate(traffic.refused),
        rate(traffic.timeout),
        rate(traffic.dropped),
        rate(traffic.retries),
        traffic.open.to_string(),
        time(traffic.handshake_ms),
    ]
}

pub fn backend_cells(backend @ Backend { traffic, .. }: &Backend) -> [String; 9] {
    let name = |name: &Option<String>| name.as_deref().unwrap_or("-").to_owned();
    [
        backend.address.to_string(),
        name(&backend.pod),
        name(&backend.node),
        rate(traffic.rate()),
        rate(traffic.refused),
        rate(traffic.timeout),
        traffic.open.to_string(),
        time(traffic.handshake_ms),
        if backend.ejected { "ejected" } else { "-" }.into(),
    ]
}
