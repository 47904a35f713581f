//! A sink's table of files. It keeps their number and their memory within the limits, and starts their jobs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashSet;
use slab::Slab;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::open_file::{Mode, NewFile, OpenFile};
use super::policy::{self, Facts, MemoryShare, Pressure};
use super::settings::Settings;
use super::spilling::{self, FileKey};
use super::writer::{Failure, FileReport, Writer};
use crate::base::budget::Budget;
use crate::base::limits::CLOSING_FILES;
use crate::format::Encoder;
use crate::partition::Closing;
use crate::sink::pool::Context;
use crate::store::Safety;

/// Every unit that is written frees memory and wakes the sink, which cannot look at thousands of files each time.
const FILES_LOOKED_AT_A_MILLISECOND: usize = 200;

pub struct OpenFiles {
    settings: Arc<Settings>,
    context: Arc<Context>,
    /// The files that take events, and those that are closing.
    files: Slab<OpenFile>,
    /// For each bucket's index, the index of the file that takes its events.
    by_bucket: Vec<Option<usize>>,
    /// How many files take events.
    open: usize,
    /// How many of the files that take events are streamed.
    streamed: usize,
    /// How many of all files hold a descriptor.
    descriptors: usize,
    last_serial: u64,
    /// The indices of the files that may need a job, until [`Self::start_jobs`].
    with_work: Vec<usize>,
    /// The memory of all files.
    pub memory: Arc<Budget>,
    /// What the files that write ahead may hold on top of the limit.
    writing_ahead: Arc<Budget>,
    /// The memory that stalled files had at the last look. The other files get as much on top of the limit.
    stalled_memory: usize,
    /// Until then, a sink that is short of memory does not look at its files again.
    pub next_look: Instant,
    reports: mpsc::UnboundedSender<FileReport>,
}

/// A file that has left the table.
pub struct EndedFile {
    pub file: OpenFile,
    /// `None` if the file has been committed.
    pub failure: Option<Failure>,
}

/// Opening and closing.
impl OpenFiles {
    pub fn new(settings: Arc<Settings>, context: Arc<Context>, reports: mpsc::UnboundedSender<FileReport>) -> Self {
        Self {
            writing_ahead: context.pool.writing_ahead.share(usize::MAX),
            settings,
            context,
            files: Slab::new(),
            by_bucket: Vec::new(),
            open: 0,
            streamed: 0,
            descriptors: 0,
            last_serial: 0,
            with_work: Vec::new(),
            memory: Budget::unlimited(),
            stalled_memory: 0,
            next_look: Instant::now(),
            reports,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn open_count(&self) -> usize {
        self.open
    }

    /// The buckets that have a file, which a sweep of the routes must keep.
    pub fn buckets(&self) -> HashSet<usize> {
        self.files.iter().map(|(_, file)| file.bucket).collect()
    }

    /// The index of the file that takes the bucket's events.
    pub fn index_of(&self, bucket: usize) -> Option<usize> {
        self.by_bucket.get(bucket).copied().flatten()
    }

    pub fn get(&self, index: usize) -> &OpenFile {
        &self.files[index]
    }

    /// Lets the caller change a file, and notes whether it needs a job afterwards.
    pub fn change<T>(&mut self, index: usize, change: impl FnOnce(&mut OpenFile) -> T) -> T {
        let file = &mut self.files[index];
        let result = change(file);
        if file.has_work() {
            self.with_work.push(index);
        }
        result
    }

    fn is_local(&self) -> bool {
        self.settings.store.cluster.is_none()
    }

    /// A local file holds its descriptor from its create on, and one in HDFS from its first write.
    fn holds_descriptor(&self, mode: Mode) -> bool {
        self.is_local() || mode.safety == Safety::BySync
    }

    fn affordable_descriptors(&self) -> usize {
        let pool = &self.context.pool;
        pool.left_of(self.context.channel.env.sizes.open_files, pool.descriptors.load(Relaxed) - self.descriptors)
    }

    /// How many files this sink may have of those that the whole process can afford.
    fn affordable_files(&self) -> usize {
        if self.is_local() {
            return self.affordable_descriptors();
        }
        let pool = &self.context.pool;
        pool.left_of(self.context.channel.env.sizes.all_files, pool.files.load(Relaxed) - self.files.len())
    }

    /// How many more files can open before one has to be closed for it.
    pub fn free_places(&self) -> usize {
        self.settings.max_open_files.min(self.affordable_files()).saturating_sub(self.open)
    }

    fn mode_of_next(&self) -> Mode {
        let lacks_descriptor = !self.is_local() && self.descriptors >= self.affordable_descriptors();
        if self.settings.safety() == Safety::AtClose || lacks_descriptor {
            let piece = self.settings.piece_bytes(self.context.channel.env.sizes);
            return Mode { safety: Safety::AtClose, is_streamed: false, piece };
        }
        let may_stream = self.context.pool.share(self.context.channel.env.sizes.streamed_files);
        Mode { safety: Safety::BySync, is_streamed: self.streamed < may_stream, piece: None }
    }

    /// Closes the least recently used files until another may open. Returns false if too many are still unfinished.
    pub fn make_room(&mut self) -> bool {
        let affordable = self.affordable_files();
        let max_open = self.settings.max_open_files.min(affordable);
        // The limit can fall below what is open, when a reload adds a sink.
        while self.open >= max_open
            && let Some(least_recent) = self.taking_events().min_by_key(|file| file.last_use)
        {
            let remedy = match (max_open == affordable, self.is_local()) {
                (false, _) => "raise hdfs.maxOpenFiles",
                (true, true) => "raise the limit on open files (ulimit -n)",
                (true, false) => "divide them among collectors",
            };
            tracing::warn!(
                sink = self.context.handle.name,
                limit = max_open,
                "too many buckets at once, so the least used files are closed early. Use fewer, or {remedy}"
            );
            self.close(least_recent.key.index);
        }
        self.files.len() - self.open < CLOSING_FILES
            && self.files.len() <= affordable + affordable / 16
            && !self.context.recovery.committer.is_swamped()
    }

    /// Starts the job that creates a file of the ledger, and returns the file's index.
    pub fn open(&mut self, new: NewFile) -> usize {
        let NewFile { id, bucket, .. } = new;
        assert!(self.index_of(bucket).is_none(), "a bucket has one open file");
        let channel = &self.context.channel;
        let random = || u128::from(channel.env.machine.random());
        let encoder = Encoder::new(self.settings.layout, new.shape.clone(), (random() << 64 | random()).to_le_bytes());
        let mode = self.mode_of_next();
        self.last_serial += 1;
        let key = FileKey { index: self.files.vacant_key(), serial: self.last_serial };
        self.files.insert(OpenFile::new(&self.context, key, new, encoder, mode, &self.memory));

        self.by_bucket.resize(self.by_bucket.len().max(bucket + 1), None);
        self.by_bucket[bucket] = Some(key.index);
        self.open += 1;
        self.streamed += usize::from(mode.is_streamed);
        let descriptors = usize::from(self.holds_descriptor(mode));
        self.descriptors += descriptors;
        self.context.pool.descriptors.fetch_add(descriptors, Relaxed);
        self.context.pool.files.fetch_add(1, Relaxed);
        channel.spawn(Writer::new(&self.context, &self.reports, key).begin(id, mode.safety));
        key.index
    }

    pub fn close(&mut self, index: usize) {
        self.stop_counting_as_open(index);
        self.change(index, OpenFile::close);
    }

    pub fn close_where(&mut self, is_chosen: impl Fn(&OpenFile) -> bool) {
        let chosen: Vec<_> = self.taking_events().filter(|file| is_chosen(file)).map(|file| file.key.index).collect();
        for index in chosen {
            self.close(index);
        }
    }

    fn stop_counting_as_open(&mut self, index: usize) {
        let file = &self.files[index];
        if !file.is_closing() {
            self.by_bucket[file.bucket] = None;
            self.open -= 1;
            self.streamed -= usize::from(file.mode.is_streamed);
        }
    }

    fn remove(&mut self, index: usize, failure: Option<Failure>) -> EndedFile {
        self.stop_counting_as_open(index);
        let file = self.files.remove(index);
        let descriptors = usize::from(self.holds_descriptor(file.mode));
        self.descriptors -= descriptors;
        self.context.pool.descriptors.fetch_sub(descriptors, Relaxed);
        self.context.pool.files.fetch_sub(1, Relaxed);
        EndedFile { file, failure }
    }

    fn taking_events(&self) -> impl Iterator<Item = &OpenFile> {
        self.files.iter().map(|(_, file)| file).filter(|file| !file.is_closing())
    }

    fn facts(&self) -> impl Iterator<Item = (usize, Facts)> {
        self.taking_events().map(|file| (file.key.index, file.facts()))
    }
}

/// Jobs and their reports.
impl OpenFiles {
    /// Starts the jobs that the changes since the last call have made due.
    pub fn start_jobs(&mut self, now: Instant) {
        if self.with_work.is_empty() {
            return;
        }
        let channel = &self.context.channel;
        let may_spill = channel.has_room_to_spill();
        let mut to_spill = Vec::new();
        for index in self.with_work.drain(..) {
            let Some(file) = self.files.get_mut(index) else { continue };
            file.write_ahead_if_busy(&self.writing_ahead, now);
            if let Some(job) = file.begin_job(now) {
                channel.spawn(Writer::new(&self.context, &self.reports, file.key).run(job));
            } else if may_spill {
                to_spill.extend(file.begin_spill(now));
            }
        }
        if !to_spill.is_empty() {
            let reports = self.reports.clone();
            let own_channel = channel.clone();
            channel.spawn(async move {
                let spilled = spilling::spill(&own_channel, to_spill).await;
                let _ = reports.send(FileReport::Spilled(spilled));
            });
        }
    }

    /// Returns the file if it has ended with this report.
    pub fn apply(&mut self, report: FileReport, now: Instant) -> Option<EndedFile> {
        match report {
            FileReport::Moving(key) => self.files[key.index].note_progress(now),
            FileReport::Idle { key, file, row_groups, has_stored } => {
                self.files[key.index].has_stored |= has_stored;
                self.files[key.index].output_returned(file, row_groups);
                self.with_work.push(key.index);
            }
            FileReport::Ended { key, failure, has_stored } => {
                self.files[key.index].has_stored |= has_stored;
                return Some(self.remove(key.index, failure));
            }
            FileReport::Spilled(all) => {
                for spilled in all {
                    let key = spilled.file;
                    if self.has(key) {
                        self.files[key.index].spill_returned(spilled, now);
                        self.with_work.push(key.index);
                    }
                }
            }
        }
        None
    }

    /// False for a file that has failed in the store while a job had its spill.
    fn has(&self, key: FileKey) -> bool {
        self.files.get(key.index).is_some_and(|file| file.key == key)
    }
}

/// What time and memory demand.
impl OpenFiles {
    /// Rolls and syncs the files that are due. `closing` says which periods take no more events.
    pub fn tick(&mut self, closing: Option<Closing>, now: Instant) {
        let pinned_below = self.context.channel.pinned_below().unwrap_or(0);
        self.roll(closing, pinned_below, now);

        let for_space = self.facts().filter(|(_, facts)| facts.needs_sync_for_space(pinned_below));
        for index in for_space.map(|(index, _)| index).collect::<Vec<_>>() {
            self.change(index, OpenFile::want_sync);
        }
        for index in policy::due_syncs(self.facts(), now) {
            if !self.context.pool.timed_syncs.take() {
                break;
            }
            self.change(index, OpenFile::want_sync);
        }

        for (index, file) in &mut self.files {
            file.release_large_buffer();
            // The file may have stalled since the last tick, or the disk may have room for its units again.
            if file.has_work() {
                self.with_work.push(index);
            }
        }
    }

    fn roll(&mut self, closing: Option<Closing>, pinned_below: u64, now: Instant) {
        let mut due = Vec::new();
        for file in self.taking_events() {
            let facts = file.facts();
            let ends = |closing: &Closing| closing.ends(file.id, file.marked_directory.as_deref(), facts.period_end);
            let pressure = Pressure {
                late_roll_interval: self.settings.late.roll_interval,
                period_ended: closing.as_ref().is_some_and(ends),
                pinned_below,
            };
            if let Some(reason) = self.settings.rolls.due(&facts, pressure, now) {
                tracing::debug!(sink = self.context.handle.name, ?reason, "a file rolls");
                due.push(file.key.index);
            }
        }
        for index in due {
            self.close(index);
        }
    }

    fn memory_share(&self) -> MemoryShare {
        let pool = &self.context.pool;
        let sizes = self.context.channel.env.sizes;
        MemoryShare {
            fixed: pool.share(sizes.store_budget).max(sizes.store_budget / 4),
            file_buffers: pool.share(sizes.file_buffers),
            largest_unit: self.settings.layout.unit_bytes(),
            units: self.files.len() + self.streamed,
        }
    }

    pub fn unit_bytes(&self) -> usize {
        self.memory_share().unit_bytes()
    }

    /// Returns whether the sink must wait for memory, and if so sees to it that some comes free.
    pub fn free_memory_if_short(&mut self, now: Instant) -> bool {
        let share = self.memory_share();
        let limit = share.limit();
        let used = self.memory.used().saturating_sub(self.writing_ahead.used());
        if used <= limit {
            return false;
        }
        if now < self.next_look {
            return used > limit + self.stalled_memory;
        }
        self.next_look = now + Duration::from_millis((self.files.len() / FILES_LOOKED_AT_A_MILLISECOND) as u64);
        let stalled = self.files.iter().filter(|(_, file)| file.has_stalled(now));
        self.stalled_memory = stalled.map(|(_, file)| file.memory()).sum::<usize>().min(share.for_stalled_files());
        if used <= limit + self.stalled_memory {
            return false;
        }
        let may_spill = self.context.channel.has_room_to_spill();
        for index in policy::to_relieve(self.facts(), limit) {
            if !self.change(index, |file| file.give_up_memory(may_spill, now)) {
                self.close(index);
            }
        }
        self.start_jobs(now);
        true
    }
}
