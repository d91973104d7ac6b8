//! A copy of a kernel map that spares reads, skips needless writes, and is the
//! measure by which the map is repaired.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeBounds;

use bytemuck::Pod;

use crate::kernel::Map;

/// A kernel map, or a test's stand-in for one.
pub trait Store<K, V>: Send {
    fn get(&self, key: &K) -> io::Result<Option<V>>;
    fn put(&self, key: &K, value: &V) -> io::Result<()>;
    fn remove(&self, key: &K) -> io::Result<()>;
    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()>;
    fn capacity(&self) -> usize;
}

impl<K: Pod, V: Pod> Store<K, V> for Map<K, V> {
    fn get(&self, key: &K) -> io::Result<Option<V>> {
        self.get(key)
    }

    fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.put(key, value)
    }

    fn remove(&self, key: &K) -> io::Result<()> {
        self.remove(key)
    }

    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        self.scan(visit)
    }

    fn capacity(&self) -> usize {
        self.raw().capacity as usize
    }
}

/// Each entry changes here only after it has changed in the store, so any call
/// that fails can be made again.
pub struct Mirror<K, V> {
    store: Box<dyn Store<K, V>>,
    entries: BTreeMap<K, V>,
    /// The kernel programs change the values, so only the keys are checked.
    checks_values: bool,
    /// Where [`Self::spot_check`] goes on from.
    checked: Option<K>,
    pub(super) has_freed: bool,
}

impl<K: Copy + Ord, V: Copy + PartialEq> Mirror<K, V> {
    pub fn adopt(store: impl Store<K, V> + 'static) -> io::Result<Self> {
        let mut entries = Vec::new();
        store.scan(&mut |key, value| entries.push((key, value)))?;
        Ok(Self {
            store: Box::new(store),
            entries: entries.into_iter().collect(),
            checks_values: true,
            checked: None,
            has_freed: false,
        })
    }

    /// For a map whose entries the agent makes, and the programs then count in.
    pub fn of_counters(self) -> Self {
        Self {
            checks_values: false,
            ..self
        }
    }

    /// Goes on with a store that has the same contents.
    pub fn rebind(&mut self, store: impl Store<K, V> + 'static) {
        self.store = Box::new(store);
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    pub fn range(&self, range: impl RangeBounds<K>) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        self.entries.range(range)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter()
    }

    /// The size that the store would need for `more` entries, if it is too small.
    pub fn shortfall(&self, more: usize) -> Option<usize> {
        Some(self.entries.len() + more).filter(|needed| more > 0 && *needed > self.store.capacity())
    }

    /// The same, for entries with these keys.
    pub fn shortfall_for(&self, keys: impl Iterator<Item = K> + Clone) -> Option<usize> {
        // Most tables have room even if every key is new, which spares the lookups.
        self.shortfall(keys.clone().count())?;
        self.shortfall(keys.filter(|key| self.get(key).is_none()).count())
    }

    /// Returns whether anything changed.
    pub fn put(&mut self, key: K, value: V) -> io::Result<bool> {
        let is_current = self
            .entries
            .get(&key)
            .is_some_and(|held| self.agrees(held, &value));
        if !is_current {
            self.store.put(&key, &value)?;
            self.entries.insert(key, value);
        }
        Ok(!is_current)
    }

    /// Returns whether anything changed.
    pub fn remove(&mut self, key: &K) -> io::Result<bool> {
        if !self.entries.contains_key(key) {
            return Ok(false);
        }
        self.store.remove(key)?;
        self.entries.remove(key);
        self.has_freed = true;
        Ok(true)
    }

    /// Removes the entries in `range` that aren't wanted, last first.
    pub fn retain(
        &mut self,
        range: impl RangeBounds<K>,
        is_wanted: impl Fn(&K) -> bool,
    ) -> io::Result<bool> {
        let unwanted: Vec<_> = self
            .entries
            .range(range)
            .map(|(key, _)| *key)
            .filter(|key| !is_wanted(key))
            .collect();
        unwanted
            .iter()
            .rev()
            .try_for_each(|key| self.remove(key).map(drop))?;
        Ok(!unwanted.is_empty())
    }

    /// Makes `wanted` the whole contents.
    pub fn replace(&mut self, wanted: &BTreeMap<K, V>) -> io::Result<bool> {
        let mut has_changed = self.retain(.., |key| wanted.contains_key(key))?;
        for (key, value) in wanted {
            has_changed |= self.put(*key, *value)?;
        }
        Ok(has_changed)
    }

    fn agrees(&self, one: &V, other: &V) -> bool {
        !self.checks_values || one == other
    }

    /// Reads back the next entry, and says whether it is as it was written.
    pub fn spot_check(&mut self) -> io::Result<bool> {
        let after = self
            .checked
            .and_then(|last| self.entries.range(last..).find(|(key, _)| **key != last));
        let Some((key, value)) = after.or_else(|| self.entries.first_key_value()) else {
            return Ok(true);
        };
        self.checked = Some(*key);
        Ok(self
            .store
            .get(key)?
            .is_some_and(|found| self.agrees(&found, value)))
    }

    /// Reads back the whole store, undoes what others have done to it, and
    /// returns the number of entries repaired.
    pub fn audit(&mut self) -> io::Result<u64> {
        let (mut intact, mut foreign) = (0, Vec::new());
        self.store
            .scan(&mut |key, found| match self.entries.get(&key) {
                Some(value) => intact += usize::from(self.agrees(&found, value)),
                None => foreign.push(key),
            })?;
        foreign.iter().try_for_each(|key| self.store.remove(key))?;
        let mut repaired = foreign.len() as u64;
        if intact != self.entries.len() {
            for (key, value) in &self.entries {
                if !self
                    .store
                    .get(key)?
                    .is_some_and(|found| self.agrees(&found, value))
                {
                    self.store.put(key, value)?;
                    repaired += 1;
                }
            }
        }
        Ok(repaired)
    }
}
