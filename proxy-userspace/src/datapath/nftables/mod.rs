//! The conntrack path's half in netfilter: one table for each family, of a fixed size.

pub mod batch;
pub mod expression;
mod handshakes;
mod keeper;
mod localnet;
mod modules;
pub(super) mod resets;
mod rules;
pub(super) mod shelter;
mod table;
mod tuples;

use std::path::Path;

use anyhow::{Context, Result};

pub use self::keeper::Keeper;
pub use self::modules::{missing_for_retries, missing_modules};
pub use self::rules::Options;
pub use self::table::{OWNED_TABLE, TABLE, Table};
use super::PinDir;
use crate::model::Family;
use crate::network::netlink::Netlink;

/// The families that this kernel has.
pub fn families() -> impl Iterator<Item = Family> {
    let has_ipv6 = Path::new("/proc/sys/net/ipv6").exists();
    (Family::ALL.into_iter()).filter(move |family| *family == Family::V4 || has_ipv6)
}

/// The families in which no table of ours has the rules that lead to the programs.
pub fn unserved_families() -> Vec<Family> {
    let has_rules = |family, name| {
        let table = Table::named(family, name);
        let found = Netlink::open_netfilter().and_then(|mut netlink| table.has_rules(&mut netlink));
        found.unwrap_or(false)
    };
    let is_unserved =
        |family: &Family| !has_rules(*family, TABLE) && !has_rules(*family, OWNED_TABLE);
    families().filter(is_unserved).collect()
}

/// Removes all that a [`Keeper`] has left.
pub fn remove_all(pins: &PinDir) -> Result<()> {
    // A kernel without nftables has none of it.
    let Ok(mut netlink) = Netlink::open_netfilter() else {
        return Ok(());
    };
    let Ok(filter_chains) = Table::named(Family::V4, "filter").chain_names(&mut netlink) else {
        return Ok(());
    };
    // Then kube-proxy or the kubelet drops martians, and kube-proxy may need the parameter.
    if filter_chains.contains("KUBE-FIREWALL") {
        localnet::disown(pins);
    } else {
        localnet::turn_off(pins)?;
    }
    for family in families() {
        Table::named(family, TABLE)
            .remove(&mut netlink)
            .with_context(|| format!("can't remove the nftables table {TABLE}"))?;
    }
    Ok(())
}
