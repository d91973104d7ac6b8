//! A set of connections, for the temporary tables.

use std::net::IpAddr;

use proxy_common::net::{Ip, Tuple};

use super::batch::Batch;
use super::expression::{self as step, Expression};
use crate::model::Family;

const SET: &str = "connections";

pub fn is_listed(family: Family) -> Expression {
    step::tuple_is_in(family, SET)
}

/// Adds those of `tuples` that are of `family` to the set. `None` if there are none.
pub fn list<'a>(batch: Batch<'a>, family: Family, tuples: &[Tuple]) -> Option<Batch<'a>> {
    let own = (tuples.iter()).filter(|tuple| Family::of(tuple.source.into()) == family);
    let keys = Vec::from_iter(own.map(key));
    let batch = batch.add_set(SET, key_type(family), keys.first()?.len());
    Some(batch.add_elements(SET, &keys))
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
