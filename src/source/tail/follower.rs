//! The files that a TAILDIR source follows, and what it knows of each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::archive::Archive;
use super::files::{FileId, Files, OpenFile, Stat, Watcher};
use super::identity::Position;
use super::index::{Index, Key};
use super::names::series_of;
use super::position_file::{Entry, PositionFile};
use super::settings::Settings;
use super::suspect::Suspect;
use crate::base::env::Env;
use crate::base::limits::{LATELY, OPEN_TAILED_FILES};
use crate::source::interface::{NAMED_PROBLEMS, Problem, ProblemKind, Reading};

/// A file's bookmark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The path under which the file was a group's log, whatever it has been renamed to. The header shows this.
    pub log: String,
    /// Where the file was last seen, if not there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<String>,
    pub id: FileId,
    pub position: Position,
    /// The file's own time of change, as it was when it was first seen, or last read under the log's name. Its archive was
    /// not created earlier. A copy's time would not do, as `logrotate` gives the archive of a copy the time of the log.
    pub modified_ms: i64,
    /// When the last lines that may belong to the file's heading were read. A later truncation cannot go unnoticed.
    pub begun_ms: i64,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Log,
    /// A gzip file with the lines of a log that is gone.
    Archive,
    /// A file that only has the name of a rotated log, such as a copy. It is not read.
    Bystander,
}

pub struct Followed {
    pub place: Place,
    pub group: usize,
    pub whereabouts: Whereabouts,
    pub handle: Option<Handle>,
    /// The file's length and its own time of change, at the last look.
    pub len: u64,
    pub modified_ms: i64,
    /// The length that the file had when it last showed that it was whole.
    pub whole_len: u64,
    /// Whether the file has shown that since the start.
    pub was_seen_whole: bool,
    /// Below this length, the file has no line end that is not taken.
    pub searched_len: u64,
    /// When a look last showed a change.
    pub changed: Instant,
    /// Set if the file does not have what was read from it any more. The next survey deals with that.
    pub is_truncated: bool,
    /// The gzip file that was made of this one before it was deleted, once that has been found.
    pub archive: Option<FileId>,
    /// Why the file cannot be read.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Whereabouts {
    /// No survey has looked for the file since the start.
    Unknown,
    At(PathBuf),
    /// It has been deleted or moved away. If it is open, it is still read.
    Missing {
        since: Instant,
    },
}

pub struct Handle {
    pub file: Box<dyn OpenFile>,
    /// So many bytes of the file are known to be on its disk.
    pub synced_len: u64,
    /// Without these, the file is closed again after each batch.
    pub permits: Option<[OwnedSemaphorePermit; 2]>,
}

/// The state of a file that may have lines to read.
#[derive(Clone, Copy)]
pub struct Due {
    /// All that the file had at this time has been taken. `None` means that no such time is known.
    pub caught_up: Option<Instant>,
    /// Set once a batch had no room for all of the file.
    pub goal: Option<Goal>,
    /// The number of the last batch that had lines of the file.
    pub last_batch: u64,
}

/// The length that a file had at some time.
#[derive(Clone, Copy)]
pub struct Goal {
    pub len: u64,
    pub time: Instant,
}

/// A log with unread lines has become shorter. That is the only sign of a truncation if the log still has all that was
/// read of it, which is nothing or a heading.
pub struct Shrinking {
    pub since: Instant,
    /// The log's own time of change before that.
    pub modified_ms: i64,
}

struct Incident {
    text: String,
    at: Instant,
}

/// Its methods block.
pub struct Follower {
    pub env: Env,
    pub source: String,
    pub settings: Arc<Settings>,
    pub files: Arc<dyn Files>,
    pub watcher: Option<Arc<dyn Watcher>>,
    pub followed: BTreeMap<Key, Followed>,
    /// The followed files by their paths at the last survey.
    pub by_path: HashMap<PathBuf, Key>,
    by_inode: Index<u64>,
    by_series: Index<PathBuf>,
    pub due: BTreeMap<Key, Due>,
    /// The files whose bookmarks must be stored or removed before the next batch.
    pub unsaved: BTreeSet<Key>,
    /// Since when each group has been followed. `None` until its directory has first been looked at.
    pub followed_since_ms: Vec<Option<i64>>,
    /// The positions to take over, until each group has been looked at.
    pub inherited: Option<PositionFile>,
    /// When the first survey of this run began.
    pub first_survey_ms: Option<i64>,
    pub suspects: HashMap<FileId, Suspect>,
    /// The logs that have lost unread lines, while surveys look for those in a copy.
    pub shrunk: BTreeMap<Key, Shrinking>,
    pub needs_survey: bool,
    /// Whether the source has started, or has read near the start of a file, since the last survey.
    pub has_begun_a_log: bool,
    /// What the last survey could not look at, or had no room for.
    pub survey_problems: Vec<Problem>,
    /// All that the files had at this time has been taken.
    pub caught_up: Option<Instant>,
    /// All that the other files, which are neither due nor suspects, had at this time has been taken. A file that becomes
    /// due or a suspect starts with this time. With `caught_up`, each would get the time of an earlier one that is still
    /// unread, and so that time might never advance.
    pub others_caught_up: Option<Instant>,
    pub batches: u64,
    next_key: Key,
    incidents: Vec<Incident>,
    /// The descriptors of all sources, and this source's share of them.
    descriptors: [Arc<Semaphore>; 2],
}

impl Place {
    pub fn last_path(&self) -> &Path {
        Path::new(self.moved_to.as_ref().unwrap_or(&self.log))
    }
}

impl Followed {
    pub fn path(&self) -> Option<&Path> {
        if let Whereabouts::At(path) = &self.whereabouts { Some(path) } else { None }
    }

    /// Whether the file still has the path under which it is a log.
    pub fn is_at_its_name(&self) -> bool {
        self.path().is_some() && self.place.moved_to.is_none()
    }

    /// Whether the file has gone, and is not open.
    pub fn is_out_of_reach(&self) -> bool {
        self.path().is_none() && self.handle.is_none()
    }

    pub fn is_same_file(&self, path: &Path, stat: &Stat) -> bool {
        self.place.id.is_same_as(stat.id, self.place.last_path().parent() == path.parent())
    }

    /// Without a time of creation, an equal inode may have been reused. The archive's content must then tell.
    pub fn is_same_archive(&self, stat: &Stat) -> bool {
        self.place.role != Role::Log && stat.id.born_ns.is_some() && self.place.id.is_same_as(stat.id, false)
    }

    /// The position behind all that is known of the file. If the file is open, that includes its unread lines.
    pub fn known_end(&mut self) -> io::Result<Position> {
        match &mut self.handle {
            Some(Handle { file, .. }) if !self.is_truncated => {
                let len = file.stat()?.len;
                Position::at_end_of(&mut **file, len)
            }
            _ => Ok(self.place.position),
        }
    }

    /// An archive stays open until it is read, as it would have to be unpacked again.
    pub fn close_unless_permitted(&mut self) {
        self.handle.take_if(|handle| handle.permits.is_none() && self.place.role != Role::Archive);
    }
}

impl Follower {
    pub fn new(
        env: Env,
        source: String,
        settings: Arc<Settings>,
        files: Arc<dyn Files>,
        descriptors: Arc<Semaphore>,
    ) -> Self {
        let own_descriptors = Arc::new(Semaphore::new(OPEN_TAILED_FILES.min(env.sizes.connections / 2)));
        Self {
            env,
            source,
            watcher: files.watcher(),
            files,
            followed: BTreeMap::new(),
            by_path: HashMap::new(),
            by_inode: Index::new(),
            by_series: Index::new(),
            due: BTreeMap::new(),
            unsaved: BTreeSet::new(),
            followed_since_ms: vec![None; settings.groups.len()],
            settings,
            inherited: None,
            first_survey_ms: None,
            suspects: HashMap::new(),
            shrunk: BTreeMap::new(),
            needs_survey: true,
            has_begun_a_log: true,
            survey_problems: Vec::new(),
            caught_up: None,
            others_caught_up: None,
            batches: 0,
            next_key: 0,
            incidents: Vec::new(),
            descriptors: [descriptors, own_descriptors],
        }
    }

    /// Takes up the files of the last run. A bookmark that no group has any more stays stored, for the case that its
    /// group comes back.
    pub fn resume(&mut self, places: BTreeMap<Key, Place>) {
        let mut newest = HashMap::new();
        for (key, place) in places {
            self.next_key = key + 1;
            let Some(group) = self.settings.group_of(Path::new(&place.log)) else { continue };
            // A crash may have kept a bookmark that was being replaced.
            if let Some(replaced) = newest.insert(place.id, key) {
                self.forget(replaced);
            }
            self.insert(key, place, group, Whereabouts::Unknown);
        }
    }

    fn insert(&mut self, key: Key, place: Place, group: usize, whereabouts: Whereabouts) {
        self.by_inode.add(place.id.inode, key);
        self.by_series.add(series_of(place.log.as_ref()), key);
        let len = place.position.offset;
        let followed = Followed {
            modified_ms: place.modified_ms,
            place,
            group,
            whereabouts,
            handle: None,
            len,
            whole_len: len,
            was_seen_whole: false,
            searched_len: len,
            changed: Instant::now(),
            is_truncated: false,
            archive: None,
            obstacle: None,
        };
        self.followed.insert(key, followed);
        self.mark_due(key);
    }

    /// Begins to follow a file.
    pub fn adopt(&mut self, path: &Path, stat: &Stat, log: &Path, group: usize, role: Role) -> Key {
        let key = self.next_key;
        self.next_key += 1;
        let place = Place {
            log: log.to_string_lossy().into_owned(),
            moved_to: None,
            id: stat.id,
            position: Position::default(),
            modified_ms: stat.modified_ms,
            begun_ms: self.env.now_ms(),
            role,
        };
        self.insert(key, place, group, Whereabouts::Unknown);
        self.file(key).len = stat.len;
        self.is_at(key, path);
        self.unsaved.insert(key);
        key
    }

    pub fn file(&mut self, key: Key) -> &mut Followed {
        self.followed.get_mut(&key).expect("only the keys of followed files are used")
    }

    /// Takes in a file's length and its time of change. Returns whether those have changed since the last look.
    pub fn look(&mut self, key: Key, stat: &Stat) -> bool {
        let file = self.followed.get_mut(&key).expect("only the keys of followed files are used");
        // A gzip file is finished, and `len` is that of its content.
        if file.place.role == Role::Archive || file.len == stat.len && file.modified_ms == stat.modified_ms {
            return false;
        }
        let had_unread_lines =
            file.place.role == Role::Log && file.len > file.searched_len.max(file.place.position.offset);
        if had_unread_lines && stat.len < file.len {
            self.shrunk.entry(key).or_insert(Shrinking { since: Instant::now(), modified_ms: file.modified_ms });
            self.needs_survey = true;
        }
        file.len = stat.len;
        file.modified_ms = stat.modified_ms;
        file.changed = Instant::now();
        true
    }

    /// The file that the last survey found at this path, unless it has been forgotten under another of its paths since.
    pub fn at_path(&self, path: &Path) -> Option<(Key, &Followed)> {
        let key = *self.by_path.get(path)?;
        Some((key, self.followed.get(&key)?))
    }

    /// The followed files with this inode, the oldest first.
    pub fn with_inode(&self, inode: u64) -> impl DoubleEndedIterator<Item = (Key, &Followed)> {
        self.by_inode.get(&inode).iter().map(|key| (*key, &self.followed[key]))
    }

    /// The followed files that have or had the lines of this log or of its numbered rotations, the oldest first.
    pub fn in_series_of(&self, log: &Path) -> impl Iterator<Item = (Key, &Followed)> {
        self.by_series.get(&series_of(log)).iter().map(|key| (*key, &self.followed[key]))
    }

    /// Lets a bookmark pass to another file.
    pub fn change_id(&mut self, key: Key, id: FileId) {
        let old = std::mem::replace(&mut self.file(key).place.id, id);
        self.by_inode.remove(&old.inode, key);
        self.by_inode.add(id.inode, key);
    }

    /// Makes a file the log of this path.
    pub fn change_log(&mut self, key: Key, log: &Path, group: usize) {
        let log = log.to_string_lossy().into_owned();
        let file = self.file(key);
        file.group = group;
        let old = std::mem::replace(&mut file.place.log, log.clone());
        self.by_series.remove(&series_of(old.as_ref()), key);
        self.by_series.add(series_of(log.as_ref()), key);
    }

    /// Notes the path at which a file has been found.
    pub fn is_at(&mut self, key: Key, path: &Path) {
        self.by_path.insert(path.to_owned(), key);
        let file = self.file(key);
        if file.path() == Some(path) {
            return;
        }
        file.whereabouts = Whereabouts::At(path.to_owned());
        let moved_to = Some(path.to_string_lossy().into_owned()).filter(|text| *text != file.place.log);
        if std::mem::replace(&mut file.place.moved_to, moved_to) != file.place.moved_to {
            self.unsaved.insert(key);
        }
        self.mark_due(key);
    }

    pub fn forget(&mut self, key: Key) -> Option<Followed> {
        self.due.remove(&key);
        self.shrunk.remove(&key);
        self.unsaved.insert(key);
        let file = self.followed.remove(&key)?;
        self.by_inode.remove(&file.place.id.inode, key);
        self.by_series.remove(&series_of(file.place.log.as_ref()), key);
        if let Some(path) = file.path().filter(|path| self.by_path.get(*path) == Some(&key)) {
            self.by_path.remove(path);
        }
        Some(file)
    }

    pub fn mark_due(&mut self, key: Key) {
        if self.followed.get(&key).is_some_and(|file| file.place.role != Role::Bystander) {
            let due = Due { caught_up: self.others_caught_up, goal: None, last_batch: self.batches };
            self.due.entry(key).or_insert(due);
        }
    }

    /// Lets the files that become due next start with this file's time. That is for a file whose unread lines will be
    /// found again by the next survey, in itself or in a successor.
    pub fn hand_on_progress(&mut self, key: Key) {
        if let Some(due) = self.due.get(&key) {
            self.others_caught_up = self.others_caught_up.min(due.caught_up);
        }
    }

    /// Opens a followed file, unless it is open. `None` if it is no longer at its path, which the next survey sorts out.
    pub fn open(&mut self, key: Key) -> io::Result<Option<&mut Handle>> {
        let file = self.followed.get_mut(&key).expect("only the keys of followed files are used");
        if file.handle.is_none()
            && let Some(path) = file.path()
        {
            let opened = match file.place.role {
                Role::Archive => Archive::open(&self.files, path).map(|archive| Box::new(archive) as Box<dyn OpenFile>),
                Role::Log | Role::Bystander => self.files.open(path),
            };
            match opened {
                Ok(opened) if file.is_same_file(path, &opened.stat()?) => {
                    let [shared, own] = self.descriptors.clone().map(|permits| permits.try_acquire_owned().ok());
                    let permits = shared.zip(own).map(Into::into);
                    file.handle = Some(Handle { file: opened, synced_len: 0, permits });
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.needs_survey = true,
            }
        }
        Ok(file.handle.as_mut())
    }

    /// Reports lines that were in a file, and that nobody can read any more.
    pub fn lines_are_lost(&mut self, text: String) {
        tracing::error!(source = self.source, "{text}");
        self.incidents.retain(|incident| incident.at.elapsed() < LATELY);
        self.incidents.truncate(100);
        self.incidents.insert(0, Incident { text, at: Instant::now() });
    }

    pub fn reading(&self) -> Reading {
        let logs = || self.followed.values().filter(|file| file.place.role != Role::Bystander && file.path().is_some());
        let unread = |file: &Followed| file.len.saturating_sub(file.place.position.offset);
        let readable = self.followed.values().filter(|file| !file.is_out_of_reach());
        let unfinished = readable.filter(|file| file.searched_len > file.place.position.offset);
        let unread_in_logs: u64 = self.due.keys().filter_map(|key| self.followed.get(key)).map(unread).sum();
        let unread_in_suspects: u64 = self.suspects.values().map(|suspect| suspect.len).sum();
        let mut reading = Reading {
            what: self.settings.to_string(),
            files: Some(logs().count() as u64),
            unread_bytes: unread_in_logs + unread_in_suspects,
            files_with_unfinished_lines: unfinished
                .take(NAMED_PROBLEMS)
                .map(|file| file.place.last_path().display().to_string())
                .collect(),
            ..Reading::default()
        };
        let recent = self.incidents.iter().filter(|incident| incident.at.elapsed() < LATELY);
        let lost = recent.map(|incident| Problem::new(ProblemKind::LinesLost, incident.text.clone()));
        let set_aside = logs().filter_map(|file| {
            let why = file.obstacle.as_ref()?;
            Some(Problem::new(ProblemKind::FileSetAside, format!("{} {why}", file.place.last_path().display())))
        });
        reading.set_problems(self.survey_problems.iter().cloned().chain(lost).chain(set_aside));
        reading
    }

    /// The content for Flume's position file.
    pub fn positions(&self) -> Vec<u8> {
        let logs = self.followed.values().filter(|file| file.place.role == Role::Log);
        let entries = logs.filter(|file| !matches!(file.whereabouts, Whereabouts::Missing { .. })).map(|file| Entry {
            inode: file.place.id.inode,
            pos: file.place.position.offset,
            file: file.place.last_path().to_string_lossy().into_owned(),
        });
        PositionFile::render(entries.chain(self.waiting_entries().cloned()).collect())
    }

    /// The inherited positions of the groups that have not been looked at yet.
    pub fn waiting_entries(&self) -> impl Iterator<Item = &Entry> {
        let waits = |entry: &&Entry| {
            self.settings.group_of(Path::new(&entry.file)).is_some_and(|group| self.followed_since_ms[group].is_none())
        };
        self.inherited.iter().flat_map(|file| &file.entries).filter(waits)
    }
}
