//! What is wrong with a frontend, in one sentence, from its state and what this node has seen.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use proxy_common::counters::Reply;
use proxy_common::net::UDP;
use proxy_common::outlier::Scope;
use proxy_common::report::Outcome;
use proxy_common::service::{Frontend, FrontendKind, Set};
use proxy_common::time::SECOND;
use serde::Serialize;

use crate::cli::catalog::{self, Port};
use crate::cli::ejections::Terms;
use crate::cli::output::some_of;
use crate::cli::pods::Pods;
use crate::datapath::{self, Maps, counters};

/// For how long a dropped client is held against the Service.
const DROP_MEMORY: u32 = 60 * SECOND;
/// One lost packet says nothing of a backend.
const FEWEST_FAILURES: u64 = 3;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    kind: &'static str,
    pub text: String,
}

fn found(kind: &'static str, text: String) -> Option<Diagnosis> {
    Some(Diagnosis { kind, text })
}

pub struct Patient<'a> {
    pub port: &'a Port,
    pub frontend: &'a Frontend,
    /// The set that the policy gives the client.
    pub set: Set,
    pub client: Option<IpAddr>,
    pub is_admitted: bool,
    /// How many endpoints its slices list, if the agent says.
    pub listed: Option<usize>,
}

struct Backend {
    address: SocketAddr,
    /// Its pod, or else its address.
    name: String,
    node: Option<String>,
    latest: Option<Reply>,
    failures: u64,
    ejection: Option<Terms>,
    is_on_ejected_node: bool,
}

impl Backend {
    fn is_silent(&self) -> bool {
        matches!(self.latest, Some(Reply::Silent | Reply::Unreachable))
    }

    fn symptom(&self) -> &'static str {
        match self.latest {
            Some(Reply::Refused) => "refuses connections",
            Some(Reply::Unreachable) => "can't be reached",
            Some(Reply::Silent) => "times out",
            _ => "keeps failing",
        }
    }
}

impl Patient<'_> {
    pub fn diagnose(&self, maps: &Maps, pods: &Pods) -> io::Result<Option<Diagnosis>> {
        if let Some(client) = self.client.filter(|_| !self.is_admitted) {
            return Ok(source_range(client));
        }
        let backends = self.backends(maps, pods)?;
        if backends.is_empty() {
            return Ok(self.without_backends());
        }
        Ok(of_backends(&backends).or(self.of_drops(maps)?))
    }

    fn backends(&self, maps: &Maps, pods: &Pods) -> io::Result<Vec<Backend>> {
        let (port, mut backends) = (self.port, Vec::new());
        let avoids_nodes = catalog::failover_holds(maps)?;
        for (address, node) in catalog::backends(maps, self.frontend, self.set)? {
            let (key, pod) = (
                catalog::member(port.id, address),
                pods.get(&port.label, address.ip()),
            );
            let counters = counters::of_backend(maps, key, port.protocol == UDP)?;
            let ejection = (maps.ejections.get(&key)?)
                .filter(|ejection| ejection.scope_at(datapath::now()) != Scope::Nobody);
            backends.push(Backend {
                address,
                name: (pod.and_then(|pod| pod.name.clone())).unwrap_or_else(|| address.to_string()),
                node: pod.and_then(|pod| pod.node.clone()),
                latest: counters.map(|counters| counters.latest()),
                failures: counters.map_or(0, |counters| counters.replies[1..].iter().sum()),
                ejection: ejection.as_ref().map(Terms::of),
                is_on_ejected_node: avoids_nodes && maps.ejected.get(&node)?.is_some(),
            });
        }
        Ok(backends)
    }

    fn without_backends(&self) -> Option<Diagnosis> {
        let text = match self.listed {
            _ if self.frontend.has_endpoints != 0 => return self.no_local_pod(),
            Some(0) => {
                "The Service has no endpoint: its selector matches no running pod, or no pod has the port that targetPort names."
            }
            Some(_) => {
                "None of the Service's endpoints is ready: look at its pods and their readiness probes."
            }
            None => "The Service has no ready endpoint.",
        };
        found("no_ready_endpoint", text.into())
    }

    fn no_local_pod(&self) -> Option<Diagnosis> {
        let side = match self.frontend.kind() {
            FrontendKind::ClusterIp => "internal",
            _ => "external",
        };
        let text = format!(
            "The {side}TrafficPolicy is Local and this node has no ready pod of the Service, so connections are dropped here."
        );
        found("no_local_pod", text).filter(|_| self.frontend.local_policy != 0)
    }

    /// With no client named, others that were dropped lately count too.
    fn of_drops(&self, maps: &Maps) -> io::Result<Option<Diagnosis>> {
        let Some(counters) = maps.port_counters.get(&self.port.id)?.filter(|counters| {
            let until = counters.dropped_at.plus(DROP_MEMORY);
            self.client.is_none() && datapath::now().is_before(until, DROP_MEMORY + SECOND)
        }) else {
            return Ok(None);
        };
        let range =
            proxy_common::service::RangeKey::new(self.port.id, counters.dropped_client, 128);
        Ok(match Outcome::from_code(counters.drop_outcome as u8) {
            Outcome::SourceRange
                if self.frontend.restricted != 0 && maps.ranges.get(&range)?.is_none() =>
            {
                source_range(counters.dropped_client.into())
            }
            Outcome::NoLocalEndpoints if self.frontend.local_backends == 0 => self.no_local_pod(),
            _ => None,
        })
    }
}

fn source_range(client: IpAddr) -> Option<Diagnosis> {
    let text = format!(
        "Connections from {client} are dropped, since loadBalancerSourceRanges doesn't include it."
    );
    found("source_range", text)
}

fn of_backends(backends: &[Backend]) -> Option<Diagnosis> {
    let tried = Vec::from_iter(backends.iter().filter(|backend| backend.latest.is_some()));
    let is_enough = tried.len() >= backends.len().min(2);
    let every = match tried.len() == backends.len() {
        true => "Every backend",
        false => "Every backend that was tried",
    };
    if is_enough
        && tried
            .iter()
            .all(|backend| backend.latest == Some(Reply::Refused))
    {
        let ports = some_of(BTreeSet::from_iter(
            tried.iter().map(|backend| backend.address.port()),
        ));
        let text = format!(
            "{every} refuses connections to port {ports}, so targetPort is probably wrong, or the pods listen only on localhost."
        );
        return found("all_refuse", text);
    }
    let ejected_nodes = backends.iter().filter(|backend| backend.is_on_ejected_node);
    let ejected_nodes = BTreeSet::from_iter(
        ejected_nodes.map(|backend| backend.node.as_deref().unwrap_or("another node")),
    );
    if !ejected_nodes.is_empty() {
        let text = format!(
            "The backends on {} time out and their node doesn't answer, so it is ejected.",
            some_of(ejected_nodes)
        );
        return found("node_times_out", text);
    }
    if is_enough && tried.iter().all(|backend| backend.is_silent()) {
        let text = format!(
            "{every} times out or can't be reached, so a NetworkPolicy or a firewall probably blocks the clients."
        );
        return found("all_time_out", text);
    }
    of_nodes(&tried).or_else(|| of_single_backends(backends))
}

/// One silent pod is no evidence against its node.
fn of_nodes(tried: &[&Backend]) -> Option<Diagnosis> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for backend in tried {
        if let Some(node) = &backend.node {
            nodes.entry(node).or_default().push(backend.is_silent());
        }
    }
    nodes.retain(|_, silent| silent.len() > 1 && !silent.contains(&false));
    let text = format!(
        "The backends on {} time out while others answer: look at that node, and at the network to it.",
        some_of(nodes.keys())
    );
    found("node_times_out", text).filter(|_| !nodes.is_empty())
}

fn of_single_backends(backends: &[Backend]) -> Option<Diagnosis> {
    let ejected = backends
        .iter()
        .find_map(|backend| Some((backend, backend.ejection.as_ref()?)));
    if let Some((backend, terms)) = ejected {
        let text = format!(
            "The backend {} {}, so it is ejected {terms}.",
            backend.name,
            backend.symptom()
        );
        return found("ejection", text);
    }
    let failing = backends.iter().find(|backend| {
        backend.latest != Some(Reply::Accepted) && backend.failures >= FEWEST_FAILURES
    })?;
    found(
        "backend_fails",
        format!(
            "The backend {} {}, although it is listed as ready.",
            failing.name,
            failing.symptom()
        ),
    )
}
