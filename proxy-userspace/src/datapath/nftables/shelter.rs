//! A temporary table that has conntrack look some connections up in another zone.

use std::io;

use proxy_common::net::Tuple;

use super::batch::{Batch, base_chain};
use super::expression as step;
use super::table::Table;
use super::tuples;
use crate::datapath::conntrack::Zone;
use crate::model::Family;
use crate::network::netlink::Netlink;

const TABLE: &str = "ebpf-proxy-ipvs";
const ZONE_ID: u16 = 0xebf1;
pub const ZONE: Zone = Zone::OfBoth(ZONE_ID);
/// After the `raw` table, so that an operator's own zones and exemptions come first.
const PRIORITY: i32 = libc::NF_IP_PRI_CONNTRACK - 1;

/// Puts the packets that have these tuples in [`ZONE`], beside those that are there already.
pub fn admit(tuples: &[Tuple]) -> io::Result<()> {
    let mut netlink = Netlink::open_netfilter()?;
    for family in Family::ALL {
        let table = Batch::new(family, TABLE).add_table(0);
        let Some(batch) = tuples::list(table, family, tuples) else {
            continue;
        };
        let chains = [
            ("prerouting", libc::NF_INET_PRE_ROUTING),
            ("output", libc::NF_INET_LOCAL_OUT),
        ]
        .map(|(name, hook)| {
            let rule = vec![tuples::is_listed(family), step::set_zone(ZONE_ID)];
            base_chain(name, ("filter", hook, PRIORITY), vec![rule])
        });
        batch
            .remove_rules()
            .add_chains(&chains)
            .commit(&mut netlink)?;
    }
    Ok(())
}

pub fn is_open() -> bool {
    Family::ALL.into_iter().any(|family| {
        let table = Table::named(family, TABLE);
        let found = Netlink::open_netfilter().and_then(|mut netlink| table.has_rules(&mut netlink));
        found.unwrap_or(false)
    })
}

pub fn close() -> io::Result<()> {
    let mut netlink = Netlink::open_netfilter()?;
    for family in Family::ALL {
        let table = Table::named(family, TABLE);
        if table.has_rules(&mut netlink)? {
            table.remove(&mut netlink)?;
        }
    }
    Ok(())
}
