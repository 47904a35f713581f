//! From the bytes of a spool file to events, one piece of the file at a time.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};

use encoding_rs::Encoding;

use crate::base::event::BatchBuilder;
use crate::base::event::charset::Charset;
use crate::base::limits::{BATCH_OF_LINES, KIB, LONGEST_LINE, MIB};
use crate::format::AvroValues;
use crate::source::tail::files::OpenFile;

/// The bytes of the lines in one piece. Each line may get long headers.
const PIECE: usize = 128 * KIB;
/// A block of an Avro file cannot be split, and each of its values gets all headers.
const LARGEST_AVRO_PIECE: usize = 64 * MIB;

#[derive(Clone, Debug, PartialEq)]
pub enum Deserializer {
    Lines(LineOptions),
    /// Each value of an Avro container is an event. Its header has the schema itself, or its fingerprint.
    Avro {
        has_literal_schema: bool,
    },
    WholeFile {
        max_bytes: u64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct LineOptions {
    pub input: InputCharset,
    pub bad_bytes: BadBytes,
    /// A longer line is cut into several events. It counts units of UTF-16, as Java does.
    pub max_length: usize,
    pub output: Charset,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputCharset {
    Other(Charset),
    Utf16(&'static Encoding),
}

/// What becomes of bytes that are not in the charset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BadBytes {
    Fail,
    Replace,
    Ignore,
}

#[derive(Debug, thiserror::Error)]
pub enum BadFile {
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
    #[error("is not {charset} in the line at byte {offset}. Correct it, or set inputCharset or decodeErrorPolicy")]
    Undecodable { charset: &'static str, offset: u64 },
    #[error("has a line of more than {LONGEST_LINE} bytes at byte {0}. Break that line up")]
    LongLine(u64),
    #[error("is larger than deserializer.maxBlobLength = {0}. Raise that key")]
    TooLarge(u64),
    #[error("cannot be read as Avro: {0}. Write it again")]
    Avro(io::Error),
}

/// The events of a part of a file.
#[derive(Default)]
pub struct Piece {
    pub batch: BatchBuilder,
    /// Where the next piece begins.
    pub end: u64,
    pub cuts: u64,
}

type Headers = [(String, String)];

impl Deserializer {
    /// Reads the piece at `offset` of a file whose length is `len`.
    pub fn read(&self, file: &mut File, offset: u64, len: u64, headers: &Headers) -> Result<Piece, BadFile> {
        match self {
            _ if offset >= len => Ok(Piece { end: len, ..Piece::default() }),
            Self::Lines(options) => options.read(file, offset, len, headers),
            Self::Avro { has_literal_schema } => {
                read_avro(file, offset, *has_literal_schema, headers).map_err(BadFile::Avro)
            }
            Self::WholeFile { max_bytes } if len > *max_bytes => Err(BadFile::TooLarge(*max_bytes)),
            Self::WholeFile { .. } => {
                let mut piece = Piece { end: len, ..Piece::default() };
                piece.batch.push(headers, &file.read(offset, (len - offset) as usize)?);
                Ok(piece)
            }
        }
    }
}

impl InputCharset {
    fn line_feed(self) -> &'static [u8] {
        match self {
            Self::Other(_) => b"\n",
            Self::Utf16(encoding) if encoding == encoding_rs::UTF_16LE => b"\n\0",
            Self::Utf16(_) => b"\0\n",
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Other(charset) => charset.name(),
            Self::Utf16(encoding) => encoding.name(),
        }
    }

    /// The offsets behind the line feeds.
    fn line_ends(self, bytes: &[u8]) -> impl Iterator<Item = usize> {
        let width = self.line_feed().len();
        memchr::memmem::find_iter(bytes, self.line_feed())
            .filter(move |start| start % width == 0)
            .map(move |start| start + width)
    }

    /// `None` if the bytes are not in the charset, and that is to fail.
    fn decode(self, bytes: &[u8], bad_bytes: BadBytes) -> Option<Cow<'_, str>> {
        let (text, has_errors) = match self {
            Self::Other(Charset::Latin1) => (Charset::Latin1.decode(bytes), false),
            Self::Other(Charset::Other(encoding)) | Self::Utf16(encoding) => {
                encoding.decode_without_bom_handling(bytes)
            }
        };
        match bad_bytes {
            BadBytes::Fail if has_errors => None,
            BadBytes::Ignore if has_errors => Some(text.replace('\u{fffd}', "").into()),
            _ => Some(text),
        }
    }
}

impl LineOptions {
    fn read(&self, file: &mut File, offset: u64, len: u64, headers: &Headers) -> Result<Piece, BadFile> {
        let (input, start) = match Encoding::for_bom(&file.read(0, 3)?) {
            Some((encoding, bom)) if encoding == encoding_rs::UTF_8 => (InputCharset::Other(Charset::UTF_8), bom),
            Some((encoding, bom)) => (InputCharset::Utf16(encoding), bom),
            None => (self.input, 0),
        };
        let offset = offset.max(start as u64);
        let mut wanted = PIECE;
        let (bytes, mut ends) = loop {
            let bytes = file.read(offset, wanted.min(len.saturating_sub(offset) as usize))?;
            let mut ends: Vec<_> = input.line_ends(&bytes).collect();
            if bytes.len() < wanted && ends.last() != Some(&bytes.len()) && !bytes.is_empty() {
                ends.push(bytes.len());
            }
            if !ends.is_empty() || bytes.len() < wanted {
                break (bytes, ends.into_iter());
            } else if wanted > LONGEST_LINE {
                return Err(BadFile::LongLine(offset));
            }
            wanted = (wanted * 4).min(LONGEST_LINE + 2);
        };

        let mut piece = Piece::default();
        let mut start = 0;
        while piece.batch.bytes.len() < BATCH_OF_LINES
            && let Some(end) = ends.next()
        {
            let undecodable = BadFile::Undecodable { charset: input.name(), offset: offset + start as u64 };
            let text = input.decode(&bytes[start..end], self.bad_bytes).ok_or(undecodable)?;
            piece.cuts += self.add_line(text.strip_suffix('\n').unwrap_or(&text), headers, &mut piece.batch);
            start = end;
        }
        piece.end = if bytes.is_empty() { len } else { offset + start as u64 };
        Ok(piece)
    }

    /// Returns how often the line was cut.
    pub(super) fn add_line(&self, mut line: &str, headers: &Headers, batch: &mut BatchBuilder) -> u64 {
        let mut cuts = 0;
        loop {
            let (piece, rest) = line.split_at(self.len_of_piece(line));
            match self.output {
                output if output == Charset::UTF_8 => batch.push(headers, piece.as_bytes()),
                output => batch.push(headers, &output.encode(piece.to_owned())),
            }
            if rest.is_empty() {
                return cuts;
            }
            cuts += 1;
            line = rest;
        }
    }

    fn len_of_piece(&self, line: &str) -> usize {
        if line.len() <= self.max_length {
            return line.len();
        }
        let mut units = 0;
        let is_past_the_limit = |(index, char): &(usize, char)| {
            units += char.len_utf16();
            units > self.max_length && *index > 0
        };
        line.char_indices().find(is_past_the_limit).map_or(line.len(), |(index, _)| index)
    }
}

/// A piece is some whole blocks.
fn read_avro(mut file: &File, offset: u64, has_literal_schema: bool, headers: &Headers) -> io::Result<Piece> {
    file.rewind()?;
    let mut input = BufReader::new(file);
    let values = AvroValues::open(&mut input)?;
    let mut headers = headers.to_vec();
    headers.push(if has_literal_schema {
        ("flume.avro.schema.literal".to_owned(), values.schema.text.clone())
    } else {
        ("flume.avro.schema.hash".to_owned(), values.schema.fingerprint())
    });
    if offset > input.stream_position()? {
        input.seek(SeekFrom::Start(offset))?;
    }
    let mut piece = Piece::default();
    while piece.batch.bytes.len() < BATCH_OF_LINES && !input.fill_buf()?.is_empty() {
        values.read_block(&mut input, |value| {
            if piece.batch.bytes.len() <= LARGEST_AVRO_PIECE {
                piece.batch.push(&headers, value);
            }
        })?;
        if piece.batch.bytes.len() > LARGEST_AVRO_PIECE {
            return Err(io::Error::other("one block makes more than 64 MiB of events, with their headers"));
        }
    }
    piece.end = input.stream_position()?;
    Ok(piece)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn bodies(content: &[u8], max_length: usize, bad_bytes: BadBytes) -> Result<Vec<String>, String> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        let options =
            LineOptions { input: InputCharset::Other(Charset::UTF_8), bad_bytes, max_length, output: Charset::UTF_8 };
        let piece = Deserializer::Lines(options)
            .read(&mut file, 0, content.len() as u64, &[])
            .map_err(|why| why.to_string())?;
        assert_eq!(piece.end, content.len() as u64);
        Ok(piece.batch.finish().events().map(|event| String::from_utf8(event.body.to_vec()).unwrap()).collect())
    }

    #[test]
    fn a_file_gives_the_same_lines_however_it_is_saved() {
        let text = "é\u{10a}\u{a00}\r\n\nlast";
        let utf_16 =
            |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for content in
            [text.into(), format!("\u{feff}{text}\n").into(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)]
        {
            assert_eq!(bodies(&content, 2048, BadBytes::Fail).unwrap(), ["é\u{10a}\u{a00}\r", "", "last"]);
        }
    }

    #[test]
    fn a_long_line_is_cut_and_a_bad_byte_is_found() {
        assert_eq!(
            bodies("abcdé\nab😀\nabc\n".as_bytes(), 3, BadBytes::Fail).unwrap(),
            ["abc", "dé", "ab", "😀", "abc"]
        );
        assert!(bodies(b"ok\na\xffb\n", 9, BadBytes::Fail).unwrap_err().contains("not UTF-8 in the line at byte 3"));
        assert_eq!(bodies(b"a\xffb", 9, BadBytes::Replace).unwrap(), ["a\u{fffd}b"]);
        assert_eq!(bodies(b"a\xffb", 9, BadBytes::Ignore).unwrap(), ["ab"]);
    }
}
