//! A channel: numbered events in checksummed segments, and the ledger of what has been delivered.
//!
//! An event is waiting, owned or delivered. Ownership is a value, [`Owned`]: dropping it for any reason puts its events
//! back to waiting, and only [`Owned::deliver`] ends them.

mod append;
pub mod ledger;
mod open;
mod record;
mod rejects;
mod segment;
mod take;
#[cfg(test)]
mod tests;
mod upkeep;

use std::collections::BTreeMap;
use std::future::Future;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use roaring::RoaringTreemap;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use append::{Appended, Full};
pub use open::undelivered_in;
pub use rejects::{REJECT_FILE, Reject};
pub use take::{Hold, Owned, Replay, Taken};

use crate::counter::Counter;
use crate::disk::Directory;
use crate::env::Env;
use ledger::{Copies, FileEntry, FileId, Ledger, SaveError};
use record::Record;
use segment::{Cursor, Segment};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub name: String,
    pub dir: PathBuf,
    pub kind: Kind,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Answers once a batch is written, which survives a crash of the process.
    Memory,
    /// Answers once it is synced, which survives a power loss.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub capacity: u64,
    pub keep_alive: Duration,
    pub min_free_bytes: u64,
    pub max_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JournalId(pub u32);

impl std::fmt::Display for JournalId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:08x}", self.0)
    }
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub put_attempts: Counter,
    pub put: Counter,
    pub put_errors: Counter,
    pub taken: Counter,
    pub take_errors: Counter,
    pub delivered: Counter,
    pub rejected: Counter,
    pub lost: Counter,
    pub syncs: Counter,
    pub ledger_errors: Counter,
}

/// Locks are taken in the order of the fields.
pub struct Channel {
    pub name: String,
    pub dir: PathBuf,
    pub kind: Kind,
    pub id: JournalId,
    pub env: Env,
    pub stats: Stats,
    rejecting: tokio::sync::Mutex<()>,
    /// The copies, and the change that they hold.
    saved: Arc<tokio::sync::Mutex<(Copies, u64)>>,
    /// The number up to which the segments are synced.
    synced: tokio::sync::Mutex<u64>,
    cursor: Mutex<Option<Cursor>>,
    tail: Mutex<append::Tail>,
    state: Mutex<State>,
    /// What a crash before this start may have left half written.
    unsure: std::ops::Range<u64>,
    readable: Notify,
    room: Notify,
    closed: CancellationToken,
    /// Holds the lock.
    directory: Arc<dyn Directory>,
}

struct State {
    limits: Limits,
    ledger: Ledger,
    /// Counts changes to the ledger.
    change: u64,
    waiting: RoaringTreemap,
    /// Events that are appended and not yet readable.
    unpublished: u64,
    /// First numbers of records that are neither waiting nor with a file yet.
    in_transit: Tally<u64>,
    /// Ends of the periods that have events in unfinished files, or parked.
    holds: Tally<i64>,
    /// By first number. Spares the sinks a read while they keep up.
    recent: BTreeMap<u64, Record>,
    recent_bytes: usize,
    segments: BTreeMap<u64, Segment>,
    segment_bytes: u64,
    /// The segment that is being appended to.
    active: Option<u64>,
    reject_bytes: u64,
    free_bytes: u64,
}

#[derive(Default)]
struct Tally<K>(BTreeMap<K, u32>);

impl<K: Ord + Copy> Tally<K> {
    fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }

    fn remove(&mut self, key: K) {
        if let Some(count @ 2..) = self.0.remove(&key) {
            self.0.insert(key, count - 1);
        }
    }

    fn min(&self) -> Option<K> {
        self.0.keys().next().copied()
    }
}

impl State {
    fn backlog(&self) -> u64 {
        self.waiting.len() + self.unpublished
    }

    fn bytes(&self) -> u64 {
        self.segment_bytes + self.reject_bytes
    }

    fn segment_end(&self, first: u64) -> u64 {
        self.segments.range(first + 1..).next().map_or(self.ledger.next, |(next, _)| *next)
    }

    fn sealed(&self) -> impl Iterator<Item = &Segment> {
        self.segments.values().filter(|segment| Some(segment.first) != self.active)
    }

    fn undelivered_in(&self, segment: &Segment) -> u64 {
        self.ledger.undelivered.range_cardinality(segment.first..self.segment_end(segment.first))
    }

    fn short_of_disk(&self) -> bool {
        self.free_bytes < self.limits.min_free_bytes
            || self.limits.max_bytes.is_some_and(|max| self.bytes() >= max / 10 * 9)
    }
}

/// What the monitor shows of a channel.
pub struct Overview {
    pub limits: Limits,
    pub backlog: u64,
    pub undelivered: u64,
    pub oldest_ms: Option<i64>,
    pub bytes: u64,
    pub reject_bytes: u64,
    pub free_bytes: u64,
    pub full: Option<Full>,
    pub files: BTreeMap<FileId, FileEntry>,
}

impl Channel {
    /// Runs a task that ends when the channel is closed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let closed = self.closed.clone();
        self.env.spawn(async move { _ = closed.run_until_cancelled(task).await });
    }

    pub fn set_limits(&self, limits: Limits) {
        self.state.lock().limits = limits;
        self.room.notify_waiters();
    }

    pub fn ledger<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.state.lock().ledger)
    }

    /// Changes the ledger in memory. The change reaches the disk soon, or by [`Self::save`].
    pub fn amend<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        state.change += 1;
        change(&mut state.ledger)
    }

    /// Returns once every change made before the call is synced to both copies. Callers share one write.
    pub async fn save(&self) {
        let wanted = self.state.lock().change;
        let mut saved = self.saved.clone().lock_owned().await;
        while saved.1 < wanted {
            saved.0.generation += 1;
            let (bytes, change, done) = {
                let mut state = self.state.lock();
                state.ledger.undelivered.optimize();
                let done = state.sealed().filter(|segment| state.undelivered_in(segment) == 0);
                let done: Vec<u64> = done.map(|segment| segment.first).collect();
                (state.ledger.encode(saved.0.generation), state.change, done)
            };
            // The lock goes with the write, which outlives a caller that is cancelled.
            let result;
            (result, saved) = self.env.offload(move || (saved.0.write(&bytes), saved)).await;
            match result {
                Ok(()) => {
                    saved.1 = change;
                    let mut state = self.state.lock();
                    for first in done {
                        state.segments.entry(first).and_modify(|segment| segment.done = true);
                    }
                }
                Err(SaveError::Sync(error)) => self.halt_after_failed_sync(&error).await,
                Err(SaveError::Write(error)) => {
                    self.stats.ledger_errors.add(1);
                    tracing::error!(channel = self.name, dir = %self.dir.display(), "cannot write the ledger, so delivery waits: {error}. Check the disk");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn halt_after_failed_sync(&self, error: &std::io::Error) {
        let dir = self.dir.display();
        let why = format!(
            "stopping, because the disk failed to sync the journal in {dir}: {error}. Check the disk, then start Millpond again"
        );
        self.env.halt(&why).await
    }

    pub fn backlog(&self) -> u64 {
        self.state.lock().backlog()
    }

    /// Under disk pressure: the number below which events pin the oldest segment.
    pub fn pinned_below(&self) -> Option<u64> {
        let state = self.state.lock();
        let oldest = || state.sealed().find(|segment| !segment.done).map(|segment| state.segment_end(segment.first));
        state.short_of_disk().then(oldest).flatten()
    }

    pub fn overview(&self) -> Overview {
        let oldest = self.state.lock().waiting.min();
        let oldest_ms = oldest.and_then(|number| self.received_ms(number));
        let state = self.state.lock();
        Overview {
            limits: state.limits,
            backlog: state.backlog(),
            undelivered: state.ledger.undelivered.len(),
            oldest_ms,
            bytes: state.bytes(),
            reject_bytes: state.reject_bytes,
            free_bytes: state.free_bytes,
            full: state.full(),
            files: state.ledger.files.clone(),
        }
    }

    /// Saves the ledger, frees what is delivered, and ends the channel's tasks.
    pub async fn close(self: &Arc<Self>) {
        self.seal();
        self.save().await;
        self.closed.cancel();
        let channel = self.clone();
        self.env.offload(move || channel.free_segments(false)).await;
    }
}
