//! Logs that came and went while nobody looked: those that are compressed already, or in a directory below.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::archive::Archive;
use super::files::{Entry, Stat};
use super::follower::{Followed, Follower, Role};
use super::identity::{COMPARED, Fit};
use super::index::Key;
use super::names::{self, name_of};
use super::survey::{Found, Listing};
use crate::source::interface::{Problem, ProblemKind};

/// A gzip file that is not followed, and that is not of a log which had ended before its group was first followed.
struct Candidate {
    path: PathBuf,
    stat: Stat,
    /// The file's name before it was compressed.
    plain_name: String,
    log: PathBuf,
    group: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RotationDirectory {
    path: PathBuf,
    /// The directory of the logs that are moved there.
    home: PathBuf,
}

/// What makes candidates of gzip files whose own names or times would not.
struct Clues {
    /// The times of change of the suspects, and of the followed files that have gone. A log that was there at the first
    /// start may not have been written since.
    times_of_logs_ms: HashSet<i64>,
    /// See [`Listing::own_archives`]. `app-2.log.gz` may be another program's, unless `app-1.log.gz` was `app.log`.
    own_archives: HashMap<PathBuf, Key>,
}

impl Follower {
    /// The directories into which rotations may have moved logs.
    ///
    /// Any directory directly below a log's may be one. Those into which no log has been seen to move may be large, so
    /// they count only after a sign of a rotation: the source has read the start of a log, a log has shrunk, or a suspect
    /// has gone.
    fn rotation_directories(&mut self, listing: &Listing) -> BTreeSet<RotationDirectory> {
        let moved = self.followed.values().filter(|file| file.place.moved_to.is_some());
        let known = moved.filter_map(|file| {
            let home = Path::new(&file.place.log).parent()?.to_owned();
            Some(RotationDirectory { path: file.place.last_path().parent()?.to_owned(), home })
        });
        let mut directories = BTreeSet::from_iter(known.filter(|directory| directory.path != directory.home));
        let listed: HashSet<_> = listing.new.values().map(|found| found.stat.id).collect();
        let has_suspect_gone = self.suspects.keys().any(|id| !listed.contains(id));
        if std::mem::take(&mut self.has_begun_a_log) || has_suspect_gone || !self.shrunk.is_empty() {
            let below = listing.others.iter().filter(|entry| entry.is_directory);
            directories.extend(below.filter_map(|entry| {
                Some(RotationDirectory { path: entry.path.clone(), home: entry.path.parent()?.to_owned() })
            }));
        }
        directories
    }

    /// Adds the plain logs of this kind to the listing, and begins to follow the compressed ones.
    pub(super) fn find_unseen_logs(&mut self, listing: &mut Listing) {
        let gone = self.followed.values().filter(|file| file.path().is_none());
        let times_of_suspects_ms: HashSet<_> = self.suspects.values().map(|one| one.first_modified_ms).collect();
        let times_of_logs_ms = gone.map(|file| file.modified_ms).chain(times_of_suspects_ms.clone()).collect();
        let clues = Clues { times_of_logs_ms, own_archives: std::mem::take(&mut listing.own_archives) };
        let paths = listing.others.iter().map(|entry| &entry.path).chain(listing.new.keys());
        let mut candidates: Vec<_> = paths.filter_map(|path| self.candidate(path, path.parent()?, &clues)).collect();
        for RotationDirectory { path: directory, home } in self.rotation_directories(listing) {
            for Entry { path, .. } in self.files.list(&directory).unwrap_or_default() {
                // The directory may be another program's, or have the files of another group.
                let is_of = |log: &Path, stat: &Stat| {
                    let was_a_suspect =
                        self.suspects.contains_key(&stat.id) || times_of_suspects_ms.contains(&stat.modified_ms);
                    let is_known = was_a_suspect || self.is_a_log(log);
                    is_known && !self.is_beside_a_namesake(&path, log) && !listing.new.contains_key(&path)
                };
                candidates.extend(self.candidate(&path, &home, &clues).filter(|one| is_of(&one.log, &one.stat)));
                let is_rotation = |one: &Found| one.rotated_from.as_ref().is_some_and(|log| is_of(log, &one.stat));
                if let Some(found) = self.rotated_away(&path, &home).filter(is_rotation) {
                    listing.add_new(found);
                }
            }
        }
        if candidates.is_empty() {
            return;
        }
        for candidate in &candidates {
            listing.new.remove(&candidate.path);
        }
        candidates.sort_by_key(|one| one.stat.modified_ms);

        let mut by_name = HashMap::<String, Vec<Key>>::new();
        for (key, file) in &self.followed {
            let log = Path::new(&file.place.log);
            for path in BTreeSet::from([log, &names::series_of(log), file.place.last_path()]) {
                by_name.entry(name_of(path).into_owned()).or_default().push(*key);
            }
        }
        // A directory below one group's may be another group's own, and has then been listed first.
        let mut considered = HashSet::new();
        for candidate in candidates.into_iter().filter(|one| considered.insert(one.path.clone())) {
            let names = names::with_originals(&candidate.plain_name);
            let named = names.filter_map(|name| by_name.get(&name)).flatten().copied();
            let is_related = |file: &Followed| {
                let log = Path::new(&file.place.log);
                log.parent() == candidate.log.parent() && !self.is_of_another_log(&candidate.path, log)
            };
            let relatives = named.filter(|key| self.followed.get(key).is_some_and(is_related));
            let relatives = BTreeSet::from_iter(relatives);
            self.consider_archive(&candidate, &relatives);
            for key in relatives {
                self.followed.entry(key).and_modify(Followed::close_unless_permitted);
            }
        }
    }

    /// A plain file with the name of a rotation of a log in `home`.
    fn rotated_away(&self, path: &Path, home: &Path) -> Option<Found> {
        let name = path.file_name().filter(|_| !self.by_path.contains_key(path))?;
        let log = names::rotated_from(name.to_str()?)
            .map(|log| home.join(log))
            .find(|log| self.settings.group_of(log).is_some())?;
        let stat = self.files.stat(path).ok().filter(|stat| stat.is_regular)?;
        Some(Found { path: path.to_owned(), stat, group: self.settings.group_of(&log)?, rotated_from: Some(log) })
    }

    /// `home` is the directory of the log that the file may have been made of.
    fn candidate(&self, path: &Path, home: &Path, clues: &Clues) -> Option<Candidate> {
        let plain_name = names::before_gzip(&name_of(path))?.to_owned();
        if self.by_path.contains_key(path) {
            return None;
        }
        let stat = || self.files.stat(path).ok().filter(|stat| stat.is_regular);
        let logs = names::rotated_from(&plain_name).chain([plain_name.clone()]).map(|name| home.join(name));
        let by_name = logs.into_iter().find_map(|log| Some((self.settings.group_of(&log)?, log)));
        if let Some((group, log)) = by_name {
            let stat = stat()?;
            // gzip keeps a file's time of change.
            let is_recent = stat.latest_modified_ms() >= self.followed_since_ms[group]?;
            let is_wanted = is_recent || clues.times_of_logs_ms.contains(&stat.modified_ms);
            return is_wanted.then(|| Candidate { path: path.to_owned(), stat, plain_name, log, group });
        }

        let earlier = self.followed.get(clues.own_archives.get(&names::without_digits(path))?)?;
        let log = PathBuf::from(&earlier.place.log);
        let is_named_after_log = names::originals_of(&plain_name).any(|name| home.join(name) == log);
        let stat = stat().filter(|stat| is_named_after_log && stat.modified_ms >= earlier.modified_ms)?;
        Some(Candidate { path: path.to_owned(), stat, plain_name, log, group: earlier.group })
    }

    /// A file that cannot be judged yet is left for the next survey.
    fn consider_archive(&mut self, candidate: &Candidate, relatives: &BTreeSet<Key>) {
        let Candidate { path, stat, plain_name, log, group } = candidate;
        // A survey misses a followed archive that a rotation renames meanwhile.
        let followed = self.with_inode(stat.id.inode).find(|(_, file)| file.is_same_archive(stat)).map(|(key, _)| key);
        if let Some(key) = followed {
            return self.is_at(key, path);
        }
        if self
            .files
            .stat(&path.with_file_name(plain_name))
            .is_ok_and(|plain| plain.appeared_ms() <= stat.appeared_ms())
        {
            // It is still being compressed.
            return;
        }
        // This spares unpacking the archive of a log that was seen to its end.
        let was_seen = |key: &&Key| {
            let file = &self.followed[*key];
            // The next log may get a line at the moment when the archive is finished, but not before that is created.
            let has_its_time = file.modified_ms == stat.modified_ms && file.modified_ms <= stat.appeared_ms();
            let is_read_to_its_end = file.was_seen_whole && file.len == file.place.position.offset;
            let needs_no_archive = file.handle.is_some() || is_read_to_its_end;
            file.path().is_none() && file.len > 0 && has_its_time && !file.is_truncated && needs_no_archive
        };
        if let Some(key) = relatives.iter().find(was_seen) {
            self.note_archive(*key, candidate);
            self.adopt(path, stat, log, *group, Role::Bystander);
            return;
        }
        if relatives.iter().any(|key| self.look_for_truncation(*key)) {
            // That log must find its own archive first.
            self.needs_survey = true;
            return;
        }
        let mut archive = match Archive::open(&self.files, path) {
            Ok(archive) => archive,
            Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound) => return,
            Err(error) => {
                let text = format!(
                    "{} may hold unread lines, and cannot be read: {error}. Let this user read it, or move it away",
                    path.display()
                );
                return self.survey_problems.push(Problem::new(ProblemKind::FileSetAside, text));
            }
        };
        let stat = archive.stat;
        if stat.id != candidate.stat.id {
            // A rotation has given the name to another file.
            self.needs_survey = true;
            return;
        }
        match self.source_of(&mut archive, relatives) {
            None => {
                // The archive may be that of a suspect, whose lines have waited.
                self.others_caught_up = self.others_caught_up.min(self.caught_up);
                self.adopt(path, &stat, log, *group, Role::Archive);
            }
            Some(key) if self.has_grown_unseen(key, stat.len) => _ = self.go_on_in_gzip(key, path, &mut archive),
            Some(key) => {
                // A short archive that has only the file's start may be of another log with the same heading.
                if stat.len >= COMPARED.min(self.followed[&key].len) {
                    self.note_archive(key, candidate);
                }
                self.adopt(path, &candidate.stat, log, *group, Role::Bystander);
            }
        }
    }

    /// Notes the archive of a followed file, if that file has gone.
    fn note_archive(&mut self, key: Key, Candidate { path, stat, plain_name, .. }: &Candidate) {
        let file = self.file(key);
        if file.path().is_none() {
            file.archive = Some(stat.id);
            // So the next start does not take the file for one that was rotated during the stop.
            file.place.moved_to = Some(path.with_file_name(plain_name).to_string_lossy().into_owned());
            // So the next start finds the archive, if the file has unread lines then.
            file.place.modified_ms = file.place.modified_ms.min(stat.modified_ms);
            self.unsaved.insert(key);
        }
    }

    /// Notes whether a followed log has been truncated, and returns that.
    fn look_for_truncation(&mut self, key: Key) -> bool {
        let file = &self.followed[&key];
        let position = file.place.position;
        if file.place.role == Role::Log && position.offset > 0 {
            let fit = self.open(key).ok().flatten().and_then(|handle| position.fit(&mut *handle.file).ok());
            self.file(key).is_truncated |= fit.is_some_and(|fit| fit != Fit::Whole);
        }
        self.followed[&key].is_truncated
    }

    /// Whether a log that is out of reach got more lines after the last look at it.
    fn has_grown_unseen(&self, key: Key, archived_len: u64) -> bool {
        let file = &self.followed[&key];
        file.place.role == Role::Log && file.is_out_of_reach() && archived_len > file.place.position.offset
    }
}
