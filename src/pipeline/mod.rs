//! The running parts of an agent, and how one configuration is changed into the next.

mod lane;
pub mod plan;
mod running;
pub mod status;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::batcher::Batcher;
use crate::config::Agent;
use crate::env::Env;
use crate::journal::{self, Channel};
use crate::limits::{SHUTDOWN_FILES, SHUTDOWN_INTAKE, SHUTDOWN_JOURNALS};
use crate::sink::Pool;
use crate::source::{self, Intake, Source};
use lane::Lane;
use running::RunningSource;
use status::Status;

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

/// Anyone may look at it. Only one task at a time may change it.
///
/// A configuration is applied by [`Self::apply_intake`] and then [`Self::apply_sinks`]. The pipeline ends by
/// [`Self::drain`] or [`Self::shut_down`].
pub struct Pipeline {
    pub env: Env,
    pub pool: Arc<Pool>,
    started_ms: i64,
    make_source: source::Factory,
    sources: Mutex<Vec<Arc<RunningSource>>>,
    /// By the journal's directory.
    lanes: Mutex<BTreeMap<PathBuf, Arc<Lane>>>,
    left_behind: Mutex<Vec<String>>,
}

impl Pipeline {
    pub fn new(env: Env, cores: usize, make_source: source::Factory) -> Arc<Self> {
        Arc::new(Self {
            started_ms: env.now_ms(),
            make_source,
            env,
            pool: Pool::new(cores),
            sources: Mutex::default(),
            lanes: Mutex::default(),
            left_behind: Mutex::default(),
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
        Status::of(&self.env, self.started_ms, &self.sources(), self.lanes(), self.left_behind.lock().clone())
    }

    pub fn channels(&self) -> Vec<Arc<Channel>> {
        self.lanes().iter().map(|lane| lane.channel.clone()).collect()
    }

    /// Opens the channels and connects the sources to them. Returns the sources that have yet to be started. After an
    /// error, nothing has changed.
    pub async fn apply_intake(&self, agent: &Agent) -> Result<Vec<Arc<dyn Source>>, CannotOpen> {
        self.open_channels(agent).await?;
        let lanes: BTreeMap<_, _> = agent
            .channels
            .iter()
            .filter_map(|channel| Some((&channel.name, self.lanes.lock().get(&channel.dir)?.clone())))
            .collect();
        let (old, mut sources, mut fresh) = (self.sources(), Vec::new(), Vec::new());
        for wanted in &agent.sources {
            let namesake = old.iter().find(|old| old.intake.name == wanted.name);
            let inlets =
                wanted.batcher.channels.iter().filter_map(|name| Some(lanes.get(name)?.inlet.clone())).collect();
            let stats = namesake.map(|old| old.intake.batcher().stats.clone()).unwrap_or_default();
            let batcher = Batcher::new(self.env.clone(), wanted.batcher.clone(), inlets, stats);
            let intake = namesake.map_or_else(|| Intake::new(&wanted.name, batcher.clone()), |old| old.intake.clone());
            intake.replace_batcher(batcher);
            sources.push(namesake.filter(|old| old.settings == wanted.settings).cloned().unwrap_or_else(|| {
                let source = (self.make_source)(&wanted.settings, intake.clone());
                fresh.push(source.clone());
                Arc::new(RunningSource { settings: wanted.settings.clone(), intake, source })
            }));
        }
        for (name, lane) in lanes {
            let feeding =
                sources.iter().zip(&agent.sources).filter(|(_, wanted)| wanted.batcher.channels.contains(name));
            lane.fed_by(&feeding.map(|(source, _)| source).collect::<Vec<_>>());
        }
        self.sources.lock().clone_from(&sources);
        let removed = old.iter().filter(|old| !sources.iter().any(|kept| Arc::ptr_eq(kept, old)));
        join_all(removed.map(|old| old.source.stop())).await;
        Ok(fresh)
    }

    async fn open_channels(&self, agent: &Agent) -> Result<(), CannotOpen> {
        let mut opened = Vec::<(&journal::Settings, Arc<Channel>)>::new();
        for settings in agent.channels.iter().filter(|settings| !self.lanes.lock().contains_key(&settings.dir)) {
            let (env, own) = (self.env.clone(), settings.clone());
            match self.env.offload(move || journal::open(&env, &own)).await {
                Ok(channel) => opened.push((settings, channel)),
                Err(error) => {
                    join_all(opened.iter().map(|(_, channel)| channel.close())).await;
                    return Err(CannotOpen { settings: settings.clone(), error });
                }
            }
        }
        for (settings, channel) in opened {
            tracing::info!(channel = settings.name, id = %channel.id, backlog = channel.backlog(), "the journal is in {}", settings.dir.display());
            self.lanes.lock().insert(settings.dir.clone(), Lane::new(channel, self.pool.clone()));
        }
        Ok(())
    }

    /// Gives each channel its sinks. It waits for changed sinks to close their files, while senders are served.
    pub async fn apply_sinks(&self, agent: &Agent) {
        let sinks_of = |name: &str| agent.sinks.iter().filter(|sink| sink.channel == name).cloned().collect::<Vec<_>>();
        join_all(self.lanes().into_iter().map(async |lane| {
            if let Some(settings) = agent.channels.iter().find(|settings| settings.dir == lane.channel.dir) {
                return lane.configure(settings, sinks_of(&settings.name)).await;
            }
            lane.leave();
            // The channel has moved to another journal, and a corrected path must reach its backlog too.
            let sinks = sinks_of(&lane.name());
            if !sinks.is_empty() {
                lane.run(sinks).await;
            }
        }))
        .await;
    }

    /// To be called now and then: lets go of removed channels that are empty. True once no channel is left.
    pub async fn tidy(&self) -> bool {
        for lane in self.lanes() {
            if let Some(left) = lane.wind_down().await {
                if self.sources.lock().is_empty() {
                    self.left_behind.lock().extend(left);
                }
                self.lanes.lock().remove(&lane.channel.dir);
            }
        }
        self.lanes.lock().is_empty()
    }

    async fn stop_intake(&self) {
        join_all(self.sources().iter().map(|running| running.source.stop())).await;
    }

    /// Stops intake for good. [`Self::tidy`] does the rest.
    pub async fn drain(&self) {
        self.stop_intake().await;
        self.sources.lock().clear();
        self.lanes().iter().for_each(|lane| lane.leave());
    }

    /// Finishes every file that can be finished in time. The journals keep the rest.
    pub async fn shut_down(&self) {
        let lanes = self.lanes();
        let finish = async {
            let _ = timeout(SHUTDOWN_INTAKE, self.stop_intake()).await;
            join_all(lanes.iter().map(|lane| lane.finish())).await;
        };
        let _ = timeout(SHUTDOWN_FILES, finish).await;
        let _ = timeout(SHUTDOWN_JOURNALS, join_all(lanes.iter().map(|lane| lane.close()))).await;
    }
}
