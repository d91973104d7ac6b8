//! Telling which of conntrack's entries are flows to a Service.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::io;

use proxy_common::net::Ip;
use proxy_common::service::{Frontend, FrontendKey};

use super::netlink::Entry;
use crate::datapath::Maps;

/// Looks frontends up as the kernel programs do, and remembers them for one pass over the table.
pub struct Frontends<'a> {
    maps: &'a Maps,
    found: HashMap<FrontendKey, Option<Frontend>>,
    node_addresses: HashMap<Ip, bool>,
    node_ports_everywhere: bool,
}

impl<'a> Frontends<'a> {
    pub fn new(maps: &'a Maps) -> io::Result<Self> {
        let addresses = maps.node_addrs.entries()?.into_iter();
        Ok(Self {
            maps,
            found: HashMap::new(),
            node_addresses: addresses
                .map(|(ip, address)| (ip, address.serves_node_ports != 0))
                .collect(),
            node_ports_everywhere: maps.settings()?.node_ports_everywhere != 0,
        })
    }

    /// The keys that the entry's frontend could have: its own address's, and a NodePort's.
    pub fn keys(&self, entry: &Entry) -> impl Iterator<Item = FrontendKey> + use<> {
        let (request, (address, port)) = (entry.flow.original, entry.flow.original.to());
        let listed = if address.is_v4_loopback() {
            Ip::v4_localhost()
        } else {
            address
        };
        // An unlisted address is known to be local only if something translated it.
        let may_be_node_port = (self.node_addresses.get(&listed).copied())
            .unwrap_or(self.node_ports_everywhere && entry.flow.changes_destination());
        let node_port = may_be_node_port.then(|| address.any_of_family());
        let key = move |address| FrontendKey::new(request.protocol, (address, port));
        std::iter::once(address).chain(node_port).map(key)
    }

    /// The frontend that the entry's original destination has now.
    pub fn of(&mut self, entry: &Entry) -> io::Result<Option<Frontend>> {
        for key in self.keys(entry) {
            let frontend = match self.found.entry(key) {
                Occupied(known) => *known.get(),
                Vacant(unknown) => *unknown.insert(self.maps.services.get(&key)?),
            };
            if frontend.is_some() {
                return Ok(frontend);
            }
        }
        Ok(None)
    }
}
