//! Where each undelivered event is while the process runs. It is plain state, and nothing of it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use super::numbers::within;
use super::record::Record;
use crate::base::budget::Budget;

/// What a record costs in memory besides its events.
const RECORD_OVERHEAD: usize = 2048;
/// One read from the disk looks so many numbers ahead.
const READ_AHEAD: u64 = 1 << 16;
const MAX_RECEIPTS: usize = 4096;

/// An undelivered event is unpublished, waiting for a sink or a reject file, in transit with its record, or claimed.
#[derive(Default)]
pub struct Delivery {
    waiting: RoaringTreemap,
    /// Events that were rejected at intake, and wait for the task that writes them to a reject file.
    rejects: RoaringTreemap,
    /// Events that are being appended, or wait for the other channels of their batch or for a commit in Kafka.
    unpublished: u64,
    /// First numbers of the unpublished records whose sender is getting its OK. Its next batch must not overtake them.
    being_answered: BTreeSet<u64>,
    /// The first numbers of the records that are unpublished, or that a sink has taken and not routed.
    in_transit: Tally<u64>,
    /// For each claim and each of its directories, the earliest period.
    claimed_periods: Tally<ClaimedPeriod>,
    /// Records by their first number. They spare the sinks a read while the sinks keep up.
    in_memory: BTreeMap<u64, Record>,
    memory: usize,
    memory_limit: usize,
    /// When some of the numbers were received, for the age of the backlog.
    receipts: BTreeMap<u64, i64>,
}

/// A period that waits for events in a claim.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimedPeriod {
    pub end: i64,
    pub directory: Arc<str>,
    pub parked: bool,
}

/// What a sink would find now.
#[derive(PartialEq)]
pub enum Next {
    Nothing,
    InMemory,
    OnDisk,
}

/// A record that has left the waiting events or a claim.
pub struct Portion {
    pub record: Record,
    /// The events that have left, unless they are all of the record's.
    only: Option<RoaringTreemap>,
}

impl Portion {
    /// Moves the events of `record` out of `numbers`.
    pub fn out_of(numbers: &mut RoaringTreemap, record: Record) -> Self {
        let only = (!numbers.contains_range(record.numbers.clone())).then(|| within(numbers, record.numbers.clone()));
        numbers.remove_range(record.numbers.clone());
        Self { record, only }
    }

    /// The record with only the events that have left. This may copy them, so the caller should hold no lock.
    pub fn into_record(self, large_buffers: &Arc<Budget>) -> Record {
        let Some(numbers) = self.only else { return self.record };
        let mut copy = self.record.only(&numbers);
        if copy.is_large {
            copy.charge_as_large(large_buffers.charge(copy.batch.bytes.len()));
        }
        copy
    }
}

/// The first of `numbers`, and those that are worth reading with it.
pub fn first_stretch(numbers: &RoaringTreemap) -> RoaringTreemap {
    numbers.min().map(|first| within(numbers, first..first + READ_AHEAD)).unwrap_or_default()
}

pub fn weight(record: &Record) -> usize {
    record.batch.bytes.len() + RECORD_OVERHEAD
}

impl Delivery {
    /// The state at a start, when every undelivered event is waiting.
    pub fn new(waiting: RoaringTreemap, memory_limit: usize) -> Self {
        Self { waiting, memory_limit, ..Self::default() }
    }

    pub fn backlog(&self) -> u64 {
        self.waiting.len() + self.unpublished
    }

    pub fn waiting(&self) -> &RoaringTreemap {
        &self.waiting
    }

    /// The waiting events that only the disk has.
    pub fn waiting_on_disk(&self) -> RoaringTreemap {
        let mut numbers = self.waiting.clone();
        for record in self.in_memory.values() {
            numbers.remove_range(record.numbers.clone());
        }
        numbers
    }

    pub fn append_begun(&mut self, events: u32) {
        self.unpublished += u64::from(events);
    }

    pub fn append_failed(&mut self, events: u32) {
        self.unpublished -= u64::from(events);
    }

    pub fn appended(&mut self, record: &Record) {
        self.in_transit.add(record.numbers.start);
        self.note_receipt(record);
    }

    pub fn answer_begins(&mut self, first: u64) {
        self.being_answered.insert(first);
    }

    /// Notes a record that the start has found pending.
    pub fn inherited(&mut self, numbers: Range<u64>) {
        self.in_transit.add(numbers.start);
        self.unpublished += numbers.end - numbers.start;
        self.waiting.remove_range(numbers.clone());
        self.rejects.remove_range(numbers);
    }

    pub fn published_on_disk(&mut self, numbers: Range<u64>) {
        self.withdrawn(numbers.clone());
        self.waiting.insert_range(numbers);
    }

    pub fn rejects_wait(&mut self, events: &RoaringTreemap) {
        self.waiting -= events;
        self.rejects |= events;
    }

    pub fn take_rejects(&mut self) -> RoaringTreemap {
        std::mem::take(&mut self.rejects)
    }

    pub fn published(&mut self, record: Record) {
        self.published_on_disk(record.numbers.clone());
        if self.memory + weight(&record) <= self.memory_limit {
            self.keep(record);
        }
    }

    /// The record is no longer unpublished.
    pub fn withdrawn(&mut self, numbers: Range<u64>) {
        self.unpublished -= numbers.end - numbers.start;
        self.in_transit.remove(numbers.start);
        self.being_answered.remove(&numbers.start);
    }

    fn first_due(&self) -> Option<u64> {
        self.waiting.min().filter(|number| self.being_answered.first().is_none_or(|answered| number < answered))
    }

    fn first_in_memory(&self) -> Option<u64> {
        let number = self.first_due()?;
        self.in_memory
            .range(..=number)
            .next_back()
            .filter(|(_, record)| record.numbers.contains(&number))
            .map(|(first, _)| *first)
    }

    pub fn next(&self) -> Next {
        match self.first_in_memory() {
            Some(_) => Next::InMemory,
            None if self.first_due().is_none() => Next::Nothing,
            None => Next::OnDisk,
        }
    }

    /// Older records push out newer ones, which are needed later.
    pub fn loaded(&mut self, record: Record) {
        if self.waiting.range_cardinality(record.numbers.clone()) == 0 {
            return;
        }
        self.note_receipt(&record);
        self.keep(record);
        while self.memory > self.memory_limit
            && self.in_memory.len() > 1
            && let Some((_, newest)) = self.in_memory.pop_last()
        {
            self.memory -= weight(&newest);
        }
    }

    /// Drops a large record that no sink has taken, as another channel may be waiting to read one. It can be read again.
    pub fn forget_large(&mut self) {
        let large = self.in_memory.extract_if(.., |_, record| record.is_large);
        self.memory -= large.map(|(_, record)| weight(&record)).sum::<usize>();
    }

    fn keep(&mut self, record: Record) {
        self.memory += weight(&record);
        self.memory -= self.in_memory.insert(record.numbers.start, record).as_ref().map_or(0, weight);
    }

    /// The waiting events of the oldest record that has any, if it is in memory. [`Self::routed`] must follow.
    pub fn take(&mut self) -> Option<Portion> {
        let record = self.in_memory.remove(&self.first_in_memory()?)?;
        self.memory -= weight(&record);
        self.in_transit.add(record.numbers.start);
        Some(Portion::out_of(&mut self.waiting, record))
    }

    /// Notes a record as in transit that comes out of a claim, or is split off another. [`Self::routed`] must follow.
    pub fn transit_begins(&mut self, first: u64) {
        self.in_transit.add(first);
    }

    /// `rest` are the events of the record that went into no claim.
    pub fn routed(&mut self, first: u64, rest: &RoaringTreemap) {
        self.waiting |= rest;
        self.in_transit.remove(first);
    }

    pub fn returned(&mut self, events: &RoaringTreemap) {
        self.waiting |= events;
    }

    /// These events no longer wait: no segment has them any more, or a start has claimed them.
    pub fn vanished(&mut self, events: &RoaringTreemap) {
        self.waiting -= events;
        let waiting = &self.waiting;
        let all = &mut self.in_memory;
        let unwanted = all.extract_if(.., |_, record| waiting.range_cardinality(record.numbers.clone()) == 0);
        self.memory -= unwanted.map(|(_, record)| weight(&record)).sum::<usize>();
    }

    pub fn period_claimed(&mut self, period: ClaimedPeriod) {
        self.claimed_periods.add(period);
    }

    pub fn period_released(&mut self, period: ClaimedPeriod) {
        self.claimed_periods.remove(period);
    }

    /// Every event below this number is claimed or delivered.
    pub fn routed_until(&self) -> u64 {
        self.waiting.min().into_iter().chain(self.in_transit.min()).min().unwrap_or(u64::MAX)
    }

    pub fn claimed_periods(&self) -> impl Iterator<Item = &ClaimedPeriod> {
        self.claimed_periods.0.keys()
    }

    /// When the oldest waiting event was received, or a little before.
    pub fn oldest_ms(&self) -> Option<i64> {
        self.receipts.range(..=self.waiting.min()?).next_back().map(|(_, ms)| *ms)
    }

    pub fn note_receipt(&mut self, Record { numbers: Range { start, .. }, received_ms, .. }: &Record) {
        if self.receipts.range(..=start).next_back().is_none_or(|(_, ms)| ms.abs_diff(*received_ms) >= 100) {
            self.receipts.insert(*start, *received_ms);
        }
        if self.receipts.len() > MAX_RECEIPTS {
            // Every second one goes, so old events keep coarse times and new ones fine times.
            let mut keep = false;
            self.receipts.retain(|_, _| {
                keep = !keep;
                keep
            });
        }
    }
}

/// A set in which a key may stand several times.
struct Tally<K>(BTreeMap<K, u32>);

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone> Tally<K> {
    fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }

    fn remove(&mut self, key: K) {
        let count = self.0.remove(&key).expect("only what was added is removed");
        if count > 1 {
            self.0.insert(key, count - 1);
        }
    }

    fn min(&self) -> Option<K> {
        self.0.keys().next().cloned()
    }
}
