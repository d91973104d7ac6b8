//! The agent's copy of a kernel map. It saves reads, skips needless writes, and says what the
//! map should hold.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::{io, mem};

use bytemuck::Pod;
use proxy_common::service::PortName;

use super::audit::{Audited, Checksums, Scan};
use crate::datapath::Map;

/// A kernel map, or a test's stand-in for one.
pub trait Store<K, V>: Send + Sync {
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
pub trait Value: PartialEq + Hash + 'static {
    type Stored;

    fn of(stored: Self::Stored) -> Self;
    fn stored(&self) -> Self::Stored;
}

impl<T: Pod + PartialEq + Hash> Value for T {
    type Stored = T;

    fn of(stored: T) -> T {
        stored
    }

    fn stored(&self) -> T {
        *self
    }
}

/// A [`PortName`] without its padding, which is most of it.
#[derive(PartialEq, Hash)]
pub struct UnpaddedName(Box<str>);

impl UnpaddedName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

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
    store: Arc<dyn Store<K, V::Stored>>,
    growth: Growth<K, V::Stored>,
    entries: BTreeMap<K, V>,
    checksums: Checksums,
    /// Unset if the kernel programs change the values, so that only the keys can be checked.
    checks_values: bool,
    /// Where [`Audited::spot_check`] goes on from.
    checked: Option<K>,
    /// How many entries there were after the last [`Self::pack`].
    packed_len: usize,
    pub(super) has_freed: bool,
}

/// The steps of replacing a store with a larger one, while writes go on.
enum Growth<K, V> {
    None,
    /// Another thread is copying the store. These keys have changed since it began.
    Copying(BTreeSet<K>),
    /// Some programs still read this earlier store, so it gets every write too.
    Switching(Arc<dyn Store<K, V>>),
}

impl<K: Copy + Ord + Hash + 'static, V: Value> Cache<K, V> {
    pub fn adopt(store: impl Store<K, V::Stored> + 'static) -> io::Result<Self> {
        Self::read(Arc::new(store), true)
    }

    /// For a map whose entries the agent makes, and the programs then count in.
    pub fn adopt_counters(store: impl Store<K, V::Stored> + 'static) -> io::Result<Self> {
        Self::read(Arc::new(store), false)
    }

    fn read(store: Arc<dyn Store<K, V::Stored>>, checks_values: bool) -> io::Result<Self> {
        let (mut entries, mut checksums) = (Vec::new(), Checksums::default());
        store.scan(&mut |key, value| {
            let value = V::of(value);
            checksums.toggle(&key, checks_values.then_some(&value));
            entries.push((key, value));
        })?;
        Ok(Self {
            store,
            growth: Growth::None,
            packed_len: entries.len(),
            entries: entries.into_iter().collect(),
            checksums,
            checks_values,
            checked: None,
            has_freed: false,
        })
    }

    /// Call it before another thread copies the store.
    pub fn begin_growth(&mut self) {
        self.growth = Growth::Copying(BTreeSet::new());
    }

    /// Writes to `copy` whatever has changed since [`Self::begin_growth`].
    pub fn catch_up(&self, copy: &impl Store<K, V::Stored>) -> io::Result<()> {
        let Growth::Copying(changed) = &self.growth else {
            return Ok(());
        };
        changed.iter().try_for_each(|key| match self.get(key) {
            Some(value) => copy.put(key, &value.stored()),
            None => copy.remove(key),
        })
    }

    /// Goes on with a `copy` that has caught up. Until [`Self::end_growth`], the earlier store
    /// is written too, and sets the capacity.
    pub fn switch_to(&mut self, copy: impl Store<K, V::Stored> + 'static) {
        self.growth = Growth::Switching(mem::replace(&mut self.store, Arc::new(copy)));
    }

    pub fn end_growth(&mut self) {
        self.growth = Growth::None;
    }

    pub fn capacity(&self) -> usize {
        match &self.growth {
            Growth::Switching(earlier) => earlier.capacity(),
            _ => self.store.capacity(),
        }
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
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
        Some(self.entries.len() + more).filter(|needed| more > 0 && *needed > self.capacity())
    }

    /// The same, for entries with these keys.
    pub fn shortfall_for(&self, keys: impl Iterator<Item = K> + Clone) -> Option<usize> {
        // Most tables have the capacity even if every key is new, which spares the lookups.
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
        self.growth
            .write(&*self.store, key, Some(&value.stored()))?;
        if let Entry::Occupied(held) = &entry {
            self.checksums
                .toggle(&key, self.checks_values.then_some(held.get()));
        }
        self.checksums
            .toggle(&key, self.checks_values.then_some(&value));
        entry.insert_entry(value);
        Ok(true)
    }

    /// Returns whether anything changed.
    pub fn remove(&mut self, key: &K) -> io::Result<bool> {
        let Entry::Occupied(held) = self.entries.entry(*key) else {
            return Ok(false);
        };
        self.growth.write(&*self.store, *key, None)?;
        let value = held.remove();
        self.checksums
            .toggle(key, self.checks_values.then_some(&value));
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
}

impl<K: Ord, V> Growth<K, V> {
    /// Puts `value` in `store`, or removes the key if there is none.
    fn write(&mut self, store: &dyn Store<K, V>, key: K, value: Option<&V>) -> io::Result<()> {
        let write = |store: &dyn Store<K, V>| match value {
            Some(value) => store.put(&key, value),
            None => store.remove(&key),
        };
        write(store)?;
        match self {
            Self::None => {}
            Self::Copying(changed) => drop(changed.insert(key)),
            Self::Switching(earlier) => write(&**earlier)?,
        }
        Ok(())
    }
}

impl<K: Copy + Ord + Hash + 'static, V: Value> Audited for Cache<K, V> {
    fn begin_audit(&mut self) -> Scan {
        self.checksums.forget_changes();
        let (store, checks_values) = (self.store.clone(), self.checks_values);
        Box::new(move || {
            let mut found = Checksums::default();
            store.scan(&mut |key, value| {
                found.toggle(&key, checks_values.then_some(&V::of(value)));
            })?;
            Ok(found)
        })
    }

    fn passes_audit(&self, found: &Checksums) -> bool {
        self.checksums.agree_where_unchanged(found)
    }

    fn spot_check(&mut self) -> io::Result<bool> {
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

    fn repair(&mut self) -> io::Result<u64> {
        let (mut intact, mut foreign) = (0, Vec::new());
        self.store
            .scan(&mut |key, found| match self.entries.get(&key) {
                Some(value) => intact += usize::from(self.agrees(found, value)),
                None => foreign.push(key),
            })?;
        foreign
            .iter()
            .try_for_each(|key| self.growth.write(&*self.store, *key, None))?;
        let mut repaired = foreign.len() as u64;
        if intact != self.entries.len() {
            for (key, value) in &self.entries {
                if !self
                    .store
                    .get(key)?
                    .is_some_and(|found| self.agrees(found, value))
                {
                    self.growth
                        .write(&*self.store, *key, Some(&value.stored()))?;
                    repaired += 1;
                }
            }
        }
        Ok(repaired)
    }
}
