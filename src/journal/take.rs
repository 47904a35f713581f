//! The way out of a channel: take a record, own its events, and deliver them or let them go back.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use super::ledger::Ledger;
use super::record::Record;
use super::segment::{Cursor, Found, Segment, is_bad_sector};
use super::{Channel, State};

/// Events that are neither waiting nor delivered. They go back to waiting when this is dropped.
pub struct Owned {
    channel: Arc<Channel>,
    numbers: RoaringTreemap,
}

impl Owned {
    pub fn len(&self) -> u64 {
        self.numbers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    /// Adds events of a [`Taken`] record.
    pub fn add(&mut self, run: Range<u64>) {
        if run.end - run.start > 1 || self.numbers.try_push(run.start).is_err() {
            self.numbers.insert_range(run);
        }
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.numbers |= std::mem::take(&mut other.numbers);
    }

    /// Marks the events as delivered, in one ledger change with the fact that makes them so. Returns their number.
    pub fn deliver(&mut self, fact: impl FnOnce(&mut Ledger)) -> u64 {
        let numbers = std::mem::take(&mut self.numbers);
        self.channel.amend(|ledger| {
            ledger.undelivered -= &numbers;
            fact(ledger);
        });
        self.channel.stats.delivered.add(numbers.len());
        numbers.len()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.numbers.is_empty() {
            self.channel.state.lock().waiting |= std::mem::take(&mut self.numbers);
            self.channel.readable.notify_waiters();
        }
    }
}

/// Keeps every period from this one on incomplete. To be dropped only after the events that it stands for.
pub struct Hold {
    channel: Arc<Channel>,
    pub period_end: i64,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.channel.state.lock().holds.remove(self.period_end);
    }
}

/// A record on its way to the files. The taker must add each of its events to an [`Owned`].
pub struct Taken {
    channel: Arc<Channel>,
    pub record: Record,
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.channel.state.lock().in_transit.remove(self.record.numbers.start);
    }
}

/// Reads owned events from the journal again, in order.
pub struct Replay {
    pub events: Owned,
    cursor: Option<Cursor>,
}

impl Replay {
    pub fn new(events: Owned) -> Self {
        Self { events, cursor: None }
    }

    pub fn take(&mut self) -> io::Result<Option<Taken>> {
        self.events.channel.take_from(&mut self.cursor, Some(&mut self.events.numbers))
    }
}

impl Channel {
    pub fn own_nothing(self: &Arc<Self>) -> Owned {
        Owned { channel: self.clone(), numbers: RoaringTreemap::new() }
    }

    pub fn hold(self: &Arc<Self>, period_end: i64) -> Hold {
        self.state.lock().holds.add(period_end);
        Hold { channel: self.clone(), period_end }
    }

    /// Whether every event below `end` has been handed to a file, or parked.
    pub fn routed_below(&self, end: u64) -> bool {
        self.state.lock().routed_below(end)
    }

    /// Whether every event below `end` whose period ends by `time` is in a finished file.
    pub fn finished_below(&self, end: u64, time: i64) -> bool {
        let state = self.state.lock();
        state.routed_below(end) && state.holds.min().is_none_or(|period_end| period_end > time)
    }

    /// Returns when an event is waiting.
    pub async fn readable(&self) {
        loop {
            let readable = self.readable.notified();
            if !self.state.lock().waiting.is_empty() {
                return;
            }
            readable.await;
        }
    }

    /// Takes the waiting events of the oldest record that has any.
    pub fn take(self: &Arc<Self>) -> io::Result<Option<Taken>> {
        let taken = self.take_from(&mut self.cursor.lock(), None)?;
        self.stats.taken.add(taken.as_ref().map_or(0, |taken| taken.record.batch.count.into()));
        self.room.notify_waiters();
        Ok(taken)
    }

    /// Takes out of `owned`, or else out of the waiting events.
    fn take_from(
        self: &Arc<Self>,
        cursor: &mut Option<Cursor>,
        owned: Option<&mut RoaringTreemap>,
    ) -> io::Result<Option<Taken>> {
        let mut state = self.state.lock();
        let Some(number) = owned.as_deref().unwrap_or(&state.waiting).min() else { return Ok(None) };
        // What is appended during the read is no part of a gap that it finds.
        let end = state.segment_end(number);
        let found = match state.recent.remove(&number) {
            Some(record) => {
                state.recent_bytes -= record.weight();
                Found::Record(record)
            }
            None => {
                let segment = state.segment_of(number);
                parking_lot::MutexGuard::unlocked(&mut state, || self.read(cursor, segment, number))?
            }
        };
        let range = match &found {
            Found::Record(record) => record.numbers.clone(),
            Found::Gap { until } => {
                // The cursor remembers what it could not read.
                self.keep_aside(&mut state, number).inspect_err(|_| *cursor = None)?;
                number..until.unwrap_or(u64::MAX).min(end)
            }
        };
        let source = owned.unwrap_or(&mut state.waiting);
        let mut mine = RoaringTreemap::new();
        mine.insert_range(range.clone());
        let whole = source.contains_range(range.clone());
        if !whole {
            mine &= &*source;
        }
        source.remove_range(range);
        if source.is_empty() {
            // An open cursor would keep a deleted segment's space in use.
            *cursor = None;
        }
        let Found::Record(record) = found else {
            drop(state);
            self.write_off(&mine, number);
            return Ok(None);
        };
        state.in_transit.add(record.numbers.start);
        drop(state);
        let record = if whole { record } else { record.only(&mine) };
        if u64::from(record.batch.count) < mine.len() {
            // Only a lost ledger asks for events that were delivered and taken out of their segment.
            (0..record.batch.count).for_each(|index| _ = mine.remove(record.number(index)));
            self.amend(|ledger| ledger.undelivered -= &mine);
        }
        Ok(Some(Taken { channel: self.clone(), record }))
    }

    fn read(&self, cursor: &mut Option<Cursor>, segment: Option<Segment>, number: u64) -> io::Result<Found> {
        let Some(segment) = segment else { return Ok(Found::Gap { until: None }) };
        let open = match cursor.take().filter(|cursor| cursor.segment == segment.first) {
            Some(open) => Ok(open),
            None => Cursor::open(&*self.env.disk, &self.dir, &segment),
        };
        match open.and_then(|open| cursor.insert(open).seek(number, segment.limit())) {
            Err(error) => {
                self.stats.take_errors.add(1);
                // Another reader may just have moved it aside.
                let moved = self.state.lock().segment_of(number).is_some_and(|now| now.damaged != segment.damaged);
                let gone = error.kind() == io::ErrorKind::NotFound && !moved;
                if gone || is_bad_sector(&error) { Ok(Found::Gap { until: None }) } else { Err(error) }
            }
            found => found,
        }
    }

    /// A disk that cannot even do this has failed as a whole, and may come back with every event.
    fn keep_aside(&self, state: &mut State, number: u64) -> io::Result<()> {
        let Some((_, segment)) = state.segments.range_mut(..=number).next_back() else { return Ok(()) };
        let aside = Segment { damaged: true, ..*segment };
        match self.env.disk.rename(&segment.path(&self.dir), &aside.path(&self.dir)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.map(|()| *segment = aside),
        }
    }

    /// Reports what a gap cost, and goes on without those events.
    fn write_off(&self, lost: &RoaringTreemap, number: u64) {
        let mut state = self.state.lock();
        let path = state.segment_of(number).map_or_else(|| self.dir.clone(), |segment| segment.path(&self.dir));
        state.ledger.undelivered -= lost;
        state.change += 1;
        drop(state);
        self.stats.lost.add(lost.len());
        let (channel, events, file) = (&self.name, lost.len(), path.display());
        if self.unsure.contains(&number) {
            tracing::warn!(channel, events, %file, "a record near the journal's end is torn or damaged. If the collector died while writing it, \
                its sender has sent it again; otherwise its events are lost. The rest is delivered, and the file is kept");
        } else {
            tracing::error!(channel, events, first = number, %file, "part of the journal is damaged or missing, and its events are lost. \
                The rest is delivered, and the file is kept. Check the disk");
        }
    }

    pub(super) fn received_ms(&self, number: u64) -> Option<i64> {
        let state = self.state.lock();
        if let Some(record) = state.recent.get(&number) {
            return Some(record.received_ms);
        }
        let segment = state.segment_of(number);
        drop(state);
        match self.read(&mut None, segment, number).ok()? {
            Found::Record(record) => Some(record.received_ms),
            Found::Gap { .. } => None,
        }
    }
}

impl State {
    fn segment_of(&self, number: u64) -> Option<Segment> {
        self.segments.range(..=number).next_back().map(|(_, segment)| *segment)
    }

    fn routed_below(&self, end: u64) -> bool {
        [self.waiting.min(), self.in_transit.min()].into_iter().flatten().all(|number| number >= end)
    }
}
