//! One open file. The sink fills units with events, and the file's own task writes them and waits for the store.
//!
//! An event's claim travels with its bytes: from the unit that is being filled, through the queue, into the pending file.
//! Wherever that way breaks off, the claim is dropped, and the event waits for another file.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::budget::{Account, Charge};
use super::handle::Handle;
use super::policy::Facts;
use super::pool::Pool;
use crate::commit::{PendingFile, Recovery};
use crate::env::Turn;
use crate::event::Event;
use crate::format::Encoder;
use crate::journal::ledger::{Counts, FileId, Fill};
use crate::journal::{Awaited, Channel, Claim, Taken};
use crate::limits::{FILE_STALLED, MIB};
use crate::store::{Error, Kind, Result, Safety};

/// What the client buffers for a file that it cannot sync: a stripe of an erasure code.
const STRIPE: usize = 6 * MIB;

/// What a sink and its tasks have in common.
pub struct Context {
    pub channel: Arc<Channel>,
    pub recovery: Arc<Recovery>,
    pub pool: Arc<Pool>,
    pub handle: Arc<Handle>,
}

/// How a file's task has ended.
pub struct Ended {
    pub error: Option<Error>,
    pub stored_any: bool,
}

/// The sink's end of the file. After [`Self::append`] for the events of a record, [`Self::settle`] must follow.
pub struct OpenFile {
    pub fill: Fill,
    /// The age of a reopened file when it was opened here.
    pub age_before: Duration,
    context: Arc<Context>,
    late: bool,
    opened: Instant,
    appended: Instant,
    dirty_since: Option<Instant>,
    /// Of the units that were queued since the last sync was asked for.
    queued_unsynced: usize,
    first_number: u64,
    period_end: Option<i64>,
    has_queued: bool,
    unsettled: bool,
    encoder: Encoder,
    encoder_memory: Charge,
    /// Set while the encoder holds a large event of a large record.
    turn: Option<Turn>,
    /// The events whose bytes are in the encoder.
    events: Claim,
    counts: Counts,
    queue: mpsc::UnboundedSender<Work>,
    progress: Arc<Progress>,
}

/// The task's end of the file.
pub struct FileWriter {
    context: Arc<Context>,
    id: FileId,
    queue: mpsc::UnboundedReceiver<Work>,
    progress: Arc<Progress>,
    pending: Option<PendingFile>,
    stored_any: bool,
}

enum Work {
    Write(Box<QueuedUnit>),
    Sync,
}

struct QueuedUnit {
    /// Units are compressed side by side, and written in order.
    bytes: oneshot::Receiver<io::Result<Vec<u8>>>,
    memory: Charge,
    events: Claim,
    counts: Counts,
    /// Of the whole file, with this unit.
    fill: Fill,
}

/// What the task tells the sink while it runs.
pub struct Progress {
    account: Arc<Account>,
    /// When the task began the step that it is in. `None` while it has no work.
    step_began: Mutex<Option<Instant>>,
    queued: AtomicU32,
    syncing: AtomicBool,
    safe_only_at_close: AtomicBool,
}

impl Progress {
    /// The file's memory, if the store has kept it waiting for so long that other files should not wait too.
    pub fn stalled_memory(&self, now: Instant) -> Option<usize> {
        self.step_began.lock().filter(|began| now >= *began + FILE_STALLED).map(|_| self.account.held())
    }
}

impl OpenFile {
    /// For a file that is in the ledger. The caller runs the writer.
    pub fn new(
        context: &Arc<Context>,
        id: FileId,
        encoder: Encoder,
        account: Arc<Account>,
        late: bool,
    ) -> (Self, FileWriter) {
        let ((sender, receiver), now) = (mpsc::unbounded_channel(), Instant::now());
        let progress = Arc::new(Progress {
            account,
            step_began: Some(now).into(),
            queued: 0.into(),
            syncing: false.into(),
            safe_only_at_close: false.into(),
        });
        let file = Self {
            fill: Fill::default(),
            age_before: Duration::ZERO,
            context: context.clone(),
            late,
            opened: now,
            appended: now,
            dirty_since: None,
            queued_unsynced: 0,
            first_number: u64::MAX,
            period_end: context.channel.ledger().files().get(&id).and_then(|entry| entry.period_end),
            has_queued: false,
            unsettled: false,
            encoder,
            encoder_memory: progress.account.charge(0),
            turn: None,
            events: context.channel.empty_claim(),
            counts: Counts::default(),
            queue: sender,
            progress: progress.clone(),
        };
        (file, FileWriter { context: context.clone(), id, queue: receiver, progress, pending: None, stored_any: false })
    }

    /// `event` is the next of `taken`. Returns true for the first event since [`Self::settle`].
    #[inline]
    pub fn append(&mut self, event: Event, taken: &mut Taken, awaited: Option<Awaited>, unit_bytes: usize) -> bool {
        let period_end = awaited.map(|awaited| awaited.period_end);
        if self.encoder.len() + event.raw.len() + 32 > unit_bytes {
            self.queue_unit(unit_bytes);
            self.turn = taken.turn().filter(|_| event.raw.len() > unit_bytes).cloned();
        }
        self.encoder.append(event, taken.received_ms());
        self.first_number = self.first_number.min(taken.hand_next_to(&mut self.events, awaited));
        // A path that repeats can bring events of an earlier period than the file began with.
        if period_end.is_some_and(|end| self.period_end.is_none_or(|own| end < own)) {
            self.period_end = period_end;
        }
        self.fill.events += 1;
        self.fill.body_bytes += event.body.len() as u64;
        !std::mem::replace(&mut self.unsettled, true)
    }

    /// For the event that has just been appended.
    #[inline]
    pub fn count(&mut self, time_ms: i64, sender: Option<&str>) {
        self.counts.add_time(time_ms);
        sender.into_iter().for_each(|name| self.counts.add_sender(name, 1));
    }

    /// Does once for a record what need not be done for each event.
    pub fn settle(&mut self, now: Instant) {
        (self.unsettled, self.appended) = (false, now);
        self.dirty_since.get_or_insert(now);
        self.encoder_memory.resize(self.encoder.memory());
        // The first write shows whether the DataNodes work, and it is best to know early.
        if !self.has_queued || self.turn.is_some() {
            self.queue_unit(0);
        }
    }

    pub fn sync(&mut self) {
        self.queue_unit(0);
        self.progress.syncing.store(true, Relaxed);
        self.send(Work::Sync);
        (self.dirty_since, self.queued_unsynced) = (None, 0);
    }

    /// The task commits the file once its queue ends.
    pub fn close(mut self) {
        self.queue_unit(0);
    }

    pub fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    pub fn facts(&self) -> Facts {
        Facts {
            opened: self.opened,
            age_before: self.age_before,
            appended: self.appended,
            late: self.late,
            period_end: self.period_end,
            first_number: self.first_number,
            dirty_since: self.dirty_since,
            unsynced_bytes: self.queued_unsynced + self.encoder.len(),
            safety: if self.progress.safe_only_at_close.load(Relaxed) { Safety::AtClose } else { Safety::BySync },
            writing: self.progress.queued.load(Relaxed) > 0,
            syncing: self.progress.syncing.load(Relaxed),
            memory: self.progress.account.held(),
        }
    }

    fn queue_unit(&mut self, next_capacity: usize) {
        if self.events.is_empty() {
            return;
        }
        (self.has_queued, self.queued_unsynced) = (true, self.queued_unsynced + self.encoder.len());
        let (unit, (done, bytes)) = (self.encoder.take(next_capacity), oneshot::channel());
        let mut memory = self.progress.account.charge(unit.memory());
        self.turn.take().into_iter().for_each(|turn| memory.keep_turn(turn));
        self.encoder_memory.resize(self.encoder.memory());
        if self.encoder.compresses() {
            let context = self.context.clone();
            self.context.channel.spawn(async move {
                let _core = context.pool.compressors.acquire().await;
                let _ = done.send(context.channel.env.offload(move || unit.seal()).await);
            });
        } else {
            let _ = done.send(unit.seal());
        }
        let (events, counts) = (self.events.take(), std::mem::take(&mut self.counts));
        self.send(Work::Write(Box::new(QueuedUnit { bytes, memory, events, counts, fill: self.fill })));
    }

    fn send(&self, work: Work) {
        self.progress.queued.fetch_add(1, Relaxed);
        // If the task has failed, the events go back to waiting here, and its report is on its way.
        let _ = self.queue.send(work);
    }
}

impl FileWriter {
    /// Ends with the commit, or at the first error.
    pub async fn run(mut self, report: impl FnOnce(Ended)) {
        let url = self.context.channel.ledger().files().get(&self.id).map(|entry| entry.url()).unwrap_or_default();
        let error = self.write().await.err().map(|error| Error { message: format!("{url}: {error}"), ..error });
        // The sink hears of an error before the events are waiting again, so it does not repeat the mistake with them.
        report(Ended { error, stored_any: self.stored_any });
        self.progress.account.close();
    }

    async fn write(&mut self) -> Result<()> {
        let Context { recovery, pool, handle, .. } = &*self.context;
        let pending = self.pending.insert(PendingFile::begin(&recovery.committer, self.id).await?);
        handle.stats.files_opened.add(1);
        let mut count_stored = |events: u64| {
            self.stored_any |= events > 0;
            handle.stats.stored.add(events);
        };
        let mut stripe = self.progress.account.charge(0);
        while let Some(work) = self.queue.recv().await {
            *self.progress.step_began.lock() = Some(Instant::now());
            match work {
                Work::Write(unit) => {
                    let QueuedUnit { bytes, memory, events, counts, fill } = *unit;
                    let bytes = bytes.await.unwrap_or_else(|closed| Err(io::Error::other(closed)));
                    let bytes =
                        bytes.map_err(|error| Error::refused(Kind::File, format!("cannot compress: {error}")))?;
                    handle.stats.bytes.add(bytes.len() as u64);
                    pending.write(memory.attach(bytes), events, &counts, fill).await?;
                }
                Work::Sync => {
                    if pending.safety() == Safety::BySync {
                        count_stored(pending.checkpoint().await?);
                        handle.stats.syncs.add(1);
                    }
                    self.progress.syncing.store(false, Relaxed);
                }
            }
            if pending.safety() == Safety::AtClose {
                self.progress.safe_only_at_close.store(true, Relaxed);
                stripe.resize(STRIPE.min(pending.len() as usize));
            }
            self.progress.queued.fetch_sub(1, Relaxed);
            *self.progress.step_began.lock() = None;
        }
        *self.progress.step_began.lock() = Some(Instant::now());
        if pending.is_partly_safe() {
            count_stored(pending.checkpoint().await?);
        }
        let _turn = pool.closes.acquire().await;
        count_stored(pending.commit().await?);
        handle.stats.files_closed.add(1);
        Ok(())
    }
}
