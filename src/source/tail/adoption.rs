//! Whether a new file is read, and from where. It may be the copy of a log that a rotation is about to truncate.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::files::{FileId, Stat};
use super::follower::{Followed, Follower, Place, Role, Whereabouts};
use super::identity::{COMPARED, Fit, Position};
use super::index::Key;
use super::names::{self, name_of};
use super::survey::{CLOCK_SLACK_MS, Found};
use super::suspect::Suspect;
use crate::base::limits::TAILED_FILES;
use crate::source::interface::{Problem, ProblemKind};

/// What a new file is, compared with the followed files that it may be a copy of.
enum Kinship {
    Unrelated,
    /// It repeats the start of this file.
    Repeats(Key),
    /// One of those files is being rotated, so the next survey must decide.
    Unclear,
    /// The file cannot be read now. If that lasts and a group has its name, it is followed, so that `status` names it.
    Unreadable,
}

/// The logs that a survey has found, and that are not followed yet. A truncated log is among them, as it begins anew.
struct NewLogs(HashMap<PathBuf, FileId>);

impl NewLogs {
    fn among(new: &[Found]) -> Self {
        let logs = new.iter().filter(|found| found.rotated_from.is_none());
        Self(logs.map(|log| (log.path.clone(), log.stat.id)).collect())
    }

    /// The logs that this file may be a copy of, judged by names and times of creation.
    fn originals_of(&self, found: &Found) -> Vec<PathBuf> {
        let paths = match &found.rotated_from {
            Some(log) => vec![log.clone()],
            None => originals_by_name(&found.path),
        };
        // A copy is created after its original, so a younger log is not the original. Nor is a link to the file itself.
        let may_be_original = |log: &FileId| !log.is_younger_than(found.stat.id) && *log != found.stat.id;
        paths.into_iter().filter(|path| self.0.get(path).is_some_and(may_be_original)).collect()
    }
}

/// The paths beside a file that it may be a copy of, judged by its name alone.
fn originals_by_name(path: &Path) -> Vec<PathBuf> {
    names::originals_of(&name_of(path)).map(|name| path.with_file_name(name)).collect()
}

/// Whether a new file would be a copy of this log, if it had the same lines. Different logs may have the same few lines,
/// so a short file counts as a copy only of a log that was last seen before its rotation.
fn may_be_original_of(log: &Place, new: &Stat) -> bool {
    // The `renamecopy` of `logrotate` first gives a log the ending `.tmp`, and then copies it to its rotation's name.
    let is_being_copied = log.last_path() == Path::new(&log.log).with_added_extension("tmp");
    let is_before_rotation = log.moved_to.is_none() || is_being_copied;
    log.role == Role::Log && !log.id.is_younger_than(new.id) && (is_before_rotation || new.len >= COMPARED)
}

/// Whether an error means only that the file has just been renamed or truncated.
fn is_from_a_rotation(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
}

impl Follower {
    /// Decides for each new file whether it is read. The older ones get the lower keys.
    pub(super) fn consider_all(&mut self, mut new: Vec<Found>) {
        // A file may have become the successor of a log since it was listed.
        new.retain(|found| self.with_inode(found.stat.id.inode).all(|(_, file)| file.place.id != found.stat.id));
        new.sort_by(|one, other| (one.stat.modified_ms, &other.path).cmp(&(other.stat.modified_ms, &one.path)));
        let inherited = self.inherited.clone().unwrap_or_default();
        let entries: HashMap<_, _> = inherited.entries.iter().map(|entry| (entry.inode, entry)).collect();
        let mut suspects = std::mem::take(&mut self.suspects);
        let new_logs = NewLogs::among(&new);
        let mut considered = HashSet::new();
        for found in new.into_iter().filter(|found| considered.insert(found.stat.id)) {
            if self.followed.len() >= TAILED_FILES {
                let text = format!(
                    "its groups have more than {TAILED_FILES} files, and further ones wait. Delete old files, or narrow the patterns"
                );
                return self.survey_problems.push(Problem::new(ProblemKind::TooManyFiles, text));
            }
            let Found { path, stat, group, rotated_from } = &found;
            let log = rotated_from.as_ref().unwrap_or(path);
            let entry = entries.get(&stat.id.inode).filter(|entry| {
                let was_there_then =
                    stat.id.born_ns.is_none() || stat.appeared_ms() <= inherited.modified_ms + CLOCK_SLACK_MS;
                let is_that_log = |path: &PathBuf| path == Path::new(&entry.file);
                let has_its_name = is_that_log(path) || originals_by_name(path).iter().any(is_that_log);
                was_there_then && has_its_name && entry.pos <= stat.len
            });
            let is_at_first_look = self.followed_since_ms[*group].is_none();
            let was_there_at_start = self.first_survey_ms.is_none_or(|start_ms| stat.appeared_ms() <= start_ms);
            let offset = match entry.filter(|_| is_at_first_look) {
                Some(entry) => entry.pos,
                None if is_at_first_look && rotated_from.is_some() => continue,
                None if is_at_first_look && self.settings.skips_to_end && was_there_at_start => stat.len,
                None => {
                    let suspect = suspects.remove(&stat.id);
                    let Some(role) = self.role_of(&found, suspect, &new_logs) else { continue };
                    let key = self.adopt(path, stat, log, *group, role);
                    if let (Some(suspect), Some(due)) = (suspect, self.due.get_mut(&key)) {
                        due.caught_up = suspect.caught_up;
                    }
                    continue;
                }
            };
            let key = self.adopt(path, stat, log, *group, Role::Log);
            self.file(key).place.position = Position { offset, checksums: None };
        }
    }

    /// Whether a file may be the copy of a log that is not followed yet. It can be judged only once that log is.
    fn may_repeat_a_new_log(&self, found: &Found, new_logs: &NewLogs) -> bool {
        let mut originals = new_logs.originals_of(found);
        originals.retain(|log| !self.by_path.contains_key(log));
        if originals.is_empty() {
            return false;
        }
        // A file that cannot be compared now is being rotated, or has some fault. The next survey decides.
        let Ok(Some(end)) = self.end_of(found) else { return true };
        let repeats = |log: &Path| -> io::Result<bool> { Ok(end.fit(&mut *self.files.open(log)?)? == Fit::Whole) };
        originals.iter().any(|log| repeats(log).unwrap_or(true))
    }

    /// The position at a file's end. `None` if another file has its path by now.
    fn end_of(&self, found: &Found) -> io::Result<Option<Position>> {
        let mut file = self.files.open(&found.path)?;
        let stat = file.stat()?;
        let end = Position::at_end_of(&mut *file, stat.len)?;
        Ok((stat.id == found.stat.id).then_some(end))
    }

    /// A file with a name that no group has is read only if it was the log while nobody looked.
    fn may_have_been_a_log(&self, found: &Found) -> bool {
        let stat = &found.stat;
        let is_restored = stat.modified_ms + CLOCK_SLACK_MS < stat.appeared_ms();
        !is_restored && self.followed_since_ms[found.group].is_some_and(|since_ms| stat.appeared_ms() >= since_ms)
    }

    /// `None` if the file is left alone for now.
    fn role_of(&mut self, found: &Found, suspect: Option<Suspect>, new_logs: &NewLogs) -> Option<Role> {
        let stat = &found.stat;
        // A suspect may have been rotated before it was ever followed.
        if found.rotated_from.is_some() && suspect.is_none() && !self.may_have_been_a_log(found) {
            return None;
        }
        let mut suspect = suspect.unwrap_or_else(|| Suspect::new(stat.modified_ms, self.others_caught_up));
        suspect.note_len(stat.len);
        if self.may_repeat_a_new_log(found, new_logs) {
            self.suspects.insert(stat.id, suspect);
            self.needs_survey = true;
            return None;
        }
        let Some(log) = &found.rotated_from else {
            let originals = originals_by_name(&found.path).into_iter().filter_map(|path| self.at_path(&path));
            return match self.kinship(found, originals.map(|(key, _)| key).collect()) {
                Kinship::Unrelated => Some(Role::Log),
                Kinship::Repeats(_) | Kinship::Unreadable if suspect.has_waited_enough(&name_of(&found.path)) => {
                    Some(Role::Log)
                }
                Kinship::Repeats(_) | Kinship::Unreadable | Kinship::Unclear => {
                    self.suspects.insert(stat.id, suspect);
                    None
                }
            };
        };
        if stat.len == 0 {
            return None;
        }
        let present = self.in_series_of(log).filter(|(_, file)| file.path().is_some());
        let relatives = present.filter(|(_, file)| may_be_original_of(&file.place, stat)).map(|(key, _)| key).collect();
        let kinship = match self.kinship(found, relatives) {
            Kinship::Unrelated => self.kinship_with_deleted_logs(found, log),
            kinship => kinship,
        };
        match kinship {
            Kinship::Unclear | Kinship::Unreadable => None,
            Kinship::Repeats(key) => {
                // While at most a heading of the log has been read, its truncation may not show. The copy then stays
                // undecided, as it may become the only file with the other lines.
                let is_read_past_heading = self.followed[&key].place.position.offset >= COMPARED.min(stat.len);
                is_read_past_heading.then_some(Role::Bystander)
            }
            Kinship::Unrelated => {
                let current = self.at_path(log).map(|(_, file)| &file.place);
                let begun_earlier =
                    current.filter(|current| current.position.offset > 0 && current.begun_ms < stat.appeared_ms());
                let Some(current) = begun_earlier else { return Some(Role::Log) };
                // If only a heading has been read, a log that was truncated and begun again still looks whole. Its copy
                // then has that heading, and lines that the log has not.
                let fit = self.files.open(&found.path).and_then(|mut file| current.position.fit(&mut *file)).ok()?;
                Some(if fit == Fit::Whole { Role::Log } else { Role::Bystander })
            }
        }
    }

    /// A log may be copied and then deleted between two surveys, by `renamecopy`, or by a backup before it is compressed.
    /// A log that was deleted during a stop does not count, as a later log with the same lines may have come meanwhile.
    fn kinship_with_deleted_logs(&mut self, found: &Found, log: &Path) -> Kinship {
        let now_ms = self.env.now_ms();
        let could_be_copied = |file: &Followed| {
            let Whereabouts::Missing { since } = file.whereabouts else { return false };
            let missed_ms = now_ms - since.elapsed().as_millis() as i64;
            found.stat.appeared_ms() <= missed_ms && file.was_seen_whole && may_be_original_of(&file.place, &found.stat)
        };
        let deleted =
            Vec::from_iter(self.in_series_of(log).filter(|(_, file)| could_be_copied(file)).map(|(key, _)| key));
        for key in deleted {
            let Ok(mut copy) = self.files.open(&found.path) else { return Kinship::Unclear };
            let file = self.file(key);
            let Ok(end) = file.known_end() else { continue };
            let is_repeated = match end.fit(&mut *copy) {
                Ok(Fit::Whole) => end.offset == found.stat.len,
                // The log got more lines after it was copied.
                Ok(Fit::Head) => found.stat.modified_ms <= file.modified_ms,
                Ok(Fit::FirstLine | Fit::Other) => false,
                Err(_) => return Kinship::Unclear,
            };
            if is_repeated {
                return Kinship::Repeats(key);
            }
        }
        Kinship::Unrelated
    }

    fn kinship(&mut self, found: &Found, relatives: Vec<Key>) -> Kinship {
        if relatives.is_empty() {
            return Kinship::Unrelated;
        }
        let end = match self.end_of(found) {
            Ok(Some(end)) => end,
            // `status` names the file once it is followed.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && found.rotated_from.is_none() => {
                return Kinship::Unrelated;
            }
            Err(error) if !is_from_a_rotation(&error) => return Kinship::Unreadable,
            _ => return Kinship::Unclear,
        };
        let mut kinship = Kinship::Unrelated;
        for key in relatives {
            let file = &self.followed[&key];
            let Some(path) = file.path() else { continue };
            // In this order: a log that is still whole after the comparison was whole during it.
            let comparison = self.files.open(path).and_then(|mut log| {
                let is_repeated = end.fit(&mut *log)? == Fit::Whole;
                let is_whole = file.place.position.fit(&mut *log)? == Fit::Whole;
                Ok((file.is_same_file(path, &log.stat()?), is_whole, is_repeated))
            });
            match comparison {
                Ok((true, true, true)) => kinship = Kinship::Repeats(key),
                Ok((true, true, false)) => {}
                Err(error) if error.kind() != io::ErrorKind::NotFound => {}
                other => {
                    self.file(key).is_truncated |= matches!(other, Ok((true, false, _)));
                    self.needs_survey = true;
                    return Kinship::Unclear;
                }
            }
        }
        kinship
    }
}
