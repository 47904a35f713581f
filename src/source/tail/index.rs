//! Finds followed files by something that several of them may share, without a pass over all of them.

use std::collections::HashMap;
use std::hash::Hash;

use smallvec::SmallVec;

/// The number under which a file is followed. An older file has a lower one.
pub type Key = u64;

pub struct Index<T>(HashMap<T, SmallVec<[Key; 2]>>);

impl<T: Eq + Hash> Index<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// In ascending order.
    pub fn get(&self, value: &T) -> &[Key] {
        self.0.get(value).map_or(&[], |keys| keys)
    }

    pub fn add(&mut self, value: T, key: Key) {
        let keys = self.0.entry(value).or_default();
        keys.insert(keys.partition_point(|other| *other < key), key);
    }

    pub fn remove(&mut self, value: &T, key: Key) {
        let Some(keys) = self.0.get_mut(value) else { return };
        keys.retain(|other| *other != key);
        if keys.is_empty() {
            self.0.remove(value);
        }
    }
}
