//! The steps on the disk that change one reject file.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::RejectFile;
use super::lines::{Lines, Part, writer};
use crate::base::disk::{Directory, Disk, DiskFile};

/// A change that has begun. After a crash it is undone or completed.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Whatever the file holds past `len` does not count.
    Append { len: u64 },
    /// These lines are being removed, and do not count any more.
    Remove { lines: Vec<Range<u64>> },
}

/// One reject file on the disk. All methods but `bytes` block.
///
/// A change goes from [`Self::begin`] to [`Self::end`], with the ledger saved after the one and before the other.
/// Meanwhile the file has a second name, so that a change that a crash broke off is resolved even if an operator has
/// renamed the file since.
pub struct RejectLog {
    pub file: RejectFile,
    /// This lock allows one change at a time.
    pub changing: tokio::sync::Mutex<()>,
    disk: Arc<dyn Disk>,
    directory: Arc<dyn Directory>,
    path: PathBuf,
    link: PathBuf,
    bytes: AtomicU64,
}

impl RejectLog {
    pub fn new(file: RejectFile, disk: Arc<dyn Disk>, directory: Arc<dyn Directory>, dir: &Path) -> Self {
        Self {
            file,
            changing: Default::default(),
            disk,
            directory,
            path: dir.join(file.name()),
            link: dir.join(file.link_name()),
            bytes: AtomicU64::new(0),
        }
    }

    /// The size of the file at the last look.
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

    /// Appends lines of `file` to another file of the journal's directory, and syncs that.
    pub fn copy_lines(&self, file: &dyn DiskFile, lines: &[Range<u64>], name: &str) -> io::Result<()> {
        let copy = self.disk.create(&self.path.with_file_name(name))?;
        let mut end = copy.size()?;
        // A crash may have torn the last line of the copy.
        if end > 0 && copy.read(end - 1, 1)? != b"\n" {
            copy.write(end, &[b"\n"])?;
            end += 1;
        }
        for range in lines {
            let bytes = file.read(range.start, (range.end - range.start) as usize)?;
            copy.write(end, &[&bytes])?;
            end += bytes.len() as u64;
        }
        copy.sync()?;
        self.directory.sync()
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
        self.being_changed()
    }

    pub fn end(&self) -> io::Result<()> {
        match self.disk.remove(&self.link) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => self.look().map(drop),
        }
    }

    fn being_changed(&self) -> io::Result<Arc<dyn DiskFile>> {
        match self.disk.open(&self.link) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.disk.create(&self.path),
            found => found.and_then(|_| self.disk.create(&self.link)),
        }
    }

    /// Returns the new length. `None`, and nothing is written, if the file has been moved away since it had the length `len`.
    pub fn append(&self, len: u64, write: &dyn Fn(&mut dyn Write) -> io::Result<()>) -> io::Result<Option<u64>> {
        match self.disk.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(file) if file.size()? != len => return Ok(None),
            file => drop(file?),
        }
        let file = self.being_changed()?;
        let write_all = || {
            let mut out = writer(&*file, len);
            // An editor may have left the last line without its line feed.
            if len > 0 && file.read(len - 1, 1)? != b"\n" {
                out.write_all(b"\n")?;
            }
            write(&mut out)?;
            out.flush()
        };
        write_all().inspect_err(|_| drop(file.truncate(len)))?;
        file.sync()?;
        file.size().map(Some)
    }

    /// Takes out of the file what the change says does not count. It can be repeated, and needs no free space.
    pub fn resolve(&self, change: &Change) -> io::Result<()> {
        let file = self.being_changed()?;
        let size = file.size()?;
        match change {
            Change::Append { len } => file.truncate(size.min(*len))?,
            Change::Remove { lines } => {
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

    /// Replaces the file by one without blanks. It needs space only for the lines that stay. No change may be under way.
    pub fn rewrite(&self) -> io::Result<()> {
        let draft = self.path.with_extension("draft");
        self.write_draft(&draft).inspect_err(|_| drop(self.disk.remove(&draft)))?;
        self.directory.sync()?;
        self.look().map(drop)
    }

    fn write_draft(&self, draft: &Path) -> io::Result<()> {
        let file = match self.disk.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let size = file.size()?;
        let copy = self.disk.create(draft)?;
        copy.truncate(0)?;
        let mut lines = Lines::new(&*file, 0..size);
        let mut out = writer(&*copy, 0);
        let mut run = 0..0;
        while let Some(line) = lines.skip()? {
            if line.start != run.end {
                io::copy(&mut Part { file: &*file, bytes: run }, &mut out)?;
                run = line.clone();
            }
            run.end = line.end;
        }
        io::copy(&mut Part { file: &*file, bytes: run }, &mut out)?;
        out.flush()?;
        copy.sync()?;
        if self.look()? != size {
            return Err(io::Error::other("someone else has changed it meanwhile"));
        }
        self.disk.rename(draft, &self.path)?;
        if copy.size()? == 0 {
            self.disk.remove(&self.path)?;
        }
        Ok(())
    }
}
