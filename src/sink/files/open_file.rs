//! One open file, from its first event until its last job has ended. It is plain state, and only the sink's task has it.
//!
//! The file's events are in three places, from old to new: its spill, its queue of units, and its buffer. The file
//! decides which job must move them next. It lends to that job what the job needs, and gets it back with a report.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::buffer::{Buffer, QueuedUnit};
use super::encoding::Encoding;
use super::policy::Facts;
use super::row_groups::RowGroups;
use super::spilling::{FileKey, Spilled, ToSpill};
use super::window::Window;
use super::writer::{Job, LastStep};
use crate::base::budget::{Budget, Charge};
use crate::base::limits::{DISK_RETRY, FILE_STALLED, FIRST_PIECE, PIECE_STALLED, ROW_GROUP, SYNC_BYTES};
use crate::commit::{FileInProgress, Summary};
use crate::format::{Encoder, Shape};
use crate::journal::{Awaited, Counts, FileId, Fill, Spill};
use crate::sink::pool::Context;
use crate::store::Safety;

/// A file that is in the ledger, and that a sink is about to write.
pub struct NewFile {
    pub id: FileId,
    /// The URL under which it is written, for messages.
    pub url: String,
    pub bucket: usize,
    /// The number in its name.
    pub counter: i64,
    pub late: bool,
    pub shape: Shape,
    /// The end of the earliest period that waits for the file.
    pub period_end: Option<i64>,
    /// The file's directory, if that gets a marker.
    pub marked_directory: Option<String>,
    /// What a reopened file holds already.
    pub fill: Fill,
    /// How old a reopened file is already.
    pub age: Duration,
}

/// How a file's units reach its store. The sink chooses this when it opens the file.
#[derive(Clone, Copy, PartialEq)]
pub struct Mode {
    pub safety: Safety,
    /// A streamed file sends each unit to the store at once. Any other spills its units until its next sync or its close,
    /// unless it writes ahead.
    pub is_streamed: bool,
    /// Set if the file may write ahead: the bytes of a row group, or of a part of an upload.
    pub piece: Option<usize>,
}

/// A busy file that is safe only at its close need not spill. It keeps its units in memory, and writes each full piece
/// to the store at once.
struct WritingAhead {
    piece: usize,
    /// The right to have two pieces in memory: one that is filled, and one that is written.
    _memory: Charge,
    /// The bytes of the units that have left.
    written: u64,
}

pub struct OpenFile {
    pub key: FileKey,
    pub id: FileId,
    pub url: String,
    pub bucket: usize,
    pub counter: i64,
    pub marked_directory: Option<String>,
    /// The mode at its opening. Only the first write shows that a file is erasure-coded, and lowers `safety`.
    pub mode: Mode,
    pub fill: Fill,
    /// Orders the sink's files by their last event.
    pub last_use: u64,
    pub has_stored: bool,
    context: Arc<Context>,
    encoder: Encoder,
    safety: Safety,
    late: bool,
    period_end: Option<i64>,
    opened: Instant,
    age_before: Duration,
    appended: Instant,
    first_number: u64,
    /// How many more bytes of rows fit a Parquet file before its footer gets too large for memory.
    room_for_rows: usize,
    unsynced: Unsynced,
    wanted: Wanted,

    /// Counts the buffer and the units, also while the store's client has their bytes.
    memory: Arc<Budget>,
    /// Set while a unit with a very large event may be in memory.
    large_buffer: Option<Charge>,
    buffer: Buffer,
    has_made_unit: bool,
    units: VecDeque<QueuedUnit>,
    spill: SpillState,
    /// After the disk has refused a unit, the file does not try again until then.
    next_spill_try: Instant,
    ahead: Option<WritingAhead>,
    /// Set for Parquet, unless a job has it.
    row_groups: Option<Box<RowGroups>>,
    output: Output,
}

/// The events that no sync or commit has begun for.
#[derive(Default)]
struct Unsynced {
    since: Option<Instant>,
    first_number: Option<u64>,
    bytes: usize,
    counts: Counts,
}

/// What the file's next job must do after it has written all units.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Wanted {
    Nothing,
    Sync,
    /// The file takes no more events.
    Commit,
}

enum SpillState {
    None,
    Idle(Box<Spill>),
    /// A job has the spill, and is appending to it.
    Lent,
}

enum Output {
    Idle(Box<FileInProgress>),
    /// A job has the file, or is creating it.
    Lent {
        last_progress: Instant,
        is_sync: bool,
    },
}

impl OpenFile {
    /// The caller starts the job that creates the file. `sink_memory` is the budget of all the sink's files.
    pub fn new(
        context: &Arc<Context>,
        key: FileKey,
        new: NewFile,
        encoder: Encoder,
        mode: Mode,
        sink_memory: &Arc<Budget>,
    ) -> Self {
        let now = Instant::now();
        let memory = sink_memory.share(usize::MAX);
        let most_rows = encoder.assembler().map(|assembler| assembler.most_row_groups().saturating_mul(ROW_GROUP));
        let row_groups = encoder.assembler().map(|assembler| RowGroups::new(assembler, context.channel.empty_claim()));
        Self {
            key,
            id: new.id,
            url: new.url,
            bucket: new.bucket,
            counter: new.counter,
            marked_directory: new.marked_directory,
            mode,
            fill: new.fill,
            last_use: 0,
            has_stored: false,
            context: context.clone(),
            encoder,
            safety: mode.safety,
            late: new.late,
            period_end: new.period_end,
            opened: now,
            age_before: new.age,
            appended: now,
            first_number: u64::MAX,
            room_for_rows: most_rows.unwrap_or(usize::MAX),
            unsynced: Unsynced::default(),
            wanted: Wanted::Nothing,
            buffer: Buffer::new(context, &memory),
            memory,
            large_buffer: None,
            has_made_unit: false,
            units: VecDeque::new(),
            spill: SpillState::None,
            next_spill_try: now,
            ahead: None,
            row_groups: row_groups.map(Box::new),
            output: Output::Lent { last_progress: now, is_sync: false },
        }
    }

    /// Takes the front run of the window, which must be encoded for this file. Returns its encoding, without the bytes.
    pub fn append(
        &mut self,
        window: &mut Window,
        awaited: Option<Awaited>,
        unit_bytes: usize,
        now: Instant,
    ) -> Box<Encoding> {
        let run_bytes = window.front_encoding().map_or(0, |encoding| encoding.block.len());
        let first_number = window.front_events().map(|one| one.number).min().unwrap_or(u64::MAX);
        if self.buffer.len() + run_bytes > unit_bytes {
            self.end_unit();
        }
        if self.has_made_unit && !self.buffer.is_empty() {
            // The file is busy, and will fill this unit too.
            self.buffer.reserve(unit_bytes.max(self.buffer.len() + run_bytes));
        }
        let encoding = self.buffer.take_run(window, awaited);

        self.fill.events += encoding.fill.events;
        self.fill.body_bytes += encoding.fill.body_bytes;
        self.room_for_rows = self.room_for_rows.saturating_sub(run_bytes);
        self.appended = now;
        self.first_number = self.first_number.min(first_number);
        self.unsynced.add(first_number, run_bytes, &encoding.counts, now);
        if let Some(Awaited { period_end, .. }) = awaited {
            // A path that repeats can bring events of an earlier period than the file began with.
            self.period_end = Some(self.period_end.map_or(period_end, |own| own.min(period_end)));
        }
        let env = &self.context.channel.env;
        if run_bytes > env.sizes.large_record.max(2 * unit_bytes) {
            self.large_buffer = Some(env.large_buffers.charge(run_bytes));
        }

        // The first write shows whether the DataNodes work, and it is best to know that early.
        if self.buffer.len() >= unit_bytes / 8 * 7 || self.is_streaming() && !self.has_made_unit {
            self.end_unit();
        }
        // These are bytes before compression, so a compressed file would be synced far more often than it needs.
        if self.unsynced.bytes >= SYNC_BYTES && self.is_streaming() && !self.encoder.compresses() {
            self.want_sync();
        }
        encoding
    }

    fn end_unit(&mut self) {
        if !self.buffer.is_empty() {
            let full = std::mem::replace(&mut self.buffer, Buffer::new(&self.context, &self.memory));
            self.units.push_back(full.into_unit(&mut self.encoder, &self.context));
            self.has_made_unit = true;
        }
    }

    pub fn has_all_its_rows(&self) -> bool {
        self.room_for_rows == 0
    }

    /// Whether [`Self::begin_job`] or [`Self::begin_spill`] may have something.
    pub fn has_work(&self) -> bool {
        !self.units.is_empty() || self.wanted != Wanted::Nothing
    }

    pub fn is_closing(&self) -> bool {
        self.wanted == Wanted::Commit
    }

    fn is_streaming(&self) -> bool {
        self.mode.is_streamed && self.safety == Safety::BySync
    }

    /// The bytes in the spill and in the queue of units.
    fn waiting_bytes(&self) -> usize {
        let spilled = if let SpillState::Idle(spill) = &self.spill { spill.len() as usize } else { 0 };
        spilled + self.units.iter().map(QueuedUnit::len).sum::<usize>()
    }

    /// Begins to write ahead if the file has quickly gathered a whole piece, and `memory` has room.
    pub fn write_ahead_if_busy(&mut self, memory: &Arc<Budget>, now: Instant) {
        let may_begin = self.ahead.is_none() && !self.is_closing() && now <= self.opened + FIRST_PIECE;
        let Some(piece) = self.mode.piece.filter(|_| may_begin) else { return };
        if 2 * piece <= self.context.channel.env.sizes.writing_ahead && self.waiting_bytes() >= piece {
            self.ahead = memory.try_acquire(2 * piece).map(|_memory| WritingAhead { piece, _memory, written: 0 });
        }
    }

    fn has_piece_to_write(&self) -> bool {
        self.ahead.as_ref().is_some_and(|ahead| self.waiting_bytes() >= ahead.piece)
    }

    /// Takes the oldest units, which make a whole piece together with what is spilled.
    fn take_piece(&mut self, spill: Option<&Spill>) -> VecDeque<QueuedUnit> {
        let Some(ahead) = &mut self.ahead else { return VecDeque::new() };
        let mut bytes = spill.map_or(0, |spill| spill.len() as usize);
        let mut units = VecDeque::new();
        while bytes < ahead.piece
            && let Some(unit) = self.units.pop_front()
        {
            bytes += unit.len();
            units.push_back(unit);
        }
        ahead.written += bytes as u64;
        units
    }

    pub fn want_sync(&mut self) {
        if self.wanted == Wanted::Nothing && self.safety == Safety::BySync {
            self.wanted = Wanted::Sync;
        }
    }

    pub fn close(&mut self) {
        self.end_unit();
        self.wanted = Wanted::Commit;
    }

    /// Sees to it that the file's memory comes free. Returns false if only its close can do that.
    pub fn give_up_memory(&mut self, may_spill: bool, now: Instant) -> bool {
        if !self.is_streaming() && !self.buffer.is_empty() && may_spill && now >= self.next_spill_try {
            self.end_unit();
            return true;
        }
        self.want_sync();
        self.safety == Safety::BySync
    }

    /// Lends the file and its units to a job for the store, if one is needed and can start now.
    pub fn begin_job(&mut self, now: Instant) -> Option<Job> {
        if matches!(self.output, Output::Lent { .. }) || matches!(self.spill, SpillState::Lent) {
            return None;
        }
        let has_spill = matches!(self.spill, SpillState::Idle(_));
        if self.is_streaming() && has_spill {
            // The file has stalled, and moves again. Only a sync ends the need for memory to write its spill.
            self.want_sync();
        }
        let last_step = match self.wanted {
            Wanted::Nothing if self.is_streaming() && !self.units.is_empty() => LastStep::Nothing,
            Wanted::Nothing if self.has_piece_to_write() => LastStep::Nothing,
            Wanted::Nothing => return None,
            Wanted::Sync => {
                self.wanted = Wanted::Nothing;
                LastStep::Sync(self.take_all())
            }
            Wanted::Commit => LastStep::Commit(self.take_all()),
        };
        let lent = Output::Lent { last_progress: now, is_sync: matches!(last_step, LastStep::Sync(_)) };
        let Output::Idle(file) = std::mem::replace(&mut self.output, lent) else { unreachable!("no job has the file") };
        let spill = match std::mem::replace(&mut self.spill, SpillState::None) {
            SpillState::Idle(spill) => Some(*spill),
            SpillState::None | SpillState::Lent => None,
        };
        let units = match last_step {
            LastStep::Nothing if self.ahead.is_some() => self.take_piece(spill.as_ref()),
            _ => std::mem::take(&mut self.units),
        };
        let row_groups = self.row_groups.take();
        Some(Job { file, spill, units, row_groups, is_streaming: self.is_streaming() && !has_spill, last_step })
    }

    /// Ends the last unit, so that the next job gets all events. Returns their summary.
    fn take_all(&mut self) -> Summary {
        self.end_unit();
        Summary { fill: self.fill, counts: std::mem::take(&mut self.unsynced).counts }
    }

    /// Lends the spill to a job, with the units that should leave the memory now.
    pub fn begin_spill(&mut self, now: Instant) -> Option<ToSpill> {
        let awaits_next_job = self.is_streaming() || self.ahead.is_some() || self.wanted != Wanted::Nothing;
        // A file that stalls must not take the memory that the other files need.
        let is_needed = !self.units.is_empty() && (!awaits_next_job || self.has_stalled(now));
        if !is_needed || now < self.next_spill_try {
            return None;
        }
        let spill = match std::mem::replace(&mut self.spill, SpillState::Lent) {
            SpillState::Lent => return None,
            SpillState::None => Spill::new(&self.context.channel),
            SpillState::Idle(spill) => *spill,
        };
        Some(ToSpill { file: self.key, spill, units: std::mem::take(&mut self.units) })
    }

    pub fn spill_returned(&mut self, Spilled { spill, left, .. }: Spilled, now: Instant) {
        self.spill = SpillState::Idle(Box::new(spill));
        if !left.is_empty() {
            self.next_spill_try = now + DISK_RETRY;
        }
        for unit in left.into_iter().rev() {
            self.units.push_front(unit);
        }
        self.release_large_buffer();
    }

    /// The job that creates the file has not borrowed the row groups, and so returns none.
    pub fn output_returned(&mut self, file: Box<FileInProgress>, row_groups: Option<Box<RowGroups>>) {
        self.row_groups = row_groups.or(self.row_groups.take());
        self.safety = file.safety();
        if self.wanted == Wanted::Sync && self.safety == Safety::AtClose {
            self.wanted = Wanted::Nothing;
        }
        self.output = Output::Idle(file);
        self.release_large_buffer();
    }

    pub fn release_large_buffer(&mut self) {
        if self.large_buffer.is_some() && self.memory() <= self.context.channel.env.sizes.large_record {
            self.large_buffer = None;
        }
    }

    pub fn note_progress(&mut self, now: Instant) {
        if let Output::Lent { last_progress, .. } = &mut self.output {
            *last_progress = now;
        }
    }

    /// Whether the store has kept the file waiting for so long that other files should not wait too.
    pub fn has_stalled(&self, now: Instant) -> bool {
        let patience = if self.ahead.is_some() { PIECE_STALLED } else { FILE_STALLED };
        matches!(self.output, Output::Lent { last_progress, .. } if now >= last_progress + patience)
    }

    /// The file's share of its sink's budget. What it may hold for writing ahead is charged to another budget.
    pub fn memory(&self) -> usize {
        self.memory.used().saturating_sub(self.ahead.as_ref().map_or(0, |ahead| 2 * ahead.piece))
    }

    pub fn facts(&self) -> Facts {
        let spill = if let SpillState::Idle(spill) = &self.spill { Some(spill) } else { None };
        Facts {
            opened: self.opened,
            age_before: self.age_before,
            appended: self.appended,
            late: self.late,
            period_end: self.period_end,
            first_number: self.first_number,
            first_unsynced: self.unsynced.first_number.unwrap_or(u64::MAX),
            dirty_since: self.unsynced.since,
            unsynced_bytes: self.unsynced.bytes,
            safety: self.safety,
            file_bytes: spill.map_or(0, |spill| spill.len()) + self.ahead.as_ref().map_or(0, |ahead| ahead.written),
            has_lost_spill: spill.is_some_and(|spill| spill.is_lost()),
            writing: matches!(self.output, Output::Lent { .. }) || matches!(self.spill, SpillState::Lent),
            syncing: self.wanted == Wanted::Sync || matches!(self.output, Output::Lent { is_sync: true, .. }),
            memory: self.memory(),
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.memory.close();
    }
}

impl Unsynced {
    fn add(&mut self, first_number: u64, bytes: usize, counts: &Counts, now: Instant) {
        self.since.get_or_insert(now);
        self.first_number = Some(self.first_number.map_or(first_number, |own| own.min(first_number)));
        self.bytes += bytes;
        self.counts.add(counts);
    }
}
