//! Reading which backends have failed a client: those that refused, and those that stay silent.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use proxy_common::net::Ip;
use proxy_common::opening::{Opening, Phase, State};
use proxy_common::outlier::Failure;
use proxy_common::service::MemberKey;
use proxy_common::time::Moment;

use crate::datapath::sys::SharedWords;
use crate::datapath::{Map, Maps};

/// A backend has failed if it hasn't answered in this many milliseconds. The client may give up
/// without a second SYN, so the programs can't be left to notice.
const PATIENCE: u32 = 500;
/// Of each kind, so that a flood of failures doesn't hold up the agent's other work.
const MOST_AT_ONCE: usize = 1024;

pub struct Failures {
    refusals: RingBuf<MapData>,
    states: SharedWords,
    openings: Map<u32, Opening>,
}

impl Failures {
    pub fn open(maps: &Maps) -> Result<Self> {
        let ring = MapData::from_fd(maps.failures.fd().try_clone_to_owned()?)?;
        Ok(Self {
            refusals: RingBuf::try_from(aya::maps::Map::RingBuf(ring))?,
            states: maps.opening_states.raw().share()?,
            openings: maps.openings.clone(),
        })
    }

    /// Those since the last call.
    pub fn take(&mut self, now: Moment) -> io::Result<Vec<Failure>> {
        let refusals =
            std::iter::from_fn(|| bytemuck::try_pod_read_unaligned(&self.refusals.next()?).ok());
        let mut failures = Vec::from_iter(refusals.take(MOST_AT_ONCE));

        let states = (0..).zip(self.states.double_words());
        let states = states.map(|(index, word)| (index, word, State(word.load(Relaxed))));
        let overdue = states
            .filter(|(.., state)| state.phase() == Phase::Waiting && state.age(now) >= PATIENCE);
        for (index, word, state) in overdue.take(MOST_AT_ONCE) {
            let opening = self.openings.get(&index)?.unwrap_or_default();
            // This fails if the opening has changed since its state was read.
            if word
                .compare_exchange(state.0, state.with(Phase::Overdue).0, SeqCst, Relaxed)
                .is_ok()
            {
                failures.push(Failure {
                    backend: MemberKey::new(
                        opening.service_port,
                        (opening.backend, opening.backend_port),
                    ),
                    client: if opening.device == 0 {
                        Ip::default()
                    } else {
                        opening.request.source
                    },
                    begun: now.plus(state.age(now).wrapping_neg()),
                    ..Failure::default()
                });
            }
        }
        Ok(failures)
    }
}
