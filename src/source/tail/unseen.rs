//! Logs that came and went while nobody looked: those that are compressed already, or in a directory below.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::archive::Archive;
use super::files::{OpenFile, Stat};
use super::follower::{Followed, Follower, Handle, Place, Role};
use super::identity::{Fit, Position};
use super::index::Key;
use super::names::{self, name_of};
use super::survey::{Found, Listing};
use crate::source::interface::{Problem, ProblemKind};

/// A gzip file that is not followed, and whose log was still in use when its group was first followed.
struct Candidate {
    path: PathBuf,
    stat: Stat,
    /// The file's name before it was compressed.
    plain_name: String,
    log: PathBuf,
    group: usize,
}

impl Follower {
    /// The directories into which a rotation has moved a log, each with those logs.
    fn rotation_directories(&self) -> BTreeMap<PathBuf, BTreeSet<PathBuf>> {
        let mut directories = BTreeMap::<_, BTreeSet<_>>::new();
        for file in self.followed.values().filter(|file| file.place.moved_to.is_some()) {
            let log = Path::new(&file.place.log);
            if let Some(directory) = file.place.last_path().parent().filter(|own| Some(*own) != log.parent()) {
                directories.entry(directory.to_owned()).or_default().insert(log.to_owned());
            }
        }
        directories
    }

    /// Adds the plain logs of this kind to the listing, and begins to follow the compressed ones.
    pub(super) fn find_unseen_logs(&mut self, listing: &mut Listing) {
        let paths = listing.others.iter().map(|entry| &entry.path).chain(listing.new.keys());
        let suspects_ms = HashSet::from_iter(self.suspects.values().map(|suspect| suspect.first_modified_ms));
        let mut candidates: Vec<_> =
            paths.filter_map(|path| self.candidate(path, path.parent()?, &suspects_ms)).collect();
        for (directory, logs) in self.rotation_directories() {
            let homes = BTreeSet::from_iter(logs.iter().filter_map(|log| log.parent()));
            for entry in self.files.list(&directory).unwrap_or_default() {
                for home in &homes {
                    candidates
                        .extend(self.candidate(&entry.path, home, &suspects_ms).filter(|one| logs.contains(&one.log)));
                    let found = self.rotated_away(&entry.path, home);
                    if let Some(found) = found.filter(|one| one.rotated_from.iter().any(|log| logs.contains(log))) {
                        listing.add_new(found);
                    }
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
        for candidate in candidates {
            let names = names::originals_of(&candidate.plain_name).chain([candidate.plain_name.clone()]);
            let named = names.filter_map(|name| by_name.get(&name)).flatten().copied();
            let is_beside = |file: &Followed| Path::new(&file.place.log).parent() == candidate.log.parent();
            let relatives = named.filter(|key| self.followed.get(key).is_some_and(is_beside));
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

    /// `home` is the directory of the log that the file may have been made of. `suspects_ms` has the suspects' times
    /// of change.
    fn candidate(&self, path: &Path, home: &Path, suspects_ms: &HashSet<i64>) -> Option<Candidate> {
        let plain_name = names::before_gzip(&name_of(path))?.to_owned();
        if self.by_path.contains_key(path) {
            return None;
        }
        let logs = names::rotated_from(&plain_name).chain([plain_name.clone()]).map(|name| home.join(name));
        let (group, log) = logs.into_iter().find_map(|log| Some((self.settings.group_of(&log)?, log)))?;
        let stat = self.files.stat(path).ok().filter(|stat| stat.is_regular)?;
        // gzip keeps a file's time of change.
        let is_recent = stat.modified_ms >= self.followed_since_ms[group]?;
        // A log that was there at the first start may not have been written since.
        let is_of_followed_log =
            self.in_series_of(&log).any(|(_, file)| file.path().is_none() && file.modified_ms == stat.modified_ms);
        let is_of_suspect = suspects_ms.contains(&stat.modified_ms);
        (is_recent || is_of_followed_log || is_of_suspect).then(|| Candidate {
            path: path.to_owned(),
            stat,
            plain_name,
            log,
            group,
        })
    }

    /// A file that cannot be judged yet is left for the next survey.
    fn consider_archive(&mut self, candidate: &Candidate, relatives: &BTreeSet<Key>) {
        let Candidate { path, stat, plain_name, log, group } = candidate;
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
            file.path().is_none() && file.len > 0 && file.modified_ms == stat.modified_ms && !file.is_truncated
        };
        if let Some(key) = relatives.iter().find(was_seen) {
            return self.is_archived_in(*key, candidate);
        }
        if relatives.iter().any(|key| self.has_been_truncated(*key)) {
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
        let Ok(stat) = archive.stat() else { return };
        match self.source_of(&mut archive, relatives) {
            None => {
                // The archive may be that of a suspect, whose lines have waited.
                self.others_caught_up = self.others_caught_up.min(self.caught_up);
                self.adopt(path, &stat, log, *group, Role::Archive);
            }
            Some(key) if self.has_grown_unseen(key, stat.len) => self.go_on_in_gzip(key, path, &mut archive),
            Some(key) => self.is_archived_in(key, candidate),
        }
    }

    /// Notes an archive that need not be read, as this followed file has its lines.
    fn is_archived_in(&mut self, key: Key, Candidate { path, stat, log, group, .. }: &Candidate) {
        let file = self.file(key);
        file.has_archive = file.path().is_none();
        self.adopt(path, stat, log, *group, Role::Bystander);
    }

    /// Looks whether a followed log still has what was read from it.
    fn has_been_truncated(&mut self, key: Key) -> bool {
        let file = &self.followed[&key];
        let position = file.place.position;
        if file.place.role == Role::Log && position.offset > 0 {
            let fit = self.open(key).ok().flatten().and_then(|handle| position.fit(&mut *handle.file).ok());
            self.file(key).is_truncated |= fit.is_some_and(|fit| fit != Fit::Whole);
        }
        self.followed[&key].is_truncated
    }

    /// The followed file that the archive was made of.
    ///
    /// What was read of a file may be only a heading, which all logs have. So the files of which most is known come first.
    fn source_of(&mut self, archive: &mut Archive, relatives: &BTreeSet<Key>) -> Option<Key> {
        let mut keys = Vec::from_iter(relatives.iter().copied());
        keys.sort_by_key(|key| {
            let file = &self.followed[key];
            Reverse((!file.is_out_of_reach(), file.place.position.offset))
        });
        keys.into_iter().find(|key| self.is_archive_of(*key, archive))
    }

    fn is_archive_of(&mut self, key: Key, archive: &mut Archive) -> bool {
        let Ok(stat) = archive.stat() else { return false };
        let file = &self.followed[&key];
        let Place { id, position, role, modified_ms, .. } = file.place;
        if role == Role::Archive || file.has_archive {
            // A second archive of the same log is a copy of the first.
            return position.offset > 0 && stat.modified_ms == file.modified_ms && position.is_whole_in(archive);
        }
        let first_change_ms = id.born_ns.map_or(i64::MIN, |born_ns| modified_ms.min(born_ns / 1_000_000));
        if role == Role::Bystander || stat.modified_ms < first_change_ms {
            return false;
        }
        if let Ok(Some(Handle { file, .. })) = self.open(key) {
            return Position::at_end_of(archive, stat.len).is_ok_and(|end| end.is_whole_in(&mut **file));
        }

        let file = &self.followed[&key];
        match position.fit(archive) {
            _ if position.offset == 0 => file.is_out_of_reach(),
            Ok(Fit::Whole | Fit::Head) => true,
            Ok(Fit::FirstLine) => stat.modified_ms <= file.modified_ms,
            Ok(Fit::Other) | Err(_) => false,
        }
    }

    /// Whether a log that is out of reach got more lines after the last look at it.
    fn has_grown_unseen(&self, key: Key, archived_len: u64) -> bool {
        let file = &self.followed[&key];
        file.place.role == Role::Log && file.is_out_of_reach() && archived_len > file.place.position.offset
    }
}
