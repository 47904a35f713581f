//! When a period is complete, and what happens then.
//!
//! The `tracker` follows one path on this collector. With markers, `agreement` lets it set a barrier only when all
//! collectors are ready, and `announce` takes each complete directory through its `actions`. What is decided is in
//! `readiness`, `senders`, `holds`, `fleet`, `arrivals` and `rejects`, which do no I/O. `docs/maintainers/architecture.md` has the
//! protocol as one table.
//!
//! `merging` and `retention` keep the table afterwards. Only they touch a file of events, and only a finished one. The rest
//! touches the state directory, manifests, markers and catalogs.

pub mod actions;
mod agreement;
mod announce;
mod arrivals;
mod collector_state;
pub mod counts;
mod expiry;
mod fleet;
mod holds;
pub mod manifest;
mod max_rejects;
pub mod merging;
mod observe;
mod publisher;
mod readiness;
mod reject_holds;
mod rejects;
pub mod replays;
pub mod retention;
mod senders;
mod settings;
mod shared_merges;
mod state_dir;
mod tokens;
mod tracker;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use agreement::{Failure, Step};
pub use collector_state::CollectorState;
pub use holds::{Closed, Closing};
pub use max_rejects::{MaxRejects, TooManyRejects};
pub use observe::{LATENESS, Lateness, Observed};
pub use rejects::Known;
pub use senders::{SenderProgress, sender_name};
pub use settings::{Marking, Settings, Table};
pub use shared_merges::MergeStats;
pub use state_dir::{note_marked, read_all, read_senders, retire, retire_sender, senders_file};
pub use tracker::{Conditions, PartitionTracker};
pub use verdict::{Verdict, judge};

use crate::base::limits::REPLAY_SILENCE;
use crate::base::path::join_path;
use crate::commit::Recovery;
use crate::commit::merge::Room;
use crate::store;
use crate::table::metastore::Catalog;
use agreement::Agreement;
use retention::RemovalStats;
use shared_merges::SharedMerges;

/// The running parts for one path on one channel.
pub struct Partitioning {
    pub tracker: Arc<PartitionTracker>,
    /// The agreement with the other collectors, if there are markers or a command.
    agreement: Option<Arc<Agreement>>,
    merges: Arc<SharedMerges>,
    removals: Arc<RemovalStats>,
    started_ms: i64,
    stop: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    pub path: String,
    pub channel: String,
    pub watermark: Option<i64>,
    pub lateness: Lateness,
    pub sender_header: Option<String>,
    /// How long past the delay the oldest incomplete period has waited.
    pub overdue_ms: i64,
    /// Complete directories whose marker or command has not succeeded yet.
    pub unannounced: usize,
    /// The collectors for which an overdue marker waits.
    pub held_by: BTreeSet<String>,
    /// Those of them that do not run, or cannot reach the store.
    pub silent: BTreeSet<String>,
    /// The first hundred.
    pub failures: Vec<Failure>,
    /// The senders that an overdue period waits for.
    pub awaited: Vec<String>,
    pub too_many_senders: bool,
    /// The directories that are held up, on this collector or another.
    pub held_directories: usize,
    /// The directories whose marker waits for a retry, by their URLs.
    pub too_many_rejects: BTreeMap<String, TooManyRejects>,
    /// Lately, a directory has found no room among those that await a marker.
    pub too_many_directories: bool,
    /// The time of the last directory that was dated in the far future, if there has been one lately.
    pub far_future_ms: Option<i64>,
    /// Markers have been written, or may have been, for periods that have not ended.
    pub is_ahead_of_clock: bool,
    /// Running collectors of another release. No marker is written while there are any.
    pub not_upgraded: BTreeSet<String>,
    /// The collectors have different actions, so each acts for itself.
    pub actions_differ: bool,
    /// `None` without `partition.merge`.
    pub merges: Option<MergeStats>,
    /// `None` without `partition.keep`.
    pub removals: Option<RemovalStats>,
    /// The periods that end by this have expired.
    pub expired: Option<i64>,
    /// How far retention is behind the clock, as that has jumped or the collector has been down.
    pub expiry_lag_ms: i64,
    /// Nothing is merged, or less is removed than this collector asks for, as the collectors are not configured alike.
    pub upkeep_differs: bool,
    /// The files in the state directory that show a replay which has been interrupted.
    pub interrupted_replays: Vec<String>,
    #[serde(rename = "standing")]
    pub collector: CollectorState,
}

impl Partitioning {
    /// Its owner must tick the tracker, in a task that it hands to [`Self::spawn`].
    pub fn start(
        settings: Settings,
        recovery: &Arc<Recovery>,
        catalog: Arc<dyn Catalog>,
        room: Arc<Room>,
        conditions: Conditions,
    ) -> Arc<Self> {
        let channel = &recovery.committer.channel;
        let marking = settings.marking.clone();
        let started_ms = channel.env.now_ms();
        let tracker = Arc::new(PartitionTracker::new(settings, channel.clone(), conditions));
        let agreement = marking.map(|marking| Arc::new(Agreement::new(tracker.clone(), marking, recovery.clone())));
        let merges = Arc::new(SharedMerges::new(channel.env.clone(), room));
        let own = Self {
            tracker,
            agreement,
            merges,
            removals: Arc::default(),
            started_ms,
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
        };
        match &own.agreement {
            Some(agreement) => {
                channel.spawn(own.tasks.track_future(agreement.clone().run(own.stop.clone())));
                own.spawn(announce::run(agreement.clone(), catalog.clone(), own.merges.clone()));
                own.spawn(retention::run(agreement.clone(), catalog, own.removals.clone()));
            }
            None => channel.partitions().note_left(&own.tracker.path),
        }
        Arc::new(own)
    }

    /// Runs a task until [`Self::stop`].
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.tracker.channel.spawn(self.tasks.track_future(async move { _ = stop.run_until_cancelled(task).await }));
    }

    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Lets the other collectors go on without this one. It must be stopped, and its files finished.
    /// Returns the URLs of the directories whose actions it leaves to them.
    pub async fn leave(&self) -> store::Result<Vec<String>> {
        match &self.agreement {
            Some(agreement) => agreement.leave().await,
            None => Ok(Vec::new()),
        }
    }

    pub fn view(&self) -> View {
        let tracker = &self.tracker;
        let own = self.tracker.collector_state();
        let next = tracker.settings.calendar.slot(own.watermark.unwrap_or(self.started_ms));
        let holders = self.agreement.as_ref().map(|agreement| agreement.holders(&own)).unwrap_or_default();
        let now_ms = tracker.channel.env.now_ms();
        let delay_ms = tracker.settings.delay.as_millis() as i64;
        let marking = tracker.settings.marking.as_ref();
        let store_ms = self.agreement.as_ref().map_or(0, |agreement| agreement.store_ms());
        let interrupted = |(name, written_ms): (&String, &i64)| {
            let url = tracker.settings.store.url(&join_path(&marking?.state_dir, name));
            (store_ms - written_ms > REPLAY_SILENCE.as_millis() as i64).then_some(url)
        };
        View {
            merges: marking.and_then(|marking| marking.merging).map(|_| self.merges.stats.clone()),
            removals: marking.and_then(|marking| marking.keep).map(|_| (*self.removals).clone()),
            expired: Some(tracker.closed().expired).filter(|time| *time != settings::NEVER),
            expiry_lag_ms: tracker.expiry_lag_ms(),
            upkeep_differs: self.agreement.as_ref().is_some_and(|agreement| agreement.upkeep_differs()),
            interrupted_replays: tracker.replays().running.iter().filter_map(interrupted).collect(),
            path: tracker.path.clone(),
            channel: tracker.channel.name.clone(),
            watermark: own.watermark,
            lateness: tracker.lateness(),
            sender_header: tracker.settings.marking.as_ref().and_then(|marking| marking.sender_header.clone()),
            // By this machine's clock, as `due` stands still while Kafka or the store is down.
            overdue_ms: next.map_or(0, |slot| (now_ms - delay_ms - slot.period_end).max(0)),
            too_many_rejects: tracker.too_many_rejects(),
            too_many_directories: tracker.lacked_room.is_recent(now_ms),
            far_future_ms: tracker.far_future_ms(),
            is_ahead_of_clock: tracker.is_ahead_of_clock(),
            unannounced: self.agreement.as_ref().map_or(0, |agreement| agreement.unannounced()),
            held_by: holders.iter().map(|holder| holder.name.clone()).collect(),
            silent: holders.iter().filter(|holder| holder.silent).map(|holder| holder.name.clone()).collect(),
            failures: self
                .agreement
                .as_ref()
                .map(|agreement| agreement.failures.lock().values().take(100).cloned().collect())
                .unwrap_or_default(),
            awaited: tracker.awaited(),
            too_many_senders: tracker.has_too_many_senders(),
            held_directories: tracker.held_directories(),
            not_upgraded: self.agreement.as_ref().map(|agreement| agreement.not_upgraded()).unwrap_or_default(),
            actions_differ: self.agreement.as_ref().is_some_and(|agreement| agreement.actions_differ()),
            collector: own,
        }
    }
}
