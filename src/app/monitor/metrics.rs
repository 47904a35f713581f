//! Prometheus text. The help texts here are the reference of the metrics.
//!
//! The port has no login. So no label holds a schema's URL, the name of a body's field, or a header that an interceptor
//! may have taken from a body.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

use super::Report;
use crate::app::pipeline::status::{ChannelStatus, SinkStatus, SourceStatus, Status};
use crate::partition::{LATENESS, View};

/// Senders choose directories, so only the first few get a label.
const MAX_NAMED_DIRECTORIES: usize = 20;
const MAX_NAMED_SENDERS: usize = 100;
/// This text stands in for a label's value that must not be shown.
const SEE_STATUS: &str = "(see status)";

pub fn render(report: &Report) -> String {
    let mut families = Families::default();
    let status = &report.status;
    families.of("", &[("version", &report.version), ("agent", &report.agent)]).gauge("build_info", "Always 1.", 1.0);
    let mut process = families.of("", &[]);
    process.gauge("ready", "1 if senders are served, as on /readyz.", status.not_ready.is_empty().into());
    process.gauge("faults", "Things that need a person. `millpond status` lists them.", report.faults.len() as f64);
    process.gauge(
        "tasks",
        "Tasks that are alive.",
        (tokio::runtime::Handle::current().metrics().num_alive_tasks() + crate::store::client_tasks()) as f64,
    );
    process.gauge(
        "config_stale",
        "1 while a changed configuration file is refused.",
        report.reloads.error.is_some().into(),
    );
    process.counter("config_reloads", "Changes of the configuration that were applied.", report.reloads.applied);
    process.counter(
        "store_calls",
        "Calls to the stores other than writes. On HDFS each involves the NameNode.",
        status.stores.calls.get(),
    );
    process.counter("store_timeouts", "Calls that passed their time limit.", status.stores.timeouts.get());
    process.counter(
        "store_thin_files",
        "Files that were begun with fewer replicas than configured.",
        status.stores.thin_files.get(),
    );
    let mut kinds = BTreeMap::<&str, f64>::new();
    for fault in report.faults.iter() {
        *kinds.entry(&fault.kind).or_default() += 1.0;
    }
    for (kind, count) in kinds {
        families.of("", &[("kind", kind)]).gauge(
            "fault",
            "The faults of each kind. A kind has a series only while it has a fault.",
            count,
        );
    }
    for one in status.sources.iter() {
        source(&mut families, one, status.now_ms);
    }
    for one in status.sources.iter() {
        account(&mut families, one);
    }
    for one in status.channels.iter() {
        channel(&mut families, one, status.now_ms);
    }
    for one in status.sinks.iter() {
        sink(&mut families, one, status);
    }
    for one in status.partitions.iter() {
        partition(&mut families, one, status);
    }
    let all: Vec<_> = families.0.into_values().chain(prometheus::gather()).collect();
    TextEncoder.encode_to_string(&all).unwrap_or_default()
}

fn account(families: &mut Families, SourceStatus { name, account, .. }: &SourceStatus) {
    let labels = [("source", &**name)];
    let mut out = families.of("source_", &labels);
    out.counter(
        "entered_events",
        "Accepted, retried and emitted events, and the copies for further channels.",
        account.entered(),
    );
    out.gauge("waiting_events", "Those of them that are safe only in a journal.", account.waiting as f64);
    let fates = [
        ("stored", account.stored),
        ("rejected", account.rejected),
        ("unmatched", account.unmatched),
        ("handed_back", account.handed_back),
        ("lost", account.lost),
        ("dropped", account.dropped.values().sum()),
    ];
    for (fate, events) in fates {
        let help = "Where the others have gone: stored, rejected, unmatched, handed_back, lost or dropped.";
        families.of("source_", &[labels[0], ("fate", fate)]).counter("settled_events", help, events);
    }
    for (rule, events) in &account.dropped {
        let help = "The dropped events, for each rule that has dropped any.";
        families.of("source_", &[labels[0], ("rule", rule)]).counter("dropped_events", help, *events);
    }
}

fn source(families: &mut Families, source: &SourceStatus, now_ms: i64) {
    let stats = &source.stats;
    let routing = &source.routing;
    let labels = [("source", &*source.name)];
    let mut out = families.of("source_", &labels);
    out.gauge("connections", "Open connections.", source.senders.len() as f64);
    out.counter("received_events", "Events that senders offered.", stats.received.get());
    out.counter("accepted_events", "Events that were answered with OK.", stats.accepted.get());
    out.counter("received_bytes", "Bytes of the offered events.", stats.bytes.get());
    out.counter("refused_batches", "Batches that were answered with FAILED.", stats.refused.get());
    out.counter("bad_connections", "Connections closed for a fault of the peer.", stats.bad_connections.get());
    out.counter(
        "denied_connections",
        "Connections denied by ipFilterRules or maxConnections.",
        stats.denied_connections.get(),
    );
    out.gauge(
        "slow_senders",
        "Connections that are slow to send the rest of a batch.",
        source.senders.iter().filter(|sender| sender.slow.is_some()).count() as f64,
    );
    out.counter(
        "abandoned_batches",
        "Batches that were not kept, because their sender had hung up.",
        stats.abandoned_batches.get(),
    );
    out.counter(
        "lost_replies",
        "Batches that were kept, and whose sender may have missed the reply and sent them again.",
        stats.lost_replies.get(),
    );
    out.gauge("failing_senders", "Addresses whose calls keep failing.", source.failing_senders(now_ms).count() as f64);
    out.counter("filtered_events", "Events that an interceptor dropped.", routing.filtered.get());
    out.counter("emitted_events", "Further events that scripts made.", routing.emitted.get());
    out.counter("unmatched_events", "Events that matched no channel, kept or dropped.", routing.unmatched.get());
    out.counter("skipped_events", "Copies that a full optional channel did not get.", routing.skipped.get());
    out.counter("unreadable_times", "Events in which event_time found no time.", routing.unreadable_times.get());
    out.counter("distant_times", "Events whose time was beyond maxPast or maxFuture.", routing.distant_times.get());
    out.counter("cut_lines", "Times that a long line was cut into several events.", stats.cut_lines.get());
    out.counter(
        "dropped_datagrams",
        "UDP datagrams that the kernel or the source had no room for.",
        stats.dropped_datagrams.get(),
    );
    out.counter(
        "repeated_batches",
        "Batches that a Millpond sent a second time, and that were discarded.",
        stats.repeated_batches.get(),
    );
    out.gauge("fleet_senders", "The Millponds that send to this source.", source.fleet.len() as f64);
    let silent = source.fleet.iter().filter(|sender| sender.is_silent(now_ms)).count();
    out.gauge("fleet_silent_senders", "Those Millponds that have not been heard for 20 seconds.", silent as f64);
    let fleet_backlog: f64 = source.fleet.iter().map(|sender| sender.backlog as f64).sum();
    out.gauge("fleet_backlog_events", "Events that wait on those Millponds, as they last said.", fleet_backlog);
    if let Some(reading) = &source.reading {
        out.gauge(
            "files",
            "Files that TAILDIR follows, or that wait in a spool directory.",
            reading.files.unwrap_or(0) as f64,
        );
        out.gauge("unread_bytes", "Bytes that wait in those files.", reading.unread_bytes as f64);
    }
    if let Some(view) = &source.kafka {
        let mut out = families.of("kafka_", &labels);
        out.gauge(
            "assigned_partitions",
            "Partitions that the group has given this source.",
            view.assigned.len() as f64,
        );
        out.gauge("reachable", "1 while the brokers answer, and have the topics.", view.is_reachable.into());
        out.gauge("lag_records", "Records that wait in those partitions.", view.lag_records() as f64);
        out.gauge(
            "lag_seconds",
            "Age of the oldest of them. While Kafka is down, of the oldest that may wait.",
            seconds(view.lag_ms),
        );
        if let Some(records) = view.group_lag_records {
            out.gauge("group_lag_records", "Records that wait in all partitions, whoever reads them.", records as f64);
        }
        out.counter("rebalances", "Assignments that the source has taken on.", stats.rebalances.get());
        out.counter(
            "removed_records",
            "Records that retention removed before the group had read them.",
            stats.removed_records.get(),
        );
    }
    for (sender, trouble) in
        source.troubles.iter().filter(|(_, trouble)| trouble.lost_replies > 0).take(MAX_NAMED_SENDERS)
    {
        families.of("source_", &[labels[0], ("sender", &sender.to_string())]).counter(
            "sender_lost_replies",
            "Lost replies of each of the first 100 senders that have any.",
            trouble.lost_replies,
        );
    }
}

fn channel(families: &mut Families, channel: &ChannelStatus, now_ms: i64) {
    let stats = &channel.stats;
    let labels = [("channel", &*channel.name)];
    let mut out = families.of("channel_", &labels);
    out.gauge("backlog_events", "Events that wait for a sink, without parked ones.", channel.backlog as f64);
    out.gauge("capacity_events", "The backlog at which batches are refused.", channel.capacity as f64);
    out.gauge(
        "undelivered_events",
        "Events that are safe only in the journal, parked ones included.",
        channel.undelivered as f64,
    );
    out.gauge(
        "backlog_age_seconds",
        "Age of the oldest waiting event.",
        seconds(channel.oldest_ms.map_or(0, |ms| now_ms - ms)),
    );
    out.gauge("full", "1 while no batch is admitted.", channel.full.into());
    out.gauge(
        "in_doubt_events",
        "Events that wait for one collector to say whether it has them.",
        channel.in_doubt.events as f64,
    );
    out.counter(
        "possible_repeats",
        "Events in doubt that were sent to another collector.",
        channel.in_doubt.possible_repeats,
    );
    out.gauge("journal_bytes", "Size of the journal, with the reject file and the spill files.", channel.bytes as f64);
    out.gauge("journal_limit_bytes", "maxJournalBytes.", channel.max_bytes.map_or(f64::INFINITY, |bytes| bytes as f64));
    out.gauge("reject_file_bytes", "Size of the reject file.", channel.reject_bytes as f64);
    out.gauge(
        "unmatched_file_bytes",
        "Size of the file of events that match no channel.",
        channel.unmatched_bytes as f64,
    );
    out.gauge("disk_free_bytes", "Free space on the journal's disk.", channel.free_bytes as f64);
    out.gauge("disk_reserve_bytes", "minimumRequiredSpace.", channel.min_free_bytes as f64);
    out.gauge("unfinished_files", "Files that are open or being finished.", channel.files.len() as f64);
    out.gauge(
        "stuck_files",
        "Files whose last attempt to finish them failed.",
        channel.files.iter().filter(|file| file.error.is_some()).count() as f64,
    );
    out.counter("appended_events", "Events that entered the journal.", stats.put.get());
    out.counter("delivered_events", "Events that are safe in a file, rejected or discarded.", stats.delivered.get());
    out.counter("lost_events", "Events in damaged parts of the journal.", stats.lost.get());
    out.counter("syncs", "Syncs of the journal for which senders waited.", stats.syncs.get());
    out.counter(
        "disk_errors",
        "Failed reads and writes of journal and ledger.",
        stats.put_errors.get() + stats.take_errors.get() + stats.ledger_errors.get(),
    );
}

fn sink(families: &mut Families, sink: &SinkStatus, status: &Status) {
    let stats = &sink.stats;
    let view = &sink.view;
    let labels = [("sink", &*sink.name)];
    let mut out = families.of("sink_", &labels);
    out.gauge("open_files", "Files that take events.", view.open_files as f64);
    out.gauge("buffered_bytes", "Bytes on their way to the store.", view.buffered_bytes as f64);
    out.gauge("paused", "1 while the store does not work.", view.paused.is_some().into());
    out.gauge("parked_directories", "Directories that cannot be written.", view.parked_directories as f64);
    out.gauge("parked_events", "Events that wait in the journal for such directories.", view.parked_events as f64);
    out.counter("stored_events", "Events that are safe in a file.", stats.stored.get());
    out.counter(
        "rejected_events",
        "Events that went to the reject file. A channel's first sink also counts those of its sources.",
        stats.rejected.get(),
    );
    out.counter("late_events", "Events that came after their period was complete.", stats.late.get());
    out.counter("tombstones", "Empty events with a key, which get no row in Parquet.", stats.tombstones.get());
    out.counter("written_bytes", "Bytes written to files.", stats.bytes.get());
    out.counter("syncs", "Syncs of open files.", stats.syncs.get());
    out.counter("opened_files", "Files opened.", stats.files_opened.get());
    out.counter("closed_files", "Files closed without an error.", stats.files_closed.get());
    out.counter("failed_files", "Files that ended in an error. Their events are written again.", stats.failures.get());
    out.counter(
        "dropped_fields",
        "Values that were left out of Parquet files for want of a column. `status` names the fields.",
        view.dropped_fields.values().sum(),
    );
    out.counter(
        "rest_fields",
        "Values that went to the rest column of Parquet files.",
        view.rest_fields.values().sum(),
    );
    let may_quote_bodies = sink.path_headers.iter().any(|header| status.headers_from_bodies.contains(header));
    let mut by_label = BTreeMap::<&str, u64>::new();
    for parked in view.parked.iter().take(MAX_NAMED_DIRECTORIES) {
        let label = if parked.is_directory && !may_quote_bodies { &parked.directory } else { SEE_STATUS };
        *by_label.entry(label).or_default() += parked.events;
    }
    for (directory, events) in by_label {
        families.of("sink_", &[labels[0], ("directory", directory)]).gauge(
            "parked_directory_events",
            "Parked events of each of the first 20 directories.",
            events as f64,
        );
    }
}

fn partition(families: &mut Families, view: &View, status: &Status) {
    let now_ms = status.now_ms;
    let labels = [("channel", &*view.channel), ("path", &*view.path)];
    let mut out = families.of("partition_", &labels);
    if let Some(watermark) = view.watermark {
        out.gauge(
            "watermark_timestamp_seconds",
            "Periods that end by this are complete on this collector.",
            seconds(watermark),
        );
        out.gauge(
            "watermark_lag_seconds",
            "Now minus the watermark. It grows through each period.",
            seconds(now_ms - watermark),
        );
    }
    out.gauge(
        "overdue_seconds",
        "How long past partition.delay the oldest incomplete period has waited.",
        seconds(view.overdue_ms),
    );
    out.gauge(
        "unannounced_directories",
        "Complete directories whose marker or command has not succeeded yet.",
        view.unannounced as f64,
    );
    out.gauge("awaited_senders", "Senders that an overdue period waits for.", view.awaited.len() as f64);
    out.gauge(
        "held_directories",
        "Directories whose marker waits, while the others of their period go on.",
        view.held_directories as f64,
    );
    out.gauge(
        "not_upgraded_collectors",
        "Collectors of an earlier release on this path, for which markers wait.",
        view.not_upgraded.len() as f64,
    );
    let merges = view.merges.clone().unwrap_or_default();
    let saved = merges.old_files.get().saturating_sub(merges.new_files.get());
    out.counter("merges", "Directories whose small files this collector has merged.", merges.directories.get());
    out.counter("merge_saved_files", "How many fewer files those merges have left than they found.", saved);
    out.counter("merge_bytes", "The bytes of the files that were merged.", merges.bytes.get());
    out.counter("merge_left_alone_files", "Small files that could not be merged.", merges.left_alone.get());
    out.counter("merges_abandoned", "Directories that were marked without their merge.", merges.abandoned.get());
    let removals = view.removals.clone().unwrap_or_default();
    out.counter(
        "removed_directories",
        "Expired directories that this collector has removed.",
        removals.directories.get(),
    );
    out.counter("removed_files", "The counted files in those directories.", removals.files.get());
    out.counter("removed_bytes", "The bytes of those files.", removals.bytes.get());
    let mut histogram = Histogram::default();
    let buckets = LATENESS.iter().enumerate().map(|(index, bound)| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(*bound as f64);
        bucket.set_cumulative_count(view.lateness.counts[..=index].iter().sum());
        bucket
    });
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(view.lateness.counts.iter().sum());
    histogram.set_sample_sum(view.lateness.seconds);
    out.add(
        "lateness_seconds",
        "How long after the end of its period each accepted event arrived.",
        MetricType::HISTOGRAM,
        |metric| metric.set_histogram(histogram),
    );
    let may_quote_bodies =
        view.sender_header.as_ref().is_some_and(|header| status.headers_from_bodies.contains(header));
    for sender in view.awaited.iter().take(if may_quote_bodies { 1 } else { MAX_NAMED_SENDERS }) {
        let sender = if may_quote_bodies { SEE_STATUS } else { sender };
        families.of("partition_", &[labels[0], labels[1], ("sender", sender)]).gauge(
            "sender_awaited",
            "1 for each of the first 100 awaited senders.",
            1.0,
        );
    }
    for collector in &view.held_by {
        let labels = [labels[0], labels[1], ("collector", collector)];
        families.of("partition_", &labels).gauge(
            "marker_held",
            "1 for each collector that an overdue marker waits for.",
            1.0,
        );
    }
}

fn seconds(ms: i64) -> f64 {
    ms as f64 / 1000.0
}

#[derive(Default)]
struct Families(BTreeMap<String, MetricFamily>);

struct Labelled<'a> {
    families: &'a mut Families,
    subsystem: &'a str,
    labels: &'a [(&'a str, &'a str)],
}

impl Families {
    fn of<'a>(&'a mut self, subsystem: &'a str, labels: &'a [(&'a str, &'a str)]) -> Labelled<'a> {
        Labelled { families: self, subsystem, labels }
    }
}

impl Labelled<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, |metric| metric.set_gauge(gauge));
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let mut counter = Counter::default();
        counter.set_value(value as f64);
        self.add(&format!("{name}_total"), help, MetricType::COUNTER, |metric| metric.set_counter(counter));
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, fill: impl FnOnce(&mut Metric)) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        let mut metric = Metric::from_label(self.labels.iter().map(pair).collect());
        fill(&mut metric);
        let name = format!("millpond_{}{name}", self.subsystem);
        let family = self.families.0.entry(name.clone()).or_default();
        family.set_name(name);
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.mut_metric().push(metric);
    }
}
