//! One interval of a node's connections, as `top -o json` prints it. Rates are per second.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::options::Order;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Sample {
    pub time: String,
    /// `None` if no agent is running.
    pub node: Option<String>,
    pub seconds: f64,
    pub services: Vec<Service>,
}

/// One port of a Service, in both families.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Service {
    pub service: String,
    pub protocol: String,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub backends: Vec<Backend>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Backend {
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<String>,
    pub ejected: bool,
    /// Of attempts on this backend, some of which another backend then served.
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Traffic {
    pub ok: f64,
    pub refused: f64,
    pub timeout: f64,
    pub dropped: f64,
    pub retries: f64,
    /// A count, not a rate.
    pub open: u64,
    /// The mean.
    pub handshake_ms: Option<f64>,
}

impl Traffic {
    pub fn failures(&self) -> f64 {
        self.refused + self.timeout + self.dropped
    }

    pub fn rate(&self) -> f64 {
        self.ok + self.failures()
    }

    pub fn add(&mut self, other: &Self) {
        self.handshake_ms = match (self.handshake_ms, other.handshake_ms) {
            (Some(own), Some(theirs)) if self.ok + other.ok > 0.0 => {
                Some((own * self.ok + theirs * other.ok) / (self.ok + other.ok))
            }
            (own, theirs) => own.or(theirs),
        };
        self.ok += other.ok;
        self.refused += other.refused;
        self.timeout += other.timeout;
        self.dropped += other.dropped;
        self.retries += other.retries;
        self.open += other.open;
    }

    fn rank(&self, order: Order) -> f64 {
        match order {
            Order::Rate => self.rate(),
            Order::Failures => self.failures(),
            Order::Handshake => self.handshake_ms.unwrap_or_default(),
        }
    }
}

/// Adds up the rows that stand for the same port, and puts the highest in `order` first.
pub fn merge<'a>(rows: impl IntoIterator<Item = &'a Service>, order: Order) -> Vec<Service> {
    let mut ports = BTreeMap::<_, (Traffic, BTreeMap<_, Backend>)>::new();
    for row in rows {
        let (traffic, backends) = ports.entry((&row.service, &row.protocol)).or_default();
        traffic.add(&row.traffic);
        for backend in &row.backends {
            let add = |known: &mut Backend| {
                known.traffic.add(&backend.traffic);
                known.ejected |= backend.ejected;
            };
            (backends.entry(backend.address).and_modify(add)).or_insert_with(|| backend.clone());
        }
    }
    let compare = |a: &Traffic, b: &Traffic| b.rank(order).total_cmp(&a.rank(order));
    let mut merged = Vec::new();
    for ((service, protocol), (traffic, backends)) in ports {
        let mut backends = Vec::from_iter(backends.into_values());
        backends.sort_by(|a, b| compare(&a.traffic, &b.traffic));
        merged.push(Service {
            service: service.clone(),
            protocol: protocol.clone(),
            traffic,
            backends,
        });
    }
    merged.sort_by(|a, b| compare(&a.traffic, &b.traffic));
    merged
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn row(name: &str, ok: f64, refused: f64, handshake_ms: f64) -> Service {
        let traffic = Traffic {
            ok,
            refused,
            open: 1,
            handshake_ms: Some(handshake_ms),
            ..Traffic::default()
        };
        Service {
            service: name.into(),
            protocol: "TCP".into(),
            traffic,
            backends: vec![Backend {
                address: ([10, 0, 0, 1], 80).into(),
                pod: Some(format!("pod-of-{name}")),
                node: None,
                ejected: refused > 0.0,
                traffic,
            }],
        }
    }

    #[test]
    fn nodes_add_up_and_their_handshakes_are_weighed_by_rate() {
        let rows = [
            row("a", 30.0, 0.0, 1.0),
            row("b", 1.0, 5.0, 1.5),
            row("a", 10.0, 2.0, 5.0),
            row("c", 1.0, 0.0, 9.0),
        ];
        let merged = merge(&rows, Order::Rate);
        let mut expected = row("a", 40.0, 2.0, 2.0);
        (expected.traffic.open, expected.backends[0].traffic.open) = (2, 2);
        assert_eq!(merged[0], expected);
        let names = |order| String::from_iter(merge(&rows, order).into_iter().map(|it| it.service));
        let orders = [Order::Rate, Order::Failures, Order::Handshake];
        assert_eq!(orders.map(names), ["abc", "bac", "cab"]);
    }
}
