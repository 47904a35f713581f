//! The running parts of an agent, and how one configuration is changed into the next.

mod lane;
pub mod plan;
pub mod register;
mod running;
pub mod status;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::config::Agent;
use crate::base::env::Env;
use crate::base::limits::{SHUTDOWN_FILES, SHUTDOWN_INTAKE, SHUTDOWN_JOURNALS};
use crate::intake::batcher::{Batcher, Way};
use crate::intake::rejects::{Keeper, replayed, retry};
use crate::journal::replies::ReplyMarks;
use crate::journal::{self, Channel};
use crate::net::kafka::Outbox;
use crate::sink::Pool;
use crate::source::{self, Intake, Source};
use lane::Lane;
pub use lane::feeds_of;
use register::{Owner, Remembered};
use running::RunningSource;
use status::{Left, Status};

#[derive(Debug, thiserror::Error)]
#[error("cannot open the journal of channel {} in {}: {}", settings.name, settings.dir.display(), self.cause())]
pub struct CannotOpen {
    settings: journal::Settings,
    error: io::Error,
}

impl CannotOpen {
    fn cause(&self) -> String {
        let key = if self.settings.kind == journal::Kind::Memory { "--state-dir" } else { "dataDirs" };
        match self.error.kind() {
            io::ErrorKind::WouldBlock => {
                format!("another Millpond uses it. Stop that one, or give this one another {key}")
            }
            io::ErrorKind::Other => self.error.to_string(),
            _ => format!("{}. Make it writable, or name another directory with {key}", self.error),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Unopened {
    #[error(
        "it is not there. Mount its disk and send SIGHUP. If it is gone for good, make an empty directory in its place"
    )]
    Missing,
    #[error("{} is a copy of it, and delivers the same events. Delete it and send SIGHUP", .0.display())]
    Copied(PathBuf),
    #[error("{0}. Fix it and send SIGHUP, or give it up by deleting its files")]
    Other(#[from] io::Error),
}

/// Anyone may look at it. Only one task at a time may change it.
///
/// A configuration is applied by [`Self::apply_intake`] and then [`Self::apply_sinks`]. The pipeline ends by
/// [`Self::drain`] or [`Self::shut_down`].
pub struct Pipeline {
    pub env: Env,
    pub reply_marks: Arc<ReplyMarks>,
    pub pool: Arc<Pool>,
    started_ms: i64,
    make_source: source::Factory,
    sources: Mutex<Vec<Arc<RunningSource>>>,
    /// The lanes, by the directory of their journal.
    lanes: Mutex<BTreeMap<PathBuf, Arc<Lane>>>,
    remembered: Mutex<Remembered>,
    left: Mutex<Left>,
}

impl Pipeline {
    pub fn new(
        env: Env,
        reply_marks: Arc<ReplyMarks>,
        pool: Arc<Pool>,
        make_source: source::Factory,
        remembered: Remembered,
    ) -> Arc<Self> {
        Arc::new(Self {
            started_ms: env.now_ms(),
            make_source,
            reply_marks,
            pool,
            env,
            sources: Mutex::default(),
            lanes: Mutex::default(),
            remembered: Mutex::new(remembered),
            left: Mutex::default(),
        })
    }

    fn lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes.lock().values().cloned().collect()
    }

    pub fn sources(&self) -> Vec<Arc<RunningSource>> {
        self.sources.lock().clone()
    }

    pub fn not_ready(&self) -> Vec<String> {
        status::not_ready(&self.sources())
    }

    pub fn status(&self) -> Status {
        let left = self.left.lock().clone();
        let journal_faults = self.remembered.lock().faults();
        let process = status::Process {
            started_ms: self.started_ms,
            now_ms: self.env.now_ms(),
            stores: self.pool.services.stores.stats().clone(),
            reply_marks_fault: self.reply_marks.fault(),
        };
        Status::of(process, &self.sources(), self.lanes(), left, journal_faults)
    }

    /// `fault` tells of events in Flume's own logs, which only an import delivers.
    pub fn flume_has_left(&self, place: &str, fault: Option<String>) {
        let backlogs = &mut self.left.lock().flume_backlogs;
        match fault {
            Some(fault) => backlogs.insert(place.to_owned(), fault),
            None => backlogs.remove(place),
        };
    }

    /// Each fault tells of a journal that holds events, and that no configuration of this collector has had.
    pub fn unclaimed_journals_are(&self, faults: Vec<String>) {
        self.left.lock().unclaimed_journals = faults;
    }

    /// Lets any collector have the batches in doubt. Returns the number of their events.
    pub fn resend(&self) -> u64 {
        self.lanes().iter().map(|lane| lane.sending.handovers.release_all()).sum()
    }

    pub fn keeper_in(&self, dir: &Path) -> Option<Arc<Keeper>> {
        Some(self.lanes.lock().get(dir)?.keeper.clone())
    }

    pub fn sources_for_retry(&self) -> Vec<retry::Source> {
        let source = |running: &Arc<RunningSource>| retry::Source {
            batcher: running.intake.batcher(),
            decodes: running.settings.kafka().is_some_and(|kafka| kafka.flume_format),
            is_channel: running.settings.kafka().is_some_and(|kafka| !kafka.tells_position),
        };
        self.sources().iter().map(source).collect()
    }

    /// The channel whose journal is in this directory, even if it is leaving.
    fn channel_in(&self, dir: &Path) -> Option<Arc<Channel>> {
        Some(self.lanes.lock().get(dir)?.channel.clone())
    }

    pub fn channels(&self) -> Vec<Arc<Channel>> {
        self.lanes().iter().map(|lane| lane.channel.clone()).collect()
    }

    /// Opens the channels and connects the sources to them. Returns the sources that have yet to be started. After an
    /// error, nothing has changed.
    pub async fn apply_intake(&self, agent: &Agent, owner: Owner) -> Result<Vec<Arc<dyn Source>>, CannotOpen> {
        self.open_channels(agent).await?;
        self.remember(agent, owner).await;
        self.open_remembered().await;
        journal::pending::settle_transfers(&self.channels()).await;
        let lanes: BTreeMap<_, _> = agent
            .channels
            .iter()
            .filter_map(|channel| Some((&channel.name, self.lanes.lock().get(&channel.dir)?.clone())))
            .collect();
        let outbox = |(name, topic): (_, &crate::net::kafka::Destination)| {
            (name, Arc::new(Outbox::new(self.pool.services.kafka.clone(), topic.clone())))
        };
        let outboxes: BTreeMap<_, _> = agent.kafka_channels.iter().map(outbox).collect();
        let old = self.sources();
        let mut sources = Vec::new();
        let mut fresh = Vec::new();
        for wanted in &agent.sources {
            let namesake = old.iter().find(|old| old.intake.name == wanted.name);
            let way = |name| {
                Some(Way {
                    inlet: lanes.get(name)?.inlet.clone(),
                    outbox: outboxes.get(name).filter(|_| !wanted.is_channel).cloned(),
                })
            };
            let ways = wanted.batcher.channels.iter().filter_map(way).collect();
            let stats = namesake.map(|old| old.intake.batcher().stats.clone()).unwrap_or_default();
            let account = namesake.map(|old| old.intake.batcher().account.clone()).unwrap_or_default();
            let batcher = Batcher::new(self.env.clone(), wanted.batcher.clone(), ways, stats, account);
            let intake = namesake.map_or_else(|| Intake::new(&wanted.name, batcher.clone()), |old| old.intake.clone());
            let own_channels = batcher.channels().cloned().collect();
            intake.replace_batcher(batcher);
            intake.bookmarks.keep_in(own_channels, &self.channels()).await;
            if namesake.is_none() {
                intake.recall_senders();
            }
            sources.push(namesake.filter(|old| old.settings == wanted.settings).cloned().unwrap_or_else(|| {
                let source = (self.make_source)(&wanted.settings, intake.clone());
                fresh.push(source.clone());
                Arc::new(RunningSource { settings: wanted.settings.clone(), intake, source })
            }));
        }
        for (name, lane) in lanes {
            let feeding = sources.iter().zip(&agent.sources).filter(|(_, wanted)| agent.fills_journal(wanted, name));
            lane.fed_by(&feeding.map(|(source, _)| source).collect::<Vec<_>>());
        }
        for lane in self.lanes().iter() {
            lane.keep_strays();
        }
        self.sources.lock().clone_from(&sources);
        let removed = old.iter().filter(|old| !sources.iter().any(|kept| Arc::ptr_eq(kept, old)));
        join_all(removed.map(|old| old.source.stop())).await;
        Ok(fresh)
    }

    async fn open_channels(&self, agent: &Agent) -> Result<(), CannotOpen> {
        let mut opened = Vec::<(&journal::Settings, Arc<Channel>)>::new();
        for settings in agent.channels.iter().filter(|settings| !self.lanes.lock().contains_key(&settings.dir)) {
            match self.open_journal(settings.clone()).await {
                Ok(channel) => opened.push((settings, channel)),
                Err(error) => {
                    join_all(opened.iter().map(|(_, channel)| channel.close())).await;
                    return Err(CannotOpen { settings: settings.clone(), error });
                }
            }
        }
        for (_, channel) in opened {
            self.add_lane(channel);
        }
        Ok(())
    }

    async fn open_journal(&self, settings: journal::Settings) -> io::Result<Arc<Channel>> {
        let env = self.env.clone();
        let reply_marks = self.reply_marks.clone();
        self.env.offload(move || journal::open(&env, &reply_marks, &settings)).await
    }

    fn add_lane(&self, channel: Arc<Channel>) -> Arc<Lane> {
        tracing::info!(channel = channel.name, id = %channel.id(), backlog = channel.backlog(), "the journal is in {}", channel.dir.display());
        let lane = Lane::new(channel, self.pool.clone());
        self.lanes.lock().insert(lane.channel.dir.clone(), lane.clone());
        lane
    }

    /// Notes the agent's journals in the register. This must come before any event enters a new journal.
    async fn remember(&self, agent: &Agent, owner: Owner) {
        let entry = |settings: &journal::Settings| {
            let channel = self.channel_in(&settings.dir)?;
            Some((
                settings.dir.clone(),
                register::Journal {
                    channel: settings.name.clone(),
                    durable: settings.kind == journal::Kind::File,
                    id: channel.id().to_string(),
                    empty: false,
                },
            ))
        };
        let entries: Vec<_> = agent.channels.iter().filter_map(entry).collect();
        {
            let wanted = &mut self.remembered.lock().wanted;
            wanted.owner = owner;
            wanted.journals.extend(entries);
        }
        self.save_register().await;
    }

    fn forget(&self, dir: &Path) {
        self.remembered.lock().wanted.journals.remove(dir);
    }

    async fn save_register(&self) {
        let unsaved = self.remembered.lock().unsaved();
        if let Some((register, wanted)) = unsaved {
            let (result, wanted) = self.env.offload(move || (register.write(&wanted), wanted)).await;
            self.remembered.lock().written(wanted, result);
        }
        for channel in self.channels() {
            channel.set_remembered(self.remembered.lock().admits(&channel.dir));
        }
    }

    /// Opens the journals of earlier configurations, as channels that are leaving.
    async fn open_remembered(&self) {
        let journals = self.remembered.lock().wanted.journals.clone();
        let mut unopened = BTreeMap::new();
        for (dir, journal) in journals.into_iter().filter(|(dir, _)| !self.lanes.lock().contains_key(dir)) {
            match self.open_one(&dir, journal).await {
                Ok(Some(channel)) => self.add_lane(channel).leave(),
                Ok(None) => self.forget(&dir),
                Err(why) => {
                    let text =
                        format!("{}, a journal of an earlier configuration, is not delivered: {why}", dir.display());
                    tracing::error!("{text}");
                    unopened.insert(dir, text);
                }
            }
        }
        if unopened.is_empty() {
            self.reply_marks.forget_inherited();
        }
        self.remembered.lock().unopened = unopened;
    }

    /// `None` if there is nothing left to deliver from it.
    async fn open_one(&self, dir: &Path, journal: register::Journal) -> Result<Option<Arc<Channel>>, Unopened> {
        let with_id = |id: &str| self.channels().into_iter().find(|channel| channel.id().to_string() == id);
        let disk = self.env.disk.clone();
        let own = dir.to_owned();
        match self.env.offload(move || journal::id_in(&*disk, &own)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let has_moved = with_id(&journal.id).is_some();
                return if journal.empty || has_moved { Ok(None) } else { Err(Unopened::Missing) };
            }
            id => {
                if let Some(copy) = id?.and_then(|id| with_id(&id.to_string())) {
                    return Err(Unopened::Copied(copy.dir.clone()));
                }
            }
        }
        let kind = if journal.durable { journal::Kind::File } else { journal::Kind::Memory };
        let settings =
            journal::Settings { name: journal.channel, dir: dir.to_owned(), kind, limits: journal::Limits::NONE };
        match self.open_journal(settings).await {
            // Another collector has taken it over.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    /// Gives each channel its sinks. It waits for changed sinks to close their files, while senders are served.
    pub async fn apply_sinks(&self, agent: &Agent) {
        let sinks_of = |name: &str| agent.sinks.iter().filter(|sink| sink.channel == name).cloned().collect::<Vec<_>>();
        join_all(self.lanes().into_iter().map(async |lane| {
            if let Some(settings) = agent.channels.iter().find(|settings| settings.dir == lane.channel.dir) {
                lane.keeper.set_destination(agent.rejects.get(&settings.name).cloned());
                return lane.configure(settings, sinks_of(&settings.name)).await;
            }
            lane.leave();
            // The channel has moved to another journal, and a corrected path must reach its backlog too.
            let sinks = sinks_of(&lane.name());
            if agent.channels.iter().any(|settings| settings.name == lane.name()) {
                lane.keeper.set_destination(agent.rejects.get(&lane.name()).cloned());
            }
            if !sinks.is_empty() || !lane.has_had_sinks() {
                lane.run(sinks).await;
            }
        }))
        .await;
    }

    /// Lets go of removed channels that are empty. It must be called now and then. Returns true once no channel is
    /// left.
    pub async fn tidy(&self) -> bool {
        self.reply_marks.repair();
        let is_draining = self.left.lock().draining;
        if !is_draining {
            self.retire_replayed_rejects();
        }
        for lane in self.lanes() {
            if let Some(left) = lane.wind_down(is_draining).await {
                if left.is_empty {
                    self.forget(&lane.channel.dir);
                }
                let mut all = self.left.lock();
                if is_draining {
                    all.chores.extend(left.chores);
                    all.pending_directories.extend(left.pending_directories);
                    all.unanswered_creates.extend(left.unanswered_creates);
                    all.unmatched.extend(left.unmatched);
                }
                self.lanes.lock().remove(&lane.channel.dir);
            }
        }
        self.save_register().await;
        self.lanes.lock().is_empty()
    }

    /// A source's rejects may be kept in any of its channels, so each channel hears of the replays of all paths.
    fn retire_replayed_rejects(&self) {
        let lanes = self.lanes();
        let trackers: Vec<_> =
            lanes.iter().flat_map(|lane| lane.partitionings()).map(|path| path.tracker.clone()).collect();
        for lane in lanes.iter().filter(|lane| !lane.is_leaving()) {
            replayed::retire(&lane.keeper, &trackers, || self.sources_for_retry());
        }
    }

    async fn stop_intake(&self) {
        join_all(self.sources().iter().map(|running| running.source.stop())).await;
    }

    /// Whether the sources that read files have taken all that those had at this time, as far as they can.
    pub fn has_read_files_until(&self, time: Instant) -> bool {
        let reads_files = |source: &dyn Source| source.reading().is_some_and(|reading| reading.files.is_some());
        let is_behind = |source: &dyn Source| source.obstacle().is_none() && source.behind() > time.elapsed();
        !self.sources().iter().any(|running| reads_files(&*running.source) && is_behind(&*running.source))
    }

    /// Stops intake for good. [`Self::tidy`] does the rest.
    pub async fn drain(&self) {
        let obstacles: Vec<_> = self.sources().iter().filter_map(|running| running.obstacle_to_reading()).collect();
        self.left.lock().chores.extend(obstacles);
        self.stop_intake().await;
        let unread: Vec<_> = self.sources().iter().filter_map(|running| running.unread_lines()).collect();
        self.left.lock().chores.extend(unread);
        self.sources.lock().clear();
        if !std::mem::replace(&mut self.left.lock().draining, true) {
            self.open_remembered().await;
            journal::pending::settle_transfers(&self.channels()).await;
            for lane in self.lanes().iter().filter(|lane| !lane.has_had_sinks()) {
                lane.keep_strays();
                lane.run(Vec::new()).await;
            }
            let unopened = self.remembered.lock().unopened.clone();
            self.left.lock().chores.extend(unopened.into_values());
        }
        for lane in self.lanes().iter() {
            lane.leave();
        }
    }

    /// Finishes every file that can be finished in time. The journals keep the rest.
    pub async fn shut_down(&self) {
        let lanes = self.lanes();
        let finish = async {
            let _ = timeout(SHUTDOWN_INTAKE, self.stop_intake()).await;
            join_all(lanes.iter().map(|lane| lane.finish())).await;
        };
        let _ = timeout(SHUTDOWN_FILES, finish).await;
        let close = async {
            join_all(lanes.iter().map(|lane| lane.close())).await;
            for lane in &lanes {
                if let Some(journal) = self.remembered.lock().wanted.journals.get_mut(&lane.channel.dir) {
                    journal.empty = lane.is_empty();
                }
            }
            self.save_register().await;
        };
        let _ = timeout(SHUTDOWN_JOURNALS, close).await;
    }
}
