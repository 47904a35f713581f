//! Merges the small files of past directories, by hand.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use regex::Regex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::directories;
use super::files::{published, visible_directories};
use super::marked_path::MarkedPath;
use super::output::say;
use crate::base::env::Env;
use crate::base::limits::MERGES_AT_ONCE;
use crate::base::path::{join_path, split_path};
use crate::commit::merge::names::Name;
use crate::commit::merge::{LeftAlone, Room, Site, why_unsafe};
use crate::java::time::{self, Period};
use crate::partition::counts::PeriodCounts;
use crate::partition::merging::{Actor, Books, Merge, Outcome, candidates};
use crate::partition::{self, CollectorState, Verdict, manifest};
use crate::sink;
use crate::store::{RealStores, Store, Stores};

pub const WHAT_QUERIES_SEE: &str = "A query that runs while a directory changes can fail, or \
    count its events twice, or miss events. Run this while no query reads these directories, or repeat the queries that did.";

/// One path, and what its collectors have published.
struct Path<'a> {
    sink: &'a sink::Settings,
    store: Arc<Store>,
    /// `None` if its directories are not announced.
    marked: Option<MarkedPath<'a>>,
    collectors: Vec<CollectorState>,
    /// One for each sink that has this path.
    namings: Vec<OwnNames<'a>>,
}

/// The names that a sink gives, which are also those that Flume gives with the same settings.
struct OwnNames<'a> {
    /// For all that stands before the counter, from the directory on.
    prefix: Regex,
    ending: &'a str,
}

impl<'a> OwnNames<'a> {
    /// Flume gives these by itself, so older files may have another of them than today's.
    const USUAL_ENDINGS: [&'static str; 10] =
        ["", ".gz", ".bz2", ".deflate", ".snappy", ".lz4", ".lzo", ".lzo_deflate", ".zst", ".parquet"];

    fn of(sink: &'a sink::Settings) -> Result<Self> {
        let prefix = Regex::new(&format!(r"(?s)^/*{}\.?$", sink.naming.prefix.pattern()))?;
        Ok(Self { prefix, ending: &sink.naming.ending })
    }

    /// `path` is below the directory.
    fn has(&self, path: &str) -> bool {
        let (folder, name) = split_path(path);
        let Some(Name { prefix, ending, .. }) = Name::parse(name) else { return false };
        let prefix = if folder.is_empty() { prefix.to_owned() } else { join_path(folder, prefix) };
        let has_prefix =
            name.contains(".merged-") || self.prefix.is_match(&prefix) || self.prefix.is_match(&format!("/{prefix}"));
        has_prefix && (ending == self.ending || Self::USUAL_ENDINGS.contains(&ending))
    }
}

struct Directory<'a> {
    path: &'a Path<'a>,
    name: String,
    /// `None` if the sink's path has no whole date. Each of its folders then counts as a directory.
    period: Option<Period>,
}

/// What a directory holds, and what would become of it.
#[derive(Default)]
struct Survey {
    files: BTreeMap<String, u64>,
    interrupted: BTreeSet<Site>,
    /// Small files that some other program seems to have written.
    strangers: Vec<String>,
    /// Why it is left as it is.
    obstacle: Option<String>,
    size: Size,
}

#[derive(Clone, Copy, Default)]
struct Size {
    files_before: u64,
    /// Files of different schemas or codecs stay apart, which only reading them shows.
    files_after: u64,
    small_bytes: u64,
}

/// Returns whether everything was done.
pub async fn merge(
    env: &Env,
    stores: &RealStores,
    sinks: Vec<&sink::Settings>,
    root: &str,
    applies: bool,
) -> Result<bool> {
    let mut paths = BTreeMap::new();
    for sink in sinks.into_iter().rev().filter(|sink| directories::start(sink, root).is_some()) {
        let collectors = match &sink.partition {
            Some(settings) => published(stores, settings).await?,
            None => Vec::new(),
        };
        if let Some(old) = collectors.iter().find(|one| !one.retired && !one.is_current()) {
            bail!("collector {} runs a release that does not know of merging. Upgrade it, or retire it", old.name);
        }
        let mut namings = paths.remove(&sink.path()).map(|known: Path| known.namings).unwrap_or_default();
        namings.push(OwnNames::of(sink)?);
        let marked = MarkedPath::of(sink, stores);
        paths.insert(sink.path(), Path { sink, store: stores.get(&sink.store), marked, collectors, namings });
    }
    let mut found = BTreeMap::new();
    for path in paths.values() {
        for directory in path.directories(root).await? {
            // Of two paths that match a directory, one with markers keeps its manifest right.
            if path.marked.is_some() || !found.contains_key(&directory.name) {
                found.insert(directory.name.clone(), directory);
            }
        }
    }
    ensure!(!found.is_empty(), "no directory at or below {root} matches the hdfs.path of a sink in this file");
    let planned = print_plan(&found).await?;
    if !applies {
        say("Nothing has been changed. Add --apply to merge.")?;
        return Ok(true);
    }
    apply(env, found.values().collect(), planned).await
}

async fn print_plan(found: &BTreeMap<String, Directory<'_>>) -> Result<Size> {
    let mut total = Size::default();
    let mut changing = 0;
    let mut surveys = stream::iter(found.values()).map(async |one| (one, one.survey().await)).buffered(MERGES_AT_ONCE);
    while let Some((directory, survey)) = surveys.next().await {
        let url = directory.url();
        let Survey { interrupted, obstacle, size, strangers, .. } = match survey {
            Ok(survey) => survey,
            Err(error) => Survey { obstacle: Some(format!("{error:#}")), ..Survey::default() },
        };
        if !interrupted.is_empty() {
            say(format!(
                "{url} has an earlier merge that has not ended, and may show events twice until --apply ends it"
            ))?;
        }
        if let Some(first) = strangers.first() {
            say(format!(
                "{url} keeps {} files, such as {first}, whose names do not fit hdfs.filePrefix and hdfs.fileSuffix",
                strangers.len()
            ))?;
        }
        if let Some(why) = obstacle {
            say(format!("{url} is skipped: {why}"))?;
        } else if size.small_bytes > 0 {
            let Size { files_before, files_after, small_bytes } = size;
            say(format!("{url}: {files_before} files become {files_after}, by merging {}", HumanBytes(small_bytes)))?;
            changing += 1;
            total.files_before += files_before;
            total.files_after += files_after;
            total.small_bytes += small_bytes;
        }
    }
    say(format!(
        "In {changing} of {} directories, {} files become {}. Files with different schemas or codecs stay apart.",
        found.len(),
        HumanCount(total.files_before),
        HumanCount(total.files_after)
    ))?;
    if changing > 0 {
        say(WHAT_QUERIES_SEE)?;
    }
    Ok(total)
}

/// The first signal lets what is under way end, so that no directory is left with its events twice.
pub fn stop_at_signal() -> Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hangup.recv() => {}
            }
            if stopping.is_cancelled() {
                crate::base::env::exit(1);
            }
            stopping.cancel();
            let _ = say("Stopping at the next safe point. A second signal stops at once.");
        }
    });
    Ok(stop)
}

/// Orders the directories by their period. Those of one period share its counts, which are then read only once.
fn with_shared_counts<'a>(
    mut directories: Vec<&'a Directory<'a>>,
) -> impl Iterator<Item = (&'a Directory<'a>, Arc<Mutex<PeriodCounts>>)> {
    let key = |one: &Directory| (one.path.sink.path(), one.period.map(|period| period.end));
    directories.sort_by_cached_key(|one| key(one));
    let mut last_key = None;
    let mut counts = Arc::new(Mutex::new(PeriodCounts::new(0)));
    directories.into_iter().map(move |one| {
        if last_key.replace(key(one)) != Some(key(one)) {
            counts = Arc::new(Mutex::new(PeriodCounts::new(0)));
        }
        (one, counts.clone())
    })
}

async fn apply(env: &Env, directories: Vec<&Directory<'_>>, planned: Size) -> Result<bool> {
    let stop = stop_at_signal()?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let bar = ProgressBar::new(planned.small_bytes).with_style(style);
    let room = Room::unhindered();
    let fit_stores = Mutex::default();
    let progress = |bytes| bar.inc(bytes);
    let mut merges = stream::iter(with_shared_counts(directories))
        .take_while(|_| std::future::ready(!stop.is_cancelled()))
        .map(async |(one, counts)| (one, one.merge(env, &room, &counts, &fit_stores, &progress).await))
        .buffer_unordered(MERGES_AT_ONCE);
    let mut total = Outcome::default();
    let mut failed = 0;
    while let Some((directory, result)) = merges.next().await {
        let url = directory.url();
        match result {
            Err(error) => {
                failed += 1;
                bar.suspend(|| say(format!("{url} is not done: {error:#}")))?;
            }
            Ok(outcome) => {
                for LeftAlone { name, why } in &outcome.left_alone {
                    bar.suspend(|| say(format!("{} is left alone: {why}", join_path(&url, name))))?;
                }
                total.add(outcome);
            }
        }
    }
    bar.finish_and_clear();
    say(format!(
        "{} files with {} are merged into {}. {} files could not be merged.",
        HumanCount(total.old_files as u64),
        HumanBytes(total.bytes),
        HumanCount(total.new_files as u64),
        total.left_alone.len()
    ))?;
    if failed > 0 || stop.is_cancelled() {
        say("Not all directories are done. Run this again, and it goes on.")?;
    }
    Ok(failed == 0 && !stop.is_cancelled())
}

impl<'a> Path<'a> {
    async fn directories(&'a self, root: &str) -> Result<Vec<Directory<'a>>> {
        let Some(start) = directories::start(self.sink, root) else { return Ok(Vec::new()) };
        if let Some(calendar) = self.sink.directory_calendar {
            let found = directories::find(&self.store, self.sink, calendar, start).await?;
            return Ok(found
                .into_iter()
                .map(|one| Directory { path: self, name: one.directory, period: Some(one.period) })
                .collect());
        }
        let mut names =
            Vec::from_iter(self.store.stat(start).await?.filter(|stat| stat.is_dir).map(|_| start.to_owned()));
        let mut walked = 0;
        // Without an escape, the path has no directory but its own.
        while walked < names.len() && !self.sink.directory.rest.to_string().is_empty() {
            names.extend(visible_directories(&self.store, &names[walked]).await?);
            walked += 1;
        }
        Ok(names.into_iter().map(|name| Directory { path: self, name, period: None }).collect())
    }

    fn members(&self) -> impl Iterator<Item = &CollectorState> {
        self.collectors.iter().filter(|one| !one.retired)
    }
}

impl Directory<'_> {
    fn url(&self) -> String {
        self.path.sink.store.url(&self.name)
    }

    /// Why the directory is not a past one.
    fn why_not_past(&self) -> Option<String> {
        let period = self.period?;
        let now_ms = chrono::Utc::now().timestamp_millis();
        let mut members = self.path.members().peekable();
        match partition::judge(period.end, now_ms, &self.path.collectors) {
            _ if period.end > now_ms => Some(format!("its period lasts until {}", time::show(period.end))),
            Verdict::Waiting(why) if members.peek().is_some() => Some(format!("its period still waits for {why}")),
            _ if members.any(|one| one.is_busy_with(&self.name)) => {
                Some("a collector is still busy with it".to_owned())
            }
            _ => None,
        }
    }

    async fn survey(&self) -> Result<Survey> {
        let Path { sink, store, .. } = self.path;
        if let Some(why) = self.why_not_past() {
            return Ok(Survey { obstacle: Some(why), ..Survey::default() });
        }
        let manifest::Content { mut files, sites } = manifest::content_of(store, &self.name).await?;
        let interrupted =
            sites.into_iter().filter(|site| self.period.is_some() || site.directory == self.name).collect();
        files.retain(|name, _| self.period.is_some() || !name.contains('/'));
        let in_use = match self.period {
            Some(_) if sink.naming.in_use_prefix.contains('/') => {
                directories::file_in_use(store, sink, &self.name).await?
            }
            _ => directories::first_in_use(store, sink, &self.name, files.keys()).await?,
        };
        let obstacle =
            in_use.map(|name| format!("{name} is in use. Wait for its writer, or finish it with `millpond recover`"));
        files.retain(|name, bytes| manifest::is_visible(name) && *bytes > 0);
        let strangers = self.take_strangers(&mut files).await?;
        Ok(Survey { size: self.size_of(&files), files, interrupted, strangers, obstacle })
    }

    /// Another program's file may look like text and have a time in its name, and still be spoiled by a merge.
    async fn take_strangers(&self, files: &mut BTreeMap<String, u64>) -> Result<Vec<String>> {
        let Path { sink, store, namings, .. } = self.path;
        let is_strange = |name: &String, bytes| sink.merge.is_small(bytes) && !namings.iter().any(|own| own.has(name));
        let mut strangers: BTreeSet<_> =
            files.iter().filter(|(name, bytes)| is_strange(name, **bytes)).map(|(name, _)| name.clone()).collect();
        if let Some(marking) = sink.marking().filter(|_| !strangers.is_empty()) {
            // Another collector may have a prefix of its own.
            let stored = manifest::read_parsed(store, marking, &self.name).await?;
            for file in stored.iter().flat_map(|stored| &stored.files).filter(|file| file.counted) {
                strangers.remove(&file.name);
            }
        }
        files.retain(|name, _| !strangers.contains(name));
        Ok(Vec::from_iter(strangers))
    }

    fn size_of(&self, files: &BTreeMap<String, u64>) -> Size {
        let options = self.path.sink.merge;
        let mut size = Size { files_before: files.len() as u64, files_after: files.len() as u64, small_bytes: 0 };
        for small in candidates(options, files.iter().map(|(name, bytes)| (name, *bytes))).into_values() {
            let mut by_ending = BTreeMap::<_, u64>::new();
            for file in &small {
                *by_ending.entry(Name::parse(&file.name).map(|name| name.ending)).or_default() += file.bytes;
            }
            size.small_bytes += by_ending.values().sum::<u64>();
            size.files_after -= small.len() as u64;
            size.files_after += by_ending.values().map(|bytes| bytes.div_ceil(options.size)).sum::<u64>();
        }
        size
    }

    /// `fit_stores` has the paths whose store has been found safe for merging.
    async fn merge(
        &self,
        env: &Env,
        room: &Room,
        counts: &Mutex<PeriodCounts>,
        fit_stores: &Mutex<BTreeSet<String>>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Outcome> {
        let Path { sink, store, .. } = self.path;
        let marked_period = self.path.marked.as_ref().zip(self.period);
        let actions = marked_period.map(|(marked, period)| marked.actions(&*env.machine, &self.name, period));
        // The plan may be hours old.
        let mut survey = self.survey().await?;
        for site in &survey.interrupted {
            site.carry_out(store, &*env.machine).await?;
            if let Some(actions) = &actions {
                actions.refresh().await?;
            }
            site.clean_up(store).await?;
        }
        if !survey.interrupted.is_empty() {
            survey = self.survey().await?;
        }
        let mut outcome = Ok(Outcome::default());
        if survey.obstacle.is_none() && survey.size.small_bytes > 0 {
            self.ensure_store_is_fit(env, fit_stores).await?;
            let finished = survey.files.keys().cloned().collect();
            let books = actions.as_ref().map(|actions| Books { actions, counts });
            let actor = Actor::Command { finished: &finished, books };
            let merge = Merge { env, store, room, options: sink.merge, directory: &self.name, actor, progress };
            outcome = merge.run(candidates(sink.merge, survey.files.iter().map(|(name, bytes)| (name, *bytes)))).await;
        }
        // An earlier run may have been killed just before this step.
        let has_merged_file = survey.files.keys().any(|name| name.contains(".merged-"));
        let may_have_changed = has_merged_file || survey.size.small_bytes > 0 && survey.obstacle.is_none();
        if let Some(actions) = actions.as_ref().filter(|_| may_have_changed)
            && actions.read_manifest().await?.is_some()
        {
            directories::write_manifest(actions, &mut *counts.lock().await)
                .await
                .context("its manifest is not revised")?;
        }
        Ok(outcome?)
    }

    async fn ensure_store_is_fit(&self, env: &Env, fit_stores: &Mutex<BTreeSet<String>>) -> Result<()> {
        let mut fit = fit_stores.lock().await;
        if !fit.contains(&self.path.sink.path()) {
            if let Some(why) = why_unsafe(env, &self.path.store, &self.name).await? {
                bail!("it is not safe for merging, as {why}");
            }
            fit.insert(self.path.sink.path());
        }
        Ok(())
    }
}
