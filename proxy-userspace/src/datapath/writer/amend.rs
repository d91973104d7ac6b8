//! Writing an [`Amendment`], in the same order as a whole Service.

use std::collections::BTreeSet;
use std::io;

use proxy_common::service::{Backend, BackendKey, Frontend, Set};

use super::rows::PortRows;
use super::tables::slots_from;
use super::{Departure, ServiceRows, Writer};
use crate::model::ServiceKey;
use crate::plan::Amendment;

impl Writer {
    /// The maps must hold the Service's last plan. Returns false, having written nothing, if it
    /// has to be written whole.
    pub fn amend(&mut self, key: &ServiceKey, amendment: &Amendment) -> io::Result<bool> {
        let [before, after] =
            [&amendment.before, &amendment.after].map(|plan| ServiceRows::new(key, plan, None));
        let total = |count: fn(&PortRows) -> usize| after.ports.iter().map(count).sum();
        let tables = &self.tables;
        let fits = (tables
            .backends
            .shortfall(total(|port| cluster_set(port).len())))
        .or(tables.members.shortfall(total(|port| port.members.len())))
        .or(tables.loads.shortfall(total(|port| port.loads.len())))
        .is_none();
        // A digest and a ramp each depend on the whole set.
        if !fits || (after.ports.iter()).any(|port| port.is_hashed || port.slow_start.is_some()) {
            return Ok(false);
        }
        for (before, after) in before.ports.iter().zip(&after.ports) {
            self.amend_port(key, before, after)?;
        }
        Ok(true)
    }

    fn amend_port(
        &mut self,
        key: &ServiceKey,
        before: &PortRows,
        after: &PortRows,
    ) -> io::Result<()> {
        let (old, new) = (cluster_set(before), cluster_set(after));
        if old == new && before.members == after.members && before.loads == after.loads {
            return Ok(());
        }
        self.write_members(after)?;

        let set = BackendKey::new(after.id, Set::Cluster, 0);
        let (gone, mut added) = (&old - &new, new.difference(&old).copied());
        let held = self.tables.backends.range(slots_from(set, 0));
        let holes = held.filter(|(_, backend)| gone.iter().any(|one| one == *backend));
        let mut holes = BTreeSet::from_iter(holes.map(|(key, _)| key.slot).take(gone.len()));
        let mut count = self.slots_held(set) as u32;
        for backend in gone.iter().filter(|one| !after.has_backend(one.endpoint())) {
            self.departures.push(Departure {
                service: Some(key.clone()),
                service_port: after.id,
                backend: *backend,
            });
        }
        while let Some(slot) = holes.pop_first() {
            let filler = added.next().or_else(|| {
                // The set shrinks, and its last backend that stays moves into the hole.
                count -= 1;
                while holes.remove(&count) {
                    count -= 1;
                }
                let last = self.tables.backends.get(&BackendKey { slot: count, ..set });
                last.copied().filter(|_| slot < count)
            });
            if let Some(backend) = filler {
                self.tables
                    .backends
                    .put(BackendKey { slot, ..set }, backend)?;
            }
        }
        for backend in added {
            (self.tables.backends).put(BackendKey { slot: count, ..set }, backend)?;
            count += 1;
        }

        let frontends = self
            .claims
            .of_port(after.id)
            .into_iter()
            .map(|(key, frontend)| {
                let cluster_backends = count;
                (
                    key,
                    Frontend {
                        cluster_backends,
                        ..frontend
                    },
                )
            });
        let keys = self.claims.replace(after.id, frontends);
        self.write_frontends(keys)?;
        self.claims.settle(after.id);

        let tables = &mut self.tables;
        tables.backends.retain(slots_from(set, count), |_| false)?;
        for (member, _) in &before.members {
            if after
                .members
                .binary_search_by_key(member, |(key, _)| *key)
                .is_err()
            {
                tables.members.remove(member)?;
            }
        }
        (before
            .loads
            .iter()
            .filter(|load| after.loads.binary_search(load).is_err()))
        .try_for_each(|load| tables.loads.remove(load).map(drop))
    }
}

fn cluster_set(port: &PortRows) -> BTreeSet<Backend> {
    BTreeSet::from_iter(
        port.branches[0].sets[Set::Cluster as usize]
            .backends
            .iter()
            .copied(),
    )
}
