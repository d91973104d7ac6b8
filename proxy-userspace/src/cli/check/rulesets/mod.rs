//! Reading other programs' netfilter rules, with neither `nft` nor `iptables` at hand.

mod chain;
mod legacy;
mod nft;

use anyhow::{Context, Result};

pub use self::chain::{Action, Chain, FORWARD, INPUT, PREROUTING, Rule, is_kube_proxys};
use crate::datapath::iptables::{listing, table};
use crate::model::Family;

/// Every chain but our own.
pub fn chains() -> Result<Vec<Chain>> {
    let mut chains = match nft::chains() {
        Err(error) if listing::is_unsupported(&error) => Vec::new(),
        other => other.context("can't read nftables")?,
    };
    for family in Family::ALL {
        for name in table::names(family) {
            let read = legacy::chains(family, &name);
            chains.extend(read.with_context(|| format!("can't read the legacy table {name}"))?);
        }
    }
    Ok(chains)
}
