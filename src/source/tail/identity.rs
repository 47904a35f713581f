//! How far a file has been read, and whether a file still has what was read.
//!
//! An inode alone does not name a file, as it is reused, and a file may be truncated and filled again. Its first bytes
//! alone do not either, as many logs begin alike. So a file is the same only if its inode, its time of creation, its
//! first bytes and the bytes before the position all fit.

use std::io;

use serde::{Deserialize, Serialize};

use super::files::{FileId, OpenFile};

/// How many bytes at the start of a file, and before its position, are compared.
pub const COMPARED: u64 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub offset: u64,
    /// `None` until something has been read, also where the offset is from Flume or from `skipToEnd`.
    pub checksums: Option<Checksums>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checksums {
    head: u32,
    tail: u32,
    /// The first line recognizes a copy that is shorter than the head.
    first_line: u32,
    first_line_len: u16,
}

/// How well a file fits a position, the best last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Other,
    /// The file ends before the position, and only its first line can be compared.
    FirstLine,
    /// The file ends before the position, and has the same head.
    Head,
    Whole,
}

impl FileId {
    /// False if the file system does not tell.
    pub fn is_younger_than(self, other: Self) -> bool {
        self.born_ns.zip(other.born_ns).is_some_and(|(own, other)| own > other)
    }

    /// `is_in_same_directory` outvotes a device number that has changed.
    pub fn is_same_as(self, other: Self, is_in_same_directory: bool) -> bool {
        self.inode == other.inode
            && match self.born_ns.zip(other.born_ns) {
                Some((own, other)) => own == other,
                None => self.device == other.device || is_in_same_directory,
            }
    }
}

impl Checksums {
    /// `head` has the first bytes of a file and `tail` those before an offset, each as many as are compared.
    fn of(head: &[u8], tail: &[u8]) -> Self {
        let first_line = &head[..memchr::memchr(b'\n', head).map_or(head.len(), |end| end + 1)];
        Self {
            head: crc32fast::hash(head),
            tail: crc32fast::hash(tail),
            first_line: crc32fast::hash(first_line),
            first_line_len: first_line.len() as u16,
        }
    }
}

/// Bytes from a position on, with those before it that are compared. One read gives both, so they are of the same file.
pub struct Window {
    bytes: Vec<u8>,
    /// The offset of the first byte.
    start: u64,
    /// The head of the file, unless `bytes` has it.
    head: Option<Vec<u8>>,
    position: u64,
}

impl Window {
    /// Reads up to `len` bytes from `offset` on. `None` if the file ends before that offset.
    pub fn read(file: &mut dyn OpenFile, offset: u64, len: usize) -> io::Result<Option<Self>> {
        let start = offset.saturating_sub(COMPARED);
        let head = (start > 0).then(|| file.read(0, COMPARED as usize)).transpose()?;
        let before = (offset - start) as usize;
        let bytes = file.read(start, before + len)?;
        Ok((bytes.len() >= before).then_some(Self { bytes, start, head, position: offset }))
    }

    /// The bytes before the position.
    pub fn behind(&self) -> &[u8] {
        &self.bytes[..(self.position - self.start) as usize]
    }

    pub fn ahead(&self) -> &[u8] {
        &self.bytes[(self.position - self.start) as usize..]
    }

    /// The position after so many of the bytes ahead.
    pub fn position_after(&self, len: usize) -> Position {
        let read = &self.bytes[..self.behind().len() + len];
        let head = self.head.as_deref().unwrap_or(&read[..read.len().min(COMPARED as usize)]);
        let tail = &read[read.len().saturating_sub(COMPARED as usize)..];
        Position {
            offset: self.position + len as u64,
            checksums: (!read.is_empty()).then(|| Checksums::of(head, tail)),
        }
    }

    pub fn continues(&self, position: Position) -> bool {
        position.checksums.is_none() || self.position_after(0) == position
    }
}

impl Position {
    pub fn fit(self, file: &mut dyn OpenFile) -> io::Result<Fit> {
        if let Some(window) = Window::read(file, self.offset, 0)? {
            return Ok(if window.continues(self) { Fit::Whole } else { Fit::Other });
        }
        let Some(checksums) = self.checksums else { return Ok(Fit::Other) };
        let head = file.read(0, COMPARED as usize)?;
        let first_line = head.get(..checksums.first_line_len.into());
        Ok(if head.len() == COMPARED as usize {
            if crc32fast::hash(&head) == checksums.head { Fit::Head } else { Fit::Other }
        } else if first_line.is_some_and(|line| crc32fast::hash(line) == checksums.first_line) {
            Fit::FirstLine
        } else {
            Fit::Other
        })
    }

    /// False also if the file cannot be read.
    pub fn is_whole_in(self, file: &mut dyn OpenFile) -> bool {
        self.fit(file).is_ok_and(|fit| fit == Fit::Whole)
    }

    /// The position at the end of a file of this length.
    pub fn at_end_of(file: &mut dyn OpenFile, len: u64) -> io::Result<Self> {
        let window = Window::read(file, len, 0)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(window.position_after(0))
    }
}
