//! One channel with its sinks and its partition tracks.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::until;
use crate::batcher::Inlet;
use crate::bucket::{self, Handle, Keeper, Pool};
use crate::config::{Output, Sink};
use crate::host;
use crate::journal::ledger::Stage;
use crate::journal::{self, Channel};
use crate::partition::{self, Surroundings, Track};
use crate::rpc::Server;

pub struct Lane {
    pub channel: Arc<Channel>,
    pub inlet: Arc<Inlet>,
    pub keeper: Arc<Keeper>,
    pool: Arc<Pool>,
    pub parts: Arc<Mutex<Parts>>,
}

#[derive(Default)]
pub struct Parts {
    /// A reload may rename a file channel.
    pub name: String,
    pub sinks: Vec<(Sink, Arc<Handle>)>,
    /// The configuration no longer has the channel.
    pub leaving: bool,
    servers: Vec<Weak<Server>>,
    port: u16,
}

impl Surroundings for Mutex<Parts> {
    fn name(&self) -> String {
        format!("{}:{}", *host::NAME, self.lock().port)
    }

    fn accepting(&self) -> bool {
        let servers = self.lock().servers.clone();
        servers.iter().all(|server| server.upgrade().is_some_and(|server| server.obstacle().is_none()))
    }

    fn obstacle(&self) -> Option<String> {
        self.lock().sinks.iter().find_map(|(_, sink)| {
            let view = sink.view();
            let parked = view.parked.first().map(|parked| format!("parked directory {}", parked.directory));
            parked.or(view.paused.map(|_| format!("paused sink {}", sink.name)))
        })
    }
}

fn partition_of(sink: &Sink) -> Option<&partition::Settings> {
    sink.files()?.partition.as_ref()
}

impl Lane {
    pub fn new(channel: Arc<Channel>, pool: Arc<Pool>) -> Arc<Self> {
        let inlet = Arc::new(Inlet { channel: channel.clone(), tracks: Default::default() });
        let parts = Arc::new(Mutex::new(Parts { name: channel.name.clone(), ..Parts::default() }));
        Arc::new(Self { keeper: Keeper::new(channel.clone()), channel, inlet, pool, parts })
    }

    pub fn fed_by<'a>(&self, servers: impl Iterator<Item = &'a Arc<Server>>) {
        let (servers, mut parts) = (servers.collect::<Vec<_>>(), self.parts.lock());
        parts.port = servers.first().map_or(parts.port, |server| server.settings.port);
        parts.servers = servers.into_iter().map(Arc::downgrade).collect();
    }

    fn sinks(&self) -> Vec<(Sink, Arc<Handle>)> {
        self.parts.lock().sinks.clone()
    }

    pub fn tracks(&self) -> Vec<Arc<Track>> {
        self.inlet.tracks.read().clone()
    }

    pub async fn configure(&self, settings: &journal::Settings, sinks: Vec<Sink>) {
        self.channel.set_limits(settings.limits);
        {
            let mut parts = self.parts.lock();
            (parts.name, parts.leaving) = (settings.name.clone(), false);
        }
        self.run(sinks).await;
    }

    /// Keeps the sinks and tracks that stay the same, and replaces the rest. Returns the retirements that failed.
    pub async fn run(&self, sinks: Vec<Sink>) -> Vec<String> {
        let mut wanted = Vec::<&partition::Settings>::new();
        for settings in sinks.iter().filter_map(partition_of) {
            if wanted.iter().all(|first| first.path() != settings.path()) {
                wanted.push(settings);
            }
        }
        let (mut tracks, old_tracks): (Vec<_>, Vec<_>) =
            self.tracks().into_iter().partition(|track| wanted.contains(&&track.settings));
        let track_of = |tracks: &[Arc<Track>], sink: &Sink| {
            tracks.iter().find(|track| Some(track.settings.path()) == partition_of(sink).map(|own| own.path())).cloned()
        };
        let (kept, old_sinks): (Vec<_>, Vec<_>) = self.sinks().into_iter().partition(|(old, handle)| {
            !handle.is_stopping()
                && track_of(&old_tracks, old).is_none()
                && sinks.iter().any(|new| new.name == old.name && new.output == old.output)
        });
        // Tracks first: a sink that has stopped no longer shows what it holds back.
        join_all(old_tracks.iter().map(|track| track.stop())).await;
        stop(&old_sinks).await;
        let mut unretired = Vec::new();
        let state_dir =
            |settings: &partition::Settings| Some(settings.store.url(&settings.marking.as_ref()?.state_dir));
        for track in &old_tracks {
            if state_dir(&track.settings)
                .is_some_and(|old| wanted.iter().all(|new| state_dir(new).as_ref() != Some(&old)))
            {
                unretired.extend(self.retire(track, &sinks).await.err());
            }
        }
        for settings in wanted {
            if tracks.iter().all(|track| track.settings != *settings) {
                tracks.push(Track::start(settings.clone(), self.channel.clone(), self.parts.clone()));
            }
        }
        self.inlet.tracks.write().clone_from(&tracks);

        let existing =
            |sink: &Sink| kept.iter().find(|(old, _)| old.name == sink.name).map(|(_, handle)| handle.clone());
        let running: Vec<_> = sinks
            .iter()
            .map(|sink| (sink.clone(), existing(sink).unwrap_or_else(|| Handle::new(&sink.name))))
            .collect();
        for (sink, handle) in &running {
            handle.stand_behind(
                running
                    .iter()
                    .filter(|(other, _)| sink.behind.contains(&other.name))
                    .map(|(_, ahead)| ahead.clone())
                    .collect(),
            );
            let (handle, keeper, pool) = (handle.clone(), self.keeper.clone(), self.pool.clone());
            match &sink.output {
                _ if existing(sink).is_some() => {}
                Output::Files(settings) => {
                    bucket::start(handle, (**settings).clone(), keeper, pool, track_of(&tracks, sink))
                }
                Output::Discard { log_bytes } => bucket::discard::start(handle, keeper, pool, *log_bytes),
            }
        }
        self.parts.lock().sinks = running;
        self.keeper.settle(sinks.iter().filter_map(|sink| Some(sink.files()?.store.clone())));
        unretired
    }

    /// Tells the other collectors of a path not to wait for this one any more, unless its events may still go there.
    async fn retire(&self, track: &Track, sinks: &[Sink]) -> Result<(), String> {
        let (name, path) = (self.parts.name(), track.settings.path());
        let result = if sinks.iter().filter_map(Sink::files).any(|files| files.path() == path) {
            Err("it still writes there, with other partition settings. All is well if every collector gets these"
                .to_owned())
        } else if sinks.is_empty() && !self.parts.lock().leaving {
            Err("its channel still takes events, and has no sink".to_owned())
        } else if timeout(Duration::from_secs(10), until(|| self.keeper.curing() == 0)).await.is_err() {
            Err("some of its files are not finished yet".to_owned())
        } else {
            track.leave().await.map_err(|error| error.message)
        };
        result
            .map_err(|why| format!("this collector does not retire from {path}: {why}. Other collectors wait with their markers until you run `millpond retire {name}`"))
            .inspect_err(|why| tracing::error!("{why}"))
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

    /// Takes a leaving channel one step further. Once it is closed, returns what it leaves for the operator.
    pub async fn wind_down(&self) -> Option<Vec<String>> {
        // A batcher of the old configuration may still be at work.
        if !self.parts.lock().leaving || Arc::strong_count(&self.inlet) > 1 {
            return None;
        }
        let sinks = self.sinks();
        if !sinks.is_empty() && !sinks.iter().any(|(_, sink)| sink.is_stopping()) {
            if self.has_routed_all() && sinks.iter().all(|(_, sink)| sink.view().parked_events == 0) {
                sinks.iter().for_each(|(_, sink)| sink.stop());
            }
            return None;
        } else if !sinks.iter().all(|(_, sink)| sink.has_stopped()) {
            return None;
        } else if !sinks.is_empty() && self.channel.ledger(|ledger| !ledger.undelivered.is_empty()) {
            // A file failed at its close.
            self.run(sinks.into_iter().map(|(sink, _)| sink).collect()).await;
            return None;
        } else if self.keeper.curing() > 0 {
            return None;
        }
        let mut left = self.run(Vec::new()).await;
        self.close().await;
        let (overview, dir) = (self.channel.overview(), &self.channel.dir);
        left.extend(
            (overview.undelivered > 0).then(|| format!("{} holds events, as its channel has no sink", dir.display())),
        );
        left.extend((overview.reject_bytes > 0).then(|| {
            format!(
                "{} holds rejected events. Keep it, or send them elsewhere with `millpond send --rejects`",
                dir.join(journal::REJECT_FILE).display()
            )
        }));
        Some(left)
    }

    pub async fn finish(&self, last_call: Duration) {
        let sinks = self.sinks();
        let _ = timeout(
            last_call,
            until(|| self.has_routed_all() || sinks.iter().all(|(_, sink)| sink.view().paused.is_some())),
        )
        .await;
        let tracks = self.tracks();
        futures::join!(join_all(tracks.iter().map(|track| track.stop())), stop(&sinks));
        until(|| self.keeper.curing() == 0).await;
    }

    pub async fn close(&self) {
        self.channel.close().await;
        let (events, files) = self.channel.ledger(|ledger| {
            (ledger.undelivered.len(), ledger.files.values().filter(|file| file.stage != Stage::Creating).count())
        });
        if events > 0 || files > 0 {
            tracing::warn!(channel = self.channel.name, events, files, dir = %self.channel.dir.display(), "the journal keeps what is undelivered or unfinished, for the next start");
        }
    }
}

async fn stop(sinks: &[(Sink, Arc<Handle>)]) {
    sinks.iter().for_each(|(_, sink)| sink.stop());
    join_all(sinks.iter().map(|(_, sink)| sink.stopped())).await;
}
