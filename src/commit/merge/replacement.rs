//! The author's side of a replacement: it writes the new files, gives them their names, and proposes the commit.
//!
//! Only the author ever commits. Whoever else finds the replacement abandons it, or finishes it if it is committed.

use std::collections::BTreeMap;

use super::draft::{Draft, NewFile};
use super::room::Room;
use super::settling::{Decision, OldFile, PLAN_VERSION, Plan, Record, Site, name_when_old, sites_in};
use super::worker::Worker;
use crate::base::env::Env;
use crate::base::limits::WRITEBACK;
use crate::base::path::{join_path, split_path};
use crate::commit::fate::Fate;
use crate::commit::writeback;
use crate::format::join::inspect;
use crate::store::{self, Stat, Store, Writes};

/// How often a new replacement ends those of others, before it gives up itself.
const RIVALS: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum ReplacementError {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("another collector or command has taken the directory over")]
    TakenOver,
    #[error("someone has changed or removed {0} meanwhile")]
    Changed(String),
    #[error("the new file {name} does not read back as it was written: {why}. Check the store")]
    NotReadBack { name: String, why: String },
    #[error("{name} could be read once, and not again: {error}")]
    Unsteady { name: String, error: std::io::Error },
}

type Result<T> = std::result::Result<T, ReplacementError>;

/// Why replacements are not safe in this directory's store. `None` if they are.
///
/// On a file system, the trial is made in the folder of a replacement that is never begun. So whatever a kill leaves of
/// it is rubbish, which the next replacement deletes.
pub async fn why_unsafe(env: &Env, store: &Store, directory: &str) -> store::Result<Option<&'static str>> {
    if let Writes::Objects(_) = store.writes() {
        return store.why_two_can_create(directory).await;
    }
    let site = Site::new(directory, &*env.machine);
    // The file's creation makes the folder.
    store.touch(&site.inside("trial")).await?;
    let why = store.why_two_can_create(&site.folder()).await;
    site.clean_up(store).await?;
    why
}

/// After [`Self::begin`], whatever has happened, its [`Site`] must be settled.
pub struct Replacement<'a> {
    pub(super) env: &'a Env,
    pub(super) store: &'a Store,
    pub(super) room: &'a Room,
    pub site: Site,
    drafts: usize,
}

impl<'a> Replacement<'a> {
    pub fn new(env: &'a Env, store: &'a Store, room: &'a Room, directory: &str) -> Self {
        Self { env, store, room, site: Site::new(directory, &*env.machine), drafts: 0 }
    }

    /// Returns the directory's listing, from a moment at which no other replacement was there.
    ///
    /// Each replacement shows itself first and looks for others then. So of two, at least one ends the other.
    pub async fn begin(&self) -> Result<Vec<Stat>> {
        self.store.touch(&self.site.begun()).await?;
        for _ in 0..RIVALS {
            let listing = self.store.list(&self.site.directory).await?;
            let mut others = sites_in(&self.site.directory, &listing);
            others.remove(&self.site);
            if others.is_empty() {
                return Ok(listing);
            }
            for other in others {
                other.settle(self.store, &*self.env.machine).await?;
            }
        }
        Err(ReplacementError::TakenOver)
    }

    /// The index of the next draft.
    pub fn next_index(&self) -> usize {
        self.drafts
    }

    /// `name` must come from [`super::names::of_new_file`].
    pub async fn draft(&mut self, name: &str) -> store::Result<Draft> {
        self.draft_of(join_path(&self.site.directory, name)).await
    }

    async fn draft_of(&mut self, final_path: String) -> store::Result<Draft> {
        let path = self.site.inside(&format!("new/{}", self.drafts));
        self.drafts += 1;
        Draft::create(self.store, path, final_path, self.env.sizes.part).await
    }

    /// After a success the old files are as good as gone. After an error, either decision may hold.
    pub async fn commit(
        &mut self,
        old: Vec<OldFile>,
        mut new: Vec<NewFile>,
        keeps_old: bool,
        record: Option<Record>,
    ) -> Result<()> {
        let names = new.iter().map(|file| split_path(&file.final_path).1.to_owned()).collect();
        let plan = Plan { version: PLAN_VERSION, old, new: names, keeps_old, record };
        match self.store.writes() {
            Writes::Files(_) => self.store.touch(&self.site.inside("old/.keep")).await?,
            Writes::Objects(_) if keeps_old => new.extend(self.copy_old_objects(&plan.old).await?),
            Writes::Objects(_) => {}
        }
        let json = serde_json::to_vec(&plan).expect("a plan has only text and numbers");
        self.store.create_once(&self.site.inside("plan"), json.into(), 0).await?;
        if new.iter().any(|file| !file.is_synced) {
            tokio::time::sleep(WRITEBACK).await;
            self.site.plan(self.store).await?;
        }
        // A draft that is a file is read back while it is hidden, so that readers see both copies only for a moment.
        for file in new.iter().filter(|file| file.upload.is_none()) {
            self.read_back(file, &file.draft_path).await?;
        }

        // Whoever abandons after this look finds the plan and all drafts.
        if self.site.decision(self.store).await?.is_some() || !self.site.is_begun(self.store).await? {
            return Err(ReplacementError::TakenOver);
        }
        for file in &new {
            self.give_name(file).await?;
        }
        self.ensure_all_are_there(&plan.old, &new).await?;
        match self.site.decide(self.store, &*self.env.machine, Decision::Commit).await? {
            Some(Decision::Commit) => Ok(()),
            Some(Decision::Abandon) | None => Err(ReplacementError::TakenOver),
        }
    }

    async fn copy_old_objects(&mut self, old: &[OldFile]) -> store::Result<Vec<NewFile>> {
        let mut copies = Vec::new();
        for OldFile { name, bytes, .. } in old {
            let mut draft = self.draft_of(join_path(&self.site.kept(), &name_when_old(name))).await?;
            draft.copy(self.store, &join_path(&self.site.directory, name), *bytes).await?;
            copies.push(draft.close(None).await?);
        }
        Ok(copies)
    }

    async fn give_name(&self, file: &NewFile) -> Result<()> {
        match (self.store.writes(), &file.upload) {
            (Writes::Objects(objects), Some(upload)) => {
                objects.complete(&file.final_path, &upload.id, &upload.parts).await?;
                self.read_back(file, &file.final_path).await
            }
            _ => Ok(self.store.files()?.rename(&file.draft_path, &file.final_path, false).await?),
        }
    }

    async fn read_back(&self, file: &NewFile, path: &str) -> Result<()> {
        let name = split_path(&file.final_path).1.to_owned();
        let why = match file.records {
            None => match writeback::read_back(self.store, path, file.bytes).await? {
                Fate::Kept => return Ok(()),
                Fate::Lost { why } => why,
            },
            Some(records) => {
                let worker = Worker::start(self.env, self.store, self.room)?;
                let input = worker.input(path, file.bytes);
                let own_name = name.clone();
                match worker.run(None, move |_| inspect(&own_name, &input)).await? {
                    Ok(found) if found.records == records => return Ok(()),
                    Ok(found) => format!("it has {} records, and not {records}", found.records),
                    Err(error) => error.to_string(),
                }
            }
        };
        Err(ReplacementError::NotReadBack { name, why })
    }

    async fn ensure_all_are_there(&self, old: &[OldFile], new: &[NewFile]) -> Result<()> {
        let listing = self.store.list(&self.site.directory).await?;
        let present: BTreeMap<_, _> = listing.iter().map(|entry| (split_path(&entry.path).1, entry)).collect();
        for OldFile { name, bytes, modified_ms, .. } in old {
            if !present.get(&**name).is_some_and(|entry| entry.len == *bytes && entry.modified_ms == *modified_ms) {
                return Err(ReplacementError::Changed(name.clone()));
            }
        }
        for file in new {
            let (directory, name) = split_path(&file.final_path);
            if directory == self.site.directory && present.get(name).is_none_or(|entry| entry.len != file.bytes) {
                return Err(ReplacementError::Changed(name.to_owned()));
            }
        }
        Ok(())
    }
}
