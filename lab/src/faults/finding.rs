//! What one fault did to one proxy's clients.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::load::{Failure, Tally, Traffic};

#[derive(Debug)]
pub struct Finding {
    pub case: String,
    pub proxy: String,
    /// kube-proxy's findings are for comparison, and are not judged.
    pub is_ours: bool,
    pub tally: Tally,
    pub deadlines: Vec<Deadline>,
    /// The promises that were broken, however slow the machine.
    pub broken: Vec<String>,
    pub notes: Vec<String>,
    pub(super) begun: Instant,
}

/// Something that must happen, and should be quick. Tests ask only that it happens.
#[derive(Debug)]
pub struct Deadline {
    pub what: &'static str,
    /// How long it took, or how long it was waited for in vain.
    pub took: Result<Duration, Duration>,
    pub limit: Duration,
}

impl Deadline {
    pub fn is_met(&self) -> bool {
        self.took.is_ok_and(|took| took <= self.limit)
    }
}

impl Finding {
    pub(super) fn require(&mut self, outcome: Result<()>) {
        self.broken
            .extend(outcome.err().map(|error| format!("{error:#}")));
    }

    pub(super) fn require_no_failure(&mut self) {
        self.forbid(|_| true);
    }

    pub(super) fn forbid(&mut self, is_forbidden: impl Fn(&Failure) -> bool) {
        for traffic in Traffic::ALL {
            let mut failures: Vec<_> = (self.tally.failures.iter())
                .filter(|failure| failure.traffic == traffic && is_forbidden(failure))
                .collect();
            failures.sort_by_key(|failure| failure.begun);
            if let Some(Failure { begun, what, .. }) = failures.first() {
                let (count, at) = (failures.len(), *begun - self.begun);
                self.broken.push(format!(
                    "{count} of {traffic:?} failed, the first {at:.2?} in: {what}"
                ));
            } else if self.tally.tried(traffic) == 0 {
                self.broken
                    .push(format!("there was no {traffic:?} to judge"));
            }
        }
    }

    pub(super) fn deadline(
        &mut self,
        what: &'static str,
        took: Result<Duration, Duration>,
        seconds: u64,
    ) {
        if let Err(waited) = took {
            self.broken.push(format!("not {what} after {waited:.0?}"));
        }
        let limit = Duration::from_secs(seconds);
        self.deadlines.push(Deadline { what, took, limit });
    }
}
