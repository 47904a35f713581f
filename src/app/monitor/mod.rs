//! How the outside sees a running collector: numbers on the monitor port, the rest on a private socket.

pub mod control;
mod descriptors;
pub(crate) mod faults;
mod flume_json;
pub mod http;
mod metrics;
mod rejects;
pub mod request;

use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::pipeline::Pipeline;
use super::pipeline::status::Status;
use faults::Fault;

pub struct Monitor {
    pub pipeline: Arc<Pipeline>,
    pub agent: String,
    pub reloads: Mutex<Reloads>,
    /// Cancelled when an operator asks for a drain.
    pub drain: CancellationToken,
    /// Cancelled when that drain is done.
    pub drained: CancellationToken,
    /// Each `millpond drain` holds a token until it has been told so.
    pub drain_watchers: TaskTracker,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub applied: u64,
    pub refused: u64,
    /// Why the last reload failed. It is set while the file differs from what runs.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub agent: String,
    pub version: String,
    pub pid: u32,
    pub reloads: Reloads,
    /// The list is empty unless something needs a person.
    pub faults: Vec<Fault>,
    #[serde(flatten)]
    pub status: Status,
}

impl Monitor {
    /// Leaves out paused sinks. A collector that hears from this sender is not the one that they wait for.
    pub fn count_faults_for_collectors(&self) {
        let faults = self.report().faults.iter().filter(|fault| fault.kind != faults::PAUSED).count();
        self.pipeline.pool.own_faults.store(faults as u64, std::sync::atomic::Ordering::Relaxed);
    }

    fn report(&self) -> Report {
        let status = self.pipeline.status();
        let reloads = self.reloads.lock().clone();
        let out_of_descriptors = matches!(descriptors::spare_descriptor(), Err(Errno::MFILE | Errno::NFILE));
        let faults = faults::all(&status, reloads.error.as_deref(), out_of_descriptors);
        Report {
            agent: self.agent.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            reloads,
            faults,
            status,
        }
    }
}
