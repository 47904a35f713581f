//! Tells readers that a directory is complete: first the marker, then the command.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;

use super::agreement::{Agreement, Step};
use crate::journal::ledger::Announcement;
use crate::limits::{MARKERS_AT_ONCE, back_off};
use crate::store::{Kind, Result, Store, join_path};
use crate::time;

/// Markers and commands run side by side, so that a slow command delays no marker.
pub async fn run(agreement: Arc<Agreement>) {
    let (agreement, marked) = (&*agreement, &Mutex::new(BTreeSet::new()));
    let markers = repeat(agreement, || async {
        let mut due = agreement.complete_directories();
        due.retain(|one| !marked.lock().contains(&one.directory));
        let mark = move |one: Announcement| async move {
            mark(agreement, &one.directory).await && marked.lock().insert(one.directory)
        };
        futures::stream::iter(due)
            .map(mark)
            .buffered(MARKERS_AT_ONCE)
            .fold(true, |all, one| async move { all && one })
            .await
    });
    let commands = repeat(agreement, || async {
        let mut all = true;
        for one in agreement.complete_directories() {
            if !marked.lock().contains(&one.directory) {
                continue;
            } else if run_command(agreement, &one).await {
                marked.lock().remove(&one.directory);
                agreement.tracker.channel.ledger().directory_done(&one.path, one.directory);
            } else {
                all = false;
            }
        }
        all
    });
    futures::join!(markers, commands);
}

/// `pass` returns whether all that it tried has succeeded.
async fn repeat<F: Future<Output = bool>>(agreement: &Agreement, pass: impl Fn() -> F) {
    let mut failures = 0;
    loop {
        failures = if pass().await { 0 } else { failures + 1 };
        tokio::time::sleep(
            back_off(failures).max((agreement.tracker.settings.round() / 2).min(Duration::from_secs(1))),
        )
        .await;
    }
}

async fn mark(agreement: &Agreement, directory: &str) -> bool {
    let Some(marker) = &agreement.marking.marker else { return true };
    let path = join_path(directory, marker);
    let result = touch(&*agreement.store(), &path).await;
    let marker = agreement.tracker.settings.store.url(&path);
    match &result {
        Ok(()) => tracing::info!(marker, "a partition is complete"),
        Err(error) => tracing::error!(marker, "cannot write a marker yet, and will keep trying: {error}"),
    }
    agreement.tried(Step::Marker, directory, result.as_ref().err().map(ToString::to_string));
    result.is_ok()
}

async fn run_command(agreement: &Agreement, Announcement { directory: path, period, .. }: &Announcement) -> bool {
    let Agreement { tracker, marking, .. } = agreement;
    let Some(program) = marking.command.first() else { return true };
    let directory = tracker.settings.store.url(path);
    let command =
        marking.command.iter().cloned().chain([directory.clone(), time::show(period.start), time::show(period.end)]);
    let error =
        match tokio::time::timeout(marking.command_timeout, tracker.channel.env.machine.run(command.collect())).await {
            Ok(result) => result.err().map(|error| error.to_string()),
            Err(_) => Some("it ran past partition.commandTimeout, and was killed".to_owned()),
        };
    match &error {
        None => tracing::info!(program, directory, "partition.command succeeded"),
        Some(error) => tracing::error!(program, directory, "partition.command failed, and will be run again: {error}"),
    }
    agreement.tried(Step::Command, path, error.clone());
    error.is_none()
}

async fn touch(store: &(dyn Store + 'static), path: &str) -> Result<()> {
    match store.create(path).await {
        Ok(mut writer) => writer.close().await,
        // Whoever made it may have died before the close.
        Err(error) if matches!(error.kind, Kind::Exists | Kind::Leased) => store.fence(path).await,
        Err(error) => Err(error),
    }
}
