//! Who gets a frontend that several Services ask for.
//!
//! The winner depends only on the claims, not on their order, so every node
//! agrees, and so does a restarted agent.

use std::collections::{BTreeMap, HashMap};

use proxy_common::service::{Frontend, FrontendKey, PortId};

/// A claim that was found in the kernel yields to any that comes from a plan.
const ADOPTED: u8 = u8::MAX;

#[derive(Default)]
pub struct Claims {
    /// By frontend, then in order of precedence.
    ranked: BTreeMap<(FrontendKey, u8, PortId), Frontend>,
    /// It may list claims that are withdrawn, until [`Self::settle`].
    by_port: HashMap<PortId, Vec<(FrontendKey, u8)>>,
}

impl Claims {
    pub fn adopt(&mut self, key: FrontendKey, frontend: Frontend) {
        self.add(key, ADOPTED, frontend);
    }

    fn add(&mut self, key: FrontendKey, rank: u8, frontend: Frontend) {
        self.ranked
            .insert((key, rank, frontend.service_port), frontend);
        let listed = self.by_port.entry(frontend.service_port).or_default();
        if !listed.contains(&(key, rank)) {
            listed.reserve_exact(1);
            listed.push((key, rank));
        }
    }

    /// Replaces a port's claims, and returns the frontends that may have changed
    /// hands. The same ones are returned again until the port is settled.
    pub fn replace(
        &mut self,
        port: PortId,
        frontends: impl Iterator<Item = (FrontendKey, Frontend)>,
    ) -> Vec<FrontendKey> {
        for (key, rank) in self.by_port.get(&port).into_iter().flatten() {
            self.ranked.remove(&(*key, *rank, port));
        }
        frontends.for_each(|(key, frontend)| self.add(key, frontend.kind, frontend));
        self.by_port
            .get(&port)
            .into_iter()
            .flatten()
            .map(|(key, _)| *key)
            .collect()
    }

    /// The kernel has the winner of each frontend that `replace` returned.
    pub fn settle(&mut self, port: PortId) {
        if let Some(listed) = self.by_port.get_mut(&port) {
            listed.retain(|(key, rank)| self.ranked.contains_key(&(*key, *rank, port)));
            if listed.is_empty() {
                self.by_port.remove(&port);
            }
        }
    }

    pub fn winner(&self, key: FrontendKey) -> Option<Frontend> {
        let (first, frontend) = self.ranked.range((key, 0, PortId::NONE)..).next()?;
        (first.0 == key).then_some(*frontend)
    }

    pub fn has_port(&self, port: PortId) -> bool {
        self.by_port.contains_key(&port)
    }

    pub fn ports(&self) -> impl Iterator<Item = PortId> {
        self.by_port.keys().copied()
    }
}
