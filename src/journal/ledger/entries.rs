//! What the ledger says of one file, of a pending record, and of the reject file.

use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use crate::java::time::Period;
use crate::store::Address;

pub type FileId = u64;

#[derive(Clone, Debug, PartialEq)]
pub struct FileEntry {
    pub store: Address,
    /// The in-use name.
    pub path: String,
    /// `None` for a probe or a copy, which gets no final name.
    pub name: Option<FinalName>,
    pub stage: Stage,
    /// Up to here the file holds only events that count as delivered, or that are bound to it.
    pub safe_len: u64,
    /// What the format needs after the last unit.
    pub trailer: Vec<u8>,
    /// A sibling that must be deleted before the file is touched again: the last copy that was made to truncate the file,
    /// or the file's old path, if such a copy has taken its place.
    pub copy: Option<String>,
    pub opened_ms: i64,
    /// The events within the safe length.
    pub fill: Fill,
    /// The end of the earliest period that waits for this file.
    pub period_end: Option<i64>,
    /// The directory to announce once the file is finished, if it holds late events.
    pub announce: Option<Announcement>,
    /// The description of the sinks that may append to the file after its recovery, if any may.
    pub reopen: Option<String>,
    /// A file in an object store has this from the begin of its upload.
    pub upload: Option<Upload>,
    /// The events of a closed file that the store may still lose: an upload that is not completed, or a file that could
    /// not be synced. They are undelivered, and no sink gets them.
    pub bound: Arc<RoaringTreemap>,
}

/// An upload in parts. Its completion takes the place of a file's rename.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Upload {
    pub id: String,
    /// The tags of all parts, once the entry is closed.
    pub parts: Vec<String>,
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

/// The place of the other copy of a pending record's events.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// A source can read the events again, until it has given them up at this position.
    Source(SourcePosition),
    /// Until this transfer is committed, the events are lines of a reject file, or lie behind their source's bookmarks.
    Transfer(Transfer),
}

/// How far a source has read in one ordered stream of events.
#[derive(Clone, Debug, PartialEq)]
pub struct SourcePosition {
    pub kind: SourceKind,
    /// The name of all readers that share this position. For Kafka, that is the group.
    pub reader: String,
    /// The stream's name. For Kafka, that is the topic.
    pub stream: String,
    /// The part of the stream. For Kafka, that is the partition. It is 0 for a stream that has no parts.
    pub part: i32,
    /// The offset behind the events.
    pub end: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceKind {
    Kafka,
}

impl SourcePosition {
    pub fn in_kafka(group: String, topic: String, partition: i32, end: i64) -> Self {
        Self { kind: SourceKind::Kafka, reader: group, stream: topic, part: partition, end }
    }
}

/// A record whose other copy is not known to be given up.
#[derive(Clone, Debug, PartialEq)]
pub struct Pending {
    pub numbers: Range<u64>,
    pub origin: Origin,
}

/// A change of the reject file that a collector of format 1 or 2 has begun. The first start undoes or completes it.
#[derive(Clone, Debug, PartialEq)]
pub enum RejectChange {
    /// Whatever the file holds past `len` does not count.
    Append { len: u64 },
    /// The events of these lines are to be the record that begins at `first`. If that exists, the lines do not count.
    Retry { first: u64, lines: Vec<Range<u64>> },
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
            upload: None,
            bound: Arc::default(),
        }
    }

    /// The length of the finished file, with its trailer.
    pub fn whole_len(&self) -> u64 {
        self.safe_len + self.trailer.len() as u64
    }

    /// Whether it was closed without a sync, and is not known to be on the store's disks yet.
    pub fn awaits_writeback(&self) -> bool {
        self.upload.is_none() && !self.bound.is_empty()
    }

    pub fn url(&self) -> String {
        self.store.url(&self.path)
    }
}

/// One step of moving events into one or more journals: from a reject file, or from behind a source's bookmarks.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Transfer {
    /// The id of the journal whose ledger commits the transfer. For rejects, that is the one with their file.
    pub home: u32,
    /// A random number that names this transfer.
    pub token: u64,
}
