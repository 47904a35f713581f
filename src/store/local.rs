//! The store behind `file:` paths.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::fs::{CWD, RenameFlags};
use tokio::sync::Semaphore;

use super::error::{Error, Kind, Result};
use super::file::{Safety, Stat, Writer, Writing};
use super::{Backend, BackendWrites, FileBackend};
use crate::base::disk::{create_dirs, sync_parent};
use crate::base::limits::LOCAL_CALLS;

static CALLS: Semaphore = Semaphore::const_new(LOCAL_CALLS);

pub struct Local {
    pub umask: u32,
    pub file_mode: u32,
}

async fn run<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    let permit = CALLS.acquire().await;
    let work = move || {
        let _permit = permit;
        work()
    };
    let result = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(io::Error::other(error)));
    result.map_err(|error| {
        let (kind, remedy) = match error.kind() {
            ErrorKind::AlreadyExists => (Kind::Exists, ""),
            ErrorKind::NotFound => (Kind::Missing, ""),
            ErrorKind::WouldBlock => (Kind::Leased, ""),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                (Kind::Directory, ". Let the collector's user write to the directory")
            }
            ErrorKind::NotADirectory | ErrorKind::InvalidFilename => {
                (Kind::Directory, ". A file has the name of this directory, or of one above it. Move that file away")
            }
            ErrorKind::QuotaExceeded | ErrorKind::StorageFull => (Kind::Directory, ". Free some space"),
            _ if error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error()) => {
                (Kind::Directory, ". Fix the link")
            }
            _ => return Error::in_doubt(Kind::File, format!("{error}. Check the disk")),
        };
        Error::refused(kind, format!("{error}{remedy}"))
    })
}

/// Runs `work` on a path, off the async threads.
async fn on<T: Send + 'static>(path: &str, work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static) -> Result<T> {
    let path = path.to_owned();
    run(move || work(Path::new(&path))).await
}

fn stat(path: &Path) -> io::Result<Option<Stat>> {
    match fs::metadata(path) {
        Ok(found) => Ok(Some(Stat {
            path: path.to_string_lossy().into_owned(),
            len: found.len(),
            is_dir: found.is_dir(),
            mode: Some(found.mode() & 0o777),
            modified_ms: found.mtime().saturating_mul(1000).saturating_add(found.mtime_nsec() / 1_000_000),
        })),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The lock stands in for HDFS's lease: it shows `millpond recover` that the writer is alive.
fn writer(file: File) -> io::Result<Box<dyn Writer>> {
    match file.try_lock() {
        Err(fs::TryLockError::WouldBlock) => Err(ErrorKind::WouldBlock.into()),
        _ => Ok(Box::new(LocalWriter(Arc::new(file)))),
    }
}

#[async_trait]
impl Backend for Local {
    async fn stat(&self, path: &str) -> Result<Option<Stat>> {
        on(path, stat).await
    }

    async fn list(&self, dir: &str) -> Result<Vec<Stat>> {
        on(dir, |dir| {
            let mut found = Vec::new();
            for entry in fs::read_dir(dir)? {
                let entry = entry?;
                // A link to a directory could lead a walk in circles.
                let linked = entry.file_type()?.is_symlink();
                found.extend(stat(&entry.path())?.filter(|stat| !(linked && stat.is_dir)));
            }
            Ok(found)
        })
        .await
    }

    async fn read(&self, path: &str, offset: u64, len: usize) -> Result<Bytes> {
        on(path, move |path| {
            let mut file = File::open(path)?;
            let mut bytes = Vec::new();
            file.seek(io::SeekFrom::Start(offset))?;
            file.take(len as u64).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        })
        .await
    }

    async fn suspect(&self, _on_data: bool) -> &'static str {
        "the disk or the mount"
    }

    async fn delete(&self, path: &str) -> Result<()> {
        match on(path, |path| sync_names_after(fs::remove_file(path), path)).await {
            Err(error) if error.kind == Kind::Missing => Ok(()),
            result => result,
        }
    }

    fn writes(self: Arc<Self>) -> BackendWrites {
        BackendWrites::Files(self)
    }

    async fn why_two_can_create(&self, dir: &str) -> Result<Option<&'static str>> {
        on(dir, |dir| {
            let trial = dir.join(format!(".millpond-trial-{:016x}", fastrand::u64(..)));
            let renamed = trial.with_extension("renamed");
            File::create_new(&trial)?;
            match rustix::fs::renameat_with(CWD, &trial, CWD, &renamed, RenameFlags::NOREPLACE) {
                Ok(()) => fs::remove_file(renamed).map(|()| None),
                Err(error) => {
                    fs::remove_file(trial)?;
                    let why = "its file system, such as NFS, has no rename that refuses to overwrite";
                    if error == rustix::io::Errno::INVAL { Ok(Some(why)) } else { Err(error.into()) }
                }
            }
        })
        .await
    }
}

/// False while a write that was given up on still holds the file's lock, and so may still lengthen the file.
fn has_no_writer(file: &File) -> bool {
    !matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))
}

/// Syncs the directory after a rename or a delete, and returns that call's result.
///
/// A file that is missing may have been renamed or deleted by a process that was killed before its own sync. The caller
/// takes that for done, so it must be on disk too.
fn sync_names_after(change: io::Result<()>, path: &Path) -> io::Result<()> {
    if change.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::NotFound) {
        sync_parent(path)?;
    }
    change
}

#[async_trait]
impl FileBackend for Local {
    async fn create(&self, path: &str) -> Result<Box<dyn Writer>> {
        let allowed = !self.umask;
        let file_mode = self.file_mode;
        let file = on(path, move |path| {
            path.parent().map_or(Ok(()), |dir| create_dirs(dir, 0o777 & allowed)).map_err(|error| {
                match error.kind() {
                    ErrorKind::AlreadyExists | ErrorKind::NotFound => ErrorKind::NotADirectory.into(),
                    _ => error,
                }
            })?;
            OpenOptions::new().write(true).create_new(true).mode(file_mode & allowed).open(path)
        })
        .await?;
        let made = on(path, |path| sync_parent(path).and_then(|()| writer(file))).await;
        made.map_err(|error| Error { in_doubt: true, ..error })
    }

    async fn append(&self, path: &str) -> Result<Box<dyn Writer>> {
        on(path, |path| writer(OpenOptions::new().append(true).open(path)?)).await
    }

    async fn recover_lease(&self, path: &str) -> Result<bool> {
        on(path, |path| {
            let file = File::open(path)?;
            if !has_no_writer(&file) {
                return Ok(false);
            }
            // A process that was killed while it truncated the file has left a length that is not on disk.
            file.sync_data()?;
            Ok(true)
        })
        .await
    }

    async fn writing(&self, path: &str) -> Result<Writing> {
        let is_locked = on(path, |path| Ok(!has_no_writer(&File::open(path)?))).await?;
        let open = is_locked || on(path, crate::base::host::has_open).await?;
        Ok(if open { Writing::Leased { writer: None } } else { Writing::Closed })
    }

    async fn truncate(&self, path: &str, len: u64) -> Result<bool> {
        on(path, move |path| {
            let file = OpenOptions::new().write(true).open(path)?;
            file.set_len(len)?;
            file.sync_data().map(|()| true)
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()> {
        let from = from.to_owned();
        on(to, move |to| {
            let flags = if overwrite { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
            let renamed = match rustix::fs::renameat_with(CWD, &from, CWD, to, flags) {
                // NFS has no rename that refuses to overwrite.
                Err(rustix::io::Errno::INVAL) if to.try_exists()? => Err(ErrorKind::AlreadyExists.into()),
                Err(rustix::io::Errno::INVAL) => fs::rename(&from, to),
                result => result.map_err(io::Error::from),
            };
            let from = Path::new(&from);
            let renamed = sync_names_after(renamed, to);
            if from.parent() == to.parent() { renamed } else { sync_names_after(renamed, from) }
        })
        .await
    }

    async fn delete_tree(&self, dir: &str) -> Result<()> {
        match on(dir, |dir| sync_names_after(fs::remove_dir_all(dir), dir)).await {
            Err(error) if error.kind == Kind::Missing => Ok(()),
            result => result,
        }
    }

    async fn delete_if_empty(&self, dir: &str) -> Result<()> {
        on(dir, |dir| match fs::remove_dir(dir) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => Ok(()),
            result => result,
        })
        .await
    }
}

struct LocalWriter(Arc<File>);

#[async_trait]
impl Writer for LocalWriter {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        let file = self.0.clone();
        run(move || (&*file).write_all(&bytes)).await
    }

    fn safety(&self) -> Safety {
        Safety::BySync
    }

    async fn sync(&mut self) -> Result<()> {
        let file = self.0.clone();
        run(move || file.sync_data()).await
    }

    async fn close(&mut self) -> Result<()> {
        self.sync().await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn calls_that_hang_leave_threads_for_the_rest() {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(LOCAL_CALLS + 1)
            .enable_time()
            .build()
            .unwrap();
        let mount = Arc::new(parking_lot::RwLock::new(()));
        let _hung = mount.write();
        runtime.block_on(async {
            for mount in vec![mount.clone(); 2 * LOCAL_CALLS] {
                // Each is given up on at once, as after its time limit.
                let call = run(move || {
                    drop(mount.read());
                    Ok(())
                });
                assert!(tokio::task::unconstrained(call).now_or_never().is_none());
            }
            assert!(tokio::time::timeout(Duration::from_secs(60), tokio::task::spawn_blocking(|| ())).await.is_ok());
        });
    }
}
