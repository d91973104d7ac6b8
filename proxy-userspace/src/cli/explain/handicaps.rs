//! The backends that a client gets less of, because they keep failing or are new.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use proxy_common::outlier::{FULL_WEIGHT, Scope};
use proxy_common::service::{Frontend, NodeId};

use super::endpoints::Endpoint;
use crate::cli::catalog;
use crate::cli::ejections::Terms;
use crate::datapath::{self, Maps};

/// What there is to say of each such backend, and whether the client is kept from it.
pub struct Handicaps(BTreeMap<SocketAddr, (String, bool)>);

impl Handicaps {
    pub fn read(
        maps: &Maps,
        frontend: &Frontend,
        set: &BTreeMap<SocketAddr, NodeId>,
        client: Option<IpAddr>,
        is_seen_as_node: bool,
    ) -> io::Result<Self> {
        let (mut found, now) = (BTreeMap::new(), datapath::now());
        let client = client.map(Into::into).unwrap_or_default();
        for backend in set.keys() {
            let key = catalog::member(frontend.service_port, *backend);
            let ejection = maps
                .ejections
                .get(&key)?
                .filter(|it| it.scope_at(now) != Scope::Nobody);
            let weight = maps
                .ramps
                .get(&key)?
                .map_or(FULL_WEIGHT, |ramp| ramp.weight(now));
            if let Some(ejection) = ejection {
                let text = format!("it keeps failing: ejected {}", Terms::of(&ejection));
                found.insert(
                    *backend,
                    (text, ejection.applies_to(client, is_seen_as_node, now)),
                );
            } else if weight < FULL_WEIGHT {
                let text = format!(
                    "slow start, at {}% of its share",
                    weight * 100 / FULL_WEIGHT
                );
                found.insert(*backend, (text, false));
            }
        }
        let mut handicaps = Self(found);
        // The programs never leave a client without a backend.
        if set.keys().all(|backend| handicaps.excludes(backend)) {
            handicaps
                .0
                .values_mut()
                .for_each(|(_, excludes)| *excludes = false);
        }
        Ok(handicaps)
    }

    pub fn excludes(&self, backend: &SocketAddr) -> bool {
        self.0.get(backend).is_some_and(|(_, excludes)| *excludes)
    }

    pub fn add_to(&self, rows: &mut [Endpoint]) {
        for row in &mut *rows {
            if let Some((text, excludes)) = self.0.get(&row.address) {
                let earlier = row.reason.take().filter(|_| !excludes);
                row.reason =
                    Some(earlier.map_or(text.clone(), |earlier| format!("{earlier}; {text}")));
                row.used &= !excludes;
            }
        }
        rows.sort_by_key(|row| !row.used);
    }
}
