//! Tidying the tables that the programs write. Traffic depends on none of it:
//! the programs ignore what has expired, and reuse its room.

use std::io;

use anyhow::{Context, Result};
use proxy_common::flow::{ADOPTED_FLOW_OFFSET, Flow, FlowKind, SWEEP_SLOTS};

use super::{Datapath, Map, Maps, Program, Programs, sys};

/// The shortest frame that a tc program can be run on.
const BLANK_FRAME: [u8; ADOPTED_FLOW_OFFSET] = [0; ADOPTED_FLOW_OFFSET];

/// Adds the flows of `old` to the table of `programs`. If that is smaller, the
/// live ones have first claim.
pub(super) fn adopt(old: &Map<u32, Flow>, programs: &Programs) -> Result<()> {
    let mut flows = Vec::new();
    old.scan(|_, flow| flows.extend((flow.kind() != FlowKind::Free).then_some(flow)))?;
    flows.sort_by_key(|flow| !flow.is_live());
    let mut lost = 0;
    for flow in &flows {
        let frame = [&BLANK_FRAME, bytemuck::bytes_of(flow)].concat();
        let is_adopted = sys::run(programs.fd(Program::Adopt), &frame, 1)
            .context("can't move the flows to their new table")?
            == 1;
        lost += u32::from(!is_adopted && flow.is_live());
    }
    if lost > 0 {
        tracing::warn!("{lost} live flows did not fit in the new flow table");
    }
    Ok(())
}

#[derive(Clone)]
pub struct Janitor {
    maps: Maps,
    programs: Programs,
}

impl Janitor {
    pub fn new(datapath: &Datapath) -> Self {
        Self {
            maps: datapath.maps.clone(),
            programs: datapath.programs.clone(),
        }
    }

    /// Removes the flows and the affinities that have expired.
    pub fn sweep(&self) -> io::Result<()> {
        sys::run(
            self.programs.fd(Program::Sweep),
            &BLANK_FRAME,
            self.maps.flows.raw().capacity.div_ceil(SWEEP_SLOTS),
        )?;
        let (affinity, mut expired) = (&self.maps.affinity, Vec::new());
        affinity
            .scan(|key, entry| expired.extend((!entry.is_live(super::now())).then_some(key)))?;
        for key in expired {
            // Its client may have come back since the scan.
            if affinity
                .get(&key)?
                .is_some_and(|entry| !entry.is_live(super::now()))
            {
                affinity.remove(&key)?;
            }
        }
        Ok(())
    }
}
