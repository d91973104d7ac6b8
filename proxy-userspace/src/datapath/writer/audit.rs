//! Checking a map against its cache, without stopping the writer.
//!
//! A cache keeps checksums of its entries as it writes them. Another thread reads the map and
//! computes the same checksums, so the writer only has to compare two short lists.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

/// Entries are spread over this many checksums by key. An audit skips those that change while it
/// runs, and still checks the others.
const SHARDS: usize = 1024;

/// Reads a whole map. It may run on any thread.
pub type Scan = Box<dyn FnOnce() -> io::Result<Checksums> + Send>;

/// A map that the agent keeps a cache of.
pub trait Audited {
    fn begin_audit(&mut self) -> Scan;

    /// Whether the last [`Scan`] found what the cache holds.
    fn passes_audit(&self, found: &Checksums) -> bool;

    /// Reads back one entry, a different one each time, and says whether it is as it was written.
    fn spot_check(&mut self) -> io::Result<bool>;

    /// Undoes what others have done to the map, and returns the number of entries repaired.
    fn repair(&mut self) -> io::Result<u64>;
}

pub struct Checksums {
    sums: Vec<u32>,
    has_changed: Vec<bool>,
}

impl Default for Checksums {
    fn default() -> Self {
        Self {
            sums: vec![0; SHARDS],
            has_changed: vec![false; SHARDS],
        }
    }
}

impl Checksums {
    /// Adds an entry, or takes it out if it was added before.
    pub(super) fn toggle(&mut self, key: &impl Hash, value: impl Hash) {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let shard = hasher.finish() as usize % SHARDS;
        value.hash(&mut hasher);
        self.sums[shard] ^= hasher.finish() as u32;
        self.has_changed[shard] = true;
    }

    pub(super) fn forget_changes(&mut self) {
        self.has_changed.fill(false);
    }

    pub(super) fn agree_where_unchanged(&self, found: &Self) -> bool {
        (0..SHARDS).all(|shard| self.has_changed[shard] || self.sums[shard] == found.sums[shard])
    }
}
