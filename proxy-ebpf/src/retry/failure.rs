//! An opening's backend has failed: whether another may be tried, and noting that it is.

use proxy_common::opening::{MOST_RETRIES, fingerprint};
use proxy_common::policy::Path;
use proxy_common::report::{Decision, Outcome};
use proxy_common::service::{Feature, Frontend, Set};

use crate::flow::openings::Place;
use crate::lb::frontend;
use crate::{counters, report};

subprogram!(
    /// Whether the opening at `index` has a retry left, and a backend that it hasn't tried.
    pub fn may_retry(index: u32) -> bool {
        let Some(place) = Place::at(index) else {
            return false;
        };
        let key = place.opening.field(|opening| &opening.frontend).read();
        let set = Set::from_code(place.opening.field(|opening| &opening.set).read());
        let (mut found, failures) = (Frontend::default(), place.failures());
        frontend::reread_frontend(&key, &mut found)
            && failures < found.retries().min(MOST_RETRIES)
            && has_other_backend(&found, set, failures)
    }
);

#[inline(always)]
fn has_other_backend(frontend: &Frontend, set: Set, failures: u8) -> bool {
    let slots = match set {
        Set::Local => frontend.local_backends,
        // The failover set may be in another zone.
        _ => frontend
            .cluster_backends
            .saturating_add(frontend.failover_backends),
    };
    slots > u32::from(failures) + 1 || frontend.has(Feature::Split)
}

subprogram!(
    /// Adds the backend of the opening at `index` to those that have failed it.
    pub fn note_failure(index: u32, outcome: Outcome) -> Option<()> {
        let place = Place::at(index)?;
        let (opening, failures) = (place.opening, place.failures());
        let tried = opening.field(|opening| &opening.tried);
        if failures == 0 {
            tried.write(&[0; 8]);
        }
        let at = usize::from(failures) % 8;
        tried
            .field(|tried| &tried[at])
            .store(fingerprint(place.backend()));
        opening
            .field(|opening| &opening.failures)
            .write(&(failures + 1));
        counters::count_retry(index);

        let mut decision = Decision {
            tuple: opening.field(|opening| &opening.request).read(),
            service_port: opening.field(|opening| &opening.service_port).read(),
            failures,
            ..Decision::default()
        };
        let asked = opening.field(|opening| &opening.frontend).read();
        if !asked.address.is_unspecified() {
            (decision.tuple.destination, decision.tuple.destination_port) =
                (asked.address, asked.port);
        }
        (decision.backend.address, decision.backend.port) = place.backend();
        let path = Path::from_code(opening.field(|opening| &opening.path).read());
        report::record(&mut decision, path, outcome);
        Some(())
    }
);
