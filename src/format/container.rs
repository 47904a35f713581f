//! Avro's object container file.

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use super::avro_codec::AvroCodec;
use super::block::Block;
use super::input::{avro_bytes, avro_long, read_array};
use crate::base::avro;

pub const MAGIC: &[u8] = b"Obj\x01";
pub const EVENT_SCHEMA: &str = r#"{"type":"record","name":"Event","fields":[{"name":"headers","type":{"type":"map","values":"string"}},{"name":"body","type":"bytes"}]}"#;

/// The metadata of a container, which has its schema and its codec.
pub type Metadata = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Header {
    pub metadata: Metadata,
    pub marker: [u8; 16],
}

impl Header {
    /// Reads from the start of the file, whose magic the caller has seen.
    pub fn read(input: &mut dyn BufRead) -> io::Result<Self> {
        read_array::<4>(input)?;
        let mut metadata = Metadata::new();
        while let Some(count) = Some(avro_long(input)?).filter(|count| *count != 0) {
            if count < 0 {
                avro_long(input)?;
            }
            for _ in 0..count.unsigned_abs() {
                metadata.insert(avro_bytes(input)?, avro_bytes(input)?);
            }
        }
        Ok(Self { metadata, marker: read_array(input)? })
    }
}

pub fn seal(block: Block, schema: Option<&avro::Schema>, codec: AvroCodec) -> io::Result<Vec<u8>> {
    let data = codec.compress(block.data)?;
    let mut out = Vec::with_capacity(data.len() + 36);
    if block.first {
        out.extend_from_slice(MAGIC);
        let schema = schema.map_or(EVENT_SCHEMA, |shape| &shape.text);
        avro::put_map(&mut out, &[("avro.schema", schema), ("avro.codec", codec.name())]);
        out.extend_from_slice(&block.marker);
    }
    avro::put_long(&mut out, block.count as i64);
    avro::put_bytes(&mut out, &data);
    out.extend_from_slice(&block.marker);
    Ok(out)
}
