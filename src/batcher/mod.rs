//! The transaction: intercept, select channels, wait for room in all of them, append, and only then answer.

pub mod event_time;
pub mod interceptor;

pub mod selector;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::RwLock;
use tokio::time::Instant;

use crate::counter::{Counter, Latest};
use crate::env::{Env, MIB};
use crate::event::{Batch, BatchBuilder, Draft, JavaMap};
use crate::journal::{Appended, Channel, Full};
use crate::partition::Track;
use event_time::BadTime;
use interceptor::{Context, Interceptor, Rejection, TimeOutcome};
use selector::Selector;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The selector names them by index.
    pub channels: Vec<String>,
    pub interceptors: Vec<Interceptor>,
    pub selector: Selector,
    /// A sink writes headers, so they must be in Flume's order.
    pub orders_headers: bool,
    /// The channel for events that an interceptor gives up on. One copy is enough, as sending it again serves all.
    pub rejects_to: usize,
}

/// A channel, and those who must hear of what enters it.
pub struct Inlet {
    pub channel: Arc<Channel>,
    pub tracks: RwLock<Vec<Arc<Track>>>,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub filtered: Counter,
    pub unmatched: Counter,
    /// Copies that a full optional channel did not get.
    pub skipped: Counter,
    pub unreadable_times: Counter,
    pub distant_times: Counter,
    /// What was wrong with the last of these times.
    #[serde(default)]
    pub bad_time: Latest,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("channel {0} is full: {1}")]
    Full(String, Full),
    #[error("channel {0} cannot write its journal: {1}. Check the disk")]
    Disk(String, std::io::Error),
}

pub struct Batcher {
    env: Env,
    settings: Settings,
    inlets: Vec<Arc<Inlet>>,
    stats: Arc<Stats>,
    turn: AtomicUsize,
}

/// What one channel gets of a batch.
struct Share {
    channel: usize,
    required: bool,
    batch: Batch,
}

impl Batcher {
    pub fn new(env: Env, settings: Settings, inlets: Vec<Arc<Inlet>>, stats: Arc<Stats>) -> Arc<Self> {
        Arc::new(Self { env, settings, inlets, stats, turn: AtomicUsize::new(0) })
    }

    /// Why a batch might be refused now.
    pub fn obstacle(&self) -> Option<Refusal> {
        let mut required =
            self.inlets.iter().enumerate().filter(|(index, _)| self.settings.selector.may_require(*index));
        required.find_map(|(_, inlet)| Some(Refusal::Full(inlet.channel.name.clone(), inlet.channel.full()?)))
    }

    /// Takes the batch whole or not at all. `since` is when it began to arrive. The future must not be dropped.
    pub async fn put(self: &Arc<Self>, batch: Batch, since: Instant) -> Result<(), Refusal> {
        let received_ms = self.env.now_ms();
        let mut shares = if self.settings.interceptors.iter().any(Interceptor::may_backtrack) {
            let batcher = self.clone();
            self.env.offload(move || batcher.divide(batch, received_ms)).await
        } else {
            self.divide(batch, received_ms)
        };
        let optional: Vec<_> = shares.extract_if(.., |share| !share.required).collect();
        self.commit(shares, received_ms, since).await?;
        for share in optional {
            let events = share.batch.count;
            if let Err(refusal) = self.commit(vec![share], received_ms, since).await {
                self.stats.skipped.add(events.into());
                tracing::warn!("an optional channel misses events: {refusal}");
            }
        }
        Ok(())
    }

    async fn commit(&self, shares: Vec<Share>, received_ms: i64, since: Instant) -> Result<(), Refusal> {
        let mut observed = Vec::new();
        for share in &shares {
            let Inlet { channel, tracks } = &*self.inlets[share.channel];
            // Before the wait, while the batch is in the processor's cache. A refused sender can be behind too.
            observed
                .extend(tracks.read().iter().map(|track| (track.clone(), track.observe(&share.batch, received_ms))));
            channel.stats.put_attempts.add(share.batch.count.into());
            channel.admit(since).await.map_err(|full| Refusal::Full(channel.name.clone(), full))?;
        }
        let mut records = Vec::with_capacity(shares.len());
        for share in shares {
            let channel = &self.inlets[share.channel].channel;
            match channel.append(share.batch, received_ms) {
                Ok(record) => records.push(record),
                Err(error) => {
                    futures::future::join_all(records.into_iter().map(Appended::cancel)).await;
                    return Err(Refusal::Disk(channel.name.clone(), error));
                }
            }
        }
        futures::future::join_all(records.iter().map(Appended::secure)).await;
        records.into_iter().for_each(Appended::publish);
        observed.iter().for_each(|(track, lateness)| track.accepted(lateness));
        Ok(())
    }

    fn divide(&self, batch: Batch, received_ms: i64) -> Vec<Share> {
        let Settings { interceptors, selector, orders_headers, .. } = &self.settings;
        let (batch, rejected) = if interceptors.is_empty() && !orders_headers {
            (batch, Batch::default())
        } else {
            self.intercept(&batch, received_ms)
        };
        let (mut shares, unmatched) = selector.divide(batch, self.inlets.len(), &self.turn);
        self.stats.unmatched.add(unmatched);
        if unmatched > 0 {
            tracing::warn!(
                channels = self.settings.channels.join(" "),
                "events match no channel and are dropped, as in Flume. Set selector.default to keep them"
            );
        }
        shares.push(Share { channel: self.settings.rejects_to, required: true, batch: rejected });
        shares.retain(|share| share.batch.count > 0);
        shares
    }

    /// The events as they leave the interceptors, and those that an interceptor gave up on.
    fn intercept(&self, batch: &Batch, received_ms: i64) -> (Batch, Batch) {
        let stamp = received_ms.to_string();
        let context = Context { received_ms, stamp: &stamp, max_bytes: batch.bytes.len() * 2 + 32 * MIB };
        let (mut kept, mut rejected, mut draft) = (BatchBuilder::default(), BatchBuilder::default(), Draft::default());
        kept.bytes.reserve(batch.bytes.len() + batch.count as usize * 24 * self.settings.interceptors.len());
        let mut last_bad_time = None;
        for event in batch.events() {
            let mut time_outcome = None;
            let outcome = draft
                .load(event)
                .map_err(Rejection::from)
                .and_then(|()| self.apply(&mut draft, &context, &mut time_outcome));
            match outcome {
                Ok(true) if kept.bytes.len() > context.max_bytes => {
                    rejected.copy_rejected(event, &Rejection::BatchTooLarge.to_string())
                }
                Ok(true) => kept.push(&draft.headers, &draft.body),
                Ok(false) => {}
                Err(why) => rejected.copy_rejected(event, &why.to_string()),
            }
            if let Some(Err(why)) = time_outcome {
                if matches!(why, BadTime::Distant { .. }) {
                    &self.stats.distant_times
                } else {
                    &self.stats.unreadable_times
                }
                .add(1);
                last_bad_time = Some(why);
            }
        }
        if let Some(why) = last_bad_time {
            tracing::warn!(
                channels = self.settings.channels.join(" "),
                "event_time has no time for an event: {why}. Check its keys against that line"
            );
            self.stats.bad_time.set(why.to_string());
        }
        self.stats.filtered.add((batch.count - kept.count - rejected.count).into());
        if kept.bytes.len() < kept.bytes.capacity() / 4 * 3 {
            kept.bytes.shrink_to_fit();
        }
        (kept.finish(), rejected.finish())
    }

    fn apply<'a>(
        &'a self,
        draft: &mut Draft<'a>,
        context: &Context<'a>,
        time_outcome: &mut TimeOutcome,
    ) -> Result<bool, Rejection> {
        let map = self.settings.orders_headers.then(|| JavaMap::receive(draft));
        for interceptor in &self.settings.interceptors {
            if !interceptor.apply(draft, context, time_outcome)? {
                return Ok(false);
            }
        }
        map.into_iter().for_each(|map| draft.order_as(map));
        Ok(true)
    }
}
