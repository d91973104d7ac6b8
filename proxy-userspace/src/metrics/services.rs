//! The series of each Service port. There can be hundreds of thousands, so they are written
//! straight out as text.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use proxy_common::counters::{Ending, HANDSHAKE_BOUNDS, PortCounters};

use crate::model::Printable;

#[derive(Clone, Debug)]
pub struct ServiceStats {
    pub ports: BTreeMap<PortLabels, PortStats>,
    /// Conntrack could be read.
    pub knows_open: bool,
    /// Connections that are in no series, by reason.
    pub uncounted: [(&'static str, u64); 2],
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortLabels(String);

impl PortLabels {
    /// `number` stands for a port that has no name.
    pub fn new([namespace, service, port]: [&str; 3], number: u16) -> Self {
        let number = number.to_string();
        let port = if port.is_empty() { &number } else { port };
        let escape = |text| {
            Printable(text)
                .to_string()
                .replace('\\', r"\\")
                .replace('"', "\\\"")
        };
        let [namespace, port, service] = [namespace, port, service].map(escape);
        Self(format!(
            r#"namespace="{namespace}",port="{port}",service="{service}""#
        ))
    }
}

#[derive(Clone, Debug, Default)]
pub struct PortStats {
    counters: PortCounters,
    pub open: u64,
    pub ejected_backends: u64,
}

impl PortStats {
    pub fn of(counters: PortCounters) -> Self {
        Self {
            counters,
            ..Self::default()
        }
    }

    /// For the same port in another family.
    pub fn add(&mut self, other: &Self) {
        let (own, theirs) = (&mut self.counters, &other.counters);
        let counts = own.endings.iter_mut().chain(&mut own.handshakes);
        let more = theirs.endings.iter().chain(&theirs.handshakes);
        counts.zip(more).for_each(|(count, more)| *count += more);
        own.retries += theirs.retries;
        own.handshake_micros += theirs.handshake_micros;
        self.open += other.open;
        self.ejected_backends += other.ejected_backends;
    }
}

fn begin(out: &mut String, name: &str, kind: &str, help: &str) -> Result<String, fmt::Error> {
    let name = format!("ebpf_proxy_service_{name}");
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
    Ok(name)
}

impl ServiceStats {
    pub(super) fn write(&self, out: &mut String) -> fmt::Result {
        let help = "Connections to a Service that are in none of its series.";
        let name = begin(out, "uncounted_connections_total", "counter", help)?;
        for (reason, count) in self.uncounted {
            writeln!(out, r#"{name}{{reason="{reason}"}} {count}"#)?;
        }
        let help = "Connections that clients made through this node, by how they ended up.";
        let name = begin(out, "connections_total", "counter", help)?;
        for (PortLabels(labels), port) in &self.ports {
            for (result, count) in Ending::ALL.iter().zip(port.counters.endings) {
                writeln!(out, r#"{name}{{{labels},result="{result}"}} {count}"#)?;
            }
        }
        let mut simple = |name, kind, help, value: fn(&PortStats) -> u64| {
            let name = begin(out, name, kind, help)?;
            (self.ports.iter()).try_for_each(|(labels, port)| {
                writeln!(out, "{name}{{{}}} {}", labels.0, value(port))
            })
        };
        let help = "Failed TCP handshakes that were tried on another backend.";
        simple("retries_total", "counter", help, |port| {
            port.counters.retries
        })?;
        let help = "Backends that are ejected now, for one client or for all.";
        simple("ejected_backends", "gauge", help, |port| {
            port.ejected_backends
        })?;
        if self.knows_open {
            let help = "Open connections and live UDP flows.";
            simple("open_connections", "gauge", help, |port| port.open)?;
        }
        self.write_handshakes(out)
    }

    fn write_handshakes(&self, out: &mut String) -> fmt::Result {
        let help = "Time from a connection's first SYN to its SYN-ACK, with its retries.";
        let name = begin(out, "handshake_seconds", "histogram", help)?;
        let bounds = HANDSHAKE_BOUNDS.map(|micros| (f64::from(micros) / 1e6).to_string());
        for (PortLabels(labels), PortStats { counters, .. }) in &self.ports {
            if counters.handshakes.iter().all(|count| *count == 0) {
                continue;
            }
            let (bounds, mut total) = (bounds.iter().map(String::as_str).chain(["+Inf"]), 0);
            for (bound, count) in bounds.zip(counters.handshakes) {
                total += count;
                writeln!(out, r#"{name}_bucket{{{labels},le="{bound}"}} {total}"#)?;
            }
            let seconds = counters.handshake_micros as f64 / 1e6;
            writeln!(
                out,
                "{name}_sum{{{labels}}} {seconds}\n{name}_count{{{labels}}} {total}"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_label() {
        let PortLabels(labels) = PortLabels::new(["a\"} 1\n", "b\\", ""], 80);
        assert_eq!(labels, r#"namespace="a\"} 1\\n",port="80",service="b\\""#);
    }
}
