//! What a collector says of itself for one path.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::java::time::Period;
use crate::journal::{Causes, Directory, Hold};

pub const VERSION: u32 = 2;
/// The version in the state files of formats 1 and 2.
const EARLIER_VERSION: u32 = 1;

/// Stored as JSON; `docs/maintainers/formats.md` describes it. Times are milliseconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CollectorState {
    /// 0 if the state cannot be understood.
    pub version: u32,
    pub name: String,
    pub journal: String,
    /// What `due` would be if the collector had served its senders all along.
    pub due_by_clock: Option<i64>,
    /// The periods that end by this time have waited out `partition.delay`.
    pub due: Option<i64>,
    /// No event has come lately for the periods that end by this.
    pub quiet_until: Option<i64>,
    /// How far the collector has read from Kafka, while later periods wait for records there.
    pub read_until: Option<i64>,
    pub ready: Option<i64>,
    pub watermark: Option<i64>,
    /// All that its sources had at this time is in files, in use or finished.
    pub routed_until: Option<i64>,
    /// Why the collector refuses events. The text completes the sentence "It takes no events".
    pub refusal: Option<String>,
    pub reads_kafka: bool,
    /// Whether it has a source that is not Kafka, so that a replay would miss events.
    pub has_senders: bool,
    /// A parked directory or a paused sink.
    pub obstacle: Option<String>,
    /// A random number for each writing of the state, in hexadecimal.
    pub token: Option<String>,
    /// Directories that show a local time up to this may be marked.
    pub marked_local: Option<i64>,
    /// A few of the senders that an overdue period waits for, and their number.
    pub awaited: Vec<String>,
    pub awaited_count: usize,
    pub by_directory: ByDirectory,
    /// Whether the collector has not published for several rounds.
    #[serde(skip)]
    pub silent: bool,
    /// It has been silent for so long that another acts in its place.
    #[serde(skip)]
    pub absent: bool,
    #[serde(skip)]
    pub retired: bool,
    #[serde(skip)]
    pub file: String,
    #[serde(skip)]
    pub published_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ByDirectory {
    /// Periods that end by this are complete on the collector, but for their held directories.
    pub closed: Option<i64>,
    /// From when on it asks for the markers of periods without events.
    pub since: Option<i64>,
    /// Of the collectors that are present, the one with the lowest acts. `None` while it is choosing one.
    pub ticket: Option<u64>,
    pub actions: Vec<String>,
    pub directories: BTreeMap<String, StoredDirectory>,
    /// The directories of closed periods in which it has a file in use: for late events, or as the directory is held.
    pub filling: BTreeSet<String>,
    /// Whether it has `partition.merge`.
    pub merges: bool,
    /// Its `partition.keep`, in seconds.
    pub keep: Option<u64>,
    /// It rejects the events of periods that end by this, and has none on its way to a file.
    pub expired: Option<i64>,
    /// The running replays that it has seen. It retries no reject while there is one.
    pub replays: BTreeSet<String>,
}

/// What format 1 has in place of [`ByDirectory`].
#[derive(Deserialize)]
struct Format1 {
    unmarked: BTreeMap<String, StoredPeriod>,
    by_directory: Option<serde::de::IgnoredAny>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredDirectory {
    #[serde(flatten)]
    pub period: StoredPeriod,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wanted: StoredCauses,
    #[serde(default, skip_serializing_if = "is_default")]
    pub done: StoredCauses,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold: Option<StoredHold>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unchecked_manifest: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredCauses {
    completion: bool,
    late: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredHold {
    /// The directory is held because of an obstacle on this collector.
    Obstructed,
    /// The directory is held until its rejects are retried or accepted.
    Rejects,
    Held,
    Released,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl StoredDirectory {
    /// `cause` is for a directory that is held, if this collector knows why.
    pub fn new(directory: &Directory, cause: Option<StoredHold>) -> Self {
        let [wanted, done] = [&directory.wanted, &directory.done]
            .map(|causes| StoredCauses { completion: causes.completion, late: causes.late.clone() });
        let hold = directory.hold.map(|hold| match hold {
            Hold::Held => cause.unwrap_or(StoredHold::Held),
            Hold::Released => StoredHold::Released,
        });
        Self { period: directory.period.into(), wanted, done, hold, unchecked_manifest: directory.unchecked_manifest }
    }

    pub fn get(&self) -> Directory {
        let [wanted, done] = [&self.wanted, &self.done]
            .map(|causes| Causes { completion: causes.completion, late: causes.late.clone() });
        let hold = self.hold.map(|hold| if hold == StoredHold::Released { Hold::Released } else { Hold::Held });
        Directory { period: self.period.into(), wanted, done, hold, unchecked_manifest: self.unchecked_manifest }
    }
}

impl CollectorState {
    /// It names no directory, so only what the watermark covers counts as closed.
    pub fn with_watermark(name: String, watermark: Option<i64>) -> Self {
        let by_directory = ByDirectory { closed: watermark, ..ByDirectory::default() };
        Self { version: VERSION, name, watermark, by_directory, ..Self::default() }
    }

    /// Reads the state of this release or of an earlier one.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let mut state: Self = serde_json::from_slice(json).ok()?;
        if state.version != EARLIER_VERSION {
            return state.is_current().then_some(state);
        }
        if let Format1 { unmarked, by_directory: None } = serde_json::from_slice(json).ok()? {
            state.by_directory.closed = state.watermark;
            for (name, period) in unmarked {
                let wanted = Causes { completion: true, ..Causes::default() };
                let directory = Directory { wanted, ..Directory::new(period.into()) };
                state.by_directory.directories.insert(name, StoredDirectory::new(&directory, None));
            }
        }
        Some(state)
    }

    /// Whether its collector follows the same protocol as this one.
    pub fn is_current(&self) -> bool {
        self.version == VERSION
    }

    pub fn is_understood(&self) -> bool {
        self.is_current() || self.version == EARLIER_VERSION
    }

    pub fn directories(&self) -> impl Iterator<Item = (&String, &StoredDirectory)> {
        self.by_directory.directories.iter()
    }

    /// The directories of closed periods for which this collector still wants an action.
    pub fn pending_directories(&self) -> impl Iterator<Item = &String> {
        let is_pending = |one: &StoredDirectory| Some(one.period.end) <= self.closed() && !one.get().wanted.is_empty();
        self.directories().filter(move |(_, one)| is_pending(one)).map(|(name, _)| name)
    }

    pub fn directory(&self, name: &str) -> Option<Directory> {
        Some(self.by_directory.directories.get(name)?.get())
    }

    pub fn closed(&self) -> Option<i64> {
        self.by_directory.closed
    }

    /// Whether it has a file in use in the directory, or an action is due there.
    pub fn is_busy_with(&self, directory: &str) -> bool {
        self.by_directory.directories.contains_key(directory) || self.by_directory.filling.contains(directory)
    }

    /// Whether it still asks for the marker or command of a directory in the period that ends then.
    pub fn awaits_action_in(&self, end: i64) -> bool {
        self.directories().any(|(_, one)| one.period.end == end && !is_default(&one.wanted))
    }

    /// A held directory of the period that ends then, and by preference one whose cause it knows.
    pub(super) fn held_in(&self, end: i64) -> Option<(&String, StoredHold)> {
        let held =
            self.directories().filter_map(|(name, one)| Some((name, one.hold.filter(|_| one.period.end == end)?)));
        held.filter(|(_, hold)| *hold != StoredHold::Released).min_by_key(|(_, hold)| *hold == StoredHold::Held)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredPeriod {
    pub start: i64,
    pub end: i64,
}

impl From<Period> for StoredPeriod {
    fn from(Period { start, end }: Period) -> Self {
        Self { start, end }
    }
}

impl From<StoredPeriod> for Period {
    fn from(StoredPeriod { start, end }: StoredPeriod) -> Self {
        Self { start, end }
    }
}
