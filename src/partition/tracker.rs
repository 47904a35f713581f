//! When a period is complete on this collector, and which events are late.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::collector_state::CollectorState;
use super::readiness::Readiness;
use super::settings::{NEVER, Settings};
use crate::avro::Reader;
use crate::event::{Batch, Event, TIMESTAMP, parse_long};
use crate::journal::Channel;
use crate::journal::ledger::Announcement;
use crate::limits::{BARRIERS, UNMARKED_DIRECTORIES};
use crate::time::{self, Slots};

/// Upper bounds, in seconds past the end of the event's period.
pub const LATENESS: [i64; 13] = [0, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 86_400];

/// It follows one path on one channel, and its watermark never passes an event that is not in a finished file.
///
/// The batcher shows it each batch, and [`Self::tick`] lets time pass. Once the waiting for a period is over, a barrier
/// notes the journal's end. The watermark follows when all events before the barrier are in finished files.
pub struct PartitionTracker {
    pub settings: Settings,
    pub path: String,
    pub(super) channel: Arc<Channel>,
    /// Taken before the channel's locks.
    state: Mutex<State>,
}

/// What a tracker is told of the rest of the collector.
#[derive(Clone)]
pub struct Conditions {
    /// Host and port.
    pub name: String,
    /// Whether a sender of this channel would be served now.
    pub accepting: bool,
    /// A parked directory or a paused sink.
    pub obstacle: Option<String>,
}

struct State {
    slots: Slots,
    readiness: Readiness,
    conditions: Conditions,
    /// As it is on disk.
    watermark: i64,
    /// The directories of periods that end by this may be marked. It is past the watermark only after a change of
    /// rounding or time zone.
    marked_until: i64,
    barriers: VecDeque<Barrier>,
    lateness: Lateness,
    membership: Membership,
    store_clock: Option<StoreClock>,
}

/// Periods that end by `time` take no events from `number` on.
#[derive(Clone, Copy)]
struct Barrier {
    time: i64,
    number: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Membership {
    /// It does not know yet which periods the other collectors have completed.
    Joining,
    /// The state directory has refused it.
    ShutOut,
    Joined,
}

#[derive(Clone, Copy)]
struct StoreClock {
    ms: i64,
    read: Instant,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lateness {
    /// One for each bound of [`LATENESS`], and one for the rest.
    pub counts: [u64; LATENESS.len() + 1],
    pub seconds: f64,
}

impl State {
    fn closed(&self) -> i64 {
        self.barriers.back().map_or(NEVER, |barrier| barrier.time).max(self.watermark)
    }
}

impl PartitionTracker {
    pub(super) fn new(settings: Settings, channel: Arc<Channel>, conditions: Conditions) -> Self {
        let path = settings.path();
        let state = Mutex::new(State {
            slots: Slots::new(settings.calendar),
            readiness: Readiness::new(&settings),
            conditions,
            watermark: channel.ledger().periods(&path).watermark.unwrap_or(NEVER),
            marked_until: NEVER,
            barriers: VecDeque::new(),
            lateness: Lateness::default(),
            membership: if settings.marking.is_some() { Membership::Joining } else { Membership::Joined },
            store_clock: None,
        });
        let tracker = Self { settings, path, channel, state };
        let marked = tracker.channel.ledger().periods(&tracker.path).marked_local_ms;
        // A ledger of format 1 has only the watermark.
        tracker.may_be_marked(marked.or_else(|| tracker.last_local_ms(tracker.state.lock().watermark)));
        tracker
    }

    fn last_local_ms(&self, watermark: i64) -> Option<i64> {
        self.settings.marking.as_ref()?.calendar.last_local_ms(watermark)
    }

    /// From now on, events are late if their directory shows a local time up to this.
    pub(super) fn may_be_marked(&self, local_ms: Option<i64>) {
        let Some((marking, local_ms)) = self.settings.marking.as_ref().zip(local_ms) else { return };
        self.channel.ledger().may_be_marked(&self.path, local_ms);
        let mut state = self.state.lock();
        state.marked_until = state.marked_until.max(marking.calendar.end_of_local(local_ms).unwrap_or(NEVER));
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
        let (mut reader, mut run_end, mut run_events) = (Reader::new(&batch.bytes), i64::MAX, 0);
        for _ in 0..batch.count {
            let mut timestamp = None;
            let _ = Event::scan(&mut reader, |key, value| {
                timestamp = if key == TIMESTAMP { Some(value) } else { timestamp }
            });
            let Some(slot) = timestamp.and_then(parse_long).and_then(|ms| state.slots.of(ms)) else { continue };
            if slot.period_end != run_end {
                note(run_end, run_events);
                (run_end, run_events) = (slot.period_end, 0);
            }
            run_events += 1;
        }
        note(run_end, run_events);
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
        match self.state.lock().membership {
            Membership::Joining => false,
            Membership::ShutOut => !diverts,
            Membership::Joined => true,
        }
    }

    /// Events of the record that begins at `first` are late if their period ends by this.
    pub fn late_until(&self, first: u64) -> i64 {
        let marked_until = self.state.lock().marked_until;
        self.latest_barrier(|barrier| barrier.number <= first).max(marked_until)
    }

    /// Files of periods that end by this will get no more events.
    pub fn close_until(&self) -> i64 {
        self.latest_barrier(|barrier| self.channel.routed_below(barrier.number))
    }

    fn latest_barrier(&self, applies: impl Fn(&Barrier) -> bool) -> i64 {
        let state = self.state.lock();
        state
            .barriers
            .iter()
            .rfind(|barrier| applies(barrier))
            .map_or(NEVER, |barrier| barrier.time)
            .max(state.watermark)
    }

    /// What the ledger must note for a directory to get its marker.
    pub fn announcement(&self, directory: &str, time_ms: i64) -> Option<Announcement> {
        let period = self.settings.marking.as_ref()?.calendar.period(time_ms)?;
        let ledger = self.channel.ledger();
        let unmarked = &ledger.periods(&self.path).unmarked;
        if unmarked.len() >= UNMARKED_DIRECTORIES && !unmarked.contains_key(directory) {
            tracing::error!(
                directory,
                "{UNMARKED_DIRECTORIES} directories await their marker or command, so this one will get none. See `millpond partitions`"
            );
            return None;
        }
        Some(Announcement { path: self.path.clone(), directory: directory.to_owned(), period })
    }

    pub fn tick_interval(&self) -> Duration {
        (self.settings.quiet / 8).clamp(Duration::from_millis(100), Duration::from_secs(1))
    }

    /// `elapsed` is the time since the last tick ended.
    pub async fn tick(&self, elapsed: Duration, conditions: Conditions) {
        self.pass(elapsed, conditions);
        if self.settings.marking.is_none() {
            self.set_barrier(i64::MAX);
        }
        let finished = |barrier: &&Barrier| self.channel.finished_below(barrier.number, barrier.time);
        let Some(barrier) = self.state.lock().barriers.iter().take_while(finished).last().copied() else { return };
        self.raise_watermark(barrier.time).await;
        tracing::info!(
            channel = self.channel.name,
            path = self.path,
            "periods up to {} are complete on this collector",
            time::show(barrier.time)
        );
    }

    fn pass(&self, elapsed: Duration, conditions: Conditions) {
        let mut state = self.state.lock();
        // With markers, a clock that runs ahead of the store's completes nothing.
        let unknown = if self.settings.marking.is_some() { NEVER } else { i64::MAX };
        let store_ms = state.store_clock.map_or(unknown, |clock| clock.ms + clock.read.elapsed().as_millis() as i64);
        // A process that was suspended was not accepting.
        state.readiness.pass(
            elapsed.min(self.tick_interval() * 2),
            conditions.accepting,
            self.channel.env.now_ms().min(store_ms),
        );
        state.conditions = conditions;
    }

    /// Closes the periods for which this collector is ready, up to `limit`.
    pub(super) fn set_barrier(&self, limit: i64) {
        let mut state = self.state.lock();
        let slot = self.settings.calendar.slot(state.readiness.ready().min(limit));
        if let Some(slot) = slot.filter(|slot| slot.start > state.closed() && state.barriers.len() < BARRIERS) {
            state.barriers.push_back(Barrier { time: slot.start, number: self.channel.end() });
        }
    }

    pub(super) async fn raise_watermark(&self, time: i64) {
        self.channel.ledger().watermark_raised(&self.path, time);
        self.may_be_marked(self.last_local_ms(time));
        self.channel.save().await;
        let mut state = self.state.lock();
        state.watermark = state.watermark.max(time);
        state.barriers.retain(|barrier| barrier.time > time);
    }

    pub(super) fn store_clock_shows(&self, ms: i64) {
        self.state.lock().store_clock = Some(StoreClock { ms, read: Instant::now() });
    }

    /// Whether it has yet to see the state directory.
    pub fn is_joining(&self) -> bool {
        self.state.lock().membership == Membership::Joining
    }

    pub(super) fn has_joined(&self) {
        self.state.lock().membership = Membership::Joined;
    }

    pub(super) fn is_shut_out(&self) {
        let membership = &mut self.state.lock().membership;
        if *membership == Membership::Joining {
            *membership = Membership::ShutOut;
        }
    }

    pub(super) fn lateness(&self) -> Lateness {
        self.state.lock().lateness.clone()
    }

    /// Without its unmarked directories.
    pub(super) fn collector_state(&self) -> CollectorState {
        let state = self.state.lock();
        let known = |time| Some(time).filter(|time| *time != NEVER);
        CollectorState {
            name: state.conditions.name.clone(),
            journal: self.channel.id().to_string(),
            due: known(state.readiness.due()),
            // What is closed here stays closed, whoever turns up.
            ready: known(state.readiness.ready().max(state.closed())),
            watermark: known(state.watermark),
            obstacle: state.conditions.obstacle.clone(),
            ..CollectorState::default()
        }
    }
}
