//! The ledger as format 2 stores it, in the encoding of `postcard`: a series of changes, of which the first starts
//! from nothing. Once the format is released, these types must never change.

use std::collections::BTreeMap;
use std::ops::Range;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::entries;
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
    reject_change: Option<RejectChange>,
    periods: BTreeMap<String, Periods>,
    tokens: BTreeMap<String, Tokens>,
    is_replacement: bool,
}

#[derive(Serialize, Deserialize)]
enum RejectChange {
    Append { len: u64 },
    Retry { first: u64, lines: Vec<Range<u64>> },
}

#[derive(Serialize, Deserialize)]
struct Tokens {
    published: Option<u64>,
    planned: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Periods {
    watermark: Option<i64>,
    /// `None` removes one.
    unmarked: BTreeMap<String, Option<Period>>,
    listed_until: Option<i64>,
    joined: bool,
    marked_local_ms: Option<i64>,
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
                marked_local_ms: periods.marked_local_ms,
            };
            (path.clone(), stored)
        });
        Self {
            next: content.next,
            certain: content.acknowledged_below,
            appended,
            delivered,
            files: files.into_iter().map(|id| (id, content.files.get(&id).map(|file| file.clone().into()))).collect(),
            last_file: content.last_file,
            counter: content.counter,
            reject_change: content.reject_change.clone().map(|change| match change {
                entries::RejectChange::Append { len } => RejectChange::Append { len },
                entries::RejectChange::Retry { first, lines } => RejectChange::Retry { first, lines },
            }),
            tokens: content
                .tokens
                .iter()
                .map(|(dir, &entries::Tokens { published, planned })| (dir.clone(), Tokens { published, planned }))
                .collect(),
            is_replacement: content.is_replacement,
            periods: periods.collect(),
        }
    }

    pub fn apply(self, content: &mut Content) {
        (content.next, content.acknowledged_below, content.is_replacement) =
            (self.next, self.certain, self.is_replacement);
        content.reject_change = self.reject_change.map(|change| match change {
            RejectChange::Append { len } => entries::RejectChange::Append { len },
            RejectChange::Retry { first, lines } => entries::RejectChange::Retry { first, lines },
        });
        content.tokens = self
            .tokens
            .into_iter()
            .map(|(dir, Tokens { published, planned })| (dir, entries::Tokens { published, planned }))
            .collect();
        (content.last_file, content.counter) = (self.last_file, self.counter);
        content.undelivered |= self.appended;
        content.undelivered -= self.delivered;
        apply_each(self.files, &mut content.files);
        for (path, stored) in self.periods {
            let periods = content.periods.entry(path).or_default();
            (periods.watermark, periods.listed_until, periods.joined) =
                (stored.watermark, stored.listed_until, stored.joined);
            periods.marked_local_ms = stored.marked_local_ms;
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
