//! When a period is complete on this collector, and which events are late.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use tokio::time::Instant;

use super::collector_state::CollectorState;
use super::holds::{Closed, Closing, Held, Holds, Survey};
use super::observe::{Lateness, Observed};
use super::readiness::Readiness;
use super::senders::{self, Awaited};
use super::settings::{NEVER, Settings};

use crate::event::Batch;
use crate::journal::Channel;
use crate::journal::ledger::{Announcement, Directory, Fact, FileId, Heard, Hold, Ledger, Unpublished};
use crate::limits::{BARRIERS, HOLD_AFTER, SENDERS, UNMARKED_DIRECTORIES};
use crate::time::{self, Period, Slots};

/// In a state file.
const NAMED_SENDERS: usize = 20;

/// It follows one path on one channel, and its watermark never passes an event that is not in a finished file.
///
/// The batcher shows it each batch, and [`Self::tick`] lets time pass. Once the waiting for a period is over, a barrier
/// notes the journal's end. The period is closed when all events before the barrier are in finished files, or in held
/// directories. The watermark follows when those are released.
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
    /// How long ago its sources had taken all that there was.
    pub behind: Duration,
    /// A parked directory or a paused sink.
    pub obstacle: Option<String>,
    /// The files whose last try to be finished has failed, in order.
    pub stuck: Vec<FileId>,
}

/// What the last round has shown of the other collectors.
#[derive(Default)]
pub(super) struct Others {
    /// None of them is of a release that knows no holds.
    pub know_holds: bool,
    pub obstructed: BTreeSet<String>,
    /// How far each sender has passed.
    pub passed: BTreeMap<String, i64>,
}

struct State {
    slots: Slots,
    readiness: Readiness,
    conditions: Conditions,
    /// As it is on disk.
    closed: i64,
    holds: Arc<Holds>,
    others: Others,
    awaited: Awaited,
    /// A sender was not followed, as there were too many.
    too_many_senders: bool,
    /// The directories of periods that end by this may be marked. It is past `closed` only after a change of
    /// rounding or time zone.
    marked_until: i64,
    barriers: VecDeque<Barrier>,
    lateness: Lateness,
    membership: Membership,
    store_clock: Option<StoreClock>,
}

/// Periods that end by `time` take no events from `number` on.
struct Barrier {
    time: i64,
    number: u64,
    /// Since when all events before it are routed.
    routed: Option<Instant>,
    /// The senders for which it has not waited any longer.
    silent: Vec<Unpublished>,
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

impl State {
    fn last_barrier(&self) -> i64 {
        self.latest_barrier(|_| true)
    }

    fn latest_barrier(&self, applies: impl Fn(&Barrier) -> bool) -> i64 {
        self.barriers.iter().rfind(|barrier| applies(barrier)).map_or(NEVER, |barrier| barrier.time).max(self.closed)
    }

    fn ready(&self) -> i64 {
        self.readiness.ready(self.awaited.period_end)
    }
}

/// The directories that the ledger calls held. Those in `known` keep the progress that they have made.
fn holds_in(ledger: &Ledger, path: &str, known: &Holds) -> Holds {
    let held = ledger.periods(path).directories.iter().filter(|(_, directory)| directory.hold == Some(Hold::Held));
    let hold = |(name, directory): (&String, &Directory)| {
        (name.clone(), known.get(name).copied().unwrap_or(Held::new(directory.period, ledger.last_file())))
    };
    held.map(hold).collect()
}

impl PartitionTracker {
    pub(super) fn new(settings: Settings, channel: Arc<Channel>, conditions: Conditions) -> Self {
        let path = settings.path();
        let ledger = channel.ledger();
        let holds = if settings.marking.is_some() { holds_in(&ledger, &path, &Holds::new()) } else { Holds::new() };
        let state = Mutex::new(State {
            slots: Slots::new(settings.calendar),
            readiness: Readiness::new(&settings),
            conditions,
            closed: ledger.periods(&path).closed.unwrap_or(NEVER),
            holds: Arc::new(holds),
            others: Others::default(),
            awaited: Awaited::default(),
            too_many_senders: false,
            marked_until: NEVER,
            barriers: VecDeque::new(),
            lateness: Lateness::default(),
            membership: if settings.marking.is_some() { Membership::Joining } else { Membership::Joined },
            store_clock: None,
        });
        drop(ledger);
        let tracker = Self { settings, path, channel, state };
        let marked = tracker.channel.ledger().periods(&tracker.path).marked_local_ms;
        // A ledger of format 1 has only the watermark.
        tracker.may_be_marked(marked.or_else(|| tracker.last_local_ms(tracker.state.lock().closed)));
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
    pub fn observe(&self, batch: &Batch, received_ms: i64) -> Observed {
        // All senders of the channel come through here, so the batch is read under no lock.
        let mut slots = self.state.lock().slots.take();
        let mut period_ends = Vec::new();
        let observed = Observed::of(batch, received_ms, &self.settings, &mut slots, |end| period_ends.push(end));
        let state = &mut *self.state.lock();
        let closed = state.last_barrier();
        state.readiness.heard(period_ends.into_iter().filter(|end| *end > closed).min());
        state.slots = slots;
        observed
    }

    /// A refused batch comes again, and must count once.
    pub fn accepted(&self, Observed { lateness: batch, senders, received_ms }: &Observed) {
        let state = &mut *self.state.lock();
        let total = &mut state.lateness;
        total.counts.iter_mut().zip(batch.counts).for_each(|(total, count)| *total += count);
        total.seconds += batch.seconds;
        let Some(marking) = self.settings.marking.as_ref().filter(|_| !senders.is_empty()) else { return };
        let (mut ledger, mut slots) = (self.channel.ledger(), Slots::new(marking.calendar));
        let Some(last) = slots.of(*received_ms).map(|slot| slot.start) else { return };
        for (name, time) in senders {
            let known = &ledger.periods(&self.path).senders;
            let Some(passed) = slots.of(*time).map(|slot| slot.start) else { continue };
            let heard = match known.get(name) {
                Some(old) => Heard { passed: old.passed.max(passed), last: old.last.max(last) },
                None if known.len() < SENDERS => Heard { passed, last },
                None => {
                    state.too_many_senders = true;
                    continue;
                }
            };
            ledger.sender_heard(&self.path, name, Some(heard));
        }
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

    /// For the record that begins at `first_number`.
    pub fn closed_for(&self, first_number: u64) -> Closed {
        let state = self.state.lock();
        Closed {
            until: state.latest_barrier(|barrier| barrier.number <= first_number).max(state.marked_until),
            holds: state.holds.clone(),
            first_number,
        }
    }

    pub fn closing(&self) -> Closing {
        let state = self.state.lock();
        Closing {
            until: state.latest_barrier(|barrier| self.channel.routed_below(barrier.number)),
            holds: state.holds.clone(),
        }
    }

    pub(super) fn directory(&self, directory: &str, period: Period) -> Announcement {
        Announcement { path: self.path.clone(), directory: directory.to_owned(), period }
    }

    /// What the ledger must note for a directory to get its marker.
    pub fn announcement(&self, directory: &str, time_ms: i64) -> Option<Announcement> {
        let period = self.settings.marking.as_ref()?.calendar.period(time_ms)?;
        let ledger = self.channel.ledger();
        let unmarked = &ledger.periods(&self.path).directories;
        if unmarked.len() >= UNMARKED_DIRECTORIES && !unmarked.contains_key(directory) {
            tracing::error!(
                directory,
                "{UNMARKED_DIRECTORIES} directories await their marker or command, so this one will get none. See `millpond partitions`"
            );
            return None;
        }
        Some(self.directory(directory, period))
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
        let Some(time) = self.advance(Instant::now()) else { return };
        self.close_until(time).await;
        tracing::info!(
            channel = self.channel.name,
            path = self.path,
            held_directories = self.state.lock().holds.len(),
            "periods up to {} are complete on this collector",
            time::show(time)
        );
    }

    /// Holds and releases directories. Returns the time of the latest barrier that can be passed.
    fn advance(&self, now: Instant) -> Option<i64> {
        let state = &mut *self.state.lock();
        if state.barriers.is_empty() && state.holds.is_empty() && !state.others.know_holds {
            return None;
        }
        let survey = Survey::of(&self.channel, &state.conditions.stuck);
        for barrier in &mut state.barriers {
            barrier.routed = (survey.routed_until >= barrier.number).then(|| barrier.routed.unwrap_or(now));
        }
        let mut ledger = self.channel.ledger();

        let overdue = state.latest_barrier(|barrier| barrier.routed.is_some_and(|since| now >= since + HOLD_AFTER));
        for (name, obstacles) in
            survey.obstacles.iter().filter(|(_, obstacles)| state.others.know_holds && obstacles.period_end.is_some())
        {
            let Some(directory) =
                ledger.periods(&self.path).directories.get(&**name).filter(|directory| directory.hold.is_none())
            else {
                continue;
            };
            let (period, until) =
                (directory.period, if obstacles.is_failing { state.readiness.due().max(overdue) } else { overdue });
            if state.closed < period.end && period.end <= until {
                tracing::warn!(
                    directory = self.settings.store.url(name),
                    "a directory is held up, and only its own marker waits"
                );
                Arc::make_mut(&mut state.holds).insert(name.to_string(), Held::new(period, survey.last_file));
                ledger.directory_held(self.directory(name, period));
            }
        }

        if !state.holds.is_empty() {
            let before = state.holds.len();
            Arc::make_mut(&mut state.holds).retain(|name, held| {
                let may_end = held.period.end <= state.closed && !state.others.obstructed.contains(name);
                let is_released =
                    held.advance(survey.obstacles.get(&**name).copied().unwrap_or_default(), &survey, may_end, now);
                if is_released {
                    ledger.directory_released(self.directory(name, held.period));
                }
                !is_released
            });
            if state.holds.len() < before {
                ledger.periods_closed(&self.path, state.closed);
            }
        }

        let unheld = survey.obstacles.iter().filter(|(name, _)| !state.holds.contains_key(&***name));
        let waiting = unheld.filter_map(|(_, obstacles)| obstacles.period_end).min();
        state
            .barriers
            .iter()
            .take_while(|barrier| barrier.routed.is_some() && waiting.is_none_or(|end| end > barrier.time))
            .last()
            .map(|barrier| barrier.time)
    }

    fn pass(&self, elapsed: Duration, conditions: Conditions) {
        let mut state = self.state.lock();
        // With markers, a clock that runs ahead of the store's completes nothing.
        let unknown = if self.settings.marking.is_some() { NEVER } else { i64::MAX };
        let store_ms = state.store_clock.map_or(unknown, |clock| clock.ms + clock.read.elapsed().as_millis() as i64);
        // A process that was suspended was not accepting.
        let clock = self.channel.env.now_ms().min(store_ms);
        state.readiness.pass(elapsed.min(self.tick_interval() * 2), conditions.accepting, clock, conditions.behind);
        state.conditions = conditions;
        self.await_senders(&mut state);
    }

    fn await_senders(&self, state: &mut State) {
        if let Some(marking) = self.settings.marking_with_senders() {
            let (ledger, closed, due) = (self.channel.ledger(), state.last_barrier(), state.readiness.due());
            // Most of the time no period is due, and then the senders need no look.
            let is_due = marking.calendar.period(closed).is_none_or(|next| next.end <= due);
            let senders =
                senders::merged(&ledger.periods(&self.path).senders, &state.others.passed).take_while(|_| is_due);
            state.awaited = senders::awaited(senders, closed, due, marking.calendar);
        }
    }

    /// The senders that periods up to `time` still wait for.
    fn silent_until(&self, state: &State, time: i64) -> Vec<Unpublished> {
        let Some(marking) = self.settings.marking_with_senders() else {
            return Vec::new();
        };
        let (ledger, mut by_period) = (self.channel.ledger(), BTreeMap::<i64, Vec<String>>::new());
        for (name, heard) in senders::merged(&ledger.periods(&self.path).senders, &state.others.passed)
            .filter(|(_, heard)| heard.passed < time)
        {
            let periods = senders::waiting_for(heard, state.last_barrier(), marking.calendar)
                .take(BARRIERS)
                .take_while(|period| period.end <= time);
            periods.for_each(|period| by_period.entry(period.end).or_default().push(name.clone()));
        }
        for (end, names) in &by_period {
            tracing::warn!(
                path = self.path,
                senders = names.len(),
                first = names[0],
                "the period that ends at {} waits no longer for senders that are silent",
                time::show(*end)
            );
        }
        let facts = by_period.into_iter().map(|(period_end, names)| Unpublished {
            path: self.path.clone(),
            period_end,
            fact: Fact::Silent(names),
        });
        facts.filter(|_| marking.counts()).collect()
    }

    /// Closes the periods for which this collector is ready, up to `limit`.
    pub(super) fn set_barrier(&self, limit: i64) {
        let mut state = self.state.lock();
        let slot = self.settings.calendar.slot(state.ready().min(limit));
        if let Some(slot) = slot.filter(|slot| slot.start > state.last_barrier() && state.barriers.len() < BARRIERS) {
            let silent = self.silent_until(&state, slot.start);
            state.barriers.push_back(Barrier { time: slot.start, number: self.channel.end(), routed: None, silent });
            self.await_senders(&mut state);
        }
    }

    pub(super) async fn close_until(&self, time: i64) {
        self.may_be_marked(self.last_local_ms(time));
        {
            let (mut state, mut ledger) = (self.state.lock(), self.channel.ledger());
            let passed = state.barriers.iter_mut().filter(|barrier| barrier.time <= time);
            passed
                .flat_map(|barrier| std::mem::take(&mut barrier.silent))
                .for_each(|silent| ledger.awaits_publishing(silent));
            ledger.periods_closed(&self.path, time);
        }
        self.channel.save().await;
        let mut state = self.state.lock();
        state.closed = state.closed.max(time);
        state.barriers.retain(|barrier| barrier.time > time);
    }

    /// `agree` changes the directories in the ledger, and the holds here follow it.
    pub(super) fn heard_from(&self, others: Others, agree: impl FnOnce(&mut Ledger)) {
        let (state, mut ledger) = (&mut *self.state.lock(), self.channel.ledger());
        agree(&mut ledger);
        (state.holds, state.others) = (Arc::new(holds_in(&ledger, &self.path, &state.holds)), others);
        drop(ledger);
        self.await_senders(state);
    }

    /// Whether a period that is due waits for a sender, as far as this collector alone can tell.
    pub(super) fn needs_other_senders(&self) -> bool {
        let Some(marking) = self.settings.marking_with_senders() else {
            return false;
        };
        let (state, ledger) = (self.state.lock(), self.channel.ledger());
        let own = ledger.periods(&self.path).senders.iter().map(|(name, heard)| (name, *heard));
        senders::awaited(own, state.last_barrier(), state.readiness.due(), marking.calendar).period_end.is_some()
    }

    pub(super) fn awaited(&self) -> Vec<String> {
        self.state.lock().awaited.names.clone()
    }

    pub(super) fn has_too_many_senders(&self) -> bool {
        self.state.lock().too_many_senders && self.channel.ledger().periods(&self.path).senders.len() >= SENDERS
    }

    pub(super) fn held_directories(&self) -> usize {
        self.state.lock().holds.len()
    }

    pub(super) fn obstructed(&self) -> BTreeSet<String> {
        self.state.lock().holds.iter().filter(|(_, held)| held.is_obstructed).map(|(name, _)| name.clone()).collect()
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

    /// Without its directories.
    pub(super) fn collector_state(&self) -> CollectorState {
        let state = self.state.lock();
        let known = |time| Some(time).filter(|time| *time != NEVER);
        CollectorState {
            name: state.conditions.name.clone(),
            journal: self.channel.id().to_string(),
            due: known(state.readiness.due()),
            // What is closed here stays closed, whoever turns up.
            ready: known(state.ready().max(state.last_barrier())),
            watermark: self.channel.ledger().periods(&self.path).watermark,
            awaited: state.awaited.names.iter().take(NAMED_SENDERS).cloned().collect(),
            awaited_count: state.awaited.names.len(),
            obstacle: state.conditions.obstacle.clone(),
            read_until: state.readiness.read_until().map(|time| time.max(0)),
            ..CollectorState::default()
        }
    }
}
