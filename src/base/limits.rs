//! The limits and timeouts of the pipeline that no key sets, and how they relate.
//!
//! `docs/reference/limits.md` and `docs/maintainers/failures.md` say what happens past each.
//! The bounds of a parser, and a pause that bears on no other module, stand where they are used.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn shorter(one: Duration, other: Duration) -> bool {
    one.as_millis() < other.as_millis()
}

/// The sizes that the simulation shrinks, to reach every boundary with few events.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub segment: usize,
    /// Space set aside for each copy of a ledger.
    pub ledger: usize,
    /// Records kept in memory for the sinks, for each channel.
    pub records_in_memory: usize,
    /// The process reads only one record above this size at a time.
    pub large_record: usize,
    /// The bytes of the records in a sink's window, while the sink has few files. With many, it is up to
    /// [`WINDOW_GROWTH`] times as much.
    pub window: usize,
    /// Bytes on their way to the stores.
    pub store_budget: usize,
    /// Memory for the buffers of all open files together, on top of `store_budget`.
    pub file_buffers: usize,
    /// The size of each part of an upload, but for the last.
    pub part: usize,
    /// The size of a Parquet row group before it is encoded.
    pub row_group: usize,
    /// The memory of the spilled files that one sink is writing to its store.
    pub writing: usize,
    /// The same memory for a sink whose files could be streamed. Those files need no encoding, and only have to keep
    /// the store busy.
    pub writing_streamable: usize,
    /// The memory of the busy files, in all sinks, that write their row groups or parts without spilling them.
    pub writing_ahead: usize,
    /// Files that take events, in all sinks.
    pub all_files: usize,
    /// How many of all files may hold a descriptor while they are open. The others are spilled until their close.
    pub open_files: usize,
    /// How many of the open files send each unit to the store at once. The others spill their units until their next
    /// sync.
    pub streamed_files: usize,
    /// How many connections all sources may have together.
    pub connections: usize,
}

impl Sizes {
    /// Neither senders nor files may take the descriptors that journals, NameNodes and the monitor need.
    pub fn for_descriptors(limit: u32) -> Self {
        let limit = limit as usize;
        let cores = crate::base::host::cores();
        let open_files = (limit / 3).min(2048);
        let reserve = (limit / 6).min(512);
        Self {
            segment: 32 * MIB,
            ledger: 4 * MIB,
            records_in_memory: 6 * MIB,
            large_record: 8 * MIB,
            window: MIB / 2,
            // A unit for each core to compress, and another that waits for it.
            store_budget: cores.clamp(12, 64) * MIB,
            file_buffers: 24 * MIB,
            part: PART,
            row_group: ROW_GROUP,
            writing: cores.clamp(4, 16) * ROW_GROUP,
            writing_streamable: 32 * MIB,
            writing_ahead: cores.clamp(2, 8) * ROW_GROUP,
            all_files: 20_000,
            open_files,
            streamed_files: 128,
            connections: limit - open_files - reserve,
        }
    }
}

// Senders.

/// Frames that are being received, or wait for their answer, for each source.
pub const FRAME_BUDGET: usize = 24 * MIB;
/// Silence inside a frame, and the time in which a sender must take its reply.
pub const SENDER_SILENCE: Duration = seconds(30);
pub const WHOLE_FRAME: Duration = seconds(600);
/// While others wait for memory, a frame that holds some must gain [`PACE_BYTES`] in this time.
pub const PACE: Duration = seconds(3);
pub const PACE_BYTES: usize = 16 * KIB;
/// The pace of the one frame that may overdraw the budget. It is higher, as all large frames may be waiting for that
/// one.
pub const OVERDRAFT_PACE_BYTES: usize = 512 * KIB;
/// On top of the budget, for frames up to [`SMALL_FRAME`] that have waited for [`RESERVE_AFTER`].
pub const FRAME_RESERVE: usize = 4 * MIB;
pub const SMALL_FRAME: usize = MIB;
pub const RESERVE_AFTER: Duration = millis(100);
/// A frame in the reserve must keep this pace in place of [`PACE`].
pub const RESERVE_PACE: Duration = millis(400);
// So a small batch gets its memory within a second, whatever other senders do.
const _: () = assert!(shorter(RESERVE_AFTER.saturating_mul(2).saturating_add(RESERVE_PACE), seconds(1)));
/// A sender that has kept one frame waiting for this long is named in `status`.
pub const SLOW_SENDER: Duration = seconds(2);
/// A batch that has waited for longer is not kept if its sender has hung up.
pub const LONG_WAIT: Duration = millis(500);
/// Between two looks at the clock that tell whether the process has stood still.
pub const HEARTBEAT: Duration = millis(100);
/// A call that is read this soon after such a stall may have been waiting through it.
pub const AFTER_STALL: Duration = seconds(1);
/// A sender is failing once so many of its calls have failed for one cause, over at least so long. A port scan is over sooner.
pub const FAILED_CALLS: u64 = 3;
pub const FAILING_FOR: Duration = seconds(10);
/// A sender that is failing stays so for this long after its last failure, or for twice its usual pause.
pub const FAILING_AFTERWARDS: Duration = seconds(45);
/// How long a connection that the IP filter denies stays open, to show whether a sender is behind it; and how many do.
pub const DENIED_LOOK: Duration = seconds(2);
pub const DENIED_LOOKS_AT_ONCE: usize = 64;
/// Something that keeps happening stays a fault for this long after its last time.
pub const LATELY: Duration = seconds(600);
/// Senders whose troubles a source remembers.
pub const TROUBLED_SENDERS: usize = 1000;
const _: () = assert!(shorter(PACE, SENDER_SILENCE) && shorter(SENDER_SILENCE, WHOLE_FRAME));

// From one Millpond to another.

/// The size of a batch, unless a single event is larger.
pub const HANDOVER_BYTES: usize = MIB;
pub const HANDOVER_EVENTS: u32 = 10_000;
/// A sender without events tells its collectors this often how far it has come.
pub const SENDER_HEARTBEAT: Duration = seconds(5);
/// How long an Avro sink that stops waits for the reply to its last batch.
pub const AVRO_FAREWELL: Duration = seconds(5);
/// How long a collector that stops waits for a sending Millpond to see that its next batch is refused.
pub const GOODBYE: Duration = millis(500);
/// A batch that has been in doubt for this long needs a person.
pub const LONG_DOUBT: Duration = seconds(60);
/// The series whose last batch one source remembers. A sink begins one at each start, and after each lost reply.
pub const REMEMBERED_SERIES: usize = 50_000;
/// How long a relay counts as behind because one of its senders has fallen silent. It is the default of
/// `partition.maxDelay`.
pub const SILENT_SENDER_IS_AWAITED: Duration = seconds(10_800);
/// After a full channel has held up a command or a socket, the lines that waited there may take this long to arrive.
pub const CATCHING_UP: Duration = seconds(60);
/// How long a collector's `status` lists a sender that has fallen silent.
pub const SILENT_SENDER_IS_LISTED: Duration = seconds(86_400);

// Lines from files, commands and sockets.

/// A longer line of a file or of a command is cut into several events. A spool file with one is set aside.
pub const LONGEST_LINE: usize = 16 * MIB;
/// The same for a line from a socket, unless a key says otherwise. Each connection may hold one.
pub const LONGEST_MESSAGE: usize = 64 * KIB;
/// The bytes of the lines in one batch.
pub const LINES_AT_ONCE: usize = MIB / 2;
/// The bytes of such a batch with the headers of its events. No further line is added past this size.
pub const BATCH_OF_LINES: usize = 2 * MIB;
/// How many connections of one source may gather a batch at once.
pub const GATHERING_CONNECTIONS: usize = 32;
/// The datagrams that wait in memory for the journal. Further ones are dropped and counted.
pub const WAITING_DATAGRAMS: usize = 8 * MIB;
/// How many files one TAILDIR source follows, and how many of them it keeps open.
pub const TAILED_FILES: usize = 100_000;
pub const OPEN_TAILED_FILES: usize = 1024;
/// The least time between two batches of a TAILDIR source that keeps up. Each batch costs several syncs.
pub const TAIL_PACE: Duration = millis(40);
/// The pause before a source offers a refused batch again.
pub const REFUSAL_PAUSE: Duration = millis(100);

// Kafka.

/// The time limit on one question to a broker.
#[cfg(feature = "kafka")]
pub const KAFKA_CALL: Duration = seconds(10);
/// A source takes more than `batchSize` records at once while they are there, up to this.
pub const KAFKA_BATCH: usize = 4 * MIB;
/// A fetch asks for this many compressed bytes at least, and for more only while they unpack to [`UNPACKED_FETCH`].
pub const SMALLEST_FETCH: usize = 16 * KIB;
pub const UNPACKED_FETCH: usize = 4 * MIB;
/// A member commits its idle partitions this often. Brokers up to 2.0 drop an old commit even in a live group.
pub const COMMIT_REFRESH: Duration = seconds(20);
/// The longest wait before a partition that could not be read is tried again.
pub const PARTITION_RETRY: Duration = seconds(30);
/// Up to Kafka 2.1, a new leader gives too early an end until its followers have fetched. That is no truncation.
pub const NEW_LEADER_CATCHES_UP: Duration = seconds(5);
/// Whose truncations and lost offsets a source shows. The log has them all.
pub const PARTITIONS_WITH_INCIDENTS: usize = 1000;
/// A transaction that has held a partition up for this long is a fault.
pub const LONG_TRANSACTION: Duration = seconds(30);
/// How long a source waits for records before it looks around.
pub const KAFKA_POLL: Duration = millis(250);
/// The time between two looks at the group's lag. A pattern needs the list of all topics, which costs the brokers more.
pub const LAG_ROUND: Duration = seconds(2);
pub const PATTERN_ROUND: Duration = seconds(10);
/// A partition that the brokers no longer list holds markers up for this long, as a broker may only be out of date.
pub const VANISHED_PARTITION: Duration = seconds(120);
/// How many past ends of its partitions a lagging source remembers.
pub const LAG_SAMPLES: usize = 64;
/// How long a source that stops waits for its last commit, and again for leaving its group. A sink waits as long for
/// its last records.
pub const KAFKA_FAREWELL: Duration = seconds(2);
/// Brokers take 4,096 bytes of metadata with an offset.
pub const COMMIT_METADATA: usize = 4000;
/// How many different topics one sink may send to. The client keeps memory for each.
pub const PRODUCED_TOPICS: usize = 10_000;

// Interceptors.

/// How long one batch may spend on the interceptors, unless a key says otherwise. Flume's sinks wait for 20 s.
pub const INTERCEPTOR_TIME: Duration = seconds(10);
/// After this long, a batch lets those with less work left go first.
pub const INTERCEPTOR_SLICE: Duration = millis(50);
/// What they may make of one batch, on top of twice its size.
pub const INTERCEPTED_BYTES: usize = 32 * MIB;

// What scripts may spend on one event.

pub const SCRIPT_STEPS: u64 = 1_000_000;
/// A script's limit on processor time, as one step can work on a long string. A busy or frozen machine does not use it
/// up.
pub const SCRIPT_TIME: Duration = seconds(1);
pub const SCRIPT_MEMORY: usize = 64 * MIB;
/// The bytes of one string or blob, and the items of one array or map.
pub const SCRIPT_VALUE: usize = 8 * MIB;
pub const SCRIPT_CALL_DEPTH: usize = 64;
pub const EMITTED_EVENTS: usize = 10_000;

// Threads that may block.

pub const BLOCKING_THREADS: usize = 160;
/// A call to a hung mount keeps its thread.
pub const LOCAL_CALLS: usize = 64;
/// Lookups at once, for each source. A lookup keeps its thread while DNS is down.
pub const DNS_LOOKUPS: usize = 16;
/// Calls to spill files at once, for each channel. A call to a hung disk keeps its thread.
pub const SPILL_CALLS: usize = 8;
// With two sources and two channels, a quarter of the threads is still left for the journals. An append needs one of
// them to take over the other tasks of its thread.
const _: () =
    assert!(LOCAL_CALLS + 2 * (DNS_LOOKUPS + SPILL_CALLS) + METASTORE_CALLS_AT_ONCE <= BLOCKING_THREADS / 4 * 3);

// The journal.

/// The time between two rounds of saving the ledger and freeing segments.
pub const UPKEEP: Duration = millis(200);
pub const IDLE_UPKEEP: Duration = seconds(1);
/// Without appends for this long, a journal gives back its last segment and its spares.
pub const JOURNAL_IDLE: Duration = seconds(10);
/// A segment is worth rewriting only if its last events stay this long.
pub const SEGMENT_STALE: Duration = seconds(30);
pub const SPARE_SEGMENTS: usize = 16;
/// Before a failed read of a segment, or write of the ledger, is tried again.
pub const DISK_RETRY: Duration = seconds(1);
/// How long a large record may lie unused in memory, while other channels may be waiting to read one.
pub const LARGE_RECORD_IDLE: Duration = seconds(1);
/// Rejected and imported events go into the journal in records of at most about this many bytes and events.
pub const RETRY_BYTES: usize = 2 * MIB;
pub const RETRY_EVENTS: u32 = 4096;
/// The most records in one step of a retry. Events keep their time of receipt, so each time needs a record of its own.
pub const RETRY_RECORDS: usize = 256;
/// The rough size of one file under `rejects.path`.
pub const SHIPPED_BYTES: u64 = 8 * MIB as u64;
/// So many rejects need a person even if they leave the machine, once they are most of all events.
pub const FLOOD_EVENTS: u64 = 100;
/// So many rejects need a person while no other event is stored.
pub const FLOOD_EVENTS_ALONE: u64 = 10;

// Sinks.

pub const SINK_TICK: Duration = millis(100);
/// How long a file's events are safe only in the journal, unless syncs are scarce.
pub const SYNC_AFTER: Duration = seconds(1);
/// A DataNode takes no bytes while it syncs, so a busy file is synced this often, to keep each such pause short.
pub const SYNC_BYTES: usize = 16 * MIB;
pub const TIMED_SYNCS_A_SECOND: u32 = 20;
/// A small file gets its sync before the large ones once it has waited this long.
pub const SYNC_STARVED: Duration = seconds(30);
// A busy file has been synced long before its segment counts as stale.
const _: () = assert!(shorter(SINK_TICK, SYNC_AFTER) && shorter(SYNC_AFTER, SEGMENT_STALE));
/// A file whose store takes this long over one step is not waited for when memory is short.
pub const FILE_STALLED: Duration = seconds(1);
/// The same for a file that writes ahead. It writes one piece at a time, so a slow store must soon make it spill.
pub const PIECE_STALLED: Duration = Duration::from_millis(300);
/// A file is busy enough to write ahead if it gathers its first piece within this time.
pub const FIRST_PIECE: Duration = seconds(60);
/// A file writes ahead only if it is sure to roll within this time. Stores drop old uploads, and one with parts cannot
/// be renewed.
pub const LONGEST_WRITING_AHEAD: Duration = seconds(3600);
/// After this many files have failed in a row, the fault is not with one file.
pub const FAILURES_BEFORE_PAUSE: u32 = 8;
// Otherwise a fault of the store would park one directory after the other.
pub const FAILURES_BEFORE_PARKING: u32 = 2 * FAILURES_BEFORE_PAUSE;
/// How many directories of the usual length a sink may park. Past that, it takes nothing new until one is fixed.
pub const PARKED_DIRECTORIES: usize = 25_000;
pub const PROBES_AT_ONCE: usize = 16;
/// Events that are gathered for one write to the reject file.
pub const REJECT_BUFFER: usize = 2 * MIB;
/// A window that is not full waits this long for more records, so that small batches share its trip to another thread.
/// One that has grown waits as many times longer.
pub const WINDOW_WAIT: Duration = millis(20);
/// A window grows with the sink's files, so that each file gets several events from it, up to so many times
/// [`Sizes::window`].
pub const WINDOW_GROWTH: usize = 8;
pub const ROUTE_CACHE: usize = 8 * MIB;
/// How long a window waits for schemas that are being fetched. After that, the events that need them are parked.
pub const SCHEMA_WAIT: Duration = seconds(2);
/// After such a wait has been in vain, no window waits for this long.
pub const SCHEMA_WAIT_PAUSE: Duration = seconds(60);
/// How long routes and fetched schemas are remembered.
pub const ROUTE_CACHE_LIFE: Duration = seconds(300);

// Files.

/// Files that take no more events and are not finished, on top of the open ones.
pub const CLOSING_FILES: usize = 256;
/// How many files one sink creates at once.
pub const CREATES_AT_ONCE: usize = 256;
/// A close in HDFS spends most of its time asleep, while the NameNode waits for the DataNodes' reports.
pub const CLOSES_AT_ONCE: usize = CLOSING_FILES;
/// Renames and truncations each.
pub const FILE_CALLS_AT_ONCE: usize = 64;
/// With this many stuck files in a directory, they stand in for its probe, which would only add one more.
pub const STUCK_FILES_IN_A_DIRECTORY: usize = 32;
/// Copies that truncate files, for each channel.
pub const COPIES_AT_ONCE: usize = 4;
/// The longest limit on a call to a store, whatever `hdfs.callTimeout` says.
pub const LONGEST_CALL: Duration = seconds(60);
/// How long after its close a file that cannot be synced is on the store's disks. Linux writes a page at most 35 s after
/// its change, and the file system records that within 5 s more.
pub const WRITEBACK: Duration = seconds(45);
/// When so many files in a row have been written in vain, the store needs a person.
pub const FILES_WRITTEN_IN_VAIN: u32 = 3;
/// Between two tries of a sync while the NameNode is out of service.
pub const SYNC_RETRY: Duration = seconds(1);
/// How long a create with an unknown outcome is watched. It may take effect long after its caller gave up.
pub const CREATE_IN_DOUBT: Duration = seconds(600);
const _: () = assert!(shorter(LONGEST_CALL, CREATE_IN_DOUBT));

// Spilled files.

const PART: usize = 8 * MIB;
pub const ROW_GROUP: usize = 24 * MIB;
/// A file that is safe only at its close rolls at this size.
pub const LARGEST_FILE: u64 = 32 << 30;
// S3 takes 10,000 parts.
const _: () = assert!(LARGEST_FILE < PART as u64 * 5000);
/// The bytes between two syncs while a spill is written to the store.
pub const UNSYNCED_SPILL: usize = 8 * MIB;
/// What is read back from a spill file at once.
pub const SPILL_READ: usize = MIB / 2;
/// Memory for all sinks together, on top of one sink's [`Sizes::writing`]. So a sink whose store has stalled leaves
/// room for another.
pub const WRITING_IN_OTHER_SINKS: usize = 2 * ROW_GROUP;
/// An upload without parts is begun anew after this time, as stores drop uploads that are a day old.
pub const UPLOAD_STALE: Duration = seconds(3600);
/// A collector that cannot join waits this long while the data's directory works, and then delivers all the same.
pub const STATE_DIR_FAILS_ALONE: Duration = seconds(30);
/// How long after the end of its upload an object may still appear.
pub const UPLOAD_SETTLES: Duration = seconds(10);
/// Schemas of Parquet files that one sink remembers.
pub const TABLES: usize = 4096;
/// Names of dropped fields that one sink counts, each for itself.
pub const STRAY_FIELDS: usize = 100;
/// The most text that a journal keeps about the columns of its earlier files.
pub const REMEMBERED_COLUMNS: usize = 8 * MIB;
/// For this long, a sink sees to it that a column which it has added stays in the table.
pub const ADDITION_WATCH: Duration = seconds(600);
/// After the metastore has refused a column, no event waits for one for this long.
pub const REFUSED_ADDITION_REST: Duration = seconds(300);

/// The wait after so many failures in a row. `docs/reference/faults.md` promises its longest.
pub fn back_off(failures: u32) -> Duration {
    millis(125 << failures.min(6)).min(seconds(5))
}

// Partitions.

pub const BARRIERS: usize = 256;
/// Directories that await their marker or command.
pub const UNMARKED_DIRECTORIES: usize = 50_000;
/// A directory is of the far future if its period begins this much later. It finds room only among the first few.
pub const FAR_FUTURE: Duration = seconds(2 * 86_400);
pub const FAR_FUTURE_DIRECTORIES: usize = 5000;
/// A watermark or an event that is further ahead of the clock comes from a wrong clock.
pub const CLOCK_SLACK: Duration = seconds(60);
pub const COLLECTORS_ON_A_PATH: usize = 1000;
/// Manifests and markers.
pub const MARKERS_AT_ONCE: usize = 8;
pub const METASTORE_CALLS_AT_ONCE: usize = 4;
pub const METASTORE_CONNECT: Duration = seconds(5);
pub const METASTORE_SILENCE: Duration = seconds(30);
/// Files that are still unfinished this long after their barrier hold up only their own directory.
pub const HOLD_AFTER: Duration = seconds(5);
/// A collector that has not published for this long, and for four rounds, no longer acts for the others.
pub const TAKEOVER: Duration = seconds(10);
/// How many senders one collector follows on one path.
pub const SENDERS: usize = 50_000;
pub const SENDER_NAME: usize = 255;
/// Files, and senders in them, whose counts one ledger holds until they are published.
pub const COUNTS: usize = 1_000_000;
/// Once a ledger holds so many counts, they are published before their period is closed. No file in the store holds
/// more.
pub const COUNTS_IN_A_FILE: usize = 100_000;
const _: () = assert!(SENDERS < COUNTS_IN_A_FILE && COUNTS_IN_A_FILE < COUNTS);
/// Directories in one period that `partition.expect` may name.
pub const EXPECTED_DIRECTORIES: usize = 10_000;
const _: () = assert!(EXPECTED_DIRECTORIES < UNMARKED_DIRECTORIES);
/// How long a collector that leaves a path waits for its files there to be finished.
pub const RETIREMENT: Duration = seconds(10);

// Merging, retention and replay.

/// The default of `partition.mergeSize`.
pub const MERGE_SIZE: u64 = 256 * MIB as u64;
/// The memory of all merges of one process.
pub const MERGE_MEMORY: usize = 96 * MIB;
pub const MERGES_AT_ONCE: usize = 8;
/// The files that one merge reads, moves or deletes at once.
pub const MERGE_CALLS_AT_ONCE: usize = 32;
/// A directory with more small files takes several merges.
pub const FILES_IN_A_MERGE: usize = 20_000;
pub const KINDS_IN_A_MERGE: usize = 100;
pub const MERGE_PLAN: usize = 128 * MIB;
/// A file with a larger record or block is left alone.
pub const MERGED_BLOCK: usize = 16 * MIB;
/// A row group of a merged file ends at this size before compression, or when its inputs take this much memory.
pub const MERGED_ROW_GROUP: usize = 128 * MIB;
pub const MERGED_ROW_GROUP_MEMORY: usize = 24 * MIB;
/// A merge that has failed for this long is abandoned, so that its directory gets its marker.
pub const MERGE_FAILS_FOR: Duration = seconds(600);
/// Without `partition.keep`, the counts of a period are deleted once they have not changed for this long.
pub const COUNTS_LIFE: Duration = seconds(30 * 86_400);
/// The longest time between two looks for expired periods and old counts.
pub const RETENTION_LOOK: Duration = seconds(600);
/// A replay shows that it lives this often, and counts as interrupted after the silence.
pub const REPLAY_HEARTBEAT: Duration = seconds(10);
pub const REPLAY_SILENCE: Duration = seconds(120);
/// How long a replay waits for a moment at which no late record of its periods is on its way.
pub const REPLAY_WAIT: Duration = seconds(1800);
/// How long a retry waits for its collector to learn of replays.
pub const RETRY_AWAITS_JOINING: Duration = seconds(10);

// The end of the process.

/// How long a shutdown waits for the replies to the calls that have begun.
pub const SHUTDOWN_INTAKE: Duration = millis(5500);
/// How long the sinks go on with the backlog, before they close their files.
pub const SHUTDOWN_BACKLOG: Duration = seconds(3);
/// The time for the replies, the backlog and finishing the files, all together.
pub const SHUTDOWN_FILES: Duration = seconds(22);
/// The time for the last save of the ledgers.
pub const SHUTDOWN_JOURNALS: Duration = seconds(3);
const _: () = assert!(shorter(SHUTDOWN_INTAKE.saturating_add(SHUTDOWN_BACKLOG), SHUTDOWN_FILES));
// The service unit and the containers kill the process after more than 30 s.
const _: () = assert!(shorter(SHUTDOWN_FILES.saturating_add(SHUTDOWN_JOURNALS), seconds(30)));
