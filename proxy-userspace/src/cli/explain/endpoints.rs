//! The backends that the kernel has for a client, beside the agent's reasons for them.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use proxy_common::hashing;
use proxy_common::service::{AffinityKey, Feature, Frontend, NodeId, Scheduler, Set};
use serde::Serialize;

use crate::admin;
use crate::cli::catalog;
use crate::datapath::{self, Maps};

#[derive(Debug, Serialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub node: String,
    /// The kernel may give it this client's next connection.
    pub used: bool,
    pub reason: Option<String>,
}

/// The one backend of `set` that `client` is tied to, and by what.
pub fn tie(
    maps: &Maps,
    frontend: &Frontend,
    set: &BTreeMap<SocketAddr, NodeId>,
    client: IpAddr,
) -> io::Result<Option<(SocketAddr, &'static str)>> {
    let key = AffinityKey {
        service_port: frontend.service_port,
        client: client.into(),
    };
    let remembered = maps
        .affinity
        .get(&key)?
        .filter(|affinity| frontend.affinity_seconds != 0 && affinity.is_live(datapath::now()))
        .map(|affinity| catalog::address(affinity.backend.endpoint()))
        .filter(|backend| set.contains_key(backend));
    let score = |backend: &SocketAddr| {
        hashing::score(
            hashing::bucket(key.client),
            (backend.ip().into(), backend.port()),
        )
    };
    let hashed = || {
        set.keys()
            .copied()
            .max_by_key(score)
            .filter(|_| frontend.scheduler() == Scheduler::Maglev && !frontend.has(Feature::Split))
    };
    Ok(remembered
        .map(|backend| (backend, "session affinity"))
        .or_else(|| Some((hashed()?, "consistent hashing"))))
}

/// The kernel's word counts. Where the agent's plan differs from it, the reason says so.
pub fn compare(
    in_kernel: &BTreeMap<SocketAddr, NodeId>,
    set: Set,
    planned: Option<&[admin::Endpoint]>,
    tie: Option<(SocketAddr, &str)>,
) -> Vec<Endpoint> {
    let mut rows = BTreeMap::new();
    for (&address, &node) in in_kernel {
        let reason = planned.map(|_| "MISMATCH: in the kernel, but in no EndpointSlice".into());
        let node = catalog::whereabouts(node).into();
        rows.insert(
            address,
            Endpoint {
                address,
                node,
                used: true,
                reason,
            },
        );
    }
    for endpoint in planned.unwrap_or_default() {
        let standing = if set == Set::Local {
            &endpoint.local_set
        } else {
            &endpoint.cluster_set
        };
        let (address, used) = (endpoint.address, in_kernel.contains_key(&endpoint.address));
        let reason = match (standing.is_in, used) {
            (true, false) => format!("MISMATCH: {}, but not in the kernel", standing.reason),
            (false, true) => format!("MISMATCH: {}, but still in the kernel", standing.reason),
            _ => standing.reason.clone(),
        };
        let reason = match &endpoint.target {
            Some(_) if !standing.is_in && used => continue,
            Some(target) => format!("{reason}; by the split {target}"),
            None => reason,
        };
        let node = endpoint.node.clone().unwrap_or_else(|| "unknown".into());
        rows.insert(
            address,
            Endpoint {
                address,
                node,
                used,
                reason: Some(reason),
            },
        );
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    if let Some((backend, cause)) = tie {
        for row in rows
            .iter_mut()
            .filter(|row| row.used && row.address != backend)
        {
            (row.used, row.reason) = (false, Some(format!("{cause} gives this client another")));
        }
    }
    rows.sort_by_key(|row| !row.used);
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Verdict;

    #[test]
    fn each_way_in_which_kernel_and_plan_can_differ_is_named() {
        let address = |port| SocketAddr::from(([10, 0, 0, 1], port));
        let in_kernel = [1, 2, 3].map(|port| (address(port), NodeId::LOCAL)).into();
        let planned = [
            (1, Verdict::Ready),
            (2, Verdict::NotReady),
            (4, Verdict::Ready),
            (5, Verdict::NotReady),
        ]
        .map(|(port, verdict)| admin::Endpoint {
            address: address(port),
            node: None,
            target: None,
            cluster_set: verdict.into(),
            local_set: Verdict::OtherNode.into(),
        });
        let rows = compare(&in_kernel, Set::Cluster, Some(&planned), None);
        let told: Vec<_> = rows
            .iter()
            .map(|row| (row.used, row.reason.as_deref().unwrap()))
            .collect();
        assert_eq!(
            told,
            [
                (true, "ready"),
                (true, "MISMATCH: not ready, but still in the kernel"),
                (true, "MISMATCH: in the kernel, but in no EndpointSlice"),
                (false, "MISMATCH: ready, but not in the kernel"),
                (false, "not ready"),
            ]
        );
    }
}
