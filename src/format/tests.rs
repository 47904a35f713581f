use super::read::read;
use super::*;
use crate::base::event::BatchBuilder;
use crate::testing::{mutate, seeds};

pub(super) fn layouts() -> Vec<Layout> {
    use Codec::*;
    let codecs = [None].into_iter().chain([Gzip, Default, Deflate, Bzip2, Snappy, Lz4, Zstandard, Lzop].map(Some));
    let serializers = [
        Serializer::Text { headers: false, newline: true },
        Serializer::Sequence { text: true },
        Serializer::Sequence { text: false },
    ];
    let plain = codecs.flat_map(|codec| serializers.map(|serializer| (serializer, codec)));
    let avro = ["null", "deflate", "snappy", "bzip2", "xz", "zstandard"].map(|name| {
        (Serializer::Avro { bodies: false, codec: AvroCodec::named(name).unwrap(), block_bytes: 99 }, None)
    });
    let all = plain
        .filter(|pair| !matches!(pair, (Serializer::Sequence { .. }, Some(Lzop))))
        .chain(avro)
        .chain([(avro[0].0, Some(Gzip))]);
    all.map(|(serializer, codec)| Layout { serializer, codec, from_file_channel: false }).collect()
}

/// The file's name and its units, one for each body.
pub(super) fn write(layout: Layout, bodies: &[Vec<u8>]) -> (String, Vec<Vec<u8>>) {
    let mut encoder = Encoder::new(layout, Shape::default(), *b"0123456789abcdef");
    let mut batch = BatchBuilder::default();
    for body in bodies.iter() {
        batch.push(&[("timestamp", "1")], body);
    }
    let batch = batch.finish();
    let units = batch.events().map(|event| {
        let mut block = Block::default();
        layout.serialize(event, &Default::default(), 0, &mut block);
        encoder.next_unit(block).seal().unwrap()
    });
    (format!("F.1{}.tmp", layout.codec.map_or("", Codec::extension)), units.collect())
}

pub(super) fn bodies(name: &str, bytes: &[u8]) -> (Vec<Vec<u8>>, read::Reading) {
    let mut bodies = Vec::new();
    let reading = read(name, bytes, &mut |item| {
        bodies.push(item.text().to_vec());
        Ok(())
    });
    (bodies, reading)
}

#[test]
fn every_layout_reads_back_also_with_an_empty_and_a_huge_body() {
    let written = [b"one".to_vec(), Vec::new(), b"0123456789".repeat(60_000), b"last".to_vec()];
    for layout in layouts() {
        let (name, units) = write(layout, &written);
        let (read, reading) = bodies(&name, &[&units.concat(), layout.trailer()].concat());
        assert!(read == written && reading.stopped.is_none(), "{layout:?}: {reading:?}");
    }
}

#[test]
fn a_file_cut_anywhere_is_seen_as_torn_and_keeps_its_whole_units() {
    let written = ["first", "second", "third"].map(Vec::from);
    for layout in layouts() {
        let (name, units) = write(layout, &written);
        let whole = units.concat();
        let two = units[0].len() + units[1].len();
        for len in two..whole.len() {
            let reading = bodies(&name, &whole[..len]).1;
            assert!(reading.stopped.is_none() || reading.is_torn(), "{layout:?} cut at {len}: {reading:?}");
            let (kept, again) = bodies(&name, &[&whole[..reading.whole_len as usize], reading.trailer].concat());
            assert!(
                kept.len() >= 2 && written.starts_with(&kept) && again.stopped.is_none(),
                "{layout:?} cut at {len}: {again:?}"
            );
        }
    }
}

#[test]
fn content_counts_for_more_than_a_name() {
    let long = [b"x\x01".as_slice(), &b"some\x01columns ".repeat(200)].concat();
    for line in [b"plain text".as_slice(), b"x\x01y", b"x^2", &long] {
        for name in ["F.1.tmp", "F.1.snappy", "F.1.lz4.tmp", "F.1.lzo", "F.1.gz"] {
            assert_eq!(bodies(name, &[line, b"\n"].concat()).0, [line], "{name}");
        }
    }
    let layout = Layout {
        serializer: Serializer::Text { headers: false, newline: true },
        codec: Some(Codec::Default),
        from_file_channel: false,
    };
    for body in [b"short".to_vec(), (0..9000).flat_map(|number: u32| number.pow(2).to_string().into_bytes()).collect()]
    {
        let written = [body];
        assert_eq!(bodies("F.1.log", &write(layout, &written).1[0]).0, written);
    }
}

#[test]
fn an_unended_last_line_stays_in_binary_content_and_in_a_whole_gzip_member() {
    let serializer = Serializer::Text { headers: false, newline: false };
    for codec in [None, Some(Codec::Gzip), Some(Codec::Snappy)] {
        for (offset, binary) in [(1, true), (codec::TELLING_BYTES - 1, true), (codec::TELLING_BYTES, false)] {
            let written = [b"\n".repeat(offset), b"\0\nlast".to_vec()];
            let (name, units) = write(Layout { serializer, codec, from_file_channel: false }, &written);
            assert_eq!(
                bodies(&name, &units.concat()).1.stopped.is_none(),
                binary || codec == Some(Codec::Gzip),
                "{codec:?} {offset}"
            );
        }
    }
}

#[test]
fn lines_whose_bodies_are_compressed_are_whole() {
    for codec in [Codec::Gzip, Codec::Default, Codec::Bzip2, Codec::Zstandard] {
        let mut line = Vec::new();
        codec.compress(b"a message\nof two lines", &mut line).unwrap();
        line.push(b'\n');
        for file in [line.clone(), line.repeat(3), [&line[..], b"plain\n"].concat(), [&line[..16], b"\n"].concat()] {
            let (read, reading) = bodies("F.1.tmp", &file);
            assert!(reading.stopped.is_none() && reading.whole_len == file.len() as u64, "{codec:?}: {reading:?}");
            assert_eq!(read.iter().flat_map(|line| [line, &b"\n"[..]].concat()).collect::<Vec<_>>(), file);
        }
    }
}

#[test]
fn lines_that_begin_with_an_avro_file_are_not_torn() {
    let serializer = Serializer::Avro { bodies: false, codec: AvroCodec::named("null").unwrap(), block_bytes: 99 };
    let line =
        [&write(Layout { serializer, codec: None, from_file_channel: false }, &[b"x".to_vec()]).1[0], &b"\n"[..]]
            .concat();
    for file in [line.clone(), line.repeat(2), [&line[..], b"this is a line\n"].concat()] {
        let reading = bodies("F.1.tmp", &file).1;
        assert!(!reading.is_torn() && reading.whole_len == 0, "{reading:?}");
    }
}

#[test]
fn a_whole_block_that_cannot_be_decoded_is_not_torn() {
    let avro = Serializer::Avro { bodies: false, codec: AvroCodec::named("null").unwrap(), block_bytes: 99 };
    for (serializer, right, wrong, left) in [
        (avro, "null", "lzma", 0),
        (avro, "\"map\"", "\"mop\"", 0),
        (avro, "\x0csecond", "\x7esecond", 1),
        (Serializer::Sequence { text: true }, "LongWritable", "NullWritable", 0),
    ] {
        let (name, units) =
            write(Layout { serializer, codec: None, from_file_channel: false }, &["first", "second"].map(Vec::from));
        let mut file = units.concat();
        let at = memchr::memmem::find(&file, right.as_bytes()).unwrap();
        file[at..][..wrong.len()].copy_from_slice(wrong.as_bytes());
        let (read, reading) = bodies(&name, &file);
        assert!(reading.stopped.is_none() && reading.undecoded.is_some() && read.len() == left, "{wrong}: {reading:?}");
    }
}

#[test]
fn no_file_causes_a_panic() {
    let files: Vec<_> =
        layouts().into_iter().map(|layout| write(layout, &["first", "second"].map(Vec::from))).collect();
    for mut random in seeds(3000) {
        let (name, units) = &files[random.usize(..files.len())];
        let bytes = mutate(&mut random, &units.concat());
        assert!(bodies(name, &bytes).1.whole_len <= bytes.len() as u64);
    }
}
