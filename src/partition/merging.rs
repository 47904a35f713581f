//! Merges the small files of one directory, and keeps their counts. A collector and `millpond merge` share it.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::Mutex;

use super::actions::{DirectoryActions, Error};
use super::counts::{DirectoryCounts, FileCounts, FileKey, PeriodCounts, Published, Replaced};
use super::manifest;
use crate::base::env::Env;
use crate::base::limits::FILES_IN_A_MERGE;
use crate::base::path::{join_path, split_path};
use crate::commit::merge::names::Name;
use crate::commit::merge::{self, Decision, Joined, LeftAlone, OldFile, Options, Output, Record, Replacement, Room};
use crate::store::{self, Stat, Store};

/// In the names of the files of counts that a merge publishes.
pub const WRITER: &str = "merge";

pub struct Merge<'a> {
    pub env: &'a Env,
    pub store: &'a Store,
    pub room: &'a Room,
    pub options: Options,
    pub directory: &'a str,
    pub actor: Actor<'a>,
    /// It is told the bytes of each file that has been read.
    pub progress: &'a (dyn Fn(u64) + Sync),
}

pub enum Actor<'a> {
    /// It merges only files that are counted, as their writers are done with those. And it merges only before the marker.
    Collector(Books<'a>),
    /// It merges the files that it has found to be finished, by their names below the directory. A path without markers
    /// has no books.
    Command { finished: &'a BTreeSet<String>, books: Option<Books<'a>> },
}

/// The place where the counts of a directory are kept.
pub struct Books<'a> {
    pub actions: &'a DirectoryActions<'a>,
    pub counts: &'a Mutex<PeriodCounts>,
}

#[derive(Default)]
pub struct Outcome {
    pub old_files: usize,
    pub new_files: usize,
    pub bytes: u64,
    /// The names are below the directory.
    pub left_alone: Vec<LeftAlone>,
    /// Whether the counts say that no collector may begin another merge there.
    pub has_ended_merges: bool,
}

impl Outcome {
    pub fn add(&mut self, more: Self) {
        self.old_files += more.old_files;
        self.new_files += more.new_files;
        self.bytes += more.bytes;
        self.left_alone.extend(more.left_alone);
        self.has_ended_merges |= more.has_ended_merges;
    }
}

/// The files that are worth merging, by their folder below the directory. Each has another with its ending.
pub fn candidates<'a>(
    options: Options,
    files: impl Iterator<Item = (&'a String, u64)>,
) -> BTreeMap<&'a str, Vec<FileKey>> {
    let mut groups = BTreeMap::<[&str; 2], Vec<FileKey>>::new();
    for (path, bytes) in files.filter(|(path, bytes)| options.is_small(*bytes) && manifest::is_visible(path)) {
        let (folder, name) = split_path(path);
        if let Some(name) = Name::parse(name) {
            groups.entry([folder, name.ending]).or_default().push(FileKey { name: path.clone(), bytes });
        }
    }
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for ([folder, _], files) in groups.into_iter().filter(|(_, files)| files.len() > 1) {
        folders.entry(folder).or_default().extend(files);
    }
    folders
}

impl Books<'_> {
    /// `None` if neither the counts nor a manifest know the directory, so that there is nothing to keep right.
    async fn known(&self) -> store::Result<Option<DirectoryCounts>> {
        let DirectoryActions { store, marking, directory, period, .. } = self.actions;
        let stored = manifest::read_parsed(store, marking, directory).await?;
        let mut counts = self.counts.lock().await;
        counts.turn_to(period.end, store, &marking.state_dir).await?;
        let is_known = stored.is_some() || counts.directories.contains_key(*directory);
        Ok(is_known.then(|| manifest::known_of(directory, &counts, stored.as_ref())))
    }
}

impl Merge<'_> {
    fn books(&self) -> Option<&Books<'_>> {
        match &self.actor {
            Actor::Collector(books) => Some(books),
            Actor::Command { books, .. } => books.as_ref(),
        }
    }

    /// `folders` are the [`candidates`], as far as the actor knows them before it begins.
    pub async fn run(&self, folders: BTreeMap<&str, Vec<FileKey>>) -> Result<Outcome, Error> {
        let mut outcome = Outcome::default();
        let last = folders.keys().last().copied();
        for (folder, files) in folders {
            let _memory = self.room.enter(files.iter().map(|file| file.bytes).sum()).await;
            let merges = files.len().div_ceil(FILES_IN_A_MERGE);
            for (index, files) in files.chunks(files.len().div_ceil(merges)).enumerate() {
                self.merge(folder, files, Some(folder) == last && index + 1 == merges, &mut outcome).await?;
            }
        }
        Ok(outcome)
    }

    async fn merge(&self, folder: &str, files: &[FileKey], is_last: bool, outcome: &mut Outcome) -> Result<(), Error> {
        let path = if folder.is_empty() { self.directory.to_owned() } else { join_path(self.directory, folder) };
        let mut replacement = Replacement::new(self.env, self.store, self.room, &path);
        let result = self.write_and_commit(&mut replacement, folder, files, is_last).await;
        let settled = self.settle(&replacement).await;
        let done = result?;
        settled?;
        outcome.add(done);
        Ok(())
    }

    async fn settle(&self, Replacement { site, .. }: &Replacement<'_>) -> Result<(), Error> {
        let decision = site.carry_out(self.store, &*self.env.machine).await?;
        // While the site is there, the next run of the command knows that this is still to do.
        if let (Actor::Command { books: Some(books), .. }, Some(Decision::Commit)) = (&self.actor, decision) {
            books.actions.refresh().await?;
        }
        Ok(site.clean_up(self.store).await?)
    }

    async fn write_and_commit(
        &self,
        replacement: &mut Replacement<'_>,
        folder: &str,
        files: &[FileKey],
        is_last: bool,
    ) -> Result<Outcome, Error> {
        let listing = replacement.begin().await?;
        // Whoever marks the directory sees these counts first, and looks for merges then. So one of the two gives way.
        let known = match self.books() {
            Some(books) => books.known().await?,
            None => None,
        };
        let is_collector = matches!(self.actor, Actor::Collector(_));
        if is_collector && known.as_ref().is_none_or(|known| known.is_merged) {
            return Ok(Outcome { has_ended_merges: known.is_some(), ..Outcome::default() });
        }
        let mut inputs = self.inputs(&listing, folder, files, known.as_ref());
        let restricted = merge::without_restricted(replacement, &listing, &mut inputs).await?;
        let Joined { outputs, mut left_alone } = merge::join(replacement, inputs, self.options, self.progress).await?;
        left_alone.extend(restricted);
        for file in &mut left_alone {
            file.name = join_path(folder, &file.name);
        }
        let old: Vec<_> = outputs.iter().flat_map(|output| &output.inputs).map(|part| part.file.clone()).collect();
        let outcome = Outcome {
            old_files: old.len(),
            new_files: outputs.len(),
            bytes: old.iter().map(|file| file.bytes).sum(),
            left_alone,
            has_ended_merges: is_collector && is_last && !outputs.is_empty(),
        };
        if !outputs.is_empty() {
            let record = known.and_then(|known| self.record(&replacement.site.id, folder, &outputs, &known, &outcome));
            replacement.commit(old, outputs.into_iter().map(|output| output.file).collect(), false, record).await?;
        }
        Ok(outcome)
    }

    /// Those of `files` that are there now, and that this actor may take.
    fn inputs(
        &self,
        listing: &[Stat],
        folder: &str,
        files: &[FileKey],
        known: Option<&DirectoryCounts>,
    ) -> Vec<OldFile> {
        let wanted: BTreeSet<_> = files.iter().collect();
        let input = |entry: &Stat| {
            let name = split_path(&entry.path).1;
            let key = FileKey { name: join_path(folder, name), bytes: entry.len };
            let is_counted =
                known.is_some_and(|known| known.files.contains_key(&key) && !known.replaced.contains(&key));
            let is_finished = match &self.actor {
                Actor::Collector(_) => is_counted,
                Actor::Command { finished, .. } => finished.contains(&key.name),
            };
            let file = OldFile { name: name.to_owned(), bytes: entry.len, modified_ms: entry.modified_ms, is_counted };
            (is_finished && wanted.contains(&key)).then_some(file)
        };
        listing.iter().filter(|entry| !entry.is_dir).filter_map(input).collect()
    }

    fn record(
        &self,
        id: &str,
        folder: &str,
        outputs: &[Output],
        known: &DirectoryCounts,
        outcome: &Outcome,
    ) -> Option<Record> {
        let actions = self.books()?.actions;
        let key = |name: &str, bytes| FileKey { name: join_path(folder, name), bytes };
        let counts_of = |output: &Output| {
            let mut sum = FileCounts::default();
            for part in &output.inputs {
                match known.files.get(&key(&part.file.name, part.file.bytes)) {
                    Some(file) => {
                        sum.events += file.events;
                        sum.late_events += file.late_events;
                        sum.counts.add(&file.counts);
                    }
                    // Without line feeds, reading tells nothing of the events.
                    None if self.options.joins_open_ends => return None,
                    None => sum.events += part.records,
                }
            }
            Some((key(split_path(&output.file.final_path).1, output.file.bytes), sum))
        };
        let old = outputs.iter().flat_map(|output| &output.inputs).map(|part| key(&part.file.name, part.file.bytes));
        let replaced = Replaced {
            directory: self.directory.to_owned(),
            old: old.collect(),
            new_files: outputs.len(),
            left_alone: outcome.left_alone.iter().map(|file| file.name.clone()).collect(),
            is_replay: false,
        };
        let mut published = Published::of_replacement(replaced, outputs.iter().filter_map(counts_of).collect());
        if outcome.has_ended_merges {
            published = published.ending_merges_in(self.directory);
        }
        Some(published.to_file(&actions.marking.state_dir, actions.period.end, &format!("{WRITER}-{id}")).into())
    }
}
