//! The decision that all three paths carry out: which backend a new connection gets,
//! and whether it is masqueraded.

mod affinity;
mod choice;
pub mod frontend;
mod hashing;
pub mod scheduler;
mod split;
pub mod substitute;

use proxy_common::node::Signal;
use proxy_common::policy::{self, Client};
use proxy_common::report::Outcome;
use proxy_common::service::Feature;
use proxy_common::time::Moment;

pub use self::choice::Choice;
use crate::maps::{self, RANGES};
use crate::sys::map::in_ranges;

/// Fills `choice.decision`, given its tuple and `choice.frontend`. Returns
/// [`Outcome::Translated`], or why the connection has no backend.
#[inline(always)]
pub fn decide(choice: &mut Choice, client: Client, masquerade_all: bool, now: Moment) -> Outcome {
    let (frontend, decision) = (&choice.frontend, &mut choice.decision);
    (decision.service_port, decision.branch) = (frontend.service_port, 0);
    if frontend.restricted != 0 && !is_in_source_ranges(choice) {
        return Outcome::SourceRange;
    }
    let route = policy::route(&choice.frontend, client, masquerade_all);
    choice.decision.set = route.set as u8;
    choice.is_seen_as_node = client.is_host || route.masquerade;
    if let Some(refusal) = enter_set(choice, now) {
        return refusal;
    }
    let is_chosen = if choice.frontend.affinity_seconds == 0 {
        substitute::schedule_fit(choice, now)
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
    /// Goes from the set that the policy names to the one in force, and to one of its branches.
    /// Returns why that has no backend, if it has none.
    fn enter_set(choice: &mut Choice, now: Moment) -> Option<Outcome> {
        let failover_holds = || maps::is_leased(Signal::FailoverLease, now);
        choice.decision.set = choice.frontend.set_in_force(choice.set(), failover_holds) as u8;
        if choice.frontend.has(Feature::Split) {
            split::draw_branch(choice);
        }
        (choice.slots() == 0).then_some(match choice.frontend.has_endpoints {
            0 => Outcome::NoEndpoints,
            _ => Outcome::NoLocalEndpoints,
        })
    }
);

subprogram!(
    fn is_in_source_ranges(choice: &Choice) -> bool {
        in_ranges(
            &RANGES,
            choice.frontend.service_port,
            choice.decision.tuple.source,
        )
    }
);
