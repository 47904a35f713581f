//! What happens to a batch: intercept, select channels, wait for room in all of them, append, and only then answer.

mod arrival;
mod bookmarking;
mod cores;
pub mod event_time;
mod inlet;
mod interception;
pub mod interceptor;
mod receipt;
mod routing;
pub mod selector;
mod shares;
mod slices;
mod stats;
mod transaction;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio_util::task::task_tracker::TaskTrackerToken;

pub use arrival::{Arrival, Entry, Part, Retrying};
pub use inlet::{Inlet, Way};
pub use interception::{Intercepted, Interception};
pub use receipt::Receipt;
pub use routing::Settings;
pub use stats::Stats;

use crate::base::env::Env;
use crate::journal::{Account, AppendError, Channel, Fate, Full, UNMATCHED_LIMIT};
use crate::partition::SenderProgress;
use arrival::Transaction;
use cores::Cores;
use interceptor::Interceptor;
use shares::{Content, Share, Shares};

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("channel {channel} is full: {full}")]
    Full { channel: String, full: Full },
    #[error("channel {channel} {error}")]
    Append { channel: String, error: AppendError },
    #[error("its sender hung up while it was being appended")]
    Abandoned,
    #[error("its sender hung up after {after:.1?}, while the interceptors were at work")]
    AbandonedInInterceptors { after: Duration },
    #[error("the interceptors have more work than the cores can do. Simplify them, or add a collector")]
    Busy,
    /// The interceptors have made too much of the batch. Only a batch that can be split is refused for that.
    #[error("it is too much for the interceptors at once")]
    TooLarge,
    #[error("channel {channel}: {why}")]
    Kafka { channel: String, why: String },
}

impl Refusal {
    pub fn is_abandoned(&self) -> bool {
        matches!(
            self,
            Self::Abandoned | Self::AbandonedInInterceptors { .. } | Self::Append { error: AppendError::Abandoned, .. }
        )
    }
}

/// A batcher takes the batches of one source, under one configuration.
///
/// [`Self::put`] succeeds only when every required channel has its share in its journal, and after a refusal none has.
/// A source acknowledges a batch on that success alone.
pub struct Batcher {
    pub env: Env,
    pub settings: Settings,
    ways: Vec<Way>,
    pub stats: Arc<Stats>,
    pub account: Arc<Account>,
    /// The channel at which a load-balancing selector goes on.
    next_channel: AtomicUsize,
    cores: Arc<Cores>,
    _feeding: Vec<TaskTrackerToken>,
}

impl Batcher {
    pub fn new(env: Env, settings: Settings, ways: Vec<Way>, stats: Arc<Stats>, account: Arc<Account>) -> Arc<Self> {
        let _feeding = ways.iter().map(|way| way.inlet.feed()).collect();
        let cores = Cores::new(crate::base::host::cores());
        Arc::new(Self { env, settings, ways, stats, account, next_channel: AtomicUsize::new(0), cores, _feeding })
    }

    /// The channels whose sinks get its events through their journals.
    pub fn journals(&self) -> impl Iterator<Item = &Arc<Channel>> {
        self.ways.iter().filter(|way| way.outbox.is_none()).map(|way| &way.inlet.channel)
    }

    /// All channels of the source. A Kafka channel has a journal too, for its rejects.
    pub fn channels(&self) -> impl Iterator<Item = &Arc<Channel>> {
        self.ways.iter().map(|way| &way.inlet.channel)
    }

    pub fn ways(&self) -> &[Way] {
        &self.ways
    }

    pub fn is_known_to_others(&self) -> bool {
        self.ways.iter().all(|way| way.inlet.is_known_to_others())
    }

    /// Tells the paths of all channels how far a Millpond that sends to this source has come.
    pub fn sender_reports(&self, name: &str, progress: SenderProgress) {
        for way in self.ways.iter().filter(|way| way.outbox.is_none()) {
            for tracker in way.inlet.trackers.read().iter() {
                tracker.sender_reports(name, progress);
            }
        }
    }

    /// Why a batch might be refused now.
    pub fn obstacle(&self) -> Option<Refusal> {
        let required = self.ways.iter().enumerate().filter(|(index, _)| self.settings.selector.may_require(*index));
        let mut journals = required.filter(|(_, way)| way.outbox.is_none()).map(|(_, way)| &way.inlet.channel);
        journals.find_map(|channel| Some(Refusal::Full { full: channel.full()?, channel: channel.name.clone() }))
    }

    /// Takes all parts as one batch.
    ///
    /// If the future is dropped, each share is kept whole or not at all, as after a crash.
    pub async fn put(self: &Arc<Self>, parts: Vec<Part>, arrival: Arrival) -> Result<Receipt, Refusal> {
        let events = parts.iter().map(|part| u64::from(part.batch.count)).sum();
        let intercepted = self.intercept(parts, &arrival).await?.finish();
        let is_retry = arrival.retry.is_some();
        let divider = shares::Divider { settings: &self.settings, ways: &self.ways, next_channel: &self.next_channel };
        let mut shares = divider.divide(intercepted.parts, arrival.retry.as_ref());
        let transfer = arrival.bookmarks.as_ref().and_then(|_| self.make_pending(&mut shares));
        let Shares { required, optional, unmatched, mut sums } = shares;
        let mut transaction = Transaction {
            call: self
                .channels()
                .next()
                .filter(|_| arrival.is_resent_unless_answered)
                .map(|any| any.reply_marks.begin_call()),
            has_stand_in_times: intercepted.tally.has_kept_a_bad_time || self.settings.stamps_some_events(),
            bookmarks: arrival.bookmarks.clone().filter(|_| transfer.is_none()),
            arrival,
        };
        let mut receipt = self.append_all(required, &transaction).await?;

        receipt.transfer = transfer;
        // The batch is not refused any more.
        transaction.arrival.abandoned = None;
        for shares in optional {
            let Share { channel, content, .. } = shares[0];
            let events = shares.iter().map(|share| u64::from(share.part.batch.count)).sum();
            let notes: Vec<_> =
                shares.iter().filter(|_| content == Content::Note).map(|share| share.part.batch.clone()).collect();
            match self.append_all(shares, &transaction).await {
                Ok(more) => receipt.absorb(more),
                // The ledger has its space set aside, so a full disk hides no reject from a manifest.
                Err(_) if content == Content::Note => {
                    for note in &notes {
                        self.ways[channel].inlet.channel.count_rejects(note);
                    }
                }
                Err(_) if content == Content::Unmatched => sums.count(Fate::Dropped { rule: UNMATCHED_LIMIT }, events),
                Err(refusal) => {
                    let rule = format!("optional channel {}", self.settings.channels[channel]);
                    sums.count(Fate::Dropped { rule: &rule }, events);
                    self.stats.skipped.add(events);
                    tracing::warn!("an optional channel misses events: {refusal}");
                }
            }
        }
        self.stats.unmatched.add(unmatched);
        self.stats.add(&intercepted.tally, &self.settings, self.env.now_ms());
        if is_retry {
            sums.retried = events;
        } else {
            sums.accepted = events;
        }
        sums.emitted = intercepted.tally.emitted;
        for (name, dropped) in self.settings.interceptor_names.iter().zip(intercepted.tally.dropped) {
            sums.count(Fate::Dropped { rule: &format!("interceptor {name}") }, dropped);
        }
        let of_retry = transaction.arrival.retry.as_ref().map(|retry| &retry.account);
        receipt.enter_in([Some(&self.account), of_retry].into_iter().flatten(), sums);
        Ok(receipt)
    }

    async fn intercept(self: &Arc<Self>, parts: Vec<Part>, arrival: &Arrival) -> Result<Interception, Refusal> {
        let mut work = Interception::new(parts, &self.settings, arrival.can_be_split);
        if work.is_over() {
            return Ok(work);
        } else if self.settings.interceptors.iter().any(Interceptor::may_be_slow) {
            work = self.intercept_in_slices(work, arrival).await?;
        } else {
            work.run(&self.settings, None);
        }
        if work.is_too_large { Err(Refusal::TooLarge) } else { Ok(work) }
    }
}
