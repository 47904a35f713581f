//! Reports of lines that have gone from a file before they were read, and that no copy has.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::files::Stat;
use super::follower::{Follower, Role, Shrinking, Whereabouts};
use super::identity::COMPARED;
use super::index::Key;
use super::names::{self, name_of};
use super::survey::{CLOCK_SLACK_MS, Listing};

/// A survey can miss a file that a rotation is moving. So lines count as lost only if they are not found for this long.
const SEARCH_TIME: Duration = Duration::from_secs(5);
/// xz makes 32 bytes of an empty file, and bzip2, zstd and LZ4 fewer.
const LONGEST_EMPTY_ARCHIVE: u64 = 32;

impl Follower {
    /// Reports the loss of those among these vanished files that the search for unseen logs has not found either.
    pub(super) fn report_vanished(&mut self, keys: &[Key]) {
        for key in keys {
            let Some(file) = self.followed.get(key).filter(|file| file.path().is_none() && file.archive.is_none())
            else {
                continue;
            };
            if file.len > file.place.position.offset {
                self.report_loss(*key, "deleted");
            } else {
                self.lines_are_lost(format!(
                    "{} was rotated while Millpond was stopped, and the old file is not found. Any lines after its first {} bytes are lost. Keep rotated files beside their log, plain or as gzip",
                    file.place.log, file.place.position.offset
                ));
            }
        }
    }

    /// Reports the archives that are not gzip, and that were made during the stop of a log which shows no sign of it. A log
    /// that was empty, or had only its heading, looks whole after a truncation.
    pub(super) fn report_unreadable_archives(&mut self, listing: &Listing) {
        let paths = listing.others.iter().map(|entry| &entry.path).chain(listing.new.keys());
        for path in paths.filter(|path| names::is_of_an_archive(&name_of(path))) {
            let name = name_of(path);
            let Some((plain_name, _)) = name.rsplit_once('.').filter(|_| names::before_gzip(&name).is_none()) else {
                continue;
            };
            let mut logs = names::rotated_from(plain_name).filter_map(|log| self.at_path(&path.with_file_name(log)));
            let Some((_, log)) = logs.find(|(_, log)| log.place.position.offset < COMPARED) else { continue };
            let last_read_ms = log.place.modified_ms.saturating_add(CLOCK_SLACK_MS);
            let has_later_lines = |stat: Stat| {
                stat.len > LONGEST_EMPTY_ARCHIVE && stat.modified_ms.min(stat.appeared_ms()) > last_read_ms
            };
            let is_being_made = self.files.stat(&path.with_file_name(plain_name)).is_ok();
            if self.files.stat(path).is_ok_and(has_later_lines) && !is_being_made {
                self.lines_are_lost(format!(
                    "{} was rotated into {} while Millpond was stopped, and only gzip can be read. Unpack that file and send its lines yourself. Keep rotated files plain or as gzip",
                    log.place.log,
                    path.display()
                ));
            }
        }
    }

    /// Reports the archives that were deleted before they had been read.
    pub(super) fn report_deleted_archives(&mut self) {
        let deleted = self.followed.iter().filter(|(_, file)| {
            let is_gone = matches!(file.whereabouts, Whereabouts::Missing { since } if since.elapsed() > SEARCH_TIME);
            is_gone
                && file.handle.is_none()
                && file.place.role == Role::Archive
                && file.len > file.place.position.offset
        });
        for key in Vec::from_iter(deleted.map(|(key, _)| *key)) {
            self.report_loss(key, "deleted");
            let file = self.file(key);
            file.len = file.place.position.offset;
        }
    }

    /// Reports the logs that have shrunk, and of which no copy has been found since.
    pub(super) fn report_shrunk_logs(&mut self) {
        let is_overdue = |_: &Key, shrinking: &mut Shrinking| shrinking.since.elapsed() > SEARCH_TIME;
        let overdue = Vec::from_iter(self.shrunk.extract_if(.., is_overdue));
        if overdue.is_empty() {
            return;
        }
        let copies_ms = self.times_of_latest_copies();
        // A suspect is read later, if it is a copy.
        let suspects_ms = self.suspects.values().map(|suspect| suspect.first_modified_ms).max();
        for (key, shrinking) in overdue {
            let copy_ms = copies_ms.get(Path::new(&self.followed[&key].place.log)).copied().max(suspects_ms);
            if copy_ms.is_none_or(|copy_ms| copy_ms.saturating_add(CLOCK_SLACK_MS) < shrinking.modified_ms) {
                self.report_loss(key, "truncated");
            }
        }
    }

    /// For each log, when a file that is named after it was last begun.
    fn times_of_latest_copies(&self) -> HashMap<PathBuf, i64> {
        let mut times_ms = HashMap::new();
        for file in self.followed.values().filter(|file| file.place.role != Role::Bystander) {
            let log = Path::new(&file.place.log);
            let name = name_of(log);
            let originals = names::originals_of(&name).map(|name| log.with_file_name(name));
            let own_log = file.place.moved_to.as_ref().map(|_| log.to_owned());
            for original in originals.chain(own_log) {
                let time_ms = times_ms.entry(original).or_insert(i64::MIN);
                *time_ms = file.place.begun_ms.max(*time_ms);
            }
        }
        times_ms
    }

    pub(super) fn report_loss(&mut self, key: Key, how: &str) {
        let place = &self.followed[&key].place;
        self.lines_are_lost(format!(
            "{} was {how} when only {} bytes of it had been read, and no copy of it is found. Keep rotated files beside their log for longer",
            place.last_path().display(),
            place.position.offset
        ));
    }
}
