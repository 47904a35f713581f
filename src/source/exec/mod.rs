//! The `exec` source, whose events are the lines that a command prints.
//!
//! The command's output is not read while its last lines wait for room, so the command waits, and nothing is dropped.

mod process;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::intake::Intake;
use super::interface::{Problem, ProblemKind, Reading, Source};
use super::splitting::{Framing, Piece, Splitter};
use crate::base::env::{Env, shown_output};
use crate::base::event::BatchBuilder;
use crate::base::limits::{KIB, LATELY, LINES_AT_ONCE, LONGEST_LINE};
use process::Process;

/// How long a command that is told to end may take, before it is killed.
const GRACE: Duration = Duration::from_secs(2);
/// How much of the end of the command's standard error is kept, and the longest line of it that is logged.
const ERROR_BYTES: usize = 8 * KIB;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The program and its arguments.
    pub words: Vec<String>,
    /// The pause before a command that has ended is run again. `None` runs it once.
    pub restart_after: Option<Duration>,
    pub logs_errors: bool,
}

impl std::fmt::Display for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the output of {}", self.words[0])
    }
}

pub struct ExecSource {
    shared: Arc<Shared>,
    tasks: TaskTracker,
}

struct Shared {
    env: Env,
    settings: Settings,
    intake: Arc<Intake>,
    stop: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_running: bool,
    /// Set if the last run has failed.
    failure: Option<Failed>,
}

struct Failed {
    why: Failure,
    at_ms: i64,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("cannot be run: {0}")]
    Io(#[from] std::io::Error),
    #[error("has failed with {status}: {last_words}")]
    Status { status: std::process::ExitStatus, last_words: String },
}

impl ExecSource {
    pub fn new(env: &Env, settings: Settings, intake: Arc<Intake>) -> Self {
        let shared =
            Shared { env: env.clone(), settings, intake, stop: CancellationToken::new(), state: Mutex::default() };
        Self { shared: Arc::new(shared), tasks: TaskTracker::new() }
    }
}

impl Shared {
    async fn run(&self) {
        loop {
            self.state.lock().is_running = true;
            let failure = self.run_once().await.err().filter(|_| !self.stop.is_cancelled());
            match &failure {
                Some(why) => tracing::error!(source = self.intake.name, "the command {why}"),
                None => tracing::debug!(source = self.intake.name, "the command has ended"),
            }
            let failure = failure.map(|why| Failed { why, at_ms: self.env.now_ms() });
            *self.state.lock() = State { is_running: false, failure };
            let Some(pause) = self.settings.restart_after else { return };
            if self.stop.run_until_cancelled(sleep(pause)).await.is_none() {
                return;
            }
        }
    }

    async fn run_once(&self) -> Result<(), Failure> {
        let (mut process, pipes) = Process::start(&self.settings.words)?;
        let output_has_ended = CancellationToken::new();
        let has_ended = CancellationToken::new();
        let take_output = async {
            self.take_output(pipes.output, &has_ended).await;
            output_has_ended.cancel();
        };
        let supervise = async {
            // Children of the command may go on printing after its own end.
            let end = async { tokio::join!(output_has_ended.cancelled(), process.wait()) };
            if self.stop.run_until_cancelled(end).await.is_none() {
                process.ask_to_end();
                let _ = timeout(GRACE, output_has_ended.cancelled()).await;
            }
            process.kill();
            let status = process.wait().await;
            has_ended.cancel();
            status
        };
        let ((), status, last_words) = tokio::join!(take_output, supervise, self.take_errors(pipes.errors, &has_ended));
        let status = status?;
        if status.success() { Ok(()) } else { Err(Failure::Status { status, last_words }) }
    }

    async fn take_output(&self, mut output: impl AsyncRead + Unpin, has_ended: &CancellationToken) {
        let mut splitter = Splitter::new(Framing::AnyLineEnd, LONGEST_LINE);
        let mut bytes = Vec::with_capacity(LINES_AT_ONCE);
        loop {
            let has_more = read_next(&mut output, &mut bytes, has_ended).await;
            let mut batch = BatchBuilder::default();
            let mut add = |piece: Piece| {
                self.intake.note_cut_lines(piece.is_cut.into());
                batch.push_body(piece.bytes);
            };
            splitter.feed(&bytes, &mut add);
            if !has_more {
                splitter.finish(&mut add);
            }
            if batch.count > 0 {
                self.intake.put_only_copy(batch.finish(), &self.stop).await;
            }
            if !has_more {
                return;
            }
        }
    }

    /// Returns the end of what the command has written there.
    async fn take_errors(&self, mut errors: impl AsyncRead + Unpin, has_ended: &CancellationToken) -> String {
        let mut splitter = Splitter::new(Framing::AnyLineEnd, ERROR_BYTES);
        let mut log =
            |line: Piece| tracing::info!(source = self.intake.name, "standard error: {}", shown_output(line.bytes));
        let mut bytes = Vec::with_capacity(ERROR_BYTES);
        let mut last_words = Vec::new();
        while read_next(&mut errors, &mut bytes, has_ended).await {
            if self.settings.logs_errors {
                splitter.feed(&bytes, &mut log);
            }
            last_words.extend_from_slice(&bytes);
            last_words.drain(..last_words.len().saturating_sub(ERROR_BYTES));
        }
        splitter.finish(&mut log);
        shown_output(&last_words)
    }
}

/// Replaces `bytes` with the next ones from the pipe, and returns false at its end. A process that has left the
/// command's group may keep the pipe open for ever, so a short silence after the command's end is an end too.
async fn read_next(pipe: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>, has_ended: &CancellationToken) -> bool {
    bytes.clear();
    let silence = async {
        has_ended.cancelled().await;
        sleep(Duration::from_millis(100)).await;
    };
    tokio::select! {
        biased;
        read = pipe.read_buf(bytes) => matches!(read, Ok(1..)),
        () = silence => false,
    }
}

#[async_trait::async_trait]
impl Source for ExecSource {
    async fn start(&self) {
        tracing::info!(source = self.shared.intake.name, "reading {}", self.shared.settings);
        let shared = self.shared.clone();
        shared.state.lock().is_running = true;
        self.shared.env.spawn(self.tasks.track_future(async move { shared.run().await }));
    }

    async fn stop(&self) {
        self.shared.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn obstacle(&self) -> Option<String> {
        self.shared.stop.is_cancelled().then(|| "it is stopping".to_owned())
    }

    fn reading(&self) -> Option<Reading> {
        let Shared { env, settings, state, .. } = &*self.shared;
        let state = state.lock();
        let mut reading = Reading { what: settings.to_string(), ..Reading::default() };
        let is_current =
            |failed: &&Failed| !state.is_running || env.now_ms() - failed.at_ms < LATELY.as_millis() as i64 / 10;
        if let Some(Failed { why, .. }) = state.failure.as_ref().filter(is_current) {
            let remedy =
                if settings.restart_after.is_some() { "Correct it" } else { "Correct it, and restart Millpond" };
            reading.problems.push(Problem::new(ProblemKind::CommandFails, format!("its command {why}. {remedy}")));
        } else if !state.is_running && settings.restart_after.is_none() {
            let remedy = "Restart Millpond. To run the command again by itself, set restart = true";
            reading.problems.push(Problem::new(
                ProblemKind::CommandEnded,
                format!("its command has ended, so it gets no more events. {remedy}"),
            ));
        }
        Some(reading)
    }
}
