//! One batch as a segment stores it. `docs/maintainers/formats.md` gives the layout.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use roaring::RoaringTreemap;

use super::ledger::{Bookmark, Ledger, Origin, Pending, SourceKind, SourcePosition, Transfer};
use super::numbers::within;
use crate::base::avro::{self, Malformed, Reader};
use crate::base::budget::Charge;
use crate::base::event::{Batch, BatchBuilder, Event, RejectStage, Rejected, Rejection};

/// The letter of a [`Version`] follows it.
pub const MAGIC: &[u8; 3] = b"MPr";
pub const HEADER_LEN: usize = 40;
/// In format 1, a header of this name held the reason for which an interceptor gave up on an event.
const REJECTED_IN_FORMAT_1: &[u8] = b"\0rejected";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Version {
    One,
    Two,
    /// Format 2, with an origin in Kafka before the rejections.
    FromKafka,
    Three,
}

impl Version {
    fn letter(self) -> u8 {
        match self {
            Self::One => b'1',
            Self::Two => b'2',
            Self::FromKafka => b'k',
            Self::Three => b'3',
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    version: Version,
    payload_crc: u32,
    pub payload_len: u32,
    pub first: u64,
    /// How many numbers the record covers. More than `count` once delivered events have been taken out.
    pub span: u32,
    pub count: u32,
    pub received_ms: i64,
}

impl Header {
    pub fn end(&self) -> u64 {
        self.first + u64::from(self.span)
    }

    pub fn stored_len(&self) -> u64 {
        HEADER_LEN as u64 + u64::from(self.payload_len)
    }

    /// The checksum includes the segment's number, so that a reused file's old records are not taken for new ones.
    fn checksum(version: Version, segment: u64, fields: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        if version != Version::One {
            hasher.update(&[version.letter()]);
        }
        hasher.update(&segment.to_le_bytes());
        hasher.update(fields);
        hasher.finalize()
    }

    pub fn encode(&self, segment: u64) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        let mut fields = &mut bytes[8..];
        fields.put_u32_le(self.payload_crc);
        fields.put_u32_le(self.payload_len);
        fields.put_u64_le(self.first);
        fields.put_u32_le(self.span);
        fields.put_u32_le(self.count);
        fields.put_i64_le(self.received_ms);
        let checksum = Self::checksum(self.version, segment, &bytes[8..]);
        bytes[..3].copy_from_slice(MAGIC);
        bytes[3] = self.version.letter();
        bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8], segment: u64) -> Option<Self> {
        let mut fields = bytes.get(..HEADER_LEN)?.strip_prefix(MAGIC)?;
        let letter = fields.get_u8();
        let versions = [Version::Three, Version::Two, Version::FromKafka, Version::One];
        let version = versions.into_iter().find(|version| version.letter() == letter)?;
        if fields.get_u32_le() != Self::checksum(version, segment, fields) {
            return None;
        }
        let header = Self {
            version,
            payload_crc: fields.get_u32_le(),
            payload_len: fields.get_u32_le(),
            first: fields.get_u64_le(),
            span: fields.get_u32_le(),
            count: fields.get_u32_le(),
            received_ms: fields.get_i64_le(),
        };
        (header.count <= header.span && (segment..u64::MAX / 2).contains(&header.first)).then_some(header)
    }
}

#[derive(Clone)]
pub struct Record {
    pub numbers: Range<u64>,
    pub received_ms: i64,
    pub batch: Batch,
    /// Each event's distance from the first number, in four bytes. Empty if no number is skipped.
    offsets: Bytes,
    /// True if its bytes are charged to the budget for large buffers, and so must not lie unused in memory.
    pub is_large: bool,
    pub origin: Option<Box<Origin>>,
    /// How far its source had read with these events. A record with an origin has none.
    pub bookmarks: Option<Arc<[Bookmark]>>,
}

/// What a segment holds of a record before its events.
pub struct Head {
    pub header: Header,
    /// The offsets, the origin or the bookmarks, and the rejections.
    pub prefix: Vec<u8>,
}

impl Record {
    /// The record's events are numbered from 0 until it is appended.
    pub fn new(batch: Batch, received_ms: i64) -> Self {
        Self {
            numbers: 0..batch.count.into(),
            received_ms,
            batch,
            offsets: Bytes::new(),
            is_large: false,
            origin: None,
            bookmarks: None,
        }
    }

    pub fn decode(header: &Header, mut payload: Bytes) -> Option<Self> {
        let offsets_len = if header.count < header.span { header.count as usize * 4 } else { 0 };
        if crc32fast::hash(&payload) != header.payload_crc || offsets_len > payload.len() {
            return None;
        }
        let offsets = payload.split_to(offsets_len);
        let mut reader = Reader::new(&payload);
        let kind = read_kind(header.version, &mut reader).ok()?;
        let origin = read_origin(kind, &mut reader).ok()?.map(Box::new);
        let bookmarks = if kind == WITH_BOOKMARKS { serde_json::from_slice(reader.bytes().ok()?).ok()? } else { None };
        let rejected = read_rejections(header.version, &mut reader).ok()?;
        let bytes = payload.slice(payload.len() - reader.rest.len()..);
        let batch = match header.version {
            Version::One => batch_of_format_1(header.count, bytes),
            _ => Batch { count: header.count, bytes, rejected },
        };
        Some(Self {
            numbers: header.first..header.end(),
            received_ms: header.received_ms,
            offsets,
            batch,
            is_large: false,
            origin,
            bookmarks,
        })
    }

    pub fn head(&self) -> Head {
        let mut prefix = self.offsets.to_vec();
        match &self.bookmarks {
            Some(bookmarks) => put_bookmarks(&mut prefix, bookmarks),
            None => put_origin(&mut prefix, self.origin.as_deref()),
        }
        put_rejections(&mut prefix, &self.batch.rejected);
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&prefix);
        hasher.update(&self.batch.bytes);
        let header = Header {
            version: Version::Three,
            payload_crc: hasher.finalize(),
            payload_len: (prefix.len() + self.batch.bytes.len()) as u32,
            first: self.numbers.start,
            span: (self.numbers.end - self.numbers.start) as u32,
            count: self.batch.count,
            received_ms: self.received_ms,
        };
        Head { header, prefix }
    }

    /// Tells the ledger of the record's bookmarks, and whether it is pending or is for a reject file.
    pub fn note_in(&self, ledger: &mut Ledger) {
        for bookmark in self.bookmarks.as_deref().unwrap_or_default() {
            bookmark.store(ledger.sections_mut());
        }
        if let Some(origin) = self.origin.as_deref() {
            ledger.awaits_commit(Pending { numbers: self.numbers.clone(), origin: origin.clone() });
        }
        if self.batch.is_rejected_at_intake() {
            ledger.holds_rejects(self.numbers.clone());
        }
    }

    /// The part of `numbers` that the record covers and no longer holds, since a rewrite of its segment left those
    /// events out.
    pub fn lacks(&self, numbers: &RoaringTreemap) -> RoaringTreemap {
        if u64::from(self.batch.count) == self.numbers.end - self.numbers.start {
            return RoaringTreemap::new();
        }
        within(numbers, self.numbers.clone())
            - (0..self.batch.count).map(|index| self.number(index)).collect::<RoaringTreemap>()
    }

    /// The number of the event at `index`.
    #[inline]
    pub fn number(&self, index: u32) -> u64 {
        let offset = self.offsets.as_chunks().0.get(index as usize).map_or(index, |bytes| u32::from_le_bytes(*bytes));
        self.numbers.start + u64::from(offset)
    }

    /// Returns the first `count` events as a record of their own, and keeps the others. At least one must be left.
    pub fn split_front(&mut self, count: u32) -> Self {
        let numbers = self.numbers.start..self.number(count);
        let offsets = if self.offsets.is_empty() {
            self.numbers.start = numbers.end;
            Bytes::new()
        } else {
            self.offsets.split_to(count as usize * 4)
        };
        Self {
            numbers,
            received_ms: self.received_ms,
            batch: self.batch.take_first(count),
            offsets,
            is_large: self.is_large,
            origin: self.origin.clone(),
            bookmarks: None,
        }
    }

    /// The charge lasts for as long as any of the record's events is in memory.
    pub fn charge_as_large(&mut self, charge: Charge) {
        self.batch.bytes = charge.attach(std::mem::take(&mut self.batch.bytes));
        self.is_large = true;
    }

    /// The record with only the events that are in `keep`.
    pub fn only(&self, keep: &RoaringTreemap) -> Self {
        let mut batch = BatchBuilder::default();
        let mut offsets = Vec::new();
        for (index, event) in (0..).zip(self.batch.events()) {
            let number = self.number(index);
            if keep.contains(number) {
                offsets.put_u32_le((number - self.numbers.start) as u32);
                match self.batch.rejection(index) {
                    Some(rejection) => batch.copy_rejected(event, rejection.clone()),
                    None => batch.copy(event),
                }
            }
        }
        if batch.count == self.batch.count {
            return self.clone();
        }
        Self {
            numbers: self.numbers.clone(),
            received_ms: self.received_ms,
            batch: batch.finish(),
            offsets: offsets.into(),
            is_large: self.is_large,
            origin: self.origin.clone(),
            bookmarks: None,
        }
    }
}

const NO_ORIGIN: i64 = 0;
const ORIGIN_IN_KAFKA: i64 = 1;
const ORIGIN_IN_REJECT_FILE: i64 = 2;
const WITH_BOOKMARKS: i64 = 3;

fn put_bookmarks(out: &mut Vec<u8>, bookmarks: &[Bookmark]) {
    avro::put_long(out, WITH_BOOKMARKS);
    avro::put_bytes(out, &serde_json::to_vec(bookmarks).expect("it has only text and numbers"));
}

fn put_origin(out: &mut Vec<u8>, origin: Option<&Origin>) {
    match origin {
        None => avro::put_long(out, NO_ORIGIN),
        Some(Origin::Source(SourcePosition { kind: SourceKind::Kafka, reader, stream, part, end })) => {
            avro::put_long(out, ORIGIN_IN_KAFKA);
            avro::put_bytes(out, reader.as_bytes());
            avro::put_bytes(out, stream.as_bytes());
            avro::put_long(out, (*part).into());
            avro::put_long(out, *end);
        }
        Some(Origin::Transfer(Transfer { home, token })) => {
            avro::put_long(out, ORIGIN_IN_REJECT_FILE);
            avro::put_long(out, (*home).into());
            avro::put_long(out, token.cast_signed());
        }
    }
}

fn read_kind(version: Version, reader: &mut Reader) -> Result<i64, Malformed> {
    match version {
        Version::One | Version::Two => Ok(NO_ORIGIN),
        Version::FromKafka => Ok(ORIGIN_IN_KAFKA),
        Version::Three => reader.long(),
    }
}

fn read_origin(kind: i64, reader: &mut Reader) -> Result<Option<Origin>, Malformed> {
    match kind {
        NO_ORIGIN | WITH_BOOKMARKS => Ok(None),
        ORIGIN_IN_KAFKA => {
            let group = read_text(reader)?;
            let topic = read_text(reader)?;
            let partition = reader.long()? as i32;
            Ok(Some(Origin::Source(SourcePosition::in_kafka(group, topic, partition, reader.long()?))))
        }
        ORIGIN_IN_REJECT_FILE => {
            Ok(Some(Origin::Transfer(Transfer { home: reader.long()? as u32, token: reader.long()?.cast_unsigned() })))
        }
        _ => Err(Malformed("the origin is of no known kind")),
    }
}

fn put_rejections(out: &mut Vec<u8>, rejected: &[Rejected]) {
    avro::put_long(out, rejected.len() as i64);
    for Rejected { index, rejection: Rejection { stage, source, reason, counted_in, only_for } } in rejected {
        let stage = RejectStage::STORED.iter().position(|stored| stored == stage).expect("every stage is listed");
        avro::put_long(out, (*index).into());
        avro::put_bytes(out, reason.as_bytes());
        avro::put_long(out, stage as i64);
        avro::put_bytes(out, source.as_deref().unwrap_or_default().as_bytes());
        avro::put_bytes(out, &serde_json::to_vec(counted_in).expect("it has only text and numbers"));
        avro::put_bytes(out, &serde_json::to_vec(&only_for.as_deref()).expect("it has only text and numbers"));
    }
}

fn read_rejections(version: Version, reader: &mut Reader) -> Result<Vec<Rejected>, Malformed> {
    let count = if version == Version::One { 0 } else { reader.long()? };
    let mut rejected = Vec::new();
    for _ in 0..count {
        let index = reader.long()? as u32;
        let mut rejection = Rejection::at(RejectStage::Unknown, read_text(reader)?);
        if version == Version::Three {
            rejection.stage = RejectStage::STORED.get(reader.long()? as usize).copied().unwrap_or_default();
            rejection.source = Some(read_text(reader)?).filter(|name| !name.is_empty());
            rejection.counted_in = serde_json::from_slice(reader.bytes()?).unwrap_or_default();
            rejection.only_for = serde_json::from_slice(reader.bytes()?).ok().map(Arc::new);
        }
        rejected.push(Rejected { index, rejection });
    }
    Ok(rejected)
}

fn read_text(reader: &mut Reader) -> Result<String, Malformed> {
    Ok(String::from_utf8_lossy(reader.bytes()?).into_owned())
}

fn batch_of_format_1(count: u32, bytes: Bytes) -> Batch {
    let stored = Batch { count, bytes, rejected: Vec::new() };
    if memchr::memmem::find(&stored.bytes, REJECTED_IN_FORMAT_1).is_none() {
        return stored;
    }
    let mut batch = BatchBuilder::default();
    for event in stored.events() {
        // The reason stood in a block of its own before the event's headers.
        let mut reader = Reader::new(event.raw);
        match (reader.long(), reader.bytes(), reader.bytes()) {
            (Ok(1), Ok(REJECTED_IN_FORMAT_1), Ok(reason)) => {
                let rejection = Rejection::at(RejectStage::Unknown, String::from_utf8_lossy(reason));
                batch.copy_rejected(Event { raw: reader.rest, ..event }, rejection)
            }
            _ => batch.copy(event),
        }
    }
    batch.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_in_format_1_does_a_header_reject_its_event() {
        let mut batch = BatchBuilder::default();
        batch.push(&[(REJECTED_IN_FORMAT_1, "why")], b"body");
        let record = Record::new(batch.finish(), 0);
        let old = batch_of_format_1(1, record.batch.bytes.clone());
        assert_eq!(old.rejection(0), Some(&Rejection::at(RejectStage::Unknown, "why")));
        assert_eq!(&old.bytes[..], b"\0\x08body");
        for record in [record, Record::new(old, 0)] {
            let Head { header, prefix } = record.head();
            let decoded = Record::decode(&header, [&prefix, &record.batch.bytes[..]].concat().into());
            assert_eq!(decoded.unwrap().batch, record.batch);
        }
    }
}
