//! Takes past directories through manifest, marker, metastore and command, by hand.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result, bail, ensure};
use tokio::runtime::Runtime;

use super::directories::{self, Found};
use super::files::{Root, published};
use super::marked_path::MarkedPath;
use super::output::say;
use crate::base::env::RealMachine;
use crate::base::path::join_path;
use crate::format::Serializer;
use crate::java::time;
use crate::partition::actions::{DirectoryActions, Reason, Totals};
use crate::partition::counts::{FileKey, PeriodCounts, Published};
use crate::partition::{self, CollectorState, Verdict, manifest};
use crate::sink;
use crate::store::RealStores;

/// In the names of the files of counts that this command publishes.
const WRITER: &str = "mark";

/// One path with markers, and what its collectors have published.
struct Fleet<'a> {
    path: MarkedPath<'a>,
    collectors: Vec<CollectorState>,
}

impl Fleet<'_> {
    fn actions<'a>(&'a self, found: &'a Found) -> DirectoryActions<'a> {
        self.path.actions(&RealMachine, &found.directory, found.period)
    }

    fn members(&self) -> impl Iterator<Item = &CollectorState> {
        self.collectors.iter().filter(|one| !one.retired)
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    /// Directories that have their marker are counted and announced again.
    pub again: bool,
    pub accept_rejects: bool,
    /// Directories that have their marker become the fleet's own too, as those do that are marked now.
    pub adopt: bool,
}

/// Marks the past directories of these sinks at or below `root`.
pub fn mark(
    runtime: &'static Runtime,
    stores: &RealStores,
    sinks: Vec<&sink::Settings>,
    root: &str,
    options: Options,
) -> Result<()> {
    let mut paths = BTreeMap::new();
    for sink in sinks.into_iter().rev() {
        let Some(path) = MarkedPath::of(sink, stores) else { continue };
        let collectors = runtime.block_on(published(stores, path.settings))?;
        paths.insert(sink.path(), Fleet { path, collectors });
    }
    ensure!(
        !paths.is_empty(),
        "no sink of this file has a marker, a manifest, a table or a command on that file system"
    );

    let mut plans = Vec::new();
    for fleet in paths.values() {
        plans.push(runtime.block_on(plan(fleet, root, options))?);
    }
    let matching: usize = plans.iter().map(|plan| plan.matching).sum();
    ensure!(
        matching > 0,
        "no directory at or below {root} matches {}",
        Vec::from_iter(paths.keys().cloned()).join(" or ")
    );
    for (fleet, plan) in paths.values().zip(&plans) {
        carry_out(runtime, fleet, plan, options.again)?;
    }
    let marked: usize = plans.iter().map(|plan| plan.to_mark.len()).sum();
    say(format!("{marked} of {matching} directories are marked now."))?;
    if options.adopt {
        let adopted: usize = plans.iter().map(|plan| plan.to_adopt.len()).sum();
        say(format!(
            "{adopted} directories are adopted. partition.keep deletes an adopted directory once it has expired."
        ))?;
    }
    if plans.iter().any(|plan| plan.to_accept.iter().any(|found| !plan.to_mark.contains(found))) {
        say("The collectors mark those whose rejects are accepted, within a few of their rounds.")?;
    }
    let waiting: usize = plans.iter().map(|plan| plan.waiting).sum();
    ensure!(
        !options.adopt || waiting == 0,
        "{waiting} directories are not adopted, as their periods are not complete yet. Run this again later"
    );
    Ok(())
}

/// What `mark` will do for one path. Nothing is changed until every path has its plan.
#[derive(Default)]
struct Plan {
    matching: usize,
    /// How many directories from before the markers are skipped, because a collector has not completed their periods.
    waiting: usize,
    to_accept: Vec<Found>,
    /// The directories that the counts do not name yet.
    to_adopt: Vec<Found>,
    /// The directories to mark, oldest first.
    to_mark: Vec<Found>,
}

async fn plan(fleet: &Fleet<'_>, root: &str, options: Options) -> Result<Plan> {
    let path = &fleet.path;
    let mut plan = Plan::default();
    let mut counts = PeriodCounts::new(0);
    for found in find(fleet, root).await? {
        plan.matching += 1;
        let url = path.sink.store.url(&found.directory);
        let is_marked = fleet.actions(&found).is_marked().await? == Some(true);
        counts.turn_to(found.period.end, &path.store, &path.marking.state_dir).await?;
        let too_many = counts.too_many_rejects(&found.directory, path.marking.max_rejects).filter(|_| !is_marked);
        let is_known = counts.is_own(&found.directory);
        if found.period.end > chrono::Utc::now().timestamp_millis() {
            say(format!("{url} is skipped: its period lasts until {}", time::show(found.period.end)))?;
            continue;
        } else if is_marked && !options.again {
            say(format!("{url} is skipped: it is marked already"))?;
            plan.to_adopt.extend((options.adopt && !is_known).then_some(found));
            continue;
        } else if let Some(partition::TooManyRejects { rejected, stored }) = too_many {
            if !options.accept_rejects {
                say(format!(
                    "{url} is skipped: {rejected} of its events are rejected, and {stored} stored. Retry them, or add --accept-rejects"
                ))?;
                continue;
            }
            plan.to_accept.push(found.clone());
            if fleet.members().any(|one| one.directory(&found.directory).is_some()) {
                continue;
            }
        }
        if let Some(name) = directories::file_in_use(&path.store, path.sink, &found.directory).await? {
            bail!(
                "nothing is marked, as {url}/{name} is in use. Wait for its writer, or finish it with `millpond recover`"
            );
        }
        match partition::judge(found.period.end, chrono::Utc::now().timestamp_millis(), &fleet.collectors) {
            Verdict::Waiting(why) if fleet.members().next().is_some() => {
                // The collectors themselves mark the periods since they began to, and those are then their own.
                let is_watched =
                    fleet.members().any(|one| one.by_directory.since.is_some_and(|since| since < found.period.end));
                plan.waiting += usize::from(!is_watched && !is_known);
                say(format!("{url} is skipped: its period still waits for {why}"))?;
            }
            _ => {
                plan.to_adopt.extend((!is_known).then(|| found.clone()));
                plan.to_mark.push(found);
            }
        }
    }
    Ok(plan)
}

fn carry_out(runtime: &'static Runtime, fleet: &Fleet, plan: &Plan, recounts: bool) -> Result<()> {
    let path = &fleet.path;
    for found in &plan.to_accept {
        runtime.block_on(publish(&fleet.actions(found), &Published::accepting_rejects_of(&found.directory)))?;
        say(format!("{} no longer waits for its rejects", path.sink.store.url(&found.directory)))?;
    }
    for of_period in plan.to_adopt.chunk_by(|one, next| one.period == next.period) {
        let adopted = Published::adopting(of_period.iter().map(|found| found.directory.clone()).collect());
        runtime.block_on(publish(&fleet.actions(&of_period[0]), &adopted))?;
    }
    if let Some(latest) = plan.to_mark.last().filter(|_| fleet.members().next().is_none()) {
        runtime.block_on(partition::note_marked(&path.store, &path.marking.state_dir, latest.period.end))?;
    }
    let mut counts = PeriodCounts::new(0);
    for found in &plan.to_mark {
        let url = path.sink.store.url(&found.directory);
        let not_done = || format!("{url} is not done. Fix the cause, and mark it with --again");
        let actions = fleet.actions(found);
        if recounts {
            count_by_reading(runtime, path.sink, &actions, &mut counts).with_context(not_done)?;
        }
        let manifest = runtime.block_on(complete(&actions, &mut counts)).with_context(not_done)?;
        if !manifest.gone_files.is_empty() {
            let events: u64 = manifest.gone_files.iter().filter_map(|file| file.events).sum();
            say(format!("{url} lacks {} file(s) that it once had, with {events} events", manifest.gone_files.len()))?;
        }
        say(format!("{url} is complete: {}", path.marking.actions().join(", ")))?;
    }
    Ok(())
}

async fn publish(actions: &DirectoryActions<'_>, counts: &Published) -> Result<()> {
    Ok(actions.publish(counts, WRITER).await?)
}

/// Publishes a count for each file that has none, so that later revisions of the manifest have it too.
fn count_by_reading(
    runtime: &'static Runtime,
    sink: &sink::Settings,
    actions: &DirectoryActions,
    counts: &mut PeriodCounts,
) -> Result<()> {
    let root = Root::new(runtime, actions.store.clone(), sink.store.clone(), actions.directory.to_owned());
    let stored = runtime.block_on(actions.read_manifest())?;
    let manifest = runtime.block_on(actions.manifest(counts, stored.as_deref()))?;
    let mut events = BTreeMap::new();
    for file in manifest.files.into_iter().filter(|file| !file.counted) {
        let path = join_path(actions.directory, &file.name);
        let counted = match sink.layout.serializer {
            Serializer::Text { newline: false, .. } => Err(io::Error::other("no line feed ends its events")),
            _ => root.count_records(&path)?,
        };
        match counted {
            Ok(records) => _ = events.insert(FileKey { name: file.name, bytes: file.bytes }, records),
            Err(error) => say(format!("{} is not counted: {error}", sink.store.url(&path)))?,
        }
    }
    if !events.is_empty() {
        runtime.block_on(publish(actions, &Published::of_files_read(actions.directory, events)))?;
    }
    Ok(())
}

/// The directories of the path at or below `root`, oldest first. With them come those that are expected beside them, and
/// those that a collector holds, which do not exist if all their events are rejected.
async fn find(fleet: &Fleet<'_>, root: &str) -> Result<Vec<Found>> {
    let MarkedPath { sink, marking, store, .. } = &fleet.path;
    let Some(start) = directories::start(sink, root) else { return Ok(Vec::new()) };
    let mut found = directories::find(store, sink, marking.calendar, start).await?;
    let periods: BTreeMap<_, _> = found.iter().map(|one| (one.period.end, one.period)).collect();
    for (period, headers) in
        periods.into_values().flat_map(|period| marking.expected.iter().map(move |headers| (period, headers)))
    {
        let expected = sink.directory.at(marking.calendar, period.start, |name| headers.get(name).map(String::as_str));
        found.extend(
            expected
                .filter(|directory| std::path::Path::new(directory).starts_with(start))
                .map(|directory| Found { directory, period }),
        );
    }
    let held = fleet.members().flat_map(CollectorState::directories).filter(|(_, one)| one.hold.is_some());
    let held_below_root = held.filter(|(directory, _)| std::path::Path::new(directory).starts_with(start));
    found.extend(held_below_root.map(|(name, one)| Found { directory: name.clone(), period: one.period.into() }));
    found.sort_by(|one, other| (one.period.end, &one.directory).cmp(&(other.period.end, &other.directory)));
    found.dedup_by(|one, other| one.directory == other.directory);
    Ok(found)
}

/// Takes a directory through all of its actions.
pub async fn complete(actions: &DirectoryActions<'_>, counts: &mut PeriodCounts) -> Result<manifest::Manifest> {
    let manifest = directories::write_manifest(actions, counts).await?;
    actions.mark().await?;
    actions.register().await?;
    actions.run_command(Reason::Complete, Totals::from(&manifest)).await?;
    Ok(manifest)
}
