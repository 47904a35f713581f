//! Hadoop's compression codecs, each in the framing that Hadoop gives it.

use std::cell::RefCell;
use std::io::{self, BufRead, Read};

use bytes::BufMut;
use libdeflater::{CompressionLvl, Compressor};

use super::input::{MAX_UNIT, invalid, read_array, read_u32, read_vec};

const LZOP_MAGIC: &[u8] = b"\x89LZO\x00\r\n\x1a\n";
/// How much of a file tells its codec, and whether it is text.
pub const TELLING_BYTES: usize = 1024;
/// The lowest level at which files stay within 5% of those of zlib's default.
const DEFLATE_LEVEL: i32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    Gzip,
    Default,
    Deflate,
    Bzip2,
    Snappy,
    Lz4,
    Zstandard,
    Lzop,
}

/// How many checksums a block of lzop has, of its plain and of its packed data.
#[derive(Clone, Copy, Default)]
pub(super) struct Checksums {
    plain: usize,
    packed: usize,
}

/// Class, extension, and the most plain bytes in a chunk: Hadoop's readers have a buffer of 256 KiB.
const CODECS: [(Codec, &str, &str, usize); 8] = [
    (Codec::Gzip, "org.apache.hadoop.io.compress.GzipCodec", ".gz", 0),
    (Codec::Default, "org.apache.hadoop.io.compress.DefaultCodec", ".deflate", 0),
    (Codec::Deflate, "org.apache.hadoop.io.compress.DeflateCodec", ".deflate", 0),
    (Codec::Bzip2, "org.apache.hadoop.io.compress.BZip2Codec", ".bz2", 0),
    (Codec::Snappy, "org.apache.hadoop.io.compress.SnappyCodec", ".snappy", 218_422),
    (Codec::Lz4, "org.apache.hadoop.io.compress.Lz4Codec", ".lz4", 261_100),
    (Codec::Zstandard, "org.apache.hadoop.io.compress.ZStandardCodec", ".zst", 0),
    (Codec::Lzop, "com.hadoop.compression.lzo.LzopCodec", ".lzo", 245_693),
];

thread_local! {
    // Compressors belong to threads, so that thousands of open files need none of their own.
    static DEFLATER: RefCell<Compressor> = RefCell::new(Compressor::new(CompressionLvl::new(DEFLATE_LEVEL).unwrap_or_default()));
    static SNAPPY: RefCell<snap::raw::Encoder> = RefCell::new(snap::raw::Encoder::new());
}

impl Codec {
    /// By class, or by its simple name with or without `Codec`, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let matches = |class: &str| {
            let simple = class.rsplit('.').next().unwrap_or(class);
            class == name || [simple, simple.trim_end_matches("Codec")].iter().any(|own| own.eq_ignore_ascii_case(name))
        };
        CODECS.iter().find(|(_, class, ..)| matches(class)).map(|(codec, ..)| *codec)
    }

    /// By a file's first bytes, or for the codecs that have no signature, by its name.
    pub fn of_file(name: &str, start: &[u8]) -> Option<Self> {
        let named = |codec: Self| codec.is_named_in(name);
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, 0x41 | 0x72, ..] => Some(Self::Bzip2),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstandard),
            [b'x', 0x9c | 0xda, ..] => Some(Self::Default),
            // Text can begin like this too.
            [b'x', 0x01 | b'^', ..] if named(Self::Default) || inflates(start) => Some(Self::Default),
            _ if start.starts_with(LZOP_MAGIC) => Some(Self::Lzop),
            // A Snappy chunk repeats the length of its block.
            [0, a, b, c, 0, _, _, _, chunk @ ..]
                if snap::raw::decompress_len(chunk)
                    .is_ok_and(|len| len > 0 && len as u32 == u32::from_be_bytes([0, *a, *b, *c])) =>
            {
                Some(Self::Snappy)
            }
            [0, ..] => [Self::Snappy, Self::Lz4].into_iter().find(|codec| named(*codec)),
            // Cut inside its signature.
            _ if start.len() < LZOP_MAGIC.len() && !start.ends_with(b"\n") => {
                CODECS.iter().map(|(codec, ..)| *codec).find(|codec| named(*codec))
            }
            _ => None,
        }
    }

    pub(super) fn is_named_in(self, name: &str) -> bool {
        // What stands before the counter is the prefix, which may hold any word.
        let words = name.rsplit(|letter: char| !letter.is_ascii_alphanumeric());
        let mut ending = words.take_while(|word| !word.starts_with(|letter: char| letter.is_ascii_digit()));
        ending.any(|word| word == &self.extension()[1..]) && name.contains(self.extension())
    }

    /// Whether a whole unit holds whole events. A block of the other codecs ends wherever its buffer is full.
    pub(super) fn ends_with_events(self) -> bool {
        !matches!(self, Self::Snappy | Self::Lz4 | Self::Lzop)
    }

    pub fn class(self) -> &'static str {
        CODECS[self as usize].1
    }

    pub fn extension(self) -> &'static str {
        CODECS[self as usize].2
    }

    /// What a file begins with.
    pub fn header(self) -> Vec<u8> {
        if self != Self::Lzop {
            return Vec::new();
        }
        // Versions, method LZO1X-1, level 5, no flags, mode 0644, time 0, no name.
        let fields = b"\x10\x10\x20\x60\x09\x40\x01\x05\0\0\0\0\0\0\x81\xa4\0\0\0\0\0\0\0\0\0";
        [LZOP_MAGIC, fields, &adler2::adler32_slice(fields).to_be_bytes()].concat()
    }

    pub fn trailer(self) -> &'static [u8] {
        if self == Self::Lzop { &[0; 4] } else { &[] }
    }

    /// Appends one complete unit. It holds no empty block, which readers take for the end of the file.
    pub fn compress(self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Gzip | Self::Default | Self::Deflate => DEFLATER.with_borrow_mut(|deflater| {
                let bound = deflater.gzip_compress_bound(plain.len());
                let compress = if self == Self::Gzip { Compressor::gzip_compress } else { Compressor::zlib_compress };
                fill(out, bound, |room| compress(deflater, plain, room).map_err(io::Error::other)).map(drop)
            }),
            Self::Bzip2 => bzip2::bufread::BzEncoder::new(plain, bzip2::Compression::best()).read_to_end(out).map(drop),
            Self::Zstandard => zstd::bulk::compress(plain, 3).map(|packed| out.extend(packed)),
            Self::Snappy | Self::Lz4 | Self::Lzop => plain.chunks(CODECS[self as usize].3).try_for_each(|chunk| {
                out.put_u32(chunk.len() as u32);
                out.put_u32(0);
                let start = out.len();
                let len = self.compress_chunk(chunk, out)?;
                out[start - 4..start].copy_from_slice(&(len as u32).to_be_bytes());
                Ok(())
            }),
        }
    }

    fn compress_chunk(self, chunk: &[u8], out: &mut Vec<u8>) -> io::Result<usize> {
        match self {
            Self::Snappy => fill(out, snap::raw::max_compress_len(chunk.len()), |room| {
                Ok(SNAPPY.with_borrow_mut(|encoder| encoder.compress(chunk, room))?)
            }),
            Self::Lz4 => fill(out, lz4_flex::block::get_maximum_output_size(chunk.len()), |room| {
                lz4_flex::block::compress_into(chunk, room).map_err(io::Error::other)
            }),
            _ => {
                let packed = lzokay::compress::compress(chunk).map_err(io::Error::other)?;
                // Equal lengths tell lzop that the block is stored as it is.
                let smaller = if packed.len() < chunk.len() { &packed } else { chunk };
                out.extend_from_slice(smaller);
                Ok(smaller.len())
            }
        }
    }

    /// Reads what [`Self::header`] stands for.
    pub(super) fn read_header(self, input: &mut dyn BufRead) -> io::Result<Checksums> {
        if self != Self::Lzop {
            return Ok(Checksums::default());
        }
        let header: [u8; 34] = read_array(input)?;
        read_vec(input, usize::from(header[33]) + 4)?;
        let flag =
            |bit: u32| (u32::from_be_bytes([header[17], header[18], header[19], header[20]]) >> bit & 1) as usize;
        Ok(Checksums { plain: flag(0) + flag(8), packed: flag(1) + flag(9) })
    }

    /// Reads one unit, or one block of it. `None` at an end mark.
    pub(super) fn read_unit(self, input: &mut dyn BufRead, checksums: Checksums) -> io::Result<Option<Vec<u8>>> {
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(input)),
            Self::Default | Self::Deflate => Box::new(flate2::bufread::ZlibDecoder::new(input)),
            Self::Bzip2 => Box::new(bzip2::bufread::BzDecoder::new(input)),
            Self::Zstandard => Box::new(zstd::Decoder::with_buffer(input)?.single_frame()),
            Self::Snappy | Self::Lz4 | Self::Lzop => return self.read_block(input, checksums),
        };
        let mut plain = Vec::new();
        match decoder.take(MAX_UNIT as u64).read_to_end(&mut plain)? {
            MAX_UNIT => Err(io::Error::new(io::ErrorKind::FileTooLarge, "a compressed unit holds more than 1 GiB")),
            _ => Ok(Some(plain)),
        }
    }

    fn read_block(self, input: &mut dyn BufRead, checksums: Checksums) -> io::Result<Option<Vec<u8>>> {
        let total = read_u32(input)? as usize;
        if total == 0 {
            // Flume leaves empty blocks in Snappy and LZ4 files, with data behind them.
            return Ok((self != Self::Lzop).then(Vec::new));
        }
        let mut plain = Vec::new();
        while plain.len() < total {
            let len = read_u32(input)? as usize;
            read_vec(input, 4 * (checksums.plain + if len < total { checksums.packed } else { 0 }))?;
            let packed = read_vec(input, len)?;
            // None of these codecs shrinks data more than 256 times.
            let room = (total - plain.len()).min(len * 256);
            let added = fill(&mut plain, room, |room| match self {
                Self::Snappy => snap::raw::Decoder::new().decompress(&packed, room).map_err(invalid),
                Self::Lz4 => lz4_flex::block::decompress_into(&packed, room).map_err(invalid),
                _ if len == total => packed.as_slice().read(room),
                _ => lzokay::decompress::decompress(&packed, room).map_err(invalid),
            })?;
            if added == 0 || plain.len() > MAX_UNIT {
                return Err(invalid("a block does not have the length that it claims"));
            }
        }
        Ok(Some(plain))
    }
}

fn inflates(start: &[u8]) -> bool {
    match io::copy(&mut flate2::bufread::ZlibDecoder::new(start), &mut io::sink()) {
        Ok(_) => true,
        Err(error) => error.kind() == io::ErrorKind::UnexpectedEof && start.len() == TELLING_BYTES,
    }
}

/// Lets `write` use up to `bound` more bytes of `out`, and keeps those that it used.
fn fill(out: &mut Vec<u8>, bound: usize, write: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
    let start = out.len();
    out.resize(start + bound, 0);
    write(&mut out[start..]).inspect(|len| out.truncate(start + len))
}
