//! The only writer of the Service maps: it brings them to match each plan.
//!
//! After any single write, a new connection gets a backend of the old set or of
//! the new one. That follows from the order within a Service:
//!
//! 1. Add what its frontends will lead to. A slot is only ever overwritten with
//!    a backend of the new set.
//! 2. Write its frontends, which hold the slot counts.
//! 3. Remove what no frontend leads to any more.
//!
//! Every step compares against what the kernel holds, so it can be repeated
//! after an error, and picked up by the next agent after a crash.

mod amend;
mod audit;
mod cache;
mod capacity;
mod claims;
mod forecast;
mod ramps;
mod rows;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use proxy_common::hashing;
use proxy_common::net::{Ip, UDP};
use proxy_common::prefilter::FilterBit;
use proxy_common::service::{
    Backend, BackendKey, ClusterIp, Frontend, FrontendKey, Load, ServicePortId, Set,
};
use smallvec::SmallVec;

pub use audit::{Audited, Checksums};
pub use cache::{Cache, Store};
pub use capacity::Shortfall;
pub use forecast::Forecast;
pub use rows::{frontend_row, node_id, service_port_id};
pub use tables::Tables;

use self::cache::{UnpaddedName, Value};
use self::claims::Claims;
use self::rows::PortRows;
use self::tables::{
    backend_bit, branches_from, frontend_bit, member_bit, members_of, service_range_bits,
    slots_from,
};
use crate::model::ServiceKey;
use crate::plan::ServicePlan;

/// A Service, as the entries that it comes to.
pub struct ServiceRows {
    ports: Vec<PortRows>,
    cluster_ips: Vec<Ip>,
}

impl ServiceRows {
    /// `failover` is the same Service's plan with the ejected nodes left out.
    pub fn new(key: &ServiceKey, plan: &ServicePlan, failover: Option<&ServicePlan>) -> Self {
        let port = |(index, port)| {
            PortRows::new(
                key,
                port,
                failover.and_then(|failover| failover.ports.get(index)),
            )
        };
        Self {
            ports: plan.ports.iter().enumerate().map(port).collect(),
            cluster_ips: plan.cluster_ips.iter().map(|ip| (*ip).into()).collect(),
        }
    }
}

/// What a Service has, or may have, in the kernel.
#[derive(Default)]
struct Holdings {
    ports: SmallVec<[ServicePortId; 2]>,
    cluster_ips: SmallVec<[Ip; 1]>,
}

/// A backend that has left every set of a port.
#[derive(Clone, Debug)]
pub struct Departure {
    /// `None` if it was deleted while no agent ran.
    pub service: Option<ServiceKey>,
    pub service_port: ServicePortId,
    pub backend: Backend,
}

pub struct Writer {
    pub tables: Tables,
    claims: Claims,
    holdings: HashMap<ServiceKey, Holdings>,
    /// How many Services have each ClusterIP: two, while one hands it to another.
    cluster_ip_holders: HashMap<Ip, u32>,
    /// The ClusterIPs of other proxies' Services.
    foreign_ips: BTreeSet<Ip>,
    /// The UDP frontends whose flows may have lost their backend.
    changed_udp: HashSet<FrontendKey>,
    departures: Vec<Departure>,
    /// How many bits the prefilter had when it was last tidied.
    tidied_bits: u32,
}

impl Writer {
    /// Whatever the tables hold keeps serving until it is replaced or pruned.
    pub fn new(tables: Tables) -> Self {
        let mut claims = Claims::default();
        tables
            .services
            .iter()
            .for_each(|(key, frontend)| claims.adopt(*key, *frontend));
        let foreign_ips = tables
            .cluster_ips
            .iter()
            .filter(|(_, entry)| entry.foreign != 0)
            .map(|(ip, _)| *ip)
            .collect();
        Self {
            tables,
            claims,
            holdings: HashMap::new(),
            cluster_ip_holders: HashMap::new(),
            foreign_ips,
            changed_udp: HashSet::new(),
            departures: Vec::new(),
            tidied_bits: 0,
        }
    }

    /// The UDP frontends that have been written or removed since the last call.
    pub fn take_changed_udp(&mut self) -> HashSet<FrontendKey> {
        std::mem::take(&mut self.changed_udp)
    }

    /// The backends that have left since the last call. One may come more than once.
    pub fn take_departures(&mut self) -> Vec<Departure> {
        std::mem::take(&mut self.departures)
    }

    /// The distinct backends that a port has, but for its failover sets.
    pub fn backends_of(&self, id: ServicePortId) -> BTreeSet<Backend> {
        let slots = self.tables.backends.range(branches_from(id, 0));
        let usual = slots.filter(|(key, _)| key.in_branch(0).set != Set::Failover as u32);
        usual.map(|(_, backend)| *backend).collect()
    }

    /// As `namespace/name:port`, or empty.
    pub fn name_of(&self, id: ServicePortId) -> &str {
        self.tables.names.get(&id).map_or("", UnpaddedName::as_str)
    }

    /// Makes its own records take less memory. It writes nothing.
    pub fn pack(&mut self) {
        if self.tables.pack() {
            self.claims.pack();
        }
    }

    /// Clears the prefilter's stale bits once they could matter, since that reads every table.
    pub fn tidy_prefilter_if_due(&mut self) -> io::Result<()> {
        /// Each thousand lets 0.2% more of other traffic past the prefilter.
        const MOST_STALE_BITS: u32 = 1000;
        if self.tables.prefilter_bits() > self.tidied_bits + MOST_STALE_BITS {
            self.tidy_prefilter()?;
        }
        Ok(())
    }

    fn tidy_prefilter(&mut self) -> io::Result<()> {
        self.tables.tidy_prefilter()?;
        self.tidied_bits = self.tables.prefilter_bits();
        Ok(())
    }

    /// Writes a Service, which must fit.
    pub fn write(&mut self, key: &ServiceKey, rows: &ServiceRows) -> io::Result<()> {
        let mut held = self.holdings.remove(key).unwrap_or_default();
        let earlier = self.departures.len();
        let result = self.write_over(&mut held, rows);
        for departure in &mut self.departures[earlier..] {
            departure.service = Some(key.clone());
        }
        if !held.ports.is_empty() || !held.cluster_ips.is_empty() {
            held.ports.shrink_to_fit();
            held.cluster_ips.shrink_to_fit();
            self.holdings.insert(key.clone(), held);
        }
        result
    }

    pub fn remove(&mut self, key: &ServiceKey) -> io::Result<()> {
        self.write(
            key,
            &ServiceRows {
                ports: Vec::new(),
                cluster_ips: Vec::new(),
            },
        )
    }

    fn write_over(&mut self, held: &mut Holdings, rows: &ServiceRows) -> io::Result<()> {
        for port in &rows.ports {
            if !held.ports.contains(&port.id) {
                held.ports.push(port.id);
            }
            self.retire_hash_table(port)?;
            self.write_backing(port)?;
        }
        // An address refuses undefined ports only while its defined ones are there.
        while let Some(at) = held
            .cluster_ips
            .iter()
            .position(|ip| !rows.cluster_ips.contains(ip))
        {
            let ip = held.cluster_ips[at];
            let others = self.cluster_ip_holders.remove(&ip).unwrap_or(1) - 1;
            self.cluster_ip_holders
                .extend((others > 0).then_some((ip, others)));
            if let Err(error) = self.write_cluster_ip(ip) {
                self.cluster_ip_holders.insert(ip, others + 1);
                return Err(error);
            }
            held.cluster_ips.swap_remove(at);
        }
        self.write_ports(&held.ports, &rows.ports)?;
        held.ports
            .retain(|id| rows.ports.iter().any(|port| port.id == *id));
        for ip in &rows.cluster_ips {
            if !held.cluster_ips.contains(ip) {
                held.cluster_ips.push(*ip);
                *self.cluster_ip_holders.entry(*ip).or_default() += 1;
            }
            self.write_cluster_ip(*ip)?;
        }
        Ok(())
    }

    /// Pin layout 1 kept a large hashed set as a slot for each bucket. Before any of those slots
    /// is overwritten, this has the programs score them all, which finds the same winners.
    fn retire_hash_table(&mut self, port: &PortRows) -> io::Result<()> {
        let is_table = |set: &Set| {
            self.slots_held(BackendKey::new(port.id, *set, 0)) == hashing::BUCKETS as usize
        };
        if !port.is_hashed || !Set::ALL.iter().any(is_table) {
            return Ok(());
        }
        for (key, _) in port.frontends() {
            if let Some(held) = self
                .tables
                .services
                .get(&key)
                .filter(|held| held.hash_digest == 0)
            {
                let scored = Frontend {
                    hash_digest: hashing::NO_SET_DIGEST,
                    ..*held
                };
                self.tables.services.put(key, scored)?;
            }
        }
        Ok(())
    }

    /// Adds what a port's frontends will lead to.
    fn write_backing(&mut self, port: &PortRows) -> io::Result<()> {
        self.start_ramps(port)?;
        let tables = &mut self.tables;
        tables.names.put(port.id, UnpaddedName::of(port.name))?;
        port.ranges
            .iter()
            .try_for_each(|key| tables.ranges.put(*key, 1).map(drop))?;
        self.write_members(port)?;
        for (set, slots) in port.sets() {
            let present = self.tables.backends.range(slots_from(set, 0));
            for (slot, backend) in slots.writes(present.map(|(key, backend)| (key.slot, *backend)))
            {
                self.note_departures(slots_from(set, slot), 1, Some(port));
                backend_bit(&backend).map_or(Ok(()), |bit| self.tables.set_bit(bit))?;
                self.tables
                    .backends
                    .put(BackendKey { slot, ..set }, backend)?;
            }
        }
        (port.splits()).try_for_each(|(key, split)| self.tables.splits.put(key, split).map(drop))
    }

    fn write_members(&mut self, port: &PortRows) -> io::Result<()> {
        let tables = &mut self.tables;
        port.loads
            .iter()
            .try_for_each(|key| tables.loads.put(*key, Load::default()).map(drop))?;
        for (key, member) in &port.members {
            if tables.members.get(key) != Some(member) {
                member_bit(key, member).map_or(Ok(()), |bit| tables.set_bit(bit))?;
                tables.members.put(*key, *member)?;
            }
        }
        Ok(())
    }

    /// Call it before the first `count` of `slots` are overwritten or removed.
    fn note_departures(
        &mut self,
        slots: RangeInclusive<BackendKey>,
        count: usize,
        port: Option<&PortRows>,
    ) {
        for (key, backend) in self.tables.backends.range(slots).take(count) {
            if !port.is_some_and(|port| port.has_backend(backend.endpoint())) {
                self.departures.push(Departure {
                    service: None,
                    service_port: key.service_port,
                    backend: *backend,
                });
            }
        }
    }

    /// Switches the frontends of the ports `ids`, and clears up behind them. Those
    /// that aren't among `ports` go. They are done together, as they may swap frontends.
    fn write_ports(&mut self, ids: &[ServicePortId], ports: &[PortRows]) -> io::Result<()> {
        let rows_of = |id: &ServicePortId| ports.iter().find(|port| port.id == *id);
        let mut keys = Vec::new();
        for id in ids {
            keys.extend(
                self.claims
                    .replace(*id, rows_of(id).into_iter().flat_map(PortRows::frontends)),
            );
        }
        self.write_frontends(keys)?;
        for id in ids {
            self.claims.settle(*id);
            self.remove_leftovers(*id, rows_of(id))?;
        }
        Ok(())
    }

    /// Gives each its winner, if it has one.
    fn write_frontends(&mut self, keys: Vec<FrontendKey>) -> io::Result<()> {
        for key in keys {
            self.changed_udp
                .extend((key.protocol == UDP).then_some(key));
            match self.claims.winner(key) {
                Some(frontend) => {
                    self.tables.set_bit(frontend_bit(&key, &frontend))?;
                    self.tables.services.put(key, frontend)?
                }
                None => self.tables.services.remove(&key)?,
            };
        }
        Ok(())
    }

    fn remove_leftovers(&mut self, id: ServicePortId, port: Option<&PortRows>) -> io::Result<()> {
        let branches = port.map_or(0, |port| port.branches.len() as u8);
        self.tables
            .splits
            .retain(branches_from(id, 0), |_| branches > 1)?;
        let sets = port.into_iter().flat_map(PortRows::sets);
        let spare = sets.map(|(set, slots)| slots_from(set, slots.backends.len() as u32));
        for slots in spare.chain([branches_from(id, branches)]) {
            self.note_departures(slots.clone(), usize::MAX, port);
            self.tables.backends.retain(slots, |_| false)?;
        }
        let tables = &mut self.tables;
        tables.ramps.retain(members_of(id), |key| {
            port.is_some_and(|port| port.slow_start.is_some() && port.has_backend(key.endpoint()))
        })?;
        tables.members.retain(members_of(id), |key| {
            port.is_some_and(|port| {
                port.members
                    .binary_search_by_key(key, |(key, _)| *key)
                    .is_ok()
            })
        })?;
        tables.loads.retain(members_of(id), |key| {
            port.is_some_and(|port| port.loads.binary_search(key).is_ok())
        })?;
        for key in tables.ranges_of(id) {
            if port.is_none_or(|port| port.ranges.binary_search(&key).is_err()) {
                tables.ranges.remove(&key)?;
            }
        }
        if port.is_none() {
            tables.names.remove(&id)?;
        }
        Ok(())
    }

    fn write_cluster_ip(&mut self, ip: Ip) -> io::Result<()> {
        let is_ours = self.cluster_ip_holders.contains_key(&ip);
        if !is_ours && !self.foreign_ips.contains(&ip) {
            return self.tables.cluster_ips.remove(&ip).map(drop);
        }
        self.tables.set_bit(FilterBit::cluster_range(ip))?;
        self.tables
            .cluster_ips
            .put(
                ip,
                ClusterIp {
                    foreign: (!is_ours).into(),
                },
            )
            .map(drop)
    }

    /// Sets the ranges in which an address that no Service has is dropped, and the
    /// addresses in them that are other proxies' to serve.
    pub fn write_service_ranges(
        &mut self,
        ranges: impl Iterator<Item = IpNet>,
        foreign_ips: impl Iterator<Item = IpAddr>,
    ) -> io::Result<()> {
        let foreign: BTreeSet<Ip> = foreign_ips.map(Ip::from).collect();
        self.foreign_ips.extend(&foreign);
        for ip in self.foreign_ips.clone() {
            let is_gone = !foreign.contains(&ip) && self.foreign_ips.remove(&ip);
            self.write_cluster_ip(ip)
                .inspect_err(|_| self.foreign_ips.extend(is_gone.then_some(ip)))?;
        }
        let wanted: BTreeSet<_> = ranges
            .map(|range| rows::range_key(ServicePortId::NONE, range))
            .collect();
        for key in &wanted {
            service_range_bits(key).try_for_each(|bit| self.tables.set_bit(bit))?;
            self.tables.ranges.put(*key, 1)?;
        }
        let unwanted = self
            .tables
            .ranges_of(ServicePortId::NONE)
            .into_iter()
            .filter(|key| !wanted.contains(key));
        unwanted
            .collect::<Vec<_>>()
            .iter()
            .try_for_each(|key| self.tables.ranges.remove(key).map(drop))
    }

    /// Removes what was adopted and belongs to no Service. Only call it once
    /// every Service has been written.
    pub fn prune(&mut self) -> io::Result<()> {
        let orphaned_ips: Vec<_> = self
            .tables
            .cluster_ips
            .iter()
            .map(|(ip, _)| *ip)
            .filter(|ip| !self.cluster_ip_holders.contains_key(ip))
            .collect();
        orphaned_ips
            .into_iter()
            .try_for_each(|ip| self.write_cluster_ip(ip))?;

        let held: HashSet<_> = self
            .holdings
            .values()
            .flat_map(|held| &held.ports)
            .copied()
            .chain([ServicePortId::NONE])
            .collect();
        let tables = &self.tables;
        let owners = (self.claims.ports())
            .chain(tables.names.iter().map(|(id, _)| *id))
            .chain(tables.backends.iter().map(|(key, _)| key.service_port))
            .chain(tables.members.iter().map(|(key, _)| key.service_port))
            .chain(tables.loads.iter().map(|(key, _)| key.service_port))
            .chain(tables.ramps.iter().map(|(key, _)| key.service_port))
            .chain(tables.splits.iter().map(|(key, _)| key.service_port))
            .chain(tables.ranges.iter().map(|(key, _)| key.owner()));
        let orphaned_ports: BTreeSet<_> = owners.filter(|id| !held.contains(id)).collect();
        orphaned_ports
            .into_iter()
            .try_for_each(|id| self.write_ports(&[id], &[]))?;
        self.tidy_prefilter()
    }
}
