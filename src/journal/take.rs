//! The way out of a channel. A sink takes a record, hands its events to claims, and ends each claim here.

use roaring::RoaringTreemap;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::accounts::Fate;
use super::channel::Channel;
use super::claim::{Claim, Taken};
use super::delivery::Next;
use super::ledger::{Checkpoint, FileId};
use crate::base::event::Batch;

impl Channel {
    /// The waiting events of the oldest record that has any. `None` also while that record is being read from disk.
    pub fn take(&self) -> Option<Taken> {
        let take_next = || {
            let portion = self.delivery.state.lock().take();
            portion.map(|portion| Taken::new(&self.delivery, portion.into_record(&self.env.large_buffers)))
        };
        let mut taken = take_next();
        // A note is a record without events for the sinks. It only changes a directory's count of rejects.
        while let Some(note) = taken.take_if(|taken| taken.batch().is_note()) {
            self.apply_note(note);
            taken = take_next();
        }
        if let Some(taken) = &taken {
            self.stats.taken.add(taken.batch().count.into());
            self.room.notify_waiters();
        }
        // The next record is read while this one is routed.
        self.next();
        taken
    }

    /// Applies a note that could not be appended.
    pub fn count_rejects(&self, note: &Batch) {
        super::rejects::counts::Changes::of_note(note).apply(&mut self.ledger());
    }

    /// The note counts as not routed until it is applied, so no period closes without it.
    fn apply_note(&self, mut note: Taken) {
        let mut claim = self.empty_claim();
        note.hand_to(0, &mut claim, None);
        let number = std::mem::take(claim.numbers());
        {
            let mut ledger = self.ledger();
            ledger.given_up(&number);
            super::rejects::counts::Changes::of_note(note.batch()).apply(&mut ledger);
        }
        // Only the account of what was found at the start has it.
        self.accounts.settle(&number, Fate::Dropped { rule: "being a note on rejects, and no event" });
        self.room.notify_waiters();
    }

    /// Returns when [`Self::take`] has something.
    pub async fn readable(&self) {
        let _permit = self.idle_sinks.lock().await;
        loop {
            let changed = self.delivery.changed.notified();
            if self.next() == Next::InMemory {
                return;
            }
            changed.await;
        }
    }

    fn next(&self) -> Next {
        let next = self.delivery.state.lock().next();
        if next == Next::OnDisk {
            self.reading.wanted.notify_one();
        }
        next
    }

    pub fn empty_claim(&self) -> Claim {
        Claim::new(&self.delivery, false)
    }

    /// Claims those of these events that are waiting. It is for a start, before any sink runs.
    pub fn claim_again(&self, ranges: &[std::ops::Range<u64>]) -> Claim {
        let mut claim = self.empty_claim();
        let mut delivery = self.delivery.state.lock();
        for range in ranges {
            *claim.numbers() |= super::numbers::within(delivery.waiting(), range.clone());
        }
        delivery.vanished(claim.numbers());
        drop(delivery);
        claim
    }

    /// An empty claim for events that cannot be written for now.
    pub fn parking_claim(&self) -> Claim {
        Claim::new(&self.delivery, true)
    }

    /// For as long as the token lives, the events that sinks have taken count as parked when the journal is at its limit.
    pub fn place_is_parked(&self) -> TaskTrackerToken {
        self.parked_places.token()
    }

    /// The ledger has let these events go.
    pub(super) fn ended(&self, events: &RoaringTreemap, fate: Fate) {
        if !matches!(fate, Fate::Unmatched) {
            self.stats.delivered.add(events.len());
        }
        self.accounts.settle(events, fate);
    }

    /// The events have become safe in the file, up to the checkpoint. Returns their number.
    pub fn stored(&self, mut claim: Claim, file: FileId, checkpoint: Checkpoint) -> u64 {
        let events = std::mem::take(claim.numbers());
        self.ledger().stored(&events, claim.period_end(), file, checkpoint);
        self.ended(&events, Fate::Stored);
        events.len()
    }

    /// The events are in a closed file that the store may still lose. The ledger holds them until [`Self::file_confirmed`]
    /// or [`Self::file_lost`], also through a restart. `parts` are those of an upload. Returns the number of events.
    pub fn bind(&self, mut claim: Claim, file: FileId, checkpoint: Checkpoint, parts: Vec<String>) -> u64 {
        let count = claim.len();
        let events = std::mem::take(claim.numbers());
        self.ledger().bound(events, claim.period_end(), file, checkpoint, parts);
        count
    }

    pub fn file_confirmed(&self, file: FileId) {
        let events = self.ledger().file_confirmed(file);
        self.ended(&events, Fate::Stored);
    }

    /// The file stays in the ledger as an empty one, which the recovery removes.
    pub fn file_lost(&self, file: FileId) {
        // Under one lock, so that no period sees the events in neither place.
        let mut delivery = self.delivery.state.lock();
        let events = self.ledger().file_lost(file);
        delivery.returned(&events);
        delivery.rejects_wait(&(events & self.ledger().rejected_at_intake()));
        self.rejects_arrived.notify_one();
        self.delivery.changed.notify_waiters();
    }

    /// Lets go of events that need no file, and returns their number.
    pub fn discard(&self, mut claim: Claim, fate: Fate) -> u64 {
        let events = std::mem::take(claim.numbers());
        if !events.is_empty() {
            self.ledger().given_up(&events);
            self.ended(&events, fate);
        }
        events.len()
    }
}
