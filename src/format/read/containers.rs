//! Reads Avro containers and SequenceFiles. Their frames alone tell where a block ends, so a block whose content
//! cannot be decoded is passed over, and never taken for a torn end.

use std::io::{self, BufRead};

use super::item::{Item, Output};
use crate::base::avro::{self, Schema};
use crate::base::event::Event;
use crate::format::input::{MAX_UNIT, avro_bytes, avro_long, invalid, read_array, read_u32, read_vec, sized, vint};
use crate::format::{AvroCodec, Codec, container, sequence};

pub(super) fn read_avro(input: &mut dyn BufRead, output: &mut Output) -> io::Result<()> {
    output.progress.has_records.set(true);
    let container::Header { metadata, marker } = container::Header::read(input)?;
    let text = |key: &str| metadata.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
    let codec = AvroCodec::named(&text("avro.codec").unwrap_or("null".into()));
    let schema = Schema::parse(text("avro.schema").unwrap_or_default().as_bytes());
    let decode = |count: i64, block: Vec<u8>, output: &mut Output| {
        let schema = schema.as_ref().map_err(invalid)?;
        let block = codec.ok_or_else(|| invalid("its Avro codec is unknown"))?.decompress(block)?;
        let mut reader = avro::Reader::new(&block);
        let misfit = |why| invalid(format!("a value does not fit the schema: {why}"));
        (0..count).try_for_each(|_| {
            output.emit(if schema.text == container::EVENT_SCHEMA {
                Item::Event(Event::scan(&mut reader, |_, _| ()).map_err(misfit)?)
            } else {
                let allowed = avro::values_allowed(reader.rest);
                Item::Datum(schema.read(&mut reader, allowed).map_err(misfit)?)
            })
        })
    };
    while let start @ [_, ..] = input.fill_buf()? {
        // Five values in a block and a line feed are the same byte, and only a block has the marker behind it.
        let looks_like_lines = start.starts_with(b"\nObj\x01")
            || start.starts_with(b"\n")
                && start.ends_with(b"\n")
                && memchr::memmem::find(start, &marker).is_none()
                && start.len() < 1 << 16;
        let mut next_block = || {
            let count = avro_long(input)?;
            let block = avro_bytes(input)?;
            let is_whole = read_array(input)? == marker && count <= MAX_UNIT as i64;
            if is_whole { Ok((count, block)) } else { Err(invalid("a block does not end with the file's marker")) }
        };
        let (count, block) = match next_block() {
            Err(_) if looks_like_lines => {
                output.progress.record_end.set(0);
                return Err(invalid("lines follow an Avro file, which is therefore only the body of its first event"));
            }
            block => block?,
        };
        let content = decode(count, block, output);
        output.end_record(content)?;
    }
    Ok(())
}

pub(super) fn read_sequence(input: &mut dyn BufRead, output: &mut Output) -> io::Result<()> {
    output.progress.has_records.set(true);
    let (sequence::Header { key_class, value_class, compressed, in_blocks, codec_class, .. }, marker) =
        sequence::Header::read(input)?;
    let codec = codec_class.and_then(|class| Codec::named(&String::from_utf8_lossy(&class)));
    let text = value_class == sequence::TEXT_CLASS.as_bytes();
    let flumes_kind = key_class == sequence::KEY_CLASS.as_bytes()
        && (text || value_class == sequence::BYTES_CLASS.as_bytes())
        && compressed == in_blocks;
    let emit = |key: [u8; 8], values: &mut dyn BufRead, output: &mut Output| {
        if !flumes_kind {
            return Err(invalid("it is a SequenceFile of another kind than Flume writes"));
        }
        let len = if text { vint(values)? } else { read_u32(values)? as usize };
        output.emit(Item::Keyed(i64::from_be_bytes(key), &read_vec(values, len)?))
    };
    let decode_block = |count: usize, keys: &[u8], values: &[u8], output: &mut Output| {
        let codec = codec.ok_or_else(|| invalid("its codec is unknown"))?;
        let mut keys = unpack(codec, keys)?;
        let mut values = unpack(codec, values)?;
        (0..count).try_for_each(|_| emit(read_array(&mut keys)?, &mut values, output))
    };
    while !input.fill_buf()?.is_empty() {
        let len = read_u32(input)?;
        let content = if len != u32::MAX {
            read_u32(input)?;
            let mut record = io::Cursor::new(read_vec(input, len as usize)?);
            read_array(&mut record).and_then(|key| emit(key, &mut record, output))
        } else if read_array(input)? != marker {
            return Err(invalid("a sync marker is not the file's own"));
        } else if in_blocks != 0 && !input.fill_buf()?.is_empty() {
            let count = vint(input)?;
            let [_key_lengths, keys, _value_lengths, values] =
                [sized(input)?, sized(input)?, sized(input)?, sized(input)?];
            decode_block(count, &keys, &values, output)
        } else {
            Ok(())
        };
        output.end_record(content)?;
    }
    Ok(())
}

fn unpack(codec: Codec, mut packed: &[u8]) -> io::Result<io::Cursor<Vec<u8>>> {
    let mut plain = Vec::new();
    while !packed.is_empty() && plain.len() < MAX_UNIT {
        plain.extend(codec.read_unit(&mut packed, Default::default())?.unwrap_or_default());
    }
    Ok(io::Cursor::new(plain))
}
