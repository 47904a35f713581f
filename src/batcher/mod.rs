//! The transaction: intercept, select channels, wait for room in all of them, append, and only then answer.

pub mod event_time;
pub mod interceptor;
mod routing;
pub mod selector;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures::future::join_all;
use parking_lot::RwLock;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use routing::{Settings, Stats};

use crate::env::Env;
use crate::event::Batch;
use crate::journal::{Abandoned, AppendError, Appended, Channel, Full};
use crate::partition::PartitionTracker;
use interceptor::Interceptor;
use selector::Share;

/// A channel, and those who must hear of what enters it.
pub struct Inlet {
    pub channel: Arc<Channel>,
    pub trackers: RwLock<Vec<Arc<PartitionTracker>>>,
    /// Each batcher that can put events here holds a token.
    batchers: TaskTracker,
}

impl Inlet {
    pub fn new(channel: Arc<Channel>) -> Arc<Self> {
        Arc::new(Self { channel, trackers: RwLock::default(), batchers: TaskTracker::new() })
    }

    /// Whether more events may come. A batcher of an old configuration counts until its last call has ended.
    pub fn is_fed(&self) -> bool {
        !self.batchers.is_empty()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("channel {channel} is full: {full}")]
    Full { channel: String, full: Full },
    #[error("channel {channel} {error}")]
    Append { channel: String, error: AppendError },
}

impl Refusal {
    pub fn is_abandoned(&self) -> bool {
        matches!(self, Self::Append { error: AppendError::Abandoned, .. })
    }
}

/// What a source knows of how a batch came.
pub struct Arrival {
    /// When it began to arrive.
    pub since: Instant,
    /// `None` for a sender that may never send it again.
    pub abandoned: Option<Abandoned>,
}

/// It takes the batches of one source, under one configuration.
///
/// [`Self::put`] succeeds only when every required channel has its share in its journal, and after a refusal none has.
/// A source acknowledges a batch on that success alone.
pub struct Batcher {
    env: Env,
    settings: Settings,
    inlets: Vec<Arc<Inlet>>,
    pub stats: Arc<Stats>,
    turn: AtomicUsize,
    _feeding: Vec<TaskTrackerToken>,
}

impl Batcher {
    pub fn new(env: Env, settings: Settings, inlets: Vec<Arc<Inlet>>, stats: Arc<Stats>) -> Arc<Self> {
        let _feeding = inlets.iter().map(|inlet| inlet.batchers.token()).collect();
        Arc::new(Self { env, settings, inlets, stats, turn: AtomicUsize::new(0), _feeding })
    }

    /// Why a batch might be refused now.
    pub fn obstacle(&self) -> Option<Refusal> {
        let mut required =
            self.inlets.iter().enumerate().filter(|(index, _)| self.settings.selector.may_require(*index));
        required.find_map(|(_, inlet)| {
            Some(Refusal::Full { full: inlet.channel.full()?, channel: inlet.channel.name.clone() })
        })
    }

    /// If the future is dropped, each share is kept whole or not at all, as after a crash.
    pub async fn put(self: &Arc<Self>, batch: Batch, mut arrival: Arrival) -> Result<(), Refusal> {
        let (batcher, received_ms) = (self.clone(), self.env.now_ms());
        let divide = move || batcher.settings.divide(batch, received_ms, &batcher.turn, &batcher.stats);
        let may_be_slow = self.settings.interceptors.iter().any(Interceptor::may_backtrack);
        let mut shares = if may_be_slow { self.env.offload(divide).await } else { divide() };
        let optional: Vec<_> = shares.extract_if(.., |share| !share.target.required).collect();
        self.commit(shares, received_ms, &arrival).await?;
        // The batch is kept by now.
        arrival.abandoned = None;
        for share in optional {
            let events = share.batch.count;
            if let Err(refusal) = self.commit(vec![share], received_ms, &arrival).await {
                self.stats.skipped.add(events.into());
                tracing::warn!("an optional channel misses events: {refusal}");
            }
        }
        Ok(())
    }

    async fn commit(&self, shares: Vec<Share>, received_ms: i64, arrival: &Arrival) -> Result<(), Refusal> {
        let mut observed = Vec::new();
        for share in &shares {
            let Inlet { channel, trackers, .. } = &*self.inlets[share.target.channel];
            // Before the wait, while the batch is in the processor's cache. A refused sender can be behind too.
            observed.extend(
                trackers.read().iter().map(|tracker| (tracker.clone(), tracker.observe(&share.batch, received_ms))),
            );
            channel.stats.put_attempts.add(share.batch.count.into());
            channel.admit(arrival.since).await.map_err(|full| Refusal::Full { channel: channel.name.clone(), full })?;
        }
        let appends = shares.into_iter().map(|Share { target, batch }| {
            let channel = &self.inlets[target.channel].channel;
            let appended = channel.append(batch, received_ms, arrival.abandoned.clone());
            async { appended.await.map_err(|error| Refusal::Append { channel: channel.name.clone(), error }) }
        });
        let (mut records, mut refusal) = (Vec::new(), None);
        for outcome in join_all(appends).await {
            match outcome {
                Ok(record) => records.push(record),
                Err(error) => refusal = Some(error),
            }
        }
        if let Some(refusal) = refusal {
            join_all(records.into_iter().map(Appended::cancel)).await;
            return Err(refusal);
        }
        records.into_iter().for_each(Appended::publish);
        observed.iter().for_each(|(tracker, observed)| tracker.accepted(observed));
        Ok(())
    }
}
