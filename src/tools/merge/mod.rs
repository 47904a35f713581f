//! Merges the small files of past directories, by hand.

mod directory;
mod own_names;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use tokio::sync::Mutex;

use self::directory::{Directory, Path, Size, Survey};
use self::own_names::OwnNames;
use super::directories;
use super::files::published;
use super::marked_path::MarkedPath;
use super::output::say;
use super::signals::stop_at_signal;
use crate::base::env::Env;
use crate::base::limits::MERGES_AT_ONCE;
use crate::base::path::join_path;
use crate::commit::merge::{LeftAlone, Room};
use crate::partition::counts::PeriodCounts;
use crate::partition::merging::Outcome;
use crate::sink;
use crate::store::{RealStores, Stores};

pub const WHAT_QUERIES_SEE: &str = "A query that runs while a directory changes can fail, or \
    count its events twice, or miss events. Run this while no query reads these directories, or repeat the queries that did.";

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
