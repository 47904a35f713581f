//! What a replay asks of the collectors of a path, and what it tells them. Both go through the state directory.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::scope::Scope;
use crate::base::limits::REPLAY_HEARTBEAT;
use crate::base::path::join_path;
use crate::partition::replays::Replayed;
use crate::partition::{self, CollectorState, Verdict};
use crate::store::{Kind, Store};
use crate::tools::marked_path::MarkedPath;
use crate::tools::output::say;

/// The collectors that are not retired.
pub async fn members(path: &MarkedPath<'_>, now_ms: i64) -> Result<Vec<CollectorState>> {
    match partition::read_all(&path.store, path.settings, &path.marking.state_dir, now_ms).await {
        Err(error) if error.kind == Kind::Missing => Ok(Vec::new()),
        all => Ok(all?.into_iter().filter(|one| !one.retired).collect()),
    }
}

pub async fn ensure_they_allow(path: &MarkedPath<'_>, times: &Range<i64>) -> Result<()> {
    let now_ms = chrono::Utc::now().timestamp_millis();
    let members = members(path, now_ms).await?;
    for one in &members {
        let name = &one.name;
        ensure!(
            one.is_current(),
            "collector {name} runs a release that does not know of replays. Upgrade it, or retire it"
        );
        ensure!(
            !one.silent,
            "collector {name} does not run, and may hold records of these periods. Start it, or retire it"
        );
        ensure!(
            !one.has_senders,
            "collector {name} also feeds {} from senders, whose events Kafka does not have",
            path.sink.path()
        );
    }
    // A directory that is held for its rejects is no obstacle, as a replay is one way to repair it.
    if members.iter().any(|one| one.closed() < Some(times.end))
        && let Verdict::Waiting(why) = partition::judge(times.end, now_ms, &members)
    {
        bail!("the last period is not complete yet. It waits for {why}");
    }
    Ok(())
}

/// Returns once each record of these times that the group had committed at the call is in a finished file, or rejected.
pub async fn wait_until_settled(path: &MarkedPath<'_>, times: &Range<i64>, deadline: Instant) -> Result<()> {
    let notice = Replayed::running_name(times);
    let calendar = path.marking.calendar;
    let recognizer = path.settings.directory.recognizer(calendar);
    let is_replayed = |directory: &&String| {
        let found = recognizer.as_ref().and_then(|recognizer| recognizer.recognize_written(directory));
        found.is_some_and(|found| times.contains(&found.period.start))
    };
    // A retry that has begun before a collector has seen the notice must be waited for too.
    let mut since_ms = None;
    let mut said = None;
    let began = Instant::now();
    loop {
        let store_ms = store_clock(path, times).await?;
        let members = members(path, store_ms).await?;
        if members.iter().all(|one| one.by_directory.replays.contains(&notice)) {
            since_ms.get_or_insert(store_ms);
        }
        let obstacle = |one: &CollectorState| match one.by_directory.filling.iter().find(is_replayed) {
            Some(directory) => Some(format!("collector {} to finish its file in {directory}", one.name)),
            None if since_ms.is_none() || one.routed_until < since_ms => {
                Some(format!("collector {} to catch up", one.name))
            }
            None => None,
        };
        let Some(obstacle) = members.iter().find_map(obstacle) else { return Ok(()) };
        ensure!(Instant::now() < deadline, "the replay has waited in vain for {obstacle}. See `millpond status` there");
        if began.elapsed() > REPLAY_HEARTBEAT && said.as_ref() != Some(&obstacle) {
            say(format!("Waiting for {obstacle}."))?;
            said = Some(obstacle);
        }
        sleep(path.settings.round() / 2).await;
    }
}

/// Waits a few rounds at most, until the collectors have seen that the replay has ended. A retry works from then on.
pub async fn wait_until_released(path: &MarkedPath<'_>, times: &Range<i64>) -> Result<()> {
    let notice = Replayed::running_name(times);
    for _ in 0..10 {
        let members = members(path, chrono::Utc::now().timestamp_millis()).await?;
        if !members.iter().any(|one| one.by_directory.replays.contains(&notice)) {
            break;
        }
        sleep(path.settings.round() / 2).await;
    }
    Ok(())
}

/// The collectors tell their progress by the store's clock, which only a new file shows.
async fn store_clock(path: &MarkedPath<'_>, times: &Range<i64>) -> Result<i64> {
    let file = join_path(&path.marking.state_dir, &format!("{}.clock", Replayed::running_name(times)));
    path.store.publish(&file, "\n".into()).await?;
    let stat = path.store.stat(&file).await?;
    path.store.delete(&file).await?;
    let Some(stat) = stat else { bail!("another replay of these periods is running") };
    // An object's time may be cut to seconds.
    Ok(stat.modified_ms + if path.sink.store.is_object_store() { 1000 } else { 0 })
}

/// The files that tell the collectors of a running replay.
#[derive(Default)]
pub struct Notice {
    files: Vec<NoticeFile>,
    stop: CancellationToken,
    heartbeats: TaskTracker,
}

struct NoticeFile {
    store: Arc<Store>,
    path: String,
    /// Some directory may have been replaced, by this run or an earlier one, and no run has ended.
    must_stay: bool,
}

impl Notice {
    pub async fn give(&mut self, scope: &Scope<'_>) -> Result<()> {
        for MarkedPath { store, marking, .. } in &scope.paths {
            let path = join_path(&marking.state_dir, &Replayed::running_name(&scope.times));
            let must_stay = store.stat(&path).await?.is_some();
            self.files.push(NoticeFile { store: store.clone(), path: path.clone(), must_stay });
            let now = || chrono::Utc::now().to_rfc3339().into();
            store.publish(&path, now()).await?;
            let store = store.clone();
            let stop = self.stop.clone();
            self.heartbeats.spawn(async move {
                while stop.run_until_cancelled(sleep(REPLAY_HEARTBEAT)).await.is_some() {
                    let _ = store.publish(&path, now()).await;
                }
            });
        }
        Ok(())
    }

    pub fn must_stay(&mut self) {
        for file in &mut self.files {
            file.must_stay = true;
        }
    }

    pub async fn succeed(&mut self, scope: &Scope<'_>, received_before: i64) -> Result<()> {
        let done = Replayed { times: scope.times.clone(), received_before }.name();
        for (path, file) in scope.paths.iter().zip(&mut self.files) {
            path.store.touch(&join_path(&path.marking.state_dir, &done)).await?;
            file.must_stay = false;
        }
        Ok(())
    }

    pub async fn end(self) -> Result<()> {
        self.stop.cancel();
        self.heartbeats.close();
        self.heartbeats.wait().await;
        for file in self.files.iter().filter(|file| !file.must_stay) {
            file.store.delete(&file.path).await?;
        }
        Ok(())
    }
}
