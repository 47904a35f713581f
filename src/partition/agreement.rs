//! How collectors on one path agree, through one small file each.
//!
//! Each publishes first and reads the others after. So of two that start at once, at least one sees the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::arrivals::{self, Arrivals};
use super::collector_state::CollectorState;
use super::fleet::{Fleet, Removable, Share, Work};
use super::publisher::Publisher;
use super::reject_holds::RejectHolds;
use super::replays::Replays;
use super::settings::{Marking, NEVER};
use super::state_dir::{read_listed, read_senders, retired_name, retired_senders_file, senders_file, to_json};
use super::tracker::{Others, PartitionTracker};
use super::verdict;
use crate::base::limits::{CLOCK_SLACK, FAR_FUTURE, FAR_FUTURE_DIRECTORIES, STATE_DIR_FAILS_ALONE, back_off};
use crate::commit::Recovery;
use crate::java::time::Period;
use crate::journal::{Causes, Directory, Heard, Hold, LedgerPartitions};
use crate::store::{Error, Kind, Result, Store};

/// It lets the tracker set a barrier only as far as all collectors are ready, and calls a directory due only once it is
/// complete on all of them, with their counts published.
pub struct Agreement {
    pub tracker: Arc<PartitionTracker>,
    pub marking: Marking,
    pub recovery: Arc<Recovery>,
    publisher: Publisher,
    /// What the last round has found. This lock is taken before the ledger's.
    last_round: Mutex<Round>,
    /// The actions that are failing, by their directory.
    pub failures: Mutex<BTreeMap<String, Failure>>,
}

#[derive(Default)]
struct Round {
    work: BTreeMap<String, Work>,
    /// The states of all collectors, without their directories. This collector is the last.
    members: Vec<CollectorState>,
    store_ms: i64,
    acts_as_one: bool,
    /// The directories that this collector merges. `None` unless all collectors merge.
    share: Option<Share>,
    upkeep_differs: bool,
    removable: Option<Removable>,
    leadership: Leadership,
    ticket: Option<u64>,
    /// When the last writing of this collector's state began that is known to have succeeded.
    published: Option<Instant>,
}

#[derive(Default)]
enum Leadership {
    #[default]
    Follower,
    /// This collector leads until then. After that time, the others may take it for absent.
    LeaderUntil(Instant),
    /// This collector leads, and no other could take over.
    SoleLeader,
}

/// Something that Millpond keeps trying, and that a person may have to repair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub directory: String,
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    StateDir,
    Merge,
    Retention,
    Manifest,
    Marker,
    Metastore,
    Command,
}

impl std::fmt::Display for Step {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::StateDir => "using partition.stateDir",
            Self::Merge => "merging",
            Self::Retention => "removing expired data",
            Self::Manifest => "counting or writing the manifest",
            Self::Marker => "writing the marker",
            Self::Metastore => "adding the partition to the metastore",
            Self::Command => "partition.command",
        })
    }
}

impl Round {
    fn is_leader(&self) -> bool {
        match self.leadership {
            Leadership::Follower => false,
            Leadership::LeaderUntil(end) => Instant::now() < end,
            Leadership::SoleLeader => true,
        }
    }
}

/// What the last round has shown.
impl Agreement {
    pub fn new(tracker: Arc<PartitionTracker>, marking: Marking, recovery: Arc<Recovery>) -> Self {
        let publisher = Publisher::new(tracker.clone(), marking.clone(), recovery.clone());
        Self { tracker, marking, recovery, publisher, last_round: Mutex::default(), failures: Mutex::default() }
    }

    pub fn store(&self) -> Arc<Store> {
        self.recovery.committer.stores.get(&self.tracker.settings.store)
    }

    /// Notes how a try has ended.
    pub fn tried(&self, step: Step, directory: &str, error: Option<String>) {
        let url = self.tracker.settings.store.url(directory);
        match error {
            Some(error) => self.failures.lock().insert(directory.to_owned(), Failure { step, directory: url, error }),
            None => self.failures.lock().remove(directory),
        };
    }

    /// What is left of the work for a directory, since this collector may have done some, or held it, after the round.
    fn left_of(&self, ledger: &LedgerPartitions, directory: &str, work: &Work) -> Causes {
        let mut causes = work.causes.clone();
        match ledger.periods(&self.tracker.path).directories.get(directory) {
            Some(own) if own.hold == Some(Hold::Held) => return Causes::default(),
            Some(own) => causes.remove(&own.done),
            None => {}
        }
        causes
    }

    /// The directories for which this collector is to act now, or which it is to merge. Those without a cause only need
    /// their manifest checked.
    pub fn due(&self) -> BTreeMap<String, Work> {
        let round = self.last_round.lock();
        let ledger = self.tracker.channel.partitions();
        let unchecked =
            ledger.periods(&self.tracker.path).directories.iter().filter(|(_, directory)| directory.unchecked_manifest);
        let unchecked = unchecked
            .map(|(name, directory)| (name.clone(), Work { period: directory.period, causes: Causes::default() }));
        let is_leader = round.is_leader();
        let work = round
            .work
            .iter()
            .filter(|(name, _)| is_leader || round.share.is_some_and(|share| share.has(name)))
            .map(|(name, work)| (name.clone(), Work { causes: self.left_of(&ledger, name, work), ..*work }))
            .filter(|(_, work)| if is_leader { !work.causes.is_empty() } else { work.causes.is_for_readers() });
        unchecked.chain(work).collect()
    }

    /// The directories that this collector merges. `None` unless all collectors merge.
    pub fn share(&self) -> Option<Share> {
        self.last_round.lock().share
    }

    pub fn upkeep_differs(&self) -> bool {
        self.last_round.lock().upkeep_differs
    }

    /// `None` unless this collector is the one that acts.
    pub fn removable(&self) -> Option<Removable> {
        let round = self.last_round.lock();
        round.removable.clone().filter(|_| round.is_leader())
    }

    /// Whether these causes are still this collector's to act on.
    pub fn is_due(&self, directory: &str, causes: &Causes) -> bool {
        let round = self.last_round.lock();
        let ledger = self.tracker.channel.partitions();
        let left = round.work.get(directory).map(|work| self.left_of(&ledger, directory, work));
        round.is_leader() && left.is_some_and(|left| !left.is_empty() && left.completion == causes.completion)
    }

    /// How many complete directories wait for an action, on any collector.
    pub fn unannounced(&self) -> usize {
        let round = self.last_round.lock();
        let ledger = self.tracker.channel.partitions();
        round.work.iter().filter(|(name, work)| !self.left_of(&ledger, name, work).is_empty()).count()
    }

    /// The store's clock.
    pub fn store_ms(&self) -> i64 {
        self.last_round.lock().store_ms
    }

    /// Whether any collector has a file of late events in use there.
    pub fn is_filling(&self, directory: &str) -> bool {
        self.last_round.lock().members.iter().any(|one| one.by_directory.filling.contains(directory))
    }

    pub fn arrivals(&self, directory: &str, period: Period, seen_ms: i64) -> Arrivals {
        arrivals::arrivals(&self.last_round.lock().members, directory, period, seen_ms)
    }

    /// The names of the running collectors of another release.
    pub fn not_upgraded(&self) -> BTreeSet<String> {
        let round = self.last_round.lock();
        round.members.iter().filter(|one| !one.is_current() && !one.silent).map(|one| one.name.clone()).collect()
    }

    /// Whether each collector acts by itself.
    pub fn actions_differ(&self) -> bool {
        let round = self.last_round.lock();
        !round.acts_as_one && !round.members.is_empty()
    }

    /// The collectors for which an overdue marker waits.
    pub fn holders(&self, own: &CollectorState) -> Vec<CollectorState> {
        let Some(overdue) = own.due.and_then(|due| self.marking.calendar.slot(due)) else { return Vec::new() };
        let mut all = self.last_round.lock().members.clone();
        all.pop();
        all.push(own.clone());
        verdict::holders(overdue.start, &all).cloned().collect()
    }
}

/// The rounds.
impl Agreement {
    /// Whether the ledger says that the others wait for this collector.
    fn is_member(&self) -> bool {
        self.tracker.channel.partitions().periods(&self.tracker.path).joined
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        let mut failures = 0;
        // Since when the data's directory has taken files, while the state directory has not.
        let mut fails_alone_since = None;
        let mut reject_holds = RejectHolds::default();
        loop {
            // A round is never stopped halfway, as that could leave its draft open.
            let result = self.round(&mut reject_holds).await;
            failures = if result.is_ok() { 0 } else { failures + 1 };
            let lasting = result.as_ref().err().filter(|error| error.kind != Kind::Missing || failures > 1);
            if let Some(error) = lasting.filter(|_| self.tracker.is_joining()) {
                fails_alone_since =
                    self.data_directory_works().await.then(|| fails_alone_since.unwrap_or(Instant::now()));
                let is_no_outage = fails_alone_since.is_some_and(|since| since.elapsed() >= STATE_DIR_FAILS_ALONE);
                if error.kind == Kind::Directory || is_no_outage {
                    self.tracker.note_access_denied();
                }
            }
            let failure = lasting.map(|error| format!("{}: {error}", self.effect_of_failure()));
            if let Some(failure) = &failure {
                let dir = self.tracker.settings.store.url(&self.marking.state_dir);
                tracing::error!(dir, "partition.stateDir cannot be used, so {failure}");
            }
            self.tried(Step::StateDir, &self.marking.state_dir, failure);
            let wait = if failures == 0 { self.tracker.settings.round() } else { back_off(failures) };
            if stop.run_until_cancelled(tokio::time::sleep(wait)).await.is_none() {
                return;
            }
        }
    }

    async fn data_directory_works(&self) -> bool {
        let settings = &self.tracker.settings;
        self.recovery.probe(&settings.store, &settings.directory.fixed).await.is_ok()
    }

    /// What follows from a round that has failed.
    fn effect_of_failure(&self) -> &'static str {
        if self.tracker.is_joining() {
            "events and markers wait"
        } else if !self.tracker.lets_deliver(true) && self.is_member() {
            "markers wait, and with partition.late = divert events too"
        } else if !self.tracker.lets_deliver(true) {
            "other collectors may mark without this one, and with partition.late = divert events wait"
        } else {
            "markers wait"
        }
    }

    async fn round(&self, reject_holds: &mut RejectHolds) -> Result<()> {
        let store = self.store();
        let tracker = &*self.tracker;
        let PartitionTracker { channel, path, .. } = tracker;
        let file = self.publisher.own_file(&store).await?;
        if store.stat(&file).await?.is_none() && self.is_member() {
            tracing::warn!(
                path,
                "this collector has no file in partition.stateDir, as after `millpond retire`, and joins again. Its events for periods that the others have completed are late"
            );
            channel.partitions().note_retired(path);
            channel.save().await;
        }
        let began = Instant::now();
        let ticket = self.last_round.lock().ticket;
        let own = self.publisher.publish(&store, &file, ticket, false).await?;
        let vanished = || Error::refused(Kind::Missing, format!("{file} was taken away"));
        let store_ms = store.stat(&file).await?.ok_or_else(vanished)?.modified_ms;
        tracker.store_clock_shows(store_ms);
        let listing = store.list(&self.marking.state_dir).await?;
        tracker.replays_are(Replays::in_listing(&listing));
        let mut others = read_listed(&store, &tracker.settings, &self.marking.state_dir, listing, store_ms).await?;
        others.retain(|other| other.file != file);
        let fleet = Fleet { own, others, store_ms };
        if !self.is_member() {
            if tracker.set_back(store_ms) {
                // What it has just published is void.
                return Ok(());
            }
            self.join(&fleet).await;
        }
        if self.marking.sender_header.is_some() || tracker.knows_senders() {
            tracker.senders_are_retired(&read_senders(&store, &retired_senders_file(&self.marking.state_dir)).await?);
        }
        let others = Others {
            obstructed: fleet.obstructed_elsewhere(),
            passed: self.passed_elsewhere(&store, &fleet).await?,
            rejects: reject_holds
                .look(&store, &self.marking, tracker.settings.delay, tracker.unobstructed_holds())
                .await,
        };
        self.apply(&fleet, others, began);
        tracker.note_joined();
        tracker.set_barrier(fleet.lowest(|one| one.ready));
        let can_take_over = |other: &&CollectorState| other.is_understood() && other.closed() <= fleet.own.closed();
        for retired in fleet.others.iter().filter(|other| other.retired && fleet.is_leader()).filter(can_take_over) {
            self.take_over(retired);
            channel.save().await;
            store.delete(&senders_file(&retired.file)).await?;
            store.delete(&retired.file).await?;
        }
        Ok(())
    }

    /// The others may have marked any period that one of them has closed, so this collector's events for those are late.
    async fn join(&self, fleet: &Fleet) {
        let PartitionTracker { channel, path, .. } = &*self.tracker;
        if let Some(highest) = fleet.others.iter().filter_map(CollectorState::closed).max() {
            {
                let mut ledger = channel.partitions();
                let held_elsewhere =
                    fleet.others.iter().flat_map(CollectorState::directories).filter(|(_, one)| one.hold.is_some());
                let mut closed: BTreeMap<_, _> = held_elsewhere
                    .map(|(name, one)| {
                        (name.clone(), Directory { hold: Some(Hold::Released), ..Directory::new(one.period.into()) })
                    })
                    .collect();
                for (name, own) in &ledger.periods(path).directories {
                    let hold = own.hold.map(|_| Hold::Released).or(closed.get(name).and_then(|other| other.hold));
                    closed.insert(name.clone(), Directory { hold, ..own.clone() });
                }
                for (name, directory) in closed.into_iter().filter(|(_, directory)| directory.period.end <= highest) {
                    ledger.directory_agreed(self.tracker.directory(&name, directory.period), directory);
                }
                ledger.unpublished_files_are_late(path, highest);
            }
            self.tracker.close_until(highest).await;
        }
        self.tracker.may_be_marked(fleet.others.iter().filter_map(|other| other.marked_local).max());
        channel.partitions().note_joined(path);
        channel.save().await;
    }

    /// How far the others have seen senders pass. It is read only while a sender is awaited.
    async fn passed_elsewhere(&self, store: &Store, fleet: &Fleet) -> Result<BTreeMap<String, i64>> {
        let mut all = BTreeMap::<String, i64>::new();
        for other in fleet.others.iter().take_while(|_| self.tracker.needs_other_senders()) {
            for (name, passed) in read_senders(store, &senders_file(&other.file)).await? {
                let known = all.entry(name).or_insert(NEVER);
                *known = passed.max(*known);
            }
        }
        Ok(all)
    }

    /// `began` is when this collector began to publish the state that `fleet` has of it.
    fn apply(&self, fleet: &Fleet, others: Others, began: Instant) {
        let path = &self.tracker.path;
        let takeover = self.tracker.settings.takeover();
        {
            // The old work must be gone before the ledger forgets that it is done, or it would be done again.
            let round = &mut *self.last_round.lock();
            // The others may have taken over meanwhile, and this collector must not displace them.
            let was_absent = round.published.replace(began).is_some_and(|before| before.elapsed() > takeover);
            round.ticket = round.ticket.or(Some(fleet.next_ticket())).filter(|_| !was_absent);
            round.leadership = match () {
                () if fleet.has_no_rival() => Leadership::SoleLeader,
                () if fleet.is_leader() && !was_absent => Leadership::LeaderUntil(began + takeover / 4 * 3),
                () => Leadership::Follower,
            };
            round.work = fleet.work();
            round.acts_as_one = fleet.acts_as_one();
            round.share = fleet.merges().then(|| fleet.share());
            round.upkeep_differs = fleet.upkeep_differs();
            round.removable = Some(fleet.removable());
            round.store_ms = fleet.store_ms;
            round.members = fleet.members().cloned().collect();
            for one in round.members.iter_mut() {
                one.by_directory.directories.clear();
            }
        }
        self.tracker.heard_from(others, |ledger| {
            let mut directories = fleet.directories();
            directories.extend(ledger.periods(path).directories.iter().map(|(name, own)| (name.clone(), own.period)));
            for (name, period) in directories {
                let periods = ledger.periods(path);
                let own = periods.directory_or_blank(&name, period);
                let agreed = fleet.agree(&name, own, periods.closed.unwrap_or(NEVER));
                ledger.directory_agreed(self.tracker.directory(&name, period), agreed);
            }
            self.forget_far_future(ledger, fleet.store_ms);
            self.set_senders_back(ledger, fleet.store_ms);
            if ledger.periods(path).listed_until.is_none() {
                let next = fleet.first_to_list();
                let since = fleet.others.iter().filter_map(|other| other.by_directory.since).fold(next, i64::min);
                ledger.listing_begins(path, since, next);
            }
            // Until then, another collector may need to know how far a sender has passed.
            let calendar = self.marking.calendar;
            let oldest = calendar
                .period(fleet.lowest(CollectorState::closed))
                .and_then(|open| calendar.period_before(open))
                .map_or(NEVER, |before| before.start);
            let gone: Vec<_> = ledger
                .periods(path)
                .senders
                .iter()
                .filter(|(_, heard)| heard.last < oldest)
                .map(|(name, _)| name.clone())
                .collect();
            for name in gone.iter() {
                ledger.sender_heard(path, name, None);
            }
        });
    }

    /// A sender that was heard while the clock was ahead would count as having passed, or be awaited, until that time.
    fn set_senders_back(&self, ledger: &mut LedgerPartitions, now_ms: i64) {
        let path = &self.tracker.path;
        let Some(present) = self.marking.calendar.period(now_ms) else { return };
        let senders = ledger.periods(path).senders.iter();
        let ahead = senders.filter(|(_, heard)| heard.last > now_ms + CLOCK_SLACK.as_millis() as i64);
        for (name, heard) in Vec::from_iter(ahead.map(|(name, heard)| (name.clone(), *heard))) {
            ledger.sender_heard(
                path,
                &name,
                Some(Heard { passed: heard.passed.min(present.start), last: present.start }),
            );
        }
    }

    /// An earlier release, or a retired collector, may have left more such directories than they have room for.
    fn forget_far_future(&self, ledger: &mut LedgerPartitions, now_ms: i64) {
        let all = ledger.periods(&self.tracker.path).directories.iter();
        let far = all.filter(|(_, one)| one.period.start > now_ms + FAR_FUTURE.as_millis() as i64);
        let mut far: Vec<_> = far.map(|(name, one)| self.tracker.directory(name, one.period)).collect();
        far.sort_by_key(|one| one.period.start);
        for one in far.into_iter().skip(FAR_FUTURE_DIRECTORIES) {
            let blank = Directory::new(one.period);
            ledger.directory_agreed(one, blank);
        }
    }

    /// What a retired collector has asked for, this one asks for from now on.
    fn take_over(&self, retired: &CollectorState) {
        let mut ledger = self.tracker.channel.partitions();
        for (name, theirs) in retired.directories() {
            let theirs = theirs.get();
            let mut own = ledger.periods(&self.tracker.path).directory_or_blank(name, theirs.period);
            own.wanted.add(&theirs.wanted);
            own.done.add(&theirs.done);
            own.wanted.remove(&own.done);
            own.unchecked_manifest |= theirs.unchecked_manifest;
            ledger.directory_agreed(self.tracker.directory(name, theirs.period), own);
        }
    }

    /// The ledger forgets its wishes only once the retired state has them, and the collector stays a member until then.
    /// So after a kill at any step, no wish is lost, and none is taken for that of a latecomer.
    ///
    /// Returns the URLs of the directories of closed periods whose actions it leaves to the next collector that acts.
    pub async fn leave(&self) -> Result<Vec<String>> {
        let store = self.store();
        let PartitionTracker { channel, path, .. } = &*self.tracker;
        let file = self.publisher.own_file(&store).await?;

        let published = self.publisher.publish(&store, &file, None, true).await?;
        store.publish(&retired_name(&store, &file).await?, to_json(&published)).await?;
        for (name, one) in published.directories() {
            let period = one.period.into();
            channel.partitions().directory_agreed(self.tracker.directory(name, period), Directory::new(period));
        }
        channel.partitions().note_left(path);
        channel.save().await;
        store.delete(&file).await?;
        Ok(published.pending_directories().map(|name| self.tracker.settings.store.url(name)).collect())
    }
}
