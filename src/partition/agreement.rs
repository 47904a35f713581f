//! How collectors on one path agree, through one small file each.
//!
//! Each publishes first and reads the others after. So of two that start at once, at least one sees the other.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::collector_state::{self, CollectorState, VERSION};
use super::settings::{Marking, NEVER, Settings};
use super::tracker::PartitionTracker;
use crate::journal::ledger::Announcement;
use crate::journal::{JournalId, NEW_ID};
use crate::limits::{COLLECTORS_ON_A_PATH, MIB, UNMARKED_DIRECTORIES, back_off};
use crate::store::{Error, Kind, Result, Store, join_path, split_path};
use crate::template::Moment;

const MAX_STATE_BYTES: usize = 32 * MIB;
const MAX_EMPTY_PERIODS_A_ROUND: usize = 1000;

/// It lets the tracker set a barrier only as far as all collectors are ready, and calls a directory complete only once
/// all their watermarks have passed it.
pub struct Agreement {
    pub tracker: Arc<PartitionTracker>,
    pub marking: Marking,
    last_round: Mutex<Round>,
    /// By directory, for as long as they last.
    pub failures: Mutex<BTreeMap<String, Failure>>,
}

/// Something that Millpond keeps trying, and that a person may have to mend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub directory: String,
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    StateDir,
    Marker,
    Command,
}

struct Round {
    /// Every collector's watermark has reached this.
    agreed: i64,
    /// Without their unmarked directories.
    others: Vec<CollectorState>,
}

impl Agreement {
    pub fn new(tracker: Arc<PartitionTracker>, marking: Marking) -> Self {
        Self {
            tracker,
            marking,
            last_round: Mutex::new(Round { agreed: NEVER, others: Vec::new() }),
            failures: Mutex::default(),
        }
    }

    /// Notes how a try has ended.
    pub fn tried(&self, step: Step, directory: &str, error: Option<String>) {
        let url = self.tracker.settings.store.url(directory);
        match error {
            Some(error) => self.failures.lock().insert(directory.to_owned(), Failure { step, directory: url, error }),
            None => self.failures.lock().remove(directory),
        };
    }

    pub fn store(&self) -> Arc<dyn Store> {
        self.tracker.channel.env.stores.get(&self.tracker.settings.store)
    }

    fn file_of(&self, id: JournalId) -> String {
        join_path(&self.marking.state_dir, &format!("{id}.json"))
    }

    fn state_url(&self) -> String {
        self.tracker.settings.store.url(&self.marking.state_dir)
    }

    /// Whether the ledger says that the others wait for this collector.
    fn is_member(&self) -> bool {
        self.tracker.channel.ledger().periods(&self.tracker.path).joined
    }

    /// Those that await their marker or command, oldest first.
    pub fn complete_directories(&self) -> Vec<Announcement> {
        let (agreed, path) = (self.last_round.lock().agreed, &self.tracker.path);
        let ledger = self.tracker.channel.ledger();
        let complete = ledger.periods(path).unmarked.iter().filter(|(_, period)| period.end <= agreed);
        let mut complete: Vec<_> = complete
            .map(|(directory, period)| Announcement {
                path: path.clone(),
                directory: directory.clone(),
                period: *period,
            })
            .collect();
        complete.sort_by_key(|announcement| announcement.period.end);
        complete
    }

    /// The collectors for which an overdue marker waits.
    pub fn holders(&self, own: &CollectorState) -> Vec<CollectorState> {
        let Some(overdue) = own.due.and_then(|due| self.marking.calendar.slot(due)) else { return Vec::new() };
        let all: Vec<_> = self.last_round.lock().others.iter().chain([own]).cloned().collect();
        collector_state::holders(overdue.start, &all).cloned().collect()
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        let mut failures = 0;
        loop {
            // A round is never stopped halfway, as that could leave its draft open.
            let result = self.round().await;
            failures = if result.is_ok() { 0 } else { failures + 1 };
            let lasting = result.as_ref().err().filter(|error| error.kind != Kind::Missing || failures > 1);
            self.tried(Step::StateDir, &self.marking.state_dir, lasting.map(Error::to_string));
            if let Err(error) = result {
                if error.kind != Kind::Missing || failures > 1 {
                    let dir = self.tracker.settings.store.url(&self.marking.state_dir);
                    let effect = if self.is_member() {
                        "markers wait"
                    } else {
                        "other collectors do not know of this one, and may mark without it"
                    };
                    tracing::error!(dir, "{effect}, because partition.stateDir cannot be used: {error}");
                }
                if error.kind == Kind::Directory {
                    self.tracker.is_shut_out();
                }
            }
            let wait = if failures == 0 { self.tracker.settings.round() } else { back_off(failures) };
            if stop.run_until_cancelled(tokio::time::sleep(wait)).await.is_none() {
                return;
            }
        }
    }

    async fn round(&self) -> Result<()> {
        let (store, tracker) = (self.store(), &*self.tracker);
        let PartitionTracker { channel, path, .. } = tracker;
        let file = self.own_file(&*store).await?;
        if store.stat(&file).await?.is_none() && self.is_member() {
            tracing::warn!(
                path,
                "this collector has no file in partition.stateDir, as after `millpond retire`, and joins again. Its events for periods that the others have completed are late"
            );
            channel.ledger().was_retired(path);
            channel.save().await;
        }
        let own = self.publish(&*store, &file).await?;
        let vanished = || Error::refused(Kind::Missing, format!("{file} was taken away"));
        let store_ms = store.stat(&file).await?.ok_or_else(vanished)?.modified_ms;
        tracker.store_clock_shows(store_ms);
        let mut others = read_all(&*store, &tracker.settings, &self.marking.state_dir, store_ms).await?;
        others.retain(|other| other.file != file);

        if !self.is_member() {
            if let Some(highest) = others.iter().filter_map(|other| other.watermark).max() {
                tracker.raise_watermark(highest).await;
            }
            tracker.may_be_marked(others.iter().filter_map(|other| other.marked_local).max());
            channel.ledger().joined(path);
            channel.save().await;
        }
        tracker.has_joined();
        let lowest = |time: fn(&CollectorState) -> Option<i64>| {
            let present = others.iter().chain([&own]).filter(|one| !one.retired);
            present.map(|one| time(one).unwrap_or(NEVER)).fold(store_ms, i64::min)
        };
        let agreed = lowest(|one| one.watermark);
        tracker.set_barrier(lowest(|one| one.ready));
        self.list_empty_periods(store_ms, agreed);
        for retired in others.iter().filter(|other| other.retired && other.watermark <= own.watermark) {
            for (directory, period) in &retired.unmarked {
                channel.ledger().directory_awaits_marker(Announcement {
                    path: path.clone(),
                    directory: directory.clone(),
                    period: (*period).into(),
                });
            }
            channel.save().await;
            store.delete(&retired.file).await?;
        }
        others.iter_mut().for_each(|other| other.unmarked.clear());
        *self.last_round.lock() = Round { agreed, others };
        Ok(())
    }

    /// The file of this journal. If a copy of the journal has written it, this one takes a new id, or stops.
    async fn own_file(&self, store: &(dyn Store + 'static)) -> Result<String> {
        let (channel, id) = (&self.tracker.channel, self.tracker.channel.id());
        let file = self.file_of(id);
        // Unlike a read, a stat finds its way past a frozen NameNode.
        if store.stat(&file).await?.is_none() {
            return Ok(file);
        }
        let state: CollectorState =
            serde_json::from_slice(&store.read_whole(&file, MAX_STATE_BYTES).await?).unwrap_or_default();
        let token = state.token.and_then(|text| u64::from_str_radix(&text, 16).ok());
        if token.is_none_or(|token| channel.ledger().knows_token(&self.state_url(), token)) {
            return Ok(file);
        }
        let (dir, other) = (channel.dir.display(), state.name);
        if channel.inherited {
            let delete = match channel.stats.put.get() {
                0 => format!("If the other copy has all of these events, delete {dir} instead"),
                events => format!("Do not delete it: {events} events have come since this start, and are only here"),
            };
            channel.env.machine.halt(&format!(
"stopping, because the journal in {dir} holds events, and shares its id {id} with that of {other}: one is a copy of the \
other. To go on here under a new id, run `touch {dir}/{NEW_ID}`; events that both copies hold are then delivered twice. \
{delete}. If the other is gone for good, run `millpond retire {id}`"));
            return std::future::pending().await;
        }
        channel.ledger().was_retired(&self.tracker.path);
        channel.save().await;
        channel.take_new_id(id).await.map_err(|error| {
            Error::refused(Kind::File, format!("cannot change the id of the journal in {dir}: {error}"))
        })?;
        tracing::warn!(channel = channel.name, old = %id, new = %channel.id(), "this journal is a copy of that of {other}. It began without events, so it takes an id of its own");
        Ok(self.file_of(channel.id()))
    }

    async fn publish(&self, store: &(dyn Store + 'static), file: &str) -> Result<CollectorState> {
        let channel = &self.tracker.channel;
        let token = channel.ledger().token_planned(&self.state_url(), channel.env.machine.random());
        channel.save().await;

        let mut own =
            CollectorState { version: VERSION, token: Some(format!("{token:x}")), ..self.tracker.collector_state() };
        own.marked_local = channel.ledger().periods(&self.tracker.path).marked_local_ms;
        // After the watermark, so that it lists every directory below that.
        own.unmarked = self
            .tracker
            .channel
            .ledger()
            .periods(&self.tracker.path)
            .unmarked
            .iter()
            .map(|(directory, period)| (directory.clone(), (*period).into()))
            .collect();
        let json = serde_json::to_vec(&own).map_err(|error| Error::refused(Kind::File, error.to_string()))?;
        store.publish(file, json.into()).await?;
        channel.ledger().token_published(&self.state_url(), token);
        Ok(own)
    }

    fn list_empty_periods(&self, now_ms: i64, agreed: i64) {
        let (PartitionTracker { channel, path, settings, .. }, calendar) = (&*self.tracker, self.marking.calendar);
        if settings.directory.rest.headers().next().is_some() {
            return;
        }
        let mut ledger = channel.ledger();
        let mut ms = ledger.periods(path).listed_until.unwrap_or(now_ms);
        for _ in
            0..MAX_EMPTY_PERIODS_A_ROUND.min(UNMARKED_DIRECTORIES.saturating_sub(ledger.periods(path).unmarked.len()))
        {
            let Some(period) = calendar.period(ms).filter(|period| period.end <= agreed) else { break };
            if let Ok(directory) =
                settings.directory.expand(calendar.rounded(ms).map(|shown| Moment { ms, shown }), &|_| None)
            {
                ledger.directory_awaits_marker(Announcement { path: path.clone(), directory, period });
            }
            ms = period.end;
        }
        ledger.periods_listed(path, ms);
    }

    pub async fn leave(&self) -> Result<()> {
        let (store, PartitionTracker { channel, path, .. }) = (self.store(), &*self.tracker);
        let file = self.own_file(&*store).await?;
        channel.ledger().left(path);
        channel.save().await;
        let published = self.publish(&*store, &file).await?;
        retire(&*store, &file).await?;
        published.unmarked.into_keys().for_each(|directory| channel.ledger().directory_done(path, directory));
        Ok(())
    }
}

/// The files in a state directory. `now_ms` is to be the store's time.
pub async fn read_all(
    store: &(dyn Store + 'static),
    settings: &Settings,
    dir: &str,
    now_ms: i64,
) -> Result<Vec<CollectorState>> {
    let mut files = store.list(dir).await?;
    files.retain(|file| file.path.ends_with(".json") || file.path.ends_with(".retired"));
    if files.len() > COLLECTORS_ON_A_PATH {
        return Err(Error::refused(
            Kind::Directory,
            format!("it lists more than {COLLECTORS_ON_A_PATH} collectors. Retire those that are gone"),
        ));
    }
    let mut all = Vec::new();
    for file in files {
        let name = split_path(&file.path).1;
        let path = join_path(dir, name);
        let parsed = serde_json::from_slice::<CollectorState>(&store.read_whole(&path, MAX_STATE_BYTES).await?);
        // One that cannot be understood is ready for nothing.
        let state = parsed.ok().filter(|state| state.version == VERSION);
        all.push(CollectorState {
            silent: state.is_none() || now_ms - file.modified_ms > 4 * settings.round().as_millis() as i64 + 2000,
            retired: name.ends_with(".retired"),
            file: path,
            ..state.unwrap_or_else(|| CollectorState { name: name.to_owned(), ..CollectorState::default() })
        });
    }
    Ok(all)
}

/// The file stays under another name until some collector has taken over its directories and its watermark.
pub async fn retire(store: &dyn Store, file: &str) -> Result<()> {
    store.rename(file, &format!("{}.retired", file.trim_end_matches(".json")), true).await
}
