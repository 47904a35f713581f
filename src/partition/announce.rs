//! Tells readers that a directory is complete: first the marker, then the command.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;

use super::{Marking, Track};
use crate::journal::ledger::Period;
use crate::store::{Kind, Result, Store, back_off, join_path};
use crate::time;

const MARKERS_AT_ONCE: usize = 8;

/// The two halves run side by side, so that a slow command delays no marker.
pub(super) async fn run(track: Arc<Track>, marking: Marking) {
    let marked = Mutex::new(BTreeSet::new());
    let markers = repeat(&track, || async {
        let mut due = track.due();
        due.retain(|(directory, _)| !marked.lock().contains(directory));
        let (track, marking, marked) = (&track, &marking, &marked);
        let mark = move |(directory, _): (String, Period)| async move {
            track.mark(marking, &directory).await && marked.lock().insert(directory)
        };
        futures::stream::iter(due)
            .map(mark)
            .buffered(MARKERS_AT_ONCE)
            .fold(true, |all, one| async move { all && one })
            .await
    });
    let commands = repeat(&track, || async {
        let mut all = true;
        for (directory, period) in track.due() {
            if !marked.lock().contains(&directory) {
                continue;
            } else if track.run_command(&marking, &directory, period).await {
                track.amend(|periods| periods.unmarked.remove(&directory));
                marked.lock().remove(&directory);
            } else {
                all = false;
            }
        }
        all
    });
    futures::join!(markers, commands);
}

async fn repeat<F: Future<Output = bool>>(track: &Track, pass: impl Fn() -> F) {
    let mut failures = 0;
    loop {
        failures = if pass().await { 0 } else { failures + 1 };
        tokio::time::sleep(back_off(failures).max((track.settings.round() / 2).min(Duration::from_secs(1)))).await;
    }
}

impl Track {
    /// Oldest first.
    fn due(&self) -> Vec<(String, Period)> {
        let agreed = self.state.lock().agreed;
        let mut due: Vec<_> = self.periods(|periods| {
            periods
                .unmarked
                .iter()
                .filter(|(_, period)| period.end <= agreed)
                .map(|(directory, period)| (directory.clone(), *period))
                .collect()
        });
        due.sort_by_key(|(_, period)| period.end);
        due
    }

    async fn mark(&self, marking: &Marking, directory: &str) -> bool {
        let Some(marker) = &marking.marker else { return true };
        let path = join_path(directory, marker);
        let result = touch(&*self.channel.env.stores.get(&self.settings.store), &path).await;
        let marker = self.settings.store.url(&path);
        match &result {
            Ok(()) => tracing::info!(marker, "a partition is complete"),
            Err(error) => tracing::error!(marker, "cannot write a marker yet, and will keep trying: {error}"),
        }
        result.is_ok()
    }

    async fn run_command(&self, marking: &Marking, directory: &str, period: Period) -> bool {
        let Some(program) = marking.command.first() else { return true };
        let directory = self.settings.store.url(directory);
        let command = marking.command.iter().cloned().chain([
            directory.clone(),
            time::show(period.start),
            time::show(period.end),
        ]);
        let result =
            tokio::time::timeout(marking.command_timeout, self.channel.env.machine.run(command.collect())).await;
        let result = result.unwrap_or_else(|_| Err("it ran past partition.commandTimeout, and was killed".to_owned()));
        match &result {
            Ok(()) => tracing::info!(program, directory, "partition.command succeeded"),
            Err(error) => {
                tracing::error!(program, directory, "partition.command failed, and will be run again: {error}")
            }
        }
        result.is_ok()
    }
}

async fn touch(store: &(dyn Store + 'static), path: &str) -> Result<()> {
    match store.create(path).await {
        Ok(mut writer) => writer.close().await,
        // Whoever made it may have died before the close.
        Err(error) if matches!(error.kind, Kind::Exists | Kind::Leased) => store.fence(path).await,
        Err(error) => Err(error),
    }
}
