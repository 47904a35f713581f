//! Flume's position file. Millpond takes it over, and keeps it up so that Flume can take over again. No I/O.

use serde::{Deserialize, Serialize};

/// The path of an entry that only Millpond writes. Flume ignores it, and leaves it out when it writes the file.
const SIGNATURE: &str = "(written by Millpond)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub inode: u64,
    pub pos: u64,
    pub file: String,
}

#[derive(Clone, Default)]
pub struct PositionFile {
    pub entries: Vec<Entry>,
    /// Flume or a person has written it since Millpond last did.
    pub is_foreign: bool,
    pub checksum: u32,
    pub modified_ms: i64,
}

impl PositionFile {
    /// A blank file has no entries, as in Flume.
    pub fn parse(bytes: &[u8], modified_ms: i64) -> serde_json::Result<Self> {
        let text = encoding_rs::UTF_8.decode(bytes).0;
        let entries: Vec<Entry> = if text.trim().is_empty() { Vec::new() } else { serde_json::from_str(&text)? };
        let is_foreign = !entries.iter().any(|entry| entry.file == SIGNATURE);
        Ok(Self { entries, is_foreign, checksum: crc32fast::hash(bytes), modified_ms })
    }

    pub fn render(mut entries: Vec<Entry>) -> Vec<u8> {
        entries.push(Entry { inode: 0, pos: 0, file: SIGNATURE.to_owned() });
        serde_json::to_vec(&entries).expect("it has only text and numbers")
    }
}
