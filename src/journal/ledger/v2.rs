//! The ledger as format 2 stores it, in the encoding of `postcard`: a series of changes, of which the first starts
//! from nothing. Once the format is released, these types must never change.

use std::collections::BTreeMap;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::state::{Content, Unsaved};
use super::v1::{FileEntry, Period};

#[derive(Serialize, Deserialize)]
pub struct Change {
    next: u64,
    certain: u64,
    appended: RoaringTreemap,
    delivered: RoaringTreemap,
    /// `None` removes one.
    files: BTreeMap<u64, Option<FileEntry>>,
    last_file: u64,
    counter: i64,
    rejects_len: Option<u64>,
    periods: BTreeMap<String, Periods>,
}

#[derive(Serialize, Deserialize)]
struct Periods {
    watermark: Option<i64>,
    /// `None` removes one.
    unmarked: BTreeMap<String, Option<Period>>,
    listed_until: Option<i64>,
    joined: bool,
}

impl Change {
    pub fn from_nothing(content: &Content) -> Self {
        let directories =
            content.periods.iter().map(|(path, periods)| (path.clone(), periods.unmarked.keys().cloned().collect()));
        let everything = Unsaved {
            appended: content.undelivered.clone(),
            delivered: RoaringTreemap::new(),
            files: content.files.keys().copied().collect(),
            directories: directories.collect(),
        };
        Self::new(content, everything)
    }

    pub fn new(content: &Content, Unsaved { mut appended, mut delivered, files, mut directories }: Unsaved) -> Self {
        appended.optimize();
        delivered.optimize();
        let periods = content.periods.iter().map(|(path, periods)| {
            let changed = directories.remove(path).into_iter().flatten();
            let unmarked = changed.map(|directory| {
                let period = periods.unmarked.get(&directory).map(|period| (*period).into());
                (directory, period)
            });
            let stored = Periods {
                watermark: periods.watermark,
                unmarked: unmarked.collect(),
                listed_until: periods.listed_until,
                joined: periods.joined,
            };
            (path.clone(), stored)
        });
        Self {
            next: content.next,
            certain: content.certain,
            appended,
            delivered,
            files: files.into_iter().map(|id| (id, content.files.get(&id).map(|file| file.clone().into()))).collect(),
            last_file: content.last_file,
            counter: content.counter,
            rejects_len: content.rejects_len,
            periods: periods.collect(),
        }
    }

    pub fn apply(self, content: &mut Content) {
        (content.next, content.certain, content.rejects_len) = (self.next, self.certain, self.rejects_len);
        (content.last_file, content.counter) = (self.last_file, self.counter);
        content.undelivered |= self.appended;
        content.undelivered -= self.delivered;
        apply_each(self.files, &mut content.files);
        for (path, stored) in self.periods {
            let periods = content.periods.entry(path).or_default();
            (periods.watermark, periods.listed_until, periods.joined) =
                (stored.watermark, stored.listed_until, stored.joined);
            apply_each(stored.unmarked, &mut periods.unmarked);
        }
    }
}

fn apply_each<K: Ord, V>(changes: BTreeMap<K, Option<impl Into<V>>>, map: &mut BTreeMap<K, V>) {
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key, value.into()),
            None => map.remove(&key),
        };
    }
}
