//! Channels, and where their journals lie.

use super::input::Context;
use super::section::{ANY, POSITIVE, Section, is, to_seconds};
use super::{Agent, kafka, way_out};
use crate::java::flume_log::Dirs;
use crate::journal::{Kind, Limits, Settings};

const SMALL_CAPACITY: i64 = 10_000;

/// What tells the agent from others of its name on the machine.
fn tag(agent: &Agent) -> String {
    let read = agent.sources.first().and_then(|source| match source.settings.kafka() {
        Some(kafka) => Some(format!("{} {}", kafka.group(), kafka.topics)),
        None => source.settings.what_it_reads(),
    });
    match (agent.first_port(), read) {
        (None, Some(read)) => format!("{:08x}", crc32fast::hash(read.as_bytes())),
        (port, _) => port.unwrap_or(0).to_string(),
    }
}

/// Flume's directories for a file channel. There is at least one directory for data.
pub fn flume_dirs(section: &Section, context: &Context) -> Dirs {
    let usual = |name| context.home.join(".flume/file-channel").join(name);
    let named = |key| section.get(key).map(|dir| context.working_dir.join(dir));
    let listed = section.get("dataDirs").unwrap_or_default().split(',').map(str::trim).filter(|dir| !dir.is_empty());
    let data: Vec<_> = listed.map(|dir| context.working_dir.join(dir)).collect();
    let has_backup = section.get("useDualCheckpoints").is_some_and(|text| text.eq_ignore_ascii_case("true"));
    Dirs {
        data: if data.is_empty() { vec![usual("data")] } else { data },
        checkpoint: named("checkpointDir").unwrap_or_else(|| usual("checkpoint")),
        backup: named("backupCheckpointDir").filter(|_| has_backup),
    }
}

/// `agent` has its sources by now.
pub fn read(section: &Section, agent: &Agent, context: &Context) -> Option<Settings> {
    let is_kafka = section.get("type") == Some(kafka::CHANNEL);
    let kind = match section.required("type", "file") {
        Some(kind) if is_kafka || is(kind, "memory", "channel.MemoryChannel") => Kind::Memory,
        Some(kind) if is(kind, "file", "channel.file.FileChannel") => Kind::File,
        other => {
            if let Some(kind) = other {
                way_out::channel(section, kind);
            }
            section.accept_all();
            return None;
        }
    };
    if let Some(key) = section.child("encryption").keys().first() {
        section.child("encryption").accept_all();
        let remedy =
            "Put the journal on an encrypted volume, such as one with dm-crypt, and remove the encryption keys";
        section.error(
            &format!("encryption.{key}"),
            "the channel asks for encryption, and Millpond's journal is not encrypted",
            remedy,
        );
    }
    // Flume's memory channel forgives a malformed number, and its file channel does not.
    let number = |key| if kind == Kind::Memory { section.lenient_number(key, ANY) } else { section.number(key, ANY) };
    let (capacity, free, max_bytes) = match kind {
        Kind::Memory => (100, 64 << 20, Some(4 << 30)),
        Kind::File => (1_000_000, 500 << 20, None),
    };
    let capacity = number("capacity").filter(|events| *events > 0).unwrap_or(capacity);
    // Flume's Kafka channel ignores this key, so old files have it with any value.
    let capacity = if is_kafka { capacity.max(1_000_000) } else { capacity };
    if capacity <= SMALL_CAPACITY {
        let message = format!("with a capacity of {capacity} events, the channel is full as soon as its sink falters");
        section.warn(
            "capacity",
            message,
            format!(
                "Set {}.capacity = 10000000. Here it costs only disk, and only while there is a backlog",
                section.prefix
            ),
        );
    }
    section.accept("transactionCapacity");
    let limits = Limits {
        capacity: capacity as u64,
        keep_alive: to_seconds(number("keep-alive").unwrap_or(3)),
        min_free_bytes: section.number("minimumRequiredSpace", ANY).unwrap_or(free).max(1 << 20) as u64,
        max_bytes: section.number("maxJournalBytes", POSITIVE).map(|bytes| bytes as u64).or(max_bytes),
        max_unmatched_bytes: section.number("maxUnmatchedBytes", POSITIVE).unwrap_or(256 << 20) as u64,
    };
    let dir = if kind == Kind::Memory {
        section.accept("byteCapacity byteCapacityBufferPercentage");
        let state_dir = context
            .state_dir
            .as_ref()
            .ok_or_else(|| "this channel keeps a journal too, and there is no place for it".to_owned());
        section
            .parsed("type", state_dir, "Name a directory with --state-dir")?
            .join(format!("{}-{}-{}", agent.name, tag(agent), section.name()).replace('/', "_"))
    } else {
        section.accept(
            "checkpointInterval maxFileSize fsyncPerTransaction fsyncInterval \
             compressBackupCheckpoint checkpointOnClose use-fast-replay use-log-replay-v1 write-timeout checkpoint-timeout",
        );
        flume_dirs(section, context).data[0].join("millpond")
    };
    Some(Settings { name: section.name().to_owned(), dir, kind, limits })
}
