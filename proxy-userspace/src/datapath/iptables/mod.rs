//! Two rules in iptables' FORWARD chain, which let Services through a policy of DROP as
//! kube-proxy's `KUBE-FORWARD` does. An accept in our own table couldn't overrule that policy.

mod keeper;
mod legacy;
pub mod listing;
mod nft;
mod rule;
pub mod table;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result};

pub use self::keeper::ForwardKeeper;
use self::rule::Rule;
use crate::model::Family;

/// How long to wait for the lock that iptables-legacy takes.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Puts the rules in every FORWARD chain that lacks them, and returns whether any did. It creates
/// no table and no chain, so call it again to catch those that come later.
fn ensure_forward_accept(masquerade_mark: u32) -> Result<bool> {
    converge(&Rule::forward_accept(masquerade_mark))
}

pub fn remove_forward_accept() -> Result<()> {
    converge(&[]).map(drop)
}

/// A failure in one table doesn't keep the rules from the others.
fn converge(wanted: &[Rule]) -> Result<bool> {
    let results = Family::ALL.map(|family| {
        let failure = |kind| format!("can't update iptables-{kind}'s {family} FORWARD chain");
        [
            nft::converge(family, wanted).with_context(|| failure("nft")),
            legacy::converge(family, wanted, LOCK_PATIENCE).with_context(|| failure("legacy")),
        ]
    });
    let mut results = results.into_iter().flatten();
    results.try_fold(false, |wrote, result| Ok(result? || wrote))
}
