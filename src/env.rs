//! What the pipeline takes from outside: clock, tasks, disk and stores. The simulation passes fakes.

use std::future::Future;
use std::process::Stdio;
use std::sync::Arc;

use futures::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;

use crate::disk::Disk;
use crate::store::Stores;

pub const MIB: usize = 1 << 20;

/// The process's surroundings. Deadlines use tokio's monotonic clock; wall time is for paths and timestamps.
pub trait Machine: Send + Sync {
    fn now_ms(&self) -> i64;
    fn random(&self) -> u64;
    fn spawn(&self, task: BoxFuture<'static, ()>);
    /// Runs work that blocks or computes for long, away from the threads that serve senders.
    fn offload(&self, work: Box<dyn FnOnce() + Send>);
    /// Runs a program without a shell, and kills it if the future is dropped.
    fn run(&self, command: Vec<String>) -> BoxFuture<'static, Result<(), String>>;
    /// Ends the process, because going on could break a promise.
    fn halt(&self, why: &str);
}

#[derive(Clone)]
pub struct Env {
    pub machine: Arc<dyn Machine>,
    pub disk: Arc<dyn Disk>,
    pub stores: Arc<dyn Stores>,
    pub sizes: Sizes,
}

/// Sizes that no key sets. The simulation shrinks them, to reach every boundary with few events.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub segment: usize,
    /// Space set aside for each copy of a ledger.
    pub ledger: usize,
    /// Records kept in memory for the sinks, for each channel.
    pub recent: usize,
    /// Bytes on their way to the stores, before the allowance for each open file.
    pub store_budget: usize,
    /// For the buffers of all open files together, on top of that.
    pub file_buffers: usize,
    pub open_files: usize,
    /// Of all sources.
    pub connections: usize,
}

impl Sizes {
    /// Neither senders nor files may take the descriptors that journals, NameNodes and the monitor need.
    pub fn for_descriptors(limit: u32) -> Self {
        let limit = limit as usize;
        let (open_files, reserve) = ((limit / 3).min(2048), (limit / 6).min(512));
        let connections = limit - open_files - reserve;
        Self {
            segment: 32 * MIB,
            ledger: 4 * MIB,
            recent: 6 * MIB,
            store_budget: 12 * MIB,
            file_buffers: 48 * MIB,
            open_files,
            connections,
        }
    }
}

impl Env {
    pub fn now_ms(&self) -> i64 {
        self.machine.now_ms()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.machine.spawn(Box::pin(task));
    }

    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, result) = oneshot::channel();
        self.machine.offload(Box::new(move || drop(done.send(work()))));
        match result.await {
            Ok(value) => value,
            // Work is dropped unfinished only while the process ends.
            Err(_) => std::future::pending().await,
        }
    }

    pub async fn halt<T>(&self, why: &str) -> T {
        self.machine.halt(why);
        std::future::pending().await
    }
}

/// A running program's process group. A script that is given up on must not leave its children behind.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.map(|leader| kill_process_group(leader, Signal::KILL));
    }
}

pub struct RealMachine;

impl RealMachine {
    /// A pipeline with a dead task would hold events for ever. A restart loses nothing.
    fn halt_on_bug() -> ! {
        tracing::error!("stopping because of the bug above. No acknowledged event is lost: start Millpond again");
        std::process::exit(1)
    }
}

impl Machine for RealMachine {
    fn now_ms(&self) -> i64 {
        chrono::Utc::now().timestamp_millis()
    }

    fn random(&self) -> u64 {
        uuid::Uuid::new_v4().as_u64_pair().1
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(async move {
            if futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(task)).await.is_err() {
                Self::halt_on_bug();
            }
        });
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(move || {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
                Self::halt_on_bug();
            }
        });
    }

    fn run(&self, command: Vec<String>) -> BoxFuture<'static, Result<(), String>> {
        Box::pin(async move {
            let (program, arguments) = command.split_first().ok_or("there is no program")?;
            let mut child = tokio::process::Command::new(program);
            child.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
            let mut child = child.process_group(0).kill_on_drop(true).spawn().map_err(|error| error.to_string())?;
            let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
            let (mut errors, mut last_words) = (child.stderr.take().ok_or("it has no standard error")?, Vec::new());
            let status = loop {
                tokio::select! {
                    biased;
                    Ok(1..) = errors.read_buf(&mut last_words) => drop(last_words.drain(..last_words.len().saturating_sub(400))),
                    status = child.wait() => break status.map_err(|error| error.to_string())?,
                }
            };
            group.0 = None;
            if status.success() {
                Ok(())
            } else {
                Err(format!("{status}: {}", String::from_utf8_lossy(&last_words).trim()))
            }
        })
    }

    fn halt(&self, why: &str) {
        tracing::error!("{why}");
        std::process::exit(1);
    }
}
