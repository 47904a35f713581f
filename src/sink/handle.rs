//! A running sink of any type, as the rest of the process sees it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::base::counter::{Counter, LastSeen};
use crate::base::event::Batch;

#[derive(Default)]
pub struct Handle {
    pub name: String,
    pub stats: Arc<Stats>,
    /// The sinks that must all be paused before this one takes events.
    ahead: Mutex<Vec<Arc<Handle>>>,
    condition: Mutex<Condition>,
    view: Mutex<View>,
    /// Set by a sink that can tell what would become of a batch.
    pub(super) questions: Mutex<Option<mpsc::UnboundedSender<Question>>>,
    pub(super) stop: CancellationToken,
    stopped: CancellationToken,
}

/// What a drain, the markers and the other sinks of a group go by. [`View`] is only for people.
#[derive(Clone, Default)]
pub struct Condition {
    pub is_paused: bool,
    pub has_parked_events: bool,
    /// One of the directories or schemas that an error blocks.
    pub blocked_place: Option<String>,
}

/// What would become of a batch that has not entered the journal yet.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    /// Some event is for a place that is parked.
    pub parks: bool,
    /// Some event would be rejected.
    pub rejects: bool,
}

pub(super) struct Question {
    pub batch: Batch,
    pub received_ms: i64,
    pub answer: oneshot::Sender<Outlook>,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub taken: Counter,
    pub stored: Counter,
    pub rejected: Counter,
    pub late: Counter,
    /// When an event last came for a directory that may have its marker.
    pub late_for_marker: LastSeen,
    pub tombstones: Counter,
    pub bytes: Counter,
    pub syncs: Counter,
    pub files_opened: Counter,
    pub files_closed: Counter,
    pub failures: Counter,
    pub full_batches: Counter,
    pub short_batches: Counter,
    /// These two count an Avro sink's connections.
    pub connections_opened: Counter,
    pub connections_closed: Counter,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct View {
    pub open_files: usize,
    pub buffered_bytes: usize,
    /// The error for which the sink takes no events.
    pub paused: Option<String>,
    pub parked_directories: usize,
    pub parked_events: u64,
    /// The first few parked directories.
    pub parked: Vec<ParkedView>,
    /// How often each field was left out of a Parquet file.
    pub dropped_fields: BTreeMap<String, u64>,
    /// How often each field went to the rest column.
    pub rest_fields: BTreeMap<String, u64>,
    /// The first few findings of each kind.
    pub column_findings: Vec<super::files::tables::Finding>,
    /// The first few schemas that cannot be read again, each with its error.
    pub stale_schemas: Vec<String>,
    /// Set for an Avro sink.
    pub collector: Option<CollectorKind>,
}

/// What has answered an Avro sink last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CollectorKind {
    NotReached,
    Flume,
    Millpond,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedView {
    /// The URL of the directory or of the schema, or the path of the reject file.
    pub directory: String,
    pub is_directory: bool,
    pub events: u64,
    pub error: String,
}

impl Handle {
    pub fn new(name: &str, stats: Arc<Stats>) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), stats, ..Self::default() })
    }

    pub fn stand_behind(&self, ahead: Vec<Arc<Self>>) {
        *self.ahead.lock() = ahead;
    }

    /// What would become of the batch, as far as the sink can tell without asking its store.
    pub async fn outlook(&self, batch: &Batch, received_ms: i64) -> Outlook {
        let (answer, answered) = oneshot::channel();
        let question = Question { batch: batch.clone(), received_ms, answer };
        let questions = self.questions.lock().clone();
        let _ = questions.map(|questions| questions.send(question));
        answered.await.unwrap_or_default()
    }

    pub fn is_standing_by(&self) -> bool {
        self.ahead.lock().iter().any(|sink| !sink.condition.lock().is_paused && !sink.stop.is_cancelled())
    }

    pub(super) fn set_condition(&self, condition: Condition) {
        *self.condition.lock() = condition;
    }

    pub fn condition(&self) -> Condition {
        self.condition.lock().clone()
    }

    /// The sink calls this last, when it holds no event any more.
    pub(super) fn report_stopped(&self) {
        self.set_condition(Condition::default());
        self.show(View::default());
        self.stopped.cancel();
    }

    pub(super) fn show(&self, view: View) {
        *self.view.lock() = view;
    }

    pub fn view(&self) -> View {
        self.view.lock().clone()
    }

    /// The sink takes no more events and closes its files.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.is_cancelled()
    }

    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }
}
