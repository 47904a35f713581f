//! The reject log: events that can never be written, in a file beside the journal.

use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use roaring::RoaringTreemap;

use super::ledger::RejectChange;
use super::reject_lines::{Line, Lines, Part, Reject, writer};
use crate::disk::{Directory, Disk, DiskFile};

pub const REJECT_FILE: &str = "rejects.jsonl";

/// The events of the last retry, and how many of them were rejected again.
#[derive(Default)]
pub struct RetryWatch {
    pub numbers: RoaringTreemap,
    pub came_back: u64,
}

/// Its methods block, but for `bytes`.
///
/// A change goes from [`Self::begin`] to [`Self::end`], with the ledger saved after the one and before the other.
/// Meanwhile the file has a second name, so that a change that a crash broke off is resolved even if an operator has
/// renamed the file since.
pub struct RejectLog {
    disk: Arc<dyn Disk>,
    directory: Arc<dyn Directory>,
    path: PathBuf,
    link: PathBuf,
    bytes: AtomicU64,
}

impl RejectLog {
    pub fn new(disk: Arc<dyn Disk>, directory: Arc<dyn Directory>, dir: &Path) -> Self {
        Self { disk, directory, path: dir.join(REJECT_FILE), link: dir.join("changing.link"), bytes: AtomicU64::new(0) }
    }

    /// As of the last look.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Returns the file's length.
    pub fn look(&self) -> io::Result<u64> {
        let len = match self.disk.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            file => file?.size()?,
        };
        self.bytes.store(len, Relaxed);
        Ok(len)
    }

    /// Returns the file, which it makes if need be.
    pub fn begin(&self) -> io::Result<Arc<dyn DiskFile>> {
        self.end()?;
        self.disk.create(&self.path)?;
        match self.disk.link(&self.path, &self.link) {
            // A file system without hard links must still take rejects.
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => {}
            result => result?,
        }
        self.directory.sync()?;
        self.changing()
    }

    pub fn end(&self) -> io::Result<()> {
        match self.disk.remove(&self.link) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => self.look().map(drop),
        }
    }

    fn changing(&self) -> io::Result<Arc<dyn DiskFile>> {
        match self.disk.open(&self.link) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.disk.create(&self.path),
            found => found.and_then(|_| self.disk.create(&self.link)),
        }
    }

    /// False, and nothing is written, if the file has been moved away since it had the length `len`.
    pub fn append(&self, len: u64, rejects: &[Reject]) -> io::Result<bool> {
        match self.disk.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            Ok(file) if file.size()? != len => return Ok(false),
            file => drop(file?),
        }
        let file = self.changing()?;
        let write = || {
            let mut out = writer(&*file, len);
            for reject in rejects {
                serde_json::to_writer(&mut out, reject)?;
                out.write_all(b"\n")?;
            }
            out.flush()
        };
        write().inspect_err(|_| drop(file.truncate(len)))?;
        file.sync().map(|()| true)
    }

    /// Takes out of the file what the change says does not count. It can be repeated.
    pub fn resolve(&self, change: &RejectChange) -> io::Result<()> {
        let file = self.changing()?;
        let size = file.size()?;
        match change {
            RejectChange::Append { len } => file.truncate(size.min(*len))?,
            RejectChange::Retry { lines, .. } => {
                for line in lines.iter().filter(|line| line.end <= size) {
                    let mut out = writer(&*file, line.start);
                    io::copy(&mut io::repeat(b' ').take(line.end - line.start - 1), &mut out)?;
                    out.write_all(b"\n")?;
                    out.flush()?;
                }
            }
        }
        file.sync()
    }

    /// Replaces the file by one without blanks and without the lines that `unwanted` picks, and returns their number.
    /// It needs space only for the lines that stay. No change may be under way.
    pub fn rewrite(&self, unwanted: impl Fn(&Line) -> bool) -> io::Result<u64> {
        let draft = self.path.with_extension("draft");
        let removed = self.write_draft(&draft, unwanted).inspect_err(|_| drop(self.disk.remove(&draft)))?;
        self.directory.sync()?;
        self.look().map(|_| removed)
    }

    fn write_draft(&self, draft: &Path, unwanted: impl Fn(&Line) -> bool) -> io::Result<u64> {
        let file = match self.disk.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
            file => file?,
        };
        let (size, copy) = (file.size()?, self.disk.create(draft)?);
        copy.truncate(0)?;
        let (mut lines, mut out, mut removed) = (Lines::new(&*file, 0..size), writer(&*copy, 0), 0);
        while let Some(line) = lines.read()? {
            if unwanted(&line) {
                removed += 1;
            } else {
                io::copy(&mut Part { file: &*file, bytes: line.bytes }, &mut out)?;
            }
        }
        out.flush()?;
        copy.sync()?;
        if self.look()? != size {
            return Err(io::Error::other("someone else has changed it meanwhile"));
        }
        self.disk.rename(draft, &self.path)?;
        if copy.size()? == 0 {
            self.disk.remove(&self.path)?;
        }
        Ok(removed)
    }
}
