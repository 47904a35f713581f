//! Acts for complete directories: merge, manifest, marker, metastore, command. Each directory goes its own pace, and is tried
//! again from the start after a failure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{Mutex, Notify, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

use super::actions::{DirectoryActions, Error, Reason, Totals};
use super::agreement::{Agreement, Step};
use super::arrivals::Arrivals;
use super::counts::{PeriodCounts, Published};
use super::fleet::Work;
use super::shared_merges::{MergeTries, SharedMerges};
use crate::base::limits::{HOLD_AFTER, MARKERS_AT_ONCE, back_off};
use crate::journal::{Announcement, Causes};
use crate::store::{self, Kind};
use crate::table::metastore::Catalog;

/// How often a manifest is written before it must have been read back as right.
const MANIFEST_WRITES: usize = 3;

struct Announcer {
    agreement: Arc<Agreement>,
    catalog: Arc<dyn Catalog>,
    counts: Mutex<PeriodCounts>,
    markers: Semaphore,
    commands: Semaphore,
    ahead: Ahead,
    merges: Arc<SharedMerges>,
}

/// The directories that are at their first try and have not reached their command.
#[derive(Default)]
struct Ahead {
    /// How many directories are being announced, by the end of their period.
    counts: parking_lot::Mutex<BTreeMap<i64, usize>>,
    /// A `watch` channel would wake its waiters in random order, and a seed of the simulation would not replay.
    left: Notify,
}

/// A directory's place among those, until it is dropped.
struct Place<'a> {
    ahead: &'a Ahead,
    period_end: i64,
}

impl<'a> Place<'a> {
    fn new(ahead: &'a Ahead, period_end: i64) -> Self {
        *ahead.counts.lock().entry(period_end).or_default() += 1;
        Self { ahead, period_end }
    }

    /// Waits for the directories of earlier periods, so that a backlog is announced in order. One that makes no
    /// progress holds up no other for long.
    async fn wait_for_earlier(&self) {
        loop {
            let left = self.ahead.left.notified();
            let is_first = self.ahead.counts.lock().range(..self.period_end).next().is_none();
            if is_first || timeout(HOLD_AFTER, left).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut counts = self.ahead.counts.lock();
        counts.entry(self.period_end).and_modify(|count| *count -= 1);
        counts.retain(|_, count| *count > 0);
        self.ahead.left.notify_waiters();
    }
}

/// What the tries for one directory have come to.
#[derive(Default)]
struct Tries {
    failures: u32,
    not_before: Option<Instant>,
    /// The causes for which manifest and marker are in place already.
    marked: Option<Marked>,
    /// When a directory with late events and no marker was first seen, by the store's clock.
    seen_ms: Option<i64>,
    /// Since when the directory has waited only for its events to end.
    lag_passed: Option<Instant>,
    merge: MergeTries,
}

enum Progress {
    Done,
    /// The directory is looked at again after the next round.
    Waits,
}

struct Marked {
    causes: Causes,
    totals: Totals,
}

struct Failed {
    step: Step,
    error: Error,
}

fn at<E: Into<Error>>(step: Step) -> impl Fn(E) -> Failed {
    move |error| Failed { step, error: error.into() }
}

pub async fn run(agreement: Arc<Agreement>, catalog: Arc<dyn Catalog>, merges: Arc<SharedMerges>) {
    let announcer = &Announcer {
        merges,
        catalog,
        counts: Mutex::new(PeriodCounts::new(0)),
        markers: Semaphore::new(MARKERS_AT_ONCE),
        commands: Semaphore::new(agreement.marking.commands_at_once),
        ahead: Ahead::default(),
        agreement,
    };
    let agreement = &announcer.agreement;
    let mut next_look = Instant::now();
    let mut running = FuturesUnordered::new();
    let mut busy = BTreeSet::new();
    let mut resting = BTreeMap::<String, Tries>::new();
    loop {
        tokio::select! {
            biased;
            Some((directory, tries)) = running.next() => {
                busy.remove(&directory);
                resting.insert(directory, tries);
                continue;
            }
            () = sleep_until(next_look) => {}
        }
        let now = Instant::now();
        let mut due = agreement.due();
        next_look = now + (agreement.tracker.settings.round() / 2).min(Duration::from_secs(1));
        let is_due =
            |directory: &String| due.contains_key(directory) || directory.starts_with(&agreement.marking.state_dir);
        resting.retain(|directory, _| is_due(directory));
        agreement.failures.lock().retain(|directory, _| is_due(directory));
        due.retain(|directory, _| {
            !busy.contains(directory) && resting.get(directory).is_none_or(|tries| tries.not_before <= Some(now))
        });
        let mut due: Vec<_> = due.into_iter().collect();
        due.sort_by_key(|(_, work)| work.period.end);
        for (directory, work) in due {
            let mut tries = resting.remove(&directory).unwrap_or_default();
            busy.insert(directory.clone());
            let place = (tries.failures == 0).then(|| Place::new(&announcer.ahead, work.period.end));
            running.push(async move {
                announcer.try_once(&directory, &work, &mut tries, place).await;
                (directory, tries)
            });
        }
    }
}

impl Announcer {
    async fn try_once(&self, directory: &str, work: &Work, tries: &mut Tries, place: Option<Place<'_>>) {
        let Agreement { tracker, marking, .. } = &*self.agreement;
        let actions = DirectoryActions {
            settings: &tracker.settings,
            marking,
            store: self.agreement.store(),
            machine: &*tracker.channel.env.machine,
            catalog: &*self.catalog,
            directory,
            period: work.period,
        };
        match self.act(&actions, work, tries, place).await {
            Ok(Progress::Waits) => {
                tries.not_before = Some(Instant::now() + tracker.settings.round());
                self.agreement.tried(Step::Marker, directory, None);
            }
            Ok(Progress::Done) => {
                *tries = Tries::default();
                self.agreement.tried(Step::Marker, directory, None);
            }
            Err(Failed { step, error }) => {
                tries.failures += 1;
                tries.not_before = Some(Instant::now() + back_off(tries.failures));
                tracing::error!(
                    directory = tracker.settings.store.url(directory),
                    "{step} failed, and will be tried again: {error}"
                );
                self.agreement.tried(step, directory, Some(error.to_string()));
            }
        }
    }

    /// Takes the directory's actions. It also succeeds if another collector has become the leader meanwhile.
    async fn act(
        &self,
        actions: &DirectoryActions<'_>,
        work: &Work,
        tries: &mut Tries,
        place: Option<Place<'_>>,
    ) -> Result<Progress, Failed> {
        if let Some(place) = &place {
            place.wait_for_earlier().await;
        }
        let agreement = &*self.agreement;
        let url = actions.settings.store.url(actions.directory);
        if actions.marking.merging.is_some() && work.causes.is_for_readers() {
            // A collector that only merges gets no further.
            if !self.is_merged(actions, work, tries).await? || !agreement.is_due(actions.directory, &work.causes) {
                return Ok(Progress::Waits);
            }
        }
        if tries.marked.as_ref().is_none_or(|marked| marked.causes != work.causes) {
            let _permit = self.markers.acquire().await;
            if !work.causes.is_for_readers() {
                if !work.causes.is_empty() && self.may_have_retried_events_in_use(actions, tries) {
                    return Ok(Progress::Waits);
                }
                return self.only_revise(actions, &work.causes).await.map_err(at(Step::Manifest));
            }
            if !self.may_announce(actions, work, tries).await.map_err(at(Step::Manifest))? {
                return Ok(Progress::Waits);
            }
            let totals = self.settle_manifest(actions).await.map_err(at(Step::Manifest))?;
            self.record_for_retention(actions).await.map_err(at(Step::Manifest))?;
            actions.mark().await.map_err(at(Step::Marker))?;
            tracing::info!(
                directory = url,
                marker = actions.marking.marker,
                events = totals.events,
                rejects = Some(totals.rejects).filter(|rejects| *rejects > 0),
                late = !work.causes.completion,
                "a partition is complete"
            );
            tries.marked = Some(Marked { causes: work.causes.clone(), totals });
        }
        actions.register().await.map_err(at(Step::Metastore))?;
        drop(place);
        let _permit = self.commands.acquire().await;
        if let Some(Marked { totals, .. }) = tries.marked
            && agreement.is_due(actions.directory, &work.causes)
        {
            let reason = if work.causes.completion { Reason::Complete } else { Reason::Late };
            actions.run_command(reason, totals).await.map_err(at(Step::Command))?;
            if let Some(program) = actions.marking.command.first() {
                tracing::info!(program, directory = url, "partition.command succeeded");
            }
            agreement.tracker.channel.partitions().directory_acted_for(self.announcement(actions), &work.causes);
            agreement.tracker.channel.save().await;
        }
        Ok(Progress::Done)
    }

    /// Merges the directory if that is this collector's part. Returns whether its manifest may follow.
    async fn is_merged(&self, actions: &DirectoryActions<'_>, work: &Work, tries: &mut Tries) -> Result<bool, Failed> {
        tries.merge.forget_old_findings();
        let Some(share) = self.agreement.share().filter(|_| !tries.merge.is_over) else { return Ok(true) };
        let is_own = share.has(actions.directory);
        let permit = self.markers.acquire().await;
        if !self.merges.is_wanted(actions, work, &mut tries.merge).await.map_err(at(Step::Manifest))? {
            return Ok(true);
        }
        // This look comes on every collector, as the one that acts must hold a directory with too many rejects.
        let is_ready =
            tries.merge.is_ready || self.may_announce(actions, work, tries).await.map_err(at(Step::Manifest))?;
        tries.merge.is_ready = is_ready;
        drop(permit);
        if !is_ready || !is_own {
            return Ok(false);
        }
        self.merges.merge(actions, &mut tries.merge).await.map_err(at(Step::Merge))?;
        if tries.merge.is_over && actions.read_manifest().await.map_err(at(Step::Manifest))?.is_some() {
            // Another collector has stopped merging meanwhile, and has not waited.
            self.settle_manifest(actions).await.map_err(at(Step::Manifest))?;
        }
        Ok(tries.merge.is_over)
    }

    /// Retention removes only the directories that the counts name, and those name none without events.
    async fn record_for_retention(&self, actions: &DirectoryActions<'_>) -> store::Result<()> {
        if actions.marking.keep.is_none() {
            return Ok(());
        }
        let mut counts = self.counts.lock().await;
        if counts.period_end != actions.period.end {
            counts.turn_to(actions.period.end, &actions.store, &actions.marking.state_dir).await?;
        }
        if counts.is_own(actions.directory) {
            return Ok(());
        }
        drop(counts);
        actions.publish(&Published::adopting(vec![actions.directory.to_owned()]), "empty").await
    }

    /// A manifest that no longer counted them as rejects, and not yet as stored, would look whole.
    fn may_have_retried_events_in_use(&self, actions: &DirectoryActions, tries: &mut Tries) -> bool {
        let seen_ms = *tries.seen_ms.get_or_insert_with(|| self.agreement.store_ms());
        let arrivals = self.agreement.arrivals(actions.directory, actions.period, seen_ms);
        arrivals == Arrivals::Lagging || self.agreement.is_filling(actions.directory)
    }

    /// For a directory whose rejects have changed, or whose manifest must be checked. It gets no first manifest here.
    async fn only_revise(&self, actions: &DirectoryActions<'_>, causes: &Causes) -> store::Result<Progress> {
        let channel = &self.agreement.tracker.channel;
        let has_draft = self.agreement.recovery.committer.has_temporary_in(actions.directory);
        if actions.marking.diverts_late_events && !causes.is_empty() {
            // Retried events go elsewhere, so they are still missing from this directory.
        } else if actions.read_manifest().await?.is_some() {
            self.settle_manifest(actions).await?;
        } else if !has_draft {
            channel.partitions().set_manifest_unchecked(self.announcement(actions), false);
        }
        channel.partitions().directory_acted_for(self.announcement(actions), causes);
        Ok(Progress::Done)
    }

    /// A directory's first announcement waits for its late events to end, and for a retry if it has too many rejects.
    async fn may_announce(
        &self,
        actions: &DirectoryActions<'_>,
        work: &Work,
        tries: &mut Tries,
    ) -> store::Result<bool> {
        let is_marked = actions.is_marked().await?;
        let has_late_events = work.causes.has_late_file() || self.agreement.is_filling(actions.directory);
        if is_marked == Some(true) {
            return Ok(true);
        } else if has_late_events && !self.have_late_events_ended(actions, work, tries) {
            return Ok(false);
        }
        let mut counts = self.counts.lock().await;
        counts.turn_to(work.period.end, &actions.store, &actions.marking.state_dir).await?;
        // Without a marker or a manifest, only its files show that a directory has been announced before.
        if is_marked.is_none() && !work.causes.completion && counts.has_file_in_time(actions.directory) {
            return Ok(true);
        }
        let Some(too_many) = counts.too_many_rejects(actions.directory, actions.marking.max_rejects) else {
            return Ok(true);
        };
        if self.agreement.is_due(actions.directory, &work.causes) {
            tracing::error!(
                directory = actions.settings.store.url(actions.directory),
                rejected = too_many.rejected,
                stored = too_many.stored,
                "a marker waits, as its directory has too many rejects. Retry them, or run `millpond mark --accept-rejects`"
            );
            self.agreement.tracker.hold(actions.directory, work.period);
        }
        Ok(false)
    }

    fn have_late_events_ended(&self, actions: &DirectoryActions, work: &Work, tries: &mut Tries) -> bool {
        let seen_ms = *tries.seen_ms.get_or_insert_with(|| self.agreement.store_ms());
        match self.agreement.arrivals(actions.directory, actions.period, seen_ms) {
            Arrivals::Lagging => {
                tries.lag_passed = None;
                false
            }
            Arrivals::Finishing => false,
            Arrivals::Continuing if work.causes.completion => {
                self.agreement.store_ms() >= work.period.end + actions.settings.max_delay.as_millis() as i64
            }
            Arrivals::Continuing => {
                tries.lag_passed.get_or_insert_with(Instant::now).elapsed() >= actions.settings.max_delay
            }
            Arrivals::Over => true,
        }
    }

    fn announcement(&self, actions: &DirectoryActions) -> Announcement {
        self.agreement.tracker.directory(actions.directory, actions.period)
    }

    /// Writes the manifest until it is what the counts say. A collector that was frozen may have written an old one, and
    /// its ledger makes it look again, also after a restart.
    async fn settle_manifest(&self, actions: &DirectoryActions<'_>) -> store::Result<Totals> {
        let committer = &self.agreement.recovery.committer;
        let channel = &self.agreement.tracker.channel;
        let Some(path) = actions.manifest_path() else {
            channel.partitions().set_manifest_unchecked(self.announcement(actions), false);
            return Ok(Totals::from(&actions.manifest(&mut *self.counts.lock().await, None).await?));
        };
        for _ in 0..=MANIFEST_WRITES {
            // An earlier draft may still be renamed over it, until the recovery has deleted that.
            let has_draft = committer.has_temporary_in(actions.directory);
            // An object is replaced only if it has not changed since before the counts were read.
            let version = actions.store.version(&path).await?;
            let found = actions.read_manifest().await?;
            let mut manifest = actions.manifest(&mut *self.counts.lock().await, found.as_deref()).await?;
            if !manifest.revise(found.as_deref()) {
                if !has_draft {
                    channel.partitions().set_manifest_unchecked(self.announcement(actions), false);
                }
                return Ok(Totals::from(&manifest));
            }
            channel.partitions().set_manifest_unchecked(self.announcement(actions), true);
            committer.publish(&actions.settings.store, &path, manifest.to_json().into(), version).await?;
        }
        Err(store::Error::refused(Kind::File, "the files there keep changing. Look for another writer"))
    }
}
