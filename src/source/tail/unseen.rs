//! Logs that came and went while nobody looked: those that are compressed already, or in a directory below.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::archive::Archive;
use super::files::{OpenFile, Stat};
use super::follower::{Follower, Role};
use super::identity::{Fit, Position};
use super::index::Key;
use super::names::{self, name_of};
use super::survey::{Found, Listing};
use crate::source::interface::{Problem, ProblemKind};

/// A gzip file that is not followed, and whose log has been written since its group is followed.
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
        let mut candidates: Vec<_> = paths.filter_map(|path| self.candidate(path, path.parent()?)).collect();
        for (directory, logs) in self.rotation_directories() {
            let homes = BTreeSet::from_iter(logs.iter().filter_map(|log| log.parent()));
            for entry in self.files.list(&directory).unwrap_or_default() {
                for home in &homes {
                    candidates.extend(self.candidate(&entry.path, home).filter(|one| logs.contains(&one.log)));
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
            let relatives =
                named.filter(|key| Path::new(&self.followed[key].place.log).parent() == candidate.log.parent());
            let relatives = BTreeSet::from_iter(relatives);
            self.consider_archive(&candidate, &relatives);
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
    fn candidate(&self, path: &Path, home: &Path) -> Option<Candidate> {
        let plain_name = names::before_gzip(&name_of(path))?.to_owned();
        if self.by_path.contains_key(path) {
            return None;
        }
        let logs = names::rotated_from(&plain_name).chain([plain_name.clone()]).map(|name| home.join(name));
        let (group, log) = logs.into_iter().find_map(|log| Some((self.settings.group_of(&log)?, log)))?;
        let stat = self.files.stat(path).ok().filter(|stat| stat.is_regular)?;
        // gzip keeps a file's time of change.
        let is_recent = stat.modified_ms >= self.followed_since_ms[group]?;
        is_recent.then(|| Candidate { path: path.to_owned(), stat, plain_name, log, group })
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
        let was_seen = relatives.iter().map(|key| &self.followed[key]).any(|file| {
            file.path().is_none() && file.len > 0 && file.modified_ms == stat.modified_ms && !file.is_truncated
        });
        if was_seen {
            self.adopt(path, stat, log, *group, Role::Bystander);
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
        match relatives.iter().rev().copied().find(|key| self.is_archive_of(*key, &mut archive)) {
            None => _ = self.adopt(path, &stat, log, *group, Role::Archive),
            Some(key) if self.has_grown_unseen(key, stat.len) => self.go_on_in_gzip(key, path, &mut archive),
            Some(_) => _ = self.adopt(path, &stat, log, *group, Role::Bystander),
        }
    }

    /// Whether the archive has lines that are read, or will be read, from this followed file or from its successor.
    fn is_archive_of(&mut self, key: Key, archive: &mut Archive) -> bool {
        let file = self.file(key);
        let position = file.place.position;
        let is_older = archive.stat().is_ok_and(|stat| stat.modified_ms <= file.modified_ms);
        let has_read_lines = position.offset > 0
            && match position.fit(archive) {
                Ok(Fit::Whole | Fit::Head) => true,
                // That line may be a heading, which later logs have too.
                Ok(Fit::FirstLine) => is_older,
                Ok(Fit::Other) | Err(_) => false,
            };
        if file.place.role == Role::Bystander {
            return has_read_lines;
        }
        // The lines that were read may be only a heading. So while the log has them, it must also have the archive's end.
        let is_in_log = |position: Position, own: &mut Self| {
            let handle = own.open(key).ok().flatten();
            handle.is_some_and(|handle| position.fit(&mut *handle.file).is_ok_and(|fit| fit == Fit::Whole))
        };
        let is_at_its_name = file.place.role == Role::Log && file.is_at_its_name();
        let has_archives_end = archive
            .stat()
            .and_then(|stat| Position::at_end_of(archive, stat.len))
            .is_ok_and(|end| is_in_log(end, self));
        has_archives_end || has_read_lines && !(is_at_its_name && is_in_log(position, self))
    }

    /// Whether a log that is gone, and not open, got more lines after the last look at it.
    fn has_grown_unseen(&self, key: Key, archived_len: u64) -> bool {
        let file = &self.followed[&key];
        let is_gone = file.place.role == Role::Log && file.path().is_none() && file.handle.is_none();
        is_gone && archived_len > file.place.position.offset
    }
}
