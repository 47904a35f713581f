//! Looks after a channel's files for all its sinks: gives out counters, and finishes what no sink writes any more.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::cure;
use crate::journal::ledger::{FileEntry, FileId, Stage};
use crate::journal::{Channel, Hold};
use crate::store::{self, Address, Kind, Store, Writer, join_path};

/// A stored counter that is further ahead than this came from a wrong clock.
const DAY_MS: i64 = 86_400_000;
/// With this many failing cures in a directory, they stand in for its probe, which would only add one more.
const MAX_TROUBLES: usize = 32;
/// Files that take no more events and are not finished, on top of the open ones.
pub(super) const MAX_CLOSING: usize = 256;

pub struct Keeper {
    pub channel: Arc<Channel>,
    /// The last counter, by a hash of the stem. No in-use name comes twice, so a late call cannot hit a newer file.
    counters: Mutex<Vec<i64>>,
    /// What the last run left, until sinks have picked what they append to.
    inherited: Mutex<Vec<Unfinished>>,
    /// By cluster: the credentials of the running sinks, which may be newer than those in the ledger.
    addresses: Mutex<BTreeMap<Option<String>, Vec<Address>>>,
    cures: TaskTracker,
    /// For cures that only rename or delete, and apart from them for those that may wait for a lease.
    pub(super) renames: Semaphore,
    pub(super) cuts: Semaphore,
    /// Bytes that cuts by copy have in memory.
    pub(super) copying: Semaphore,
    /// The directory and the last error of each cure that is failing.
    pub(super) troubles: Mutex<BTreeMap<FileId, (String, store::Error)>>,
    /// Idle sinks queue here, so that they take records in turn.
    turn: tokio::sync::Mutex<()>,
}

/// A file of the ledger that nobody is writing.
pub(super) struct Unfinished {
    pub id: FileId,
    pub hold: Option<Arc<Hold>>,
}

impl Keeper {
    pub fn new(channel: Arc<Channel>) -> Arc<Self> {
        let now = channel.env.now_ms();
        let (counter, files) = channel.amend(|ledger| {
            ledger.counter = if ledger.counter > now + DAY_MS { 0 } else { ledger.counter };
            (ledger.counter, ledger.files.iter().map(|(id, file)| (*id, file.period_end)).collect::<Vec<_>>())
        });
        let unfinished =
            |(id, end): (FileId, Option<i64>)| Unfinished { id, hold: end.map(|end| Arc::new(channel.hold(end))) };
        Arc::new(Self {
            inherited: Mutex::new(files.into_iter().map(unfinished).collect()),
            channel,
            counters: Mutex::new(vec![counter; 4096]),
            addresses: Mutex::default(),
            cures: TaskTracker::new(),
            renames: Semaphore::new(64),
            cuts: Semaphore::new(64),
            copying: Semaphore::new(4 * store::COPY_BYTES as usize),
            troubles: Mutex::default(),
            turn: Default::default(),
        })
    }

    /// To be called once the sinks have started, with their stores.
    pub fn settle(self: &Arc<Self>, stores: impl Iterator<Item = Address>) {
        let mut addresses = BTreeMap::<_, Vec<_>>::new();
        stores.for_each(|address| addresses.entry(address.cluster.clone()).or_default().push(address));
        *self.addresses.lock() = addresses;
        let inherited = std::mem::take(&mut *self.inherited.lock());
        if !inherited.is_empty() {
            tracing::info!(
                channel = self.channel.name,
                files = inherited.len(),
                "finishing the files that the last run left open"
            );
        }
        inherited.into_iter().for_each(|file| self.cure(file));
    }

    /// The files of the last run that a sink of this description can append to.
    pub(super) fn claim(&self, description: &str) -> Vec<Unfinished> {
        self.inherited.lock().extract_if(.., |file| self.can_reopen(file.id, description)).collect()
    }

    pub(super) fn can_reopen(&self, id: FileId, description: &str) -> bool {
        self.entry(id).is_some_and(|file| {
            file.stage == Stage::Open && file.safe_len > 0 && file.reopen.as_deref() == Some(description)
        })
    }

    pub(super) fn cure(self: &Arc<Self>, file: Unfinished) {
        self.channel.spawn(cure::run(self.clone(), file, self.cures.token()));
    }

    /// Files that are being cured or renamed.
    pub fn curing(&self) -> usize {
        self.cures.len()
    }

    /// Whether no more files may be begun until some are finished.
    pub(super) fn is_swamped(&self) -> bool {
        self.curing() >= self.channel.env.sizes.open_files + MAX_CLOSING
    }

    /// Why a file cannot be finished for now.
    pub fn trouble(&self, id: FileId) -> Option<String> {
        self.troubles.lock().get(&id).map(|(_, error)| error.message.clone())
    }

    pub(super) async fn readable(&self) {
        let _turn = self.turn.lock().await;
        self.channel.readable().await;
    }

    /// The counter after `previous`, or else one from the clock.
    pub(super) fn next_counter(&self, stem: &str, previous: Option<i64>) -> i64 {
        let mut counters = self.counters.lock();
        let slot = crc32fast::hash(stem.as_bytes()) as usize % counters.len();
        let counter = previous.unwrap_or_else(|| self.channel.env.now_ms()).max(counters[slot]) + 1;
        counters[slot] = counter;
        self.channel.amend(|ledger| ledger.counter = ledger.counter.max(counter));
        counter
    }

    pub(super) fn enter(&self, entry: FileEntry) -> FileId {
        self.channel.amend(|ledger| {
            ledger.last_file += 1;
            ledger.files.insert(ledger.last_file, entry);
            ledger.last_file
        })
    }

    pub(super) fn entry(&self, id: FileId) -> Option<FileEntry> {
        self.channel.ledger(|ledger| ledger.files.get(&id).cloned())
    }

    pub(super) fn edit(&self, id: FileId, change: impl FnOnce(&mut FileEntry)) {
        self.channel.amend(|ledger| ledger.files.get_mut(&id).map(change));
    }

    pub(super) fn forget(&self, id: FileId) {
        self.channel.amend(|ledger| ledger.files.remove(&id));
    }

    pub(super) fn store(&self, address: &Address) -> Arc<dyn Store> {
        let addresses = self.addresses.lock();
        let running = addresses.get(&address.cluster).map_or(&[][..], Vec::as_slice);
        let same_user = running.iter().find(|other| other.proxy_user == address.proxy_user);
        self.channel.env.stores.get(same_user.filter(|_| !running.contains(address)).unwrap_or(address))
    }

    /// Creates a file that is in the ledger. After an error it is still there only if the file may exist.
    pub(super) async fn create(&self, id: FileId, store: &dyn Store, path: &str) -> store::Result<Box<dyn Writer>> {
        self.channel.save().await;
        let mut error = match store.create(path).await {
            Ok(writer) => {
                self.edit(id, |file| file.stage = Stage::Open);
                return Ok(writer);
            }
            Err(error) => error,
        };
        if !error.in_doubt {
            self.forget(id);
        }
        if matches!(error.kind, Kind::Exists | Kind::Leased | Kind::Missing) {
            // HDFS gives the same answer when a file stands where a directory is needed.
            error.kind = if store.stat(path).await?.is_some() { Kind::File } else { Kind::Directory };
        }
        Err(error)
    }

    /// Enters a hidden file that is never more than deleted.
    pub(super) fn enter_scratch(&self, address: &Address, directory: &str, purpose: &str) -> (FileId, String) {
        let name = format!(".millpond-{}.{}.{purpose}", self.next_counter(directory, None), self.channel.id);
        let path = join_path(directory, &name);
        (self.enter(FileEntry::new(address.clone(), path.clone(), self.channel.env.now_ms())), path)
    }

    /// Finds out whether a directory takes a file. It needs a byte, as a space quota is checked only for a block.
    pub(super) async fn probe(self: &Arc<Self>, address: &Address, directory: &str) -> store::Result<()> {
        if let Some((_, error)) =
            self.troubles.lock().values().filter(|(place, _)| place == directory).nth(MAX_TROUBLES)
        {
            return Err(error.clone());
        }
        let (store, (id, path)) = (self.store(address), self.enter_scratch(address, directory, "probe"));
        let result = async {
            let mut writer = self.create(id, &*store, &path).await?;
            writer.write(Bytes::from_static(b"\n")).await?;
            writer.close().await?;
            store.delete(&path).await.map(|()| self.forget(id))
        };
        result.await.inspect_err(|_| self.cure(Unfinished { id, hold: None }))
    }
}
