//! A pipeline that writes a replay's files out of sight, into a folder of the state directory.
//!
//! It is the collector's own pipeline, with today's interceptors, selectors and sinks. Only its journals, the start of its
//! paths and its actions differ. Its counts are published as a collector's are, into that same folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::scope::Scope;
use crate::app::config::{Agent, Output, Sink, Source};
use crate::app::monitor::faults;
use crate::app::pipeline::Pipeline;
use crate::app::pipeline::register::{Register, Remembered};
use crate::base::env::Env;
use crate::base::event::{OnlyFor, RejectStage, parse_long};
use crate::base::path::{join_path, split_path};
use crate::intake::batcher::{Arrival, Part, Refusal};
use crate::java::time;
use crate::journal::rejects::{RejectFile, RejectLine};
use crate::journal::replies::ReplyMarks;
use crate::journal::{self, Channel};
use crate::partition::counts::{self, PeriodCounts};
use crate::partition::{self, Marking, Step};
use crate::sink::{self, Pool, Rolls, Services};
use crate::source::{self, Intake};
use crate::store::Address;
use crate::tools::marked_path::MarkedPath;

/// The events that may wait in a journal. Reading pauses there, so the journals stay small.
const BACKLOG: u64 = 1_000_000;
/// The pipeline gives up when it has made no progress for this long.
const STALL: Duration = Duration::from_secs(120);
/// The file that shows that a staging folder is whole. Whoever deletes the folder deletes this file first.
const SEAL: &str = "whole";
/// No period is closed in the pipeline, so no event is late.
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

pub struct Staging {
    pipeline: Arc<Pipeline>,
    intakes: BTreeMap<String, Arc<Intake>>,
    /// The channels of the replayed paths.
    channels: Vec<Arc<Channel>>,
    /// The folder of the journals on this machine, which is locked.
    local: PathBuf,
    folder_name: String,
}

/// The replay itself puts the batches.
struct Idle;

#[async_trait::async_trait]
impl source::Source for Idle {
    async fn start(&self) {}

    async fn stop(&self) {}

    fn obstacle(&self) -> Option<String> {
        None
    }

    fn address(&self) -> Option<std::net::SocketAddr> {
        None
    }

    fn senders(&self) -> Vec<source::SenderStatus> {
        Vec::new()
    }
}

impl Staging {
    /// What an earlier replay of the same times has left is deleted first. `home` is the state directory on this machine.
    pub async fn start(env: &Env, services: Services, scope: &Scope<'_>, home: &Path, applies: bool) -> Result<Self> {
        let name = format!("replay_{}_{}{}", scope.times.start, scope.times.end, if applies { "" } else { "_plan" });
        let paths = Vec::from_iter(scope.paths.iter().map(|path| path.sink.path())).concat();
        // The folder is one level deeper than a collector's, so that no collector takes its journals for lost ones.
        let local = home.join(".replays").join(format!("{name}_{:08x}", crc32fast::hash(paths.as_bytes())));
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&local)
            .with_context(|| local.display().to_string())?;
        let register = match Register::open(env.disk.clone(), &local) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!("another replay of these periods is running")
            }
            register => register?,
        };
        register.write(&Default::default())?;
        if local.join("journals").exists() {
            fs::remove_dir_all(local.join("journals"))?;
        }
        let folder_name = format!("{name}.staging-{:08x}", env.machine.random() as u32);
        for MarkedPath { store, marking, .. } in &scope.paths {
            for entry in store.list_or_empty(&marking.state_dir).await? {
                let own = split_path(&entry.path).1;
                if own.starts_with(&format!("{name}.staging-")) {
                    let folder = join_path(&marking.state_dir, own);
                    store.delete(&join_path(&folder, SEAL)).await?;
                    store.delete_tree(&folder).await?;
                }
            }
            store.touch(&join_path(&join_path(&marking.state_dir, &folder_name), SEAL)).await?;
        }
        let agent = staged_agent(scope, &local.join("journals"), &folder_name, applies);
        let pool = Pool::new(crate::base::host::cores(), env.sizes, services);
        let make_source: source::Factory = Box::new(|_, _| Arc::new(Idle));
        let pipeline =
            Pipeline::new(env.clone(), Arc::new(ReplyMarks::off()), pool, make_source, Remembered::new(Ok(register)));
        pipeline.apply_intake(&agent, Default::default()).await?;
        pipeline.apply_sinks(&agent).await;
        let intakes =
            pipeline.sources().iter().map(|running| (running.intake.name.clone(), running.intake.clone())).collect();
        let is_replayed = |channel: &Arc<Channel>| {
            agent.sinks.iter().any(|sink| sink.channel == channel.name && sink.files().is_some())
        };
        let channels = pipeline.channels().into_iter().filter(is_replayed).collect();
        Ok(Self { pipeline, intakes, channels, local, folder_name })
    }

    pub fn intake_of(&self, source: &Source) -> &Arc<Intake> {
        &self.intakes[&source.name]
    }

    /// How many events of the replayed times it has taken.
    pub fn events(&self) -> u64 {
        self.channels.iter().map(|channel| channel.stats.put.get()).sum()
    }

    pub async fn put(&self, intake: &Intake, parts: Vec<Part>) -> Result<()> {
        let mut batches = vec![parts];
        while let Some(mut parts) = batches.pop().filter(|parts| !parts.is_empty()) {
            match intake.put_into(&intake.batcher(), parts.clone(), Arrival::fetched()).await {
                Ok(receipt) => drop(receipt.publish()),
                Err(Refusal::TooLarge) => {
                    if let [only] = &mut parts[..] {
                        ensure!(only.batch.count > 1, "a record is too much for the interceptors");
                        let first_half = Part { batch: only.batch.take_first(only.batch.count / 2), ..only.clone() };
                        parts.insert(0, first_half);
                    }
                    batches.push(parts.split_off(parts.len() / 2));
                    batches.push(parts);
                }
                Err(refusal) => bail!("{refusal}{}", self.faults()),
            }
        }
        Ok(())
    }

    fn faults(&self) -> String {
        let faults = faults::all(&self.pipeline.status(), None, false);
        let of_writing = faults.iter().filter(|fault| {
            ["PAUSED", "PARKED", "FAILS", "FINISH", "DISK"].iter().any(|word| fault.kind.contains(word))
        });
        of_writing.map(|fault| format!(". {}", fault.text)).collect()
    }

    /// Waits for `is_done`, for as long as the pipeline makes progress.
    async fn wait(&self, is_done: impl AsyncFn() -> bool) -> Result<()> {
        let left = || self.channels.iter().map(|channel| channel.undelivered() + channel.backlog()).sum::<u64>();
        let mut last = left();
        let mut since = Instant::now();
        while !is_done().await {
            if left() != last {
                last = left();
                since = Instant::now();
            }
            ensure!(since.elapsed() < STALL, "the new files cannot be written{}", self.faults());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// The directories that get events or rejects, with their real names.
    pub async fn directories_of(&self, path: &MarkedPath<'_>) -> Result<BTreeSet<String>> {
        self.wait(async || self.channels.iter().all(|channel| channel.routed_below(channel.end()))).await?;
        let mut all = BTreeSet::new();
        let staged_path = staged_sink(path, path.sink, &self.folder_name, &(0..0), false).path();
        for channel in &self.channels {
            all.extend(
                channel.partitions().periods(&staged_path).directories.keys().map(|name| self.real_name(path, name)),
            );
        }
        Ok(all)
    }

    /// Finishes all files, and publishes their counts.
    pub async fn finish(&mut self) -> Result<()> {
        for view in self.pipeline.status().partitions {
            ensure!(!view.too_many_directories, "these periods have too many directories for one replay. Choose fewer");
            if let Some(failure) = view.failures.iter().find(|failure| failure.step == Step::StateDir) {
                bail!("{}: {}", failure.directory, failure.error);
            }
        }
        self.intakes.clear();
        self.pipeline.drain().await;
        self.wait(async || self.pipeline.tidy().await).await?;
        match self.pipeline.status().left_behind.into_iter().find(|chore| !chore.contains("holds rejected events")) {
            Some(chore) => bail!("the new files are not finished: {chore}"),
            None => Ok(()),
        }
    }

    /// Fails if a replay of the same times on another machine has taken the staged files for leftovers.
    pub async fn ensure_it_is_whole(&self, scope: &Scope<'_>) -> Result<()> {
        for path in &scope.paths {
            let seal = path.store.stat(&join_path(&self.folder(path), SEAL)).await?;
            ensure!(seal.is_some(), "another replay of these periods has begun meanwhile, so this one gives way");
        }
        Ok(())
    }

    fn folder(&self, path: &MarkedPath) -> String {
        join_path(&path.marking.state_dir, &self.folder_name)
    }

    pub fn real_name(&self, path: &MarkedPath, staged: &str) -> String {
        let below = staged.strip_prefix(&join_path(&self.folder(path), "data/")).unwrap_or(staged);
        join_path(&path.sink.directory.fixed, below)
    }

    /// What has been written and rejected in each period of these times. The directories have their staged names.
    pub async fn counts(&self, path: &MarkedPath<'_>, times: &Range<i64>) -> Result<Vec<PeriodCounts>> {
        let state_dir = join_path(&self.folder(path), "state");
        let mut all = Vec::new();
        for end in counts::periods(&path.store, &state_dir).await?.into_iter().filter(|end| times.contains(&(end - 1)))
        {
            let mut counts = PeriodCounts::new(end);
            counts.update(&path.store, &state_dir).await?;
            all.push(counts);
        }
        Ok(all)
    }

    /// Saves the rejects of these times in a file that a collector can retry. They count as received at `received_ms`, so
    /// that the retry does not take them for old ones.
    pub fn keep_rejects(&self, scope: &Scope, received_ms: i64) -> Result<Option<PathBuf>> {
        let name = format!("replay-{}-rejects.jsonl", time::show(received_ms).replace(':', ""));
        let kept = self.local.ancestors().nth(2).unwrap_or(&self.local).join(name);
        let mut out = None;
        for journal in fs::read_dir(self.local.join("journals"))? {
            let journal = journal?.path();
            for file in RejectFile::ALL.map(|file| journal.join(file.name())).into_iter().filter(|file| file.exists()) {
                for text in BufReader::new(File::open(file)?).lines() {
                    let Some(line) = self.as_real_reject(scope, &text?, received_ms) else { continue };
                    if out.is_none() {
                        out =
                            Some(BufWriter::new(File::options().write(true).create_new(true).mode(0o600).open(&kept)?));
                    }
                    out.iter_mut().try_for_each(|out| writeln!(out, "{line}"))?;
                }
            }
        }
        let Some(out) = out else { return Ok(None) };
        out.into_inner()?.sync_all()?;
        Ok(Some(kept))
    }

    /// `None` if the line is of another time.
    fn as_real_reject(&self, scope: &Scope, text: &str, received_ms: i64) -> Option<serde_json::Value> {
        let RejectLine { mut counted_in, headers, stage, source, .. } = serde_json::from_str(text).ok()?;
        let own_time = headers.get("timestamp").and_then(|time| parse_long(time.as_bytes()));
        counted_in.retain(|place| scope.times.contains(&place.start));
        let seems_in_range = !counted_in.is_empty() || own_time.is_some_and(|time| scope.times.contains(&time));
        let source = scope.sources.iter().find(|known| Some(&known.name) == source.as_ref());
        let may_get_another_time = match stage {
            RejectStage::Decoding => true,
            RejectStage::Interceptors => {
                source.is_some_and(|source| source.batcher.interceptors.iter().any(|one| one.may_replace("timestamp")))
            }
            _ => false,
        };
        if !seems_in_range && !may_get_another_time {
            return None;
        }
        for place in &mut counted_in {
            let path = scope.paths.iter().find(|path| place.path.contains(&self.folder(path)))?;
            place.path = path.sink.path();
            place.directory = place.directory.as_ref().map(|directory| self.real_name(path, directory));
        }
        let mut line: serde_json::Value = serde_json::from_str(text).ok()?;
        line["received"] = time::show_millis(received_ms).into();
        line["counted_in"] = serde_json::to_value(counted_in).ok()?;
        if let Some(source) = source {
            // The collectors drop their own reject of this event only in this case. The line then stands for it in all times.
            let is_only_copy = seems_in_range && source.batcher.channels.iter().all(|name| scope.replays_channel(name));
            let paths = scope.paths.iter().map(|path| path.sink.path()).collect();
            let only_for = OnlyFor { paths, times: (!is_only_copy).then(|| scope.times.clone()) };
            line["only_for"] = serde_json::to_value(only_for).ok()?;
        }
        Some(line)
    }

    /// Deletes all that it has written.
    pub async fn remove(self, scope: &Scope<'_>) -> Result<()> {
        self.pipeline.shut_down().await;
        for path in &scope.paths {
            path.store.delete_tree(&self.folder(path)).await?;
        }
        Ok(fs::remove_dir_all(&self.local)?)
    }
}

fn staged_agent(scope: &Scope, journals: &Path, folder_name: &str, applies: bool) -> Agent {
    let mut agent = Agent { name: scope.agent.name.clone(), ..Agent::default() };
    agent.sources = scope.sources.iter().map(|source| (*source).clone()).collect();
    let names: BTreeSet<_> = scope.sources.iter().flat_map(|source| &source.batcher.channels).collect();
    for (index, name) in names.into_iter().enumerate() {
        let limits = journal::Limits { capacity: BACKLOG, keep_alive: STALL, ..journal::Limits::NONE };
        let dir = journals.join(index.to_string());
        agent.channels.push(journal::Settings { name: name.clone(), dir, kind: journal::Kind::Memory, limits });
        let replayed = |sink: &Sink| {
            Some((
                sink.name.clone(),
                staged_sink(scope.path_of(sink)?, sink.files()?, folder_name, &scope.times, applies),
            ))
        };
        let (sink, output) = match scope.agent.sinks.iter().filter(|sink| sink.channel == *name).find_map(replayed) {
            Some((sink, settings)) => (sink, Output::Files(Box::new(settings))),
            None => (format!("{name} (not replayed)"), Output::Discard { log_bytes: None }),
        };
        agent.sinks.push(Sink { name: sink, channel: name.clone(), output, behind: Vec::new() });
    }
    agent
}

fn staged_sink(
    path: &MarkedPath,
    sink: &sink::Settings,
    folder_name: &str,
    times: &Range<i64>,
    applies: bool,
) -> sink::Settings {
    let folder = join_path(&path.marking.state_dir, folder_name);
    // The state directory may be open to more people than the table is.
    let mut staged = sink::Settings { store: Address { is_private: true, ..sink.store.clone() }, ..sink.clone() };
    staged.directory.fixed = join_path(&folder, "data");
    if let Some(merging) = path.marking.merging {
        staged.rolls = Rolls { body_bytes: Some(merging.size), ..Rolls::default() };
    }
    if let Some(tables) = staged.tables.as_mut().filter(|_| !applies) {
        // A plan adds no column to a table.
        tables.most_columns = None;
    }
    let marking = Marking {
        manifest: None,
        marker: None,
        table: None,
        command: Vec::new(),
        state_dir: join_path(&folder, "state"),
        expected: Vec::new(),
        merging: None,
        keep: None,
        only_times: Some(times.clone()),
        ..path.marking.clone()
    };
    staged.partition = Some(partition::Settings {
        store: staged.store.clone(),
        directory: staged.directory.clone(),
        delay: NEVER,
        max_delay: NEVER,
        marking: Some(marking),
        ..path.settings.clone()
    });
    staged
}
