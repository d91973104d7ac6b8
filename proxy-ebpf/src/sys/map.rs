//! Access to map values.
//!
//! Other CPUs share these values, so the references are not truly exclusive.
//! Their types hold only integers, for which a torn read is a wrong value at
//! worst, and each use says how it copes.
#![expect(
    clippy::mut_from_ref,
    reason = "a map is a shared handle to mutable values"
)]

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray};
use proxy_common::net::Ip;
use proxy_common::service::{FrontendKey, RangeKey, ServicePortId};

pub trait Slots<V> {
    fn slot(&'static self, index: u32) -> Option<&'static mut V>;
}

pub trait Entries<K, V> {
    /// The memory of a removed entry is reused at once: don't hold on to it.
    fn entry(&'static self, key: &K) -> Option<&'static mut V>;

    /// Fails if the key exists or the map is full.
    fn add(&self, key: &K, value: &V) -> bool;

    fn put(&self, key: &K, value: &V) -> bool;
}

macro_rules! slots {
    ($($map:ident),+) => {$(
        impl<V, const N: usize, const FLAGS: usize> Slots<V> for $map<V, N, FLAGS> {
            #[inline(always)]
            fn slot(&'static self, index: u32) -> Option<&'static mut V> {
                // SAFETY: the slot lives as long as the map.
                self.get_ptr_mut(index).map(|value| unsafe { &mut *value })
            }
        }
    )+};
}

macro_rules! entries {
    ($($map:ident),+) => {$(
        impl<K: Copy, V, const N: usize, const FLAGS: usize> Entries<K, V> for $map<K, V, N, FLAGS> {
            #[inline(always)]
            fn entry(&'static self, key: &K) -> Option<&'static mut V> {
                // Linux 6.1 refuses a key that lies behind a subprogram's argument.
                // Large keys are all built on the stack, which has no room for a copy.
                let copy = *key;
                let key = if size_of::<K>() <= size_of::<FrontendKey>() { &copy } else { key };
                // SAFETY: the memory stays a `V` until the program returns.
                self.get_ptr_mut(key).map(|value| unsafe { &mut *value })
            }

            #[inline(always)]
            fn add(&self, key: &K, value: &V) -> bool {
                self.insert(key, value, BPF_NOEXIST.into()).is_ok()
            }

            #[inline(always)]
            fn put(&self, key: &K, value: &V) -> bool {
                self.insert(key, value, BPF_ANY.into()).is_ok()
            }
        }
    )+};
}

slots!(Array, PerCpuArray);
entries!(HashMap, LruHashMap);

/// A [`RangeKey`] after its prefix length, which aya declares itself.
#[repr(C)]
pub struct RangeAddress {
    service_port: [u32; 2],
    network: [u8; 16],
}

/// Whether one of `owner`'s ranges holds `address`.
#[inline(always)]
pub fn in_ranges<const N: usize>(
    ranges: &LpmTrie<RangeAddress, u8, N>,
    owner: ServicePortId,
    address: Ip,
) -> bool {
    let RangeKey {
        prefix_len,
        service_port,
        network,
    } = RangeKey::new(owner, address, 128);
    ranges
        .get(&Key::new(
            prefix_len,
            RangeAddress {
                service_port,
                network,
            },
        ))
        .is_some()
}
