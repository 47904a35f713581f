//! Bookmarks: how far a source has read, saved in step with the events that it has read.
//!
//! A source that can get its events again, from a file or from another Millpond, takes each of them once by this rule:
//! after a crash, either a batch and its bookmarks are both there, or neither is.
//!
//! - A batch that becomes one record carries its bookmarks in that record. A start reads them from there if the
//!   ledger is older.
//! - A batch that becomes several records appends them as pending. One transition of one ledger then commits them all,
//!   and stores the bookmarks. A retry of rejects uses the same method.
//!
//! Each of the source's journals then gets a copy. Where the copies differ after a crash, the higher version counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::append::Appended;
use super::channel::Channel;
use super::ledger::{BOOKMARKS, Bookmark, Transfer};

/// The bookmarks of one source, each under a key of the source's choice.
pub struct Bookmarks {
    /// What the stored keys begin with.
    prefix: String,
    /// The journals of the source's channels.
    journals: Mutex<Vec<Arc<Channel>>>,
    last_version: AtomicU64,
}

impl Bookmarks {
    pub fn new(source: &str) -> Self {
        Self { prefix: format!("{source} "), journals: Mutex::default(), last_version: AtomicU64::new(0) }
    }

    /// Gathers the newest bookmarks from all open journals into those that the source feeds from now on. So a source
    /// keeps its place when it gets another channel.
    pub async fn keep_in(&self, own: Vec<Arc<Channel>>, all: &[Arc<Channel>]) {
        self.journals.lock().clone_from(&own);
        let mut keys = Vec::new();
        for journal in all {
            for bookmark in self.stored_in(journal, "") {
                self.last_version.fetch_max(bookmark.version, Relaxed);
                own.iter().for_each(|journal| bookmark.store_if_newer(&mut journal.sections()));
                keys.push(bookmark.key);
            }
        }
        if keys.is_empty() {
            return;
        }
        self.save().await;
        for other in all.iter().filter(|journal| !own.iter().any(|one| Arc::ptr_eq(one, journal))) {
            let mut sections = other.sections();
            keys.iter().for_each(|key| BOOKMARKS.remove(&mut sections, key));
        }
    }

    fn stored_in(&self, journal: &Channel, start: &str) -> Vec<Bookmark> {
        Bookmark::all_in(&journal.sections(), &format!("{}{start}", self.prefix))
    }

    fn journals(&self) -> Vec<Arc<Channel>> {
        self.journals.lock().clone()
    }

    /// The values whose keys begin with `start`, by the rest of their keys.
    pub fn all<T: DeserializeOwned>(&self, start: &str) -> BTreeMap<String, T> {
        let stored = self.journals().first().map(|journal| self.stored_in(journal, start)).unwrap_or_default();
        let entry = |bookmark: Bookmark| {
            let rest = bookmark.key[self.prefix.len() + start.len()..].to_owned();
            Some((rest, serde_json::from_str(bookmark.value.get()).ok()?))
        };
        stored.into_iter().filter_map(entry).collect()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let stored = BOOKMARKS.get(&self.journals().first()?.sections(), &format!("{}{key}", self.prefix))?;
        serde_json::from_str(stored.value.get()).ok()
    }

    /// Makes a bookmark, which counts once it is put with a batch, or noted.
    pub fn draft(&self, key: &str, value: &impl Serialize) -> Bookmark {
        Bookmark {
            key: format!("{}{key}", self.prefix),
            version: self.last_version.fetch_add(1, Relaxed) + 1,
            value: serde_json::value::to_raw_value(value).expect("a bookmark has only text and numbers"),
        }
    }

    /// Stores the bookmarks in each journal. They reach the disk at the latest by [`Self::save`].
    pub fn note(&self, bookmarks: &[Bookmark]) {
        self.change(bookmarks, &[]);
    }

    /// Stores some bookmarks and removes those with these keys, in one transition of each journal.
    pub fn change(&self, stored: &[Bookmark], removed: &[String]) {
        for journal in self.journals() {
            let mut sections = journal.sections();
            stored.iter().for_each(|bookmark| bookmark.store(&mut sections));
            removed.iter().for_each(|key| BOOKMARKS.remove(&mut sections, &format!("{}{key}", self.prefix)));
        }
    }

    pub fn remove(&self, key: &str) {
        self.change(&[], &[key.to_owned()]);
    }

    pub async fn save(&self) {
        join_all(self.journals().iter().map(|journal| journal.save())).await;
    }
}

/// Commits the pending records of one batch together with its bookmarks, and publishes the records. `home` is the
/// journal that `transfer` names.
pub async fn commit(home: &Channel, transfer: Transfer, bookmarks: &[Bookmark], records: Vec<Appended>) {
    {
        let mut ledger = home.ledger();
        transfer.commit(&mut ledger);
        bookmarks.iter().for_each(|bookmark| bookmark.store(ledger.sections_mut()));
    }
    home.save().await;
    let journals: Vec<_> = records.iter().map(|record| record.channel().clone()).collect();
    records.into_iter().for_each(Appended::publish);
    join_all(journals.iter().map(|journal| journal.save())).await;
    transfer.forget(home);
}
