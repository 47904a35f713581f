//! The file system, as narrow as the TAILDIR source needs it. The simulation passes a fake.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rustix::buffer::spare_capacity;
use serde::{Deserialize, Serialize};

pub use super::watch::{Changes, Watcher};

/// All methods block.
pub trait Files: Send + Sync {
    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>>;
    /// It follows symbolic links, and so does [`Self::open`].
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn open(&self, path: &Path) -> io::Result<Box<dyn OpenFile>>;
    /// Gives a small file a new content, in one step.
    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()>;
    /// `None` if changes can be found only by looking.
    fn watcher(&self) -> Option<Arc<dyn Watcher>>;
}

pub trait OpenFile: Send + Sync {
    fn stat(&self) -> io::Result<Stat>;
    /// Returns fewer bytes only at the end of the file.
    fn read(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>>;
    /// Lets the disk begin the work of [`Self::sync`], so that many files share the wait.
    fn begin_sync(&self) {}
    fn sync(&self) -> io::Result<()>;
}

pub struct Entry {
    pub path: PathBuf,
    pub is_directory: bool,
    pub is_link: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stat {
    pub id: FileId,
    pub len: u64,
    pub modified_ms: i64,
    /// It is no directory, pipe or device.
    pub is_regular: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId {
    /// A device may get another number at the next boot.
    pub device: u64,
    /// A new file often gets the inode of a deleted one.
    pub inode: u64,
    /// When the file was created, in nanoseconds. Some file systems do not tell.
    pub born_ns: Option<i64>,
}

impl Stat {
    /// When the file was created, or else some later time.
    pub fn appeared_ms(&self) -> i64 {
        self.id.born_ns.map_or(self.modified_ms, |born_ns| born_ns / 1_000_000)
    }

    /// The latest time that `modified_ms` may stand for. Some programs copy only the whole seconds to an archive.
    pub fn latest_modified_ms(&self) -> i64 {
        if self.modified_ms % 1000 == 0 { self.modified_ms.saturating_add(999) } else { self.modified_ms }
    }
}

impl From<fs::Metadata> for Stat {
    fn from(file: fs::Metadata) -> Self {
        let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let born_ns = born.and_then(|since| since.as_nanos().try_into().ok()).filter(|born_ns| *born_ns > 0);
        Self {
            id: FileId { device: file.dev(), inode: file.ino(), born_ns },
            len: file.len(),
            modified_ms: file.mtime().saturating_mul(1000).saturating_add(file.mtime_nsec() / 1_000_000),
            is_regular: file.is_file(),
        }
    }
}

/// The name under which [`Files::replace`] writes the new content.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.new", path.file_name().unwrap_or_default().to_string_lossy()))
}

pub struct RealFiles;

impl Files for RealFiles {
    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            // An entry without a type has just been removed.
            let Ok(kind) = entry.file_type() else { continue };
            entries.push(Entry { path: entry.path(), is_directory: kind.is_dir(), is_link: kind.is_symlink() });
        }
        Ok(entries)
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        Ok(fs::metadata(path)?.into())
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn OpenFile>> {
        // Without the flag, the call would hang if a pipe had just taken the file's name.
        Ok(Box::new(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?))
    }

    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let draft = draft_of(path);
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.sync_data()?;
        fs::rename(draft, path)
    }

    fn watcher(&self) -> Option<Arc<dyn Watcher>> {
        super::watch::inotify()
    }
}

impl OpenFile for File {
    fn stat(&self) -> io::Result<Stat> {
        Ok(self.metadata()?.into())
    }

    fn read(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let position = offset + bytes.len() as u64;
            if rustix::io::retry_on_intr(|| rustix::io::pread(&*self, spare_capacity(&mut bytes), position))? == 0 {
                break;
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    fn begin_sync(&self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::sync_file_range(self.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }

    fn sync(&self) -> io::Result<()> {
        match self.sync_data() {
            // Such a file system is read-only, or has no disk.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EROFS | libc::ENOSYS)) => Ok(()),
            result => result,
        }
    }
}
