//! The merges that collectors do before a directory's first marker.
//!
//! Each directory falls to one collector. That one publishes, with the counts, that merging there has ended: because it is
//! done, or is abandoned. The collector that acts waits for that word.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::actions::{DirectoryActions, Error};
use super::counts::{DirectoryCounts, PeriodCounts, Published, Replaced};
use super::fleet::Work;
use super::merging::{Actor, Books, Merge, Outcome, WRITER, candidates};
use crate::base::counter::{Counter, LastSeen, Latest};
use crate::base::env::Env;
use crate::base::limits::MERGE_FAILS_FOR;
use crate::base::path::join_path;
use crate::commit::merge::{LeftAlone, Options, ReplacementError, Room, why_unsafe};
use crate::store;

/// The directories that wait for another collector share one look at the counts for this long.
const FRESH: Duration = Duration::from_millis(200);
/// For this long, a collector relies on what it has found out about a directory that is still not done.
const FINDINGS_LAST: Duration = Duration::from_secs(30);

pub struct SharedMerges {
    env: Env,
    room: Arc<Room>,
    counts: Mutex<PeriodCounts>,
    counts_read: parking_lot::Mutex<Option<Instant>>,
    /// Why the store is unfit for merging, once that has been tried.
    unfitness: OnceCell<Option<&'static str>>,
    pub stats: MergeStats,
}

/// What this collector has merged since its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MergeStats {
    pub directories: Counter,
    pub old_files: Counter,
    pub new_files: Counter,
    pub bytes: Counter,
    pub left_alone: Counter,
    /// The last such file, and why.
    pub last_left_alone: Latest,
    pub has_left_alone: LastSeen,
    pub abandoned: Counter,
    /// The last such directory, and why.
    pub last_abandoned: Latest,
    pub has_abandoned: LastSeen,
    /// Why nothing is merged in this store.
    pub unfit_store: Latest,
}

/// What the tries for one directory have come to.
#[derive(Default)]
pub struct MergeTries {
    /// The manifest need not wait for a merge any more.
    pub is_over: bool,
    /// But for its merge, the directory could be marked.
    pub is_ready: bool,
    /// When `is_over` and `is_ready` were last cleared.
    cleared: Option<Instant>,
    failing_since: Option<Instant>,
}

impl MergeTries {
    /// Two collectors that have looked at different moments may disagree on whether a merge is to come. The one that acts
    /// would then wait for the other for ever. So each begins again from time to time, as it would after a restart.
    pub fn forget_old_findings(&mut self) {
        if self.cleared.is_none_or(|cleared| cleared.elapsed() >= FINDINGS_LAST) {
            *self = Self { cleared: Some(Instant::now()), failing_since: self.failing_since, ..Self::default() };
        }
    }
}

/// Only the files that came in time decide, as all collectors know the same of those.
fn is_worth_it(options: Options, known: &DirectoryCounts, work: &Work) -> bool {
    let in_time = known.files.iter().filter(|(_, file)| !file.late).map(|(key, _)| (&key.name, key.bytes));
    !work.causes.completion || !candidates(options, in_time).is_empty()
}

impl SharedMerges {
    pub fn new(env: Env, room: Arc<Room>) -> Self {
        Self {
            env,
            room,
            counts: Mutex::new(PeriodCounts::new(0)),
            counts_read: parking_lot::Mutex::default(),
            unfitness: OnceCell::new(),
            stats: MergeStats::default(),
        }
    }

    /// Whether the directory still needs its merge, by this collector or another.
    pub async fn is_wanted(
        &self,
        actions: &DirectoryActions<'_>,
        work: &Work,
        tries: &mut MergeTries,
    ) -> store::Result<bool> {
        let Some(options) = actions.marking.merging else { return Ok(false) };
        if !tries.is_ready && actions.is_marked().await? == Some(true) {
            tries.is_over = true;
            return Ok(false);
        }
        let mut counts = self.counts.lock().await;
        let is_fresh = self.counts_read.lock().is_some_and(|read| read.elapsed() < FRESH);
        if !(tries.is_ready && is_fresh && counts.period_end == actions.period.end) {
            counts.turn_to(actions.period.end, &actions.store, &actions.marking.state_dir).await?;
            *self.counts_read.lock() = Some(Instant::now());
        }
        let known = counts.directories.get(actions.directory);
        tries.is_over = known.is_none_or(|known| known.is_merged || !is_worth_it(options, known, work));
        Ok(!tries.is_over)
    }

    /// One try. It leaves `tries.is_over` unset if another collector has taken the directory over.
    pub async fn merge(&self, actions: &DirectoryActions<'_>, tries: &mut MergeTries) -> Result<(), Error> {
        let url = actions.settings.store.url(actions.directory);
        let began = Instant::now();
        match self.try_to_merge(actions).await {
            Ok(outcome) => {
                self.note(&url, &outcome);
                if !outcome.has_ended_merges {
                    self.end_merges(actions, outcome.left_alone).await?;
                }
            }
            Err(error) if tries.failing_since.get_or_insert(began).elapsed() >= MERGE_FAILS_FOR => {
                self.end_merges(actions, Vec::new()).await?;
                tracing::error!(directory = url, "a merge is abandoned, so that the marker comes: {error}");
                self.stats.abandoned.add(1);
                self.stats.last_abandoned.replace(Some(format!("{url}: {error}")));
                self.stats.has_abandoned.note(self.env.now_ms());
            }
            Err(Error::Merge(ReplacementError::TakenOver)) => return Ok(()),
            Err(error) => return Err(error),
        }
        tries.is_over = true;
        Ok(())
    }

    async fn try_to_merge(&self, actions: &DirectoryActions<'_>) -> Result<Outcome, Error> {
        let DirectoryActions { store, marking, directory, period, .. } = actions;
        let Some(options) = marking.merging else { return Ok(Outcome::default()) };
        let known = {
            let mut counts = self.counts.lock().await;
            counts.turn_to(period.end, store, &marking.state_dir).await?;
            counts.directories.get(*directory).cloned().unwrap_or_default()
        };
        let folders = candidates(options, known.standing().map(|(key, _)| (&key.name, key.bytes)));
        if folders.is_empty() || store.stat(directory).await?.is_none() {
            return Ok(Outcome::default());
        } else if let Some(why) = self.unfitness.get_or_try_init(|| why_unsafe(&self.env, store, directory)).await? {
            self.stats.unfit_store.replace(Some((*why).to_owned()));
            return Ok(Outcome::default());
        }
        let actor = Actor::Collector(Books { actions, counts: &self.counts });
        Merge { env: &self.env, store, room: &self.room, options, directory, actor, progress: &|_| () }
            .run(folders)
            .await
    }

    async fn end_merges(&self, actions: &DirectoryActions<'_>, left_alone: Vec<LeftAlone>) -> store::Result<()> {
        let left_alone = left_alone.into_iter().map(|file| file.name).collect();
        let directory = actions.directory.to_owned();
        let nothing = Replaced { directory, old: Vec::new(), new_files: 0, left_alone, is_replay: false };
        let published = Published::of_replacement(nothing, Default::default()).ending_merges_in(actions.directory);
        actions.publish(&published, WRITER).await
    }

    fn note(&self, url: &str, outcome: &Outcome) {
        let Outcome { old_files, new_files, bytes, .. } = *outcome;
        if old_files > 0 {
            tracing::info!(directory = url, old_files, new_files, bytes, "small files are merged");
            self.stats.directories.add(1);
            self.stats.old_files.add(old_files as u64);
            self.stats.new_files.add(new_files as u64);
            self.stats.bytes.add(bytes);
        }
        for LeftAlone { name, why } in &outcome.left_alone {
            let file = join_path(url, name);
            tracing::warn!(file, "a file cannot be merged, and is left alone: {why}");
            self.stats.left_alone.add(1);
            self.stats.last_left_alone.replace(Some(format!("{file}: {why}")));
            self.stats.has_left_alone.note(self.env.now_ms());
        }
    }
}
