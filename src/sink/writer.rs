//! The task of one open file, which waits for the store.
//!
//! It streams units into the file where a sync can make them safe. Otherwise it stages them beside the journal, and
//! writes the file in one go at its close. An error drops the claims, and the events wait for another file.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::budget::{Account, Charge};
use super::pool::Context;
use crate::commit::PendingFile;
use crate::format::parquet::Assembler;
use crate::journal::ledger::{Counts, FileId, Fill};
use crate::journal::{Claim, Staged};
use crate::limits::{FILE_STALLED, UNSYNCED_AT_CLOSE};
use crate::store::{Error, Kind, Result, Safety};

pub enum Work {
    Write(Box<QueuedUnit>),
    Sync,
}

pub struct QueuedUnit {
    /// Units are compressed side by side, and written in order.
    pub bytes: oneshot::Receiver<io::Result<Vec<u8>>>,
    pub memory: Charge,
    pub events: Claim,
    pub counts: Counts,
    /// Of the whole file, with this unit.
    pub fill: Fill,
}

/// What the task tells the sink while it runs.
pub struct Progress {
    pub account: Arc<Account>,
    /// When the task began the step that it is in. `None` while it has no work.
    step_began: Mutex<Option<Instant>>,
    pub queued: AtomicU32,
    pub syncing: AtomicBool,
    safe_only_at_close: AtomicBool,
    pub staged_bytes: AtomicU64,
}

impl Progress {
    pub fn new(account: Arc<Account>, safety: Safety, now: Instant) -> Arc<Self> {
        Arc::new(Self {
            account,
            step_began: Some(now).into(),
            queued: 0.into(),
            syncing: false.into(),
            safe_only_at_close: (safety == Safety::AtClose).into(),
            staged_bytes: 0.into(),
        })
    }

    pub fn safety(&self) -> Safety {
        if self.safe_only_at_close.load(Relaxed) { Safety::AtClose } else { Safety::BySync }
    }

    /// The file's memory, if the store has kept it waiting for so long that other files should not wait too.
    pub fn stalled_memory(&self, now: Instant) -> Option<usize> {
        self.step_began.lock().filter(|began| now >= *began + FILE_STALLED).map(|_| self.account.held())
    }
}

/// How a file's task has ended.
pub struct Ended {
    pub error: Option<Error>,
    pub stored_any: bool,
}

pub struct FileWriter {
    context: Arc<Context>,
    id: FileId,
    queue: mpsc::UnboundedReceiver<Work>,
    progress: Arc<Progress>,
    /// Set if the units are not the file's bytes yet.
    assembler: Option<Assembler>,
    pending: Option<PendingFile>,
    gathered: Option<Gathered>,
    stored_any: bool,
}

/// The staged units, and what they add up to.
struct Gathered {
    units: Staged,
    counts: Counts,
    fill: Fill,
}

fn cannot_encode(error: io::Error) -> Error {
    Error::refused(Kind::File, format!("cannot encode: {error}"))
}

impl FileWriter {
    pub fn new(
        context: &Arc<Context>,
        id: FileId,
        queue: mpsc::UnboundedReceiver<Work>,
        progress: Arc<Progress>,
        assembler: Option<Assembler>,
    ) -> Self {
        Self {
            context: context.clone(),
            id,
            queue,
            progress,
            assembler,
            pending: None,
            gathered: None,
            stored_any: false,
        }
    }

    /// Ends with the commit, or at the first error.
    pub async fn run(mut self, report: impl FnOnce(Ended)) {
        let url = self.context.channel.ledger().files().get(&self.id).map(|entry| entry.url()).unwrap_or_default();
        let error = self.write().await.err().map(|error| Error { message: format!("{url}: {error}"), ..error });
        // The sink hears of an error before the events are waiting again, so it does not repeat the mistake with them.
        report(Ended { error, stored_any: self.stored_any });
        self.progress.account.close();
    }

    async fn write(&mut self) -> Result<()> {
        let Context { channel, recovery, pool, handle, .. } = &*self.context;
        let pending =
            self.pending.insert(PendingFile::begin(&recovery.committer, self.id, self.progress.safety()).await?);
        handle.stats.files_opened.add(1);
        *self.progress.step_began.lock() = None;
        let mut count_stored = |events: u64| {
            self.stored_any |= events > 0;
            handle.stats.stored.add(events);
        };
        while let Some(work) = self.queue.recv().await {
            *self.progress.step_began.lock() = Some(Instant::now());
            match work {
                Work::Write(unit) => {
                    let QueuedUnit { bytes, memory, events, counts, fill } = *unit;
                    let bytes = bytes.await.unwrap_or_else(|closed| Err(io::Error::other(closed)));
                    let bytes = memory.attach(bytes.map_err(cannot_encode)?);
                    if pending.safety() == Safety::BySync {
                        handle.stats.bytes.add(bytes.len() as u64);
                        pending.write(bytes, events, &counts, fill).await?;
                    } else {
                        let blank =
                            || Gathered { units: Staged::new(channel, self.id), counts: Counts::default(), fill };
                        let gathered = self.gathered.get_or_insert_with(blank);
                        gathered.counts.add(&counts);
                        gathered.fill = fill;
                        gathered.units.add(bytes, events).await;
                        self.progress.staged_bytes.store(gathered.units.len(), Relaxed);
                    }
                }
                Work::Sync => {
                    if pending.safety() == Safety::BySync {
                        count_stored(pending.checkpoint().await?);
                        handle.stats.syncs.add(1);
                    }
                    self.progress.syncing.store(false, Relaxed);
                }
            }
            // Only its first write shows that a file is erasure-coded. The rest of it is staged.
            self.progress.safe_only_at_close.store(pending.safety() == Safety::AtClose, Relaxed);
            self.progress.queued.fetch_sub(1, Relaxed);
            *self.progress.step_began.lock() = None;
        }
        *self.progress.step_began.lock() = Some(Instant::now());
        let mut _memory = None;
        if let Some(gathered) = &mut self.gathered {
            let sizes = channel.env.sizes;
            let largest = if self.assembler.is_some() { sizes.row_group } else { sizes.part.max(UNSYNCED_AT_CLOSE) };
            _memory = Some(self.context.memory_for_writing(2 * gathered.units.len().min(largest as u64) as u32).await);
            write_staged(&self.context, &mut gathered.units, self.assembler.take(), pending).await?;
        }
        if let Some(Gathered { units, counts, fill }) = self.gathered.take() {
            pending.holds(units.into_claim().await, &counts, fill);
        }
        if pending.is_partly_safe() {
            count_stored(pending.checkpoint().await?);
        }
        let _turn = pool.closes.acquire().await;
        count_stored(pending.commit().await?);
        handle.stats.files_closed.add(1);
        Ok(())
    }
}

async fn write_staged(
    Context { channel, pool, handle, .. }: &Context,
    units: &mut Staged,
    mut assembler: Option<Assembler>,
    pending: &mut PendingFile,
) -> Result<()> {
    loop {
        let bytes = match (units.next().await, assembler.take()) {
            (None, None) => return Ok(()),
            (Some(unit), None) => unit,
            (unit, Some(mut own)) => {
                let _core = pool.compressors.acquire().await;
                let assemble = move || match unit {
                    Some(unit) => (own.add(&unit), Some(own)),
                    None => (own.finish(), None),
                };
                let bytes;
                (bytes, assembler) = channel.env.offload(assemble).await;
                bytes.map_err(cannot_encode)?.into()
            }
        };
        handle.stats.bytes.add(bytes.len() as u64);
        pending.write_staged(bytes).await?;
    }
}
