//! Serializers, containers and codecs: events in, self-contained units of bytes out. No I/O.
//!
//! A file is valid after any of its units, once the layout's trailer follows. Parquet is the exception: its units are
//! rows, from which an assembler makes the file.

mod avro_codec;
mod block;
mod codec;
mod container;
mod input;
pub mod join;
pub mod parquet;
pub mod read;
mod sequence;
#[cfg(test)]
mod tests;
mod values;

use std::sync::Arc;

pub use avro_codec::AvroCodec;
pub use block::Block;
pub use codec::Codec;
pub use values::AvroValues;

use crate::base::avro::{self, Schema};
use crate::base::event::{Draft, Event, JavaMap, excerpt, parse_long};
use parquet::{Assembler, Misfit, Row, Table};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub serializer: Serializer,
    pub codec: Option<Codec>,
    /// Flume's file channel builds each header map anew, which changes the order in which headers are written.
    pub from_file_channel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Serializer {
    Text {
        headers: bool,
        newline: bool,
    },
    /// An Avro container, of whole events or of bodies that are Avro already.
    Avro {
        bodies: bool,
        codec: AvroCodec,
        block_bytes: usize,
    },
    Sequence {
        text: bool,
    },
    Parquet(parquet::Options),
}

/// The schemas of one file's events.
#[derive(Clone, Default)]
pub struct Shape {
    /// The schema of the bodies, if they are Avro.
    pub avro: Option<Arc<Schema>>,
    pub table: Option<Arc<Table>>,
}

impl Shape {
    /// True only for one schema that both share, and not for equal ones.
    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        self.table.as_ref().map(Arc::as_ptr) == other.table.as_ref().map(Arc::as_ptr)
            && self.avro.as_ref().map(Arc::as_ptr) == other.avro.as_ref().map(Arc::as_ptr)
    }

    pub fn has_table(&self, table: &Arc<Table>) -> bool {
        self.table.as_ref().is_some_and(|own| Arc::ptr_eq(own, table))
    }

    /// Events with different texts cannot share a file.
    pub fn text(&self) -> String {
        let table = self.table.as_ref().map(|table| format!("{} {:?}", table.columns(), table.timestamps));
        let avro = self.avro.as_ref().map(|schema| format!("{} {:?}", schema.text, schema.registry_id));
        table.into_iter().chain(avro).collect()
    }
}

impl Layout {
    pub fn shows_headers(&self) -> bool {
        matches!(self.serializer, Serializer::Text { headers: true, .. } | Serializer::Avro { bodies: false, .. })
    }

    /// Whether a file is valid only once it is whole.
    pub fn has_footer(&self) -> bool {
        matches!(self.serializer, Serializer::Parquet(_))
    }

    /// Whether sealing a unit is work worth another thread.
    pub fn compresses(&self) -> bool {
        self.codec.is_some() || matches!(self.serializer, Serializer::Avro { codec, .. } if codec != AvroCodec::Null)
    }

    /// The most plain bytes that a unit should hold. Compressed units are larger, for a better ratio.
    pub fn unit_bytes(&self) -> usize {
        let usual = if self.compresses() { 512 << 10 } else { 256 << 10 };
        match self.serializer {
            Serializer::Avro { block_bytes, .. } => block_bytes.min(usual),
            _ => usual,
        }
    }

    /// How large a unit may get where that spares cutting it in two. Only Avro's blocks have a size that users set.
    pub fn most_unit_bytes(&self, unit_bytes: usize) -> usize {
        match self.serializer {
            Serializer::Avro { .. } => unit_bytes,
            _ => unit_bytes + unit_bytes / 2,
        }
    }

    pub fn trailer(&self) -> &'static [u8] {
        self.codec.map_or(&[], Codec::trailer)
    }

    /// Names the format, if a closed file of it can be appended to. The ledger stores the name, and after a restart a sink
    /// appends only to a file with the same one. So its spelling must stay as it is.
    pub fn reopens_as(&self) -> Option<String> {
        let Serializer::Text { headers, newline } = self.serializer else { return None };
        let codec = match self.codec {
            None => "None",
            Some(Codec::Gzip) => "Some(Gzip)",
            Some(Codec::Default) => "Some(Default)",
            Some(Codec::Deflate) => "Some(Deflate)",
            Some(Codec::Bzip2) => "Some(Bzip2)",
            Some(Codec::Snappy) => "Some(Snappy)",
            Some(Codec::Lz4) => "Some(Lz4)",
            Some(Codec::Zstandard) => "Some(Zstandard)",
            // Its files end in a trailer.
            Some(Codec::Lzop) => return None,
        };
        Some(format!("Text {{ headers: {headers}, newline: {newline} }} {codec}"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unwritable {
    #[error("header timestamp is {0}, not a number")]
    Key(String),
    #[error("the body does not fit its Avro schema: {0}")]
    Misfit(avro::Malformed),
    #[error(transparent)]
    Headers(crate::base::event::TooManyHeaders),
    #[error(transparent)]
    Row(Misfit),
}

impl Layout {
    /// Whether the event can be written at all, and if not, why. For Parquet that takes making its `row`.
    #[inline]
    pub fn check(&self, shape: &Shape, event: Event, row: &mut Row, received_ms: i64) -> Result<(), Unwritable> {
        if let Some(table) = &shape.table {
            return table.fill(row, event, shape.avro.as_deref(), received_ms).map_err(Unwritable::Row);
        }
        match (self.serializer, &shape.avro) {
            (Serializer::Sequence { .. }, _) => match event.timestamp {
                Some(text) if parse_long(text).is_none() => Err(Unwritable::Key(excerpt(text))),
                _ => Ok(()),
            },
            (_, Some(schema)) => schema.check(event.body).map_err(Unwritable::Misfit),
            _ if self.shows_headers() => Draft::default().load(event).map_err(Unwritable::Headers),
            _ => Ok(()),
        }
    }

    /// About how many bytes [`Self::serialize`] adds for the event. It is a guess only for Parquet.
    #[inline]
    pub fn estimate(&self, event: Event) -> usize {
        match self.serializer {
            Serializer::Text { headers: false, .. } | Serializer::Avro { bodies: true, .. } => event.body.len() + 1,
            Serializer::Sequence { .. } => event.body.len() + 24,
            Serializer::Text { .. } | Serializer::Avro { .. } | Serializer::Parquet(_) => event.raw.len() + 16,
        }
    }

    /// Adds an event that has passed [`Self::check`] to the block.
    #[inline]
    pub fn serialize(&self, event: Event, row: &Row, received_ms: i64, block: &mut Block) {
        block.count += 1;
        match self.serializer {
            Serializer::Text { headers, newline } => {
                if headers {
                    self.put_header_text(event, &mut block.data);
                }
                // With room for the newline, so that it does not double the memory of a large body.
                block.data.reserve(event.body.len() + 1);
                block.data.extend_from_slice(event.body);
                if newline {
                    block.data.push(b'\n');
                }
            }
            Serializer::Parquet(_) => block.data.extend_from_slice(row.cells()),
            Serializer::Avro { bodies: true, .. } => block.data.extend_from_slice(event.body),
            Serializer::Avro { .. } => {
                avro::put_map(&mut block.data, &self.headers(event).headers);
                avro::put_bytes(&mut block.data, event.body);
            }
            Serializer::Sequence { text } => {
                let key = event.timestamp.and_then(parse_long).unwrap_or(received_ms);
                sequence::append(block, self.codec, key, event.body, text);
            }
        }
    }

    /// The headers in the order and spelling in which Flume would write them.
    fn headers<'a>(&self, event: Event<'a>) -> Draft<'a> {
        let mut draft = Draft::default();
        // `check` has seen that the event loads.
        let _ = draft.load(event);
        draft.repair_text();
        if self.from_file_channel {
            draft.order_as(JavaMap::DEFAULT);
        }
        draft
    }

    fn put_header_text(&self, event: Event, out: &mut Vec<u8>) {
        out.push(b'{');
        for (index, (key, value)) in self.headers(event).headers.iter().enumerate() {
            for part in [if index == 0 { &b""[..] } else { b", " }, key, b"=", value] {
                out.extend_from_slice(part);
            }
        }
        out.extend_from_slice(b"} ");
    }
}

/// Turns the blocks of one file into its units, in order.
pub struct Encoder {
    layout: Layout,
    shape: Shape,
    marker: [u8; 16],
    has_begun: bool,
}

/// A block, and all that is needed to compress and wrap it on any thread.
pub struct Unsealed {
    layout: Layout,
    shape: Shape,
    block: Block,
}

impl Encoder {
    /// `marker` is random, and separates the blocks of a container.
    pub fn new(layout: Layout, shape: Shape, marker: [u8; 16]) -> Self {
        Self { layout, shape, marker, has_begun: false }
    }

    /// What makes the file from its units, if it is a Parquet file.
    pub fn assembler(&self) -> Option<Assembler> {
        let Serializer::Parquet(options) = self.layout.serializer else { return None };
        Some(Assembler { table: self.shape.table.clone()?, options })
    }

    pub fn compresses(&self) -> bool {
        self.layout.compresses()
    }

    /// Makes the block the next of the file.
    pub fn next_unit(&mut self, mut block: Block) -> Unsealed {
        block.marker = self.marker;
        block.first = !self.has_begun;
        self.has_begun = true;
        Unsealed { layout: self.layout, shape: self.shape.clone(), block }
    }
}

impl Unsealed {
    /// The bytes that go into the file.
    pub fn seal(self) -> std::io::Result<Vec<u8>> {
        let codec = self.layout.codec;
        let first = self.block.first;
        let plain = match self.layout.serializer {
            Serializer::Sequence { text } => return sequence::seal(self.block, codec, text),
            Serializer::Avro { codec, .. } => container::seal(self.block, self.shape.avro.as_deref(), codec)?,
            Serializer::Text { .. } | Serializer::Parquet(_) => self.block.data,
        };
        let Some(codec) = codec else { return Ok(plain) };
        let mut out = if first { codec.header() } else { Vec::new() };
        codec.compress(&plain, &mut out)?;
        out.shrink_to_fit();
        Ok(out)
    }
}
