//! Telling the tc path of UDP flows that conntrack has, so that it leaves them there.
//!
//! The programs do this themselves for a flow that they see begin, and keep its marker alive.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use proxy_common::flow::{Marker, MarkerKey};
use proxy_common::net::{Tuple, UDP};
use proxy_common::node::Settings;
use proxy_common::prefilter::FilterBit;

use super::netlink::Conntrack;
use crate::datapath::sys::SharedWords;
use crate::datapath::{self, Map, Maps};

#[derive(Clone)]
pub struct Markers {
    slots: Map<u32, u64>,
    prefilter: Map<u32, u64>,
    settings: Map<u32, Settings>,
}

/// Writes markers, without losing one that a program writes at the same moment.
pub struct Marking {
    slots: SharedWords,
    lifetime: u32,
}

impl Marking {
    pub fn mark(&self, request: &Tuple) {
        let (key, now) = (MarkerKey::of(request, 0), datapath::now());
        let marked = |old: u64| {
            let old: Marker = bytemuck::cast(old);
            old.with(key, now, self.lifetime, self.lifetime)
                .map(bytemuck::cast)
        };
        // It fails only if the slot needs no change.
        let _ =
            self.slots.double_words()[key.index as usize].fetch_update(Relaxed, Relaxed, marked);
    }
}

impl Markers {
    pub fn new(maps: &Maps) -> Self {
        Self {
            slots: maps.conntrack_flows.clone(),
            prefilter: maps.prefilter.clone(),
            settings: maps.settings.clone(),
        }
    }

    pub fn begin(&self) -> io::Result<Marking> {
        Ok(Marking {
            slots: self.slots.raw().share()?,
            lifetime: (self.settings.get(&0)?.unwrap_or_default().timeouts).marker_lifetime(),
        })
    }

    /// Writes a marker for every UDP flow to a ClusterIP, or straight to a backend.
    pub fn mark_all(&self) -> io::Result<()> {
        let words = self.prefilter.entries()?;
        let has = |bit: FilterBit| {
            (words.get(bit.word() as usize)).is_some_and(|(_, word)| word & bit.mask() != 0)
        };
        let marking = self.begin()?;
        Conntrack::open()?.scan(Some(UDP), |entry| {
            let request = entry.flow.original;
            if has(FilterBit::cluster_range(request.destination))
                || has(FilterBit::udp_backend(request.to()))
            {
                marking.mark(&request);
            }
            Ok(())
        })
    }
}
