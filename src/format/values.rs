//! Reads the values of an Avro container as they are encoded, one block at a time.

use std::io::{self, BufRead};

use super::avro_codec::AvroCodec;
use super::container::{Header, Metadata};
use super::input::{avro_bytes, avro_long, invalid, read_array};
use crate::base::avro::{self, Reader, Schema};

pub struct AvroValues {
    pub metadata: Metadata,
    pub schema: Schema,
    codec: AvroCodec,
    marker: [u8; 16],
}

impl AvroValues {
    /// Reads the header at the start of a file.
    pub fn open(input: &mut dyn BufRead) -> io::Result<Self> {
        if !input.fill_buf()?.starts_with(b"Obj\x01") {
            return Err(invalid("it is no Avro container"));
        }
        let Header { metadata, marker } = Header::read(input)?;
        let text = |key: &str| metadata.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
        let codec = AvroCodec::named(&text("avro.codec").unwrap_or("null".into()))
            .ok_or_else(|| invalid("its codec is unknown"))?;
        let schema = Schema::parse(text("avro.schema").unwrap_or_default().as_bytes()).map_err(invalid)?;
        Ok(Self { metadata, schema, codec, marker })
    }

    /// Shows `visit` each value of the block at which `input` stands.
    pub fn read_block(&self, input: &mut dyn BufRead, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        let count = avro_long(input)?;
        let block = avro_bytes(input)?;
        if read_array(input)? != self.marker {
            return Err(invalid("a block does not end with the file's marker"));
        }
        let block = self.codec.decompress(block)?;
        let allowed = avro::values_allowed(&block);
        if !(0..=allowed as i64).contains(&count) {
            return Err(invalid("a block has an absurd number of values"));
        }
        let mut reader = Reader::new(&block);
        for _ in 0..count {
            let start = reader.rest;
            self.schema
                .read(&mut reader, allowed)
                .map_err(|why| invalid(format!("a value does not fit the schema: {why}")))?;
            visit(&start[..start.len() - reader.rest.len()]);
        }
        Ok(())
    }
}
