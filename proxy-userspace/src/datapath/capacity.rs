//! How large the maps are.
//!
//! A hash map pays 16 bytes for every entry that it could hold. So the tables
//! that follow the cluster start small, and are replaced by larger ones.

use proxy_common::flow::{Bucket, WAYS};

/// A table that grows with the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Services,
    Backends,
    Members,
    Loads,
    Splits,
    ClusterIps,
    Names,
    Ranges,
}

/// No table grows beyond this unless a flag says so.
const MOST_ENTRIES: u32 = 1 << 22;

impl Table {
    pub const ALL: [Self; 8] = [
        Self::Services,
        Self::Backends,
        Self::Members,
        Self::Loads,
        Self::Splits,
        Self::ClusterIps,
        Self::Names,
        Self::Ranges,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Services => "services",
            Self::Backends => "backends",
            Self::Members => "members",
            Self::Loads => "loads",
            Self::Splits => "splits",
            Self::ClusterIps => "cluster_ips",
            Self::Names => "names",
            Self::Ranges => "ranges",
        }
    }

    pub(super) fn first_size(self) -> u32 {
        match self {
            Self::Backends => 1 << 16,
            Self::Services | Self::Members | Self::ClusterIps | Self::Names => 1 << 14,
            Self::Loads => 1 << 12,
            Self::Splits => 1 << 10,
            // A trie costs nothing until it is filled.
            Self::Ranges => MOST_ENTRIES,
        }
    }
}

/// The sizes that the operator has fixed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub frontends: Option<u32>,
    pub backends: Option<u32>,
    pub flows: Option<u32>,
}

impl Limits {
    pub fn fixed(&self, table: Table) -> Option<u32> {
        match table {
            Table::Services => self.frontends,
            Table::Backends => self.backends,
            _ => None,
        }
    }

    /// The most that the map `name`, now of `size`, can come to hold.
    pub fn ceiling(&self, name: &str, size: u32) -> u32 {
        let grows = |table: Table| table.name() == name && self.fixed(table).is_none();
        if Table::ALL.into_iter().any(grows) {
            size.max(MOST_ENTRIES)
        } else {
            size
        }
    }

    /// The size to give `table` so that it holds `needed` entries, if it may grow that far.
    pub fn grown(&self, table: Table, needed: usize) -> Option<u32> {
        let needed = u32::try_from(needed)
            .ok()
            .filter(|needed| *needed <= MOST_ENTRIES && self.fixed(table).is_none())?;
        Some((needed * 2).next_power_of_two().min(MOST_ENTRIES))
    }
}

/// 32,768 flows for each core, as kube-proxy gives conntrack, but within 1/512
/// of the memory and between 65,536 and 1,048,576.
pub(super) fn flows_for_machine() -> u32 {
    let memory = nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total());
    let cores = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
    flows_for(cores as u64, memory)
}

fn flows_for(cores: u64, memory: u64) -> u32 {
    (cores * 32_768)
        .min(memory / 512 / (size_of::<Bucket>() / WAYS) as u64)
        .clamp(1 << 16, 1 << 20) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flow_table_follows_cores_within_memory() {
        const GIB: u64 = 1 << 30;
        assert_eq!(flows_for(1, GIB), 65_536);
        assert_eq!(flows_for(8, 32 * GIB), 262_144);
        assert_eq!(flows_for(64, 109 * GIB / 16), 131_072);
        assert_eq!(flows_for(256, 1024 * GIB), 1 << 20);
    }

    #[test]
    fn only_tables_without_a_flag_grow() {
        let limits = Limits {
            frontends: Some(10),
            ..Limits::default()
        };
        assert_eq!(limits.grown(Table::Services, 11), None);
        assert_eq!(limits.ceiling("services", 10), 10);
        assert_eq!(limits.ceiling("backends", 65_536), MOST_ENTRIES);
        assert_eq!(limits.grown(Table::Backends, 500_000), Some(1 << 20));
        assert_eq!(limits.grown(Table::Backends, 5_000_000), None);
    }
}
