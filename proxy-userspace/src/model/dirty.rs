//! The Services whose plans may have changed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::{ServiceKey, Slice};

/// Each has the slice as it was before, if one slice's replacement is all that has happened to it.
#[derive(Default)]
pub struct Dirty(pub BTreeMap<ServiceKey, Option<Box<Slice>>>);

impl Dirty {
    pub fn insert(&mut self, key: ServiceKey) {
        self.0.insert(key, None);
    }

    pub(super) fn note_replaced(&mut self, key: ServiceKey, former: Slice) {
        match self.0.entry(key) {
            Entry::Vacant(clean) => drop(clean.insert(Some(former.into()))),
            Entry::Occupied(mut dirty) => {
                drop(dirty.get_mut().take_if(|first| first.name != former.name))
            }
        }
    }
}
