//! Records for tests, written briefly.

use super::*;

/// The facts of node `here` in zone `a`.
pub fn facts() -> NodeFacts {
    NodeFacts {
        zone: Some("a".into()),
        ..NodeFacts::new("here")
    }
}

pub fn list<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> Box<[T]> {
    text.split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect()
}

/// A Service at 10.96.0.1 with the TCP port `http`, 80.
pub fn service() -> Service {
    Service {
        cluster_ips: PerFamily::first_of(list("10.96.0.1")),
        ports: [ServicePort {
            name: "http".into(),
            protocol: Protocol::Tcp,
            port: 80,
            node_port: None,
        }]
        .into(),
        ..Service::default()
    }
}

/// A slice for port `http` from, say, `"1 @here, 2 @far draining zone=a"`: each endpoint's last
/// octet, node, state and hints.
pub fn slice(name: &str, endpoints: &str) -> Slice {
    Slice {
        name: name.into(),
        family: Family::V4,
        ports: [SlicePort {
            name: "http".into(),
            protocol: Protocol::Tcp,
            port: 8080,
        }]
        .into(),
        endpoints: endpoints.split_terminator(',').map(endpoint).collect(),
    }
}

fn endpoint(text: &str) -> Endpoint {
    let mut words = text.split_whitespace();
    let ip = [10, 0, 0, words.next().unwrap().parse().unwrap()].into();
    let mut e = Endpoint {
        ip,
        node: None,
        ready: true,
        serving: true,
        terminating: false,
        pod: None,
        hints: None,
    };
    for word in words {
        match word.split_once(['@', '=']).unwrap_or((word, "")) {
            ("", node) => e.node = Some(node.into()),
            ("zone", zone) => e.hints.get_or_insert_default().zones = [zone.into()].into(),
            ("node", node) => e.hints.get_or_insert_default().nodes = [node.into()].into(),
            ("unready", _) => e.ready = false,
            ("terminating", _) => e.terminating = true,
            ("draining", _) => (e.ready, e.terminating) = (false, true),
            ("down", _) => (e.ready, e.serving) = (false, false),
            _ => panic!("unknown word {word}"),
        }
    }
    e
}
