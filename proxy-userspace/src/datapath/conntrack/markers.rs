//! Telling the tc path of UDP flows that conntrack has, so that it leaves them there.
//!
//! The programs do this themselves for a flow that they see begin, and keep its marker alive.

use std::io;

use proxy_common::flow::{Marker, MarkerKey};
use proxy_common::net::{Tuple, UDP};
use proxy_common::node::Settings;
use proxy_common::prefilter::FilterBit;

use super::netlink::Conntrack;
use crate::datapath::{self, Map, Maps};

#[derive(Clone)]
pub struct Markers {
    slots: Map<u32, u64>,
    prefilter: Map<u32, u64>,
    settings: Map<u32, Settings>,
}

impl Markers {
    pub fn new(maps: &Maps) -> Self {
        Self {
            slots: maps.conntrack_flows.clone(),
            prefilter: maps.prefilter.clone(),
            settings: maps.settings.clone(),
        }
    }

    pub fn mark(&self, request: &Tuple) -> io::Result<()> {
        let timeouts = self.settings.get(&0)?.unwrap_or_default().timeouts;
        let (key, lifetime) = (MarkerKey::of(request, 0), timeouts.marker_lifetime());
        let old: Marker = bytemuck::cast(self.slots.get(&key.index)?.unwrap_or_default());
        old.with(key, datapath::now(), lifetime, lifetime)
            .map_or(Ok(()), |new| {
                self.slots.put(&key.index, &bytemuck::cast(new))
            })
    }

    /// Marks every UDP flow to a ClusterIP, or straight to a backend.
    pub fn mark_all(&self) -> io::Result<()> {
        let words = self.prefilter.entries()?;
        let has = |bit: FilterBit| {
            (words.get(bit.word() as usize)).is_some_and(|(_, word)| word & bit.mask() != 0)
        };
        Conntrack::open()?.scan(Some(UDP), |entry| {
            let request = entry.flow.original;
            if has(FilterBit::cluster_range(request.destination))
                || has(FilterBit::udp_backend(request.to()))
            {
                self.mark(&request)?;
            }
            Ok(())
        })
    }
}
