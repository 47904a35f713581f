//! What a source is given: the way into its channels, its counters, and what it remembers of its senders.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::fleet::Fleet;
use super::repeats::Repeats;
use super::troubles::{Trouble, Troubles};
use crate::base::counter::{Counter, LastSeen};
use crate::base::event::Batch;
use crate::base::limits::{CATCHING_UP, REFUSAL_PAUSE};
use crate::intake::batcher::{Arrival, Batcher, Part, Receipt, Refusal};
use crate::journal::Bookmark;
use crate::journal::bookmarks::Bookmarks;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub received: Counter,
    pub accepted: Counter,
    pub bytes: Counter,
    pub appends: Counter,
    pub appends_accepted: Counter,
    pub batches: Counter,
    pub batches_accepted: Counter,
    pub refused: Counter,
    pub bad_connections: Counter,
    pub denied_connections: Counter,
    pub abandoned_batches: Counter,
    pub lost_replies: Counter,
    pub rebalances: Counter,
    /// Records that Kafka's retention has removed before the group had read them.
    pub removed_records: Counter,
    /// Batches that a Millpond has sent a second time, and that were discarded.
    pub repeated_batches: Counter,
    /// Lines that were cut into several events, because they were too long.
    pub cut_lines: Counter,
    pub has_cut_lines: LastSeen,
    /// Datagrams that the kernel or the source had no room for.
    pub dropped_datagrams: Counter,
    /// Events from sockets and commands that no journal could take as the source stopped.
    pub dropped_at_stop: Counter,
    pub has_dropped: LastSeen,
    /// A TCP connection was reset in the middle of a line.
    pub has_been_reset: LastSeen,
}

/// The way from a source into the channels. It lasts through every reload that keeps the source's name.
pub struct Intake {
    pub name: String,
    pub stats: Stats,
    pub bookmarks: Bookmarks,
    pub fleet: Mutex<Fleet>,
    pub(super) repeats: Repeats,
    batcher: Mutex<Arc<Batcher>>,
    troubles: Mutex<Troubles>,
    held_up: Mutex<Option<HeldUp>>,
}

/// A time in which a full channel has kept a command or a socket from being read.
struct HeldUp {
    since: Instant,
    until: Instant,
}

impl Intake {
    pub fn new(name: &str, batcher: Arc<Batcher>) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            stats: Stats::default(),
            bookmarks: Bookmarks::new(name),
            fleet: Mutex::default(),
            repeats: Repeats::default(),
            batcher: Mutex::new(batcher),
            troubles: Mutex::default(),
            held_up: Mutex::default(),
        })
    }

    /// For how long events have waited at the sending Millponds, or in a pipe or a socket that was not read.
    pub fn behind(&self) -> Duration {
        let mut held_up = self.held_up.lock();
        held_up.take_if(|held_up| held_up.until.elapsed() >= CATCHING_UP);
        let own = held_up.as_ref().map(|held_up| held_up.since.elapsed()).unwrap_or_default();
        own.max(self.fleet.lock().behind(self.batcher().env.now_ms()))
    }

    fn note_held_up(&self, since: Instant) {
        let until = Instant::now();
        let mut held_up = self.held_up.lock();
        let earlier = held_up.take().filter(|earlier| since < earlier.until + CATCHING_UP);
        *held_up = Some(HeldUp { since: earlier.map_or(since, |earlier| earlier.since), until });
    }

    pub fn batcher(&self) -> Arc<Batcher> {
        self.batcher.lock().clone()
    }

    /// Batches that have begun end under the old one.
    pub fn replace_batcher(&self, batcher: Arc<Batcher>) {
        *self.batcher.lock() = batcher;
    }

    pub fn note_trouble(&self, sender: IpAddr, now_ms: i64, count: impl FnOnce(&mut Trouble)) {
        count(self.troubles.lock().of(sender, now_ms));
    }

    pub fn troubles(&self) -> BTreeMap<IpAddr, Trouble> {
        self.troubles.lock().0.clone()
    }

    /// See [`Trouble::patience`].
    pub fn patience_of(&self, sender: IpAddr, now_ms: i64) -> Option<Duration> {
        self.troubles.lock().0.get(&sender)?.patience(now_ms)
    }

    pub async fn put(&self, batch: Batch, arrival: Arrival) -> Result<Receipt, Refusal> {
        let batcher = self.batcher();
        self.put_into(&batcher, vec![Part::new(batch, batcher.env.now_ms())], arrival).await
    }

    /// Puts a batch, for a source that must know which journals get its events.
    pub async fn put_into(
        &self,
        batcher: &Arc<Batcher>,
        parts: Vec<Part>,
        arrival: Arrival,
    ) -> Result<Receipt, Refusal> {
        let size = Size::of(&parts);
        let result = batcher.put(parts, arrival).await;
        self.count(size, result.as_ref().err());
        result
    }

    /// Returns once the batch and the bookmarks are synced. After a refusal, neither is kept.
    pub async fn put_with_bookmarks(
        &self,
        batch: Batch,
        arrival: Arrival,
        bookmarks: Vec<Bookmark>,
    ) -> Result<(), Refusal> {
        let batcher = self.batcher();
        let bookmarks: Arc<[Bookmark]> = bookmarks.into();
        let parts = vec![Part::new(batch, batcher.env.now_ms())];
        let size = Size::of(&parts);
        let result = batcher.put_with_bookmarks(parts, arrival, bookmarks.clone()).await;
        self.count(size, result.as_ref().err());
        result.map(|()| self.bookmarks.note(&bookmarks))
    }

    /// Puts events that nobody else has, and waits for room for as long as it takes. Once the source is told to stop,
    /// it puts them even into a full channel. Returns false if the events are lost, as not even that has worked.
    pub async fn put_only_copy(&self, batch: Batch, stop: &CancellationToken) -> bool {
        let mut unsent = vec![batch];
        while let Some(mut batch) = unsent.pop() {
            let is_last_copy = stop.is_cancelled();
            let began = Instant::now();
            let arrival = Arrival { is_last_copy, can_be_split: true, ..Arrival::sent(began) };
            self.stats.batches.add(1);
            match self.put(batch.clone(), arrival).await {
                Ok(receipt) => {
                    self.stats.batches_accepted.add(1);
                    receipt.publish();
                }
                Err(Refusal::TooLarge) => {
                    let front = batch.take_first(batch.count / 2);
                    unsent.extend([batch, front]);
                }
                Err(refusal) if is_last_copy => {
                    let events = unsent.iter().chain([&batch]).map(|batch| u64::from(batch.count)).sum();
                    tracing::error!(source = self.name, events, "events are lost as their source stops: {refusal}");
                    self.stats.dropped_at_stop.add(events);
                    return false;
                }
                Err(refusal) => {
                    tracing::warn!(source = self.name, "the source stops reading until there is room: {refusal}");
                    self.note_held_up(began);
                    unsent.push(batch);
                    stop.run_until_cancelled(sleep(REFUSAL_PAUSE)).await;
                }
            }
        }
        true
    }

    pub fn note_cut_lines(&self, lines: u64) {
        if lines > 0 {
            self.stats.cut_lines.add(lines);
            self.stats.has_cut_lines.note(self.batcher().env.now_ms());
        }
    }

    fn count(&self, Size { events, bytes }: Size, refusal: Option<&Refusal>) {
        match refusal {
            // The same events come again at once, in smaller batches, so this is no refusal to count.
            Some(Refusal::TooLarge) => return,
            None => self.stats.accepted.add(events),
            Some(refusal) if refusal.is_abandoned() => self.stats.abandoned_batches.add(1),
            Some(_) => self.stats.refused.add(1),
        }
        self.stats.received.add(events);
        self.stats.bytes.add(bytes);
    }
}

struct Size {
    events: u64,
    bytes: u64,
}

impl Size {
    fn of(parts: &[Part]) -> Self {
        Self {
            events: parts.iter().map(|part| u64::from(part.batch.count)).sum(),
            bytes: parts.iter().map(|part| part.batch.bytes.len() as u64).sum(),
        }
    }
}
