//! One channel with its sinks, and the partitions of their paths.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::plan::plan;
use super::running::{RunningSink, RunningSource};
use crate::app::config::{Output, Sink};
use crate::base::host;
use crate::base::limits::{RETIREMENT, SHUTDOWN_BACKLOG, WRITEBACK};
use crate::commit::Recovery;
use crate::intake::batcher::Inlet;
use crate::intake::rejects::Keeper;
use crate::journal::pending::{self, FromSource};
use crate::journal::rejects::RejectFile;
use crate::journal::{self, Channel, Stage};
use crate::net::kafka::Outbox;
use crate::partition::counts::Feed;
use crate::partition::{self, Conditions, Partitioning};
use crate::sink::avro::{self, Handovers, Progress, Upstream};
use crate::sink::forward::{self, Destination};
use crate::sink::{self, Handle, Pool};
use crate::source::{self, kafka::Topics};
use crate::store;

/// Only the task that changes the pipeline calls its async methods.
///
/// A lane is configured any number of times. It ends through [`Self::leave`] and [`Self::wind_down`], which deliver
/// everything, or through [`Self::finish`] and [`Self::close`], which leave the backlog in the journal.
pub struct Lane {
    pub channel: Arc<Channel>,
    pub inlet: Arc<Inlet>,
    pub recovery: Arc<Recovery>,
    pub keeper: Arc<Keeper>,
    pub sending: avro::Shared,
    pool: Arc<Pool>,
    parts: Arc<Mutex<Parts>>,
}

#[derive(Default)]
struct Parts {
    /// A reload may rename a file channel.
    name: String,
    sinks: Vec<RunningSink>,
    paths: Vec<Arc<Partitioning>>,
    /// The configuration no longer has the channel.
    leaving: bool,
    /// The sinks that it had last, for events that turn up after they have stopped.
    last_sinks: Vec<Sink>,
    /// What the operator must do about paths that it could not retire from.
    chores: Vec<String>,
    /// The directories whose actions it left to other collectors when it last retired from paths.
    pending_directories: Vec<String>,
    /// A source that has been dropped accepts nothing.
    sources: Vec<Weak<RunningSource>>,
    reads_kafka: bool,
    has_senders: bool,
    /// What its last sources have taken. The counts of their events may be published after they have gone.
    feeds: BTreeSet<Feed>,
    /// The port of the channel's first source that listens.
    port: Option<u16>,
    /// The pending records of the last run have been looked at.
    has_kept_strays: bool,
}

impl Parts {
    fn upstream(&self, inlet: &Inlet) -> Upstream {
        let has_ended = self.leaving && !inlet.is_fed();
        let mut upstream = Upstream { has_ended, ..Upstream::default() };
        for source in self.sources.iter().filter(|_| !has_ended) {
            let Some(running) = source.upgrade() else {
                upstream.behind = Duration::MAX;
                continue;
            };
            let is_cut_off = running.source.obstacle().is_some();
            let behind = if is_cut_off { Duration::MAX } else { running.source.behind().max(running.intake.behind()) };
            upstream.behind = upstream.behind.max(behind);
            upstream.is_relay |= !running.settings.endpoints().is_empty();
        }
        upstream
    }

    fn conditions(&self, channel: &Channel) -> Conditions {
        let obstacle = self.sinks.iter().find_map(|RunningSink { handle, .. }| {
            let condition = handle.condition();
            let parked = condition.blocked_place.map(|place| format!("parked directory {place}"));
            parked.or(condition.is_paused.then(|| format!("paused sink {}", handle.name)))
        });
        let refusal = |source: &Weak<RunningSource>| match source.upgrade() {
            Some(source) => {
                let origin = if source.settings.kafka().is_some() { "Kafka" } else { "its senders" };
                source.obstacle().map(|why| format!("from {origin}: {}", crate::base::secrets::hide_in_urls(&why)))
            }
            None => Some("as its source has stopped".to_owned()),
        };
        // Several collectors on one machine may read Kafka alone, with the same group.
        let port_or_journal = self.port.map_or_else(|| channel.id().to_string(), |port| port.to_string());
        let unknown = if self.reads_kafka { Duration::MAX } else { Duration::ZERO };
        let behind =
            self.sources.iter().map(|source| source.upgrade().map_or(unknown, |running| running.source.behind()));
        Conditions {
            name: format!("{}:{}", *host::NAME, port_or_journal),
            behind: behind.max().unwrap_or_default(),
            refusal: self.sources.iter().find_map(refusal),
            reads_kafka: self.reads_kafka,
            has_senders: self.has_senders,
            feeds: self.feeds.clone(),
            obstacle,
            stuck: Vec::new(),
        }
    }
}

/// What a closed lane leaves behind.
pub struct Remains {
    /// Whether the lane's journal holds no event and no reject.
    pub is_empty: bool,
    pub chores: Vec<String>,
    /// The directories whose manifest, marker or command is left to another collector.
    pub pending_directories: Vec<String>,
    /// Files whose create may yet arrive.
    pub unanswered_creates: Vec<String>,
    /// Its file of events that match no channel, if it has one.
    pub unmatched: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum NotRetired {
    #[error("it still writes there, with other partition settings. All is well if every collector gets these")]
    StillWrites,
    #[error("its channel still takes events, and has no sink")]
    NoSink,
    #[error("some of its files are not finished yet")]
    Unfinished,
    #[error("{}", .0.message)]
    Store(#[from] store::Error),
}

impl Lane {
    pub fn new(channel: Arc<Channel>, pool: Arc<Pool>) -> Arc<Self> {
        let parts = Arc::new(Mutex::new(Parts { name: channel.name.clone(), ..Parts::default() }));
        let recovery = Recovery::start(&channel, pool.services.stores.clone());
        let inlet = Inlet::new(channel.clone());
        let upstream = {
            let parts = parts.clone();
            let inlet = inlet.clone();
            move || parts.lock().upstream(&inlet)
        };
        let sending = avro::Shared {
            handovers: Handovers::new(channel.clone()),
            progress: Progress::new(channel.clone(), upstream),
        };
        Arc::new(Self {
            sending,
            keeper: crate::intake::rejects::start(&inlet, &recovery, pool.services.kafka.clone()),
            recovery,
            inlet,
            channel,
            pool,
            parts,
        })
    }

    pub fn fed_by(&self, sources: &[&Arc<RunningSource>]) {
        let mut parts = self.parts.lock();
        parts.port = sources.iter().find_map(|source| source.settings.first_port()).or(parts.port);
        parts.reads_kafka = sources.iter().any(|source| source.settings.kafka().is_some());
        parts.has_senders = sources.iter().any(|source| source.settings.kafka().is_none());
        if !sources.is_empty() {
            parts.feeds = sources.iter().flat_map(|source| feeds_of(&source.settings)).collect();
        }
        parts.sources = sources.iter().copied().map(Arc::downgrade).collect();
    }

    /// Only a source with its group and topic can learn what became of a record that the last run left pending. Without
    /// one, a duplicate is better than a loss.
    pub fn keep_strays(&self) {
        let sources: Vec<_> = self.parts.lock().sources.iter().filter_map(Weak::upgrade).collect();
        if std::mem::replace(&mut self.parts.lock().has_kept_strays, true) {
            return;
        }
        for FromSource { numbers, position } in pending::from_sources(&self.channel) {
            if !sources.iter().filter_map(|source| source.settings.kafka()).any(|kafka| kafka.reads(&position)) {
                let channel = &self.channel.name;
                let events = numbers.end - numbers.start;
                tracing::warn!(
                    channel,
                    topic = position.stream,
                    partition = position.part,
                    events,
                    "no source reads this partition into this journal any more. Its last events are kept, and may be there twice"
                );
                pending::settle(&self.channel, numbers.start, true);
            }
        }
    }

    pub fn name(&self) -> String {
        self.parts.lock().name.clone()
    }

    /// Why other collectors still wait for this one on paths that it has left.
    pub fn chores(&self) -> Vec<String> {
        self.parts.lock().chores.clone()
    }

    /// Whether a Kafka source runs that can settle the channel's pending records.
    pub fn has_kafka_source(&self) -> bool {
        let sources: Vec<_> = self.parts.lock().sources.iter().filter_map(Weak::upgrade).collect();
        sources.iter().any(|source| source.settings.kafka().is_some())
    }

    pub fn is_leaving(&self) -> bool {
        self.parts.lock().leaving
    }

    pub fn has_had_sinks(&self) -> bool {
        !self.parts.lock().last_sinks.is_empty()
    }

    pub fn sinks(&self) -> Vec<RunningSink> {
        self.parts.lock().sinks.clone()
    }

    pub fn partitionings(&self) -> Vec<Arc<Partitioning>> {
        self.parts.lock().paths.clone()
    }

    pub async fn configure(&self, settings: &journal::Settings, sinks: Vec<Sink>) {
        self.channel.set_limits(settings.limits);
        self.keeper.hurry(false);
        {
            let mut parts = self.parts.lock();
            parts.name = settings.name.clone();
            parts.leaving = false;
        }
        self.run(sinks).await;
    }

    /// Keeps the sinks and paths that stay the same, and replaces the rest.
    pub async fn run(&self, wanted: Vec<Sink>) {
        let mut sinks = self.sinks();
        let mut paths = self.partitionings();
        let running: Vec<_> =
            sinks.iter().filter(|sink| !sink.handle.is_stopping()).map(|sink| &sink.settings).collect();
        let plan = plan(&running, &paths.iter().map(|path| &path.tracker.settings).collect::<Vec<_>>(), &wanted);
        let old_paths: Vec<_> = paths.extract_if(.., |path| !plan.kept_paths.contains(&path.tracker.path)).collect();
        let old_sinks: Vec<_> = sinks.extract_if(.., |sink| !plan.kept_sinks.contains(&sink.settings.name)).collect();

        // Paths first: a sink that has stopped no longer shows what it holds back.
        join_all(old_paths.iter().map(|path| path.stop())).await;
        stop(&old_sinks).await;
        let mut chores = Vec::new();
        let mut pending_directories = Vec::new();
        for old in old_paths.iter().filter(|old| plan.retired_paths.contains(&old.tracker.path)) {
            match self.retire(old, &wanted).await {
                Ok(directories) => pending_directories.extend(directories),
                Err(why) => {
                    let name = self.parts.lock().conditions(&self.channel).name;
                    let path = &old.tracker.path;
                    let chore = format!(
                        "this collector does not retire from {path}: {why}. Other collectors wait with their markers until you run `millpond retire {name}`"
                    );
                    tracing::error!("{chore}");
                    chores.push(chore);
                }
            }
        }
        paths.extend(plan.started_paths.into_iter().map(|settings| self.start_path(settings)));
        self.inlet.set_trackers(paths.iter().map(|path| path.tracker.clone()).collect());
        let logins = wanted.iter().filter_map(|sink| Some(sink.files()?.login()));
        let reject_login = self.keeper.destination().and_then(|destination| destination.login());
        self.recovery.committer.logins.replace(logins.chain(reject_login).collect());
        self.watch_joining(&paths);
        let sinks = self.start_sinks(wanted, &sinks, &paths);
        self.inlet.set_sinks(sinks.iter().map(|sink| sink.handle.clone()).collect());
        self.recovery.finish_inherited();
        let mut parts = self.parts.lock();
        if !parts.leaving || !sinks.is_empty() {
            parts.last_sinks = sinks.iter().map(|sink| sink.settings.clone()).collect();
        }
        parts.sinks = sinks;
        parts.paths = paths;
        parts.chores = chores;
        parts.pending_directories = pending_directories;
    }

    /// The files of the last run stay untouched until each state directory has shown that the journal is no copy.
    fn watch_joining(&self, paths: &[Arc<Partitioning>]) {
        let originality = self.recovery.committer.originality.clone();
        let trackers: Vec<_> = paths.iter().map(|path| path.tracker.clone()).collect();
        let have_joined = move || !trackers.iter().any(|tracker| tracker.is_joining());
        if have_joined() || !self.channel.inherited {
            originality.confirm();
        } else if !originality.is_confirmed() {
            self.channel.spawn(async move {
                until(|| originality.is_confirmed() || have_joined()).await;
                originality.confirm();
            });
        }
    }

    fn start_path(&self, settings: partition::Settings) -> Arc<Partitioning> {
        let conditions = self.parts.lock().conditions(&self.channel);
        let catalog = self.pool.services.catalog.clone();
        let path = Partitioning::start(settings, &self.recovery, catalog, self.pool.merges.clone(), conditions);
        let tracker = path.tracker.clone();
        let parts = self.parts.clone();
        let recovery = self.recovery.clone();
        path.spawn(async move {
            loop {
                let since = Instant::now();
                sleep(tracker.tick_interval()).await;
                let conditions = Conditions {
                    stuck: recovery.stuck_files(),
                    ..parts.lock().conditions(&recovery.committer.channel)
                };
                tracker.tick(since.elapsed(), conditions).await;
            }
        });
        path
    }

    fn start_sinks(&self, wanted: Vec<Sink>, kept: &[RunningSink], paths: &[Arc<Partitioning>]) -> Vec<RunningSink> {
        let kept =
            |sink: &Sink| kept.iter().find(|kept| kept.settings.name == sink.name).map(|kept| kept.handle.clone());
        let run = |settings: Sink| RunningSink {
            handle: kept(&settings).unwrap_or_else(|| Handle::new(&settings.name, self.pool.stats_of(&settings.name))),
            settings,
        };
        let sinks: Vec<_> = wanted.into_iter().map(run).collect();
        for RunningSink { settings: sink, handle } in &sinks {
            let ahead = sinks.iter().filter(|other| sink.behind.contains(&other.settings.name));
            handle.stand_behind(ahead.map(|ahead| ahead.handle.clone()).collect());
            let handle = handle.clone();
            let pool = self.pool.clone();
            let path = sink.partition().map(|own| own.path());
            let tracker = paths.iter().map(|path| &path.tracker).find(|tracker| Some(&tracker.path) == path.as_ref());
            match &sink.output {
                _ if kept(sink).is_some() => {}
                Output::Files(settings) => {
                    sink::start(handle, (**settings).clone(), self.recovery.clone(), pool, tracker.cloned())
                }
                Output::Avro(settings) => {
                    avro::start(handle, (**settings).clone(), self.channel.clone(), pool, self.sending.clone())
                }
                Output::Kafka(destination) => {
                    let outbox = Outbox::new(pool.services.kafka.clone(), (**destination).clone());
                    forward::start(handle, self.channel.clone(), pool, Destination::Kafka(Box::new(outbox)))
                }
                Output::Discard { log_bytes } => {
                    let destination =
                        log_bytes.map_or(Destination::Nowhere, |body_bytes| Destination::Log { body_bytes });
                    forward::start(handle, self.channel.clone(), pool, destination)
                }
            }
        }
        sinks
    }

    /// Tells the other collectors of a path not to wait for this one any more, unless its events may still go there.
    /// Returns the directories whose actions are left to them.
    async fn retire(&self, old: &Partitioning, sinks: &[Sink]) -> Result<Vec<String>, NotRetired> {
        if sinks.iter().filter_map(Sink::files).any(|files| files.path() == old.tracker.path) {
            return Err(NotRetired::StillWrites);
        } else if sinks.is_empty() && !self.is_leaving() {
            return Err(NotRetired::NoSink);
        }
        timeout(RETIREMENT, until(|| self.files_need_only_time())).await.map_err(|_| NotRetired::Unfinished)?;
        let finished = timeout(WRITEBACK + RETIREMENT, until(|| self.files_are_finished()));
        finished.await.map_err(|_| NotRetired::Unfinished)?;
        Ok(old.leave().await?)
    }

    pub fn leave(&self) {
        if !std::mem::replace(&mut self.parts.lock().leaving, true) {
            tracing::info!(
                channel = self.channel.name,
                backlog = self.channel.backlog(),
                "the channel is being drained"
            );
        }
    }

    fn has_routed_all(&self) -> bool {
        self.channel.routed_below(self.channel.end())
    }

    pub fn is_empty(&self) -> bool {
        let overview = self.channel.overview();
        overview.undelivered == 0
            && overview.reject_bytes + overview.unmatched_bytes == 0
            && self.channel.files().all().is_empty()
    }

    fn files_are_finished(&self) -> bool {
        self.recovery.committer.unfinished() == 0
    }

    /// Whether each file is finished, or waits for the store to write it to disk.
    fn files_need_only_time(&self) -> bool {
        self.recovery.committer.unfinished() == self.recovery.committer.awaiting_writeback()
    }

    /// Takes a leaving channel one step further, and closes it at the end. Unless the collector is being drained, one that still holds
    /// anything stays open, so that it shows in `status`.
    pub async fn wind_down(&self, is_draining: bool) -> Option<Remains> {
        if !self.is_leaving() || self.inlet.is_fed() {
            return None;
        }
        let sinks = self.sinks();
        if !sinks.is_empty() && !sinks.iter().any(|sink| sink.handle.is_stopping()) {
            let has_parked_events = sinks.iter().any(|sink| sink.handle.condition().has_parked_events);
            if self.has_routed_all() && !has_parked_events && self.sending.handovers.are_all_confirmed() {
                for sink in sinks.iter() {
                    sink.handle.stop();
                }
            }
            return None;
        } else if !sinks.iter().all(|sink| sink.handle.has_stopped()) {
            return None;
        }
        self.keeper.hurry(true);
        if self.keeper.is_busy() {
            return None;
        }
        let last_sinks = self.parts.lock().last_sinks.clone();
        let files_are_finished = self.files_are_finished();
        // Events that are bound to a file need no sink.
        let has_events = if files_are_finished { self.channel.undelivered() > 0 } else { self.channel.backlog() > 0 };
        if !last_sinks.is_empty() && has_events {
            // A file failed at its close, or rejects are being retried.
            self.run(last_sinks).await;
            return None;
        } else if !files_are_finished {
            return None;
        } else if !sinks.is_empty() {
            self.run(Vec::new()).await;
        }
        if !is_draining && !self.is_empty() {
            return None;
        }
        let unanswered_creates = self.recovery.creates_in_doubt().await;
        self.close().await;
        // The close has looked whether the reject file is still there.
        let overview = self.channel.overview();
        let dir = &self.channel.dir;
        let is_empty = overview.undelivered == 0 && overview.reject_bytes == 0;
        let name = self.name();
        let mut chores = self.parts.lock().chores.clone();
        chores.extend((overview.undelivered > 0).then(|| {
            format!(
                "{} holds events, as its channel has no sink. Give channel {name} one, and drain again",
                dir.display()
            )
        }));
        chores.extend((overview.reject_bytes > 0).then(|| {
            format!(
                "{} holds rejected events. Start the collector and retry them, or give the file to `millpond rejects --retry FILE` on another collector",
                dir.join(RejectFile::Rejects.name()).display()
            )
        }));
        let unmatched =
            (overview.unmatched_bytes > 0).then(|| dir.join(RejectFile::Unmatched.name()).display().to_string());
        let pending_directories = self.parts.lock().pending_directories.clone();
        Some(Remains {
            is_empty: is_empty && unmatched.is_none(),
            chores,
            pending_directories,
            unanswered_creates,
            unmatched,
        })
    }

    /// Lets the sinks work off the backlog for a moment, and finishes their files.
    pub async fn finish(&self) {
        let sinks = self.sinks();
        let paths = self.partitionings();
        let is_stuck = || sinks.iter().all(|sink| sink.handle.condition().is_paused);
        let may_finish = || self.recovery.committer.originality.is_confirmed();
        let _ = timeout(SHUTDOWN_BACKLOG, until(|| may_finish() && self.has_routed_all() || is_stuck())).await;
        futures::join!(join_all(paths.iter().map(|path| path.stop())), stop(&sinks));
        self.keeper.hurry(true);
        let _ = timeout(SHUTDOWN_BACKLOG, until(|| !self.keeper.is_busy() || self.keeper.fault().is_some())).await;
        until(|| self.files_need_only_time() || !may_finish()).await;
    }

    pub async fn close(&self) {
        self.channel.close().await;
        let events = self.channel.undelivered();
        let files = self.channel.files().all().values().filter(|file| file.stage != Stage::Creating).count();
        if events > 0 || files > 0 {
            tracing::warn!(channel = self.channel.name, events, files, dir = %self.channel.dir.display(), "the journal keeps what is undelivered or unfinished, for the next start");
        }
    }
}

async fn stop(sinks: &[RunningSink]) {
    for sink in sinks.iter() {
        sink.handle.stop();
    }
    join_all(sinks.iter().map(|sink| sink.handle.stopped())).await;
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(20)).await;
    }
}

pub fn feeds_of(source: &source::Settings) -> Vec<Feed> {
    match source.kafka().map(|kafka| &kafka.topics) {
        None => vec![Feed::Senders],
        Some(Topics::List(names)) => names.iter().cloned().map(Feed::Topic).collect(),
        Some(Topics::Pattern { text, .. }) => vec![Feed::Pattern(text.clone())],
    }
}
