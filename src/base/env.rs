//! What the pipeline takes from its own machine: clock, tasks, programs and disk. The simulation passes fakes.

use std::collections::BTreeMap;
use std::future::Future;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;

use super::budget::{Budget, Charge};
use super::disk::{Disk, RealDisk};
use super::limits::Sizes;

/// The process's surroundings. Deadlines use tokio's monotonic clock; wall time is for paths and timestamps.
pub trait Machine: Send + Sync {
    fn now_ms(&self) -> i64;
    fn random(&self) -> u64;
    /// The time that all threads of the process have spent on a core.
    fn cpu_time(&self) -> Duration;
    fn spawn(&self, task: BoxFuture<'static, ()>);
    /// Runs work that blocks or computes for long, away from the threads that serve senders.
    fn offload(&self, work: Box<dyn FnOnce() + Send>);
    /// Runs work that blocks on this thread, and moves the thread's other tasks away. The work then starts sooner than
    /// with `offload`, and the calling task does nothing else meanwhile.
    fn block(&self, work: Box<dyn FnOnce() + Send>) {
        self.offload(work);
    }
    /// Runs a program without a shell, and kills it if the future is dropped.
    fn run(&self, command: Command) -> BoxFuture<'static, Result<(), RunError>>;
    /// Ends the process, because going on could break a promise.
    fn halt(&self, why: &str);
}

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    /// The program and its arguments.
    pub words: Vec<String>,
    pub variables: BTreeMap<&'static str, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{status}: {last_words}")]
    Failed { status: ExitStatus, last_words: String },
}

#[derive(Clone)]
pub struct Env {
    pub machine: Arc<dyn Machine>,
    pub disk: Arc<dyn Disk>,
    pub sizes: Sizes,
    /// The buffers above [`Sizes::large_record`]. Its limit is 0, so whoever is about to make such a buffer waits until
    /// all others are gone. Otherwise each channel would hold its own copies of a large event, and an event that was
    /// acknowledged could exhaust the memory again at every start. `channels_read_large_records_one_at_a_time` and the
    /// soak with events of 60 MiB test that.
    pub large_buffers: Arc<Budget>,
}

impl Env {
    pub fn real(sizes: Sizes) -> Self {
        Self { machine: Arc::new(RealMachine), disk: Arc::new(RealDisk), sizes, large_buffers: Budget::new(0) }
    }

    /// Waits until no large buffer is in memory. The result keeps others from making one.
    pub async fn room_for_large_buffer(&self) -> Charge {
        self.large_buffers.acquire(self.sizes.large_record).await
    }

    pub fn now_ms(&self) -> i64 {
        self.machine.now_ms()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.machine.spawn(Box::pin(task));
    }

    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, result) = oneshot::channel();
        self.machine.offload(Box::new(move || drop(done.send(work()))));
        result_of_work(result).await
    }

    /// See [`Machine::block`].
    pub async fn block<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, result) = oneshot::channel();
        self.machine.block(Box::new(move || drop(done.send(work()))));
        result_of_work(result).await
    }
}

async fn result_of_work<T>(result: oneshot::Receiver<T>) -> T {
    match result.await {
        Ok(value) => value,
        // Work is dropped unfinished only while the process ends.
        Err(_) => std::future::pending().await,
    }
}

/// A running program's process group. A script that is given up on must not leave its children behind.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.map(|leader| kill_process_group(leader, Signal::KILL));
    }
}

/// How much of the end of a program's standard error is kept.
const OUTPUT_BYTES: usize = 64 * crate::base::limits::KIB;
const SHOWN_CHARS: usize = 400;

/// The secrets go first, as the cut may take away the name by which one is known.
pub fn shown_output(output: &[u8]) -> String {
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value)));
    let text = crate::base::secrets::hide_in_output(String::from_utf8_lossy(output).trim(), variables);
    text.chars().skip(text.chars().count().saturating_sub(SHOWN_CHARS)).collect()
}

/// Ends the process after a panic. A pipeline with a dead task would hold events for ever, and a restart loses nothing.
pub fn halt_on_bug() -> ! {
    tracing::error!("stopping because of the bug above. No acknowledged event is lost: start Millpond again");
    crate::base::log::flush();
    exit(1)
}

/// Ends the process without the exit handlers of C libraries. Those of OpenSSL and Kerberos free memory that the threads
/// of Kafka's client may still use, and the process would crash in place of its exit.
pub fn exit(status: u8) -> ! {
    let _ = io::Write::flush(&mut io::stdout());
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(status.into()) }
}

pub struct RealMachine;

impl Machine for RealMachine {
    fn now_ms(&self) -> i64 {
        chrono::Utc::now().timestamp_millis()
    }

    fn random(&self) -> u64 {
        uuid::Uuid::new_v4().as_u64_pair().1
    }

    fn cpu_time(&self) -> Duration {
        rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap_or_default()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(async move {
            if futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(task)).await.is_err() {
                halt_on_bug();
            }
        });
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(move || {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
                halt_on_bug();
            }
        });
    }

    fn block(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::block_in_place(work);
    }

    fn run(&self, command: Command) -> BoxFuture<'static, Result<(), RunError>> {
        Box::pin(async move {
            let (program, arguments) = command.words.split_first().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
            let mut child = tokio::process::Command::new(program);
            child
                .args(arguments)
                .envs(command.variables)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::piped());
            let mut child = child.process_group(0).kill_on_drop(true).spawn()?;
            let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
            let mut errors = child.stderr.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
            let mut last_words = Vec::new();
            let status = loop {
                tokio::select! {
                    biased;
                    Ok(1..) = errors.read_buf(&mut last_words) => drop(last_words.drain(..last_words.len().saturating_sub(OUTPUT_BYTES))),
                    status = child.wait() => break status?,
                }
            };
            group.0 = None;
            if status.success() {
                Ok(())
            } else {
                Err(RunError::Failed { status, last_words: shown_output(&last_words) })
            }
        })
    }

    fn halt(&self, why: &str) {
        tracing::error!("{why}");
        crate::base::log::flush();
        exit(1);
    }
}
