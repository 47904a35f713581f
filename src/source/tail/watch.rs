//! Hears from the kernel which files have changed. That only saves time: a source finds all changes by looking, too.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The kernel queues this many events by default. A busy writer must not keep one call reading for ever.
const EVENTS_AT_ONCE: usize = 16_384;

#[derive(Default)]
pub struct Changes {
    pub written: Vec<PathBuf>,
    /// These paths have been created, renamed or deleted, or have other permissions.
    pub renamed: Vec<PathBuf>,
    /// Some changes are missing from the lists.
    pub is_incomplete: bool,
}

#[async_trait::async_trait]
pub trait Watcher: Send + Sync {
    /// Watches the files of a directory, or the file behind a symbolic link. Returns false if it cannot.
    fn watch(&self, path: &Path) -> bool;
    /// Returns when [`Self::take`] may have something.
    async fn changed(&self);
    fn take(&self) -> Changes;
}

struct Inotify {
    descriptor: AsyncFd<OwnedFd>,
    /// The path of each watch.
    paths: Mutex<HashMap<i32, PathBuf>>,
}

pub fn inotify() -> Option<Arc<dyn Watcher>> {
    let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(std::io::Error::from);
    // SAFETY: an `OwnedFd` stays open, and stays the same, until it is dropped.
    let register = |descriptor| Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?);
    match descriptor.and_then(register) {
        Ok(descriptor) => Some(Arc::new(Inotify { descriptor, paths: Mutex::default() })),
        Err(error) => {
            tracing::warn!(
                "new lines are found only after a second or more, as inotify fails: {error}. Raise fs.inotify.max_user_instances"
            );
            None
        }
    }
}

#[async_trait::async_trait]
impl Watcher for Inotify {
    fn watch(&self, path: &Path) -> bool {
        let flags =
            WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let watch = inotify::add_watch(&self.descriptor, path, flags | WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF);
        watch.map(|watch| self.paths.lock().insert(watch, path.to_owned())).is_ok()
    }

    async fn changed(&self) {
        match self.descriptor.readable().await {
            Ok(mut readiness) => readiness.clear_ready(),
            Err(_) => std::future::pending().await,
        }
    }

    fn take(&self) -> Changes {
        let mut paths = self.paths.lock();
        let mut changes = Changes { is_incomplete: true, ..Changes::default() };
        let mut written = HashMap::<i32, HashSet<OsString>>::new();
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.descriptor, &mut buffer);
        for _ in 0..EVENTS_AT_ONCE {
            let Ok(event) = reader.next() else {
                changes.is_incomplete = false;
                break;
            };
            let name = OsStr::from_bytes(event.file_name().map_or(b"", |name| name.to_bytes()));
            let Some(watched) = paths.get(&event.wd()) else {
                if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                    break;
                }
                continue;
            };
            let path = || if name.is_empty() { watched.clone() } else { watched.join(name) };
            if event.events().contains(ReadFlags::IGNORED) {
                changes.renamed.extend(paths.remove(&event.wd()));
            } else if !event.events().contains(ReadFlags::MODIFY) {
                changes.renamed.push(path());
            } else if let names = written.entry(event.wd()).or_default()
                && !names.contains(name)
            {
                names.insert(name.to_owned());
                changes.written.push(path());
            }
        }
        changes
    }
}
