//! A sink's answer to an error: try another file, park a directory, or pause.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::Sink;
use crate::bucket::file::Report;
use crate::bucket::keeper::Unfinished;
use crate::bucket::parking::Obstacle;
use crate::bucket::schema;
use crate::store::{Error, Kind, back_off, split_path};

/// After this many files have failed in a row, the fault is not with one file.
const PATIENCE: u32 = 8;

pub struct Pause {
    pub error: String,
    /// Where the store is probed.
    directory: String,
    /// `None` while a probe runs.
    next_probe: Option<Instant>,
    probes: u32,
}

#[derive(Debug, PartialEq)]
enum Response {
    Retry,
    Park,
    Pause,
}

/// The failures are those in a row: of the whole sink, and of the bucket.
fn respond(kind: Kind, sink_failures: u32, bucket_failures: u32) -> Response {
    match kind {
        Kind::Store => Response::Pause,
        Kind::Directory => Response::Park,
        _ if sink_failures >= PATIENCE => Response::Pause,
        _ if bucket_failures >= 2 * PATIENCE => Response::Park,
        _ => Response::Retry,
    }
}

impl Sink {
    pub(super) fn hear(&mut self, report: Report) {
        self.errands -= usize::from(!matches!(report, Report::File { .. }));
        let sink = self.context.handle.name.clone();
        match report {
            Report::File { file, error, stored_any } => self.file_ended(file, error, stored_any),
            Report::Store(Err(error)) if error.kind != Kind::Directory => {
                if let Some(pause) = &mut self.pause {
                    pause.probes += 1;
                    pause.error = format!("{}: {error}", self.settings.store.url(&pause.directory));
                    pause.next_probe = Some(Instant::now() + back_off(pause.probes));
                    tracing::error!(sink, "the sink is still paused: {}", pause.error);
                }
            }
            Report::Store(result) => {
                tracing::info!(sink, "the store answers again, and the sink goes on");
                if let (Some(pause), Err(error)) = (self.pause.take(), result) {
                    self.park(&pause.directory, error);
                }
            }
            Report::Directory(directory, result) => {
                self.parking.probed(&directory, result.err().map(|error| error.message))
            }
            Report::Schema(url, Ok(verdict)) => {
                self.router.schemas.fetched(&url, verdict);
                self.parking.probed(&url, None);
            }
            Report::Schema(url, Err(error)) => {
                tracing::error!(sink, url, "cannot fetch a schema, so its events are parked in the journal: {error}");
                self.parking.probed(&url, Some(error));
            }
            Report::Rejects(failure) => {
                self.rejects.writing = false;
                if let Some((events, error)) = failure {
                    tracing::error!(
                        sink,
                        file = self.rejects.path,
                        "cannot write the reject file, so its events are parked in the journal: {error}. Check the disk"
                    );
                    self.parking.block(&self.rejects.path, Obstacle::RejectFile, Some(error.to_string()));
                    self.parking.absorb(&self.rejects.path, events);
                }
            }
        }
    }

    fn file_ended(&mut self, file: Unfinished, error: Option<Error>, stored_any: bool) {
        let (keeper, handle) = (self.context.keeper.clone(), self.context.handle.clone());
        let Some((stem, index)) = self.live.remove(&file.id) else { return };
        self.context.pool.files.fetch_sub(1, Relaxed);
        let mut bucket_failures = 0;
        let mut was_open = false;
        if let Some(bucket) = self.router.buckets.get_mut(index).filter(|bucket| bucket.stem == stem) {
            was_open = bucket.file.take_if(|open| open.id == file.id).is_some();
            bucket.failures = if stored_any { 0 } else { bucket.failures + 1 };
            bucket_failures = bucket.failures;
        }
        self.open -= usize::from(was_open);
        let Some(error) = error else { return keeper.cure(file) };

        handle.stats.failures.add(1);
        let stored = handle.stats.stored.get();
        self.failures = (if stored == self.failures.1 { self.failures.0 + 1 } else { 1 }, stored);
        let (response, directory, sink) =
            (respond(error.kind, self.failures.0, bucket_failures), split_path(&stem).0, &handle.name);
        match response {
            Response::Retry => tracing::warn!(sink, "a file failed, and its events are written again: {error}"),
            Response::Park => self.park(directory, error),
            Response::Pause if self.pause.is_none() => {
                tracing::error!(sink, "the sink pauses, and events wait in the journal: {error}");
                let next_probe = Some(Instant::now() + back_off(self.failures.0 / PATIENCE));
                self.pause =
                    Some(Pause { error: error.message, directory: directory.to_owned(), next_probe, probes: 0 });
                // Another sink may be able to take the rest.
                self.work = None;
            }
            Response::Pause => {}
        }
        // A reopened file that failed before storing anything is not tried again.
        let go_on = response == Response::Retry && was_open && stored_any && !handle.stop.is_cancelled();
        if go_on && self.description().is_some_and(|description| keeper.can_reopen(file.id, &description)) {
            self.reopen(file);
        } else {
            keeper.cure(file);
        }
    }

    fn park(&mut self, directory: &str, error: Error) {
        tracing::error!(
            sink = self.context.handle.name,
            directory = self.settings.store.url(directory),
            "a directory is parked, and its events wait in the journal: {error}"
        );
        self.parking.block(directory, Obstacle::Directory, Some(error.message));
    }

    pub(super) fn probe(&mut self, now: Instant) {
        let (keeper, settings) = (self.context.keeper.clone(), self.settings.clone());
        if let Some(pause) = &mut self.pause {
            if pause.next_probe.take_if(|time| *time <= now).is_some() {
                let (directory, fixed) = (pause.directory.clone(), settings.directory.fixed.clone());
                // Some faults of one directory, such as its storage policy, look like faults of the store.
                let elsewhere = pause.probes >= 2 && directory != fixed;
                self.errand(async move {
                    match keeper.probe(&settings.store, &directory).await {
                        Err(error) if elsewhere && keeper.probe(&settings.store, &fixed).await.is_ok() => {
                            Report::Store(Err(Error { kind: Kind::Directory, ..error }))
                        }
                        result => Report::Store(result),
                    }
                });
            }
            return;
        }
        // While the store is out of reach, each probe would leave one more file to be cured.
        if keeper.is_swamped() {
            return;
        }
        for (name, obstacle) in self.parking.due(now) {
            let (keeper, settings) = (keeper.clone(), settings.clone());
            self.errand(async move {
                match (obstacle, &settings.schemas) {
                    (Obstacle::Schema, Some(rules)) => {
                        let fetched = schema::fetch(&keeper.channel.env, &settings.store, rules, &name).await;
                        Report::Schema(name, fetched)
                    }
                    (Obstacle::Directory, _) => {
                        let result = keeper.probe(&settings.store, &name).await;
                        Report::Directory(name, result)
                    }
                    // Writing the rejects again is their own probe.
                    _ => Report::Directory(name, Ok(())),
                }
            });
        }
    }
}
