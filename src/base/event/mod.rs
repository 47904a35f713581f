//! Events, kept in the Avro encoding in which they arrive: a map of headers, then the body.

pub mod charset;
pub mod confluent;
pub mod delimited;
mod draft;
mod filter;
mod java_order;
pub mod json;
mod json_field;
mod json_object;
mod json_repair;
mod rejection;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use draft::{Draft, TooManyHeaders};
pub use filter::Filter;
pub use java_order::JavaMap;
pub use json_field::FieldPath;
pub use json_object::JsonObject;
pub use rejection::{CountedIn, OnlyFor, RejectStage, Rejection};

use super::avro::{self, Malformed, Reader};

pub const TIMESTAMP: &[u8] = b"timestamp";
/// The header for the key of a Kafka record.
pub const KEY: &[u8] = b"key";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Event<'a> {
    /// The whole encoded event.
    pub raw: &'a [u8],
    pub body: &'a [u8],
    /// The header of that name, which most readers of an event need.
    pub timestamp: Option<&'a [u8]>,
}

impl<'a> Event<'a> {
    /// Reads one event, showing each header to `visit`. Of two headers with one name, the last counts.
    #[inline]
    pub fn scan(reader: &mut Reader<'a>, mut visit: impl FnMut(&'a [u8], &'a [u8])) -> Result<Self, Malformed> {
        let start = reader.rest;
        let mut timestamp = None;
        reader.map(|key, value| {
            if key == TIMESTAMP {
                timestamp = Some(value);
            }
            visit(key, value);
        })?;
        let body = reader.bytes()?;
        Ok(Self { raw: &start[..start.len() - reader.rest.len()], body, timestamp })
    }

    /// A record by which a compacted topic forgets a key. It has no value to store.
    #[inline]
    pub fn is_tombstone(&self) -> bool {
        self.body.is_empty() && self.header(KEY).is_some()
    }

    #[inline]
    pub fn each_header(&self, visit: impl FnMut(&'a [u8], &'a [u8])) {
        // `raw` has been through `scan`.
        let _ = Reader::new(self.raw).map(visit);
    }

    #[inline]
    pub fn header(&self, name: &[u8]) -> Option<&'a [u8]> {
        let mut found = None;
        self.each_header(|key, value| {
            if key == name {
                found = Some(value);
            }
        });
        found
    }
}

/// A decimal number as Java's `Long.parseLong` reads it.
#[inline]
pub fn parse_long(text: &[u8]) -> Option<i64> {
    // Nearly every event has a timestamp of plain digits. Up to 18 of them cannot overflow.
    if (1..=18).contains(&text.len()) && text.iter().all(u8::is_ascii_digit) {
        return Some(text.iter().fold(0, |number, digit| number * 10 + i64::from(digit - b'0')));
    }
    std::str::from_utf8(text).ok()?.parse().ok()
}

/// Well-formed events, end to end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    pub count: u32,
    pub bytes: Bytes,
    /// The rejections, in the order of their events. They stand apart from the headers, so that no sender can set one.
    pub rejected: Vec<Rejected>,
}

/// An event that was rejected before it reached a sink. It passes through the journal to a reject file.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejected {
    pub index: u32,
    pub rejection: Rejection,
}

impl Batch {
    pub fn rejection(&self, index: u32) -> Option<&Rejection> {
        self.rejected.binary_search_by_key(&index, |one| one.index).ok().map(|found| &self.rejected[found].rejection)
    }

    /// Whether it holds only events that a source or a selector has rejected, so that no sink needs to see it.
    pub fn is_rejected_at_intake(&self) -> bool {
        let is_of_intake = |first: &Rejected| {
            !matches!(first.rejection.stage, RejectStage::Sink | RejectStage::Unknown | RejectStage::Counting)
        };
        self.rejected.len() == self.count as usize && self.rejected.first().is_some_and(is_of_intake)
    }

    /// Whether it holds no event, but a note of how many have been rejected or retried.
    pub fn is_note(&self) -> bool {
        self.rejected.first().is_some_and(|first| first.rejection.stage == RejectStage::Counting)
    }

    /// How many of its events a channel counts as put. As in Flume, events that match no channel are put into none.
    pub fn events_for_channel(&self) -> u64 {
        let is_unmatched = self.rejected.first().is_some_and(|first| first.rejection.stage == RejectStage::Selector);
        if is_unmatched || self.is_note() { 0 } else { self.count.into() }
    }

    /// Returns its first events, and keeps the others.
    pub fn take_first(&mut self, count: u32) -> Self {
        let len = self.events().take(count as usize).map(|event| event.raw.len()).sum();
        let rejected = self.rejected.extract_if(.., |one| one.index < count).collect();
        for later in self.rejected.iter_mut() {
            later.index -= count;
        }
        self.count -= count;
        Self { count, bytes: self.bytes.split_to(len), rejected }
    }

    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let mut reader = Reader::new(&self.bytes);
        (0..self.count).map_while(move |_| Event::scan(&mut reader, |_, _| ()).ok())
    }
}

#[derive(Default)]
pub struct BatchBuilder {
    pub count: u32,
    pub bytes: Vec<u8>,
    rejected: Vec<Rejected>,
}

impl BatchBuilder {
    pub fn push<K: AsRef<[u8]>, V: AsRef<[u8]>>(&mut self, headers: &[(K, V)], body: &[u8]) {
        avro::put_map(&mut self.bytes, headers);
        avro::put_bytes(&mut self.bytes, body);
        self.count += 1;
    }

    /// Adds an event without headers.
    pub fn push_body(&mut self, body: &[u8]) {
        self.push::<&str, &str>(&[], body);
    }

    pub fn copy(&mut self, event: Event) {
        self.bytes.extend_from_slice(event.raw);
        self.count += 1;
    }

    /// Marks the event that is added next as rejected.
    pub fn reject_next(&mut self, rejection: Rejection) {
        self.rejected.push(Rejected { index: self.count, rejection });
    }

    pub fn copy_rejected(&mut self, event: Event, rejection: Rejection) {
        self.reject_next(rejection);
        self.copy(event);
    }

    pub fn finish(self) -> Batch {
        Batch { count: self.count, bytes: self.bytes.into(), rejected: self.rejected }
    }
}

/// An event in JSON, as the reject file, `tail` and `cat` show it.
#[derive(Serialize, Deserialize, Debug, Clone, PartialEq)]
pub struct JsonEvent {
    pub headers: BTreeMap<String, String>,
    #[serde(flatten)]
    body: JsonBody,
}

#[derive(Serialize, Deserialize, Debug, Clone, PartialEq)]
#[serde(rename_all = "snake_case")]
enum JsonBody {
    Body(String),
    BodyBase64(String),
}

impl JsonEvent {
    pub fn new(headers: BTreeMap<String, String>, body: &[u8]) -> Self {
        let body = match std::str::from_utf8(body) {
            Ok(text) => JsonBody::Body(text.to_owned()),
            Err(_) => JsonBody::BodyBase64(BASE64_STANDARD.encode(body)),
        };
        Self { headers, body }
    }

    pub fn body(&self) -> Result<Vec<u8>, base64::DecodeError> {
        match &self.body {
            JsonBody::Body(text) => Ok(text.clone().into_bytes()),
            JsonBody::BodyBase64(text) => BASE64_STANDARD.decode(text),
        }
    }
}

impl From<Event<'_>> for JsonEvent {
    fn from(event: Event) -> Self {
        let mut headers = BTreeMap::new();
        event.each_header(|key, value| {
            headers.insert(String::from_utf8_lossy(key).into_owned(), String::from_utf8_lossy(value).into_owned());
        });
        Self::new(headers, event.body)
    }
}

/// The start of a peer's text, quoted and escaped, for a message.
pub fn excerpt(text: &[u8]) -> String {
    let start = String::from_utf8_lossy(&text[..text.len().min(60)]);
    format!("{start:?}{}", if text.len() > 60 { "..." } else { "" })
}

/// The first `chars` characters, and dots if there are more.
pub fn shortened(text: &str, chars: usize) -> String {
    text.char_indices().nth(chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

/// A body or a header as Java decodes it.
pub fn text_of(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode_without_bom_handling(bytes).0
}
