//! The codecs of the blocks in an Avro container, at the levels that Avro for Java uses.

use std::io::{self, Read, Write};

use super::input::{MAX_UNIT, invalid};

/// Snappy never shrinks data more than so many times.
const MAX_SNAPPY_RATIO: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AvroCodec {
    Null,
    Deflate,
    Snappy,
    Bzip2,
    Xz,
    Zstandard,
}

impl AvroCodec {
    const ALL: [Self; 6] = [Self::Null, Self::Deflate, Self::Snappy, Self::Bzip2, Self::Xz, Self::Zstandard];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|codec| codec.name() == name)
    }

    /// The value of `avro.codec` in a container's header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Deflate => "deflate",
            Self::Snappy => "snappy",
            Self::Bzip2 => "bzip2",
            Self::Xz => "xz",
            Self::Zstandard => "zstandard",
        }
    }

    pub(super) fn compress(self, plain: Vec<u8>) -> io::Result<Vec<u8>> {
        match self {
            Self::Null => Ok(plain),
            Self::Deflate => {
                let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(&plain)?;
                encoder.finish()
            }
            Self::Snappy => {
                let mut packed = snap::raw::Encoder::new().compress_vec(&plain)?;
                packed.extend(crc32fast::hash(&plain).to_be_bytes());
                Ok(packed)
            }
            Self::Bzip2 => read_all(bzip2::bufread::BzEncoder::new(&plain[..], bzip2::Compression::best())),
            Self::Xz => read_all(liblzma::bufread::XzEncoder::new(&plain[..], 6)),
            Self::Zstandard => zstd::bulk::compress(&plain, 3),
        }
    }

    /// Each error means that the block is damaged. So none has the kind that stands for a file's torn end.
    pub(super) fn decompress(self, packed: Vec<u8>) -> io::Result<Vec<u8>> {
        let plain = match self {
            Self::Null => return Ok(packed),
            Self::Deflate => read_all(flate2::bufread::DeflateDecoder::new(&packed[..])),
            Self::Snappy => decompress_snappy(&packed),
            Self::Bzip2 => read_all(bzip2::bufread::BzDecoder::new(&packed[..])),
            Self::Xz => read_all(liblzma::bufread::XzDecoder::new(&packed[..])),
            Self::Zstandard => zstd::Decoder::with_buffer(&packed[..]).and_then(read_all),
        };
        plain.map_err(invalid)
    }
}

fn read_all(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match input.take(MAX_UNIT as u64).read_to_end(&mut bytes)? {
        MAX_UNIT => Err(invalid("an Avro block holds more than 1 GiB")),
        _ => Ok(bytes),
    }
}

fn decompress_snappy(block: &[u8]) -> io::Result<Vec<u8>> {
    let (packed, checksum) = block.split_last_chunk().ok_or_else(|| invalid("a Snappy block has no checksum"))?;
    if snap::raw::decompress_len(packed)? > MAX_UNIT.min(packed.len() * MAX_SNAPPY_RATIO) {
        return Err(invalid("a Snappy block claims an impossible length"));
    }
    let plain = snap::raw::Decoder::new().decompress_vec(packed)?;
    if crc32fast::hash(&plain) != u32::from_be_bytes(*checksum) {
        return Err(invalid("a Snappy block fails its checksum"));
    }
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_those_of_apache_avro() {
        for codec in AvroCodec::ALL {
            let theirs: apache_avro::Codec = codec.name().parse().unwrap();
            for plain in [Vec::new(), vec![0; 1 << 20], b"one block".repeat(999)] {
                let mut block = codec.compress(plain.clone()).unwrap();
                theirs.decompress(&mut block).unwrap();
                assert!(block == plain, "{codec:?}");
                theirs.compress(&mut block).unwrap();
                assert!(codec.decompress(block).unwrap() == plain, "{codec:?}");
            }
        }
    }

    #[test]
    fn a_block_that_is_cut_short_is_damaged() {
        for codec in AvroCodec::ALL.into_iter().filter(|codec| *codec != AvroCodec::Null) {
            let mut block = codec.compress((0..9999_u32).flat_map(u32::to_le_bytes).collect()).unwrap();
            block.truncate(block.len() / 2);
            assert_eq!(codec.decompress(block).unwrap_err().kind(), io::ErrorKind::InvalidData, "{codec:?}");
        }
    }
}
