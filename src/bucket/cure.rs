//! The one cure: take the lease back, cut the file to its safe length, and give it its final name.
//!
//! Each step may be repeated after a crash, and after a call whose outcome is unknown.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::keeper::{Keeper, Unfinished};
use crate::journal::ledger::{FileEntry, FileId, Stage};
use crate::store::{COPY_BYTES, Kind, Result, Store, back_off, split_path};

/// How long a create with an unknown outcome may still take effect.
const DOUBT: Duration = Duration::from_secs(600);

enum Outcome {
    Done,
    /// The file does not exist, but its create may yet arrive.
    Absent,
}

pub async fn run(keeper: Arc<Keeper>, file: Unfinished, token: TaskTrackerToken) {
    let (id, mut awaited) = (file.id, Some((file, token)));
    let (mut failures, mut absent_since) = (0, None);
    while let Some(entry) = keeper.entry(id) {
        let needs_cut = entry.safe_len > 0 && entry.stage != Stage::Closed;
        let turn = if needs_cut { &keeper.cuts } else { &keeper.renames }.acquire().await;
        let result = attempt(&keeper, id, &entry).await;
        drop(turn);
        match &result {
            Err(error) => keeper.troubles.lock().insert(id, (split_path(&entry.path).0.to_owned(), error.clone())),
            Ok(_) => keeper.troubles.lock().remove(&id),
        };
        match result {
            Ok(Outcome::Done) => {
                return keeper.channel.amend(|ledger| {
                    if let Some(announcement) =
                        ledger.files.remove(&id).filter(|file| file.safe_len > 0).and_then(|file| file.announce)
                    {
                        ledger.announce(announcement);
                    }
                });
            }
            Ok(Outcome::Absent) => {
                // It can hold no event, so neither a period nor a shutdown waits for it.
                drop(awaited.take());
                keeper.edit(id, |file| file.period_end = None);
                let waited = absent_since.get_or_insert_with(Instant::now).elapsed();
                if waited >= DOUBT {
                    return keeper.forget(id);
                }
                sleep(waited.clamp(Duration::from_secs(1), Duration::from_secs(30))).await;
            }
            Err(error) => {
                failures += 1;
                tracing::warn!(
                    file = entry.store.url(&entry.path),
                    "cannot finish a file yet, and will keep trying: {error}"
                );
                sleep(back_off(failures)).await;
            }
        }
    }
}

async fn attempt(keeper: &Arc<Keeper>, id: FileId, entry: &FileEntry) -> Result<Outcome> {
    let store = keeper.store(&entry.store);
    // What is done to the file from here on must agree with the ledger on disk.
    keeper.channel.save().await;
    if entry.safe_len == 0 {
        if entry.stage == Stage::Creating {
            if store.stat(&entry.path).await?.is_none() {
                return Ok(Outcome::Absent);
            }
            keeper.edit(id, |file| file.stage = Stage::Open);
        }
        return store.delete(&entry.path).await.map(|()| Outcome::Done);
    }
    if entry.stage != Stage::Closed {
        if !cut(keeper, id, &*store, entry).await? {
            return Ok(Outcome::Done);
        }
        keeper.edit(id, |file| file.stage = Stage::Closed);
        keeper.channel.save().await;
    }
    rename(keeper, id, &*store, entry).await?;
    // An append that was given up on can open the file again up to its rename.
    if let Some(name) = keeper.entry(id).filter(|file| file.reopen.is_some()).and_then(|file| file.name) {
        match store.fence(&name.path()).await {
            Err(error) if error.kind != Kind::Missing => return Err(error),
            _ => {}
        }
    }
    Ok(Outcome::Done)
}

/// Leaves the file closed at its safe length. False, after a report, if others have removed or shortened it.
pub async fn cut(keeper: &Arc<Keeper>, id: FileId, store: &(dyn Store + 'static), entry: &FileEntry) -> Result<bool> {
    let FileEntry { path, safe_len, trailer, .. } = entry;
    if let Some(copy) = &entry.copy {
        // An earlier rename of it may still be on its way, and must find nothing.
        store.delete(copy).await?;
    }
    let len = match store.fence(path).await {
        Ok(()) => store.stat(path).await?.map(|stat| stat.len),
        Err(error) if error.kind == Kind::Missing => None,
        Err(error) => return Err(error),
    };
    let Some(len) = len.filter(|len| len >= safe_len) else {
        let what = if len.is_some() { "shortened" } else { "moved or deleted" };
        tracing::error!(
            file = entry.store.url(path),
            events = entry.fill.events,
            "a file was {what} by someone else while in use, so its events \
            may be lost. Millpond leaves it alone from now on. Keep other jobs away from in-use files"
        );
        return Ok(false);
    };
    if trailer.is_empty() && (len == *safe_len || store.truncate(path, *safe_len).await?) {
        return Ok(true);
    }
    let _memory = keeper.copying.acquire_many(COPY_BYTES.min(*safe_len) as u32).await;
    let (copy_id, copy) = keeper.enter_scratch(&entry.store, split_path(path).0, "cut");
    keeper.edit(id, |file| file.copy = Some(copy.clone()));
    let replace = async {
        store.copy(path, 0..*safe_len, trailer, keeper.create(copy_id, store, &copy).await?).await?;
        store.rename(&copy, path, true).await
    };
    replace.await.inspect_err(|_| keeper.cure(Unfinished { id: copy_id, hold: None }))?;
    keeper.forget(copy_id);
    Ok(true)
}

async fn rename(keeper: &Keeper, id: FileId, store: &(dyn Store + 'static), entry: &FileEntry) -> Result<()> {
    let Some(mut name) = entry.name.clone().filter(|name| name.path() != entry.path) else { return Ok(()) };
    let mut step = 1;
    loop {
        let error = match store.rename(&entry.path, &name.path(), false).await {
            Err(error) if matches!(error.kind, Kind::Exists | Kind::Missing) => error,
            result => return result,
        };
        if store.stat(&entry.path).await?.is_none() {
            // An earlier try took effect, unless someone else was quicker.
            if store.stat(&name.path()).await?.is_none() {
                tracing::warn!(
                    file = entry.store.url(&name.path()),
                    "a closed file is under neither of its names; someone else has moved it"
                );
            }
            return Ok(());
        } else if error.kind == Kind::Missing {
            return Err(error);
        }
        // Growing steps, as another writer may hold a long run of names.
        name.counter += step;
        step = (step * 2).min(1 << 20);
        keeper.edit(id, |file| file.name = Some(name.clone()));
        keeper.channel.save().await;
    }
}
