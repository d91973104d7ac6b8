//! A temporary table that has conntrack look some connections up in another zone.

use std::io;
use std::net::IpAddr;

use proxy_common::net::{Ip, Tuple};

use super::batch::Batch;
use super::expression as step;
use super::rules::base_chain;
use super::table::Table;
use crate::datapath::conntrack::Zone;
use crate::model::Family;
use crate::network::netlink::Netlink;

const TABLE: &str = "ebpf-proxy-ipvs";
const SET: &str = "connections";
const ZONE_ID: u16 = 0xebf1;
pub const ZONE: Zone = Zone::OfBoth(ZONE_ID);
/// After the `raw` table, so that an operator's own zones and exemptions come first.
const PRIORITY: i32 = libc::NF_IP_PRI_CONNTRACK - 1;

/// Puts the packets that have these tuples in [`ZONE`], beside those that are there already.
pub fn admit(tuples: &[Tuple]) -> io::Result<()> {
    let mut netlink = Netlink::open_netfilter()?;
    for family in Family::ALL {
        let own = (tuples.iter()).filter(|tuple| Family::of(tuple.source.into()) == family);
        let keys = Vec::from_iter(own.map(key));
        let Some(first) = keys.first() else { continue };
        let chains = [
            ("prerouting", libc::NF_INET_PRE_ROUTING),
            ("output", libc::NF_INET_LOCAL_OUT),
        ]
        .map(|(name, hook)| {
            let rule = vec![step::tuple_is_in(family, SET), step::set_zone(ZONE_ID)];
            base_chain(name, ("filter", hook, PRIORITY), vec![rule])
        });
        Batch::new(family, TABLE)
            .add_table(0)
            .add_set(SET, key_type(family), first.len())
            .add_elements(SET, &keys)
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

/// As [`step::tuple_is_in`] loads it, with each part padded to four bytes.
fn key(tuple: &Tuple) -> Vec<u8> {
    let address = |ip: Ip| match ip.into() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let port = |port: u16| [port.to_be_bytes(), [0; 2]].concat();
    [
        address(tuple.source),
        address(tuple.destination),
        vec![tuple.protocol, 0, 0, 0],
        port(tuple.source_port),
        port(tuple.destination_port),
    ]
    .concat()
}

/// The numbers by which `nft` knows how to print a key, in six bits each.
fn key_type(family: Family) -> u32 {
    const PROTOCOL: u32 = 12;
    const PORT: u32 = 13;
    let address = match family {
        Family::V4 => 7,
        Family::V6 => 8,
    };
    ([address, address, PROTOCOL, PORT, PORT].into_iter()).fold(0, |all, part| all << 6 | part)
}
