//! Reading lengths and bytes from a file that may be damaged.

use std::io::{self, BufRead, Read};

pub(super) const MAX_UNIT: usize = 1 << 30;

pub(super) fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

pub(super) fn read_array<const N: usize>(input: &mut dyn BufRead) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn read_u32(input: &mut dyn BufRead) -> io::Result<u32> {
    read_array(input).map(u32::from_be_bytes)
}

/// Takes memory only for bytes that are there.
pub(super) fn read_vec(input: &mut dyn BufRead, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(len.min(MAX_UNIT) as u64).read_to_end(&mut bytes)? < len {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it ends in the middle of a record"));
    }
    Ok(bytes)
}
