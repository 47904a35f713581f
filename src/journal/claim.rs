//! The handles by which a sink holds events. Each is safe to drop: its events then go back to waiting for a sink.
//!
//! An event's number enters a [`Taken`] only from the journal. It enters a [`Claim`] only from a `Taken`, which hands
//! it on once, from another claim, or at a start from the waiting events. So an event is in one handle at a time. The journal itself has two more places
//! for claimed numbers, and each hands them on once: `spill.rs` keeps them on the disk, and `replay.rs` makes a `Taken`
//! of them again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use tokio::sync::Notify;

use super::delivery::{ClaimedPeriod, Delivery};
use super::ledger::Origin;
use super::record::Record;
use crate::base::event::Batch;

/// A claim keeps so many scattered numbers in a list. Further ones go into its set, where they take less memory.
const MOST_SINGLES: usize = 128;

pub(super) struct SharedDelivery {
    pub state: Mutex<Delivery>,
    /// Notified when events begin to wait, or have been read into memory.
    pub changed: Notify,
}

/// The period whose marker must wait for an event, and the event's directory.
#[derive(Clone, Copy)]
pub struct Awaited<'a> {
    pub period_end: i64,
    pub directory: &'a Arc<str>,
}

/// A record that a sink has taken from the journal. The sink hands each of its events to a claim, in any order.
pub struct Taken {
    delivery: Arc<SharedDelivery>,
    record: Record,
    /// The number under which the state of delivery has the record as in transit.
    transit_number: u64,
    /// For each event, whether it has been handed to a claim.
    is_handed: Vec<bool>,
}

impl Taken {
    /// The state of delivery must have the record as in transit.
    pub(super) fn new(delivery: &Arc<SharedDelivery>, record: Record) -> Self {
        Self {
            delivery: delivery.clone(),
            transit_number: record.numbers.start,
            is_handed: vec![false; record.batch.count as usize],
            record,
        }
    }

    pub fn batch(&self) -> &Batch {
        &self.record.batch
    }

    /// While any of the bytes of a large record are in memory, no channel can read another large one.
    pub fn is_large(&self) -> bool {
        self.record.is_large
    }

    pub(super) fn is_transferred(&self) -> bool {
        matches!(self.record.origin.as_deref(), Some(Origin::Transfer(_)))
    }

    pub fn received_ms(&self) -> i64 {
        self.record.received_ms
    }

    /// The number of the event that has this index in the batch.
    #[inline]
    pub fn number(&self, index: u32) -> u64 {
        self.record.number(index)
    }

    /// Returns the first `count` events as a record of their own, and keeps the others.
    pub fn split_front(&mut self, count: u32) -> Self {
        let front = self.record.split_front(count);
        self.delivery.state.lock().transit_begins(self.transit_number);
        let is_handed = self.is_handed.drain(..count as usize).collect();
        Self { delivery: self.delivery.clone(), record: front, transit_number: self.transit_number, is_handed }
    }

    /// Moves the event with this index into the claim.
    #[inline]
    pub fn hand_to(&mut self, index: u32, claim: &mut Claim, awaited: Option<Awaited>) {
        let was_handed = std::mem::replace(&mut self.is_handed[index as usize], true);
        assert!(!was_handed, "a record hands each event on once");
        claim.add(self.record.number(index));
        if let Some(awaited) = awaited {
            claim.hold_period(awaited);
        }
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        let left = (0..self.record.batch.count).filter(|index| !self.is_handed[*index as usize]);
        let left: RoaringTreemap = left.map(|index| self.record.number(index)).collect();
        self.delivery.state.lock().routed(self.transit_number, &left);
        if !left.is_empty() {
            self.delivery.changed.notify_waiters();
        }
    }
}

/// Bytes for a file, together with the claim on exactly the events that they hold.
pub struct Unit {
    parts: Vec<Bytes>,
    events: Claim,
}

impl Unit {
    pub fn new(parts: Vec<Bytes>, events: Claim) -> Self {
        Self { parts, events }
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    /// The only way to the bytes from outside the journal, whose spills store both together. Whoever
    /// takes them becomes responsible for their events, in `claim`.
    pub fn open_into(self, claim: &mut Claim) -> Vec<Bytes> {
        claim.absorb(self.events);
        self.parts
    }

    pub(super) fn parts(&self) -> &[Bytes] {
        &self.parts
    }

    pub(super) fn numbers(&mut self) -> &mut RoaringTreemap {
        self.events.numbers()
    }
}

/// Events that are on their way into a file, or parked. The markers of their periods wait for as long as it lives.
///
/// Only the channel can end a claim for good, in the same transition of the ledger that says where the events are.
pub struct Claim {
    delivery: Arc<SharedDelivery>,
    numbers: RoaringTreemap,
    /// The newest numbers, which are not in `numbers` yet. A range is much cheaper to extend than a set.
    newest: Range<u64>,
    /// Scattered numbers that are not in `numbers` yet. A file gets such numbers when a batch has many buckets.
    singles: Vec<u64>,
    /// For each directory of the events, the end of their earliest period.
    periods: BTreeMap<Arc<str>, i64>,
    /// The entry of `periods` that was used last, which spares most events a lookup.
    last_period: Option<ClaimedPeriod>,
    is_parked: bool,
}

impl Claim {
    pub(super) fn new(delivery: &Arc<SharedDelivery>, is_parked: bool) -> Self {
        Self {
            delivery: delivery.clone(),
            numbers: RoaringTreemap::new(),
            newest: 0..0,
            singles: Vec::new(),
            periods: BTreeMap::new(),
            last_period: None,
            is_parked,
        }
    }

    pub fn len(&self) -> u64 {
        self.numbers.len() + self.singles.len() as u64 + (self.newest.end - self.newest.start)
    }

    pub fn is_empty(&self) -> bool {
        self.newest.is_empty() && self.singles.is_empty() && self.numbers.is_empty()
    }

    /// The numbers of the events, by which `Channel::claim_again` finds them after a restart.
    pub fn ranges(&mut self) -> Vec<Range<u64>> {
        let mut ranges = Vec::<Range<u64>>::new();
        for number in self.numbers().iter() {
            match ranges.last_mut() {
                Some(last) if last.end == number => last.end += 1,
                _ => ranges.push(number..number + 1),
            }
        }
        ranges
    }

    /// Returns a claim on all events, and leaves this one empty.
    pub fn take(&mut self) -> Self {
        let empty = Self::new(&self.delivery, self.is_parked);
        std::mem::replace(self, empty)
    }

    pub fn absorb(&mut self, mut other: Self) {
        debug_assert!(Arc::ptr_eq(&self.delivery, &other.delivery), "numbers mean something only in their own channel");
        self.hold_periods_of(&other);
        self.numbers |= std::mem::take(other.numbers());
    }

    pub(super) fn hold_periods_of(&mut self, other: &Self) {
        for (directory, &period_end) in &other.periods {
            self.hold_period(Awaited { period_end, directory });
        }
    }

    #[inline]
    fn add(&mut self, number: u64) {
        if self.newest.end != number {
            if (self.newest.end - self.newest.start) as usize + self.singles.len() <= MOST_SINGLES {
                self.singles.extend(self.newest.clone());
            } else {
                self.move_all_into_set();
            }
            self.newest = number..number;
        }
        self.newest.end += 1;
    }

    #[inline]
    fn hold_period(&mut self, Awaited { period_end, directory }: Awaited) {
        let covers = |last: &ClaimedPeriod| last.end <= period_end && Arc::ptr_eq(&last.directory, directory);
        if self.last_period.as_ref().is_some_and(covers) {
            return;
        }
        let period = |end| ClaimedPeriod { end, directory: directory.clone(), parked: self.is_parked };
        if self.periods.get(directory).is_none_or(|held| period_end < *held) {
            let mut delivery = self.delivery.state.lock();
            delivery.period_claimed(period(period_end));
            if let Some(later) = self.periods.insert(directory.clone(), period_end) {
                delivery.period_released(period(later));
            }
        }
        self.last_period = Some(period(period_end));
    }

    pub(super) fn period_end(&self) -> Option<i64> {
        self.periods.values().min().copied()
    }

    /// Only the journal can reach the numbers. It takes them out when the ledger has let their events go.
    pub(super) fn numbers(&mut self) -> &mut RoaringTreemap {
        self.move_all_into_set();
        &mut self.numbers
    }

    fn move_all_into_set(&mut self) {
        for number in self.singles.drain(..) {
            if self.numbers.try_push(number).is_err() {
                self.numbers.insert(number);
            }
        }
        self.numbers.insert_range(std::mem::take(&mut self.newest));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let numbers = std::mem::take(self.numbers());
        if !numbers.is_empty() || !self.periods.is_empty() {
            // Both steps are under one lock. Otherwise a period could see its events in neither place, and get its marker.
            let mut delivery = self.delivery.state.lock();
            delivery.returned(&numbers);
            for (directory, end) in std::mem::take(&mut self.periods) {
                delivery.period_released(ClaimedPeriod { end, directory, parked: self.is_parked });
            }
        }
        if !numbers.is_empty() {
            self.delivery.changed.notify_waiters();
        }
    }
}
