//! What `partition.keep` would remove now, for `check --connect`.

use std::collections::BTreeSet;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::directories;
use crate::java::time;
use crate::partition::counts::{self, PeriodCounts};
use crate::partition::{self, Marking, manifest, retention};
use crate::sink;
use crate::store::{Store, Stores};

#[derive(Default, Serialize)]
pub struct Expired {
    path: String,
    /// The periods that end by this time have expired.
    until: String,
    directories: u64,
    files: u64,
    bytes: u64,
    /// The expired directories that stay, as the fleet has no record of them or they are not complete.
    other_directories: u64,
    other_example: Option<String>,
    pub error: Option<String>,
}

impl Expired {
    /// `None` without `partition.keep`.
    pub async fn now(stores: &dyn Stores, sink: &sink::Settings) -> Option<Self> {
        let settings = sink.partition.as_ref()?;
        let marking = settings.marking.as_ref()?;
        let until = chrono::Utc::now().timestamp_millis() - marking.keep?.as_millis() as i64;
        let mut expired = Self { path: sink.path(), until: time::show(until), ..Self::default() };
        let counted = expired.count(&stores.get(&sink.store), sink, settings, marking, until).await;
        expired.error = counted.err().map(|error| format!("{error:#}"));
        Some(expired)
    }

    async fn count(
        &mut self,
        store: &Store,
        sink: &sink::Settings,
        settings: &partition::Settings,
        marking: &Marking,
        until: i64,
    ) -> Result<()> {
        let mut own = BTreeSet::new();
        for end in counts::periods(store, &marking.state_dir).await?.into_iter().filter(|end| *end <= until) {
            let mut counts = PeriodCounts::new(end);
            counts.update(store, &marking.state_dir).await?;
            for found in retention::complete_directories(store, settings, marking, &counts).await? {
                let content = manifest::content_of(store, &found.directory).await?;
                self.directories += u64::from(!content.files.is_empty());
                let files = content.without_markers(marking);
                self.files += files.len() as u64;
                self.bytes += files.values().sum::<u64>();
                own.insert(found.directory);
            }
        }
        // The path may match tables that this user cannot list, and those are none of the fleet's.
        let all = directories::find(store, sink, marking.calendar, &sink.directory.fixed).await.unwrap_or_default();
        for other in all.into_iter().filter(|found| found.period.end <= until && !own.contains(&found.directory)) {
            self.other_directories += 1;
            self.other_example.get_or_insert_with(|| sink.store.url(&other.directory));
        }
        Ok(())
    }

    pub fn lines(&self) -> Vec<String> {
        let Self { path, until, directories, files, bytes, other_directories, .. } = self;
        if let Some(error) = &self.error {
            return vec![format!("error: cannot tell what partition.keep would remove from {path}: {error}")];
        }
        let mut lines = vec![format!(
            "partition.keep would now remove {} directories of {path}, with {} in {} files. They are of periods that ended by {until}",
            HumanCount(*directories),
            HumanBytes(*bytes),
            HumanCount(*files)
        )];
        lines.extend(self.other_example.iter().map(|example| {
            format!(
                "  {other_directories} other expired directories stay, such as {example}. If they are yours, run `millpond mark --adopt` on them"
            )
        }));
        lines
    }
}
