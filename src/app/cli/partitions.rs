//! `millpond partitions`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, ensure};
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::control;
use super::launch::Configuration;
use crate::app::config::Agent;
use crate::base::disk::RealDisk;
use crate::base::host;
use crate::base::limits::COUNTS_LIFE;
use crate::base::path::join_path;
use crate::java::time;
use crate::journal::watermark_in;
use crate::partition::counts::PeriodCounts;
use crate::partition::manifest::{self, Manifest};
use crate::partition::{self, CollectorState, Marking, Settings, Verdict};
use crate::store::{Kind, RealStores, Store, Stores};
use crate::tools::files::{published, visible_directories};
use crate::tools::output::{say, say_json};

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    configuration: Configuration,
    /// How many periods to list for each path
    #[arg(long, value_name = "PERIODS", default_value_t = 8)]
    last: u16,
    /// Print one line of JSON for each period
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    path: &'a str,
    start: String,
    end: String,
    state: &'a str,
    waits_for: Option<String>,
    /// Directories that have no marker, and that no collector is going to give one.
    unmarked: Vec<String>,
    /// As far as it is published, which is once a period is complete.
    counts: Option<RowCounts>,
}

/// The counts of the files that a directory holds.
#[derive(Default, Serialize)]
struct RowCounts {
    events: u64,
    bytes: u64,
    files: usize,
    late_events: u64,
    directories: usize,
    silent_senders: BTreeSet<String>,
    /// The directory's rejects, together with the period's rejects whose directory is not known.
    rejected_events: u64,
    uncounted_files: usize,
    gone_files: usize,
    /// How many fewer files there are than there would be without merging.
    files_saved_by_merging: usize,
    /// The small files that could not be merged, by their URLs.
    files_left_alone: Vec<String>,
}

impl RowCounts {
    /// `None` if nothing is published.
    async fn of(store: &Store, settings: &Settings, marking: &Marking, period: time::Period) -> Result<Option<Self>> {
        let mut counts = PeriodCounts::new(period.end);
        counts.update(store, &marking.state_dir).await?;
        let mut directories: BTreeSet<_> = counts.directories.keys().cloned().collect();
        let may_have_lost_counts = period.end < chrono::Utc::now().timestamp_millis() - COUNTS_LIFE.as_millis() as i64;
        if may_have_lost_counts && marking.manifest.is_some() {
            directories.extend(directories_of(store, settings, marking, period, &marking.expected).await?);
        }
        let mut row = Self { silent_senders: counts.silent_senders.clone(), ..Self::default() };
        let mut unplaced_rejects = counts.rejects_of(None).missing();
        for directory in &directories {
            let stored = manifest::read_parsed(store, marking, directory).await?;
            let known = counts.directories.get(directory);
            if known.is_none() && stored.is_none() {
                continue;
            }
            let present = manifest::content_of(store, directory).await?.without_markers(marking);
            let left_alone =
                known.iter().flat_map(|known| &known.left_alone).filter(|name| present.contains_key(*name));
            row.files_left_alone.extend(left_alone.map(|name| settings.store.url(&join_path(directory, name))));
            row.files_saved_by_merging += known.map_or(0, |known| known.saved_files);
            let manifest = Manifest::of(directory, period, &counts, &present, stored.as_ref());
            unplaced_rejects = manifest.unplaced_rejected_events;
            row.directories += 1;
            row.events += manifest.events;
            row.bytes += manifest.bytes;
            row.files += manifest.files.len() - manifest.uncounted_files;
            row.late_events += manifest.late_events;
            row.rejected_events += manifest.rejected_events;
            row.uncounted_files += manifest.uncounted_files;
            row.gone_files += manifest.gone_files.len();
        }
        row.rejected_events += unplaced_rejects;
        Ok((row.directories > 0 || row.rejected_events > 0 || !row.silent_senders.is_empty()).then_some(row))
    }

    fn notes(&self) -> Vec<String> {
        let Self { late_events, files, directories, .. } = self;
        let mut notes = vec![format!(
            "{} events ({late_events} late), {} in {files} files and {directories} directories",
            HumanCount(self.events),
            HumanBytes(self.bytes)
        )];
        if self.rejected_events > 0 {
            notes.push(format!("{} events are rejected", HumanCount(self.rejected_events)));
        }
        if self.uncounted_files > 0 {
            notes.push(format!("{} more files are not counted", self.uncounted_files));
        }
        if self.files_saved_by_merging > 0 {
            notes.push(format!("merging has saved {} files", HumanCount(self.files_saved_by_merging as u64)));
        }
        if let Some(first) = self.files_left_alone.first() {
            notes.push(format!("{} files could not be merged, such as {first}", self.files_left_alone.len()));
        }
        if self.gone_files > 0 {
            notes.push(format!("{} files have gone", self.gone_files));
        }
        if let Some(first) = self.silent_senders.first() {
            notes.push(format!("{} senders were silent, such as {first}", self.silent_senders.len()));
        }
        notes
    }
}

impl Row<'_> {
    fn text(&self) -> String {
        let mut notes: Vec<_> = self.waits_for.iter().map(|what| format!("waits for {what}")).collect();
        if self.state == "unmarked" {
            notes.push(self.unmarked.first().map_or(
                "it ended before markers were turned on, and has no directory".to_owned(),
                |first| {
                    format!("{} directories have no marker, such as {first}; see `millpond mark`", self.unmarked.len())
                },
            ));
        }
        notes.extend(self.counts.iter().flat_map(RowCounts::notes));
        format!(
            "  {} to {}  {}{}{}",
            self.start,
            self.end,
            self.state,
            if notes.is_empty() { "" } else { ": " },
            notes.join("; ")
        )
    }
}

/// The directories of a period that exist or are expected. A header's value is looked for in one name of the path.
async fn directories_of(
    store: &Store,
    settings: &Settings,
    marking: &Marking,
    period: time::Period,
    expected: &[BTreeMap<String, String>],
) -> Result<BTreeSet<String>> {
    const ANY: &str = "\u{1}";
    let at = |headers: &BTreeMap<String, String>| {
        settings
            .directory
            .at(marking.calendar, period.start, |name| Some(headers.get(name).map_or(ANY, String::as_str)))
    };
    let pattern = at(&BTreeMap::new()).unwrap_or_default();
    let mut found = vec![if pattern.starts_with('/') { "/" } else { "" }.to_owned()];
    for name in pattern.split('/').filter(|name| !name.is_empty()) {
        let mut next = Vec::new();
        for parent in found {
            if !name.contains(ANY) {
                next.push(join_path(&parent, name));
                continue;
            }
            match visible_directories(store, &parent).await {
                Err(error) if error.kind == Kind::Missing => {}
                directories => next.extend(directories?),
            }
        }
        found = next;
    }
    let recognizer = settings.directory.recognizer(marking.calendar).context("hdfs.path is too long")?;
    let mut all: BTreeSet<_> = expected.iter().filter_map(at).collect();
    for directory in found {
        if recognizer.recognize(&directory).is_some_and(|one| one.period == period)
            && store.stat(&directory).await?.is_some()
        {
            all.insert(directory);
        }
    }
    Ok(all)
}

/// Adds what only the store can tell.
async fn look_into(
    stores: &RealStores,
    settings: &Settings,
    marking: &Marking,
    period: time::Period,
    all: &[CollectorState],
    row: &mut Row<'_>,
) -> Result<()> {
    let store = stores.get(&settings.store);
    if let Some(marker) = marking.marker_or_manifest().filter(|_| row.state == "complete" && row.waits_for.is_none()) {
        let was_watched = all.iter().any(|one| one.by_directory.since < Some(period.end));
        // Nobody expected a directory before markers were turned on.
        let expected = if was_watched { &marking.expected[..] } else { &[] };
        let directories = directories_of(&store, settings, marking, period, expected).await?;
        for directory in &directories {
            if store.stat(&join_path(directory, marker)).await?.is_none() {
                row.unmarked.push(settings.store.url(directory));
            }
        }
        // A period without a directory has simply had no events, unless markers were not on then.
        if !row.unmarked.is_empty() || directories.is_empty() && !was_watched {
            row.state = "unmarked";
        }
    }
    if row.state != "open" {
        row.counts = RowCounts::of(&store, settings, marking, period).await?;
    }
    Ok(())
}

pub fn open(configuration: &Configuration) -> Result<(Agent, RealStores)> {
    let (loaded, context) = configuration.load()?;
    ensure!(
        !paths(&loaded.agent).is_empty(),
        "no working sink of this file has a time escape in its path. `millpond check` shows the sinks"
    );
    Ok((loaded.agent, RealStores::new(context.hadoop)))
}

pub fn paths(agent: &Agent) -> BTreeMap<String, &Settings> {
    agent.sinks.iter().rev().filter_map(|sink| sink.partition()).map(|settings| (settings.path(), settings)).collect()
}

/// What the collector on this machine says; or if it does not run, its ledgers.
fn local(configuration: &Configuration, agent: &Agent, path: &str) -> Vec<CollectorState> {
    let reports = control::running(&configuration.state).into_iter().flatten().filter_map(|peer| peer.report().ok());
    let live: Vec<_> = reports
        .flat_map(|report| report.status.partitions)
        .filter(|view| view.path == path)
        .map(|view| view.collector)
        .collect();
    let stored = agent.channels.iter().filter_map(|channel| watermark_in(&RealDisk, &channel.dir, path));
    let stopped = stored.map(|watermark| CollectorState {
        silent: true,
        ..CollectorState::with_watermark(host::NAME.clone(), Some(watermark))
    });
    if live.is_empty() { stopped.collect() } else { live }
}

pub fn list(args: ListArgs) -> Result<()> {
    let (agent, stores) = open(&args.configuration)?;
    let runtime = super::shared::runtime()?;
    let now_ms = chrono::Utc::now().timestamp_millis();
    for (path, settings) in paths(&agent) {
        let all = if settings.marking.is_some() {
            runtime.block_on(published(&stores, settings))?
        } else {
            local(&args.configuration, &agent, &path)
        };
        let calendar = settings.marking.as_ref().map_or(settings.calendar, |marking| marking.calendar);
        let periods = std::iter::successors(calendar.period(now_ms), |period| calendar.period_before(*period))
            .take(args.last.into());
        if !args.json {
            say(&path)?;
            for one in &all {
                let state = if one.retired {
                    "retired"
                } else if one.silent {
                    "SILENT"
                } else {
                    "running"
                };
                say(format!(
                    "  collector {} {}: {state}, watermark {}",
                    one.name,
                    one.journal,
                    one.watermark.map_or("none".to_owned(), time::show)
                ))?;
            }
        }
        for period @ time::Period { start, end } in periods.collect::<Vec<_>>().into_iter().rev() {
            let unmarked = all.iter().any(|one| one.awaits_action_in(end));
            let (state, waits_for) = match partition::judge(end, now_ms, &all) {
                Verdict::Open => ("open", None),
                Verdict::Waiting(reason) => ("waiting", Some(reason)),
                Verdict::Complete => ("complete", unmarked.then(|| "its marker or command".to_owned())),
            };
            let has_expired = |one: &CollectorState| one.by_directory.expired >= Some(end);
            let mut members = all.iter().filter(|one| !one.retired).peekable();
            let state = if state == "complete" && members.peek().is_some() && members.all(has_expired) {
                "expired"
            } else {
                state
            };
            let mut row = Row {
                path: &path,
                start: time::show(start),
                end: time::show(end),
                state,
                waits_for,
                unmarked: Vec::new(),
                counts: None,
            };
            if let Some(marking) = &settings.marking {
                runtime
                    .block_on(look_into(&stores, settings, marking, period, &all, &mut row))
                    .with_context(|| format!("cannot look into {path}"))?;
            }
            if args.json {
                say_json(&row)?;
            } else {
                say(row.text())?;
            }
        }
    }
    Ok(())
}
