//! Two rules in iptables' FORWARD chain, which let Services through a policy of DROP as
//! kube-proxy's `KUBE-FORWARD` does. An accept in our own table couldn't overrule that policy.

mod legacy;
pub mod listing;
mod nft;
mod rule;
pub mod table;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result};

use crate::model::Family;
use rule::Rule;

/// Puts the rules in every FORWARD chain that lacks them, and returns whether any did. It creates
/// no table and no chain, so call it again to catch those that come later.
pub fn ensure_forward_accept(masquerade_mark: u32) -> Result<bool> {
    // The caller has a table of its own to watch, and will be back soon.
    let lock_patience = Duration::from_millis(100);
    converge(&Rule::forward_accept(masquerade_mark), lock_patience)
}

pub fn remove_forward_accept() -> Result<()> {
    converge(&[], Duration::from_secs(5)).map(drop)
}

/// A failure in one table doesn't keep the rules from the others.
fn converge(wanted: &[Rule], lock_patience: Duration) -> Result<bool> {
    let results = Family::ALL.map(|family| {
        let failure = |kind| format!("can't update iptables-{kind}'s {family} FORWARD chain");
        [
            nft::converge(family, wanted).with_context(|| failure("nft")),
            legacy::converge(family, wanted, lock_patience).with_context(|| failure("legacy")),
        ]
    });
    let mut results = results.into_iter().flatten();
    results.try_fold(false, |wrote, result| Ok(result? || wrote))
}
