//! Avro's binary encoding, read in place.

mod datum;
mod fingerprint;
mod schema;

pub use datum::{Datum, values_allowed};
pub use schema::{BadSchema, Logical, Schema, Type};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

pub const CUT_SHORT: Malformed = Malformed("the data ends in the middle of a value");

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    pub fn long(&mut self) -> Result<i64, Malformed> {
        let (zigzag, rest) = match self.rest {
            [low @ 0..0x80, rest @ ..] => (u64::from(*low), rest),
            [low, high @ 0..0x80, rest @ ..] => (u64::from(low & 0x7f) | u64::from(*high) << 7, rest),
            bytes => wide_varint(bytes)?,
        };
        self.rest = rest;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline]
    pub fn fixed(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..len).ok_or(CUT_SHORT)
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let len = usize::try_from(self.long()?).map_err(|_| Malformed("a length is negative"))?;
        self.fixed(len)
    }

    /// The number of items in the next block of an array or map; 0 at its end.
    #[inline]
    pub fn block(&mut self) -> Result<u64, Malformed> {
        let count = self.long()?;
        if count < 0 {
            self.long()?;
        }
        Ok(count.unsigned_abs())
    }

    /// Reads a map of strings or bytes.
    #[inline]
    pub fn map(&mut self, mut visit: impl FnMut(&'a [u8], &'a [u8])) -> Result<(), Malformed> {
        while let count @ 1.. = self.block()? {
            for _ in 0..count {
                visit(self.bytes()?, self.bytes()?);
            }
        }
        Ok(())
    }
}

#[cold]
fn wide_varint(bytes: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Ok((value, &bytes[index + 1..]));
        }
    }
    Err(if bytes.len() < 10 { CUT_SHORT } else { Malformed("a number is longer than ten bytes") })
}

#[inline]
pub fn put_long(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

pub fn put_map<K: AsRef<[u8]>, V: AsRef<[u8]>>(out: &mut Vec<u8>, entries: &[(K, V)]) {
    if !entries.is_empty() {
        put_long(out, entries.len() as i64);
    }
    for (key, value) in entries {
        put_bytes(out, key.as_ref());
        put_bytes(out, value.as_ref());
    }
    out.push(0);
}
