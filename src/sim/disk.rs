//! A disk that fills up, and that forgets or tears what was not synced when the power goes.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Breakage, Process, World};
use crate::base::disk::{Directory, Disk, DiskFile, Listed, PAGE};

type Names = BTreeMap<PathBuf, Arc<Mutex<Content>>>;

#[derive(Default)]
pub struct Platter {
    names: Names,
    /// The names as they were at the last sync of a directory, and after each change since.
    history: Vec<Names>,
    pub full: bool,
    /// As after the kernel has given up on a device.
    pub refuses_renames: bool,
    pub bytes_written: u64,
}

#[derive(Default)]
pub struct Content {
    pub now: Vec<u8>,
    /// A read of this byte fails, and so does a write of a part of its page. A write of all of it repairs it.
    pub bad: Option<u64>,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
}

enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Resize(len) => bytes.resize(*len, 0),
            Self::Write(offset, new) => {
                bytes.resize(bytes.len().max(offset + new.len()), 0);
                bytes[*offset..][..new.len()].copy_from_slice(new);
            }
        }
    }
}

impl Platter {
    pub fn file(&self, path: &Path) -> Option<Arc<Mutex<Content>>> {
        self.names.get(path).cloned()
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.names.keys().cloned().collect()
    }

    /// As a disk image of a machine that is switched off.
    pub fn image(&self) -> Self {
        let copy =
            |content: &Content| Content { now: content.now.clone(), synced: content.now.clone(), ..Content::default() };
        Self {
            names: self
                .names
                .iter()
                .map(|(path, content)| (path.clone(), Arc::new(copy(&content.lock()).into())))
                .collect(),
            ..Self::default()
        }
    }

    /// What an operator does, and syncs.
    pub fn put(&mut self, path: &Path, bytes: Vec<u8>) {
        self.history.clear();
        self.names.insert(
            path.to_owned(),
            Arc::new(Content { synced: bytes.clone(), now: bytes, ..Content::default() }.into()),
        );
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.history.clear();
        self.names.remove(from).and_then(|content| self.names.insert(to.to_owned(), content));
    }

    fn change_names(&mut self, change: impl FnOnce(&mut Names)) {
        self.history.push(self.names.clone());
        change(&mut self.names);
    }

    pub fn lose_power(&mut self, world: &World) {
        world.note("power lost");
        self.change_names(|_| ());
        self.names = self.history.swap_remove(world.below(self.history.len()));
        self.history.clear();
        for content in self.names.values() {
            let Content { now, synced, unsynced, .. } = &mut *content.lock();
            for change in unsynced.drain(..) {
                match (change, world.below(4)) {
                    (_, 0) => {}
                    (Change::Write(offset, bytes), 1) if !bytes.is_empty() => {
                        let cut = world.below(bytes.len());
                        let (start, part) =
                            if world.one_in(2) { (offset, &bytes[..cut]) } else { (offset + cut, &bytes[cut..]) };
                        Change::Write(start, part.to_vec()).apply(synced);
                    }
                    (change, _) => change.apply(synced),
                }
            }
            now.clone_from(synced);
        }
    }
}

/// One process's access to a platter.
#[derive(Clone)]
pub struct FakeDisk(pub Arc<Mutex<Platter>>, pub Arc<Process>);

struct FakeDirectory(FakeDisk, PathBuf);

struct FakeFile {
    disk: FakeDisk,
    content: Arc<Mutex<Content>>,
    path: PathBuf,
    /// Only with [`Breakage::LedgerIsWrittenLate`].
    held_back: Mutex<Option<Change>>,
}

impl FakeDisk {
    fn step(&self, what: &str, path: &Path) -> io::Result<()> {
        if !self.1.step() {
            return Err(io::Error::other("the process is dead"));
        }
        self.1.world.note((what, path));
        Ok(())
    }

    fn content(&self, path: &Path) -> io::Result<Arc<Mutex<Content>>> {
        self.0.lock().file(path).ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Disk for FakeDisk {
    fn lock(&self, dir: &Path) -> io::Result<Arc<dyn Directory>> {
        Ok(Arc::new(FakeDirectory(self.clone(), dir.to_owned())))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Listed>> {
        let entry = |(path, content): (&PathBuf, &Arc<Mutex<Content>>)| {
            Some(Listed {
                name: path.strip_prefix(dir).ok()?.display().to_string(),
                len: content.lock().now.len() as u64,
            })
        };
        Ok(self.0.lock().names.iter().filter_map(entry).collect())
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(FakeFile {
            disk: self.clone(),
            content: self.content(path)?,
            path: path.to_owned(),
            held_back: Mutex::default(),
        }))
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        if self.content(path).is_err() {
            self.step("disk create", path)?;
            self.0.lock().change_names(|names| drop(names.insert(path.to_owned(), Arc::default())));
        }
        self.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.step("disk rename", to)?;
        self.content(from)?;
        if self.0.lock().refuses_renames {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        self.0
            .lock()
            .change_names(|names| drop(names.remove(from).and_then(|content| names.insert(to.to_owned(), content))));
        Ok(())
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.step("disk link", to)?;
        let content = self.content(from)?;
        self.0.lock().change_names(|names| drop(names.insert(to.to_owned(), content)));
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.step("disk remove", path)?;
        self.0.lock().change_names(|names| drop(names.remove(path)));
        Ok(())
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(if self.0.lock().full { 0 } else { 1 << 40 })
    }
}

impl Directory for FakeDirectory {
    fn sync(&self) -> io::Result<()> {
        self.0.step("disk sync", &self.1).map(|()| self.0.0.lock().history.clear())
    }
}

impl FakeFile {
    fn has(&self, breakage: Breakage, name: &str) -> bool {
        self.disk.1.world.has(breakage) && self.path.to_string_lossy().contains(name)
    }

    fn change(&self, change: Change) {
        let mut content = self.content.lock();
        change.apply(&mut content.now);
        content.unsynced.push(change);
    }

    fn write_over_bad_sector(&self, written: std::ops::Range<u64>) -> io::Result<()> {
        let mut content = self.content.lock();
        let Some(start) = content.bad.map(|bad| bad / PAGE * PAGE) else { return Ok(()) };
        let end = (start + PAGE).min(content.now.len() as u64);
        if written.start <= start && end <= written.end {
            content.bad = None;
        } else if written.start < end && start < written.end {
            return Err(rustix::io::Errno::IO.into());
        }
        Ok(())
    }

    fn step(&self) -> io::Result<()> {
        if self.disk.1.step() { Ok(()) } else { Err(io::Error::other("the process is dead")) }
    }
}

impl DiskFile for FakeFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.content.lock().now.len() as u64)
    }

    fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        if self.content.lock().bad.is_some_and(|bad| (offset..offset + len as u64).contains(&bad)) {
            return Err(rustix::io::Errno::IO.into());
        }
        self.content
            .lock()
            .now
            .get(offset as usize..offset as usize + len)
            .map(<[u8]>::to_vec)
            .ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn write(&self, offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        let mut bytes = parts.concat();
        let process = &self.disk.1;
        self.write_over_bad_sector(offset..offset + bytes.len() as u64)?;
        self.disk.0.lock().bytes_written += bytes.len() as u64;
        let was_alive = process.alive();
        let full = self.disk.0.lock().full && offset + bytes.len() as u64 > self.size()?;
        let result = self.step().and(if full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) });
        if result.is_err() && !self.has(Breakage::FailedAppendIsKept, ".segment") {
            bytes.truncate(process.world.below(bytes.len().max(1)));
        }
        let mut change = was_alive.then_some(Change::Write(offset as usize, bytes));
        if self.has(Breakage::LedgerIsWrittenLate, "ledger") {
            std::mem::swap(&mut change, &mut self.held_back.lock());
        }
        if let Some(change) = change {
            self.change(change);
        }
        result
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        if self.disk.0.lock().full {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            self.truncate(len.max(self.size()?))
        }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.step().map(|()| self.change(Change::Resize(len as usize)))
    }

    fn sync(&self) -> io::Result<()> {
        self.step()?;
        if self.has(Breakage::SegmentIsNotSynced, ".segment") || self.has(Breakage::LedgerIsNotSynced, "ledger") {
            return Ok(());
        }
        let Content { synced, unsynced, .. } = &mut *self.content.lock();
        for change in unsynced.drain(..) {
            change.apply(synced);
        }
        Ok(())
    }
}
