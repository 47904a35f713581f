//! Sinks other than HDFS, and what they share with it.

use std::time::Duration;

use super::agent::{Output, Sink};
use super::file_options::{roll_time, schemas, serializer};
use super::input::Context;
use super::section::{POSITIVE, Section, is};
use super::{avro_sink, hdfs_sink, kafka, way_out};
use crate::format::{Layout, Serializer};
use crate::java::template::{Directory, Template};
use crate::journal;
use crate::sink::{self, Late, Naming, Numbering, Rolls};
use crate::store::Address;

pub fn read(
    section: &Section,
    listed: &[String],
    channels: &[journal::Settings],
    context: &Context,
    now_ms: i64,
) -> Option<Sink> {
    let channel = section.required("channel", listed.first().map_or("c1", String::as_str));
    if let Some(name) = channel.filter(|name| !listed.iter().any(|known| known == name)) {
        section.error(
            "channel",
            format!("there is no channel `{name}`"),
            format!("Name one of: {}", listed.join(", ")),
        );
    }
    let from_file_channel = channels.iter().any(|own| Some(&*own.name) == channel && own.kind == journal::Kind::File);
    let output = match section.required("type", "hdfs") {
        Some(kind) if is(kind, "hdfs", "sink.hdfs.HDFSEventSink") => {
            Output::Files(hdfs_sink::read(section, from_file_channel, context, now_ms)?.into())
        }
        Some(kind) if is(kind, "file_roll", "sink.RollingFileSink") => {
            Output::Files(file_roll(section, from_file_channel, context)?.into())
        }
        Some(kind) if is(kind, "avro", "sink.AvroSink") => Output::Avro(avro_sink::read(section, context)?.into()),
        Some(kafka::SINK) => Output::Kafka(kafka::sink(section, context)?.into()),
        Some(kind) if is(kind, "logger", "sink.LoggerSink") => Output::Discard {
            log_bytes: Some(section.lenient_number("maxBytesToLog", 0..=i64::MAX).unwrap_or(16) as usize),
        },
        Some(kind) if is(kind, "null", "sink.NullSink") => {
            section.accept("batchSize logEveryNEvents");
            Output::Discard { log_bytes: None }
        }
        other => {
            if let Some(kind) = other {
                way_out::sink(section, kind);
            }
            section.accept_all();
            return None;
        }
    };
    Some(Sink { name: section.name().to_owned(), channel: channel?.to_owned(), output, behind: Vec::new() })
}

fn file_roll(section: &Section, from_file_channel: bool, context: &Context) -> Option<sink::Settings> {
    let choices = [("default", Numbering::Series), ("rolltime", Numbering::OpeningTime(context.zone.zone))];
    let naming = Naming {
        prefix: Template::literal(section.get("sink.pathManager.prefix").unwrap_or_default()),
        numbering: section.choice("sink.pathManager", &choices).unwrap_or(Numbering::Series),
        ending: section.get("sink.pathManager.extension").map(|extension| format!(".{extension}")).unwrap_or_default(),
        in_use_prefix: ".".to_owned(),
        in_use_suffix: ".tmp".to_owned(),
    };
    let rolls = Rolls { interval: roll_time(section, "sink.rollInterval", 30), ..Rolls::default() };
    let batch_size = section.number("sink.batchSize", POSITIVE).unwrap_or(100) as u64;
    let serializer = serializer(section, "sink.serializer");
    let store = Address::new(None);
    let schemas = matches!(serializer, Some(Serializer::Avro { bodies: true, .. }))
        .then(|| schemas(&section.child("sink.serializer"), &store, context));
    let directory = context.working_dir.join(section.required("sink.directory", "/var/log/events")?);
    let layout = Layout { serializer: serializer?, codec: None, from_file_channel };
    Some(sink::Settings {
        store,
        directory: Directory::new(Template::literal(&directory.to_string_lossy())),
        naming,
        calendar: None,
        local_time: false,
        directory_calendar: None,
        layout,
        merge: super::partitions::merge_options(section, &layout, &rolls),
        schemas,
        tables: None,
        rolls,
        max_open_files: 5000,
        batch_size,
        reopen: false,
        partition: None,
        late: Late { divert_to: None, roll_interval: Duration::MAX },
    })
}
