//! The ledger: which events are not yet delivered, and which files are not yet finished.
//!
//! Its types are stored as they are declared here, so any change to them is a new format version.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use crate::disk::{Disk, DiskFile, PAGE};
use crate::store::Address;

const MAGIC: &[u8; 8] = b"MPledgr1";
const HEADER_LEN: usize = 24;
pub const COPIES: [&str; 2] = ["ledger.a", "ledger.b"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// Every event from this number on is undelivered, if the journal has it.
    pub next: u64,
    /// Events from this number on may not have been acknowledged, so a crash may take them.
    pub certain: u64,
    pub undelivered: RoaringTreemap,
    pub files: BTreeMap<FileId, FileEntry>,
    pub last_file: FileId,
    /// The highest counter in any file name so far.
    pub counter: i64,
    /// While the reject file is being appended to: its length before.
    pub rejects_len: Option<u64>,
    /// By the path that they are about.
    pub periods: BTreeMap<String, Periods>,
}

pub type FileId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileEntry {
    pub store: Address,
    /// The in-use name.
    pub path: String,
    /// `None` for a probe or a copy, which is never more than deleted.
    pub name: Option<FinalName>,
    pub stage: Stage,
    /// Up to here the file holds only events that count as delivered.
    pub safe_len: u64,
    /// What the format needs after the last unit.
    pub trailer: Vec<u8>,
    /// The sibling into which the file was last being cut.
    pub copy: Option<String>,
    pub opened_ms: i64,
    /// The events within the safe length.
    pub fill: Fill,
    /// The end of the earliest period that waits for this file.
    pub period_end: Option<i64>,
    /// For a file of late events: the directory to announce once the file is finished.
    pub announce: Option<Announcement>,
    /// Set if a sink with this format may append to the file after its cure.
    pub reopen: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// The create may have taken effect, or may yet.
    Creating,
    Open,
    /// The content is final, and the rename may have happened.
    Closed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FinalName {
    /// Everything before the counter.
    pub stem: String,
    pub counter: i64,
    pub ending: String,
}

impl FinalName {
    pub fn path(&self) -> String {
        format!("{}{}{}", self.stem, self.counter, self.ending)
    }
}

/// What the roll rules count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fill {
    pub events: u64,
    pub body_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement {
    pub track: String,
    pub directory: String,
    pub period: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub start: i64,
    pub end: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Periods {
    /// Every period that ends at or before this is complete on this collector.
    pub watermark: Option<i64>,
    /// Directories that still await their marker or command.
    pub unmarked: BTreeMap<String, Period>,
    /// Periods before this have been put in `unmarked`, with events or without.
    pub listed_until: Option<i64>,
    /// The other collectors have been waiting for this one, so it need not adopt their watermark.
    pub joined: bool,
}

impl FileEntry {
    pub fn new(store: Address, path: String, opened_ms: i64) -> Self {
        Self {
            store,
            path,
            name: None,
            stage: Stage::Creating,
            safe_len: 0,
            trailer: Vec::new(),
            copy: None,
            opened_ms,
            fill: Fill::default(),
            period_end: None,
            announce: None,
            reopen: None,
        }
    }
}

impl Ledger {
    pub fn announce(&mut self, announcement: Announcement) {
        self.periods
            .entry(announcement.track)
            .or_default()
            .unmarked
            .insert(announcement.directory, announcement.period);
    }

    pub fn encode(&self, generation: u64) -> Vec<u8> {
        let mut bytes = Vec::from(MAGIC);
        bytes.put_u64_le(0);
        bytes.put_u64_le(generation);
        let mut bytes = postcard::to_extend(self, bytes).expect("every ledger type can be serialized");
        let (checksum, len) = (crc32fast::hash(&bytes[16..]), (bytes.len() - HEADER_LEN) as u32);
        let mut header = &mut bytes[8..16];
        header.put_u32_le(checksum);
        header.put_u32_le(len);
        bytes
    }

    /// Reads a journal's ledger without opening the journal for use.
    pub fn newest(disk: &dyn Disk, dir: &Path) -> Option<Self> {
        let copies = COPIES.iter().filter_map(|copy| Self::read(&*disk.open(&dir.join(copy)).ok()?));
        copies.max_by_key(|(_, generation)| *generation).map(|(ledger, _)| ledger)
    }

    /// The ledger and its generation, if the copy is whole.
    pub fn read(file: &dyn DiskFile) -> Option<(Self, u64)> {
        let header = file.read(0, HEADER_LEN).ok()?;
        let mut fields = header.strip_prefix(MAGIC)?;
        let (checksum, len, generation) = (fields.get_u32_le(), fields.get_u32_le() as usize, fields.get_u64_le());
        if (HEADER_LEN + len) as u64 > file.size().ok()? {
            return None;
        }
        let bytes = file.read(16, 8 + len).ok().filter(|bytes| crc32fast::hash(bytes) == checksum)?;
        Some((postcard::from_bytes(&bytes[8..]).ok()?, generation))
    }
}

/// The two copies on disk. They are written one after the other, so one is always whole.
pub struct Copies {
    /// The one that may be stale or damaged comes first.
    files: [Arc<dyn DiskFile>; 2],
    allocated: u64,
    pub generation: u64,
}

pub enum SaveError {
    Write(io::Error),
    Sync(io::Error),
}

impl Copies {
    /// Also returns the newest whole copy, and the names of those that are not whole.
    pub fn open(disk: &dyn Disk, dir: &Path, space: u64) -> io::Result<(Self, Option<Ledger>, Vec<&'static str>)> {
        let mut files = [disk.create(&dir.join(COPIES[0]))?, disk.create(&dir.join(COPIES[1]))?];
        let mut read = [Ledger::read(&*files[0]), Ledger::read(&*files[1])];
        let broken = COPIES.into_iter().zip(&read).filter(|(_, copy)| copy.is_none()).map(|(name, _)| name).collect();
        let generations = read.each_ref().map(|copy| copy.as_ref().map(|(_, generation)| *generation));
        if generations[0] > generations[1] {
            files.swap(0, 1);
            read.swap(0, 1);
        }
        for file in &files {
            if file.size()? < space {
                file.allocate(space)?;
            }
            // A killed process may have left the newer copy unsynced, and the other is about to be overwritten.
            file.sync()?;
        }
        let [_, newest] = read;
        let generation = newest.as_ref().map_or(0, |(_, generation)| *generation);
        Ok((Self { files, allocated: space, generation }, newest.map(|(ledger, _)| ledger), broken))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), SaveError> {
        // Grow early, while the disk is still likely to have room.
        let wanted = bytes.len() as u64 * 4;
        if wanted > self.allocated * 2 && self.files.iter().all(|file| file.allocate(wanted).is_ok()) {
            self.allocated = wanted;
        }
        // To write a part of a page, the kernel must read the rest, which a bad sector would fail for ever.
        let len = bytes.len() as u64;
        let padding = vec![0; len.next_multiple_of(PAGE).min(self.allocated).saturating_sub(len) as usize];
        for _ in 0..2 {
            self.files[0].write(0, &[bytes, &padding]).map_err(SaveError::Write)?;
            self.files[0].sync().map_err(SaveError::Sync)?;
            self.files.swap(0, 1);
        }
        Ok(())
    }
}
