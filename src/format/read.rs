//! Reads back any file that Millpond or Flume wrote, and finds where its last whole record ends.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use super::codec::TELLING_BYTES;
use super::{Codec, avro_codec, container, sequence};
use crate::avro::{self, Shape};
use crate::event::{Event, JsonEvent};

pub(super) const MAX_UNIT: usize = 1 << 30;

/// One event, with as much of it as the format keeps.
pub enum Item<'a> {
    Body(&'a [u8]),
    Keyed(i64, &'a [u8]),
    Event(Event<'a>),
    Datum(&'a Shape, &'a [u8]),
}

impl Item<'_> {
    /// The body; or for an Avro datum, its JSON.
    pub fn text(&self) -> io::Result<std::borrow::Cow<'_, [u8]>> {
        Ok(match self {
            Self::Body(body) | Self::Keyed(_, body) | Self::Event(Event { body, .. }) => (*body).into(),
            Self::Datum(shape, datum) => {
                let reader = apache_avro::reader::datum::GenericDatumReader::builder(shape.schema()).build();
                let value =
                    reader.and_then(|reader| reader.read_value(&mut &**datum)).and_then(serde_json::Value::try_from);
                value.map_err(invalid)?.to_string().into_bytes().into()
            }
        })
    }

    pub fn json(&self) -> io::Result<JsonEvent> {
        Ok(match self {
            Self::Event(event) => (*event).into(),
            Self::Keyed(key, body) => JsonEvent::new([("timestamp".to_owned(), key.to_string())].into(), body),
            _ => JsonEvent::new(BTreeMap::new(), &self.text()?),
        })
    }
}

pub type Visit<'a> = &'a mut dyn FnMut(Item) -> io::Result<()>;

#[derive(Debug)]
pub struct Reading {
    /// The file is valid if it is cut here and `trailer` is added.
    pub whole_len: u64,
    pub trailer: &'static [u8],
    /// How far the reading got. A record is torn, and not damaged, if this is the end of the file.
    pub read_len: u64,
    /// What stopped the reading before the end of the file, if anything.
    pub stopped: Option<io::Error>,
}

pub fn read(name: &str, input: impl Read, visit: Visit) -> Reading {
    let progress = Progress::default();
    let result = peek(input).and_then(|(start, input)| {
        let mut input = Counted { inner: input, position: &progress.position };
        let container = start.starts_with(container::MAGIC) || start.starts_with(sequence::MAGIC);
        let Some(codec) = Codec::of_file(name, &start).filter(|_| !container && !start.is_empty()) else {
            return read_plain(&start, &mut input, visit, &|| progress.whole.set(progress.position.get()));
        };
        let checksums = codec.read_header(&mut input)?;
        progress.trailer.set(codec.trailer());
        let mut units = Units { codec, checksums, input: &mut input, unit: io::Cursor::default(), progress: &progress };
        let start = units.fill_buf()?.iter().copied().take(4).collect::<Vec<_>>();
        // A record that ends inside a unit is no place for a cut.
        let mark = || progress.whole.set(progress.drained.get().unwrap_or(progress.whole.get()));
        read_plain(&start, &mut units, visit, &mark)
    });
    if result.is_ok() {
        progress.whole.set(progress.position.get());
    }
    let whole_len = progress.whole.get();
    let ended = whole_len == 0 || result.is_ok() && progress.end_mark.get();
    Reading {
        whole_len,
        read_len: progress.position.get(),
        trailer: if ended { &[] } else { progress.trailer.get() },
        stopped: result.err(),
    }
}

#[derive(Default)]
struct Progress {
    position: Cell<u64>,
    whole: Cell<u64>,
    /// The position, while all that has been decompressed has also been read.
    drained: Cell<Option<u64>>,
    trailer: Cell<&'static [u8]>,
    end_mark: Cell<bool>,
}

fn peek(mut input: impl Read) -> io::Result<(Vec<u8>, impl BufRead)> {
    let mut start = Vec::new();
    (&mut input).take(TELLING_BYTES as u64).read_to_end(&mut start)?;
    Ok((start.clone(), BufReader::with_capacity(1 << 20, io::Cursor::new(start).chain(input))))
}

/// Calls `mark` after each whole record or block.
fn read_plain(start: &[u8], input: &mut dyn BufRead, visit: Visit, mark: &dyn Fn()) -> io::Result<()> {
    if start.starts_with(container::MAGIC) {
        read_container(input, visit, mark)
    } else if start.starts_with(sequence::MAGIC) {
        read_sequence(input, visit, mark)
    } else {
        read_lines(input, visit, mark)
    }
}

/// A NUL near the start means binary content. There a line feed may be any byte of a record, so it is no place for a cut.
fn read_lines(input: &mut dyn BufRead, visit: Visit, mark: &dyn Fn()) -> io::Result<()> {
    let (mut line, mut has_lines, mut binary, mut telling) = (Vec::new(), false, false, TELLING_BYTES);
    while input.take(MAX_UNIT as u64).read_until(b'\n', &mut line)? > 0 {
        binary |= line[..telling.min(line.len())].contains(&0);
        telling = telling.saturating_sub(line.len());
        let ended = line.pop_if(|last| *last == b'\n').is_some();
        // A file without any line end was written with appendNewline = false.
        if !ended && has_lines && !binary {
            return Err(invalid("its last line has no end"));
        }
        visit(Item::Body(&line))?;
        mark();
        has_lines = ended;
        line.clear();
    }
    Ok(())
}

fn read_container(input: &mut dyn BufRead, visit: Visit, mark: &dyn Fn()) -> io::Result<()> {
    fn long(input: &mut dyn BufRead) -> io::Result<i64> {
        let mut bytes = Vec::new();
        while bytes.len() < 10 && bytes.last().is_none_or(|byte| *byte >= 0x80) {
            bytes.extend(read_array::<1>(input)?);
        }
        avro::Reader::new(&bytes).long().map_err(invalid)
    }
    fn bytes(input: &mut dyn BufRead) -> io::Result<Vec<u8>> {
        let len = long(input)?;
        read_vec(input, len as usize)
    }
    read_array::<4>(input)?;
    let mut metadata = BTreeMap::new();
    while let Some(count) = Some(long(input)?).filter(|count| *count != 0) {
        if count < 0 {
            long(input)?;
        }
        for _ in 0..count.unsigned_abs() {
            metadata.insert(bytes(input)?, bytes(input)?);
        }
    }
    let marker: [u8; 16] = read_array(input)?;
    let text = |key: &str| metadata.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
    let codec = avro_codec(&text("avro.codec").unwrap_or("null".into()))
        .ok_or_else(|| unsupported("its Avro codec is unknown"))?;
    let shape = Shape::parse(text("avro.schema").unwrap_or_default().as_bytes()).map_err(unsupported)?;
    while !input.fill_buf()?.is_empty() {
        let (count, mut block) = (long(input)?, bytes(input)?);
        if read_array(input)? != marker || count > MAX_UNIT as i64 {
            return Err(invalid("a block does not end with the file's marker"));
        }
        codec.decompress(&mut block).map_err(invalid)?;
        let mut reader = avro::Reader::new(&block);
        for _ in 0..count {
            if shape.text == container::EVENT_SCHEMA {
                visit(Item::Event(Event::scan(&mut reader, |_, _| ()).map_err(invalid)?))?;
            } else {
                let start = reader.rest;
                shape.skip(&mut reader, 10_000 + start.len() * 16).map_err(invalid)?;
                visit(Item::Datum(&shape, &start[..start.len() - reader.rest.len()]))?;
            }
        }
        mark();
    }
    Ok(())
}

fn read_sequence(input: &mut dyn BufRead, visit: Visit, mark: &dyn Fn()) -> io::Result<()> {
    fn vint(input: &mut dyn BufRead) -> io::Result<usize> {
        match read_array(input)? {
            [small @ 0..0x80] => Ok(small.into()),
            [lead @ 0x8c..=0x8f] => Ok(read_vec(input, 0x90 - usize::from(lead))?
                .iter()
                .fold(0, |value, byte| value << 8 | usize::from(*byte))),
            _ => Err(invalid("a length is out of range")),
        }
    }
    fn sized(input: &mut dyn BufRead) -> io::Result<Vec<u8>> {
        let len = vint(input)?;
        read_vec(input, len)
    }
    read_array::<4>(input)?;
    let (key_class, value_class, flags) = (sized(input)?, sized(input)?, read_array::<2>(input)?);
    let text = value_class == sequence::TEXT_CLASS.as_bytes();
    if key_class != sequence::KEY_CLASS.as_bytes()
        || !text && value_class != sequence::BYTES_CLASS.as_bytes()
        || flags[0] != flags[1]
    {
        return Err(unsupported("it is a SequenceFile of another kind than Flume writes"));
    }
    let codec = match flags[0] {
        0 => None,
        _ => Some(
            Codec::named(&String::from_utf8_lossy(&sized(input)?))
                .ok_or_else(|| unsupported("its codec is unknown"))?,
        ),
    };
    for _ in 0..u64::from(read_u32(input)?) * 2 {
        sized(input)?;
    }
    let marker: [u8; 16] = read_array(input)?;
    let mut record = |keys: &mut dyn BufRead, values: Option<&mut dyn BufRead>| {
        let key = i64::from_be_bytes(read_array(keys)?);
        let values: &mut dyn BufRead = match values {
            Some(values) => values,
            None => keys,
        };
        let len = if text { vint(values)? } else { read_u32(values)? as usize };
        visit(Item::Keyed(key, &read_vec(values, len)?))
    };
    while !input.fill_buf()?.is_empty() {
        let len = read_u32(input)?;
        if len != u32::MAX {
            read_u32(input)?;
            record(&mut read_vec(input, len as usize)?.as_slice(), None)?;
        } else if read_array(input)? != marker {
            return Err(invalid("a sync marker is not the file's own"));
        } else if let Some(codec) = codec.filter(|_| input.fill_buf().map_or(true, |rest| !rest.is_empty())) {
            let count = vint(input)?;
            let mut column = || {
                let (packed, mut plain) = (sized(input)?, Vec::new());
                let mut packed = packed.as_slice();
                while !packed.is_empty() && plain.len() < MAX_UNIT {
                    plain.extend(codec.read_unit(&mut packed, (0, 0))?.unwrap_or_default());
                }
                io::Result::Ok(io::Cursor::new(plain))
            };
            let (_, mut keys, _, mut values) = (column()?, column()?, column()?, column()?);
            (0..count).try_for_each(|_| record(&mut keys, Some(&mut values)))?;
        }
        mark();
    }
    Ok(())
}

struct Counted<'a, R> {
    inner: R,
    position: &'a Cell<u64>,
}

/// The plain bytes of a compressed stream.
struct Units<'a> {
    codec: Codec,
    checksums: (usize, usize),
    input: &'a mut dyn BufRead,
    unit: io::Cursor<Vec<u8>>,
    progress: &'a Progress,
}

impl<R: BufRead> BufRead for Counted<'_, R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.position.set(self.position.get() + len as u64);
        self.inner.consume(len);
    }
}

impl BufRead for Units<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unit.fill_buf()?.is_empty() && !self.progress.end_mark.get() && !self.input.fill_buf()?.is_empty() {
            let unit = self.codec.read_unit(self.input, self.checksums)?;
            self.progress.end_mark.set(unit.is_none());
            self.unit = io::Cursor::new(unit.unwrap_or_default());
        }
        self.unit.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.unit.consume(len);
        let drained = self.unit.position() == self.unit.get_ref().len() as u64;
        self.progress.drained.set(drained.then(|| self.progress.position.get()));
    }
}

impl<R: BufRead> Read for Counted<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, out)
    }
}

impl Read for Units<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, out)
    }
}

fn read_buffered(input: &mut impl BufRead, out: &mut [u8]) -> io::Result<usize> {
    input.fill_buf()?.read(out).inspect(|len| input.consume(*len))
}

pub(super) fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

fn unsupported(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, cause.to_string())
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
