//! Whether a Service fits in the tables, and what is left of one that doesn't.

use proxy_common::service::{BackendKey, Set};

use super::tables::{Tables, slots_from};
use super::{ServiceRows, Writer};
use crate::datapath::Table;

/// A table is too small for a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub table: Table,
    pub needed: usize,
}

impl Writer {
    /// The first table that lacks the capacity for `rows`. They are added before the old ones go.
    pub fn shortfall(&self, rows: &ServiceRows) -> Option<Shortfall> {
        let (tables, ports) = (&self.tables, || rows.ports.iter());
        Table::ALL.into_iter().find_map(|table| {
            let needed = match table {
                Table::Services => tables
                    .services
                    .shortfall_for(ports().flat_map(|port| port.frontends().map(|(key, _)| key))),
                Table::Backends => tables.backends.shortfall(self.new_slots(rows)),
                Table::Members => tables
                    .members
                    .shortfall_for(ports().flat_map(|port| &port.members).map(|(key, _)| *key)),
                Table::Loads => tables
                    .loads
                    .shortfall_for(ports().flat_map(|port| &port.loads).copied()),
                Table::Splits => tables
                    .splits
                    .shortfall_for(ports().flat_map(|port| port.splits()).map(|(key, _)| key)),
                Table::ClusterIps => tables
                    .cluster_ips
                    .shortfall_for(rows.cluster_ips.iter().copied()),
                Table::Names => tables.names.shortfall_for(ports().map(|port| port.id)),
                Table::Ranges => tables
                    .ranges
                    .shortfall_for(ports().flat_map(|port| &port.ranges).copied()),
            };
            Some(Shortfall {
                table,
                needed: needed?,
            })
        })
    }

    /// A table's entries and capacity.
    pub fn usage(&self, table: Table) -> (usize, usize) {
        self.tables
            .usage(table.name())
            .expect("each table has a cache")
    }

    /// Each table that is seven eighths full, with its number of entries.
    pub fn nearly_full(&self) -> impl Iterator<Item = (Table, usize)> {
        Table::ALL.into_iter().filter_map(|table| {
            let (entries, capacity) = self.usage(table);
            (entries > capacity / 8 * 7).then_some((table, entries))
        })
    }

    fn new_slots(&self, rows: &ServiceRows) -> usize {
        let mut new = 0;
        for port in &rows.ports {
            for (set, slots) in port.sets() {
                if !slots.backends.is_empty() {
                    new += slots.backends.len().saturating_sub(self.slots_held(set));
                }
            }
        }
        new
    }

    /// One past the last slot of a set.
    pub(super) fn slots_held(&self, set: BackendKey) -> usize {
        self.tables
            .backends
            .range(slots_from(set, 0))
            .next_back()
            .map_or(0, |(key, _)| key.slot as usize + 1)
    }

    /// Cuts `rows` down to the frontends and slots that the Service already has.
    /// So one that can't grow still sheds the backends that have gone.
    pub fn trim(&self, rows: &mut ServiceRows) {
        rows.ports.retain(|port| self.claims.has_port(port.id));
        rows.cluster_ips
            .retain(|ip| self.tables.cluster_ips.get(ip).is_some());
        let Tables { members, loads, .. } = &self.tables;
        let ports = || rows.ports.iter();
        let members_fit = members
            .shortfall(ports().map(|port| port.members.len()).sum())
            .is_none();
        let loads_fit = loads
            .shortfall(ports().map(|port| port.loads.len()).sum())
            .is_none();
        for port in &mut rows.ports {
            port.members
                .retain(|(key, _)| members_fit || members.get(key).is_some());
            port.loads
                .retain(|key| loads_fit || loads.get(key).is_some());
            port.retain_frontends(|key| self.tables.services.get(key).is_some());
            if (self
                .tables
                .splits
                .shortfall_for(port.splits().map(|(key, _)| key)))
            .is_some()
            {
                port.branches.truncate(1);
            }
            for (number, branch) in (0..).zip(&mut port.branches) {
                for (set, slots) in Set::ALL.iter().zip(&mut branch.sets) {
                    let set = BackendKey::new(port.id, *set, 0).in_branch(number);
                    slots.backends.truncate(self.slots_held(set));
                }
            }
        }
    }
}
