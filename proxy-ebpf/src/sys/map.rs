//! Looking up and adding map entries.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray};
use bytemuck::Pod;
use proxy_common::net::Ip;
use proxy_common::service::{RangeKey, ServicePortId};

use super::shared::Shared;

pub trait Slots<V> {
    fn slot(&self, index: u32) -> Option<Shared<V>>;
}

/// Keys and values are passed by value: Linux 6.1 refuses those that lie behind a
/// subprogram's argument.
pub trait Entries<K, V: Pod> {
    /// The memory of a removed entry is reused at once: don't hold on to it.
    fn entry(&self, key: K) -> Option<Shared<V>>;

    #[inline(always)]
    fn value(&self, key: K) -> Option<V> {
        self.entry(key).map(Shared::read)
    }

    /// Fails if the key exists or the map is full.
    fn add(&self, key: K, value: V) -> bool;

    fn put(&self, key: K, value: V) -> bool;

    /// The entry, which is added first if need be. Fails if the map is full.
    fn entry_or(&self, key: K, first: &'static V) -> Option<Shared<V>>;

    fn delete(&self, key: K);
}

macro_rules! slots {
    ($($map:ident),+) => {$(
        impl<V: Pod, const N: usize, const FLAGS: usize> Slots<V> for $map<V, N, FLAGS> {
            #[inline(always)]
            fn slot(&self, index: u32) -> Option<Shared<V>> {
                // SAFETY: the slot lives as long as the map.
                unsafe { Shared::new(self.get_ptr_mut(index)?) }
            }
        }
    )+};
}

macro_rules! entries {
    ($($map:ident),+) => {$(
        impl<K: Pod, V: Pod, const N: usize, const FLAGS: usize> Entries<K, V> for $map<K, V, N, FLAGS> {
            #[inline(always)]
            fn entry(&self, key: K) -> Option<Shared<V>> {
                // SAFETY: the memory stays a `V` until the program returns.
                unsafe { Shared::new(self.get_ptr_mut(key)?) }
            }

            #[inline(always)]
            fn add(&self, key: K, value: V) -> bool {
                self.insert(key, value, BPF_NOEXIST.into()).is_ok()
            }

            #[inline(always)]
            fn put(&self, key: K, value: V) -> bool {
                self.insert(key, value, BPF_ANY.into()).is_ok()
            }

            #[inline(always)]
            fn entry_or(&self, key: K, first: &'static V) -> Option<Shared<V>> {
                let found = self.get_ptr_mut(&key).or_else(#[inline(always)] || {
                    let _ = self.insert(&key, first, BPF_NOEXIST.into());
                    self.get_ptr_mut(&key)
                });
                // SAFETY: as for `entry`.
                unsafe { Shared::new(found?) }
            }

            #[inline(always)]
            fn delete(&self, key: K) {
                let _ = self.remove(key);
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
