//! What every kind of source offers to the pipeline.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const NAMED_PROBLEMS: usize = 20;

/// A source gets batches from outside, hands each to its [`Intake`], and acknowledges only those that the intake has taken.
///
/// A source is started once and stopped once. A reload that changes its settings makes a new source.
#[async_trait::async_trait]
pub trait Source: Send + Sync {
    /// Returns after the first try to listen or to connect. If that has failed, the source keeps trying in the background.
    async fn start(&self);
    /// Returns once every batch that it has begun is answered.
    async fn stop(&self);
    /// Why it gets no batches.
    fn obstacle(&self) -> Option<String>;
    /// The address that the source listens on.
    fn address(&self) -> Option<SocketAddr> {
        None
    }
    fn senders(&self) -> Vec<SenderStatus> {
        Vec::new()
    }
    /// The state of a source that reads files or a command.
    fn reading(&self) -> Option<Reading> {
        None
    }
    /// Why it does not use its certificate's files as they are now.
    fn certificate_fault(&self) -> Option<String> {
        None
    }
    /// How long ago the source had last read all that there was to read. It is zero for a source to which senders push.
    fn behind(&self) -> Duration {
        Duration::ZERO
    }
    fn kafka(&self) -> Option<super::kafka::View> {
        None
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reading {
    pub what: String,
    /// The files that the source follows, or that wait for it. `None` for a command.
    pub files: Option<u64>,
    pub unread_bytes: u64,
    /// The first few files whose last line has no LF yet, and so is not taken.
    pub files_with_unfinished_lines: Vec<String>,
    /// The first few things that need a person.
    pub problems: Vec<Problem>,
    /// How many more there are.
    pub further_problems: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub text: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    CommandEnded,
    CommandFails,
    DirectoryFails,
    FileSetAside,
    LinesLost,
    PositionFile,
    TooManyFiles,
}

impl Reading {
    pub fn set_problems(&mut self, mut problems: impl Iterator<Item = Problem>) {
        self.problems = problems.by_ref().take(NAMED_PROBLEMS).collect();
        self.further_problems = problems.count() as u64;
    }
}

impl Problem {
    pub fn leaves_lines_unread(&self) -> bool {
        matches!(self.kind, ProblemKind::FileSetAside | ProblemKind::DirectoryFails | ProblemKind::TooManyFiles)
    }

    pub fn new(kind: ProblemKind, text: String) -> Self {
        Self { kind, text }
    }
}

#[derive(Serialize, Deserialize)]
pub struct SenderStatus {
    pub peer: SocketAddr,
    pub events: u64,
    pub last_ms: Option<i64>,
    pub is_millpond: bool,
    /// Set while it is slow to send the rest of a frame.
    pub slow: Option<SlowFrame>,
}

#[derive(Serialize, Deserialize)]
pub struct SlowFrame {
    pub bytes: u64,
    pub waited_ms: u64,
}
