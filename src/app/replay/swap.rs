//! Puts a replay's files in the place of the old ones, a directory at a time, and announces each directory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanCount;
use tokio_util::sync::CancellationToken;

use super::collectors;
use super::scope::Scope;
use super::staging::Staging;
use crate::base::env::Env;
use crate::base::limits::COUNTS_LIFE;
use crate::base::path::{join_path, split_path};
use crate::commit::merge::{OldFile, Replacement, ReplacementError, Room, Site, names};
use crate::java::time::Period;
use crate::journal::rejects::counts::RejectCount;
use crate::partition::actions::DirectoryActions;
use crate::partition::counts::{self, Feed, FileCounts, FileKey, PeriodCounts, Published, Replaced, all_rejects};
use crate::partition::manifest::{self, Manifest};
use crate::partition::{self, CollectorState};
use crate::store::Stat;
use crate::tools::marked_path::MarkedPath;
use crate::tools::output::say;
use crate::tools::{directories, mark};

/// In the names of the files of counts that a replay publishes.
const WRITER: &str = "replay";
/// How often the files of one folder are put in place, before the replay gives up.
const TRIES: usize = 6;

/// The directories of one path, as they were before the replay.
pub struct Listed(BTreeMap<String, Before>);

struct Before {
    period: Period,
    /// By their folder below the directory.
    files: BTreeMap<String, Vec<OldFile>>,
    manifest: Manifest,
    feeds: BTreeSet<Feed>,
}

/// What takes the place of one directory.
#[derive(Default)]
struct After {
    /// The directory in which the files are staged.
    staged: String,
    files: BTreeMap<FileKey, FileCounts>,
    rejects: u64,
}

pub struct Swap<'a> {
    env: &'a Env,
    path: &'a MarkedPath<'a>,
    before: BTreeMap<String, Before>,
    after: BTreeMap<String, After>,
    /// The new rejects whose directory is not known, by the end of their period.
    unplaced_rejects: BTreeMap<i64, u64>,
    /// The other directories of periods whose counts may have been deleted. They may be the fleet's, or another's.
    unknown: Vec<String>,
}

impl Listed {
    /// Lists the directories that the replay writes, and those that the fleet has written in these times.
    pub async fn now(
        env: &Env,
        path: &MarkedPath<'_>,
        times: &Range<i64>,
        mut names: BTreeSet<String>,
        applies: bool,
    ) -> Result<Self> {
        let MarkedPath { store, marking, settings, .. } = path;
        let mut counts = PeriodCounts::new(0);
        for end in
            counts::periods(store, &marking.state_dir).await?.into_iter().filter(|end| times.contains(&(end - 1)))
        {
            counts.turn_to(end, store, &marking.state_dir).await?;
            names.extend(counts.own_directories().cloned());
        }
        let recognizer = settings.directory.recognizer(marking.calendar).context("hdfs.path is too long")?;
        let members = collectors::members(path, env.now_ms()).await?;
        let mut by_period = Vec::new();
        for name in names {
            let found = recognizer
                .recognize_written(&name)
                .with_context(|| format!("hdfs.path does not show the time of {name}"))?;
            by_period.extend(times.contains(&found.period.start).then_some((found.period, name)));
        }
        by_period.sort_by_key(|(period, _)| period.end);
        let mut all = BTreeMap::new();
        for (period, name) in by_period {
            let actions = path.actions(&*env.machine, &name, period);
            let before = Before::now(&actions, path, &members, &mut counts, applies).await?;
            all.insert(name, before);
        }
        Ok(Self(all))
    }
}

impl Before {
    async fn now(
        actions: &DirectoryActions<'_>,
        path: &MarkedPath<'_>,
        members: &[CollectorState],
        counts: &mut PeriodCounts,
        applies: bool,
    ) -> Result<Self> {
        let DirectoryActions { store, marking, directory, period, .. } = actions;
        for site in manifest::content_of(store, directory).await?.sites.into_iter().filter(|_| applies) {
            site.settle(store, actions.machine).await?;
        }
        let is_filling = members.iter().any(|one| one.by_directory.filling.contains(*directory));
        if !is_filling && let Some(name) = directories::file_in_use(store, path.sink, directory).await? {
            let is_of_member = members.iter().any(|one| name.contains(&format!(".{}", one.journal)));
            let url = path.sink.store.url(directory);
            ensure!(is_of_member, "{url}/{name} is in use. Wait for its writer, or finish it with `millpond recover`");
        }
        counts.turn_to(period.end, store, &marking.state_dir).await?;
        let stored = manifest::read_parsed(store, marking, directory).await?;
        let present = manifest::content_of(store, directory).await?.without_markers(marking);
        let manifest = Manifest::of(directory, *period, counts, &present, stored.as_ref());
        let listed: BTreeMap<_, _> = manifest.files.iter().map(|file| (&file.name, file.counted)).collect();
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for folder in BTreeSet::from_iter(listed.keys().map(|name| split_path(name).0)) {
            for entry in store.list(&below(directory, folder)).await? {
                let name = split_path(&entry.path).1.to_owned();
                if let Some(&is_counted) = listed.get(&join_path(folder, &name)) {
                    let file = OldFile { name, bytes: entry.len, modified_ms: entry.modified_ms, is_counted };
                    files.entry(folder.to_owned()).or_default().push(file);
                }
            }
        }
        let feeds = counts.directories.get(*directory).map(|known| known.feeds.clone()).unwrap_or_default();
        Ok(Self { period: *period, files, manifest, feeds })
    }
}

fn below(directory: &str, folder: &str) -> String {
    if folder.is_empty() { directory.to_owned() } else { join_path(directory, folder) }
}

impl<'a> Swap<'a> {
    pub async fn plan(
        env: &'a Env,
        path: &'a MarkedPath<'a>,
        listed: Listed,
        staging: &Staging,
        times: &Range<i64>,
    ) -> Result<Self> {
        let mut swap = Self {
            env,
            path,
            before: listed.0,
            after: BTreeMap::new(),
            unplaced_rejects: BTreeMap::new(),
            unknown: Vec::new(),
        };
        for counts in staging.counts(path, times).await? {
            swap.unplaced_rejects.insert(counts.period_end, counts.rejects_of(None).missing());
            for (staged, known) in counts.directories {
                let name = staging.real_name(path, &staged);
                ensure!(swap.before.contains_key(&name), "late records have come for {name}. Run the replay again");
                swap.after
                    .insert(name, After { staged, files: known.files, rejects: all_rejects(&known.rejects).missing() });
            }
        }
        if times.start < env.now_ms() - COUNTS_LIFE.as_millis() as i64 {
            swap.unknown = swap.find_unknown(times).await?;
        }
        Ok(swap)
    }

    async fn find_unknown(&self, times: &Range<i64>) -> Result<Vec<String>> {
        let MarkedPath { sink, marking, store, .. } = self.path;
        let found = directories::find(store, sink, marking.calendar, &sink.directory.fixed).await?;
        let in_range = found.into_iter().filter(|one| times.contains(&one.period.start));
        Ok(in_range.map(|one| one.directory).filter(|name| !self.before.contains_key(name)).collect())
    }

    pub fn print_plan(&self) -> Result<()> {
        let mut events_before = 0;
        let mut events_after = 0;
        let nothing = After::default();
        for (name, Before { manifest, .. }) in &self.before {
            let after = self.after.get(name).unwrap_or(&nothing);
            let events: u64 = after.files.values().map(|file| file.events).sum();
            let uncounted = match manifest.uncounted_files {
                0 => String::new(),
                files => format!(" ({files} of them not counted)"),
            };
            say(format!(
                "{}: {} events in {} files{uncounted} and {} rejects become {} events in {} files and {} rejects",
                self.path.sink.store.url(name),
                HumanCount(manifest.events),
                manifest.files.len(),
                manifest.rejected_events,
                HumanCount(events),
                after.files.len(),
                after.rejects
            ))?;
            events_before += manifest.events;
            events_after += events;
        }
        for name in &self.unknown {
            say(format!(
                "{} is skipped, as no count shows that these collectors have written it. If they have, run `millpond mark --adopt` for it first, or its events may be there twice",
                self.path.sink.store.url(name)
            ))?;
        }
        let [before, after] = [events_before, events_after].map(HumanCount);
        say(format!("In {} directories, {before} events become {after}.", self.before.len()))?;
        Ok(())
    }

    /// Why events would leave the table, if there is a sign of that.
    pub fn loss(&self, scope: &Scope) -> Option<String> {
        for (name, before) in &self.before {
            if let Some(feed) = before.feeds.iter().find(|feed| !scope.reads(feed)) {
                let url = self.path.sink.store.url(name);
                return Some(format!(
                    "{url} has been written by a collector of {feed}, whose events this replay does not read"
                ));
            }
        }
        let before: u64 = self.before.values().map(|before| before.manifest.events).sum();
        let stored: u64 = self.after.values().flat_map(|after| after.files.values()).map(|file| file.events).sum();
        let rejected: u64 =
            self.after.values().map(|after| after.rejects).chain(self.unplaced_rejects.values().copied()).sum();
        let missing = before.checked_sub(stored + rejected).filter(|missing| *missing > 0)?;
        Some(format!(
            "{} fewer events would be there. Another source may have written them, today's interceptors may drop or move them, or --margin may be too short",
            HumanCount(missing)
        ))
    }

    pub fn ensure_no_other_sink_writes(&self, scope: &Scope) -> Result<()> {
        let own = self.path.sink;
        for sink in &scope.agent.sinks {
            let Some(other) = sink.files().filter(|other| other.store == own.store && other.path() != own.path())
            else {
                continue;
            };
            let recognizer = other.directory_calendar.and_then(|calendar| other.directory.recognizer(calendar));
            let is_shared = |name: &&String| recognizer.as_ref().is_some_and(|found| found.recognize(name).is_some());
            if let Some(name) = self.before.keys().find(is_shared) {
                bail!(
                    "sink {} also writes into {}, and a replay would take its files away",
                    sink.name,
                    own.store.url(name)
                );
            }
        }
        Ok(())
    }

    pub async fn apply(&self, stop: &CancellationToken) -> Result<()> {
        let MarkedPath { store, marking, .. } = self.path;
        let mut ordered: Vec<_> = self.before.iter().collect();
        ordered.sort_by_key(|(_, before)| before.period.end);
        let Some((_, last)) = ordered.last() else { return Ok(()) };
        if let Some(why) = store.why_two_can_create(&marking.state_dir).await? {
            bail!("the store is not safe for replacing files, as {why}");
        }
        if collectors::members(self.path, self.env.now_ms()).await?.is_empty() {
            partition::note_marked(store, &marking.state_dir, last.period.end).await?;
        }
        let mut counts = PeriodCounts::new(0);
        for of_period in ordered.chunk_by(|(_, one), (_, next)| one.period == next.period) {
            self.replace_unplaced_rejects(of_period[0].0, of_period[0].1).await?;
            for (name, before) in of_period {
                ensure!(!stop.is_cancelled(), "it has been stopped");
                let url = self.path.sink.store.url(name);
                let actions = self.path.actions(&*self.env.machine, name, before.period);
                let kept = self.replace_files(&actions, before).await.with_context(|| url.clone())?;
                let outcome = self.announce(&actions, &mut counts).await.with_context(|| url.clone())?;
                let kept = kept.map(|folder| format!(" Its old files are in {folder}.")).unwrap_or_default();
                say(format!("{url} {outcome}.{kept}"))?;
            }
        }
        Ok(())
    }

    /// The old rejects count as retried, and the new ones are added.
    async fn replace_unplaced_rejects(&self, directory: &str, before: &Before) -> Result<()> {
        let rejected = self.unplaced_rejects.get(&before.period.end).copied().unwrap_or(0);
        let count = RejectCount { rejected, retried: before.manifest.unplaced_rejected_events };
        if count != RejectCount::default() {
            let id = format!("{WRITER}-{:016x}", self.env.machine.random());
            let published = Published::default().with_rejects(id, None, count);
            self.path.actions(&*self.env.machine, directory, before.period).publish(&published, WRITER).await?;
        }
        Ok(())
    }

    /// Returns the name of the folder that has the old files, if there were any.
    async fn replace_files(&self, actions: &DirectoryActions<'_>, before: &Before) -> Result<Option<String>> {
        let nothing = After::default();
        let after = self.after.get(actions.directory).unwrap_or(&nothing);
        let folders =
            before.files.keys().map(String::as_str).chain(after.files.keys().map(|key| split_path(&key.name).0));
        let mut kept = None;
        // The directory's own folder is always among them, as its record has the rejects.
        for folder in BTreeSet::from_iter(folders.chain([""])) {
            let site = self.replace_folder(actions, folder, before, after).await?;
            if before.files.contains_key(folder) {
                kept.get_or_insert_with(|| join_path(folder, split_path(&site.kept()).1));
            }
        }
        Ok(kept)
    }

    /// A collector that revises the manifest for a late file abandons the replacement, which is then begun again.
    async fn replace_folder(
        &self,
        actions: &DirectoryActions<'_>,
        folder: &str,
        before: &Before,
        after: &After,
    ) -> Result<Site> {
        let room = Room::unhindered();
        for _ in 0..TRIES {
            let mut replacement = Replacement::new(self.env, &actions.store, &room, &below(actions.directory, folder));
            let result = self.try_to_replace(&mut replacement, actions, folder, before, after).await;
            let settled = replacement.site.settle(&actions.store, actions.machine).await;
            let Err(error) = result else { return Ok(settled.map(|_| replacement.site)?) };
            settled?;
            // Only a commit leads to a record, whoever has carried it out.
            let counts = counts::folder(&actions.marking.state_dir, actions.period.end);
            let is_record =
                |entry: &Stat| entry.path.contains(&replacement.site.id) && entry.path.ends_with(counts::ENDING);
            if actions.store.list_or_empty(&counts).await?.iter().any(is_record) {
                return Ok(replacement.site);
            }
            // To abandon a replacement takes its drafts away, which its author may also meet as an error of the store.
            let may_pass =
                matches!(error.downcast_ref(), None | Some(ReplacementError::TakenOver | ReplacementError::Store(_)));
            if !may_pass {
                return Err(error);
            }
            say(format!("{} is tried again: {error}", self.path.sink.store.url(actions.directory)))?;
            tokio::time::sleep(actions.settings.round()).await;
        }
        bail!("it has failed {TRIES} times")
    }

    async fn try_to_replace(
        &self,
        replacement: &mut Replacement<'_>,
        actions: &DirectoryActions<'_>,
        folder: &str,
        before: &Before,
        after: &After,
    ) -> Result<()> {
        replacement.begin().await?;
        let id = replacement.site.id.clone();
        let mut new = Vec::new();
        let mut new_counts = BTreeMap::new();
        for (staged, counts) in after.files.iter().filter(|(key, _)| split_path(&key.name).0 == folder) {
            let name = names::of_new_file(&id, replacement.next_index(), [split_path(&staged.name).1]);
            let mut draft = replacement.draft(&name).await?;
            draft.copy(&actions.store, &join_path(&after.staged, &staged.name), staged.bytes).await?;
            new.push(draft.close(None).await?);
            new_counts.insert(FileKey { name: join_path(folder, &name), bytes: staged.bytes }, counts.clone());
        }
        let old = before.files.get(folder).cloned().unwrap_or_default();
        let mut old_keys: Vec<_> =
            old.iter().map(|file| FileKey { name: join_path(folder, &file.name), bytes: file.bytes }).collect();
        let rejects = RejectCount { rejected: after.rejects, retried: before.manifest.rejected_events };
        if folder.is_empty() {
            // The events of files that had gone are back.
            old_keys.extend(
                before.manifest.gone_files.iter().map(|file| FileKey { name: file.name.clone(), bytes: file.bytes }),
            );
        }
        let directory = actions.directory.to_owned();
        let replaced = Replaced {
            directory: directory.clone(),
            old: old_keys,
            new_files: new.len(),
            left_alone: Vec::new(),
            is_replay: true,
        };
        let mut published = Published::of_replacement(replaced, new_counts);
        if folder.is_empty() && rejects != RejectCount::default() {
            published = published.with_rejects(format!("{WRITER}-{id}"), Some(directory), rejects);
        }
        let record = published.to_file(&actions.marking.state_dir, actions.period.end, &format!("{WRITER}-{id}"));
        let keeps_old = !old.is_empty();
        Ok(replacement.commit(old, new, keeps_old, Some(record.into())).await?)
    }

    /// Returns what has become of the directory, in words.
    async fn announce(&self, actions: &DirectoryActions<'_>, counts: &mut PeriodCounts) -> Result<&'static str> {
        counts.turn_to(actions.period.end, &actions.store, &actions.marking.state_dir).await?;
        if actions.is_marked().await? != Some(true) {
            let members = collectors::members(self.path, self.env.now_ms()).await?;
            if members.iter().any(|one| one.is_busy_with(actions.directory)) {
                return Ok("is replaced, and the collectors go on with it");
            } else if counts.too_many_rejects(actions.directory, actions.marking.max_rejects).is_some() {
                return Ok("is replaced, and has too many rejects for a marker. See `millpond mark --accept-rejects`");
            }
        }
        mark::complete(actions, counts).await?;
        Ok("is replaced")
    }
}
