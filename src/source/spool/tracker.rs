//! Flume's tracker file, which has the position in the one file that is being read. Millpond takes that position over,
//! and keeps the file up so that Flume can take over again. The functions block.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::deserializer::Deserializer;
use super::settings::Settings;
use crate::base::avro::{self, Reader};
use crate::format::AvroValues;
use crate::source::tail::RealFiles;
use crate::source::tail::files::{Files, OpenFile};

const SCHEMA: &str = r#"{"type":"record","name":"TransferStateFileMeta","namespace":"org.apache.flume.serialization","fields":[{"name":"offset","type":"long"}]}"#;
const MARKER: &[u8; 16] = b"millpond-tracker";

pub struct Tracked {
    pub file: PathBuf,
    pub offset: u64,
    /// When the tracker was last written. A file that is newer is another file of the same name.
    pub modified_ms: i64,
}

fn path(settings: &Settings) -> PathBuf {
    settings.tracker_dir.join(".flumespool-main.meta")
}

/// In an Avro file, Flume's position is that of the marker before a block.
fn shift(settings: &Settings) -> u64 {
    if matches!(settings.deserializer, Deserializer::Avro { .. }) { MARKER.len() as u64 } else { 0 }
}

pub fn read(settings: &Settings) -> io::Result<Option<Tracked>> {
    let file = match File::open(path(settings)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let stat = file.stat()?;
    if stat.len == 0 {
        return Ok(None);
    }
    let mut input = BufReader::new(file);
    let values = AvroValues::open(&mut input)?;
    let mut offset = 0;
    // Flume does not sync the file, so its last block may be torn.
    while !input.fill_buf()?.is_empty()
        && values.read_block(&mut input, |value| offset = Reader::new(value).long().unwrap_or(0)).is_ok()
    {}
    let name = values.metadata.get(&b"file"[..]).map(|name| String::from_utf8_lossy(name).into_owned());
    let offset = u64::try_from(offset).ok().filter(|offset| *offset > 0).map(|offset| offset + shift(settings));
    Ok(name.zip(offset).map(|(name, offset)| Tracked { file: name.into(), offset, modified_ms: stat.modified_ms }))
}

pub fn write(settings: &Settings, file: &Path, offset: u64) -> io::Result<()> {
    let mut content = b"Obj\x01".to_vec();
    avro::put_map(&mut content, &[("avro.schema", SCHEMA), ("file", &file.to_string_lossy())]);
    content.extend(MARKER);
    let mut value = Vec::new();
    avro::put_long(&mut value, offset.saturating_sub(shift(settings)) as i64);
    avro::put_long(&mut content, 1);
    avro::put_bytes(&mut content, &value);
    content.extend(MARKER);
    RealFiles.replace(&path(settings), &content)
}

pub fn remove(settings: &Settings) {
    // There is none after a short file, and one that stays is older than any later file of that name.
    let _ = std::fs::remove_file(path(settings));
}
