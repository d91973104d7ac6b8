//! Consistent hashing. Each client falls in a bucket, and each bucket belongs to the backend
//! that scores highest for it. Nodes of every release must agree on that backend, so
//! [`bucket_with_port`] and [`score`] can never change.

use crate::net::{Ip, mix};
use crate::service::Set;

pub const BUCKETS: u32 = 16_381;

#[inline(always)]
pub fn bucket(client: Ip) -> u32 {
    bucket_with_port(client, 0)
}

#[inline(always)]
pub fn bucket_with_port(client: Ip, port: u16) -> u32 {
    (mix(client.hash_with(port.into())) >> 32) as u32 % BUCKETS
}

#[inline(always)]
pub fn score(bucket: u32, (address, port): (Ip, u16)) -> u64 {
    mix(mix(
        address.hash_with(port.into()) ^ mix(u64::from(bucket) + 1)
    ))
}

/// One backend's share of a [`set_digest`].
#[inline(always)]
pub fn digest_term((address, port): (Ip, u16)) -> u32 {
    (mix(address.hash_with(port.into())) >> 32) as u32
}

/// Identifies the backends of a set in any order, given the wrapping sum of their
/// [`digest_term`]s. It is always odd.
#[inline(always)]
pub fn set_digest(set: Set, sum: u32) -> u32 {
    sum.wrapping_add((set as u32) << 1) | 1
}

/// Neither zero nor any set's digest, so the programs score every slot each time.
pub const NO_SET_DIGEST: u32 = 2;
