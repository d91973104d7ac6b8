//! The decision that all three paths carry out: which backend a new connection gets,
//! and whether it is masqueraded.

mod affinity;
mod choice;
pub mod frontend;
mod hashing;
pub mod scheduler;

use proxy_common::node::Signal;
use proxy_common::policy::{self, Client};
use proxy_common::report::Outcome;
use proxy_common::time::Moment;

pub use self::choice::Choice;
use crate::maps::{self, RANGES};
use crate::sys::map::in_ranges;

/// Fills `choice.decision`, given its tuple and `choice.frontend`. Returns
/// [`Outcome::Translated`], or why the connection has no backend.
#[inline(always)]
pub fn decide(choice: &mut Choice, client: Client, masquerade_all: bool, now: Moment) -> Outcome {
    let (frontend, decision) = (&choice.frontend, &mut choice.decision);
    decision.service_port = frontend.service_port;
    if frontend.restricted != 0 && !is_in_source_ranges(choice) {
        return Outcome::SourceRange;
    }
    let route = policy::route(&choice.frontend, client, masquerade_all);
    let set = choice
        .frontend
        .set_in_force(route.set, || maps::is_leased(Signal::FailoverLease, now));
    choice.decision.set = set as u8;
    if choice.frontend.slots(set) == 0 {
        return if choice.frontend.has_endpoints == 0 {
            Outcome::NoEndpoints
        } else {
            Outcome::NoLocalEndpoints
        };
    }
    let is_chosen = if choice.frontend.affinity_seconds == 0 {
        scheduler::schedule(choice)
    } else {
        affinity::choose(choice, now)
    };
    if !is_chosen {
        return Outcome::MissingBackend;
    }
    let decision = &mut choice.decision;
    // A client that reaches itself would otherwise answer itself directly.
    let is_hairpin = decision.backend.address == decision.tuple.source;
    // Only the agent's readiness probe has a loopback backend.
    decision.masquerade =
        ((route.masquerade || is_hairpin) && !decision.backend.address.is_v4_loopback()).into();
    Outcome::Translated
}

subprogram!(
    fn is_in_source_ranges(choice: &Choice) -> bool {
        in_ranges(
            &RANGES,
            choice.frontend.service_port,
            choice.decision.tuple.source,
        )
    }
);
