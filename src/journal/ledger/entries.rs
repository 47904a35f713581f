//! What the ledger says of one file, and of the periods of one path.

use std::collections::BTreeMap;

use crate::store::Address;
use crate::time::Period;

pub type FileId = u64;

#[derive(Clone, Debug, PartialEq)]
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
    /// The sibling into which the file was last being copied, to truncate it.
    pub copy: Option<String>,
    pub opened_ms: i64,
    /// The events within the safe length.
    pub fill: Fill,
    /// The end of the earliest period that waits for this file.
    pub period_end: Option<i64>,
    /// For a file of late events: the directory to announce once the file is finished.
    pub announce: Option<Announcement>,
    /// Set if a sink with this format may append to the file after its recovery.
    pub reopen: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The create may have taken effect, or may yet.
    Creating,
    Open,
    /// The content is final, and the rename may have happened.
    Closed,
}

#[derive(Clone, Debug, PartialEq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fill {
    pub events: u64,
    pub body_bytes: u64,
}

/// A directory that is to get its marker and command.
#[derive(Clone, Debug, PartialEq)]
pub struct Announcement {
    /// The sink's path, with its escapes.
    pub path: String,
    pub directory: String,
    pub period: Period,
}

#[derive(Clone, Debug, Default, PartialEq)]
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

    pub fn url(&self) -> String {
        self.store.url(&self.path)
    }
}
