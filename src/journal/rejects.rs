//! The reject log: events that can never be written, one JSON object to a line, beside the journal.

use std::fmt;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::avro::Reader;
use crate::disk::{Directory, Disk, DiskFile};
use crate::event::Event;

pub const REJECT_FILE: &str = "rejects.jsonl";

/// An event that is to be written to the file.
pub struct Reject {
    pub received_ms: i64,
    pub sink: String,
    pub reason: String,
    /// In Avro's encoding.
    pub event: Bytes,
}

/// A line that has been read from the file.
#[cfg(test)]
#[derive(serde::Deserialize, Debug)]
pub struct RejectLine {
    #[serde(default)]
    pub sink: String,
    #[serde(flatten)]
    pub event: crate::event::JsonEvent,
}

/// Its methods block, but for `bytes`. The file is opened anew for each append, as operators move it away.
pub struct RejectLog {
    disk: Arc<dyn Disk>,
    directory: Arc<dyn Directory>,
    path: PathBuf,
    bytes: AtomicU64,
}

impl RejectLog {
    pub fn new(disk: Arc<dyn Disk>, directory: Arc<dyn Directory>, dir: &Path) -> Self {
        Self { disk, directory, path: dir.join(REJECT_FILE), bytes: AtomicU64::new(0) }
    }

    /// As of the last look.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Returns the file's length.
    pub fn look(&self) -> io::Result<u64> {
        let len = match self.disk.open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
            file => file?.size()?,
        };
        self.bytes.store(len, Relaxed);
        Ok(len)
    }

    /// Undoes an append that began at `len`, and that the ledger does not know to have ended.
    pub fn undo(&self, len: u64) -> io::Result<()> {
        let size = self.look()?;
        if size > 0 {
            // Also if the length is right: an earlier truncation may not have been synced.
            let file = self.disk.create(&self.path)?;
            file.truncate(len.min(size))?;
            file.sync()?;
        }
        Ok(())
    }

    /// False if the file has been moved away since it had the length `len`.
    pub fn append(&self, len: u64, rejects: &[Reject]) -> io::Result<bool> {
        let file = self.disk.create(&self.path)?;
        if file.size()? != len {
            return Ok(false);
        }
        write_lines(At { file: &*file, offset: len }, rejects).inspect_err(|_| drop(file.truncate(len)))?;
        file.sync()?;
        self.directory.sync().map(|()| true)
    }
}

/// A line can be six times the size of its event, so it is never in memory as a whole.
fn write_lines(out: impl Write, rejects: &[Reject]) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(256 << 10, out);
    for reject in rejects {
        serde_json::to_writer(&mut out, reject)?;
        out.write_all(b"\n")?;
    }
    out.flush()
}

struct At<'a> {
    file: &'a dyn DiskFile,
    offset: u64,
}

impl Write for At<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(self.offset, &[bytes])?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Serialize for Reject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let event =
            Event::scan(&mut Reader::new(&self.event), |_, _| ()).unwrap_or(Event { raw: &[], body: &self.event });
        let mut line = serializer.serialize_map(None)?;
        line.serialize_entry("received", &crate::time::show(self.received_ms))?;
        line.serialize_entry("sink", &self.sink)?;
        line.serialize_entry("reason", &self.reason)?;
        line.serialize_entry("headers", &Headers(event))?;
        match std::str::from_utf8(event.body) {
            Ok(text) => line.serialize_entry("body", text)?,
            Err(_) => line.serialize_entry(
                "body_base64",
                &format_args!("{}", Base64Display::new(event.body, &BASE64_STANDARD)),
            )?,
        }
        line.end()
    }
}

struct Headers<'a>(Event<'a>);

impl Serialize for Headers<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, mut result) = (serializer.serialize_map(None)?, Ok(()));
        self.0.each_header(|name, value| {
            if result.is_ok() {
                result = map.serialize_entry(&format_args!("{}", Lossy(name)), &format_args!("{}", Lossy(value)));
            }
        });
        result.and_then(|()| map.end())
    }
}

struct Lossy<'a>(&'a [u8]);

impl fmt::Display for Lossy<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.utf8_chunks().try_for_each(|chunk| {
            write!(out, "{}{}", chunk.valid(), if chunk.invalid().is_empty() { "" } else { "\u{fffd}" })
        })
    }
}
