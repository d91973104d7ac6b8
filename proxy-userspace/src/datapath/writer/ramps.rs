//! Slow start. A backend is new if the maps don't have it, so an agent's restart ramps nothing.

use std::collections::HashSet;
use std::io;

use proxy_common::outlier::{FULL_WEIGHT, Ramp};
use proxy_common::service::{Backend, MemberKey, Set};

use super::Writer;
use super::rows::PortRows;
use crate::datapath;

impl Writer {
    /// Call it before the port's slots are written. A port's first backends get no ramp, since
    /// there are no others to take their share. Nor does a backend that finds the table full.
    pub(super) fn start_ramps(&mut self, port: &PortRows) -> io::Result<()> {
        let Some(length) = port.slow_start else {
            return Ok(());
        };
        let known =
            HashSet::<_>::from_iter(self.backends_of(port.id).iter().map(Backend::endpoint));
        let ramp = Ramp {
            since: datapath::now(),
            millis: length.as_millis() as u32,
        };
        let usual = (port.sets()).filter(|(set, _)| set.in_branch(0).set != Set::Failover as u32);
        let ramps = &mut self.tables.ramps;
        for backend in usual.flat_map(|(_, slots)| &slots.backends) {
            let key = MemberKey::new(port.id, backend.endpoint());
            let is_new = !known.is_empty() && !known.contains(&key.endpoint());
            if is_new && ramps.get(&key).is_none() && ramps.shortfall(1).is_none() {
                ramps.put(key, ramp)?;
            }
        }
        Ok(())
    }

    /// Removes the ramps that have run their course.
    pub fn end_ramps(&mut self) -> io::Result<()> {
        let (ramps, now) = (&mut self.tables.ramps, datapath::now());
        let ended = ramps
            .iter()
            .filter(|(_, ramp)| ramp.weight(now) == FULL_WEIGHT);
        let ended = Vec::from_iter(ended.map(|(key, _)| *key));
        ended.iter().try_for_each(|key| ramps.remove(key).map(drop))
    }
}
