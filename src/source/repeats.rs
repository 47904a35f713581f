//! Takes each batch of a sending Millpond once. `sink/avro` has the sender's half.
//!
//! Only the last batch of a series can come again, so a bookmark for each series is all the memory that is needed. A
//! batch is discarded only if its content fits too. In any doubt it is kept.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, OwnedMutexGuard};

use crate::base::env::Env;
use crate::base::event::Batch;
use crate::base::limits::REMEMBERED_SERIES;
use crate::journal::Bookmark;
use crate::journal::bookmarks::Bookmarks;
use crate::net::rpc::notes::{BatchId, Run};

const COLLECTOR_ID: &str = "collector";
const SERIES: &str = "series ";

/// The last batch that the collector has taken of one series.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LastBatch {
    run: Run,
    serial: u64,
    events: u32,
    checksum: u32,
    taken_ms: i64,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    New,
    Repeat,
    /// The sender has used these numbers before, for other events. So it was cloned or restored.
    NumbersAreReused,
}

#[derive(Default)]
pub struct Repeats {
    collector_id: OnceCell<u64>,
    /// A lock for each series with a call under way. A batch may come again while its first copy is being appended.
    calls: Mutex<HashMap<u64, Weak<tokio::sync::Mutex<()>>>>,
    /// `None` until the bookmarks have been read.
    summary: Mutex<Option<Summary>>,
}

/// What follows from the bookmarks of all series.
#[derive(Default)]
struct Summary {
    series: usize,
    /// The batch with the highest serial number of each sender, by the sender's id.
    latest: HashMap<u64, LastBatch>,
}

impl LastBatch {
    pub fn of(batch: &Batch, id: BatchId, run: Run, now_ms: i64) -> Self {
        Self { run, serial: id.serial, events: batch.count, checksum: crc32fast::hash(&batch.bytes), taken_ms: now_ms }
    }

    /// `last` is of the same series, and `latest` of the same sender.
    fn judge(&self, last: Option<Self>, latest: Option<Self>) -> Verdict {
        match last {
            Some(last) if (last.serial, last.events, last.checksum) == (self.serial, self.events, self.checksum) => {
                Verdict::Repeat
            }
            Some(last) if self.serial <= last.serial => Verdict::NumbersAreReused,
            _ if latest.is_some_and(|latest| self.overlaps_another_run(latest)) => Verdict::NumbersAreReused,
            _ => Verdict::New,
        }
    }

    /// A batch that an earlier run has left in doubt keeps its number, which is below the first one of this run.
    fn overlaps_another_run(&self, latest: Self) -> bool {
        latest.run.id != self.run.id && self.run.first_serial <= latest.serial.min(self.serial)
    }
}

impl Summary {
    fn of<'a>(all: impl IntoIterator<Item = &'a LastBatch>) -> Self {
        let mut summary = Self::default();
        for last in all {
            summary.series += 1;
            summary.note(*last);
        }
        summary
    }

    fn note(&mut self, batch: LastBatch) {
        let latest = self.latest.entry(batch.run.sender).or_insert(batch);
        if batch.serial > latest.serial {
            *latest = batch;
        }
    }
}

fn key(series: u64) -> String {
    format!("{SERIES}{series:016x}")
}

impl Repeats {
    /// The id by which senders know this memory. It is on disk before any sender hears it.
    pub async fn collector_id(&self, bookmarks: &Bookmarks, env: &Env) -> u64 {
        let read_or_choose = async || {
            let id = bookmarks.get(COLLECTOR_ID).unwrap_or_else(|| env.machine.random());
            bookmarks.note(&[bookmarks.draft(COLLECTOR_ID, &id)]);
            bookmarks.save().await;
            id
        };
        *self.collector_id.get_or_init(read_or_choose).await
    }

    /// The result must be held from [`Self::judge`] until the batch is taken or refused.
    pub async fn lock(&self, series: u64) -> OwnedMutexGuard<()> {
        let lock = {
            let mut calls = self.calls.lock();
            calls.retain(|_, lock| lock.strong_count() > 0);
            let lock = calls.get(&series).and_then(Weak::upgrade).unwrap_or_default();
            calls.insert(series, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    pub fn judge(&self, bookmarks: &Bookmarks, series: u64, batch: &LastBatch) -> Verdict {
        let mut summary = self.summary.lock();
        let summary = summary.get_or_insert_with(|| Summary::of(bookmarks.all(SERIES).values()));
        let last = bookmarks.get(&key(series));
        summary.series += usize::from(last.is_none());
        batch.judge(last, summary.latest.get(&batch.run.sender).copied())
    }

    pub fn bookmark(bookmarks: &Bookmarks, series: u64, batch: &LastBatch) -> Bookmark {
        bookmarks.draft(&key(series), batch)
    }

    /// Notes a batch that was taken. Past the limit, it forgets the series that have been silent for longest.
    pub fn taken(&self, bookmarks: &Bookmarks, batch: LastBatch) {
        let Some(summary) = &mut *self.summary.lock() else { return };
        summary.note(batch);
        if summary.series > REMEMBERED_SERIES + REMEMBERED_SERIES / 10 {
            let all: BTreeMap<String, LastBatch> = bookmarks.all(SERIES);
            let mut newest_first: Vec<_> = all.iter().collect();
            newest_first.sort_by_key(|(_, last)| std::cmp::Reverse(last.taken_ms));
            for (series, _) in newest_first.split_off(REMEMBERED_SERIES.min(all.len())) {
                bookmarks.remove(&format!("{SERIES}{series}"));
            }
            *summary = Summary::of(newest_first.into_iter().map(|(_, last)| last));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(run: u64, first_serial: u64, serial: u64, checksum: u32) -> LastBatch {
        LastBatch { run: Run { sender: 1, id: run, first_serial }, serial, events: 3, checksum, taken_ms: 0 }
    }

    #[test]
    fn only_the_same_number_with_the_same_content_is_a_repeat() {
        let last = Some(batch(1, 0, 7, 70));
        assert_eq!(batch(1, 0, 8, 70).judge(last, last), Verdict::New);
        assert_eq!(batch(2, 8, 7, 70).judge(last, last), Verdict::Repeat, "it comes again after a kill");
        assert_eq!(batch(1, 0, 7, 71).judge(last, last), Verdict::NumbersAreReused);
        assert_eq!(batch(2, 8, 8, 80).judge(None, last), Verdict::New, "the sender was restarted");
        assert_eq!(batch(3, 7, 6, 60).judge(None, last), Verdict::New, "another sink has left it in doubt");
        assert_eq!(batch(2, 5, 5, 50).judge(None, last), Verdict::NumbersAreReused, "the sender was restored");
    }
}
