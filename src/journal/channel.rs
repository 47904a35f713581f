//! A channel: its parts, its ledger, its space on disk, and its life. `append.rs` has the way in, and `take.rs` the way out.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::accounts::{Account, Accounts, Sums};
use super::claim::SharedDelivery;
use super::delivery::{ClaimedPeriod, Delivery};
use super::ledger::{FileId, Ledger, LedgerFiles, LedgerPartitions, OnDisk, SavedFile, Sections, SharedLedger};
use super::log::{Reading, SegmentLog};
use super::rejects::RejectFile;
use super::rejects::file::RejectLog;
use super::replies::{JournalMarks, ReplyMarks};
use super::requests::Write;
use super::settings::{JournalId, Kind, Limits, Settings, Usage};
use super::spill_state::Spills;
use super::stamp::Stamp;
use super::tail::Tail;
use crate::base::counter::{Counter, Latest};
use crate::base::disk::Directory;
use crate::base::env::Env;

/// A channel keeps each event that it has appended until the ledger on disk says that the event is delivered.
///
/// The way in is [`Self::admit`], [`Self::append`], and publishing or cancelling the [`super::Appended`] record. The way out
/// is [`Self::take`], handing the events to a claim, and ending the claim in [`Self::stored`], [`Self::bind`],
/// [`Self::discard`] or [`super::rejects::append`]. A caller may stop waiting at any point, and no method makes its
/// caller's thread wait for the disk.
pub struct Channel {
    pub name: String,
    pub dir: PathBuf,
    pub kind: Kind,
    /// Whether the start found undelivered events or unfinished files.
    pub inherited: bool,
    pub env: Env,
    /// The reply marks, which all channels of the process share.
    pub reply_marks: Arc<ReplyMarks>,
    pub stats: Stats,
    /// The account of the events that have no source in this run: those that the start has found, and retries into this
    /// channel alone.
    pub own_account: Arc<Account>,
    pub(super) accounts: Accounts,
    /// Events below this number are from earlier runs.
    pub(super) first_of_run: u64,
    /// Each place for which a sink has parked events holds a token.
    pub(super) parked_places: TaskTracker,
    stamp: Arc<Stamp>,
    limits: Mutex<Limits>,
    /// Unset while a start with other channels would not find this journal.
    pub(super) is_remembered: AtomicBool,
    pub(super) spills: Spills,
    ledger: SharedLedger,
    pub(super) delivery: Arc<SharedDelivery>,
    pub(super) log: Arc<SegmentLog>,
    /// The reject files, in the order of [`RejectFile::ALL`].
    pub(super) rejects: [Arc<RejectLog>; 2],
    /// Rings when events that were rejected at intake begin to wait for a reject file.
    pub(super) rejects_arrived: Notify,
    /// Why events that were rejected at intake cannot be written to a reject file, for as long as that lasts.
    pub(super) reject_error: Latest,
    pub(super) writes: mpsc::UnboundedSender<Write>,
    pub(super) reading: Reading,
    /// Idle sinks queue here, so that they take records in turn.
    pub(super) idle_sinks: tokio::sync::Mutex<()>,
    pub(super) room: Notify,
    closed: CancellationToken,
}

/// A journal as it was found on disk, with its ledger caught up.
pub(super) struct Parts {
    pub stamp: Stamp,
    pub directory: Arc<dyn Directory>,
    pub ledger: SharedLedger,
    pub delivery: Delivery,
    pub log: SegmentLog,
    pub rejects: [RejectLog; 2],
    pub reply_marks: Arc<ReplyMarks>,
    pub marks: JournalMarks,
    pub maybe_torn: Range<u64>,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub put_attempts: Counter,
    pub put: Counter,
    pub put_errors: Counter,
    pub taken: Counter,
    pub take_errors: Counter,
    pub delivered: Counter,
    /// Events that a source has rejected, and that have reached the reject file.
    pub rejected_before_sinks: Counter,
    pub lost: Counter,
    /// 1 if the start found neither copy of the ledger.
    pub lost_ledgers: Counter,
    pub syncs: Counter,
    pub ledger_errors: Counter,
}

/// What the monitor shows of a channel.
pub struct Overview {
    pub limits: Limits,
    pub backlog: u64,
    pub undelivered: u64,
    pub oldest_ms: Option<i64>,
    /// The size of the journal together with its reject file.
    pub bytes: u64,
    pub reject_bytes: u64,
    pub unmatched_bytes: u64,
    pub free_bytes: u64,
    /// Why delivery waits for the disk.
    pub disk_error: Option<String>,
}

/// A snapshot of where the undelivered events are.
pub struct Claims<'a> {
    /// Every event below this number is in a claim or in a file of the ledger.
    pub routed_until: u64,
    pub periods: Vec<ClaimedPeriod>,
    /// The number that the next event gets.
    pub end: u64,
    pub partitions: LedgerPartitions<'a>,
}

impl Channel {
    pub(super) fn start(env: &Env, settings: &Settings, parts: Parts) -> Arc<Self> {
        let log = Arc::new(parts.log);
        let (writes, requests) = mpsc::unbounded_channel();
        let tail = Tail::new(log.clone(), parts.directory, parts.marks, settings.kind == Kind::File);
        let inherited = Some(parts.ledger.lock()).is_some_and(|ledger| {
            !ledger.undelivered().is_empty() || ledger.files().values().any(|file| file.safe_len > 0)
        });
        let own_account = Arc::<Account>::default();
        let accounts = Accounts::default();
        let undelivered = parts.ledger.lock().undelivered().clone();
        own_account.add(&Sums { inherited: undelivered.len(), waiting: undelivered.len(), ..Sums::default() });
        accounts.enter(&own_account, |waiting| *waiting = undelivered);
        let first_of_run = parts.ledger.lock().next();
        let channel = Arc::new(Self {
            own_account,
            accounts,
            first_of_run,
            parked_places: TaskTracker::new(),
            name: settings.name.clone(),
            dir: settings.dir.clone(),
            kind: settings.kind,
            inherited,
            stamp: Arc::new(parts.stamp),
            env: env.clone(),
            reply_marks: parts.reply_marks,
            stats: Stats::default(),
            limits: Mutex::new(settings.limits),
            is_remembered: true.into(),
            spills: Spills::default(),
            ledger: parts.ledger,
            delivery: Arc::new(SharedDelivery { state: Mutex::new(parts.delivery), changed: Notify::new() }),
            log,
            rejects: parts.rejects.map(Arc::new),
            rejects_arrived: Notify::new(),
            reject_error: Latest::default(),
            writes,
            reading: Reading { maybe_torn: parts.maybe_torn, ..Reading::default() },
            idle_sinks: Default::default(),
            room: Notify::new(),
            closed: CancellationToken::new(),
        });
        channel.spawn(channel.clone().write(tail, requests));
        channel
    }

    pub fn id(&self) -> JournalId {
        self.stamp.id()
    }

    /// Gives another id to a journal that has turned out to share the id `old` with a copy.
    pub async fn take_new_id(&self, old: JournalId) -> io::Result<()> {
        let stamp = self.stamp.clone();
        let result = self.env.offload(move || stamp.replace(old)).await;
        self.ledger().belongs_to(self.id());
        result
    }

    /// Locks the ledger. Its transitions reach the disk soon, and at the latest by [`Self::save`].
    ///
    /// The lock of the state of delivery comes before this one. So no claim or taken record may be dropped under it.
    /// The same holds for each of the three handles below.
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub fn files(&self) -> LedgerFiles<'_> {
        LedgerFiles { ledger: self.ledger() }
    }

    pub fn partitions(&self) -> LedgerPartitions<'_> {
        LedgerPartitions { ledger: self.ledger() }
    }

    pub fn sections(&self) -> MappedMutexGuard<'_, Sections> {
        MutexGuard::map(self.ledger(), Ledger::sections_mut)
    }

    /// Whether the journal has ever lost both copies of its ledger, and with them all sections.
    pub fn has_replaced_its_ledger(&self) -> bool {
        self.ledger().is_replacement()
    }

    /// How many events are not delivered.
    pub fn undelivered(&self) -> u64 {
        self.ledger().undelivered().len()
    }

    pub fn is_delivered_below(&self, end: u64) -> bool {
        self.ledger().undelivered().min().is_none_or(|first| first >= end)
    }

    /// Whether events that were rejected at intake have yet to reach a reject file.
    pub fn has_rejects_on_their_way(&self) -> bool {
        !self.ledger().rejected_at_intake().is_empty()
    }

    /// Returns once every transition made before the call is on disk.
    pub async fn save(&self) {
        self.ledger.save(&self.stats.ledger_errors).await
    }

    /// The same, with proof that what `read` has found is true on disk.
    pub(super) async fn save_with<T>(&self, read: impl FnOnce(&Ledger) -> T) -> OnDisk<T> {
        self.ledger.save_with(read, &self.stats.ledger_errors).await
    }

    /// The same, with proof of what the ledger on disk says of one file. `None` if that has ended.
    pub async fn save_file(&self, id: FileId) -> Option<SavedFile> {
        self.ledger.save_file(id, &self.stats.ledger_errors).await
    }

    /// The number that the next event gets.
    pub fn end(&self) -> u64 {
        self.ledger().next()
    }

    /// Whether every event below `end` has been handed to a file, or parked.
    pub fn routed_below(&self, end: u64) -> bool {
        self.delivery.state.lock().routed_until() >= end
    }

    pub fn claims(&self) -> Claims<'_> {
        let delivery = self.delivery.state.lock();
        let periods = delivery.claimed_periods().cloned().collect();
        let ledger = self.ledger();
        Claims {
            routed_until: delivery.routed_until(),
            periods,
            end: ledger.next(),
            partitions: LedgerPartitions { ledger },
        }
    }

    /// The number below which events keep the oldest segment from being freed. `None` unless the disk is short of
    /// space.
    pub fn pinned_below(&self) -> Option<u64> {
        let sealed = self.limits().short_of_disk(self.usage()).then(|| self.log.sealed())?;
        sealed
            .into_iter()
            .map(|sealed| sealed.numbers)
            .find(|numbers| !self.ledger().is_delivered(numbers.clone()))
            .map(|numbers| numbers.end)
    }

    pub(super) fn limits(&self) -> Limits {
        *self.limits.lock()
    }

    pub fn set_limits(&self, limits: Limits) {
        *self.limits.lock() = limits;
        self.room.notify_waiters();
    }

    pub fn set_remembered(&self, is_remembered: bool) {
        self.is_remembered.store(is_remembered, Relaxed);
        self.room.notify_waiters();
    }

    pub fn backlog(&self) -> u64 {
        self.delivery.state.lock().backlog()
    }

    pub(super) fn reject_log(&self, file: RejectFile) -> &Arc<RejectLog> {
        &self.rejects[file as usize]
    }

    /// The size of a reject file at the last look, which is at most a second old.
    pub fn reject_bytes(&self, file: RejectFile) -> u64 {
        self.reject_log(file).bytes()
    }

    pub(super) fn usage(&self) -> Usage {
        let routed_until = || self.delivery.state.lock().routed_until();
        Usage {
            backlog: self.backlog(),
            bytes: self.log.bytes() + self.spills.bytes_on_disk(),
            parked_bytes: if self.parked_places.is_empty() { 0 } else { self.log.bytes_below(routed_until()) },
            reject_bytes: self.reject_bytes(RejectFile::Rejects),
            free_bytes: self.log.free_bytes(),
        }
    }

    pub fn overview(&self) -> Overview {
        let Usage { backlog, bytes, reject_bytes, free_bytes, .. } = self.usage();
        let oldest_ms = self.delivery.state.lock().oldest_ms();
        let undelivered = self.ledger().undelivered().len();
        let disk_errors = [&self.ledger.error, &self.reading.error, &self.reject_error];
        Overview {
            limits: self.limits(),
            backlog,
            undelivered,
            oldest_ms,
            bytes: bytes + reject_bytes,
            reject_bytes,
            unmatched_bytes: self.reject_bytes(RejectFile::Unmatched),
            free_bytes,
            disk_error: disk_errors.into_iter().find_map(Latest::get).or_else(|| self.spills.fault()),
        }
    }

    /// Runs a task that ends when the channel is closed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxed, since each future that wraps another would hold room for it twice.
        let closed = self.closed.clone();
        let task = Box::pin(task);
        self.env.spawn(async move { _ = closed.run_until_cancelled(task).await });
    }

    /// Ends the channel's tasks, saves the ledger, and frees what is delivered.
    pub async fn close(&self) {
        let (done, written) = oneshot::channel();
        let _ = self.writes.send(Write::Close(done));
        let _ = written.await;
        self.closed.cancel();
        self.free_delivered(0).await;
    }
}
