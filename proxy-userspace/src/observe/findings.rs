//! Counting the verdicts, and putting each kind of difference into words.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use proxy_common::service::Set;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, socket_address};
use super::history::Claimant;
use super::verdict::Reason;
use crate::metrics::ObservedMetrics;
use crate::model::{Model, ServiceKey};
use crate::plan;

/// Further kinds of difference are counted, but neither logged nor listed.
pub const MOST_DIFFERENCES: usize = 1000;

/// What an observer has found since it started. All of its text is printable.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Observation {
    pub version: String,
    pub node: String,
    /// The resources that it has not listed yet.
    pub awaiting: Vec<String>,
    /// Why kube-proxy's settings can't be read.
    pub kube_proxy_error: Option<String>,
    pub same: u64,
    /// Those of `same` that something other than kube-proxy masqueraded.
    pub masqueraded_by_others: u64,
    pub different: u64,
    /// Connections that look different, and wait in case a change is in flight.
    pub pending: u64,
    pub skipped: BTreeMap<String, u64>,
    pub differences: Vec<Difference>,
}

/// One reason on one Service port, with its first connection.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Difference {
    pub service: Option<String>,
    pub reason: String,
    pub connections: u64,
    pub client: String,
    pub address: SocketAddr,
    pub backend: Option<SocketAddr>,
    pub explanation: String,
}

#[derive(Clone, Copy)]
pub enum Skip {
    /// The observer had only just learnt the cluster's state.
    Settling,
    Overload,
    Annotated,
}

pub struct Findings {
    metrics: ObservedMetrics,
    masqueraded_by_others: u64,
    skipped: BTreeMap<String, u64>,
    differences: BTreeMap<(Option<String>, Reason), Difference>,
}

impl Findings {
    pub fn new(metrics: ObservedMetrics) -> Self {
        Self {
            metrics,
            masqueraded_by_others: 0,
            skipped: BTreeMap::new(),
            differences: BTreeMap::new(),
        }
    }

    pub fn same(&mut self, count: u64, is_masqueraded_by_others: bool) {
        self.metrics.same.inc_by(count);
        self.masqueraded_by_others += count * u64::from(is_masqueraded_by_others);
    }

    pub fn skipped(&mut self, count: u64, why: Skip) {
        let reason = match why {
            Skip::Settling => "settling",
            Skip::Overload => "overload",
            Skip::Annotated => "annotated",
        };
        self.metrics.count_skipped(reason, count);
        *self.skipped.entry(reason.into()).or_default() += count;
    }

    pub fn different(
        &mut self,
        count: u64,
        reason: Reason,
        connection: &Connection,
        claimant: Option<Claimant>,
        model: &Model,
    ) {
        self.metrics.count_different(reason.name(), count);
        let service = claimant.map(|claimant| match &claimant.claim.port_name {
            port if port.as_str().is_empty() => claimant.service.to_string(),
            port => format!("{}:{port}", claimant.service),
        });
        let key = (service.clone(), reason);
        if let Some(known) = self.differences.get_mut(&key) {
            known.connections += count;
        } else if self.differences.len() < MOST_DIFFERENCES {
            let destination = connection.destination;
            let difference = Difference {
                service,
                reason: reason.name().into(),
                connections: count,
                client: connection.client.to_string(),
                address: socket_address((destination.address, destination.port)),
                backend: connection.backend,
                explanation: explain(reason, connection, claimant, model),
            };
            tracing::warn!(
                service = %difference.service.as_deref().unwrap_or("-"),
                reason = reason.name(),
                client = %difference.client,
                address = %difference.address,
                "a difference: {}",
                difference.explanation
            );
            self.differences.insert(key, difference);
        }
    }

    pub fn summary(&self) -> Observation {
        Observation {
            same: self.metrics.same.get(),
            masqueraded_by_others: self.masqueraded_by_others,
            different: self.metrics.different.get(),
            skipped: self.skipped.clone(),
            differences: self.differences.values().cloned().collect(),
            ..Observation::default()
        }
    }
}

fn explain(
    reason: Reason,
    connection: &Connection,
    claimant: Option<Claimant>,
    model: &Model,
) -> String {
    const SETTINGS: &str =
        "Compare the two proxies' masqueradeAll, clusterCIDR and detectLocalMode";
    let source = connection.source;
    match reason {
        Reason::Backend(set) => {
            let why = claimant.and_then(|claimant| why_not_in(set, connection, claimant, model));
            match why {
                Some(why) => format!("kube-proxy's backend is not in our {set} set: {why}"),
                None => "kube-proxy's backend is not an endpoint of the Service. If a rule of yours diverts this address, annotate the Service ebpf-proxy/datapath: conntrack".into(),
            }
        }
        Reason::Masqueraded => {
            format!("we would masquerade the client, and kube-proxy keeps its address. {SETTINGS}")
        }
        Reason::NotMasqueraded if connection.theirs.is_none() => format!(
            "we would keep the client's address, and kube-proxy or the CNI makes it {source}. {SETTINGS}"
        ),
        Reason::NotMasqueraded => format!(
            "we would keep the client's address, and kube-proxy makes it {source}. {SETTINGS}"
        ),
        Reason::SocketPath => format!(
            "kube-proxy makes this pod's address {source}, since it is outside the pod range. The socket path never masquerades: correct clusterCIDR, or use --socket-lb host"
        ),
        Reason::SourceRange => "we would drop it: the client is outside loadBalancerSourceRanges".into(),
        Reason::Refused => format!(
            "we would not serve this address: {}",
            claimant.map_or(String::new(), |claimant| notices(claimant.service, model))
        ),
        Reason::NodePortAddress => {
            "we would not serve NodePorts on this address. Compare the two proxies' mode and nodePortAddresses".into()
        }
        Reason::Conflict => {
            "another Service has the same address and port, and we would give them to that one. Change one of the two".into()
        }
        Reason::NotTranslated => {
            "we would send it to a backend, and kube-proxy leaves it alone. Compare the two proxies' mode and nodePortAddresses".into()
        }
        Reason::UnknownService => {
            "we know no Service with this address and port. The log names any that can't be read".into()
        }
    }
}

fn why_not_in(
    set: Set,
    connection: &Connection,
    claimant: Claimant,
    model: &Model,
) -> Option<plan::Verdict> {
    let (service, slices) = model.get(claimant.service)?;
    let endpoint = plan::explain(service, slices, model.facts())
        .into_iter()
        .filter(|port| port.name == claimant.claim.port_name)
        .flat_map(|port| port.endpoints)
        .find(|endpoint| Some(endpoint.address) == connection.backend)?;
    Some(match set {
        Set::Local => endpoint.local_set,
        _ => endpoint.cluster_set,
    })
}

fn notices(service: &ServiceKey, model: &Model) -> String {
    let notices = plan::plan_of(model, service).unwrap_or_default().notices;
    let lines: Vec<_> = notices.iter().map(ToString::to_string).collect();
    lines.join("; ")
}
