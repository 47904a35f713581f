//! One directory of `millpond merge`: what it holds, and the merge itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::sync::Mutex;

use super::own_names::OwnNames;
use crate::base::env::Env;
use crate::commit::merge::names::Name;
use crate::commit::merge::{Room, Site, why_unsafe};
use crate::java::time::{self, Period};
use crate::partition::counts::PeriodCounts;
use crate::partition::merging::{Actor, Books, Merge, Outcome, candidates};
use crate::partition::{self, CollectorState, Verdict, manifest};
use crate::sink;
use crate::store::Store;
use crate::tools::directories;
use crate::tools::files::visible_directories;
use crate::tools::marked_path::MarkedPath;

/// One path, and what its collectors have published.
pub struct Path<'a> {
    pub sink: &'a sink::Settings,
    pub store: Arc<Store>,
    /// `None` if its directories are not announced.
    pub marked: Option<MarkedPath<'a>>,
    pub collectors: Vec<CollectorState>,
    /// One for each sink that has this path.
    pub namings: Vec<OwnNames<'a>>,
}

pub struct Directory<'a> {
    pub path: &'a Path<'a>,
    pub name: String,
    /// `None` if the sink's path has no whole date. Each of its folders then counts as a directory.
    pub period: Option<Period>,
}

/// What a directory holds, and what would become of it.
#[derive(Default)]
pub struct Survey {
    pub files: BTreeMap<String, u64>,
    pub interrupted: BTreeSet<Site>,
    /// Small files that some other program seems to have written.
    pub strangers: Vec<String>,
    /// Why it is left as it is.
    pub obstacle: Option<String>,
    pub size: Size,
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub files_before: u64,
    /// Files of different schemas or codecs stay apart, which only reading them shows.
    pub files_after: u64,
    pub small_bytes: u64,
}

impl<'a> Path<'a> {
    pub async fn directories(&'a self, root: &str) -> Result<Vec<Directory<'a>>> {
        let Some(start) = directories::start(self.sink, root) else { return Ok(Vec::new()) };
        if let Some(calendar) = self.sink.directory_calendar {
            let found = directories::find(&self.store, self.sink, calendar, start).await?;
            return Ok(found
                .into_iter()
                .map(|one| Directory { path: self, name: one.directory, period: Some(one.period) })
                .collect());
        }
        let mut names =
            Vec::from_iter(self.store.stat(start).await?.filter(|stat| stat.is_dir).map(|_| start.to_owned()));
        let mut walked = 0;
        // Without an escape, the path has no directory but its own.
        while walked < names.len() && !self.sink.directory.rest.to_string().is_empty() {
            names.extend(visible_directories(&self.store, &names[walked]).await?);
            walked += 1;
        }
        Ok(names.into_iter().map(|name| Directory { path: self, name, period: None }).collect())
    }

    fn members(&self) -> impl Iterator<Item = &CollectorState> {
        self.collectors.iter().filter(|one| !one.retired)
    }
}

impl Directory<'_> {
    pub fn url(&self) -> String {
        self.path.sink.store.url(&self.name)
    }

    /// Why the directory is not a past one.
    fn why_not_past(&self) -> Option<String> {
        let period = self.period?;
        let now_ms = chrono::Utc::now().timestamp_millis();
        let mut members = self.path.members().peekable();
        match partition::judge(period.end, now_ms, &self.path.collectors) {
            _ if period.end > now_ms => Some(format!("its period lasts until {}", time::show(period.end))),
            Verdict::Waiting(why) if members.peek().is_some() => Some(format!("its period still waits for {why}")),
            _ if members.any(|one| one.is_busy_with(&self.name)) => {
                Some("a collector is still busy with it".to_owned())
            }
            _ => None,
        }
    }

    pub async fn survey(&self) -> Result<Survey> {
        let Path { sink, store, .. } = self.path;
        if let Some(why) = self.why_not_past() {
            return Ok(Survey { obstacle: Some(why), ..Survey::default() });
        }
        let manifest::Content { mut files, sites } = manifest::content_of(store, &self.name).await?;
        let interrupted =
            sites.into_iter().filter(|site| self.period.is_some() || site.directory == self.name).collect();
        files.retain(|name, _| self.period.is_some() || !name.contains('/'));
        let in_use = match self.period {
            Some(_) if sink.naming.in_use_prefix.contains('/') => {
                directories::file_in_use(store, sink, &self.name).await?
            }
            _ => directories::first_in_use(store, sink, &self.name, files.keys()).await?,
        };
        let obstacle =
            in_use.map(|name| format!("{name} is in use. Wait for its writer, or finish it with `millpond recover`"));
        files.retain(|name, bytes| manifest::is_visible(name) && *bytes > 0);
        let strangers = self.take_strangers(&mut files).await?;
        Ok(Survey { size: self.size_of(&files), files, interrupted, strangers, obstacle })
    }

    /// Another program's file may look like text and have a time in its name, and still be spoiled by a merge.
    async fn take_strangers(&self, files: &mut BTreeMap<String, u64>) -> Result<Vec<String>> {
        let Path { sink, store, namings, .. } = self.path;
        let is_strange = |name: &String, bytes| sink.merge.is_small(bytes) && !namings.iter().any(|own| own.has(name));
        let mut strangers: BTreeSet<_> =
            files.iter().filter(|(name, bytes)| is_strange(name, **bytes)).map(|(name, _)| name.clone()).collect();
        if let Some(marking) = sink.marking().filter(|_| !strangers.is_empty()) {
            // Another collector may have a prefix of its own.
            let stored = manifest::read_parsed(store, marking, &self.name).await?;
            for file in stored.iter().flat_map(|stored| &stored.files).filter(|file| file.counted) {
                strangers.remove(&file.name);
            }
        }
        files.retain(|name, _| !strangers.contains(name));
        Ok(Vec::from_iter(strangers))
    }

    fn size_of(&self, files: &BTreeMap<String, u64>) -> Size {
        let options = self.path.sink.merge;
        let mut size = Size { files_before: files.len() as u64, files_after: files.len() as u64, small_bytes: 0 };
        for small in candidates(options, files.iter().map(|(name, bytes)| (name, *bytes))).into_values() {
            let mut by_ending = BTreeMap::<_, u64>::new();
            for file in &small {
                *by_ending.entry(Name::parse(&file.name).map(|name| name.ending)).or_default() += file.bytes;
            }
            size.small_bytes += by_ending.values().sum::<u64>();
            size.files_after -= small.len() as u64;
            size.files_after += by_ending.values().map(|bytes| bytes.div_ceil(options.size)).sum::<u64>();
        }
        size
    }

    /// `fit_stores` has the paths whose store has been found safe for merging.
    pub async fn merge(
        &self,
        env: &Env,
        room: &Room,
        counts: &Mutex<PeriodCounts>,
        fit_stores: &Mutex<BTreeSet<String>>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Outcome> {
        let Path { sink, store, .. } = self.path;
        let marked_period = self.path.marked.as_ref().zip(self.period);
        let actions = marked_period.map(|(marked, period)| marked.actions(&*env.machine, &self.name, period));
        // The plan may be hours old.
        let mut survey = self.survey().await?;
        for site in &survey.interrupted {
            site.carry_out(store, &*env.machine).await?;
            if let Some(actions) = &actions {
                actions.refresh().await?;
            }
            site.clean_up(store).await?;
        }
        if !survey.interrupted.is_empty() {
            survey = self.survey().await?;
        }
        let mut outcome = Ok(Outcome::default());
        if survey.obstacle.is_none() && survey.size.small_bytes > 0 {
            self.ensure_store_is_fit(env, fit_stores).await?;
            let finished = survey.files.keys().cloned().collect();
            let books = actions.as_ref().map(|actions| Books { actions, counts });
            let actor = Actor::Command { finished: &finished, books };
            let merge = Merge { env, store, room, options: sink.merge, directory: &self.name, actor, progress };
            outcome = merge.run(candidates(sink.merge, survey.files.iter().map(|(name, bytes)| (name, *bytes)))).await;
        }
        // An earlier run may have been killed just before this step.
        let has_merged_file = survey.files.keys().any(|name| name.contains(".merged-"));
        let may_have_changed = has_merged_file || survey.size.small_bytes > 0 && survey.obstacle.is_none();
        if let Some(actions) = actions.as_ref().filter(|_| may_have_changed)
            && actions.read_manifest().await?.is_some()
        {
            directories::write_manifest(actions, &mut *counts.lock().await)
                .await
                .context("its manifest is not revised")?;
        }
        Ok(outcome?)
    }

    async fn ensure_store_is_fit(&self, env: &Env, fit_stores: &Mutex<BTreeSet<String>>) -> Result<()> {
        let mut fit = fit_stores.lock().await;
        if !fit.contains(&self.path.sink.path()) {
            if let Some(why) = why_unsafe(env, &self.path.store, &self.name).await? {
                bail!("it is not safe for merging, as {why}");
            }
            fit.insert(self.path.sink.path());
        }
        Ok(())
    }
}
