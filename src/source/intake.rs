//! What a source must offer, and what it is given.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::batcher::{Batcher, Refusal};
use crate::counter::Counter;
use crate::event::Batch;

/// It gets batches from outside, hands each to its [`Intake`], and acknowledges only those that the intake has taken.
///
/// It is started once and stopped once. A reload that changes its own settings makes a new one.
#[async_trait::async_trait]
pub trait Source: Send + Sync {
    /// Returns after the first try, and keeps trying.
    async fn start(&self);
    /// Returns once every batch that it has begun is answered.
    async fn stop(&self);
    /// Why it gets no batches.
    fn obstacle(&self) -> Option<String>;
    /// Where it listens.
    fn address(&self) -> Option<SocketAddr>;
    fn senders(&self) -> Vec<SenderStatus>;
}

#[derive(Serialize, Deserialize)]
pub struct SenderStatus {
    pub peer: SocketAddr,
    pub events: u64,
    pub last_ms: Option<i64>,
}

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
}

/// The way from a source into the channels. It lasts through every reload that keeps the source's name.
pub struct Intake {
    pub name: String,
    pub stats: Stats,
    batcher: Mutex<Arc<Batcher>>,
}

impl Intake {
    pub fn new(name: &str, batcher: Arc<Batcher>) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), stats: Stats::default(), batcher: Mutex::new(batcher) })
    }

    pub fn batcher(&self) -> Arc<Batcher> {
        self.batcher.lock().clone()
    }

    /// Batches that have begun end under the old one.
    pub fn replace_batcher(&self, batcher: Arc<Batcher>) {
        *self.batcher.lock() = batcher;
    }

    pub async fn put(&self, batch: Batch, since: Instant) -> Result<(), Refusal> {
        let events = batch.count.into();
        self.stats.received.add(events);
        self.stats.bytes.add(batch.bytes.len() as u64);
        let result = self.batcher().put(batch, since).await;
        match result {
            Ok(()) => self.stats.accepted.add(events),
            Err(_) => self.stats.refused.add(1),
        }
        result
    }
}
