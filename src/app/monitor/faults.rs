//! Everything in a report that needs a person. `docs/reference/faults.md` says what to do about each kind.
//!
//! Every lasting error in the log has a fault here, and so has every limit that drops or skips something. These have none:
//!
//! - Events that an interceptor, an optional channel, a `null` sink or `selector.unmatched` drops, and fields that
//!   `parquet.restColumn = none` drops. The configuration asks for it, and the source's account shows it.
//! - Tombstones, which hold no value.
//! - One lost reply, stalled connection or abandoned batch. Nobody can act on it, and a run of them is a fault.
//! - Late events without a marker, or with `partition.late = divert`. No reader has relied on their absence.
//! - Files that begin with too few replicas, or are closed early for want of room. No event is affected.
//! - Lines that the log has dropped. Each fault stands here too.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::app::pipeline::status::{ChannelStatus, SinkStatus, SourceStatus, Status};
use crate::base::limits::{LATELY, LONG_DOUBT, LONG_TRANSACTION, SENDERS, UNMARKED_DIRECTORIES};
use crate::java::time;
use crate::journal::UNMATCHED_LIMIT;
use crate::journal::rejects::RejectFile;
use crate::partition::{self, Step};
use crate::sink::ColumnFindingKind;
use crate::source::ProblemKind;
use crate::source::kafka::IncidentKind;

pub const PAUSED: &str = "PAUSED";
/// How many entries of a long list one fault names.
const NAMED: usize = 5;
/// How long past `partition.delay` a period may wait for a sender before that is a fault. Until then, the sender may
/// have passed at a collector that has not published yet.
const AWAITED_TOO_LONG_MS: i64 = 60_000;
/// How far retention may be behind the clock before that is a fault.
const EXPIRY_LAGS_MS: i64 = 86_400_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// A few words in capitals, which stay the same in later releases.
    pub kind: String,
    /// The text says where the fault is, why, and what to do.
    pub text: String,
}

fn fault(kind: &str, text: impl Into<String>) -> Fault {
    Fault { kind: kind.to_owned(), text: text.into() }
}

pub fn all(status: &Status, refused_file: Option<&str>, out_of_descriptors: bool) -> Vec<Fault> {
    let mut faults: Vec<_> = status.not_ready.iter().map(|why| fault("NOT READY", why)).collect();
    faults.extend(out_of_descriptors.then(|| {
        fault(
            "NO DESCRIPTORS",
            "the process can open no more files or sockets. Raise its limit (ulimit -Hn), and restart it",
        )
    }));
    faults.extend(refused_file.map(|why| fault("THE CHANGED FILE IS REFUSED", why)));
    faults.extend(status.journal_faults.iter().map(|why| fault("JOURNAL", why)));
    faults.extend(status.flume_backlogs.iter().map(|why| fault("FLUME BACKLOG", why)));
    if let Some(why) = &status.reply_marks_fault {
        faults.push(fault("NO REPLY MARKS", format!("a kill would store the batches in flight twice: {why}")));
    }
    faults.extend(status.sources.iter().flat_map(|one| source(one, status.now_ms)));
    faults.extend(status.sources.iter().filter_map(slow_senders));
    faults.extend(status.sources.iter().flat_map(|one| lines(one, status.now_ms)));
    faults.extend(status.sources.iter().filter_map(|one| copied_senders(one, status.now_ms)));
    faults.extend(status.sources.iter().filter_map(|one| senders_with_faults(one, status.now_ms)));
    faults.extend(status.channels.iter().filter_map(|one| doubts(one, status.now_ms)));
    faults.extend(status.sources.iter().filter_map(removed_records));
    faults.extend(status.sources.iter().flat_map(kafka_partitions));
    faults.extend(status.channels.iter().flat_map(|one| channel(one, &status.sinks)));
    faults.extend(status.channels.iter().flat_map(rejects));
    faults.extend(status.sinks.iter().flat_map(|one| sink(one, status.now_ms)));
    faults.extend(status.partitions.iter().flat_map(partitions));
    faults.extend(status.partitions.iter().flat_map(markers));
    faults.extend(status.partitions.iter().flat_map(|one| upkeep(one, status.now_ms)));
    faults
}

fn some_of(names: impl IntoIterator<Item = String>) -> Option<String> {
    let names: Vec<_> = names.into_iter().collect();
    let more = if names.len() > NAMED { format!(" and {} more", names.len() - NAMED) } else { String::new() };
    (!names.is_empty()).then(|| names[..names.len().min(NAMED)].join(", ") + more.as_str())
}

fn source(source: &SourceStatus, now_ms: i64) -> Vec<Fault> {
    let name = &source.name;
    let mut faults = Vec::new();
    let failing: Vec<_> = source.failing_senders(now_ms).collect();
    for (sender, failures) in failing.iter().take(NAMED) {
        let seconds = (failures.last_ms - failures.first_ms) / 1000;
        let text = format!(
            "{} calls of {sender} to source {name} have failed in {seconds} s. The last: {}",
            failures.calls, failures.cause
        );
        faults.push(fault("FAILING SENDERS", text));
    }
    if failing.len() > NAMED {
        faults.push(fault("FAILING SENDERS", format!("source {name} has {} more", failing.len() - NAMED)));
    }
    if let Some(why) = &source.certificate_fault {
        faults.push(fault(
            "CERTIFICATE",
            format!("source {name} cannot use its changed files, and the next start would fail: {why}"),
        ));
    }
    if source.routing.guessed_time.is_recent(now_ms) {
        let sample = source.routing.bad_time.get().unwrap_or_default();
        let remedy = "Correct the keys of event_time. If such events are expected, set its onFailure = receipt";
        faults.push(fault(
            "UNREADABLE TIMES",
            format!("source {name} has found no time in some events, and has used their time of arrival. The last: {sample}. {remedy}"),
        ));
    }
    faults
}

fn name_of(kind: ProblemKind) -> &'static str {
    match kind {
        ProblemKind::CommandEnded => "COMMAND ENDED",
        ProblemKind::CommandFails => "COMMAND FAILS",
        ProblemKind::DirectoryFails => "DIRECTORY FAILS",
        ProblemKind::FileSetAside => "FILE SET ASIDE",
        ProblemKind::LinesLost => "LINES LOST",
        ProblemKind::PositionFile => "POSITION FILE",
        ProblemKind::TooManyFiles => "TOO MANY FILES",
    }
}

/// The faults of a source that takes lines from files, a command or a socket.
fn lines(SourceStatus { name, reading, stats, .. }: &SourceStatus, now_ms: i64) -> Vec<Fault> {
    let mut faults = Vec::new();
    if let Some(reading) = reading {
        faults.extend(
            reading
                .problems
                .iter()
                .map(|problem| fault(name_of(problem.kind), format!("source {name}: {}", problem.text))),
        );
        if let Some(last) = reading.problems.last().filter(|_| reading.further_problems > 0) {
            faults.push(fault(
                name_of(last.kind),
                format!("source {name} has {} more. The log names them", reading.further_problems),
            ));
        }
    }
    if stats.has_cut_lines.is_recent(now_ms) {
        let remedy =
            "Raise its deserializer.maxLineLength, eventSize or max-line-length, or have shorter lines written";
        let text = format!(
            "source {name} cuts long lines into several events, {} times so far. {remedy}",
            stats.cut_lines.get()
        );
        faults.push(fault("LONG LINES", text));
    }
    if stats.has_been_reset.is_recent(now_ms) {
        let remedy = "If a netcat sender does not read the answers, set ack-every-event = false";
        let text = format!(
            "a sender of source {name} has reset its connection in the middle of a line. The log names it. {remedy}"
        );
        faults.push(fault("LINES LOST", text));
    }
    if stats.has_dropped.is_recent(now_ms) {
        let remedy = "See whether its channel is full. If not, raise net.core.rmem_max and restart, or send over TCP";
        let text = format!("source {name} has dropped {} datagrams so far. {remedy}", stats.dropped_datagrams.get());
        faults.push(fault("DROPPED DATAGRAMS", text));
    }
    if stats.dropped_at_stop.get() > 0 {
        let events = stats.dropped_at_stop.get();
        faults.push(fault(
            "LOST",
            format!("source {name} could not keep its last {events} events at a reload. The log says why"),
        ));
    }
    faults
}

fn copied_senders(source: &SourceStatus, now_ms: i64) -> Option<Fault> {
    let is_recent = |ms: i64| now_ms - ms < LATELY.as_millis() as i64;
    let copies = source.fleet.iter().filter(|sender| sender.reused_numbers_ms.is_some_and(is_recent));
    let names = some_of(copies.map(|sender| sender.name.clone()))?;
    let remedy = "Nothing is lost. Look for repeated lines, and leave Millpond's journals out of images and backups";
    Some(fault(
        "MAY BE REPEATED",
        format!("{names} was cloned or restored, and may send events to source {} again. {remedy}", source.name),
    ))
}

fn senders_with_faults(source: &SourceStatus, now_ms: i64) -> Option<Fault> {
    let with_faults = source.fleet.iter().filter(|sender| sender.faults > 0 && !sender.is_silent(now_ms));
    let names = some_of(with_faults.map(|sender| sender.name.clone()))?;
    Some(fault("SENDER FAULTS", format!("something needs a person on {names}. Run `millpond status` there")))
}

fn doubts(ChannelStatus { name, in_doubt, .. }: &ChannelStatus, now_ms: i64) -> Option<Fault> {
    in_doubt.oldest_ms.filter(|ms| now_ms - ms >= LONG_DOUBT.as_millis() as i64)?;
    let remedy = "Start that collector. If it is gone for good, or has lost its disk, run `millpond resend`";
    let text = format!(
        "{} events of channel {name} wait for the collector at {} to say whether it has them. {remedy}",
        in_doubt.events, in_doubt.address
    );
    Some(fault("IN DOUBT", text))
}

fn slow_senders(source: &SourceStatus) -> Option<Fault> {
    let names =
        some_of(source.senders.iter().filter(|sender| sender.slow.is_some()).map(|sender| sender.peer.to_string()))?;
    Some(fault(
        "SLOW SENDERS",
        format!("source {} waits for the rest of a batch from {names}. Check them and their network", source.name),
    ))
}

fn removed_records(SourceStatus { name, stats, .. }: &SourceStatus) -> Option<Fault> {
    let records = Some(stats.removed_records.get()).filter(|records| *records > 0)?;
    Some(fault(
        "REMOVED",
        format!(
            "Kafka has removed at least {records} records before source {name} could read them. The log names the partitions. Raise the retention, or read faster"
        ),
    ))
}

/// The faults of a Kafka source's partitions. Each kind of fault names its first few partitions.
fn kafka_partitions(source: &SourceStatus) -> Vec<Fault> {
    let Some(view) = &source.kafka else { return Vec::new() };
    let mut faults = Vec::new();
    let mut add = |kind: &str, texts: Vec<String>| {
        faults.extend(texts.iter().take(NAMED).map(|text| fault(kind, format!("source {}: {text}", source.name))));
        if texts.len() > NAMED {
            faults.push(fault(
                kind,
                format!("source {}: the same in {} more partitions", source.name, texts.len() - NAMED),
            ));
        }
    };
    add("PARTITION WAITS", view.waiting.iter().map(|own| format!("{}: {}", own.partition, own.why)).collect());
    let long_transactions =
        view.open_transactions.iter().filter(|open| u128::from(open.open_ms) >= LONG_TRANSACTION.as_millis());
    let long_transactions = long_transactions.map(|open| {
        format!(
            "{} waits at offset {} for a transaction that has been open for {} s, and so do markers. Check its producer",
            open.partition,
            open.offset,
            open.open_ms / 1000
        )
    });
    add("OPEN TRANSACTION", long_transactions.collect());
    for (kind, name) in [
        (IncidentKind::Truncated, "TRUNCATED"),
        (IncidentKind::MayBeRepeated, "MAY BE REPEATED"),
        (IncidentKind::Skipped, "SKIPPED"),
    ] {
        add(name, view.incidents.iter().filter(|own| own.kind == kind).map(|own| own.text.clone()).collect());
    }
    faults
}

fn channel(channel: &ChannelStatus, sinks: &[SinkStatus]) -> Vec<Fault> {
    let name = &channel.name;
    let dir = channel.dir.display();
    let lost = channel.stats.lost.get();
    let is_stranded = channel.undelivered > 0 && !sinks.iter().any(|sink| sink.channel == *name);
    let stuck: Vec<_> = channel.files.iter().filter_map(|file| Some((&file.path, file.error.as_ref()?))).collect();
    let mut faults = Vec::new();
    if channel.full {
        faults.push(fault(
            "FULL",
            format!("channel {name} is full, and refuses new events. Fix its sinks, or raise its capacity"),
        ));
    }
    if let Some(error) = &channel.disk_error {
        faults.push(fault("DISK", format!("channel {name}: {error}")));
    }
    if is_stranded {
        let remedy = format!("Configure a sink for a channel named {}", channel.configured_as);
        faults.push(fault("NO SINK", format!("{} events wait in {dir}. {remedy}", channel.undelivered)));
    }
    if channel.strained && !channel.full {
        let remedy = "Fix the parked directories, retry or discard the rejects, or raise the limit";
        let text = format!(
            "parked and rejected events fill maxJournalBytes of channel {name}, so it refuses the batches that would add to them. {remedy}"
        );
        faults.push(fault("PARTLY FULL", text));
    }
    if channel.has_orphaned_pending {
        let remedy = "Check the brokers. A restart keeps them, so they may then be stored twice";
        faults.push(fault(
            "UNCONFIRMED",
            format!(
                "{} events of a removed Kafka source wait in channel {name} for their commit. {remedy}",
                channel.pending
            ),
        ));
    }
    if channel.stats.lost_ledgers.get() > 0 {
        let remedy = format!(
            "Check the disk, and finish the files that were open with `millpond recover --journal {} PATH`",
            channel.journal
        );
        faults.push(fault(
            "MAY BE REPEATED",
            format!("the ledger in {dir} was lost, so all of that journal is delivered again. {remedy}"),
        ));
    }
    if let Some(file) = &channel.taken_away {
        let remedy = "Keep other jobs away from files that are in use";
        faults.push(fault("TAKEN AWAY", format!("{file} by someone else, so those events may be lost. {remedy}")));
    }
    faults.extend(channel.not_retired.iter().map(|why| fault("NOT RETIRED", why)));
    if lost > 0 {
        let remedy = "Read the log, and check the disk";
        faults.push(fault("LOST", format!("{lost} events were in damaged parts of the journal in {dir}. {remedy}")));
    }
    if let Some((path, error)) = stuck.first() {
        let count = stuck.len();
        faults.push(fault("CANNOT FINISH", format!("{count} file(s) of channel {name}, such as {path}: {error}")));
    }
    if let Some(loss) = &channel.repeated_loss {
        let remedy = "Their events are written again. Check the store";
        faults.push(fault("STORE LOSES FILES", format!("channel {name}: the last was {loss}. {remedy}")));
    }
    faults
}

fn rejects(channel: &ChannelStatus) -> Vec<Fault> {
    let name = &channel.name;
    let path = |file: RejectFile| channel.dir.join(file.name()).display().to_string();
    let remedy = "`millpond rejects` shows, retries or discards them";
    let mut faults = Vec::new();
    match (&channel.rejects_go_to, &channel.shipping_error) {
        (None, _) if channel.reject_bytes > 0 => {
            faults.push(fault(
                "REJECTS",
                format!("{} holds events that cannot be written. {remedy}", path(RejectFile::Rejects)),
            ));
        }
        (Some(place), Some(error)) => {
            faults.push(fault(
                "REJECTS NOT SENT",
                format!("channel {name} keeps the rejects that should go to {place}: {error}"),
            ));
        }
        _ => {}
    }
    if let Some((place, events)) = channel.rejects_go_to.as_ref().zip(channel.shipped_flood) {
        faults.push(fault(
            "MOSTLY REJECTS",
            format!("most events of channel {name} are rejected: lately {events}, which went to {place}. {remedy}"),
        ));
    }
    if channel.unmatched_bytes > 0 {
        let is_full = channel.unmatched_bytes >= channel.max_unmatched_bytes;
        let limit = if is_full {
            format!(", and has reached {UNMATCHED_LIMIT}, so further ones are dropped")
        } else {
            String::new()
        };
        let remedy = "Give them a channel and run `millpond rejects --retry`. Or set selector.unmatched = drop, and discard them";
        faults.push(fault(
            "UNMATCHED",
            format!("{} holds events that match no channel{limit}. {remedy}", path(RejectFile::Unmatched)),
        ));
    }
    faults
}

fn sink(SinkStatus { name, view, stats, .. }: &SinkStatus, now_ms: i64) -> impl Iterator<Item = Fault> {
    let late = stats.late_for_marker.is_recent(now_ms).then(|| {
        let remedy = "Run the jobs for those directories again; the log names them. Raise partition.delay, or set partition.senderHeader";
        fault("LATE EVENTS", format!("sink {name} adds events to directories that were complete. {remedy}"))
    });
    let paused = view.paused.as_ref().map(|why| fault(PAUSED, format!("sink {name}: {why}")));
    let parked = view.parked.first().map(|first| {
        fault(
            "PARKED",
            format!(
                "sink {name} cannot write to {} place(s), such as {}: {}",
                view.parked_directories, first.directory, first.error
            ),
        )
    });
    let stale =
        view.stale_schemas.first().map(|first| fault("STALE SCHEMA", format!("sink {name} cannot read {first}")));
    let of_columns = view.column_findings.iter().filter_map(move |finding| {
        let kind = match finding.kind {
            ColumnFindingKind::UnsafeChange => "UNSAFE SCHEMA CHANGE",
            ColumnFindingKind::TableDiffers => "TABLE DIFFERS",
            ColumnFindingKind::NotAdded => "COLUMNS NOT ADDED",
            ColumnFindingKind::Note | ColumnFindingKind::Position => return None,
        };
        Some(fault(kind, format!("sink {name}: {}", finding.text)))
    });
    paused.into_iter().chain(parked).chain(stale).chain(of_columns).chain(late)
}

/// What merges, retention and replays have left for a person.
fn upkeep(view: &partition::View, now_ms: i64) -> Vec<Fault> {
    let path = &view.path;
    let mut faults = Vec::new();
    if let Some(merges) = &view.merges {
        if let Some(why) = merges.unfit_store.get() {
            let text =
                format!("{path} is not safe for merging, as {why}. Use another store, or remove partition.merge");
            faults.push(fault("NO MERGING", text));
        }
        if let Some(last) = merges.last_abandoned.get().filter(|_| merges.has_abandoned.is_recent(now_ms)) {
            let remedy = "Its small files are whole. Remove the cause, and run `millpond merge`";
            faults.push(fault("MERGE ABANDONED", format!("{last}. {remedy}")));
        }
        if let Some(last) = merges.last_left_alone.get().filter(|_| merges.has_left_alone.is_recent(now_ms)) {
            let remedy = "Look at it with `millpond cat`. The log names all such files";
            faults.push(fault("FILE NOT MERGED", format!("{last}. {remedy}")));
        }
    }
    if view.upkeep_differs {
        let text = format!(
            "merging or retention of {path} waits, as the collectors differ in their partition.* keys. Give all the same"
        );
        faults.push(fault("COLLECTORS DIFFER", text));
    }
    if view.expiry_lag_ms > EXPIRY_LAGS_MS {
        let hours = view.expiry_lag_ms / 3_600_000;
        let remedy = "If the clock is right, remove partition.keep, let the collector reload, and set the key again";
        let text = format!(
            "{path} is kept {hours} hours too long, as the clock has jumped or the collector was down. {remedy}"
        );
        faults.push(fault("RETENTION LAGS", text));
    }
    for file in &view.interrupted_replays {
        let remedy = "Run it again. If it was killed before it printed its plan, you may delete that file instead";
        let text = format!("{file} shows that a replay has not ended, so no reject can be retried. {remedy}");
        faults.push(fault("REPLAY INTERRUPTED", text));
    }
    faults
}

/// What keeps markers away, or makes them wrong, although every step works.
fn markers(view: &partition::View) -> Vec<Fault> {
    let path = &view.path;
    let mut faults = Vec::new();
    if let Some((directory, partition::TooManyRejects { rejected, stored })) = view.too_many_rejects.first_key_value() {
        let count = view.too_many_rejects.len();
        let remedy = "Run `millpond rejects --retry`, or `millpond mark --accept-rejects PATH -f FILE`";
        let text = format!(
            "{count} marker(s) wait, such as that of {directory}, with {rejected} events rejected and {stored} stored. {remedy}"
        );
        faults.push(fault("TOO MANY REJECTS", text));
    }
    if let Some(names) = some_of(view.not_upgraded.iter().cloned()) {
        let text =
            format!("no marker of {path} is written while {names} run(s) an earlier release. Upgrade every collector");
        faults.push(fault("OLD COLLECTOR", text));
    }
    if view.too_many_directories {
        let remedy =
            "Look for a header of the path with too many values. Then run `millpond mark` for those that have none";
        let text =
            format!("{UNMARKED_DIRECTORIES} directories of {path} await a marker, and further ones get none. {remedy}");
        faults.push(fault("TOO MANY DIRECTORIES", text));
    }
    if let Some(ms) = view.far_future_ms {
        let remedy = "Look for a sender with a wrong clock, or with times in microseconds, which event_time can read";
        faults.push(fault("FUTURE TIMES", format!("{path} gets events dated {}. {remedy}", time::show(ms))));
    }
    if let Some(watermark) = view.watermark.filter(|_| view.is_ahead_of_clock) {
        let remedy = "Correct the clock, and see \"A clock was ahead\" in docs/reference/faults.md";
        let text =
            format!("{path} counts as complete up to {}, so all its events are late. {remedy}", time::show(watermark));
        faults.push(fault("WATERMARK AHEAD", text));
    }
    faults
}

fn partitions(view: &partition::View) -> Vec<Fault> {
    let mut seen = BTreeSet::new();
    let failures = view.failures.iter().filter_map(|failure| {
        let kind = match failure.step {
            Step::StateDir => "STATE DIRECTORY FAILS",
            Step::Merge => "MERGE FAILS",
            Step::Retention => "RETENTION FAILS",
            Step::Manifest => "MANIFEST FAILS",
            Step::Metastore => "METASTORE FAILS",
            Step::Marker => "MARKER FAILS",
            Step::Command => "COMMAND FAILS",
        };
        seen.insert(kind)
            .then(|| fault(kind, format!("{}: {}. Millpond keeps trying", failure.directory, failure.error)))
    });
    let silent = some_of(view.silent.iter().cloned()).map(|names| {
        fault(
            "SILENT COLLECTOR",
            format!(
                "a marker of {} waits for {names}. Start it, or run `millpond retire` if it is gone for good",
                view.path
            ),
        )
    });
    let awaited =
        some_of(view.awaited.iter().cloned()).filter(|_| view.overdue_ms >= AWAITED_TOO_LONG_MS).map(|names| {
            fault(
                "SILENT SENDERS",
                format!("a marker of {} waits for {names}, until partition.maxDelay. Check those senders, or run `millpond retire` for one that is gone for good", view.path),
            )
        });
    let too_many = view.too_many_senders.then(|| {
        fault(
            "TOO MANY SENDERS",
            format!(
                "{} has more than {SENDERS}, and waits for no others. Check that partition.senderHeader names machines",
                view.path
            ),
        )
    });
    failures.chain(silent).chain(awaited).chain(too_many).collect()
}
