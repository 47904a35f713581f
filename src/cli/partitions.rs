//! `millpond partitions` and `millpond retire`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, ensure};
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::files::visible_directories;
use super::launch::Configuration;
use super::{control, say, say_json};
use crate::config::Agent;
use crate::disk::RealDisk;
use crate::journal::read_ledger;
use crate::partition::counts::PeriodCounts;
use crate::partition::{self, CollectorState, Marking, Settings, Verdict};
use crate::store::{Kind, RealStores, Store, Stores, join_path};
use crate::{host, time};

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

#[derive(clap::Args)]
pub struct RetireArgs {
    /// HOST:PORT or the journal's id, as `millpond partitions` shows them
    collector: String,
    #[command(flatten)]
    configuration: Configuration,
    /// Also if it has only just been heard from
    #[arg(long)]
    force: bool,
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

#[derive(Serialize)]
struct RowCounts {
    events: u64,
    bytes: u64,
    files: usize,
    late_events: u64,
    directories: usize,
    silent_senders: BTreeSet<String>,
}

impl RowCounts {
    fn of(counts: PeriodCounts) -> Self {
        let files = || counts.directories.values().flat_map(|directory| directory.files.values());
        Self {
            events: files().map(|file| file.events).sum(),
            bytes: files().map(|file| file.bytes).sum(),
            files: files().count(),
            late_events: files().filter(|file| file.late).map(|file| file.events).sum(),
            directories: counts.directories.len(),
            silent_senders: counts.silent_senders.clone(),
        }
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
        if let Some(RowCounts { events, bytes, files, late_events, directories, silent_senders }) = &self.counts {
            notes.push(format!(
                "{} events ({late_events} late), {} in {files} files and {directories} directories",
                HumanCount(*events),
                HumanBytes(*bytes)
            ));
            notes.extend(
                silent_senders
                    .first()
                    .map(|first| format!("{} senders were silent, such as {first}", silent_senders.len())),
            );
        }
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
    store: &dyn Store,
    settings: &Settings,
    marking: &Marking,
    period: time::Period,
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
    let mut all: BTreeSet<_> = marking.expected.iter().filter_map(at).collect();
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
        let directories = directories_of(&*store, settings, marking, period).await?;
        for directory in &directories {
            if store.stat(&join_path(directory, marker)).await?.is_none() {
                row.unmarked.push(settings.store.url(directory));
            }
        }
        // A period without a directory has simply had no events, unless markers were not on then.
        let was_watched = all.iter().any(|one| one.by_directory.as_ref().and_then(|own| own.since) < Some(period.end));
        if !row.unmarked.is_empty() || directories.is_empty() && !was_watched {
            row.state = "unmarked";
        }
    }
    if marking.counts() && row.state != "open" {
        let mut counts = PeriodCounts::new(period.end);
        counts.update(&*store, &marking.state_dir).await?;
        row.counts =
            (!counts.directories.is_empty() || !counts.silent_senders.is_empty()).then(|| RowCounts::of(counts));
    }
    Ok(())
}

fn open(configuration: &Configuration) -> Result<(Agent, RealStores)> {
    let (loaded, context) = configuration.load()?;
    ensure!(
        !paths(&loaded.agent).is_empty(),
        "no working sink of this file has a time escape in its path. `millpond check` shows the sinks"
    );
    Ok((loaded.agent, RealStores::new(context.hadoop)))
}

fn paths(agent: &Agent) -> BTreeMap<String, &Settings> {
    agent.sinks.iter().rev().filter_map(|sink| sink.partition()).map(|settings| (settings.path(), settings)).collect()
}

/// What the collectors of a path have published. Empty if it has no markers.
pub async fn published(stores: &RealStores, settings: &Settings) -> Result<Vec<CollectorState>> {
    let Some(marking) = &settings.marking else { return Ok(Vec::new()) };
    match partition::read_all(
        &*stores.get(&settings.store),
        settings,
        &marking.state_dir,
        chrono::Utc::now().timestamp_millis(),
    )
    .await
    {
        Err(error) if error.kind == Kind::Missing => Ok(Vec::new()),
        result => result.with_context(|| format!("cannot read {}", settings.store.url(&marking.state_dir))),
    }
}

/// What the collector on this machine says; or if it does not run, its ledgers.
fn local(configuration: &Configuration, agent: &Agent, path: &str) -> Vec<CollectorState> {
    let reports = control::running(&configuration.state).into_iter().flatten().filter_map(|peer| peer.report().ok());
    let live: Vec<_> = reports
        .flat_map(|report| report.status.partitions)
        .filter(|view| view.path == path)
        .map(|view| view.collector)
        .collect();
    let stored =
        agent.channels.iter().filter_map(|channel| read_ledger(&RealDisk, &channel.dir).ok()?.periods(path).watermark);
    let stopped = stored.map(|watermark| CollectorState {
        name: host::NAME.clone(),
        watermark: Some(watermark),
        silent: true,
        ..CollectorState::default()
    });
    if live.is_empty() { stopped.collect() } else { live }
}

pub fn list(args: ListArgs) -> Result<()> {
    let (agent, stores) = open(&args.configuration)?;
    let (runtime, now_ms) = (super::runtime()?, chrono::Utc::now().timestamp_millis());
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
            let unmarked = all.iter().any(|one| one.unmarked.values().any(|period| period.end == end));
            let (state, waits_for) = match partition::judge(end, now_ms, &all) {
                Verdict::Open => ("open", None),
                Verdict::Waiting(reason) => ("waiting", Some(reason)),
                Verdict::Complete => ("complete", unmarked.then(|| "its marker or command".to_owned())),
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

pub fn retire(args: RetireArgs) -> Result<()> {
    let (agent, stores) = open(&args.configuration)?;
    super::runtime()?.block_on(async {
        let mut all = Vec::new();
        for settings in paths(&agent).into_values() {
            all.extend(
                published(&stores, settings).await?.into_iter().filter(|one| !one.retired).map(|one| (settings, one)),
            );
        }
        let known: Vec<_> = all.iter().map(|(_, one)| one.name.clone()).collect();
        all.retain(|(_, one)| one.name == args.collector || one.journal == args.collector);
        ensure!(
            !all.is_empty(),
            "no collector of that name takes part in markers. There are: {}",
            if known.is_empty() { "none".to_owned() } else { known.join(", ") }
        );
        // A machine that lost its disk comes back under the same name, with another journal.
        all.retain(|(_, one)| one.silent || args.force);
        ensure!(
            !all.is_empty(),
            "{} seems to be running. Use `millpond drain` there; or if it has only just died, add --force",
            args.collector
        );
        for (settings, one) in all {
            partition::retire(&*stores.get(&settings.store), &one.file).await?;
            say(format!("{} (journal {}) is retired from {}", one.name, one.journal, settings.path()))?;
            say(format!(
                "To finish the files that it left open: millpond recover --journal {} {}",
                one.journal,
                settings.store.url(&settings.directory.fixed)
            ))?;
        }
        Ok(())
    })
}
