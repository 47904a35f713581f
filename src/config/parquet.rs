//! A sink's `parquet.*` keys.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::file_options::{default_cluster, template};
use super::input::Context;
use super::metastore;
use super::section::Section;
use crate::format::Codec;
use crate::format::parquet::{Columns, Compression, HeaderColumn, Input, Mapping, Options};
use crate::sink::{self, ColumnSource, TableSettings};
use crate::time::Zone;

const SCHEMA: &str = "parquet.schema";
const URL: &str = "parquet.schemaURL";
const INPUT: &str = "parquet.input";
const DELIMITER: &str = "parquet.delimiter";
const HEADERS: &str = "parquet.headerColumns";
const REST: &str = "parquet.restColumn";

pub fn options(section: &Section) -> Option<Options> {
    let name = section.get("hdfs.codeC").unwrap_or("snappy");
    let compression = match (&*name.to_lowercase(), Codec::named(name)) {
        ("none" | "uncompressed", _) => Ok(Compression::None),
        (_, Some(Codec::Snappy)) => Ok(Compression::Snappy),
        ("zstd", _) | (_, Some(Codec::Zstandard)) => Ok(Compression::Zstandard),
        (_, Some(Codec::Gzip)) => Ok(Compression::Gzip),
        _ => Err(format!("Parquet files cannot have the codec `{name}`")),
    };
    Some(Options {
        int96: section.choice("parquet.timestamps", &[("micros", false), ("int96", true)]).unwrap_or(false),
        compression: section.parsed("hdfs.codeC", compression, "Write snappy, zstandard, gzip or none")?,
    })
}

pub fn has_avro_bodies(section: &Section) -> bool {
    section.get(INPUT).is_some_and(|input| input.eq_ignore_ascii_case("avro"))
}

/// For a sink that writes another type.
pub fn warn_of_keys(section: &Section) {
    let keys = section.child("parquet");
    keys.accept_all();
    if let Some(key) = keys.keys().first() {
        keys.warn(
            key,
            "the files are not Parquet, so the parquet.* keys have no effect",
            "Set hdfs.fileType = Parquet",
        );
    }
}

pub fn tables(section: &Section, sink: &sink::Settings, zone: Zone, context: &Context) -> Option<TableSettings> {
    let mut mapping = Mapping {
        input: input(section),
        headers: header_columns(section),
        rest: section.get(REST).map(str::to_owned),
        zone,
    };
    if mapping
        .headers
        .iter()
        .any(|own| mapping.rest.as_ref().is_some_and(|rest| rest.eq_ignore_ascii_case(&own.column)))
    {
        section.error(REST, format!("it is among {HEADERS} too"), "Give the rest a column of its own");
    }
    let refresh = section.seconds("parquet.schemaRefresh", 1, 30);
    let columns = match (section.get(SCHEMA), section.get(URL)) {
        (Some(_), Some(_)) => {
            section.error(URL, format!("{SCHEMA} is set too"), "Remove one of the two");
            return None;
        }
        (Some(text), None) => {
            let remedy =
                "Write columns as for Hive, as in `id bigint, tags array<string>`. `millpond schema` prints them";
            ColumnSource::Given(section.parsed(SCHEMA, Columns::parse(text), remedy)?)
        }
        (None, Some(url)) => from_url(section, url, sink, context)?,
        (None, None) if section.get("partition.table").is_some() => {
            let table = metastore::read(section, sink, context)?;
            ColumnSource::Metastore { table: table.name, metastore: table.metastore }
        }
        (None, None) if mapping.input == Input::Avro => ColumnSource::Body,
        (None, None) => {
            if let Some(key) = [INPUT, REST].into_iter().find(|key| section.get(key).is_some()) {
                let remedy = format!("Set {SCHEMA}, {URL} or partition.table");
                section.warn(key, "there is no schema, so the files have only the columns headers and body", remedy);
            }
            (mapping.input, mapping.rest) = (Input::Event, None);
            if mapping.headers.iter().any(|own| Columns::of_event().find(&own.column, 0).is_some()) {
                section.error(
                    HEADERS,
                    "the columns headers and body hold the event",
                    "Name another, as in column=header",
                );
            }
            ColumnSource::Given(Columns::of_event())
        }
    };
    if let ColumnSource::Given(columns) = &columns
        && mapping.input != Input::Event
    {
        check_named(section, columns, &mapping);
    }
    Some(TableSettings { columns, mapping, refresh })
}

fn input(section: &Section) -> Input {
    let is_delimited = section.choice(INPUT, &[("json", false), ("delimited", true), ("avro", false)]) == Some(true);
    if !is_delimited && section.get(DELIMITER).is_some() {
        section.warn(
            DELIMITER,
            "the bodies are not read as delimited, so this has no effect",
            format!("Set {INPUT} = delimited"),
        );
    }
    match () {
        () if is_delimited => Input::Delimited(delimiter(section.get(DELIMITER).unwrap_or(r"\001"))),
        () if has_avro_bodies(section) => Input::Avro,
        () => Input::Json,
    }
}

/// It may have quotes and escapes as in Hive or in Java. A backslash at its end stands for a blank that was trimmed.
pub fn delimiter(text: &str) -> String {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\\\?(?:(t)|([0-7]{3})|(?:u00|x)([[:xdigit:]]{2}))|\\(.?)").expect("a valid pattern")
    });
    let unquoted = ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    let plain = ESCAPE.replace_all(unquoted.filter(|inner| !inner.is_empty()).unwrap_or(text), |found: &Captures| {
        let code = |group, radix| char::from_u32(u32::from_str_radix(found.get(group)?.as_str(), radix).ok()?);
        let other = || found.get(4)?.as_str().chars().next();
        found.get(1).map(|_| '\t').or(code(2, 8)).or(code(3, 16)).or_else(other).unwrap_or(' ').to_string()
    });
    plain.into_owned()
}

/// Each is a column, or `column=header`.
fn header_columns(section: &Section) -> Vec<HeaderColumn> {
    let text = section.get(HEADERS).unwrap_or_default().split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let column = |word: &str| {
        let (column, header) = word.split_once('=').unwrap_or((word, word));
        if column.is_empty() || header.is_empty() {
            section.error(HEADERS, format!("`{word}` lacks a name"), "Write a column, or column=header");
        }
        HeaderColumn { column: column.to_owned(), header: header.to_owned() }
    };
    text.split([',', ' ', '\t']).filter(|word| !word.is_empty()).map(column).collect()
}

fn from_url(section: &Section, url: &str, sink: &sink::Settings, context: &Context) -> Option<ColumnSource> {
    let has_scheme = url.split_once(':').is_some_and(|(scheme, _)| !scheme.contains('/'));
    let url = if has_scheme { url.to_owned() } else { format!("file:{}", context.working_dir.join(url).display()) };
    let parsed = template(section, URL, &url)?;
    if parsed.grain().is_some() {
        section.error(
            URL,
            "a schema cannot be chosen by time",
            "Use only header escapes, as in /schemas/%{table}.avsc",
        );
    }
    let is_fixed = parsed.headers().next().is_none();
    if !url.starts_with("http://") && !url.starts_with("https://") {
        let place = section.parsed(
            URL,
            context.hadoop.locate(&url),
            "Write a local path, or an hdfs://, s3a:// or http:// address",
        )?;
        match (place.cluster.is_none() && is_fixed).then(|| std::fs::read(place.path)) {
            Some(Ok(bytes)) => _ = section.parsed(URL, Columns::of_file(&bytes), "Correct that file"),
            Some(Err(error)) => {
                section.warn(URL, format!("cannot read {}: {error}", place.path), "Events wait until it is there")
            }
            None => {}
        }
    }
    Some(ColumnSource::Url { url: parsed, default_cluster: default_cluster(&sink.store, context) })
}

fn check_named(section: &Section, columns: &Columns, mapping: &Mapping) {
    for HeaderColumn { column, .. } in &mapping.headers {
        match columns.find(column, 0) {
            None => section.warn(
                HEADERS,
                format!("the schema has no column {column}, so it is added as a string"),
                "Add it there",
            ),
            Some(index) if !columns.list()[index].is_scalar() => {
                section.error(
                    HEADERS,
                    format!("a header cannot fill {column}, which is nested"),
                    "Give it a plain type",
                );
            }
            Some(_) => {}
        }
    }
    if mapping
        .rest
        .as_ref()
        .and_then(|rest| columns.find(rest, 0))
        .is_some_and(|index| !columns.list()[index].takes_any_object())
    {
        section.error(REST, "its column cannot hold any JSON object", "Make it a string, or a map<string,string>");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_delimiter_may_be_spelled_as_in_hive_or_in_java() {
        let spellings =
            [r"\t", r"\\t", r"'\t'", r"\011", r"\001", r"\u0001", r"\x01", r"\ ", r"\", r"\\", r"\|", "||", "'"];
        let meant = ["\t", "\t", "\t", "\t", "\x01", "\x01", "\x01", " ", " ", "\\", "|", "||", "'"];
        assert_eq!(spellings.map(super::delimiter), meant);
    }
}
