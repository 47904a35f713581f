//! The running parts of an agent, and how one configuration is changed into the next.

mod lane;
pub mod status;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::batcher::{self, Batcher};
use crate::bucket::Pool;
use crate::config::Agent;
use crate::env::Env;
use crate::journal::{self, Channel};
use crate::rpc::Server;
use lane::Lane;

/// How long a shutdown lets the sinks work off the backlog before it closes their files.
const LAST_CALL: Duration = Duration::from_secs(3);

/// Anyone may look at it. Only one task at a time may change it.
pub struct Pipeline {
    pub env: Env,
    pub pool: Arc<Pool>,
    started_ms: i64,
    /// For all sources together.
    connections: Arc<Semaphore>,
    sources: Mutex<Vec<Source>>,
    /// By the journal's directory.
    lanes: Mutex<BTreeMap<PathBuf, Arc<Lane>>>,
    left_behind: Mutex<Vec<String>>,
}

#[derive(Clone)]
struct Source {
    server: Arc<Server>,
    stats: Arc<batcher::Stats>,
}

impl Pipeline {
    pub fn new(env: Env, cores: usize) -> Arc<Self> {
        Arc::new(Self {
            started_ms: env.now_ms(),
            connections: Arc::new(Semaphore::new(env.sizes.connections)),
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

    pub fn servers(&self) -> Vec<Arc<Server>> {
        self.sources.lock().iter().map(|source| source.server.clone()).collect()
    }

    pub fn channels(&self) -> Vec<Arc<Channel>> {
        self.lanes().iter().map(|lane| lane.channel.clone()).collect()
    }

    /// The first half of a change. Returns the servers that have yet to listen. After an error, nothing has changed.
    pub async fn apply_intake(&self, agent: &Agent) -> Result<Vec<Arc<Server>>, String> {
        self.open_channels(agent).await?;
        let lanes: BTreeMap<_, _> = agent
            .channels
            .iter()
            .filter_map(|channel| Some((&channel.name, self.lanes.lock().get(&channel.dir)?.clone())))
            .collect();
        let (mut old, mut sources, mut fresh) = (self.sources.lock().clone(), Vec::new(), Vec::new());
        for source in &agent.sources {
            let kept =
                old.extract_if(.., |old| old.server.name == source.name && old.server.settings == source.rpc).next();
            let stats = kept.as_ref().map(|kept| kept.stats.clone()).unwrap_or_default();
            let inlets =
                source.batcher.channels.iter().filter_map(|name| Some(lanes.get(name)?.inlet.clone())).collect();
            let batcher = Batcher::new(self.env.clone(), source.batcher.clone(), inlets, stats.clone());
            let server = kept.map(|kept| kept.server).unwrap_or_else(|| {
                let server =
                    Server::new(&self.env, &source.name, source.rpc.clone(), batcher.clone(), self.connections.clone());
                fresh.push(server.clone());
                server
            });
            *server.batcher.lock() = batcher;
            sources.push(Source { server, stats });
        }
        for (name, lane) in lanes {
            let feeding =
                sources.iter().zip(&agent.sources).filter(|(_, settings)| settings.batcher.channels.contains(name));
            lane.fed_by(feeding.map(|(source, _)| &source.server));
        }
        *self.sources.lock() = sources;
        join_all(old.iter().map(|source| source.server.stop())).await;
        Ok(fresh)
    }

    async fn open_channels(&self, agent: &Agent) -> Result<(), String> {
        let mut opened = Vec::<(&journal::Settings, Arc<Channel>)>::new();
        for settings in agent.channels.iter().filter(|settings| !self.lanes.lock().contains_key(&settings.dir)) {
            let (env, own) = (self.env.clone(), settings.clone());
            match self.env.offload(move || Channel::open(&env, &own)).await {
                Ok(channel) => opened.push((settings, channel)),
                Err(error) => {
                    join_all(opened.iter().map(|(_, channel)| channel.close())).await;
                    return Err(cannot_open(settings, &error));
                }
            }
        }
        for (settings, channel) in opened {
            tracing::info!(channel = settings.name, id = %channel.id, backlog = channel.backlog(), "the journal is in {}", settings.dir.display());
            self.lanes.lock().insert(settings.dir.clone(), Lane::new(channel, self.pool.clone()));
        }
        Ok(())
    }

    /// The second half. It waits for changed sinks to close their files, while senders are served.
    pub async fn apply_sinks(&self, agent: &Agent) {
        let sinks_of = |name: &str| agent.sinks.iter().filter(|sink| sink.channel == name).cloned().collect::<Vec<_>>();
        join_all(self.lanes().into_iter().map(async |lane| {
            if let Some(settings) = agent.channels.iter().find(|settings| settings.dir == lane.channel.dir) {
                return lane.configure(settings, sinks_of(&settings.name)).await;
            }
            lane.leave();
            // The channel has moved to another journal, and a corrected path must reach its backlog too.
            let sinks = sinks_of(&lane.parts.lock().name);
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
        join_all(self.servers().iter().map(|server| server.stop())).await;
    }

    /// Stops intake for good. [`Self::tidy`] does the rest.
    pub async fn drain(&self) {
        self.stop_intake().await;
        self.sources.lock().clear();
        self.lanes().iter().for_each(|lane| lane.leave());
    }

    /// Finishes every file that can be finished within `limit`. The journals keep the rest.
    pub async fn shut_down(&self, limit: Duration) {
        let lanes = self.lanes();
        let finish = async {
            let _ = tokio::time::timeout(limit / 4, self.stop_intake()).await;
            join_all(lanes.iter().map(|lane| lane.finish(LAST_CALL))).await;
        };
        let _ = tokio::time::timeout(limit, finish).await;
        let _ = tokio::time::timeout(Duration::from_secs(3), join_all(lanes.iter().map(|lane| lane.close()))).await;
    }
}

fn cannot_open(settings: &journal::Settings, error: &std::io::Error) -> String {
    let key = if settings.kind == journal::Kind::Memory { "--state-dir" } else { "dataDirs" };
    let place = format!("cannot open the journal of channel {} in {}", settings.name, settings.dir.display());
    match error.kind() {
        std::io::ErrorKind::WouldBlock => {
            format!("{place}: another Millpond uses it. Stop that one, or give this one another {key}")
        }
        std::io::ErrorKind::Other => format!("{place}: {error}"),
        _ => format!("{place}: {error}. Make it writable, or name another directory with {key}"),
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
