//! What the sinks of one process share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::budget::Allowance;
use super::handle::Stats;
use super::tap::Tap;
use crate::limits::{FILE_CALLS_AT_ONCE, TIMED_SYNCS_A_SECOND};

pub struct Pool {
    /// Sinks that write files. They split memory evenly.
    pub(super) sinks: AtomicUsize,
    /// Their files that are open or closing. A sink may use the descriptors that the others leave.
    pub(super) files: AtomicUsize,
    pub(super) timed_syncs: Allowance,
    pub(super) compressors: Semaphore,
    pub(super) closes: Semaphore,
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
