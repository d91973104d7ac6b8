//! The maps that describe Services, as a group.

use std::io;
use std::ops::RangeInclusive;

use proxy_common::net::{Ip, UDP};
use proxy_common::outlier::Ramp;
use proxy_common::prefilter::{FilterBit, PREFILTER_WORDS};
use proxy_common::service::{
    Backend, BackendKey, ClusterIp, Frontend, FrontendKey, FrontendKind, Load, Member, MemberKey,
    NodeId, RangeKey, ServicePortId, Set,
};
use proxy_common::split::Split;

use super::audit::Audited;
use super::cache::{Cache, Store, UnpaddedName};
use crate::datapath::Maps;

macro_rules! tables {
    ($($name:ident: $key:ty => $value:ty = $adopt:ident,)+) => {
        pub struct Tables {
            $(pub $name: Cache<$key, $value>,)+
        }

        impl Tables {
            pub fn adopt(maps: &Maps) -> io::Result<Self> {
                Ok(Self { $($name: Cache::$adopt(maps.$name.clone())?,)+ })
            }

            /// Call it before another thread makes larger copies of some maps.
            pub fn begin_growth(&mut self) {
                $(self.$name.begin_growth();)+
            }

            /// Brings the larger copies among `maps` up to date.
            pub fn catch_up(&self, maps: &Maps) -> io::Result<()> {
                $(if maps.$name.capacity() > self.$name.capacity() {
                    self.$name.catch_up(&maps.$name)?;
                })+
                Ok(())
            }

            /// Writes to those copies too, from now on.
            pub fn switch_to(&mut self, maps: &Maps) {
                $(if maps.$name.capacity() > self.$name.capacity() {
                    self.$name.switch_to(maps.$name.clone());
                })+
            }

            /// Call it once no program reads the smaller maps, or if the copies came to nothing.
            pub fn end_growth(&mut self) {
                $(self.$name.end_growth();)+
            }

            /// The entries and capacity of the table `name`.
            pub(super) fn usage(&self, name: &str) -> Option<(usize, usize)> {
                match name {
                    $(stringify!($name) => Some((self.$name.entry_count(), self.$name.capacity())),)+
                    _ => None,
                }
            }

            /// Whether any entry has been removed since the last call.
            pub fn take_freed(&mut self) -> bool {
                false $(| std::mem::take(&mut self.$name.has_freed))+
            }

            /// Packs those that are due, and returns whether any was.
            pub fn pack(&mut self) -> bool {
                false $(| self.$name.pack())+
            }

            /// Each table with its name, in the order in which to repair them.
            pub fn audited(&mut self) -> Vec<(&'static str, &mut dyn Audited)> {
                vec![$((stringify!($name), &mut self.$name),)+]
            }
        }
    };
}

// What a frontend leads to comes before the frontends, here as in every write.
tables! {
    prefilter: u32 => u64 = adopt,
    names: ServicePortId => UnpaddedName = adopt,
    ranges: RangeKey => u8 = adopt,
    loads: MemberKey => Load = adopt_counters,
    members: MemberKey => Member = adopt,
    ramps: MemberKey => Ramp = adopt,
    backends: BackendKey => Backend = adopt,
    splits: BackendKey => Split = adopt,
    services: FrontendKey => Frontend = adopt,
    cluster_ips: Ip => ClusterIp = adopt,
}

/// A Service range wider than this many bits has its unallocated addresses
/// dropped only in the part that they cover.
const MOST_BITS_PER_RANGE: u128 = 4096;

pub fn frontend_bit(key: &FrontendKey, frontend: &Frontend) -> FilterBit {
    match frontend.kind() {
        FrontendKind::ClusterIp => FilterBit::cluster_range(key.address),
        FrontendKind::NodePort => FilterBit::node_port(key.port),
        FrontendKind::LoadBalancer | FrontendKind::ExternalIp => {
            FilterBit::external((key.address, key.port))
        }
    }
}

pub fn member_bit(key: &MemberKey, member: &Member) -> Option<FilterBit> {
    (member.protocol == UDP).then(|| FilterBit::udp_backend((key.address, key.port)))
}

pub fn backend_bit(backend: &Backend) -> Option<FilterBit> {
    (backend.node == NodeId::LOCAL).then(|| FilterBit::local_backend(backend.endpoint()))
}

pub fn service_range_bits(range: &RangeKey) -> impl Iterator<Item = FilterBit> + use<> {
    let host_bits = (64 + 128_u32).saturating_sub(range.prefix_len);
    let bits = 1_u128
        .checked_shl(host_bits.saturating_sub(16))
        .unwrap_or(u128::MAX)
        .min(MOST_BITS_PER_RANGE);
    let first = u128::from_be_bytes(range.network);
    (0..bits).map(move |step| {
        FilterBit::cluster_range(Ip {
            octets: (first | step << 16).to_be_bytes(),
        })
    })
}

/// The keys of a set from slot `first` on. `set` is the key of any of its slots.
pub fn slots_from(set: BackendKey, first: u32) -> RangeInclusive<BackendKey> {
    BackendKey { slot: first, ..set }..=BackendKey {
        slot: u32::MAX,
        ..set
    }
}

/// The keys of all of a port's sets, from the branch `first` on.
pub fn branches_from(id: ServicePortId, first: u8) -> RangeInclusive<BackendKey> {
    let start = BackendKey::new(id, Set::Cluster, 0).in_branch(first);
    start..=BackendKey {
        set: u32::MAX,
        ..start
    }
}

pub fn members_of(id: ServicePortId) -> RangeInclusive<MemberKey> {
    MemberKey::turns(id, 0)..=MemberKey::new(id, (Ip { octets: [0xff; 16] }, u16::MAX))
}

impl Tables {
    /// The keys of `owner`'s ranges. They sort by length first, so each is looked up in turn.
    pub fn ranges_of(&self, owner: ServicePortId) -> Vec<RangeKey> {
        let mut found = Vec::new();
        let mut next = self.ranges.iter().next().map(|(key, _)| key.prefix_len);
        while let Some(prefix_len) = next {
            let key = |byte| RangeKey {
                prefix_len,
                ..RangeKey::new(owner, Ip { octets: [byte; 16] }, 0)
            };
            found.extend(self.ranges.range(key(0)..=key(0xff)).map(|(key, _)| *key));
            next = self
                .ranges
                .range(
                    RangeKey {
                        prefix_len: prefix_len + 1,
                        ..RangeKey::default()
                    }..,
                )
                .next()
                .map(|(key, _)| key.prefix_len);
        }
        found
    }

    /// Sets a bit. Only [`Self::tidy_prefilter`] clears one: a stale bit is harmless.
    pub fn set_bit(&mut self, bit: FilterBit) -> io::Result<()> {
        let word = self.prefilter.get(&bit.word()).copied().unwrap_or(0);
        self.prefilter.put(bit.word(), word | bit.mask()).map(drop)
    }

    pub fn prefilter_bits(&self) -> u32 {
        self.prefilter
            .iter()
            .map(|(_, word)| word.count_ones())
            .sum()
    }

    /// Leaves exactly the bits that the other tables call for.
    pub fn tidy_prefilter(&mut self) -> io::Result<()> {
        let frontends = self
            .services
            .iter()
            .map(|(key, frontend)| frontend_bit(key, frontend));
        let cluster_ips = self
            .cluster_ips
            .iter()
            .map(|(ip, _)| FilterBit::cluster_range(*ip));
        let members = self
            .members
            .iter()
            .filter_map(|(key, member)| member_bit(key, member));
        let ranges = self.ranges_of(ServicePortId::NONE);
        let mut words = vec![0; PREFILTER_WORDS];
        for bit in frontends
            .chain(cluster_ips)
            .chain(members)
            .chain(
                self.backends
                    .iter()
                    .filter_map(|(_, backend)| backend_bit(backend)),
            )
            .chain(ranges.iter().flat_map(service_range_bits))
        {
            words[bit.word() as usize] |= bit.mask();
        }
        let differing: Vec<_> = self
            .prefilter
            .iter()
            .filter(|(index, word)| words[**index as usize] != **word)
            .map(|(index, _)| *index)
            .collect();
        differing
            .into_iter()
            .try_for_each(|index| self.prefilter.put(index, words[index as usize]).map(drop))
    }
}
