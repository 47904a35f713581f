//! Puts a time limit on every call, because a frozen daemon makes the HDFS client wait for ever.

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;

use super::{Error, Kind, Result, Safety, Stat, Stats, Store, Writer, Writing};
use crate::limits::{LONGEST_CALL, back_off};

/// What a kind of store implements: single calls, which may hang. [`Timed`] makes a [`Store`] of it.
#[async_trait]
pub trait Backend: Send + Sync {
    async fn create(&self, path: &str) -> Result<Box<dyn Writer>>;
    async fn append(&self, path: &str) -> Result<Box<dyn Writer>>;
    async fn stat(&self, path: &str) -> Result<Option<Stat>>;
    async fn list(&self, dir: &str) -> Result<Vec<Stat>>;
    async fn read(&self, path: &str, offset: u64, len: usize) -> Result<Bytes>;
    /// One step of [`Store::fence`]. True once the file is closed.
    async fn recover_lease(&self, path: &str) -> Result<bool>;
    async fn writing(&self, path: &str) -> Result<Writing>;
    async fn truncate(&self, _path: &str, _len: u64) -> Result<bool> {
        Ok(false)
    }
    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()>;
    async fn delete(&self, path: &str) -> Result<()>;
    /// How many stalls it may take to find a server that answers.
    fn servers(&self) -> usize {
        1
    }
    /// A call that began at `_started` got no answer in time.
    fn stalled(&self, _started: tokio::time::Instant) {}
    /// What the operator should check after a timeout. `on_data` is set if the call moved a file's bytes.
    async fn suspect(&self, on_data: bool) -> &'static str;
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Create,
    Append,
    Stat,
    List,
    Read,
    RecoverLease,
    Truncate,
    Rename,
    Delete,
    Write,
    Sync,
    Close,
}

#[derive(Clone)]
pub struct Timed(Arc<Shared>);

struct Shared {
    store: Arc<dyn Backend>,
    limit: Duration,
    /// Recent timeouts of each call. They stretch its limit, so that no setting is too short to make progress.
    strikes: [AtomicU32; Call::Close as usize + 1],
    stats: Arc<Stats>,
}

impl Timed {
    pub fn new(store: Arc<dyn Backend>, limit: Duration, stats: Arc<Stats>) -> Self {
        Self(Arc::new(Shared { store, limit, strikes: Default::default(), stats }))
    }

    async fn call<T>(&self, call: Call, future: impl Future<Output = Result<T>>) -> Result<T> {
        let shared = &*self.0;
        let strikes = shared.strikes[call as usize].load(Relaxed);
        let limit = shared.limit.saturating_mul(1 << strikes).min(LONGEST_CALL);
        if !matches!(call, Call::Write) {
            shared.stats.calls.add(1);
        }
        let on_data = matches!(call, Call::Write | Call::Sync | Call::Close | Call::Read);
        let kind = if on_data { Kind::File } else { Kind::Store };
        let started = tokio::time::Instant::now();
        // The client unwraps in places that a daemon's answer can reach.
        match tokio::time::timeout(limit, AssertUnwindSafe(future).catch_unwind()).await {
            Ok(Ok(result)) => {
                if strikes > 0 && started.elapsed() < limit / 4 {
                    shared.strikes[call as usize].store(strikes - 1, Relaxed);
                }
                result
            }
            Ok(Err(_)) => {
                shared.store.stalled(started);
                Err(Error::in_doubt(kind, format!("the HDFS client broke down in {call:?}; a new one takes over")))
            }
            Err(_) => {
                shared.stats.timeouts.add(1);
                shared.strikes[call as usize].store(strikes + u32::from(limit < LONGEST_CALL), Relaxed);
                if !on_data {
                    shared.store.stalled(started);
                }
                let suspect = shared.store.suspect(on_data).await;
                Err(Error::in_doubt(kind, format!("{call:?} got no answer in {limit:?}. Check {suspect}")))
            }
        }
    }

    /// For a call that changes nothing. It is put to each NameNode in turn, as a command has no later try.
    async fn ask<T, F: Future<Output = Result<T>>>(&self, call: Call, question: impl Fn() -> F) -> Result<T> {
        for _ in 1..self.0.store.servers() {
            match self.call(call, question()).await {
                Err(error) if error.kind == Kind::Store && error.in_doubt => {}
                answer => return answer,
            }
        }
        self.call(call, question()).await
    }

    /// Whether a clone or a writer exists.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    fn wrap(&self, writer: Box<dyn Writer>) -> Box<dyn Writer> {
        Box::new(TimedWriter { writer, timed: self.clone() })
    }
}

#[async_trait]
impl Store for Timed {
    async fn create(&self, path: &str) -> Result<Box<dyn Writer>> {
        Ok(self.wrap(self.call(Call::Create, self.0.store.create(path)).await?))
    }

    async fn append(&self, path: &str) -> Result<Box<dyn Writer>> {
        Ok(self.wrap(self.call(Call::Append, self.0.store.append(path)).await?))
    }

    async fn stat(&self, path: &str) -> Result<Option<Stat>> {
        self.ask(Call::Stat, || self.0.store.stat(path)).await
    }

    async fn list(&self, dir: &str) -> Result<Vec<Stat>> {
        self.ask(Call::List, || self.0.store.list(dir)).await
    }

    async fn read(&self, path: &str, offset: u64, len: usize) -> Result<Bytes> {
        self.call(Call::Read, self.0.store.read(path, offset, len)).await
    }

    async fn fence(&self, path: &str) -> Result<()> {
        for tries in 2..18 {
            if self.call(Call::RecoverLease, self.0.store.recover_lease(path)).await? {
                return Ok(());
            }
            tokio::time::sleep(back_off(tries)).await;
        }
        Err(Error::refused(
            Kind::File,
            format!("it is still held by its last writer. Check {}", self.0.store.suspect(true).await),
        ))
    }

    async fn writing(&self, path: &str) -> Result<Writing> {
        self.call(Call::Append, self.0.store.writing(path)).await
    }

    async fn truncate(&self, path: &str, len: u64) -> Result<bool> {
        self.call(Call::Truncate, self.0.store.truncate(path, len)).await
    }

    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()> {
        self.call(Call::Rename, self.0.store.rename(from, to, overwrite)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.call(Call::Delete, self.0.store.delete(path)).await
    }
}

struct TimedWriter {
    writer: Box<dyn Writer>,
    timed: Timed,
}

#[async_trait]
impl Writer for TimedWriter {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.timed.call(Call::Write, self.writer.write(bytes)).await
    }

    fn safety(&self) -> Safety {
        self.writer.safety()
    }

    async fn sync(&mut self) -> Result<()> {
        self.timed.call(Call::Sync, self.writer.sync()).await
    }

    async fn close(&mut self) -> Result<()> {
        self.timed.call(Call::Close, self.writer.close()).await
    }
}
