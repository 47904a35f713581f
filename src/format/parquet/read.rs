//! Reading a Parquet file back, as a line of JSON for each row.

use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ::parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use ::parquet::record::{Field, Row};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, SecondsFormat};
use serde_json::Value as Json;

use super::value::{decimal_text, signed};
use crate::event::BatchBuilder;
use crate::format::input::invalid;
use crate::format::read::{Item, Visit};

const MAGIC: &[u8] = b"PAR1";
/// The byte behind the magic begins a page's header, and keeps a line of text from being taken for Parquet.
pub const START: &[u8] = b"PAR1\x15";

/// A file without its footer counts as torn, with nothing whole in it.
pub fn read(file: impl ChunkReader + 'static, visit: Visit) -> io::Result<()> {
    if file.get_bytes(file.len().saturating_sub(MAGIC.len() as u64), MAGIC.len()).map_err(invalid)? != MAGIC {
        return Err(io::Error::new(ErrorKind::UnexpectedEof, "it is Parquet without a footer"));
    }
    let rows = || {
        for row in SerializedFileReader::new(file).map_err(invalid)?.get_row_iter(None).map_err(invalid)? {
            let row = row.map_err(invalid)?;
            match as_event(&row).map(BatchBuilder::finish) {
                Some(batch) => batch.events().try_for_each(|event| visit(Item::Event(event)))?,
                None => visit(Item::Row(&object(&row)))?,
            }
        }
        Ok(())
    };
    // The crate's reader of rows panics at types that it does not know.
    catch_unwind(AssertUnwindSafe(rows))
        .unwrap_or_else(|_| Err(invalid("it is damaged, or has a type that Millpond does not write")))
}

/// Of a file that this process has just made.
pub fn first_row(file: bytes::Bytes) -> io::Result<Option<String>> {
    let reader = SerializedFileReader::new(file).map_err(invalid)?;
    let row = reader.get_row_iter(None).map_err(invalid)?.next();
    Ok(row.transpose().map_err(invalid)?.as_ref().map(object))
}

/// `None` unless the row is a whole event.
fn as_event(row: &Row) -> Option<BatchBuilder> {
    let mut columns = row.get_column_iter().map(|(name, field)| (name.as_str(), field));
    let (("headers", Field::MapInternal(headers)), ("body", Field::Bytes(body)), None) =
        (columns.next()?, columns.next()?, columns.next())
    else {
        return None;
    };
    let texts = headers
        .entries()
        .iter()
        .map(|entry| if let (Field::Str(name), Field::Str(value)) = entry { Some((name, value)) } else { None });
    let mut batch = BatchBuilder::default();
    batch.push(&texts.collect::<Option<Vec<_>>>()?, body.data());
    Some(batch)
}

fn object(row: &Row) -> String {
    let members: Vec<_> =
        row.get_column_iter().map(|(name, field)| format!("{}:{}", Json::from(&**name), json(field))).collect();
    format!("{{{}}}", members.join(","))
}

/// It spells each value so that a sink would read it as the same.
fn json(field: &Field) -> String {
    let time =
        |time: Option<DateTime<_>>| Json::from(time.map(|time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true)));
    let not_finite = |number: f64| Json::from(number.to_string().replace("inf", "Infinity"));
    match field {
        Field::Group(row) => return object(row),
        Field::ListInternal(list) => {
            return format!("[{}]", list.elements().iter().map(json).collect::<Vec<_>>().join(","));
        }
        Field::MapInternal(map) => {
            let name = |key: String| if key.starts_with('"') { key } else { Json::from(key).to_string() };
            let entries: Vec<_> =
                map.entries().iter().map(|(key, value)| format!("{}:{}", name(json(key)), json(value))).collect();
            return format!("{{{}}}", entries.join(","));
        }
        Field::Decimal(decimal) => {
            return signed(decimal.data())
                .map_or("null".to_owned(), |units| decimal_text(units, decimal.scale().clamp(0, 255) as usize));
        }
        Field::Float(number) if number.is_finite() => return format!("{number:?}"),
        Field::Double(number) if number.is_finite() => return format!("{number:?}"),
        Field::Float(number) => not_finite((*number).into()),
        Field::Double(number) => not_finite(*number),
        Field::Str(text) => Json::from(&**text),
        Field::Bytes(bytes) => BASE64_STANDARD.encode(bytes.data()).into(),
        Field::Date(days) => {
            DateTime::from_timestamp(i64::from(*days) * 86_400, 0).map(|time| time.date_naive().to_string()).into()
        }
        Field::TimestampMillis(ms) => time(DateTime::from_timestamp_millis(*ms)),
        Field::TimestampMicros(micros) => time(DateTime::from_timestamp_micros(*micros)),
        Field::TimeMillis(_) | Field::TimeMicros(_) | Field::Float16(_) => field.to_string().into(),
        _ => return field.to_string(),
    }
    .to_string()
}
