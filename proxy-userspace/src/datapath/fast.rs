//! Admitting flows to the fast path, and keeping their conntrack entries right.
//!
//! Conntrack sees few of such a flow's packets. It would take those for invalid, wait for ACKs
//! that it has missed, and doubt a reset. So each entry is told of that here.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use proxy_common::fast::Admission;
use proxy_common::net::{TCP, Tuple};
use proxy_common::node::Signal;
use proxy_common::time::SECOND;

use super::Maps;
use super::conntrack::{Conntrack, parameter};
use crate::pace::{self, Pace};

/// A flow that has had no record made for this long is given back to conntrack.
const IDLE: u32 = 3 * SECOND;
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// Many short flows must not take a whole core. Offers that don't fit in the ring are made again.
const ADMISSIONS: Pace = Pace {
    factor: 20,
    shortest: Duration::from_millis(2),
    longest: Duration::from_millis(500),
};
const MOST_AT_ONCE: usize = 256;

/// Starts the thread that does this for as long as the agent runs.
pub fn keep_admitting(maps: &Maps) -> Result<()> {
    let ring = MapData::from_fd(maps.fast_offers.fd().try_clone_to_owned()?)?;
    let mut keeper = Keeper {
        offers: RingBuf::try_from(aya::maps::Map::RingBuf(ring))?,
        maps: maps.clone(),
        conntrack: Conntrack::open()?,
        next_review: Instant::now(),
    };
    thread::Builder::new()
        .name("fast-path".into())
        .spawn(move || {
            let mut last_error = None;
            loop {
                if let Err(error) = keeper.step()
                    && last_error.replace(error.kind()) != Some(error.kind())
                {
                    tracing::warn!("can't give flows to the fast path: {error}");
                }
            }
        })?;
    Ok(())
}

/// Stops the fast path, and gives all of its flows back to conntrack.
pub fn release_all(maps: &Maps) -> io::Result<()> {
    maps.signals().end_lease(Signal::FastLease)?;
    maps.signals().void_records()?;
    for (reply, admission) in maps.fast_flows.entries()? {
        release(&mut Conntrack::open()?, maps, &reply, admission)?;
    }
    Ok(())
}

struct Keeper {
    offers: RingBuf<MapData>,
    maps: Maps,
    conntrack: Conntrack,
    next_review: Instant,
}

impl Keeper {
    fn step(&mut self) -> io::Result<()> {
        let patience = self.next_review.saturating_duration_since(Instant::now());
        let offered = PollFd::new(self.maps.fast_offers.fd(), PollFlags::POLLIN);
        poll(
            &mut [offered],
            PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX),
        )?;
        let (admitted, cost) = pace::with_cost(|| self.admit_offered());
        thread::sleep(ADMISSIONS.rest(cost));
        if Instant::now() >= self.next_review {
            self.next_review = Instant::now() + REVIEW_INTERVAL;
            self.release_finished()?;
        }
        admitted
    }

    fn admit_offered(&mut self) -> io::Result<()> {
        let offers =
            std::iter::from_fn(|| bytemuck::try_pod_read_unaligned(&self.offers.next()?).ok());
        for reply in Vec::<Tuple>::from_iter(offers.take(MOST_AT_ONCE)) {
            let entry = self.conntrack.find(&reply)?;
            let Some(entry) =
                entry.filter(|entry| entry.is_established() && !entry.needs_every_packet)
            else {
                continue;
            };
            if reply.protocol == TCP {
                self.conntrack.be_liberal(&entry)?;
            }
            let admission = Admission {
                used: super::now(),
                is_reset: 0,
            };
            match self.maps.fast_flows.put(&reply, &admission) {
                // The table is full, which `status` shows.
                Err(error) if error.raw_os_error() == Some(libc::E2BIG) => {}
                other => other?,
            }
        }
        Ok(())
    }

    fn release_finished(&mut self) -> io::Result<()> {
        for (reply, admission) in self.maps.fast_flows.entries()? {
            if admission.is_reset != 0 || super::now().since(admission.used) > IDLE {
                release(&mut self.conntrack, &self.maps, &reply, admission)?;
            }
        }
        Ok(())
    }
}

fn release(
    conntrack: &mut Conntrack,
    maps: &Maps,
    reply: &Tuple,
    admission: Admission,
) -> io::Result<()> {
    if reply.protocol == TCP
        && let Some(entry) = conntrack.find(reply)?
    {
        // The tuple may be a newer connection's by now, but then the admission would have gone.
        if admission.is_reset != 0 {
            conntrack.close(&entry, parameter("tcp_timeout_close"))?;
        } else {
            let timeout = entry
                .is_established()
                .then(|| parameter("tcp_timeout_established"));
            conntrack.forget_sequences(&entry, timeout.flatten())?;
        }
    }
    maps.fast_flows.remove(reply)
}
