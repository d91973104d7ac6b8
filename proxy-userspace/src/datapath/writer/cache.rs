//! A copy of a kernel map that spares reads, skips needless writes, and is the
//! measure by which the map is repaired.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeBounds;
use std::{io, mem};

use bytemuck::Pod;
use proxy_common::service::PortName;

use crate::datapath::Map;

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

/// A store's value, as a cache keeps it.
pub trait Value: PartialEq {
    type Stored;

    fn of(stored: Self::Stored) -> Self;
    fn stored(&self) -> Self::Stored;
}

impl<T: Pod + PartialEq> Value for T {
    type Stored = T;

    fn of(stored: T) -> T {
        stored
    }

    fn stored(&self) -> T {
        *self
    }
}

/// A [`PortName`] without its padding, which is most of it.
#[derive(PartialEq)]
pub struct UnpaddedName(Box<str>);

impl Value for UnpaddedName {
    type Stored = PortName;

    fn of(stored: PortName) -> Self {
        Self(stored.as_str().into())
    }

    fn stored(&self) -> PortName {
        PortName::new(&self.0)
    }
}

/// Each entry changes here only after it has changed in the store, so any call
/// that fails can be made again.
pub struct Cache<K, V: Value> {
    store: Box<dyn Store<K, V::Stored>>,
    entries: BTreeMap<K, V>,
    /// The kernel programs change the values, so only the keys are checked.
    checks_values: bool,
    /// Where [`Self::spot_check`] goes on from.
    checked: Option<K>,
    /// How many entries there were after the last [`Self::pack`].
    packed_len: usize,
    pub(super) has_freed: bool,
}

impl<K: Copy + Ord, V: Value> Cache<K, V> {
    pub fn adopt(store: impl Store<K, V::Stored> + 'static) -> io::Result<Self> {
        let mut entries = Vec::new();
        store.scan(&mut |key, value| entries.push((key, V::of(value))))?;
        Ok(Self {
            store: Box::new(store),
            packed_len: entries.len(),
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
    pub fn rebind(&mut self, store: impl Store<K, V::Stored> + 'static) {
        self.store = Box::new(store);
    }

    /// Frees the gaps that insertions leave in a tree, once its size has changed
    /// by a quarter. Returns whether it has.
    pub fn pack(&mut self) -> bool {
        let is_due = self.entries.len().abs_diff(self.packed_len) > self.packed_len / 4;
        if is_due {
            self.packed_len = self.entries.len();
            self.entries = mem::take(&mut self.entries).into_iter().collect();
        }
        is_due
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
        let entry = self.entries.entry(key);
        if let Entry::Occupied(held) = &entry
            && (!self.checks_values || *held.get() == value)
        {
            return Ok(false);
        }
        self.store.put(&key, &value.stored())?;
        entry.insert_entry(value);
        Ok(true)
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
    pub fn replace(&mut self, wanted: &BTreeMap<K, V>) -> io::Result<bool>
    where
        V: Copy,
    {
        let mut has_changed = self.retain(.., |key| wanted.contains_key(key))?;
        for (key, value) in wanted {
            has_changed |= self.put(*key, *value)?;
        }
        Ok(has_changed)
    }

    fn agrees(&self, found: V::Stored, held: &V) -> bool {
        !self.checks_values || V::of(found) == *held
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
            .is_some_and(|found| self.agrees(found, value)))
    }

    /// Reads back the whole store, undoes what others have done to it, and
    /// returns the number of entries repaired.
    pub fn audit(&mut self) -> io::Result<u64> {
        let (mut intact, mut foreign) = (0, Vec::new());
        self.store
            .scan(&mut |key, found| match self.entries.get(&key) {
                Some(value) => intact += usize::from(self.agrees(found, value)),
                None => foreign.push(key),
            })?;
        foreign.iter().try_for_each(|key| self.store.remove(key))?;
        let mut repaired = foreign.len() as u64;
        if intact != self.entries.len() {
            for (key, value) in &self.entries {
                if !self
                    .store
                    .get(key)?
                    .is_some_and(|found| self.agrees(found, value))
                {
                    self.store.put(key, &value.stored())?;
                    repaired += 1;
                }
            }
        }
        Ok(repaired)
    }
}
