//! What the sinks of one process share, and what the tasks of one sink share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::budget::Allowance;
use super::handle::{Handle, Stats};
use super::tap::Tap;
use crate::commit::Recovery;
use crate::journal::Channel;
use crate::limits::{FILE_CALLS_AT_ONCE, MIB, TIMED_SYNCS_A_SECOND, WRITING_IN_A_SINK, WRITING_IN_ALL_SINKS};

/// What a file costs while it is written, however small it is. So it also limits how many are written at once.
const LEAST_FOR_WRITING: u32 = 2 * MIB as u32;

pub(super) struct Context {
    pub channel: Arc<Channel>,
    pub recovery: Arc<Recovery>,
    pub pool: Arc<Pool>,
    pub handle: Arc<Handle>,
    /// In bytes.
    writing: Semaphore,
}

impl Context {
    pub fn new(recovery: Arc<Recovery>, pool: Arc<Pool>, handle: Arc<Handle>) -> Arc<Self> {
        let channel = recovery.committer.channel.clone();
        Arc::new(Self { channel, recovery, pool, handle, writing: Semaphore::new(WRITING_IN_A_SINK) })
    }

    /// Waits until a staged file may be written with so much memory. It has that until the result is dropped.
    pub async fn memory_for_writing(&self, bytes: u32) -> impl Sized {
        let bytes = bytes.max(LEAST_FOR_WRITING);
        (self.writing.acquire_many(bytes).await, self.pool.writing.acquire_many(bytes).await)
    }
}

pub struct Pool {
    /// Sinks that write files. They split memory evenly.
    pub(super) sinks: AtomicUsize,
    /// Their files that are open or closing. A sink may use the descriptors that the others leave.
    pub(super) files: AtomicUsize,
    pub(super) timed_syncs: Allowance,
    pub(super) compressors: Semaphore,
    pub(super) closes: Semaphore,
    /// In bytes.
    writing: Semaphore,
    pub tap: Tap,
    /// By the name of the sink, so that they last through reloads.
    stats: Mutex<BTreeMap<String, Arc<Stats>>>,
}

impl Pool {
    pub fn new(cores: usize) -> Arc<Self> {
        Arc::new(Self {
            sinks: AtomicUsize::new(0),
            files: AtomicUsize::new(0),
            timed_syncs: Allowance::new(TIMED_SYNCS_A_SECOND),
            compressors: Semaphore::new(cores),
            closes: Semaphore::new(FILE_CALLS_AT_ONCE),
            writing: Semaphore::new(WRITING_IN_ALL_SINKS),
            tap: Tap::default(),
            stats: Mutex::default(),
        })
    }

    pub fn stats_of(&self, sink: &str) -> Arc<Stats> {
        self.stats.lock().entry(sink.to_owned()).or_default().clone()
    }

    pub(super) fn share(&self, whole: usize) -> usize {
        whole / self.sinks.load(Relaxed).max(1)
    }
}
