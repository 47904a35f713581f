//! The ledger in memory, and every change that can be made to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use roaring::RoaringTreemap;

use super::entries::{Announcement, FileEntry, FileId, Fill, Periods, RejectChange, Stage, Tokens};
use crate::time::Period;

/// Every state that a ledger passes through is a true account, so it may be saved at any moment.
///
/// An event is in `undelivered` from its append until it is within the safe length of a file, in the reject file, or
/// discarded. The two halves of that step are one transition, and so a restart finds each event on exactly one side.
#[derive(Debug, Default)]
pub struct Ledger {
    content: Content,
    /// Counts the transitions.
    version: u64,
    unsaved: Unsaved,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Content {
    /// Every event from this number on is undelivered, if a segment has it.
    pub next: u64,
    /// Events from this number on may not have been acknowledged, so a crash may take them.
    pub acknowledged_below: u64,
    pub undelivered: RoaringTreemap,
    pub files: BTreeMap<FileId, FileEntry>,
    pub last_file: FileId,
    /// The highest counter in any file name so far.
    pub counter: i64,
    pub reject_change: Option<RejectChange>,
    /// By the path that they are about.
    pub periods: BTreeMap<String, Periods>,
    /// By the URL of the state directory.
    pub tokens: BTreeMap<String, Tokens>,
    /// It has replaced a ledger that was lost, and the tokens with it.
    pub is_replacement: bool,
}

/// What has changed since the last save, of the parts that can be large.
#[derive(Debug, Default)]
pub(super) struct Unsaved {
    pub appended: RoaringTreemap,
    pub delivered: RoaringTreemap,
    pub files: BTreeSet<FileId>,
    /// By path.
    pub directories: BTreeMap<String, BTreeSet<String>>,
}

/// How much of a file has become safe.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    pub safe_len: u64,
    pub fill: Fill,
    pub closed: bool,
}

impl Ledger {
    pub(super) fn new(content: Content) -> Self {
        Self { content, ..Self::default() }
    }

    pub(super) fn content(&self) -> &Content {
        &self.content
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn take_unsaved(&mut self) -> Unsaved {
        self.content.undelivered.optimize();
        std::mem::take(&mut self.unsaved)
    }

    fn change(&mut self) -> &mut Content {
        self.version += 1;
        &mut self.content
    }
}

/// Events. Only the journal makes these transitions.
impl Ledger {
    /// The number that the next event gets.
    pub fn next(&self) -> u64 {
        self.content.next
    }

    pub(in crate::journal) fn acknowledged_below(&self) -> u64 {
        self.content.acknowledged_below
    }

    pub fn undelivered(&self) -> &RoaringTreemap {
        &self.content.undelivered
    }

    pub(in crate::journal) fn is_delivered(&self, numbers: Range<u64>) -> bool {
        numbers.end <= self.content.next && self.content.undelivered.range_cardinality(numbers) == 0
    }

    /// The events are as safe in their segment as the channel's type promises.
    pub(in crate::journal) fn appended(&mut self, numbers: Range<u64>) {
        assert_eq!(numbers.start, self.content.next, "records are appended in the order of their numbers");
        self.unsaved.appended.insert_range(numbers.clone());
        let content = self.change();
        (content.next, content.acknowledged_below) = (numbers.end, numbers.end);
        content.undelivered.insert_range(numbers);
    }

    /// At a start: adds what was appended after the last save, and drops a torn end. `stored` is what the segments
    /// cover, and `next` lies past the name of the last. Returns how many undelivered events have no segment.
    pub(in crate::journal) fn caught_up(&mut self, stored: Option<Range<u64>>, next: u64) -> u64 {
        let (content, Range { start, end }) = (self.change(), stored.unwrap_or(Range { start: u64::MAX, end: 0 }));
        content.undelivered.insert_range(content.next.max(start).min(end)..end);
        content.undelivered.remove_range(end.max(content.acknowledged_below)..);
        content.next = content.next.max(next);
        content.undelivered.remove_range(..start)
    }

    /// The events need no file: their batch was refused, a sink discards them, or the disk has lost them.
    pub(in crate::journal) fn given_up(&mut self, events: &RoaringTreemap) {
        self.change().undelivered -= events;
        self.unsaved.delivered |= events;
    }

    /// The events are within the new safe length of the file. `period_end` is the earliest among them.
    pub(in crate::journal) fn stored(
        &mut self,
        events: &RoaringTreemap,
        period_end: Option<i64>,
        id: FileId,
        checkpoint: Checkpoint,
    ) {
        let file = self.file_mut(id).expect("a file stays in the ledger while it is written");
        assert!(file.stage == Stage::Open && checkpoint.safe_len >= file.safe_len, "only an open file grows");
        (file.safe_len, file.fill) = (checkpoint.safe_len, checkpoint.fill);
        file.stage = if checkpoint.closed { Stage::Closed } else { Stage::Open };
        file.period_end = file.period_end.into_iter().chain(period_end).min();
        self.deliver(events);
    }

    pub(in crate::journal) fn reject_change(&self) -> Option<&RejectChange> {
        self.content.reject_change.as_ref()
    }

    pub(in crate::journal) fn reject_change_planned(&mut self, change: RejectChange) {
        assert!(self.change().reject_change.replace(change).is_none(), "the reject file has one change at a time");
    }

    /// The reject file counts as it is now.
    pub(in crate::journal) fn reject_change_ended(&mut self) {
        self.change().reject_change = None;
    }

    /// The reject file has gained the lines of these events.
    pub(in crate::journal) fn rejected(&mut self, events: &RoaringTreemap) {
        self.reject_change_ended();
        self.deliver(events);
    }

    fn deliver(&mut self, events: &RoaringTreemap) {
        debug_assert!(events.is_subset(&self.content.undelivered), "an event is delivered once");
        self.given_up(events);
    }
}

/// Files.
impl Ledger {
    pub fn files(&self) -> &BTreeMap<FileId, FileEntry> {
        &self.content.files
    }

    fn file_mut(&mut self, id: FileId) -> Option<&mut FileEntry> {
        self.unsaved.files.insert(id);
        self.change().files.get_mut(&id)
    }

    pub fn file_planned(&mut self, entry: FileEntry) -> FileId {
        assert!(entry.stage == Stage::Creating && entry.safe_len == 0, "a file begins empty");
        let content = self.change();
        content.last_file += 1;
        let id = content.last_file;
        content.files.insert(id, entry);
        self.unsaved.files.insert(id);
        id
    }

    pub fn file_created(&mut self, id: FileId) {
        if let Some(file) = self.file_mut(id) {
            file.stage = Stage::Open;
        }
    }

    /// Its create may yet arrive, but it can hold no event, so no period waits for it.
    pub fn file_is_absent(&mut self, id: FileId) {
        if self.files().get(&id).is_some_and(|file| file.period_end.is_some())
            && let Some(file) = self.file_mut(id)
        {
            file.period_end = None;
        }
    }

    pub fn copy_planned(&mut self, id: FileId, copy: &str) {
        if let Some(file) = self.file_mut(id) {
            file.copy = Some(copy.to_owned());
        }
    }

    /// It is closed, at its safe length.
    pub fn file_truncated(&mut self, id: FileId) {
        if let Some(file) = self.file_mut(id) {
            file.stage = Stage::Closed;
        }
    }

    /// Another writer has its final name, so its counter moves on.
    pub fn name_was_taken(&mut self, id: FileId, step: i64) {
        if let Some(name) = self.file_mut(id).and_then(|file| file.name.as_mut()) {
            name.counter += step;
        }
    }

    /// It has its final name, is deleted, was never created, or has been taken away by someone else.
    pub fn file_ended(&mut self, id: FileId) {
        self.unsaved.files.insert(id);
        let file = self.change().files.remove(&id);
        if let Some(announcement) = file.filter(|file| file.safe_len > 0).and_then(|file| file.announce) {
            self.directory_awaits_marker(announcement);
        }
    }

    pub fn counter(&self) -> i64 {
        self.content.counter
    }

    pub fn counter_used(&mut self, counter: i64) {
        let content = self.change();
        content.counter = content.counter.max(counter);
    }

    /// For a counter that is far in the future, because it came from a wrong clock.
    pub fn counter_reset(&mut self) {
        self.change().counter = 0;
    }
}

/// Periods, by the path that they are about.
impl Ledger {
    pub fn periods(&self, path: &str) -> &Periods {
        static NONE: Periods = Periods {
            watermark: None,
            unmarked: BTreeMap::new(),
            listed_until: None,
            joined: false,
            marked_local_ms: None,
        };
        self.content.periods.get(path).unwrap_or(&NONE)
    }

    fn periods_mut(&mut self, path: &str) -> &mut Periods {
        self.change().periods.entry(path.to_owned()).or_default()
    }

    fn set_unmarked(&mut self, path: &str, directory: String, period: Option<Period>) {
        if self.periods(path).unmarked.get(&directory) != period.as_ref() {
            match period {
                Some(period) => self.periods_mut(path).unmarked.insert(directory.clone(), period),
                None => self.periods_mut(path).unmarked.remove(&directory),
            };
            self.unsaved.directories.entry(path.to_owned()).or_default().insert(directory);
        }
    }

    pub fn directory_awaits_marker(&mut self, Announcement { path, directory, period }: Announcement) {
        self.set_unmarked(&path, directory, Some(period));
    }

    /// It has had its marker and its command, or another collector has taken it over.
    pub fn directory_done(&mut self, path: &str, directory: String) {
        self.set_unmarked(path, directory, None);
    }

    pub fn periods_listed(&mut self, path: &str, until: i64) {
        self.periods_mut(path).listed_until = Some(until);
    }

    pub fn watermark_raised(&mut self, path: &str, time: i64) {
        let periods = self.periods_mut(path);
        periods.watermark = periods.watermark.max(Some(time));
    }

    pub fn may_be_marked(&mut self, path: &str, local_ms: i64) {
        let periods = self.periods_mut(path);
        periods.marked_local_ms = periods.marked_local_ms.max(Some(local_ms));
    }

    pub fn joined(&mut self, path: &str) {
        self.periods_mut(path).joined = true;
    }

    /// An operator has told the others to go on without this collector.
    pub fn was_retired(&mut self, path: &str) {
        self.periods_mut(path).joined = false;
    }

    /// The collector takes no more part in the markers of the path.
    pub fn left(&mut self, path: &str) {
        let periods = self.periods_mut(path);
        (periods.joined, periods.listed_until) = (false, None);
    }
}

/// Telling this journal from a copy of it.
impl Ledger {
    /// The blank ledger for a journal that has lost its own.
    pub(in crate::journal) fn replacement() -> Self {
        Self::new(Content { is_replacement: true, ..Content::default() })
    }

    /// Whether this journal may have written `token`. One state directory can have several URLs, so all count.
    pub fn knows_token(&self, state_dir: &str, token: u64) -> bool {
        let Content { tokens, is_replacement, .. } = &self.content;
        *is_replacement && tokens.get(state_dir).is_none_or(|own| own.published.is_none())
            || tokens.values().any(|own| [own.published, own.planned].contains(&Some(token)))
    }

    /// Returns the token to publish, which is `fresh` unless an earlier one is still in doubt.
    pub fn token_planned(&mut self, state_dir: &str, fresh: u64) -> u64 {
        *self.change().tokens.entry(state_dir.to_owned()).or_default().planned.get_or_insert(fresh)
    }

    pub fn token_published(&mut self, state_dir: &str, token: u64) {
        self.change().tokens.insert(state_dir.to_owned(), Tokens { published: Some(token), planned: None });
    }

    /// The journal is a copy. Its files are the original's to finish, and no other collector waits for it yet.
    pub(in crate::journal) fn disowned(&mut self) {
        let files = std::mem::take(&mut self.change().files);
        self.unsaved.files.extend(files.into_keys());
        self.content.periods.values_mut().for_each(|periods| periods.joined = false);
    }
}
