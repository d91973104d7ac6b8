//! Writing our table, and noticing when something else has changed it.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hasher};
use std::io;

use super::batch::{self, Batch, CHAIN_NAME, Chain, OWNER, PERSIST, SUBSYSTEM, TABLE_NAME};
use crate::model::Family;
use crate::network::netlink::{self, Netlink};

pub const TABLE: &str = "ebpf-proxy";
/// Before Linux 6.9, a table can be safe from others or outlive the agent, but not both.
/// There, this owned copy exists beside [`TABLE`], and either can serve alone.
pub const OWNED_TABLE: &str = "ebpf-proxy-owned";

/// The size of `nfgenmsg`, which comes before a message's attributes.
const HEADER_LEN: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub family: Family,
    pub name: &'static str,
    flags: u32,
}

impl Table {
    /// The tables that this kernel needs for `family`.
    pub fn needed(netlink: &mut Netlink, family: Family) -> Vec<Self> {
        let trial = Batch::new(family, "ebpf-proxy-trial").add_table(OWNER | PERSIST);
        let tables = match trial.try_out(netlink) {
            Ok(()) => &[(TABLE, OWNER | PERSIST)][..],
            Err(_) => &[(OWNED_TABLE, OWNER), (TABLE, 0)],
        };
        let table = |&(name, flags)| Self {
            family,
            name,
            flags,
        };
        tables.iter().map(table).collect()
    }

    /// Whether other programs can change or remove it.
    pub const fn is_exposed(self) -> bool {
        self.flags & OWNER == 0
    }

    fn batch(self) -> Batch<'static> {
        Batch::new(self.family, self.name)
    }

    /// Gives the table exactly these chains. Each packet meets the old rules or the new ones.
    pub fn write(self, netlink: &mut Netlink, chains: &[Chain]) -> io::Result<()> {
        // Base chains are kept if they can be: a packet may miss both an old and a new one.
        // The kernel adds no base chain in the batch that changes a table's flags.
        let in_place = (self.batch().add_table(self.flags).commit(netlink)).and_then(|()| {
            self.batch()
                .remove_rules()
                .add_chains(chains)
                .commit(netlink)
        });
        let wanted = chains.iter().map(|chain| chain.name.clone()).collect();
        if in_place.is_ok() && self.chain_names(netlink)? == wanted {
            return Ok(());
        }
        let rebuild = self.batch().remove_table().add_table(self.flags);
        rebuild.add_chains(chains).commit(netlink)
    }

    /// The attributes of each of the table's objects of one kind.
    fn list(self, netlink: &mut Netlink, kind: i32) -> io::Result<Vec<Vec<u8>>> {
        let query = batch::payload(self.family, self.name, &[]);
        let objects = netlink.dump_encoded(SUBSYSTEM | kind as u16, &query)?;
        let own = objects.iter().filter_map(|object| {
            let attributes = object.get(HEADER_LEN..)?;
            (netlink::text(attributes, TABLE_NAME)? == self.name).then(|| attributes.to_vec())
        });
        Ok(own.collect())
    }

    pub fn chain_names(self, netlink: &mut Netlink) -> io::Result<BTreeSet<String>> {
        let chains = self.list(netlink, libc::NFT_MSG_GETCHAIN)?;
        let name = |chain: &Vec<u8>| netlink::text(chain, CHAIN_NAME);
        Ok(chains.iter().filter_map(name).collect())
    }

    pub fn has_rules(self, netlink: &mut Netlink) -> io::Result<bool> {
        Ok(!self.list(netlink, libc::NFT_MSG_GETRULE)?.is_empty())
    }

    /// A hash of all that the kernel says of the table.
    pub fn fingerprint(self, netlink: &mut Netlink) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        for kind in [
            libc::NFT_MSG_GETTABLE,
            libc::NFT_MSG_GETCHAIN,
            libc::NFT_MSG_GETRULE,
        ] {
            (self.list(netlink, kind)?.iter()).for_each(|object| hasher.write(object));
        }
        Ok(hasher.finish())
    }

    /// Any table, to be read or removed.
    pub const fn named(family: Family, name: &'static str) -> Self {
        Self {
            family,
            name,
            flags: 0,
        }
    }

    pub fn remove(self, netlink: &mut Netlink) -> io::Result<()> {
        self.batch().remove_table().commit(netlink)
    }
}

/// A number that changes with every change to any table.
pub fn generation(netlink: &mut Netlink) -> io::Result<Option<u32>> {
    const GENERATION_ID: u16 = 1;
    let kind = SUBSYSTEM | libc::NFT_MSG_GETGEN as u16;
    let answer = netlink.request_encoded(kind, 0, &[0; HEADER_LEN])?;
    Ok(answer.and_then(|answer| netlink::number(answer.get(HEADER_LEN..)?, GENERATION_ID)))
}
