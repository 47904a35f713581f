//! What a directory holds. It is a function of the published counts and of the files there, so every collector writes the
//! same bytes. Once the counts of a period have been deleted, the manifest that is there stands in for them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::counts::{DirectoryCounts, FileCounts, FileKey, PeriodCounts, RejectsById, all_rejects, note_rejects};
use super::settings::Marking;
use crate::base::limits::MIB;
use crate::base::path::{is_hidden, join_path, split_path};
use crate::commit::merge::{self, Site};
use crate::java::time::{self, Period};
use crate::journal::Counts;
use crate::store::{Kind, Result, Store};

pub const VERSION: u32 = 1;
pub const MAX_BYTES: usize = 256 * MIB;

/// `docs/reference/partitions.md` describes it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub revision: u64,
    pub period: ShownPeriod,
    /// These three, the times and the senders are of the files that are counted.
    pub events: u64,
    pub bytes: u64,
    pub late_events: u64,
    pub earliest_event: Option<String>,
    pub latest_event: Option<String>,
    /// Neither retried nor stored. Manifests of format 2 lack these two, and `gone_files`.
    #[serde(default)]
    pub rejected_events: u64,
    /// The same for the events of the period whose directory is not known.
    #[serde(default)]
    pub unplaced_rejected_events: u64,
    pub uncounted_files: usize,
    pub files: Vec<ListedFile>,
    #[serde(default)]
    pub gone_files: Vec<ListedFile>,
    pub senders: BTreeMap<String, u64>,
    pub silent_senders: BTreeSet<String>,
    /// What the two numbers of rejects are made of, so that a later retry can lower them without the published counts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    reject_counts: RejectsById,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    unplaced_reject_counts: RejectsById,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShownPeriod {
    pub start: String,
    pub end: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedFile {
    pub name: String,
    /// `None` if no collector has counted it.
    pub events: Option<u64>,
    pub bytes: u64,
    pub counted: bool,
}

impl Manifest {
    /// `None` for one that is damaged, or of a later release.
    pub fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(json).ok().filter(|manifest| manifest.version == VERSION)
    }

    /// What the manifest should say. `present` has the length of each file there, and `stored` is the manifest there.
    pub fn of(
        directory: &str,
        period: Period,
        all: &PeriodCounts,
        present: &BTreeMap<String, u64>,
        stored: Option<&Self>,
    ) -> Self {
        let own = known_of(directory, all, stored);
        let known = &own.files;
        let mut unplaced = all.other_rejects.clone();
        let mut silent_senders = all.silent_senders.clone();
        if let Some(stored) = stored {
            for (id, count) in &stored.unplaced_reject_counts {
                note_rejects(&mut unplaced, id.clone(), *count);
            }
            silent_senders.extend(stored.silent_senders.iter().cloned());
        }
        let mut files = Vec::new();
        let mut counts = Counts::default();
        let mut late_events = 0;
        for (name, &bytes) in present {
            let file = known.get(&FileKey { name: name.clone(), bytes });
            // An empty file holds no event. It may be from a create that timed out, and is then about to be deleted.
            if file.is_none() && (bytes == 0 || !is_visible(name)) {
                continue;
            }
            let events = file.map(|file| file.events);
            files.push(ListedFile { name: name.clone(), events, bytes, counted: file.is_some() });
            if let Some(file) = file {
                counts.add(&file.counts);
                late_events += file.late_events;
            }
        }
        let gone = own.standing().filter(|(key, _)| present.get(&key.name) != Some(&key.bytes));
        let gone = gone.map(|(FileKey { name, bytes }, file)| ListedFile {
            name: name.clone(),
            events: Some(file.events),
            bytes: *bytes,
            counted: true,
        });
        let gone_files: Vec<_> = gone.collect();
        Self {
            version: VERSION,
            revision: (1 + known.values().filter(|file| file.late).count() + gone_files.len()) as u64,
            period: ShownPeriod { start: time::show(period.start), end: time::show(period.end) },
            events: files.iter().filter_map(|file| file.events).sum(),
            bytes: files.iter().filter(|file| file.counted).map(|file| file.bytes).sum(),
            late_events,
            earliest_event: counts.earliest_ms.and_then(time::show_millis),
            latest_event: counts.latest_ms.and_then(time::show_millis),
            rejected_events: all_rejects(&own.rejects).missing(),
            unplaced_rejected_events: all_rejects(&unplaced).missing(),
            uncounted_files: files.iter().filter(|file| !file.counted).count(),
            files,
            gone_files,
            senders: counts.senders,
            silent_senders,
            reject_counts: own.rejects.clone(),
            unplaced_reject_counts: unplaced,
        }
    }

    /// Takes the revision that follows from the manifest that is there. Returns whether it must replace that.
    pub fn revise(&mut self, stored: Option<&[u8]>) -> bool {
        #[derive(Deserialize)]
        struct Revision {
            revision: u64,
        }
        let Some(Revision { revision }) = stored.and_then(|json| serde_json::from_slice(json).ok()) else {
            return true;
        };
        self.revision = self.revision.max(revision);
        let differs = stored != Some(&self.to_json());
        if differs {
            self.revision = self.revision.max(revision.saturating_add(1));
        }
        differs
    }

    /// `None` if some files are not counted.
    pub fn all_events(&self) -> Option<u64> {
        (self.uncounted_files == 0).then_some(self.events)
    }

    pub fn to_json(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec_pretty(self).expect("a manifest has only text and numbers");
        json.push(b'\n');
        json
    }
}

/// What is known of a directory: its published counts, and what only its stored manifest still says.
///
/// A manifest has times, senders and late events only for all files together. What the published files do not account for
/// is put down to the first of the others, so the sums stay right.
pub fn known_of(directory: &str, all: &PeriodCounts, stored: Option<&Manifest>) -> DirectoryCounts {
    let mut known = all.directories.get(directory).cloned().unwrap_or_default();
    let Some(stored) = stored else { return known };
    for (id, count) in &stored.reject_counts {
        note_rejects(&mut known.rejects, id.clone(), *count);
    }
    let ms =
        |time: &Option<String>| Some(chrono::DateTime::parse_from_rfc3339(time.as_ref()?).ok()?.timestamp_millis());
    let counts = Counts {
        earliest_ms: ms(&stored.earliest_event),
        latest_ms: ms(&stored.latest_event),
        senders: stored.senders.clone(),
    };
    let mut rest = FileCounts { late_events: stored.late_events, counts, ..FileCounts::default() };
    let key = |file: &ListedFile| FileKey { name: file.name.clone(), bytes: file.bytes };
    for published in stored.files.iter().filter_map(|file| known.files.get(&key(file))) {
        rest.late_events = rest.late_events.saturating_sub(published.late_events);
        for (sender, events) in &published.counts.senders {
            rest.counts.senders.entry(sender.clone()).and_modify(|left| *left = left.saturating_sub(*events));
        }
    }
    rest.counts.senders.retain(|_, events| *events > 0);
    for file in stored.files.iter().chain(&stored.gone_files) {
        if let Some(events) = file.events {
            known.files.entry(key(file)).or_insert_with(|| FileCounts { events, ..std::mem::take(&mut rest) });
        }
    }
    known
}

/// Whether Hive and Spark read a file of this name, which is relative to the directory.
pub fn is_visible(name: &str) -> bool {
    !name.split('/').any(is_hidden)
}

/// What a directory and its visible folders hold.
#[derive(Default)]
pub struct Content {
    /// The length of each file, by its name below the directory.
    pub files: BTreeMap<String, u64>,
    /// The merges and replays that are under way, or were interrupted.
    pub sites: BTreeSet<Site>,
}

impl Content {
    pub fn without_markers(mut self, marking: &Marking) -> BTreeMap<String, u64> {
        for name in [&marking.marker, &marking.manifest].into_iter().flatten() {
            self.files.remove(name);
        }
        self.files
    }
}

pub async fn content_of(store: &Store, directory: &str) -> Result<Content> {
    let mut content = Content::default();
    let files = &mut content.files;
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        let path = if folder.is_empty() { directory.to_owned() } else { join_path(directory, &folder) };
        let listing = store.list_or_empty(&path).await?;
        content.sites.extend(merge::sites_in(&path, &listing));
        for entry in listing {
            let name = join_path(&folder, split_path(&entry.path).1);
            if !entry.is_dir {
                files.insert(name, entry.len);
            } else if is_visible(&name) {
                folders.push(name);
            }
        }
    }
    Ok(content)
}

/// The file that is there, if the sink has a manifest.
pub async fn read(store: &Store, marking: &Marking, directory: &str) -> Result<Option<Vec<u8>>> {
    let Some(name) = &marking.manifest else { return Ok(None) };
    match store.read_whole(&join_path(directory, name), MAX_BYTES).await {
        Err(error) if error.kind == Kind::Missing => Ok(None),
        found => Ok(Some(found?.into())),
    }
}

/// `None` also if the file there is no manifest.
pub async fn read_parsed(store: &Store, marking: &Marking, directory: &str) -> Result<Option<Manifest>> {
    Ok(read(store, marking, directory).await?.and_then(|json| Manifest::parse(&json)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_the_files_that_nobody_has_counted_only_visible_ones_with_content_are_listed() {
        let present =
            [("Flume.1", 5), ("Late.2.7f3a9c01.tmp", 0), ("_hidden", 5)].map(|(name, bytes)| (name.to_owned(), bytes));
        let manifest = Manifest::of("/d", Period { start: 0, end: 1 }, &PeriodCounts::new(1), &present.into(), None);
        assert_eq!((manifest.files.len(), &*manifest.files[0].name, manifest.all_events()), (1, "Flume.1", None));
    }
}
