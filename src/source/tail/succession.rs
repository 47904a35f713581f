//! Where the unread lines of a log are after it has been truncated, deleted or replaced: in its copy, or in its gzip file.

use std::path::{Path, PathBuf};

use tokio::time::Instant;

use super::archive::Archive;
use super::files::{FileId, OpenFile, Stat};
use super::follower::{Follower, Place, Role, Whereabouts};
use super::identity::{COMPARED, Fit, Position};
use super::index::Key;
use super::names::{self, name_of};
use super::relatives::Relatives;
use super::survey::{Found, Listing};
use super::suspect::time_to_truncation;

/// A file that has what a log had.
struct Successor {
    path: PathBuf,
    stat: Stat,
    fit: Fit,
    /// Where reading goes on in it.
    position: Position,
    role: Role,
}

/// The copy with the highest rank is a log's successor.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    fit: Fit,
    has_name_of_a_rotation: bool,
    /// Of two copies the longer is the later one, and wins. If only the first line fits, the earlier one wins, as that
    /// line may be a heading that later logs have too.
    tie_break: i64,
}

impl Successor {
    fn of(position: Position, path: &Path, file: &mut dyn OpenFile, role: Role) -> Option<Self> {
        let stat = file.stat().ok()?;
        let fit = position.fit(file).ok().filter(|fit| *fit != Fit::Other)?;
        // A copy lacks the lines that were written between the copying and the truncation, and those may have been read.
        let position = if fit == Fit::Whole { position } else { Position::at_end_of(file, stat.len).ok()? };
        Some(Self { path: path.to_owned(), stat, fit, position, role })
    }

    /// A file with another name, such as `app-2.log` beside `app.log`, may be a log of its own with the same lines.
    fn has_name_of_a_rotation(&self) -> bool {
        names::is_of_a_rotation(&name_of(&self.path))
    }

    fn rank(&self) -> Rank {
        let tie_break = if self.fit == Fit::FirstLine { -self.stat.appeared_ms() } else { self.stat.len as i64 };
        Rank { fit: self.fit, has_name_of_a_rotation: self.has_name_of_a_rotation(), tie_break }
    }
}

impl Follower {
    /// Deals with the files that have gone since the last survey, and with those that have been truncated.
    pub(super) fn find_successors(&mut self, vanished: &[Key], listing: &mut Listing) {
        let relatives = self.relatives_of(vanished);
        for key in vanished {
            if self.followed.contains_key(key) {
                self.has_vanished(*key, &relatives, listing);
            }
        }

        let truncated = Vec::from_iter(self.followed.iter().filter(|(_, file)| file.is_truncated).map(|(key, _)| *key));
        let before = self.relatives_of(&truncated);
        let best_copy = |key: &Key| self.best_copy(*key, self.followed[key].place.last_path(), &before);
        let copies = Vec::from_iter(truncated.iter().map(best_copy));
        let after = self.relatives_of(&truncated);
        for (key, copy) in truncated.into_iter().zip(copies) {
            let Some(file) = self.followed.get(&key) else { continue };
            // Another rotation may have hidden the copy, or another log may have taken it.
            let have_relatives_changed = before.of(file.place.last_path()) != after.of(file.place.last_path());
            if have_relatives_changed || copy.as_ref().is_some_and(|copy| self.is_read(copy.stat.id)) {
                self.needs_survey = true;
            } else {
                self.was_truncated(key, copy, &after, listing);
            }
        }
    }

    fn relatives_of(&self, keys: &[Key]) -> Relatives {
        let places = keys.iter().map(|key| &self.followed[key].place);
        let logs = places.flat_map(|place| {
            [PathBuf::from(&place.log), names::series_of(place.log.as_ref()), place.last_path().to_owned()]
        });
        Relatives::find(&*self.files, logs)
    }

    fn has_vanished(&mut self, key: Key, relatives: &Relatives, listing: &mut Listing) {
        if let Some(copy) = self.longer_copy_in_its_place(key, relatives, listing) {
            return self.go_on_in(key, copy);
        }
        let file = self.file(key);
        let was_watched = file.whereabouts != Whereabouts::Unknown;
        file.whereabouts = Whereabouts::Missing { since: Instant::now() };
        let unread = file.len.saturating_sub(file.place.position.offset);
        // An open file can still be read, and one that was watched to its end has nothing left.
        if file.handle.is_some() || file.is_truncated || file.place.role != Role::Log || was_watched && unread == 0 {
            return;
        }
        // A pattern such as `app.log.*` has the compressed rotations too, whose lines have been read before.
        if file.place.position.offset == 0 && names::is_of_an_archive(&name_of(file.place.last_path())) {
            return;
        }
        if self.go_on_in_archive(key, relatives, listing) || self.followed[&key].obstacle.is_some() {
            return;
        }
        let place = &self.followed[&key].place;
        let log = Path::new(&place.log);
        if let Some(copy) = self.best_copy(key, log, relatives).filter(|copy| copy.fit == Fit::Whole) {
            return self.go_on_in(key, copy);
        }
        if unread > 0 || place.moved_to.is_none() && listing.new.contains_key(log) {
            listing.without_successor.push(key);
        }
    }

    /// `rsync` adds lines to a log by putting a longer copy in its place. Different logs may begin with the same few lines,
    /// and a job may write the same log twice, so neither a short log nor one of the same length counts.
    fn longer_copy_in_its_place(&mut self, key: Key, relatives: &Relatives, listing: &Listing) -> Option<Successor> {
        let file = self.file(key);
        let place = file.place.clone();
        let path = &listing.new.get(place.last_path())?.path;
        let known = file.known_end().ok()?;
        let old_len = file.len.max(known.offset);
        if place.role != Role::Log || known.offset < COMPARED || known.checksums.is_none() {
            return None;
        }

        let mut new_file = self.files.open(path).ok()?;
        let has_all = known.is_whole_in(&mut *new_file);
        let copy = Successor::of(place.position, path, &mut *new_file, Role::Log)?;
        let is_longer_copy = has_all && copy.fit == Fit::Whole && copy.stat.len > old_len;
        (is_longer_copy && !self.may_have_been_rotated(&place, relatives)).then_some(copy)
    }

    /// Whether a file that is named after the log is recent enough to hold its lines.
    fn may_have_been_rotated(&self, place: &Place, relatives: &Relatives) -> bool {
        let is_recent = |path: &PathBuf| self.files.stat(path).is_ok_and(|stat| stat.modified_ms >= place.modified_ms);
        let is_other_log = |path: &PathBuf| self.at_path(path).is_some_and(|(_, file)| file.place.log != place.log);
        relatives.of(Path::new(&place.log)).keys().any(|path| is_recent(path) && !is_other_log(path))
    }

    /// The file goes on as a new log, and its bookmark passes to its copy.
    fn was_truncated(&mut self, key: Key, copy: Option<Successor>, relatives: &Relatives, listing: &mut Listing) {
        let file = &self.followed[&key];
        let path = file.path().map(Path::to_owned);
        let id = file.place.id;
        self.hand_on_progress(key);
        let is_surely_the_copy =
            copy.as_ref().is_some_and(|copy| copy.fit == Fit::Whole && copy.has_name_of_a_rotation());
        let is_in_archive = !is_surely_the_copy && self.go_on_in_archive(key, relatives, listing);
        let has_successor = is_in_archive || copy.map(|copy| self.go_on_in(key, copy)).is_some();
        if !has_successor {
            let file = &self.followed[&key];
            tracing::info!(
                source = self.source,
                file = file.place.log,
                "a file was truncated, and is read from its start"
            );
            if file.whole_len > file.place.position.offset || self.shrunk.contains_key(&key) {
                self.report_loss(key, "truncated");
            } else if !file.was_seen_whole {
                self.lines_are_lost(format!(
                    "{} was truncated while Millpond was stopped, and no copy of it is found. Any lines after its first {} bytes are lost. Keep copies beside their log, plain or as gzip",
                    file.place.log, file.place.position.offset
                ));
            }
            self.forget(key);
        }
        let Some(path) = path else { return };
        self.by_path.remove(&path);
        if let Some(group) = self.settings.group_of(&path)
            && let Some(stat) = self.files.stat(&path).ok().filter(|stat| stat.id.is_same_as(id, true))
        {
            listing.add_new(Found { path, stat, group, rotated_from: None });
        }
    }

    /// Whether the file is followed for its lines.
    pub(super) fn is_read(&self, id: FileId) -> bool {
        self.with_inode(id.inode)
            .any(|(_, file)| file.place.role != Role::Bystander && file.place.id.is_same_as(id, true))
    }

    /// The best among the plain files that are named after `log`.
    fn best_copy(&self, key: Key, log: &Path, relatives: &Relatives) -> Option<Successor> {
        let file = &self.followed[&key];
        file.place.position.checksums?;
        let unread =
            relatives.of(log).iter().filter(|(path, id)| !self.is_read(**id) && !self.is_of_another_log(path, log));
        let copies = unread.filter_map(|(path, _)| {
            Successor::of(file.place.position, path, &mut *self.files.open(path).ok()?, Role::Log)
        });
        copies.filter(|copy| self.is_recent(copy, key)).max_by_key(Successor::rank)
    }

    /// A rotation from before the first start may begin as the log does, and is still no copy of it.
    fn is_recent(&self, copy: &Successor, key: Key) -> bool {
        let log = &self.followed[&key];
        let since_ms = self.followed_since_ms[log.group].unwrap_or(i64::MIN);
        let finished_ms = copy.stat.modified_ms.max(copy.stat.appeared_ms());
        let truncated_by_ms = finished_ms.saturating_add(time_to_truncation(copy.stat.len).as_millis() as i64);
        let is_later_than_last_read_line = finished_ms >= log.place.modified_ms;
        truncated_by_ms >= since_ms || is_later_than_last_read_line || self.suspects.contains_key(&copy.stat.id)
    }

    /// Returns whether the archive fits.
    pub(super) fn go_on_in_gzip(&mut self, key: Key, path: &Path, archive: &mut Archive) -> bool {
        let position = self.followed[&key].place.position;
        let Some(successor) = Successor::of(position, path, archive, Role::Archive) else { return false };
        self.go_on_in(key, successor);
        true
    }

    fn go_on_in(&mut self, key: Key, successor: Successor) {
        let Successor { path, stat, position, role, .. } = successor;
        let bystander = self
            .with_inode(stat.id.inode)
            .find(|(other, file)| *other != key && file.place.id.is_same_as(stat.id, true));
        if let Some((bystander, _)) = bystander {
            self.forget(bystander);
        }
        self.change_id(key, stat.id);
        self.shrunk.remove(&key);
        let file = self.file(key);
        file.place.position = position;
        file.place.role = role;
        file.len = stat.len;
        file.searched_len = position.offset;
        file.handle = None;
        file.is_truncated = false;
        file.modified_ms = stat.modified_ms;
        if role == Role::Archive {
            file.place.modified_ms = stat.modified_ms;
        }
        tracing::info!(
            source = self.source,
            file = self.followed[&key].place.log,
            "reading goes on in {}",
            path.display()
        );
        self.is_at(key, &path);
        self.unsaved.insert(key);
        self.mark_due(key);
    }

    /// Returns whether the file has been found among the gzip files.
    fn go_on_in_archive(&mut self, key: Key, relatives: &Relatives, listing: &mut Listing) -> bool {
        let Some((path, mut archive)) = self.own_archive(key, relatives) else { return false };
        listing.own_archives.insert(names::without_digits(&path), key);
        self.go_on_in_gzip(key, &path, &mut archive)
    }
}
