//! One open file. The sink fills units with events, and the file's own task writes them and waits for the store.
//!
//! An event's claim travels with its bytes: from the unit that is being filled, through the queue, into the draft.
//! Wherever that way breaks off, the claim is dropped, and the event waits for another file.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::budget::{Account, Charge};
use super::handle::Handle;
use super::policy::Facts;
use super::pool::Pool;
use crate::commit::{Draft, Recovery};
use crate::event::Event;
use crate::format::Encoder;
use crate::journal::ledger::{FileId, Fill};
use crate::journal::{Channel, Claim, Taken};
use crate::limits::MIB;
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
    /// Those in the encoder.
    events: Claim,
    queue: mpsc::UnboundedSender<Work>,
    progress: Arc<Progress>,
}

/// The task's end of the file.
pub struct FileWriter {
    context: Arc<Context>,
    id: FileId,
    queue: mpsc::UnboundedReceiver<Work>,
    progress: Arc<Progress>,
    draft: Option<Draft>,
    stored_any: bool,
}

enum Work {
    Write(QueuedUnit),
    Sync,
}

struct QueuedUnit {
    /// Units are compressed side by side, and written in order.
    bytes: oneshot::Receiver<io::Result<Vec<u8>>>,
    memory: Charge,
    events: Claim,
    /// Of the whole file, with this unit.
    fill: Fill,
}

/// What the task tells the sink while it runs.
struct Progress {
    account: Arc<Account>,
    queued: AtomicU32,
    syncing: AtomicBool,
    safe_only_at_close: AtomicBool,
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
        let progress =
            Arc::new(Progress { account, queued: 0.into(), syncing: false.into(), safe_only_at_close: false.into() });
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
            events: context.channel.empty_claim(),
            queue: sender,
            progress: progress.clone(),
        };
        (file, FileWriter { context: context.clone(), id, queue: receiver, progress, draft: None, stored_any: false })
    }

    /// `event` is the next of `taken`. Returns true for the first event since [`Self::settle`].
    #[inline]
    pub fn append(&mut self, event: Event, taken: &mut Taken, period_end: Option<i64>, unit_bytes: usize) -> bool {
        if self.encoder.len() + event.raw.len() + 32 > unit_bytes && self.encoder.len() > 0 {
            self.queue_unit(unit_bytes);
        }
        self.encoder.append(event, taken.received_ms());
        self.first_number = self.first_number.min(taken.hand_next_to(&mut self.events, period_end));
        // A path that repeats can bring events of an earlier period than the file began with.
        if period_end.is_some_and(|end| self.period_end.is_none_or(|own| end < own)) {
            self.period_end = period_end;
        }
        self.fill.events += 1;
        self.fill.body_bytes += event.body.len() as u64;
        !std::mem::replace(&mut self.unsettled, true)
    }

    /// Does once for a record what need not be done for each event.
    pub fn settle(&mut self, now: Instant) {
        (self.unsettled, self.appended) = (false, now);
        self.dirty_since.get_or_insert(now);
        self.encoder_memory.resize(self.encoder.memory());
        if !self.has_queued {
            // The first write shows whether the DataNodes work, and it is best to know early.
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
        let memory = self.progress.account.charge(unit.memory());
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
        let events = self.events.take();
        self.send(Work::Write(QueuedUnit { bytes, memory, events, fill: self.fill }));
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
        let draft = self.draft.insert(Draft::begin(&recovery.committer, self.id).await?);
        handle.stats.files_opened.add(1);
        let mut count_stored = |events: u64| {
            self.stored_any |= events > 0;
            handle.stats.stored.add(events);
        };
        let mut stripe = self.progress.account.charge(0);
        while let Some(work) = self.queue.recv().await {
            match work {
                Work::Write(QueuedUnit { bytes, memory, events, fill }) => {
                    let bytes = bytes.await.unwrap_or_else(|closed| Err(io::Error::other(closed)));
                    let bytes =
                        bytes.map_err(|error| Error::refused(Kind::File, format!("cannot compress: {error}")))?;
                    handle.stats.bytes.add(bytes.len() as u64);
                    draft.write(memory.attach(bytes), events, fill).await?;
                }
                Work::Sync => {
                    if draft.safety() == Safety::BySync {
                        count_stored(draft.checkpoint().await?);
                        handle.stats.syncs.add(1);
                    }
                    self.progress.syncing.store(false, Relaxed);
                }
            }
            if draft.safety() == Safety::AtClose {
                self.progress.safe_only_at_close.store(true, Relaxed);
                stripe.resize(STRIPE.min(draft.len() as usize));
            }
            self.progress.queued.fetch_sub(1, Relaxed);
        }
        let _turn = pool.closes.acquire().await;
        count_stored(draft.commit().await?);
        handle.stats.files_closed.add(1);
        Ok(())
    }
}
