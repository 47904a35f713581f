//! A file system with logs. It reuses inodes at once, and a power loss takes away what was not synced.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use flate2::write::GzEncoder;
use parking_lot::Mutex;

use super::{Process, World};
use crate::source::tail::files::{Entry, FileId, Files, OpenFile, Stat, Watcher};

#[derive(Default)]
pub struct Logs {
    pub names: BTreeMap<PathBuf, Arc<Mutex<Log>>>,
    /// An inode is in use for as long as its file has a name or is open.
    inodes: Vec<Weak<Mutex<Log>>>,
    /// It changes at each boot.
    device: u64,
    births: i64,
    /// How often a directory has been listed.
    pub listings: usize,
    /// Is run before each call of a collector, so that the files change between any two of its calls.
    pub meddle: Option<Meddling>,
}

type Meddling = Box<dyn FnMut(&mut Logs) + Send>;

pub struct Log {
    pub bytes: Vec<u8>,
    pub synced_len: usize,
    pub modified_ms: i64,
    inode: u64,
    born_ns: i64,
}

/// One line for each number.
pub fn lines_of(numbers: impl IntoIterator<Item = usize>) -> Vec<u8> {
    numbers.into_iter().flat_map(|number| format!("{number:020}\n").into_bytes()).collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

impl Logs {
    pub fn create(&mut self, path: &Path, bytes: Vec<u8>, now_ms: i64) -> Arc<Mutex<Log>> {
        self.names.remove(path);
        let index = self.inodes.iter().position(|log| log.strong_count() == 0).unwrap_or_else(|| {
            self.inodes.push(Weak::new());
            self.inodes.len() - 1
        });
        self.births += 1;
        let born_ns = now_ms * 1_000_000 + self.births % 1_000_000;
        let log = Arc::new(Mutex::new(Log {
            synced_len: bytes.len(),
            bytes,
            modified_ms: now_ms,
            inode: index as u64 + 1,
            born_ns,
        }));
        self.inodes[index] = Arc::downgrade(&log);
        self.names.insert(path.to_owned(), log.clone());
        log
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.names.remove(from).and_then(|log| self.names.insert(to.to_owned(), log));
    }

    /// Returns the lines that are lost. Each file keeps whole lines.
    pub fn lose_power(&mut self, world: &World) -> Vec<u8> {
        self.device += 1;
        let mut lost = Vec::new();
        for log in self.names.values() {
            let log = &mut *log.lock();
            let cut = log.synced_len + world.below(log.bytes.len() - log.synced_len + 1);
            let kept = log.bytes[..cut].iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            lost.extend(log.bytes.drain(kept..));
            log.synced_len = kept;
        }
        lost
    }
}

#[derive(Clone)]
pub struct FakeFiles {
    pub logs: Arc<Mutex<Logs>>,
    pub process: Arc<Process>,
}

struct FakeFile {
    files: FakeFiles,
    log: Arc<Mutex<Log>>,
}

impl FakeFiles {
    fn call(&self) -> io::Result<parking_lot::MutexGuard<'_, Logs>> {
        if !self.process.alive() {
            return Err(io::Error::other("the process is dead"));
        }
        let mut logs = self.logs.lock();
        if let Some(mut meddle) = logs.meddle.take() {
            meddle(&mut logs);
            logs.meddle = Some(meddle);
        }
        Ok(logs)
    }

    fn file(&self, path: &Path) -> io::Result<FakeFile> {
        let log = self.call()?.names.get(path).ok_or(io::ErrorKind::NotFound)?.clone();
        Ok(FakeFile { files: self.clone(), log })
    }
}

impl Files for FakeFiles {
    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        let mut logs = self.call()?;
        logs.listings += 1;
        let entry = |path: &PathBuf| {
            let own = directory.join(path.strip_prefix(directory).ok()?.components().next()?);
            Some((own.clone(), own != *path))
        };
        let entries = BTreeMap::from_iter(logs.names.keys().filter_map(entry));
        Ok(entries.into_iter().map(|(path, is_directory)| Entry { path, is_directory, is_link: false }).collect())
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.file(path)?.stat()
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn OpenFile>> {
        Ok(Box::new(self.file(path)?))
    }

    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        self.call()?.create(path, [content, b"\n"].concat(), self.process.world.now_ms());
        Ok(())
    }

    fn watcher(&self) -> Option<Arc<dyn Watcher>> {
        None
    }
}

impl OpenFile for FakeFile {
    fn stat(&self) -> io::Result<Stat> {
        let device = self.files.call()?.device;
        let log = self.log.lock();
        let id = FileId { device, inode: log.inode, born_ns: Some(log.born_ns) };
        Ok(Stat { id, len: log.bytes.len() as u64, modified_ms: log.modified_ms, is_regular: true })
    }

    fn read(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        drop(self.files.call()?);
        Ok(self.log.lock().bytes.iter().skip(offset as usize).take(len).copied().collect())
    }

    fn sync(&self) -> io::Result<()> {
        drop(self.files.call()?);
        let log = &mut *self.log.lock();
        if !self.files.process.world.has(super::Breakage::LogIsNotSynced) {
            log.synced_len = log.bytes.len();
        }
        Ok(())
    }
}
