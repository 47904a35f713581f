//! The counts that collectors publish, in files that never change: a folder for each period, in the state directory.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::max_rejects::{MaxRejects, TooManyRejects};
use super::state_dir::to_json;
use crate::base::limits::MIB;
use crate::base::path::{join_path, split_path};
use crate::commit::merge::Record;
use crate::journal::rejects::counts::{self, RejectCount};
use crate::journal::{Counts, Fact, JournalId};
use crate::store::{Error, Kind, Result, Store};

const VERSION: u32 = 1;
pub const ENDING: &str = ".counts";
const MAX_BYTES: usize = 128 * MIB;

/// Stored as JSON; `docs/maintainers/formats.md` describes it.
#[derive(Serialize, Deserialize)]
pub struct Published {
    version: u32,
    files: Vec<PublishedFile>,
    silent_senders: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rejects: Vec<PublishedRejects>,
    /// The directories that an operator lets be marked with any number of rejects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    accepted: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    replacements: Vec<Replaced>,
    /// The directories in which no collector may begin a merge any more.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    merged: Vec<String>,
    /// Directories that are the fleet's own, although it may have counted no file in them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    adopted: Vec<String>,
    /// The expired directories that were complete when their removal began.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    removed: Vec<String>,
    /// What the collector that has written these files takes its events from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    feeds: BTreeSet<Feed>,
}

/// An origin of events. A replay brings back only those of the topics that it reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feed {
    Senders,
    Topic(String),
    Pattern(String),
}

impl std::fmt::Display for Feed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Senders => out.write_str("senders"),
            Self::Topic(name) => write!(out, "topic {name}"),
            Self::Pattern(pattern) => write!(out, "the topics {pattern}"),
        }
    }
}

/// What a merge or a replay has done. Its new files are among the published ones.
#[derive(Clone, Serialize, Deserialize)]
pub struct Replaced {
    pub directory: String,
    pub old: Vec<FileKey>,
    pub new_files: usize,
    /// The names of the small files that a merge has had to leave alone.
    pub left_alone: Vec<String>,
    pub is_replay: bool,
}

#[derive(Serialize, Deserialize)]
struct PublishedFile {
    directory: String,
    name: String,
    events: u64,
    bytes: u64,
    late: bool,
    /// Set for a merged file, which can hold both events in time and late ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    late_events: Option<u64>,
    earliest: Option<i64>,
    latest: Option<i64>,
    senders: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
struct PublishedRejects {
    /// The journal and the serial number.
    id: String,
    directory: Option<String>,
    #[serde(flatten)]
    count: RejectCount,
}

impl Default for Published {
    fn default() -> Self {
        Self {
            version: VERSION,
            files: Vec::new(),
            silent_senders: BTreeSet::new(),
            rejects: Vec::new(),
            accepted: Vec::new(),
            replacements: Vec::new(),
            merged: Vec::new(),
            adopted: Vec::new(),
            removed: Vec::new(),
            feeds: BTreeSet::new(),
        }
    }
}

impl FromIterator<Fact> for Published {
    fn from_iter<I: IntoIterator<Item = Fact>>(facts: I) -> Self {
        let mut all = Self::default();
        for fact in facts {
            match fact {
                Fact::Silent(names) => all.silent_senders.extend(names),
                Fact::File(file) => all.files.push(PublishedFile {
                    directory: file.directory,
                    name: file.name,
                    events: file.events,
                    bytes: file.bytes,
                    late: file.late,
                    late_events: None,
                    earliest: file.counts.earliest_ms,
                    latest: file.counts.latest_ms,
                    senders: file.counts.senders,
                }),
            }
        }
        all
    }
}

impl Published {
    pub fn of_rejects(journal: JournalId, entries: &[counts::Unpublished]) -> Self {
        let published = |entry: &counts::Unpublished| PublishedRejects {
            id: format!("{journal}-{}", entry.serial),
            directory: entry.place.directory.clone(),
            count: entry.count,
        };
        Self { rejects: entries.iter().map(published).collect(), ..Self::default() }
    }

    /// Of files that have been counted by reading them, so their times and senders are not known.
    pub fn of_files_read(directory: &str, events: BTreeMap<FileKey, u64>) -> Self {
        let published = |(FileKey { name, bytes }, events)| PublishedFile {
            directory: directory.to_owned(),
            name,
            events,
            bytes,
            late: false,
            late_events: None,
            earliest: None,
            latest: None,
            senders: BTreeMap::new(),
        };
        Self { files: events.into_iter().map(published).collect(), ..Self::default() }
    }

    pub fn accepting_rejects_of(directory: &str) -> Self {
        Self { accepted: vec![directory.to_owned()], ..Self::default() }
    }

    pub fn of_replacement(replaced: Replaced, new: BTreeMap<FileKey, FileCounts>) -> Self {
        let published = |(FileKey { name, bytes }, file): (FileKey, FileCounts)| PublishedFile {
            directory: replaced.directory.clone(),
            name,
            events: file.events,
            bytes,
            late: false,
            late_events: Some(file.late_events),
            earliest: file.counts.earliest_ms,
            latest: file.counts.latest_ms,
            senders: file.counts.senders,
        };
        Self { files: new.into_iter().map(published).collect(), replacements: vec![replaced], ..Self::default() }
    }

    pub fn fed_by(self, feeds: BTreeSet<Feed>) -> Self {
        Self { feeds, ..self }
    }

    pub fn ending_merges_in(mut self, directory: &str) -> Self {
        self.merged.push(directory.to_owned());
        self
    }

    /// `directory` is `None` for the rejects whose directory is not known. `id` must be new.
    pub fn with_rejects(mut self, id: String, directory: Option<String>, count: RejectCount) -> Self {
        self.rejects.push(PublishedRejects { id, directory, count });
        self
    }

    pub fn adopting(directories: Vec<String>) -> Self {
        Self { adopted: directories, ..Self::default() }
    }

    pub fn removing(directories: Vec<String>) -> Self {
        Self { removed: directories, ..Self::default() }
    }

    /// For a writer without a ledger, which any other may repeat.
    pub async fn publish(
        &self,
        store: &Store,
        state_dir: &str,
        period_end: i64,
        writer: &str,
        random: u64,
    ) -> Result<()> {
        let file = self.to_file(state_dir, period_end, writer);
        store.create_once(&file.path, file.json, random).await
    }

    /// `writer` and the content make the name, so no file gets another content.
    pub fn to_file(&self, state_dir: &str, period_end: i64, writer: &str) -> CountsFile {
        let json = to_json(self);
        let name = format!("{writer}-{:08x}{ENDING}", crc32fast::hash(&json));
        CountsFile { path: join_path(&folder(state_dir, period_end), &name), json }
    }
}

pub struct CountsFile {
    pub path: String,
    pub json: bytes::Bytes,
}

impl From<CountsFile> for Record {
    fn from(CountsFile { path, json }: CountsFile) -> Self {
        Self { path, content: String::from_utf8_lossy(&json).into_owned() }
    }
}

/// The folder that holds those of all periods.
pub fn root(state_dir: &str) -> String {
    join_path(state_dir, "counts")
}

pub fn folder(state_dir: &str, period_end: i64) -> String {
    join_path(&root(state_dir), &period_end.to_string())
}

/// The ends of the periods that have counts, oldest first.
pub async fn periods(store: &Store, state_dir: &str) -> Result<BTreeSet<i64>> {
    let listing = store.list_or_empty(&root(state_dir)).await?;
    Ok(listing.iter().filter_map(|entry| split_path(&entry.path).1.parse().ok()).collect())
}

/// What all collectors have published of one period.
pub struct PeriodCounts {
    pub period_end: i64,
    pub directories: BTreeMap<String, DirectoryCounts>,
    pub silent_senders: BTreeSet<String>,
    /// The period's rejects whose directory is not known.
    pub(super) other_rejects: RejectsById,
    /// The names of the files that have been read.
    read: BTreeSet<String>,
}

pub type RejectsById = BTreeMap<String, RejectCount>;

/// Notes a count that may be known already. It only grows, so the higher one is the later one.
pub fn note_rejects(all: &mut RejectsById, id: String, count: RejectCount) {
    let known = all.entry(id).or_default();
    known.rejected = known.rejected.max(count.rejected);
    known.retried = known.retried.max(count.retried);
}

pub fn all_rejects(all: &RejectsById) -> RejectCount {
    let mut total = RejectCount::default();
    for count in all.values() {
        total.add(*count);
    }
    total
}

#[derive(Clone, Default)]
pub struct DirectoryCounts {
    /// With those that have been replaced.
    pub files: BTreeMap<FileKey, FileCounts>,
    pub replaced: BTreeSet<FileKey>,
    pub rejects: RejectsById,
    accepts_rejects: bool,
    /// No collector may begin a merge there any more.
    pub is_merged: bool,
    /// How many fewer files merges have left than they have found.
    pub saved_files: usize,
    pub left_alone: BTreeSet<String>,
    pub is_being_removed: bool,
    /// Whether the fleet has written or adopted it. A merge alone does not make it so, and retention removes no other.
    pub is_own: bool,
    pub feeds: BTreeSet<Feed>,
}

impl DirectoryCounts {
    /// The files that should be there.
    pub fn standing(&self) -> impl Iterator<Item = (&FileKey, &FileCounts)> {
        self.files.iter().filter(|(key, _)| !self.replaced.contains(key))
    }
}

/// A count holds for a file only while that has this length.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileKey {
    pub name: String,
    pub bytes: u64,
}

#[derive(Clone, Default)]
pub struct FileCounts {
    pub events: u64,
    /// Whether a collector has written it as a file of late events.
    pub late: bool,
    pub late_events: u64,
    pub counts: Counts,
}

impl PeriodCounts {
    pub fn new(period_end: i64) -> Self {
        Self {
            period_end,
            directories: BTreeMap::new(),
            silent_senders: BTreeSet::new(),
            other_rejects: RejectsById::new(),
            read: BTreeSet::new(),
        }
    }

    /// Reads what has been published of a period. What it knows of that period is not read again.
    pub async fn turn_to(&mut self, period_end: i64, store: &Store, state_dir: &str) -> Result<()> {
        if self.period_end != period_end {
            *self = Self::new(period_end);
        }
        self.update(store, state_dir).await
    }

    /// Reads what has been published since the last call.
    pub async fn update(&mut self, store: &Store, state_dir: &str) -> Result<()> {
        let folder = folder(state_dir, self.period_end);
        for file in &store.list_or_empty(&folder).await? {
            let name = split_path(&file.path).1;
            if name.ends_with(ENDING) && !self.read.contains(name) {
                let path = join_path(&folder, name);
                let parsed = serde_json::from_slice::<Published>(&store.read_whole(&path, MAX_BYTES).await?)
                    .ok()
                    .filter(|parsed| parsed.version == VERSION);
                let unreadable = || {
                    Error::refused(
                        Kind::Directory,
                        format!(
                            "{path} is damaged, or of a later release. Move it away, and its files are listed as not counted"
                        ),
                    )
                };
                self.add(parsed.ok_or_else(unreadable)?);
                self.read.insert(name.to_owned());
            }
        }
        Ok(())
    }

    /// After a crash something may be published twice, and it counts once. The order of the files does not matter.
    fn add(&mut self, published: Published) {
        self.silent_senders.extend(published.silent_senders);
        let is_of_merge = published.replacements.iter().any(|replaced| !replaced.is_replay);
        for PublishedFile { directory, name, events, bytes, late, late_events, earliest, latest, senders } in
            published.files
        {
            let known = self.directories.entry(directory).or_default();
            known.is_own |= !is_of_merge;
            known.feeds.extend(published.feeds.iter().cloned());
            let files = &mut known.files;
            let late_events = late_events.unwrap_or(if late { events } else { 0 });
            let counts = Counts { earliest_ms: earliest, latest_ms: latest, senders };
            let new = FileCounts { events, late, late_events, counts };
            // A collector's count has times, and beats one that `mark --again` has made by reading.
            let rank = |file: &FileCounts| (file.counts.earliest_ms.is_some(), file.late);
            let key = FileKey { name, bytes };
            if files.get(&key).is_none_or(|known| rank(known) < rank(&new)) {
                files.insert(key, new);
            }
        }
        for PublishedRejects { id, directory, count } in published.rejects {
            let all = match directory {
                Some(directory) => &mut self.own(directory).rejects,
                None => &mut self.other_rejects,
            };
            note_rejects(all, id, count);
        }
        for Replaced { directory, old, new_files, left_alone, is_replay } in published.replacements {
            let known = self.directories.entry(directory).or_default();
            known.saved_files += if is_replay { 0 } else { old.len().saturating_sub(new_files) };
            known.replaced.extend(old);
            known.left_alone.extend(left_alone);
        }
        for directory in published.merged {
            self.directories.entry(directory).or_default().is_merged = true;
        }
        for directory in published.adopted {
            self.own(directory);
        }
        for directory in published.removed {
            self.own(directory).is_being_removed = true;
        }
        for directory in published.accepted {
            self.directories.entry(directory).or_default().accepts_rejects = true;
        }
    }

    fn own(&mut self, directory: String) -> &mut DirectoryCounts {
        let known = self.directories.entry(directory).or_default();
        known.is_own = true;
        known
    }

    pub fn is_own(&self, directory: &str) -> bool {
        self.directories.get(directory).is_some_and(|known| known.is_own)
    }

    pub fn own_directories(&self) -> impl Iterator<Item = &String> {
        self.directories.iter().filter(|(_, known)| known.is_own).map(|(name, _)| name)
    }

    /// `None` asks for those whose directory is not known.
    pub fn rejects_of(&self, directory: Option<&str>) -> RejectCount {
        let all = match directory {
            Some(name) => self.directories.get(name).map(|directory| &directory.rejects),
            None => Some(&self.other_rejects),
        };
        all.map(all_rejects).unwrap_or_default()
    }

    pub fn has_file_in_time(&self, name: &str) -> bool {
        self.directories
            .get(name)
            .is_some_and(|directory| directory.files.values().any(|file| file.late_events < file.events))
    }

    pub fn accepts_rejects(&self, name: &str) -> bool {
        self.directories.get(name).is_some_and(|directory| directory.accepts_rejects)
    }

    pub fn too_many_rejects(&self, name: &str, limit: MaxRejects) -> Option<TooManyRejects> {
        let directory = self.directories.get(name).filter(|directory| !directory.accepts_rejects)?;
        let rejected = self.rejects_of(Some(name)).missing();
        let stored = directory.standing().map(|(_, file)| file.events).sum();
        (!limit.allows(rejected, stored)).then_some(TooManyRejects { rejected, stored })
    }
}
