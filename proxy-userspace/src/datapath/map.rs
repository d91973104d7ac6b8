//! A map with the types of its keys and values.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Result, ensure};
use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice_mut, pod_read_unaligned};

use super::sys::{Access, RawMap};

#[derive(Clone, Debug)]
pub struct Map<K, V> {
    raw: Arc<RawMap>,
    types: PhantomData<fn(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub fn new(raw: Arc<RawMap>) -> Result<Self> {
        let (found, expected) = (
            (raw.key_size, raw.value_size),
            (size_of::<K>(), size_of::<V>()),
        );
        ensure!(
            found == expected,
            "its keys and values have {found:?} bytes, not {expected:?}"
        );
        Ok(Self {
            raw,
            types: PhantomData,
        })
    }

    pub fn raw(&self) -> &RawMap {
        &self.raw
    }

    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::zeroed();
        Ok(self
            .raw
            .get_as(Access::Plain, bytes_of(key), bytes_of_mut(&mut value))?
            .then_some(value))
    }

    /// Each CPU's value in a per-CPU map.
    pub fn get_per_cpu(&self, key: &K) -> io::Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.raw.values_per_key];
        self.raw
            .get_as(Access::Plain, bytes_of(key), cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.raw
            .put_as(Access::Plain, bytes_of(key), bytes_of(value))
    }

    /// Does nothing if the entry isn't there.
    pub fn replace(&self, key: &K, value: &V) -> io::Result<()> {
        match (self.raw).put_as(Access::Existing, bytes_of(key), bytes_of(value)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// An entry that is already gone is no error.
    pub fn remove(&self, key: &K) -> io::Result<()> {
        self.raw.remove(bytes_of(key)).map(drop)
    }

    pub fn scan(&self, mut visit: impl FnMut(K, V)) -> io::Result<()> {
        self.raw
            .scan(|key, value| visit(pod_read_unaligned(key), pod_read_unaligned(value)))
    }

    /// For a map whose entries the programs renew.
    pub fn retain(&self, is_kept: impl Fn(&V) -> bool) -> io::Result<()> {
        let mut expired = Vec::new();
        self.scan(|key, value| expired.extend((!is_kept(&value)).then_some(key)))?;
        for key in expired {
            // It may have been renewed since the scan.
            if (self.get(&key)?).is_some_and(|value| !is_kept(&value)) {
                self.remove(&key)?;
            }
        }
        Ok(())
    }

    pub fn describe(&self) -> io::Result<String>
    where
        K: fmt::Debug,
        V: fmt::Debug,
    {
        const ARRAYS: [u32; 2] = [2, 6];
        let mut text = String::new();
        self.raw.scan(|key, values| {
            let key: K = pod_read_unaligned(key);
            // A per-CPU map has several.
            for value in values.chunks_exact(size_of::<V>()) {
                if !ARRAYS.contains(&self.raw.kind) || value.iter().any(|byte| *byte != 0) {
                    text += &format!("{key:?} => {:?}\n", pod_read_unaligned::<V>(value));
                }
            }
        })?;
        Ok(text)
    }

    pub fn entries(&self) -> io::Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.scan(|key, value| entries.push((key, value)))?;
        Ok(entries)
    }
}
