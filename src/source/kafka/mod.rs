//! The Kafka source, which is also the reading side of a Kafka channel.
//!
//! Its `reader` is the member of the group, and keeps the journals and the committed offsets in step. Its `lag` looks at
//! the whole group, so that markers wait for every partition, whoever reads it.

mod assignment;
mod continuity;
mod doubts;
mod gathering;
mod lag;
mod memory;
mod position;
mod reader;
mod rereading;
mod settings;
mod shared;
mod starting;

use std::sync::Arc;
use std::time::Duration;

pub use gathering::sample;
pub use rereading::Rereading;
pub use settings::{Reset, Settings, Topics};
pub use shared::View;
pub use starting::IncidentKind;

use super::{Intake, Source};
use crate::base::env::Env;
use crate::net::kafka::Kafka;
use shared::Shared;

pub struct KafkaSource(Arc<Shared>);

impl KafkaSource {
    pub fn new(env: &Env, kafka: Arc<dyn Kafka>, settings: Settings, intake: Arc<Intake>) -> Self {
        Self(Arc::new(Shared::new(env, kafka, settings, intake)))
    }
}

#[async_trait::async_trait]
impl Source for KafkaSource {
    async fn start(&self) {
        let Shared { env, settings, intake, .. } = &*self.0;
        tracing::info!(source = intake.name, "reading {settings}");
        env.spawn(lag::run(self.0.clone()));
        env.spawn(reader::run(self.0.clone()));
    }

    /// Records that are still pending then keep its task alive, and their channels open, until they are settled.
    async fn stop(&self) {
        self.0.stop.cancel();
        self.0.stopped.cancelled().await;
    }

    fn obstacle(&self) -> Option<String> {
        self.0.problem().or_else(|| Some(self.0.intake.batcher().obstacle()?.to_string()))
    }

    fn behind(&self) -> Duration {
        self.0.state.lock().read_until.map_or(Duration::MAX, |time| time.elapsed())
    }

    fn kafka(&self) -> Option<View> {
        Some(self.0.view())
    }
}
