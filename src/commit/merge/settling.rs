//! Takes a replacement to its end, from what the store says of it. Anyone may do that, at any time and more than once.
//!
//! A replacement has a random id, and keeps these in its directory:
//!
//! | Name | Meaning |
//! |---|---|
//! | `.millpond-merge-ID.begun` | It is made first, and deleted once the directory is right. Without it, the rest is rubbish |
//! | `.millpond-merge-ID/new/` | The drafts. A new file gets its name only from here, so deleting them stops the author |
//! | `.millpond-merge-ID/plan` | The old files. It is there before any new file has its name |
//! | `.millpond-merge-ID/decision` | It is created only if absent. An empty one abandons, and any other commits |
//! | `.millpond-merge-ID/old/` | On a file system, the old files are moved here |
//!
//! A call of a frozen or dead actor may take effect at any later time, and must then do no harm. A new file's name has the
//! id, and an object's name its journal's, so neither is used twice. On a file system a late file may get the name of an
//! old one. So an old file is never deleted by its name: it is renamed into `old/`, which fails if it has been there
//! before, and also once that folder has gone.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::draft::UploadNote;
use super::names;
use crate::base::env::Machine;
use crate::base::limits::{MERGE_CALLS_AT_ONCE, MERGE_PLAN, UPLOAD_SETTLES};
use crate::base::path::{join_path, split_path};
use crate::store::{Error, Files, Kind, Objects, Result, Stat, Store, Writes};

const START: &str = ".millpond-merge-";
const BEGUN: &str = ".begun";
/// The folder in which a replay keeps the old files.
const KEPT: &str = ".millpond-replaced-";
/// A list of objects that have been replaced before their collector may have seen them.
const TAKEN: &str = ".millpond-taken-";
pub const PLAN_VERSION: u32 = 1;

/// Stored as JSON; `docs/maintainers/formats.md` describes it.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub version: u32,
    pub old: Vec<OldFile>,
    /// The names of the new files.
    pub new: Vec<String>,
    /// Whether the old files are moved aside, and not deleted.
    pub keeps_old: bool,
    /// A small file that is published with the commit, to say what has changed.
    pub record: Option<Record>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OldFile {
    pub name: String,
    pub bytes: u64,
    pub modified_ms: i64,
    /// Whether a collector has published its count, and so is done with it.
    pub is_counted: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub path: String,
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Commit,
    Abandon,
}

/// The place of one replacement.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub directory: String,
    pub id: String,
}

/// The replacements of which a directory's listing shows anything.
pub fn sites_in(directory: &str, listing: &[Stat]) -> BTreeSet<Site> {
    let ids = listing.iter().filter_map(|entry| split_path(&entry.path).1.strip_prefix(START));
    let ids = ids.map(|rest| rest.trim_end_matches(BEGUN));
    let is_id = |id: &&str| id.len() == 16 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    ids.filter(is_id).map(|id| Site { directory: directory.to_owned(), id: id.to_owned() }).collect()
}

/// Whether an object that is missing has been replaced. Its writer must then not store its events again.
pub async fn was_taken(store: &Store, path: &str) -> Result<bool> {
    let (directory, name) = split_path(path);
    for entry in store.list_or_empty(directory).await? {
        let list = split_path(&entry.path).1;
        if list.starts_with(TAKEN) {
            let json = store.read_whole(&join_path(directory, list), MERGE_PLAN).await?;
            if serde_json::from_slice::<Vec<String>>(&json).is_ok_and(|names| names.iter().any(|own| own == name)) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The paths.
impl Site {
    pub(super) fn new(directory: &str, machine: &dyn Machine) -> Self {
        Self { directory: directory.to_owned(), id: format!("{:016x}", machine.random()) }
    }

    pub(super) fn begun(&self) -> String {
        join_path(&self.directory, &format!("{START}{}{BEGUN}", self.id))
    }

    pub(super) fn folder(&self) -> String {
        join_path(&self.directory, &format!("{START}{}", self.id))
    }

    pub(super) fn inside(&self, name: &str) -> String {
        join_path(&self.folder(), name)
    }

    /// The folder in which the old files stay, if they are kept.
    pub fn kept(&self) -> String {
        join_path(&self.directory, &format!("{KEPT}{}", self.id))
    }
}

/// A reader that looks for `*.parquet` at any depth must not find an old file.
pub(super) fn name_when_old(name: &str) -> String {
    Some(format!("{name}.old")).filter(|longer| longer.len() <= names::LONGEST).unwrap_or_else(|| name.to_owned())
}

/// The steps.
impl Site {
    /// Abandons the replacement unless it is committed, makes the directory right, and leaves nothing behind.
    pub async fn settle(&self, store: &Store, machine: &dyn Machine) -> Result<()> {
        self.carry_out(store, machine).await?;
        self.clean_up(store).await
    }

    /// The first half of [`Self::settle`]. `None` if someone else has ended the replacement.
    pub async fn carry_out(&self, store: &Store, machine: &dyn Machine) -> Result<Option<Decision>> {
        let decision = self.decide(store, machine, Decision::Abandon).await?;
        match decision {
            Some(Decision::Commit) => self.remove_old_files(store, machine).await?,
            Some(Decision::Abandon) => self.remove_new_files(store).await?,
            None => {}
        }
        Ok(decision)
    }

    /// The second half of [`Self::settle`].
    pub async fn clean_up(&self, store: &Store) -> Result<()> {
        store.delete(&self.begun()).await?;
        let Writes::Objects(objects) = store.writes() else { return store.delete_tree(&self.folder()).await };
        // The note of an upload that its author has only just begun must stay.
        self.abort_uploads(&objects).await?;
        store.delete(&self.inside("plan")).await?;
        store.delete(&self.inside("decision")).await
    }

    pub(super) async fn is_begun(&self, store: &Store) -> Result<bool> {
        exists(store, &self.begun()).await
    }

    /// The decision is told by its length, which survives a power loss even where a small file cannot be synced.
    pub(super) async fn decision(&self, store: &Store) -> Result<Option<Decision>> {
        let path = self.inside("decision");
        let Some(stat) = store.stat(&path).await? else { return Ok(None) };
        if let Writes::Files(files) = store.writes()
            && files.is_doubled(&path).await?
        {
            let message =
                format!("{path} exists twice, as a Router spreads its directory. Compare the files there by hand");
            return Err(Error::refused(Kind::Directory, message));
        }
        Ok(Some(if stat.len == 0 { Decision::Abandon } else { Decision::Commit }))
    }

    /// Proposes a decision, and returns the one that holds. `None` if the replacement has ended.
    pub(super) async fn decide(
        &self,
        store: &Store,
        machine: &dyn Machine,
        wish: Decision,
    ) -> Result<Option<Decision>> {
        let mut decision = self.decision(store).await?;
        if decision.is_none() && self.is_begun(store).await? {
            let content = if wish == Decision::Commit { "commit\n" } else { "" };
            store.create_once(&self.inside("decision"), content.into(), machine.random()).await?;
            decision = self.decision(store).await?;
        }
        // This look must come last. The true decision is deleted after the end, and anyone could then create another.
        match (self.is_begun(store).await?, decision) {
            (false, _) => Ok(None),
            (true, Some(decision)) => Ok(Some(decision)),
            (true, None) => Err(Error::refused(Kind::File, format!("someone has deleted {}", self.inside("decision")))),
        }
    }

    pub(super) async fn plan(&self, store: &Store) -> Result<Plan> {
        let path = self.inside("plan");
        let plan = serde_json::from_slice::<Plan>(&store.read_whole(&path, MERGE_PLAN).await?);
        let unreadable = || Error::refused(Kind::Directory, format!("{path} is damaged, or of a later release"));
        plan.ok().filter(|plan| plan.version == PLAN_VERSION).ok_or_else(unreadable)
    }

    async fn remove_old_files(&self, store: &Store, machine: &dyn Machine) -> Result<()> {
        let plan = self.plan(store).await?;
        if let Some(Record { path, content }) = &plan.record {
            store.create_once(path, content.clone().into(), machine.random()).await?;
        }
        match store.writes() {
            Writes::Files(files) => self.move_old_files(store, &files, &plan).await,
            Writes::Objects(_) => self.delete_old_objects(store, &plan).await,
        }
    }

    async fn move_old_files(&self, store: &Store, files: &Files, plan: &Plan) -> Result<()> {
        let old = self.inside("old");
        let rename = async |from: String, to: String| match files.rename(&from, &to, false).await {
            Err(error) if matches!(error.kind, Kind::Missing | Kind::Exists) => Ok(()),
            result => result,
        };
        let moves = plan
            .old
            .iter()
            .map(|file| rename(join_path(&self.directory, &file.name), join_path(&old, &name_when_old(&file.name))));
        all(moves.collect()).await?;
        if plan.keeps_old {
            return rename(old, self.kept()).await;
        }
        // A tree is not deleted in one step, and a late rename could slip into it.
        rename(old, self.inside("gone")).await?;
        store.delete_tree(&self.inside("gone")).await
    }

    /// Objects that are kept have been copied before the commit.
    async fn delete_old_objects(&self, store: &Store, plan: &Plan) -> Result<()> {
        let may_be_unseen = |file: &&OldFile| {
            !file.is_counted && names::Name::parse(&file.name).is_some_and(|name| name.has_journal_id)
        };
        let unseen: Vec<_> = plan.old.iter().filter(may_be_unseen).map(|file| &file.name).collect();
        if !unseen.is_empty() {
            let list = serde_json::to_vec(&unseen).expect("it has only text");
            store.create_once(&join_path(&self.directory, &format!("{TAKEN}{}", self.id)), list.into(), 0).await?;
        }
        let delete = async |path: String| store.delete(&path).await;
        all(plan.old.iter().map(|file| delete(join_path(&self.directory, &file.name))).collect()).await
    }

    async fn remove_new_files(&self, store: &Store) -> Result<()> {
        if !exists(store, &self.inside("plan")).await? {
            return Ok(());
        }
        if let Writes::Objects(objects) = store.writes() {
            self.abort_uploads(&objects).await?;
            // The server may still be working on a completion.
            tokio::time::sleep(UPLOAD_SETTLES).await;
        } else {
            store.delete_tree(&self.inside("new")).await?;
        }
        let tag = names::tag(&self.id);
        for entry in store.list_or_empty(&self.directory).await? {
            let name = split_path(&entry.path).1;
            if name.contains(&tag) {
                store.delete(&join_path(&self.directory, name)).await?;
            }
        }
        store.delete_tree(&self.kept()).await
    }

    async fn abort_uploads(&self, objects: &Objects) -> Result<()> {
        let store = objects.store();
        for note in store.list_or_empty(&self.inside("new")).await? {
            let path = join_path(&self.inside("new"), split_path(&note.path).1);
            let json = match store.read_whole(&path, MERGE_PLAN).await {
                Err(error) if error.kind == Kind::Missing => continue,
                json => json?,
            };
            if let Ok(UploadNote { path, id }) = serde_json::from_slice(&json) {
                objects.abort(&path, &id).await?;
            }
            store.delete(&path).await?;
        }
        Ok(())
    }
}

/// In an object store, only the store's own word counts as a no.
async fn exists(store: &Store, path: &str) -> Result<bool> {
    match store.writes() {
        Writes::Files(_) => Ok(store.stat(path).await?.is_some()),
        Writes::Objects(objects) => Ok(objects.find(path).await?.is_some()),
    }
}

async fn all(calls: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(calls).buffer_unordered(MERGE_CALLS_AT_ONCE).try_collect().await
}
