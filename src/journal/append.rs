//! The way into a channel: admit, append, sync, and then publish or cancel.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::record::Record;
use super::segment::Segment;
use super::{Channel, Kind, State};
use crate::disk::DiskFile;
use crate::event::Batch;

/// What a record costs in memory besides its events.
const RECORD_OVERHEAD: usize = 2048;

/// Why a channel admits no batch.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Full {
    #[error(
        "its backlog has reached capacity = {0}. See whether its sinks deliver, or raise capacity, which costs only disk"
    )]
    Backlog(u64),
    #[error(
        "its journal has reached maxJournalBytes = {0}. Mend paused sinks and parked directories, rename the reject file, or raise the limit"
    )]
    Journal(u64),
    #[error("its disk has less than minimumRequiredSpace = {0} bytes free. Free some space")]
    Disk(u64),
}

impl State {
    pub(super) fn full(&self) -> Option<Full> {
        let limits = self.limits;
        if self.free_bytes < limits.min_free_bytes {
            Some(Full::Disk(limits.min_free_bytes))
        } else if let Some(max) = limits.max_bytes.filter(|max| self.bytes() >= *max) {
            Some(Full::Journal(max))
        } else {
            (self.backlog() >= limits.capacity).then_some(Full::Backlog(limits.capacity))
        }
    }
}

/// The end of the journal.
pub(super) struct Tail {
    next: u64,
    active: Option<Active>,
    /// Sealed segments that may hold unsynced records.
    unsynced: Vec<Arc<dyn DiskFile>>,
    names_changed: bool,
    /// Delivered segments. Overwriting one is cheaper than growing a new file, to write and to sync.
    pub spares: Vec<PathBuf>,
}

struct Active {
    file: Arc<dyn DiskFile>,
    first: u64,
    len: u64,
    limit: u64,
}

impl Tail {
    pub fn new(next: u64, spares: Vec<PathBuf>) -> Self {
        Self { next, active: None, unsynced: Vec::new(), names_changed: false, spares }
    }
}

impl Record {
    pub(super) fn weight(&self) -> usize {
        self.batch.bytes.len() + RECORD_OVERHEAD
    }
}

impl Channel {
    pub fn full(&self) -> Option<Full> {
        self.state.lock().full()
    }

    /// The number that the next event gets.
    pub fn end(&self) -> u64 {
        self.state.lock().ledger.next
    }

    /// Waits for room, up to `keep-alive` from `since`. Any room admits any batch, so none is too large for ever.
    pub async fn admit(&self, since: tokio::time::Instant) -> Result<(), Full> {
        loop {
            let room = self.room.notified();
            let (full, keep_alive) = {
                let state = self.state.lock();
                (state.full(), state.limits.keep_alive)
            };
            let Some(full) = full else { return Ok(()) };
            tokio::time::timeout_at(since + keep_alive, room).await.map_err(|_| full)?;
        }
    }

    /// Writes a batch to the page cache. After an error, the journal holds none of it.
    pub fn append(&self, batch: Batch, received_ms: i64) -> io::Result<Appended<'_>> {
        let count = u64::from(batch.count);
        let mut record = Record { numbers: 0..count, received_ms, batch, offsets: Bytes::new() };
        let mut header = record.header();

        let mut tail = self.tail.lock();
        header.first = tail.next;
        record.numbers = header.first..header.end();
        let written = self.active(&mut tail).and_then(|active| {
            active.file.write(active.len, &[&header.encode(active.first), &record.batch.bytes])?;
            active.len += header.stored_len();
            Ok(active.first)
        });
        let first = written.inspect_err(|_| self.stats.put_errors.add(1))?;
        tail.next = header.end();

        let mut state = self.state.lock();
        state.segments.entry(first).and_modify(|segment| {
            segment.bytes += header.stored_len();
            segment.events += count;
        });
        state.segment_bytes += header.stored_len();
        state.free_bytes = state.free_bytes.saturating_sub(header.stored_len());
        state.ledger.undelivered.insert_range(record.numbers.clone());
        state.ledger.next = header.end();
        if self.kind == Kind::Memory {
            state.ledger.certain = header.end();
        }
        state.unpublished += count;
        state.in_transit.add(header.first);
        Ok(Appended { channel: self, record })
    }

    fn active<'a>(&self, tail: &'a mut Tail) -> io::Result<&'a mut Active> {
        if tail.active.as_ref().is_some_and(|active| active.len >= active.limit) {
            self.seal_locked(tail);
        }
        let active = match tail.active.take() {
            Some(active) => active,
            None => {
                let segment = Segment::new(tail.next);
                let path = segment.path(&self.dir);
                if let Some(spare) = tail.spares.pop() {
                    // If it is gone, a new file does as well.
                    let _ = self.env.disk.rename(&spare, &path);
                }
                let file = self.env.disk.create(&path)?;
                tail.names_changed = true;
                let mut state = self.state.lock();
                state.segments.insert(segment.first, segment);
                state.active = Some(segment.first);
                let limit =
                    state.limits.max_bytes.map_or(u64::MAX, |max| max / 8).clamp(1, self.env.sizes.segment as u64);
                Active { file, first: segment.first, len: 0, limit }
            }
        };
        Ok(tail.active.insert(active))
    }

    /// Ends the active segment, so that it can be deleted once it is delivered.
    pub(super) fn seal(&self) {
        self.seal_locked(&mut self.tail.lock());
    }

    fn seal_locked(&self, tail: &mut Tail) {
        // An empty one stays, or its successor would have the same name.
        let Some(active) = tail.active.take_if(|active| active.len > 0) else { return };
        if self.kind == Kind::File {
            tail.unsynced.push(active.file);
        }
        let mut state = self.state.lock();
        state.active = None;
        state.change += 1;
    }

    /// Closes the sealed segments, which otherwise waits for the next batch. An open one keeps its space when deleted.
    pub(super) async fn close_sealed(&self) {
        if !self.tail.lock().unsynced.is_empty() {
            self.sync_through(u64::MAX).await;
        }
    }

    /// One `fdatasync` covers every batch that was appended while the one before it ran.
    async fn sync_through(&self, end: u64) {
        let mut synced = self.synced.lock().await;
        if *synced >= end {
            return;
        }
        let (files, dir, next) = {
            let mut tail = self.tail.lock();
            let mut files = std::mem::take(&mut tail.unsynced);
            files.extend(tail.active.as_ref().map(|active| active.file.clone()));
            (files, std::mem::take(&mut tail.names_changed).then(|| self.directory.clone()), tail.next)
        };
        let sync = move || {
            files.iter().try_for_each(|file| file.sync())?;
            dir.map_or(Ok(()), |dir| dir.sync())
        };
        if let Err(error) = self.env.offload(sync).await {
            // The kernel may have dropped the pages, and a second sync would succeed without them.
            self.halt_after_failed_sync(&error).await;
        }
        self.stats.syncs.add(1);
        self.state.lock().ledger.certain = next;
        *synced = next;
    }
}

/// A record that is written and that no sink can see yet.
#[must_use]
pub struct Appended<'a> {
    channel: &'a Channel,
    record: Record,
}

impl Appended<'_> {
    /// Returns once the record is as durable as the channel's type promises.
    pub async fn secure(&self) {
        if self.channel.kind == Kind::File {
            self.channel.sync_through(self.record.numbers.end).await;
        }
    }

    pub fn publish(self) {
        let Self { channel, record } = self;
        channel.stats.put.add(record.batch.count.into());
        let mut state = Self::arrive(channel, &record);
        state.waiting.insert_range(record.numbers.clone());
        if state.recent_bytes + record.weight() <= channel.env.sizes.recent {
            state.recent_bytes += record.weight();
            state.recent.insert(record.numbers.start, record);
        }
        drop(state);
        channel.readable.notify_waiters();
    }

    /// Returns once no restart can bring the record back.
    pub async fn cancel(self) {
        self.channel.amend(|ledger| ledger.undelivered.remove_range(self.record.numbers.clone()));
        drop(Self::arrive(self.channel, &self.record));
        self.channel.room.notify_waiters();
        self.channel.save().await;
    }

    fn arrive<'a>(channel: &'a Channel, record: &Record) -> parking_lot::MutexGuard<'a, State> {
        let mut state = channel.state.lock();
        state.unpublished -= u64::from(record.batch.count);
        state.in_transit.remove(record.numbers.start);
        state
    }
}
