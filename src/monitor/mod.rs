//! How the outside sees a running collector: numbers on the monitor port, the rest on a private socket.

pub mod control;
mod flume_json;
pub mod http;
mod metrics;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::pipeline::Pipeline;
use crate::pipeline::status::Status;

pub struct Monitor {
    pub pipeline: Arc<Pipeline>,
    pub agent: String,
    pub reloads: Mutex<Reloads>,
    /// Cancelled when an operator asks for a drain.
    pub drain: CancellationToken,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub applied: u64,
    pub refused: u64,
    /// Set while the file differs from what runs.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub agent: String,
    pub version: String,
    pub pid: u32,
    pub reloads: Reloads,
    #[serde(flatten)]
    pub status: Status,
}

impl Monitor {
    fn report(&self) -> Report {
        let status = self.pipeline.status();
        Report {
            agent: self.agent.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            reloads: self.reloads.lock().clone(),
            status,
        }
    }
}
