//! A snapshot of the pipeline. Metrics, Flume's JSON and `millpond status` are all views of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::lane::Lane;
use super::running::{RunningSink, RunningSource};
use crate::app::config::Output;
use crate::intake::batcher;
use crate::journal::{self, FileEntry, FileId, Kind, Stage, Sums};
use crate::source::{self, SenderStatus, Trouble};
use crate::{partition, sink, store};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub now_ms: i64,
    pub started_ms: i64,
    /// Why senders should go elsewhere.
    pub not_ready: Vec<String>,
    pub sources: Vec<SourceStatus>,
    pub channels: Vec<ChannelStatus>,
    pub sinks: Vec<SinkStatus>,
    pub partitions: Vec<partition::View>,
    pub stores: store::Stats,
    /// What a drain leaves for the operator to do.
    pub left_behind: Vec<String>,
    /// The directories whose manifest, marker or command a drain leaves to another collector.
    pub pending_directories: Vec<String>,
    /// In-use files whose create timed out and may yet arrive. They would be empty, and nobody would delete them.
    #[serde(rename = "in_doubt")]
    pub unanswered_creates: Vec<String>,
    /// The files of events that match no channel, which a drain leaves.
    pub unmatched_left_behind: Vec<String>,
    /// The headers whose values an interceptor may take from a body, of those that sinks name.
    pub headers_from_bodies: BTreeSet<String>,
    /// Why journals of earlier configurations are not being delivered.
    pub journal_faults: Vec<String>,
    /// Why the next start could not tell which batches were answered.
    pub reply_marks_fault: Option<String>,
    /// What Flume has left in its own logs, for each channel that needs an import.
    pub flume_backlogs: Vec<String>,
}

/// What a drain leaves behind.
#[derive(Clone, Default)]
pub(super) struct Left {
    pub draining: bool,
    pub chores: Vec<String>,
    pub pending_directories: Vec<String>,
    pub unanswered_creates: Vec<String>,
    pub unmatched: Vec<String>,
    pub unclaimed_journals: Vec<String>,
    /// The events that Flume's own logs still hold, by where the logs are.
    pub flume_backlogs: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct SourceStatus {
    pub name: String,
    pub address: Option<SocketAddr>,
    pub senders: Vec<SenderStatus>,
    pub troubles: BTreeMap<IpAddr, Trouble>,
    pub stats: source::Stats,
    pub routing: batcher::Stats,
    /// Where the source's events have gone since the start.
    pub account: Sums,
    pub certificate_fault: Option<String>,
    pub kafka: Option<source::kafka::View>,
    /// Set for a source that reads files or a command.
    pub reading: Option<source::Reading>,
    /// The Millponds that send to this source.
    pub fleet: Vec<source::FleetSender>,
}

impl SourceStatus {
    pub fn failing_senders(&self, now_ms: i64) -> impl Iterator<Item = (&IpAddr, &source::Failures)> {
        let all = self.troubles.iter().filter_map(|(sender, trouble)| Some((sender, trouble.failures.as_ref()?)));
        all.filter(move |(_, failures)| failures.is_lasting(now_ms))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ChannelStatus {
    pub name: String,
    /// It differs from `name` for a channel that is leaving and has a successor.
    pub configured_as: String,
    pub durable: bool,
    pub journal: String,
    pub dir: PathBuf,
    pub draining: bool,
    pub full: bool,
    /// It refuses the batches that would add to its parked or rejected events.
    pub strained: bool,
    pub backlog: u64,
    pub capacity: u64,
    pub undelivered: u64,
    /// Those of them from Kafka whose commit is not known to have succeeded.
    pub pending: u64,
    /// Whether records are pending whose Kafka source has been removed.
    pub has_orphaned_pending: bool,
    pub oldest_ms: Option<i64>,
    pub bytes: u64,
    pub max_bytes: Option<u64>,
    pub reject_bytes: u64,
    pub unmatched_bytes: u64,
    pub max_unmatched_bytes: u64,
    /// `rejects.path` or `rejects.topic`.
    pub rejects_go_to: Option<String>,
    /// Why rejects do not get there.
    pub shipping_error: Option<String>,
    /// How many of the latest events were shipped as rejects. It is set while that is most of them.
    pub shipped_flood: Option<u64>,
    /// The account of the events that belong to no source of this run.
    pub account: Sums,
    /// The last file that someone else has taken away while it was in use.
    pub taken_away: Option<String>,
    /// Why other collectors still wait for this one on paths that it has left.
    pub not_retired: Vec<String>,
    pub free_bytes: u64,
    pub min_free_bytes: u64,
    /// Why delivery waits for the journal's disk.
    pub disk_error: Option<String>,
    /// The last closed file that the store has lost, and why. It is set while the store loses one after the other.
    pub repeated_loss: Option<String>,
    pub files: Vec<FileStatus>,
    /// The batches that have gone to a Millpond, which has not confirmed them.
    pub in_doubt: sink::avro::Doubts,
    pub stats: journal::Stats,
}

#[derive(Serialize, Deserialize)]
pub struct FileStatus {
    pub path: String,
    pub opened_ms: i64,
    /// What has been synced.
    pub events: u64,
    pub bytes: u64,
    /// Why it cannot be finished.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SinkStatus {
    pub name: String,
    pub channel: String,
    /// `None` if it discards.
    pub path: Option<String>,
    /// The headers in its path.
    pub path_headers: Vec<String>,
    #[serde(flatten)]
    pub view: sink::View,
    pub stats: sink::Stats,
}

pub(super) fn not_ready(sources: &[Arc<RunningSource>]) -> Vec<String> {
    let reasons =
        sources.iter().filter_map(|source| Some(format!("source {}: {}", source.intake.name, source.obstacle()?)));
    reasons.chain(sources.is_empty().then(|| "no source is running".to_owned())).collect()
}

/// What a status says of the process as a whole.
pub(super) struct Process {
    pub started_ms: i64,
    pub now_ms: i64,
    pub stores: store::Stats,
    pub reply_marks_fault: Option<String>,
}

impl Status {
    pub(super) fn of(
        Process { started_ms, now_ms, stores, reply_marks_fault }: Process,
        sources: &[Arc<RunningSource>],
        mut lanes: Vec<Arc<Lane>>,
        left: Left,
        mut journal_faults: Vec<String>,
    ) -> Self {
        journal_faults.extend(left.unclaimed_journals);
        // Names must be unique, and a channel that is being drained may have a successor.
        lanes.sort_by_key(|lane| lane.is_leaving());
        let mut channel_names = BTreeSet::new();
        let mut sink_names = BTreeSet::new();
        let unique = |names: &mut BTreeSet<String>, name: &str, lane: &Lane| {
            if names.insert(name.to_owned()) { name.to_owned() } else { format!("{name}-{}", lane.channel.id()) }
        };
        let mut channels = Vec::new();
        let mut sinks = Vec::new();
        let mut partitions = Vec::new();
        for lane in lanes {
            let channel = unique(&mut channel_names, &lane.name(), &lane);
            for (index, RunningSink { settings, handle }) in lane.sinks().into_iter().enumerate() {
                let name = unique(&mut sink_names, &settings.name, &lane);
                // Sinks of one name share their counters, which must show once.
                let stats = if name == settings.name { (*handle.stats).clone() } else { sink::Stats::default() };
                if index == 0 {
                    // So the sinks' counters add up to all that leaves the channel, as in Flume.
                    stats.rejected.add(lane.channel.stats.rejected_before_sinks.get());
                }
                let headers = settings.files().into_iter().flat_map(|files| files.directory.rest.headers());
                sinks.push(SinkStatus {
                    name,
                    path_headers: headers.map(str::to_owned).collect(),
                    channel: channel.clone(),
                    path: match &settings.output {
                        Output::Files(files) => Some(files.path()),
                        Output::Avro(settings) => Some(settings.destination.to_string()),
                        Output::Kafka(destination) => Some(destination.to_string()),
                        Output::Discard { .. } => None,
                    },
                    view: handle.view(),
                    stats,
                });
            }
            partitions.extend(
                lane.partitionings().iter().map(|path| partition::View { channel: channel.clone(), ..path.view() }),
            );
            channels.push(channel_status(&lane, channel));
        }
        let sender_headers = partitions.iter().filter_map(|view| view.sender_header.as_ref());
        let named_headers = sinks.iter().flat_map(|sink| &sink.path_headers).chain(sender_headers);
        let is_from_bodies =
            |header: &&String| sources.iter().any(|source| source.intake.batcher().settings.takes_from_bodies(header));
        Self {
            headers_from_bodies: named_headers.filter(is_from_bodies).cloned().collect(),
            unmatched_left_behind: left.unmatched,
            now_ms,
            started_ms,
            not_ready: not_ready(sources),
            sources: sources.iter().map(|source| source_status(source)).collect(),
            channels,
            sinks,
            partitions,
            stores,
            left_behind: left.chores,
            pending_directories: left.pending_directories,
            unanswered_creates: left.unanswered_creates,
            flume_backlogs: left.flume_backlogs.into_values().collect(),
            journal_faults,
            reply_marks_fault,
        }
    }
}

fn source_status(RunningSource { intake, source, .. }: &RunningSource) -> SourceStatus {
    SourceStatus {
        name: intake.name.clone(),
        address: source.address(),
        kafka: source.kafka(),
        reading: source.reading(),
        fleet: intake.fleet.lock().senders(),
        senders: source.senders(),
        troubles: intake.troubles(),
        stats: intake.stats.clone(),
        routing: (*intake.batcher().stats).clone(),
        account: intake.batcher().account.sums(),
        certificate_fault: source.certificate_fault(),
    }
}

fn channel_status(lane: &Lane, name: String) -> ChannelStatus {
    let channel = &lane.channel;
    let overview = lane.channel.overview();
    let journal::Overview {
        limits,
        backlog,
        undelivered,
        oldest_ms,
        bytes,
        reject_bytes,
        unmatched_bytes,
        free_bytes,
        disk_error,
    } = overview;
    let pending = journal::pending::from_sources(channel).iter().map(|own| own.numbers.end - own.numbers.start).sum();
    let describe = |(id, file): (&FileId, &FileEntry)| {
        let opened_ms = file.opened_ms;
        let events = file.fill.events;
        let bytes = file.safe_len;
        let status = FileStatus { path: file.url(), opened_ms, events, bytes, error: None };
        (file.name.is_some() && file.stage != Stage::Creating).then_some((*id, status))
    };
    let files: Vec<_> = channel.files().all().iter().filter_map(describe).collect();
    ChannelStatus {
        name,
        configured_as: lane.name(),
        pending,
        has_orphaned_pending: pending > 0 && !lane.has_kafka_source(),
        strained: channel.strain().is_some(),
        unmatched_bytes,
        max_unmatched_bytes: limits.max_unmatched_bytes,
        rejects_go_to: lane.keeper.destination().map(|destination| destination.to_string()),
        shipping_error: lane.keeper.fault(),
        shipped_flood: lane.keeper.flood(),
        account: channel.own_account.sums(),
        taken_away: lane.recovery.committer.last_taken_away(),
        not_retired: lane.chores(),
        in_doubt: lane.sending.handovers.doubts(),
        durable: channel.kind == Kind::File,
        journal: channel.id().to_string(),
        dir: channel.dir.clone(),
        draining: lane.is_leaving(),
        full: channel.full().is_some(),
        backlog,
        capacity: limits.capacity,
        undelivered,
        oldest_ms,
        bytes,
        max_bytes: limits.max_bytes,
        reject_bytes,
        free_bytes,
        min_free_bytes: limits.min_free_bytes,
        disk_error,
        repeated_loss: lane.recovery.committer.repeated_loss(),
        files: files.into_iter().map(|(id, file)| FileStatus { error: lane.recovery.error_of(id), ..file }).collect(),
        stats: channel.stats.clone(),
    }
}
