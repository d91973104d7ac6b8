//! Who gets a frontend that several Services ask for.
//!
//! The winner depends only on the claims, not on their order, so every node
//! agrees, and so does a restarted agent.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use proxy_common::service::{Frontend, FrontendKey, ServicePortId};

/// A claim that was found in the kernel yields to any that comes from a plan.
const ADOPTED: u8 = u8::MAX;

#[derive(Default)]
pub struct Claims {
    /// By frontend, then in order of precedence.
    ranked: BTreeMap<(FrontendKey, u8, ServicePortId), Frontend>,
    /// It may list claims that are withdrawn, until [`Self::settle`].
    by_port: BTreeSet<(ServicePortId, FrontendKey, u8)>,
}

impl Claims {
    pub fn adopt(&mut self, key: FrontendKey, frontend: Frontend) {
        self.add(key, ADOPTED, frontend);
    }

    fn add(&mut self, key: FrontendKey, rank: u8, frontend: Frontend) {
        let port = frontend.service_port;
        self.ranked.insert((key, rank, port), frontend);
        self.by_port.insert((port, key, rank));
    }

    fn listed(&self, port: ServicePortId) -> Vec<(FrontendKey, u8)> {
        self.by_port
            .range((port, FrontendKey::default(), 0)..)
            .take_while(|(owner, ..)| *owner == port)
            .map(|(_, key, rank)| (*key, *rank))
            .collect()
    }

    /// Replaces a port's claims, and returns the frontends that may have changed
    /// hands. The same ones are returned again until the port is settled.
    pub fn replace(
        &mut self,
        port: ServicePortId,
        frontends: impl Iterator<Item = (FrontendKey, Frontend)>,
    ) -> Vec<FrontendKey> {
        for (key, rank) in self.listed(port) {
            self.ranked.remove(&(key, rank, port));
        }
        frontends.for_each(|(key, frontend)| self.add(key, frontend.kind, frontend));
        self.listed(port).into_iter().map(|(key, _)| key).collect()
    }

    /// The kernel has the winner of each frontend that `replace` returned.
    pub fn settle(&mut self, port: ServicePortId) {
        for (key, rank) in self.listed(port) {
            if !self.ranked.contains_key(&(key, rank, port)) {
                self.by_port.remove(&(port, key, rank));
            }
        }
    }

    /// Frees the gaps that insertions leave in its trees.
    pub fn pack(&mut self) {
        self.ranked = mem::take(&mut self.ranked).into_iter().collect();
        self.by_port = mem::take(&mut self.by_port).into_iter().collect();
    }

    pub fn winner(&self, key: FrontendKey) -> Option<Frontend> {
        let (first, frontend) = self.ranked.range((key, 0, ServicePortId::NONE)..).next()?;
        (first.0 == key).then_some(*frontend)
    }

    pub fn of_port(&self, port: ServicePortId) -> Vec<(FrontendKey, Frontend)> {
        let claim = |(key, rank)| Some((key, *self.ranked.get(&(key, rank, port))?));
        self.listed(port).into_iter().filter_map(claim).collect()
    }

    pub fn has_port(&self, port: ServicePortId) -> bool {
        !self.listed(port).is_empty()
    }

    /// A port comes once for each of its claims.
    pub fn ports(&self) -> impl Iterator<Item = ServicePortId> {
        self.by_port.iter().map(|(port, ..)| *port)
    }
}
