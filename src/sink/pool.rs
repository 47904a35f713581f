//! What the sinks of one process share, and what the tasks of one sink share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::allowance::Allowance;
use super::handle::{Handle, Stats};
use super::services::Services;
use super::tap::Tap;
use crate::base::budget::{Budget, Charge};
use crate::base::limits::{CLOSES_AT_ONCE, CREATES_AT_ONCE, MIB, Sizes, TIMED_SYNCS_A_SECOND, WRITING_IN_OTHER_SINKS};
use crate::commit::Recovery;
use crate::commit::merge::Room;
use crate::journal::Channel;
use crate::store::Safety;

/// What a file costs while it is written, however small it is. So it also limits how many are written at once.
const LEAST_FOR_WRITING: usize = MIB;

/// What the tasks of one sink that writes files share.
pub(super) struct Context {
    pub channel: Arc<Channel>,
    pub recovery: Arc<Recovery>,
    pub pool: Arc<Pool>,
    pub handle: Arc<Handle>,
    pub creates: Semaphore,
    /// The sink's share of [`Pool::writing`].
    writing: Arc<Budget>,
}

impl Context {
    /// `safety` is what the format and the store allow.
    pub fn new(recovery: Arc<Recovery>, pool: Arc<Pool>, handle: Arc<Handle>, safety: Safety) -> Arc<Self> {
        let channel = recovery.committer.channel.clone();
        let Sizes { writing, writing_streamable, .. } = channel.env.sizes;
        let writing = pool.writing.share(if safety == Safety::AtClose { writing } else { writing_streamable });
        let creates = Semaphore::new(CREATES_AT_ONCE);
        Arc::new(Self { creates, writing, channel, recovery, pool, handle })
    }

    /// Runs `work` on another thread once a core is free for it, unless nobody waits for it by then.
    pub fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let context = self.clone();
        let (done, result) = oneshot::channel();
        self.channel.spawn(async move {
            let _core = context.pool.free_cores.acquire().await;
            if !done.is_closed() {
                drop(done.send(context.channel.env.offload(work).await));
            }
        });
        result
    }

    /// Waits until a spilled file may be written to the store with so much memory.
    pub async fn memory_for_writing(&self, bytes: usize) -> Charge {
        self.writing.acquire(bytes.max(LEAST_FOR_WRITING)).await
    }
}

/// What all sinks of the process share.
pub struct Pool {
    pub services: Services,
    /// How many sinks write files. They split the memory for their buffers evenly.
    pub(super) sinks: AtomicUsize,
    /// How many files of all sinks are open or closing. A sink may use what the others leave of the limit.
    pub(super) files: AtomicUsize,
    /// How many of those files hold a descriptor.
    pub(super) descriptors: AtomicUsize,
    pub(super) cores: usize,
    pub(super) timed_syncs: Allowance,
    free_cores: Semaphore,
    pub(super) closes: Semaphore,
    /// The memory of the files that are being written from their spill. Thousands of files can roll at the same moment.
    writing: Arc<Budget>,
    /// The memory of the busy files that write their row groups or parts before their close.
    pub(super) writing_ahead: Arc<Budget>,
    pub merges: Arc<Room>,
    /// How many things need a person on this machine. Avro sinks tell that to their collectors.
    pub own_faults: AtomicU64,
    /// Passes a sample of the events to `millpond tail`.
    pub tap: Tap,
    /// The counters of each sink, by its name, so that they last through reloads.
    stats: Mutex<BTreeMap<String, Arc<Stats>>>,
}

impl Pool {
    pub fn new(cores: usize, sizes: Sizes, services: Services) -> Arc<Self> {
        Arc::new(Self {
            services,
            sinks: AtomicUsize::new(0),
            files: AtomicUsize::new(0),
            descriptors: AtomicUsize::new(0),
            cores,
            timed_syncs: Allowance::new(TIMED_SYNCS_A_SECOND),
            free_cores: Semaphore::new(cores),
            closes: Semaphore::new(CLOSES_AT_ONCE),
            writing: Budget::new(sizes.writing + WRITING_IN_OTHER_SINKS),
            writing_ahead: Budget::new(sizes.writing_ahead),
            merges: Arc::new(Room::giving_way()),
            own_faults: AtomicU64::new(0),
            tap: Tap::default(),
            stats: Mutex::default(),
        })
    }

    pub fn stats_of(&self, sink: &str) -> Arc<Stats> {
        self.stats.lock().entry(sink.to_owned()).or_default().clone()
    }

    /// How much of `whole` a sink may have while the others have `of_others`. That is at least half an equal share, even if
    /// the sum then exceeds `whole`, so that a sink that starts late is not starved.
    pub(super) fn left_of(&self, whole: usize, of_others: usize) -> usize {
        whole.saturating_sub(of_others).max(self.share(whole) / 2).max(1)
    }

    /// One sink's equal part of `whole`.
    pub(super) fn share(&self, whole: usize) -> usize {
        whole / self.sinks.load(Relaxed).max(1)
    }
}
