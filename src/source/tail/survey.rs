//! A look at the groups' directories: where each followed file is now, and which files are new.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::files::{Changes, Entry, Stat, draft_of};
use super::follower::{Follower, Role, Whereabouts};
use super::index::Key;
use super::names::{self, name_of};
use crate::base::limits::LATELY;
use crate::source::interface::{Problem, ProblemKind};

/// Clocks of files and of processes differ by this much, as some file systems keep only whole seconds.
pub const CLOCK_SLACK_MS: i64 = 2000;

/// A file in a group's directory, with a name that the group has, or that a rotation would give to its logs.
pub struct Found {
    pub path: PathBuf,
    pub stat: Stat,
    pub group: usize,
    /// The log that it may be a rotation of. `None` if the group has the file's own name.
    pub rotated_from: Option<PathBuf>,
}

impl Found {
    fn is_log_by_name(&self) -> bool {
        self.rotated_from.is_none() && !names::is_of_an_archive(&name_of(&self.path))
    }
}

/// What a survey has seen and not yet dealt with.
#[derive(Default)]
pub struct Listing {
    /// The files that were not followed when they were listed, by their paths.
    pub new: BTreeMap<PathBuf, Found>,
    /// The entries with other names.
    pub others: Vec<Entry>,
    /// The logs that this survey has found in an archive, by that archive's path without its digits.
    pub own_archives: HashMap<PathBuf, Key>,
    /// The files that have vanished, may have had unread lines, and are in no copy and no archive of their time.
    pub without_successor: Vec<Key>,
    /// The directories that exist, and could not be listed.
    failed: HashSet<PathBuf>,
    /// The directories that have entries. Any other may be on a disk that is not mounted.
    filled: HashSet<PathBuf>,
}

impl Listing {
    pub fn add_new(&mut self, found: Found) {
        self.new.insert(found.path.clone(), found);
    }
}

impl Follower {
    /// Takes in what the kernel has told.
    pub fn notice(&mut self, changes: Changes) {
        self.needs_survey |= changes.is_incomplete;
        for path in changes.written {
            match self.by_path.get(&path) {
                Some(key) => self.mark_due(*key),
                None => {
                    self.needs_survey |= self.suspects.is_empty()
                        && self.settings.group_of(&path).is_some()
                        && !self.will_replace_a_log(&path)
                }
            }
        }
        let is_of_interest = |path: &PathBuf| {
            self.by_path.contains_key(path)
                || names::before_gzip(&name_of(path)).is_some()
                || self.settings.groups.iter().any(|group| group.directory == *path)
                || self.group_and_log_of(path).is_some()
        };
        self.needs_survey |= changes.renamed.iter().any(is_of_interest);
    }

    /// The group that has this path, or else that has the log of which it is a rotation, with that log.
    fn group_and_log_of(&self, path: &Path) -> Option<(usize, Option<PathBuf>)> {
        let position_file = &self.settings.position_file;
        let is_own =
            path.parent() == position_file.parent() && (path == position_file || path == draft_of(position_file));
        if is_own || self.will_replace_a_log(path) {
            return None;
        } else if let Some(group) = self.settings.group_of(path) {
            return Some((group, None));
        }
        let name = name_of(path);
        let mut logs = names::rotated_from(&name).map(|log| path.with_file_name(log));
        logs.find_map(|log| Some((self.settings.group_of(&log)?, Some(log))))
    }

    fn will_replace_a_log(&self, path: &Path) -> bool {
        let log = names::after_rsync(&name_of(path)).map(|name| path.with_file_name(name));
        log.is_some_and(|log| self.settings.group_of(&log).is_some() && self.files.stat(&log).is_ok())
    }

    pub fn survey(&mut self) {
        self.needs_survey = false;
        self.survey_problems.clear();
        let began_ms = self.env.now_ms();
        let (found, mut listing) = self.list();
        let vanished = self.locate(found, &mut listing);
        if self.first_survey_ms.is_none() {
            self.report_unreadable_archives(&listing);
        }
        self.find_successors(&vanished, &mut listing);
        self.find_unseen_logs(&mut listing);
        self.report_vanished(&listing.without_successor);
        self.consider_all(std::mem::take(&mut listing.new).into_values().collect());
        self.report_shrunk_logs();
        self.report_deleted_archives();
        // Flume's positions in a directory that is missing or empty are kept for when its disk is mounted.
        let awaited: HashSet<_> =
            self.waiting_entries().filter_map(|entry| Some(Path::new(&entry.file).parent()?.to_owned())).collect();
        self.first_survey_ms.get_or_insert(began_ms);
        for (group, since_ms) in self.settings.groups.iter().zip(&mut self.followed_since_ms) {
            let may_be_unmounted = awaited.contains(&group.directory) && !listing.filled.contains(&group.directory);
            if !listing.failed.contains(&group.directory) && !may_be_unmounted {
                since_ms.get_or_insert(began_ms);
            }
        }
        self.inherited.take_if(|_| self.followed_since_ms.iter().all(Option::is_some));
        // A listing can miss a file while that is renamed.
        let is_gone = |whereabouts: &Whereabouts| matches!(whereabouts, Whereabouts::Missing { since } if since.elapsed() > LATELY);
        let gone = self.followed.iter().filter(|(key, file)| {
            file.handle.is_none()
                && is_gone(&file.whereabouts)
                && !self.must_keep_its_claim(**key)
                && listing.filled.contains(&self.settings.groups[file.group].directory)
        });
        for key in Vec::from_iter(gone.map(|(key, _)| *key)) {
            self.forget(key);
        }
    }

    fn list(&mut self) -> (Vec<Found>, Listing) {
        let mut found = Vec::new();
        let mut listing = Listing::default();
        let settings = self.settings.clone();
        for directory in BTreeSet::from_iter(settings.groups.iter().map(|group| &group.directory)) {
            // The watch comes first, so that no change falls between the two.
            self.watcher.as_ref().map(|watcher| watcher.watch(directory));
            let entries = self.files.list(directory).unwrap_or_else(|error| {
                let text = format!("cannot list {}: {error}. Create it, or let this user read it", directory.display());
                self.survey_problems.push(Problem::new(ProblemKind::DirectoryFails, text));
                if error.kind() != io::ErrorKind::NotFound {
                    listing.failed.insert(directory.clone());
                }
                Vec::new()
            });
            listing.filled.extend(entries.first().map(|_| directory.clone()));
            for entry in entries {
                let Some((group, rotated_from)) = self.group_and_log_of(&entry.path).filter(|_| !entry.is_directory)
                else {
                    listing.others.push(entry);
                    continue;
                };
                if let Some(watcher) = self.watcher.as_ref().filter(|_| entry.is_link) {
                    watcher.watch(&entry.path);
                }
                match self.files.stat(&entry.path) {
                    Ok(stat) => {
                        found.extend(stat.is_regular.then_some(Found { path: entry.path, stat, group, rotated_from }))
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotFound || rotated_from.is_some() => {}
                    Err(error) => {
                        let text = format!("{} cannot be opened: {error}. Let this user read it", entry.path.display());
                        self.survey_problems.push(Problem::new(ProblemKind::FileSetAside, text));
                    }
                }
            }
        }
        (found, listing)
    }

    /// Finds the followed files again, and puts the others into the listing. Returns those that have gone since the
    /// last survey.
    fn locate(&mut self, found: Vec<Found>, listing: &mut Listing) -> Vec<Key> {
        self.by_path.clear();
        let key_of = |own: &Self, path: &Path, stat: &Stat| {
            own.with_inode(stat.id.inode).rfind(|(_, file)| file.is_same_file(path, stat)).map(|(key, _)| key)
        };
        let mut located = HashSet::new();
        for one in found {
            match key_of(self, &one.path, &one.stat) {
                Some(key) if self.followed[&key].place.role == Role::Bystander && one.is_log_by_name() => {
                    self.forget(key);
                    listing.add_new(one);
                }
                // A file with two names keeps the one that it has.
                Some(key) if !located.insert(key) && self.followed[&key].place.log != one.path.to_string_lossy() => {
                    self.by_path.insert(one.path, key);
                }
                Some(key) => self.found_at(key, &one.path, &one.stat),
                None => listing.add_new(one),
            }
        }

        let mut lost = BTreeSet::new();
        let unseen = self.followed.iter().filter(|(key, file)| {
            !located.contains(*key)
                && !matches!(file.whereabouts, Whereabouts::Missing { .. })
                && !listing.failed.contains(&self.settings.groups[file.group].directory)
        });
        for key in Vec::from_iter(unseen.map(|(key, _)| *key)) {
            let file = &self.followed[&key];
            let path = file.path().unwrap_or(file.place.last_path()).to_owned();
            match self.files.stat(&path) {
                Ok(stat) if file.is_same_file(&path, &stat) => self.found_at(key, &path, &stat),
                // The file may well be there. If it were forgotten, it would later be read again from its start.
                Err(error) if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
                _ => _ = lost.insert(key),
            }
        }
        // A rotation may give any name, or move the file into a directory below.
        let files = self.files.clone();
        let directories = listing.others.iter().filter(|entry| entry.is_directory);
        let below = directories.flat_map(|entry| files.list(&entry.path).unwrap_or_default()).map(|entry| entry.path);
        let mut paths = listing.others.iter().map(|entry| entry.path.clone()).chain(below);
        while !lost.is_empty()
            && let Some(path) = paths.next()
        {
            let Ok(stat) = files.stat(&path) else { continue };
            if let Some(key) = key_of(self, &path, &stat).filter(|key| stat.is_regular && lost.remove(key)) {
                self.found_at(key, &path, &stat);
            }
        }
        lost.into_iter().collect()
    }

    fn found_at(&mut self, key: Key, path: &Path, stat: &Stat) {
        let file = &self.followed[&key];
        // A file that is renamed to a group's name, and not by a rotation, is a log of that name from now on.
        if file.path() != Some(path)
            && file.place.role == Role::Log
            && let Some(group) = self.settings.group_of(path)
            && !names::originals_of(&name_of(path)).any(|original| Path::new(&file.place.log).ends_with(original))
        {
            self.change_log(key, path, group);
        }
        self.is_at(key, path);
        if self.look(key, stat) || self.followed[&key].obstacle.is_some() {
            self.mark_due(key);
        }
    }
}
