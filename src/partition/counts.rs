//! The counts that collectors publish, in files that never change: a folder for each period, in the state directory.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::journal::ledger::{Counts, Fact};
use crate::limits::MIB;
use crate::store::{Error, Kind, Result, Store, join_path, split_path};

const VERSION: u32 = 1;
const ENDING: &str = ".counts";
const MAX_BYTES: usize = 128 * MIB;

/// Stored as JSON; `docs/formats.md` describes it.
#[derive(Serialize, Deserialize)]
pub struct Published {
    version: u32,
    files: Vec<PublishedFile>,
    silent_senders: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct PublishedFile {
    directory: String,
    name: String,
    events: u64,
    bytes: u64,
    late: bool,
    earliest: Option<i64>,
    latest: Option<i64>,
    senders: BTreeMap<String, u64>,
}

impl FromIterator<Fact> for Published {
    fn from_iter<I: IntoIterator<Item = Fact>>(facts: I) -> Self {
        let mut all = Self { version: VERSION, files: Vec::new(), silent_senders: BTreeSet::new() };
        for fact in facts {
            match fact {
                Fact::Silent(names) => all.silent_senders.extend(names),
                Fact::File(file) => all.files.push(PublishedFile {
                    directory: file.directory,
                    name: file.name,
                    events: file.events,
                    bytes: file.bytes,
                    late: file.late,
                    earliest: file.counts.earliest_ms,
                    latest: file.counts.latest_ms,
                    senders: file.counts.senders,
                }),
            }
        }
        all
    }
}

fn folder(state_dir: &str, period_end: i64) -> String {
    join_path(state_dir, &format!("counts/{period_end}"))
}

/// `name` must be new, or have had the same content.
pub fn path(state_dir: &str, period_end: i64, name: &str) -> String {
    join_path(&folder(state_dir, period_end), &format!("{name}{ENDING}"))
}

/// What all collectors have published of one period.
pub struct PeriodCounts {
    pub period_end: i64,
    pub directories: BTreeMap<String, DirectoryCounts>,
    pub silent_senders: BTreeSet<String>,
    /// The names of the files that have been read.
    read: BTreeSet<String>,
}

#[derive(Default)]
pub struct DirectoryCounts {
    pub files: BTreeMap<String, FileCounts>,
    pub counts: Counts,
}

#[derive(Clone, Copy, PartialEq)]
pub struct FileCounts {
    pub events: u64,
    pub bytes: u64,
    pub late: bool,
}

impl PeriodCounts {
    pub fn new(period_end: i64) -> Self {
        Self { period_end, directories: BTreeMap::new(), silent_senders: BTreeSet::new(), read: BTreeSet::new() }
    }

    /// Reads what has been published since the last call.
    pub async fn update(&mut self, store: &(dyn Store + 'static), state_dir: &str) -> Result<()> {
        let folder = folder(state_dir, self.period_end);
        let listing = match store.list(&folder).await {
            Err(error) if error.kind == Kind::Missing => Vec::new(),
            listing => listing?,
        };
        for file in &listing {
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

    /// After a crash a file may be published twice, and it counts once.
    fn add(&mut self, published: Published) {
        self.silent_senders.extend(published.silent_senders);
        for PublishedFile { directory, name, events, bytes, late, earliest, latest, senders } in published.files {
            let directory = self.directories.entry(directory).or_default();
            if directory.files.insert(name, FileCounts { events, bytes, late }).is_none() {
                directory.counts.add(&Counts { earliest_ms: earliest, latest_ms: latest, senders });
            }
        }
    }
}
