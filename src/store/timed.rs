//! The calls to a store. Each has a time limit, because a frozen daemon makes the HDFS client wait for ever.

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;

use super::address::Address;
use super::backend::Stats;
use super::error::{Error, Kind, Result};
use super::file::{Object, Safety, Stat, Version, Writer, Writing};
use super::{Backend, BackendWrites, FileBackend, ObjectBackend};
use crate::base::limits::{LONGEST_CALL, back_off};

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
    DeleteTree,
    Trial,
    Put,
    BeginUpload,
    PutPart,
    CompleteUpload,
    AbortUpload,
    Write,
    Sync,
    Close,
}

/// One store. `contract.rs` tests what the methods guarantee, and the fakes of the simulation do no more than that.
///
/// Any call may fail. After an error that is [`Error::in_doubt`], it may have taken effect, or may do so at any later time.
/// What a call has changed is seen by every call that begins after its success.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    backend: Arc<dyn Backend>,
    limit: Duration,
    /// Recent timeouts of each call. They stretch its limit, so that no setting is too short to make progress.
    strikes: [AtomicU32; Call::Close as usize + 1],
    stats: Arc<Stats>,
}

impl Store {
    pub fn new(backend: Arc<dyn Backend>, limit: Duration, stats: Arc<Stats>) -> Self {
        Self(Arc::new(Shared { backend, limit, strikes: Default::default(), stats }))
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
                shared.backend.stalled(started);
                Err(Error::in_doubt(kind, format!("the store's client broke down in {call:?}")))
            }
            Err(_) => {
                shared.stats.timeouts.add(1);
                shared.strikes[call as usize].store(strikes + u32::from(limit < LONGEST_CALL), Relaxed);
                if !on_data {
                    shared.backend.stalled(started);
                }
                let suspect = shared.backend.suspect(on_data).await;
                Err(Error::in_doubt(kind, format!("{call:?} got no answer in {limit:?}. Check {suspect}")))
            }
        }
    }

    /// Makes a call that changes nothing. It is put to each NameNode in turn, as a command has no later try.
    async fn ask<T, F: Future<Output = Result<T>>>(&self, call: Call, question: impl Fn() -> F) -> Result<T> {
        for _ in 1..self.0.backend.servers() {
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
        Box::new(TimedWriter { writer, store: self.clone() })
    }
}

impl Store {
    /// `None` if there is no such file or directory. A directory may cease to exist with its last file.
    pub async fn stat(&self, path: &str) -> Result<Option<Stat>> {
        self.ask(Call::Stat, || self.0.backend.stat(path)).await
    }

    /// Every file and directory directly in `dir`, in any order. [`Kind::Missing`] if there is no such directory.
    pub async fn list(&self, dir: &str) -> Result<Vec<Stat>> {
        self.ask(Call::List, || self.0.backend.list(dir)).await
    }

    /// At most `len` bytes, and fewer only at the end of the file. An open file may seem to end before its synced bytes do.
    /// [`Kind::Missing`] if there is no such file.
    pub async fn read(&self, path: &str, offset: u64, len: usize) -> Result<Bytes> {
        self.call(Call::Read, self.0.backend.read(path, offset, len)).await
    }

    /// Deletes a file, durably. It succeeds also if there is none.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.call(Call::Delete, self.0.backend.delete(path)).await
    }

    /// Why two callers of [`Self::create_once`] could both create a file in this directory. `None` if they cannot. It tries
    /// that on hidden files, which it deletes.
    pub async fn why_two_can_create(&self, dir: &str) -> Result<Option<&'static str>> {
        self.call(Call::Trial, self.0.backend.why_two_can_create(dir)).await
    }

    pub fn writes(&self) -> Writes {
        match self.0.backend.clone().writes() {
            BackendWrites::Files(backend) => Writes::Files(Files { store: self.clone(), backend }),
            BackendWrites::Objects(backend) => Writes::Objects(Objects { store: self.clone(), backend }),
        }
    }
}

/// Writing to a file system, where a file grows under one name and can then be given another.
pub struct Files {
    store: Store,
    backend: Arc<dyn FileBackend>,
}

impl Files {
    /// Creates a file and its parents. It never overwrites, and fails with [`Kind::Exists`] or [`Kind::Leased`] instead.
    pub async fn create(&self, path: &str) -> Result<Box<dyn Writer>> {
        Ok(self.store.wrap(self.store.call(Call::Create, self.backend.create(path)).await?))
    }

    /// Goes on at the end of a closed file. Only a store that can [`Self::truncate`] has it.
    pub async fn append(&self, path: &str) -> Result<Box<dyn Writer>> {
        Ok(self.store.wrap(self.store.call(Call::Append, self.backend.append(path)).await?))
    }

    /// Takes the file from its writer. Returns once it is closed and its length is final. It then has all that was synced,
    /// and any part of the rest, which need not be on disk. [`Kind::Missing`] if there is no such file.
    pub async fn fence(&self, path: &str) -> Result<()> {
        for tries in 2..18 {
            if self.store.call(Call::RecoverLease, self.backend.recover_lease(path)).await? {
                return Ok(());
            }
            tokio::time::sleep(back_off(tries)).await;
        }
        Err(Error::refused(
            Kind::File,
            format!("it is still held by its last writer. Check {}", self.store.0.backend.suspect(true).await),
        ))
    }

    /// Finds out whether someone else still writes the file.
    pub async fn writing(&self, path: &str) -> Result<Writing> {
        self.store.call(Call::Append, self.backend.writing(path)).await
    }

    /// Shortens a closed file, on disk. False if the store cannot do that, and has changed nothing.
    pub async fn truncate(&self, path: &str, len: u64) -> Result<bool> {
        self.store.call(Call::Truncate, self.backend.truncate(path, len)).await
    }

    /// Renames a file or a directory, durably and in one step. A file may be open. [`Kind::Missing`] if there is no `from`,
    /// or no directory for `to`. Without `overwrite`, [`Kind::Exists`] if there is a `to`; if both hold, the error is either.
    pub async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()> {
        self.store.call(Call::Rename, self.backend.rename(from, to, overwrite)).await?;
        if overwrite && self.is_doubled(to).await? {
            let message = format!(
                "{to} could not be replaced, and exists twice now: a Router spreads its directory over several name \
                 services. A data file is repaired at the next try. A partition.stateDir must be on a mount with one \
                 destination"
            );
            return Err(Error::refused(Kind::File, message));
        }
        Ok(())
    }

    pub(super) async fn delete_tree(&self, dir: &str) -> Result<()> {
        self.store.call(Call::DeleteTree, self.backend.delete_tree(dir)).await
    }

    /// It succeeds too if the directory is not there, or is not empty and so stays.
    pub async fn delete_if_empty(&self, dir: &str) -> Result<()> {
        self.store.call(Call::Delete, self.backend.delete_if_empty(dir)).await
    }

    /// Moves a directory to the user's trash, in one step. False if the store has no trash, and has changed nothing.
    pub async fn trash(&self, dir: &str) -> Result<bool> {
        self.store.call(Call::Rename, self.backend.trash(dir)).await
    }

    /// Whether several files have this path. A read or a rename then takes any one of them, and a delete takes all.
    ///
    /// A Router of HDFS renames only within one of a mount's destinations, so a rename over a file can leave both.
    pub async fn is_doubled(&self, path: &str) -> Result<bool> {
        self.store.ask(Call::Stat, || self.backend.is_doubled(path)).await
    }
}

/// Writing to an object store, where an object appears whole or not at all, and keeps its name.
pub struct Objects {
    store: Store,
    backend: Arc<dyn ObjectBackend>,
}

impl Objects {
    /// Looks an object up, whatever its storage class. A `None` may come from a proxy: see [`Self::find`].
    pub async fn head(&self, path: &str) -> Result<Option<Object>> {
        self.store.call(Call::Stat, self.backend.head(path)).await
    }

    /// Writes a small object. It fails with [`Kind::Exists`] unless the path has the version `replaces`, or with
    /// `None`, is free. So a call that arrives late cannot undo a newer one. It may undo a delete: MinIO takes a free
    /// path for one of any version.
    pub async fn put(&self, path: &str, content: Bytes, replaces: Option<&Version>) -> Result<()> {
        self.store.call(Call::Put, self.backend.put(path, content, replaces)).await
    }

    /// Returns the upload's id. No reader sees it until it is completed.
    pub async fn begin_upload(&self, path: &str) -> Result<String> {
        self.store.call(Call::BeginUpload, self.backend.begin_upload(path)).await
    }

    /// Returns the part's tag. All parts but the last must have the same size.
    pub async fn put_part(&self, path: &str, upload: &str, index: usize, content: Vec<Bytes>) -> Result<String> {
        self.store.call(Call::PutPart, self.backend.put_part(path, upload, index, content)).await
    }

    /// Makes the object appear, in place of any other of that name. Success does not prove that the object is there.
    /// [`Kind::Missing`] means that the upload has ended before, in one way or the other, or has lost a part.
    pub async fn complete(&self, path: &str, upload: &str, parts: &[String]) -> Result<()> {
        self.store.call(Call::CompleteUpload, self.backend.complete(path, upload, parts)).await
    }

    /// Ends an upload, so that no later completion takes effect. It succeeds also if the upload has ended before, and
    /// leaves its object alone.
    pub async fn abort(&self, path: &str, upload: &str) -> Result<()> {
        self.store.call(Call::AbortUpload, self.backend.abort(path, upload)).await
    }

    /// The same as [`Self::head`], but only the store's own word counts as a `None`. The answer to a HEAD has no body,
    /// and a proxy may have made it up.
    pub async fn find(&self, path: &str) -> Result<Option<Object>> {
        if let Some(object) = self.head(path).await? {
            return Ok(Some(object));
        }
        match self.store.read(path, 0, 1).await {
            Err(error) if error.kind == Kind::Missing => Ok(None),
            Err(error) => Err(error),
            Ok(_) => self.head(path).await?.map(Some).ok_or(Error::refused(Kind::File, "it comes and goes")),
        }
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.store.delete(path).await
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Whether an object may be written there. It leaves none.
    pub async fn probe(&self, path: &str) -> Result<()> {
        self.head(path).await?;
        self.abort(path, &self.begin_upload(path).await?).await
    }
}

struct TimedWriter {
    writer: Box<dyn Writer>,
    store: Store,
}

#[async_trait]
impl Writer for TimedWriter {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.store.call(Call::Write, self.writer.write(bytes)).await
    }

    fn safety(&self) -> Safety {
        self.writer.safety()
    }

    fn renamed(&mut self, path: &str) {
        self.writer.renamed(path);
    }

    fn syncs_at_close(&self) -> bool {
        self.writer.syncs_at_close()
    }

    async fn sync(&mut self) -> Result<()> {
        self.store.call(Call::Sync, self.writer.sync()).await
    }

    async fn close(&mut self) -> Result<()> {
        self.store.call(Call::Close, self.writer.close()).await
    }
}

pub enum Writes {
    Files(Files),
    Objects(Objects),
}

pub trait Stores: Send + Sync {
    /// Does no I/O: a store connects at its first call.
    fn get(&self, address: &Address) -> Arc<Store>;
    fn stats(&self) -> &Stats;
}
