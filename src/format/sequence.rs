//! Hadoop's SequenceFile, with the event's timestamp as the key and its body as the value.

use std::io;

use bytes::BufMut;

use super::block::Block;
use super::codec::Codec;

pub const MAGIC: &[u8] = b"SEQ\x06";
pub const KEY_CLASS: &str = "org.apache.hadoop.io.LongWritable";
pub const TEXT_CLASS: &str = "org.apache.hadoop.io.Text";
pub const BYTES_CLASS: &str = "org.apache.hadoop.io.BytesWritable";
const KEY_LEN: usize = 8;

/// How many bytes follow the first of Hadoop's variable-length number.
fn vint_tail(value: usize) -> usize {
    if value < 128 { 0 } else { value.ilog2() as usize / 8 + 1 }
}

fn put_vint(out: &mut Vec<u8>, value: usize) {
    match vint_tail(value) {
        0 => out.push(value as u8),
        tail => {
            out.push(0x90 - tail as u8);
            out.put_uint(value as u64, tail);
        }
    }
}

fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    put_vint(out, bytes.len());
    out.extend_from_slice(bytes);
}

fn put_marker(out: &mut Vec<u8>, marker: &[u8; 16]) {
    out.put_i32(-1);
    out.extend_from_slice(marker);
}

#[inline]
pub fn append(block: &mut Block, codec: Option<Codec>, key: i64, body: &[u8], text: bool) {
    let value_len = body.len() + if text { 1 + vint_tail(body.len()) } else { 4 };
    if codec.is_some() {
        block.keys.put_i64(key);
        put_vint(&mut block.lengths, value_len);
    } else {
        block.data.put_u32((KEY_LEN + value_len) as u32);
        block.data.put_u32(KEY_LEN as u32);
        block.data.put_i64(key);
    }
    if text {
        put_vint(&mut block.data, body.len());
    } else {
        block.data.put_u32(body.len() as u32);
    }
    block.data.extend_from_slice(body);
}

pub fn seal(mut block: Block, codec: Option<Codec>, text: bool) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    if block.first {
        out.extend_from_slice(MAGIC);
        put_sized(&mut out, KEY_CLASS.as_bytes());
        put_sized(&mut out, if text { TEXT_CLASS } else { BYTES_CLASS }.as_bytes());
        out.put_bytes(codec.is_some().into(), 2);
        if let Some(codec) = codec {
            put_sized(&mut out, codec.class().as_bytes());
        }
        out.put_u32(0);
        out.extend_from_slice(&block.marker);
    }
    let Some(codec) = codec else {
        put_marker(&mut block.data, &block.marker);
        block.data.splice(..0, out);
        return Ok(block.data);
    };
    put_marker(&mut out, &block.marker);
    put_vint(&mut out, block.count as usize);
    for column in [&vec![KEY_LEN as u8; block.count as usize], &block.keys, &block.lengths, &block.data] {
        let mut packed = Vec::new();
        codec.compress(column, &mut packed)?;
        put_sized(&mut out, &packed);
    }
    Ok(out)
}
