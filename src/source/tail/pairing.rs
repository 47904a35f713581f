//! Which gzip file was made of which followed log.
//!
//! What has been read of a log may be only a heading, which all its archives have. So times of change count too: `gzip`
//! gives an archive that of its log, and Log4j a later one. `logrotate` gives it the time that the log had when the rotation
//! began, and a busy log has later lines.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::archive::Archive;
use super::files::Stat;
use super::follower::{Follower, Handle, Place, Role};
use super::identity::{COMPARED, Fit, Position};
use super::index::Key;
use super::names::{self, name_of};
use super::relatives::Relatives;
use super::survey::CLOCK_SLACK_MS;

/// A gzip file that may have been made of a log, judged by its name and its time.
struct Offer<'a> {
    path: &'a PathBuf,
    stat: Stat,
}

/// Another log of the same series that lacks its archive, and of which more is known.
struct Rival {
    end: Position,
    modified_ms: i64,
}

impl Follower {
    /// The archive of a log that has been deleted or truncated.
    pub(super) fn own_archive(&mut self, key: Key, relatives: &Relatives) -> Option<(PathBuf, Archive)> {
        let rivals = self.rivals_of(key);
        let place = &self.followed[&key].place;

        // A copy lacks the lines that were written after it. It is taken only if no archive has all that was read.
        let mut shorter = None;
        let mut fit_of_shorter = Fit::Other;
        for Offer { path, stat } in self.offers(key, relatives) {
            let Ok(mut archive) = Archive::open(&self.files, path) else { continue };
            // A rotation may be renaming the archives, so their paths do not tell which are followed.
            if archive.stat.id != stat.id || self.is_read(stat.id) {
                continue;
            }
            // If its time is earlier than the log's, it may be of the log before. A short log would fit that too.
            let may_be_earlier = stat.modified_ms < place.modified_ms && place.position.offset < COMPARED;
            let has_same_len = archive.stat.len == place.position.offset;
            let is_of_earlier = may_be_earlier && self.at_path(path).is_some() && !has_same_len;
            let is_of =
                |rival: &Rival| stat.latest_modified_ms() >= rival.modified_ms && rival.end.is_whole_in(&mut archive);
            if is_of_earlier || rivals.iter().any(is_of) {
                continue;
            }
            match place.position.fit(&mut archive) {
                Ok(Fit::Whole) => return Some((path.clone(), archive)),
                Ok(Fit::FirstLine) if stat.latest_modified_ms() < place.modified_ms => {}
                Ok(fit @ (Fit::Head | Fit::FirstLine)) if fit > fit_of_shorter => {
                    fit_of_shorter = fit;
                    shorter = Some((path.clone(), archive));
                }
                Ok(_) | Err(_) => {}
            }
        }
        shorter
    }

    /// An earlier log may be written for a moment after this one is there, so its archive may be among the offers.
    fn rivals_of(&mut self, key: Key) -> Vec<Rival> {
        let place = self.followed[&key].place.clone();
        let without_archive = self
            .in_series_of(place.log.as_ref())
            .filter(|(_, file)| file.place.role == Role::Log && file.archive.is_none())
            .filter(|(_, file)| file.path().is_none() || file.is_truncated);
        let mut rivals = Vec::new();
        for other in Vec::from_iter(without_archive.map(|(other, _)| other)) {
            let file = self.file(other);
            let end = file.known_end().unwrap_or(file.place.position);
            if end.checksums.is_some() && end.offset > place.position.offset {
                rivals.push(Rival { end, modified_ms: file.place.modified_ms });
            }
        }
        rivals
    }

    /// The most likely comes first.
    fn offers<'a>(&self, key: Key, relatives: &'a Relatives) -> Vec<Offer<'a>> {
        let place = &self.followed[&key].place;
        let log = Path::new(&place.log);
        let others = self.in_series_of(log).filter(|(other, _)| *other != key);
        let of_others = BTreeSet::from_iter(others.filter_map(|(_, file)| file.archive));
        let is_gzip = |path: &Path| names::before_gzip(&name_of(path)).is_some();
        let is_free = |path: &Path| self.at_path(path).is_none_or(|(_, file)| file.place.role == Role::Bystander);
        // Until something has been read, any file would fit.
        let is_near = |path: &Path| place.position.checksums.is_some() || !self.is_beside_a_namesake(path, log);

        // The archive of `app.log.1` may be `app.log.2.gz`. But without a `worker.log`, `worker.1.log` is no rotation.
        let series = Some(names::series_of(log)).filter(|first| self.is_a_log(first));
        let of_series = series.iter().flat_map(|first| relatives.of(first).keys());
        let named = BTreeSet::from_iter(relatives.of(log).keys().chain(of_series));
        let paths = named
            .into_iter()
            .filter(|path| is_gzip(path) && is_free(path) && is_near(path) && !self.is_of_another_log(path, log));
        let mut offers: Vec<_> =
            paths.filter_map(|path| Some(Offer { path, stat: self.files.stat(path).ok()? })).collect();
        let has_earlier_time = |stat: &Stat| stat.latest_modified_ms() < place.modified_ms;
        let is_made_later = |stat: &Stat| place.position.checksums.is_some() && stat.appeared_ms() >= place.modified_ms;
        offers.retain(|Offer { stat, .. }| {
            (!has_earlier_time(stat) || is_made_later(stat)) && !of_others.contains(&stat.id)
        });
        // The nearest in time is the log's own, and the others are of later or of earlier logs.
        offers.sort_by_key(
            |Offer { stat, .. }| {
                if has_earlier_time(stat) { (true, -stat.modified_ms) } else { (false, stat.modified_ms) }
            },
        );
        offers
    }

    /// Whether a later log would take this file's archive for its own if this file were forgotten. Any archive of its
    /// time fits a log that is still empty, or that has only its heading. A later log that has its own archive counts too, as
    /// the next start pairs it anew.
    pub(super) fn must_keep_its_claim(&self, key: Key) -> bool {
        let file = &self.followed[&key];
        let Some(id) = file.archive else { return false };
        let mut archives = self.with_inode(id.inode).map(|(_, archive)| archive);
        let Some(archive) = archives.find(|archive| archive.place.id == id && archive.path().is_some()) else {
            return false;
        };
        let mut later_logs = self.in_series_of(file.place.log.as_ref()).filter(|(other, _)| *other > key);
        later_logs.any(|(_, later)| {
            let is_of_its_time = later.place.modified_ms <= archive.modified_ms.saturating_add(CLOCK_SLACK_MS);
            later.place.role == Role::Log && is_of_its_time && later.place.position.offset < COMPARED
        })
    }

    /// Whether a file is named as a rotation of some other log. `app-2.1.log` is no copy of `app.log` if there is an
    /// `app-2.log`.
    pub(super) fn is_of_another_log(&self, path: &Path, log: &Path) -> bool {
        let name = name_of(path);
        let plain_name = names::before_gzip(&name).unwrap_or(&name);
        let originals = Vec::from_iter(names::rotated_from(plain_name).map(|name| log.with_file_name(name)));
        let series = names::series_of(log);
        let is_own = plain_name == name_of(log) || originals.iter().any(|one| names::series_of(one) == series);
        !is_own && originals.iter().any(|original| self.is_a_log(original))
    }

    /// Whether a file is in a directory below the log's, in which another log has the same name.
    pub(super) fn is_beside_a_namesake(&self, path: &Path, log: &Path) -> bool {
        let namesake = path.with_file_name(log.file_name().unwrap_or_default());
        namesake != log && self.files.stat(&namesake).is_ok()
    }

    /// Whether a file has this path, or had it when it was followed.
    pub(super) fn is_a_log(&self, path: &Path) -> bool {
        self.in_series_of(path).any(|(_, file)| Path::new(&file.place.log) == path) || self.files.stat(path).is_ok()
    }

    /// The one among these followed files that the archive was made of. Those of which most is known are tried first.
    pub(super) fn source_of(&mut self, archive: &mut Archive, relatives: &BTreeSet<Key>) -> Option<Key> {
        let mut keys = Vec::from_iter(relatives.iter().copied());
        keys.sort_by_key(|key| {
            let file = &self.followed[key];
            let has_same_len = file.path().is_none() && file.len == archive.stat.len;
            Reverse((has_same_len, !file.is_out_of_reach(), file.place.position.offset))
        });
        keys.into_iter().find(|key| self.is_archive_of(*key, archive))
    }

    fn is_archive_of(&mut self, key: Key, archive: &mut Archive) -> bool {
        let stat = archive.stat;
        let file = &self.followed[&key];
        let Place { id, position, role, modified_ms, .. } = file.place;
        if role == Role::Archive || file.archive.is_some() {
            // The file has its archive, so this is the same one or a copy. Content alone cannot tell, as a job may write
            // the same log again.
            let has_same_time = position.offset > 0 && stat.modified_ms == file.modified_ms;
            let has_same_inode = position.offset == stat.len && file.archive.unwrap_or(id).is_same_as(stat.id, true);
            return (has_same_time || has_same_inode) && position.is_whole_in(archive);
        }
        // A file that was copied with its time of change has been written before its creation.
        let exists_since_ms = id.born_ns.map_or(i64::MIN, |born_ns| modified_ms.min(born_ns / 1_000_000));
        // That says nothing of a file that has gone: `logrotate` gives the archive of a copy the time of the log.
        let is_short_earlier_log =
            file.path().is_some() && stat.len < COMPARED && stat.latest_modified_ms() < exists_since_ms;
        if role == Role::Bystander || is_short_earlier_log {
            return false;
        }
        if let Some(has_end) = self.has_end_of(key, archive) {
            return has_end;
        }

        let file = &self.followed[&key];
        match position.fit(archive) {
            _ if position.offset == 0 => file.is_out_of_reach(),
            Ok(Fit::Whole | Fit::Head) => true,
            Ok(Fit::FirstLine) => stat.modified_ms <= file.modified_ms,
            Ok(Fit::Other) | Err(_) => false,
        }
    }

    /// Whether a followed file has the archive's last lines. `None` if it cannot be read, or has been truncated.
    fn has_end_of(&mut self, key: Key, archive: &mut Archive) -> Option<bool> {
        let position = self.followed[&key].place.position;
        let Handle { file, .. } = self.open(key).ok()??;
        let len = archive.stat.len;
        let fit = Position::at_end_of(archive, len).ok()?.fit(&mut **file).ok()?;
        // In this order: a log that is still whole after the comparison was whole during it.
        position.is_whole_in(&mut **file).then_some(fit == Fit::Whole)
    }
}
