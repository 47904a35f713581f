//! When a period is complete, and which events are late.
//!
//! A [`Track`] follows one path on one channel. `readiness` says how far the waiting is over; a cut then notes the
//! journal's end, and the watermark follows once everything before it is in finished files. With markers, `agreement`
//! lets a cut happen only when all collectors are ready, and `announce` writes the markers and runs the command.

mod agreement;
mod announce;
mod readiness;
mod standing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use agreement::{read_all, retire};
pub use standing::{Standing, Verdict, judge};

use crate::event::{Batch, Event, TIMESTAMP, parse_long};
use crate::journal::Channel;
use crate::journal::ledger::{Announcement, Period, Periods};
use crate::store::Address;
use crate::template::Directory;
use crate::time::{self, Calendar, Slots};
use readiness::Readiness;

/// Before any period.
pub const NEVER: i64 = i64::MIN;
/// Upper bounds, in seconds past the end of the event's period.
pub const LATENESS: [i64; 13] = [0, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 86_400];
const MAX_CUTS: usize = 256;
const MAX_UNMARKED: usize = 50_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub store: Address,
    pub directory: Directory,
    /// Of path and prefix together.
    pub calendar: Calendar,
    pub local_time: bool,
    pub delay: Duration,
    pub quiet: Duration,
    pub max_delay: Duration,
    pub marking: Option<Marking>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Marking {
    /// Of the path alone.
    pub calendar: Calendar,
    pub marker: Option<String>,
    /// Program and arguments; empty if there is none.
    pub command: Vec<String>,
    pub command_timeout: Duration,
    pub state_dir: String,
}

impl Settings {
    pub fn path(&self) -> String {
        self.store.url(&self.directory.to_string())
    }

    /// The time between two looks at the other collectors.
    pub fn round(&self) -> Duration {
        (self.quiet / 3).clamp(Duration::from_millis(300), Duration::from_secs(60))
    }
}

/// What a track needs to know of the rest of the collector.
pub trait Surroundings: Send + Sync {
    /// Host and port.
    fn name(&self) -> String;
    /// Whether a sender of this channel would be served now.
    fn accepting(&self) -> bool;
    /// A parked directory or a paused sink.
    fn obstacle(&self) -> Option<String>;
}

pub struct Track {
    pub settings: Settings,
    path: String,
    started_ms: i64,
    channel: Arc<Channel>,
    surroundings: Arc<dyn Surroundings>,
    /// Taken before the channel's locks.
    state: Mutex<State>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

struct State {
    slots: Slots,
    readiness: Readiness,
    /// As it is on disk.
    watermark: i64,
    cuts: VecDeque<Cut>,
    lateness: Lateness,
    joined: bool,
    /// The state directory has refused this collector.
    shut_out: bool,
    /// The store's clock, and when it was read.
    store_clock: Option<(i64, Instant)>,
    /// Every collector's watermark has reached this.
    agreed: i64,
    others: Vec<Standing>,
}

/// Periods that end by `time` take no events from `number` on.
#[derive(Clone, Copy)]
struct Cut {
    time: i64,
    number: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lateness {
    /// One for each bound of [`LATENESS`], and one for the rest.
    pub counts: [u64; LATENESS.len() + 1],
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    pub path: String,
    pub channel: String,
    pub watermark: Option<i64>,
    pub lateness: Lateness,
    /// How long past the delay the oldest incomplete period has waited.
    pub overdue_ms: i64,
    /// Complete directories whose marker or command has not succeeded yet.
    pub unannounced: usize,
    /// The collectors for which an overdue marker waits.
    pub held_by: std::collections::BTreeSet<String>,
    pub standing: Standing,
}

impl State {
    fn closed(&self) -> i64 {
        self.cuts.back().map_or(NEVER, |cut| cut.time).max(self.watermark)
    }
}

impl Track {
    pub fn start(settings: Settings, channel: Arc<Channel>, surroundings: Arc<dyn Surroundings>) -> Arc<Self> {
        let path = settings.path();
        let watermark = channel.ledger(|ledger| ledger.periods.get(&path)?.watermark).unwrap_or(NEVER);
        let state = Mutex::new(State {
            slots: Slots::new(settings.calendar),
            readiness: Readiness::new(&settings),
            watermark,
            cuts: VecDeque::new(),
            lateness: Lateness::default(),
            joined: settings.marking.is_none(),
            shut_out: false,
            store_clock: None,
            agreed: NEVER,
            others: Vec::new(),
        });
        let track = Arc::new(Self {
            settings,
            path,
            started_ms: channel.env.now_ms(),
            channel,
            surroundings,
            state,
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        track.spawn(track.clone().keep_time());
        match track.settings.marking.clone() {
            Some(marking) => {
                track.channel.spawn(track.tasks.track_future(agreement::run(track.clone(), marking.clone())));
                track.spawn(announce::run(track.clone(), marking));
            }
            None => track.amend(|periods| (periods.joined, periods.listed_until) = (false, None)),
        }
        track
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.channel.spawn(self.tasks.track_future(async move { _ = stop.run_until_cancelled(task).await }));
    }

    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn amend<T>(&self, change: impl FnOnce(&mut Periods) -> T) -> T {
        self.channel.amend(|ledger| change(ledger.periods.entry(self.path.clone()).or_default()))
    }

    fn periods<T: Default>(&self, read: impl FnOnce(&Periods) -> T) -> T {
        self.channel.ledger(|ledger| ledger.periods.get(&self.path).map(read).unwrap_or_default())
    }

    /// To be told of each batch before it is appended. The result is for [`Self::accepted`].
    pub fn observe(&self, batch: &Batch, received_ms: i64) -> Lateness {
        let state = &mut *self.state.lock();
        let (closed, mut lateness) = (state.closed(), Lateness::default());
        let mut note = |period_end: i64, events: u64| {
            state.readiness.heard(Some(period_end).filter(|end| *end > closed));
            let late_ms = received_ms.saturating_sub(period_end).max(0);
            lateness.counts[LATENESS.partition_point(|bound| bound * 1000 < late_ms)] += events;
            lateness.seconds += late_ms as f64 / 1000.0 * events as f64;
        };
        if self.settings.local_time {
            state.slots.of(received_ms).into_iter().for_each(|slot| note(slot.period_end, batch.count.into()));
            return lateness;
        }
        let (mut reader, mut run) = (crate::avro::Reader::new(&batch.bytes), (i64::MAX, 0));
        for _ in 0..batch.count {
            let mut timestamp = None;
            let _ = Event::scan(&mut reader, |key, value| {
                timestamp = if key == TIMESTAMP { Some(value) } else { timestamp }
            });
            let Some(slot) = timestamp.and_then(parse_long).and_then(|ms| state.slots.of(ms)) else { continue };
            if slot.period_end != run.0 {
                note(run.0, run.1);
                run = (slot.period_end, 0);
            }
            run.1 += 1;
        }
        note(run.0, run.1);
        lateness
    }

    /// A refused batch comes again, and must count once.
    pub fn accepted(&self, batch: &Lateness) {
        let total = &mut self.state.lock().lateness;
        total.counts.iter_mut().zip(batch.counts).for_each(|(total, count)| *total += count);
        total.seconds += batch.seconds;
    }

    /// False until the collector knows which periods the others have completed. A bad state directory does not stop
    /// delivery, unless marked directories must never change.
    pub fn lets_deliver(&self, diverts: bool) -> bool {
        let state = self.state.lock();
        state.joined || state.shut_out && !diverts
    }

    /// Events of the record that begins at `first` are late if their period ends by this.
    pub fn late_until(&self, first: u64) -> i64 {
        self.latest_cut(|cut| cut.number <= first)
    }

    /// Files of periods that end by this will get no more events.
    pub fn close_until(&self) -> i64 {
        self.latest_cut(|cut| self.channel.routed_below(cut.number))
    }

    fn latest_cut(&self, applies: impl Fn(&Cut) -> bool) -> i64 {
        let state = self.state.lock();
        state.cuts.iter().rfind(|cut| applies(cut)).map_or(NEVER, |cut| cut.time).max(state.watermark)
    }

    /// What the ledger must note for a directory to get its marker.
    pub fn announcement(&self, directory: &str, time_ms: i64) -> Option<Announcement> {
        let (start, end) = self.settings.marking.as_ref()?.calendar.period(time_ms)?;
        if self.periods(|periods| periods.unmarked.len() >= MAX_UNMARKED && !periods.unmarked.contains_key(directory)) {
            tracing::error!(
                directory,
                "{MAX_UNMARKED} directories await their marker or command, so this one will get none. See `millpond partitions`"
            );
            return None;
        }
        Some(Announcement { track: self.path.clone(), directory: directory.to_owned(), period: Period { start, end } })
    }

    async fn keep_time(self: Arc<Self>) {
        let tick = (self.settings.quiet / 8).clamp(Duration::from_millis(100), Duration::from_secs(1));
        loop {
            let started = Instant::now();
            tokio::time::sleep(tick).await;
            let accepting = self.surroundings.accepting();
            {
                let mut state = self.state.lock();
                // With markers, a clock that runs ahead of the store's completes nothing.
                let unknown = if self.settings.marking.is_some() { NEVER } else { i64::MAX };
                let store_clock =
                    state.store_clock.map_or(unknown, |(ms, read)| ms + read.elapsed().as_millis() as i64);
                // A process that was suspended was not accepting.
                state.readiness.pass(
                    started.elapsed().min(tick * 2),
                    accepting,
                    self.channel.env.now_ms().min(store_clock),
                );
            }
            if self.settings.marking.is_none() {
                self.cut(i64::MAX);
            }
            self.advance().await;
        }
    }

    /// Closes the periods for which this collector is ready, up to `limit`.
    fn cut(&self, limit: i64) {
        let mut state = self.state.lock();
        let ready = state.readiness.ready().min(limit);
        if let Some(slot) =
            self.settings.calendar.slot(ready).filter(|slot| slot.start > state.closed() && state.cuts.len() < MAX_CUTS)
        {
            state.cuts.push_back(Cut { time: slot.start, number: self.channel.end() });
        }
    }

    async fn advance(&self) {
        let finished = |cut: &&Cut| self.channel.finished_below(cut.number, cut.time);
        let Some(cut) = self.state.lock().cuts.iter().take_while(finished).last().copied() else { return };
        self.raise_watermark(cut.time).await;
        tracing::info!(
            channel = self.channel.name,
            path = self.path,
            "periods up to {} are complete on this collector",
            time::show(cut.time)
        );
    }

    async fn raise_watermark(&self, time: i64) {
        self.amend(|periods| periods.watermark = periods.watermark.max(Some(time)));
        self.channel.save().await;
        let mut state = self.state.lock();
        state.watermark = state.watermark.max(time);
        state.cuts.retain(|cut| cut.time > time);
    }

    /// Without its unmarked directories.
    fn standing(&self) -> Standing {
        let (name, obstacle) = (self.surroundings.name(), self.surroundings.obstacle());
        let state = self.state.lock();
        let known = |time| Some(time).filter(|time| *time != NEVER);
        Standing {
            name,
            journal: self.channel.id.to_string(),
            due: known(state.readiness.due()),
            // What is closed here stays closed, whoever turns up.
            ready: known(state.readiness.ready().max(state.closed())),
            watermark: known(state.watermark),
            obstacle,
            ..Standing::default()
        }
    }

    pub fn view(&self) -> View {
        let standing = self.standing();
        let state = self.state.lock();
        let overdue = self
            .settings
            .marking
            .as_ref()
            .and_then(|marking| marking.calendar.slot(standing.due?))
            .map(|slot| slot.start);
        let next = self.settings.calendar.slot(standing.watermark.unwrap_or(self.started_ms));
        let all: Vec<_> = state.others.iter().chain([&standing]).cloned().collect();
        View {
            path: self.path.clone(),
            channel: self.channel.name.clone(),
            watermark: standing.watermark,
            lateness: state.lateness.clone(),
            overdue_ms: next.zip(standing.due).map_or(0, |(slot, due)| (due - slot.period_end).max(0)),
            unannounced: self
                .periods(|periods| periods.unmarked.values().filter(|period| period.end <= state.agreed).count()),
            held_by: overdue
                .map(|end| standing::holders(end, &all).map(|holder| holder.name.clone()).collect())
                .unwrap_or_default(),
            standing,
        }
    }
}
