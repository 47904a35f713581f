//! Makes one batch of the new lines of many files. A file's position moves only once the journal has that batch.

use std::collections::HashMap;
use std::io;

use tokio::time::Instant;

use super::follower::{Follower, Goal, Place, Role, Whereabouts};
use super::identity::{COMPARED, Window};
use super::index::Key;
use super::names::{self, name_of};
use super::settings::EventMaker;
use crate::base::event::BatchBuilder;
use crate::base::limits::{BATCH_OF_LINES, KIB, LINES_AT_ONCE, LONGEST_LINE};
use crate::source::splitting::cut_point;

/// The most files in one batch.
const FILES_AT_ONCE: usize = 128;
/// A file may add so many bytes to a batch, however many others wait. Each file in a batch costs a bookmark, a `stat` and
/// two reads.
const SMALLEST_SHARE: usize = 64 * KIB;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Lines that have been read, and what follows once they are taken.
#[derive(Default)]
pub struct Lines {
    pub batch: BatchBuilder,
    pub advances: Vec<Advance>,
    pub cuts: u64,
}

pub struct Advance {
    pub key: Key,
    pub place: Place,
    /// The batch has every whole line that the file had.
    is_exhausted: bool,
    /// The file's length, and the time before it was looked at.
    seen: Goal,
}

#[derive(Debug, thiserror::Error)]
enum Unreadable {
    #[error("cannot be read: {0}. Let this user read it")]
    Io(#[from] io::Error),
    #[error("is compressed, so it has no lines. Leave it out of the group's pattern")]
    Compressed,
    #[error("is UTF-16, whose lines TAILDIR cannot tell apart. Have it written as UTF-8")]
    Utf16,
}

/// How much of a batch one file may take.
#[derive(Clone, Copy)]
struct Room {
    bytes: usize,
    /// The most events in the whole batch.
    events: u32,
}

fn check_is_text(start: &[u8]) -> Result<(), Unreadable> {
    match start {
        [0x1f, 0x8b, ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [4, 0x22, 0x4d, 0x18, ..] => Err(Unreadable::Compressed),
        [b'P', b'K', 3, 4, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Err(Unreadable::Compressed),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(Unreadable::Utf16),
        _ => Ok(()),
    }
}

/// How many of the bytes ahead belong to no line.
fn filler(window: &Window) -> usize {
    let behind = window.behind();
    let ahead = window.ahead();
    if behind.is_empty() && ahead.starts_with(BYTE_ORDER_MARK) {
        BYTE_ORDER_MARK.len()
    } else if behind.iter().all(|byte| *byte == 0) && (!behind.is_empty() || ahead.starts_with(&[0; 4])) {
        // A writer without O_APPEND goes on at its old offset after a truncation, which leaves a hole of zeros.
        ahead.iter().take_while(|byte| **byte == 0).count()
    } else if behind.last().is_some_and(|byte| *byte != b'\n') {
        // The line has been taken without its end, which must not become an empty event.
        [&b"\n"[..], b"\r\n"].iter().find(|end| ahead.starts_with(end)).map_or(0, |end| end.len())
    } else {
        0
    }
}

impl Lines {
    fn is_full(&self, room: Room) -> bool {
        self.batch.count >= room.events || self.batch.bytes.len() >= BATCH_OF_LINES
    }

    /// Adds the whole lines of `bytes`, which begin at `offset` in their file. Returns how many bytes those were.
    fn add(&mut self, bytes: &[u8], offset: u64, room: Room, maker: &mut EventMaker) -> usize {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', bytes) {
            let line = &bytes[start..end];
            maker.add(line.strip_suffix(b"\r").unwrap_or(line), offset + start as u64, &mut self.batch);
            start = end + 1;
            if self.is_full(room) {
                break;
            }
        }
        start
    }
}

impl Follower {
    /// The files for the next batch. Those that have waited longest go first, so a busy file starves no other.
    fn choose(&self) -> Vec<Key> {
        // The rest of a rotated file comes before the lines of its successor.
        let mut behind = HashMap::new();
        let mut keys = Vec::new();
        let is_rotated = |(key, _): &(&Key, _)| !self.followed[*key].is_at_its_name();
        let rotated = self.due.iter().filter(is_rotated);
        let current = self.due.iter().filter(|entry| !is_rotated(entry));
        for (key, due) in rotated.chain(current) {
            let file = &self.followed[key];
            let oldest = *behind.get(&file.place.log).unwrap_or(key);
            if oldest == *key && !file.is_truncated && file.whereabouts != Whereabouts::Unknown {
                keys.push((due.last_batch, *key));
                if file.len > file.searched_len {
                    behind.insert(&file.place.log, *key);
                }
            }
        }
        keys.sort_unstable();
        keys.into_iter().take(FILES_AT_ONCE).map(|(_, key)| key).collect()
    }

    pub fn has_lines_to_read(&self) -> bool {
        let can_be_read =
            |key| !self.followed[key].is_truncated && self.followed[key].whereabouts != Whereabouts::Unknown;
        self.due.keys().any(can_be_read)
    }

    pub fn read(&mut self, most_events: u32) -> Lines {
        self.batches += 1;
        let mut lines = Lines::default();
        let mut keys = self.choose();
        let unread = |key: &Key| self.followed[key].len.saturating_sub(self.followed[key].place.position.offset);
        let expected = keys.iter().map(unread).sum::<u64>().min(LINES_AT_ONCE as u64) as usize;
        lines.batch.bytes.reserve(expected + expected / 8);
        for (index, key) in keys.iter().enumerate() {
            // A file that needs less than its share leaves the rest to those after it.
            let left = LINES_AT_ONCE.saturating_sub(lines.batch.bytes.len());
            let room = Room { bytes: (left / (keys.len() - index)).max(SMALLEST_SHARE), events: most_events };
            if left == 0 || lines.is_full(room) {
                keys.truncate(index);
                break;
            }
            let outcome = self.read_file(*key, room, &mut lines);
            self.note_outcome(*key, outcome.err());
        }
        self.sync(&lines.advances);
        for key in keys {
            let now_ms = self.env.now_ms();
            let idle_ms = self.settings.idle_timeout.as_millis() as i64;
            let Some(file) = self.followed.get_mut(&key) else { continue };
            let is_done =
                lines.advances.iter().find(|advance| advance.key == key).is_none_or(|advance| advance.is_exhausted);
            let is_old = is_done && file.path().is_some() && now_ms.saturating_sub(file.modified_ms) > idle_ms;
            file.handle.take_if(|_| is_old);
            file.close_unless_permitted();
        }
        lines
    }

    fn note_outcome(&mut self, key: Key, error: Option<Unreadable>) {
        let file = self.followed.get_mut(&key).expect("only the keys of followed files are used");
        let Some(error) = error else { return file.obstacle = None };
        self.due.remove(&key);
        file.handle = None;
        // A pattern such as `app.log.*` has the compressed rotations too, whose lines have been read before.
        let is_expected =
            matches!(error, Unreadable::Compressed) && names::is_of_an_archive(&name_of(file.place.last_path()));
        let obstacle = (!is_expected).then(|| error.to_string());
        if obstacle != file.obstacle && !is_expected {
            tracing::error!(source = self.source, "a file is set aside: {} {error}", file.place.last_path().display());
        }
        file.obstacle = obstacle;
    }

    fn read_file(&mut self, key: Key, room: Room, lines: &mut Lines) -> Result<(), Unreadable> {
        let time = Instant::now();
        let Some(handle) = self.open(key)? else {
            self.hand_on_progress(key);
            self.due.remove(&key);
            return Ok(());
        };
        let stat = handle.file.stat()?;
        self.look(key, &stat);
        let file = self.followed.get_mut(&key).expect("it has just been opened");
        file.len = stat.len;
        let position = file.place.position;
        // What has been read so far may be only a heading, which the log has again after a truncation.
        let may_begin = position.offset < COMPARED;
        self.has_begun_a_log |= may_begin && stat.len > 0;
        let unread = usize::try_from(stat.len.saturating_sub(position.offset)).unwrap_or(usize::MAX);
        let open_file = &mut *file.handle.as_mut().expect("it has just been opened").file;

        let mut wanted = room.bytes;
        let window = loop {
            let window = Window::read(open_file, position.offset, wanted.min(unread))?;
            let Some(window) = window.filter(|window| window.continues(position)) else {
                file.is_truncated = true;
                self.needs_survey = true;
                return Ok(());
            };
            if position.offset == 0 {
                check_is_text(window.ahead())?;
            }
            let has_enough = filler(&window) > 0 || memchr::memchr(b'\n', window.ahead()).is_some();
            if has_enough || window.ahead().len() < wanted || wanted > LONGEST_LINE {
                break window;
            }
            wanted = (wanted * 4).min(LONGEST_LINE + 1);
        };

        file.whole_len = stat.len;
        file.was_seen_whole = true;
        let ahead = window.ahead();
        let mut maker = self.settings.event_maker(file.group, &file.place.log);
        let mut taken = filler(&window);
        taken += lines.add(&ahead[taken..], position.offset + taken as u64, room, &mut maker);
        let rest = &ahead[taken..];
        let is_at_end = ahead.len() >= unread || ahead.len() < wanted;
        let is_exhausted = is_at_end && memchr::memchr(b'\n', rest).is_none();
        let is_idle = file.place.role == Role::Archive || file.changed.elapsed() >= self.settings.idle_timeout;
        let is_too_long = taken == 0 && rest.len() > LONGEST_LINE;
        if is_too_long || is_exhausted && is_idle && !rest.is_empty() {
            let piece = &rest[..if is_too_long { cut_point(rest, LONGEST_LINE) } else { rest.len() }];
            maker.add(piece, position.offset + taken as u64, &mut lines.batch);
            lines.cuts += u64::from(is_too_long);
            taken += piece.len();
        }

        let mut place = file.place.clone();
        place.position = window.position_after(taken);
        if file.is_at_its_name() {
            place.modified_ms = stat.modified_ms;
        }
        if may_begin {
            place.begun_ms = self.env.now_ms();
        }
        let advance =
            Advance { key, place, is_exhausted: is_exhausted && !is_too_long, seen: Goal { len: stat.len, time } };
        if advance.place.position == position {
            self.has_been_read(&advance);
        } else {
            lines.advances.push(advance);
        }
        Ok(())
    }

    /// After a power loss, a file that had lost lines which were taken would look like a new file, and be read again
    /// from its start. So the lines reach their own disk first.
    fn sync(&mut self, advances: &[Advance]) {
        let is_unsynced = |advance: &&Advance| {
            self.followed[&advance.key]
                .handle
                .as_ref()
                .is_some_and(|handle| handle.synced_len < advance.place.position.offset)
        };
        let unsynced: Vec<_> = advances.iter().filter(is_unsynced).collect();
        for advance in unsynced.iter().skip(1) {
            self.followed[&advance.key].handle.iter().for_each(|handle| handle.file.begin_sync());
        }
        for advance in unsynced {
            let Some(handle) = &mut self.file(advance.key).handle else { continue };
            match handle.file.sync() {
                Ok(()) => handle.synced_len = advance.seen.len,
                // The lines are worth all the more if their disk fails.
                Err(error) => {
                    tracing::warn!(source = self.source, file = advance.place.log, "cannot sync a log: {error}")
                }
            }
        }
    }

    /// The journal has the lines.
    pub fn advance(&mut self, advances: Vec<Advance>) {
        for advance in advances {
            self.file(advance.key).place = advance.place.clone();
            self.has_been_read(&advance);
        }
    }

    fn has_been_read(&mut self, Advance { key, place, is_exhausted, seen }: &Advance) {
        if *is_exhausted {
            self.due.remove(key);
            let file = self.file(*key);
            file.searched_len = seen.len;
            file.handle.take_if(|_| place.role == Role::Archive);
        } else if let Some(due) = self.due.get_mut(key) {
            due.last_batch = self.batches;
            if let Some(reached) = due.goal.take_if(|goal| goal.len <= place.position.offset) {
                due.caught_up = Some(reached.time);
            }
            due.goal.get_or_insert(*seen);
        }
    }

    /// All changes up to `noticed` have been taken in.
    pub fn note_progress(&mut self, noticed: Instant) {
        if !self.needs_survey {
            // The files of a directory that cannot be listed hold nothing up.
            let readable = self.due.iter().filter(|(key, _)| self.followed[key].whereabouts != Whereabouts::Unknown);
            let of_readable = readable.map(|(_, due)| due.caught_up);
            let of_suspects = self.suspects.values().map(|suspect| suspect.caught_up);
            self.caught_up = of_readable.chain(of_suspects).fold(Some(noticed), Option::min);
            self.others_caught_up = Some(noticed);
        }
    }

    /// Looks at the open files, as the kernel tells nothing of those that were moved away or are on another machine.
    /// Closes those that are idle.
    pub fn look_at_open_files(&mut self) {
        let now = Instant::now();
        let stats =
            self.followed.iter().filter_map(|(key, file)| Some((*key, file.handle.as_ref()?.file.stat().ok()?)));
        for (key, stat) in Vec::from_iter(stats) {
            if self.look(key, &stat) {
                self.mark_due(key);
            }
        }
        let mut unfinished = Vec::new();
        for (key, file) in &mut self.followed {
            let is_idle = now - file.changed >= self.settings.idle_timeout;
            let has_unfinished_line =
                file.len > file.place.position.offset && file.place.position.offset + LONGEST_LINE as u64 >= file.len;
            let can_be_read = file.obstacle.is_none() && file.place.role == Role::Log && !file.is_out_of_reach();
            if is_idle && has_unfinished_line && can_be_read && !names::is_of_an_archive(&file.place.log) {
                unfinished.push(*key);
            } else if is_idle && file.handle.is_some() && !self.due.contains_key(key) {
                file.handle = None;
            }
        }
        unfinished.into_iter().for_each(|key| self.mark_due(key));
    }

    /// While the channel is full, files that are open keep their lines even if they are deleted.
    pub fn open_waiting_files(&mut self) {
        for key in Vec::from_iter(self.due.keys().copied()) {
            let has_permits = matches!(self.open(key), Ok(Some(handle)) if handle.permits.is_some());
            if !has_permits && self.file(key).handle.take().is_some() {
                return;
            }
        }
    }
}
