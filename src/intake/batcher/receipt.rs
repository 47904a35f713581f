//! A batch between its append and its reply.

use std::sync::Arc;

use crate::journal::replies::Call;
use crate::journal::{Account, Appended, Sums, Transfer};
use crate::partition::{Observed, PartitionTracker};

/// The records of a batch that every required channel has appended, and that no sink sees yet.
///
/// A source calls [`Self::keep`], replies, and calls [`Self::publish`]. Dropping it keeps and publishes the records too.
#[derive(Default)]
pub struct Receipt {
    pub(super) records: Vec<Appended>,
    pub(super) observations: Vec<Observation>,
    /// The events that the topics of Kafka channels have taken.
    pub(super) produced: u64,
    pub(super) call: Option<Arc<Call>>,
    /// The transfer that must commit the records, if they are those of a batch with bookmarks.
    pub(super) transfer: Option<Transfer>,
}

/// What a tracker has seen in a batch. It counts only once the batch is kept, as it may let a period pass.
pub(super) struct Observation {
    pub tracker: Arc<PartitionTracker>,
    pub observed: Observed,
}

impl Receipt {
    pub(super) fn absorb(&mut self, other: Self) {
        self.records.extend(other.records);
        self.observations.extend(other.observations);
        self.produced += other.produced;
    }

    /// `sums` has all but the events that are in this receipt.
    pub(super) fn enter_in<'a>(&self, accounts: impl Iterator<Item = &'a Arc<Account>>, mut sums: Sums) {
        sums.stored += self.produced;
        let of_events = || self.records.iter().filter(|record| !record.is_note());
        sums.waiting += of_events().map(|record| record.numbers().end - record.numbers().start).sum::<u64>();
        for account in accounts {
            account.add(&sums);
            for record in of_events() {
                record.enter_in(account);
            }
        }
    }

    /// Keeps the batch for good: no start gives it up from here on. The reply must follow at once, as a kill between
    /// the two stores the batch twice.
    pub fn keep(&self) {
        self.records.iter().for_each(Appended::answer_begins);
        self.end_call();
    }

    fn end_call(&self) {
        if let Some(call) = &self.call {
            call.end();
        }
    }

    /// Returns the records with an origin, which stay pending until they are published themselves.
    pub fn publish(mut self) -> Vec<Appended> {
        self.end_call();
        self.records.extract_if(.., |record| !record.is_pending()).for_each(Appended::publish);
        for Observation { tracker, observed } in &self.observations {
            tracker.accepted(observed);
        }
        self.records
    }
}
