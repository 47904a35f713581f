//! A sample of passing events for `millpond tail`. A slow watcher misses samples and slows nothing.

use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

use super::budget::Allowance;
use crate::event::{Event, JsonEvent};

const SAMPLES_A_SECOND: u32 = 100;
const MAX_BYTES: usize = 4096;

pub struct Tap {
    watchers: broadcast::Sender<Sample>,
    allowance: Allowance,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    pub sink: String,
    pub destination: String,
    #[serde(flatten)]
    pub event: JsonEvent,
}

impl Default for Tap {
    fn default() -> Self {
        Self { watchers: broadcast::Sender::new(64), allowance: Allowance::new(SAMPLES_A_SECOND) }
    }
}

impl Tap {
    pub fn watch(&self) -> broadcast::Receiver<Sample> {
        self.watchers.subscribe()
    }

    pub(super) fn watched(&self) -> bool {
        self.watchers.receiver_count() > 0
    }

    /// False once the allowance is used up.
    pub(super) fn offer(&self, sink: &str, event: Event, destination: impl FnOnce() -> String) -> bool {
        if !self.allowance.take() {
            return false;
        }
        let body = &event.body[..event.body.len().min(MAX_BYTES)];
        let small = event.raw.len() - event.body.len() <= MAX_BYTES;
        let event =
            if small { JsonEvent::from(Event { body, ..event }) } else { JsonEvent::new(Default::default(), body) };
        self.watchers.send(Sample { sink: sink.to_owned(), destination: destination(), event }).is_ok()
    }
}
