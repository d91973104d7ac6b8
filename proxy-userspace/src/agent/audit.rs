//! Finding and repairing what others have done to the maps.
//!
//! Reading the maps back takes longer in a larger cluster, so it runs on a thread of its own.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::job::Job;
use crate::datapath::writer::{Audited, Checksums};
use crate::metrics::Metrics;
use crate::pace::{self, Pace};

const FIRST_AUDIT: Duration = Duration::from_secs(1);
const AUDITS: Pace = Pace {
    factor: 600,
    shortest: Duration::ZERO,
    longest: Duration::from_secs(30),
};

/// The maps with their names, in the same order at each call.
pub type AuditedMaps<'a> = Vec<(&'static str, &'a mut dyn Audited)>;

/// What an audit found in each map, and the CPU time that it took.
pub struct Findings(io::Result<Vec<Checksums>>, Duration);

pub struct Auditor {
    job: Option<Job<Findings>>,
    next_audit: Instant,
    metrics: Arc<Metrics>,
}

impl Auditor {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            job: None,
            next_audit: Instant::now() + FIRST_AUDIT,
            metrics,
        }
    }

    /// Reads back one entry of each map, which is enough to notice an emptied one, and starts an
    /// audit if one is due. Returns whether it repaired anything.
    pub fn check(&mut self, mut maps: AuditedMaps) -> io::Result<bool> {
        for (_, map) in &mut maps {
            if !map.spot_check()? {
                return self.repair(maps);
            }
        }
        if self.job.is_none() && Instant::now() >= self.next_audit {
            let scans: Vec<_> = maps.iter_mut().map(|(_, map)| map.begin_audit()).collect();
            self.job = Some(Job::start("audit", move || {
                let (found, cost) =
                    pace::with_cost(|| scans.into_iter().map(|scan| scan()).collect());
                Findings(found, cost)
            })?);
        }
        Ok(false)
    }

    /// Resolves when an audit ends. Pass the result to [`Self::conclude`].
    pub async fn findings(&mut self) -> Findings {
        let Some(job) = &mut self.job else {
            return std::future::pending().await;
        };
        let findings = job.result().await;
        self.job = None;
        findings
    }

    /// Repairs the maps that failed the audit, and returns whether any entry needed it.
    pub fn conclude(
        &mut self,
        Findings(found, cost): Findings,
        maps: AuditedMaps,
    ) -> io::Result<bool> {
        self.next_audit = Instant::now() + AUDITS.rest(cost);
        let damaged = (maps.into_iter().zip(found?))
            .filter(|((_, map), found)| !map.passes_audit(found))
            .map(|(map, _)| map);
        self.metrics.audits.inc();
        self.repair(damaged.collect())
    }

    fn repair(&self, maps: AuditedMaps) -> io::Result<bool> {
        let mut has_repaired = false;
        for (name, map) in maps {
            let entries = map.repair()?;
            self.metrics.note_repairs("map_entry", name, entries);
            has_repaired |= entries > 0;
        }
        Ok(has_repaired)
    }
}
